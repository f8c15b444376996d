//! A round's lease and its success, stepped by hand, and what each machine refuses from its peer.
//! The launcher's simulator runs these machines together.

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
        is_loopback: true,
    }
}

/// A node that is connected, and its announcement.
fn node(job: &str, now: Instant) -> (Node, JobCall) {
    let settings = Settings {
        job: job.into(),
        nodes: NodeCount { min: 2, max: 2 },
        max_restarts: 1,
        settle: SECOND,
        silence: SILENCE,
        grace: SECOND,
        timeout: 10 * SILENCE,
        id: 1,
        process: process(),
        rank: None,
        reports_progress: false,
        has_workers: true,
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

/// What the node says once it is ready for the next round.
fn report(mut node: Node, now: Instant) -> (Ending, Success, Duration) {
    node.ready(now);
    let Some(JobCall::Announce(said)) = std::iter::from_fn(|| node.poll_transmit()).last() else {
        panic!("it has not announced itself");
    };
    (node.ending().unwrap().clone(), said.report.success, said.report.leases_left)
}

#[test]
fn the_steps_towards_a_leases_end_are_in_order() {
    let now = Instant::now();
    let lease = Lease::starting(now, SILENCE);
    let steps = [Lease::renew_at, Lease::give_up_at, Lease::stop_at, Lease::watchdog_stop_at];
    let steps = steps.into_iter().chain([Lease::kill_at, Lease::end]);
    assert!(steps.map(|step| (step(lease) - now).as_secs()).eq([10, 90, 93, 95, 99, 100]));
    assert_eq!([109, 110].map(|time| lease.is_long_over(now + time * SECOND)), [false, true]);
    assert!(Lease::starting(now, Duration::MAX).kill_at() > now + 3000 * 86_400 * SECOND);
}

#[test]
fn a_lease_counts_from_the_last_answer_and_ends_for_the_member_that_is_silent() {
    let start = Instant::now();
    let (mut monitor, at) = (Monitor::new(2, start), |seconds: u32| start + seconds * SECOND);
    assert_eq!(monitor.handle_input(1, HEARTBEAT, at(1)), Ok(None));
    assert!(monitor.handle_input(1, HEARTBEAT, at(1)).is_err());
    let renewed = |held: u32| RoundNotice::Renewed { held: held * SECOND, left: 97 * SECOND };
    let answers = Some(MonitorAction::Notify(vec![renewed(0), renewed(2)]));
    assert_eq!(monitor.handle_input(0, HEARTBEAT, at(3)), Ok(answers));

    assert_eq!(monitor.handle_input(0, HEARTBEAT, at(10)), Ok(None));
    assert_eq!([89, 90].map(|time| monitor.silent_member(at(time))), [None, Some(1)]);
    assert_eq!(monitor.handle_input(1, HEARTBEAT, at(90)), Ok(None));
}

#[test]
fn a_round_succeeds_once_all_have_finished_and_acknowledged_and_nothing_else_ends_it_then() {
    let (now, broken) = (Instant::now(), |len| RoundCall::End(Ending::Broken("x".repeat(len))));
    let mut monitor = Monitor::new(2, now);
    let mut call = |rank, call| monitor.handle_input(rank, call, now);
    assert!(call(0, RoundCall::Acknowledge).is_err() && call(0, broken(1 << 20)).is_err());
    assert_eq!(call(0, FINISHED), Ok(None));
    assert_eq!(call(1, RoundCall::End(Ending::Grown)), Ok(None));
    let all_finished = MonitorAction::Notify(vec![RoundNotice::AllFinished; 2]);
    assert_eq!(call(1, FINISHED), Ok(Some(all_finished)));
    for ignored in [broken(1), RoundCall::Acknowledge, RoundCall::Acknowledge] {
        assert_eq!(call(1, ignored), Ok(None));
    }
    assert_eq!(call(0, RoundCall::Acknowledge), Ok(Some(MonitorAction::End(Ending::Finished))));
}

#[test]
fn a_member_counts_its_lease_from_its_heartbeat_and_a_late_answer_takes_nothing_away() {
    let start = Instant::now();
    let (mut node, at) = (member(start), |seconds: u32| start + seconds * SECOND);
    assert_eq!(renew(&mut node, 2 * SECOND, 95 * SECOND, at(5)), Some(at(97)));
    assert_eq!(node.next_timeout(), Some(at(7)));
    node.handle_timeout(at(6));
    assert_eq!(node.poll_round_transmit(), None);
    node.handle_timeout(at(7));
    assert_eq!(node.poll_round_transmit(), Some(HEARTBEAT));
    assert_eq!(renew(&mut node, Duration::ZERO, 20 * SECOND, at(80)), Some(at(97)));

    node.handle_timeout(at(80));
    // A store cannot have held it for longer than it has been away, or give more than the silence time.
    assert_eq!(renew(&mut node, SILENCE, Duration::MAX, at(81)), Some(at(181)));
    node.handle_timeout(at(91));
    assert_eq!(renew(&mut node, 83 * SECOND, SILENCE, at(174)), None);
    assert_eq!((node.poll_transmit(), node.next_timeout()), (Some(JobCall::Extend), Some(at(181))));
}

#[test]
fn an_extension_counts_from_the_question_and_revives_no_lease() {
    let start = Instant::now();
    let at = |seconds: u32| start + seconds * SECOND;
    for (time, answered, end) in [(90, 60, Some(140)), (50, 60, None), (90, 100, None)] {
        let mut node = member(start);
        renew(&mut node, Duration::ZERO, SILENCE, start);
        node.round_broke(RoundBreak::Told(Ending::Grown), at(50));
        node.handle_timeout(at(50));
        assert_eq!(node.poll_transmit(), Some(JobCall::Extend));
        assert_eq!(node.poll_output(), Some(NodeAction::Ended(Ending::Grown)));
        node.handle_input(JobNotice::Extended(time * SECOND), at(answered)).unwrap();
        let lease = end.map(|end| NodeAction::Lease(Lease::starting(at(end - 100), SILENCE)));
        assert_eq!(node.poll_output(), lease);
    }
}

#[test]
fn a_member_says_what_it_knows_of_success_and_when_all_leases_end() {
    let (now, broken) = (Instant::now(), Ending::Broken(String::new()));
    let (told, lead_lost) = (RoundBreak::Told, RoundBreak::LeadLost(Departure::Disconnected));
    let lost = Ending::Lost { rank: 0, process: process(), how: Departure::Disconnected };
    for (has_acknowledged, cause, ending, success, left) in [
        (false, told(broken.clone()), broken.clone(), Success::No, 70),
        (false, lead_lost.clone(), lost, Success::Possible, 100),
        (true, told(broken), Ending::Finished, Success::Possible, 70),
        (true, lead_lost, Ending::Finished, Success::Possible, 100),
        (true, told(Ending::Finished), Ending::Finished, Success::Confirmed, 70),
    ] {
        let mut node = member(now);
        renew(&mut node, Duration::ZERO, 70 * SECOND, now);
        node.propose(Ending::Finished);
        if has_acknowledged {
            node.handle_round_input(RoundNotice::AllFinished, now).unwrap();
        }
        node.round_broke(cause, now);
        assert_eq!(report(node, now), (ending, success, left * SECOND));
    }
}

#[test]
fn a_member_believes_no_success_out_of_turn() {
    let now = Instant::now();
    let mut node = member(now);
    assert!(node.handle_round_input(RoundNotice::AllFinished, now).is_err());
    node.propose(Ending::Finished);
    node.round_broke(RoundBreak::Told(Ending::Finished), now);
    assert!(matches!(report(node, now), (Ending::Broken(_), Success::No, _)));
}

#[test]
fn a_member_that_was_frozen_blames_itself() {
    let (now, told) = (Instant::now(), RoundBreak::Told(Ending::Grown));
    let own = Ending::Lost { rank: 1, process: process(), how: Departure::Silent };
    for (is_answered, time, ending) in [
        (true, 92, &Ending::Grown),
        (true, 93, &own),
        (false, 109, &Ending::Grown),
        (false, 110, &own),
    ] {
        let mut node = member(now);
        is_answered.then(|| renew(&mut node, Duration::ZERO, SILENCE, now));
        node.round_broke(told.clone(), now + time * SECOND);
        assert_eq!(node.ending(), Some(ending));
    }
}

#[test]
fn a_node_refuses_a_rank_beyond_its_round() {
    let now = Instant::now();
    assert!(node("job", now).0.handle_input(JobNotice::Assigned(round(), 2), now).is_err());
}

#[test]
fn a_coordinator_refuses_a_second_job_on_one_connection_and_a_node_that_it_has_no_room_for() {
    let (now, mut coordinator) = (Instant::now(), Coordinator::default());
    let mut call = |peer, job, has_room| {
        coordinator.handle_input(peer, node(job, now).1, |_| has_room, now)?;
        Ok(coordinator.poll_output().map(|(_, notice)| decode(&notice).unwrap()))
    };
    assert_eq!(call(0, "a", true), Ok(Some(JobNotice::Gathering)));
    assert_eq!(call(0, "b", true), Err(crate::wire::ProtocolViolation::JobMessage));
    assert_eq!(call(1, "b", false), Ok(Some(JobNotice::Refused(Conflict::Full))));
    assert!(call(2, &"c".repeat(1 << 20), true).is_err());
}
