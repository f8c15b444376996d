use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures::{Sink, SinkExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadHalf, WriteHalf};

use crate::encoding::Encoding;
use crate::{Error, Framed};

/// Receives values of type `In` and sends values of type `Out`, one in each frame.
///
/// It has the limits and the cancel safety of the [`Framed`] that it was made from, and is a
/// [`Stream`] and a [`Sink`] as that is. A frame that cannot be decoded is an error that does not
/// end the stream.
///
/// ```
/// use musterpoint_framing::Framed;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), musterpoint_framing::Error> {
/// # let (near, far) = tokio::io::duplex(64);
/// let mut client = Framed::new(near).postcard::<u64, (u32, u32)>();
/// let mut server = Framed::new(far).postcard::<(u32, u32), u64>();
///
/// client.send_message(&(6, 7)).await?;
/// assert_eq!(server.recv_message().await?, Some((6, 7)));
/// # Ok(())
/// # }
/// ```
pub struct Typed<S, In, Out> {
    framed: Framed<S>,
    encoding: Encoding,
    messages: PhantomData<fn(Out) -> In>,
}

impl<S> Framed<S> {
    /// Carries values in postcard, which is compact, and needs the same types at both ends.
    ///
    /// Do not receive a sequence of elements that take no bytes, such as `Vec<()>`, from a peer
    /// that is not trusted. The frame's size would not limit the time that it takes to decode.
    pub fn postcard<In, Out>(self) -> Typed<S, In, Out> {
        Typed::new(self, Encoding::Postcard)
    }

    /// Carries values in JSON, which other languages read, and which lets a type gain fields.
    pub fn json<In, Out>(self) -> Typed<S, In, Out> {
        Typed::new(self, Encoding::Json)
    }
}

impl<S, In, Out> Typed<S, In, Out> {
    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        self.framed.get_ref()
    }

    /// The stream underneath. Reading or writing it in the middle of a frame corrupts the framing.
    pub fn get_mut(&mut self) -> &mut S {
        self.framed.get_mut()
    }

    /// Goes back to bytes, from which other types can follow. Nothing that is buffered is lost.
    pub fn into_inner(self) -> Framed<S> {
        self.framed
    }

    #[doc(hidden)]
    pub fn into_parts(self) -> (Framed<S>, Encoding) {
        (self.framed, self.encoding)
    }

    /// Splits into a receiving and a sending half, as [`Framed::split`] does.
    #[expect(clippy::type_complexity, reason = "an alias would be one more public name")]
    pub fn split(self) -> (Typed<ReadHalf<S>, In, Out>, Typed<WriteHalf<S>, In, Out>)
    where
        S: AsyncRead + AsyncWrite,
    {
        let (reader, writer) = self.framed.split();
        (Typed::new(reader, self.encoding), Typed::new(writer, self.encoding))
    }

    fn new(framed: Framed<S>, encoding: Encoding) -> Self {
        Self { framed, encoding, messages: PhantomData }
    }
}

impl<S: AsyncRead + Unpin, In: DeserializeOwned, Out> Typed<S, In, Out> {
    /// Receives the next message, or `None` if the peer closed between messages.
    ///
    /// # Errors
    ///
    /// [`Decode`](crate::ErrorKind::Decode) if the frame is not an `In`, which leaves the stream
    /// usable. Otherwise as for [`Framed::recv_bytes`].
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a partly received message is kept for the next call.
    pub async fn recv_message(&mut self) -> Result<Option<In>, Error> {
        self.framed.recv_slice().await?.map(|frame| self.encoding.decode(frame)).transpose()
    }
}

impl<S: AsyncWrite + Unpin, In, Out: Serialize> Typed<S, In, Out> {
    /// Sends a message, behind any that are queued, and flushes.
    ///
    /// # Errors
    ///
    /// [`Encode`](crate::ErrorKind::Encode) if the encoding cannot express the value, which leaves
    /// the stream usable. Otherwise as for [`Framed::send_bytes`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Framed::send_bytes`].
    pub async fn send_message(&mut self, message: &Out) -> Result<(), Error> {
        self.framed.send_bytes(self.encoding.encode(message)?).await
    }

    /// Queues a message, so that many small ones share a write. Follow it with a send or a flush.
    ///
    /// # Errors
    ///
    /// As for [`send_message`](Self::send_message).
    ///
    /// # Cancel safety
    ///
    /// As for [`Framed::send_bytes`].
    pub async fn feed_message(&mut self, message: &Out) -> Result<(), Error> {
        self.framed.feed_bytes(self.encoding.encode(message)?).await
    }

    /// Writes everything that is queued, as [`Framed::flush`] does.
    ///
    /// # Errors
    ///
    /// If the stream fails.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the next call goes on where this one stopped.
    pub async fn flush(&mut self) -> Result<(), Error> {
        self.framed.flush().await
    }

    /// Flushes, and then ends the stream in this direction, as [`Framed::shutdown`] does.
    ///
    /// # Errors
    ///
    /// As for [`flush`](Self::flush).
    ///
    /// # Cancel safety
    ///
    /// As for [`flush`](Self::flush).
    pub async fn shutdown(&mut self) -> Result<(), Error> {
        self.framed.shutdown().await
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin, In: DeserializeOwned, Out: Serialize> Typed<S, In, Out> {
    /// Sends `request`, and receives the next message as its reply.
    ///
    /// # Errors
    ///
    /// As for sending and receiving. If the peer closes first, it is an [`Io`](crate::ErrorKind::Io)
    /// error of the kind `UnexpectedEof`.
    ///
    /// # Cancel safety
    ///
    /// Not cancel safe: no bytes are lost, but the reply would go to the next call.
    pub async fn request(&mut self, request: &Out) -> Result<In, Error> {
        self.send_message(request).await?;
        let closed =
            || io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed before replying");
        self.recv_message().await?.ok_or_else(|| closed().into())
    }
}

impl<S: AsyncRead + Unpin, In: DeserializeOwned, Out> Stream for Typed<S, In, Out> {
    type Item = Result<In, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = self.framed.poll_next_unpin(cx);
        next.map(|next| next.map(|frame| self.encoding.decode(&frame?)))
    }
}

impl<S: AsyncWrite + Unpin, In, Out: Serialize> Sink<Out> for Typed<S, In, Out> {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.framed.poll_ready_unpin(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Out) -> Result<(), Error> {
        let frame = self.encoding.encode(&message)?;
        self.framed.start_send_unpin(frame.into())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.framed.poll_flush_unpin(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.framed.poll_close_unpin(cx)
    }
}

impl<S: fmt::Debug, In, Out> fmt::Debug for Typed<S, In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { framed, encoding, .. } = self;
        f.debug_struct("Typed").field("framed", framed).field("encoding", encoding).finish()
    }
}
