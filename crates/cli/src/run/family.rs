//! The processes of a job, and all that they start.
//!
//! Each rank leads a process group, which is what gets signalled. On Linux, a process that leaves
//! its group is still found, because this process adopts it once its parent is gone.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStderr, ChildStdout, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fmt, io};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};

use super::watchdog::Watchdog;

/// Only a child's exit raises a signal here, so the others are looked for this often.
const POLL: Duration = Duration::from_millis(20);
/// A process can be stuck in the kernel, where not even SIGKILL ends it.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Family {
    ranks: HashMap<Pid, usize>,
    /// The groups that still have a member. An empty group's id could be given to a stranger.
    groups: HashSet<Pid>,
    /// Children that are not the job's: the watchdog, and any that came through `exec`.
    others: HashSet<Pid>,
    child_exited: tokio::signal::unix::Signal,
    watchdog: Watchdog,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Exit {
    rank: usize,
    pid: Pid,
    status: ExitStatus,
}

impl Family {
    pub(super) fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_child_subreaper(true)?;
        Ok(Self {
            ranks: HashMap::new(),
            groups: HashSet::new(),
            child_exited: signal(SignalKind::child())?,
            watchdog: Watchdog::start()?,
            others: children().collect(),
        })
    }

    pub(super) fn spawn(
        &mut self,
        rank: usize,
        command: &mut Command,
    ) -> io::Result<(Pid, ChildStdout, ChildStderr)> {
        let child = command.process_group(0).spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        self.ranks.insert(pid, rank);
        self.groups.insert(pid);
        self.watchdog.watch(pid);
        let (stdout, stderr) = child.stdout.zip(child.stderr).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((pid, stdout, stderr))
    }

    /// Waits until a rank fails, or all have succeeded. Cancel safe.
    pub(super) async fn first_failure(&mut self) -> Option<Exit> {
        loop {
            let failure = self.reap();
            if failure.is_some() || self.ranks.is_empty() {
                return failure;
            }
            self.child_exited.recv().await;
        }
    }

    /// Ends every process that is left, by asking for as long as `grace` and then by force.
    pub(super) async fn stop(&mut self, grace: Duration) {
        let (started, mut asked) = (Instant::now(), HashSet::new());
        while started.elapsed() < grace.saturating_add(KILL_PATIENCE) {
            self.reap();
            let is_stray = |pid: &Pid| {
                !self.others.contains(pid)
                    && nix::unistd::getpgid(Some(*pid))
                        .is_ok_and(|group| !self.groups.contains(&group))
            };
            // To `kill`, a negative id means the whole group.
            let groups = self.groups.iter().map(|group| Pid::from_raw(-group.as_raw()));
            let targets: Vec<_> = groups.chain(children().filter(is_stray)).collect();
            if targets.is_empty() {
                break;
            }
            for target in targets {
                if started.elapsed() >= grace {
                    _ = kill(target, Signal::SIGKILL);
                } else if asked.insert(target) {
                    _ = kill(target, Signal::SIGTERM).and_then(|()| kill(target, Signal::SIGCONT));
                }
            }
            _ = tokio::time::timeout(POLL, self.child_exited.recv()).await;
        }
        self.ranks.clear();
    }

    /// Collects every child that has ended, and gives the first rank among them that failed.
    fn reap(&mut self) -> Option<Exit> {
        let mut failure = None;
        // nix's `waitpid` loses a child that a real-time signal has ended.
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let (pid, status) =
                (Pid::from_raw(pid.as_raw_pid()), ExitStatus::from_raw(status.as_raw()));
            self.others.remove(&pid);
            if let Some(rank) = self.ranks.remove(&pid).filter(|_| !status.success()) {
                failure.get_or_insert(Exit { rank, pid, status });
            }
        }
        let is_empty =
            |group: &Pid| !self.ranks.contains_key(group) && killpg(*group, None).is_err();
        self.groups.extract_if(is_empty).for_each(|group| self.watchdog.forget(group));
        failure
    }
}

/// This process's children, where there is a `/proc` to tell.
fn children() -> impl Iterator<Item = Pid> {
    let parent = std::process::id().to_string();
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(move |entry| {
        let entry = entry.ok()?;
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The name before the state and the parent is in brackets, and may hold anything.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let its_parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
        (its_parent == parent).then(|| Pid::from_raw(pid))
    })
}

impl Exit {
    /// As a shell reports it.
    pub(super) fn code(&self) -> i32 {
        self.status.code().unwrap_or_else(|| 128 + self.status.signal().unwrap_or(0))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (pid {}) ", self.rank, self.pid)?;
        match self.status.code() {
            Some(code) => write!(f, "exited with code {code}"),
            None => write!(f, "was killed by {}", self.status),
        }
    }
}
