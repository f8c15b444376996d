//! One job, and when its next round forms.
//!
//! ```text
//!             enough nodes, and a lead           a member is back
//! no round ──────────────────────────► Running ──────────────────► Stopping
//!    ▲                                    ▲                           │ the survivors are back
//!    │                                    └───────── Over ◄───────────┤
//!    └───────────────── it succeeded, or no restart is left ──────────┘
//! ```

mod admission;
mod drains;
mod faults;
mod forming;
mod probes;
mod rivals;
mod roster;
mod status;
mod steering;
mod stopping;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hashbrown::HashMap;
use musterpoint_util::{Printable, after};

use self::forming::{Offer, Proposal};
use self::steering::Orders;
use super::nodes::{Fitness, NodeEntry, NodeTable, Role};
use super::round::{LastRound, Phase};
use super::{Outbox, Peer};
use crate::job::history::History;
use crate::job::message::{
    Announcement, Drains, Growth, JobCall, JobNotice, NodeCount, Outcome, Roster, Standing, Terms,
};
use crate::status::JobState;

/// How long a job with no nodes is remembered.
const RETENTION: Duration = Duration::from_secs(24 * 3600);
const OUTCOMES_KEPT: usize = 8;
/// Stands for a run that has ended before its first round.
const NO_RUN: u64 = 0;
const JOB_COST: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct Job {
    name: Arc<str>,
    rules: Rules,
    nodes: NodeTable,
    /// Newcomers that are in conflict with a node, by that node's connection and then their own.
    contenders: BTreeMap<(Peer, Peer), Box<Announcement>>,
    /// The node that each of them is in conflict with.
    opponents: HashMap<Peer, Peer>,
    last: Option<LastRound>,
    last_arrival: Instant,
    /// Whether the next round needs no settling, since enough nodes were there when the last ended.
    is_settled: bool,
    /// The node that has been asked for the next round's store, and its answer.
    offer: Option<(Peer, Option<Offer>)>,
    /// The node that etcd has elected to host this coordinator, and the round that it is committing.
    elected: Option<Peer>,
    proposal: Option<Proposal>,
    /// The run's outcome until etcd has it, and the elected node once that has been asked to write it.
    unrecorded: Option<(Outcome, Option<Peer>)>,
    /// How earlier runs have ended, for nodes that return late.
    outcomes: VecDeque<(u64, Outcome)>,
    /// Since when no node has been connected.
    pub(super) empty_since: Option<Instant>,
    /// The last roster that was sent, and until when it may be given again.
    roster: Option<(Bytes, Instant)>,
    /// The fullest roster at which a node has gone while no round could form, until one does.
    abandoned: Option<Roster>,
    /// Whether a node has been told to report that.
    is_timeout_reported: bool,
    orders: Orders,
    drains: Drains,
    /// The hosts of the last few nodes that have gone, the newest first.
    departed: VecDeque<String>,
    state_since: (JobState, Instant),
    pub(super) history: History,
    span: tracing::Span,
}

/// The job's first node sets these.
#[derive(Debug, Clone)]
struct Rules {
    terms: Terms,
    /// The longest of any node.
    grace: Duration,
    /// Whether a node has come by way of etcd.
    needs_commit: bool,
}

impl From<&Announcement> for Rules {
    fn from(first: &Announcement) -> Self {
        Self { terms: first.terms.clone(), grace: first.grace, needs_commit: false }
    }
}

impl Job {
    pub(super) fn new(first: &Announcement, now: Instant) -> Self {
        Self {
            name: first.job.as_str().into(),
            rules: first.into(),
            nodes: NodeTable::default(),
            contenders: BTreeMap::new(),
            opponents: HashMap::new(),
            last: None,
            last_arrival: now,
            is_settled: false,
            offer: None,
            elected: None,
            proposal: None,
            unrecorded: None,
            outcomes: VecDeque::new(),
            empty_since: None,
            roster: None,
            abandoned: None,
            is_timeout_reported: false,
            orders: Orders::default(),
            drains: Drains::default(),
            departed: VecDeque::new(),
            state_since: (JobState::Gathering, now),
            history: History::new(Vec::new(), now),
            span: tracing::debug_span!(parent: None, "job", name = %Printable(first.job.as_bytes())),
        }
    }

    pub(super) fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// About what `announcement` adds to the cost, at most.
    pub(super) fn cost_of(announcement: &Announcement) -> usize {
        let recorded = announcement.introduction.iter().map(|told| &told.recorded);
        let rounds = recorded.chain([&announcement.report.standing]).filter_map(Standing::round);
        let slots = rounds.map(|round| round.size + 2 * round.faults.cost()).max().unwrap_or(0);
        JOB_COST
            + announcement.job.len()
            + announcement.terms.text_len()
            + NodeTable::cost_of(&announcement.process)
            + announcement.drains.text_len()
            + slots
    }

    pub(super) fn cost(&self) -> usize {
        let failure_len = |(_, outcome): &(u64, Outcome)| match outcome {
            Outcome::Failed(ending) => ending.len(),
            Outcome::Stopped(by) => by.len(),
            Outcome::Succeeded | Outcome::Superseded | Outcome::Forgotten => 0,
        };
        JOB_COST * (1 + self.contenders.len() + self.abandoned.iter().len())
            + self.name.len()
            + self.rules.terms.text_len()
            + self.nodes.cost()
            + self.drains.text_len()
            + self.departed.iter().map(String::len).sum::<usize>()
            + self.history.cost()
            + self.last.as_ref().map_or(0, LastRound::cost)
            + self.outcomes.iter().map(failure_len).sum::<usize>()
    }

    /// `others` are a few jobs that wait for nodes too.
    pub(super) fn handle_input(
        &mut self,
        peer: Peer,
        call: JobCall,
        others: &[Arc<str>],
        outbox: &mut Outbox,
        now: Instant,
    ) {
        match call {
            JobCall::Announce(announcement) => self.announce(peer, announcement, outbox, now),
            JobCall::HangUp => self.close(peer, true, outbox, now),
            JobCall::Extend => self.extend(peer, outbox, now),
            JobCall::Leave(report) => {
                self.take_report(peer, *report, outbox, now);
                self.close(peer, false, outbox, now);
            }
            JobCall::Hosting { address, free_port, is_loopback, run } => {
                if let Some((_, offer)) = self.offer.as_mut().filter(|(lead, _)| *lead == peer) {
                    *offer = Some(Offer { address, free_port, is_loopback, run });
                }
            }
            JobCall::Probed(id, reach) => self.take_probe(peer, id, reach, outbox, now),
            JobCall::MayGrow => {
                let is_due = self.could_grow_at().is_some_and(|at| now >= at);
                let round = self.last.iter().filter(|_| is_due).map(|last| last.round.id);
                round.for_each(|id| outbox.send(peer, &JobNotice::Grow(id)));
            }
            JobCall::AskRoster => self.send_roster(peer, others, outbox, now),
            JobCall::GiveUp => {
                if self.rules.terms.policy.reports_events
                    && !std::mem::replace(&mut self.is_timeout_reported, true)
                {
                    outbox.send(peer, &JobNotice::Report);
                }
                self.send_roster(peer, others, outbox, now);
            }
            JobCall::Pong => self.refuse_contenders(peer, outbox),
            JobCall::History(rounds) if self.nodes.get(peer).is_some() => {
                self.history.merge(rounds, now)
            }
            JobCall::Committed(id) if self.elected == Some(peer) => {
                self.take_commit(id, outbox, now);
            }
            JobCall::Recorded if self.elected == Some(peer) => {
                if let Some((outcome, _)) = self.unrecorded.take() {
                    self.end_run(outcome, outbox, now);
                }
            }
            JobCall::Stop(by) if self.nodes.get(peer).is_some() => self.stop(by),
            JobCall::Stop(_)
            | JobCall::History(_)
            | JobCall::Committed(_)
            | JobCall::Recorded
            | JobCall::Steer(_) => {}
        }
    }

    /// Takes whatever step the job's state and the time allow.
    pub(super) fn advance(&mut self, outbox: &mut Outbox, now: Instant) {
        let _entered = self.span.clone().entered();
        self.watch_faults(outbox, now);
        self.watch_running_round(outbox, now);
        self.end_stopping(outbox, now);
        self.watch_orders(outbox, now);
        let [ready, checking] =
            [Fitness::Fit, Fitness::Checking].map(|f| self.nodes.waiting_count(f));
        self.is_settled &= ready + checking >= self.rules.terms.nodes.min;
        if self.forms_at().is_some_and(|at| now >= at) {
            self.form(outbox, now);
        }
        self.answer_operators(outbox, now);
        if self.state() != self.state_since.0 {
            self.state_since = (self.state(), now);
        }
        self.empty_since = (self.nodes.len() == 0).then(|| self.empty_since.unwrap_or(now));
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let expiry = self.empty_since.map(|since| since + RETENTION);
        let faults = self.paused_until().or(self.trial_ends_at());
        [self.forms_at(), self.grows_at(), self.stops_at(), self.orders_fail_at(), faults, expiry]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn can_be_forgotten(&self, now: Instant) -> bool {
        let is_blank = self.last.is_none() && self.outcomes.is_empty() && self.abandoned.is_none();
        self.empty_since.is_some_and(|since| is_blank || now >= since + RETENTION)
    }

    /// Whether it has nodes, and too few of them for a first round.
    pub(super) fn lacks_nodes(&self) -> bool {
        self.is_new_run() && (1..self.rules.terms.nodes.min).contains(&self.nodes.len())
    }

    fn is_gathering(&self) -> bool {
        self.last.as_ref().is_none_or(|last| matches!(last.phase, Phase::Over { .. }))
    }

    /// Whether the next round would be the first of a run, since nobody is left of the last.
    fn is_new_run(&self) -> bool {
        self.is_gathering() && self.nodes.count(Role::Newcomer) == self.nodes.len()
    }

    /// When the next round may form, unless that needs more than time.
    fn forms_at(&self) -> Option<Instant> {
        let (ready, NodeCount { min, max }) =
            (self.nodes.waiting_count(Fitness::Fit), self.rules.terms.nodes);
        if !self.is_gathering()
            || ready < min
            || self.awaits_answer()
            || self.paused_until().is_some()
        {
            return None;
        }
        let usable = ready - self.excluded_count();
        // A member keeps its rank while it checks its health, and any node is better than none.
        if self.nodes.count_with(Role::Survivor, Fitness::Checking) > 0
            || (usable < max && self.nodes.waiting_count(Fitness::Checking) > 0)
        {
            return None;
        }
        // A node with no rank should not take the place of one that is about to come and state it.
        let awaits_stated = min == max && (1..max).contains(&self.nodes.stating_count());
        let settled = self.settles_at(self.is_settled || (usable >= max && !awaits_stated));
        // Nor should one that is excluded, while a spare may still be looking for this coordinator.
        let awaited = self.last.iter().filter(|_| usable < min).map(|last| last.awaited_until);
        Some(awaited.fold(settled, Ord::max))
    }

    /// When the running round is to end for the sake of candidates, unless that needs more.
    fn grows_at(&self) -> Option<Instant> {
        self.could_grow_at().filter(|_| self.rules.terms.policy.growth == Growth::Anytime)
    }

    fn could_grow_at(&self) -> Option<Instant> {
        let LastRound { round, phase, .. } = self.last.as_ref()?;
        let (candidates, max) = (self.nodes.count(Role::Candidate), self.rules.terms.nodes.max);
        // A member that cannot reach us would be lost to the next round.
        let may_grow = matches!(phase, Phase::Running { is_asked_to_grow: false, .. })
            && self.nodes.count(Role::Member) == round.size
            && round.size < max
            && candidates > 0;
        may_grow.then(|| self.settles_at(round.size + candidates >= max))
    }

    fn settles_at(&self, is_at_once: bool) -> Instant {
        let Terms { settle, ref policy, .. } = self.rules.terms;
        let settle = policy.first_settle.filter(|_| self.is_new_run()).unwrap_or(settle);
        after(self.last_arrival, if is_at_once { Duration::ZERO } else { settle })
    }

    fn begin_round(&mut self, round: LastRound, now: Instant) {
        self.history.begin(&round.round, now);
        self.nodes.change_roles(|role| match role {
            Role::Member | Role::Straggler => Role::Straggler,
            Role::Newcomer => Role::Newcomer,
            Role::Spare | Role::Candidate | Role::Survivor => Role::Spare,
        });
        (self.last, self.is_settled, self.roster) = (Some(round), false, None);
        (self.offer, self.proposal, self.unrecorded) = (None, None, None);
        (self.abandoned, self.is_timeout_reported) = (None, false);
    }

    fn watch_running_round(&mut self, outbox: &mut Outbox, now: Instant) {
        let should_grow = self.grows_at().is_some_and(|at| now >= at);
        let Some(LastRound { round, phase, gone, refused_since, .. }) = &mut self.last else {
            return;
        };
        let Phase::Running { out_of_touch, is_asked_to_grow } = phase else { return };
        if should_grow {
            *is_asked_to_grow = true;
            outbox.send_all(
                self.nodes.with_id(round.id.lead).map(|n| n.peer),
                &JobNotice::Grow(round.id),
            );
        }
        let is_in_touch = self.nodes.count(Role::Member) > 0;
        if is_in_touch == out_of_touch.is_some() {
            (*out_of_touch, *refused_since) = ((!is_in_touch).then_some(now), None);
            let names: Vec<_> =
                gone.iter().map(|(rank, process)| format!("node {rank} ({process})")).collect();
            match is_in_touch {
                true => self.history.regain_touch(round.id),
                false => self.history.lose_touch(
                    round.id,
                    format!("all its members were lost without a word: {}", names.join(", ")),
                    now,
                ),
            }
            self.tell_waiting(outbox);
        }
    }

    /// Tells the run's nodes its outcome and lets them go. Newcomers stay for the next run, unless
    /// this one is stopped.
    fn end_run(&mut self, outcome: Outcome, outbox: &mut Outbox, now: Instant) {
        let is_stop = matches!(outcome, Outcome::Stopped(_));
        let nodes = self.nodes.iter().filter(|node| is_stop || node.role != Role::Newcomer);
        let nodes = Vec::from_iter(nodes);
        // That is the one which would report by itself, if it lost this coordinator now.
        let rank = |node: &NodeEntry| {
            node.last_rank.filter(|_| matches!(node.role, Role::Member | Role::Survivor))
        };
        let reporter = nodes.iter().min_by_key(|node| rank(node).unwrap_or(usize::MAX));
        let reporter = reporter.filter(|_| self.rules.terms.policy.reports_events);
        outbox.send_all(reporter.map(|node| node.peer), &JobNotice::Report);
        let peers = Vec::from_iter(nodes.iter().map(|node| node.peer));
        outbox.send_all(peers.iter().copied(), &JobNotice::Over(outcome.clone()));
        self.close_orders(&outcome, outbox);
        self.forget_run(outcome);
        // All go before any contender is tried again, which would otherwise meet the next of them.
        peers.iter().for_each(|&peer| drop(self.remove(peer)));
        peers.into_iter().for_each(|peer| self.retry_contenders(peer, outbox, now));
        self.tell_waiting(outbox);
    }

    /// Keeps only the run's outcome.
    fn forget_run(&mut self, outcome: Outcome) {
        match self.last.take() {
            Some(last) => self.remember(last.round.id.run, outcome),
            None if matches!(outcome, Outcome::Stopped(_)) => self.remember(NO_RUN, outcome),
            None => {}
        }
        (self.abandoned, self.unrecorded) = (None, None);
        (self.is_settled, self.roster, self.proposal) = (false, None, None);
    }

    /// The last run and its outcome, unless another has had a round since, or has waited for one in vain.
    fn last_outcome(&self) -> Option<&(u64, Outcome)> {
        self.outcomes.front().filter(|_| self.last.is_none() && self.abandoned.is_none())
    }

    fn remember(&mut self, run: u64, outcome: Outcome) {
        self.outcomes.truncate(OUTCOMES_KEPT - 1);
        self.outcomes.push_front((run, outcome));
    }

    fn tell_waiting(&mut self, outbox: &mut Outbox) {
        let waiting: Vec<_> = self.nodes.waiting().map(|node| node.peer).collect();
        waiting.into_iter().for_each(|peer| self.tell(peer, outbox));
        self.roster = None;
    }

    /// Tells a waiting node whether it is excluded, and whether a round is running without it.
    fn tell(&mut self, peer: Peer, outbox: &mut Outbox) {
        let exclusion = self.nodes.get(peer).and_then(|node| self.exclusion_of(node)).cloned();
        self.nodes.update(peer, |node| {
            if std::mem::replace(&mut node.is_excluded, exclusion.is_some()) || exclusion.is_some()
            {
                outbox.send(peer, &JobNotice::Excluded(exclusion));
            }
        });
        let Some(last @ LastRound { round, phase: Phase::Running { out_of_touch, .. }, .. }) =
            &self.last
        else {
            return outbox.send(peer, &JobNotice::Gathering);
        };
        let (is_in_touch, has_room) =
            (out_of_touch.is_none(), round.size < self.rules.terms.nodes.max);
        let lead = self.nodes.with_id(round.id.lead).map(|lead| lead.peer);
        let is_hosted_by_round = round.size == 1 && lead.is_some() && lead == self.elected;
        self.nodes.update(peer, |node| {
            // A store on loopback is out of another host's reach, but the next round's will not be.
            let can_probe = !round.is_loopback || node.coordinator.is_loopback();
            let probe = match is_in_touch {
                true => {
                    node.role =
                        if can_probe || node.is_out() { Role::Spare } else { Role::Candidate };
                    can_probe && has_room && !node.is_out()
                }
                false => {
                    node.role == Role::Newcomer || (can_probe && last.absences.have_all_closed())
                }
            };
            outbox.send(
                peer,
                &JobNotice::Standby {
                    round: round.clone(),
                    is_in_touch,
                    probe,
                    is_hosted_by_round,
                },
            );
        });
    }
}
