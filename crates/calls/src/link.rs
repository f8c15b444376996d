//! Messages over a framed connection, for either side.

use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use futures::SinkExt;
use musterpoint_framing::{self as framing, Encoding, Framed, Typed};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::message::Header;

/// A frame up to this long is copied from a buffer that is kept, which saves two allocations.
const MAX_COPIED: usize = 1 << 10;

pub(crate) struct Link<S> {
    framed: Framed<S>,
    encoding: Encoding,
    /// Empty between frames.
    buffer: Vec<u8>,
    is_flushed: bool,
}

/// The part of a frame that follows its header.
pub(crate) struct Body<'a> {
    pub(crate) bytes: &'a [u8],
    encoding: Encoding,
}

impl Body<'_> {
    pub(crate) fn decode<T: DeserializeOwned>(&self) -> Result<T, framing::Error> {
        self.encoding.decode(self.bytes)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    pub(crate) fn new<In, Out>(connection: Typed<S, In, Out>) -> Self {
        let (framed, encoding) = connection.into_parts();
        Self { framed, encoding, buffer: Vec::new(), is_flushed: false }
    }

    /// Gives `None` if the peer has closed.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Option<(Header, Body<'_>)>>> {
        let Some(frame) = ready!(pin!(self.framed.recv_slice()).poll(cx))? else {
            return Poll::Ready(Ok(None));
        };
        let (header, bytes) = Header::decode(frame)?;
        Poll::Ready(Ok(Some((header, Body { bytes, encoding: self.encoding }))))
    }

    /// Whether little enough is unwritten to take on more work. If not, the task is woken later.
    pub(crate) fn has_room(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        Ok(self.framed.poll_ready_unpin(cx)?.is_ready())
    }

    /// After an error, nothing has been queued.
    pub(crate) fn queue(
        &mut self,
        header: Header,
        body: &impl Serialize,
    ) -> Result<(), framing::Error> {
        let frame = header.append_to(mem::take(&mut self.buffer));
        self.queue_frame(self.encoding.append(body, frame)?)
    }

    pub(crate) fn queue_text(&mut self, header: Header, text: &str) -> Result<(), framing::Error> {
        let mut frame = header.append_to(mem::take(&mut self.buffer));
        frame.extend(text.as_bytes());
        self.queue_frame(frame)
    }

    /// Writes what it can. If that is not all, the task is woken later.
    pub(crate) fn flush(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        self.is_flushed = self.is_flushed || self.framed.poll_flush_unpin(cx)?.is_ready();
        Ok(())
    }

    /// Ends the stream in good order if that takes no waiting. Nobody needs what is unwritten.
    pub(crate) fn close(&mut self, cx: &mut Context<'_>) {
        _ = self.framed.poll_close_unpin(cx);
    }

    fn queue_frame(&mut self, mut frame: Vec<u8>) -> Result<(), framing::Error> {
        self.is_flushed = false;
        if frame.len() > MAX_COPIED {
            return self.framed.start_send_unpin(frame.into());
        }
        let queued = self.framed.queue_bytes(&frame);
        frame.clear();
        self.buffer = frame;
        queued
    }
}
