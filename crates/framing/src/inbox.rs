//! The decoder: received bytes in, frames out, and the size of the next read. It does no I/O.

use std::mem;

use bytes::buf::Limit;
use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::error::{Cause, Error};
use crate::format::Format;

/// The first read is small, since most connections only ever carry small messages.
const MIN_READ: usize = 4 << 10;
/// Reads that come back full double up to this size, which still fits a core's cache.
const MAX_READ: usize = 256 << 10;
/// A frame over this size takes its buffer with it, so that an idle connection does not keep it.
const MAX_KEPT: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Inbox {
    /// Bytes that are being cut into frames. Cutting `Bytes` is cheaper than cutting `BytesMut`.
    ready: Bytes,
    /// The start of a frame, and room for the next read. Empty unless `ready` is.
    filling: BytesMut,
    read_size: usize,
    /// How much the last read was offered, to tell whether it came back full.
    offered: usize,
    /// The size of the last large frame. The peer has paid for that much room in advance.
    earned: usize,
}

impl Inbox {
    /// Takes the next frame if all of it is here. A bad length stays, so the error repeats.
    #[inline]
    pub(crate) fn next_frame(&mut self, format: Format) -> Result<Option<Bytes>, Error> {
        let Some(len) = format.decode(self.unread())? else { return Ok(None) };
        let end = format.prefix_len() + len;
        if self.unread().len() < end {
            return Ok(None);
        }
        if self.ready.is_empty() {
            self.ready = mem::take(&mut self.filling).freeze();
        }
        let frame = self.ready.slice(format.prefix_len()..end);
        self.ready.advance(end);
        if len > MAX_READ {
            self.earned = end.min(MAX_KEPT);
            if len > MAX_KEPT {
                self.ready = Bytes::copy_from_slice(&self.ready);
            }
        }
        Ok(Some(frame))
    }

    /// Room for the next read. Call it only when there is no whole frame to take.
    pub(crate) fn room(&mut self, format: Format) -> Limit<&mut BytesMut> {
        if self.filling.capacity() == 0 {
            // This reuses the allocation if every frame that was cut from it has been dropped.
            self.filling = mem::take(&mut self.ready).into();
        }
        let held = self.filling.len();
        let read_size = self.read_size.max(MIN_READ);
        self.offered = match format.decode(&self.filling) {
            // Stop after the next prefix, so that next to nothing is moved to the next buffer.
            Ok(Some(len)) if len > read_size => {
                let wanted = 2 * format.prefix_len() + len - held;
                let spare = self.filling.capacity() - held;
                let paid_for = held.max(self.earned).max(read_size);
                wanted.min(if spare >= paid_for / 2 { spare } else { paid_for })
            }
            _ => read_size,
        };
        self.filling.reserve(self.offered);
        (&mut self.filling).limit(self.offered)
    }

    pub(crate) fn record_read(&mut self, len: usize) {
        if len == self.offered {
            self.read_size = (2 * self.read_size).clamp(2 * MIN_READ, MAX_READ);
        }
    }

    /// Checks that the stream ended between frames.
    pub(crate) fn finish(&self, format: Format) -> Result<(), Error> {
        let (held, prefix_len) = (self.unread().len(), format.prefix_len());
        let (part, expected, got) = match format.decode(self.unread())? {
            None if held == 0 => return Ok(()),
            None => ("length prefix", prefix_len, held),
            Some(len) => ("frame", len, held - prefix_len),
        };
        Err(Error::new(Cause::Truncated { part, expected, got }))
    }

    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        if self.ready.is_empty() { &self.filling } else { &self.ready }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_bytes_received_and_not_the_length_announced() {
        let (format, mut inbox) = (Format::default(), Inbox::default());
        inbox.room(format).put_i32_le(64 << 20);
        for _ in 0..2000 {
            let mut room = inbox.room(format);
            let len = room.remaining_mut().min(1000);
            room.put_bytes(0, len);
            inbox.record_read(len);
            assert_eq!(inbox.next_frame(format).unwrap(), None);
            assert!(inbox.filling.capacity() <= 4 * inbox.unread().len() + 2 * MIN_READ);
        }
    }
}
