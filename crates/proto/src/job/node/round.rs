//! What a node does in a round, from joining it until its work has stopped.

use std::time::{Duration, Instant};

use super::{Membership, Node, NodeAction, RoundBreak};
use crate::job::message::{Ending, Growth, JobCall, RoundCall, RoundId, RoundNotice, Success};
use crate::wire::{Departure, ProtocolViolation};

/// A lease is extended again when this part of the last extension has passed.
const EXTENSIONS_PER_TERM: u32 = 5;

/// An offer to grow holds for this long. Later, the workers may have begun what must not be cut short.
const GROWTH_WINDOW: Duration = Duration::from_secs(1);

/// Once a round is over, its store renews no lease. The coordinator then extends it, so that the
/// workers can have their whole grace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Extension {
    Unwanted,
    DueAt(Instant),
    AskedAt(Instant),
}

impl Extension {
    /// A question on an earlier connection will have no answer.
    pub(super) fn restart(&mut self, now: Instant) {
        if *self != Self::Unwanted {
            *self = Self::DueAt(now);
        }
    }
}

impl Node {
    /// The round's group has formed.
    pub fn formed(&mut self, now: Instant) {
        let (Some(round), Some(rank)) = (self.standing.round(), self.standing.rank()) else {
            return;
        };
        let own = (rank, self.settings.process.clone());
        self.membership = Some(Membership::new(round.lead.clone(), own, round.silence, now));
        (self.deadline, self.is_past_deadline, self.roster) = (None, false, None);
        self.has_been_member = true;
        if let Some(ending) = self.asked_ending.take() {
            self.propose(ending);
        }
    }

    /// This node has not got into the round's group, so it has no work to stop.
    pub fn not_joined(&mut self, ending: Ending, now: Instant) {
        self.ending = Some(ending);
        self.ready(now);
    }

    /// Asks the round's store to end it so, if it is running.
    pub fn propose(&mut self, ending: Ending) {
        // With no restart left, a lead that is cut off may call the job a failure, so it has to be one.
        let has_restart = self.standing.round().is_some_and(|r| r.restarts < r.max_restarts);
        if let Some(membership) = self.running() {
            if matches!(ending, Ending::Stopped(_)) || (ending.is_ordered() && has_restart) {
                membership.ordered = Some(ending.clone());
            }
            membership.propose(ending);
        }
    }

    /// This is a good moment for the round to end, if more nodes can join.
    pub fn offer_growth(&mut self, now: Instant) {
        if self.running().is_some() && !self.has_offered_growth(now) {
            self.growth_offered = Some(now);
            self.send(JobCall::MayGrow);
        }
    }

    /// The workers are being stopped because the lease is running out, so the round has to end.
    pub fn lapse(&mut self, now: Instant) {
        if let Some(membership) = self.running() {
            membership.has_lapsed = true;
            self.want_extension(now);
        }
    }

    /// Takes a notice from the round's store.
    pub fn handle_round_input(
        &mut self,
        notice: RoundNotice,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        let Some(membership) = self.running() else { return Ok(()) };
        if membership.handle_input(notice, now)? {
            let lease = membership.lease;
            self.events.push_back(NodeAction::Lease(lease));
        }
        self.handle_round_timeout(now);
        Ok(())
    }

    /// The round is over.
    pub fn round_broke(&mut self, cause: RoundBreak, now: Instant) {
        let Some(membership) = self.running() else { return };
        let ending = membership.end(cause, now);
        self.ending = Some(ending.clone());
        self.events.push_back(NodeAction::Ended(ending));
        match self.success() {
            Success::Confirmed => self.ready(now),
            Success::No | Success::Possible => self.want_extension(now),
        }
    }

    /// The next call to write to the round's store.
    pub fn poll_round_transmit(&mut self) -> Option<RoundCall> {
        self.running()?.calls.pop_front()
    }

    pub(super) fn grow(&mut self, id: RoundId, now: Instant) {
        if self.settings.terms.policy.growth == Growth::Anytime || self.has_offered_growth(now) {
            self.ask_to_end(id, Ending::Grown);
        }
    }

    pub(super) fn ask_to_end(&mut self, id: RoundId, ending: Ending) {
        if self.is_member() && self.standing.round().is_some_and(|round| round.id == id) {
            self.asked_ending = self.membership.is_none().then(|| ending.clone());
            self.propose(ending);
        }
    }

    pub(super) fn take_extension(&mut self, time: Duration, now: Instant) {
        let (Extension::AskedAt(asked), Some(own)) = (self.extension, &mut self.membership) else {
            return;
        };
        let lease = own.extended.unwrap_or(own.lease);
        let extended = lease.replaced(asked, time);
        self.extension = Extension::DueAt(asked + (extended.end() - asked) / EXTENSIONS_PER_TERM);
        // The next round may have started on the strength of a lease that has ended.
        if now < lease.end() && extended.end() > lease.end() {
            own.extended = Some(extended);
            self.events.push_back(NodeAction::Lease(extended));
        }
    }

    pub(super) fn next_round_timeout(&self) -> Option<Instant> {
        let running = self.membership.as_ref().filter(|own| !own.has_ended);
        let extension = match self.extension {
            Extension::DueAt(at) => Some(at),
            Extension::Unwanted | Extension::AskedAt(_) => None,
        };
        running.map(Membership::next_timeout).into_iter().chain(extension).min()
    }

    pub(super) fn handle_round_timeout(&mut self, now: Instant) {
        if let Some(membership) = self.running() {
            match (membership.handle_timeout(now), membership.has_lapsed) {
                (true, _) => self.round_broke(RoundBreak::LeadLost(Departure::Silent), now),
                (false, true) => self.want_extension(now),
                (false, false) => {}
            }
        }
        if matches!(self.extension, Extension::DueAt(at) if now >= at) {
            self.extension = Extension::AskedAt(now);
            self.send(JobCall::Extend);
        }
    }

    fn has_offered_growth(&self, now: Instant) -> bool {
        self.growth_offered.is_some_and(|at| now < at + GROWTH_WINDOW)
    }

    fn want_extension(&mut self, now: Instant) {
        let is_granted = self.membership.as_ref().is_some_and(|own| own.is_granted);
        if self.settings.terms.has_workers && is_granted && self.extension == Extension::Unwanted {
            self.extension = Extension::DueAt(now);
        }
    }

    fn running(&mut self) -> Option<&mut Membership> {
        self.membership.as_mut().filter(|own| !own.has_ended)
    }
}
