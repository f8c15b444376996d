//! The coordinator's side of all jobs: which connection belongs to which, and their timers.

mod absences;
mod job;
mod nodes;
mod plan;
mod round;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hashbrown::HashMap;

use self::job::Job;
use super::history::RoundCounts;
use super::message::{Answer, Conflict, JobCall, JobNotice, Objection, PastRound, Steer};
use crate::status;
use crate::wire::ProtocolViolation;
use crate::wire::encode;

/// How many jobs with no node are remembered.
const EMPTY_JOBS_KEPT: usize = 256;
/// How many other jobs a roster names.
const OTHER_JOBS_NAMED: usize = 3;

/// A connection, by a number of the driver's choice.
pub type Peer = usize;

/// Forms the rounds of any number of jobs.
#[derive(Debug, Default)]
pub struct Coordinator {
    jobs: BTreeMap<Arc<str>, Box<Job>>,
    peers: HashMap<Peer, Arc<str>>,
    /// The connections of operators, each with the job that it has given an order.
    operators: HashMap<Peer, Arc<str>>,
    /// The jobs that have too few nodes for a first round.
    lacking: BTreeSet<Arc<str>>,
    /// Each job's next timeout.
    timers: BTreeSet<(Instant, Arc<str>)>,
    /// The jobs that have no node, by the time since when.
    empty: BTreeSet<(Instant, Arc<str>)>,
    rounds: RoundCounts,
    is_in_node: bool,
    has_resigned: bool,
    cost: usize,
    outbox: Outbox,
}

/// Encoded events, each with its addressee.
#[derive(Debug, Default)]
struct Outbox(VecDeque<(Peer, Bytes)>);

impl Outbox {
    fn send(&mut self, to: Peer, event: &JobNotice) {
        self.send_all([to], event);
    }

    fn send_all(&mut self, to: impl IntoIterator<Item = Peer>, event: &JobNotice) {
        let bytes = Bytes::from(encode(event));
        self.0.extend(to.into_iter().map(|peer| (peer, bytes.clone())));
    }
}

impl Coordinator {
    /// `is_in_node` says whether one of the nodes hosts it.
    pub fn new(is_in_node: bool) -> Self {
        Self { is_in_node, ..Self::default() }
    }

    /// Takes a call. `has_room` says whether so many more bytes may be stored.
    pub fn handle_input(
        &mut self,
        peer: Peer,
        call: JobCall,
        has_room: impl Fn(usize) -> bool,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        let name = match (&call, self.peers.get(&peer)) {
            _ if self.has_resigned => return Ok(()),
            _ if !call.is_valid() || self.operators.contains_key(&peer) => {
                return Err(ProtocolViolation::JobMessage);
            }
            (JobCall::Steer(_), Some(_)) => return Err(ProtocolViolation::JobMessage),
            (JobCall::Steer(steer), None) => {
                self.steer(peer, Steer::clone(steer), now);
                return Ok(());
            }
            (JobCall::Announce(announcement), Some(name)) if **name != *announcement.job => {
                return Err(ProtocolViolation::JobMessage);
            }
            (JobCall::History(rounds), Some(_))
                if !has_room(rounds.iter().map(PastRound::text_len).sum()) =>
            {
                return Ok(());
            }
            (_, Some(name)) => Arc::clone(name),
            (JobCall::Announce(announcement), None) if has_room(Job::cost_of(announcement)) => {
                if !self.jobs.contains_key(&*announcement.job) {
                    self.put(Box::new(Job::new(announcement, now)));
                }
                let name = Arc::clone(self.jobs[&*announcement.job].name());
                self.outbox.send_all(self.is_in_node.then_some(peer), &JobNotice::InNode);
                self.peers.entry(peer).or_insert(name).clone()
            }
            (JobCall::Announce(_), None) => {
                self.outbox.send(peer, &JobNotice::Refused(Conflict::Full));
                return Ok(());
            }
            // It has been refused, and is about to read that.
            (_, None) => return Ok(()),
        };
        let others = self.lacking.iter().filter(|&other| *other != name).take(OTHER_JOBS_NAMED);
        let others = Vec::from_iter(others.cloned());
        self.update(&name, now, |job, outbox| job.handle_input(peer, call, &others, outbox, now));
        Ok(())
    }

    /// A connection has ended. `is_silent` means that its node may well be alive.
    pub fn close(&mut self, peer: Peer, is_silent: bool, now: Instant) {
        if let Some(name) = self.operators.remove(&peer) {
            self.update(&name, now, |job, _| job.forget_operator(peer));
        }
        if let Some(name) = self.peers.remove(&peer) {
            self.update(&name, now, |job, outbox| job.close(peer, is_silent, outbox, now));
        }
    }

    /// Forgets every job and answers nothing more. The nodes are told, so that none takes the close
    /// that follows for the death of this host.
    pub fn resign(&mut self) {
        let Self { peers, mut outbox, .. } = std::mem::take(self);
        outbox.send_all(peers.into_keys(), &JobNotice::Resigned);
        (self.outbox, self.has_resigned) = (outbox, true);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub fn next_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Acts on the first timer, if that is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let Some((_, name)) = self.timers.first().filter(|&&(at, _)| now >= at).cloned() {
            self.update(&name, now, |_, _| {});
        }
    }

    /// The next encoded [`JobNotice`] to write.
    pub fn poll_output(&mut self) -> Option<(Peer, Bytes)> {
        self.outbox.0.pop_front()
    }

    /// An estimate of the memory that the jobs take.
    #[inline]
    pub fn cost(&self) -> usize {
        self.cost
    }

    /// How many jobs have nodes.
    pub(crate) fn job_count(&self) -> usize {
        self.jobs.len() - self.empty.len()
    }

    pub(crate) fn node_count(&self) -> usize {
        self.peers.len()
    }

    pub(crate) fn round_counts(&self) -> RoundCounts {
        self.rounds
    }

    /// The name of the first job from `start` on.
    pub fn next_name(&self, start: Bound<&str>) -> Option<&Arc<str>> {
        self.jobs.range::<str, _>((start, Bound::Unbounded)).next().map(|(name, _)| name)
    }

    /// The job with this name, without its workers.
    pub fn describe(&self, name: &str, now: Instant) -> Option<status::Job> {
        Some(self.jobs.get(name)?.describe(now))
    }

    fn steer(&mut self, peer: Peer, steer: Steer, now: Instant) {
        let live = self.jobs.values().filter(|job| job.empty_since.is_none()).map(|job| job.name());
        let chosen = match (&steer.job, self.job_count()) {
            (Some(name), _) => self.jobs.get(&**name).map(|job| job.name()),
            (None, 0) if self.jobs.len() == 1 => self.jobs.keys().next(),
            (None, count) => live.clone().next().filter(|_| count == 1),
        };
        let Some(name) = chosen.cloned() else {
            let names = live.chain(self.empty.iter().rev().map(|(_, name)| name)).collect();
            let is_named = steer.job.is_some() || self.jobs.is_empty();
            let objection =
                if is_named { Objection::NoSuchJob(names) } else { Objection::WhichJob(names) };
            return self.outbox.send(peer, &JobNotice::Answer(Answer::Declined(objection)));
        };
        self.operators.insert(peer, Arc::clone(&name));
        self.update(&name, now, |job, outbox| job.steer(peer, steer, outbox, now));
    }

    /// Runs `change`, lets the job act on it, and keeps the timers and the cost in step.
    fn update(
        &mut self,
        name: &Arc<str>,
        now: Instant,
        change: impl FnOnce(&mut Job, &mut Outbox),
    ) {
        let Some(mut job) = self.take(name) else { return };
        change(&mut job, &mut self.outbox);
        job.advance(&mut self.outbox, now);
        let RoundCounts { begun, failed } = std::mem::take(&mut job.history.new_rounds);
        self.rounds.begun += begun;
        self.rounds.failed += failed;
        if !job.can_be_forgotten(now) {
            self.put(job);
        }
        if let Some((_, oldest)) = self.empty.first().filter(|_| self.empty.len() > EMPTY_JOBS_KEPT)
        {
            self.take(&Arc::clone(oldest));
        }
    }

    /// A job changes only while it is out, so what this removes is what [`put`](Self::put) has added.
    fn take(&mut self, name: &Arc<str>) -> Option<Box<Job>> {
        let job = self.jobs.remove(name)?;
        job.next_timeout().map(|at| self.timers.remove(&(at, Arc::clone(name))));
        job.empty_since.map(|at| self.empty.remove(&(at, Arc::clone(name))));
        self.lacking.remove(name);
        self.cost -= job.cost();
        Some(job)
    }

    fn put(&mut self, job: Box<Job>) {
        let name = job.name();
        self.timers.extend(job.next_timeout().map(|at| (at, Arc::clone(name))));
        self.empty.extend(job.empty_since.map(|at| (at, Arc::clone(name))));
        self.lacking.extend(job.lacks_nodes().then(|| Arc::clone(name)));
        self.cost += job.cost();
        self.jobs.insert(Arc::clone(name), job);
    }
}
