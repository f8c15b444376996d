//! Requests that could stall the store or exhaust its memory. Work is counted, not timed.

use std::time::Duration;

use musterpoint_proto::server::{Budget, CloseReason, Config, StatusScan};
use musterpoint_proto::wire::Departure;

use crate::model::{Key, Op, field, int};
use crate::network::Speaks::{Native, PyTorch};
use crate::network::{ALL, Network, bounded, network};

/// A step that began within its budget may overrun by one request that cannot be split.
const MAX_STEP: usize = 1_200_000;
const PING: &[u8] = b"\x0dping";
const SECOND: Duration = Duration::from_secs(1);

fn keys(count: usize) -> Vec<Key> {
    (0..count).map(|index| index.to_string().into()).collect()
}

fn set_all(keys: &[Key], value: &[u8]) -> Vec<u8> {
    Op::MultiSet(keys.iter().map(|key| (key.clone(), value.to_vec())).collect()).encode()
}

fn each(keys: &[Key], op: impl Fn(Key) -> Op) -> Vec<u8> {
    keys.iter().map(|key| op(key.clone()).encode()).collect::<Vec<_>>().concat()
}

#[test]
fn a_long_request_is_applied_at_one_moment_and_holds_up_no_ping() {
    let (mut network, keys) = (network(1 << 30), keys(30_000));
    let [writer, reader, pinger] = [PyTorch; 3].map(|speaks| network.connect(speaks));
    network.send(writer, &set_all(&keys, b"v"));
    network.drain(writer);
    bounded(|| {
        network.background(Budget::FULL);
        network.totals().keys == 0
    });
    assert!(network.totals().keys < keys.len());

    for (peer, request) in [(pinger, PING), (reader, &Op::NumKeys.encode())] {
        network.send(peer, request);
        network.drain(peer);
    }
    assert_eq!(
        (&network.peers[pinger].received[..], network.peers[reader].received.len()),
        (&PING[1..], 0)
    );
    network.close(writer, Departure::Disconnected, Budget::SMALL);
    assert_eq!(network.ask(reader, &[]), int(keys.len()));
    assert!(
        network.ask(reader, &Op::MultiGet(keys.clone()).encode()) == field(b"v").repeat(keys.len())
    );
    assert!(network.longest_step < MAX_STEP, "{}", network.longest_step);
}

#[test]
fn a_long_request_whose_client_goes_leaves_nothing() {
    let (mut network, stored, absent) = (network(1 << 30), keys(20_000), keys(40_000));
    let owner = network.connect(PyTorch);
    network.ask(owner, &set_all(&stored, b"v"));
    let before = network.totals().memory_bytes;
    let requests =
        [Op::Wait(absent.clone(), None), Op::MultiGet(stored.clone()), Op::Check(stored.clone())];
    for (request, steps) in
        requests.iter().map(Op::encode).zip([6, 2, 2]).chain([(set_all(&absent, b"w"), 1)])
    {
        let peer = network.connect(PyTorch);
        network.send(peer, &request);
        network.drain(peer);
        (0..steps).for_each(|_| network.background(Budget::FULL));
        assert!(
            network.store.has_background_work()
                && network.scan(&mut StatusScan::local()).waits.is_empty()
        );
        network.close(peer, Departure::Disconnected, Budget::SMALL);
        network.settle();
        assert_eq!(network.totals().memory_bytes, before);
    }
    network.ask(owner, &each(&stored, Op::Delete));
    assert_eq!(network.totals().memory_bytes, 0);
}

#[test]
fn adding_to_a_long_run_of_spaces_does_not_scan_it_again() {
    let mut network = network(1 << 30);
    let peer = network.connect(Native);
    network.ask(peer, &Op::Set(b"k".into(), vec![b' '; 8 << 20]).encode());
    network.total_work = 0;
    assert_eq!(
        network.ask(peer, &Op::Add(b"k".into(), 1).encode().repeat(200)),
        [2, 2].repeat(200)
    );
    assert!(network.total_work < 200 * 1000);
}

#[test]
fn small_appends_take_linear_work_and_stop_at_the_limit() {
    let mut network = network(1 << 20);
    let peer = network.connect(Native);
    let replies = network.ask(peer, &Op::Append(b"k".into(), vec![7; 100]).encode().repeat(11_000));
    let applied = replies.iter().take_while(|&&verdict| verdict == 0).count();
    assert!((10_400..10_486).contains(&applied) && replies.ends_with(&[2, 1]));
    assert!(network.total_work < 11_000 * 1000, "{}", network.total_work);
    assert!(network.ask(peer, &Op::Get(b"k".into()).encode()) == field(&vec![7; 100 * applied]));
}

#[test]
fn unread_listings_take_no_memory_and_show_their_own_moment() {
    let (mut network, keys) = (network(1 << 30), keys(30_000));
    let owner = network.connect(PyTorch);
    network.ask(owner, &set_all(&keys, &[7; 100]));
    let stored = network.totals().memory_bytes;
    let listers = [PyTorch; 3].map(|speaks| network.connect(speaks));
    for lister in listers {
        network.peers[lister].is_deaf = true;
        network.ask(lister, &Op::ListKeys.encode());
        assert!(network.peers[lister].output.pending()[0].len() < 129 << 10);
    }
    assert_eq!(network.totals().memory_bytes, stored);

    network
        .ask(owner, &[each(&keys, Op::Delete), Op::Set(b"new".into(), vec![]).encode()].concat());
    assert!(
        (stored / 3..stored * 2 / 3).contains(&network.totals().memory_bytes),
        "keys without values"
    );
    network.close(listers[0], Departure::Disconnected, Budget::SMALL);
    let listing: Vec<_> =
        [int(keys.len())].into_iter().chain(keys.iter().map(|key| field(key))).collect();
    for lister in &listers[1..] {
        network.peers[*lister].is_deaf = false;
        assert!(network.ask(*lister, &[]) == listing.concat());
    }
    assert!(network.totals().memory_bytes < 200 && network.longest_step < MAX_STEP);
}

fn listing_of(keys: &[Vec<u8>], prefix: &[u8]) -> Vec<u8> {
    let mut wanted = Vec::from_iter(keys.iter().filter(|key| key.starts_with(prefix)));
    wanted.sort();
    [int(wanted.len())].into_iter().chain(wanted.iter().map(|key| field(key))).flatten().collect()
}

#[test]
fn listing_a_prefix_costs_as_much_as_its_answer_while_keys_come_and_go() {
    let (mut network, mut random) = (network(1 << 30), fastrand::Rng::with_seed(1));
    let mut keys = Vec::from_iter((0..30_000).map(|n| format!("{n:05}").into_bytes()));
    random.shuffle(&mut keys);
    let (peer, (early, late)) = (network.connect(Native), keys.split_at(20_000));
    network.ask(peer, &set_all(early, b"v"));
    assert_eq!(network.ask(peer, &Op::ListPrefix(b"none".into()).encode()), int(0));
    network.finish_background();
    network.ask(peer, &[set_all(late, b"v"), each(&keys[..15_000], Op::Delete)].concat());

    for prefix in ["0000", "1234", "29999", "3", "/"].map(str::as_bytes) {
        let before = network.total_work;
        let reply = network.ask(peer, &Op::ListPrefix(prefix.into()).encode());
        assert_eq!(reply, listing_of(&keys[15_000..], prefix));
        assert!(network.total_work - before < 10_000, "{}", network.total_work - before);
    }
    assert!(network.longest_step < MAX_STEP);
}

#[test]
fn an_unread_listing_of_a_prefix_shows_its_own_moment() {
    let (mut network, keys) =
        (network(1 << 30), Vec::from_iter((0..30_000).map(|n| format!("k{n}").into_bytes())));
    let [owner, lister] = [PyTorch, Native].map(|speaks| network.connect(speaks));
    network.ask(lister, &Op::ListPrefix(b"k".into()).encode());
    network.finish_background();
    network.ask(owner, &set_all(&keys, b"v"));
    network.peers[lister].is_deaf = true;
    network.ask(lister, &Op::ListPrefix(b"k".into()).encode());

    let newcomers = Vec::from_iter(keys.iter().step_by(2).map(|key| [key, &b"0"[..]].concat()));
    network.ask(owner, &[each(&keys, Op::Delete), set_all(&newcomers, b"v")].concat());
    network.peers[lister].is_deaf = false;
    assert!(network.ask(lister, &[]) == listing_of(&keys, b"k"));
    network.finish_background();
    assert!(
        network.ask(lister, &Op::ListPrefix(b"k".into()).encode()) == listing_of(&newcomers, b"k")
    );
}

#[test]
fn crowds_of_waits_are_released_and_cancelled_a_budget_at_a_time() {
    let mut network = network(1 << 30);
    let waits: Vec<_> =
        (0..40_000).map(|tag| Op::Wait(vec![b"k".into()], Some(tag)).encode()).collect();
    let [staying, leaving, cancelling, writer] = [Native; 4].map(|speaks| network.connect(speaks));
    for peer in [staying, leaving, cancelling] {
        assert_eq!(network.ask(peer, &waits.concat()), []);
    }
    network.close(leaving, Departure::Disconnected, Budget::SMALL);
    assert_eq!(network.ask(cancelling, &Op::CancelWait.encode()).len(), 4 * 40_000 + 1);
    assert_eq!((network.totals().waiting_clients, network.totals().clients), (1, 2));
    let status = network.scan(&mut StatusScan::local());
    assert_eq!(status.waits.len() + status.unlisted_waits, 40_000);
    assert!(network.totals().memory_bytes < 2 * 40_000 * 200, "cancelled waits are still kept");

    network.ask(
        writer,
        &[Op::Set(b"k".into(), vec![]), Op::Delete(b"k".into())].map(|op| op.encode()).concat(),
    );
    assert_eq!(
        (network.peers[staying].received.len(), network.totals().memory_bytes),
        (4 * 40_000, 0)
    );
    assert!(network.longest_step < MAX_STEP, "{}", network.longest_step);
}

#[test]
fn a_wait_too_many_or_too_large_is_refused() {
    let mut network = network(300_000);
    let (peer, wait) = (network.connect(Native), Op::Wait(vec![b"k".into()], None).encode());
    assert_eq!(network.ask(peer, &Op::Wait(keys(20_000), Some(1)).encode()), [1, 0, 2, 1]);
    assert_eq!(network.totals().memory_bytes, 0);
    let tagged = Op::Wait(vec![b"k".into()], Some(1)).encode();
    assert_eq!(network.ask(peer, &[&tagged[..], &wait.repeat(1024)].concat()), []);
    assert_eq!(network.ask(peer, &wait), [2, 3]);
}

#[test]
fn a_status_report_is_bounded_and_shared() {
    let mut network = network(16 << 20);
    let waiter = network.connect(Native);
    let long_key = |tag: u16| [&tag.to_le_bytes()[..], &[1; 300]].concat();
    let waits: Vec<_> =
        (0..4000).map(|tag| Op::Wait(vec![long_key(tag)], Some(tag)).encode()).collect();
    network.ask(waiter, &waits.concat());

    let [first, gone, second] = [Native; 3].map(|speaks| network.connect(speaks));
    [first, gone, second].into_iter().for_each(|peer| assert_eq!(network.ask(peer, &[129]), []));
    network.close(gone, Departure::Disconnected, Budget::SMALL);
    let mut scan = network.store.begin_scan();
    let late = network.connect(Native);
    network.ask(late, &[129]);
    let status = network.scan(&mut scan);
    let shown: usize = status.waits.iter().map(|wait| wait.keys[0].len()).sum();
    assert!((512 << 10..1 << 20).contains(&shown) && status.waits[0].keys[0].ends_with('…'));
    assert_eq!(status.waits.len() + status.unlisted_waits, 4000);

    network.peers[first].is_deaf = true;
    network.store.finish_scan(scan, vec![b' '; 2 << 20]);
    assert_eq!([second, late].map(|peer| network.ask(peer, &[]).len()), [8 + (2 << 20), 0]);
    // While that report is unread, the next gets little room.
    assert!(network.store.wants_scan());
    let mut scan = network.store.begin_scan();
    assert!((1..40).contains(&network.scan(&mut scan).waits.len()));
    assert!(!network.store.wants_scan() && network.longest_step < MAX_STEP);
}

#[test]
fn large_requests_wait_their_turn_and_a_stalled_one_is_closed() {
    let (mut network, len) = (network(20 << 20), 1 << 20);
    let request = Op::Set(b"k".into(), vec![7; len]).encode();
    let (start, end) = request.split_at(len);
    let peers = [Native; 8].map(|speaks| network.connect(speaks));
    peers.into_iter().for_each(|peer| _ = network.ask(peer, start));
    // Two fit an eighth of the limit, and one more may go over it.
    let is_read = |network: &Network| peers.map(|peer| network.peers[peer].sent.is_empty());
    assert_eq!(is_read(&network), [true, true, true, false, false, false, false, false]);

    assert_eq!(network.ask(peers[2], end), [0]);
    network.close(peers[4], Departure::Disconnected, Budget::SMALL);
    assert_eq!(is_read(&network), [true, true, true, true, false, false, false, false]);
    peers[5..].iter().for_each(|&peer| network.send(peer, end));
    network.advance_to(network.now + 9 * SECOND);
    network.settle();
    assert!(network.peers.iter().all(|peer| peer.close_reason.is_none()));

    network.advance_to(network.now + SECOND);
    network.settle();
    let stalled = peers.map(|peer| network.peers[peer].close_reason == Some(CloseReason::Stalled));
    assert_eq!(stalled, [true, true, false, true, false, false, false, false]);
    peers[5..].iter().for_each(|&peer| assert_eq!(network.ask(peer, &[]), [0]));
    network.advance_to(network.now + 2 * SECOND);
    network.settle();
    network.advance_to(network.now + 2 * SECOND);
    assert_eq!(network.store.next_timeout(), None);
}

#[test]
fn a_finished_request_gives_its_room_back() {
    let (mut network, len) = (network(20 << 20), 1 << 20);
    let request = Op::Set(b"k".into(), vec![7; len]).encode();
    let peers = [Native; 3].map(|speaks| network.connect(speaks));
    for _ in 0..3 {
        peers.into_iter().for_each(|peer| _ = network.ask(peer, &request[..len]));
        assert!(network.peers.iter().all(|peer| peer.sent.is_empty()));
        assert_eq!(peers.map(|peer| network.ask(peer, &request[len..])), [[0]; 3]);
    }
}

#[test]
fn copying_counts_as_work_and_needs_a_full_turn() {
    let mut network = network(1 << 30);
    let peer = network.connect(Native);
    network.ask(peer, &Op::Set(b"k".into(), vec![7; 4000]).encode());
    network.send(peer, &Op::Get(b"k".into()).encode().repeat(100));
    network.step(peer, ALL, Budget::SMALL);
    assert!((1..=25).contains(&(network.peers[peer].received.len() / 4008)));

    let mut budget = Budget::FULL;
    budget.spend_on_bytes(4000);
    assert!(budget.was_small());
    budget.spend_on_bytes(1 << 20);
    assert!(!budget.was_small() && !budget.is_spent());
}

#[test]
fn a_slow_sender_keeps_its_room() {
    let mut network = network(1 << 20);
    let request = Op::Set(b"k".into(), vec![7; 900_000]).encode();
    let [slow, queued] = [Native; 2].map(|speaks| network.connect(speaks));
    network.ask(slow, &request[..100]);
    network.ask(queued, &request);
    for piece in request[100..].chunks(70_000) {
        assert_eq!(network.peers[queued].received, []);
        network.advance_to(network.now + 6 * SECOND);
        network.send(slow, piece);
        network.settle();
    }
    assert_eq!([slow, queued].map(|peer| network.ask(peer, &[])), [[0], [0]]);
}

#[test]
fn lists_of_unknown_length_do_not_wait_for_each_other() {
    let mut network = network(8 << 20);
    let request = Op::Check(vec![vec![7; 4000]; 500]).encode();
    let peers = [PyTorch; 6].map(|speaks| network.connect(speaks));
    peers.into_iter().for_each(|peer| network.send(peer, &request));
    network.settle();
    assert!(network.peers.iter().all(|peer| peer.received == [1]));
}

#[test]
fn whoever_takes_the_buffers_past_their_limit_is_closed() {
    let mut network = Network::new(Config { max_buffered: 1000, ..Config::default() });
    let request = Op::Set(b"k".into(), vec![7; 900]).encode();
    let [first, second, third, deaf] = [PyTorch; 4].map(|speaks| network.connect(speaks));
    [first, second].into_iter().for_each(|peer| _ = network.ask(peer, &request[..600]));
    network.ask(first, &request[600..]);
    network.ask(third, &request[..600]);
    network.peers[deaf].is_deaf = true;
    network.ask(deaf, &Op::Get(b"k".into()).encode());
    let closed = Some(CloseReason::TooMuchBuffered(1000));
    assert!(network.peers.iter().map(|peer| peer.close_reason).eq([None, closed, None, closed]));
}

#[test]
fn a_repeated_multi_get_is_answered_from_one_copy() {
    let (mut network, keys) = (network(1 << 30), keys(1000));
    let (peer, request) = (network.connect(PyTorch), Op::MultiGet(keys.clone()).encode());
    for value in [[1; 50], [2; 50]] {
        network.ask(peer, &set_all(&keys, &value));
        let work = [(); 3].map(|()| {
            network.total_work = 0;
            assert!(network.ask(peer, &request) == field(&value).repeat(1000));
            network.total_work
        });
        assert!(work[2] < work[0] / 10, "{work:?}");
    }
}

#[test]
fn the_store_resets_once_its_last_client_has_been_gone_for_the_delay() {
    let mut network = Network::new(Config { reset_after: Some(SECOND), ..Config::default() });
    let observer = network.connect(Native);
    for (idle, keys) in [(SECOND / 2, 1), (SECOND / 2, 1), (SECOND, 0)] {
        let peer = network.connect(PyTorch);
        network.ask(peer, &Op::Set(b"k".into(), vec![7; 300_000]).encode());
        assert_eq!(network.store.next_timeout().filter(|_| keys == 0 && network.resets > 0), None);
        network.close(peer, Departure::Disconnected, Budget::SMALL);
        network.ask(observer, &Op::Check(vec![b"musterpoint/extensions".into()]).encode());
        network.advance_to(network.now + idle);
        assert_eq!((network.totals().keys, network.resets), (keys, 1 - keys));
    }
    assert_eq!(network.totals().memory_bytes, 0);
}
