//! The sockets that this process was started with, by systemd's protocol.
//!
//! A predecessor uses that too. It sets [`VARIABLE`] to the number of sockets that were systemd's,
//! which come first, and adds one last socket on which to say that this process is ready.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixDatagram;
use std::sync::{LazyLock, Mutex};

use listenfd::ListenFd;
use musterpoint_socket::Endpoint;
use musterpoint_socket::internal::endpoint_of_unix;
use musterpoint_util::lock;
use socket2::Socket;

use crate::builder::Origin;
use crate::error::Cause;

pub(crate) const VARIABLE: &str = "MUSTERPOINT_RESTART";

/// Descriptors can be claimed only once in a process.
static INHERITED: LazyLock<Mutex<Inherited>> = LazyLock::new(|| Inherited::claim().into());

#[derive(Default)]
struct Inherited {
    sockets: Vec<(Socket, Origin)>,
    has_other_kinds: bool,
    predecessor: Option<UnixDatagram>,
}

impl Inherited {
    fn claim() -> Self {
        let (mut passed, mut this) = (ListenFd::from_env(), Self::default());
        let mut count = passed.len();
        let mut from_systemd = count;
        if let Some(stated) = std::env::var(VARIABLE).ok().and_then(|text| text.parse().ok())
            && let Some(last) = count.checked_sub(1)
            && let Ok(predecessor) = passed.take_unix_datagram(last)
        {
            (this.predecessor, count, from_systemd) = (predecessor, last, stated);
        }
        for index in 0..count {
            let tcp = passed.take_tcp_listener(index).ok().flatten().map(Socket::from);
            let origin = if index < from_systemd { Origin::Systemd } else { Origin::Program };
            match tcp.or_else(|| passed.take_unix_listener(index).ok()?.map(Socket::from)) {
                Some(socket) => this.sockets.push((socket, origin)),
                None => this.has_other_kinds = true,
            }
        }
        this
    }

    fn take(&mut self, mut is_wanted: impl FnMut(&Socket, Origin) -> bool) -> Vec<Socket> {
        let taken = self.sockets.extract_if(.., |(socket, origin)| is_wanted(socket, *origin));
        taken.map(|(socket, _)| socket).collect()
    }
}

/// Claims them now, which keeps them from any process that this one starts.
pub(crate) fn claim() {
    LazyLock::force(&INHERITED);
}

pub(crate) fn take_from_systemd() -> Result<Vec<Socket>, Cause> {
    let mut inherited = lock(&INHERITED);
    if inherited.has_other_kinds {
        return Err(Cause::Unsuitable(
            "systemd has passed one that is not from a ListenStream line",
        ));
    }
    Ok(inherited.take(|_, origin| origin == Origin::Systemd))
}

/// Those that binding `endpoint`, whose name leads to `addrs`, could have given.
pub(crate) fn take(endpoint: &Endpoint, addrs: &[SocketAddr]) -> Vec<Socket> {
    let is_every = |ip: IpAddr| ip.is_ipv6() && ip.is_unspecified();
    let is_named = |ip: IpAddr| {
        addrs.iter().any(|addr| addr.ip() == ip || (is_every(addr.ip()) && ip.is_unspecified()))
    };
    // Of several ports that would do, the first counts, since they are passed in the order of binding.
    let mut ports = if endpoint.port() == 0 { 1..=u16::MAX } else { endpoint.ports() };
    lock(&INHERITED).take(|socket, _| {
        let Ok(addr) = socket.local_addr() else { return false };
        match addr.as_socket() {
            Some(addr) if is_named(addr.ip()) && ports.contains(&addr.port()) => {
                ports = addr.port()..=addr.port();
                true
            }
            _ => endpoint_of_unix(&addr).as_ref() == Some(endpoint),
        }
    })
}

/// Tells the predecessor, if there is one, to stop accepting. Gives whether there was one.
pub(crate) fn report_ready() -> bool {
    let mut inherited = lock(&INHERITED);
    let Some(predecessor) = inherited.predecessor.take() else { return false };
    // Nobody would answer on the rest.
    inherited.sockets.clear();
    // If the predecessor has died, this process is needed all the more.
    _ = predecessor.send(&[1]);
    true
}
