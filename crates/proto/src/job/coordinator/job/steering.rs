//! Carries out operators' orders, and answers each once it has had its effect.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::{Fitness, Job, NodeEntry, Outbox, Peer, Phase, Role};
use crate::job::message::{
    Answer, Drains, Effect, Ending, JobNotice, Objection, Operator, Order, Outcome, RoundId, Steer,
};

const MAX_WAITING: usize = 16;

/// What operators have asked for, and has yet to come about. An order holds if its operator goes.
#[derive(Debug, Default)]
pub(super) struct Orders {
    stop: Option<Operator>,
    restart: Option<(RoundId, Operator)>,
    /// What the members of that round have been asked to end it with.
    asked: Option<(RoundId, Ending)>,
    waiting: BTreeMap<Peer, Order>,
}

impl Job {
    pub(in super::super) fn steer(
        &mut self,
        peer: Peer,
        mut steer: Steer,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let answer = match self.take_order(&mut steer, outbox, now) {
            Ok(None) => {
                self.orders.waiting.insert(peer, steer.order.clone());
                Answer::Taken(Box::new(Steer { job: Some(self.name.to_string()), ..steer }))
            }
            Ok(Some(effect)) => Answer::Done(self.name.to_string(), effect),
            Err(objection) => Answer::Declined(objection),
        };
        outbox.send(peer, &JobNotice::Answer(answer));
    }

    pub(in super::super) fn forget_operator(&mut self, peer: Peer) {
        self.orders.waiting.remove(&peer);
    }

    pub(super) fn stop(&mut self, by: Operator) {
        self.orders.stop.get_or_insert(by);
    }

    /// Has the running round end if an order needs that, or the run if none is running.
    pub(super) fn watch_orders(&mut self, outbox: &mut Outbox, now: Instant) {
        // etcd may have the next round already, which its members then have to end.
        if let Some(by) =
            self.orders.stop.clone().filter(|_| self.is_gathering() && self.proposal.is_none())
        {
            return self.end_run(Outcome::Stopped(by), outbox, now);
        }
        let wanted = self.wanted_ending();
        if let Some((id, ending)) = wanted.clone().filter(|_| self.orders.asked != wanted) {
            let members = self.nodes.iter().filter(|node| node.role == Role::Member);
            outbox.send_all(members.map(|node| node.peer), &JobNotice::End(id, ending));
        }
        self.orders.asked = wanted;
    }

    /// A member may have missed that request while it was away.
    pub(super) fn repeat_request(&self, member: Peer, outbox: &mut Outbox) {
        if let Some((id, ending)) = self.orders.asked.clone() {
            outbox.send(member, &JobNotice::End(id, ending));
        }
    }

    pub(super) fn answer_operators(&mut self, outbox: &mut Outbox) {
        let effects = self
            .orders
            .waiting
            .iter()
            .filter_map(|(&peer, order)| Some((peer, self.effect_of(order)?)));
        for (peer, effect) in Vec::from_iter(effects) {
            self.orders.waiting.remove(&peer);
            outbox.send(peer, &JobNotice::Answer(Answer::Done(self.name.to_string(), effect)));
        }
    }

    /// The run is over, and so are the orders for it.
    pub(super) fn close_orders(&mut self, outcome: &Outcome, outbox: &mut Outbox) {
        for (peer, order) in std::mem::take(&mut self.orders).waiting {
            let done = |effect| Answer::Done(self.name.to_string(), effect);
            let answer = match (order, outcome) {
                (Order::Stop, Outcome::Stopped(_)) => done(Effect::Stopped),
                (Order::Stop, _) => done(Effect::HadEnded(Some(outcome.clone()))),
                _ => Answer::Declined(Objection::Ended(Some(outcome.clone()))),
            };
            outbox.send(peer, &JobNotice::Answer(answer));
        }
    }

    /// Takes the list that a node has kept, if it is newer, or else gives the node ours.
    pub(super) fn exchange_drains(&mut self, peer: Peer, kept: Drains, outbox: &mut Outbox) {
        if kept.version > self.drains.version {
            self.set_drains(kept, outbox);
        } else if kept != self.drains {
            outbox.send(peer, &JobNotice::Drains(self.drains.clone()));
        }
    }

    /// Gives the effect, unless that takes time. It leaves `steer` as it is to be repeated.
    fn take_order(
        &mut self,
        steer: &mut Steer,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Result<Option<Effect>, Objection> {
        // The members of a round that is out of touch may yet come back.
        let is_over =
            self.nodes.len() == 0 && self.last.as_ref().is_none_or(|_| steer.order != Order::Stop);
        if is_over {
            let outcome =
                self.outcomes.front().filter(|_| self.last.is_none() && self.abandoned.is_none());
            let outcome = outcome.map(|(_, outcome)| outcome.clone());
            return if steer.order == Order::Stop {
                Ok(Some(Effect::HadEnded(outcome)))
            } else {
                Err(Objection::Ended(outcome))
            };
        }
        if self.orders.waiting.len() >= MAX_WAITING {
            return Err(Objection::TooMany);
        }
        match &mut steer.order {
            Order::Stop => self.stop(steer.by.clone()),
            Order::Restart(round) => {
                let Some(last) = &mut self.last else { return Ok(None) };
                if *round.get_or_insert(last.round.id) == last.round.id {
                    self.orders.restart = Some((last.round.id, steer.by.clone()));
                    if let Phase::Over { paused_until, .. } = &mut last.phase {
                        *paused_until = None;
                    }
                }
            }
            Order::Drain { host, is_forced } => {
                *host = self.find_host(host)?;
                self.drain(host, &steer.by, *is_forced, outbox)?;
            }
            Order::Undrain(host) => {
                let host = self.find_host(host)?;
                let was_out = self.undrain(&host, outbox);
                self.last_arrival = now;
                return Ok(Some(Effect::Undrained(host, was_out)));
            }
        }
        Ok(None)
    }

    fn drain(
        &mut self,
        host: &str,
        by: &Operator,
        is_forced: bool,
        outbox: &mut Outbox,
    ) -> Result<(), Objection> {
        if self.drains.hosts.contains_key(host) {
            return Ok(());
        }
        let usable = self.nodes.iter().filter(|node| node.fitness() != Fitness::Unfit);
        let (lost, left): (Vec<_>, Vec<_>) = usable.partition(|node| node.process.host == host);
        let (left, min) = (left.len(), self.rules.terms.nodes.min);
        if left < min && !lost.is_empty() && !is_forced {
            return Err(Objection::BelowMinimum { left, min });
        }
        let mut drains =
            Drains { version: self.drains.version.saturating_add(1), ..self.drains.clone() };
        drains.hosts.insert(host.into(), by.clone());
        drains.is_valid().then(|| self.set_drains(drains, outbox)).ok_or(Objection::TooMany)
    }

    /// It lifts exclusions too. Gives whether the host was kept out.
    fn undrain(&mut self, host: &str, outbox: &mut Outbox) -> bool {
        let ids = self
            .nodes
            .iter()
            .filter(|node| node.process.host == host && self.exclusion_of(node).is_some());
        let excluded = Vec::from_iter(ids.map(|node| node.id));
        if let Some(last) = &mut self.last {
            excluded.iter().for_each(|&id| last.faults.lift(id));
        }
        let mut drains =
            Drains { version: self.drains.version.saturating_add(1), ..self.drains.clone() };
        let was_out = drains.hosts.remove(host).is_some() || !excluded.is_empty();
        if was_out {
            self.set_drains(drains, outbox);
        }
        was_out
    }

    fn set_drains(&mut self, drains: Drains, outbox: &mut Outbox) {
        let peers = Vec::from_iter(self.nodes.iter().map(|node| node.peer));
        for &peer in &peers {
            self.nodes.update(peer, |node| {
                node.is_drained = drains.hosts.contains_key(&node.process.host)
            });
        }
        outbox.send_all(peers, &JobNotice::Drains(drains.clone()));
        self.drains = drains;
        self.tell_waiting(outbox);
    }

    /// The name as the host's own nodes give it. People leave its domain out, or add one.
    fn find_host(&self, typed: &str) -> Result<String, Objection> {
        let hosts =
            self.nodes.iter().map(|node| &node.process.host).chain(self.drains.hosts.keys());
        let (hosts, typed) = (BTreeSet::from_iter(hosts), typed.trim());
        let is_short_for = |short: &str, long: &str| {
            long.split('.').next().is_some_and(|l| l.eq_ignore_ascii_case(short))
        };
        let is_alike = |host: &&&String| {
            host.eq_ignore_ascii_case(typed)
                || is_short_for(typed, host)
                || is_short_for(host, typed)
        };
        match &Vec::from_iter(hosts.iter().filter(is_alike))[..] {
            _ if hosts.iter().any(|host| *host == typed) => Ok(typed.into()),
            [] => Err(Objection::NoSuchHost(hosts.iter().collect())),
            [only] => Ok((**only).clone()),
            several => Err(Objection::WhichHost(several.iter().collect())),
        }
    }

    fn wanted_ending(&self) -> Option<(RoundId, Ending)> {
        let id = self.last.as_ref().filter(|last| last.is_running())?.round.id;
        let restart = self.orders.restart.clone().filter(|(round, _)| *round == id);
        let drain = || {
            let host = &self.drained_member()?.process.host;
            Some(Ending::Drained { host: host.clone(), by: self.drains.hosts.get(host)?.clone() })
        };
        let ending = self.orders.stop.clone().map(Ending::Stopped).or_else(drain);
        Some((id, ending.or(restart.map(|(_, by)| Ending::Restarted(by)))?))
    }

    fn drained_member(&self) -> Option<&NodeEntry> {
        let mut members =
            self.nodes.iter().filter(|node| node.role == Role::Member && node.is_drained);
        (self.nodes.count_with(Role::Member, Fitness::Unfit) > 0).then(|| members.next())?
    }

    fn effect_of(&self, order: &Order) -> Option<Effect> {
        let is_running = |phase: &Phase| matches!(phase, Phase::Running { out_of_touch: None, .. });
        let running = self.last.as_ref().filter(|last| is_running(&last.phase));
        match order {
            Order::Stop | Order::Undrain(_) => None,
            Order::Restart(ended) => {
                let round = &running.filter(|last| Some(last.round.id) != *ended)?.round;
                Some(Effect::Restarted(round.id.number, round.size))
            }
            Order::Drain { host, .. } => {
                let usable = [Fitness::Fit, Fitness::Checking].map(|f| self.nodes.waiting_count(f));
                let is_short = self.is_gathering()
                    && usable.iter().sum::<usize>() < self.rules.terms.nodes.min;
                // A member that is not connected may be the host's.
                let next = running
                    .filter(|last| last.absences.is_empty() && self.drained_member().is_none());
                let next = next.map(|last| (last.round.id.number, last.round.size));
                (is_short || next.is_some()).then(|| Effect::Drained(host.clone(), next))
            }
        }
    }
}
