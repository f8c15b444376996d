use std::fmt;
use std::net::SocketAddr;

/// The other end of an [`AnyStream`](crate::AnyStream): a TCP address, or a user of this machine.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer(Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Tcp(SocketAddr),
    #[cfg_attr(not(unix), expect(dead_code))]
    Unix {
        user_id: u32,
        process_id: Option<u32>,
    },
}

impl Peer {
    /// The address of a TCP peer.
    pub fn addr(&self) -> Option<SocketAddr> {
        if let Kind::Tcp(addr) = self.0 { Some(addr) } else { None }
    }

    /// The effective user id that a Unix socket's peer had when it connected. The kernel vouches for it.
    pub fn user_id(&self) -> Option<u32> {
        if let Kind::Unix { user_id, .. } = self.0 { Some(user_id) } else { None }
    }

    /// The process id of a Unix socket's peer, unless that is in another PID namespace.
    pub fn process_id(&self) -> Option<u32> {
        if let Kind::Unix { process_id, .. } = self.0 { process_id } else { None }
    }

    #[cfg(unix)]
    pub(crate) fn from_credentials(credentials: tokio::net::unix::UCred) -> Self {
        let process_id = credentials.pid().filter(|&pid| pid > 0).map(i32::unsigned_abs);
        Self(Kind::Unix { user_id: credentials.uid(), process_id })
    }
}

/// An IPv4 peer of a dual-stack socket becomes IPv4.
impl From<SocketAddr> for Peer {
    fn from(mut addr: SocketAddr) -> Self {
        addr.set_ip(addr.ip().to_canonical());
        Self(Kind::Tcp(addr))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Tcp(addr) => addr.fmt(f),
            Kind::Unix { user_id, process_id: None } => write!(f, "user {user_id}"),
            Kind::Unix { user_id, process_id: Some(pid) } => {
                write!(f, "user {user_id} (pid {pid})")
            }
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self})")
    }
}
