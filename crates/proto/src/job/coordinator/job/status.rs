//! Describes a job for the person on call.

use std::time::Instant;

use super::{Job, Node, Role};
use crate::job::coordinator::round::Phase;
use crate::job::message::Outcome;
use crate::status::{self};
use crate::text::shown;

const NODES_SHOWN: usize = 2048;

impl Job {
    pub(in super::super) fn describe(&self, now: Instant) -> status::Job {
        let is_empty = self.nodes.len() == 0;
        let state = match (self.last.as_ref().map(|last| &last.phase), self.outcomes.front()) {
            (Some(Phase::Running { out_of_touch: None, .. }), _) => "running",
            (Some(Phase::Running { .. }), _) => "out of touch",
            (Some(Phase::Stopping { .. }), _) => "stopping",
            (None, Some((_, Outcome::Succeeded))) if is_empty => "succeeded",
            // That includes a job whose nodes have all left between two rounds.
            _ if is_empty => "failed",
            _ => "gathering",
        };
        let describe = |node: &Node| status::Node {
            host: shown(&node.process.host),
            pid: node.process.pid,
            state: String::from(match node.role {
                Role::Member if state == "running" => "member",
                Role::Member | Role::Straggler => "stopping",
                _ if state == "running" => "spare",
                _ => "waiting",
            }),
            rank: node
                .last_rank
                .filter(|_| matches!(node.role, Role::Member | Role::Survivor))
                .or(node.stated_rank),
        };
        let members = self.nodes.iter().filter(|node| !node.role.is_waiting());
        let mut nodes: Vec<_> =
            self.nodes.waiting().chain(members).take(NODES_SHOWN).map(describe).collect();
        nodes.sort_by_key(|node| (node.state == "member", node.rank));
        status::Job {
            name: shown(&self.name),
            state: state.into(),
            min_nodes: self.rules.nodes.min,
            max_nodes: self.rules.nodes.max,
            roster: (state != "running" && !is_empty).then(|| self.call_roll().to_string()),
            unlisted_nodes: self.nodes.len() - nodes.len(),
            nodes,
            rounds: self.history.describe(now),
            workers: None,
        }
    }
}
