//! Bytes on their way to one client.

use bytes::{Buf, Bytes};

use crate::wire::put_field;

/// No more is produced once this much is unsent. That is the back-pressure.
const FULL: usize = 128 << 10;
/// Shared bytes up to this size are copied, so that several fit into one write.
const MAX_COPIED: usize = 32 << 10;

/// What one turn has produced: copied bytes, and then perhaps a reference to stored ones.
#[derive(Debug, Default)]
pub struct Output {
    copied: Vec<u8>,
    written: usize,
    shared: Bytes,
}

impl Output {
    /// Whether all has been written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.shared.is_empty()
    }

    /// The bytes to write, in this order.
    #[inline]
    pub fn pending(&self) -> [&[u8]; 2] {
        [&self.copied[self.written..], &self.shared]
    }

    /// Notes that the first `len` pending bytes have been written.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        let copied = len.min(self.copied.len() - self.written);
        self.written += copied;
        if self.written == self.copied.len() {
            self.copied.clear();
            self.written = 0;
        }
        if len > copied {
            self.shared.advance(len - copied);
            if self.shared.is_empty() {
                // An empty view would still keep the whole value alive.
                self.shared = Bytes::new();
            }
        }
    }

    /// Moves what is unsent into an output of just that size, and leaves this one for reuse.
    pub fn take_unsent(&mut self) -> Self {
        let copied = self.copied[std::mem::take(&mut self.written)..].to_vec();
        self.copied.clear();
        Self { copied, written: 0, shared: std::mem::take(&mut self.shared) }
    }

    /// The memory that this holds alone.
    pub fn cost(&self) -> usize {
        self.copied.capacity()
    }

    /// Whether this must be written before anything more is added.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.copied.len() >= FULL || !self.shared.is_empty()
    }

    /// The bytes that are copied, to append to. No shared ones may be pending.
    #[inline]
    pub fn raw(&mut self) -> &mut Vec<u8> {
        debug_assert!(self.shared.is_empty());
        &mut self.copied
    }

    #[inline]
    pub(crate) fn put_integer(&mut self, integer: i64) {
        self.raw().extend_from_slice(&integer.to_le_bytes());
    }

    #[inline]
    pub(crate) fn put_len(&mut self, len: usize) {
        self.put_integer(len as i64);
    }

    #[inline]
    pub(crate) fn put_field(&mut self, bytes: &[u8]) {
        put_field(self.raw(), &[bytes]);
    }

    /// Adds bytes that are stored elsewhere, after which this may be full.
    pub(crate) fn put_shared(&mut self, bytes: Bytes) {
        if bytes.len() <= MAX_COPIED {
            self.raw().extend_from_slice(&bytes);
        } else {
            self.shared = bytes;
        }
    }
}
