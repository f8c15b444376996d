//! Describes a job for the person on call.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Job, NO_RUN, NodeEntry, Role};
use crate::job::coordinator::round::Phase;
use crate::job::message::Outcome;
use crate::status::{self, JobState, NodeState};
use crate::text::{in_seconds, seconds, shown};

const NODES_SHOWN: usize = 2048;

impl Job {
    pub(super) fn state(&self) -> JobState {
        let is_empty = self.nodes.len() == 0;
        let outcome = self.last_outcome().filter(|_| is_empty);
        match (self.last.as_ref().map(|last| &last.phase), outcome) {
            (Some(Phase::Running { out_of_touch: None, .. }), _) => JobState::Running,
            (Some(Phase::Running { .. }), _) => JobState::OutOfTouch,
            (Some(Phase::Stopping { .. }), _) => JobState::Stopping,
            (_, Some((_, Outcome::Succeeded))) => JobState::Succeeded,
            (_, Some((_, Outcome::Stopped(_)))) => JobState::Stopped,
            // That includes a job whose nodes have all left between two rounds.
            _ if is_empty => JobState::Failed,
            _ => JobState::Gathering,
        }
    }

    /// The run that the nodes belong to, or else the last, if that has had a round.
    fn run(&self) -> Option<u64> {
        let is_empty = self.nodes.len() == 0;
        match &self.last {
            Some(last) => (is_empty || !self.is_new_run()).then_some(last.round.id.run),
            None => self.last_outcome().filter(|_| is_empty).map(|(run, _)| *run),
        }
        .filter(|&run| run != NO_RUN)
    }

    fn restarts_left(&self) -> Option<u32> {
        let most = Some(self.rules.terms.max_restarts)
            .filter(|&most| most < u32::MAX && self.nodes.len() > 0)?;
        let used = self.last.iter().filter(|_| !self.is_new_run()).map(|last| match last.phase {
            Phase::Over { restarts, .. } => restarts,
            Phase::Running { .. } | Phase::Stopping { .. } => last.round.restarts,
        });
        Some(most.saturating_sub(used.sum()))
    }

    fn absent_drained_hosts(&self) -> BTreeMap<String, String> {
        let mut hosts = self.drains.hosts.clone();
        for node in self.nodes.iter().filter(|node| node.is_drained) {
            hosts.remove(&node.process.host);
        }
        hosts.iter().map(|(host, by)| (shown(host), by.to_string())).collect()
    }

    pub(in super::super) fn describe(&self, now: Instant) -> status::Job {
        let (state, run, is_empty) = (self.state(), self.run(), self.nodes.len() == 0);
        let drained_by = |node: &NodeEntry| self.drains.hosts.get(&node.process.host);
        let describe = |node: &NodeEntry| status::Node {
            host: shown(&node.process.host),
            pid: node.process.pid,
            state: match node.role {
                Role::Member if state == JobState::Running => NodeState::Member,
                Role::Member | Role::Straggler => NodeState::Stopping,
                _ if node.is_drained => NodeState::Drained,
                _ if self.exclusion_of(node).is_some() => NodeState::Excluded,
                _ if node.unfit.is_some() => NodeState::Unfit,
                _ if state == JobState::Running => NodeState::Spare,
                _ => NodeState::Waiting,
            },
            rank: node
                .last_rank
                .filter(|_| matches!(node.role, Role::Member | Role::Survivor))
                .or(node.stated_rank),
            reason: (drained_by(node).map(|by| format!("{by} has drained it")))
                .or(self.exclusion_of(node).map(ToString::to_string))
                .or(node.unfit.as_ref().map(ToString::to_string)),
        };
        let members = self.nodes.iter().filter(|node| !node.role.is_waiting());
        let mut nodes: Vec<_> =
            self.nodes.waiting().chain(members).take(NODES_SHOWN).map(describe).collect();
        nodes.sort_by_key(|node| (node.state == NodeState::Member, node.rank));
        status::Job {
            name: shown(&self.name),
            state,
            state_seconds: seconds(self.state_since.1, now),
            run: run.map(|run| format!("{run:016x}")),
            restarts_left: self.restarts_left(),
            restarts_by_cause: run.map(|_| self.history.causes.clone()).unwrap_or_default(),
            lost_seconds: run.map_or(0.0, |_| in_seconds(self.history.lost)),
            stopped_by: match (state, self.outcomes.front()) {
                (JobState::Stopped, Some((_, Outcome::Stopped(by)))) => Some(by.to_string()),
                _ => None,
            },
            min_nodes: self.rules.terms.nodes.min,
            max_nodes: self.rules.terms.nodes.max,
            roster: match state {
                JobState::Failed => self
                    .abandoned
                    .as_ref()
                    .filter(|r| r.present < r.nodes.min)
                    .map(ToString::to_string),
                _ => (state != JobState::Running && !is_empty)
                    .then(|| self.make_roster().to_string()),
            },
            unlisted_nodes: self.nodes.len() - nodes.len(),
            nodes,
            drained_hosts: if is_empty { BTreeMap::new() } else { self.absent_drained_hosts() },
            rounds: self.history.describe(now),
            workers: None,
        }
    }
}
