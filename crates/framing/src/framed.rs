use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::{Sink, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadHalf, WriteHalf};

use crate::decoder::Decoder;
use crate::error::Error;
use crate::format::{Format, Prefix};
use crate::progress::{MinProgress, Progress};
use crate::send_queue::{BorrowedFrame, LARGE, SendQueue};

/// Sends and receives whole messages over a byte stream.
///
/// It receives if `S` can be read and sends if `S` can be written, so its halves are `Framed` too.
/// It is also a [`Stream`] of frames, which ends after an error, and a [`Sink`] for them.
///
/// Any call can be given a deadline with `tokio::time::timeout`.
///
/// ```no_run
/// use musterpoint_framing::{Framed, Prefix};
///
/// # async fn run(stream: tokio::io::DuplexStream) -> std::io::Result<()> {
/// let mut framed = Framed::new(stream).prefix(Prefix::U32Be).max_frame_len(1 << 20);
/// framed.send_bytes("ping").await?;
/// let reply = framed.recv_bytes().await?;
/// # Ok(())
/// # }
/// ```
pub struct Framed<S> {
    stream: S,
    format: Format,
    decoder: Decoder,
    queue: SendQueue,
    receive_failed: bool,
    min_progress: MinProgress,
    progress: Option<Box<Progress>>,
}

impl<S> Framed<S> {
    /// Frames `stream` as TVM does, with a limit of 64 MiB.
    pub fn new(stream: S) -> Self {
        Self::with_format(stream, Format::default())
    }

    /// Sets how lengths are written.
    #[must_use]
    pub fn prefix(mut self, prefix: Prefix) -> Self {
        self.format.prefix = prefix;
        self
    }

    /// Sets the longest message that may be sent or received.
    #[must_use]
    pub fn max_frame_len(mut self, bytes: usize) -> Self {
        self.format.max_frame_len = bytes;
        self
    }

    /// Fails a receive if a frame has begun, and neither its end nor `bytes` more come in each
    /// `period`. The default is 8 KiB in 30 s, and 0 bytes turns the check off.
    #[must_use]
    pub fn min_progress(mut self, bytes: usize, period: Duration) -> Self {
        self.min_progress = MinProgress { bytes, period };
        self
    }

    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    /// The stream underneath. Reading or writing it in the middle of a frame corrupts the framing.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.stream
    }

    /// Gives back the stream, with the bytes that were read from it and not yet returned.
    ///
    /// Frames that have not been flushed are lost.
    pub fn into_parts(self) -> (S, Bytes) {
        (self.stream, Bytes::copy_from_slice(self.decoder.buffer.unread()))
    }

    /// Splits into a receiving and a sending half, each of which keeps its buffered bytes.
    ///
    /// ```no_run
    /// # async fn run(framed: musterpoint_framing::Framed<tokio::io::DuplexStream>) -> std::io::Result<()> {
    /// let (mut receiver, mut sender) = framed.split();
    /// let (sent, received) = tokio::join!(sender.send_bytes("ping"), receiver.recv_bytes());
    /// # Ok(())
    /// # }
    /// ```
    pub fn split(self) -> (Framed<ReadHalf<S>>, Framed<WriteHalf<S>>)
    where
        S: AsyncRead + AsyncWrite,
    {
        self.split_with(tokio::io::split)
    }

    /// Like [`split`](Self::split), with the stream's own way to split, such as
    /// `TcpStream::into_split`, which needs no lock.
    pub fn split_with<R, W>(self, split: impl FnOnce(S) -> (R, W)) -> (Framed<R>, Framed<W>) {
        let Self { stream, format, decoder, queue, receive_failed, min_progress, progress } = self;
        let (reader, writer) = split(stream);
        (
            Framed {
                decoder,
                receive_failed,
                min_progress,
                progress,
                ..Framed::with_format(reader, format)
            },
            Framed { queue, ..Framed::with_format(writer, format) },
        )
    }

    fn with_format(stream: S, format: Format) -> Self {
        let (decoder, queue, min_progress) = Default::default();
        Self { stream, format, decoder, queue, receive_failed: false, min_progress, progress: None }
    }
}

impl<S: AsyncRead + Unpin> Framed<S> {
    /// Receives the next message, or `None` if the peer closed between messages.
    ///
    /// A message shares the buffer that it was read into. Copy a small one to keep it for long.
    ///
    /// ```no_run
    /// # async fn run(mut framed: musterpoint_framing::Framed<tokio::io::DuplexStream>) -> std::io::Result<()> {
    /// while let Some(message) = framed.recv_bytes().await? {
    ///     println!("{} bytes", message.len());
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidLength`](crate::ErrorKind::InvalidLength) if the peer announces a length outside
    /// the limit, [`Truncated`](crate::ErrorKind::Truncated) if the stream ends inside a frame,
    /// [`Stalled`](crate::ErrorKind::Stalled) if a frame comes too slowly, and
    /// [`Io`](crate::ErrorKind::Io) if the stream fails.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a partly received message is kept for the next call.
    pub async fn recv_bytes(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Like [`recv_bytes`](Self::recv_bytes), and lends the message until the next call.
    ///
    /// That saves counting references, which is much of the cost of a small message.
    ///
    /// # Errors
    ///
    /// As for [`recv_bytes`](Self::recv_bytes).
    ///
    /// # Cancel safety
    ///
    /// As for [`recv_bytes`](Self::recv_bytes).
    #[inline]
    pub async fn recv_slice(&mut self) -> Result<Option<&[u8]>, Error> {
        let frame = poll_fn(|cx| self.poll_frame(cx)).await?;
        Ok(frame.map(|frame| self.decoder.buffer.lend(frame)))
    }

    #[inline]
    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.poll_frame(cx).map_ok(|frame| frame.map(|frame| self.decoder.buffer.take(frame)))
    }

    #[inline]
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Range<usize>>, Error>> {
        match self.decoder.peek(self.format)? {
            Some(frame) => Poll::Ready(Ok(Some(frame))),
            None => self.poll_fill(cx),
        }
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Range<usize>>, Error>> {
        loop {
            let read = pin!(self.stream.read_buf(&mut self.decoder.room(self.format)?)).poll(cx);
            let Poll::Ready(read) = read else { return self.poll_stall(cx).map(Err) };
            match read? {
                0 => return Poll::Ready(self.decoder.finish(self.format).map(|()| None)),
                len => self.decoder.buffer.record_read(len),
            }
            if let Some(frame) = self.decoder.peek(self.format)? {
                if let Some(progress) = &mut self.progress {
                    progress.end_frame();
                }
                return Poll::Ready(Ok(Some(frame)));
            }
        }
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        match self.decoder.buffer.unread().len() {
            0 => Poll::Pending,
            held => self.progress.get_or_insert_default().poll_stall(cx, self.min_progress, held),
        }
    }
}

impl<S: AsyncWrite + Unpin> Framed<S> {
    /// Sends a message, behind any that are queued, and flushes. A large one is not copied.
    ///
    /// ```no_run
    /// # async fn run(mut framed: musterpoint_framing::Framed<tokio::io::DuplexStream>) -> std::io::Result<()> {
    /// framed.send_bytes("text").await?;
    /// framed.send_bytes([1, 2, 3]).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`TooLong`](crate::ErrorKind::TooLong) if the message is over the limit, which leaves the
    /// stream usable, and [`Io`](crate::ErrorKind::Io) if the stream fails.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the message is taken whole or not at all, and what is left of it goes out with
    /// the next send or [`flush`](Self::flush). It is taken on the first poll unless 128 KiB are
    /// still queued, so always when the last send or flush ran to its end.
    pub async fn send_bytes(&mut self, message: impl AsRef<[u8]>) -> Result<(), Error> {
        self.feed_bytes(message).await?;
        self.flush().await
    }

    /// Queues a message, so that many small ones share a write. Follow it with a send or a flush.
    ///
    /// ```no_run
    /// # async fn run(mut framed: musterpoint_framing::Framed<tokio::io::DuplexStream>) -> std::io::Result<()> {
    /// for number in 0..1000_u32 {
    ///     framed.feed_bytes(number.to_le_bytes()).await?;
    /// }
    /// framed.flush().await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`send_bytes`](Self::send_bytes).
    ///
    /// # Cancel safety
    ///
    /// As for [`send_bytes`](Self::send_bytes).
    #[inline]
    pub async fn feed_bytes(&mut self, message: impl AsRef<[u8]>) -> Result<(), Error> {
        let message = message.as_ref();
        self.format.check(message.len())?;
        poll_fn(|cx| self.poll_room(cx)).await?;
        self.queue.push_prefix(self.format, message.len());
        if message.len() < LARGE {
            self.queue.push_copy(message);
            return Ok(());
        }
        let mut frame = BorrowedFrame { queue: &mut self.queue, unwritten: message };
        Ok(poll_fn(|cx| frame.queue.poll_write(cx, &mut self.stream, &mut frame.unwritten)).await?)
    }

    /// Queues a copy, however much is queued already.
    #[doc(hidden)]
    #[inline]
    pub fn queue_bytes(&mut self, message: &[u8]) -> Result<(), Error> {
        self.format.check(message.len())?;
        self.queue.push_prefix(self.format, message.len());
        self.queue.push_copy(message);
        Ok(())
    }

    /// Writes everything that is queued.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the stream fails.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the next call goes on where this one stopped.
    pub async fn flush(&mut self) -> Result<(), Error> {
        poll_fn(|cx| Pin::new(&mut *self).poll_flush(cx)).await
    }

    /// Flushes, and then ends the stream in this direction. Receiving can go on.
    ///
    /// # Errors
    ///
    /// As for [`flush`](Self::flush).
    ///
    /// # Cancel safety
    ///
    /// As for [`flush`](Self::flush).
    pub async fn shutdown(&mut self) -> Result<(), Error> {
        poll_fn(|cx| Pin::new(&mut *self).poll_close(cx)).await
    }

    #[inline]
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.queue.is_full() { self.poll_drain(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.queue.poll_write(cx, &mut self.stream, &mut &[][..]).map_err(Error::from)
    }
}

impl<S: AsyncRead + Unpin> Stream for Framed<S> {
    type Item = Result<Bytes, Error>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.receive_failed {
            return Poll::Ready(None);
        }
        let received = ready!(self.poll_recv(cx));
        self.receive_failed = received.is_err();
        Poll::Ready(received.transpose())
    }
}

impl<S: AsyncWrite + Unpin> Sink<Bytes> for Framed<S> {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_room(cx)
    }

    #[inline]
    fn start_send(self: Pin<&mut Self>, message: Bytes) -> Result<(), Error> {
        let Self { format, queue, .. } = self.get_mut();
        format.check(message.len())?;
        queue.push_prefix(*format, message.len());
        queue.push(message);
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx).map_err(Error::from)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx).map_err(Error::from)
    }
}

impl<S: fmt::Debug> fmt::Debug for Framed<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Framed")
            .field("stream", &self.stream)
            .field("format", &self.format)
            .field("unread", &self.decoder.buffer.unread().len())
            .field("unwritten", &self.queue.len())
            .finish()
    }
}
