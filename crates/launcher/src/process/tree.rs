//! Finds and reaps this process's descendants, at a cost that does not depend on other processes.
//!
//! Only Linux can list them. Elsewhere, none is found.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::libc;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// What `/proc` says of a process.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct ProcessInfo {
    pub(crate) pid: Pid,
    pub(crate) name: String,
    /// The letter that `ps` shows.
    pub(crate) state: char,
    /// Whether it has begun to exit, so that no signal changes how it ends.
    pub(crate) is_exiting: bool,
    /// Whether its last thread has ended. The state is only that of the first.
    pub(crate) has_exited: bool,
    /// Whether it still runs its parent's program.
    pub(crate) is_fork: bool,
    /// When it was started, in ticks.
    pub(crate) started: u64,
    pub(crate) group: Pid,
    ignored_signals: u64,
}

impl ProcessInfo {
    pub(crate) fn ignores(&self, signal: Signal) -> bool {
        self.ignored_signals >> (signal as u32 - 1) & 1 == 1
    }
}

#[cfg(target_os = "linux")]
pub(crate) fn info(pid: Pid) -> Option<ProcessInfo> {
    use procfs::process::{Process, StatFlags};

    let stat = Process::new(pid.as_raw()).and_then(|process| process.stat()).ok()?;
    let flags = StatFlags::from_bits_truncate(stat.flags);
    Some(ProcessInfo {
        pid,
        state: stat.state,
        is_exiting: flags.contains(StatFlags::PF_EXITING),
        has_exited: stat.state == 'Z' && stat.num_threads <= 1,
        is_fork: flags.contains(StatFlags::PF_FORKNOEXEC),
        started: stat.starttime,
        group: Pid::from_raw(stat.pgrp),
        ignored_signals: stat.sigignore,
        name: stat.comm,
    })
}

#[cfg(target_os = "linux")]
pub(crate) fn children(pid: Pid) -> Vec<Pid> {
    let threads = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.tasks());
    let children = threads.into_iter().flatten().flat_map(|thread| thread?.children()).flatten();
    children.map(|child| Pid::from_raw(child as i32)).collect()
}

/// The value that the process was started with.
#[cfg(target_os = "linux")]
pub(super) fn variable(pid: Pid, name: &str) -> Option<OsString> {
    procfs::process::Process::new(pid.as_raw()).ok()?.environ().ok()?.remove(&OsString::from(name))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn variable(_: Pid, _: &str) -> Option<OsString> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn info(_: Pid) -> Option<ProcessInfo> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn children(_: Pid) -> Vec<Pid> {
    Vec::new()
}

/// A process comes before its children.
pub(crate) fn with_descendants(root: Pid) -> Vec<ProcessInfo> {
    let (mut found, mut unvisited) = (Vec::new(), vec![root]);
    while let Some(pid) = unvisited.pop() {
        found.extend(info(pid));
        unvisited.extend(children(pid));
    }
    found
}

/// Gives the next child that has been stopped, or reaps the next that has ended, if it `is_wanted`.
/// It does not block.
///
/// nix's calls will not do: when a real-time signal has ended the child, they return an error in place
/// of its id.
#[allow(unsafe_code)]
pub(super) fn try_wait(is_wanted: impl FnOnce(Pid) -> bool) -> Option<(Pid, ExitStatus)> {
    const PEEK: libc::c_int = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;

    // SAFETY: all zeros is a valid `siginfo_t`, the call writes only to that, and it leaves the id
    // at 0 unless it has filled it in.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, PEEK);
        info.si_pid()
    };
    let (pid, mut status) = (Some(Pid::from_raw(pid)).filter(|&p| pid > 0 && is_wanted(p))?, 0);
    // SAFETY: the call writes only to `status`, which is a valid `c_int` for its whole duration.
    let reaped =
        unsafe { libc::waitpid(pid.as_raw(), &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
    (reaped > 0).then(|| (pid, ExitStatus::from_raw(status)))
}
