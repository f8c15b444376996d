//! Runs whole jobs through seeded histories, with no sockets, processes or clock.
//!
//! A failure prints its seed. `SEED=N` runs that history alone and shows what happens in it, and
//! `HISTORIES=N` runs more of them.

mod bad_host_cases;
mod cluster;
mod coordinator_cases;
mod etcd_cases;
mod histories;
mod job_cases;
mod steering_cases;
mod supervision_cases;

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};

use self::cluster::Flaw;
use self::histories::{Mode, get_round_bad_hosts, keep_their_promises};

const FAILURES_SHOWN: usize = 10;

/// The choices that make up a history.
struct Dice(fastrand::Rng);

impl Dice {
    fn seeded(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }
}

/// The histories that fail, each with its message.
fn failures(
    seeds: Range<u64>,
    history: impl Fn(Dice) + RefUnwindSafe,
) -> impl Iterator<Item = (u64, String)> {
    seeds.filter_map(move |seed| {
        let panic = catch_unwind(|| history(Dice::seeded(seed))).err()?;
        Some((seed, musterpoint_util::panic_error(&*panic).to_string()))
    })
}

fn run_histories(count: u64, history: impl Fn(Dice) + RefUnwindSafe) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds =
        setting("SEED").map_or(0..setting("HISTORIES").unwrap_or(count), |seed| seed..seed + 1);
    let failed =
        Vec::from_iter(failures(seeds, history).take(FAILURES_SHOWN).map(|(seed, _)| seed));
    assert!(failed.is_empty(), "these histories fail: SEED={failed:?}");
}

#[test]
fn jobs_keep_their_promises() {
    run_histories(500, |dice| keep_their_promises(Mode::Steady, None, dice));
}

#[test]
fn jobs_outlive_their_coordinators() {
    run_histories(500, |dice| keep_their_promises(Mode::Replaced, None, dice));
}

#[test]
fn jobs_on_etcd_give_no_number_twice() {
    run_histories(500, |dice| keep_their_promises(Mode::Elected, None, dice));
}

#[test]
fn exclusion_never_starves_a_job_that_has_enough_working_hosts() {
    run_histories(150, get_round_bad_hosts);
}

#[test]
fn the_histories_show_what_goes_wrong_without_the_watchdog_or_the_acknowledgements() {
    for (flaw, symptoms) in [
        (Flaw::NoWatchdog, &["runs beside"][..]),
        (Flaw::NoAcknowledgements, &["after the job has succeeded", "has another outcome"]),
    ] {
        let found =
            failures(0..2000, |dice| keep_their_promises(Mode::Steady, Some(flaw), dice)).next();
        let (seed, message) = found.expect("no history fails");
        assert!(symptoms.iter().any(|symptom| message.contains(symptom)), "seed {seed}: {message}");
    }
}
