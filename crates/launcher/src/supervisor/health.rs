//! When this node runs its health check, and what it makes of the result.

use std::time::{Duration, Instant};

use humantime::format_duration;
use musterpoint_proto::job::message::Unfit;
use musterpoint_util::after;

use super::{Action, Context, JobEvent, Notice};
use crate::text::cut;

/// The time between a check that has failed and the next.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// A node that has passed within this time takes a rank with no further check.
const FRESH_FOR: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct Health {
    step: Step,
    /// What is known of the last check that has ended, if it has failed.
    failure: Option<String>,
    passed_at: Option<Instant>,
}

#[derive(Debug, Default)]
enum Step {
    #[default]
    Passed,
    /// It has until then.
    Running(Instant),
    /// It has been killed. No other starts until it has ended, since one that is stuck in a driver
    /// never does.
    Overdue,
    /// The next starts then.
    Failed(Instant),
}

impl Health {
    /// Starts a check, if this node has one and none is under way.
    pub(super) fn check(&mut self, context: &mut Context, now: Instant) {
        if let (Step::Passed | Step::Failed(_), Some(timeout)) =
            (&self.step, context.settings.policy.health_timeout)
        {
            context.act(Action::CheckHealth);
            self.step = Step::Running(after(now, timeout));
        }
    }

    /// The same for a node that is to take a rank, while the round's other nodes wait for it.
    pub(super) fn check_unless_fresh(&mut self, context: &mut Context, now: Instant) {
        if self.passed_at.is_none_or(|at| now >= at + FRESH_FOR) {
            self.check(context, now);
        }
    }

    pub(super) fn unfit(&self) -> Option<Unfit> {
        let is_running = matches!(self.step, Step::Running(_));
        self.failure.clone().map(Unfit::Unhealthy).or(is_running.then_some(Unfit::Checking))
    }

    /// The error says how the check has failed.
    pub(super) fn take_result(
        &mut self,
        result: Result<(), String>,
        context: &mut Context,
        now: Instant,
    ) {
        match (std::mem::replace(&mut self.step, Step::Failed(now + RETRY_INTERVAL)), result) {
            (Step::Overdue, _) => {}
            (_, Err(failure)) => self.fail(&failure, context),
            (_, Ok(())) => {
                (self.step, self.passed_at) = (Step::Passed, Some(now));
                if self.failure.take().is_some() {
                    context.say(Notice::HealthyAgain);
                }
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        match self.step {
            Step::Running(at) | Step::Failed(at) => Some(at),
            Step::Passed | Step::Overdue => None,
        }
    }

    pub(super) fn handle_timeout(&mut self, context: &mut Context, now: Instant) {
        match self.step {
            Step::Running(deadline) if now >= deadline => {
                let timeout = context.settings.policy.health_timeout.unwrap_or_default();
                context.act(Action::KillHealthCheck);
                self.step = Step::Overdue;
                self.fail(&format!("has not ended within {}", format_duration(timeout)), context);
            }
            Step::Failed(retry_at) if now >= retry_at => self.check(context, now),
            _ => {}
        }
    }

    fn fail(&mut self, failure: &str, context: &mut Context) {
        let failure = cut(failure, Unfit::MAX_LEN);
        // Its words may have the time in them, and it may fail for weeks.
        if self.failure.replace(failure.clone()).is_none() {
            context.publish(None, JobEvent::Unhealthy(failure.clone()));
            context.say(Notice::Unhealthy(failure));
        }
    }
}
