//! Tells how near the process is to its limit on open files.

use socket2::SockRef;

#[cfg(unix)]
pub(crate) fn open_file_limit() -> Option<u64> {
    use std::cell::Cell;
    use std::time::{Duration, Instant};

    use nix::sys::resource::{Resource, getrlimit};

    /// `prlimit` can change the limit at any time, but asking for each connection slows accepting.
    const REREAD_AFTER: Duration = Duration::from_millis(10);
    thread_local!(static LAST_READ: Cell<Option<(Instant, u64)>> = const { Cell::new(None) });

    if LAST_READ.get().is_none_or(|(at, _)| at.elapsed() >= REREAD_AFTER) {
        LAST_READ.set(Some((Instant::now(), getrlimit(Resource::RLIMIT_NOFILE).ok()?.0 as _)));
    }
    LAST_READ.get().map(|(_, limit)| limit)
}

#[cfg(not(unix))]
pub(crate) fn open_file_limit() -> Option<u64> {
    None
}

/// The limit, if a socket that has just been opened has one of the `last(limit)` descriptors.
#[cfg(unix)]
pub fn limit_reached_by(socket: SockRef<'_>, last: impl FnOnce(u64) -> u64) -> Option<u64> {
    // The system always hands out the lowest free number, so all below this one are in use.
    let in_use = u64::try_from(std::os::fd::AsRawFd::as_raw_fd(&*socket)).ok()?;
    open_file_limit().filter(|&limit| in_use >= limit.saturating_sub(last(limit)))
}

/// There is no such limit here.
#[cfg(not(unix))]
pub fn limit_reached_by(_: SockRef<'_>, _: impl FnOnce(u64) -> u64) -> Option<u64> {
    None
}

/// Keeps a server from the last few descriptors, which handlers, other ports and a restart need.
#[derive(Debug)]
pub(crate) struct Spare {
    count: u64,
    /// Until a connection has had one of them, nothing needs to be asked.
    has_been_reached: bool,
}

impl Spare {
    pub(crate) fn new(count: usize) -> Self {
        Self { count: count as u64, has_been_reached: false }
    }

    #[cfg(unix)]
    pub(crate) fn note_accepted(&mut self, stream: &musterpoint_socket::AnyStream) {
        self.has_been_reached = self.has_been_reached || self.includes(stream.into());
    }

    #[cfg(not(unix))]
    pub(crate) fn note_accepted(&mut self, _: &musterpoint_socket::AnyStream) {}

    /// Whether the next connection would get one of them. A copy of `any` socket shows that.
    pub(crate) fn is_next(&self, any: SockRef<'_>) -> bool {
        self.has_been_reached && any.try_clone().map_or(true, |copy| self.includes((&copy).into()))
    }

    fn includes(&self, socket: SockRef<'_>) -> bool {
        limit_reached_by(socket, |limit| self.count.min(limit / 16)).is_some()
    }
}
