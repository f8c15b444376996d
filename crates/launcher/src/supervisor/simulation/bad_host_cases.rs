//! How a job gets round a bad host and spends its restarts, in histories that are written out.

use std::time::Duration;

use musterpoint_proto::job::message::{Growth, Policy, STEADY_AFTER};
use musterpoint_proto::status::NodeState;

use super::cluster::{Check, Cluster, Defect, End, Leak, SETTLE, Server, TIMEOUT};
use super::job_cases::{AT_ONCE, Case};
use crate::supervisor::Event;
use crate::supervisor::health::RETRY_INTERVAL;

const FAILS_AT_ONCE: Option<Defect> = Some(Defect { end: End::Failed, within: Duration::ZERO });
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn default_policy() -> Policy {
    Policy { excludes_nodes: true, max_pause: Duration::from_secs(60), ..Policy::default() }
}

pub(super) fn running(policy: Policy, mut cluster: Cluster, nodes: usize) -> Case {
    cluster.policy = policy;
    let mut case = Case::new(cluster, nodes);
    case.round(0);
    case.wait(SETTLE);
    case
}

fn with_checks(min: usize, max: usize, nodes: usize) -> Case {
    running(
        Policy { health_timeout: Some(CHECK_TIMEOUT), ..default_policy() },
        Cluster::new(min, max),
        nodes,
    )
}

impl Case {
    /// Has a worker of `host` fail, and gives the next round's hosts.
    fn fail(&mut self, host: usize) -> Vec<usize> {
        let next = self.cluster.running().unwrap().round.id.number + 1;
        self.cluster.fail(host);
        self.round(next).1
    }

    /// The nodes that are out, as the status has them.
    fn out(&self) -> Vec<(String, NodeState, String)> {
        let nodes = self.status().nodes.into_iter();
        nodes.filter_map(|node| Some((node.host, node.state, node.reason?))).collect()
    }
}

#[test]
fn a_host_that_is_the_root_cause_twice_running_gives_its_rank_to_a_spare() {
    let mut case = running(default_policy(), Cluster::new(3, 3), 4);
    for (host, next) in [(1, [0, 1, 2]), (2, [0, 1, 2]), (1, [0, 1, 2]), (1, [0, 3, 2])] {
        case.wait(STEADY_AFTER);
        assert_eq!(case.fail(host), next);
    }
    case.wait(3 * TIMEOUT);
    let why = "it was the root cause of round 3 and of the one before";
    assert_eq!(case.out(), [("host-1".into(), NodeState::Excluded, why.into())]);
    assert!(case.has_said(1, &format!("this node is excluded from the job, since {why}")));
    assert!(case.has_said(0, "the node (host host-1, pid 1) is excluded"));
    [0, 2, 3].into_iter().for_each(|host| case.cluster.finish(host));
    assert_eq!(case.exit_code(1), 0);
}

#[test]
fn a_job_shrinks_at_a_hardware_fault_and_takes_the_host_back_only_to_keep_its_minimum() {
    let mut case = running(default_policy(), Cluster::new(2, 3), 3);
    case.cluster.fail_as(0, End::Broke);
    assert_eq!(case.round(1).1, [2, 1]);
    case.wait(3 * TIMEOUT);
    assert_eq!(case.out()[0].2, "its hardware has failed in round 0");
    case.cluster.kill(2);
    assert_eq!(case.round(2).1, [0, 1]);
    assert!(case.has_said(0, "this node is no longer excluded"));
    assert_eq!(case.out(), []);
}

#[test]
fn a_host_comes_back_when_the_fault_follows_its_rank() {
    let mut case = running(default_policy(), Cluster::new(2, 2), 3);
    case.fail(1);
    assert_eq!(case.fail(1), [0, 2]);
    assert_eq!(case.fail(2), [0, 2]);
    case.wait(AT_ONCE);
    assert_eq!((case.out(), case.cluster.running().unwrap().round.restarts), (vec![], 3));
    assert!(case.has_said(1, "this node is no longer excluded"));
}

#[test]
fn a_job_regains_its_size_once_a_fault_of_one_rank_has_passed() {
    let mut case = running(default_policy(), Cluster::new(2, 5), 5);
    case.cluster.bad_rank = Some(0);
    case.wait(4 * STEADY_AFTER);
    case.cluster.bad_rank = None;
    let is_whole = |c: &Cluster| c.running().is_some_and(|store| store.round.size == 5);
    assert!(case.cluster.run_until(4 * STEADY_AFTER, is_whole).is_some(), "{:?}", case.out());
}

#[test]
fn hosts_that_an_outage_has_put_out_come_back_each_time() {
    let mut case = running(default_policy(), Cluster::new(2, 4), 4);
    for _ in 0..2 {
        // The hosts notice it in an order of their own.
        for host in [3, 3, 1, 1, 0] {
            case.fail(host);
        }
        assert_eq!(case.out().len(), 2);
        case.wait(4 * STEADY_AFTER);
        assert_eq!((case.out(), case.cluster.running().unwrap().round.size), (vec![], 4));
        case.fail(2);
        case.wait(2 * STEADY_AFTER);
    }
}

#[test]
fn two_bad_hosts_get_one_second_chance() {
    let mut case = running(default_policy(), Cluster::new(2, 4), 2);
    for _ in 0..2 {
        let host = case.cluster.start(None);
        case.cluster.hosts[host].launcher.defect = FAILS_AT_ONCE;
    }
    case.wait(4 * STEADY_AFTER);
    let settled = case.cluster.running().unwrap().round.clone();
    case.wait(8 * STEADY_AFTER);
    assert_eq!((&case.cluster.running().unwrap().round, case.out().len()), (&settled, 2));
}

#[test]
fn a_node_that_has_just_passed_its_check_takes_its_rank_with_no_other() {
    let mut case = with_checks(2, 3, 2);
    let late = case.cluster.start(None);
    case.round(1);
    assert_eq!(case.cluster.hosts[late].launcher.checks, 1);
}

#[test]
fn exclusions_outlive_the_coordinator() {
    for cluster in [Cluster::new(2, 2), Cluster::new(2, 2).with_etcd()] {
        let mut case = running(default_policy(), cluster, 3);
        let [good, bad] = [0, 1].map(|rank| case.cluster.running().unwrap().slots[&rank].0);
        case.fail(bad);
        let hosts = case.fail(bad);
        match case.cluster.elected() {
            Some(elected) => {
                case.cluster.hosts[elected].voter.as_mut().unwrap().partition = Some(Leak::Nothing)
            }
            None => {
                case.cluster.server().stop();
                case.cluster.servers.push(Server::standalone());
            }
        }
        case.wait(TIMEOUT / 3);
        case.cluster.heal();
        case.wait(TIMEOUT / 3);
        assert_eq!(case.fail(good), hosts);
        case.wait(AT_ONCE);
        assert_eq!(case.out()[0].0, format!("host-{bad}"));
    }
}

#[test]
fn newcomers_that_fail_at_once_are_put_out_and_use_no_restart() {
    let mut cluster = Cluster::new(2, 4);
    cluster.max_restarts = 0;
    let mut case = running(default_policy(), cluster, 2);
    for _ in 0..2 {
        let host = case.cluster.start(None);
        case.cluster.hosts[host].launcher.defect = FAILS_AT_ONCE;
    }
    case.wait(2 * TIMEOUT);
    let round = &case.cluster.running().unwrap().round;
    assert_eq!((round.size, round.restarts, case.out().len()), (2, 0, 2));
    assert!(case.has_said(0, "that node is new, so this uses no restart"));
    assert!(case.has_said(3, "its workers failed at once"));
}

#[test]
fn a_newcomer_that_has_worked_for_a_while_or_that_the_job_needs_uses_restarts() {
    let mut case = running(default_policy(), Cluster::new(2, 3), 2);
    let late = case.cluster.start(None);
    case.round(1);
    case.wait(3 * STEADY_AFTER);
    case.cluster.fail(late);
    assert_eq!(case.round(2).2, 1);

    let mut cluster = Cluster::new(2, 2);
    cluster.max_restarts = 2;
    let mut case = running(default_policy(), cluster, 3);
    case.cluster.hosts[2].launcher.defect = FAILS_AT_ONCE;
    case.cluster.kill(1);
    assert_eq!(case.exit_code(0), 7);
}

#[test]
fn three_restarts_come_at_once_and_then_pauses_grow_until_a_round_lasts() {
    let mut case = running(default_policy(), Cluster::new(1, 1), 1);
    for pauses in [&[0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60][..], &[0, 0, 0, 1]] {
        for &pause in pauses {
            let (failed_at, pause) = (case.cluster.now, Duration::from_secs(pause));
            case.cluster.fail(0);
            case.cluster.tick();
            case.cluster.run_until(3 * TIMEOUT, |cluster| cluster.running().is_some()).unwrap();
            let took = case.cluster.now - failed_at;
            assert!((pause..pause + 2 * AT_ONCE).contains(&took), "{took:?} for {pause:?}");
        }
        case.wait(STEADY_AFTER + AT_ONCE);
    }
    assert!(case.has_said(0, "so the next waits for 32s"));
}

#[test]
fn a_fatal_exit_code_ends_the_job_on_every_node() {
    let policy = Policy { fatal_exit_codes: [7].into(), ..default_policy() };
    let mut case = running(policy, Cluster::new(2, 2), 3);
    case.cluster.fail_as(0, End::Broke);
    case.round(1);
    case.cluster.fail(1);
    assert_eq!([0, 1, 2].map(|host| case.exit_code(host)), [7; 3]);
    assert!(case.has_said(0, "no restart, for --fatal-exit-codes"));
}

#[test]
fn a_job_grows_only_when_it_chooses() {
    for (growth, grows) in [(Growth::After("saved".into()), true), (Growth::Never, false)] {
        let mut case = running(Policy { growth, ..default_policy() }, Cluster::new(2, 3), 2);
        let offer = |case: &mut Case| {
            case.cluster.hosts[1].launcher.events.extend(grows.then_some(Event::MayGrow))
        };
        offer(&mut case);
        case.cluster.start(None);
        case.wait(2 * TIMEOUT);
        assert_eq!(case.cluster.running().unwrap().round.id.number, 0);
        offer(&mut case);
        if !grows {
            case.cluster.fail(0);
        }
        let (_, hosts, restarts) = case.round(1);
        assert_eq!((hosts.len(), restarts), (3, u32::from(!grows)));
    }
}

#[test]
fn a_node_that_fails_its_check_after_a_failed_round_stays_out_until_it_passes() {
    let mut case = with_checks(2, 3, 3);
    case.cluster.hosts[1].launcher.check = Check::Fails;
    assert_eq!(case.fail(0), [0, 2]);
    case.wait(3 * TIMEOUT);
    assert_eq!(
        case.out(),
        [("host-1".into(), NodeState::Unfit, "its health check has failed".into())]
    );
    case.cluster.hosts[1].launcher.check = Check::Passes;
    let (time, hosts, restarts) = case.round(2);
    assert!(time < RETRY_INTERVAL + 4 * AT_ONCE, "{time:?}");
    assert_eq!((hosts.len(), restarts), (3, 1));
    assert_eq!(case.cluster.hosts[0].launcher.checks, 2, "growth casts no doubt on a member");
}

#[test]
fn a_spare_is_checked_again_before_it_takes_a_rank() {
    for check in [Check::Fails, Check::Hangs] {
        let mut case = with_checks(2, 2, 4);
        case.wait(TIMEOUT);
        case.cluster.hosts[2].launcher.check = check;
        case.cluster.kill(1);
        let (_, hosts, restarts) = case.round(2);
        assert_eq!((hosts, restarts), (vec![0, 3], 1));
        assert!(case.cluster.hosts[2].launcher.workers.is_empty());
        case.wait(TIMEOUT);
        assert_eq!(case.cluster.hosts[2].launcher.checks > 2, check == Check::Fails);
    }
}

#[test]
fn a_job_that_times_out_names_the_node_that_is_unhealthy() {
    let mut cluster = Cluster::new(2, 2);
    cluster.policy.health_timeout = Some(CHECK_TIMEOUT);
    let [_, bad] = [(); 2].map(|()| cluster.start(None));
    cluster.hosts[bad].launcher.check = Check::Hangs;
    let message = Case { cluster }.message_of(0);
    assert!(
        message.ends_with(
            "(host host-1, pid 1) stays out, since its health check has not ended within 5s"
        ),
        "{message}"
    );
}
