use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::tls::{self, TlsStream};

/// A connection, perhaps inside TLS.
///
/// A TLS stream that ends without `close_notify` may have been cut, so that read fails with
/// `UnexpectedEof`. Call `shutdown` to end one cleanly.
///
/// ```no_run
/// use tokio::io::AsyncWriteExt;
///
/// # async fn run(mut stream: musterpoint_transport::Stream) -> std::io::Result<()> {
/// println!("greeting {}", stream.tcp().peer_addr()?);
/// stream.write_all(b"hello").await?;
/// stream.flush().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Stream<S = TcpStream>(pub(crate) Inner<S>);

#[derive(Debug)]
pub(crate) enum Inner<S> {
    Plain(S),
    Tls(Box<TlsStream<S>>),
}

impl Stream {
    /// The socket, for its addresses and options.
    pub fn tcp(&self) -> &TcpStream {
        self.get_ref()
    }
}

impl<S> Stream<S> {
    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        match &self.0 {
            Inner::Plain(stream) => stream,
            Inner::Tls(stream) => tls::socket(&**stream),
        }
    }
}

#[cfg(feature = "tls")]
impl<S> Stream<S> {
    /// The certificates that the peer has shown, its own first. There are none without TLS.
    pub fn peer_certificates(&self) -> &[rustls::pki_types::CertificateDer<'static>] {
        self.tls().and_then(|tls| tls.peer_certificates()).unwrap_or_default()
    }

    /// The protocol that was agreed through ALPN, which a caller's own configuration can offer.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.tls()?.alpn_protocol()
    }

    fn tls(&self) -> Option<&rustls::CommonState> {
        if let Inner::Tls(stream) = &self.0 { Some(stream.get_ref().1) } else { None }
    }
}

macro_rules! either {
    ($this:ident.$method:ident($($argument:expr),*)) => {
        match &mut $this.get_mut().0 {
            Inner::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Inner::Tls(stream) => Pin::new(stream).$method($($argument),*).map_err(tls::explain),
        }
    };
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Stream<S> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        either!(self.poll_read(cx, buf))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Stream<S> {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write(cx, buf))
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_shutdown(cx))
    }
}
