//! What the coordinator knows of a job's last round.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use crate::job::message::{Ending, Round};
use crate::wire::Process;

/// How many members that have gone are remembered by name.
pub(super) const NAMES_KEPT: usize = 8;
/// Every node that can reach a new coordinator has done so by then.
const REDIAL_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct LastRound {
    pub(super) round: Round,
    pub(super) phase: Phase,
    /// By rank, whether this coordinator has heard of the member. One that took over has not.
    is_known: Vec<bool>,
    unknown: usize,
    /// Until when those may be expected.
    pub(super) awaited_until: Instant,
    /// Whether a member's connection has ended in silence, so that it may be working yet.
    has_silent_member: bool,
    /// The first few members that have gone and have not come back.
    pub(super) gone: BTreeMap<usize, Process>,
}

#[derive(Debug)]
pub(super) enum Phase {
    Running {
        /// Since when no member has been connected.
        out_of_touch: Option<Instant>,
        is_asked_to_grow: bool,
    },
    /// A member has said that it has ended, and the others have until `deadline` to come back.
    Stopping { ending: Ending, weight: Weight, deadline: Instant },
    /// `restarts` is the count for the next round.
    Over { restarts: u32 },
}

/// Members can disagree on how a round has ended if one is cut off. The greatest of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    NeverJoined,
    LostTheLead,
    HeardFromLead,
    FromLead,
    Success,
}

impl LastRound {
    /// A round that this coordinator has formed.
    pub(super) fn formed(round: Round, now: Instant) -> Self {
        Self {
            phase: Phase::Running { out_of_touch: None, is_asked_to_grow: false },
            is_known: vec![true; round.size],
            unknown: 0,
            awaited_until: now,
            has_silent_member: false,
            gone: BTreeMap::new(),
            round,
        }
    }

    /// A round that this coordinator has only heard of. Its members get `silence` to connect.
    pub(super) fn adopted(round: Round, silence: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::Running { out_of_touch: Some(now), is_asked_to_grow: false },
            is_known: vec![false; round.size],
            unknown: round.size,
            awaited_until: after(now, silence.max(REDIAL_TIME)),
            ..Self::formed(round, now)
        }
    }

    pub(super) fn cost(&self) -> usize {
        let ending =
            if let Phase::Stopping { ending, .. } = &self.phase { ending.len() } else { 0 };
        let names: usize = self.gone.values().map(|process| process.host.len()).sum();
        self.is_known.len() + self.round.address.len() + ending + names
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    /// Whether every member is either connected or known to have gone.
    pub(super) fn knows_everyone(&self) -> bool {
        self.unknown == 0
    }

    /// Whether no member has come to this coordinator, in all the time that they were given.
    pub(super) fn is_deserted(&self, now: Instant) -> bool {
        self.unknown == self.round.size && now >= self.awaited_until
    }

    /// Whether a member that is not connected may be alive.
    pub(super) fn may_run_unseen(&self) -> bool {
        self.has_silent_member || !self.knows_everyone()
    }

    pub(super) fn note_present(&mut self, rank: usize) {
        self.note_known(rank);
        self.gone.remove(&rank);
    }

    pub(super) fn note_gone(&mut self, rank: usize, process: Process, is_silent: bool) {
        self.has_silent_member |= is_silent;
        if self.gone.len() < NAMES_KEPT {
            self.gone.insert(rank, process);
        }
    }

    /// Takes a member's word for how the round has ended. The others have until `deadline`.
    pub(super) fn note_ending(&mut self, rank: usize, ending: Ending, deadline: Instant) {
        let weight = match &ending {
            Ending::Finished => Weight::Success,
            _ if rank == 0 => Weight::FromLead,
            Ending::NotFormed(_) | Ending::Unreachable(_) => Weight::NeverJoined,
            Ending::Lost { rank: 0, .. } => Weight::LostTheLead,
            _ => Weight::HeardFromLead,
        };
        self.note_known(rank);
        if let Ending::Lost { rank, .. } = ending {
            self.note_known(rank);
        }
        let deadline = match self.phase {
            Phase::Running { .. } => deadline,
            Phase::Stopping { weight: earlier, deadline, .. } if earlier < weight => deadline,
            Phase::Stopping { .. } | Phase::Over { .. } => return,
        };
        self.phase = Phase::Stopping { ending, weight, deadline };
    }

    fn note_known(&mut self, rank: usize) {
        if let Some(is_known @ false) = self.is_known.get_mut(rank) {
            (*is_known, self.unknown) = (true, self.unknown - 1);
        }
    }
}
