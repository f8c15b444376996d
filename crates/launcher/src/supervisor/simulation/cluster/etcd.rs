//! A model of etcd, and each node's election on it.
//!
//! Requests take effect one at a time. One that has timed out may still do so later, and leases
//! stand still while there is no quorum.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use musterpoint_proto::job::election::{Leader, LeaseId, Request, Revision, Stored, View, Write};
use musterpoint_proto::job::message::{Progress, Record, RoundInfo};
use musterpoint_proto::job::{Coordinator, Election};

use super::links::Server;
use super::{Cluster, Host, Leak, SILENCE, trace, ways};

pub(crate) struct Etcd {
    pub(crate) has_quorum: bool,
    /// A leader's address is the index of a server.
    pub(crate) keys: View,
    revision: Revision,
    /// Each one's life, and when that ends.
    leases: BTreeMap<LeaseId, (Duration, Instant)>,
    leases_granted: LeaseId,
    /// Requests that their senders have given up.
    strays: Vec<(Request, Option<usize>)>,
    /// Each new round that has been written, with the server that had the leader at that moment.
    commits: Vec<(Record, Option<usize>)>,
}

pub(crate) struct Voter {
    pub(super) election: Election,
    /// Between this node and etcd alone.
    pub(crate) partition: Option<Leak>,
    /// The server that this node runs, or would run.
    own: Option<usize>,
    /// That of the coordinator which this node uses.
    term: Option<Revision>,
    /// With the time at which it was sent, and the answer once it has taken effect.
    request: Option<(Request, Instant, Option<View>)>,
}

impl Voter {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            election: Election::new(true, SILENCE, now),
            partition: None,
            own: None,
            term: None,
            request: None,
        }
    }

    pub(super) fn server(&self) -> Option<usize> {
        self.election.leader().map(server_of)
    }
}

impl Etcd {
    pub(super) fn new() -> Self {
        let (keys, leases, strays, commits) = Default::default();
        Self { has_quorum: true, keys, revision: 1, leases, leases_granted: 0, strays, commits }
    }

    /// Whoever assigns a round had the leader when that was committed, and no other has its number.
    pub(super) fn check_assignment(&self, round: &RoundInfo, server: usize) {
        let has_number = |(record, _): &&(Record, _)| {
            (record.round.id.run, record.round.id.number) == (round.id.run, round.id.number)
        };
        let commits: Vec<_> =
            self.commits.iter().filter(has_number).map(|(r, by)| (&r.round, *by)).collect();
        assert_eq!(commits, [(round, Some(server))]);
    }

    fn apply(&mut self, request: &Request, own: Option<usize>, now: Instant) -> View {
        match request {
            Request::Claim(ttl) if self.keys.leader.is_none() => {
                self.revision += 1;
                let (lease, address) = (self.grant(*ttl, now), own.unwrap().to_string());
                self.keys.leader =
                    Some(Leader { term: self.revision, lease, address, is_own: false });
            }
            Request::Read | Request::Claim(_) => {}
            Request::Renew(leases) => {
                let renewed = self.leases.iter_mut().filter(|(id, _)| leases.contains(id));
                renewed.for_each(|(_, (ttl, end))| *end = now + *ttl);
            }
            Request::Revoke(lease) => self.revoke(*lease),
            Request::Write(write) => self.write(write, now),
        }
        let mut view = self.keys.clone();
        view.leader.iter_mut().for_each(|leader| leader.is_own = own == Some(server_of(leader)));
        view
    }

    fn write(&mut self, write: &Write, now: Instant) {
        let View { leader, record } = &self.keys;
        if write.revision != record.as_ref().map(|stored| stored.revision)
            || write
                .term
                .is_some_and(|term| leader.as_ref().is_none_or(|leader| leader.term != term))
        {
            return;
        }
        let record = Record::from_bytes(&write.record.to_bytes()).unwrap();
        if record.progress == Progress::Begun && !record.members.is_empty() {
            self.commits.push((record.clone(), leader.as_ref().map(server_of)));
        }
        self.revision += 1;
        let lease = write.lease.unwrap_or_else(|| self.grant(write.ttl, now));
        self.keys.record = Some(Stored { record, revision: self.revision, lease });
    }

    fn grant(&mut self, ttl: Duration, now: Instant) -> LeaseId {
        self.leases_granted += 1;
        self.leases.insert(self.leases_granted, (ttl, now + ttl));
        self.leases_granted
    }

    fn revoke(&mut self, lease: LeaseId) {
        self.leases.remove(&lease);
        self.keys.leader.take_if(|leader| leader.lease == lease);
        self.keys.record.take_if(|stored| stored.lease == lease);
    }
}

impl Cluster {
    /// The host that has the leader.
    pub(crate) fn elected(&self) -> Option<usize> {
        self.servers[server_of(self.etcd.as_ref()?.keys.leader.as_ref()?)].host
    }

    pub(super) fn run_etcd(&mut self) {
        let (Some(etcd), now) = (&mut self.etcd, self.now) else { return };
        if !etcd.has_quorum {
            return etcd.leases.values_mut().for_each(|(ttl, end)| *end = now + *ttl);
        }
        while let Some((&lease, _)) = etcd.leases.iter().find(|(_, (_, end))| now >= *end) {
            etcd.revoke(lease);
        }
        if let Some((request, own)) = etcd.strays.pop_if(|_| self.dice.one_in(20)) {
            etcd.apply(&request, own, now);
        }
    }

    pub(super) fn run_election(&mut self, id: usize) {
        let ([sends, receives], now) = (self.ways_to_etcd(id), self.now);
        let own = self.hosts[id].voter.as_ref().and_then(|voter| voter.own);
        let is_alone = own.is_some_and(|own| self.connections_to(own) <= 1);
        let (Host { node, voter: Some(voter), .. }, Some(etcd)) =
            (&mut self.hosts[id], &mut self.etcd)
        else {
            return;
        };
        if let Some((request, sent, mut answer)) = voter.request.take() {
            if answer.is_none() && sends && !self.dice.one_in(4) {
                answer = Some(etcd.apply(&request, own, now));
            }
            match answer {
                Some(view) if receives && !self.dice.one_in(4) => {
                    trace(now, format_args!("host {id} asks {request:?} and sees {view:?}"));
                    voter.election.handle_response(&view, is_alone, node, now);
                }
                answer if now >= sent + voter.election.ttl() => {
                    // Only a request that changes something is worth delivering late.
                    let is_stray =
                        answer.is_none() && !matches!(request, Request::Read | Request::Claim(_));
                    etcd.strays.extend((is_stray && self.dice.one_in(2)).then_some((request, own)));
                    voter.election.handle_failure(now);
                }
                answer => voter.request = Some((request, sent, answer)),
            }
        }
        if voter.election.next_timeout(node).is_some_and(|at| now >= at) {
            voter.election.handle_timeout(node, now);
        }
        self.follow_leadership(id);
        self.carry_out_actions(id);
        if !self.hosts[id].is_alive() {
            return;
        }

        let Host { node, voter: Some(voter), .. } = &mut self.hosts[id] else { return };
        if let Some(request) = voter.election.poll_request(node, now) {
            if matches!(request, Request::Claim(_)) && voter.own.is_none() {
                voter.own = Some(self.servers.len());
                self.servers.push(Server::candidate(id));
            }
            assert!(voter.request.replace((request, now, None)).is_none());
        }
    }

    /// Brings the node's server and its connection in line with the leader, as the driver does.
    pub(super) fn follow_leadership(&mut self, id: usize) {
        let Host { voter: Some(voter), connection, .. } = &mut self.hosts[id] else { return };
        let leader = voter.server();
        let term = voter.election.leader().map(|leader| leader.term);
        if std::mem::replace(&mut voter.term, term) != term {
            *connection = None;
        }
        let Some(own) = voter.own else { return };
        let server = &mut self.servers[own];
        if leader == Some(own) {
            server.coordinator.get_or_insert_with(Coordinator::default);
        } else if leader.is_some() || server.coordinator.is_some() {
            voter.own = None;
            self.resign(own);
        }
    }

    pub(super) fn clean_up_etcd(&mut self, id: usize) {
        let (is_reached, host) = (self.ways_to_etcd(id) == [true; 2], &self.hosts[id]);
        let (Some(voter), Some(etcd), true) = (&host.voter, &mut self.etcd, is_reached) else {
            return;
        };
        let mut next = Some(Request::Read);
        while let Some(request) = next {
            next = voter.election.cleanup(&etcd.apply(&request, voter.own, self.now), &host.node);
        }
    }

    /// A host that is cut off from the other nodes may or may not reach etcd.
    fn ways_to_etcd(&self, id: usize) -> [bool; 2] {
        let has_quorum = self.etcd.as_ref().is_some_and(|etcd| etcd.has_quorum);
        let partition = self.hosts[id].voter.as_ref().and_then(|voter| voter.partition);
        ways(partition).map(|passes| passes && has_quorum)
    }
}

fn server_of(leader: &Leader) -> usize {
    leader.address.parse().unwrap()
}
