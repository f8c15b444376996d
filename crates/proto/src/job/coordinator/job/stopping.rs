//! From the first word that a round has ended until the next may form, or the run is over.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::{Job, Outbox, Peer, Phase, Role};
use crate::job::message::{Ending, JobNotice, NodeReport, Outcome, Progress, Record, Standing};

/// An elected coordinator is replaced within half the silence time, and its successor has to outwait
/// its extensions. With this part of that time, both are over when the round's own lease is.
const ELECTED_EXTENSIONS_PER_SILENCE: u32 = 4;

impl Job {
    /// Takes the word of a member that is back for how the last round has ended.
    pub(super) fn take_ending(&mut self, report: NodeReport, now: Instant) {
        // That node may have gone before this coordinator came.
        if let Standing::Back(.., Ending::Lost { process, .. }) = &report.standing {
            self.note_departure(&process.host);
        }
        // etcd may have the next round already.
        let Some(last) = self.last.as_mut().filter(|_| self.proposal.is_none()) else { return };
        let deadline = after(now, self.rules.terms.silence.saturating_add(self.rules.grace));
        last.note_ending(report, deadline, now);
        if let Some(ending) = last.ending() {
            self.history.end(last.round.id, ending, now);
        }
    }

    /// For how long a member's lease is extended at a time.
    pub(super) fn extension(&self, silence: Duration) -> Duration {
        if self.rules.needs_commit { silence / ELECTED_EXTENSIONS_PER_SILENCE } else { silence }
    }

    /// Lets a member's workers run on while they stop, but not past the deadline for that.
    pub(super) fn extend(&mut self, peer: Peer, outbox: &mut Outbox, now: Instant) {
        let is_member = self.nodes.get(peer).is_some_and(|node| node.role == Role::Member);
        let Some(last) = self.last.as_ref().filter(|_| is_member) else { return };
        let until = after(now, self.extension(last.round.silence));
        match last.phase {
            Phase::Stopping { deadline } if until > deadline => {}
            Phase::Running { .. } | Phase::Stopping { .. } => {
                self.nodes.update(peer, |node| node.extended_until = Some(until));
                outbox.send(peer, &JobNotice::Extended(until - now));
            }
            Phase::Over { .. } => {}
        }
    }

    /// When to go on without the members that are not back, unless that needs more than time.
    pub(super) fn stops_at(&self) -> Option<Instant> {
        let last = self.last.as_ref().filter(|last| !last.is_in_doubt())?;
        let (Phase::Stopping { deadline }, Some((ending, _, since))) = (&last.phase, &last.ending)
        else {
            return None;
        };
        if *ending == Ending::Finished || self.unrecorded.is_some() {
            return None;
        }
        let survivors = match (self.nodes.count(Role::Member), last.absences.has_unknown()) {
            (1.., _) => *deadline,
            (0, true) => last.awaited_until.min(*deadline),
            (0, false) => *since,
        };
        let workers = last.workers_end().filter(|_| self.rules.terms.has_workers);
        Some(workers.map_or(survivors, |workers| workers.max(survivors)))
    }

    /// Goes on once every member is back, or its workers have surely ended.
    pub(super) fn end_stopping(&mut self, outbox: &mut Outbox, now: Instant) {
        let is_due = self.stops_at().is_some_and(|at| now >= at);
        let Some(last) = &mut self.last else { return };
        let (Phase::Stopping { .. }, Some(ending)) = (&last.phase, last.ending().cloned()) else {
            return;
        };
        if last.is_in_doubt() {
            // With nobody left of the run, newcomers need not wait for the answer.
            if self.nodes.len() > 0 && self.nodes.count(Role::Newcomer) == self.nodes.len() {
                self.end_run(Outcome::Superseded, outbox, now);
            }
            return;
        }
        let has_finished = ending == Ending::Finished;
        if let Some(outcome) = last.round.outcome(&ending).filter(|_| is_due || has_finished) {
            // An elected coordinator may have been deposed. Where members that it does not hear from
            // may have seen another ending, only etcd can rule out that they go on.
            let is_agreed =
                last.is_confirmed() || !(has_finished || matches!(ending, Ending::Lost { .. }));
            if is_agreed || !self.rules.needs_commit {
                return self.end_run(outcome, outbox, now);
            }
            self.unrecorded.get_or_insert((outcome, None));
        }
        if self.unrecorded.is_some() {
            return self.ask_to_record(outbox);
        }
        if !is_due {
            return;
        }
        tracing::debug!(number = last.round.id.number, %ending, "a round has ended");
        let (id, restarts) =
            (last.round.id, last.round.restarts + u32::from(ending.uses_restart()));
        let paused_until = self.learn(&ending, outbox, now);
        if let Some(last) = &mut self.last {
            last.phase = Phase::Over { restarts, paused_until };
        }
        (self.is_settled, self.roster) = (true, None);
        let survivors = self.nodes.iter().filter(|node| node.role == Role::Survivor);
        if ending.is_silence() {
            let settled = JobNotice::Settled(id, ending);
            outbox.send_all(survivors.map(|node| node.peer), &settled);
        }
    }

    fn ask_to_record(&mut self, outbox: &mut Outbox) {
        if let (Some(last), Some((outcome, recorder))) = (&self.last, &mut self.unrecorded)
            && let Some(elected) = self.elected.filter(|&elected| *recorder != Some(elected))
        {
            let (round, progress) = (last.round.clone(), Progress::Over(outcome.clone()));
            let record = Record { round, members: Vec::new(), progress };
            outbox.send(*recorder.insert(elected), &JobNotice::Commit(record));
        }
    }
}
