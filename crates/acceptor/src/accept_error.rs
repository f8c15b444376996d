//! Tells whether an error from `accept` concerns one connection, the host, or the listener.

use std::io;

#[cfg(unix)]
use nix::errno::Errno;
use socket2::SockRef;

use crate::listeners::Listeners;

pub(crate) enum AcceptError {
    /// The connection that was about to be returned has failed, and the next may be fine.
    Connection,
    /// The process has as many descriptors as its limit allows.
    OpenFileLimit,
    /// The host is out of descriptors or memory.
    HostResources,
    /// The socket has stopped listening, or the runtime is shutting down.
    Fatal,
}

impl AcceptError {
    pub(crate) fn classify(error: &io::Error, listeners: &Listeners) -> Self {
        #[cfg(unix)]
        match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EMFILE) => return Self::OpenFileLimit,
            // ENOSPC comes from registering the new socket, when epoll has no watch left.
            Some(Errno::ENFILE | Errno::ENOBUFS | Errno::ENOSPC) => return Self::HostResources,
            Some(Errno::EBADF | Errno::ENOTSOCK) => return Self::Fatal,
            _ => {}
        }
        // WSAEMFILE, WSAENOBUFS and WSAENOTSOCK, which std gives no kind.
        #[cfg(windows)]
        match error.raw_os_error() {
            Some(10_024) => return Self::OpenFileLimit,
            Some(10_055) => return Self::HostResources,
            Some(10_038) => return Self::Fatal,
            _ => {}
        }
        match error.kind() {
            io::ErrorKind::OutOfMemory => Self::HostResources,
            io::ErrorKind::InvalidInput if !listeners.sockets().all(is_listening) => Self::Fatal,
            io::ErrorKind::Other => Self::Fatal,
            // accept(2) passes on a new connection's pending error, which can be almost any.
            _ => Self::Connection,
        }
    }
}

/// Asked after EINVAL, which means either a socket that does not listen or a peer that has reset.
#[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
fn is_listening(listener: SockRef<'_>) -> bool {
    listener.is_listener().unwrap_or(false)
}

/// These systems cannot be asked. Of them, only Apple's give EINVAL for a peer that has reset.
#[cfg(not(any(target_os = "linux", target_os = "android", target_os = "freebsd")))]
fn is_listening(_: SockRef<'_>) -> bool {
    cfg!(target_vendor = "apple")
}
