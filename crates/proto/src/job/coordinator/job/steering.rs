//! Carries out operators' orders, and answers each once it has had its effect.

use std::collections::BTreeMap;
use std::time::Instant;

use musterpoint_util::after;

use super::{Fitness, Job, Outbox, Peer, Phase, Role};
use crate::job::REDIAL_TIME;
use crate::job::message::{
    Answer, Effect, Ending, JobNotice, Objection, Operator, Order, Outcome, RoundId, Steer,
};
use crate::status::JobState;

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

    /// When to tell operators that no member has come back to take their orders.
    pub(super) fn orders_fail_at(&self) -> Option<Instant> {
        let last = self.last.as_ref().filter(|_| !self.orders.waiting.is_empty())?;
        let Phase::Running { out_of_touch: Some(since), .. } = last.phase else { return None };
        Some(after(since, last.round.silence.max(REDIAL_TIME)))
    }

    pub(super) fn answer_operators(&mut self, outbox: &mut Outbox, now: Instant) {
        let is_out_of_touch = self.orders_fail_at().is_some_and(|at| now >= at);
        let answer_to = |order: &Order| match order {
            Order::Drain { host, .. } if !self.drains.hosts.contains_key(host) => {
                Some(Answer::Declined(Objection::Undone))
            }
            _ if is_out_of_touch => Some(Answer::Declined(Objection::OutOfTouch)),
            _ => Some(Answer::Done(self.name.to_string(), self.effect_of(order)?)),
        };
        let waiting = self.orders.waiting.iter();
        let answers = waiting.filter_map(|(&peer, order)| Some((peer, answer_to(order)?)));
        for (peer, answer) in Vec::from_iter(answers) {
            self.orders.waiting.remove(&peer);
            outbox.send(peer, &JobNotice::Answer(answer));
        }
    }

    /// The run is over, and so are the orders for it.
    pub(super) fn close_orders(&mut self, outcome: &Outcome, outbox: &mut Outbox) {
        let Orders { stop, waiting, .. } = std::mem::take(&mut self.orders);
        for (peer, order) in waiting {
            let done = |effect| Answer::Done(self.name.to_string(), effect);
            let answer = match (order, outcome) {
                (Order::Stop, Outcome::Stopped(_)) => done(Effect::Stopped),
                // An operator who is still waiting means the run that takes this one's place too.
                (Order::Stop, Outcome::Superseded) => {
                    self.orders.stop = stop.clone();
                    self.orders.waiting.insert(peer, Order::Stop);
                    continue;
                }
                (Order::Stop, _) => done(Effect::HadEnded(Some(outcome.clone()))),
                _ => Answer::Declined(Objection::Ended(Some(outcome.clone()))),
            };
            outbox.send(peer, &JobNotice::Answer(answer));
        }
    }

    /// Gives the effect, unless that takes time. It leaves `steer` as it is to be repeated.
    fn take_order(
        &mut self,
        steer: &mut Steer,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Result<Option<Effect>, Objection> {
        if let JobState::Succeeded | JobState::Failed | JobState::Stopped = self.state() {
            return self.take_late_order(steer).map(Some);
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

    /// For a job that has no node left.
    fn take_late_order(&mut self, steer: &Steer) -> Result<Effect, Objection> {
        let outcome = self.last_outcome().map(|(_, outcome)| outcome.clone());
        if steer.order != Order::Stop {
            return Err(Objection::Ended(outcome));
        }
        // Nodes that have gone between two rounds may only have been cut off.
        if let Some(run) = self.last.as_ref().map(|last| last.round.id.run)
            && self.outcomes.iter().all(|(ended, _)| *ended != run)
        {
            self.remember(run, Outcome::Stopped(steer.by.clone()));
        }
        Ok(Effect::HadEnded(outcome))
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
