//! The decoder: received bytes in, frames out, and the size of the next read. It does no I/O.

use std::mem;
use std::ops::Range;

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
    consumed: usize,
    /// The start of a frame, and room for the next read. Empty unless `ready` is.
    filling: BytesMut,
    read_size: usize,
    /// How much the last read was offered, to tell whether it came back full.
    offered: usize,
    /// The size of the last large frame. The peer has paid for that much room in advance.
    earned: usize,
}

impl Inbox {
    /// Where the next frame lies, if all of it is here. A bad length stays, so the error repeats.
    #[inline]
    pub(crate) fn peek(&self, format: Format) -> Result<Option<Range<usize>>, Error> {
        let unread = self.unread();
        let frame =
            format.decode(unread)?.map(|len| format.prefix_len()..format.prefix_len() + len);
        Ok(frame.filter(|frame| frame.end <= unread.len()))
    }

    /// Consumes the frame that [`Self::peek`] found, and lends it.
    #[inline]
    pub(crate) fn lend(&mut self, frame: Range<usize>) -> &[u8] {
        let frame = self.consume(frame);
        &self.ready[frame]
    }

    /// Consumes the frame that [`Self::peek`] found, and gives a share of its buffer.
    #[inline]
    pub(crate) fn take(&mut self, frame: Range<usize>) -> Bytes {
        let frame = self.consume(frame);
        let frame = self.ready.slice(frame);
        if frame.len() > MAX_KEPT {
            self.let_go();
        }
        frame
    }

    #[inline]
    fn consume(&mut self, frame: Range<usize>) -> Range<usize> {
        if !self.filling.is_empty() {
            self.ready = mem::take(&mut self.filling).freeze();
        }
        if frame.end > MAX_READ {
            self.earned = frame.end.min(MAX_KEPT);
        }
        let start = self.consumed;
        self.consumed += frame.end;
        start + frame.start..self.consumed
    }

    #[cold]
    fn let_go(&mut self) {
        (self.ready, self.consumed) = (Bytes::copy_from_slice(self.unread()), 0);
    }

    /// Room for the next read. Call it only when there is no whole frame to take.
    pub(crate) fn room(&mut self, format: Format) -> Limit<&mut BytesMut> {
        if self.consumed > MAX_KEPT + MAX_READ {
            self.let_go();
        }
        if self.filling.capacity() == 0 {
            self.ready.advance(mem::take(&mut self.consumed));
            // This reuses the allocation if every frame that was cut from it has been dropped.
            self.filling = mem::take(&mut self.ready).into();
            // Asking for more than is left moves back to its start, which is still in the cache.
            _ = self.filling.try_reclaim(self.filling.capacity() - self.filling.len() + 1);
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
        if self.filling.is_empty() { &self.ready[self.consumed..] } else { &self.filling }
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
            assert_eq!(inbox.peek(format).unwrap(), None);
            assert!(inbox.filling.capacity() <= 4 * inbox.unread().len() + 2 * MIN_READ);
        }
    }
}
