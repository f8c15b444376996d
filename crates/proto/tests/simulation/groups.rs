//! Histories of one group, with members that are late, are killed, disagree or give up.

use std::collections::BTreeSet;
use std::time::Duration;

use musterpoint_proto::group::Gathered;
use musterpoint_proto::group::member::MemberEvent;
use musterpoint_proto::group::message::{Collective, Failure};
use musterpoint_proto::server::{Budget, Config, StatusScan};
use musterpoint_proto::wire::Departure;

use crate::dice::Dice;
use crate::members::{Driver, join_message};
use crate::network::{Network, bounded};

const TIMEOUT: Duration = Duration::from_secs(1);

/// What one member does wrong, in place of one of its steps. Step 0 is the join.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    Stalls,
    IsKilled,
    Aborts,
    Leaves,
    CallsAnother,
}

struct Plan {
    size: usize,
    collectives: Vec<Collective>,
    /// The length of the values of each step, before it is varied by rank.
    lens: Vec<usize>,
    fault: Option<(usize, usize, Fault)>,
}

impl Plan {
    fn value(&self, step: usize, author: usize) -> Vec<u8> {
        vec![(16 * step + author) as u8; self.lens[step] * (1 + author % 2)]
    }
}

struct Participant {
    index: usize,
    stated_rank: Option<usize>,
    driver: Option<Driver>,
    results: Vec<Gathered>,
    is_waiting: bool,
    failure: Option<Failure>,
    is_done: bool,
}

/// All members see one result, every wait ends with the right cause, and nothing is left behind.
pub(crate) fn keep_their_promises(dice: &mut Dice<'_>) {
    let (size, steps) = (1 + dice.below(5), 1 + dice.below(4));
    let kinds = [Collective::Barrier, Collective::AllGather, Collective::Ring, Collective::Mesh];
    let faults =
        [Fault::Stalls, Fault::IsKilled, Fault::Aborts, Fault::Leaves, Fault::CallsAnother];
    let lens: &[usize] = if dice.one_in(20) { &[0, 30_000, 70_000] } else { &[0, 0, 3, 600, 2500] };
    let plan = Plan {
        size,
        collectives: (0..steps).map(|_| dice.pick(&kinds)).collect(),
        lens: (0..steps)
            .map(|step| dice.pick(lens).min(if step == 0 { 30_000 } else { usize::MAX }))
            .collect(),
        fault: (size > 1 && dice.one_in(2))
            .then(|| (dice.below(size), dice.below(steps), dice.pick(&faults))),
    };
    let mut network = Network::new(Config::default());
    let mut all: Vec<_> = (0..size)
        .map(|index| Participant {
            index,
            stated_rank: (plan.fault.is_some() || dice.one_in(2)).then_some(index),
            driver: None,
            results: Vec::new(),
            is_waiting: false,
            failure: None,
            is_done: false,
        })
        .collect();

    for _ in 0..100 {
        all[dice.below(size)].act(&plan, &mut network, dice);
        if !network.peers.is_empty() {
            network.random_step(dice.below(network.peers.len()), dice);
        }
    }
    // From here on nothing is delayed, and the clock moves only when nothing else can.
    bounded(|| {
        let mut has_acted = false;
        all.iter_mut().for_each(|one| has_acted |= one.act(&plan, &mut network, dice));
        if has_acted || !network.is_idle() {
            network.settle();
            return true;
        }
        check_status(&mut network, &all);
        let members =
            all.iter_mut().filter(|one| !one.is_done).filter_map(|one| one.driver.as_mut());
        let timers = members.filter_map(|driver| Some((driver.member.next_timeout()?, driver)));
        timers.min_by_key(|(at, _)| *at).is_some_and(|(at, driver)| {
            network.advance_to(at);
            driver.member.handle_timeout(network.now);
            true
        })
    });

    check_results(&plan, &all);
    all.iter().for_each(|one| check_ending(&plan, one));
    (0..network.peers.len()).for_each(|peer| network.close(peer, Departure::Silent, Budget::SMALL));
    network.settle();
    let totals = network.totals();
    assert_eq!((totals.groups, totals.clients, totals.memory_bytes), (0, 0, 0));
}

impl Participant {
    /// Takes in what has come, and begins its next step if it can. Gives whether anything happened.
    fn act(&mut self, plan: &Plan, network: &mut Network, dice: &mut Dice<'_>) -> bool {
        if self.is_done {
            return false;
        }
        if let Some(event) = self.driver.as_mut().and_then(|driver| driver.poll(network)) {
            match event {
                MemberEvent::Completed(gathered) => {
                    assert!(std::mem::take(&mut self.is_waiting), "a result for no call");
                    self.results.push(gathered);
                }
                MemberEvent::Progress(attendance) => assert_eq!(attendance.size(), plan.size),
                MemberEvent::Failed(failure) => {
                    (self.failure, self.is_done) = (Some(failure), true)
                }
                MemberEvent::Left => self.is_done = true,
                other => panic!("{other:?}"),
            }
            return true;
        }
        let (step, deadline) = (self.results.len(), network.now + TIMEOUT);
        let fault =
            plan.fault.filter(|fault| (fault.0, fault.1) == (self.index, step)).map(|f| f.2);
        if self.is_waiting || (step == 0 && fault.is_some()) || fault == Some(Fault::Stalls) {
            return false;
        }
        self.is_waiting = true;
        let value = || plan.value(step, self.index);
        let Some(Driver { peer, member }) = &mut self.driver else {
            let card = value();
            let join = join_message(plan.size, self.stated_rank, &card);
            self.driver = Some(Driver::join(network, join, dice.one_in(3), deadline));
            return true;
        };
        match (fault, plan.collectives.get(step)) {
            (Some(Fault::IsKilled), _) => {
                network.close(*peer, Departure::Disconnected, Budget::SMALL);
                self.is_done = true;
            }
            (Some(Fault::Aborts), _) => member.abort("as planned"),
            (Some(Fault::Leaves), _) | (_, None) => member.leave(),
            (Some(_), _) => {
                member.contribute(Collective::Peers, &[], deadline, network.now).unwrap()
            }
            (None, Some(&collective)) => {
                member.contribute(collective, &value(), deadline, network.now).unwrap()
            }
        }
        true
    }

    fn rank(&self) -> Option<usize> {
        Some(self.driver.as_ref()?.member.assignment()?.rank)
    }
}

/// At rest, a group that still exists is waiting for exactly those who have not called.
fn check_status(network: &mut Network, all: &[Participant]) {
    for group in network.scan(&mut StatusScan::local()).groups {
        let waiting = all.iter().filter(|one| one.is_waiting && !one.is_done).map(|one| one.index);
        assert_eq!(group.present.len() + group.missing.len() + group.left.len(), all.len());
        assert!(group.waiting_in.is_none() || group.present.iter().eq(waiting), "{group:?}");
    }
}

fn check_results(plan: &Plan, all: &[Participant]) {
    let slots: Vec<_> =
        all.iter().filter_map(|one| one.driver.as_ref()?.member.assignment()).collect();
    assert_eq!(
        slots.iter().map(|assignment| assignment.rank).collect::<BTreeSet<_>>().len(),
        slots.len()
    );
    assert!(slots.iter().all(|assignment| assignment.token == [1, 0] && !assignment.spans_hosts));
    for one in all.iter().filter(|one| !one.results.is_empty()) {
        let own = one.rank().unwrap();
        assert!(one.stated_rank.is_none_or(|stated| stated == own));
        for (step, result) in one.results.iter().enumerate() {
            assert_eq!((result.len(), result.iter().len()), (plan.size, plan.size));
            assert_eq!(result.get(plan.size), None);
            for (author, rank) in all.iter().map(|other| (other.index, other.rank().unwrap())) {
                let is_ring = step > 0 && plan.collectives[step] == Collective::Ring;
                let is_withheld = is_ring && rank != (own + 1) % plan.size;
                let expected = if is_withheld { vec![] } else { plan.value(step, author) };
                assert!(result.get(rank) == Some(&expected), "rank {rank}'s value in step {step}");
            }
        }
    }
}

fn check_ending(plan: &Plan, one: &Participant) {
    let Some((culprit, step, fault)) = plan.fault else {
        return assert_eq!(
            (one.results.len(), &one.failure, one.is_done),
            (plan.lens.len(), &None, true)
        );
    };
    assert_eq!(one.results.len(), step, "a result that was due is lost, or one too many came");
    if one.index == culprit {
        return;
    }
    match (one.failure.as_ref().expect("it never ended"), fault) {
        (Failure::TimedOut(attendance), _) if step == 0 || fault == Fault::Stalls => {
            assert!(attendance.missing().iter().eq([culprit]), "{attendance}");
        }
        (Failure::Departed { rank, how: Departure::Disconnected, .. }, Fault::IsKilled)
        | (Failure::Departed { rank, how: Departure::Aborted(_), .. }, Fault::Aborts)
        | (Failure::Departed { rank, how: Departure::Left, .. }, Fault::Leaves) => {
            assert_eq!(*rank, culprit)
        }
        (Failure::Mismatch(calls), Fault::CallsAnother) => {
            assert!(calls.contains(&(culprit, Collective::Peers)))
        }
        (failure, _) => panic!("{fault:?} in step {step} ended as: {failure}"),
    }
}
