//! Histories of clients that use keys, queues and waits.

use std::collections::{BTreeSet, VecDeque};

use musterpoint_proto::server::{Budget, Config, StatusScan};
use musterpoint_proto::wire::Departure;

use crate::dice::Dice;
use crate::model::{Key, Model, Op};
use crate::network::Speaks::{self, Native, PyTorch};
use crate::network::{ALL, Network, bounded};

struct Client {
    speaks: Speaks,
    /// Sent, and not yet run by the store.
    pending: VecDeque<Op>,
}

struct History {
    network: Network,
    model: Model,
    clients: Vec<Client>,
    tags: u16,
    /// Whether values may outgrow a record and lists a turn, which makes a history slow.
    is_large: bool,
}

/// However requests are split, delayed and interleaved, every client gets the model's replies.
pub(crate) fn agrees_with_the_model(dice: &mut Dice<'_>) {
    let mut history = History::new(Config::default(), dice.one_in(40));
    for _ in 0..3 {
        history.connect(dice.pick(&[PyTorch, Native]));
    }
    for _ in 0..150 {
        let client = dice.below(history.clients.len());
        match dice.below(40) {
            0 => history.close(client),
            1 => _ = history.connect(dice.pick(&[PyTorch, Native])),
            2 => history.network.peers[client].is_deaf ^= true,
            3 => history.compare_status(),
            4..18 => {
                let op = history.random_op(client, dice);
                history.send(client, op);
            }
            _ => history.observe(client, |network| network.random_step(client, dice)),
        }
    }
    history.finish();
}

/// A write that is refused changes nothing, and the memory limit holds with unread replies too.
pub(crate) fn refuses_without_a_trace(dice: &mut Dice<'_>) {
    let is_large = dice.one_in(10);
    let max_memory = if is_large { 600_000 } else { 400 + dice.below(1500) };
    let mut history = History::new(Config { max_memory, ..Config::default() }, is_large);
    let writer = history.connect(Native);
    for _ in 0..60 {
        if dice.one_in(6) {
            let (reader, keys) = (history.connect(PyTorch), vec![random_key(dice); 2]);
            history.network.peers[reader].is_deaf = true;
            history.send(reader, dice.pick(&[Op::MultiGet(keys), Op::ListKeys]));
            history.observe(reader, |network| network.step(reader, ALL, Budget::new(400)));
        }
        let op = history.random_op(writer, dice);
        let can_be_refused = matches!(
            op,
            Op::Set(..)
                | Op::MultiSet(_)
                | Op::CompareSet(..)
                | Op::Append(..)
                | Op::Add(..)
                | Op::Push(..)
        );
        if matches!(op, Op::Wait(..) | Op::Barrier(..)) {
            continue;
        }
        history.network.send(writer, &op.encode());
        bounded(|| {
            history.network.drain(writer);
            history.network.finish_background();
            history.network.peers[writer].is_ready()
        });
        let received = &mut history.network.peers[writer].received;
        if can_be_refused && received == &[2, 1] {
            received.clear();
        } else {
            history.model.apply(writer, Native, &op);
            history.model.check(writer, received);
        }
        assert!(history.network.totals().memory_bytes <= max_memory);
    }
    history.finish();
}

impl History {
    fn new(config: Config, is_large: bool) -> Self {
        let (network, model) = (Network::new(config), Model::default());
        Self { network, model, clients: Vec::new(), tags: 0, is_large }
    }

    fn connect(&mut self, speaks: Speaks) -> usize {
        self.clients.push(Client { speaks, pending: VecDeque::new() });
        self.network.connect(speaks)
    }

    fn send(&mut self, client: usize, op: Op) {
        self.network.send(client, &op.encode());
        self.clients[client].pending.push_back(op);
    }

    /// A close that races unfinished work may go either way, so that is finished first.
    fn close(&mut self, client: usize) {
        self.network.finish_background();
        self.network.close(client, Departure::Disconnected, Budget::FULL);
        self.model.cancel(|wait| wait.client == client);
    }

    /// Runs `step`, applies the requests that it ran to the model, and checks the replies so far.
    fn observe(&mut self, client: usize, step: impl FnOnce(&mut Network)) {
        let before = self.network.totals().requests;
        step(&mut self.network);
        for _ in before..self.network.totals().requests {
            let Client { speaks, pending } = &mut self.clients[client];
            if !self.model.apply(client, *speaks, &pending.pop_front().unwrap()) {
                assert!(self.network.peers[client].close_reason.is_some(), "it was not closed");
                self.model.cancel(|wait| wait.client == client);
                self.model.replies.remove(&client);
                return self.network.peers[client].received.clear();
            }
        }
        let peer = &mut self.network.peers[client];
        self.model.check(client, &mut peer.received);
        // CANCEL_WAIT can take several turns, and nobody else is to come between them.
        if matches!(self.clients[client].pending.front(), Some(Op::CancelWait))
            && !peer.input.unread().is_empty()
        {
            peer.is_deaf = false;
            self.network.finish_background();
            self.full_turn(client);
        }
    }

    fn full_turn(&mut self, client: usize) {
        self.observe(client, |network| network.step(client, ALL, Budget::FULL));
    }

    fn compare_status(&mut self) {
        self.network.finish_background();
        let (status, model) = (self.network.scan(&mut StatusScan::local()), &self.model);
        let waiting: BTreeSet<_> = model.waits.iter().map(|wait| wait.client).collect();
        assert_eq!(
            (status.totals.keys, status.totals.queues, status.totals.waiting_clients),
            (model.values.len(), model.queues.len(), waiting.len()),
        );
        let shown = status.waits.iter().map(|wait| {
            assert_eq!(wait.absent, wait.keys.len());
            let keys: Vec<_> = wait.keys.iter().map(|key| key.as_bytes()).collect();
            (usize::from(wait.client.port()), keys)
        });
        let expected = model
            .waits
            .iter()
            .map(|wait| (wait.client, wait.unseen.iter().map(Vec::as_slice).collect()));
        let [mut shown, mut expected]: [Vec<_>; 2] = [shown.collect(), expected.collect()];
        shown.sort();
        expected.sort();
        assert_eq!(shown, expected);
    }

    /// Every reply arrives, and once all is deleted and all have gone, nothing is left.
    fn finish(mut self) {
        self.network.peers.iter_mut().for_each(|peer| peer.is_deaf = false);
        self.settle();
        self.compare_status();
        (0..self.clients.len()).for_each(|client| self.close(client));

        let last = self.connect(PyTorch);
        let deletes = self
            .model
            .values
            .keys()
            .flat_map(|key| [Op::Get(key.clone()), Op::Delete(key.clone())]);
        let pops = self
            .model
            .queues
            .iter()
            .flat_map(|(key, queue)| vec![Op::Pop(key.clone()); queue.len()]);
        deletes.chain(pops).collect::<Vec<_>>().into_iter().for_each(|op| self.send(last, op));
        self.settle();
        self.close(last);
        let totals = self.network.totals();
        assert_eq!((totals.memory_bytes, totals.keys, totals.queues, totals.clients), (0, 0, 0, 0));
    }

    fn settle(&mut self) {
        bounded(|| {
            (0..self.clients.len()).for_each(|client| self.full_turn(client));
            self.network.background(Budget::FULL);
            !self.network.is_idle()
        });
        for (client, peer) in
            self.network.peers.iter_mut().enumerate().filter(|(_, p)| p.id.is_some())
        {
            self.model.check(client, &mut peer.received);
            let is_owed =
                self.model.replies.get(&client).is_some_and(|replies| !replies.is_empty());
            assert!(self.clients[client].pending.is_empty() && !is_owed, "client {client} hangs");
            assert_eq!(peer.received, []);
        }
    }

    fn random_op(&mut self, client: usize, dice: &mut Dice<'_>) -> Op {
        let (speaks, key) = (self.clients[client].speaks, random_key(dice));
        self.tags += 1;
        let tag = (speaks == Native).then_some(self.tags);
        match dice.below(22) {
            0 | 1 => Op::Set(key, self.random_value(dice)),
            2 => {
                let stored = self.model.values.get(&key).cloned().filter(|_| dice.one_in(2));
                let expected = stored.unwrap_or_else(|| self.random_value(dice));
                Op::CompareSet(key, expected, self.random_value(dice))
            }
            3 => Op::Get(key),
            4 => Op::Add(key, dice.pick(&[0, 1, -5, i64::MAX])),
            5 => Op::Check(self.random_keys(dice, 6000)),
            6 | 7 => Op::Wait(self.random_keys(dice, 6000), tag),
            8 => Op::NumKeys,
            9..=11 => Op::Delete(key),
            12 => Op::Append(key, self.random_value(dice)),
            13 if dice.one_in(8) => {
                Op::MultiGet(vec![b"a".to_vec(); if self.is_large { 2 } else { 250 }])
            }
            13 => Op::MultiGet(self.random_keys(dice, 12)),
            // The verdict on a long write may follow the waits that it ends, which a tag would show.
            14 => {
                let keys = self.random_keys(dice, if speaks == Native { 3 } else { 6000 });
                let value = if keys.len() > 3 { b"7".into() } else { self.random_value(dice) };
                Op::MultiSet(keys.into_iter().map(|key| (key, value.clone())).collect())
            }
            15 if speaks == Native => {
                Op::CancelTag(self.tags.saturating_sub(1 + dice.below(12) as u16))
            }
            15 => Op::CancelWait,
            16 => Op::Push(key, self.random_value(dice)),
            17 => Op::Pop(key),
            18 => Op::QueueLen(key),
            19 if speaks == Native => Op::ListPrefix(key[..dice.below(key.len() + 1)].into()),
            19 => Op::ListKeys,
            _ => Op::Barrier(key, dice.below(4) as i64, tag),
        }
    }

    fn random_keys(&self, dice: &mut Dice<'_>, long: usize) -> Vec<Key> {
        let few: Vec<_> = (0..dice.below(4)).map(|_| random_key(dice)).collect();
        let count = if self.is_large && dice.one_in(3) { long } else { few.len() };
        few.into_iter().cycle().take(count).collect()
    }

    fn random_value(&self, dice: &mut Dice<'_>) -> Vec<u8> {
        if self.is_large && dice.one_in(2) {
            let len = dice.pick(&[50_000, 128 << 10, (128 << 10) + 1, 300_000]);
            return [vec![dice.pick(b" xy"); len - 1], vec![dice.pick(b"4z")]].concat();
        }
        dice.pick(&[
            "",
            "7",
            " -12",
            "+3x",
            "9223372036854775808",
            "abc",
            "some more text than that",
        ])
        .into()
    }
}

fn random_key(dice: &mut Dice<'_>) -> Key {
    dice.pick(&["", "a", "b", "c", "long-key"]).into()
}
