//! Histories of registrations, watches and locks, under kills, freezes, partitions and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use musterpoint_proto::registry::message::{ClaimKind, EntryId};
use musterpoint_proto::registry::{Change, Event, HangUp};

use crate::dice::Dice;
use crate::registry_world::*;

const NAMES: [&str; 2] = ["a", "b"];

/// By name, the newest fence and whose it is.
type Fences = BTreeMap<String, (u64, EntryId)>;

pub(crate) fn keeps_its_promises(dice: &mut Dice<'_>) {
    let (mut world, mut fences) = (World::new(1 << 30), Fences::new());
    (0..4).for_each(|_| add_client(&mut world, dice));
    for _ in 0..300 {
        let client = dice.below(world.clients.len());
        match dice.below(40) {
            0..8 => use_registry(&mut world, client, dice),
            8..12 => injure(&mut world, client, dice),
            12 | 13 => {
                (world.clients[client].is_frozen, world.clients[client].is_cut_off) = (false, false)
            }
            14 if world.is_store_up && dice.one_in(2) => world.stop_store(),
            14..18 if !world.is_store_up => {
                world.start_store(dice.pick(&[Duration::ZERO, SILENCE / 2]))
            }
            14..20 => {
                world.network.advance_to(world.now() + dice.pick(&[TICK, 8 * TICK, 30 * TICK]))
            }
            20..26 => world.settle(),
            26..33 => world.step(client),
            _ if world.network.peers.is_empty() => {}
            _ => world.network.random_step(dice.below(world.network.peers.len()), dice),
        }
        check_locks(&world, &mut fences);
    }

    if !world.is_store_up {
        world.start_store(Duration::ZERO);
    }
    world
        .clients
        .iter_mut()
        .for_each(|client| (client.is_frozen, client.is_cut_off) = (false, false));
    for _ in 0..24 {
        world.pass(SILENCE / 10);
        check_locks(&world, &mut fences);
    }
    check_rest(&world);

    (0..world.clients.len()).for_each(|client| world.kill(client, HangUp::Closed));
    world.network.advance_to(world.now() + SILENCE);
    world.network.settle();
    let totals = world.network.totals();
    let left = [totals.registrations, totals.watchers, totals.lock_holders, totals.lock_waiters];
    assert_eq!((left, totals.memory_bytes), ([0; 4], World::new(0).network.totals().memory_bytes));
}

/// With no other fault, and however long the store is away, only what has been released is removed.
pub(crate) fn restarts_remove_nothing(dice: &mut Dice<'_>) {
    let mut world = World::new(1 << 30);
    (0..4).for_each(|_| add_client(&mut world, dice));
    for _ in 0..150 {
        let (client, before) = (dice.below(world.clients.len()), listed(&world));
        match dice.below(20) {
            0..5 => use_registry(&mut world, client, dice),
            5 if world.is_store_up => world.stop_store(),
            5..9 if !world.is_store_up => world.start_store(Duration::ZERO),
            5..11 => world.pass(dice.pick(&[TICK, 10 * TICK])),
            11 if !world.is_store_up => world.network.advance_to(world.now() + 3 * SILENCE),
            _ => {
                world.step(client);
                world.network.settle();
            }
        }
        let after = listed(&world);
        for (_, event) in world.clients.iter_mut().flat_map(|client| client.events.drain(..)) {
            let Event::Changed(changes) = event else { continue };
            let is_removed = |id: &&EntryId| changes.contains(&Change::Remove(**id));
            assert_eq!(before.intersection(&after).find(is_removed), None);
        }
    }
}

/// The claims whose owners think that they are listed.
fn listed(world: &World) -> BTreeSet<EntryId> {
    let is_listed = |known: &Known| match known.held {
        Some((_, lease)) => world.now() < lease.stop_at(),
        None => matches!(known.claim.kind, ClaimKind::Entry(_)),
    };
    claims(world).filter(|(_, known)| is_listed(known)).map(|(id, _)| id).collect()
}

fn add_client(world: &mut World, dice: &mut Dice<'_>) {
    let client = world.add_client(dice.pick(&[SILENCE, SILENCE / 4]));
    world.clients[client].is_behind_proxy = dice.one_in(3);
}

fn use_registry(world: &mut World, client: usize, dice: &mut Dice<'_>) {
    let own = Vec::from_iter(world.clients[client].claims.keys().copied());
    if world.clients[client].is_dead || world.clients[client].is_frozen {
        return;
    }
    if !own.is_empty() && dice.one_in(3) {
        return world.release(client, dice.pick(&own));
    }
    let value = "v".repeat(dice.pick(&[0, 1, 4000]));
    let kind = dice.pick(&[entry(&value), ClaimKind::Watch, lock(&value), lock("")]);
    world.claim(client, dice.pick(&NAMES), kind);
}

fn injure(world: &mut World, client: usize, dice: &mut Dice<'_>) {
    match dice.below(5) {
        0 if !world.clients[client].is_dead => {
            world.kill(client, dice.pick(&[HangUp::Closed, HangUp::Reset]));
            add_client(world, dice);
        }
        1 => world.clients[client].is_frozen = true,
        2 => world.clients[client].is_cut_off = true,
        // What stands between them ends the connection, and the client may not learn of it.
        _ => {
            let is_proxy = world.clients[client].is_behind_proxy;
            world.hang_up(client, if is_proxy { HangUp::Closed } else { HangUp::Reset });
            world.clients[client].is_cut_off |= dice.one_in(2);
        }
    }
}

/// A holder counts until the end of its lease, even if it has been told of a loss.
fn check_locks(world: &World, fences: &mut Fences) {
    let mut holders = BTreeMap::new();
    for (id, known) in claims(world) {
        let Some((fence, _)) = known.held.filter(|(_, lease)| world.now() < lease.end()) else {
            continue;
        };
        assert_eq!(holders.insert(&known.claim.name, id), None, "{id:?} holds it too");
        if let Some((last, whose)) = fences.insert(known.claim.name.clone(), (fence, id)) {
            assert!(fence > last || (fence, id) == (last, whose), "the fence has not risen");
        }
    }
}

/// Once all is well again, every lock that is wanted is held, and every watcher has the true set.
fn check_rest(world: &World) {
    for name in NAMES {
        let claims =
            || claims(world).filter(|(_, known)| known.claim.name == name && !known.is_lost);
        let is_wanted = claims().any(|(_, known)| matches!(known.claim.kind, ClaimKind::Lock(..)));
        assert_eq!(is_wanted, claims().any(|(_, known)| known.held.is_some()), "the lock is stuck");
        let ids = listed(world);
        let listed = claims().filter(|(id, _)| ids.contains(id));
        let listed = BTreeSet::from_iter(
            listed.map(|(id, known)| (id, known.claim.value(), known.held.map(|(fence, _)| fence))),
        );
        for (_, watch) in claims().filter(|(_, known)| known.claim.kind == ClaimKind::Watch) {
            let shown = watch.set.as_ref().expect("it has no set").values();
            let shown = shown.map(|entry| (entry.id, entry.value.as_str(), entry.fence));
            assert!(listed == shown.collect(), "a watcher has ended on a stale set");
        }
    }
}

fn claims(world: &World) -> impl Iterator<Item = (EntryId, &Known)> {
    (0..).zip(&world.clients).flat_map(|(session, client)| {
        client.claims.iter().map(move |(&claim, known)| (EntryId { session, claim }, known))
    })
}
