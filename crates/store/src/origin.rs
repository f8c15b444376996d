//! Where a connection comes from: a user of this machine, as the kernel reports it, or another host.

#[cfg(target_os = "linux")]
mod sock_diag;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpStream;

/// Who is at the other end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    /// This process's user, or root.
    Owner,
    /// Another user of this machine.
    User(u32),
    /// Some process at this address.
    Host(IpAddr),
}

/// Tells the [`Origin`] of each connection to one listener.
///
/// Only Linux knows the user of a TCP connection. Elsewhere, and in a sandbox that hides it, every
/// origin is a host.
#[derive(Debug)]
pub struct Origins(#[cfg(target_os = "linux")] Option<sock_diag::SocketTable>);

#[cfg(target_os = "linux")]
impl Origins {
    /// It takes a descriptor.
    pub fn new() -> Self {
        let table = sock_diag::SocketTable::open();
        Self(table.inspect_err(|error| tracing::debug!(%error, "cannot tell local users")).ok())
    }

    /// The origin of `stream`, whose other end is `peer`.
    pub fn of(&self, stream: &TcpStream, peer: SocketAddr) -> Origin {
        let user = self.0.as_ref().and_then(|table| table.user(peer, stream.local_addr().ok()?));
        match user {
            Some(user) if user == 0 || user == nix::unistd::geteuid().as_raw() => Origin::Owner,
            Some(user) => Origin::User(user),
            None => Origin::Host(peer.ip().to_canonical()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl Origins {
    /// It takes nothing.
    pub fn new() -> Self {
        Self()
    }

    /// The origin of a stream whose other end is `peer`.
    pub fn of(&self, _: &TcpStream, peer: SocketAddr) -> Origin {
        Origin::Host(peer.ip().to_canonical())
    }
}

impl Default for Origins {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Owner => write!(f, "this user"),
            Self::User(user) => write!(f, "user {user} of this machine"),
            Self::Host(ip) => write!(f, "host {ip}"),
        }
    }
}
