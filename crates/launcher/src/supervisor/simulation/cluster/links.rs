//! The coordinators, and the nodes' connections to them.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use musterpoint_proto::job::Coordinator;
use musterpoint_proto::job::message::{Answer, JobCall, JobNotice};
use musterpoint_proto::wire::decode;

use super::{Cluster, Host, Leak, SILENCE, trace, ways};

pub(crate) struct Server {
    pub(crate) coordinator: Option<Coordinator>,
    /// The node that runs it, whose faults it shares. It listens before it is elected.
    pub(super) host: Option<usize>,
    pub(super) is_listening: bool,
    pub(crate) partition: Option<Leak>,
    pub(crate) is_paused: bool,
}

/// A coordinator's end of a connection.
pub(super) struct Link {
    host: usize,
    server: usize,
    heard: Instant,
    calls: VecDeque<JobCall>,
    events: VecDeque<Bytes>,
}

/// A node's end. It has no peer while it is being dialed.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub(super) server: usize,
    peer: Option<usize>,
    heard: Instant,
}

impl Server {
    pub(crate) fn standalone() -> Self {
        Self { coordinator: Some(Coordinator::default()), host: None, ..Self::candidate(0) }
    }

    pub(super) fn candidate(host: usize) -> Self {
        Self {
            coordinator: None,
            host: Some(host),
            is_listening: true,
            partition: None,
            is_paused: false,
        }
    }

    pub(crate) fn stop(&mut self) {
        (self.coordinator, self.is_listening) = (None, false);
    }
}

impl Cluster {
    /// The coordinator that the job's address leads to.
    pub(crate) fn server(&mut self) -> &mut Server {
        self.servers.last_mut().unwrap()
    }

    pub(super) fn connections_to(&self, server: usize) -> usize {
        self.links.values().filter(|link| link.server == server).count()
    }

    pub(super) fn run_coordinators(&mut self) {
        for server in 0..self.servers.len() {
            if self.servers[server].host.is_some_and(|host| !self.hosts[host].is_alive()) {
                self.servers[server].stop();
            }
            if !self.is_frozen(server)
                && let Some(mut coordinator) = self.servers[server].coordinator.take()
            {
                self.run_coordinator(server, &mut coordinator);
                self.servers[server].coordinator = Some(coordinator);
            }
        }
        // What a coordinator has sent before it stopped still arrives.
        self.links
            .retain(|_, link| self.servers[link.server].is_listening || !link.events.is_empty());
    }

    pub(super) fn resign(&mut self, server: usize) {
        if let Some(mut coordinator) = self.servers[server].coordinator.take() {
            coordinator.resign();
            self.run_coordinator(server, &mut coordinator);
        }
        self.servers[server].stop();
    }

    fn run_coordinator(&mut self, server: usize, coordinator: &mut Coordinator) {
        let (now, mut links) = (self.now, std::mem::take(&mut self.links));
        links.retain(|&peer, link| {
            let (host, [is_up, _]) = (&self.hosts[link.host], self.flows(link.host, link.server));
            if link.server != server {
                return true;
            }
            while let Some(call) = link.calls.pop_front_if(|_| is_up && !self.dice.one_in(4)) {
                trace(now, format_args!("host {} calls {server}: {call:?}", link.host));
                coordinator.handle_input(peer, call, |_| true, now).unwrap();
            }
            let is_open = host.is_alive() && host.held_peer == Some(peer);
            let is_used = host.connection.is_some_and(|own| own.peer == Some(peer));
            if is_up && !host.is_frozen && (is_used || !is_open) {
                link.heard = now;
            }
            let is_silent = now >= link.heard + SILENCE;
            let is_closed = is_silent || (is_up && !is_open && link.calls.is_empty());
            is_closed.then(|| coordinator.close(peer, is_silent, now));
            !is_closed
        });
        for step in 0.. {
            if coordinator.next_timeout().is_none_or(|at| now < at) {
                break;
            }
            assert!(step < 10, "the coordinator's timer is stuck");
            coordinator.handle_timeout(now);
        }
        while let Some((peer, event)) = coordinator.poll_output() {
            if let Ok(JobNotice::Assigned(round, _)) = decode(&event) {
                self.etcd.iter().for_each(|etcd| etcd.check_assignment(&round, server));
                if !self.assigned.contains(&round.id) {
                    self.assigned.push(round.id);
                }
            }
            if let Ok(JobNotice::Answer(answer)) = decode(&event) {
                if !matches!(answer, Answer::Taken(_)) {
                    coordinator.close(peer, false, now);
                }
                self.answers.push(answer);
            }
            links.entry(peer).and_modify(|link| link.events.push_back(event));
        }
        self.links = links;
    }

    pub(super) fn keep_connected(&mut self, id: usize) {
        let Some(Connection { server, peer, heard }) = self.hosts[id].connection else {
            let server = match &self.hosts[id].voter {
                Some(voter) => voter.server(),
                None => Some(self.servers.len() - 1),
            };
            self.hosts[id].connection =
                server.map(|server| Connection { server, peer: None, heard: self.now });
            return;
        };
        let [is_up, is_down] = self.flows(id, server);
        let is_served = is_up
            && is_down
            && !self.is_frozen(server)
            && self.servers[server].coordinator.is_some();
        let is_closed = match peer {
            Some(peer) => is_down && !self.links.contains_key(&peer),
            None => is_up && is_down && !self.servers[server].is_listening,
        };
        let is_elected = self.etcd.is_some();
        match peer {
            // At a fixed address, the connector begins new attempts while one is pending.
            _ if is_closed
                || (!is_served
                    && (self.now >= heard + SILENCE || (peer.is_none() && !is_elected))) =>
            {
                // A node that thaws finds its heartbeats overdue before it reads anything.
                let is_closed = is_closed && (peer.is_none() || self.now < heard + SILENCE);
                if let Some(link) = peer.filter(|_| !is_closed).and_then(|p| self.links.get_mut(&p))
                {
                    link.calls.push_back(JobCall::HangUp);
                }
                self.disconnect(id, peer.is_some(), is_closed);
            }
            Some(_) if is_served => {
                self.hosts[id].connection = Some(Connection { server, peer, heard: self.now })
            }
            None if is_served && !self.dice.one_in(4) => self.connect(id, server),
            _ => {}
        }
    }

    fn connect(&mut self, id: usize, server: usize) {
        self.next_peer += 1;
        let (calls, events, heard) = (VecDeque::new(), VecDeque::new(), self.now);
        self.links.insert(self.next_peer, Link { host: id, server, heard, calls, events });
        self.hosts[id].connection = Some(Connection { server, peer: Some(self.next_peer), heard });
        self.hosts[id].held_peer = Some(self.next_peer);
        self.hosts[id].node.connected([10, 0, 0, 1].into(), self.now);
    }

    fn disconnect(&mut self, id: usize, was_connected: bool, is_closed: bool) {
        let Host { node, voter, connection, .. } = &mut self.hosts[id];
        *connection = None;
        match (voter, was_connected) {
            (Some(voter), true) => voter.election.connection_lost(is_closed, node, self.now),
            (Some(voter), false) => voter.election.dial_failed(is_closed, node, self.now),
            (None, true) => node.disconnected(is_closed, self.now),
            (None, false) => {}
        }
        self.follow_leadership(id);
    }

    pub(super) fn receive(&mut self, id: usize) {
        while let Some(Connection { server, peer: Some(peer), .. }) = self.hosts[id].connection
            && self.flows(id, server)[1]
            && self.hosts[id].is_alive()
            && let Some(link) = self.links.get_mut(&peer)
            && let Some(event) = link.events.pop_front_if(|_| !self.dice.one_in(4))
        {
            let event = decode(&event).unwrap();
            trace(self.now, format_args!("host {id} is told {event:?}"));
            self.hosts[id].node.handle_input(event, self.now).unwrap();
            self.carry_out_actions(id);
        }
    }

    pub(super) fn transmit(&mut self, id: usize) {
        let host = &mut self.hosts[id];
        while let Some(call) = host.node.poll_transmit() {
            let peer = host.connection.and_then(|own| own.peer).expect("a call needs a connection");
            self.links.entry(peer).and_modify(|link| link.calls.push_back(call));
        }
    }

    fn is_frozen(&self, server: usize) -> bool {
        let Server { host, is_paused, .. } = self.servers[server];
        is_paused || host.is_some_and(|host| self.hosts[host].is_frozen)
    }

    /// Whether packets get from `host` to `server`, and whether they get back.
    fn flows(&self, host: usize, server: usize) -> [bool; 2] {
        let (node, server) = (&self.hosts[host], &self.servers[server]);
        if server.host == Some(host) {
            return [true; 2];
        }
        let of_host = |host: usize| self.hosts[host].cut_since.map(|_| self.hosts[host].leak);
        let [sends, receives] = ways(node.cut_since.or(node.shunned_since).map(|_| node.leak));
        let [answers, hears] = ways(server.host.map_or(server.partition, of_host));
        [sends && hears, answers && receives]
    }
}
