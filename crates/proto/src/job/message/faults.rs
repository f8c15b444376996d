//! What a job remembers of its failures: which nodes it keeps out, and how long it pauses.
//!
//! Each round carries this, so every member and etcd have it, and it outlives any coordinator.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{MAX_NODES, NodeFault};
use crate::ranks::Ranks;
use crate::wire::Process;

/// A round that has run for this long has not failed soon after its start.
pub const STEADY_AFTER: Duration = Duration::from_secs(30);
/// With the next two, this keeps an announcement within one message. The oldest exclusion gives way.
const MAX_EXCLUSIONS: usize = 128;
const MAX_HOST_LEN: usize = 64;
const MAX_NEWCOMER_RANGES: usize = 128;
const RESTARTS_AT_ONCE: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// What the failures of a run's earlier rounds mean for this one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    /// The nodes that are kept out, the oldest first.
    pub exclusions: Vec<Exclusion>,
    /// The ranks of the members that have yet to show that they work.
    pub newcomers: Ranks,
    /// The id of the node that was the root cause of the last round.
    last_culprit: Option<u64>,
    trial: Option<Trial>,
    /// How often workers have failed since a round was last steady.
    failures: u32,
}

/// A node that gets no rank while the job has enough others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exclusion {
    /// Its id. A launcher that is started again has another.
    pub node: u64,
    /// Who it is.
    pub process: Process,
    /// The number of the round that has put it out.
    round: u64,
    reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Reason {
    Repeated,
    /// The same for a fault that has moved between hosts before. It ends with the [`Trial`].
    Provisional,
    Hardware,
    Newcomer,
}

/// The rounds after an exclusion show whether the fault has stayed with the node or with its rank.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Trial {
    node: u64,
    rank: usize,
    has_moved: bool,
    /// The longest that a round has run before it failed.
    longest: Duration,
}

/// The member that a round's failure is put down to.
pub(crate) struct Culprit<'a> {
    pub(crate) node: u64,
    pub(crate) process: &'a Process,
    pub(crate) rank: usize,
    pub(crate) fault: NodeFault,
}

impl Faults {
    pub(crate) fn exclusion_of(&self, node: u64) -> Option<&Exclusion> {
        self.exclusions.iter().find(|exclusion| exclusion.node == node)
    }

    /// The round with this number has failed after running for `age`.
    pub(crate) fn note_failure(
        &mut self,
        number: u64,
        age: Duration,
        culprit: Option<Culprit<'_>>,
    ) {
        self.failures = self.failures.saturating_add(1);
        let Some(culprit) = culprit else { return self.last_culprit = None };
        let reason = match culprit.fault {
            NodeFault::Hardware => Some(Reason::Hardware),
            NodeFault::Newcomer => Some(Reason::Newcomer),
            NodeFault::Unspecified => self.weigh(&culprit, age),
        };
        self.last_culprit = reason.is_none().then_some(culprit.node);
        if let Some(reason) = reason {
            let Process { host, pid } = culprit.process;
            let host = host[..host.floor_char_boundary(MAX_HOST_LEN)].into();
            let (node, process) = (culprit.node, Process { host, pid: *pid });
            self.lift(node);
            self.exclusions.drain(..self.exclusions.len().saturating_sub(MAX_EXCLUSIONS - 1));
            self.exclusions.push(Exclusion { node, process, round: number, reason });
        }
    }

    /// A round has ended after running for `age`, in whatever way.
    pub(crate) fn note_age(&mut self, age: Duration) {
        if age >= STEADY_AFTER {
            self.failures = 0;
        }
    }

    /// A round whose workers have run has ended with no node to blame.
    pub(crate) fn note_no_culprit(&mut self) {
        self.last_culprit = None;
    }

    /// For how long a round has to run to show that the fault has gone, if that is in question.
    pub(crate) fn trial_time(&self) -> Option<Duration> {
        Some(self.trial.as_ref()?.longest.saturating_mul(2).max(STEADY_AFTER))
    }

    pub(crate) fn end_trial(&mut self) {
        self.trial = None;
        self.exclusions.retain(|exclusion| exclusion.reason != Reason::Provisional);
    }

    pub(crate) fn lift(&mut self, node: u64) {
        self.exclusions.retain(|exclusion| exclusion.node != node);
    }

    /// Whoever has the rank that is on trial is left out, since its failure would be no news of its own.
    pub(crate) fn set_newcomers(&mut self, ranks: impl Iterator<Item = usize>) {
        let on_trial = self.trial.as_ref().map(|trial| trial.rank);
        let all = Ranks::from_iter(ranks.filter(|&rank| Some(rank) != on_trial));
        self.newcomers = all.ranges().take(MAX_NEWCOMER_RANGES).flatten().collect();
    }

    /// How long to wait after the failure that was noted last.
    pub(crate) fn pause(&self, most: Duration) -> Duration {
        let doublings = self.failures.checked_sub(RESTARTS_AT_ONCE + 1);
        doublings.map_or(Duration::ZERO, |n| FIRST_PAUSE * 2_u32.saturating_pow(n)).min(most)
    }

    /// About the memory that it takes.
    pub(crate) fn cost(&self) -> usize {
        self.exclusions.len() * (size_of::<Exclusion>() + MAX_HOST_LEN)
    }

    pub(super) fn is_valid(&self) -> bool {
        self.exclusions.len() <= MAX_EXCLUSIONS
            && self.exclusions.iter().all(|each| each.process.host.len() <= MAX_HOST_LEN)
            && self.newcomers.range_count() <= MAX_NEWCOMER_RANGES
            && self.newcomers.is_ordered_below(MAX_NODES)
    }

    /// Gives the reason to exclude a node whose fault may be its own or its rank's, if there is one.
    fn weigh(
        &mut self,
        &Culprit { node, rank, .. }: &Culprit<'_>,
        age: Duration,
    ) -> Option<Reason> {
        if let Some(trial) = &mut self.trial {
            trial.longest = trial.longest.max(age);
            // Only the first comes back at once, or two bad hosts would let each other in for ever.
            if trial.rank == rank && trial.node != node && !trial.has_moved {
                trial.has_moved = true;
                self.exclusions.retain(|e| (e.node, e.reason) != (trial.node, Reason::Repeated));
            }
        }
        self.last_culprit.filter(|&last| last == node)?;
        if self.trial.as_ref().is_some_and(|trial| trial.has_moved) {
            return Some(Reason::Provisional);
        }
        self.trial = Some(Trial { node, rank, has_moved: false, longest: age });
        Some(Reason::Repeated)
    }
}

/// The reason, as in `it was the root cause of rounds 3 and 4`.
impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round = self.round;
        match self.reason {
            Reason::Repeated => {
                write!(f, "it was the root cause of round {round} and of the one before")
            }
            Reason::Provisional => write!(
                f,
                "it was the root cause of round {round} and of the one before; the fault has moved \
                 between hosts, so it comes back once a round lasts"
            ),
            Reason::Hardware => write!(f, "its hardware has failed in round {round}"),
            Reason::Newcomer => {
                write!(f, "it was new to round {round}, and its workers failed at once")
            }
        }
    }
}
