//! What a launcher can say of its workers.

use std::fmt;
use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use musterpoint_proto::status::Ranks;
use nix::sys::signal::SIGABRT;
use serde::{Deserialize, Serialize};

use super::symptom::{Accusation, Symptom};

/// How one node's workers stand while they are running.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// Where its workers connect from.
    pub(crate) address: IpAddr,
    pub(crate) quiet_for: Duration,
    /// The processes from that address that the store has seen, each with its rank if it is ours.
    pub(crate) clients: Vec<(u32, Option<usize>)>,
    /// The workers that none of those belong to, and which of them are suspended.
    pub(crate) unseen: Ranks,
    pub(crate) suspended: Ranks,
    pub(crate) finished: Ranks,
    /// The workers that have closed all their connections to the store, and then opened another.
    pub(crate) returned: Ranks,
}

/// How one worker has ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExitReport {
    pub(crate) rank: usize,
    pub(crate) pid: u32,
    /// How it has ended, if that was by itself and not because its launcher stopped it.
    pub(crate) exit: Option<Exit>,
    /// When it closed its connections to the store or else ended by itself, on the store's clock.
    pub(crate) left_at: Option<Duration>,
    /// Whether it has connected to the store, and whether it has done so again after leaving.
    pub(crate) has_come: bool,
    pub(crate) has_returned: bool,
    pub(crate) symptom: Symptom,
    pub(crate) exception: Option<String>,
    /// Whether it has gone on for a while after that, and so may have handled it.
    pub(crate) is_exception_old: bool,
    pub(crate) accusation: Option<Accusation>,
    pub(crate) stderr: Vec<String>,
    /// The ranks that our library has said it failed for.
    pub(crate) missed: Option<Ranks>,
    /// The name of its own timer for which its launcher has signalled it.
    pub(crate) expired_timer: Option<String>,
    /// Whether the kernel has killed a process of its launcher's cgroup for memory, during the round.
    pub(crate) has_oom_kill: bool,
    /// Where NCCL's flight recorder has written its dump.
    pub(crate) dump: Option<String>,
}

/// For how long no rank has shown progress.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quiet {
    pub(crate) time: Duration,
    /// Whether only certain lines count.
    pub(crate) has_pattern: bool,
}

impl fmt::Display for Quiet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.has_pattern { "a line that matches --progress" } else { "anything" };
        write!(f, "no rank has printed {what} for {}", humantime::format_duration(self.time))
    }
}

/// A process's wait status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Exit(pub(crate) i32);

impl ExitReport {
    pub(super) fn has_failed(&self) -> bool {
        self.exit.is_some_and(|exit| !exit.is_success())
    }
}

impl Exit {
    pub(crate) fn is_success(self) -> bool {
        self.code() == Some(0)
    }

    pub(crate) fn code(self) -> Option<i32> {
        ExitStatus::from_raw(self.0).code()
    }

    pub(crate) fn signal(self) -> Option<i32> {
        ExitStatus::from_raw(self.0).signal()
    }

    /// Whether an exception that nothing has caught ends a process so, in Python or in C++.
    pub(crate) fn may_be_exception(self) -> bool {
        [1, 128 + SIGABRT as u8].contains(&self.shell_code())
    }

    /// The exit code, or 128 plus the signal.
    pub(crate) fn shell_code(self) -> u8 {
        self.code().unwrap_or_else(|| 128 + self.signal().unwrap_or(0)) as u8
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code() {
            Some(code) => write!(f, "exited with code {code}"),
            None => write!(f, "was killed by {}", ExitStatus::from_raw(self.0)),
        }
    }
}
