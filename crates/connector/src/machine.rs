//! Decides what to try next and when to give up. It does no I/O and reads no clock.
//!
//! Each endpoint is a [`Target`] with its own attempts and pauses. This file starts the targets one
//! after another, follows redirects, and keeps the deadline that they share.

mod target;

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use musterpoint_socket::Endpoint;
use musterpoint_util::after;

use self::target::Target;
use crate::{Outcome, Redirect, Retry, Step};

/// The last attempt starts this long before the deadline: time for a few round trips in a cluster.
const LAST_ATTEMPT_LEAD: Duration = Duration::from_millis(50);
const MIN_TIMEOUT: Duration = Duration::from_millis(25);
/// How many endpoints from redirects are kept beside the caller's own.
const MAX_REDIRECTS: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) timeout: Duration,
    pub(crate) attempt_timeout: Duration,
    pub(crate) retry: Retry,
    pub(crate) stagger: Duration,
    pub(crate) overlaps_greetings: bool,
    pub(crate) report_interval: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            attempt_timeout: Duration::MAX,
            retry: Retry::default(),
            stagger: Duration::from_millis(250),
            overlaps_greetings: true,
            report_interval: Duration::from_secs(10),
        }
    }
}

impl Policy {
    /// Short enough that the last of `count` endpoints starts within the first half of the timeout.
    fn spacing(&self, count: usize) -> Duration {
        self.stagger.min(self.timeout.max(MIN_TIMEOUT) / (2 * count.max(1) as u32))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Resolve(StepId, Endpoint),
    Dial(StepId, Address),
    ReportWaiting,
    /// Drop whatever the machine no longer wants, and wait for a result or for this time.
    WaitUntil(Instant),
    GiveUp {
        timed_out: bool,
    },
}

/// One of the places that an endpoint leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    /// The endpoint's own path.
    Unix,
}

impl Address {
    pub(crate) fn tcp(self) -> Option<SocketAddr> {
        if let Self::Tcp(addr) = self { Some(addr) } else { None }
    }

    fn is_ipv4(self) -> bool {
        self.tcp().is_some_and(|addr| addr.is_ipv4())
    }
}

/// A look-up, or a dial and the greeting that follows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StepId(u64);

/// What the targets of one call have in common.
#[derive(Debug)]
struct Shared {
    policy: Policy,
    deadline: Instant,
    steps_started: u64,
}

impl Shared {
    fn next_id(&mut self) -> StepId {
        self.steps_started += 1;
        StepId(self.steps_started)
    }
}

#[derive(Debug)]
pub(crate) struct Machine {
    shared: Shared,
    started: Instant,
    next_report: Instant,
    /// In the order in which they start.
    targets: Vec<Target>,
    /// How many of the targets have started.
    running: usize,
    /// How long a target that has not failed holds the next one back.
    spacing: Duration,
    next_start: Instant,
    /// Oldest first.
    redirects: Vec<Endpoint>,
    /// Whether a list that is empty now is to be waited for.
    awaits_endpoints: bool,
}

impl Machine {
    pub(crate) fn new(policy: Policy, endpoints: &[Endpoint], now: Instant) -> Self {
        let timeout = policy.timeout.max(MIN_TIMEOUT);
        Self {
            shared: Shared { policy, deadline: after(now, timeout), steps_started: 0 },
            started: now,
            next_report: after(now, policy.report_interval),
            targets: endpoints.iter().map(|e| Target::new(e.clone(), policy.retry, now)).collect(),
            running: 0,
            spacing: policy.spacing(endpoints.len()),
            next_start: now,
            redirects: Vec::new(),
            awaits_endpoints: false,
        }
    }

    /// Goes on with another list. The endpoints that stay keep their attempts and their pauses.
    pub(crate) fn follow(&mut self, endpoints: &[Endpoint], is_known: bool, now: Instant) {
        let policy = self.shared.policy;
        let stays = |target: &Target| {
            endpoints.contains(target.endpoint()) || self.redirects.contains(target.endpoint())
        };
        if !self.targets[..self.running].last().is_some_and(stays) {
            self.next_start = now;
        }
        self.running = self.targets[..self.running].iter().filter(|target| stays(target)).count();
        self.targets.retain(stays);
        for endpoint in endpoints {
            if self.position(endpoint).is_none() {
                self.targets.push(Target::new(endpoint.clone(), policy.retry, now));
            }
        }
        self.spacing = policy.spacing(endpoints.len());
        self.awaits_endpoints =
            endpoints.is_empty() && (!is_known || policy.retry.pauses().next().is_some());
    }

    pub(crate) fn next_action(&mut self, now: Instant) -> Action {
        if now >= self.shared.deadline {
            return Action::GiveUp { timed_out: !self.has_given_up() };
        }
        let mut wake_at = self.shared.deadline.min(self.next_report);
        for index in 0..self.targets.len() {
            if index == self.running && !self.start_next_target(now) {
                wake_at = wake_at.min(self.next_start);
                break;
            }
            match self.targets[index].next_action(&mut self.shared, now) {
                Some(Action::WaitUntil(due)) => wake_at = wake_at.min(due),
                Some(action) => return action,
                None => {}
            }
        }
        if self.has_given_up() {
            Action::GiveUp { timed_out: false }
        } else if now >= self.next_report {
            self.next_report = after(now, self.shared.policy.report_interval);
            Action::ReportWaiting
        } else {
            Action::WaitUntil(wake_at)
        }
    }

    pub(crate) fn resolved(&mut self, id: StepId, found: io::Result<Vec<Address>>) {
        if let Some(target) = self.owner(id) {
            target.resolved(found);
        }
    }

    pub(crate) fn dial_failed(&mut self, id: StepId, error: io::Error) {
        if let Some(target) = self.owner(id) {
            target.dial_failed(id, error);
        }
    }

    /// Gives the endpoint whose greeting is now to begin.
    pub(crate) fn connected(&mut self, id: StepId, now: Instant) -> Option<&Endpoint> {
        let target = self.owner(id)?;
        target.connected(id, now);
        Some(target.endpoint())
    }

    pub(crate) fn greeting_failed(&mut self, id: StepId, error: io::Error, now: Instant) {
        let named = Redirect::in_error(&error).and_then(Redirect::endpoint).cloned();
        if let Some(target) = self.owner(id) {
            target.greeting_failed(id, error);
        }
        if let Some(endpoint) = named {
            self.follow_redirect(endpoint, now);
        }
    }

    /// The step that `id` has reached, unless it has ended or is no longer wanted.
    pub(crate) fn pending_step(&self, id: StepId) -> Option<Step> {
        self.targets.iter().find_map(|target| target.pending_step(id))
    }

    /// The endpoint that `id` is a pending step of.
    pub(crate) fn endpoint(&self, id: StepId) -> Option<&Endpoint> {
        self.targets.iter().find(|target| target.pending_step(id).is_some()).map(Target::endpoint)
    }

    pub(crate) fn attempts(&self) -> u32 {
        self.targets.iter().map(Target::attempts).fold(0, u32::saturating_add)
    }

    pub(crate) fn elapsed(&self, now: Instant) -> Duration {
        now - self.started
    }

    pub(crate) fn outcomes(&self, now: Instant) -> Vec<Outcome> {
        self.targets.iter().flat_map(|target| target.outcomes(now)).collect()
    }

    fn has_given_up(&self) -> bool {
        !self.awaits_endpoints && self.targets.iter().all(Target::has_given_up)
    }

    fn owner(&mut self, id: StepId) -> Option<&mut Target> {
        self.targets.iter_mut().find(|target| target.pending_step(id).is_some())
    }

    fn start_next_target(&mut self, now: Instant) -> bool {
        // Past the limit, a peer that names ever new endpoints must not keep this host busy.
        let may_start_early = self.redirects.len() < MAX_REDIRECTS;
        let newest = self.targets[..self.running].last();
        let is_due =
            now >= self.next_start || (may_start_early && newest.is_some_and(Target::has_failed));
        if is_due {
            self.running += 1;
            self.next_start = after(now, self.spacing);
        }
        is_due
    }

    /// Tries `endpoint` next. One that has redirected us keeps its pause, or two servers that name
    /// each other would be dialled in a tight loop.
    fn follow_redirect(&mut self, endpoint: Endpoint, now: Instant) {
        let target = match self.position(&endpoint) {
            Some(index) if index < self.running => return self.targets[index].end_pause(now),
            Some(index) => self.targets.remove(index),
            None => {
                if self.redirects.len() == MAX_REDIRECTS {
                    self.forget_oldest_redirect();
                }
                self.redirects.push(endpoint.clone());
                Target::new(endpoint, self.shared.policy.retry, now)
            }
        };
        if self.redirects.len() < MAX_REDIRECTS {
            self.targets.insert(self.running, target);
            self.next_start = now;
        } else {
            self.targets.push(target);
        }
    }

    fn forget_oldest_redirect(&mut self) {
        let oldest = self.redirects.remove(0);
        if let Some(index) = self.position(&oldest) {
            self.targets.remove(index);
            self.running -= usize::from(index < self.running);
        }
    }

    fn position(&self, endpoint: &Endpoint) -> Option<usize> {
        self.targets.iter().position(|target| target.endpoint() == endpoint)
    }
}

#[cfg(test)]
mod tests;
