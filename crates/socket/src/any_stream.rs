use std::fmt::{Debug, Display};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
#[cfg(unix)]
use tokio::net::UnixStream;

use crate::Peer;
use crate::activity::Activity;

/// A connection over TCP or a Unix socket, as `bind_any` and `connect_any` give.
///
/// ```no_run
/// use tokio::io::AsyncWriteExt;
///
/// # async fn run(mut stream: musterpoint_socket::AnyStream) -> std::io::Result<()> {
/// if stream.peer()?.user_id() == Some(0) {
///     stream.write_all(b"hello, root").await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct AnyStream {
    socket: Socket,
    activity: Option<Arc<Activity>>,
}

#[derive(Debug)]
enum Socket {
    Tcp(TcpStream),
    #[cfg(unix)]
    Unix(UnixStream),
}

macro_rules! either {
    ($socket:expr, $stream:ident => $call:expr) => {
        match $socket {
            Socket::Tcp($stream) => $call,
            #[cfg(unix)]
            Socket::Unix($stream) => $call,
        }
    };
}

impl AnyStream {
    /// Who is at the other end of the socket.
    ///
    /// # Errors
    ///
    /// If the system no longer knows, as after a reset.
    pub fn peer(&self) -> io::Result<Peer> {
        match &self.socket {
            Socket::Tcp(stream) => stream.peer_addr().map(Peer::from),
            #[cfg(unix)]
            Socket::Unix(stream) => stream.peer_cred().map(Peer::from_credentials),
        }
    }

    /// The socket, if it is a TCP one.
    pub fn tcp(&self) -> Option<&TcpStream> {
        match &self.socket {
            Socket::Tcp(stream) => Some(stream),
            #[cfg(unix)]
            Socket::Unix(_) => None,
        }
    }

    /// The socket, if it is a Unix one.
    #[cfg(unix)]
    pub fn unix(&self) -> Option<&UnixStream> {
        if let Socket::Unix(stream) = &self.socket { Some(stream) } else { None }
    }

    #[doc(hidden)]
    pub fn watch(&mut self) -> Arc<Activity> {
        Arc::clone(self.activity.insert(Arc::default()))
    }

    /// Is ready once a read would not wait. tokio's readiness alone can be a guess.
    #[doc(hidden)]
    pub fn poll_input(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(&self.socket, stream => loop {
            ready!(stream.poll_read_ready(cx))?;
            let peek = || SockRef::from(stream).peek(&mut [MaybeUninit::uninit()]);
            match stream.try_io(Interest::READABLE, peek) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                peeked => return Poll::Ready(peeked.map(drop)),
            }
        })
    }

    #[inline]
    fn note_write(&self, polled: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let (Some(activity), Poll::Ready(Ok(1..))) = (&self.activity, &polled) {
            activity.note_write();
        }
        polled
    }
}

impl From<TcpStream> for AnyStream {
    fn from(stream: TcpStream) -> Self {
        Self { socket: Socket::Tcp(stream), activity: None }
    }
}

#[cfg(unix)]
impl From<UnixStream> for AnyStream {
    fn from(stream: UnixStream) -> Self {
        Self { socket: Socket::Unix(stream), activity: None }
    }
}

#[cfg(unix)]
impl AsFd for AnyStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(&self.socket, stream => stream.as_fd())
    }
}

impl AsyncRead for AnyStream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let polled = either!(&mut self.socket, stream => Pin::new(stream).poll_read(cx, buf));
        self.activity.take_if(|activity| {
            activity.note_read(buf.filled().len() > before);
            activity.has_received()
        });
        polled
    }
}

impl AsyncWrite for AnyStream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let polled = either!(&mut self.socket, stream => Pin::new(stream).poll_write(cx, buf));
        self.note_write(polled)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled =
            either!(&mut self.socket, stream => Pin::new(stream).poll_write_vectored(cx, bufs));
        self.note_write(polled)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(&mut self.socket, stream => Pin::new(stream).poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(&mut self.socket, stream => Pin::new(stream).poll_shutdown(cx))
    }
}

/// A request's extensions then hold an `Option<Peer>`.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for AnyStream {
    type ConnectInfo = Option<Peer>;

    fn connect_info(&self) -> Option<Peer> {
        self.peer().ok()
    }
}

/// What an acceptor or a connector gives: a [`TcpStream`], or an [`AnyStream`].
pub trait SocketStream: Sealed + AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {
    /// How its peer is named: by a [`SocketAddr`], or by a [`Peer`].
    type Peer: Copy + Debug + Display + Send + Sync + 'static;

    #[doc(hidden)]
    const MAY_BE_UNIX: bool;

    #[doc(hidden)]
    fn from_any(stream: AnyStream) -> Self;

    #[doc(hidden)]
    fn name_peer(peer: Peer) -> Self::Peer;
}

/// It is not exported, so no other crate can implement [`SocketStream`].
pub trait Sealed {}

impl Sealed for TcpStream {}
impl Sealed for AnyStream {}

const ONLY_TCP: &str = "Unix endpoints are refused unless the caller takes an AnyStream";

impl SocketStream for TcpStream {
    type Peer = SocketAddr;

    const MAY_BE_UNIX: bool = false;

    fn from_any(stream: AnyStream) -> Self {
        match stream.socket {
            Socket::Tcp(stream) => stream,
            #[cfg(unix)]
            Socket::Unix(_) => unreachable!("{ONLY_TCP}"),
        }
    }

    fn name_peer(peer: Peer) -> SocketAddr {
        peer.addr().expect(ONLY_TCP)
    }
}

impl SocketStream for AnyStream {
    type Peer = Peer;

    const MAY_BE_UNIX: bool = true;

    fn from_any(stream: Self) -> Self {
        stream
    }

    fn name_peer(peer: Peer) -> Peer {
        peer
    }
}
