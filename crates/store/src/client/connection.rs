//! One connection to a store: its greeting, and buffered requests and replies.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use musterpoint_proto::greeting::{Dialect, Role};
use musterpoint_proto::kv::reply::{Decoder, Reply, Shape};
use musterpoint_transport::Stream;
use musterpoint_util::RecvBuffer;
use tokio::io::{AsyncReadExt, AsyncWrite};

use crate::greet::greet;

/// An output buffer that has grown past this is let go once it is empty.
const MAX_KEPT: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) stream: Stream,
    pub(super) dialect: Dialect,
    input: RecvBuffer,
    decoder: Decoder,
    output: BytesMut,
}

impl Connection {
    pub(super) async fn greet(
        mut stream: Stream,
        role: Role,
        max_reply_len: usize,
    ) -> io::Result<Self> {
        let dialect = greet(&mut stream, role).await?;
        let (input, decoder) = (RecvBuffer::default(), Decoder::new(max_reply_len));
        Ok(Self { stream, dialect, input, decoder, output: BytesMut::new() })
    }

    pub(super) fn queue(&mut self, request: &[u8]) {
        self.output.extend_from_slice(request);
    }

    pub(super) fn unsent(&self) -> usize {
        self.output.len()
    }

    /// Writes what is queued while it waits for the next reply. Cancel safe.
    pub(super) async fn reply(&mut self, shape: Shape) -> io::Result<Reply> {
        poll_fn(|cx| {
            _ = self.poll_flush(cx)?;
            self.poll_reply(cx, shape)
        })
        .await
    }

    pub(super) async fn read_byte(&mut self) -> io::Result<u8> {
        Ok(self.reply(Shape::fixed(1)).await?.map_err(io::Error::other)?[0])
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let was_large = self.output.capacity() > MAX_KEPT;
        while !self.output.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.output.advance(written),
            }
        }
        if was_large || self.output.try_reclaim(MAX_KEPT) {
            self.output = BytesMut::new();
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    pub(super) fn poll_reply(
        &mut self,
        cx: &mut Context<'_>,
        shape: Shape,
    ) -> Poll<io::Result<Reply>> {
        loop {
            if let Some(reply) = self.decoder.decode(&mut self.input, shape)? {
                return Poll::Ready(Ok(reply));
            }
            let mut room = self.input.room(self.decoder.needed())?;
            match ready!(pin!(self.stream.read_buf(&mut room)).poll(cx))? {
                0 => {
                    let message = "the server closed the connection";
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, message)));
                }
                len => self.input.record_read(len),
            }
        }
    }
}
