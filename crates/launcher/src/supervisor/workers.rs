//! One round's workers on this node: starting them, keeping them within the lease, and ending them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use musterpoint_proto::job::Lease;
use musterpoint_util::after;
use nix::sys::signal::Signal::{self, SIGKILL, SIGTERM};

use super::{Action, Context, KILL_TIMEOUT, Notice, WorkerEnd};

/// How long a complaint of a peer waits for the culprit's own failure, which a signal would forestall.
const COMPLAINT_WAIT: Duration = Duration::from_secs(2);
/// How long the other ranks have to raise the same exception, which would show that no host is at fault.
const ALIKE_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Workers {
    stage: Stage,
    lease: Option<Lease>,
    /// The ranks that are yet to be started, once their folders are there.
    unstarted: Option<Range<usize>>,
    is_starting: bool,
    running: BTreeSet<usize>,
    /// When to report that one has failed before it was told to stop.
    failure_due: Option<Instant>,
    /// Whether one has failed for a collective's timeout.
    pub(super) has_timed_out: bool,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Running,
    Stopping(Stop),
    /// SIGKILL has been sent, and has until then.
    Killed(Instant),
    Stuck,
    Gone,
}

#[derive(Debug)]
struct Stop {
    signal: Signal,
    /// The workers that first get the grace to exit by themselves.
    spared: BTreeSet<usize>,
    began: Instant,
    grace: Duration,
}

impl Workers {
    /// Whether nobody has told them to stop.
    pub(super) fn are_running(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    pub(super) fn are_stuck(&self) -> bool {
        matches!(self.stage, Stage::Stuck)
    }

    /// Whether there is nothing more to wait for.
    pub(super) fn have_ended(&self) -> bool {
        matches!(self.stage, Stage::Stuck | Stage::Gone)
    }

    pub(super) fn have_all_started(&self) -> bool {
        self.unstarted.as_ref().is_some_and(Range::is_empty) && !self.is_starting
    }

    pub(super) fn failure_due(&self) -> Option<Instant> {
        self.failure_due
    }

    pub(super) fn have_all_exited(&self) -> bool {
        self.have_all_started() && self.running.is_empty()
    }

    pub(super) fn have_succeeded(&self) -> bool {
        self.are_running() && self.have_all_exited() && self.failure_due.is_none()
    }

    pub(super) fn has_lease_lapsed(&self, now: Instant) -> bool {
        self.are_running() && self.lease.is_some_and(|lease| now >= lease.stop_at())
    }

    pub(super) fn renew(&mut self, lease: Lease, context: &mut Context) {
        self.lease = Some(lease);
        self.arm_watchdog(context);
    }

    pub(super) fn drop_lease(&mut self, context: &mut Context) {
        self.lease = None;
        context.act(Action::DisarmWatchdog);
    }

    pub(super) fn note_prepared(&mut self, ranks: Range<usize>) {
        self.unstarted = Some(ranks);
    }

    pub(super) fn note_started(&mut self) {
        self.is_starting = false;
    }

    pub(super) fn note_exit(
        &mut self,
        rank: usize,
        how: WorkerEnd,
        context: &mut Context,
        now: Instant,
    ) {
        self.running.remove(&rank);
        self.has_timed_out |= how == WorkerEnd::TimedOut;
        let due = match how {
            WorkerEnd::Failed if self.are_running() => Some(now),
            WorkerEnd::Raised(at) if self.are_running() => {
                Some(now.max(at + context.grace(ALIKE_WAIT).min(ALIKE_WAIT)))
            }
            WorkerEnd::Complained | WorkerEnd::TimedOut if self.are_running() => {
                Some(now + context.grace(COMPLAINT_WAIT).min(COMPLAINT_WAIT))
            }
            _ => None,
        };
        self.failure_due = self.failure_due.into_iter().chain(due).min();
        if let Stage::Stopping(stop) = &mut self.stage
            && !stop.spared.is_empty()
            && stop.spared.is_disjoint(&self.running)
        {
            stop.spared.clear();
            stop.send(context);
        }
    }

    pub(super) fn note_gone(&mut self, context: &mut Context) {
        if self.are_stuck() {
            context.say(Notice::UnkillableGone);
        }
        self.stage = Stage::Gone;
        context.act(Action::DisarmWatchdog);
    }

    /// One at a time, so that a signal or the round's end can come between any two.
    pub(super) fn start_next(&mut self, context: &mut Context) {
        if let (Stage::Running, false, Some(lease)) = (&self.stage, self.is_starting, self.lease)
            && let Some(rank) = self.unstarted.as_mut().and_then(Range::next)
        {
            self.is_starting = true;
            self.running.insert(rank);
            context.act(Action::StartWorker { rank, not_after: lease.stop_at() });
        }
    }

    /// Begins to stop them, unless that has begun.
    pub(super) fn stop(
        &mut self,
        (signal, default_grace): (Signal, Duration),
        mut spared: BTreeSet<usize>,
        context: &mut Context,
        now: Instant,
    ) {
        if self.are_running() {
            spared.retain(|rank| self.running.contains(rank));
            let stop = Stop { signal, spared, began: now, grace: context.grace(default_grace) };
            stop.send(context);
            self.stage = Stage::Stopping(stop);
            self.arm_watchdog(context);
        }
    }

    /// Passes on a signal that has come while they are stopping. Their grace stays as it is.
    pub(super) fn interrupt(&mut self, signal: Signal, context: &mut Context, now: Instant) {
        match &mut self.stage {
            Stage::Stopping(_) if context.is_hurried => self.kill(false, context, now),
            Stage::Stopping(stop) => {
                (stop.signal, stop.spared) = (signal, BTreeSet::new());
                stop.send(context);
            }
            _ => {}
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Running => self.lease.map(Lease::stop_at),
            Stage::Stopping(stop) => {
                Some(self.lease.iter().map(|lease| lease.kill_at()).fold(stop.end(), Ord::min))
            }
            Stage::Killed(deadline) => Some(*deadline),
            Stage::Stuck | Stage::Gone => None,
        }
    }

    pub(super) fn handle_timeout(&mut self, context: &mut Context, now: Instant) {
        let is_lease_over = self.lease.is_some_and(|lease| now >= lease.kill_at());
        match &mut self.stage {
            Stage::Stopping(stop) if is_lease_over => {
                let is_early = now < stop.end();
                self.kill(is_early, context, now);
            }
            Stage::Stopping(stop) if now < stop.end() => {}
            Stage::Stopping(stop) if stop.spared.is_empty() => self.kill(false, context, now),
            // Those that were spared now get their signal, and the grace once more.
            Stage::Stopping(stop) => {
                let except = std::mem::take(&mut stop.spared);
                stop.report_kill(self.running.difference(&except), false, context, now);
                context.act(Action::Stop { signal: SIGKILL, except });
                (stop.signal, stop.began) = (SIGTERM, now);
                stop.send(context);
            }
            Stage::Killed(deadline) if now >= *deadline => {
                context.say(Notice::Unkillable(self.running.iter().copied().collect()));
                self.stage = Stage::Stuck;
            }
            _ => {}
        }
    }

    fn kill(&mut self, is_for_lease: bool, context: &mut Context, now: Instant) {
        // If the lease had ended before the stop began, the watchdog has killed them already.
        if let Stage::Stopping(stop) = &self.stage
            && self.lease.is_none_or(|lease| stop.began < lease.kill_at())
        {
            stop.report_kill(self.running.iter(), is_for_lease, context, now);
        }
        context.act(Action::Stop { signal: SIGKILL, except: BTreeSet::new() });
        self.stage = Stage::Killed(now + KILL_TIMEOUT);
    }

    fn arm_watchdog(&self, context: &mut Context) {
        let Some(lease) = self.lease.filter(|_| !matches!(self.stage, Stage::Gone)) else { return };
        // A second SIGTERM could interrupt the handler of the first.
        let stop_at = self.are_running().then(|| lease.watchdog_stop_at());
        context.act(Action::ArmWatchdog { stop_at, kill_at: lease.kill_at() });
    }
}

impl Stop {
    fn end(&self) -> Instant {
        after(self.began, self.grace)
    }

    fn send(&self, context: &mut Context) {
        context.act(Action::Stop { signal: self.signal, except: self.spared.clone() });
    }

    fn report_kill<'a>(
        &self,
        ranks: impl Iterator<Item = &'a usize>,
        is_for_lease: bool,
        context: &mut Context,
        now: Instant,
    ) {
        let (ranks, after) = (ranks.copied().collect::<Vec<_>>(), self.grace.min(now - self.began));
        if !ranks.is_empty() {
            context.say(Notice::Killed { ranks: ranks.into_iter().collect(), after, is_for_lease });
        }
    }
}
