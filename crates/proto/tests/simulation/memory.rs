//! What the store counts against its memory limit, and how it gets memory back.

use std::time::Duration;

use musterpoint_proto::server::StatusScan;

use crate::dice::Dice;
use crate::model::{Key, Op, field};
use crate::network::Speaks::{Native, PyTorch};
use crate::network::{Network, network};

const FULL: [u8; 2] = [2, 1];

/// A write goes in if the limit is what the store then counts, and not if it is one byte less.
pub(crate) fn limit_is_exact(dice: &mut Dice<'_>) {
    let writes: Vec<_> = (0..1 + dice.below(4))
        .map(|_| {
            let (key, value) = (b"key".to_vec(), vec![b'1'; dice.pick(&[1, 90, 70_000, 140_000])]);
            match dice.below(7) {
                0 => Op::Add(key, 100),
                1 => Op::Push(key, value),
                2 | 3 => Op::Set(key, value),
                _ => Op::Append(key, value),
            }
        })
        .collect();
    // The memory after each write, and the reply to the last.
    let run = |limit| {
        let (mut network, mut reply) = (network(limit), Vec::new());
        let peer = network.connect(Native);
        let apply = |write: &Op| {
            reply = network.ask(peer, &write.encode());
            network.totals().memory_bytes
        };
        (Vec::from_iter(writes.iter().map(apply)), reply)
    };
    let (used, reply) = run(usize::MAX);
    let (&last, earlier) = used.split_last().unwrap();
    assert_eq!(run(*used.iter().max().unwrap()), (used.clone(), reply));
    if earlier.iter().all(|&before| before < last) {
        assert_eq!(run(last - 1).1, FULL);
    }
}

#[test]
fn overwriting_frees_nothing_that_an_unread_reply_holds() {
    let (key, limit) = (b"key".to_vec(), 500_000);
    let set = |byte| Op::Set(key.clone(), vec![byte; 300_000]).encode();
    for is_appended_to in [false, true] {
        let mut network = network(limit);
        let [writer, reader] = [Native, PyTorch].map(|speaks| network.connect(speaks));
        network.ask(writer, &set(1));
        network.peers[reader].is_deaf = true;
        network.ask(reader, &Op::Get(key.clone()).encode());
        if is_appended_to {
            // The key then has a new record, which shares the old one's bytes.
            network.ask(writer, &Op::Append(key.clone(), vec![1]).encode());
        }
        assert_eq!(network.ask(writer, &set(2)), FULL);

        network.peers[reader].is_deaf = false;
        assert!(network.ask(reader, &[]) == field(&[1; 300_000]));
        assert_ne!(network.ask(writer, &set(2)), FULL);
        assert!(network.totals().memory_bytes <= limit);
    }
}

/// The work of `request` and of all that it leaves to the background.
fn work_of(network: &mut Network, peer: usize, request: &[u8]) -> usize {
    network.total_work = 0;
    network.ask(peer, request);
    network.total_work
}

fn long_key(index: u16) -> Key {
    index.to_le_bytes().repeat(2000)
}

#[test]
fn values_and_waits_survive_compaction() {
    let set = |index| Op::Set(long_key(index), index.to_le_bytes().into());
    let wait = |index| Op::Wait(vec![long_key(index)], Some(index));
    let delete = |index| Op::Delete(long_key(index));
    let (keep, drop): (Vec<_>, Vec<_>) = (0..2000).partition(|index| index % 8 == 0);
    let all = |indexes: &[u16], op: &dyn Fn(u16) -> Op| -> Vec<u8> {
        indexes.iter().map(|&index| op(index).encode()).collect::<Vec<_>>().concat()
    };
    for are_waits in [false, true] {
        let (add, remove): (&dyn Fn(u16) -> Op, &dyn Fn(u16) -> Op) =
            if are_waits { (&wait, &Op::CancelTag) } else { (&set, &delete) };
        let mut network = network(16 << 20);
        let [peer, other] = [Native; 2].map(|speaks| network.connect(speaks));
        network.ask(peer, &all(&Vec::from_iter(0..2000), add));
        // The first third leaves too few holes to be worth moving anything.
        let (first, rest) = drop.split_at(500);
        let [before, during] =
            [first, rest].map(|part| work_of(&mut network, peer, &all(part, remove)) / part.len());
        assert!(during > before + 500, "{before} and {during} for each");

        if are_waits {
            assert_eq!(network.scan(&mut StatusScan::local()).waits.len(), keep.len());
            network.ask(other, &all(&keep, &set));
            assert_eq!(network.ask(peer, &[]).len(), 4 * keep.len());
        }
        let values: Vec<_> = keep.iter().map(|index| field(&index.to_le_bytes())).collect();
        assert_eq!(network.ask(peer, &all(&keep, &|i| Op::Get(long_key(i)))), values.concat());
    }
}

#[test]
fn freed_buffers_go_after_a_second_and_take_no_key_with_them() {
    let mut network = network(1 << 30);
    let peer = network.connect(PyTorch);
    for value in [vec![7; 1 << 20], vec![7; 1 << 20], vec![8]] {
        network.ask(peer, &Op::Set(b"k".into(), value).encode());
    }
    assert_eq!(network.store.next_timeout(), Some(network.now + Duration::from_secs(1)));
    for _ in 0..2 {
        network.advance_to(network.now + Duration::from_secs(1));
        network.settle();
    }
    assert_eq!(network.store.next_timeout(), None);
    assert_eq!(network.ask(peer, &Op::Get(b"k".into()).encode()), field(&[8]));
}
