//! A round's store. Its monitor is the real one. Its group, its relay and the connections to it are
//! models.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use musterpoint_proto::job::message::{Ending, Obstacle, Reach, RoundCall, RoundInfo, RoundNotice};
use musterpoint_proto::job::{Monitor, MonitorAction, RoundBreak};
use musterpoint_proto::wire::Departure;

use super::{Cluster, Flaw, SILENCE, State, process, trace, workers_of};
use crate::message::Message;
use crate::supervisor::Event;

pub(crate) struct Store {
    pub(crate) round: RoundInfo,
    /// By rank, the host that has been assigned it, and its connection.
    pub(crate) slots: BTreeMap<usize, (usize, Connection)>,
    pub(crate) formed_at: Option<Instant>,
    pub(crate) ending: Option<Ending>,
    monitor: Option<Monitor>,
    /// What has really happened: the workers' hosts by rank, how they have ended by themselves, and
    /// the nodes that have gone from the round before it ended.
    pub(crate) started_ranks: BTreeMap<usize, usize>,
    pub(super) failed_ranks: BTreeSet<usize>,
    pub(crate) succeeded_ranks: BTreeSet<usize>,
    pub(super) gone_first: BTreeSet<usize>,
}

#[derive(Default)]
pub(crate) struct Connection {
    upward: VecDeque<Upward>,
    downward: VecDeque<Downward>,
    has_joined: bool,
    has_relay: bool,
    /// Whether the member has closed it, and until when it waits for the round to form.
    is_closed: bool,
    deadline: Option<Instant>,
}

#[derive(Debug)]
pub(super) enum Upward {
    Join,
    Call(RoundCall),
    OpenRelay,
    Relay(Message),
    Close,
}

#[derive(Debug, Clone)]
enum Downward {
    Formed,
    Notice(RoundNotice),
    Failed(Ending),
    RelayOpened,
    Relay(Message),
}

impl Store {
    pub(super) fn has_succeeded(&self) -> bool {
        let size: usize = self.slots.values().map(|&(host, _)| usize::from(workers_of(host))).sum();
        self.succeeded_ranks.len() == size
    }

    /// The node that has the worker with `rank`, and its host.
    pub(super) fn node_of(&self, rank: usize) -> (usize, usize) {
        let mut end = 0;
        let has_rank = |(_, (host, _)): &(&usize, &(usize, Connection))| {
            end += usize::from(workers_of(*host));
            rank < end
        };
        self.slots.iter().find(has_rank).map(|(&node, slot)| (node, slot.0)).unwrap()
    }

    fn lead(&self) -> usize {
        self.round.id.lead as usize
    }

    fn take(&mut self, rank: usize, message: Upward, flaw: Option<Flaw>, now: Instant) {
        let (host, connection) = self.slots.get_mut(&rank).unwrap();
        match message {
            Upward::Join => {
                connection.has_joined = true;
                if self.slots.values().filter(|(_, c)| c.has_joined).count() == self.round.size {
                    (self.formed_at, self.monitor) =
                        (Some(now), Some(Monitor::new(self.round.size, now)));
                    self.broadcast(|_| true, &Downward::Formed);
                }
            }
            Upward::Call(call) => self.call(rank, call, flaw, now),
            Upward::OpenRelay => {
                connection.has_relay = true;
                connection.downward.push_back(Downward::RelayOpened);
            }
            Upward::Relay(message @ Message::ToNodes(_)) => {
                self.broadcast(|connection| connection.has_relay, &Downward::Relay(message));
            }
            Upward::Relay(message) => {
                let lead =
                    self.slots.get_mut(&0).map(|(_, lead)| lead).filter(|lead| lead.has_relay);
                lead.into_iter()
                    .for_each(|lead| lead.downward.push_back(Downward::Relay(message.clone())));
            }
            Upward::Close => {
                let process = process(*host);
                connection.has_joined = false;
                self.end(Ending::Lost { rank, process, how: Departure::Disconnected });
            }
        }
    }

    fn call(&mut self, rank: usize, call: RoundCall, flaw: Option<Flaw>, now: Instant) {
        let Some(monitor) = &mut self.monitor else { return };
        match monitor.handle_input(rank, call, now).unwrap() {
            Some(MonitorAction::Notify(notices)) => {
                for ((_, connection), &notice) in self.slots.values_mut().zip(&notices) {
                    connection.downward.push_back(Downward::Notice(notice));
                }
                if notices[0] == RoundNotice::AllFinished && flaw == Some(Flaw::NoAcknowledgements)
                {
                    self.end(Ending::Finished);
                }
            }
            Some(MonitorAction::End(ending)) => self.end(ending),
            None => {}
        }
    }

    /// Only a round that has formed can end.
    fn end(&mut self, ending: Ending) {
        if self.monitor.take().is_some() {
            if let Ending::Lost { rank, how: Departure::Left | Departure::Disconnected, .. } =
                ending
            {
                self.gone_first.insert(rank);
            }
            self.broadcast(|_| true, &Downward::Failed(ending.clone()));
            self.ending = Some(ending);
        }
    }

    fn broadcast(&mut self, is_wanted: impl Fn(&Connection) -> bool, message: &Downward) {
        let connections = self.slots.values_mut().map(|(_, connection)| connection);
        connections.filter(|c| is_wanted(c)).for_each(|c| c.downward.push_back(message.clone()));
    }
}

impl Cluster {
    pub(super) fn join(&mut self, host: usize, round: RoundInfo, rank: usize) {
        let index = self.rounds.iter().position(|store| store.round == round);
        let index = index.unwrap_or_else(|| {
            let (slots, started_ranks, failed_ranks, succeeded_ranks, gone_first) =
                Default::default();
            let (round, formed_at, ending, monitor) = (round.clone(), None, None, None);
            self.rounds.push(Store {
                round,
                slots,
                formed_at,
                ending,
                monitor,
                started_ranks,
                failed_ranks,
                succeeded_ranks,
                gone_first,
            });
            self.rounds.len() - 1
        });
        let deadline = Some(self.now + SILENCE);
        let connection =
            Connection { upward: [Upward::Join].into(), deadline, ..Default::default() };
        let earlier = self.rounds[index].slots.insert(rank, (host, connection));
        assert!(earlier.is_none(), "rank {rank} of {round:?} is given twice");
        let own = &mut self.hosts[host];
        let last =
            own.round.replace((index, rank)).map(|(last, _)| self.rounds[last].round.id.number);
        assert!(last < Some(round.id.number), "host {host} goes from {last:?} to {round:?}");
        own.state = State::Joining(index, rank);
    }

    pub(super) fn probe(&self, host: usize, round: &RoundInfo) -> Reach {
        let lead = round.id.lead as usize;
        match (self.passes(host, lead) && self.passes(lead, host), self.is_listening(round)) {
            (true, true) if !self.hosts[lead].is_frozen => Reach::Admitted,
            (true, false) => Reach::Refused,
            _ => Reach::Failed,
        }
    }

    pub(super) fn send_up(&mut self, host: usize, message: Upward) {
        if let Some(connection) = self.connection(host) {
            connection.upward.push_back(message);
        }
    }

    pub(super) fn close_round(&mut self, host: usize) {
        self.send_up(host, Upward::Close);
        self.connection(host).into_iter().for_each(|connection| connection.is_closed = true);
    }

    /// Gives the store that `host` has, if any, its turn.
    pub(super) fn run_store(&mut self, host: usize) {
        let Some((index, 0)) = self.hosts[host].round else { return };
        let members = self.rounds[index].slots.iter().map(|(&rank, &(member, _))| (rank, member));
        for (rank, member) in Vec::from_iter(members) {
            let (is_up, store) = (self.passes(member, host), &mut self.rounds[index]);
            while let Some(message) = (store.slots.get_mut(&rank).unwrap().1.upward)
                .pop_front_if(|_| is_up && (member == host || !self.dice.one_in(4)))
            {
                store.take(rank, message, self.flaw, self.now);
            }
        }
        let store = &mut self.rounds[index];
        if let Some(rank) =
            store.monitor.as_ref().and_then(|monitor| monitor.silent_member(self.now))
        {
            let process = process(store.slots[&rank].0);
            store.end(Ending::Lost { rank, process, how: Departure::Silent });
        }
    }

    /// Passes on what the round's store has sent to `host`.
    pub(super) fn receive_from_store(&mut self, host: usize) {
        let Some((index, rank)) = self.hosts[host].round else { return };
        let (lead, now) = (self.rounds[index].lead(), self.now);
        let (is_down, is_gone) =
            (self.passes(lead, host), !self.is_listening(&self.rounds[index].round));
        loop {
            let is_prompt = is_down && (lead == host || !self.dice.one_in(4));
            let Some(connection) = self.connection(host) else { return };
            let message = connection.downward.pop_front_if(|_| is_prompt);
            let is_refused = is_down && is_gone && connection.downward.is_empty();
            let (deadline, has_joined) = (connection.deadline, connection.has_joined);
            let own = &mut self.hosts[host];
            match (message, deadline) {
                (Some(Downward::Formed), _) => {
                    own.node.formed(now);
                    own.launcher
                        .events
                        .push(Event::RoundFormed(self.rounds[index].round.clone(), rank));
                    self.connection(host).unwrap().deadline = None;
                }
                (Some(Downward::Notice(notice)), _) => {
                    own.node.handle_round_input(notice, now).unwrap()
                }
                (Some(Downward::Failed(ending)), _) => {
                    own.node.round_broke(RoundBreak::Told(ending), now)
                }
                (Some(Downward::RelayOpened), _) => own.launcher.events.push(Event::RelayOpened),
                (Some(Downward::Relay(message)), _) => {
                    own.launcher.events.push(Event::Message(message))
                }
                (None, Some(deadline)) if is_refused || now >= deadline => {
                    let ending = match has_joined {
                        true => Ending::NotFormed(Obstacle::Join(String::new())),
                        false => Ending::Unreachable(String::new()),
                    };
                    trace(now, format_args!("host {host} has not joined: {ending:?}"));
                    own.node.not_joined(ending, now);
                    own.state = State::Waiting;
                    self.close_round(host);
                }
                (None, None) if is_refused => {
                    own.node.round_broke(RoundBreak::LeadLost(Departure::Disconnected), now);
                }
                (None, _) => return,
            }
            self.carry_out_actions(host);
        }
    }

    /// That of the host to its round's store, unless it has closed it.
    fn connection(&mut self, host: usize) -> Option<&mut Connection> {
        let (index, rank) = self.hosts[host].round?;
        self.rounds[index].slots.get_mut(&rank).map(|(_, own)| own).filter(|own| !own.is_closed)
    }

    /// A lead has its store from its offer until it joins a later round, or its job ends.
    fn is_listening(&self, round: &RoundInfo) -> bool {
        let lead = &self.hosts[round.id.lead as usize];
        let newest = lead.round.map(|(index, _)| self.rounds[index].round.id.number);
        lead.is_alive() && newest <= Some(round.id.number)
    }
}
