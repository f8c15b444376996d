//! The connected nodes of one job, with the counts that keep each arrival's work constant.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use hashbrown::HashMap;

use super::Peer;
use crate::job::message::{CommandDigest, Unfit};
use crate::wire::Process;

/// A node's place in the order of arrival.
pub(super) type Arrival = u64;

const NODE_COST: usize = 512 + Unfit::MAX_LEN;

#[derive(Debug)]
pub(super) struct NodeEntry {
    pub(super) peer: Peer,
    pub(super) id: u64,
    pub(super) connection: u64,
    pub(super) process: Process,
    pub(super) stated_rank: Option<usize>,
    pub(super) command: Option<CommandDigest>,
    pub(super) coordinator: IpAddr,
    pub(super) role: Role,
    /// Its rank in the last round that it was in.
    pub(super) last_rank: Option<usize>,
    /// Until when this coordinator has let its workers run.
    pub(super) extended_until: Option<Instant>,
    /// The id of a lead that it could not reach.
    pub(super) cannot_reach: Option<u64>,
    /// Why it says that it cannot take a rank.
    pub(super) unfit: Option<Unfit>,
    /// As it was last told.
    pub(super) is_excluded: bool,
    pub(super) is_drained: bool,
}

/// Whether a node could take a rank, if the job had no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fitness {
    Fit,
    /// It will know soon.
    Checking,
    Unfit,
}

impl NodeEntry {
    pub(super) fn fitness(&self) -> Fitness {
        match self.unfit {
            _ if self.is_drained => Fitness::Unfit,
            None => Fitness::Fit,
            Some(Unfit::Checking) => Fitness::Checking,
            Some(Unfit::Stuck | Unfit::Unhealthy(_)) => Fitness::Unfit,
        }
    }

    /// Whether no round is to grow for it.
    pub(super) fn is_out(&self) -> bool {
        self.is_excluded || self.fitness() != Fitness::Fit
    }

    /// Whether it waits for a round, and could take a rank in it.
    pub(super) fn is_ready(&self) -> bool {
        self.role.is_waiting() && self.fitness() == Fitness::Fit
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It has seen nothing of the job's run, so it may start another.
    Newcomer,
    /// It belongs to the run, and was not in its last round.
    Spare,
    /// A spare that has reached the running round's lead, so the round may grow for it.
    Candidate,
    /// It is in the job's last round, and is not back from that.
    Member,
    /// It is back from the job's last round.
    Survivor,
    /// It is not back from some other round.
    Straggler,
}

impl Role {
    const WAITING: [Self; 4] = [Self::Newcomer, Self::Spare, Self::Candidate, Self::Survivor];

    pub(super) fn is_waiting(self) -> bool {
        Self::WAITING.contains(&self)
    }
}

#[derive(Debug, Default)]
pub(super) struct NodeTable {
    all: BTreeMap<Arrival, NodeEntry>,
    arrivals: Arrival,
    by_peer: HashMap<Peer, Arrival>,
    by_id: HashMap<u64, Arrival>,
    by_stated_rank: HashMap<usize, Arrival>,
    /// How many have each [`Role`] and each [`Fitness`].
    counts: [[usize; 3]; 6],
    cost: usize,
}

impl NodeTable {
    pub(super) fn cost_of(process: &Process) -> usize {
        NODE_COST + process.host.len()
    }

    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn count(&self, role: Role) -> usize {
        self.counts[role as usize].iter().sum()
    }

    pub(super) fn count_with(&self, role: Role, fitness: Fitness) -> usize {
        self.counts[role as usize][fitness as usize]
    }

    pub(super) fn waiting_count(&self, fitness: Fitness) -> usize {
        Role::WAITING.into_iter().map(|role| self.count_with(role, fitness)).sum()
    }

    /// How many state a rank.
    pub(super) fn stating_count(&self) -> usize {
        self.by_stated_rank.len()
    }

    /// In the order of arrival.
    pub(super) fn iter(&self) -> impl Iterator<Item = &NodeEntry> {
        self.all.values()
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = &NodeEntry> {
        self.iter().filter(|node| node.role.is_waiting())
    }

    pub(super) fn ready(&self) -> impl Iterator<Item = &NodeEntry> {
        self.iter().filter(|node| node.is_ready())
    }

    pub(super) fn get(&self, peer: Peer) -> Option<&NodeEntry> {
        self.all.get(self.by_peer.get(&peer)?)
    }

    pub(super) fn with_id(&self, id: u64) -> Option<&NodeEntry> {
        self.all.get(self.by_id.get(&id)?)
    }

    pub(super) fn stating(&self, rank: usize) -> Option<&NodeEntry> {
        self.all.get(self.by_stated_rank.get(&rank)?)
    }

    /// Its peer, its id and its stated rank must be free.
    pub(super) fn insert(&mut self, node: NodeEntry) {
        self.arrivals += 1;
        self.by_peer.insert(node.peer, self.arrivals);
        self.by_id.insert(node.id, self.arrivals);
        self.by_stated_rank.extend(node.stated_rank.map(|rank| (rank, self.arrivals)));
        self.counts[node.role as usize][node.fitness() as usize] += 1;
        self.cost += Self::cost_of(&node.process);
        self.all.insert(self.arrivals, node);
    }

    pub(super) fn remove(&mut self, peer: Peer) -> Option<NodeEntry> {
        let node = self.all.remove(&self.by_peer.remove(&peer)?)?;
        self.by_id.remove(&node.id);
        node.stated_rank.map(|rank| self.by_stated_rank.remove(&rank));
        self.counts[node.role as usize][node.fitness() as usize] -= 1;
        self.cost -= Self::cost_of(&node.process);
        Some(node)
    }

    /// `change` must leave the peer, the id, the process and the stated rank as they are.
    pub(super) fn update(&mut self, peer: Peer, change: impl FnOnce(&mut NodeEntry)) {
        if let Some(node) = self.by_peer.get(&peer).and_then(|arrival| self.all.get_mut(arrival)) {
            self.counts[node.role as usize][node.fitness() as usize] -= 1;
            change(node);
            self.counts[node.role as usize][node.fitness() as usize] += 1;
        }
    }

    pub(super) fn change_roles(&mut self, change: impl Fn(Role) -> Role) {
        self.counts = Default::default();
        for node in self.all.values_mut() {
            node.role = change(node.role);
            self.counts[node.role as usize][node.fitness() as usize] += 1;
        }
    }
}
