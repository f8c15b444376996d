//! A node's side of a job: what it tells the coordinator, and when it gives up.

mod etcd;
mod membership;
mod notices;
mod outcome;
mod round;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use self::membership::Membership;
pub use self::membership::RoundBreak;
use self::round::Extension;
use super::Lease;
use super::history::History;
use super::message::{
    Announcement, CommandDigest, Conflict, Drains, Ending, Exclusion, Introduction, JobCall,
    NodeReport, Operator, Outcome, Reach, Record, Roster, RoundId, RoundInfo, Standing, Success,
    Terms, Unfit,
};
use crate::wire::{GRACE, Process};

/// The first request for a roster waits this long, so that a round which forms at once is not reported on.
const ROSTER_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// What a node is told when it starts.
#[derive(Debug, Clone)]
#[expect(missing_docs, reason = "`Announcement` and `JobBuilder` describe them")]
pub struct Settings {
    pub job: String,
    pub terms: Terms,
    pub grace: Duration,
    pub timeout: Duration,
    pub id: u64,
    pub process: Process,
    pub rank: Option<usize>,
    pub command: Option<CommandDigest>,
    pub reports_progress: bool,
}

/// What a [`Node`] needs of its driver. Each of the last three ends it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeAction {
    /// Open a fresh store, and call [`Node::hosting`]. See [`JobNotice::Lead`](super::message::JobNotice::Lead)
    /// for the address.
    Host(Option<IpAddr>),
    /// Join this round with this rank. Call [`Node::formed`] or [`Node::not_joined`].
    Join(RoundInfo, usize),
    /// Try to reach this round's store, and call [`Node::probed`].
    Probe(RoundInfo),
    /// The workers may run on this lease. None may before the first of a round.
    Lease(Lease),
    /// The round is over. Close its connection, and call [`Node::ready`] when its work has stopped.
    Ended(Ending),
    /// The coordinator has settled on this ending for the last round.
    Settled(Ending),
    /// Write this round to etcd. An [`Election`](super::Election) takes this event and the next.
    Commit(Record),
    /// Join this round with this rank, if etcd answers and has it.
    Confirm(RoundInfo, usize),
    /// The job keeps this node out from now on, or no longer.
    Excluded(Option<Exclusion>),
    /// The next round forms no sooner than after this time.
    Pause(Duration),
    /// This operator keeps this node's host out from now on, or nobody does.
    Drained(Option<Operator>),
    /// This node is the one to tell the user of the end that follows.
    Report,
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
    /// How the coordinator has asked for the round to end, while this node was still joining it.
    asked_ending: Option<Ending>,
    /// Its part in the round of its standing, if that has formed.
    membership: Option<Membership>,
    extension: Extension,
    unfit: Option<Unfit>,
    exclusion: Option<Exclusion>,
    drains: Drains,
    /// Whether its last coordinator has said that a node hosts it.
    is_coordinator_in_node: bool,
    /// Whether the coordinator has chosen this node to report the job's end, once that is known.
    is_reporter: Option<bool>,
    /// When it last told the coordinator that the round may grow.
    growth_offered: Option<Instant>,
    /// What it knows of a round whose only member hosts the coordinator, while it is a spare.
    sole_member: Option<SoleMember>,
    history: Option<History>,
    introduction: Option<Introduction>,
    job_outcome: Option<Outcome>,
    has_been_member: bool,
    /// The coordinator's address, while there is a connection to it.
    coordinator: Option<IpAddr>,
    /// How many connections there have been.
    connections: u64,
    /// When to give up. It runs from when a round is needed until one has formed.
    deadline: Option<Instant>,
    is_past_deadline: bool,
    roster: Option<Roster>,
    next_roster: Option<Instant>,
    next_probe: Option<(RoundInfo, Instant)>,
    probing: Option<RoundInfo>,
    /// How many stores it has offered.
    offers: u64,
    is_over: bool,
    calls: VecDeque<JobCall>,
    events: VecDeque<NodeAction>,
}

/// Had that member succeeded or resigned, its coordinator would have said so before it closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SoleMember {
    Connected,
    /// The coordinator has closed its connection, and the round's store is being probed.
    Closed,
    Dead,
}

impl Node {
    /// A node that waits for its first round.
    pub fn new(settings: Settings, now: Instant) -> Self {
        let mut node = Self {
            unfit: settings.terms.policy.health_timeout.map(|_| Unfit::Checking),
            settings,
            standing: Standing::New,
            ending: None,
            asked_ending: None,
            membership: None,
            extension: Extension::Unwanted,
            exclusion: None,
            drains: Drains::default(),
            is_coordinator_in_node: false,
            is_reporter: None,
            growth_offered: None,
            sole_member: None,
            history: None,
            introduction: None,
            job_outcome: None,
            has_been_member: false,
            coordinator: None,
            connections: 0,
            deadline: None,
            is_past_deadline: false,
            roster: None,
            next_roster: None,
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

    /// Whether the coordinator's place is not that of a store which its owner may start again.
    pub fn may_take_over(&self) -> bool {
        self.connections == 0 || self.is_coordinator_in_node
    }

    /// Whether its coordinator has said that some node hosts it.
    pub fn is_coordinator_in_node(&self) -> bool {
        self.is_coordinator_in_node
    }

    /// Asks the coordinator to stop the job, if there is one.
    pub fn stop_job(&mut self, by: Operator) {
        self.send(JobCall::Stop(by));
    }

    /// How it has seen its newest round end, if it was a member and has.
    pub fn ending(&self) -> Option<&Ending> {
        match &self.standing {
            Standing::Back(.., ending) => Some(ending),
            _ => self.ending.as_ref(),
        }
    }

    /// When it gives up, if it is waiting for a round and is not a spare.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// There is a new connection to a coordinator at `address`.
    pub fn connected(&mut self, address: IpAddr, now: Instant) {
        self.coordinator = Some(address);
        self.connections += 1;
        self.is_coordinator_in_node = false;
        if self.doubts_outcome() {
            self.deadline = Some(after(now, self.settings.timeout));
        }
        self.announce(now);
        if let Some(history) = &self.history {
            self.send(JobCall::History(history.rounds(now)));
        }
        if !self.is_member() {
            self.schedule_roster(now);
        }
        self.extension.restart(now);
    }

    /// That connection is lost. `is_closed` means that the other end has closed it.
    pub fn disconnected(&mut self, is_closed: bool, now: Instant) {
        (self.coordinator, self.next_roster, self.next_probe) = (None, None, None);
        self.calls.clear();
        if self.sole_member.take_if(|sole| *sole == SoleMember::Connected).is_some()
            && let (Standing::Spare(round), true) = (&self.standing, is_closed)
        {
            self.sole_member = Some(SoleMember::Closed);
            self.events.push_back(NodeAction::Probe(round.clone()));
        }
        if !self.is_member() {
            self.begin_waiting(now);
            self.end_if_decided(now);
        }
    }

    /// The store for [`NodeAction::Host`] listens at `address`.
    pub fn hosting(&mut self, address: String, free_port: u16, is_loopback: bool) {
        self.offers += 1;
        // As random as the id, and different for each offer.
        let run = self.settings.id ^ self.offers.reverse_bits();
        self.send(JobCall::Hosting { address, free_port, is_loopback, run });
    }

    /// The answer to [`NodeAction::Probe`].
    pub fn probed(&mut self, id: RoundId, reach: Reach, now: Instant) {
        if self.sole_member.take_if(|sole| *sole == SoleMember::Closed).is_some()
            && reach == Reach::Refused
        {
            self.sole_member = Some(SoleMember::Dead);
            self.announce(now);
        }
        let Some(round) = self.probing.take_if(|round| round.id == id) else { return };
        self.send(JobCall::Probed(id, reach));
        if self.next_probe.is_none() {
            // A round that is reached may still end with nobody left to say so.
            let is_settled = reach == Reach::Admitted && self.deadline.is_none();
            self.next_probe = (!is_settled).then(|| (round, now + PROBE_INTERVAL));
        }
    }

    /// The work of the round that has ended is over, and this node wants the next.
    pub fn ready(&mut self, now: Instant) {
        let was_unfit = self.unfit.take().is_some();
        if self.come_back() || was_unfit {
            self.wait_for_next(now);
        }
    }

    /// The round has ended, if there was one, and this node joins no other until it is
    /// [`ready`](Self::ready).
    pub fn stay_out(&mut self, why: Unfit, now: Instant) {
        if self.come_back() || self.unfit.as_ref().is_some_and(|known| *known != why) {
            self.unfit = Some(why);
            self.wait_for_next(now);
        }
    }

    /// Tells the coordinator that this node is going. Nothing follows.
    pub fn leave(&mut self, now: Instant) {
        self.come_back();
        self.send(JobCall::Leave(Box::new(self.report(now))));
        self.is_over = true;
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn next_timeout(&self) -> Option<Instant> {
        // Joining has a short deadline of its own.
        let deadline = self.deadline.filter(|_| !self.is_member());
        let probe = self.next_probe.as_ref().map(|&(_, at)| at);
        [deadline, self.next_roster, probe, self.next_round_timeout()]
            .into_iter()
            .flatten()
            .min()
            .filter(|_| !self.is_over)
    }

    /// Acts on the time. Pass in all input that has arrived first.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.handle_round_timeout(now);
        if self.next_roster.take_if(|at| now >= *at).is_some() {
            self.send(JobCall::AskRoster);
        }
        if let Some((round, _)) = self.next_probe.take_if(|(_, at)| now >= *at) {
            self.probing = Some(round.clone());
            self.events.push_back(NodeAction::Probe(round));
        }
        if self.is_member() || self.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        self.end_if_decided(now);
        if self.coordinator.is_none() || std::mem::replace(&mut self.is_past_deadline, true) {
            return self.finish(NodeAction::TimedOut(self.roster.clone()));
        }
        self.deadline = Some(now + GRACE);
        self.send(JobCall::GiveUp);
    }

    /// The next call to write.
    pub fn poll_transmit(&mut self) -> Option<JobCall> {
        self.calls.pop_front()
    }

    /// The next thing for the driver to do.
    pub fn poll_output(&mut self) -> Option<NodeAction> {
        self.events.pop_front()
    }

    fn wait_for_next(&mut self, now: Instant) {
        self.begin_waiting(now);
        self.announce(now);
        if self.success() == Success::Confirmed {
            // The outcome is known. The coordinator's word only shows that it knows too.
            self.deadline = Some(now + GRACE);
        }
        if self.coordinator.is_none() {
            self.end_if_decided(now);
        }
    }

    /// Gives whether there was an ending to come back from.
    fn come_back(&mut self) -> bool {
        let (Standing::Member(round, rank), Some(ending)) = (&self.standing, self.ending.take())
        else {
            return false;
        };
        self.standing = Standing::Back(round.clone(), *rank, ending);
        self.extension = Extension::Unwanted;
        true
    }

    fn begin_waiting(&mut self, now: Instant) {
        self.deadline.get_or_insert(after(now, self.settings.timeout));
        if self.next_roster.is_none() {
            self.schedule_roster(now);
        }
    }

    fn schedule_roster(&mut self, now: Instant) {
        let is_wanted = self.settings.reports_progress && self.coordinator.is_some();
        // A spare may wait for weeks, and one report of that is enough.
        let is_news = self.deadline.is_some() || self.roster.is_none();
        self.next_roster = (is_wanted && is_news).then(|| now + ROSTER_INTERVAL);
    }

    fn announce(&mut self, now: Instant) {
        let Some(coordinator) = self.coordinator else { return };
        let Settings { job, terms, grace, id, process, rank, command, .. } = self.settings.clone();
        self.send(JobCall::Announce(Box::new(Announcement {
            job,
            terms,
            grace,
            id,
            connection: self.connections,
            process,
            rank,
            command,
            coordinator,
            report: self.report(now),
            introduction: self.introduction.clone(),
            drains: self.drains.clone(),
        })));
    }

    fn report(&self, now: Instant) -> NodeReport {
        let running = self.membership.as_ref().filter(|own| !own.has_ended);
        let leases_end = self.membership.as_ref().map_or(now, |own| own.leases_end);
        NodeReport {
            standing: self.standing.clone(),
            running_for: running.map(|own| now.saturating_duration_since(own.formed_at)),
            leases_left: leases_end.saturating_duration_since(now),
            success: self.success(),
            unfit: self.unfit.clone(),
            saw_member_die: self.sole_member == Some(SoleMember::Dead),
        }
    }

    fn success(&self) -> Success {
        self.membership.as_ref().map_or(Success::No, |own| own.success)
    }

    /// Moves on to a round that this node has had no part in so far.
    fn stand(&mut self, standing: Standing) {
        if self.standing != standing {
            (self.membership, self.asked_ending, self.sole_member) = (None, None, None);
            self.standing = standing;
        }
    }

    fn send(&mut self, call: JobCall) {
        // One of a kind is enough, which bounds the queue for a coordinator that does not read.
        if self.coordinator.is_some() && !self.is_over && !self.calls.contains(&call) {
            self.calls.push_back(call);
        }
    }
}
