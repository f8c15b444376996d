//! The listening sockets of one acceptor.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future;
use musterpoint_socket::{AnyStream, Endpoint, Peer, SocketOptions};
use socket2::SockRef;
use tokio::net::TcpListener;
#[cfg(unix)]
use tokio::net::UnixListener;

use crate::accept_error::AcceptError;
use crate::descriptors::open_file_limit;
use crate::throttle::Throttle;

/// Nothing signals that a descriptor is free again, so accepting is retried this often.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// After this many failed connections in a row, accepting pauses, in case the error never clears.
const MAX_SKIPS_IN_A_ROW: u64 = 16;

#[derive(Debug, Default)]
pub(crate) struct Listeners {
    pub(crate) tcp: Vec<TcpListener>,
    pub(crate) addrs: Vec<SocketAddr>,
    #[cfg(unix)]
    unix: Vec<UnixListener>,
    /// Of both kinds, in the order in which they were added.
    pub(crate) endpoints: Vec<Endpoint>,
    /// The options to set on each accepted TCP socket, unless it inherits them from the listener.
    pub(crate) options: Option<SocketOptions>,
    /// Whether the system has just picked every port.
    pub(crate) has_new_ports: bool,
    /// Which listener is asked first, so that a busy one cannot starve the others.
    next: AtomicUsize,
    shortage_warnings: Throttle,
    skip_warnings: Throttle,
}

impl Listeners {
    pub(crate) fn add_tcp(&mut self, listener: TcpListener) -> io::Result<()> {
        let addr = listener.local_addr()?;
        self.addrs.push(addr);
        self.endpoints.push(addr.into());
        self.tcp.push(listener);
        Ok(())
    }

    #[cfg(unix)]
    pub(crate) fn add_unix(&mut self, listener: UnixListener) -> io::Result<()> {
        let addr = SockRef::from(&listener).local_addr()?;
        let endpoint = musterpoint_socket::internal::endpoint_of_unix(&addr);
        self.endpoints.push(endpoint.ok_or(io::ErrorKind::AddrNotAvailable)?);
        self.unix.push(listener);
        Ok(())
    }

    /// The TCP ones come first.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = SockRef<'_>> {
        let sockets = self.tcp.iter().map(SockRef::from);
        #[cfg(unix)]
        let sockets = sockets.chain(self.unix.iter().map(SockRef::from));
        sockets
    }

    /// Gives `None` if descriptors or memory have run out.
    pub(crate) async fn accept(&self) -> io::Result<Option<(AnyStream, Peer)>> {
        let mut skipped = 0;
        loop {
            let error = match self.accept_once().await {
                Ok(accepted) => return Ok(Some(accepted)),
                Err(error) => error,
            };
            match AcceptError::classify(&error, self) {
                AcceptError::Fatal => return Err(error),
                AcceptError::Connection => {
                    tracing::debug!(%error, "skipped a connection that had failed");
                    skipped += 1;
                    if skipped % MAX_SKIPS_IN_A_ROW == 0 {
                        if self.skip_warnings.allow_log().is_some() {
                            tracing::warn!(%error, "accepting keeps failing, and is being retried");
                        }
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                    continue;
                }
                AcceptError::OpenFileLimit => self.warn_of_open_file_limit(),
                AcceptError::HostResources if self.shortage_warnings.allow_log().is_some() => {
                    tracing::warn!(%error, "cannot accept until the host has resources again");
                }
                AcceptError::HostResources => {}
            }
            return Ok(None);
        }
    }

    pub(crate) fn warn_of_open_file_limit(&self) {
        if self.shortage_warnings.allow_log().is_some() {
            tracing::warn!(
                open_file_limit = open_file_limit(),
                "cannot accept until some connections close; `ulimit -n` raises the limit",
            );
        }
    }

    async fn accept_once(&self) -> io::Result<(AnyStream, Peer)> {
        match self.endpoints.len() {
            1 => self.accept_from(0).await,
            len => {
                let first = self.next.fetch_add(1, Ordering::Relaxed) % len;
                let rotated = (first..len).chain(0..first);
                future::select_all(rotated.map(|index| Box::pin(self.accept_from(index)))).await.0
            }
        }
    }

    async fn accept_from(&self, index: usize) -> io::Result<(AnyStream, Peer)> {
        // macOS answers nothing about a socket whose peer has already gone.
        let aborted = |error| io::Error::new(io::ErrorKind::ConnectionAborted, error);
        #[cfg(unix)]
        if let Some(index) = index.checked_sub(self.tcp.len()) {
            let stream = AnyStream::from(self.unix[index].accept().await?.0);
            return stream.peer().map(|peer| (stream, peer)).map_err(aborted);
        }
        let (stream, peer) = self.tcp[index].accept().await?;
        if let Some(options) = &self.options {
            options.apply(&stream).map_err(aborted)?;
        }
        Ok((stream.into(), peer.into()))
    }
}
