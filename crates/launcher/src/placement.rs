//! Where this node's workers, and those of the other nodes, stand in a round.

use std::ops::{Range, RangeInclusive};

use musterpoint_proto::job::message::RoundInfo;
use musterpoint_proto::status::Ranks;
use serde::{Deserialize, Serialize};

/// This node in one round.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) round: RoundInfo,
    pub(crate) node: usize,
    pub(crate) layout: Layout,
}

/// Neighbouring nodes that are alike. Most jobs have one such run, so what each node is told of the
/// others does not grow with their number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRun {
    pub(crate) nodes: usize,
    pub(crate) workers: u16,
    /// The same number for the same role.
    pub(crate) role: usize,
}

/// The ranks of each node's workers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    /// By node, one more than its last rank, and its role.
    nodes: Vec<(usize, usize)>,
}

impl Layout {
    /// Gives `None` unless the runs have `size` nodes, each with a worker.
    pub(crate) fn new(runs: &[NodeRun], size: usize) -> Option<Self> {
        let total = runs.iter().try_fold(0_usize, |sum, run| sum.checked_add(run.nodes));
        if total != Some(size) || runs.iter().any(|run| run.workers == 0) {
            return None;
        }
        let each = runs.iter().flat_map(|run| std::iter::repeat_n(run, run.nodes));
        let nodes = each.scan(0, |end, run| {
            *end += usize::from(run.workers);
            Some((*end, run.role))
        });
        Some(Self { nodes: nodes.collect() })
    }

    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The number of workers on all nodes.
    pub(crate) fn size(&self) -> usize {
        self.nodes.last().map_or(0, |&(end, _)| end)
    }

    pub(crate) fn ranks_of(&self, node: usize) -> Range<usize> {
        node.checked_sub(1).map_or(0, |before| self.nodes[before].0)..self.nodes[node].0
    }

    pub(crate) fn node_of(&self, rank: usize) -> Option<usize> {
        (rank < self.size()).then(|| self.nodes.partition_point(|&(end, _)| end <= rank))
    }

    /// Those of `ranks` that are this node's, whatever else it has claimed.
    pub(crate) fn among<'a>(
        &self,
        node: usize,
        ranks: &'a Ranks,
    ) -> impl Iterator<Item = usize> + use<'a> {
        within(self.ranks_of(node), ranks)
    }
}

impl Placement {
    pub(crate) fn ranks(&self) -> Range<usize> {
        self.layout.ranks_of(self.node)
    }

    /// The number of workers that have this node's role, on the nodes before it and on all.
    pub(crate) fn role_counts(&self) -> [usize; 2] {
        let role_of = |node: usize| self.layout.nodes[node].1;
        [self.node, self.layout.node_count()].map(|end| {
            let alike = (0..end).filter(|&node| role_of(node) == role_of(self.node));
            alike.map(|node| self.layout.ranks_of(node).len()).sum()
        })
    }
}

/// Those of a peer's `ranks` that are in `own`, and no more of them than that has.
pub(crate) fn within(own: Range<usize>, ranks: &Ranks) -> impl Iterator<Item = usize> {
    let clamped = move |range: RangeInclusive<usize>| {
        own.start.max(*range.start())..own.end.min(range.end().saturating_add(1))
    };
    ranks.ranges().flat_map(clamped).take(own.len())
}
