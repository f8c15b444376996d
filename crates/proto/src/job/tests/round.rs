//! A round's lease and its success, from the store's side and from a member's.

use super::*;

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
fn a_loss_before_the_first_lease_does_not_decide_the_job_without_a_coordinator() {
    for is_granted in [false, true] {
        let now = Instant::now();
        let ((mut node, _), last) = (node("job", now), RoundInfo { restarts: 1, ..round() });
        node.handle_input(JobNotice::Assigned(last, 1), now).unwrap();
        node.poll_output();
        node.formed(now);
        if is_granted {
            renew(&mut node, Duration::ZERO, SILENCE, now);
        }
        node.disconnected(true, now);
        node.round_broke(RoundBreak::LeadLost(Departure::Disconnected), now);
        node.ready(now);
        assert_eq!(node.job_outcome().is_some(), is_granted);
    }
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
fn a_member_whose_lease_lapses_takes_no_renewal_and_asks_each_coordinator_for_an_extension() {
    let (start, stop_at) = (Instant::now(), 93 * SECOND);
    let lapses: [fn(&mut Node, Instant); 2] = [Node::lapse, Node::handle_timeout];
    for (lapse, time) in lapses.into_iter().zip([20 * SECOND, stop_at]) {
        let (mut node, now) = (member(start), start + time);
        renew(&mut node, Duration::ZERO, SILENCE, start);
        node.handle_timeout(start + 10 * SECOND);
        lapse(&mut node, now);
        node.handle_timeout(now);
        assert_eq!(calls(&mut node), [JobCall::Extend]);
        assert_eq!(renew(&mut node, Duration::ZERO, SILENCE, now), None);
        node.handle_timeout(now);
        assert_eq!(calls(&mut node), []);

        node.disconnected(true, now);
        node.connected([127, 0, 0, 1].into(), now);
        node.handle_timeout(now);
        assert_eq!(calls(&mut node).last(), Some(&JobCall::Extend));
        node.handle_input(JobNotice::Extended(SILENCE), now).unwrap();
        node.handle_timeout(now + SECOND);
        assert_eq!(calls(&mut node), []);
    }
}
