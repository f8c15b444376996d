//! What an [`Election`](crate::job::Election) tells its node, and asks of it.

use std::time::Instant;

use super::{Node, NodeAction};
use crate::job::message::{
    Ending, Introduction, JobCall, Obstacle, Outcome, Progress, Record, RoundId, RoundInfo,
    Standing,
};

impl Node {
    pub(in crate::job) fn is_connected(&self) -> bool {
        self.coordinator.is_some()
    }

    /// Its round, if that has formed and has not ended.
    pub(in crate::job) fn running_round(&self) -> Option<&RoundInfo> {
        self.membership.as_ref().filter(|own| !own.has_ended).and(self.standing.round())
    }

    /// The round that it is back from, if it cannot go on alone.
    pub(in crate::job) fn stranded_after(&self) -> Option<RoundId> {
        let Standing::Back(round, ..) = &self.standing else { return None };
        (self.settings.terms.nodes.min > 1 && !self.is_decided()).then_some(round.id)
    }

    /// How the job has ended, once this node knows.
    pub fn job_outcome(&self) -> Option<&Outcome> {
        self.job_outcome.as_ref()
    }

    /// Ends the node if the record says that its run is over.
    pub(in crate::job) fn learn(&mut self, record: Option<&Record>) {
        let Some((record, own)) = record.zip(self.standing.round()) else { return };
        match &record.progress {
            _ if record.round.id.run != own.id.run => self.conclude(Outcome::Superseded),
            Progress::Over(outcome) => self.conclude(outcome.clone()),
            Progress::Begun | Progress::Ended(..) => {}
        }
    }

    /// Prepares what the next coordinator is told.
    pub(in crate::job) fn introduce(
        &mut self,
        record: Option<&Record>,
        is_elected: bool,
        now: Instant,
    ) {
        let recorded = record.map_or(Standing::New, Record::as_standing);
        self.introduction = Some(Introduction { is_elected, recorded });

        // The assignment was lost with its connection. No round forms without all its members, so
        // this node can vouch that the round is not running.
        if let Some(Record { round, members, .. }) = record.filter(|record| record.is_live())
            && let Some(rank) = members.iter().position(|&id| id == self.settings.id)
            && self.standing.membership() != Some(round)
            && !self.is_member()
        {
            let ending = Ending::NotFormed(Obstacle::CoordinatorLost);
            self.stand(Standing::Back(round.clone(), rank, ending));
            self.begin_waiting(now);
        }
    }

    /// The answer to [`NodeAction::Commit`].
    pub(in crate::job) fn committed(&mut self, record: &Record) {
        self.send(if record.is_live() {
            JobCall::Committed(record.round.id)
        } else {
            JobCall::Recorded
        });
    }

    /// The answer to [`NodeAction::Confirm`].
    pub(in crate::job) fn confirmed(&mut self, round: RoundInfo, rank: usize) {
        self.events.push_back(NodeAction::Join(round, rank));
    }
}
