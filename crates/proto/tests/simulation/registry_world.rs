//! Sessions around a store, with a network between them that can fail.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_proto::job::Lease;
use musterpoint_proto::registry::message::*;
use musterpoint_proto::registry::{Change, Event, HangUp, Session};
use musterpoint_proto::server::{Budget, Config};
use musterpoint_proto::wire::{Departure, Fields, Process, decode};

use crate::network::{Network, Speaks};

pub(crate) const SILENCE: Duration = Duration::from_secs(2);
pub(crate) const TICK: Duration = Duration::from_millis(20);

pub(crate) struct World {
    pub(crate) network: Network,
    pub(crate) clients: Vec<Client>,
    pub(crate) is_store_up: bool,
    config: Config,
    started: Instant,
}

pub(crate) struct Client {
    pub(crate) session: Session,
    pub(crate) claims: BTreeMap<ClaimId, Known>,
    /// What its session has reported, for the test to take.
    pub(crate) events: Vec<(ClaimId, Event)>,
    pub(crate) is_dead: bool,
    pub(crate) is_frozen: bool,
    pub(crate) is_cut_off: bool,
    pub(crate) is_behind_proxy: bool,
    /// Its peer in the network, and what it has written that is still on its way.
    link: Option<(usize, Vec<u8>)>,
    next_claim: ClaimId,
}

/// A claim as its owner knows it.
pub(crate) struct Known {
    pub(crate) claim: Claim,
    pub(crate) held: Option<(u64, Lease)>,
    pub(crate) is_lost: bool,
    pub(crate) set: Option<BTreeMap<EntryId, Arc<Entry>>>,
}

impl World {
    pub(crate) fn new(max_memory: usize) -> Self {
        let (clock, host) = (Duration::from_secs(1000), "host".into());
        let config = Config { max_memory, max_silence: SILENCE, clock, host, ..Config::default() };
        let network = Network::new(config.clone());
        Self { started: network.now, network, clients: Vec::new(), is_store_up: true, config }
    }

    pub(crate) fn now(&self) -> Instant {
        self.network.now
    }

    pub(crate) fn add_client(&mut self, silence: Duration) -> usize {
        let index = self.clients.len();
        let process = Process { host: "host".into(), pid: index as u32 };
        self.clients.push(Client {
            session: Session::new(index as u64, process, silence),
            claims: BTreeMap::new(),
            events: Vec::new(),
            is_dead: false,
            is_frozen: false,
            is_cut_off: false,
            is_behind_proxy: false,
            link: None,
            next_claim: 0,
        });
        index
    }

    pub(crate) fn claim(&mut self, client: usize, name: &str, kind: ClaimKind) -> ClaimId {
        let (client, claim) = (&mut self.clients[client], Claim { name: name.into(), kind });
        client.next_claim += 1;
        client.session.claim(client.next_claim, claim.clone());
        client
            .claims
            .insert(client.next_claim, Known { claim, held: None, is_lost: false, set: None });
        client.next_claim
    }

    pub(crate) fn release(&mut self, client: usize, id: ClaimId) {
        self.clients[client].claims.remove(&id);
        self.clients[client].session.release(id);
    }

    pub(crate) fn kill(&mut self, client: usize, how: HangUp) {
        self.clients[client].is_dead = true;
        self.clients[client].claims.clear();
        self.hang_up(client, how);
    }

    /// The store sees the client's connection end so, whether or not the client has ended it.
    pub(crate) fn hang_up(&mut self, client: usize, how: HangUp) {
        if let Client { link: Some((peer, _)), is_cut_off: false, .. } = self.clients[client] {
            self.end(peer, how);
        }
    }

    pub(crate) fn stop_store(&mut self) {
        self.is_store_up = false;
        for peer in 0..self.network.peers.len() {
            self.network.close(peer, Departure::Disconnected, Budget::FULL);
        }
    }

    /// Its clock is `behind` that of the first store.
    pub(crate) fn start_store(&mut self, behind: Duration) {
        self.network.now += Duration::from_micros(1);
        let clock = self.config.clock + (self.now() - self.started) - behind;
        self.network.restart(Config { clock, is_first: false, ..self.config.clone() });
        self.is_store_up = true;
    }

    /// Lets the client do all that it can.
    pub(crate) fn step(&mut self, index: usize) {
        let (now, client) = (self.now(), &mut self.clients[index]);
        if client.is_dead || client.is_frozen {
            return;
        }
        if let Some((peer, _)) = client.link.as_ref().filter(|_| !client.is_cut_off) {
            let peer = &mut self.network.peers[*peer];
            let mut fields = Fields(&peer.received);
            for notice in &mut fields {
                assert!(notice.len() <= MAX_NOTICE_LEN);
                client.session.handle_input(decode(notice).unwrap(), now).unwrap();
            }
            let len = peer.received.len() - fields.0.len();
            peer.received.drain(..len);
            if peer.id.is_none() {
                client.link = None;
                client.session.disconnected();
            }
        }
        if client.session.next_timeout().is_some_and(|at| at <= now) {
            client.session.handle_timeout(now);
        }
        if client.session.wants_connection() && !client.is_cut_off && self.is_store_up {
            self.dial(index);
        }
        let client = &mut self.clients[index];
        if let Some((peer, unsent)) = &mut client.link {
            unsent.extend(client.session.poll_transmit(now).unwrap_or_default());
            if !client.is_cut_off {
                self.network.send(*peer, &std::mem::take(unsent));
            }
        }
        while let Some((id, event)) = client.session.poll_output() {
            client.claims.get_mut(&id).into_iter().for_each(|known| known.take(&event));
            client.events.push((id, event));
        }
    }

    /// Lets everything happen that can at this moment.
    pub(crate) fn settle(&mut self) {
        for _ in 0..3 {
            (0..self.clients.len()).for_each(|client| self.step(client));
            self.network.settle();
        }
        (0..self.clients.len()).for_each(|client| self.step(client));
    }

    pub(crate) fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.settle();
            self.network.advance_to(self.now() + TICK);
        }
        self.settle();
    }

    /// The values that a watcher has been shown, sorted.
    pub(crate) fn values(&self, client: usize, watch: ClaimId) -> Vec<&str> {
        let set = self.clients[client].claims[&watch].set.as_ref().expect("it has no set yet");
        let mut values: Vec<_> = set.values().map(|entry| entry.value.as_str()).collect();
        values.sort_unstable();
        values
    }

    pub(crate) fn peer_of(&self, client: usize) -> usize {
        self.clients[client].link.as_ref().expect("it has no connection").0
    }

    /// An earlier connection stays open at the store, where its last requests may yet arrive.
    fn dial(&mut self, index: usize) {
        let (peer, client) = (self.network.connect(Speaks::Native), &mut self.clients[index]);
        if let Some((earlier, unsent)) = client.link.replace((peer, Vec::new())) {
            self.network.send(earlier, &unsent);
        }
        // Each of these alone gives a proxy away.
        let (host, port) = if client.is_behind_proxy { [(2, 0), (1, 1)][peer % 2] } else { (1, 0) };
        let local = SocketAddr::from(([127, 0, 0, host], peer as u16));
        client.session.connected(local, port, self.network.now);
    }

    fn end(&mut self, peer: usize, how: HangUp) {
        if let Some(id) = self.network.peers[peer].id {
            self.network.store.note_hang_up(id, how);
            self.network.close(peer, Departure::Disconnected, Budget::SMALL);
        }
    }
}

impl Known {
    fn take(&mut self, event: &Event) {
        match event {
            Event::Held { fence, lease } => {
                assert!(!self.is_lost, "a lock that was lost is held again");
                assert!(self.held.is_none_or(|(earlier, _)| earlier == *fence));
                self.held = Some((*fence, *lease));
            }
            Event::Lost(_) => self.is_lost = true,
            Event::Changed(changes) => {
                let set = self.set.get_or_insert_default();
                for change in changes {
                    match change {
                        Change::Put(entry) => _ = set.insert(entry.id, Arc::clone(entry)),
                        Change::Remove(id) => assert!(set.remove(id).is_some()),
                    }
                }
                assert!(set.values().filter(|entry| entry.fence.is_some()).count() <= 1);
            }
            _ => {}
        }
    }
}

pub(crate) fn entry(value: impl ToString) -> ClaimKind {
    ClaimKind::Entry(value.to_string())
}

pub(crate) fn lock(value: impl ToString) -> ClaimKind {
    ClaimKind::Lock(value.to_string(), Standing::New)
}
