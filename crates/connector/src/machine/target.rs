//! The attempts on one endpoint. An attempt is a look-up and a race of the addresses that it finds.
//!
//! ```text
//!    ┌──────────── pause over ─────────────┐
//!    ▼                                     │
//! Resolving ──► Racing ── all started ──► Pausing ── nothing left to retry ──► Stopped
//! ```
//!
//! Dials and greetings outlive the attempt that started them. A slow peer can therefore finish,
//! while a silent one holds up neither the other addresses nor the next look-up.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_socket::Endpoint;
use musterpoint_util::after;

use super::{Action, Address, LAST_ATTEMPT_LEAD, Policy, Shared, StepId};
use crate::{Outcome, Pauses, Retry, Step};

/// Bounds the report for a name whose addresses keep changing.
const MAX_OUTCOMES: usize = 64;

#[derive(Debug, Clone, Copy)]
struct Dial {
    id: StepId,
    addr: Address,
    since: Instant,
    /// Whether an earlier dial to this address was still unanswered.
    is_repeat: bool,
}

#[derive(Debug, Clone, Copy)]
struct Greeting {
    dial: Dial,
    since: Instant,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Resolving {
        id: StepId,
        since: Instant,
    },
    /// `newest` holds the race back until it fails or its stagger has passed.
    Racing {
        newest: Option<Dial>,
    },
    /// `None` means that there will be no further attempt.
    Pausing {
        until: Option<Instant>,
    },
    /// Retrying cannot help, or is turned off. A greeting that is under way may still succeed.
    Stopped,
}

#[derive(Debug)]
pub(super) struct Target {
    endpoint: Endpoint,
    pauses: Pauses,
    phase: Phase,
    attempts: u32,
    attempt_started: Instant,
    /// Whether anything in this attempt failed in a way that a retry could overcome.
    has_retryable_failure: bool,
    /// How many addresses the last look-up found.
    found: usize,
    untried: Vec<Address>,
    /// Oldest first, as are the greetings.
    dials: Vec<Dial>,
    greetings: Vec<Greeting>,
    outcomes: Vec<Outcome>,
}

impl Target {
    pub(super) fn new(endpoint: Endpoint, retry: Retry, now: Instant) -> Self {
        Self {
            endpoint,
            pauses: retry.pauses(),
            phase: Phase::Pausing { until: Some(now) },
            attempts: 0,
            attempt_started: now,
            has_retryable_failure: false,
            found: 0,
            untried: Vec::new(),
            dials: Vec::new(),
            greetings: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    /// What to start, or how long to wait. `None` means that only a result can change anything.
    pub(super) fn next_action(&mut self, shared: &mut Shared, now: Instant) -> Option<Action> {
        let limit = shared.policy.attempt_timeout;
        self.expire_pending_steps(limit, now);
        let phase_ends = match self.advance(shared, now) {
            Some(Action::WaitUntil(due)) => Some(due),
            None => None,
            start => return start,
        };
        let expiries = self.pending().map(|pending| after(pending.since, limit));
        expiries.chain(phase_ends).min().map(Action::WaitUntil)
    }

    pub(super) fn resolved(&mut self, found: io::Result<Vec<Address>>) {
        self.phase = Phase::Racing { newest: None };
        match found {
            Ok(addrs) => {
                self.outcomes.retain(|outcome| outcome.step != Step::Lookup);
                self.dials.retain(|dial| addrs.contains(&dial.addr));
                self.found = addrs.len();
                self.untried = addrs;
                self.untried.retain(|&addr| self.greetings.iter().all(|g| g.dial.addr != addr));
            }
            Err(error) => self.record(self.outcome(None, Step::Lookup, error)),
        }
    }

    pub(super) fn dial_failed(&mut self, id: StepId, error: io::Error) {
        let Some(dial) = self.take_dial(id) else { return };
        if let Phase::Racing { newest } = &mut self.phase {
            newest.take_if(|newest| newest.id == id);
        }
        self.record(self.outcome(Some(dial.addr), Step::Connect, error));
    }

    pub(super) fn connected(&mut self, id: StepId, now: Instant) {
        let Some(winner) = self.take_dial(id) else { return };
        // The losers have not failed, so they get another turn if the greeting fails or stalls.
        // They even stay open if the winner's greeting has failed before, or a fast address that
        // always fails would keep a slower one from ever finishing.
        let has_failed_before =
            |o: &Outcome| o.addr == Some(winner.addr) && o.step == Step::Greeting;
        let has_failed_before = self.outcomes.iter().any(has_failed_before);
        for loser in
            self.dials.extract_if(.., |dial| !has_failed_before || dial.addr == winner.addr)
        {
            if !self.untried.contains(&loser.addr) {
                self.untried.push(loser.addr);
            }
        }
        self.untried.retain(|&addr| addr != winner.addr);
        self.greetings.push(Greeting { dial: winner, since: now });
        self.phase = Phase::Racing { newest: None };
    }

    pub(super) fn greeting_failed(&mut self, id: StepId, error: io::Error) {
        let Some(index) = self.greetings.iter().position(|g| g.dial.id == id) else { return };
        let addr = self.greetings.remove(index).dial.addr;
        let outcome = self.outcome(Some(addr), Step::Greeting, error);
        if !outcome.is_retryable() {
            self.phase = Phase::Stopped;
            self.dials.clear();
        }
        self.record(outcome);
    }

    /// Ends a pause, unless this endpoint has itself sent us elsewhere.
    pub(super) fn end_pause(&mut self, now: Instant) {
        if let Phase::Pausing { until: Some(until) } = &mut self.phase
            && !self.outcomes.iter().any(Outcome::is_redirect)
        {
            *until = now;
        }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(super) fn attempts(&self) -> u32 {
        self.attempts
    }

    pub(super) fn pending_step(&self, id: StepId) -> Option<Step> {
        self.pending().find(|pending| pending.id == id).map(|pending| pending.step)
    }

    /// Whether everything that it has tried so far has failed.
    pub(super) fn has_failed(&self) -> bool {
        self.attempts > 0 && self.pending().next().is_none()
    }

    pub(super) fn has_given_up(&self) -> bool {
        matches!(self.phase, Phase::Stopped) && self.greetings.is_empty()
    }

    /// The last result of each address and of the look-up. A pending step counts as timed out.
    pub(super) fn outcomes(&self, now: Instant) -> Vec<Outcome> {
        let mut outcomes = self.outcomes.clone();
        for Pending { addr, step, since, .. } in self.pending().rev() {
            // A step that has just begun is no sign of silence, so keep the earlier result.
            let has_earlier = self.outcomes.iter().any(|o| o.addr == addr || addr.is_none());
            if !has_earlier || now - since > 2 * LAST_ATTEMPT_LEAD {
                replace_outcome(&mut outcomes, self.outcome(addr, step, no_answer(now - since)));
            }
        }
        outcomes
    }

    fn advance(&mut self, shared: &mut Shared, now: Instant) -> Option<Action> {
        loop {
            match self.phase {
                Phase::Resolving { .. } | Phase::Stopped => return None,
                Phase::Racing { newest } => {
                    let (due, next) = self.next_turn(&shared.policy, newest, now)?;
                    if now < due {
                        return Some(Action::WaitUntil(due));
                    }
                    match next.map(|index| self.untried.remove(index)) {
                        Some(addr) if self.admit_dial(addr, shared.policy.stagger, now) => {
                            return Some(self.dial(shared.next_id(), addr, now));
                        }
                        Some(_) => {}
                        None => {
                            let since = newest.map_or(now, |dial| dial.since);
                            let until = self.next_attempt(since, shared.deadline);
                            self.phase = Phase::Pausing { until };
                        }
                    }
                }
                Phase::Pausing { until } => {
                    let is_last_attempt =
                        until.is_none() || (self.attempts > 0 && !self.has_retryable_failure);
                    match until {
                        _ if is_last_attempt && self.has_failed() => self.phase = Phase::Stopped,
                        Some(until) if now >= until => {
                            return Some(self.begin_attempt(shared.next_id(), now));
                        }
                        _ => return until.map(Action::WaitUntil),
                    }
                }
            }
        }
    }

    /// When to dial the next address, and its index in `untried`. With no index, the attempt ends
    /// at that time. `None` means that every address is being greeted.
    fn next_turn(
        &self,
        policy: &Policy,
        newest: Option<Dial>,
        now: Instant,
    ) -> Option<(Instant, Option<usize>)> {
        let holds_back = |dial: &Dial| match self.untried.is_empty() {
            // Another attempt is of use only to an address that has failed.
            true => !self.has_retryable_failure,
            // An address that is known to be silent has had its head start.
            false => !dial.is_repeat,
        };
        let stagger_ends = newest.filter(holds_back).map(|dial| after(dial.since, policy.stagger));
        let due = |addr: Option<&Address>| {
            let greetings = self.greetings.iter().map(|greeting| {
                let is_other_family =
                    addr.is_some_and(|addr| addr.is_ipv4() != greeting.dial.addr.is_ipv4());
                after(greeting.since, greeting_head_start(policy, is_other_family))
            });
            greetings.chain(stagger_ends).fold(now, Instant::max)
        };
        let turns = self.untried.iter().enumerate().map(|(i, addr)| (due(Some(addr)), Some(i)));
        let is_greeting_all = self.greetings.len() >= self.found.max(1);
        turns.min().or_else(|| (!is_greeting_all).then(|| (due(None), None)))
    }

    fn begin_attempt(&mut self, id: StepId, now: Instant) -> Action {
        self.attempts = self.attempts.saturating_add(1);
        self.attempt_started = now;
        self.has_retryable_failure = false;
        self.phase = Phase::Resolving { id, since: now };
        Action::Resolve(id, self.endpoint.clone())
    }

    fn next_attempt(&mut self, pause_starts: Instant, deadline: Instant) -> Option<Instant> {
        let planned = after(pause_starts, self.pauses.next()?);
        let latest_start = deadline.checked_sub(LAST_ATTEMPT_LEAD);
        let latest_start = latest_start.filter(|&latest_start| self.attempt_started < latest_start);
        Some(latest_start.map_or(planned, |latest_start| planned.min(latest_start)))
    }

    /// Whether to dial `addr`, given the dials to it that are still unanswered.
    ///
    /// The kernel resends a SYN ever more rarely, so a fresh dial notices a recovery sooner. The
    /// oldest is kept for the sake of slow links, and the one after it is replaced.
    fn admit_dial(&mut self, addr: Address, stagger: Duration, now: Instant) -> bool {
        let mut unanswered = self.dials.iter().filter(|dial| dial.addr == addr).copied();
        let (Some(oldest), second) = (unanswered.next(), unanswered.next()) else { return true };
        if now - second.unwrap_or(oldest).since < stagger {
            return false;
        }
        if let Some(second) = second {
            self.take_dial(second.id);
        }
        true
    }

    fn dial(&mut self, id: StepId, addr: Address, now: Instant) -> Action {
        let is_repeat = self.dials.iter().any(|dial| dial.addr == addr);
        let dial = Dial { id, addr, since: now, is_repeat };
        self.dials.push(dial);
        self.phase = Phase::Racing { newest: Some(dial) };
        Action::Dial(id, addr)
    }

    fn take_dial(&mut self, id: StepId) -> Option<Dial> {
        let index = self.dials.iter().position(|dial| dial.id == id)?;
        Some(self.dials.remove(index))
    }

    fn expire_pending_steps(&mut self, limit: Duration, now: Instant) {
        let overdue = |target: &Self| target.pending().find(|p| now >= after(p.since, limit));
        while let Some(Pending { id, step, since, .. }) = overdue(self) {
            let error = no_answer(now - since);
            match step {
                Step::Lookup => self.resolved(Err(error)),
                Step::Connect => self.dial_failed(id, error),
                Step::Greeting => self.greeting_failed(id, error),
            }
        }
    }

    fn pending(&self) -> impl DoubleEndedIterator<Item = Pending> {
        let lookup = match self.phase {
            Phase::Resolving { id, since } => {
                Some(Pending { id, addr: None, step: Step::Lookup, since })
            }
            _ => None,
        };
        let pending =
            |Dial { id, addr, since, .. }, step| Pending { id, addr: Some(addr), step, since };
        let greetings = self.greetings.iter().map(move |g| pending(g.dial, Step::Greeting));
        let dials = self.dials.iter().map(move |&dial| pending(dial, Step::Connect));
        lookup.into_iter().chain(greetings).chain(dials)
    }

    fn outcome(&self, addr: Option<Address>, step: Step, error: io::Error) -> Outcome {
        Outcome { endpoint: self.endpoint.clone(), addr, step, error: Arc::new(error) }
    }

    fn record(&mut self, outcome: Outcome) {
        self.has_retryable_failure |= outcome.is_retryable();
        replace_outcome(&mut self.outcomes, outcome);
    }
}

struct Pending {
    id: StepId,
    addr: Option<Address>,
    step: Step,
    since: Instant,
}

/// How long a silent greeting has before another address of its name is tried beside it.
///
/// An address of the other family is most likely the same server, which a second greeting would
/// only burden, so that waits longer.
fn greeting_head_start(policy: &Policy, is_other_family: bool) -> Duration {
    let Policy { timeout, stagger, .. } = *policy;
    match is_other_family {
        _ if !policy.overlaps_greetings => Duration::MAX,
        false => (timeout / 10).clamp(stagger, stagger.saturating_mul(4)),
        true => (timeout / 3).clamp(stagger, stagger.saturating_mul(40)),
    }
}

fn replace_outcome(outcomes: &mut Vec<Outcome>, outcome: Outcome) {
    outcomes.retain(|earlier| earlier.addr != outcome.addr);
    if outcomes.len() == MAX_OUTCOMES {
        outcomes.remove(0);
    }
    outcomes.push(outcome);
}

fn no_answer(waited: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {waited:.1?}"))
}
