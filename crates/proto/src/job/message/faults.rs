//! What a job remembers of its failures: which nodes it keeps out, and how long it pauses.
//!
//! Each round carries this, so every member and etcd have it, and it outlives any coordinator.
//!
//! An exclusion begins a [`Trial`], which lasts until a round is steady. That decides whether the
//! node was at fault, unless its hardware has failed:
//!
//! | During the trial | The node comes back |
//! |---|---|
//! | No round fails soon after its start | No |
//! | Its rank fails on another node | At once |
//! | Rounds go on failing, as when storage is away | When the trial ends, with all that were excluded since |
//!
//! Two bad hosts look like the last case too, so a node gets only one such second chance.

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
    /// The nodes that have had their second chance, and have yet to show that they work.
    readmitted: Vec<u64>,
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
    Hardware,
    Newcomer,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Trial {
    /// The number of the round that has brought its first exclusion.
    since: u64,
    /// The node that was last excluded for repeated failures, and the rank that it had.
    vacated: Option<(u64, usize)>,
    /// Whether failures have gone on without the excluded nodes.
    is_fault_elsewhere: bool,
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
        self.review_trial(age, culprit.as_ref());
        let last_culprit = self.last_culprit.take();
        let Some(culprit) = culprit else { return };
        let reason = match culprit.fault {
            NodeFault::Hardware => Reason::Hardware,
            NodeFault::Newcomer => Reason::Newcomer,
            NodeFault::Unspecified if last_culprit == Some(culprit.node) => Reason::Repeated,
            NodeFault::Unspecified => return self.last_culprit = Some(culprit.node),
        };
        self.exclude(&culprit, number, reason);
        if reason != Reason::Hardware {
            let first =
                Trial { since: number, vacated: None, is_fault_elsewhere: false, longest: age };
            let trial = self.trial.get_or_insert(first);
            if reason == Reason::Repeated && !trial.is_fault_elsewhere {
                trial.vacated = Some((culprit.node, culprit.rank));
            }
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
        let Some(trial) = self.trial.take().filter(|trial| trial.is_fault_elsewhere) else {
            return;
        };
        let is_cleared = |each: &mut Exclusion| {
            each.round >= trial.since
                && each.reason != Reason::Hardware
                && !self.readmitted.contains(&each.node)
        };
        let cleared = Vec::from_iter(self.exclusions.extract_if(.., is_cleared));
        self.readmitted.extend(cleared.iter().map(|each| each.node));
        self.readmitted.drain(..self.readmitted.len().saturating_sub(MAX_EXCLUSIONS));
    }

    /// The rank of a node that has just been excluded, while the fault may yet follow that rank.
    pub fn vacated_rank(&self) -> Option<usize> {
        Some(self.trial.as_ref()?.vacated?.1)
    }

    /// These nodes have shown that they work.
    pub(crate) fn note_proven(&mut self, is_proven: impl Fn(u64) -> bool) {
        self.readmitted.retain(|&node| !is_proven(node));
    }

    pub(crate) fn lift(&mut self, node: u64) {
        self.exclusions.retain(|exclusion| exclusion.node != node);
    }

    pub(crate) fn set_newcomers(&mut self, ranks: impl Iterator<Item = usize>) {
        let all = Ranks::from_iter(ranks);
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
            + size_of_val(&*self.readmitted)
    }

    pub(super) fn is_valid(&self) -> bool {
        self.exclusions.len().max(self.readmitted.len()) <= MAX_EXCLUSIONS
            && self.exclusions.iter().all(|each| each.process.host.len() <= MAX_HOST_LEN)
            && self.newcomers.range_count() <= MAX_NEWCOMER_RANGES
            && self.newcomers.is_ordered_below(MAX_NODES)
    }

    fn exclude(&mut self, culprit: &Culprit<'_>, round: u64, reason: Reason) {
        let Process { host, pid } = culprit.process;
        let host = host[..host.floor_char_boundary(MAX_HOST_LEN)].into();
        let (node, process) = (culprit.node, Process { host, pid: *pid });
        self.lift(node);
        self.exclusions.drain(..self.exclusions.len().saturating_sub(MAX_EXCLUSIONS - 1));
        self.exclusions.push(Exclusion { node, process, round, reason });
    }

    /// Another round has failed, after running for `age`.
    fn review_trial(&mut self, age: Duration, culprit: Option<&Culprit<'_>>) {
        let Some(trial) = &mut self.trial else { return };
        trial.longest = trial.longest.max(age);
        let has_followed = |&mut (node, rank): &mut (u64, usize)| {
            culprit.is_some_and(|culprit| {
                culprit.rank == rank
                    && culprit.node != node
                    && culprit.fault == NodeFault::Unspecified
            })
        };
        let cleared = trial.vacated.take_if(has_followed);
        let is_hardware = culprit.is_some_and(|culprit| culprit.fault == NodeFault::Hardware);
        trial.is_fault_elsewhere |= cleared.is_some() || (age < STEADY_AFTER && !is_hardware);
        if let Some((node, _)) = cleared {
            self.exclusions.retain(|each| (each.node, each.reason) != (node, Reason::Repeated));
        }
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
            Reason::Hardware => write!(f, "its hardware has failed in round {round}"),
            Reason::Newcomer => {
                write!(f, "it was new to round {round}, and its workers failed at once")
            }
        }
    }
}
