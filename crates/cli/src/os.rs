//! What the commands need from the operating system, and what stands in for it on Windows.

#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

#[cfg(unix)]
mod unix {
    use std::io;
    use std::os::fd::FromRawFd;
    pub(crate) use std::os::fd::OwnedFd as Descriptor;

    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    use tokio::signal::unix::{SignalKind, signal};

    /// Takes over a descriptor from the parent. Call it once, before this process opens any.
    pub(crate) fn inherit(fd: i32) -> io::Result<Descriptor> {
        // SAFETY: `F_GETFD` takes no pointer, and succeeds only if `fd` is open. Nothing in this
        // process owns that descriptor, since it was open before the process began.
        #[allow(unsafe_code)]
        unsafe {
            nix::errno::Errno::result(nix::libc::fcntl(fd, nix::libc::F_GETFD))?;
            Ok(Descriptor::from_raw_fd(fd))
        }
    }

    /// Every client takes a descriptor, and the usual soft limit is 1,024.
    pub(crate) fn raise_descriptor_limit() {
        /// What macOS allows when its hard limit says unlimited.
        const OPEN_MAX: nix::libc::rlim_t = 10_240;

        let raised = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(soft, hard)| {
            setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
                .or_else(|_| setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_MAX), hard))
        });
        if let Err(error) = raised {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
    }

    /// Catches the signals that ask a process to stop, from now on. The future gives the number.
    pub(crate) fn stop_signal() -> io::Result<impl Future<Output = i32>> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(async move {
            tokio::select! {
                _ = terminate.recv() => nix::libc::SIGTERM,
                _ = interrupt.recv() => nix::libc::SIGINT,
            }
        })
    }
}

#[cfg(windows)]
mod windows {
    use std::io;
    pub(crate) use std::os::windows::io::OwnedSocket as Descriptor;

    pub(crate) fn inherit(_fd: i32) -> io::Result<Descriptor> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "Windows has no numbered descriptors"))
    }

    /// Windows has no such limit.
    pub(crate) fn raise_descriptor_limit() {}

    pub(crate) fn stop_signal() -> io::Result<impl Future<Output = i32>> {
        const SIGINT: i32 = 2;
        let mut interrupt = tokio::signal::windows::ctrl_c()?;
        Ok(async move {
            interrupt.recv().await;
            SIGINT
        })
    }
}
