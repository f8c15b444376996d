//! Takes over the rounds that other coordinators have formed, and chooses where two of them meet.
//!
//! Within a run the higher number goes on, and of two with one number, the one that was here first.
//! A run gives way only to a running round of another that is older than all of it.

use std::time::{Duration, Instant};

use super::{History, Job, LastRound, Outbox, Peer, Role};
use crate::job::message::{Ending, JobNotice, Outcome, RoundInfo, Standing};

impl Job {
    /// Acts on a round that `peer` knows of. Gives `false` if its run has to stop.
    pub(super) fn reconcile(
        &mut self,
        peer: Peer,
        round: &RoundInfo,
        running_for: Option<Duration>,
        outbox: &mut Outbox,
        now: Instant,
    ) -> bool {
        let rival =
            self.last.as_ref().map(|last| last.round.id.run).filter(|&run| run != round.id.run);
        match rival.zip(running_for) {
            None if rival.is_some() => return false,
            None => {}
            Some((rival, age)) if age <= self.history.age_of_run(rival, now) => {
                // Its other members must get the same answer, however close the ages are.
                self.remember(round.id.run, Outcome::Superseded);
                return false;
            }
            Some(_) => {
                self.nodes.update(peer, |node| node.role = Role::Newcomer);
                self.end_run(Outcome::Superseded, outbox, now);
                self.history = History::new(Vec::new(), now);
            }
        }
        self.adopt_if_newer(round, outbox, now);
        running_for.inspect(|&age| self.history.backdate(round.id, age, now));
        true
    }

    /// Acts on what a node has read in etcd.
    pub(super) fn take_record(&mut self, recorded: Standing, outbox: &mut Outbox, now: Instant) {
        let Some(round) = recorded.round() else { return };
        self.take_commit(round.id, outbox, now);
        // It may have read that before this coordinator began a new run.
        let is_outdated = self.outcome_for(&recorded).is_some()
            || self.last.as_ref().is_some_and(|last| last.round.id.run != round.id.run);
        if is_outdated {
            return;
        }
        self.adopt_if_newer(round, outbox, now);
        if let Some(rank) = recorded.rank()
            && let Some(last) = self.last.as_mut().filter(|l| l.round == *round && l.is_running())
        {
            last.absences.note_present(rank);
            self.take_ending(recorded.into(), now);
            self.tell_waiting(outbox);
        }
    }

    fn adopt_if_newer(&mut self, round: &RoundInfo, outbox: &mut Outbox, now: Instant) {
        if let Some(LastRound { round: known, .. }) = &self.last {
            if known.id.number >= round.id.number {
                return;
            }
            let members = self.nodes.iter().filter(|node| node.role == Role::Member);
            outbox.send_all(
                members.map(|node| node.peer),
                &JobNotice::End(known.id, Ending::Displaced),
            );
        }
        let (extension, is_in_etcd) = (self.extension(round.silence), self.rules.needs_commit);
        self.begin_round(LastRound::adopted(round.clone(), extension, is_in_etcd, now), now);
        self.tell_waiting(outbox);
    }
}
