//! A node's dealings with etcd: who hosts the coordinator, and which rounds may start.
//!
//! A job has two keys there. The **leader key** has the coordinator's address, under a short lease that
//! its host renews, and the revision that created it is that host's **term**. The **record** has the
//! newest round. A coordinator assigns no round before its host has written that to the record, in a
//! transaction that fails unless the term is still its own. So safety never rests on a clock.
//!
//! Every request is answered with both keys as they then are, and the next step follows from those
//! alone. That makes a lost answer harmless. No watch or old revision is used, so compaction does not
//! matter either.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::message::{Ending, Obstacle, Outcome, Progress, Record, RoundId, RoundInfo, Standing};
use super::{NAME_HOLD, Node, NodeAction};

/// etcd grants no shorter lease, with its default election timeout.
const MIN_TTL: Duration = Duration::from_secs(2);
const RENEWALS_PER_TTL: u32 = 5;
/// How long etcd keeps a job's outcome, for nodes that return late.
const OUTCOME_TTL: Duration = Duration::from_secs(60);
/// How often a node with no coordinator asks. For each so many members, it waits that much longer.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MEMBERS_PER_INTERVAL: usize = 256;
/// Time enough for every node that can reach the coordinator, or the free leader key, to do so.
const HEAD_START: Duration = Duration::from_secs(1);

/// etcd's id of a lease.
pub type LeaseId = i64;
/// A point in etcd's history.
pub type Revision = i64;

/// What to have etcd do. It also reads both keys at one revision, which takes its quorum.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    /// Nothing.
    Read,
    /// If the leader key is free, put an address of this node there, under a new lease with this life.
    Claim(Duration),
    /// Renew those of these leases that still exist.
    Renew(Vec<LeaseId>),
    /// Revoke this lease, if it still exists.
    Revoke(LeaseId),
    /// Replace the record.
    Write(Box<Write>),
}

/// A transaction on the record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// The term that the leader must have, if that matters.
    pub term: Option<Revision>,
    /// The revision that the record must have, or `None` if there must be no record.
    pub revision: Option<Revision>,
    /// The new record.
    pub record: Record,
    /// Its lease. If there is none, it gets a new one with the life `ttl`.
    pub lease: Option<LeaseId>,
    /// See `lease`.
    pub ttl: Duration,
}

/// A job's keys.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the module describes them")]
pub struct View {
    pub leader: Option<Leader>,
    pub record: Option<Stored>,
}

/// Where the coordinator is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leader {
    /// The revision at which it was claimed.
    pub term: Revision,
    /// The lease that it goes with.
    pub lease: LeaseId,
    /// An endpoint, as text.
    pub address: String,
    /// Whether this node is listening there.
    pub is_own: bool,
}

/// The record, with what etcd says of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    /// The value.
    pub record: Record,
    /// The revision at which it was last written.
    pub revision: Revision,
    /// The lease that it goes with.
    pub lease: LeaseId,
}

/// Stands between a [`Node`] and its driver, and tells the driver where the coordinator is.
#[derive(Debug)]
pub struct Election {
    may_host: bool,
    silence: Duration,
    ttl: Duration,
    leader: Option<Leader>,
    leadership: Option<Leadership>,
    /// The term whose coordinator this node has last had a connection to.
    lost_term: Option<Revision>,
    /// A term whose coordinator is known to be gone, so that its lease need not be waited out.
    dead_term: Option<Revision>,
    /// Until when this node leaves the election to others, and after which round it has last done so.
    abstention: Option<(Instant, RoundId)>,
    unconfirmed: Option<Assignment>,
    /// Since when this node's run has had no record.
    unrecorded_since: Option<Instant>,
    next_look: Instant,
    follow_up: Option<Request>,
    pending: Option<Pending>,
}

/// What the node keeps while it hosts the coordinator.
#[derive(Debug)]
struct Leadership {
    term: Revision,
    since: Instant,
    /// When the leader's lease may have run out.
    until: Instant,
    leases: Vec<LeaseId>,
    /// The live record's round, as the coordinator knows it. Only that may be replaced.
    basis: Option<RoundId>,
    proposal: Option<Record>,
    /// The end of a run that its coordinator has had written. All nodes learn of that from there.
    own_outcome: Option<Record>,
}

/// A round that this node joins once etcd has shown it.
#[derive(Debug)]
struct Assignment {
    round: RoundInfo,
    rank: usize,
    deadline: Instant,
}

#[derive(Debug)]
struct Pending {
    sent: Instant,
    is_renewal: bool,
    /// The node's round at that time. An answer may be older than a round that came meanwhile.
    round: Option<RoundId>,
}

impl View {
    fn live_round(&self) -> Option<RoundId> {
        self.record().filter(|record| record.is_live()).map(|record| record.round.id)
    }

    fn record(&self) -> Option<&Record> {
        self.record.as_ref().map(|stored| &stored.record)
    }

    /// The transaction that replaces the record in this view.
    fn write(&self, record: Record, term: Option<Revision>) -> Request {
        // The lease of another run may be about to run out.
        let keeps_lease =
            record.is_live() && self.live_round().is_some_and(|id| id.run == record.round.id.run);
        Request::Write(Box::new(Write {
            term,
            revision: self.record.as_ref().map(|stored| stored.revision),
            lease: self.record.as_ref().filter(|_| keeps_lease).map(|stored| stored.lease),
            ttl: if record.is_live() { NAME_HOLD } else { OUTCOME_TTL },
            record,
        }))
    }
}

impl Election {
    /// `may_host` says whether this node stands for election.
    pub fn new(may_host: bool, silence: Duration, now: Instant) -> Self {
        Self {
            may_host,
            silence,
            // The next coordinator is then in place before a round notices the loss of the last.
            ttl: Duration::from_secs(silence.min(NAME_HOLD).as_secs() / 2).max(MIN_TTL),
            leader: None,
            leadership: None,
            lost_term: None,
            dead_term: None,
            abstention: None,
            unconfirmed: None,
            unrecorded_since: None,
            next_look: now,
            follow_up: None,
            pending: None,
        }
    }

    /// The life of the leader's lease, and so the longest that a request is worth waiting for.
    pub fn ttl(&self) -> Duration {
        self.ttl
    }

    /// The coordinator to use, and to run if this node is the leader.
    ///
    /// Whenever this changes, the node has been told that its connection is lost.
    pub fn leader(&self) -> Option<&Leader> {
        self.leader.as_ref()
    }

    /// The next request to send. There is one at a time.
    pub fn poll_request(&mut self, node: &Node, now: Instant) -> Option<Request> {
        let look = match &self.leadership {
            _ if self.next_look(node).is_none_or(|at| now < at) => None,
            Some(leadership) => Some(Request::Renew(leadership.leases.clone())),
            None => Some(Request::Read),
        };
        let request = self.follow_up.take().or(look)?;
        let is_renewal = matches!(request, Request::Renew(_));
        self.pending = Some(Pending { sent: now, is_renewal, round: round_of(node) });
        Some(request)
    }

    /// Takes the answer. `is_alone` says that no other node is connected to this one's coordinator.
    pub fn handle_response(&mut self, view: &View, is_alone: bool, node: &mut Node, now: Instant) {
        let Some(pending) = self.pending.take().filter(|pending| pending.round == round_of(node))
        else {
            return self.next_look = now;
        };
        self.check_leadership(view, is_alone, node, now);
        self.confirm(view, node, now);
        let own_outcome = self.leadership.as_ref().and_then(|own| own.own_outcome.as_ref());
        node.learn(view.record().filter(|&record| Some(record) != own_outcome));
        let is_recorded = self.check_record(view, node, now);
        let leader = view
            .leader
            .as_ref()
            .filter(|leader| is_recorded && Some(leader.term) != self.dead_term);
        self.follow(leader, view, &pending, node, now);
        if !node.is_connected() {
            node.introduce(view.record(), self.leadership.is_some(), now);
        }

        let members = view.record().map_or(0, |record| record.members.len());
        let interval = match self.leadership {
            Some(_) => self.ttl / RENEWALS_PER_TTL,
            None => POLL_INTERVAL * (1 + members / MEMBERS_PER_INTERVAL) as u32,
        };
        self.next_look = now + interval;
        self.follow_up = self.decide(view, is_recorded, node, now);
    }

    /// The request has failed or timed out. It may have been applied all the same.
    pub fn handle_failure(&mut self, now: Instant) {
        (self.pending, self.next_look) = (None, now + POLL_INTERVAL);
    }

    /// The connection to the leader is lost. `is_closed` means that the other end has closed it.
    pub fn connection_lost(&mut self, is_closed: bool, node: &mut Node, now: Instant) {
        node.disconnected(is_closed, now);
        self.lost_term = self.leader.as_ref().map(|leader| leader.term);
        self.let_go(node, now);
    }

    /// The leader could not be reached. `is_refused` means that its port is closed.
    pub fn dial_failed(&mut self, is_refused: bool, node: &mut Node, now: Instant) {
        // A firewall can refuse too, so this counts only where a connection has worked before.
        let term = self.leader.as_ref().map(|leader| leader.term);
        if is_refused && term.is_some() && term == self.lost_term {
            (self.dead_term, self.next_look) = (term, now);
        }
        self.let_go(node, now);
    }

    /// Takes the place of [`Node::poll_output`].
    pub fn poll_output(&mut self, node: &mut Node, now: Instant) -> Option<NodeAction> {
        loop {
            match node.poll_output()? {
                NodeAction::Commit(record) => {
                    self.leadership
                        .iter_mut()
                        .for_each(|leadership| leadership.proposal = Some(record.clone()));
                }
                NodeAction::Confirm(round, rank) => {
                    let deadline = after(now, self.silence);
                    self.unconfirmed = Some(Assignment { round, rank, deadline });
                }
                other => return Some(other),
            }
            self.next_look = now;
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout), and then [`poll_request`](Self::poll_request).
    pub fn next_timeout(&self, node: &Node) -> Option<Instant> {
        let lapse = self.leadership.as_ref().map(|leadership| leadership.until);
        let unconfirmed = self.unconfirmed.as_ref().map(|held| held.deadline);
        [self.next_look(node), lapse, unconfirmed].into_iter().flatten().min()
    }

    /// Acts on the time.
    pub fn handle_timeout(&mut self, node: &mut Node, now: Instant) {
        // Others may be electing another, and the nodes that are connected here would never know.
        if self.leadership.as_ref().is_some_and(|leadership| now >= leadership.until) {
            self.let_go(node, now);
        }
        if self.unconfirmed.take_if(|held| now >= held.deadline).is_some() {
            // Until etcd answers again, this node is kept out of the next rounds too.
            self.let_go(node, now);
            node.not_joined(Ending::NotFormed(Obstacle::EtcdSilent), now);
        }
    }

    /// For a node that has ended: the next request that leaves etcd in order, given the last answer.
    pub fn cleanup(&self, view: &View, node: &Node) -> Option<Request> {
        let own = view.record().filter(|record| Some(&record.round) == node.standing().round());
        let update = own.and_then(|record| {
            let progress = match (&record.progress, node.job_outcome(), node.standing()) {
                (Progress::Over(_), ..) => return None,
                (
                    _,
                    Some(outcome @ (Outcome::Succeeded | Outcome::Failed(_) | Outcome::Stopped(_))),
                    _,
                ) => Progress::Over(outcome.clone()),
                (Progress::Begun, _, Standing::Back(_, rank, ending)) => {
                    Progress::Ended(*rank, ending.clone())
                }
                _ => return None,
            };
            Some(view.write(Record { progress, ..record.clone() }, None))
        });
        let leader = view.leader.as_ref().filter(|s| s.is_own || Some(s.term) == self.dead_term);
        update.or(leader.map(|leader| Request::Revoke(leader.lease)))
    }

    /// A node that is connected to another's coordinator has no business with etcd.
    fn next_look(&self, node: &Node) -> Option<Instant> {
        let has_business =
            self.leadership.is_some() || self.unconfirmed.is_some() || !node.is_connected();
        (has_business && self.pending.is_none()).then_some(self.next_look)
    }

    fn check_leadership(&mut self, view: &View, is_alone: bool, node: &mut Node, now: Instant) {
        let Some(leadership) = &mut self.leadership else { return };
        let is_written = |own: &mut Record| match own.is_live() {
            true => view.live_round() == Some(own.round.id),
            false => view.record() == Some(own),
        };
        if let Some(record) = leadership.proposal.take_if(is_written) {
            leadership.basis = view.live_round();
            node.committed(&record);
            leadership.own_outcome = (!record.is_live()).then_some(record);
        }
        // If it is this host that the others cannot reach, they need a coordinator of their own.
        let stranded = node.stranded_after().filter(|&round| {
            let has_abstained = self.abstention.is_some_and(|(_, after)| after == round);
            is_alone && now >= leadership.since + HEAD_START && !has_abstained
        });
        if let Some(round) = stranded {
            self.abstention = Some((now + HEAD_START, round));
        }
        if stranded.is_some() || view.live_round() != leadership.basis {
            self.let_go(node, now);
        }
    }

    fn confirm(&mut self, view: &View, node: &mut Node, now: Instant) {
        match self.unconfirmed.take() {
            Some(Assignment { round, rank, .. }) if view.live_round() == Some(round.id) => {
                node.confirmed(round, rank);
            }
            Some(_) => node.not_joined(Ending::NotFormed(Obstacle::EtcdDisagrees), now),
            None => {}
        }
    }

    /// Gives whether the node may go on, which it may not while its run has no record.
    fn check_record(&mut self, view: &View, node: &mut Node, now: Instant) -> bool {
        let is_missing = view.record.is_none() && round_of(node).is_some();
        self.unrecorded_since = is_missing.then(|| self.unrecorded_since.unwrap_or(now));
        // A round that is still running would have written it again by then.
        let deadline = self.unrecorded_since.map(|since| after(since, self.silence.max(MIN_TTL)));
        if deadline.is_some_and(|at| now >= at) && !node.is_member() {
            node.conclude(Outcome::Forgotten);
        }
        !is_missing && node.job_outcome().is_none()
    }

    fn follow(
        &mut self,
        leader: Option<&Leader>,
        view: &View,
        pending: &Pending,
        node: &mut Node,
        now: Instant,
    ) {
        if self.leader.as_ref() != leader {
            self.let_go(node, now);
            self.leader = leader.cloned();
        }
        let Some(leader) = leader.filter(|leader| leader.is_own) else { return };
        let until = pending.sent + self.ttl;
        let leadership = self.leadership.get_or_insert_with(|| Leadership {
            term: leader.term,
            since: now,
            until,
            leases: Vec::new(),
            basis: view.live_round(),
            proposal: None,
            own_outcome: None,
        });
        if pending.is_renewal {
            leadership.until = until;
        }
        // Newcomers let the record of a run that has died expire.
        let is_of_run = round_of(node).is_some() && leadership.basis.is_some();
        let record_lease = view.record.as_ref().filter(|_| is_of_run).map(|stored| stored.lease);
        leadership.leases = [leader.lease].into_iter().chain(record_lease).collect();
    }

    fn decide(&self, view: &View, is_recorded: bool, node: &Node, now: Instant) -> Option<Request> {
        let may_claim = self.may_host && self.abstention.is_none_or(|(until, _)| now >= until);
        match (&view.leader, &self.leadership, node.running_round()) {
            (Some(leader), ..) if Some(leader.term) == self.dead_term => {
                Some(Request::Revoke(leader.lease))
            }
            (_, _, Some(round)) if view.record.is_none() => {
                let record =
                    Record { round: round.clone(), members: Vec::new(), progress: Progress::Begun };
                Some(view.write(record, None))
            }
            (_, Some(leadership), _) => {
                Some(view.write(leadership.proposal.clone()?, Some(leadership.term)))
            }
            (None, ..) if may_claim && is_recorded => Some(Request::Claim(self.ttl)),
            _ => None,
        }
    }

    /// Gives up the coordinator, until an answer from etcd names one again.
    fn let_go(&mut self, node: &mut Node, now: Instant) {
        if let Some(leadership) = self.leadership.take() {
            (self.dead_term, self.next_look) = (Some(leadership.term), now);
        }
        self.leader = None;
        if node.is_connected() {
            node.disconnected(false, now);
        }
    }
}

fn round_of(node: &Node) -> Option<RoundId> {
    node.standing().round().map(|round| round.id)
}
