//! Judges a client by its address: the allow-list and the cap.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::IpAddr;
use std::sync::Mutex;

use musterpoint_socket::Peer;
use musterpoint_util::lock;

use crate::{Cidr, FailureKind};

#[derive(Default)]
pub(super) struct Admission {
    /// `None` admits everyone.
    pub(super) allowed: Option<Vec<Cidr>>,
    pub(super) proxies: Vec<Cidr>,
    pub(super) max_per_address: Option<usize>,
    open: Mutex<HashMap<Source, usize>>,
}

/// What one party can be expected to have only one of.
#[derive(PartialEq, Eq, Hash)]
enum Source {
    Ipv4(u32),
    /// A /64, since a host may use any address of its network.
    Ipv6(u64),
    User(Option<u32>),
}

impl Admission {
    pub(super) fn is_proxy(&self, peer: Peer) -> bool {
        is_in(&self.proxies, peer) == Some(true)
    }

    /// A client that is admitted must be given to [`release`](Self::release) in the end.
    pub(super) fn admit(&self, client: Peer) -> Result<(), (FailureKind, io::Error)> {
        if self.allowed.as_ref().and_then(|blocks| is_in(blocks, client)) == Some(false) {
            let error = io::Error::other("the address is not on the allow-list");
            return Err((FailureKind::NotAllowed, error));
        }
        let Some(max) = self.max_per_address else { return Ok(()) };
        let mut open = lock(&self.open);
        let count = open.entry(client.into()).or_default();
        if *count == max {
            let error =
                io::Error::other(format!("it has reached max_connections_per_address, {max}"));
            return Err((FailureKind::TooManyConnections, error));
        }
        *count += 1;
        Ok(())
    }

    pub(super) fn release(&self, client: Peer) {
        if self.max_per_address.is_some()
            && let Entry::Occupied(mut count) = lock(&self.open).entry(client.into())
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// Gives `None` for a peer that has no address.
fn is_in(blocks: &[Cidr], peer: Peer) -> Option<bool> {
    peer.addr().map(|addr| blocks.iter().any(|block| block.contains(addr.ip())))
}

impl From<Peer> for Source {
    fn from(peer: Peer) -> Self {
        match peer.addr().map(|addr| addr.ip()) {
            Some(IpAddr::V4(ip)) => Self::Ipv4(ip.to_bits()),
            Some(IpAddr::V6(ip)) => Self::Ipv6((ip.to_bits() >> 64) as u64),
            None => Self::User(peer.user_id()),
        }
    }
}
