//! Where this node's workers, and those of the other nodes, stand in a round.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::{fmt, io};

use musterpoint_proto::relay::message::Board;
use musterpoint_proto::wire::{MAX_TEXT_LEN, Process};
use musterpoint_rendezvous::{Endpoint, Ranks, Round};
use musterpoint_socket::host_name;
use serde::{Deserialize, Serialize};

use super::Launch;
use crate::report::ranks_text;

#[derive(Debug)]
pub(super) struct Place {
    pub(super) run: u64,
    pub(super) restarts: u32,
    pub(super) max_restarts: u32,
    pub(super) store: Endpoint,
    pub(super) node_rank: usize,
    pub(super) launchers: Arc<Launchers>,
}

/// The nodes of one round.
#[derive(Debug)]
pub(super) struct Launchers {
    pub(super) round: u64,
    pub(super) is_distributed: bool,
    /// In the order of their ranks.
    pub(super) nodes: Vec<Card>,
}

/// What a launcher tells the others in each round, as JSON, so that all can count the ranks.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) process: Process,
    pub(super) workers: u16,
    pub(super) role: String,
    #[serde(skip)]
    pub(super) first_rank: usize,
}

impl Card {
    pub(super) fn own(launch: &Launch) -> Self {
        let process = Process { host: host_name(), pid: std::process::id() };
        Self { process, workers: launch.workers as u16, role: launch.role.clone(), first_rank: 0 }
    }

    /// One more than its last rank.
    pub(super) fn end(&self) -> usize {
        self.first_rank + usize::from(self.workers)
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.first_rank..self.end()
    }

    pub(super) fn ranks(&self) -> Ranks {
        self.range().collect()
    }
}

/// Those of a peer's `ranks` that are in `own`, and no more of them than that has.
pub(super) fn within(own: Range<usize>, ranks: &Ranks) -> impl Iterator<Item = usize> {
    let clamped = move |range: RangeInclusive<usize>| {
        own.start.max(*range.start())..own.end.min(range.end().saturating_add(1))
    };
    ranks.ranges().flat_map(clamped).take(own.len())
}

impl Launchers {
    /// The number of workers on all nodes.
    pub(super) fn size(&self) -> usize {
        self.nodes.last().map_or(0, Card::end)
    }

    pub(super) fn node_of(&self, rank: usize) -> Option<usize> {
        Some(self.nodes.partition_point(|node| node.end() <= rank))
            .filter(|&node| node < self.nodes.len())
    }

    pub(super) fn host_of(&self, rank: usize) -> Option<&str> {
        Some(&self.nodes[self.node_of(rank)?].process.host)
    }

    /// Those of `ranks` that are this node's, whatever else it has claimed.
    pub(super) fn among<'a>(
        &self,
        node: usize,
        ranks: &'a Ranks,
    ) -> impl Iterator<Item = usize> + use<'a> {
        within(self.nodes[node].range(), ranks)
    }

    /// A board on which every rank is running.
    pub(super) fn board(&self) -> Board {
        let nodes = self.nodes.iter().map(|node| (node.process.clone(), node.workers)).collect();
        Board { round: self.round, nodes, ..Board::default() }
    }
}

impl Place {
    pub(super) fn alone(launch: &Launch, (run, restarts): (u64, u32), store: Endpoint) -> Self {
        let launchers = Launchers {
            round: restarts.into(),
            is_distributed: false,
            nodes: vec![Card::own(launch)],
        };
        Self {
            run,
            restarts,
            max_restarts: launch.restarts,
            store,
            node_rank: 0,
            launchers: Arc::new(launchers),
        }
    }

    pub(super) fn in_round(round: &mut Round) -> io::Result<Self> {
        let mut nodes = Vec::<Card>::new();
        for (node, card) in round.group().cards().iter().enumerate() {
            let card = serde_json::from_slice(card)
                .ok()
                .filter(|card: &Card| card.process.host.len() <= MAX_TEXT_LEN);
            let card = card.ok_or_else(|| {
                io::Error::other(format!("node {node} of this job is not a launcher"))
            })?;
            nodes.push(Card { first_rank: nodes.last().map_or(0, Card::end), ..card });
        }
        Ok(Self {
            run: round.run(),
            restarts: round.restarts(),
            max_restarts: round.max_restarts(),
            store: round.store().clone(),
            node_rank: round.rank(),
            launchers: Arc::new(Launchers { round: round.number(), is_distributed: true, nodes }),
        })
    }

    pub(super) fn own(&self) -> &Card {
        &self.launchers.nodes[self.node_rank]
    }

    /// The number of workers that have this node's role, on the nodes before it and on all.
    pub(super) fn role_counts(&self) -> [usize; 2] {
        [self.node_rank, self.launchers.nodes.len()].map(|end| {
            let alike =
                self.launchers.nodes[..end].iter().filter(|node| node.role == self.own().role);
            alike.map(|node| usize::from(node.workers)).sum()
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Launchers { round, nodes, .. } = &*self.launchers;
        let (ranks, size) = (ranks_text(&self.own().ranks()), self.launchers.size());
        write!(f, "round {round}: node {} of {}, {ranks} of {size}", self.node_rank, nodes.len())
    }
}
