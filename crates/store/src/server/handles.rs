//! How the rest of the server reaches a connection whose task is asleep.

use std::task::Waker;

use musterpoint_proto::server::ConnectionId;
use musterpoint_transport::Stream;

#[derive(Debug, Default)]
pub(super) struct Handles {
    /// By connection.
    all: Vec<Option<Handle>>,
    /// The connections that have written since their last check for a [dead host](super::dead_host).
    unchecked: Vec<ConnectionId>,
}

#[derive(Debug)]
struct Handle {
    waker: Waker,
    socket: Option<PlainSocket>,
    check: HostCheck,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum HostCheck {
    Unneeded,
    Listed,
    Due,
}

impl Handles {
    /// The handle must be [removed](Self::remove) before `stream` is closed.
    pub(super) fn insert(&mut self, id: ConnectionId, waker: Waker, stream: &Stream, is_tls: bool) {
        if self.all.len() <= id.index() {
            self.all.resize_with(id.index() + 1, || None);
        }
        let socket = PlainSocket::of(stream).filter(|_| !is_tls);
        self.all[id.index()] = Some(Handle { waker, socket, check: HostCheck::Unneeded });
    }

    pub(super) fn remove(&mut self, id: ConnectionId) {
        self.all.get_mut(id.index()).map(Option::take);
    }

    pub(super) fn wake(&mut self, id: ConnectionId) {
        if let Some(handle) = self.get(id) {
            handle.waker.wake_by_ref();
        }
    }

    /// Writes to the connection's socket if that can be done at once, and gives how much it took.
    ///
    /// A barrier's replies are a byte each, and waking a task to write each adds a tenth to their cost.
    pub(super) fn try_write(&mut self, id: ConnectionId, bytes: &[u8]) -> usize {
        self.note_write(id);
        let socket = self.get(id).and_then(|handle| handle.socket.as_ref());
        socket.map_or(0, |socket| socket.try_write(bytes))
    }

    #[inline]
    pub(super) fn note_write(&mut self, id: ConnectionId) {
        if let Some(handle) = self.get(id).filter(|handle| handle.check == HostCheck::Unneeded) {
            handle.check = HostCheck::Listed;
            self.unchecked.push(id);
        }
    }

    /// The connections to [`request_check`](Self::request_check) of.
    pub(super) fn take_unchecked(&mut self) -> Vec<ConnectionId> {
        std::mem::take(&mut self.unchecked)
    }

    pub(super) fn request_check(&mut self, id: ConnectionId) {
        if let Some(handle) = self.get(id).filter(|handle| handle.check == HostCheck::Listed) {
            handle.check = HostCheck::Due;
            handle.waker.wake_by_ref();
        }
    }

    /// Whether a check has been requested since this was last asked.
    #[inline]
    pub(super) fn take_due_check(&mut self, id: ConnectionId) -> bool {
        let due = self.get(id).filter(|handle| handle.check == HostCheck::Due);
        due.map(|handle| handle.check = HostCheck::Unneeded).is_some()
    }

    #[inline]
    fn get(&mut self, id: ConnectionId) -> Option<&mut Handle> {
        self.all.get_mut(id.index())?.as_mut()
    }
}

/// The descriptor of a connection without TLS. Its task owns it.
#[derive(Debug)]
struct PlainSocket(#[cfg(target_os = "linux")] std::os::fd::RawFd);

#[cfg(target_os = "linux")]
impl PlainSocket {
    fn of(stream: &Stream) -> Option<Self> {
        Some(Self(std::os::fd::AsRawFd::as_raw_fd(stream.tcp())))
    }

    /// After an error it takes nothing, so the connection's task tries again and deals with it.
    fn try_write(&self, bytes: &[u8]) -> usize {
        use nix::sys::socket::{MsgFlags, send};
        send(self.0, bytes, MsgFlags::MSG_NOSIGNAL).unwrap_or(0)
    }
}

/// Elsewhere every reply is written by its own connection's task.
#[cfg(not(target_os = "linux"))]
impl PlainSocket {
    fn of(_: &Stream) -> Option<Self> {
        None
    }

    fn try_write(&self, _: &[u8]) -> usize {
        0
    }
}
