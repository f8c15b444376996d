//! Replies on their way to one client.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use crate::wire::put_field;

/// No further request is run once this much is unsent. That is the back-pressure.
const FULL: usize = 64 << 10;
/// A single reply is copied up to this size, and beyond it refers to the stored values.
const MAX_COPIED: usize = 512 << 10;
/// From this size on, a value is written from where it is stored.
const LARGE: usize = 16 << 10;

/// The order on the wire is `encoded`, `large`, and then each of `deferred` behind its length.
#[derive(Debug, Default)]
pub(crate) struct Output {
    encoded: Vec<u8>,
    written: usize,
    large: Bytes,
    deferred: VecDeque<Bytes>,
}

impl Output {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.encoded.is_empty() && self.large.is_empty() && self.deferred.is_empty()
    }

    /// Whether this must be written before anything but a value is added.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.encoded.len() >= FULL || self.is_sealed()
    }

    /// Whether something follows `encoded`, so that nothing can be appended to it.
    #[inline]
    fn is_sealed(&self) -> bool {
        !(self.large.is_empty() && self.deferred.is_empty())
    }

    /// The memory that this holds alone.
    pub(crate) fn cost(&self) -> usize {
        self.encoded.capacity() + self.deferred.capacity() * size_of::<Bytes>()
    }

    #[inline]
    pub(super) fn raw(&mut self) -> &mut Vec<u8> {
        debug_assert!(!self.is_sealed());
        &mut self.encoded
    }

    #[inline]
    pub(super) fn put_integer(&mut self, integer: i64) {
        self.raw().extend_from_slice(&integer.to_le_bytes());
    }

    /// Adds a whole encoded reply that other clients are sent too.
    pub(super) fn put_shared(&mut self, reply: Bytes) {
        debug_assert!(!self.is_sealed());
        self.large = reply;
    }

    /// An absent value reads as an empty one.
    #[inline]
    pub(super) fn put_value(&mut self, value: Option<&Bytes>) {
        let bytes = value.map_or(&[][..], |value| value);
        if !self.is_sealed() && bytes.len() < LARGE && self.encoded.len() < MAX_COPIED {
            put_field(&mut self.encoded, &[bytes]);
        } else {
            self.deferred.push_back(value.cloned().unwrap_or_default());
        }
    }

    /// The next bytes to write.
    pub(crate) fn pending(&mut self) -> [&[u8]; 2] {
        while self.large.is_empty()
            && self.encoded.len() < FULL
            && let Some(value) = self.deferred.pop_front()
        {
            if value.len() < LARGE {
                put_field(&mut self.encoded, &[&value]);
            } else {
                self.encoded.extend_from_slice(&(value.len() as u64).to_le_bytes());
                self.large = value;
            }
        }
        [&self.encoded[self.written..], &self.large]
    }

    pub(crate) fn advance(&mut self, written: usize) {
        let encoded = written.min(self.encoded.len() - self.written);
        self.written += encoded;
        if self.written == self.encoded.len() {
            self.encoded.clear();
            self.written = 0;
        }
        self.large.advance(written - encoded);
        if self.large.is_empty() {
            // An empty view would still keep the whole value alive.
            self.large = Bytes::new();
        }
    }

    /// Moves what is unsent into an output of just that size, and leaves this one for reuse.
    pub(crate) fn take_unsent(&mut self) -> Self {
        let unsent = Self {
            encoded: self.encoded[self.written..].to_vec(),
            written: 0,
            large: std::mem::take(&mut self.large),
            deferred: std::mem::take(&mut self.deferred),
        };
        self.encoded.clear();
        self.encoded.shrink_to(2 * MAX_COPIED);
        self.written = 0;
        unsent
    }
}
