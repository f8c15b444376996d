//! Discovery and locks, one rule at a time.

use std::time::Duration;

use musterpoint_proto::registry::message::*;
use musterpoint_proto::registry::{Event, HangUp, Loss};
use musterpoint_proto::server::{Budget, CloseReason, StatusScan};
use musterpoint_proto::wire::ProtocolViolation;

use crate::network::Speaks;
use crate::registry_world::*;

fn world(clients: usize) -> World {
    let mut world = World::new(1 << 30);
    (0..clients).for_each(|_| _ = world.add_client(SILENCE));
    world
}

/// Each client asks for the lock in turn, as its first claim.
fn queue(clients: usize) -> World {
    let mut world = world(clients);
    for client in 0..clients {
        world.claim(client, "lock", lock(client));
        world.settle();
    }
    world
}

fn holder(world: &World) -> Option<usize> {
    let holds = |known: &Known| known.held.is_some() && !known.is_lost;
    world.clients.iter().position(|client| !client.is_frozen && client.claims.values().any(holds))
}

fn restart(world: &mut World, behind: Duration) {
    world.stop_store();
    world.start_store(behind);
}

fn last_event(world: &World, client: usize) -> &Event {
    &world.clients[client].events.last().unwrap().1
}

#[test]
fn a_lock_goes_round_in_the_order_of_arrival_even_after_a_restart() {
    let mut world = queue(5);
    restart(&mut world, Duration::ZERO);
    for client in (0..5).rev() {
        world.step(client);
        world.network.settle();
    }
    // No time passes: the holder has come back, so there can be no other to wait for.
    for client in 0..5 {
        world.settle();
        assert_eq!(holder(&world), Some(client));
        world.release(client, 1);
    }
}

#[test]
fn only_a_close_by_the_holders_own_kernel_passes_a_lock_on_at_once() {
    for (how, is_behind_proxy, is_at_once) in [
        (HangUp::Closed, false, true),
        (HangUp::Closed, true, false),
        (HangUp::Reset, false, false),
    ] {
        let mut world = world(2);
        world.clients[0].is_behind_proxy = is_behind_proxy;
        world.claim(0, "name", lock("holder"));
        world.claim(0, "name", entry("entry"));
        world.settle();
        world.claim(1, "name", lock("next"));
        let watch = world.claim(1, "name", ClaimKind::Watch);
        world.settle();
        world.kill(0, how);
        world.settle();
        assert_eq!(world.values(1, watch), [if is_at_once { "next" } else { "holder" }]);
        world.pass(SILENCE);
        assert_eq!(world.values(1, watch), ["next"]);
    }
}

#[test]
fn a_holder_that_is_cut_off_learns_of_it_before_the_next_is_granted() {
    let mut world = queue(2);
    world.clients[0].is_cut_off = true;
    world.pass(SILENCE * 9 / 10);
    assert_eq!(holder(&world), Some(0));
    world.pass(SILENCE / 10 - TICK);
    assert_eq!((holder(&world), last_event(&world, 0)), (None, &Event::Lost(Loss::Lapsed)));
    world.pass(TICK);
    assert_eq!(holder(&world), Some(1));
}

#[test]
fn a_holder_rides_out_four_fifths_of_its_silence_time() {
    for start in 0..12 {
        let mut world = queue(2);
        world.pass(start * TICK);
        world.stop_store();
        world.pass(SILENCE * 4 / 5);
        world.start_store(Duration::ZERO);
        world.pass(2 * SILENCE);
        assert_eq!(holder(&world), Some(0));
    }
}

#[test]
fn a_store_that_has_restarted_outwaits_a_holder_that_it_has_never_seen() {
    let mut world = queue(2);
    world.clients[0].is_frozen = true;
    restart(&mut world, Duration::ZERO);
    world.pass(SILENCE - TICK);
    let Event::Queued(obstacle) = last_event(&world, 1) else { panic!("it should be waiting") };
    assert_eq!((holder(&world), obstacle.recovery), (None, Some(SILENCE)));
    world.pass(TICK);
    assert_eq!(holder(&world), Some(1));
}

#[test]
fn a_fence_rises_although_the_clock_has_fallen_if_any_client_has_seen_the_last() {
    let mut world = queue(2);
    world.claim(1, "lock", ClaimKind::Watch);
    world.settle();
    let (first, _) = world.clients[0].claims[&1].held.unwrap();
    world.stop_store();
    world.kill(0, HangUp::Closed);
    world.start_store(Duration::from_secs(900));
    world.pass(SILENCE);
    assert!(world.clients[1].claims[&1].held.unwrap().0 > first);
}

#[test]
fn a_silence_time_that_a_restart_would_not_cover_is_refused_for_locks_alone() {
    let mut world = world(0);
    let client = world.add_client(2 * SILENCE);
    world.claim(client, "name", lock(""));
    world.settle();
    assert_eq!(last_event(&world, client), &Event::Refused(Refusal::SilenceTooLong(SILENCE)));
    world.claim(client, "name", entry(""));
    world.settle();
    assert_eq!(last_event(&world, client), &Event::Registered);
}

#[test]
fn an_entry_goes_after_the_silence_time_and_returns_with_its_holder() {
    let mut world = world(2);
    world.claim(0, "name", entry("a"));
    let watch = world.claim(1, "name", ClaimKind::Watch);
    world.settle();
    world.clients[0].is_frozen = true;
    world.pass(SILENCE - TICK);
    assert_eq!(world.values(1, watch), ["a"]);
    world.pass(TICK);
    assert_eq!(world.values(1, watch), [""; 0]);
    world.clients[0].is_frozen = false;
    world.settle();
    assert_eq!(world.values(1, watch), ["a"]);
}

#[test]
fn an_entry_that_was_cut_off_with_its_watcher_has_time_to_return() {
    let mut world = world(3);
    world.claim(0, "name", entry("a"));
    world.claim(1, "name", entry("b"));
    let watch = world.claim(2, "name", ClaimKind::Watch);
    world.settle();
    world.clients.iter_mut().for_each(|client| client.is_cut_off = true);
    world.pass(2 * SILENCE);
    world.clients[2].is_cut_off = false;
    world.pass(SILENCE / 4);
    assert_eq!(world.values(2, watch), ["a", "b"]);
    world.clients[0].is_cut_off = false;
    world.pass(SILENCE / 2);
    assert_eq!(world.values(2, watch), ["a"]);
}

#[test]
fn after_a_restart_an_entry_is_shown_until_its_holder_has_had_time_to_return() {
    let mut world = world(2);
    world.claim(0, "name", entry("a"));
    let watch = world.claim(1, "name", ClaimKind::Watch);
    world.settle();
    world.stop_store();
    world.kill(0, HangUp::Closed);
    world.pass(3 * SILENCE);
    world.start_store(Duration::ZERO);
    world.pass(SILENCE - TICK);
    assert_eq!(world.values(1, watch), ["a"]);
    world.pass(TICK);
    assert_eq!(world.values(1, watch), [""; 0]);
}

#[test]
fn a_watcher_that_reads_nothing_costs_no_memory_and_ends_on_the_newest_set() {
    let mut world = world(2);
    let watch = world.claim(1, "name", ClaimKind::Watch);
    let mut last = world.claim(0, "name", entry("first"));
    world.settle();
    let (peer, before) = (world.peer_of(1), world.network.totals().memory_bytes);
    world.network.peers[peer].is_deaf = true;
    for number in 10_000..12_000 {
        let new = world.claim(0, "name", entry(number));
        world.release(0, std::mem::replace(&mut last, new));
        world.settle();
    }
    assert_eq!(world.network.totals().memory_bytes, before);
    assert!(world.network.peers[peer].output.cost() < 1024);
    world.network.peers[peer].is_deaf = false;
    world.settle();
    assert_eq!(world.values(1, watch), ["11999"]);
    assert!(world.clients[1].events.len() <= 4);
}

#[test]
fn a_large_set_is_shown_whole_or_not_at_all() {
    let mut world = world(2);
    (0..200).for_each(|number| _ = world.claim(0, "name", entry(format!("{number:4000}"))));
    world.settle();
    let watch = world.claim(1, "name", ClaimKind::Watch);
    world.step(1);
    while world.clients[1].events.is_empty() {
        world.network.step(world.peer_of(1), 10_000, Budget::SMALL);
        world.step(1);
    }
    assert_eq!(world.values(1, watch).len(), 200);
}

#[test]
fn the_most_claims_come_and_go_in_bounded_turns_and_linear_work() {
    let run = |count: usize| {
        let mut world = world(2);
        for number in 0..count {
            world.claim(0, "many entries", entry(number));
            world.claim(1, "many watchers", ClaimKind::Watch);
        }
        world.settle();
        let other = world.add_client(SILENCE);
        world.claim(other, "many watchers", entry("news"));
        world.settle();
        assert_eq!(world.values(1, count as u64), ["news"]);
        if count == MAX_PER_NAME {
            world.claim(other, "many entries", entry("one more"));
            world.claim(0, "another", entry("one more"));
            world.settle();
            assert_eq!(last_event(&world, other), &Event::Refused(Refusal::CrowdedName));
            assert_eq!(last_event(&world, 0), &Event::Refused(Refusal::TooManyClaims));
        }
        world.network.scan(&mut StatusScan::local());
        (0..3).for_each(|client| world.kill(client, HangUp::Closed));
        world.settle();
        assert_eq!(world.network.totals().registrations, 0);
        assert!(world.network.longest_step < 1_100_000, "{}", world.network.longest_step);
        world.network.total_work
    };
    assert!(run(MAX_PER_NAME) < 17 * run(MAX_PER_NAME / 16));
}

#[test]
fn claims_count_against_the_memory_limit_and_are_tried_again() {
    let mut world = World::new(64 << 10);
    world.add_client(SILENCE);
    (0..20).for_each(|_| _ = world.claim(0, "name", entry("v".repeat(MAX_VALUE_LEN))));
    world.settle();
    let totals = world.network.totals();
    assert!(totals.memory_bytes <= 64 << 10 && (10..15).contains(&totals.registrations));
    assert_eq!(last_event(&world, 0), &Event::Refused(Refusal::Full));
    (1..=10).for_each(|id| world.release(0, id));
    world.pass(SILENCE / 2);
    assert_eq!(world.network.totals().registrations, 10);
}

#[test]
fn the_status_names_entries_the_holder_and_the_waiters_in_order() {
    let mut world = queue(3);
    world.claim(2, "lock", entry("a\x1b[2J"));
    world.claim(2, "lock", ClaimKind::Watch);
    world.settle();
    let status = world.network.scan(&mut StatusScan::local());
    let ([name], totals) = (&status.names[..], &status.totals) else { panic!("{status:?}") };
    assert_eq!(name.holder.as_ref().map(|holder| holder.pid), Some(0));
    assert_eq!(name.fence, world.clients[0].claims[&1].held.map(|(fence, _)| fence));
    assert_eq!(Vec::from_iter(name.waiters.iter().map(|waiter| &waiter.value)), ["1", "2"]);
    assert!(name.entry_count == 1 && !name.entries[0].value.contains('\x1b'));
    let counts = [totals.registrations, totals.watchers, totals.lock_holders, totals.lock_waiters];
    assert_eq!(counts, [1, 1, 1, 2]);
}

#[test]
fn a_call_before_the_hello_closes_the_connection() {
    let (mut network, mut request) = (world(0).network, Vec::new());
    RegistryCall::Beat.put_request(&mut request);
    let peer = network.connect(Speaks::Native);
    network.ask(peer, &request);
    let violation = CloseReason::Violation(ProtocolViolation::RegistryMessage);
    assert_eq!(network.peers[peer].close_reason, Some(violation));
}

#[test]
fn idle_entries_beat_together_and_are_rarely_answered() {
    let mut world = world(40);
    for client in 0..40 {
        world.claim(client, "name", entry(client));
        world.pass(TICK);
    }
    world.pass(SILENCE);
    let (mut moments, mut answers, requests) = (0, 0, world.network.totals().requests);
    for _ in 0..120 {
        let before = world.network.totals().requests;
        world.network.advance_to(world.now() + TICK);
        (0..40).for_each(|client| world.step(client));
        world.network.settle();
        moments += usize::from(world.network.totals().requests > before);
        answers += world.network.peers.iter().filter(|peer| !peer.received.is_empty()).count();
        world.settle();
    }
    let totals = world.network.totals();
    assert_eq!((totals.registrations, totals.requests - requests, moments), (40, 3 * 40, 24));
    assert!(answers <= 40, "{answers}");
}

#[test]
fn a_silence_time_without_end_sends_no_heartbeats_in_a_loop() {
    let mut world = world(0);
    world.add_client(Duration::MAX);
    world.claim(0, "name", entry(""));
    world.settle();
    let requests = world.network.totals().requests;
    world.pass(SILENCE);
    assert_eq!(world.network.totals().requests, requests);
}

#[test]
fn fences_go_on_rising_across_restarts_after_a_client_has_told_the_highest_number() {
    let (mut world, mut last) = (world(2), 0);
    world.claim(0, "lock", ClaimKind::Lock(String::new(), Standing::Waiting(u64::MAX)));
    world.settle();
    assert_eq!(holder(&world), Some(0));
    world.kill(0, HangUp::Closed);
    for _ in 0..3 {
        let claim = world.claim(1, "lock", lock(""));
        world.pass(SILENCE);
        let (fence, _) = world.clients[1].claims[&claim].held.unwrap();
        assert!(std::mem::replace(&mut last, fence) < fence && fence < 1 << 53);
        world.release(1, claim);
        restart(&mut world, Duration::ZERO);
    }
}
