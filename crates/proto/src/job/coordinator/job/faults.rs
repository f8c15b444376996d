//! Learns from each round's end which nodes to keep out, and how long to pause.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::{Job, NodeEntry, Outbox, Phase, Role};
use crate::job::message::{Blame, Culprit, Ending, Exclusion, Faults, JobNotice, STEADY_AFTER};

impl Job {
    /// Those of the run that the next round belongs to.
    pub(super) fn exclusions(&self) -> &[Exclusion] {
        self.last.as_ref().map_or(&[], |last| &last.faults.exclusions)
    }

    pub(super) fn exclusion_of(&self, node: &NodeEntry) -> Option<&Exclusion> {
        self.last.as_ref()?.faults.exclusion_of(node.id)
    }

    /// How many of the nodes that are ready are excluded.
    pub(super) fn excluded_count(&self) -> usize {
        let nodes = self.exclusions().iter().filter_map(|each| self.nodes.with_id(each.node));
        nodes.filter(|node| node.is_ready()).count()
    }

    /// Notes how the last round has ended. Gives until when the job pauses, if it does.
    pub(super) fn learn(
        &mut self,
        ending: &Ending,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Instant> {
        let (last, policy) = (self.last.as_mut()?, &self.rules.terms.policy);
        let age = self.history.length_of(last.round.id).unwrap_or_default();
        last.faults.note_age(age);
        if age >= STEADY_AFTER {
            let is_member = |node: &NodeEntry| matches!(node.role, Role::Member | Role::Survivor);
            last.faults.note_proven(|id| self.nodes.with_id(id).is_some_and(is_member));
        }
        if ending.uses_restart() || age >= STEADY_AFTER {
            last.faults.newcomers = Default::default();
        }
        match ending {
            Ending::Failed { .. } => {}
            Ending::NotFormed(_) | Ending::Unreachable(_) => return None,
            _ => {
                last.faults.note_no_culprit();
                return None;
            }
        }
        let culprit = match ending.blame() {
            Blame::Node(rank, fault) if policy.excludes_nodes => (self.nodes.iter())
                .filter(|node| matches!(node.role, Role::Member | Role::Survivor))
                .find(|node| node.last_rank == Some(rank))
                .map(|node| Culprit { node: node.id, process: &node.process, rank, fault }),
            _ => None,
        };
        last.faults.note_failure(last.round.id.number, age, culprit);
        let pause = Some(last.faults.pause(policy.max_pause)).filter(|&p| p > Duration::ZERO)?;
        outbox.send_all(self.nodes.waiting().map(|node| node.peer), &JobNotice::Pause(pause));
        Some(after(now, pause))
    }

    /// What the next round carries, given its members by rank.
    pub(super) fn faults_with(&self, members: &[&NodeEntry]) -> Faults {
        let Some(last) = self.last.as_ref().filter(|_| !self.is_new_run()) else {
            return Faults::default();
        };
        let is_new = |node: &NodeEntry| {
            let last_rank = node.last_rank.filter(|_| node.role == Role::Survivor);
            // An excluded node is a member only if the job cannot do without it, and uses restarts.
            last.faults.exclusion_of(node.id).is_none()
                && last_rank.is_none_or(|rank| last.faults.newcomers.contains(rank))
        };
        let has_veteran = !members.iter().all(|node| is_new(node));
        let tests_newcomers = self.rules.terms.policy.excludes_nodes && has_veteran;
        let mut faults = last.faults.clone();
        faults.set_newcomers(
            (0..members.len()).filter(|&rank| tests_newcomers && is_new(members[rank])),
        );
        members.iter().for_each(|node| faults.lift(node.id));
        faults
    }

    /// When the running round has shown that a fault has gone.
    pub(super) fn trial_ends_at(&self) -> Option<Instant> {
        let last = self.last.as_ref().filter(|last| last.is_running())?;
        self.history.time_at_age(last.round.id, last.faults.trial_time()?)
    }

    /// Ends a trial or a pause whose time has come.
    pub(super) fn watch_faults(&mut self, outbox: &mut Outbox, now: Instant) {
        let is_trial_over = self.trial_ends_at().is_some_and(|at| now >= at);
        let Some(last) = &mut self.last else { return };
        if let Phase::Over { paused_until, .. } = &mut last.phase
            && paused_until.take_if(|at| now >= *at).is_some()
        {
            self.roster = None;
        }
        if is_trial_over {
            last.faults.end_trial();
            self.tell_waiting(outbox);
        }
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        match self.last.as_ref()?.phase {
            Phase::Over { paused_until, .. } => paused_until,
            Phase::Running { .. } | Phase::Stopping { .. } => None,
        }
    }
}
