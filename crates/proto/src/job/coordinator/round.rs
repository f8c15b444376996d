//! What the coordinator knows of a job's last round.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::absences::Absences;
use crate::job::REDIAL_TIME;
use crate::job::message::{Ending, Faults, NodeReport, RoundInfo, Standing, Success};
use crate::wire::{Departure, Process};

/// How many members that have gone are remembered by name.
pub(super) const NAMES_KEPT: usize = 8;

#[derive(Debug)]
pub(super) struct LastRound {
    pub(super) round: RoundInfo,
    pub(super) phase: Phase,
    /// The round's own, with what has been learnt since it formed.
    pub(super) faults: Faults,
    /// The ending that counts so far, and since when the round is known to be over.
    pub(super) ending: Option<(Ending, Weight, Instant)>,
    pub(super) absences: Absences,
    /// Until when the members may be expected that this coordinator has never heard of.
    pub(super) awaited_until: Instant,
    /// By when the leases from the round's store have ended, once a member has said.
    leases_end: Option<Instant>,
    /// The same for the extensions of members that are not connected.
    pub(super) extensions_end: Instant,
    /// Whether no other coordinator can have recorded the round's success, or started the next.
    is_in_charge: bool,
    /// What the members that are back have said, taken together.
    success: Success,
    /// Since when its store's port has been found closed, while it is out of touch.
    pub(super) refused_since: Option<Instant>,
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
    Stopping { deadline: Instant },
    /// `restarts` is the count for the next round.
    Over { restarts: u32, paused_until: Option<Instant> },
}

/// Members can disagree on how a round has ended if one is cut off. The greatest of these counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    NeverJoined,
    LostTheLead,
    /// The member has heard that from the lead, or has lost the lead after an operator's order.
    Ordered,
    HeardFromLead,
    FromLead,
    Success,
}

impl LastRound {
    /// A round that this coordinator has formed.
    pub(super) fn formed(round: RoundInfo, now: Instant) -> Self {
        Self {
            phase: Phase::Running { out_of_touch: None, is_asked_to_grow: false },
            faults: Faults::clone(&round.faults),
            ending: None,
            absences: Absences::none(round.size),
            awaited_until: now,
            leases_end: None,
            extensions_end: now,
            is_in_charge: true,
            success: Success::Possible,
            refused_since: None,
            gone: BTreeMap::new(),
            round,
        }
    }

    /// A round that this coordinator has only heard of. An earlier one may have given its members
    /// an `extension` just now. With `is_in_etcd`, what that one has decided is on record.
    pub(super) fn adopted(
        round: RoundInfo,
        extension: Duration,
        is_in_etcd: bool,
        now: Instant,
    ) -> Self {
        Self {
            phase: Phase::Running { out_of_touch: Some(now), is_asked_to_grow: false },
            absences: Absences::all_unknown(round.size),
            awaited_until: after(now, round.silence.max(REDIAL_TIME)),
            extensions_end: after(now, extension),
            is_in_charge: is_in_etcd,
            ..Self::formed(round, now)
        }
    }

    pub(super) fn cost(&self) -> usize {
        let names: usize = self.gone.values().map(|process| process.host.len()).sum();
        let ending = self.ending().map_or(0, Ending::len);
        self.absences.cost()
            + self.round.address.len()
            + ending
            + names
            + 2 * self.round.faults.cost().max(self.faults.cost())
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    pub(super) fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref().map(|(ending, ..)| ending)
    }

    /// Whether every member knows of the round's success.
    pub(super) fn is_confirmed(&self) -> bool {
        self.success == Success::Confirmed
    }

    /// Whether an earlier coordinator may have settled on another outcome than this one would.
    pub(super) fn is_in_doubt(&self) -> bool {
        !self.is_in_charge && self.ending.is_some() && self.success == Success::Possible
    }

    /// By when the workers of the members that are not connected have surely ended.
    pub(super) fn workers_end(&self) -> Option<Instant> {
        let (ending, _, since) = self.ending.as_ref()?;
        // A proxy can close a connection too. So a close counts as a launcher's death, and that of its
        // workers, only if the round's store has seen a launcher die at about that time.
        let is_kill = matches!(ending, Ending::Lost { how: Departure::Disconnected, .. });
        let is_recent = |closed: Instant| after(closed, self.round.silence) >= *since;
        let are_dead = is_kill
            && self.absences.have_all_closed()
            && self.absences.oldest_close().is_some_and(is_recent);
        let is_waiting = !(self.absences.is_empty() || are_dead);
        self.leases_end.filter(|_| is_waiting).map(|end| end.max(self.extensions_end))
    }

    /// Takes the report of a member that is connected.
    pub(super) fn note_present(&mut self, rank: usize, report: &NodeReport) {
        self.absences.note_present(rank);
        self.gone.remove(&rank);
        // No coordinator decides anything while a member is still at work.
        self.is_in_charge |= matches!(report.standing, Standing::Member(..))
            && report.running_for.is_some()
            && report.success == Success::No;
    }

    pub(super) fn note_gone(&mut self, rank: usize, process: Process) {
        if self.gone.len() < NAMES_KEPT {
            self.gone.insert(rank, process);
        }
    }

    /// Takes the word of a member that is back. The others have until `deadline`.
    pub(super) fn note_ending(&mut self, report: NodeReport, deadline: Instant, now: Instant) {
        let Standing::Back(_, rank, ending) = report.standing else { return };
        let leases_end = after(now, report.leases_left.min(self.round.silence));
        self.leases_end = Some(self.leases_end.map_or(leases_end, |end| end.min(leases_end)));
        if self.success == Success::Possible {
            self.success = report.success;
        }
        if let Ending::Lost { rank, how, .. } = &ending {
            self.absences.note_named(*rank, (*how == Departure::Disconnected).then_some(now));
        }
        let weight = match &ending {
            Ending::Finished => Weight::Success,
            _ if rank == 0 => Weight::FromLead,
            Ending::NotFormed(_) | Ending::Unreachable(_) => Weight::NeverJoined,
            Ending::Lost { rank: 0, .. } => Weight::LostTheLead,
            _ if ending.is_ordered() => Weight::Ordered,
            _ => Weight::HeardFromLead,
        };
        match (&self.phase, &mut self.ending) {
            (Phase::Stopping { .. }, Some((known, known_weight, _))) => {
                if weight > *known_weight {
                    (*known, *known_weight) = (ending, weight);
                }
            }
            // Only a success reopens the matter, since the next round would do the work again.
            (Phase::Over { .. }, _) if weight != Weight::Success => {}
            _ => {
                self.phase = Phase::Stopping { deadline };
                self.ending = Some((ending, weight, now));
            }
        }
    }
}
