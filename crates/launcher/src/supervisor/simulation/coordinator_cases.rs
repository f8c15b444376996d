//! The loss of a coordinator at a fixed address, in histories that are written out.

use std::time::Duration;

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::message::{Ending, Outcome};
use musterpoint_proto::status::JobState;

use super::cluster::{SETTLE, SILENCE, Server, State, TIMEOUT};
use super::job_cases::{AT_ONCE, Case};

fn replace_coordinator(case: &mut Case) {
    case.cluster.server().stop();
    case.cluster.servers.push(Server::standalone());
}

#[test]
fn a_new_coordinator_learns_the_job_and_its_history_from_its_nodes() {
    let mut case = Case::running(2, 2, 3);
    case.cluster.fail(1);
    case.round(1);
    case.wait(SETTLE);
    let before = case.status();
    case.cluster.server().stop();
    case.wait(TIMEOUT / 2);
    replace_coordinator(&mut case);
    case.wait(AT_ONCE);

    let after = case.status();
    assert_eq!((&after.state, &after.nodes, after.rounds.len()), (&before.state, &before.nodes, 2));
    for (before, after) in before.rounds.iter().zip(&after.rounds) {
        assert_eq!(
            (before.number, before.restarts, &before.ending),
            (after.number, after.restarts, &after.ending)
        );
        let elapsed = Duration::from_secs_f64(after.began_seconds_ago - before.began_seconds_ago);
        assert!(elapsed.abs_diff(TIMEOUT / 2 + AT_ONCE) < AT_ONCE, "{elapsed:?}");
    }
    assert_eq!(case.round(1).0, Duration::ZERO);
    case.cluster.kill(0);
    let (_, hosts, restarts) = case.round(2);
    assert_eq!((hosts, restarts), (vec![2, 1], 2));
}

#[test]
fn a_round_finishes_without_its_coordinator() {
    let mut case = Case::running(2, 2, 2);
    case.cluster.server().stop();
    case.wait(2 * TIMEOUT);
    (0..2).for_each(|host| case.cluster.finish(host));
    (0..2).for_each(|host| assert_eq!(case.exit_of(host), NodeAction::Over(Outcome::Succeeded)));
}

#[test]
fn a_new_coordinator_starts_no_rival_from_spares() {
    let mut case = Case::running(1, 1, 2);
    case.cluster.hosts[0].shunned_since = Some(case.cluster.now);
    replace_coordinator(&mut case);
    case.wait(AT_ONCE);
    let newcomer = case.cluster.start(None);
    for host in [1, newcomer] {
        assert!(case.message_of(host).contains("round 0, which may still be running"));
    }
    assert_eq!(case.cluster.rounds.len(), 1);
}

#[test]
fn of_two_runs_the_younger_stops_whichever_the_coordinator_hears_of_first() {
    for first in [None, Some(0), Some(1)] {
        let mut case = Case::running(1, 1, 1);
        case.cluster.hosts[0].shunned_since = Some(case.cluster.now);
        replace_coordinator(&mut case);
        case.cluster.start(None);
        case.wait(2 * SILENCE);
        assert!(case.cluster.hosts.iter().all(|host| matches!(host.state, State::Working(..))));

        if let Some(first) = first {
            case.cluster.hosts[first].shunned_since = None;
            case.cluster.hosts[1 - first].shunned_since = Some(case.cluster.now);
            replace_coordinator(&mut case);
            case.wait(2 * SILENCE);
        }
        case.cluster.heal();
        assert_eq!(case.exit_of(1), NodeAction::Over(Outcome::Superseded));
        case.wait(TIMEOUT);
        assert_eq!(
            (&case.cluster.hosts[0].state, case.status().state),
            (&State::Working(0, 0), JobState::Running)
        );
    }
}

#[test]
fn of_two_rounds_of_one_run_the_higher_goes_on_or_else_the_one_that_is_known() {
    for (failures, winner) in [(0, 1), (1, 0)] {
        // Node 0 goes on alone, while node 1 is cut off and later finds an empty coordinator.
        let mut case = Case::running(1, 2, 2);
        case.cluster.hosts[1].cut_since = Some(case.cluster.now);
        case.round(1);
        for number in 2..2 + failures {
            case.cluster.fail(0);
            case.round(number);
        }
        case.cluster.heal();
        case.cluster.hosts[0].shunned_since = Some(case.cluster.now);
        replace_coordinator(&mut case);
        case.wait(3 * SILENCE);
        let rounds = [0, 1].map(|host| match case.cluster.hosts[host].state {
            State::Working(index, _) => index,
            ref other => panic!("{other:?}"),
        });

        case.cluster.heal();
        let (_, hosts, _) = case.round(2 + failures);
        let endings =
            [winner, 1 - winner].map(|host| case.cluster.rounds[rounds[host]].ending.clone());
        assert_eq!(endings, [Some(Ending::Grown), Some(Ending::Displaced)]);
        assert_eq!(hosts, [winner, 1 - winner]);
    }
}
