//! Frames that were accepted for sending and have not all been written.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use crate::format::Format;

/// Queued frames are written once they reach this size, so that many share one system call.
const BATCH: usize = 128 << 10;
/// From this size on, giving a frame its own slice in a vectored write is cheaper than copying it.
pub(crate) const LARGE: usize = 16 << 10;
/// Enough for a full batch of the smallest large frames, each behind its prefix.
const MAX_SLICES: usize = 2 * BATCH / LARGE + 2;

#[derive(Default)]
pub(crate) struct SendQueue {
    /// Large frames and the batches between them. All of it goes before `batch`.
    chunks: VecDeque<Bytes>,
    batch: Vec<u8>,
    batch_written: usize,
    len: usize,
}

impl SendQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.len >= BATCH
    }

    #[inline]
    pub(crate) fn push_prefix(&mut self, format: Format, len: usize) {
        format.encode(len, &mut self.batch);
        self.len += format.prefix_len();
    }

    #[inline]
    pub(crate) fn push_copy(&mut self, bytes: &[u8]) {
        self.batch.extend_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: Bytes) {
        if bytes.len() < LARGE {
            return self.push_copy(&bytes);
        }
        let before = Bytes::from(mem::take(&mut self.batch));
        self.len += bytes.len();
        self.chunks.extend([before.slice(mem::take(&mut self.batch_written)..), bytes]);
    }

    /// Writes everything queued and then `tail`, which it advances.
    pub(crate) fn poll_write<W: AsyncWrite + Unpin>(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut W,
        tail: &mut &[u8],
    ) -> Poll<io::Result<()>> {
        while self.len + tail.len() > 0 {
            let stream = Pin::new(&mut *stream);
            let batch = &self.batch[self.batch_written..];
            let written = if batch.len() == self.len + tail.len() {
                ready!(stream.poll_write(cx, batch))?
            } else {
                let parts = self.chunks.iter().map(|chunk| &chunk[..]).chain([batch, *tail]);
                let mut slices = [IoSlice::new(&[]); MAX_SLICES];
                let filled = slices.iter_mut().zip(parts.filter(|part| !part.is_empty()));
                let count = filled.map(|(slice, part)| *slice = IoSlice::new(part)).count();
                ready!(stream.poll_write_vectored(cx, &slices[..count]))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            let queued = written.min(self.len);
            self.advance(queued);
            tail.advance(written - queued);
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut written: usize) {
        self.len -= written;
        while let Some(chunk) = self.chunks.front_mut() {
            if written < chunk.len() {
                return chunk.advance(written);
            }
            written -= chunk.len();
            self.chunks.pop_front();
        }
        self.batch_written += written;
        if self.batch_written == self.batch.len() {
            self.batch.clear();
            self.batch_written = 0;
        }
    }
}

/// A large frame that is written straight from the caller's memory.
///
/// If the caller gives up, the unwritten part is copied to the queue, so the frame is not torn.
pub(crate) struct BorrowedFrame<'a> {
    pub(crate) queue: &'a mut SendQueue,
    pub(crate) unwritten: &'a [u8],
}

impl Drop for BorrowedFrame<'_> {
    fn drop(&mut self) {
        self.queue.push(Bytes::copy_from_slice(self.unwritten));
    }
}
