//! Describes a job for the person on call.

use std::time::Instant;

use super::{Job, NodeEntry, Role};
use crate::job::coordinator::round::Phase;
use crate::job::message::Outcome;
use crate::status::{self, JobState, NodeState};
use crate::text::shown;

const NODES_SHOWN: usize = 2048;

impl Job {
    pub(in super::super) fn describe(&self, now: Instant) -> status::Job {
        let is_empty = self.nodes.len() == 0;
        let state = match (self.last.as_ref().map(|last| &last.phase), self.outcomes.front()) {
            (Some(Phase::Running { out_of_touch: None, .. }), _) => JobState::Running,
            (Some(Phase::Running { .. }), _) => JobState::OutOfTouch,
            (Some(Phase::Stopping { .. }), _) => JobState::Stopping,
            (None, Some((_, Outcome::Succeeded))) if is_empty => JobState::Succeeded,
            // That includes a job whose nodes have all left between two rounds.
            _ if is_empty => JobState::Failed,
            _ => JobState::Gathering,
        };
        let describe = |node: &NodeEntry| status::Node {
            host: shown(&node.process.host),
            pid: node.process.pid,
            state: match node.role {
                Role::Member if state == JobState::Running => NodeState::Member,
                Role::Member | Role::Straggler => NodeState::Stopping,
                _ if self.exclusion_of(node).is_some() => NodeState::Excluded,
                _ if node.unfit.is_some() => NodeState::Unfit,
                _ if state == JobState::Running => NodeState::Spare,
                _ => NodeState::Waiting,
            },
            rank: node
                .last_rank
                .filter(|_| matches!(node.role, Role::Member | Role::Survivor))
                .or(node.stated_rank),
            reason: (self.exclusion_of(node).map(ToString::to_string))
                .or(node.unfit.as_ref().map(ToString::to_string)),
        };
        let members = self.nodes.iter().filter(|node| !node.role.is_waiting());
        let mut nodes: Vec<_> =
            self.nodes.waiting().chain(members).take(NODES_SHOWN).map(describe).collect();
        nodes.sort_by_key(|node| (node.state == NodeState::Member, node.rank));
        status::Job {
            name: shown(&self.name),
            state,
            min_nodes: self.rules.terms.nodes.min,
            max_nodes: self.rules.terms.nodes.max,
            roster: (state != JobState::Running && !is_empty)
                .then(|| self.make_roster().to_string()),
            unlisted_nodes: self.nodes.len() - nodes.len(),
            nodes,
            rounds: self.history.describe(now),
            workers: None,
        }
    }
}
