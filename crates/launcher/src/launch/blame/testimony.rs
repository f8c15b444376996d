//! How each of one node's workers has ended.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::Visit;
use nix::sys::signal::{SIGKILL, SIGPIPE, SIGTERM};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::symptom::{LastWords, Symptom, recorded_exception};
use crate::launch::roll::{Entry, Roll};

/// The end of a worker's stderr is its exit if that is noticed this soon after. It tells the order of
/// exits, which the reaping of several at once does not.
const EXIT_AFTER_EOF: Duration = Duration::from_millis(250);
/// For how many of a node's workers the last lines are sent.
const QUOTED: usize = 8;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(in super::super) struct Testimony {
    pub(super) rank: usize,
    pub(super) pid: u32,
    /// Its wait status, if it has ended by itself and not because its launcher stopped it.
    pub(super) status: Option<i32>,
    /// When it closed its connections to the store or else ended by itself, on the store's clock.
    pub(super) left_at: Option<Duration>,
    /// Whether it has connected to the store, and whether it has done so again after leaving.
    pub(super) has_come: bool,
    pub(super) has_returned: bool,
    pub(super) symptom: Symptom,
    pub(super) exception: Option<String>,
    pub(super) stderr: Vec<String>,
}

/// What the store had seen of this node's workers when the first failure became known.
#[derive(Default)]
pub(in super::super) struct Attendance {
    /// One moment on this host's clock and on the store's.
    clocks: Option<(Instant, Duration)>,
    by_rank: HashMap<usize, Visit>,
}

impl Attendance {
    pub(super) fn new(roll: &Roll, clocks: (Instant, Duration), visits: &[Visit]) -> Self {
        let (roll, mut by_rank) = (roll.lock(), HashMap::<usize, Visit>::new());
        for (worker, &visit) in
            visits.iter().filter_map(|visit| Some((roll.owner_of(visit.pid)?, visit)))
        {
            let merged = by_rank.entry(worker.rank).or_insert(visit);
            merged.left_at = merged.left_at.zip(visit.left_at).map(|(a, b)| a.max(b));
            merged.has_returned |= visit.has_returned;
        }
        Self { clocks: Some(clocks), by_rank }
    }

    /// The workers that have left the store. They may be cleaning up, with an exception yet to print.
    pub(in super::super) fn leavers(&self, roll: &Roll) -> HashSet<Pid> {
        let has_left =
            |worker: &&Entry| self.by_rank.get(&worker.rank).is_some_and(|v| v.left_at.is_some());
        roll.lock().workers.iter().filter(has_left).map(|worker| worker.pid).collect()
    }

    /// Call it once the workers have ended and their output has been read.
    pub(super) fn testify(&self, roll: &Roll, suspect: Option<usize>) -> Vec<Testimony> {
        let roll = roll.lock();
        let start = self.clocks.or(roll.running_since.map(|since| (since, Duration::ZERO)));
        let mut all: Vec<_> =
            roll.workers.iter().map(|worker| self.testify_for(worker, start)).collect();
        all.sort_by_key(|t| (Some(t.rank) != suspect, t.left_at.is_none(), t.symptom, t.left_at));
        all.iter_mut().skip(QUOTED).for_each(|testimony| testimony.stderr.clear());
        all
    }

    fn testify_for(&self, worker: &Entry, clocks: Option<(Instant, Duration)>) -> Testimony {
        let is_own = |status: &ExitStatus| match status.signal() {
            _ if !worker.is_stopped => true,
            // A handler of our SIGTERM may exit with any code.
            None => false,
            Some(signal) => {
                signal != SIGTERM as i32 && !(signal == SIGKILL as i32 && worker.is_killed)
            }
        };
        let exit = worker.exit.filter(|(status, _)| is_own(status));
        let ended_at = exit.zip(clocks).map(|((_, noticed), (here, there))| {
            let eof = worker.transcript.stderr_closed_at();
            let at = eof
                .filter(|&eof| noticed.max(eof) - noticed.min(eof) < EXIT_AFTER_EOF)
                .unwrap_or(noticed);
            there
                .saturating_add(at.saturating_duration_since(here))
                .saturating_sub(here.saturating_duration_since(at))
        });
        let visit = self.by_rank.get(&worker.rank);
        let words =
            LastWords::read(&worker.transcript.tail(), recorded_exception(&worker.error_file));
        let is_sigpipe = exit.is_some_and(|(status, _)| status.signal() == Some(SIGPIPE as i32));
        Testimony {
            rank: worker.rank,
            pid: worker.pid.as_raw().unsigned_abs(),
            status: exit.map(|(status, _)| status.into_raw()),
            left_at: visit.and_then(|visit| visit.left_at).or(ended_at),
            has_come: visit.is_some(),
            has_returned: visit.is_some_and(|visit| visit.has_returned),
            symptom: words.symptom.max(if is_sigpipe {
                Symptom::LostConnection
            } else {
                Symptom::Own
            }),
            exception: words.exception,
            stderr: words.lines,
        }
    }
}

impl Testimony {
    pub(super) fn exit(&self) -> Option<ExitStatus> {
        self.status.map(ExitStatus::from_raw)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.exit().is_some_and(|status| !status.success())
    }
}
