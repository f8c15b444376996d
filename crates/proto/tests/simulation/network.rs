//! A driver for the store whose sockets are byte queues and whose clock is a variable.
//!
//! Like the real one, it gives a connection a turn only when it has a reason to, so a lost wake-up
//! shows as a reply that never comes.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::BufMut;
use musterpoint_proto::server::*;
use musterpoint_proto::status::{Status, Totals};
use musterpoint_proto::wire::Departure;
use musterpoint_proto::wire::VERSION;
use musterpoint_util::RecvBuffer;

use crate::dice::Dice;

pub(crate) const ALL: usize = usize::MAX;

pub(crate) struct Network {
    pub(crate) store: Store,
    pub(crate) now: Instant,
    pub(crate) peers: Vec<Peer>,
    /// The most work that any one call of the store has done.
    pub(crate) longest_step: usize,
    pub(crate) total_work: usize,
    pub(crate) resets: usize,
    /// By connection, the index of its peer.
    owners: Vec<usize>,
    tokens: u64,
}

pub(crate) struct Peer {
    /// `None` once it is closed.
    pub(crate) id: Option<ConnectionId>,
    /// What the client has sent and the server has not read.
    pub(crate) sent: VecDeque<u8>,
    pub(crate) received: Vec<u8>,
    /// Whether the client has stopped reading.
    pub(crate) is_deaf: bool,
    pub(crate) close_reason: Option<CloseReason>,
    pub(crate) input: RecvBuffer,
    pub(crate) output: Output,
    stop: Stop,
    is_woken: bool,
}

impl Peer {
    pub(crate) fn is_ready(&self) -> bool {
        self.id.is_some()
            && (self.is_woken
                || match self.stop {
                    _ if !self.output.is_empty() => !self.is_deaf,
                    Stop::NeedsInput(_) => !self.sent.is_empty(),
                    Stop::Again | Stop::OutOfBudget => true,
                    Stop::Blocked => false,
                })
    }
}

impl Network {
    pub(crate) fn new(config: Config) -> Self {
        let now = Instant::now();
        let (store, peers, owners) = (Store::new(config, now), Vec::new(), Vec::new());
        Self { store, now, peers, longest_step: 0, total_work: 0, resets: 0, owners, tokens: 0 }
    }

    /// Puts a new store in the place of one whose connections have all been closed.
    pub(crate) fn restart(&mut self, config: Config) {
        self.store = Store::new(config, self.now);
    }

    /// Connects a client. A native one says HELLO, and the reply is discarded.
    pub(crate) fn connect(&mut self, speaks: Speaks) -> usize {
        let index = self.peers.len();
        let id = self.store.open(([127, 0, 0, 1], index as u16).into(), None);
        self.owners.resize(self.owners.len().max(id.index() + 1), 0);
        self.owners[id.index()] = index;
        self.peers.push(Peer {
            id: Some(id),
            sent: VecDeque::new(),
            received: Vec::new(),
            is_deaf: false,
            close_reason: None,
            input: RecvBuffer::default(),
            output: Output::default(),
            stop: Stop::NeedsInput(1),
            is_woken: false,
        });
        if speaks == Speaks::Native {
            self.send(index, &[&[128][..], &VERSION.to_le_bytes()].concat());
            self.drain(index);
            self.peers[index].received.clear();
        }
        index
    }

    pub(crate) fn send(&mut self, peer: usize, bytes: &[u8]) {
        self.peers[peer].sent.extend(bytes);
    }

    /// Sends `request`, lets everything happen that can, and gives what has been received.
    pub(crate) fn ask(&mut self, peer: usize, request: &[u8]) -> Vec<u8> {
        self.send(peer, request);
        self.settle();
        std::mem::take(&mut self.peers[peer].received)
    }

    pub(crate) fn close(&mut self, peer: usize, how: Departure, mut budget: Budget) {
        let peer = &mut self.peers[peer];
        (peer.input, peer.output) = Default::default();
        if let Some(id) = peer.id.take() {
            self.store.close(id, how, &mut budget, self.now);
            self.finish_step(budget);
        }
    }

    /// Moves up to `most` bytes in either direction, and gives the connection a turn if it can have one.
    pub(crate) fn step(&mut self, index: usize, most: usize, mut budget: Budget) {
        let peer = &mut self.peers[index];
        let Some(id) = peer.id.filter(|_| peer.is_ready()) else { return };
        peer.is_woken = false;
        let mut result = Ok(());
        if peer.output.is_empty() {
            if let (Stop::NeedsInput(needed), false) = (peer.stop, peer.sent.is_empty()) {
                let (mut room, (front, _)) =
                    (peer.input.room(needed).unwrap(), peer.sent.as_slices());
                let len = most.min(room.remaining_mut()).min(front.len());
                room.put_slice(&front[..len]);
                peer.input.record_read(len);
                peer.sent.drain(..len);
            }
            let new_token = &mut || {
                self.tokens += 1;
                [self.tokens, 0]
            };
            let mut turn =
                Turn::new(&mut peer.input, &mut peer.output, &mut budget, self.now, new_token);
            result = self.store.handle_input(id, &mut turn).map(|stop| peer.stop = stop);
            if let Some(mut spare) = turn.spare_buffer {
                spare.extend_from_slice(peer.input.unread());
                peer.input = RecvBuffer::from_vec(spare);
            }
        }

        let mut room = if peer.is_deaf {
            0
        } else if result.is_ok() {
            most
        } else {
            ALL
        };
        let before = peer.received.len();
        for part in peer.output.pending() {
            let part = &part[..part.len().min(room)];
            peer.received.extend_from_slice(part);
            room -= part.len();
        }
        peer.output.advance(peer.received.len() - before);
        if !peer.output.is_empty() {
            result = result.and_then(|()| self.store.handle_unsent(id, peer.output.cost()));
            // The real driver takes a turn once the rest has been written.
            peer.stop = Stop::Again;
        }
        self.finish_step(budget);
        if let Err(reason) = result {
            self.peers[index].close_reason = Some(reason);
            self.close(index, Departure::Disconnected, Budget::FULL);
        }
    }

    pub(crate) fn background(&mut self, mut budget: Budget) {
        self.store.run_background(&mut budget, self.now);
        self.finish_step(budget);
    }

    /// Takes one step of `peer` or of the background, with bytes and budget as the dice fall.
    pub(crate) fn random_step(&mut self, peer: usize, dice: &mut Dice<'_>) {
        let budget = dice.pick(&[Budget::new(30), Budget::new(400), Budget::SMALL, Budget::FULL]);
        if dice.one_in(5) {
            self.background(budget);
        } else {
            self.step(peer, dice.pick(&[1, 3, 17, 300, 70_000, ALL]), budget);
        }
    }

    pub(crate) fn drain(&mut self, peer: usize) {
        while self.peers[peer].is_ready() {
            self.step(peer, ALL, Budget::FULL);
        }
    }

    pub(crate) fn finish_background(&mut self) {
        bounded(|| {
            let has_work = self.store.has_background_work();
            has_work.then(|| self.background(Budget::FULL)).is_some()
        });
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.store.has_background_work() && !self.peers.iter().any(Peer::is_ready)
    }

    /// Gives everyone turns until nothing more happens.
    pub(crate) fn settle(&mut self) {
        bounded(|| {
            (0..self.peers.len()).for_each(|peer| self.step(peer, ALL, Budget::FULL));
            self.background(Budget::FULL);
            !self.is_idle()
        });
    }

    /// Moves the clock on, and fires the store's timer if that is due.
    pub(crate) fn advance_to(&mut self, now: Instant) {
        self.now = self.now.max(now);
        if self.store.next_timeout().is_some_and(|at| at <= self.now) {
            self.store.handle_timeout(self.now);
            self.finish_step(Budget::FULL);
        }
    }

    pub(crate) fn totals(&self) -> Totals {
        self.store.totals(self.now)
    }

    pub(crate) fn scan(&mut self, scan: &mut StatusScan) -> Status {
        let mut status = self.store.empty_status(self.now);
        bounded(|| {
            let mut budget = Budget::FULL;
            let is_complete = self.store.run_scan(scan, &mut status, &mut budget, self.now);
            self.finish_step(budget);
            !is_complete
        });
        status
    }

    fn finish_step(&mut self, budget: Budget) {
        self.longest_step = self.longest_step.max(budget.spent());
        self.total_work += budget.spent();
        while let Some(event) = self.store.poll_output() {
            match event {
                StoreAction::Wake(id) => self.peers[self.owners[id.index()]].is_woken = true,
                StoreAction::Released(id) => self.store.send_releases(id, |bytes| {
                    let peer = &mut self.peers[self.owners[id.index()]];
                    assert!(peer.output.is_empty(), "this would overtake a reply");
                    // A socket may take less than all.
                    let len = if peer.is_deaf { 0 } else { bytes.len().min(6) };
                    peer.received.extend(&bytes[..len]);
                    len
                }),
                StoreAction::Reset => self.resets += 1,
            }
        }
    }
}

pub(crate) fn network(max_memory: usize) -> Network {
    Network::new(Config { max_memory, ..Config::default() })
}

/// Repeats `step` while it gives `true`, and turns a livelock into a failure.
pub(crate) fn bounded(mut step: impl FnMut() -> bool) {
    assert!((0..100_000).any(|_| !step()), "it never comes to rest");
}

/// Which operations a client may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Speaks {
    PyTorch,
    Native,
}
