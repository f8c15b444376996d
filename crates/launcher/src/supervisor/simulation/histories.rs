//! A job under random faults, which then end.

use std::collections::HashMap;
use std::time::Duration;

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::election::View;
use musterpoint_proto::job::message::{Order, Outcome, Policy, STEADY_AFTER, Standing};
use musterpoint_proto::status::NodeState;

use super::Dice;
use super::bad_host_cases::default_policy;
use super::cluster::{
    Check, Cluster, Defect, End, Flaw, GRACE, Host, Leak, SETTLE, SILENCE, Server, State, TIMEOUT,
    Temper, process, trace,
};
use crate::supervisor::health::RETRY_INTERVAL;

const TEMPERS: [Temper; 5] = [
    Temper::Obeys,
    Temper::Obeys,
    Temper::Saves(Duration::from_millis(300)),
    Temper::Saves(GRACE),
    Temper::Ignores,
];
const LEAKS: [Leak; 4] = [Leak::Nothing, Leak::Nothing, Leak::Outgoing, Leak::Incoming];

/// What may happen to the coordinator.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Nothing.
    Steady,
    /// It crashes, pauses or is cut off, and another may take its address.
    Replaced,
    /// It is on one of the nodes, and etcd has faults of its own.
    Elected,
}

pub(super) fn keep_their_promises(mode: Mode, flaw: Option<Flaw>, mut dice: Dice) {
    let (min, dice) = (1 + dice.below(4), &mut dice);
    let mut cluster = Cluster::new(min, min + dice.pick(&[0, 0, 1, 3]));
    if mode == Mode::Elected {
        cluster = cluster.with_etcd();
    }
    (cluster.dice, cluster.flaw) = (Dice::seeded(dice.0.u64(..)), flaw);
    // One grace fits within the lease, and the other needs it extended.
    cluster.grace = dice.pick(&[GRACE, GRACE, 2 * SILENCE]);
    cluster.max_restarts = dice.pick(&[1, 3, u32::MAX, u32::MAX]);
    if dice.one_in(2) {
        let health_timeout = dice.one_in(2).then_some(SILENCE);
        cluster.policy = Policy { health_timeout, max_pause: SETTLE, ..default_policy() };
    }
    let states_ranks = dice.one_in(3);
    for _ in 0..dice.below(cluster.count.max + 2) {
        add_node(&mut cluster, states_ranks, dice);
    }
    for _ in 0..dice.below(25) {
        cluster.run_for(SILENCE * dice.pick(&[0, 1, 2, 4, 10, 30, 60]) / 20);
        match mode {
            Mode::Replaced if dice.one_in(3) => hurt_coordinator(&mut cluster, dice),
            Mode::Elected if dice.one_in(4) => hurt_etcd(&mut cluster, dice),
            _ => inject_fault(&mut cluster, states_ranks, dice),
        }
    }

    trace(cluster.now, format_args!("the faults end, but for stuck output"));
    cluster.heal();
    for host in 0..cluster.hosts.len() {
        cluster.hosts[host].launcher.check = Check::Passes;
        if cluster.hosts[host].launcher.temper == Temper::Unkillable {
            cluster.set_temper(host, Temper::Ignores);
        }
    }
    if mode == Mode::Replaced {
        let (newest, older) = cluster.servers.split_last_mut().unwrap();
        older.iter_mut().for_each(Server::stop);
        if newest.coordinator.is_none() {
            cluster.servers.push(Server::standalone());
        }
    }
    recovers(&mut cluster, states_ranks, dice);
    check_history(&cluster, mode);
    all_report_success(&mut cluster);

    cluster.now += Duration::from_secs(if mode == Mode::Elected { 60 } else { 24 * 3600 });
    cluster.tick();
    assert!(cluster.servers.iter().flat_map(|server| &server.coordinator).all(|c| c.cost() == 0));
    assert!(cluster.etcd.is_none_or(|etcd| etcd.keys == View::default()));
}

/// Some hosts fail in every round, and the good ones fail now and then for a while. With at least MIN
/// good ones, the job comes to run on those alone, and stays there.
pub(super) fn get_round_bad_hosts(mut dice: Dice) {
    let (min, dice) = (1 + dice.below(3), &mut dice);
    let mut cluster = Cluster::new(min, min + dice.pick(&[0, 0, 1, 3]));
    if dice.one_in(4) {
        cluster = cluster.with_etcd();
    }
    cluster.dice = Dice::seeded(dice.0.u64(..));
    cluster.policy = Policy { max_pause: SETTLE, ..default_policy() };
    let mut defects = vec![None; min + dice.below(2)];
    defects.extend((0..=dice.below(3)).map(|_| {
        let (end, within) =
            (dice.pick(&[End::Failed, End::Failed, End::Broke]), dice.pick(&[1, 5, 40]));
        Some(Defect { end, within: Duration::from_secs(within) })
    }));
    dice.0.shuffle(&mut defects);
    trace(cluster.now, format_args!("{} nodes, with {defects:?}", cluster.count));
    for &defect in &defects {
        let host = cluster.start(None);
        cluster.hosts[host].launcher.defect = defect;
        cluster.run_for(SETTLE * dice.pick(&[0, 0, 3]));
    }
    for _ in 0..dice.below(8) {
        cluster.run_for(SILENCE * dice.pick(&[1, 2, 5]));
        match (dice.below(defects.len()), dice.below(5)) {
            (_, 0) if cluster.etcd.is_none() && cluster.running().is_some() => {
                cluster.server().stop();
                cluster.servers.push(Server::standalone());
            }
            (host, 1) => cluster.fail_as(host, End::Broke),
            (host, _) => cluster.fail(host),
        }
    }
    let is_settled = |cluster: &Cluster| {
        cluster.running().is_some_and(|store| {
            store.slots.values().all(|&(host, _)| defects[host].is_none())
                && store.formed_at.is_some_and(|at| cluster.now >= at + 4 * STEADY_AFTER)
        })
    };
    let took = cluster.run_until(Duration::from_secs(3600), is_settled);
    assert!(took.is_some(), "no round of good hosts has lasted, in {}", cluster.rounds.len());
}

fn add_node(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice) {
    let is_free = |rank: &usize| {
        cluster.hosts.iter().all(|host| !host.is_alive() || host.stated_rank != Some(*rank))
    };
    let free: Vec<_> = (0..cluster.count.max).filter(is_free).collect();
    let host = cluster.start((states_ranks && !free.is_empty()).then(|| dice.pick(&free)));
    cluster.set_temper(host, dice.pick(&TEMPERS));
}

fn inject_fault(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice) {
    let (alive, now) = (cluster.alive(), cluster.now);
    if alive.is_empty() || dice.one_in(4) {
        return add_node(cluster, states_ranks, dice);
    }
    let elected = cluster.elected().filter(|host| alive.contains(host) && dice.one_in(2));
    let host = elected.unwrap_or_else(|| dice.pick(&alive));
    let toggle = |since: &mut Option<_>| *since = since.xor(Some(now));
    let fault = if cluster.hosts[host].is_paused { dice.pick(&[0, 7, 7]) } else { dice.below(20) };
    trace(now, format_args!("fault {fault} on host {host}"));
    match fault {
        0 => cluster.kill(host),
        1 => cluster.leave(host),
        2 | 3 => cluster.fail(host),
        4 | 5 => toggle_cut(cluster, host, dice),
        6 => toggle(&mut cluster.hosts[host].shunned_since),
        7 => cluster.toggle_pause(host),
        8 | 9 => cluster.hosts[host].is_frozen ^= true,
        10 => cluster.hosts[host].launcher.is_output_stuck ^= true,
        11 => cluster.set_temper(host, dice.pick(&[Temper::Unkillable, Temper::Obeys])),
        // The moments around a round's success are few, so a fault is put among them.
        12 => {
            let others =
                alive.iter().filter(|&&other| other != host && !cluster.hosts[other].is_paused);
            Vec::from_iter(others).into_iter().for_each(|&other| cluster.finish(other));
            cluster.run_for(SILENCE * dice.pick(&[0, 5]) / 20);
            cluster.finish(host);
            (0..dice.below(6)).for_each(|_| cluster.tick());
            match (dice.pick(&alive), dice.below(4)) {
                (victim, 0) => cluster.kill(victim),
                (victim, _) if cluster.hosts[victim].is_paused => {}
                (victim, 1) => cluster.hosts[victim].is_frozen = true,
                (victim, _) => toggle_cut(cluster, victim, dice),
            }
        }
        13 => cluster.fail_as(host, End::Broke),
        14 => {
            cluster.hosts[host].launcher.check =
                dice.pick(&[Check::Passes, Check::Fails, Check::Hangs])
        }
        15 => cluster.steer(Order::Restart(None)),
        16 => {
            let host = process(host).host;
            cluster.steer(Order::Drain { host, is_forced: dice.one_in(2) });
        }
        _ => cluster.heal(),
    }
}

fn toggle_cut(cluster: &mut Cluster, host: usize, dice: &mut Dice) {
    let Host { cut_since, leak, voter, .. } = &mut cluster.hosts[host];
    (*cut_since, *leak) = (cut_since.xor(Some(cluster.now)), dice.pick(&LEAKS));
    let partition = cut_since.filter(|_| !dice.one_in(4)).map(|_| *leak);
    voter.iter_mut().for_each(|voter| voter.partition = partition);
    trace(cluster.now, format_args!("host {host} is cut since {cut_since:?}, with {leak:?}"));
}

fn hurt_coordinator(cluster: &mut Cluster, dice: &mut Dice) {
    let (fault, server) = (dice.below(6), cluster.server());
    match fault {
        0 => server.stop(),
        1 => server.is_paused ^= true,
        2 => server.partition = server.partition.xor(Some(dice.pick(&LEAKS))),
        // The old one goes on with the nodes that are connected to it.
        3 => {
            let is_up = server.coordinator.is_some();
            cluster.has_had_two_coordinators |= is_up;
            cluster.servers.push(Server::standalone());
        }
        _ => {
            server.stop();
            cluster.servers.push(Server::standalone());
        }
    }
    trace(cluster.now, format_args!("fault {fault} on the coordinator"));
}

fn hurt_etcd(cluster: &mut Cluster, dice: &mut Dice) {
    let host =
        cluster.elected().filter(|_| dice.one_in(2)).unwrap_or(dice.below(cluster.hosts.len() + 1));
    match cluster.hosts.get_mut(host).and_then(|host| host.voter.as_mut()) {
        Some(voter) => voter.partition = voter.partition.xor(Some(dice.pick(&LEAKS))),
        None => cluster.etcd.iter_mut().for_each(|etcd| etcd.has_quorum ^= true),
    }
    trace(cluster.now, format_args!("a fault between etcd and host {host}"));
}

/// With enough nodes, one round comes to run, with as many of them as it can have.
fn recovers(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice) {
    let is_whole = |cluster: &Cluster| {
        let most = (cluster.alive().len() - excluded_count(cluster)).min(cluster.count.max);
        let working = cluster.hosts.iter().filter(|host| matches!(host.state, State::Working(..)));
        // A node that has not yet been made a spare would start a run of its own after this one.
        let is_known = |&host: &usize| *cluster.hosts[host].node.standing() != Standing::New;
        working.count() == most
            && cluster.alive().iter().all(is_known)
            && cluster.running().is_some_and(|store| store.round.size == most)
    };
    let for_checks = cluster.policy.health_timeout.map_or(Duration::ZERO, |_| 2 * RETRY_INTERVAL);
    let (start, limit) = (cluster.now, 3 * (SILENCE + cluster.grace + SETTLE) + for_checks);
    let mut end = start + limit;
    while cluster.now < end {
        while cluster.alive().len() < cluster.count.min {
            add_node(cluster, states_ranks, dice);
        }
        undo_drains(cluster);
        // A round in which a node has finished does not grow, so it is brought to an end.
        if cluster.running().is_some_and(|store| !store.succeeded_ranks.is_empty()) {
            cluster.alive().into_iter().for_each(|host| cluster.fail(host));
        }
        cluster.tick();
        // A round may be about to end for something that is still on its way.
        if is_whole(cluster) && cluster.run_until(SILENCE, |c| !is_whole(c)).is_none() {
            return;
        }
        // With no member of the newest round left, or none that knows whether it has succeeded, the
        // run's nodes fail at their timeout. Newcomers then start another run.
        if cluster.now > start + limit / 2 && is_stranded(cluster) {
            end = start + TIMEOUT + 2 * limit;
        }
    }
    let states: Vec<_> = cluster.hosts.iter().map(|host| &host.state).collect();
    panic!("no round has formed in time: {states:?}, {:?}", rosters(cluster));
}

fn undo_drains(cluster: &mut Cluster) {
    let coordinators = cluster.servers.iter().flat_map(|server| &server.coordinator);
    let nodes =
        coordinators.filter_map(|c| c.describe("job", cluster.now)).flat_map(|job| job.nodes);
    for node in Vec::from_iter(nodes.filter(|node| node.state == NodeState::Drained)) {
        cluster.steer(Order::Undrain(node.host));
    }
}

fn excluded_count(cluster: &Cluster) -> usize {
    let exclusions = cluster.running().map_or(&[][..], |store| &store.round.faults.exclusions);
    exclusions.iter().filter(|each| cluster.hosts[each.node as usize].is_alive()).count()
}

fn rosters(cluster: &Cluster) -> Vec<String> {
    let coordinators = cluster.servers.iter().flat_map(|server| &server.coordinator);
    coordinators.filter_map(|c| c.describe("job", cluster.now)?.roster).collect()
}

/// Whether the coordinator cannot know how the newest round has ended.
fn is_stranded(cluster: &Cluster) -> bool {
    let is_unknown = |roster: String| {
        roster.contains("may still be running") || roster.contains("may have succeeded")
    };
    rosters(cluster).into_iter().any(is_unknown)
}

fn check_history(cluster: &Cluster, mode: Mode) {
    let mut formed: Vec<_> =
        cluster.rounds.iter().filter(|store| !store.started_ranks.is_empty()).collect();
    formed.sort_by_key(|store| store.formed_at);
    let mut last_of_run = HashMap::new();
    for store in formed {
        let round = &store.round;
        assert!((cluster.count.min..=cluster.count.max).contains(&round.size));
        assert!(store.slots.keys().copied().eq(0..round.size));
        assert_eq!(store.slots[&0].0 as u64, round.id.lead);

        let stated = store
            .slots
            .iter()
            .filter_map(|(&rank, &(host, _))| Some((rank, cluster.hosts[host].stated_rank?)));
        match cluster.count.min == cluster.count.max {
            true => stated.for_each(|(rank, stated)| assert_eq!(rank, stated)),
            false => assert!(stated.is_sorted_by_key(|(_, stated)| stated)),
        }
        // Without etcd, two coordinators that never hear of each other can form rival rounds.
        if let Some(last) =
            last_of_run.insert(round.id.run, round).filter(|_| mode != Mode::Replaced)
        {
            assert!(round.id.number > last.id.number, "{round:?} follows {last:?}");
            let most = last.restarts + (round.id.number - last.id.number) as u32;
            assert!((last.restarts..=most).contains(&round.restarts), "{round:?} follows {last:?}");
        }
    }
}

/// A launcher whose output is stuck exits when that has been written, or after its grace.
fn all_report_success(cluster: &mut Cluster) {
    let alive = cluster.alive();
    alive.iter().for_each(|&host| cluster.finish(host));
    cluster.run_until(SILENCE, |cluster| cluster.alive().is_empty());
    cluster.tick();
    for &host in &alive {
        let succeeded = State::Exited(NodeAction::Over(Outcome::Succeeded));
        assert_eq!(cluster.hosts[host].state, succeeded, "host {host}");
    }
    let is_stuck = |host: usize| cluster.hosts[host].launcher.is_output_stuck;
    let (stuck, free): (Vec<_>, Vec<_>) = alive.into_iter().partition(|&host| is_stuck(host));
    stuck.iter().for_each(|&host| cluster.leave(host));
    cluster.run_for(SILENCE + cluster.grace);
    for (hosts, code) in [(free, 0), (stuck, 143)] {
        assert!(hosts.iter().all(|&host| cluster.hosts[host].launcher.exit_code == Some(code)));
    }
}
