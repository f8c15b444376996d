#![no_main]

//! Any bytes have the same effect however they are split, and stay within the memory limit.

#[path = "../../crates/proto/tests/simulation"]
#[allow(dead_code)]
mod simulation {
    pub mod dice;
    pub mod network;
}

use musterpoint_proto::server::{Budget, Config, StatusScan};
use musterpoint_proto::wire::Departure;
use musterpoint_proto::wire::Limits;
use simulation::network::Speaks;
use simulation::{dice, network};

const LIMITS: Limits = Limits { key_len: 32, value_len: 64, keys: 8, request_len: 256 };
const MAX_MEMORY: usize = 2000;
/// A collective's own entries are counted without being refused.
const SLACK: usize = 100;

libfuzzer_sys::fuzz_target!(|input: (bool, u8, &[u8])| {
    let (is_native, piece_len, bytes) = input;
    let [whole, pieced] = [bytes.len(), piece_len.into()].map(|len| {
        let config = Config { limits: LIMITS, max_memory: MAX_MEMORY, ..Config::default() };
        let mut network = network::Network::new(config);
        let (peer, mut replies) =
            (network.connect(if is_native { Speaks::Native } else { Speaks::PyTorch }), Vec::new());
        for piece in bytes.chunks(len.max(1)) {
            replies.extend(network.ask(peer, piece));
            assert!(network.totals().memory_bytes <= MAX_MEMORY + SLACK);
        }
        let status = network.scan(&mut StatusScan::local());

        network.close(peer, Departure::Disconnected, Budget::SMALL);
        network.settle();
        let left = network.scan(&mut StatusScan::local());
        assert!(left.waits.is_empty() && left.groups.is_empty() && left.totals.clients == 0);
        assert_eq!(left.totals.memory_bytes > 0, left.totals.keys + left.totals.queues > 0);
        (replies, status, network.peers[peer].close_reason)
    });
    assert_eq!(whole, pieced);
});
