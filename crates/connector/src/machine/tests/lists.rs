use super::*;

fn simulate_all(hosts: &[Host]) -> Run {
    simulate_list(Policy::default(), hosts, hosts.len())
}

#[test]
fn a_healthy_first_entry_is_the_only_one_tried() {
    let run = simulate_all(&[Host::UP, Host::UP]);
    assert_eq!((run.winner, run.attempts.len()), (Some(0), 1));
}

#[test]
fn an_entry_costs_a_stagger_if_it_is_silent_and_nothing_if_it_fails() {
    for (first, elapsed) in [
        (Host::Silent, 251),
        (Host::GreetingStalls, 251),
        (Host::DOWN, 2),
        (Host::GreetingFails(InvalidData), 2),
        (Host::Redirects(None), 2),
    ] {
        let run = simulate_all(&[first, Host::UP]);
        assert_eq!((run.winner, run.elapsed), (Some(1), ms(elapsed)), "{first:?}");
    }
}

#[test]
fn the_last_of_many_silent_entries_has_half_of_the_time() {
    let mut hosts = vec![Host::Silent; 63];
    hosts.push(Host::UP);
    let run = simulate_list(Policy { timeout: ms(1000), ..Policy::default() }, &hosts, 64);
    assert_eq!(run.winner, Some(63));
    assert!(run.elapsed <= ms(500));
}

#[test]
fn the_call_fails_early_only_when_every_entry_is_ruled_out() {
    let wrong = Host::GreetingFails(InvalidData);
    let run = simulate_all(&[wrong, wrong]);
    assert_eq!((run.timed_out, run.elapsed), (false, ms(2)));

    let run = simulate_all(&[wrong, Host::DOWN, Host::Silent]);
    let seen = run.outcomes.iter().map(|o| (o.endpoint.port(), o.error.kind()));
    assert_eq!(Vec::from_iter(seen), [(0, InvalidData), (1, ConnectionRefused), (2, TimedOut)]);
    assert_eq!((run.timed_out, run.greeted), (true, vec![0]));
}

#[test]
fn a_redirect_goes_ahead_of_the_list_whether_or_not_it_is_on_it() {
    for listed in [1, 2, 3] {
        let hosts = [Host::Redirects(Some(2)), Host::UP, Host::UP];
        let run = simulate_list(Policy::default(), &hosts, listed);
        assert_eq!((run.winner, run.elapsed, run.greeted), (Some(2), ms(2), vec![0, 2]));
    }
}

#[test]
fn a_redirect_to_a_dead_leader_leaves_the_list_its_turn() {
    let run =
        simulate_list(Policy::default(), &[Host::Redirects(Some(2)), Host::UP, Host::DOWN], 2);
    assert_eq!((run.winner, run.elapsed), (Some(1), ms(3)));
}

#[test]
fn servers_that_name_each_other_are_asked_at_the_pace_of_the_pauses() {
    let policy = Policy { retry: Retry::fixed(ms(1000)), ..Policy::default() };
    let run = simulate_list(policy, &[Host::Redirects(Some(1)), Host::Redirects(Some(0))], 1);
    assert!(run.timed_out && (60..=62).contains(&run.greeted.len()), "{run:?}");
}

#[test]
fn an_endless_chain_of_redirects_is_followed_slowly_and_in_bounded_memory() {
    let chain = Vec::from_iter((1..1000).map(|next| Host::Redirects(Some(next))));
    let policy = Policy { retry: Retry::never(), ..Policy::default() };
    let run = simulate_list(policy, &chain, 1);
    assert!(run.timed_out && run.outcomes.len() <= 1 + MAX_REDIRECTS);
    assert!((120..=121 + MAX_REDIRECTS).contains(&run.greeted.len()), "{}", run.greeted.len());
}

#[test]
fn a_redirect_ends_the_pause_of_an_entry_that_was_down() {
    let policy = Policy { retry: Retry::fixed(ms(5000)), ..Policy::default() };
    let leader = Host::Late { up_at: ms(1), before: Some(ConnectionRefused) };
    let run = simulate_list(policy, &[leader, Host::Redirects(Some(0))], 2);
    assert_eq!((run.winner, run.elapsed), (Some(0), ms(3)));
}

#[test]
fn an_endless_chain_of_redirects_leaves_the_list_its_turn() {
    let mut hosts = Vec::from_iter((1..1000).map(|next| Host::Redirects(Some(next.max(2)))));
    hosts[1] = Host::UP;
    assert_eq!(simulate_list(Policy::default(), &hosts, 2).winner, Some(1));
}

/// The endpoints that are looked up at `now`, and what the machine does then.
fn started(machine: &mut Machine, now: Instant) -> (Vec<u16>, Action) {
    let mut ports = Vec::new();
    loop {
        match machine.next_action(now) {
            Action::Resolve(_, endpoint) => ports.push(endpoint.port()),
            other => return (ports, other),
        }
    }
}

#[test]
fn a_list_that_changes_is_followed_under_the_same_deadline() {
    let (start, policy) = (Instant::now(), Policy { timeout: ms(5000), ..Policy::default() });
    let mut machine = Machine::new(policy, &[], start);
    machine.follow(&[], true, start);
    assert_eq!(started(&mut machine, start), (vec![], Action::WaitUntil(start + ms(5000))));

    machine.follow(&[endpoint(1), endpoint(2)], true, start);
    assert_eq!(started(&mut machine, start), (vec![1], Action::WaitUntil(start + ms(250))));
    // One that stays is not started again, and one that goes holds the next back no longer.
    machine.follow(&[endpoint(3), endpoint(2), endpoint(1)], true, start + ms(1));
    assert!(started(&mut machine, start + ms(1)).0.is_empty());
    machine.follow(&[endpoint(3), endpoint(2)], true, start + ms(2));
    assert_eq!(started(&mut machine, start + ms(2)).0, [2]);
    assert_eq!(
        Vec::from_iter(machine.outcomes(start + ms(2)).iter().map(|o| o.endpoint.port())),
        [2]
    );

    machine.follow(&[], true, start + ms(3));
    assert_eq!(machine.next_action(start + ms(5000)), Action::GiveUp { timed_out: true });
}

#[test]
fn without_retries_an_empty_list_is_waited_for_only_until_it_is_known() {
    let (now, policy) = (Instant::now(), Policy { retry: Retry::never(), ..Policy::default() });
    let mut machine = Machine::new(policy, &[], now);
    machine.follow(&[], false, now);
    assert!(matches!(machine.next_action(now), Action::WaitUntil(_)));
    machine.follow(&[], true, now);
    assert_eq!(machine.next_action(now), Action::GiveUp { timed_out: false });
}
