//! Leases, outcomes and stuck output, in histories that are written out.

use std::time::Duration;

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::message::Outcome;
use nix::sys::signal::{SIGKILL, SIGTERM};

use super::cluster::{
    Cluster, End, GRACE, Leak, SETTLE, SILENCE, Server, State, TICK, TIMEOUT, Temper,
};
use super::job_cases::{AT_ONCE, Case};
use crate::supervisor::KILL_TIMEOUT;

const SUCCEEDED: NodeAction = NodeAction::Over(Outcome::Succeeded);

/// A running job whose workers ignore SIGTERM, and have a grace that is far longer than the lease.
fn stubborn(mut cluster: Cluster, nodes: usize) -> Case {
    cluster.grace = 5 * SILENCE;
    let mut case = Case::new(cluster, nodes);
    (0..nodes).for_each(|host| case.cluster.set_temper(host, Temper::Ignores));
    case.round(0);
    case.wait(SETTLE);
    case
}

impl Case {
    fn cut(&mut self, host: usize) {
        self.cluster.hosts[host].cut_since = Some(self.cluster.now);
    }

    pub(super) fn has_said(&self, host: usize, text: &str) -> bool {
        self.cluster.hosts[host].launcher.said.iter().any(|said| said.contains(text))
    }

    /// Waits until the host's first worker has ended. Gives how, and the time since its SIGTERM.
    fn end_of_worker(&mut self, host: usize) -> (End, Duration) {
        self.cluster.run_until(TIMEOUT, |c| c.hosts[host].launcher.workers[0].ended.is_some());
        let worker = &self.cluster.hosts[host].launcher.workers[0];
        let ((end, at), (signal, since)) = (worker.ended.unwrap(), worker.signals[0]);
        assert_eq!(signal, SIGTERM);
        (end, at - since)
    }
}

#[test]
fn a_lost_host_costs_the_silence_time_whatever_its_workers_do() {
    let faults: [fn(&mut Case, usize); 3] = [
        Case::cut,
        |case, host| case.cluster.hosts[host].is_frozen = true,
        |case, host| {
            case.cut(host);
            case.cluster.hosts[host].leak = Leak::Outgoing;
        },
    ];
    for (index, (fault, lost)) in faults.iter().flat_map(|f| [(f, 0), (f, 2)]).enumerate() {
        let mut case = stubborn(Cluster::new(2, 3), 3);
        (0..3).filter(|&h| h != lost).for_each(|host| case.cluster.set_temper(host, Temper::Obeys));
        fault(&mut case, lost);
        assert!(case.round(1).0 < SILENCE + 2 * AT_ONCE, "case {index}");
        let signals = case.cluster.hosts[lost].launcher.workers[0].signals.iter();
        assert!(signals.map(|&(signal, _)| signal).eq([SIGTERM, SIGKILL]), "case {index}");
    }
}

#[test]
fn an_outage_of_most_of_the_silence_time_is_ridden_out() {
    for (host, phase) in (0..2).flat_map(|host| (0..8).map(move |phase| (host, phase))) {
        let mut case = Case::running(2, 2, 2);
        case.wait(phase * TICK);
        case.cluster.hosts[host].is_frozen = true;
        // Each message takes a tick or more here, which is far more than on a network.
        case.wait(SILENCE * 3 / 5);
        case.cluster.heal();
        case.wait(2 * SILENCE);
        assert_eq!(case.round(0).0, Duration::ZERO);
    }
}

#[test]
fn a_launcher_that_thaws_takes_no_exit_for_success_and_rejoins() {
    for (nodes, frozen) in [(1, 0), (2, 0), (2, 1)] {
        let mut case = Case::running(nodes, nodes, nodes);
        case.cluster.set_temper(frozen, Temper::Saves(Duration::ZERO));
        case.cluster.hosts[frozen].is_frozen = true;
        case.wait(3 * SILENCE);
        assert_eq!(case.end_of_worker(frozen).0, End::Saved);
        case.cluster.heal();
        assert_eq!(case.round(1).2, 1);
        assert!(
            case.has_said(
                frozen,
                &format!("node {frozen} (host host-{frozen}, pid 1) fell silent")
            )
        );
    }
}

#[test]
fn workers_have_their_whole_grace_for_as_long_as_their_node_reaches_the_coordinator() {
    let losses: [fn(&mut Case); 4] = [
        |case| case.cluster.leave(0),
        |case| case.cluster.kill(0),
        |case| case.cut(0),
        |case| case.cut(2),
    ];
    for (index, lose) in losses.into_iter().enumerate() {
        let mut case = stubborn(Cluster::new(2, 3), 3);
        case.cluster.set_temper(1, Temper::Saves(4 * SILENCE));
        lose(&mut case);
        let (end, time) = case.end_of_worker(1);
        // The lease leaves only a few ticks to ask for the first extension.
        assert!(end == End::Saved || (index >= 2 && time < SILENCE / 10), "case {index}: {time:?}");
    }
}

#[test]
fn without_a_coordinator_the_grace_ends_with_the_lease() {
    let mut case = stubborn(Cluster::new(2, 2), 2);
    case.cluster.server().stop();
    case.cluster.leave(0);
    let (end, time) = case.end_of_worker(1);
    assert!(end == End::Signalled && (SILENCE / 2..SILENCE).contains(&time), "{time:?}");
    assert!(case.has_said(1, "the grace ends with the lease"));
}

#[test]
fn a_node_that_freezes_while_its_workers_stop_holds_up_the_next_round_until_they_are_killed() {
    for replaces_coordinator in [false, true] {
        let mut case = stubborn(Cluster::new(1, 2), 2);
        case.cluster.set_temper(0, Temper::Obeys);
        case.cluster.start(None);
        case.wait(AT_ONCE);
        case.cluster.leave(0);
        case.wait(2 * SILENCE);
        assert!(case.cluster.hosts[1].launcher.workers[0].is_running());
        case.cluster.hosts[1].is_frozen = true;
        if replaces_coordinator {
            case.cluster.server().stop();
            case.cluster.servers.push(Server::standalone());
            case.cluster.run_for(2 * SILENCE);
            case.cluster.heal();
        }
        assert!(case.round(1).0 < SILENCE + SETTLE + 2 * AT_ONCE);
    }
}

#[test]
fn launchers_that_are_killed_together_cost_no_lease() {
    let mut case = Case::running(1, 4, 4);
    [0, 2].into_iter().for_each(|host| case.cluster.kill(host));
    assert!(case.round(1).0 < SILENCE);
}

#[test]
fn a_node_whose_worker_cannot_be_killed_stays_out_until_that_has_ended() {
    let mut case = Case::running(1, 2, 2);
    case.cluster.set_temper(1, Temper::Unkillable);
    case.cluster.fail(0);
    let (time, hosts, _) = case.round(1);
    assert!(time < 2 * GRACE + KILL_TIMEOUT + 2 * AT_ONCE && hosts == [0], "{time:?}");
    assert!(case.has_said(1, "SIGKILL has not ended rank 1 within 5s"));
    case.wait(TIMEOUT / 2);
    assert_eq!(case.round(1).0, Duration::ZERO);
    case.cluster.set_temper(1, Temper::Obeys);
    assert_eq!((case.round(2).1, case.has_said(1, "this node rejoins")), (vec![0, 1], true));
}

#[test]
fn a_lead_that_is_cut_off_as_the_round_finishes_does_not_call_it_a_success() {
    let mut case = Case::running(1, 2, 2);
    case.cluster.finish(1);
    case.wait(AT_ONCE);
    case.cut(0);
    case.cluster.finish(0);
    assert_eq!(case.round(1).1, [1]);
    assert_eq!(case.exit_code(0), 1);
    case.cluster.finish(1);
    assert_eq!(case.exit_code(1), 0);
}

#[test]
fn a_success_that_a_member_has_missed_stands_once_the_coordinator_has_recorded_it() {
    for cluster in [Cluster::new(2, 2), Cluster::new(2, 2).with_etcd()] {
        let mut case = Case::new(cluster, 2);
        case.round(0);
        case.cluster.finish(1);
        case.wait(AT_ONCE);
        case.cut(1);
        case.cluster.finish(0);
        assert_eq!(case.exit_code(0), 0);
        case.cluster.heal();
        assert_eq!((case.exit_of(1), case.cluster.rounds.len()), (SUCCEEDED, 1));
    }
}

#[test]
fn a_new_coordinator_does_not_run_again_what_the_last_may_have_called_a_success() {
    for has_finished in [true, false] {
        let mut case = Case::running(1, 2, 2);
        if has_finished {
            case.cluster.finish(1);
        }
        case.wait(AT_ONCE);
        case.cut(1);
        case.cluster.finish(0);
        case.wait(SILENCE + AT_ONCE / 2);
        case.cluster.kill(0);
        case.cluster.server().stop();
        case.cluster.servers.push(Server::standalone());
        case.cluster.heal();
        match has_finished {
            true => assert!(case.message_of(1).contains("round 0 may have succeeded")),
            false => assert_eq!(case.round(1).1, [1]),
        }
    }
}

#[test]
fn a_spare_takes_over_at_once_from_the_only_member_if_that_is_killed() {
    for cluster in [Cluster::new(1, 1), Cluster::new(1, 1).with_etcd()] {
        let mut case = Case::new(cluster, 2);
        case.round(0);
        case.wait(2 * SETTLE);
        case.cluster.kill(0);
        let (time, hosts, restarts) = case.round(1);
        assert!(time < 3 * AT_ONCE && (hosts, restarts) == (vec![1], 1), "{time:?}");
    }
}

#[test]
fn a_spare_does_not_take_over_from_a_member_that_has_succeeded_unseen() {
    let mut case = Case::running(1, 1, 2);
    case.cluster.hosts[0].shunned_since = Some(case.cluster.now);
    case.wait(2 * SILENCE);
    case.cluster.finish(0);
    assert_eq!((case.exit_code(0), case.exit_code(1), case.cluster.rounds.len()), (0, 1, 1));
}

#[test]
fn a_coordinator_that_thaws_does_not_take_members_that_have_succeeded_for_dead() {
    let mut case = Case::running(2, 2, 4);
    case.cluster.server().is_paused = true;
    case.wait(2 * SILENCE);
    (0..2).for_each(|host| case.cluster.finish(host));
    assert_eq!([0, 1].map(|host| case.exit_code(host)), [0, 0]);
    case.cluster.heal();
    assert_eq!([2, 3].map(|host| case.exit_code(host)), [1, 1]);
    assert_eq!(case.cluster.rounds.len(), 1);
}

#[test]
fn a_job_whose_hosts_were_all_lost_in_silence_can_run_again_after_the_silence_time() {
    for cluster in [Cluster::new(2, 2), Cluster::new(2, 2).with_etcd()] {
        let mut case = Case::new(cluster, 2);
        case.round(0);
        (0..2).for_each(|host| case.cut(host));
        (0..2).for_each(|host| case.cluster.kill(host));
        case.wait(2 * SILENCE);
        case.cluster.heal();
        (0..2).for_each(|_| _ = case.cluster.start(None));
        let (time, ..) = case.round(0);
        assert!((SILENCE..SILENCE + 4 * AT_ONCE).contains(&time), "{time:?}");
    }
}

#[test]
fn the_saved_verdict_is_the_jobs_whatever_a_lost_lead_makes_of_it() {
    for (restarts, is_frozen) in [(0, true), (0, false), (1, true), (1, false)] {
        let mut cluster = Cluster::new(1, 2);
        cluster.max_restarts = restarts;
        let mut case = Case::new(cluster, 2);
        case.round(0);
        match is_frozen {
            true => case.cluster.hosts[0].is_frozen = true,
            false => case.cut(0),
        }
        case.wait(3 * SILENCE);
        case.cluster.heal();
        case.wait(2 * SILENCE + SETTLE);
        let saved = case.cluster.saved.values().next().unwrap();
        assert!(saved.starts_with("node 0 (host host-0, pid 1) fell silent"), "{saved}");
    }
}

#[test]
fn stuck_output_holds_up_neither_a_restart_nor_a_signal() {
    let mut case = Case::running(2, 2, 2);
    (0..2).for_each(|host| case.cluster.hosts[host].launcher.is_output_stuck = true);
    case.cluster.fail(1);
    assert!(case.round(1).0 < 2 * AT_ONCE);
    let signalled = case.cluster.now;
    case.cluster.leave(0);
    assert_eq!(case.exit_code(0), 143);
    assert!((GRACE..GRACE + AT_ONCE).contains(&(case.cluster.now - signalled)));
    assert!(case.has_said(0, "output is lost") && case.cluster.hosts[0].state == State::Dead);
}
