//! What this launcher knows of its workers in the current round.
//!
//! The code that starts and reaps them writes it, and the code that answers for them reads it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::LostPeers;
use musterpoint_proto::status::Ranks;
use musterpoint_util::lock;
use nix::unistd::{Pid, getpgid};

use crate::diagnosis::cgroup::oom_kills;
use crate::diagnosis::evidence::Exit;
use crate::inbox::Expired;
use crate::output::Transcript;

#[derive(Clone, Default)]
pub(crate) struct WorkerTable(Arc<Mutex<Workers>>);

#[derive(Default)]
pub(crate) struct Workers {
    /// The round's number and this node's rank, while it is in one.
    pub(crate) place: Option<(u64, usize)>,
    /// In the order of their ranks.
    pub(crate) all: Vec<Worker>,
    by_pid: HashMap<Pid, usize>,
    /// Since when the workers have been able to run.
    pub(crate) running_since: Option<Instant>,
    /// How many processes the kernel had killed for lack of memory before the round.
    pub(crate) earlier_oom_kills: Option<u64>,
}

pub(crate) struct Worker {
    pub(crate) rank: usize,
    pub(crate) pid: Pid,
    pub(crate) transcript: Arc<Transcript>,
    pub(crate) error_file: PathBuf,
    /// How it has ended, and when that was noticed.
    pub(crate) exit: Option<(Exit, Instant)>,
    /// Whether the launcher has told it to stop, and whether it has killed it.
    pub(crate) is_stopped: bool,
    pub(crate) is_killed: bool,
    /// Its own timer for which the launcher has last signalled it, and when.
    pub(crate) expired_timer: Option<(Expired, Instant)>,
    /// What its library has said last of other ranks, and when.
    pub(crate) lost_peers: Option<(Ranks, Instant)>,
}

impl WorkerTable {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Workers> {
        lock(&self.0)
    }

    pub(crate) fn reset(&self, place: Option<(u64, usize)>) {
        let (running_since, earlier_oom_kills) =
            (Some(Instant::now()), place.and_then(|_| oom_kills()));
        *self.lock() = Workers { place, running_since, earlier_oom_kills, ..Workers::default() };
    }
}

impl Workers {
    pub(crate) fn add(
        &mut self,
        rank: usize,
        pid: Pid,
        transcript: Arc<Transcript>,
        error_file: PathBuf,
    ) {
        self.by_pid.insert(pid, self.all.len());
        self.all.push(Worker {
            rank,
            pid,
            transcript,
            error_file,
            exit: None,
            is_stopped: false,
            is_killed: false,
            expired_timer: None,
            lost_peers: None,
        });
    }

    pub(crate) fn with_rank(&mut self, rank: usize) -> Option<&mut Worker> {
        let index = self.all.binary_search_by_key(&rank, |worker| worker.rank).ok()?;
        self.all.get_mut(index)
    }

    pub(crate) fn note_lost_peers(&mut self, LostPeers { round, rank, lost }: LostPeers) {
        let is_current = self.place.is_some_and(|(number, _)| number == round);
        if let Some(worker) = self.with_rank(rank).filter(|_| is_current) {
            worker.lost_peers = Some((lost, Instant::now()));
        }
    }

    pub(crate) fn get_mut(&mut self, pid: Pid) -> Option<&mut Worker> {
        self.all.get_mut(*self.by_pid.get(&pid)?)
    }

    /// The worker that is the process `pid`, or leads its group. A process that has ended has no group.
    pub(crate) fn owner_of(&self, pid: u32) -> Option<&Worker> {
        let pid = Pid::from_raw(pid.try_into().ok().filter(|&pid| pid > 0)?);
        let index = self.by_pid.get(&pid).or_else(|| self.by_pid.get(&getpgid(Some(pid)).ok()?))?;
        self.all.get(*index)
    }

    /// How long ago any worker last showed progress.
    pub(crate) fn quiet_for(&self) -> Duration {
        let outputs = self.all.iter().map(|worker| Some(worker.transcript.last_progress()));
        outputs
            .chain([self.running_since])
            .flatten()
            .max()
            .map_or(Duration::ZERO, |at| at.elapsed())
    }
}
