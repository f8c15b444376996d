//! A node between rounds.

use super::*;

#[test]
fn a_node_refuses_a_rank_beyond_its_round() {
    let now = Instant::now();
    assert!(node("job", now).0.handle_input(JobNotice::Assigned(round(), 2), now).is_err());
}

#[test]
fn a_node_numbers_its_connections_and_offers_each_run_id_once() {
    let now = Instant::now();
    let (mut node, _) = node("job", now);
    node.connected([127, 0, 0, 1].into(), now);
    (0..2).for_each(|_| node.hosting(String::new(), 0, true));
    let [
        JobCall::Announce(second),
        JobCall::Hosting { run, .. },
        JobCall::Hosting { run: next, .. },
    ] = &calls(&mut node)[..]
    else {
        panic!("an offer is missing");
    };
    assert!(second.connection == 2 && run != next);
}

#[test]
fn a_node_reports_each_new_roster_and_gives_up_with_the_last() {
    let start = Instant::now();
    let (mut node, _) = node("watched", start);
    let mut coordinator = Coordinator::default();
    let mut ask = |node: &mut Node, now| {
        coordinator.handle_input(0, super::node("watched", start).1, |_| true, start).unwrap();
        node.handle_timeout(now);
        let call = calls(node).pop().unwrap();
        assert_eq!(
            call,
            if now < start + 10 * SILENCE { JobCall::AskRoster } else { JobCall::GiveUp }
        );
        coordinator.handle_input(0, call, |_| true, now).unwrap();
        let (_, roster) = std::iter::from_fn(|| coordinator.poll_output()).last().unwrap();
        node.handle_input(decode(&roster).unwrap(), now).unwrap();
        node.poll_output()
    };
    assert_eq!(node.next_timeout(), Some(start + SECOND));
    assert!(matches!(ask(&mut node, start + SECOND), Some(NodeAction::Progress(_))));
    assert_eq!(ask(&mut node, start + 2 * SECOND), None);
    assert!(matches!(ask(&mut node, start + 10 * SILENCE), Some(NodeAction::TimedOut(Some(_)))));
}

#[test]
fn a_spare_probes_once_a_second_until_it_has_reached_the_round() {
    let (mut now, (mut node, _)) = (Instant::now(), node("job", Instant::now()));
    let (is_in_touch, probe, is_hosted_by_round) = (true, true, true);
    let standby = JobNotice::Standby { round: round(), is_in_touch, probe, is_hosted_by_round };
    node.handle_input(standby, now).unwrap();
    for reach in [Reach::Refused, Reach::Failed, Reach::Admitted] {
        assert_eq!(node.next_timeout(), Some(now));
        node.handle_timeout(now);
        assert_eq!(node.poll_output(), Some(NodeAction::Probe(round())));
        node.probed(round().id, reach, now);
        assert_eq!(calls(&mut node), [JobCall::Probed(round().id, reach)]);
        now += SECOND;
    }
    assert_eq!(node.next_timeout(), None);
}

#[test]
fn a_node_ignores_what_is_about_another_round_or_one_that_it_has_left() {
    let now = Instant::now();
    let mut node = member(now);
    node.handle_input(JobNotice::Grow(RoundId { number: 1, ..round().id }), now).unwrap();
    assert_eq!(node.poll_round_transmit(), None);
    node.not_joined(Ending::Grown, now);
    node.handle_input(JobNotice::Assigned(round(), 1), now).unwrap();
    assert_eq!(node.poll_output(), None);
}

#[test]
fn a_node_with_no_coordinator_reports_the_last_failure_unless_it_may_be_the_one_cut_off() {
    for (rank, how, is_sure) in [(0, Departure::Disconnected, true), (0, Departure::Silent, false)]
    {
        let (now, ending) = (Instant::now(), Ending::Lost { rank, process: process(), how });
        let (mut node, _) = node("job", now);
        node.handle_input(JobNotice::Assigned(RoundInfo { restarts: 1, ..round() }, 1), now)
            .unwrap();
        node.disconnected(true, now);
        node.not_joined(ending.clone(), now);
        assert_eq!(node.job_outcome(), is_sure.then_some(&Outcome::Failed(ending)));
    }
}

#[test]
fn a_client_may_give_a_silent_store_up_sooner_than_it_asks_to_be_given_up() {
    let start = Instant::now();
    let mut heartbeat = Heartbeat::new(SILENCE, 50 * SECOND, start);
    assert_eq!(heartbeat.poll_transmit().unwrap()[1..], 100_000_u64.to_le_bytes());
    assert_eq!(heartbeat.next_timeout(), start + 10 * SECOND);
    heartbeat.handle_input(start + SECOND);
    assert!(heartbeat.handle_timeout(start + 50 * SECOND).is_ok());
    assert!(heartbeat.handle_timeout(start + 51 * SECOND).is_err());
}
