//! Jobs whose coordinator is elected, in histories that are written out.

use std::time::Duration;

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::election::View;
use musterpoint_proto::job::message::{Order, Outcome};

use super::cluster::{Cluster, GRACE, Leak, SETTLE, SILENCE, State};
use super::job_cases::{AT_ONCE, Case};

const NAME_HOLD: Duration = Duration::from_secs(600);

/// Node 0 is elected.
fn running(min: usize, max: usize, nodes: usize) -> Case {
    let mut case = Case::new(Cluster::new(min, max).with_etcd(), nodes);
    case.round(0);
    case.wait(SETTLE);
    assert_eq!(case.cluster.elected(), Some(0));
    case
}

fn cut_from_etcd(case: &mut Case, host: usize) {
    case.cluster.hosts[host].voter.as_mut().unwrap().partition = Some(Leak::Nothing);
}

fn cut_from_all(case: &mut Case, host: usize) {
    cut_from_etcd(case, host);
    case.cluster.hosts[host].cut_since = Some(case.cluster.now);
}

#[test]
fn the_elected_node_may_be_killed_and_the_history_goes_on() {
    let mut case = running(2, 3, 3);
    case.cluster.fail(1);
    case.round(1);
    case.wait(SETTLE);
    case.cluster.kill(0);
    let (time, hosts, restarts) = case.round(2);
    assert!(time < GRACE + 2 * AT_ONCE, "{time:?}");
    assert_eq!((hosts, restarts), (vec![2, 1], 2));
    assert!(case.status().rounds.iter().map(|round| round.has_failed).eq([true, true, false]));
}

#[test]
fn a_node_without_the_quorum_starts_no_round_even_if_one_is_enough() {
    for lost in [0, 1] {
        let mut case = running(1, 2, 2);
        cut_from_all(&mut case, lost);
        assert_eq!(case.round(1).1, [1 - lost]);
        assert!(matches!(case.exit_of(lost), NodeAction::TimedOut(_)));
        assert_eq!(case.cluster.rounds.len(), 2);
    }
}

#[test]
fn a_node_that_reaches_the_coordinator_but_not_etcd_is_left_out() {
    let mut case = running(1, 2, 2);
    cut_from_etcd(&mut case, 1);
    case.cluster.fail(0);
    assert_eq!(case.round(2).1, [0]);
    assert_eq!(case.cluster.rounds[1].formed_at, None);
}

#[test]
fn a_whole_round_goes_on_while_etcd_is_away_even_if_its_record_expires() {
    let mut case = running(2, 2, 2);
    (0..2).for_each(|host| cut_from_etcd(&mut case, host));
    case.wait(NAME_HOLD + NAME_HOLD / 10);
    assert_eq!(case.cluster.etcd.as_ref().unwrap().keys, View::default());
    case.cluster.heal();
    case.wait(2 * SILENCE);
    assert_eq!(case.round(0).0, Duration::ZERO);
    case.cluster.fail(1);
    assert_eq!(case.round(1).2, 1);
}

#[test]
fn the_record_lasts_for_as_long_as_the_job_runs() {
    let mut case = running(1, 1, 1);
    let before = case.cluster.etcd.as_ref().unwrap().keys.clone();
    case.wait(NAME_HOLD + SETTLE);
    assert_eq!(case.cluster.etcd.as_ref().unwrap().keys, before);
}

#[test]
fn an_elected_node_that_only_etcd_can_reach_gives_way() {
    let mut case = running(2, 3, 3);
    case.cluster.hosts[0].cut_since = Some(case.cluster.now);
    let (time, hosts, _) = case.round(1);
    assert!(time < SILENCE + GRACE + 3 * AT_ONCE, "{time:?}");
    assert_eq!(hosts, [2, 1]);
}

#[test]
fn a_node_that_returns_late_does_not_run_the_job_again() {
    for (away, outcome) in [(0, Outcome::Succeeded), (60, Outcome::Forgotten)] {
        let mut case = running(1, 2, 2);
        case.cluster.toggle_pause(1);
        case.round(1);
        case.cluster.finish(0);
        case.wait(Duration::from_secs(away) + SILENCE);
        case.cluster.heal();
        assert_eq!(case.exit_of(1), NodeAction::Over(outcome));
        assert_eq!(case.cluster.rounds.len(), 2);
    }
}

#[test]
fn newcomers_wait_for_a_round_that_is_out_of_reach() {
    let mut case = running(1, 1, 1);
    cut_from_all(&mut case, 0);
    let newcomer = case.cluster.start(None);
    assert!(case.message_of(newcomer).contains("round 0, which may still be running"));

    case.wait(NAME_HOLD);
    let heir = case.cluster.start(None);
    case.wait(2 * AT_ONCE);
    case.cluster.heal();
    assert_eq!(case.exit_of(0), NodeAction::Over(Outcome::Superseded));
    assert_eq!(case.cluster.hosts[heir].state, State::Working(1, 0));
}

#[test]
fn a_job_whose_nodes_have_all_gone_can_soon_run_again() {
    for end in [Cluster::kill, Cluster::leave] {
        let mut case = running(2, 2, 2);
        (0..2).for_each(|host| end(&mut case.cluster, host));
        (0..2).for_each(|_| _ = case.cluster.start(None));
        let (time, _, restarts) = case.round(0);
        assert!(time < 3 * SILENCE + 2 * AT_ONCE && restarts == 0, "{time:?}");
    }
}

#[test]
fn a_spare_goes_on_when_the_only_member_is_elected_and_leaves() {
    let mut case = running(1, 1, 2);
    case.cluster.leave(0);
    let (_, hosts, restarts) = case.round(1);
    assert_eq!((hosts, restarts), (vec![1], 1));
}

#[test]
fn a_spare_does_not_take_an_only_member_that_resigns_and_succeeds_for_dead() {
    let mut case = running(1, 1, 2);
    cut_from_etcd(&mut case, 0);
    let has_resigned = |cluster: &Cluster| cluster.servers[0].coordinator.is_none();
    case.cluster.run_until(2 * SILENCE, has_resigned).unwrap();
    // The spare finds the round's port closed, as it would after a death.
    case.cluster.toggle_pause(1);
    case.cluster.finish(0);
    assert_eq!(case.exit_of(0), NodeAction::Over(Outcome::Succeeded));
    case.cluster.toggle_pause(1);
    assert!(case.message_of(1).contains("round 0"));
    assert_eq!(case.cluster.rounds.len(), 1);
}

#[test]
fn an_elected_node_that_is_cut_off_does_not_fail_a_run_that_goes_on() {
    let mut case = Case::new(Cluster::new(1, 2).with_etcd(), 0);
    case.cluster.max_restarts = 0;
    for rank in [1, 0] {
        case.cluster.start(Some(rank));
        case.wait(SETTLE / 2);
    }
    assert_eq!((case.round(0).1, case.cluster.elected()), (vec![1, 0], Some(0)));

    // The lead gets the order and ends the round, which the elected node never hears.
    let (now, elected) = (case.cluster.now, &mut case.cluster.hosts[0]);
    (elected.cut_since, elected.leak) = (Some(now), Leak::Outgoing);
    case.cluster.steer(Order::Restart(None));
    case.wait(SILENCE * 3 / 4);
    cut_from_etcd(&mut case, 0);
    assert!(matches!(case.exit_of(0), NodeAction::TimedOut(_)));
    assert_eq!(case.round(1).1, [1]);
}
