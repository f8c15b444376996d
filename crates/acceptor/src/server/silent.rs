//! Finds the connections that have never sent anything, which make way when there is no room.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use musterpoint_socket::internal::Activity;
use musterpoint_socket::{AnyStream, Peer};
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// A search asks about this many, which takes a few milliseconds. The next goes on from there.
const MAX_SEARCHED: usize = 4096;

/// How far a connection's task has got.
pub(super) struct Progress {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    is_from_proxy: bool,
    /// The client that its PROXY header names, and that header's length.
    pub(super) proxied: OnceLock<(Peer, usize)>,
    pub(super) is_greeted: AtomicBool,
}

/// The way to learn what has passed over a stream that a handler now owns.
pub(super) enum Probe {
    #[cfg(target_os = "linux")]
    Kernel(std::os::fd::RawFd),
    Stream(Arc<Activity>),
}

/// The connections that are not yet known to have sent anything.
pub(super) struct Silent {
    limit: Duration,
    watched: VecDeque<Watched>,
}

struct Watched {
    task: AbortHandle,
    probe: Probe,
    peer: Peer,
    progress: Arc<Progress>,
    since: Instant,
}

impl Progress {
    pub(super) fn new(is_from_proxy: bool) -> Arc<Self> {
        Arc::new(Self {
            is_from_proxy,
            proxied: OnceLock::new(),
            is_greeted: AtomicBool::new(false),
        })
    }

    /// How many of the first bytes are not the client's. Until a header is whole, all may be its.
    #[cfg(target_os = "linux")]
    fn header_len(&self) -> u64 {
        let unknown = if self.is_from_proxy { u64::MAX } else { 0 };
        self.proxied.get().map_or(unknown, |&(_, len)| len as u64)
    }
}

impl Probe {
    pub(super) fn of(stream: &mut AnyStream) -> Self {
        #[cfg(target_os = "linux")]
        if let Some(tcp) = stream.tcp() {
            return Self::Kernel(std::os::fd::AsRawFd::as_raw_fd(tcp));
        }
        Self::Stream(stream.watch())
    }
}

impl Silent {
    /// Gives `None` if no connection is ever to make way.
    pub(super) fn new(limit: Duration) -> Option<Self> {
        (limit < Duration::MAX).then(|| Self { limit, watched: VecDeque::new() })
    }

    pub(super) fn watch(
        &mut self,
        task: AbortHandle,
        probe: Probe,
        peer: Peer,
        progress: Arc<Progress>,
    ) {
        self.watched.push_back(Watched { task, probe, peer, progress, since: Instant::now() });
    }

    /// Forgets the connections that have ended, once they outnumber the `open` ones.
    pub(super) fn prune(&mut self, open: usize) {
        if self.watched.len() > 2 * open + 16 {
            self.watched.retain(|watched| !watched.task.is_finished());
        }
    }

    /// Cancels the task of one that has been silent for too long, and gives its client.
    pub(super) fn evict(&mut self, must_be_greeting: bool) -> Option<Peer> {
        for _ in 0..self.watched.len().min(MAX_SEARCHED) {
            let mut next = self.watched.pop_front()?;
            let Some(silence) = next.silence() else { continue };
            let is_of_use = !(must_be_greeting && next.progress.is_greeted.load(Ordering::Relaxed));
            if is_of_use && !silence.is_zero() && silence >= self.limit {
                next.task.abort();
                return Some(next.progress.proxied.get().map_or(next.peer, |&(client, _)| client));
            }
            self.watched.push_back(next);
        }
        None
    }
}

impl Watched {
    /// How long nothing has passed either way, or `None` if the client has sent something or gone.
    fn silence(&mut self) -> Option<Duration> {
        match &self.probe {
            _ if self.task.is_finished() => None,
            #[cfg(target_os = "linux")]
            &Probe::Kernel(descriptor) => {
                let info = musterpoint_socket::internal::tcp_info(descriptor).ok()?;
                let header_len = self.progress.header_len();
                let since_sending = Duration::from_millis(info.tcpi_last_data_sent.into());
                // The handler may have closed the descriptor. If it still leads to this peer now, the
                // figures are this connection's.
                (info.tcpi_bytes_received <= header_len && peer_of(descriptor) == Some(self.peer))
                    .then(|| since_sending.min(self.since.elapsed()))
            }
            Probe::Stream(activity) if activity.has_received() => None,
            Probe::Stream(activity) if !activity.is_waiting() => Some(Duration::ZERO),
            Probe::Stream(activity) => {
                if activity.take_sent() {
                    self.since = Instant::now();
                }
                Some(self.since.elapsed())
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn peer_of(descriptor: std::os::fd::RawFd) -> Option<Peer> {
    use std::net::SocketAddr;

    let addr: nix::sys::socket::SockaddrStorage = nix::sys::socket::getpeername(descriptor).ok()?;
    let ipv4 = addr.as_sockaddr_in().map(|&addr| SocketAddr::from(addr));
    ipv4.or_else(|| addr.as_sockaddr_in6().map(|&addr| addr.into())).map(Peer::from)
}
