//! Takes over a socket that the parent process left open, as systemd does.

use std::io;
#[cfg(unix)]
pub(crate) use std::os::fd::OwnedFd as Descriptor;
#[cfg(windows)]
pub(crate) use std::os::windows::io::OwnedSocket as Descriptor;

#[cfg(unix)]
use crate::failure::Failure;
use crate::failure::Result;

/// Call it before any thread starts, since it removes systemd's variables from the environment.
#[cfg(unix)]
pub(crate) fn from_systemd() -> Result<Option<Descriptor>> {
    let mut passed = listenfd::ListenFd::from_env();
    if passed.len() > 1 {
        return Err(Failure::usage("systemd passed several sockets; choose one with --fd"));
    }
    let failed = |error| Failure::Failed(format!("cannot use the socket from systemd: {error}"));
    Ok(passed.take_tcp_listener(0).map_err(failed)?.map(Descriptor::from))
}

#[cfg(windows)]
pub(crate) fn from_systemd() -> Result<Option<Descriptor>> {
    Ok(None)
}

/// Call it once, before this process opens any descriptor.
#[cfg(unix)]
pub(crate) fn by_number(fd: i32) -> io::Result<Descriptor> {
    use std::os::fd::FromRawFd;

    // SAFETY: `F_GETFD` takes no pointer, and succeeds only if `fd` is open. Nothing in this
    // process owns that descriptor, since it was open before the process began.
    #[allow(unsafe_code)]
    unsafe {
        nix::errno::Errno::result(nix::libc::fcntl(fd, nix::libc::F_GETFD))?;
        Ok(Descriptor::from_raw_fd(fd))
    }
}

#[cfg(windows)]
pub(crate) fn by_number(_fd: i32) -> io::Result<Descriptor> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "Windows has no numbered descriptors"))
}
