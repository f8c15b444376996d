//! Each machine alone, stepped by hand, for what needs exact times or a peer that misbehaves. The
//! launcher's simulator runs them together.

mod coordinator;
mod election;
mod node;
mod round;

use std::time::{Duration, Instant};

use super::message::*;
use super::*;
use crate::wire::{Departure, Process, decode};

const SILENCE: Duration = Duration::from_secs(100);
const SECOND: Duration = Duration::from_secs(1);
const HEARTBEAT: RoundCall = RoundCall::Heartbeat(SILENCE);
const FINISHED: RoundCall = RoundCall::End(Ending::Finished);

fn process() -> Process {
    Process { host: "host".into(), pid: 1 }
}

fn round() -> RoundInfo {
    RoundInfo {
        id: RoundId { run: 0, number: 0, lead: 0 },
        lead: process(),
        size: 2,
        restarts: 0,
        max_restarts: 1,
        silence: SILENCE,
        address: String::new(),
        free_port: 0,
        command: None,
        is_loopback: true,
        faults: Default::default(),
    }
}

/// A node that is connected, and its announcement.
fn node(job: &str, now: Instant) -> (Node, JobCall) {
    let settings = Settings {
        job: job.into(),
        terms: Terms {
            nodes: NodeCount { min: 2, max: 2 },
            max_restarts: 1,
            settle: SECOND,
            silence: SILENCE,
            policy: Default::default(),
            has_workers: true,
            unnamed: None,
        },
        grace: SECOND,
        timeout: 10 * SILENCE,
        id: 1,
        process: process(),
        rank: None,
        command: None,
        reports_progress: job == "watched",
    };
    let mut node = Node::new(settings, now);
    node.connected([127, 0, 0, 1].into(), now);
    let announcement = node.poll_transmit().unwrap();
    (node, announcement)
}

/// Node 1 of a round, whose first heartbeat is on its way.
fn member(now: Instant) -> Node {
    let (mut node, _) = node("job", now);
    node.handle_input(JobNotice::Assigned(round(), 1), now).unwrap();
    assert_eq!(node.poll_output(), Some(NodeAction::Join(round(), 1)));
    node.formed(now);
    assert_eq!(node.poll_round_transmit(), Some(HEARTBEAT));
    node
}

fn renew(node: &mut Node, held: Duration, left: Duration, now: Instant) -> Option<Instant> {
    node.handle_round_input(RoundNotice::Renewed { held, left }, now).unwrap();
    node.poll_output().map(|action| match action {
        NodeAction::Lease(lease) => lease.end(),
        other => panic!("{other:?}"),
    })
}

fn calls(node: &mut Node) -> Vec<JobCall> {
    std::iter::from_fn(|| node.poll_transmit()).collect()
}
