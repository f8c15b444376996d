//! Drives the state machines through seeded histories, with no sockets, threads or clock.
//!
//! A failure prints its seed. `SEED=N` runs that history alone, and `HISTORIES=N` runs more of them.

mod dice;
mod group_cases;
mod groups;
mod keys;
mod load;
mod members;
mod memory;
mod model;
mod network;
mod registry;
mod registry_cases;
mod registry_world;
mod replies;

use dice::Dice;

fn run_histories(count: u64, history: impl Fn(&mut Dice<'_>) + std::panic::RefUnwindSafe) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds =
        setting("SEED").map_or(0..setting("HISTORIES").unwrap_or(count), |seed| seed..seed + 1);
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| history(&mut Dice::seeded(seed)));
        assert!(outcome.is_ok(), "this history fails: SEED={seed}");
    }
}

#[test]
fn the_store_agrees_with_a_plain_map() {
    run_histories(2000, keys::agrees_with_the_model);
}

#[test]
fn a_full_store_refuses_without_a_trace() {
    run_histories(300, keys::refuses_without_a_trace);
}

#[test]
fn the_memory_limit_is_exact() {
    run_histories(500, memory::limit_is_exact);
}

#[test]
fn groups_keep_their_promises() {
    run_histories(2000, groups::keep_their_promises);
}

#[test]
fn locks_have_one_holder_and_watchers_come_to_the_true_set() {
    run_histories(600, registry::keeps_its_promises);
}

#[test]
fn a_restart_shows_watchers_no_false_removal() {
    run_histories(300, registry::restarts_remove_nothing);
}
