use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use musterpoint_socket::{AnyStream, Peer, SocketStream};
use tokio::time::{Instant, sleep};

use crate::Acceptor;
use crate::listeners::RETRY_PAUSE;
use crate::server::FIRST_BYTE_TIME;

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
