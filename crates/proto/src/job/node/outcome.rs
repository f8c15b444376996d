//! When a node takes the job to be over, and whether it is the one to report that.

use std::time::Instant;

use musterpoint_util::after;

use super::{Node, NodeAction};
use crate::job::message::{Conflict, Ending, Outcome, Standing, Success};

impl Node {
    /// Whether it has seen its round end so that no other can follow.
    pub fn is_decided(&self) -> bool {
        self.outcome().is_some()
    }

    /// Ends with what this node has seen itself, if no round could follow that anyway.
    pub(super) fn end_if_decided(&mut self, now: Instant) {
        if self.doubts_outcome() {
            // Nothing is left to run here, so the wait is only for the coordinator's word.
            let soon = after(now, self.settings.terms.silence);
            self.deadline = Some(self.deadline.map_or(soon, |deadline| deadline.min(soon)));
        } else if let Some(outcome) = self.outcome().filter(|_| !self.is_member()) {
            self.conclude(outcome);
        }
    }

    /// Whether other members may know of another outcome than the one that this node has seen.
    pub(super) fn doubts_outcome(&self) -> bool {
        let Standing::Back(_, own, ending) = &self.standing else { return false };
        let was_cut_off = ending.is_silence() && [Some(0), Some(*own)].contains(&ending.rank());
        // Before the first lease, a member that has never heard back takes the round not to have formed.
        let may_not_have_formed = self.membership.as_ref().is_some_and(|own| !own.is_granted)
            && matches!(ending, Ending::Lost { .. });
        self.is_decided()
            && (was_cut_off || may_not_have_formed || self.success() == Success::Possible)
    }

    pub(in crate::job) fn conclude(&mut self, outcome: Outcome) {
        // A coordinator that has not heard of the success cannot take it back.
        let outcome = match self.success() {
            Success::Confirmed => Outcome::Succeeded,
            Success::No | Success::Possible => outcome,
        };
        self.job_outcome.get_or_insert(outcome.clone());
        // Whoever has started this node would take the success for that of its own command.
        let is_stranger = !self.has_been_member
            && self.standing.round().is_some_and(|r| r.runs_other_than(self.settings.command));
        self.finish(match outcome {
            Outcome::Succeeded if is_stranger => NodeAction::Refused(Conflict::Command),
            outcome => NodeAction::Over(outcome),
        });
    }

    pub(super) fn finish(&mut self, event: NodeAction) {
        if !std::mem::replace(&mut self.is_over, true) {
            // A refusal is no end of the job, and whoever has started this node is there to see it.
            let is_reported = self.reports_end() && !matches!(event, NodeAction::Refused(_));
            self.events.extend(is_reported.then_some(NodeAction::Report));
            self.events.push_back(event);
        }
    }

    fn outcome(&self) -> Option<Outcome> {
        self.standing.round()?.outcome(self.ending()?)
    }

    /// With no word from a coordinator, the member that has reported the last round's end does.
    fn reports_end(&self) -> bool {
        let by_itself = || match (self.standing.round().zip(self.standing.rank()), self.ending()) {
            (Some((round, rank)), ending) => {
                rank == ending.map_or(0, |ending| round.reporter(ending))
            }
            (None, _) => self.is_newcomer(),
        };
        self.settings.terms.policy.reports_events && self.is_reporter.unwrap_or_else(by_itself)
    }
}
