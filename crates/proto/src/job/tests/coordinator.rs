//! When a coordinator forms the next round, and with whom.

use super::*;

const SETTLE: Duration = Duration::from_secs(1000);
const LEASES_LEFT: Duration = Duration::from_secs(7);

/// A coordinator, and nodes whose ids are their peer numbers.
struct Script {
    coordinator: Coordinator,
    now: Instant,
    template: Announcement,
    /// The newest round that has been assigned.
    round: RoundInfo,
}

impl Script {
    fn new(min: usize, max: usize) -> Self {
        let now = Instant::now();
        let JobCall::Announce(said) = node("job", now).1 else { unreachable!() };
        let (nodes, settle, grace) = (NodeCount { min, max }, SETTLE, SILENCE);
        let terms = Terms { nodes, settle, max_restarts: 9, ..said.terms.clone() };
        let template = Announcement { terms, grace, ..*said };
        Self { coordinator: Coordinator::default(), now, template, round: round() }
    }

    fn running(min: usize, max: usize) -> Self {
        let mut script = Self::new(min, max);
        (0..max).for_each(|peer| script.arrive(peer));
        assert_eq!(script.next_round(), Some((Duration::ZERO, Vec::from_iter(0..max))));
        script
    }

    fn call(&mut self, peer: Peer, call: JobCall) {
        self.coordinator.handle_input(peer, call, |_| true, self.now).unwrap();
    }

    fn announce(&mut self, peer: Peer, report: NodeReport) {
        let announcement = Announcement { id: peer as u64, report, ..self.template.clone() };
        self.call(peer, JobCall::Announce(Box::new(announcement)));
    }

    fn arrive(&mut self, peer: Peer) {
        self.announce(peer, Standing::New.into());
    }

    fn come_back(&mut self, rank: usize, ending: Ending) {
        let standing = Standing::Back(self.round.clone(), rank, ending);
        let success = Success::No;
        self.announce(rank, NodeReport { leases_left: LEASES_LEFT, success, ..standing.into() });
    }

    fn notices(&mut self) -> Vec<(Peer, JobNotice)> {
        let notices = std::iter::from_fn(|| self.coordinator.poll_output());
        notices.map(|(peer, notice)| (peer, decode(&notice).unwrap())).collect()
    }

    /// Lets time pass until a round is assigned. Gives that time, and the members by rank.
    fn next_round(&mut self) -> Option<(Duration, Vec<Peer>)> {
        let (start, mut members) = (self.now, Vec::new());
        while members.is_empty() {
            let notices = self.notices();
            if notices.is_empty() {
                self.now = self.coordinator.next_timeout()?;
                self.coordinator.handle_timeout(self.now);
            }
            for (peer, notice) in notices {
                match notice {
                    JobNotice::Lead { .. } => self.host(peer),
                    JobNotice::Assigned(round, _) => {
                        self.round = round;
                        members.push(peer);
                    }
                    _ => {}
                }
            }
        }
        Some((self.now - start, members))
    }

    fn host(&mut self, peer: Peer) {
        let (address, run) = (String::new(), self.round.id.run + 1);
        self.call(peer, JobCall::Hosting { address, free_port: 0, is_loopback: false, run });
    }

    /// The ending that the status shows for the last round.
    fn ending(&self) -> String {
        let job = self.coordinator.describe("job", self.now).unwrap();
        job.rounds.last().unwrap().ending.concat()
    }
}

fn lost(rank: usize, how: Departure) -> Ending {
    Ending::Lost { rank, process: process(), how }
}

#[test]
fn the_next_round_waits_for_a_lost_members_lease_unless_its_launcher_has_surely_died() {
    use Departure::{Disconnected, Silent};
    for (is_silent, closed_for, how, time) in [
        (false, SILENCE, Disconnected, Duration::ZERO),
        (false, SILENCE + SECOND, Disconnected, LEASES_LEFT),
        (false, SECOND, Silent, LEASES_LEFT),
        (true, SECOND, Disconnected, LEASES_LEFT),
        (true, SECOND, Silent, LEASES_LEFT),
    ] {
        let mut script = Script::running(1, 2);
        script.coordinator.close(1, is_silent, script.now);
        script.now += closed_for;
        script.come_back(0, lost(1, how));
        assert_eq!(script.next_round(), Some((time, vec![0])), "{is_silent} {closed_for:?}");
    }

    let mut script = Script::running(1, 3);
    (1..3).for_each(|peer| script.coordinator.close(peer, peer == 2, script.now));
    script.come_back(0, lost(1, Disconnected));
    assert_eq!(script.next_round(), Some((LEASES_LEFT, vec![0])));
}

#[test]
fn it_waits_for_an_extension_too_and_goes_on_without_a_member_that_is_late() {
    let mut script = Script::running(1, 2);
    script.come_back(0, Ending::Grown);
    script.call(1, JobCall::Extend);
    script.coordinator.close(1, true, script.now);
    assert_eq!(script.next_round(), Some((SILENCE, vec![0])));

    let mut script = Script::running(1, 2);
    for time in [2 * SILENCE, Duration::ZERO] {
        script.come_back(0, Ending::Grown);
        assert_eq!(script.next_round(), Some((time, vec![0])));
    }
}

#[test]
fn a_new_coordinator_waits_for_members_and_extensions_that_it_cannot_know_of() {
    for (has_workers, ending, time) in [
        (false, Ending::Grown, SILENCE),
        (false, lost(1, Departure::Silent), Duration::ZERO),
        (true, lost(1, Departure::Silent), SILENCE),
        (true, lost(1, Departure::Disconnected), Duration::ZERO),
    ] {
        let mut script = Script::new(1, 2);
        script.template.terms.has_workers = has_workers;
        script.come_back(0, ending.clone());
        assert_eq!(script.next_round(), Some((time, vec![0])), "{ending}");
    }
}

#[test]
fn a_new_coordinator_decides_a_round_that_may_have_succeeded_only_if_it_has_seen_it_at_work() {
    for (running_for, success, decides) in [
        (Some(SECOND), Success::No, true),
        (Some(SECOND), Success::Possible, false),
        (None, Success::No, false),
    ] {
        let mut script = Script::new(1, 2);
        let member = Standing::Member(round(), 1);
        script.announce(1, NodeReport { running_for, success, ..member.into() });
        script.announce(1, Standing::Back(round(), 1, lost(0, Departure::Silent)).into());
        assert_eq!(script.next_round().is_some(), decides);
    }
}

#[test]
fn of_the_members_endings_the_best_informed_counts() {
    let broken = |text: &str| Ending::Broken(text.into());
    let endings = [
        (5, Ending::Unreachable(String::new())),
        (4, lost(0, Departure::Silent)),
        (3, broken("as the lead has told it")),
        (0, broken("the lead's own")),
    ];
    for (index, better) in endings.iter().enumerate().skip(1) {
        let worse = &endings[index - 1];
        for order in [[worse, better], [better, worse]] {
            let mut script = Script::running(1, 6);
            order.into_iter().for_each(|(rank, ending)| script.come_back(*rank, ending.clone()));
            assert_eq!(script.ending(), better.1.to_string());
        }
    }
}

#[test]
fn a_success_that_is_reported_late_ends_the_run_and_a_late_failure_changes_nothing() {
    for is_over in [false, true] {
        let mut script = Script::running(2, 2);
        script.coordinator.close(1, is_over, script.now);
        script.come_back(0, lost(1, Departure::Silent));
        assert!(!is_over || script.next_round().is_none());
        script.come_back(1, Ending::Finished);
        assert!(script.notices().contains(&(0, JobNotice::Over(Outcome::Succeeded))));
    }
    let mut script = Script::running(2, 2);
    script.coordinator.close(1, true, script.now);
    script.come_back(0, Ending::Grown);
    assert_eq!(script.next_round(), None);
    script.come_back(1, lost(0, Departure::Silent));
    script.next_round().unwrap();
    assert_eq!(script.round.restarts, 0);
}

#[test]
fn with_etcd_only_the_elected_node_commits_a_round_or_a_success_that_is_not_confirmed() {
    for success in [Success::Possible, Success::Confirmed] {
        let mut script = Script::new(2, 2);
        for peer in 0..2 {
            let introduction = Introduction { is_elected: peer == 1, recorded: Standing::New };
            script.template.introduction = Some(introduction);
            script.arrive(peer);
        }
        script.host(0);
        let Some((1, JobNotice::Commit(record))) = script.notices().pop() else { panic!() };
        for (peer, is_assigned) in [(0, false), (1, true)] {
            script.call(peer, JobCall::Committed(record.round.id));
            assert_eq!(script.next_round().is_some(), is_assigned);
        }
        let back = Standing::Back(record.round, 0, Ending::Finished);
        script.announce(0, NodeReport { success, ..back.into() });
        let is_over = script.notices().contains(&(0, JobNotice::Over(Outcome::Succeeded)));
        assert_eq!(is_over, success == Success::Confirmed);
    }
}

#[test]
fn a_member_that_cannot_reach_the_lead_is_left_out_if_enough_others_are_there() {
    for (min, members) in [(2, vec![0, 2]), (3, vec![0, 1, 2])] {
        let mut script = Script::running(min, 3);
        script.come_back(1, Ending::Unreachable(String::new()));
        [0, 2].into_iter().for_each(|rank| script.come_back(rank, Ending::Grown));
        assert_eq!(script.next_round(), Some((Duration::ZERO, members)));
    }
}

#[test]
fn a_round_grows_at_once_to_the_maximum_and_below_that_after_the_settle_time() {
    for (max, time) in [(3, Duration::ZERO), (4, SETTLE)] {
        let mut script = Script::new(2, max);
        (0..2).for_each(|peer| script.arrive(peer));
        script.next_round().unwrap();
        script.arrive(2);
        script.call(2, JobCall::Probed(script.round.id, Reach::Admitted));
        let due = script.coordinator.next_timeout().unwrap_or(script.now);
        assert_eq!(due - script.now, time);
        script.coordinator.handle_timeout(due);
        assert_eq!(script.notices().last(), Some(&(0, JobNotice::Grow(script.round.id))));
    }
    let mut full = Script::running(1, 1);
    full.arrive(1);
    let (round, is_in_touch, probe, is_hosted_by_round) = (full.round.clone(), true, false, false);
    let standby = JobNotice::Standby { round, is_in_touch, probe, is_hosted_by_round };
    full.call(1, JobCall::Probed(full.round.id, Reach::Admitted));
    assert_eq!(full.notices(), [(1, standby)]);
}

#[test]
fn nodes_that_all_state_their_ranks_form_at_once_and_newcomers_alone_begin_a_new_run() {
    let mut script = Script::new(2, 2);
    for peer in 0..2 {
        script.template.rank = Some(peer);
        script.arrive(peer);
    }
    assert_eq!(script.next_round(), Some((Duration::ZERO, vec![0, 1])));
    script.coordinator.close(1, false, script.now);
    script.come_back(0, lost(1, Departure::Disconnected));
    script.coordinator.close(0, false, script.now);

    script.template.rank = None;
    (2..4).for_each(|peer| script.arrive(peer));
    assert_eq!(script.next_round(), Some((Duration::ZERO, vec![2, 3])));
    assert_eq!((script.round.id.number, script.round.restarts), (0, 0));
}

#[test]
fn of_a_nodes_two_connections_the_newer_counts_whichever_speaks_last() {
    for order in [[1, 2], [2, 1]] {
        let mut script = Script::new(2, 2);
        for connection in order {
            let announcement = Announcement { id: 9, connection, ..script.template.clone() };
            script.call(connection as Peer, JobCall::Announce(Box::new(announcement)));
        }
        script.arrive(0);
        assert_eq!(script.next_round(), Some((Duration::ZERO, vec![2, 0])));
    }
}

#[test]
fn no_extension_reaches_past_the_deadline_for_stopping() {
    let mut script = Script::running(1, 2);
    script.come_back(0, Ending::Grown);
    for (time, is_given) in [(SILENCE, true), (SECOND, false)] {
        script.now += time;
        script.call(1, JobCall::Extend);
        assert_eq!(script.notices().contains(&(1, JobNotice::Extended(SILENCE))), is_given);
    }
}

#[test]
fn spares_hear_at_once_of_a_rounds_end_and_its_members_which_ending_counts() {
    let (mut script, silence) = (Script::running(2, 2), lost(1, Departure::Silent));
    script.arrive(2);
    script.come_back(0, silence.clone());
    assert_eq!(script.notices().last(), Some(&(2, JobNotice::Gathering)));
    script.come_back(1, lost(0, Departure::Silent));
    let settled = JobNotice::Settled(script.round.id, silence);
    assert_eq!(script.notices()[..2], [(0, settled.clone()), (1, settled)]);
}

#[test]
fn a_node_that_stays_out_and_a_rival_that_has_gone_do_not_count() {
    let mut script = Script::running(2, 2);
    let back = Standing::Back(script.round.clone(), 1, Ending::Grown);
    script.announce(1, NodeReport { unfit: Some(Unfit::Stuck), ..back.into() });
    script.come_back(0, Ending::Grown);
    assert_eq!(script.next_round(), None);

    let mut script = Script::new(1, 2);
    script.template.rank = Some(0);
    (0..2).for_each(|peer| script.arrive(peer));
    assert_eq!(script.notices().last(), Some(&(0, JobNotice::Ping)));
    [1, 0].into_iter().for_each(|peer| script.coordinator.close(peer, false, script.now));
    assert_eq!(script.notices(), []);
}

#[test]
fn a_store_on_loopback_is_asked_for_again_once_a_node_is_on_another_host() {
    let mut script = Script::new(1, 1);
    script.arrive(0);
    script.template.coordinator = [10, 0, 0, 1].into();
    script.arrive(1);
    script.call(
        0,
        JobCall::Hosting { address: String::new(), free_port: 0, is_loopback: true, run: 1 },
    );
    let coordinator = Some(script.template.coordinator);
    assert_eq!(script.notices().last(), Some(&(0, JobNotice::Lead { coordinator })));
}

#[test]
fn what_a_node_or_etcd_says_of_another_run_or_round_does_not_end_this_one() {
    let mut script = Script::running(1, 1);
    script.come_back(0, Ending::Grown);
    script.next_round().unwrap();
    let (own, id) = (script.round.clone(), script.round.id);
    let other = |id| Standing::Back(RoundInfo { id, ..own.clone() }, 0, Ending::Grown);
    let (older, foreign) = (RoundId { number: 0, ..id }, RoundId { run: 99, number: 5, ..id });

    script.announce(1, other(foreign).into());
    assert_eq!(script.notices().last(), Some(&(1, JobNotice::Over(Outcome::Superseded))));
    for (peer, id) in [(2, older), (3, foreign)] {
        script.template.introduction =
            Some(Introduction { is_elected: false, recorded: other(id) });
        script.arrive(peer);
        let last = script.notices().pop();
        assert!(matches!(last, Some((_, JobNotice::Standby { round, .. })) if round == own));
    }
}

#[test]
fn newcomers_alone_do_not_wait_for_a_round_that_may_have_succeeded() {
    let mut script = Script::new(1, 1);
    script.announce(0, Standing::Back(round(), 1, lost(0, Departure::Silent)).into());
    script.arrive(1);
    assert_eq!(script.next_round(), None);
    script.coordinator.close(0, false, script.now);
    assert_eq!(script.next_round(), Some((Duration::ZERO, vec![1])));
}

#[test]
fn a_coordinator_remembers_eight_runs_of_a_job_and_256_jobs_for_a_day() {
    let (mut script, mut rounds) = (Script::new(1, 1), Vec::new());
    let finish = |script: &mut Script| {
        script.arrive(0);
        script.next_round().unwrap();
        script.come_back(0, Ending::Finished);
        script.coordinator.close(0, false, script.now);
        script.round.clone()
    };
    rounds.extend((0..9).map(|_| finish(&mut script)));
    for (round, is_known) in [(&rounds[1], true), (&rounds[0], false)] {
        script.notices();
        script.announce(0, Standing::Spare(round.clone()).into());
        assert_eq!(script.notices() == [(0, JobNotice::Over(Outcome::Succeeded))], is_known);
        script.coordinator.close(0, false, script.now);
    }
    for count in 1..=256 {
        assert!(script.coordinator.describe("job", script.now).is_some());
        (script.template.job, script.now) = (count.to_string(), script.now + SECOND);
        finish(&mut script);
    }
    assert!(script.coordinator.describe("job", script.now).is_none());
    let expiry = script.coordinator.next_timeout().unwrap() - script.now;
    assert_eq!(expiry, (24 * 3600 - 255) * SECOND);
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

/// What the second node of two is told, if its terms keep it out.
fn refusal(first: Terms, second: Terms, has_one_owner: bool) -> Option<String> {
    let mut script = Script::new(2, 2);
    for (peer, terms) in [first, second].into_iter().enumerate() {
        let announcement = Announcement { id: peer as u64, terms, ..script.template.clone() };
        let mut call = JobCall::Announce(Box::new(announcement));
        if has_one_owner {
            call.forget_user();
        }
        script.call(peer, call);
    }
    script.call(0, JobCall::Pong);
    let notices = script.notices();
    let refusal = notices.iter().find_map(|notice| match notice {
        (1, JobNotice::Refused(conflict)) => Some(conflict.to_string()),
        _ => None,
    });
    assert_eq!(refusal.is_none(), notices.contains(&(0, JobNotice::Lead { coordinator: None })));
    refusal
}

#[test]
fn a_newcomer_that_differs_in_a_setting_of_the_whole_job_is_told_both_values() {
    let terms = || Script::new(2, 2).template.terms;
    for (second, own, other) in [
        (Terms { max_restarts: 3, ..terms() }, "--restarts 3", "--restarts 9"),
        (Terms { settle: SECOND, ..terms() }, "--settle 1s", "--settle 1000s"),
        (Terms { silence: SECOND, ..terms() }, "--silence 1s", "--silence 100s"),
        (
            Terms { policy: Policy { hang_after: Some(SECOND), ..Policy::default() }, ..terms() },
            "--hang-after 1s",
            "--hang-after unset",
        ),
    ] {
        let said = refusal(terms(), second, true).unwrap();
        assert!(
            said.contains(&format!("has {own}, but another (host host, pid 1) has {other};")),
            "{said}"
        );
    }
}

#[test]
fn nodes_with_no_name_meet_only_if_they_run_the_same() {
    let named = || Script::new(2, 2).template.terms;
    let running = |line: &str, states_rank| {
        let mut words = line.split(' ');
        let (user, script) = (words.next().unwrap(), words.next().unwrap());
        let unnamed = Some(Fingerprint::new(user, script, words.map(str::as_bytes), states_rank));
        Terms { unnamed, ..named() }
    };
    for (second, ranks, has_one_owner, difference) in [
        ("ann a.py x y", [false, false], false, None),
        ("ann b.py x y", [true, true], true, Some("runs \"b.py\"")),
        ("ann a.py xy", [false, false], true, Some("different arguments")),
        ("ann a.py z", [true, false], true, Some("different arguments")),
        ("ann a.py z", [false, true], true, Some("different arguments")),
        ("ann a.py z", [true, true], true, None),
        ("bob a.py x y", [false, false], false, Some("belongs to \"bob\"")),
        ("bob a.py x y", [false, false], true, None),
    ] {
        let said =
            refusal(running("ann a.py x y", ranks[0]), running(second, ranks[1]), has_one_owner);
        assert_eq!(said.is_some(), difference.is_some(), "{second}: {said:?}");
        let is_told = |(said, what): (String, &str)| said.contains(what) && said.contains("--job");
        assert!(said.zip(difference).is_none_or(is_told), "{second}");
    }
    assert!(refusal(named(), running("ann a.py", false), true).is_some());
    assert!(refusal(running("ann a.py", false), named(), true).is_some());
}
