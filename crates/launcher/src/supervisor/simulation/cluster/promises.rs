//! What must be true whenever a launcher says something, checked at the moment that it does.

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::message::Outcome;

use super::{Cluster, State};
use crate::diagnosis::verdict::Verdict;

impl Cluster {
    /// When a round starts, no worker of an earlier round of that run still runs, unless its whole
    /// host is paused. And none starts once a launcher has called the run a success.
    pub(super) fn check_start(&mut self, host: usize, round: usize, rank: usize) {
        self.rounds[round].started_ranks.insert(rank, host);
        let id = self.rounds[round].round.id;
        if self.may_have_rivals(id.run) {
            return;
        }
        for (other, on) in self.hosts.iter().enumerate().filter(|(_, on)| !on.is_paused) {
            for worker in on.launcher.workers.iter().filter(|worker| worker.is_running()) {
                let earlier = self.rounds[worker.round].round.id;
                assert!(
                    earlier.run != id.run || earlier == id,
                    "a worker of {id:?} on host {host} runs beside one of {earlier:?} on host {other}"
                );
            }
        }
        let outcome = self.outcomes.get(&id.run);
        assert!(outcome != Some(&true), "{id:?} starts after the job has succeeded");
        // A new plain coordinator cannot know that the last has called the run a failure. It goes on
        // if a member has seen the round end in a way that uses no restart.
        let (rounds, restarts) =
            (self.rounds.iter().map(|s| &s.round), self.rounds[round].round.restarts);
        let last = rounds.rev().find(|r| r.id.run == id.run && r.id.number < id.number);
        if self.etcd.is_none()
            && self.servers.len() > 1
            && last.is_some_and(|r| r.restarts == restarts)
        {
            self.outcomes.remove(&id.run);
        }
    }

    /// A success is that of the run's last round, all of whose workers have succeeded, and no member
    /// says that the run has failed.
    pub(super) fn check_outcome(&mut self, host: usize, end: Option<&NodeAction>) {
        let Some(NodeAction::Over(outcome @ (Outcome::Succeeded | Outcome::Failed(_)))) = end
        else {
            return;
        };
        let run = self.hosts[host].node.standing().round().expect("it has seen no round").id.run;
        let has_succeeded = *outcome == Outcome::Succeeded;
        let started =
            self.rounds.iter().filter(|s| s.round.id.run == run && !s.started_ranks.is_empty());
        let started: Vec<_> = started.collect();
        assert!(
            !has_succeeded || started.iter().any(|store| store.has_succeeded()),
            "no round has"
        );
        if self.may_have_rivals(run) {
            return;
        }
        let last = started.iter().max_by_key(|store| store.round.id.number);
        assert!(
            !has_succeeded || last.is_some_and(|last| last.has_succeeded()),
            "a round has started after the job has succeeded"
        );
        let earlier = *self.outcomes.entry(run).or_insert(has_succeeded);
        assert_eq!(earlier, has_succeeded, "host {host} has another outcome: {outcome:?}");
    }

    pub(super) fn check_exit(&self, host: usize, code: u8) {
        let host = &self.hosts[host];
        let has_succeeded = host.state == State::Exited(NodeAction::Over(Outcome::Succeeded));
        assert!(code != 0 || has_succeeded, "exit code 0 after {:?}", host.state);
        assert!(host.launcher.workers.iter().all(|worker| !worker.is_running()));
    }

    /// A root cause that is certain names a rank that has failed by itself, or whose launcher has
    /// gone from the round.
    pub(super) fn check_verdict(&self, host: usize, verdict: &Verdict) {
        let (Some(rank), true) = (verdict.rank(), verdict.is_certain()) else { return };
        let store = &self.rounds[self.hosts[host].round.unwrap().0];
        let (node, member) = store.node_of(rank);
        let has_gone = store.gone_first.contains(&node) || !self.hosts[member].is_alive();
        assert!(store.failed_ranks.contains(&rank) || has_gone, "{verdict}");
    }

    /// Without etcd, a coordinator can be ignorant of a round. It then gives a number twice.
    fn may_have_rivals(&self, run: u64) -> bool {
        let mut numbers: Vec<_> =
            self.assigned.iter().filter(|id| id.run == run).map(|id| id.number).collect();
        numbers.sort_unstable();
        let has_twins = numbers.windows(2).any(|pair| pair[0] == pair[1]);
        assert!(
            !has_twins || (self.etcd.is_none() && self.servers.len() > 1),
            "{:?}",
            self.assigned
        );
        has_twins || self.has_had_two_coordinators
    }
}
