//! A job under random faults, which then end.

use std::collections::HashMap;
use std::time::Duration;

use musterpoint_proto::job::NodeEvent;
use musterpoint_proto::job::election::View;
use musterpoint_proto::job::message::{Ending, Outcome, Standing};

use crate::Dice;
use crate::cluster::{Cluster, GRACE, Host, Leak, SETTLE, SILENCE, Server, State, TIMEOUT, trace};

/// How long a name stays taken by a round that is out of touch.
const NAME_HOLD: Duration = Duration::from_secs(600);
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

pub(crate) fn keep_their_promises(mode: Mode, dice: &mut Dice<'_>) {
    let min = 1 + dice.below(4);
    let mut cluster = Cluster::new(min, min + dice.pick(&[0, 0, 1, 3]));
    if mode == Mode::Elected {
        cluster = cluster.with_etcd();
    }
    let states_ranks = dice.one_in(3);
    for _ in 0..dice.below(cluster.count.max + 2) {
        add_node(&mut cluster, states_ranks, dice);
    }
    for _ in 0..dice.below(25) {
        cluster.run_for(SILENCE * dice.pick(&[0, 1, 2, 4, 10, 30, 60]) / 20, dice);
        match mode {
            Mode::Replaced if dice.one_in(3) => hurt_coordinator(&mut cluster, dice),
            Mode::Elected if dice.one_in(4) => hurt_etcd(&mut cluster, dice),
            _ => inject_fault(&mut cluster, states_ranks, dice),
        }
    }

    trace(cluster.now, format_args!("the faults end"));
    cluster.heal();
    if mode == Mode::Replaced {
        let (newest, older) = cluster.servers.split_last_mut().unwrap();
        older.iter_mut().for_each(Server::stop);
        if newest.coordinator.is_none() {
            cluster.servers.push(Server::standalone());
        }
    }
    recovers(&mut cluster, states_ranks, dice);
    check_history(&cluster, mode);
    all_report_success(&mut cluster, dice);

    cluster.now += Duration::from_secs(if mode == Mode::Elected { 60 } else { 24 * 3600 });
    cluster.tick(dice);
    assert!(cluster.servers.iter().flat_map(|server| &server.coordinator).all(|c| c.cost() == 0));
    assert!(cluster.etcd.is_none_or(|etcd| etcd.keys == View::default()));
}

fn add_node(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice<'_>) {
    let is_free = |rank: &usize| {
        cluster.hosts.iter().all(|host| !host.is_alive() || host.stated_rank != Some(*rank))
    };
    let free: Vec<_> = (0..cluster.count.max).filter(is_free).collect();
    cluster.start((states_ranks && !free.is_empty()).then(|| dice.pick(&free)));
}

fn inject_fault(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice<'_>) {
    let (alive, now) = (cluster.alive(), cluster.now);
    if alive.is_empty() || dice.one_in(4) {
        return add_node(cluster, states_ranks, dice);
    }
    let elected = cluster.elected().filter(|host| alive.contains(host) && dice.one_in(2));
    let host = elected.unwrap_or_else(|| dice.pick(&alive));
    let toggle = |since: &mut Option<_>| *since = since.xor(Some(now));
    let fault = if cluster.hosts[host].is_paused { dice.pick(&[0, 7, 7]) } else { dice.below(10) };
    match fault {
        0 => cluster.kill(host),
        1 => cluster.leave(host),
        2 | 3 => cluster.fail(host),
        4 | 5 => {
            let Host { cut_since, leak, voter, .. } = &mut cluster.hosts[host];
            toggle(cut_since);
            *leak = dice.pick(&LEAKS);
            let partition = cut_since.filter(|_| !dice.one_in(4)).map(|_| *leak);
            voter.iter_mut().for_each(|voter| voter.partition = partition);
        }
        6 => toggle(&mut cluster.hosts[host].shunned_since),
        7 => cluster.toggle_pause(host),
        _ => cluster.heal(),
    }
    trace(now, format_args!("fault {fault} on host {host}"));
}

fn hurt_coordinator(cluster: &mut Cluster, dice: &mut Dice<'_>) {
    let (fault, server) = (dice.below(6), cluster.server());
    match fault {
        0 => server.stop(),
        1 => server.is_paused ^= true,
        2 => server.partition = server.partition.xor(Some(dice.pick(&LEAKS))),
        // The old one goes on with the nodes that are connected to it.
        3 => cluster.servers.push(Server::standalone()),
        _ => {
            server.stop();
            cluster.servers.push(Server::standalone());
        }
    }
    trace(cluster.now, format_args!("fault {fault} on the coordinator"));
}

fn hurt_etcd(cluster: &mut Cluster, dice: &mut Dice<'_>) {
    let host =
        cluster.elected().filter(|_| dice.one_in(2)).unwrap_or(dice.below(cluster.hosts.len() + 1));
    match cluster.hosts.get_mut(host).and_then(|host| host.voter.as_mut()) {
        Some(voter) => voter.partition = voter.partition.xor(Some(dice.pick(&LEAKS))),
        None => cluster.etcd.iter_mut().for_each(|etcd| etcd.has_quorum ^= true),
    }
    trace(cluster.now, format_args!("a fault between etcd and host {host}"));
}

/// With enough nodes, one round comes to run, with as many of them as it can have.
fn recovers(cluster: &mut Cluster, states_ranks: bool, dice: &mut Dice<'_>) {
    let is_whole = |cluster: &Cluster| {
        let most = cluster.alive().len().min(cluster.count.max);
        let working = cluster.hosts.iter().filter(|host| matches!(host.state, State::Working(..)));
        // A node that has not yet been made a spare would start a run of its own after this one.
        let is_known = |&host: &usize| *cluster.hosts[host].node.standing() != Standing::New;
        working.count() == most
            && cluster.alive().iter().all(is_known)
            && cluster.running().is_some_and(|store| store.round.size == most)
    };
    let mut run = |cluster: &mut Cluster, limit: Duration| {
        let end = cluster.now + limit;
        while cluster.now < end {
            while cluster.alive().len() < cluster.count.min {
                add_node(cluster, states_ranks, dice);
            }
            cluster.tick(dice);
            // A round may be about to end for something that is still on its way.
            if is_whole(cluster) && cluster.run_until(SILENCE, dice, |c| !is_whole(c)).is_none() {
                return true;
            }
        }
        false
    };
    let newest = cluster.rounds.last().into_iter().flat_map(|store| store.seats.values());
    let heirs: Vec<_> =
        newest.map(|&(host, _)| host).filter(|&host| cluster.hosts[host].is_alive()).collect();
    let superseded = State::Exited(NodeEvent::Over(Outcome::Superseded));
    let limit = 3 * (SILENCE + GRACE + SETTLE);
    // With no member of the newest round left, the spares time out, and the name is taken until
    // their round cannot be running.
    let has_recovered = run(cluster, limit)
        || (heirs.iter().all(|&host| cluster.hosts[host].state == superseded)
            && run(cluster, NAME_HOLD + 2 * TIMEOUT));
    let states: Vec<_> = cluster.hosts.iter().map(|host| &host.state).collect();
    assert!(has_recovered, "no round has formed in time: {states:?}");
}

fn check_history(cluster: &Cluster, mode: Mode) {
    let mut formed: Vec<_> =
        cluster.rounds.iter().filter(|store| store.formed_at.is_some()).collect();
    formed.sort_by_key(|store| store.formed_at);
    let mut last_of_run = HashMap::new();
    for store in formed {
        let round = &store.round;
        assert!((cluster.count.min..=cluster.count.max).contains(&round.size));
        assert!(store.seats.keys().copied().eq(0..round.size));
        assert_eq!(store.seats[&0].0 as u64, round.id.lead);

        let stated = store
            .seats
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

fn all_report_success(cluster: &mut Cluster, dice: &mut Dice<'_>) {
    let alive = cluster.alive();
    alive.iter().for_each(|&host| cluster.propose(host, |_| Ending::Finished));
    cluster.run_until(SILENCE, dice, |cluster| cluster.alive().is_empty());
    for host in alive {
        let succeeded = State::Exited(NodeEvent::Over(Outcome::Succeeded));
        assert_eq!(cluster.hosts[host].state, succeeded, "host {host}");
    }
    cluster.run_for(SILENCE, dice);
}
