//! What operators' orders do, and what is published, in histories that are written out.

use musterpoint_proto::job::message::{Answer, Order, Policy};
use musterpoint_proto::status::JobState;

use super::bad_host_cases::{default_policy, running};
use super::cluster::{Cluster, End, GRACE, SILENCE, Server, TIMEOUT, Temper};
use super::job_cases::{AT_ONCE, Case};

fn both(min: usize, max: usize, nodes: usize) -> [Case; 2] {
    let policy = Policy { reports_events: true, ..default_policy() };
    [Cluster::new(min, max), Cluster::new(min, max).with_etcd()]
        .map(|cluster| running(policy.clone(), cluster, nodes))
}

fn drain(host: &str, is_forced: bool) -> Order {
    Order::Drain { host: host.into(), is_forced }
}

impl Case {
    /// Gives the last answer to `order`, in words.
    fn order(&mut self, order: Order) -> String {
        self.cluster.answers.clear();
        self.cluster.steer(order);
        self.answer()
    }

    fn answer(&mut self) -> String {
        let is_last = |answer: &Answer| !matches!(answer, Answer::Taken(_));
        self.cluster.run_until(TIMEOUT, |cluster| cluster.answers.iter().any(is_last));
        match self.cluster.answers.last() {
            Some(Answer::Done(_, effect)) => effect.to_string(),
            Some(Answer::Declined(objection)) => objection.to_string(),
            other => panic!("{other:?}"),
        }
    }

    /// Each event's name, with its cause or its outcome.
    fn published(&mut self) -> String {
        self.cluster.run_until(3 * TIMEOUT, |cluster| cluster.alive().is_empty());
        self.wait(AT_ONCE);
        let words = self
            .cluster
            .published
            .iter()
            .flat_map(|event| ["event", "cause", "outcome"].map(|key| event[key].as_str()));
        Vec::from_iter(words.flatten()).join(" ")
    }
}

#[test]
fn a_stop_gives_workers_their_grace_and_ends_every_launcher_and_spare() {
    for mut case in both(2, 2, 3) {
        (0..3).for_each(|host| case.cluster.set_temper(host, Temper::Saves(GRACE / 2)));
        assert_eq!(case.order(Order::Stop), "stopped");
        let mut workers = case.cluster.hosts.iter().flat_map(|host| &host.launcher.workers);
        assert!(workers.all(|worker| matches!(worker.ended, Some((End::Saved, _)))));
        assert_eq!([0, 1, 2].map(|host| case.exit_code(host)), [1; 3]);
        assert!((0..3).all(|host| case.has_said(host, "the job was stopped by ada@desk")));
        assert_eq!(case.published(), "round_started round_ended stopped outcome stopped");
    }
}

#[test]
fn a_stop_holds_if_a_failure_comes_first_or_no_round_has_formed_and_may_be_repeated() {
    let [mut failing, _] = both(2, 2, 2);
    failing.cluster.kill(1);
    let mut waiting = Case::new(Cluster::new(3, 3), 2);
    waiting.wait(AT_ONCE);
    for mut case in [failing, waiting] {
        assert_eq!(case.order(Order::Stop), "stopped");
        assert_eq!((case.exit_code(0), case.status().state), (1, JobState::Stopped));
        assert_eq!(case.order(Order::Stop), "had ended already: stopped by ada@desk");
        assert_eq!(case.order(Order::Restart(None)), "the job has ended: stopped by ada@desk");
    }
}

#[test]
fn a_restart_uses_none_and_is_done_once_however_often_it_is_repeated() {
    for mut case in both(2, 2, 2) {
        let first = case.cluster.running().unwrap().round.id;
        for _ in 0..2 {
            assert_eq!(
                case.order(Order::Restart(Some(first))),
                "restarted: round 1 runs on 2 nodes"
            );
        }
        assert_eq!(case.round(1).2, 0);
    }
}

#[test]
fn a_drained_host_stays_out_under_the_next_coordinator_until_that_is_undone() {
    let [mut case, _] = both(2, 3, 4);
    assert_eq!(
        case.order(drain("HOST-1.example.org ", false)),
        "host-1 is drained; round 1 runs on 3 nodes without it"
    );
    assert_eq!(case.round(1).1, [0, 3, 2]);
    assert_eq!(
        case.order(drain("host-2", false)),
        "host-2 is drained; round 2 runs on 2 nodes without it"
    );
    assert_eq!(
        case.order(drain("host-2", false)),
        "host-2 is drained; round 2 runs on 2 nodes without it"
    );
    assert!(case.order(drain("host-3", false)).starts_with("that would leave 1 of the 2 nodes"));
    assert!(
        case.order(drain("host-9", false))
            .ends_with(r#"the hosts are "host-0", "host-1", "host-2", "host-3""#)
    );

    assert_eq!(case.order(Order::Undrain("host-1".into())), "host-1 may have a rank again");
    case.round(3);
    case.cluster.server().stop();
    case.cluster.servers.push(Server::standalone());
    case.wait(TIMEOUT / 3);
    case.cluster.fail(0);
    let (_, hosts, restarts) = case.round(4);
    assert_eq!((hosts, restarts), (vec![0, 3, 1], 1));
    assert_eq!(case.order(Order::Undrain("host-1".into())), "host-1 was not kept out");
    assert!(case.has_said(2, "ada@desk has drained this host"));
}

#[test]
fn a_forced_drain_leaves_the_job_waiting_and_the_host_is_not_called_back() {
    for mut case in both(2, 2, 2) {
        assert_eq!(
            case.order(drain("host-1", true)),
            "host-1 is drained; the job waits for more nodes"
        );
        case.wait(TIMEOUT / 2);
        assert!(case.cluster.running().is_none());
        let new = case.cluster.start(None);
        assert!(case.round(1).1.contains(&new));
    }
}

#[test]
fn a_drain_that_is_undone_before_its_effect_fails() {
    let [mut case, _] = both(1, 2, 2);
    case.cluster.steer(drain("host-1", false));
    case.cluster.steer(Order::Undrain("host-1".into()));
    assert_eq!(case.answer(), "the drain was undone before it had its effect");
}

#[test]
fn a_host_can_be_drained_after_its_launcher_has_died_and_stays_in_the_status() {
    for mut case in both(1, 2, 2) {
        case.cluster.kill(1);
        case.round(1);
        assert_eq!(
            case.order(drain("host-1", false)),
            "host-1 is drained; round 1 runs on 1 node without it"
        );
        assert_eq!(case.status().drained_hosts["host-1"], "ada@desk");
    }
}

#[test]
fn an_order_uses_no_restart_though_the_lead_is_frozen() {
    let frozen = |max_restarts| {
        let mut cluster = Cluster::new(2, 2);
        cluster.max_restarts = max_restarts;
        let mut case = running(Policy { reports_events: true, ..default_policy() }, cluster, 3);
        case.cluster.hosts[0].is_frozen = true;
        case
    };
    let mut case = frozen(1);
    assert_eq!(
        case.order(drain("host-0", false)),
        "host-0 is drained; round 1 runs on 2 nodes without it"
    );
    assert_eq!(
        (&case.cluster.published[1]["cause"], case.status().restarts_left),
        (&"drained".into(), Some(1))
    );
    assert_eq!(frozen(1).order(Order::Restart(None)), "restarted: round 1 runs on 2 nodes");
    assert_eq!(frozen(0).order(Order::Stop), "stopped");
    assert!(frozen(0).order(Order::Restart(None)).ends_with("no restart is left"));
}

#[test]
fn an_order_for_a_job_that_is_out_of_touch_fails_and_holds_for_members_that_come_back() {
    let out_of_touch = |order| {
        let [mut case, _] = both(1, 2, 2);
        (0..2).for_each(|host| case.cluster.hosts[host].shunned_since = Some(case.cluster.now));
        case.wait(3 * SILENCE);
        assert_eq!(case.status().state, JobState::OutOfTouch);
        assert!(case.order(order).starts_with("the coordinator hears from none of its members"));
        case.cluster.heal();
        case
    };
    assert_eq!(out_of_touch(Order::Stop).exit_code(0), 1);
    assert_eq!(out_of_touch(Order::Restart(None)).round(1).2, 0);
    assert_eq!(out_of_touch(drain("host-1", false)).round(1).1, [0]);
}

#[test]
fn a_stop_that_is_waiting_also_ends_the_launchers_that_replace_dead_ones() {
    let [mut case, _] = both(2, 2, 2);
    (0..2).for_each(|host| case.cluster.kill(host));
    case.wait(SILENCE / 4);
    case.cluster.steer(Order::Stop);
    let new = case.cluster.start(None);
    assert_eq!((&*case.answer(), case.exit_code(new)), ("stopped", 1));
}

#[test]
fn a_stop_leaves_a_job_that_has_failed_as_it_is() {
    let [mut case, _] = both(2, 2, 2);
    case.cluster.kill(1);
    case.exit_code(0);
    assert_eq!(case.order(Order::Stop), "had ended already: its nodes have all left");
    assert_eq!(case.status().state, JobState::Failed);
    (0..2).for_each(|_| _ = case.cluster.start(None));
    case.round(0);
}

#[test]
fn each_event_is_published_once_for_the_job() {
    for mut case in both(2, 2, 3) {
        let [lead, other] = [0, 1].map(|rank| case.cluster.running().unwrap().slots[&rank].0);
        case.cluster.fail_as(other, End::Broke);
        case.round(1);
        case.wait(AT_ONCE);
        case.cluster.kill(lead);
        case.round(2).1.into_iter().for_each(|host| case.cluster.finish(host));
        let published =
            case.published().replace("round_started excluded", "excluded round_started");
        assert_eq!(
            published,
            "round_started round_ended hardware root_cause excluded round_started round_ended node root_cause \
             round_started round_ended finished outcome succeeded"
        );
    }
}

#[test]
fn a_jobs_failure_is_published_with_no_coordinator_and_with_no_round() {
    let mut cluster = Cluster::new(3, 3);
    cluster.max_restarts = 0;
    let mut case = running(Policy { reports_events: true, ..Policy::default() }, cluster, 4);
    case.cluster.server().stop();
    case.cluster.kill(0);
    assert_eq!(case.published(), "round_started round_ended node root_cause outcome failed");

    let mut cluster = Cluster::new(4, 4);
    cluster.policy.reports_events = true;
    let mut case = Case::new(cluster, 3);
    assert_eq!(case.published(), "outcome failed");
    assert!(case.status().roster.unwrap().starts_with("3 of 4 nodes came"));
}
