//! Steps the machine through simulated networks, with no sockets and no clock.

mod lists;
mod network;

use std::io::ErrorKind::{self, *};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::network::*;
use super::*;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[test]
fn a_silent_address_costs_one_stagger_and_a_refusal_none() {
    assert_eq!(simulate(Policy::default(), &[Host::Silent, Host::UP]).elapsed, ms(251));
    assert_eq!(
        simulate(Policy::default(), &[Host::Fails(ConnectionRefused), Host::UP]).elapsed,
        ms(2)
    );
}

#[test]
fn a_slow_link_is_given_time() {
    let run = simulate(Policy::default(), &[Host::Answers { after: ms(5000) }]);
    assert_eq!((run.winner, run.elapsed), (Some(0), ms(5000)));
}

#[test]
fn the_last_attempt_comes_just_before_the_deadline() {
    let policy = Policy { retry: Retry::fixed(ms(60_000)), ..Policy::default() };
    let run = simulate(policy, &[Host::Fails(ConnectionRefused)]);
    assert_eq!(run.attempts, [ms(0), ms(29_950)]);
    assert_eq!((run.timed_out, run.elapsed, run.reports), (true, ms(30_000), 2));
}

#[test]
fn permanent_errors_fail_at_once_unless_another_address_may_recover() {
    let unsupported = Host::Fails(Unsupported);
    for hosts in [[unsupported, unsupported], [Host::GreetingFails(InvalidData), Host::UP]] {
        let run = simulate(Policy::default(), &hosts);
        assert_eq!((run.winner, run.timed_out, run.attempts.len()), (None, false, 1));
    }
    assert!(simulate(Policy::default(), &[unsupported, Host::Fails(HostUnreachable)]).timed_out);
}

#[test]
fn a_firewalls_refusal_is_retried_until_the_deadline() {
    for kind in [PermissionDenied, InvalidInput] {
        let run = simulate(Policy::default(), &[Host::Late { up_at: ms(500), before: Some(kind) }]);
        assert_eq!(run.winner, Some(0));
        let run = simulate(Policy::default(), &[Host::Fails(kind)]);
        assert_eq!((run.timed_out, run.elapsed), (true, ms(30_000)));
    }
}

#[test]
fn a_single_try_reaches_every_address() {
    let policy = Policy { retry: Retry::never(), attempt_timeout: ms(900), ..Policy::default() };
    let hosts = [Host::Silent, Host::GreetingFails(ConnectionReset), Host::GreetingStalls];
    let run = simulate(policy, &hosts);
    let mut seen: Vec<_> = run.outcomes.iter().map(|o| (o.addr, o.step, o.error.kind())).collect();
    seen.sort_by_key(|&(addr, ..)| addr);
    let seen: Vec<_> = seen.into_iter().map(|(_, step, kind)| (step, kind)).collect();
    let greeting = Step::Greeting;
    assert_eq!(
        seen,
        [(Step::Connect, TimedOut), (greeting, ConnectionReset), (greeting, TimedOut)]
    );
    assert_eq!((run.timed_out, run.attempts.len()), (false, 1));
}

fn machine(policy: Policy, start: Instant) -> Machine {
    Machine::new(policy, &[endpoint(0)], start)
}

/// Answers the look-up that is due at `now` with `addr`, and gives the dial that follows.
fn attempt(machine: &mut Machine, now: Instant, addr: SocketAddr) -> StepId {
    let Action::Resolve(id, _) = machine.next_action(now) else { panic!("{machine:?}") };
    machine.resolved(id, Ok(vec![Address::Tcp(addr)]));
    let Action::Dial(id, _) = machine.next_action(now) else { panic!("{machine:?}") };
    assert!(matches!(machine.next_action(now), Action::WaitUntil(_)));
    id
}

fn results(machine: &Machine, now: Instant) -> Vec<(Step, ErrorKind)> {
    machine.outcomes(now).iter().map(|outcome| (outcome.step, outcome.error.kind())).collect()
}

#[test]
fn a_stalled_look_up_is_given_up_and_forgotten_once_one_succeeds() {
    let (policy, start) =
        (Policy { attempt_timeout: ms(200), ..Policy::default() }, Instant::now());
    let mut machine = machine(policy, start);
    let Action::Resolve(id, _) = machine.next_action(start) else { panic!("{machine:?}") };
    assert_eq!(machine.next_action(start), Action::WaitUntil(start + ms(200)));
    machine.next_action(start + ms(200));
    assert_eq!(machine.pending_step(id), None);
    assert_eq!(results(&machine, start + ms(200)), [(Step::Lookup, TimedOut)]);

    let id = attempt(&mut machine, start + ms(300), addr(1));
    machine.dial_failed(id, ConnectionRefused.into());
    assert_eq!(results(&machine, start + ms(300)), [(Step::Connect, ConnectionRefused)]);
}

#[test]
fn a_pending_step_replaces_an_earlier_result_only_once_it_has_lasted() {
    let start = Instant::now();
    let mut machine = machine(Policy::default(), start);
    let id = attempt(&mut machine, start, addr(1));
    assert_eq!(results(&machine, start), [(Step::Connect, TimedOut)]);
    machine.dial_failed(id, ConnectionRefused.into());
    machine.next_action(start);

    attempt(&mut machine, start + ms(1000), addr(1));
    assert_eq!(results(&machine, start + ms(1100)), [(Step::Connect, ConnectionRefused)]);
    assert_eq!(results(&machine, start + ms(1101)), [(Step::Connect, TimedOut)]);
}

#[test]
fn a_silent_address_keeps_its_oldest_and_newest_dial_until_the_name_moves() {
    let start = Instant::now();
    let mut machine = machine(Policy::default(), start);
    let dials = [0, 1000, 2000].map(|at| attempt(&mut machine, start + ms(at), addr(1)));
    assert_eq!(dials.map(|id| machine.pending_step(id).is_some()), [true, false, true]);
    attempt(&mut machine, start + ms(3000), addr(2));
    assert_eq!(dials.map(|id| machine.pending_step(id)), [None; 3]);
}

#[test]
fn a_silent_address_is_dialed_again_only_after_its_stagger() {
    let policy = Policy { timeout: ms(1000), retry: Retry::fixed(ms(10)), ..Policy::default() };
    let run = simulate(policy, &[Host::Silent]);
    assert_eq!(run.attempts, [0, 250, 500, 750].map(ms));
}

#[test]
fn a_late_server_is_met_within_one_pause_whatever_its_other_address_does() {
    let policy = Policy { retry: Retry::fixed(ms(10)), ..Policy::default() };
    let late = |up_at| Host::Late { up_at: ms(up_at), before: Some(ConnectionRefused) };
    for (hosts, up_at) in [
        (&[late(20)][..], 20),
        (&[late(20), Host::DOWN], 20),
        (&[late(20), Host::Silent], 20),
        (&[Host::Silent, late(700)], 700),
    ] {
        assert!(simulate(policy, hosts).elapsed <= ms(up_at + 13), "{hosts:?}");
    }
}

#[test]
fn the_defaults_meet_a_late_server_in_proportion_to_its_lateness() {
    let delays = |up_at| {
        let host = Host::Late { up_at, before: Some(ConnectionRefused) };
        let delay = |_| simulate(Policy::default(), &[host]).elapsed - up_at;
        let mut delays = Vec::from_iter((0..201).map(delay));
        delays.sort();
        delays
    };
    assert!(delays(ms(40))[200] < ms(40));
    assert!(delays(ms(10_000))[100] < ms(250));
}

#[test]
fn addresses_that_never_greet_cost_a_second_each() {
    let run = simulate(Policy::default(), &[Host::GreetingStalls, Host::GreetingStalls, Host::UP]);
    assert_eq!((run.winner, run.elapsed), (Some(2), ms(2003)));

    let late = Host::Late { up_at: ms(5000), before: Some(ConnectionRefused) };
    let run = simulate(Policy::default(), &[Host::GreetingStalls, late]);
    assert_eq!((run.winner, run.greeted), (Some(1), vec![0, 1]));
}

#[test]
fn a_slow_greeting_is_not_repeated_on_the_same_server() {
    let slow = Host::Greets { after: ms(9000) };
    let run = simulate(Policy::default(), &[slow]);
    assert_eq!((run.winner, run.attempts.len()), (Some(0), 1));

    let dual_stack = |_: &Endpoint| vec![addr(0), "[::1]:1".parse().unwrap()];
    assert_eq!(network::run(Policy::default(), &[slow, slow], 1, dual_stack).greeted, [0]);
    let run = network::run(Policy::default(), &[Host::GreetingStalls, Host::UP], 1, dual_stack);
    assert_eq!((run.winner, run.elapsed), (Some(1), ms(10_002)));
}

#[test]
fn greetings_can_be_kept_from_overlapping() {
    let policy = Policy { overlaps_greetings: false, ..Policy::default() };
    assert_eq!(simulate(policy, &[Host::GreetingStalls, Host::UP]).greeted, [0]);
}

#[test]
fn a_near_address_that_keeps_failing_does_not_starve_a_far_one() {
    let policy = Policy { retry: Retry::fixed(ms(10)), ..Policy::default() };
    let run =
        simulate(policy, &[Host::GreetingFails(ConnectionReset), Host::Answers { after: ms(50) }]);
    assert_eq!((run.winner, run.elapsed), (Some(1), ms(51)));
}

#[test]
fn a_slow_greeting_may_finish_after_another_address_was_refused_for_good() {
    let hosts = [Host::Greets { after: ms(5000) }, Host::GreetingFails(InvalidData)];
    assert_eq!(simulate(Policy::default(), &hosts).winner, Some(0));
}

#[test]
fn a_failed_greeting_is_followed_by_a_pause_although_the_address_had_two_dials() {
    let start = Instant::now();
    let mut machine = machine(Policy::default(), start);
    let [_, second] = [0, 1000].map(|at| attempt(&mut machine, start + ms(at), addr(1)));
    machine.connected(second, start + ms(1000));
    machine.greeting_failed(second, ConnectionReset.into(), start + ms(1000));
    assert!(matches!(machine.next_action(start + ms(1000)), Action::WaitUntil(_)));
}

#[test]
fn the_loser_of_a_race_gets_its_turn_if_the_winners_greeting_fails() {
    let policy = Policy { retry: Retry::never(), ..Policy::default() };
    let hosts = [Host::Answers { after: ms(300) }, Host::GreetingFails(ConnectionReset)];
    let run = simulate(policy, &hosts);
    assert_eq!((run.winner, run.elapsed), (Some(0), ms(551)));
}

fn any_host() -> impl Strategy<Value = Host> {
    let kinds = || prop::sample::select(&[ConnectionRefused, ConnectionReset, InvalidInput][..]);
    prop_oneof![
        Just(Host::Silent),
        Just(Host::GreetingStalls),
        Just(Host::Redirects(None)),
        kinds().prop_map(Host::Fails),
        kinds().prop_map(Host::GreetingFails),
        (1..9000_u64).prop_map(|after| Host::Answers { after: ms(after) }),
    ]
}

prop_compose! {
    fn any_policy()(
        timeout in 0..8000_u64,
        attempt_timeout in prop::option::of(2..2000_u64),
        pause in prop::option::of(1..3000_u64),
        stagger in 10..400_u64,
    ) -> Policy {
        Policy {
            timeout: ms(timeout),
            attempt_timeout: attempt_timeout.map_or(Duration::MAX, ms),
            retry: pause.map_or(Retry::never(), |pause| Retry::fixed(ms(pause))),
            stagger: ms(stagger),
            report_interval: ms(1000),
            ..Policy::default()
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_run_ends_in_time_with_bounded_work_and_a_reason(
        policy in any_policy(),
        hosts in prop::collection::vec(any_host(), 1..5),
        is_list: bool,
    ) {
        let run = match is_list {
            true => simulate_list(policy, &hosts, hosts.len()),
            false => simulate(policy, &hosts),
        };
        let timeout = policy.timeout.max(MIN_TIMEOUT);
        prop_assert!(run.elapsed <= timeout);
        prop_assert!(!run.timed_out || run.elapsed == timeout);
        prop_assert!(run.most_pending <= 2 * hosts.len());
        prop_assert!(run.reports as u64 <= timeout.as_secs());
        prop_assert!(policy.retry != Retry::never() || run.attempts.len() <= hosts.len());
        prop_assert!(run.winner.is_some() || (1..=hosts.len()).contains(&run.outcomes.len()));
    }

    #[test]
    fn the_defaults_reach_a_late_server_within_a_second(
        up_at in (0..28_000_u64).prop_map(ms),
        silent_before: bool,
        other in prop::sample::select(&[Host::Silent, Host::Fails(NetworkUnreachable)][..]),
        other_first: bool,
    ) {
        let mut hosts = [Host::Late { up_at, before: (!silent_before).then_some(ConnectionRefused) }, other];
        hosts.rotate_left(other_first.into());
        let run = simulate(Policy::default(), &hosts);
        prop_assert_eq!(run.winner, Some(other_first.into()));
        prop_assert!(run.elapsed - up_at < ms(1000));
    }
}
