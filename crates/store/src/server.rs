//! The server's handle. The decisions are made by `musterpoint_proto::server`, and the modules here
//! connect that to sockets, tasks and timers.

mod admission;
mod allow_list;
mod builder;
mod connection;
mod dead_host;
mod handles;
mod housekeeping;
mod owner;
mod shared;
mod status_writer;
mod tasks;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use musterpoint_acceptor::ToEndpoint;
use musterpoint_proto::server::{Budget, StatusScan};
use tokio::sync::oneshot;

pub use self::builder::ServerBuilder;
use self::shared::Shared;
use crate::internal::bind_reachable;
use crate::status::{Status, Totals};

/// A store that runs in the background until it is shut down or dropped.
///
/// Unless it has [an allow-list](ServerBuilder::allow) or TLS, it admits only its owner: the same user
/// of this machine, root, and whoever has the same token. That is `MUSTERPOINT_TOKEN`, or else the
/// file `~/.config/musterpoint/token`, which is made on first need.
///
/// ```
/// use musterpoint_store::{Client, Server};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let server = Server::bind("127.0.0.1:0").await?;
/// Client::connect(server.local_addr()).await?.set("k", "v").await?;
/// assert_eq!(server.totals().keys, 1);
/// server.shutdown().await;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping a server stops it"]
pub struct Server {
    addrs: Vec<SocketAddr>,
    shared: Arc<Shared>,
    running: oneshot::Sender<()>,
}

impl Server {
    /// Starts a store on `endpoint` with the defaults.
    ///
    /// A host's name that leads only to loopback here, as on Debian, stands for every interface.
    ///
    /// # Errors
    ///
    /// As for [`Acceptor::bind`](crate::Acceptor::bind).
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete started nothing.
    pub async fn bind(endpoint: impl ToEndpoint) -> Result<Self, musterpoint_acceptor::Error> {
        Ok(Self::builder().listen(bind_reachable(endpoint).await?))
    }

    /// Settings for a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// The first address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs[0]
    }

    /// Every address that was bound.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addrs
    }

    /// Admits the one connection whose own end is `peer`, whatever the allow-list says.
    ///
    /// This lets a process into its own store without letting in the rest of its host. Call it
    /// after that connection is made and before it sends anything. `peer` must be on this host.
    #[doc(hidden)]
    pub fn allow_connection(&self, peer: SocketAddr) {
        if let Some(list) = &self.shared.access.allow_list {
            list.allow_connection(peer);
        }
    }

    /// Closes the clients that use keys, and forgets those. Gives `false` until that is done.
    #[doc(hidden)]
    pub fn try_clear_keys(&self) -> bool {
        let state = &mut *self.shared.lock();
        let is_done = state.store.try_clear_keys();
        self.shared.follow_up(state);
        is_done
    }

    /// Stops coordinating jobs, and tells their nodes.
    #[doc(hidden)]
    pub fn resign(&self) {
        let state = &mut *self.shared.lock();
        state.store.resign();
        self.shared.follow_up(state);
    }

    /// The totals, and who is waiting for what.
    ///
    /// With very many waits this keeps the calling thread busy for a while.
    /// [`ClientBuilder::status`](crate::ClientBuilder::status) does not.
    pub fn status(&self) -> Status {
        let (mut scan, now) = (StatusScan::local(), Instant::now());
        let mut status = self.shared.lock().store.empty_status(now);
        // The lock is let go between the steps, so that other threads go on serving.
        while !self.shared.lock().store.run_scan(&mut scan, &mut status, &mut { Budget::FULL }, now)
        {
        }
        status
    }

    /// The totals alone, which take no time to collect.
    pub fn totals(&self) -> Totals {
        self.shared.lock().store.totals(Instant::now())
    }

    /// Waits until the server stops by itself, because its listening socket has failed, one of its
    /// tasks has panicked, or its runtime has shut down. The error says which.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn failed(&self) -> io::Error {
        let error = self.shared.failure.wait().await;
        io::Error::new(error.kind(), error.to_string())
    }

    /// Closes the port and every connection, and waits until that is done.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the shutdown goes on in the background.
    pub async fn shutdown(self) {
        drop(self.running);
        self.shared.stopped.wait().await;
    }
}
