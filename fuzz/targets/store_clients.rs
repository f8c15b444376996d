#![no_main]

//! The simulator's histories, with the fuzzer making the choices.

#[path = "../../crates/proto/tests/simulation"]
#[allow(dead_code)]
mod simulation {
    pub mod dice;
    pub mod groups;
    pub mod keys;
    pub mod members;
    pub mod model;
    pub mod network;
    pub mod registry;
    pub mod registry_world;
}

use simulation::{dice, groups, keys, members, model, network, registry, registry_world};

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let mut dice = dice::Dice::seeded(0);
    dice.script = script;
    let histories = [
        keys::agrees_with_the_model,
        keys::refuses_without_a_trace,
        groups::keep_their_promises,
        registry::keeps_its_promises,
    ];
    dice.pick(&histories)(&mut dice);
});
