//! A node's side of a job: what it tells the coordinator, and when it gives up.

mod etcd;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::history::History;
use super::message::{
    Call, Conflict, Ending, Enlistment, Event, Introduction, MAX_NODES, NodeCount, Outcome,
    PastRound, Reach, Record, Roster, Round, RoundId, Standing,
};
use crate::group::member::GRACE;
use crate::wire::ProtocolViolation;
use crate::wire::{Departure, Process};

/// The first roll call waits this long, so that a round which forms at once is not reported on.
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// What a node is told when it starts.
#[derive(Debug, Clone)]
#[expect(missing_docs, reason = "`Enlistment` and `JobBuilder` describe them")]
pub struct Settings {
    pub job: String,
    pub nodes: NodeCount,
    pub max_restarts: u32,
    pub settle: Duration,
    pub silence: Duration,
    pub grace: Duration,
    pub timeout: Duration,
    pub id: u64,
    pub process: Process,
    pub rank: Option<usize>,
    pub reports_progress: bool,
}

/// What a [`Node`] needs of its driver. Each of the last three ends it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeEvent {
    /// Open a fresh store, and call [`Node::hosting`]. See [`Event::Lead`] for the address.
    Host(Option<IpAddr>),
    /// Join this round with this rank. Call [`Node::formed`] or [`Node::ended`].
    Join(Round, usize),
    /// Try to reach this round's store, and call [`Node::probed`].
    Probe(Round),
    /// Ask the round's store to end it so.
    End(Ending),
    /// Write this round to etcd. An [`Election`](super::Election) takes this event and the next.
    Commit(Record),
    /// Join this round with this rank, if etcd answers and has it.
    Confirm(Round, usize),
    /// Who has come so far.
    Progress(Roster),
    /// No round has formed in time. There is a roster if a coordinator has ever sent one.
    TimedOut(Option<Roster>),
    /// The coordinator does not let this node in.
    Refused(Conflict),
    /// The job is over.
    Over(Outcome),
}

/// One node, from its start to the end of the job.
#[derive(Debug)]
pub struct Node {
    settings: Settings,
    standing: Standing,
    /// How the round has ended, until this node is ready for the next.
    ending: Option<Ending>,
    /// Since when it has been working in its round, until that ends.
    running_since: Option<Instant>,
    history: Option<History>,
    introduction: Option<Introduction>,
    job_outcome: Option<Outcome>,
    /// The coordinator's address, while there is a connection to it.
    coordinator: Option<IpAddr>,
    /// How many connections there have been.
    connections: u64,
    /// When to give up. It runs from when a round is needed until one has formed.
    deadline: Option<Instant>,
    is_past_deadline: bool,
    roster: Option<Roster>,
    next_roll_call: Option<Instant>,
    next_probe: Option<(Round, Instant)>,
    probing: Option<Round>,
    /// How many stores it has offered.
    offers: u64,
    is_over: bool,
    calls: VecDeque<Call>,
    events: VecDeque<NodeEvent>,
}

impl Node {
    /// A node that waits for its first round.
    pub fn new(settings: Settings, now: Instant) -> Self {
        let mut node = Self {
            settings,
            standing: Standing::New,
            ending: None,
            running_since: None,
            history: None,
            introduction: None,
            job_outcome: None,
            coordinator: None,
            connections: 0,
            deadline: None,
            is_past_deadline: false,
            roster: None,
            next_roll_call: None,
            next_probe: None,
            probing: None,
            offers: 0,
            is_over: false,
            calls: VecDeque::new(),
            events: VecDeque::new(),
        };
        node.begin_waiting(now);
        node
    }

    /// Where it stands.
    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    /// Whether it is in a round, from its assignment until it is ready for the next.
    pub fn is_member(&self) -> bool {
        matches!(self.standing, Standing::Member(..))
    }

    /// Whether it has yet to be a member or a spare of any round.
    pub fn is_newcomer(&self) -> bool {
        self.standing == Standing::New
    }

    /// Whether it has seen its round end so that no other can follow.
    pub fn is_decided(&self) -> bool {
        self.outcome().is_some()
    }

    /// When it gives up, if it is waiting for a round and is not a spare.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// There is a new connection to a coordinator at `address`.
    pub fn connected(&mut self, address: IpAddr, now: Instant) {
        self.coordinator = Some(address);
        self.connections += 1;
        if self.doubts_outcome() {
            self.deadline = Some(after(now, self.settings.timeout));
        }
        self.enlist(now);
        if let Some(history) = &self.history {
            self.send(Call::History(history.rounds(now)));
        }
        if !self.is_member() {
            self.schedule_roll_call(now);
        }
    }

    /// That connection is lost.
    pub fn disconnected(&mut self, now: Instant) {
        (self.coordinator, self.next_roll_call, self.next_probe) = (None, None, None);
        self.calls.clear();
        if !self.is_member() {
            self.begin_waiting(now);
            self.end_if_decided(now);
        }
    }

    /// Takes an event from the coordinator.
    pub fn handle_input(&mut self, event: Event, now: Instant) -> Result<(), ProtocolViolation> {
        match event {
            Event::Ping => self.send(Call::Pong),
            Event::Over(outcome) => self.conclude(outcome),
            Event::Grow(id) => self.ask_to_end(id, Ending::Grown),
            Event::Displaced(id) => self.ask_to_end(id, Ending::Displaced),
            Event::Commit(record) => self.events.push_back(NodeEvent::Commit(record)),
            Event::History(rounds) if !PastRound::are_valid(&rounds) => {
                return Err(ProtocolViolation::JobMessage);
            }
            Event::History(rounds) => self.history = Some(History::new(rounds, now)),
            Event::Roster(roster) if !roster.missing.is_ordered_below(MAX_NODES) => {
                return Err(ProtocolViolation::JobMessage);
            }
            // A round needs no coordinator, so a refusal waits until this node enlists again.
            _ if self.is_member() => {}
            Event::Refused(conflict) => self.finish(NodeEvent::Refused(conflict)),
            Event::Lead { coordinator } => self.events.push_back(NodeEvent::Host(coordinator)),
            Event::Assigned(round, rank) if rank >= round.size => {
                return Err(ProtocolViolation::JobMessage);
            }
            // It has found the round in etcd first, and has said that it will not come.
            Event::Assigned(round, _) if self.standing.membership() == Some(&round) => {}
            Event::Assigned(round, rank) => {
                (self.next_roll_call, self.next_probe, self.probing) = (None, None, None);
                self.deadline.get_or_insert(after(now, self.settings.timeout));
                self.standing = Standing::Member(round.clone(), rank);
                let join =
                    if self.introduction.is_some() { NodeEvent::Confirm } else { NodeEvent::Join };
                self.events.push_back(join(round, rank));
            }
            Event::Standby { round, is_in_touch, probe } => {
                self.next_probe = probe.then(|| (round.clone(), now));
                // A newcomer does not belong to a run that it has never seen alive.
                if is_in_touch || self.standing != Standing::New {
                    self.standing = Standing::Spare(round);
                }
                match is_in_touch {
                    true => (self.deadline, self.is_past_deadline) = (None, false),
                    false => self.begin_waiting(now),
                }
            }
            Event::Gathering => {
                (self.next_probe, self.probing) = (None, None);
                self.begin_waiting(now);
            }
            Event::Roster(roster) if self.is_past_deadline => {
                self.finish(NodeEvent::TimedOut(Some(roster)));
            }
            Event::Roster(roster) => {
                self.schedule_roll_call(now);
                if self.roster.as_ref() != Some(&roster) {
                    self.events.push_back(NodeEvent::Progress(roster.clone()));
                }
                self.roster = Some(roster);
            }
        }
        Ok(())
    }

    /// The store for [`NodeEvent::Host`] listens at `address`.
    pub fn hosting(&mut self, address: String, is_loopback: bool) {
        self.offers += 1;
        // As random as the id, and different for each offer.
        let run = self.settings.id ^ self.offers.reverse_bits();
        self.send(Call::Hosting { address, is_loopback, run });
    }

    /// The answer to [`NodeEvent::Probe`].
    pub fn probed(&mut self, id: RoundId, reach: Reach, now: Instant) {
        let Some(round) = self.probing.take_if(|round| round.id == id) else { return };
        self.send(Call::Probed(id, reach));
        if self.next_probe.is_none() {
            // A round that is reached may still end with nobody left to say so.
            let is_settled = reach == Reach::Admitted && self.deadline.is_none();
            self.next_probe = (!is_settled).then(|| (round, now + PROBE_INTERVAL));
        }
    }

    /// The round's group has formed.
    pub fn formed(&mut self, now: Instant) {
        self.running_since = Some(now);
        (self.deadline, self.is_past_deadline, self.roster) = (None, false, None);
    }

    /// The round has ended, or did not form. Unless work has to stop first, this node is ready.
    pub fn ended(&mut self, ending: Ending, now: Instant) {
        let is_idle =
            matches!(ending, Ending::Finished | Ending::NotFormed(_) | Ending::Unreachable(_));
        (self.ending, self.running_since) = (Some(ending), None);
        if is_idle {
            self.ready(now);
        }
    }

    /// The work of the round that has ended is over, and this node wants the next.
    pub fn ready(&mut self, now: Instant) {
        if !self.come_back() {
            return;
        }
        self.begin_waiting(now);
        self.enlist(now);
        if matches!(self.standing, Standing::Back(.., Ending::Finished)) {
            // The outcome is known. The coordinator's word only shows that it knows too.
            self.deadline = Some(now + GRACE);
        }
        if self.coordinator.is_none() {
            self.end_if_decided(now);
        }
    }

    /// Tells the coordinator that this node is going. Nothing follows.
    pub fn leave(&mut self) {
        self.come_back();
        self.send(Call::Leave(self.standing.clone()));
        self.is_over = true;
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn next_timeout(&self) -> Option<Instant> {
        // Joining has a short deadline of its own.
        let deadline = self.deadline.filter(|_| !self.is_member());
        let probe = self.next_probe.as_ref().map(|&(_, at)| at);
        [deadline, self.next_roll_call, probe].into_iter().flatten().min().filter(|_| !self.is_over)
    }

    /// Acts on the time. Pass in all input that has arrived first.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.next_roll_call.take_if(|at| now >= *at).is_some() {
            self.send(Call::RollCall);
        }
        if let Some((round, _)) = self.next_probe.take_if(|(_, at)| now >= *at) {
            self.probing = Some(round.clone());
            self.events.push_back(NodeEvent::Probe(round));
        }
        if self.is_member() || self.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        self.end_if_decided(now);
        if self.coordinator.is_none() || std::mem::replace(&mut self.is_past_deadline, true) {
            return self.finish(NodeEvent::TimedOut(self.roster.clone()));
        }
        self.deadline = Some(now + GRACE);
        self.send(Call::RollCall);
    }

    /// The next call to write.
    pub fn poll_transmit(&mut self) -> Option<Call> {
        self.calls.pop_front()
    }

    /// The next thing for the driver to do.
    pub fn poll_output(&mut self) -> Option<NodeEvent> {
        self.events.pop_front()
    }

    fn ask_to_end(&mut self, id: RoundId, ending: Ending) {
        let is_running = self.is_member() && self.ending.is_none();
        if is_running && self.standing.round().is_some_and(|round| round.id == id) {
            self.events.push_back(NodeEvent::End(ending));
        }
    }

    /// Gives whether there was an ending to come back from.
    fn come_back(&mut self) -> bool {
        let (Standing::Member(round, rank), Some(ending)) = (&self.standing, self.ending.take())
        else {
            return false;
        };
        self.standing = Standing::Back(round.clone(), *rank, ending);
        true
    }

    fn begin_waiting(&mut self, now: Instant) {
        self.deadline.get_or_insert(after(now, self.settings.timeout));
        if self.next_roll_call.is_none() {
            self.schedule_roll_call(now);
        }
    }

    fn schedule_roll_call(&mut self, now: Instant) {
        let is_wanted = self.settings.reports_progress && self.coordinator.is_some();
        // A spare may wait for weeks, and one report of that is enough.
        let is_news = self.deadline.is_some() || self.roster.is_none();
        self.next_roll_call = (is_wanted && is_news).then(|| now + ROLL_CALL_INTERVAL);
    }

    /// Ends with what this node has seen itself, if no round could follow that anyway.
    fn end_if_decided(&mut self, now: Instant) {
        if self.doubts_outcome() {
            // Nothing is left to run here, so the wait is only for the coordinator's word.
            let soon = after(now, self.settings.silence);
            self.deadline = Some(self.deadline.map_or(soon, |deadline| deadline.min(soon)));
        } else if let Some(outcome) = self.outcome().filter(|_| !self.is_member()) {
            self.conclude(outcome);
        }
    }

    /// Whether the job would have failed with a silent lead, who may have seen it end otherwise.
    fn doubts_outcome(&self) -> bool {
        let is_silent =
            |ending: &_| matches!(ending, Ending::Lost { rank: 0, how: Departure::Silent, .. });
        self.is_decided()
            && matches!(&self.standing, Standing::Back(.., ending) if is_silent(ending))
    }

    fn outcome(&self) -> Option<Outcome> {
        match (&self.standing, &self.ending) {
            (Standing::Back(round, _, ending), _) | (Standing::Member(round, _), Some(ending)) => {
                round.outcome(ending)
            }
            _ => None,
        }
    }

    fn enlist(&mut self, now: Instant) {
        let Some(coordinator) = self.coordinator else { return };
        let Settings {
            job, nodes, max_restarts, settle, silence, grace, id, process, rank, ..
        } = self.settings.clone();
        self.send(Call::Enlist(Box::new(Enlistment {
            job,
            nodes,
            max_restarts,
            settle,
            silence,
            grace,
            id,
            connection: self.connections,
            process,
            rank,
            coordinator,
            standing: self.standing.clone(),
            running_for: self.running_since.map(|since| now.saturating_duration_since(since)),
            introduction: self.introduction.clone(),
        })));
    }

    fn send(&mut self, call: Call) {
        // One of a kind is enough, which bounds the queue for a coordinator that does not read.
        if self.coordinator.is_some() && !self.is_over && !self.calls.contains(&call) {
            self.calls.push_back(call);
        }
    }

    pub(super) fn conclude(&mut self, outcome: Outcome) {
        self.job_outcome.get_or_insert(outcome.clone());
        self.finish(NodeEvent::Over(outcome));
    }

    fn finish(&mut self, event: NodeEvent) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.events.push_back(event);
        }
    }
}
