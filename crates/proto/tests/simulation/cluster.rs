//! The nodes of one job and their coordinators, on a network that delays and cuts.
//!
//! The coordinators, the nodes and their elections are the real state machines. A round's store and
//! etcd are models.

mod etcd;
mod links;
mod rounds;

use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use musterpoint_proto::job::message::{Ending, NodeCount};
use musterpoint_proto::job::{Node, NodeEvent, Settings};
use musterpoint_proto::wire::{Departure, Process};

use self::etcd::{Etcd, Voter};
pub(crate) use self::links::Server;
use self::links::{Connection, Link};
use self::rounds::Store;
use crate::Dice;

pub(crate) const TICK: Duration = Duration::from_millis(50);
pub(crate) const SILENCE: Duration = Duration::from_secs(2);
pub(crate) const SETTLE: Duration = Duration::from_secs(1);
pub(crate) const GRACE: Duration = Duration::from_secs(1);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Cluster {
    pub(crate) now: Instant,
    pub(crate) count: NodeCount,
    pub(crate) max_restarts: u32,
    /// Every coordinator that there has been. Without etcd, the last has the job's address.
    pub(crate) servers: Vec<Server>,
    pub(crate) etcd: Option<Etcd>,
    /// A node's id is its index.
    pub(crate) hosts: Vec<Host>,
    /// In the order of their assignment.
    pub(crate) rounds: Vec<Store>,
    /// The connections that the coordinators have, by peer.
    links: BTreeMap<usize, Link>,
    next_peer: usize,
    stores_opened: usize,
}

pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) voter: Option<Voter>,
    pub(crate) stated_rank: Option<usize>,
    pub(crate) state: State,
    /// Since when it reaches no other host, and since when it does not reach the coordinator.
    pub(crate) cut_since: Option<Instant>,
    pub(crate) shunned_since: Option<Instant>,
    pub(crate) leak: Leak,
    /// A paused host counts as cut off too.
    pub(crate) is_paused: bool,
    connection: Option<Connection>,
    last_number: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum State {
    Waiting,
    /// Each of these two has an index into the rounds, and a rank.
    Joining(usize, usize, Instant),
    Working(usize, usize),
    Stopping(Instant),
    Dead(Instant),
    Exited(NodeEvent),
}

/// Which packets still pass a partition, as seen from whoever is cut off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Leak {
    Nothing,
    Outgoing,
    Incoming,
}

/// Whether packets get out, and whether they get in.
fn ways(partition: Option<Leak>) -> [bool; 2] {
    [Leak::Outgoing, Leak::Incoming].map(|way| partition.is_none_or(|leak| leak == way))
}

impl Host {
    pub(crate) fn is_alive(&self) -> bool {
        !matches!(self.state, State::Dead(_) | State::Exited(_))
    }
}

/// Shows what happens in a history that is run alone.
pub(crate) fn trace(now: Instant, what: std::fmt::Arguments<'_>) {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SEED").is_some());
    static START: OnceLock<Instant> = OnceLock::new();
    if *IS_ON {
        println!("{:.2?} {what}", now - *START.get_or_init(|| now));
    }
}

pub(crate) fn process(host: usize) -> Process {
    Process { host: format!("host-{host}"), pid: 1 }
}

impl Cluster {
    pub(crate) fn new(min: usize, max: usize) -> Self {
        Self {
            now: Instant::now(),
            count: NodeCount { min, max },
            max_restarts: u32::MAX,
            servers: vec![Server::standalone()],
            etcd: None,
            hosts: Vec::new(),
            rounds: Vec::new(),
            links: BTreeMap::new(),
            next_peer: 0,
            stores_opened: 0,
        }
    }

    pub(crate) fn with_etcd(self) -> Self {
        Self { servers: Vec::new(), etcd: Some(Etcd::new()), ..self }
    }

    pub(crate) fn start(&mut self, stated_rank: Option<usize>) -> usize {
        let id = self.hosts.len();
        let settings = Settings {
            job: "job".into(),
            nodes: self.count,
            max_restarts: self.max_restarts,
            settle: SETTLE,
            silence: SILENCE,
            grace: GRACE,
            timeout: TIMEOUT,
            id: id as u64,
            process: process(id),
            rank: stated_rank,
            reports_progress: id.is_multiple_of(2),
        };
        let (node, state) = (Node::new(settings, self.now), State::Waiting);
        self.hosts.push(Host {
            node,
            voter: self.etcd.as_ref().map(|_| Voter::new(self.now)),
            stated_rank,
            state,
            cut_since: None,
            shunned_since: None,
            leak: Leak::Nothing,
            is_paused: false,
            connection: None,
            last_number: None,
        });
        id
    }

    pub(crate) fn alive(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&host| self.hosts[host].is_alive()).collect()
    }

    /// The round in which every member is working, if there is one.
    pub(crate) fn running(&self) -> Option<&Store> {
        let is_working = |index: usize, store: &Store| {
            let works = |(&rank, &(host, _)): (&usize, &(usize, bool))| {
                self.hosts[host].state == State::Working(index, rank)
            };
            store.formed_at.is_some() && store.ending.is_none() && store.seats.iter().all(works)
        };
        self.rounds
            .iter()
            .enumerate()
            .rev()
            .find(|&(i, store)| is_working(i, store))
            .map(|(_, s)| s)
    }

    pub(crate) fn kill(&mut self, host: usize) {
        self.hosts[host].state = State::Dead(self.now);
    }

    pub(crate) fn fail(&mut self, host: usize) {
        let (process, reason, data) = (process(host), "a worker failed".into(), Bytes::new());
        self.propose(host, |rank| Ending::Failed { rank, process, reason, data });
    }

    pub(crate) fn toggle_pause(&mut self, host: usize) {
        let Host { is_paused, cut_since, leak, .. } = &mut self.hosts[host];
        (*is_paused, *leak) = (!*is_paused, Leak::Nothing);
        *cut_since = cut_since.or(Some(self.now)).filter(|_| *is_paused);
    }

    pub(crate) fn leave(&mut self, host: usize) {
        self.propose(host, |rank| Ending::Lost {
            rank,
            process: process(host),
            how: Departure::Left,
        });
        self.watch_round(host, &mut Dice::seeded(0));
        self.hosts[host].node.leave();
        self.transmit(host);
        self.bid_farewell(host);
        self.kill(host);
    }

    /// Ends every partition and pause.
    pub(crate) fn heal(&mut self) {
        for host in &mut self.hosts {
            (host.cut_since, host.shunned_since, host.is_paused) = (None, None, false);
            host.voter.iter_mut().for_each(|voter| voter.partition = None);
        }
        for server in &mut self.servers {
            (server.partition, server.is_paused) = (None, false);
        }
        self.etcd.iter_mut().for_each(|etcd| etcd.has_quorum = true);
    }

    pub(crate) fn run_for(&mut self, time: Duration, dice: &mut Dice<'_>) {
        self.run_until(time, dice, |_| false);
    }

    /// Gives how long it took until `is_done`, unless that is over `limit`.
    pub(crate) fn run_until(
        &mut self,
        limit: Duration,
        dice: &mut Dice<'_>,
        is_done: impl Fn(&Self) -> bool,
    ) -> Option<Duration> {
        let start = self.now;
        while !is_done(self) {
            if self.now >= start + limit {
                return None;
            }
            self.tick(dice);
        }
        Some(self.now - start)
    }

    pub(crate) fn tick(&mut self, dice: &mut Dice<'_>) {
        self.now += TICK;
        self.run_etcd(dice);
        self.run_coordinators(dice);
        for host in self.alive() {
            if self.hosts[host].is_paused {
                continue;
            }
            self.run_election(host, dice);
            self.keep_connected(host, dice);
            self.receive(host, dice);
            self.watch_round(host, dice);
            let node = &mut self.hosts[host].node;
            if node.next_timeout().is_some_and(|at| self.now >= at) {
                node.handle_timeout(self.now);
            }
            self.carry_out_events(host);
            self.transmit(host);
        }
    }

    fn carry_out_events(&mut self, host: usize) {
        loop {
            let Host { node, voter, .. } = &mut self.hosts[host];
            let event = match voter {
                Some(voter) => voter.election.poll_output(node, self.now),
                None => node.poll_output(),
            };
            let Some(event) = event else { return };
            self.carry_out(host, event);
        }
    }

    fn carry_out(&mut self, host: usize, event: NodeEvent) {
        match event {
            NodeEvent::Host(_) => {
                self.stores_opened += 1;
                self.hosts[host].node.hosting(format!("host-{host}:{}", self.stores_opened), false);
            }
            NodeEvent::Join(round, rank) => self.join(host, round, rank),
            NodeEvent::Probe(round) => {
                let reach = self.probe(host, &round);
                self.hosts[host].node.probed(round.id, reach, self.now);
            }
            NodeEvent::End(ending) => self.end(host, ending),
            NodeEvent::Progress(_) => {}
            NodeEvent::Commit(_) | NodeEvent::Confirm(..) => {
                unreachable!("an election takes {event:?}")
            }
            NodeEvent::TimedOut(_) | NodeEvent::Refused(_) | NodeEvent::Over(_) => {
                trace(self.now, format_args!("host {host} exits with {event:?}"));
                self.bid_farewell(host);
                self.hosts[host].state = State::Exited(event);
            }
        }
    }
}
