#![no_main]

//! No coordinator, monitor or node can be made to panic, spin or print control characters.

use std::time::{Duration, Instant};

use musterpoint_proto::job::message::{Ending, JobNotice, NodeCount, Terms};
use musterpoint_proto::job::{Coordinator, Monitor, Node, NodeAction, RoundBreak, Settings};
use musterpoint_proto::wire::{Process, decode};

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, &[u8])>| {
    let (mut coordinator, mut now) = (Coordinator::default(), Instant::now());
    let settings = Settings {
        job: String::new(),
        terms: Terms {
            nodes: NodeCount { min: 1, max: 2 },
            max_restarts: 1,
            settle: Duration::from_secs(1),
            silence: Duration::from_secs(1),
            policy: Default::default(),
            has_workers: true,
            unnamed: None,
        },
        grace: Duration::ZERO,
        timeout: Duration::from_secs(10),
        id: 0,
        process: Process { host: String::new(), pid: 0 },
        rank: None,
        command: None,
        reports_progress: true,
    };
    // The node is peer 0, and gives the fuzzer a job to meddle with.
    let mut node = Node::new(settings, now);
    node.connected([127, 0, 0, 1].into(), now);
    let mut monitor = Monitor::new(2, now);
    for (choice, bytes) in steps {
        let peer = usize::from(choice >> 6);
        match (choice % 16, decode(bytes), decode(bytes)) {
            (0, ..) => coordinator.close(peer, choice & 16 == 0, now),
            (1, ..) => now += Duration::from_secs(u64::from(choice)),
            (2, ..) => node.round_broke(RoundBreak::Own(Ending::Broken(String::new())), now),
            (4, ..) => node.not_joined(Ending::Unreachable(String::new()), now),
            (5, ..) => node.formed(now),
            (6, ..) => node.propose(Ending::Finished),
            (7, ..) => _ = decode(bytes).map(|notice| node.handle_round_input(notice, now)),
            (8, ..) => _ = decode(bytes).map(|call| monitor.handle_input(peer % 2, call, now)),
            (3, _, Ok(event)) => _ = node.handle_input(event, now),
            (_, Ok(call), _) => _ = coordinator.handle_input(peer, call, |_| true, now),
            _ => node.ready(now),
        }
        node.handle_timeout(now);
        while let Some(call) = node.poll_transmit() {
            _ = coordinator.handle_input(0, call, |_| true, now);
        }
        for step in 0.. {
            if coordinator.next_timeout().is_none_or(|at| now < at) {
                break;
            }
            assert!(step < 100, "the timer is stuck");
            coordinator.handle_timeout(now);
        }
        while let Some((peer, event)) = coordinator.poll_output() {
            let event: JobNotice = decode(&event).unwrap();
            _ = (peer == 0).then(|| node.handle_input(event, now));
        }
        while let Some(event) = node.poll_output() {
            let shown = match event {
                NodeAction::Host(_) => {
                    node.hosting(String::new(), 0, false);
                    continue;
                }
                NodeAction::Progress(roster) | NodeAction::TimedOut(Some(roster)) => {
                    roster.to_string()
                }
                NodeAction::Refused(conflict) => conflict.to_string(),
                NodeAction::Over(outcome) => outcome.to_string(),
                _ => continue,
            };
            assert!(!shown.contains(char::is_control));
        }
    }
});
