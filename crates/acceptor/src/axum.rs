//! axum on an acceptor, with axum's serve loop or with ours.

use std::error::Error;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use musterpoint_socket::{AnyStream, Peer, SocketStream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep};
use tower_service::Service;

use crate::listeners::RETRY_PAUSE;
use crate::server::FIRST_BYTE_TIME;
use crate::{Acceptor, Closing};

/// A [`Server`](crate::Server)'s handler that serves an axum router, or tonic's routes as one.
///
/// The router then has all that a server gives: its caps, proxies, TLS greeting, drain and restart.
/// Requests carry the peer as `ConnectInfo`. A connection is closed if a request's headers take more
/// than 30 s to come. HTTP/2 needs axum's `http2` feature.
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
/// Dropping the future closes the connection.
pub async fn serve_axum(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: impl Copy + Send + Sync + 'static,
    closing: Closing,
    router: Router,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    // This prepares the routes once, and not for each request.
    let router: Router = router.with_state(());
    let service = hyper::service::service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        router.clone().call(request)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let result = match closing.interrupt(connection.as_mut()).await {
        Some(result) => result,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    // hyper fails a connection that was idle for too long, or that has never sent a request.
    result.or_else(|error| {
        let kind = error.downcast_ref().map(io::Error::kind);
        let is_idle = error.downcast_ref().is_some_and(hyper::Error::is_timeout);
        if is_idle || kind == Some(io::ErrorKind::Interrupted) { Ok(()) } else { Err(error) }
    })
}

/// A connection goes to axum only once it has sent something, so the silent ones can make way.
///
/// axum offers `ConnectInfo` only on its own listeners, of which `acceptor.tap_io(|_| {})` is one.
impl<S: SocketStream> axum::serve::Listener for Acceptor<S> {
    type Io = S;
    type Addr = S::Peer;

    async fn accept(&mut self) -> (S, S::Peer) {
        let mut is_short = false;
        loop {
            let Self { waiting: Waiting(waiting), listeners, .. } = self;
            tokio::select! {
                biased;
                Some((stream, peer)) = waiting.next() => return (S::from_any(stream), S::name_peer(peer)),
                () = async { sleep(RETRY_PAUSE).await }, if is_short => is_short = false,
                accepted = listeners.accept(), if !is_short => match accepted {
                    Ok(Some(accepted)) => waiting.push(FirstByte(Some(accepted), Instant::now())),
                    Ok(None) => is_short = !self.waiting.make_way(),
                    // axum's trait cannot return an error. Waiting for ever still lets axum shut down.
                    Err(error) => {
                        tracing::error!(%error, "the listening socket failed, and accepts no more");
                        std::future::pending().await
                    }
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<S::Peer> {
        let addr = self.listeners.addrs.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(S::name_peer((*addr).into()))
    }
}

/// The connections that axum has not been given yet.
#[derive(Debug, Default)]
pub(crate) struct Waiting(FuturesUnordered<FirstByte>);

/// Gives the connection once it can be read. The time is that of accepting it.
struct FirstByte(Option<(AnyStream, Peer)>, Instant);

impl Waiting {
    /// Closes those that have had their time, and gives whether there were any.
    fn make_way(&mut self) -> bool {
        let is_overdue = |waiting: &FirstByte| waiting.1.elapsed() >= FIRST_BYTE_TIME;
        let is_any = self.0.iter().any(is_overdue);
        if is_any {
            self.0 = std::mem::take(&mut self.0).into_iter().filter(|w| !is_overdue(w)).collect();
        }
        is_any
    }
}

impl Future for FirstByte {
    type Output = (AnyStream, Peer);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some((stream, _)) = &self.0 {
            // After an error, axum's own read finds the connection closed.
            _ = ready!(stream.poll_input(cx));
        }
        self.0.take().map_or(Poll::Pending, Poll::Ready)
    }
}
