use std::error::Error;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use futures::channel::oneshot;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower_service::Service;

use crate::Closing;

/// hyper's own limit for the headers of HTTP/1.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A [`Server`](crate::Server)'s handler that serves an axum router, or tonic's routes as one.
///
/// The router then has all that a server gives: its caps, proxies, TLS greeting, drain and restart.
/// Requests carry the peer as `ConnectInfo`. A connection is closed after 30 s without its first
/// request, or over HTTP/1 without the headers of the next. HTTP/2 needs axum's `http2` feature.
///
/// ```no_run
/// use musterpoint_acceptor::{Server, serve_axum};
///
/// # async fn run(server: Server, router: axum::Router) -> std::io::Result<()> {
/// server.max_connections_per_address(100).with_state(router).run(serve_axum).await?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// If the connection fails, or the client does not speak HTTP.
///
/// # Cancel safety
///
/// Dropping the future closes the connection, unless that has been upgraded, as to a WebSocket.
pub async fn serve_axum(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: impl Copy + Send + Sync + 'static,
    closing: Closing,
    router: Router,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    // This prepares the routes once, and not for each request.
    let (router, has_asked): (Router, _) =
        (router.with_state(()), Arc::new(AtomicBool::new(false)));
    let service = hyper::service::service_fn({
        let has_asked = Arc::clone(&has_asked);
        move |mut request: Request<_>| {
            has_asked.store(true, Ordering::Relaxed);
            request.extensions_mut().insert(ConnectInfo(peer));
            router.clone().call(request)
        }
    });
    let (open, closed) = oneshot::channel();
    let serving = async {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new());
        let stream = TokioIo::new(Tracked { stream, _open: open });
        let mut connection = pin!(builder.serve_connection_with_upgrades(stream, service));
        if let Some(result) = closing.interrupt(connection.as_mut()).await {
            return result;
        }
        connection.as_mut().graceful_shutdown();
        connection.await
    };
    let stays_silent = async {
        tokio::time::sleep(FIRST_REQUEST_TIMEOUT).await;
        !has_asked.load(Ordering::Relaxed)
    };
    let result = tokio::select! {
        result = serving => result,
        true = stays_silent => Ok(()),
    };
    // An upgraded connection lives on in a task of axum's, and still counts against the caps.
    _ = closed.await;
    result.or_else(|error| if is_only_idle(&*error) { Ok(()) } else { Err(error) })
}

/// hyper fails a connection that was idle for too long, or is shut down before its first request.
fn is_only_idle(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(hyper::Error::is_timeout)
        || error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::Interrupted)
}

/// A stream that tells when it is dropped.
struct Tracked<S> {
    stream: S,
    _open: oneshot::Sender<()>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Tracked<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Tracked<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
