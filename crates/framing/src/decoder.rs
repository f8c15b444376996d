//! Finds frames in the bytes received. It does no I/O.

use std::io;
use std::ops::Range;

use bytes::BufMut;
use musterpoint_util::RecvBuffer;

use crate::error::{Cause, Error, hint};
use crate::format::Format;

#[derive(Default)]
pub(crate) struct Decoder {
    pub(crate) buffer: RecvBuffer,
}

impl Decoder {
    /// Where the next frame lies, if all of it is here.
    ///
    /// A bad length is never consumed, so every later call gives the same error.
    #[inline]
    pub(crate) fn peek(&self, format: Format) -> Result<Option<Range<usize>>, Error> {
        let unread = self.buffer.unread();
        let frame =
            format.decode(unread)?.map(|len| format.prefix_len()..format.prefix_len() + len);
        Ok(frame.filter(|frame| frame.end <= unread.len()))
    }

    /// Room for the next read. Call it only when there is no whole frame to take.
    pub(crate) fn room(&mut self, format: Format) -> Result<impl BufMut, Error> {
        let len = format.decode(self.buffer.unread())?.unwrap_or(0);
        // Leave room for the next frame's prefix too, so that it needs no separate read.
        Ok(self.buffer.room(len + 2 * format.prefix_len()).map_err(io::Error::from)?)
    }

    /// Checks that the stream ended between frames.
    pub(crate) fn finish(&self, format: Format) -> Result<(), Error> {
        let (unread, prefix_len) = (self.buffer.unread(), format.prefix_len());
        let (part, expected, got) = match format.decode(unread)? {
            None if unread.is_empty() => return Ok(()),
            None => ("length prefix", prefix_len, unread.len()),
            Some(len) => ("frame", len, unread.len() - prefix_len),
        };
        Err(Error::new(Cause::Truncated { part, expected, got, hint: hint(unread) }))
    }
}
