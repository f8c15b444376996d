//! Admits by address.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use musterpoint_acceptor::Cidr;
use musterpoint_util::{lock, timeout};
use tokio::net::TcpStream;

/// How long a peer on this host that is not listed has to be passed to
/// [`AllowList::allow_connection`] and send a byte.
const EXCEPTION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct AllowList {
    blocks: Vec<Cidr>,
    exceptions: Mutex<HashSet<SocketAddr>>,
}

impl AllowList {
    pub(super) fn new(blocks: Vec<Cidr>) -> Self {
        Self { blocks, exceptions: Mutex::default() }
    }

    pub(super) fn allow_connection(&self, mut peer: SocketAddr) {
        peer.set_ip(peer.ip().to_canonical());
        if !self.has(peer) {
            lock(&self.exceptions).insert(peer);
        }
    }

    pub(super) fn has(&self, peer: SocketAddr) -> bool {
        self.blocks.iter().any(|block| block.contains(peer.ip()))
    }

    pub(super) async fn check_exceptions(
        &self,
        stream: &TcpStream,
        peer: SocketAddr,
    ) -> io::Result<()> {
        if peer.ip().is_loopback() || peer.ip() == stream.local_addr()?.ip().to_canonical() {
            // An exception is made after its connection, and before that sends anything.
            _ = timeout(EXCEPTION_TIMEOUT, stream.peek(&mut [0])).await;
            if lock(&self.exceptions).remove(&peer) {
                return Ok(());
            }
        }
        Err(io::Error::other("the address is not on the allow-list"))
    }
}
