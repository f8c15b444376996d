//! The nodes of one job and their coordinators, on a network that delays and cuts.
//!
//! The supervisors, the nodes, their elections, the coordinators and the rounds' monitors are the real
//! state machines. Processes, connections and etcd are models.

mod etcd;
mod launcher;
mod links;
mod promises;
mod rounds;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use musterpoint_proto::job::message::{
    Answer, Ending, JobCall, NodeCount, Operator, Order, Policy, RoundId, Steer, Terms,
};
use musterpoint_proto::job::{Node, NodeAction, RoundBreak, Settings};
use musterpoint_proto::wire::{Departure, Process};
use nix::sys::signal::{SIGKILL, SIGTERM};

use self::etcd::{Etcd, Voter};
pub(crate) use self::launcher::{Check, Defect, End, Temper};
use self::launcher::{Launcher, Worker};
pub(crate) use self::links::Server;
use self::links::{Connection, Link};
use self::rounds::{Store, Upward};
use super::Dice;
use crate::message::Hello;
use crate::supervisor::{self, Event, KILL_TIMEOUT, Request, Supervisor};

pub(crate) const TICK: Duration = Duration::from_millis(50);
pub(crate) const SILENCE: Duration = Duration::from_secs(2);
pub(crate) const SETTLE: Duration = Duration::from_secs(1);
pub(crate) const GRACE: Duration = Duration::from_secs(1);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// A safeguard that is left out, to show that the histories notice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flaw {
    NoWatchdog,
    /// The round's store reports success as soon as every member has finished.
    NoAcknowledgements,
}

pub(crate) struct Cluster {
    pub(crate) now: Instant,
    start: Instant,
    pub(super) dice: Dice,
    pub(crate) flaw: Option<Flaw>,
    pub(crate) count: NodeCount,
    pub(crate) max_restarts: u32,
    pub(crate) grace: Duration,
    pub(crate) policy: Policy,
    /// The node rank whose workers fail at once, on whichever host.
    pub(crate) bad_rank: Option<usize>,
    /// Every coordinator that there has been. Without etcd, the last has the job's address.
    pub(crate) servers: Vec<Server>,
    pub(crate) has_had_two_coordinators: bool,
    pub(crate) etcd: Option<Etcd>,
    /// A node's id is its index.
    pub(crate) hosts: Vec<Host>,
    /// Every round that has been assigned, and those that a node has begun to join.
    assigned: Vec<RoundId>,
    pub(crate) rounds: Vec<Store>,
    /// By run, whether a launcher has been told that it has succeeded, or that it has failed.
    outcomes: BTreeMap<u64, bool>,
    /// A log folder that all hosts share: the last line of each run's and round's verdict.
    pub(crate) saved: BTreeMap<(u64, u64), String>,
    /// What has been published, by whichever host, and what operators have been answered.
    pub(crate) published: Vec<serde_json::Value>,
    pub(crate) answers: Vec<Answer>,
    /// The connections that the coordinators have, by peer.
    links: BTreeMap<usize, Link>,
    next_peer: usize,
    stores_opened: usize,
}

pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) launcher: Launcher,
    pub(crate) voter: Option<Voter>,
    pub(crate) stated_rank: Option<usize>,
    pub(crate) state: State,
    /// Since when it reaches no other host, and since when it does not reach the coordinator.
    pub(crate) cut_since: Option<Instant>,
    pub(crate) shunned_since: Option<Instant>,
    pub(crate) leak: Leak,
    /// Whether its launcher is stopped, and whether its workers and its watchdog are too.
    pub(crate) is_frozen: bool,
    pub(crate) is_paused: bool,
    pub(crate) has_launcher: bool,
    /// The newest round that it has begun to join, as an index and a rank.
    round: Option<(usize, usize)>,
    connection: Option<Connection>,
    /// The watchdog keeps the newest connection to a coordinator open.
    held_peer: Option<usize>,
    /// Until when it waits to hear of its round's end, once it is leaving the job.
    leaves_by: Option<Instant>,
    overdue_timers: usize,
}

#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a history has a handful of hosts")]
pub(crate) enum State {
    Waiting,
    /// Each of these two has an index into the rounds, and a rank.
    Joining(usize, usize),
    Working(usize, usize),
    Stopping,
    /// It has been killed, or has left.
    Dead,
    Exited(NodeAction),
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
    /// Whether its node is still in the job.
    pub(crate) fn is_alive(&self) -> bool {
        !matches!(self.state, State::Dead | State::Exited(_))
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

pub(crate) fn workers_of(host: usize) -> u16 {
    if host % 3 == 2 { 2 } else { 1 }
}

impl Cluster {
    pub(super) fn new(min: usize, max: usize) -> Self {
        let now = Instant::now();
        Self {
            now,
            start: now,
            dice: Dice::seeded(1),
            flaw: None,
            count: NodeCount { min, max },
            max_restarts: u32::MAX,
            grace: GRACE,
            policy: Policy::default(),
            bad_rank: None,
            servers: vec![Server::standalone()],
            has_had_two_coordinators: false,
            etcd: None,
            hosts: Vec::new(),
            assigned: Vec::new(),
            rounds: Vec::new(),
            outcomes: BTreeMap::new(),
            saved: BTreeMap::new(),
            published: Vec::new(),
            answers: Vec::new(),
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
            terms: Terms {
                nodes: self.count,
                max_restarts: self.max_restarts,
                settle: SETTLE,
                silence: SILENCE,
                policy: self.policy.clone(),
                has_workers: true,
                unnamed: None,
            },
            grace: self.grace + KILL_TIMEOUT,
            timeout: TIMEOUT,
            id: id as u64,
            process: process(id),
            rank: stated_rank,
            command: None,
            reports_progress: id.is_multiple_of(2),
        };
        let supervisor = Supervisor::new(
            supervisor::Settings {
                hello: Hello { process: process(id), workers: workers_of(id), role: String::new() },
                grace: Some(self.grace),
                stall_after: TIMEOUT,
                policy: self.policy.clone(),
                finish_timeout: Duration::MAX,
                is_distributed: true,
                is_named: true,
                awaits_leftovers: id.is_multiple_of(3),
                has_standbys: id.is_multiple_of(2),
            },
            self.now,
        );
        self.hosts.push(Host {
            node: Node::new(settings, self.now),
            launcher: Launcher::new(supervisor),
            voter: self.etcd.as_ref().map(|_| Voter::new(self.now)),
            stated_rank,
            state: State::Waiting,
            cut_since: None,
            shunned_since: None,
            leak: Leak::Nothing,
            is_frozen: false,
            is_paused: false,
            has_launcher: true,
            round: None,
            connection: None,
            held_peer: None,
            leaves_by: None,
            overdue_timers: 0,
        });
        id
    }

    pub(crate) fn alive(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&host| self.hosts[host].is_alive()).collect()
    }

    /// The round in which every member is working, if there is one.
    pub(crate) fn running(&self) -> Option<&Store> {
        let is_working = |index: usize, store: &Store| {
            let works = |(&rank, &(host, _)): (&usize, &(usize, _))| {
                let is_at_work = |worker: &Worker| match worker.ended {
                    Some((end, _)) => end == End::Succeeded,
                    None => worker.signals.is_empty(),
                };
                self.hosts[host].state == State::Working(index, rank)
                    && self.hosts[host].launcher.workers.iter().all(is_at_work)
            };
            store.formed_at.is_some() && store.ending.is_none() && store.slots.iter().all(works)
        };
        self.rounds
            .iter()
            .enumerate()
            .rev()
            .find(|&(i, store)| is_working(i, store))
            .map(|(_, s)| s)
    }

    /// Its watchdog kills its workers, and the kernel closes its connections.
    pub(crate) fn kill(&mut self, id: usize) {
        self.close_round(id);
        let host = &mut self.hosts[id];
        host.launcher.signal(SIGKILL, &BTreeSet::new(), self.now);
        (host.has_launcher, host.is_frozen, host.is_paused) = (false, false, false);
        if host.is_alive() {
            host.state = State::Dead;
        }
    }

    /// Has one of the host's workers fail, if one is running.
    pub(crate) fn fail(&mut self, host: usize) {
        self.fail_as(host, End::Failed);
    }

    pub(crate) fn fail_as(&mut self, host: usize, end: End) {
        for (round, rank) in self.hosts[host].launcher.end_workers(end, 1, self.now) {
            self.rounds[round].failed_ranks.insert(rank);
        }
    }

    pub(crate) fn finish(&mut self, host: usize) {
        for (round, rank) in
            self.hosts[host].launcher.end_workers(End::Succeeded, usize::MAX, self.now)
        {
            self.rounds[round].succeeded_ranks.insert(rank);
        }
    }

    /// Gives `order` to the newest coordinator that is running, if any is.
    pub(crate) fn steer(&mut self, order: Order) {
        let steer = Steer { job: None, by: Operator::new("ada@desk"), order };
        self.next_peer += 1;
        if let Some(coordinator) =
            self.servers.iter_mut().rev().find_map(|s| s.coordinator.as_mut())
        {
            let (peer, call) = (usize::MAX - self.next_peer, JobCall::Steer(Box::new(steer)));
            coordinator.handle_input(peer, call, |_| true, self.now).unwrap();
        }
    }

    /// Sends its launcher SIGTERM.
    pub(crate) fn leave(&mut self, host: usize) {
        self.hosts[host].launcher.events.push(Event::Signal(Request::Stop(SIGTERM)));
    }

    /// Sets how its workers take signals, from now on.
    pub(crate) fn set_temper(&mut self, host: usize, temper: Temper) {
        let launcher = &mut self.hosts[host].launcher;
        launcher.temper = temper;
        launcher.workers.iter_mut().for_each(|worker| worker.temper = temper);
    }

    /// A paused host is cut off too.
    pub(crate) fn toggle_pause(&mut self, host: usize) {
        let Host { is_paused, is_frozen, cut_since, leak, .. } = &mut self.hosts[host];
        (*is_paused, *is_frozen, *leak) = (!*is_paused, !*is_paused, Leak::Nothing);
        *cut_since = cut_since.or(Some(self.now)).filter(|_| *is_paused);
    }

    /// Ends every partition, freeze and pause.
    pub(crate) fn heal(&mut self) {
        for host in &mut self.hosts {
            (host.cut_since, host.shunned_since) = (None, None);
            (host.is_frozen, host.is_paused) = (false, false);
            host.voter.iter_mut().for_each(|voter| voter.partition = None);
        }
        for server in &mut self.servers {
            (server.partition, server.is_paused) = (None, false);
        }
        self.etcd.iter_mut().for_each(|etcd| etcd.has_quorum = true);
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Gives how long it took until `is_done`, unless that is over `limit`.
    pub(crate) fn run_until(
        &mut self,
        limit: Duration,
        is_done: impl Fn(&Self) -> bool,
    ) -> Option<Duration> {
        let start = self.now;
        while !is_done(self) {
            if self.now >= start + limit {
                return None;
            }
            self.tick();
        }
        Some(self.now - start)
    }

    pub(crate) fn tick(&mut self) {
        self.now += TICK;
        let hosts = (0..self.hosts.len())
            .filter(|&id| self.hosts[id].has_launcher && !self.hosts[id].is_paused);
        let hosts = Vec::from_iter(hosts);
        hosts.iter().for_each(|&host| self.run_processes(host));
        self.run_etcd();
        self.run_coordinators();
        for host in hosts {
            if !self.hosts[host].is_frozen {
                self.run_node(host);
                self.run_supervisor(host);
                self.carry_out_actions(host);
                self.transmit(host);
            }
        }
    }

    fn run_node(&mut self, host: usize) {
        let steps = [
            Self::run_election,
            Self::keep_connected,
            Self::receive,
            Self::run_store,
            Self::receive_from_store,
            Self::run_node_timer,
            Self::carry_out_actions,
            Self::carry_on_leaving,
        ];
        for step in steps {
            if self.hosts[host].is_alive() {
                step(self, host);
            }
        }
    }

    fn run_node_timer(&mut self, host: usize) {
        let node = &mut self.hosts[host].node;
        if node.next_timeout().is_some_and(|at| self.now >= at) {
            node.handle_timeout(self.now);
        }
    }

    /// It gives its round's store a moment to say how the round has ended.
    fn carry_on_leaving(&mut self, id: usize) {
        let (now, host) = (self.now, &mut self.hosts[id]);
        let Some(deadline) = host.leaves_by else { return };
        if let State::Joining(_, rank) | State::Working(_, rank) = host.state {
            let left = Ending::Lost { rank, process: process(id), how: Departure::Left };
            host.node.propose(left.clone());
            if now < deadline {
                return;
            }
            host.node.round_broke(RoundBreak::Own(left), now);
        }
        host.node.leave(now);
        self.end_job(id, None);
    }

    fn carry_out_actions(&mut self, host: usize) {
        while self.hosts[host].is_alive() {
            let Host { node, voter, .. } = &mut self.hosts[host];
            let action = match voter {
                Some(voter) => voter.election.poll_output(node, self.now),
                None => node.poll_output(),
            };
            match (action, node.poll_round_transmit()) {
                (None, None) => return,
                (action, call) => {
                    call.into_iter().for_each(|call| self.send_up(host, Upward::Call(call)));
                    action.into_iter().for_each(|action| self.carry_out(host, action));
                }
            }
        }
    }

    fn carry_out(&mut self, id: usize, action: NodeAction) {
        let host = &mut self.hosts[id];
        match action {
            NodeAction::Host(_) => {
                self.stores_opened += 1;
                host.node.hosting(format!("host-{id}:{}", self.stores_opened), 0, false);
            }
            NodeAction::Join(round, rank) => self.join(id, round, rank),
            NodeAction::Probe(round) => {
                let reach = self.probe(id, &round);
                self.hosts[id].node.probed(round.id, reach, self.now);
            }
            NodeAction::Lease(lease) => host.launcher.events.push(Event::LeaseRenewed(lease)),
            NodeAction::Ended(ending) => {
                host.launcher.events.push(Event::RoundEnded(ending));
                host.state = State::Stopping;
                self.close_round(id);
            }
            NodeAction::Settled(ending) => host.launcher.events.push(Event::Settled(ending)),
            NodeAction::Excluded(why) => host.launcher.events.push(Event::Excluded(why)),
            NodeAction::Pause(time) => host.launcher.events.push(Event::Pause(time)),
            NodeAction::Drained(by) => host.launcher.events.push(Event::Drained(by)),
            NodeAction::Report => host.launcher.events.push(Event::Report),
            NodeAction::Progress(_) => {}
            NodeAction::Commit(_) | NodeAction::Confirm(..) => {
                unreachable!("an election takes {action:?}")
            }
            NodeAction::TimedOut(_) | NodeAction::Refused(_) | NodeAction::Over(_) => {
                self.end_job(id, Some(action));
            }
        }
    }

    /// Whether packets get from one host to another.
    fn passes(&self, from: usize, to: usize) -> bool {
        let ways_of = |host: usize| ways(self.hosts[host].cut_since.map(|_| self.hosts[host].leak));
        from == to || (ways_of(from)[0] && ways_of(to)[1])
    }
}
