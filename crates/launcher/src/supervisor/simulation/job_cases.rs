//! Each rule of a job, in a history that is written out.

use std::time::Duration;

use musterpoint_proto::job::message::{JobCall, NodeCount, Outcome, Standing};
use musterpoint_proto::job::{Coordinator, NodeAction};
use musterpoint_proto::status;
use musterpoint_proto::wire::{decode, encode};

use super::cluster::{Cluster, SETTLE, SILENCE, State, TIMEOUT};

/// A few messages, each of which may be held up.
pub(crate) const AT_ONCE: Duration = Duration::from_millis(1200);

pub(crate) struct Case {
    pub(crate) cluster: Cluster,
}

impl Case {
    /// Starts `nodes` nodes, each once the one before has come.
    pub(crate) fn new(cluster: Cluster, nodes: usize) -> Self {
        let mut case = Self { cluster };
        for _ in 0..nodes {
            case.wait(SETTLE / 2);
            case.cluster.start(None);
        }
        case
    }

    pub(crate) fn running(min: usize, max: usize, nodes: usize) -> Self {
        let mut case = Self::new(Cluster::new(min, max), nodes);
        case.round(0);
        case.wait(SETTLE);
        case
    }

    pub(crate) fn wait(&mut self, time: Duration) {
        self.cluster.run_for(time);
    }

    /// Waits until this round runs. Gives the time taken, its hosts by rank, and its restarts.
    pub(crate) fn round(&mut self, number: u64) -> (Duration, Vec<usize>, u32) {
        let runs =
            |cluster: &Cluster| cluster.running().is_some_and(|s| s.round.id.number == number);
        let time = self.cluster.run_until(TIMEOUT, runs).expect("no such round");
        let store = self.cluster.running().unwrap();
        (time, store.slots.values().map(|&(host, _)| host).collect(), store.round.restarts)
    }

    pub(crate) fn status(&self) -> status::Job {
        let coordinator =
            self.cluster.servers.iter().rev().find_map(|server| server.coordinator.as_ref());
        coordinator.unwrap().describe("job", self.cluster.now).unwrap()
    }

    pub(crate) fn exit_of(&mut self, host: usize) -> NodeAction {
        self.cluster.run_until(2 * TIMEOUT, |c| !c.hosts[host].is_alive());
        let State::Exited(event) = &self.cluster.hosts[host].state else { panic!("it runs on") };
        event.clone()
    }

    pub(crate) fn exit_code(&mut self, host: usize) -> u8 {
        self.cluster.run_until(2 * TIMEOUT, |c| c.hosts[host].launcher.exit_code.is_some());
        self.cluster.hosts[host].launcher.exit_code.expect("it runs on")
    }

    pub(crate) fn message_of(&mut self, host: usize) -> String {
        match self.exit_of(host) {
            NodeAction::TimedOut(roster) => roster.unwrap().to_string(),
            NodeAction::Refused(conflict) => conflict.to_string(),
            NodeAction::Over(outcome) => outcome.to_string(),
            other => unreachable!("{other:?}"),
        }
    }
}

#[test]
fn a_round_forms_at_once_at_the_maximum_and_after_the_settle_time_below_it() {
    assert!(Case::new(Cluster::new(2, 3), 3).round(0).0 < AT_ONCE);
    let (time, hosts, _) = Case::new(Cluster::new(2, 3), 2).round(0);
    assert!((SETTLE..SETTLE + AT_ONCE).contains(&time), "{time:?}");
    assert_eq!(hosts, [0, 1]);
}

#[test]
fn a_spare_takes_the_lost_rank_and_the_survivors_keep_theirs() {
    for lost in 0..3 {
        let mut case = Case::running(3, 3, 4);
        case.wait(2 * TIMEOUT);
        case.cluster.kill(lost);
        let (_, hosts, restarts) = case.round(1);
        assert_eq!(hosts, Vec::from_iter((0..3).map(|host| if host == lost { 3 } else { host })));
        assert_eq!(restarts, 1);
    }
}

#[test]
fn growth_uses_no_restart_and_waits_for_the_settle_time() {
    let mut case = Case::running(1, 4, 2);
    case.cluster.start(None);
    let (time, hosts, restarts) = case.round(1);
    assert!(time >= SETTLE);
    assert_eq!((hosts, restarts), (vec![0, 1, 2], 0));
}

#[test]
fn a_round_does_not_grow_once_a_member_has_finished() {
    let mut case = Case::running(2, 3, 2);
    case.cluster.finish(1);
    let late = case.cluster.start(None);
    case.wait(TIMEOUT);
    case.cluster.finish(0);
    assert_eq!(case.exit_of(late), NodeAction::Over(Outcome::Succeeded));
    assert_eq!(case.cluster.rounds.len(), 1);
}

#[test]
fn failures_on_every_node_use_one_restart() {
    let mut case = Case::running(3, 3, 3);
    (0..3).for_each(|host| case.cluster.fail(host));
    assert_eq!(case.round(1).2, 1);
}

#[test]
fn with_no_restart_left_all_report_the_same_failure_even_one_that_returns_late() {
    let mut cluster = Cluster::new(3, 3);
    cluster.max_restarts = 1;
    let mut case = Case::new(cluster, 4);
    case.round(0);
    case.cluster.fail(0);
    case.round(1);
    case.cluster.hosts[3].shunned_since = Some(case.cluster.now);
    case.wait(2 * SILENCE);
    case.cluster.fail(2);
    let expected = case.message_of(0);
    assert!(
        expected.contains("rank 2 on host-2 exited") && expected.ends_with("no restart is left")
    );
    (0..3).for_each(|host| assert_eq!(case.message_of(host), expected));
    case.cluster.hosts[3].shunned_since = None;
    assert_eq!(case.message_of(3), expected);
    assert!((0..4).all(|host| case.exit_code(host) == 7));
}

#[test]
fn spares_do_not_take_over_a_round_that_is_out_of_reach() {
    let mut case = Case::running(1, 1, 2);
    case.cluster.hosts[0].shunned_since = Some(case.cluster.now);
    let newcomer = case.cluster.start(None);
    for host in [1, newcomer] {
        assert!(case.message_of(host).contains("round 0, which may still be running"));
    }
    assert_eq!(case.round(0).1, [0]);
}

#[test]
fn a_job_whose_nodes_were_all_killed_can_run_again_at_once() {
    let mut case = Case::running(2, 2, 2);
    (0..2).for_each(|host| case.cluster.kill(host));
    (0..2).for_each(|_| _ = case.cluster.start(None));
    let (time, mut hosts, restarts) = case.round(0);
    hosts.sort();
    assert!(time < 2 * AT_ONCE);
    assert_eq!((hosts, restarts), (vec![2, 3], 0));
}

#[test]
fn a_timeout_names_who_has_come_and_who_has_not() {
    let mut case = Case::new(Cluster::new(4, 4), 0);
    [2, 0].into_iter().for_each(|rank| _ = case.cluster.start(Some(rank)));
    assert_eq!(
        case.message_of(0),
        "2 of 4 nodes have come: 0 (host host-1, pid 1), 2 (host host-0, pid 1); missing node ranks 1, 3"
    );

    let mut case = Case::running(2, 2, 2);
    case.cluster.kill(1);
    assert_eq!(
        case.message_of(0),
        "1 of 2 nodes has come: 0 (host host-0, pid 1); missing node rank 1; not back: 1 (host host-1, pid 1)"
    );
}

#[test]
fn a_newcomer_in_conflict_is_refused_alone_and_names_both() {
    let mut case = Case::new(Cluster::new(2, 2), 0);
    case.cluster.start(Some(0));
    case.wait(SETTLE);
    let rival = case.cluster.start(Some(0));
    assert_eq!(
        case.message_of(rival),
        "this node (host host-1, pid 1) states node rank 0, and so does another (host host-0, pid 1)"
    );
    case.cluster.count = NodeCount { min: 2, max: 3 };
    let other = case.cluster.start(None);
    assert!(
        case.message_of(other).ends_with("has 2:3 nodes, but another (host host-0, pid 1) says 2")
    );
    assert!(case.cluster.hosts[0].is_alive());
}

#[test]
fn the_replacement_of_a_silent_node_gets_its_rank_within_the_silence_time() {
    let mut case = Case::new(Cluster::new(2, 2), 0);
    (0..2).for_each(|rank| _ = case.cluster.start(Some(rank)));
    case.round(0);
    case.cluster.hosts[1].cut_since = Some(case.cluster.now);
    case.cluster.start(Some(1));
    let (time, hosts, _) = case.round(1);
    assert!(time < SILENCE + 2 * AT_ONCE, "{time:?}");
    assert_eq!(hosts, [0, 2]);
}

#[test]
fn a_spare_goes_on_when_the_last_member_has_said_that_it_leaves() {
    let mut case = Case::running(1, 1, 2);
    case.cluster.leave(0);
    let (_, hosts, restarts) = case.round(1);
    assert_eq!((hosts, restarts), (vec![1], 1));
}

#[test]
fn a_node_with_no_rank_leaves_a_moment_for_the_one_that_states_it() {
    let mut case = Case::new(Cluster::new(2, 2), 1);
    case.cluster.start(Some(1));
    case.wait(SETTLE / 2);
    case.cluster.start(Some(0));
    assert_eq!(case.round(0).1, [2, 1]);
}

#[test]
fn a_node_that_has_lost_the_lead_does_not_guess_the_outcome() {
    for returns in [true, false] {
        let mut cluster = Cluster::new(2, 2);
        cluster.max_restarts = 0;
        let mut case = Case::new(cluster, 2);
        case.round(0);
        case.cluster.finish(1);
        case.wait(AT_ONCE);
        case.cluster.hosts[1].cut_since = Some(case.cluster.now);
        case.cluster.finish(0);
        case.wait(SILENCE + SILENCE / 4);
        case.cluster.hosts[1].cut_since.take_if(|_| returns);
        case.wait(2 * SILENCE);
        let exit =
            if returns { NodeAction::Over(Outcome::Succeeded) } else { NodeAction::TimedOut(None) };
        assert_eq!(case.cluster.hosts[1].state, State::Exited(exit));
    }
}

#[test]
fn a_rank_outside_its_round_is_a_violation() {
    let case = Case::running(1, 1, 1);
    for rank in [1, usize::MAX] {
        let call = JobCall::Leave(Box::new(
            Standing::Member(case.cluster.rounds[0].round.clone(), rank).into(),
        ));
        Coordinator::default().handle_input(0, call, |_| true, case.cluster.now).unwrap_err();
    }
}

#[test]
fn the_history_is_bounded_and_says_what_ended_each_round() {
    let mut case = Case::running(1, 1, 1);
    for number in 1..=20 {
        case.cluster.fail(0);
        case.round(number);
    }
    case.cluster.kill(0);
    case.wait(TIMEOUT);
    let job = case.status();
    assert!(job.rounds.iter().map(|round| round.number).eq(5..=20));
    assert_eq!(
        job.rounds[14].ending[0],
        "node 0 (host host-0, pid 1) failed: root cause: rank 0 on host-0 exited with code 7"
    );
    assert_eq!(
        job.rounds[15].ending,
        ["all its members were lost without a word: node 0 (host host-0, pid 1)"]
    );
    assert_eq!(
        (job.state, job.rounds[15].ended_seconds_ago.map(f64::round)),
        (status::JobState::OutOfTouch, Some(30.0))
    );
}

#[test]
fn a_coordinator_cannot_miss_more_nodes_than_a_job_can_have() {
    for (last, is_taken) in [(3, true), (usize::MAX, false)] {
        // A roster of 4:4 nodes, with none present and nobody named, that is gathering.
        let roster = encode(&(5_u8, [4_u8, 4, 0, 0], vec![(1_usize, last)], [0_u8; 5]));
        let mut cluster = Cluster::new(4, 4);
        let host = cluster.start(Some(0));
        let result = cluster.hosts[host].node.handle_input(decode(&roster).unwrap(), cluster.now);
        assert_eq!(result.is_ok(), is_taken, "{last}");
    }
}
