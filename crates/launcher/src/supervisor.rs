//! The supervisor: everything that happens to a node arrives here as an [`Event`], and is answered
//! with [`Action`]s.
//!
//! It does no I/O and reads no clock. The [`driver`] owns the processes, pipes, connections and
//! timers, and the simulator is another driver. No step waits for output to be written, apart from
//! the exit.
//!
//! ```text
//! Waiting ◄──► InRound ──► Leaving ──► Flushing ──► exit
//! ```

pub(crate) mod driver;
mod event;
mod health;
mod inquiry;
mod job_event;
mod notice;
mod round;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_proto::job::message::{Blame, Ending, Exclusion, Policy, RoundInfo, Unfit};
use musterpoint_util::after;
use nix::sys::signal::Signal;

pub(crate) use self::event::{Action, Event, Fault, JobEnd, Request, WorkerEnd};
use self::health::Health;
use self::job_event::JobEvent;
pub(crate) use self::notice::{Notice, Sequel};
use self::round::{Conclusion, Round};
use crate::diagnosis::evidence::Quiet;
use crate::diagnosis::lead::{HELLO_TIMEOUT, LeadSettings};
use crate::diagnosis::verdict::Verdict;
use crate::message::Hello;
use crate::placement::Placement;

/// The time between a signal and a kill after a failure, unless one is given.
pub(crate) const SHORT_GRACE: Duration = Duration::from_secs(3);
/// The same when nothing has failed, and the workers may want to save their state.
pub const LONG_GRACE: Duration = Duration::from_secs(30);
/// How long to wait after SIGKILL, which does not end a process that is stuck in the kernel.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after a round's workers the standbys start, whose imports would slow the round's start.
const STANDBY_DELAY: Duration = Duration::from_secs(1);
/// The least that leaving the job and writing the output each get, however much someone hurries.
const MIN_WAIT: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    /// This node, as it introduces itself to each round's lead.
    pub(crate) hello: Hello,
    pub(crate) grace: Option<Duration>,
    pub(crate) stall_after: Duration,
    pub(crate) policy: Policy,
    /// How long to wait for the other nodes once this one's workers have succeeded.
    pub(crate) finish_timeout: Duration,
    /// Whether the job may have other nodes.
    pub(crate) is_distributed: bool,
    /// Whether someone has named the job, so that a node which shares the name means this job.
    pub(crate) is_named: bool,
    /// Whether what workers leave running when they succeed gets the grace to finish.
    pub(crate) awaits_leftovers: bool,
    /// Whether workers start as standbys.
    pub(crate) has_standbys: bool,
}

#[derive(Debug)]
pub(crate) struct Supervisor {
    phase: Phase,
    context: Context,
    /// The last round, if its verdict waits for the coordinator's word.
    unsettled: Option<Unsettled>,
    /// How the job has ended, once it has.
    end: Option<JobEnd>,
    /// The last round that this node has been in.
    last_round: Option<RoundInfo>,
    health: Health,
    /// Whether the last round has failed, so that this node's health is in question.
    needs_check: bool,
    /// Why this node stays out, as the job was last told between rounds.
    told_unfit: Option<Unfit>,
    /// Whether this node is the one to publish the job's end.
    is_reporter: bool,
}

#[derive(Debug)]
enum Phase {
    Waiting,
    InRound(Box<Round>),
    /// Each of these two ends at its deadline, once a signal has set one.
    Leaving(Option<Instant>),
    Flushing(Option<Instant>, u8),
    Exited,
}

/// What the supervisor shares with its round.
#[derive(Debug)]
struct Context {
    settings: Settings,
    /// The first signal that has asked for the job to end, and when the grace after it ends.
    stopped_by: Option<(Signal, Instant)>,
    /// Whether someone has asked twice.
    is_hurried: bool,
    /// Why this node cannot go on.
    fault: Option<Fault>,
    /// Whether it stays all the same, to report the end of the round or the job that it has failed.
    awaits_end: bool,
    actions: VecDeque<Action>,
}

#[derive(Debug)]
struct Unsettled {
    placement: Option<Arc<Placement>>,
    /// As this node has seen it, until the coordinator says otherwise.
    ending: Ending,
    is_saved: bool,
    /// Whether no restart follows, so that the job's outcome is about this round.
    is_last: bool,
}

impl Supervisor {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        let standbys = settings.has_standbys.then_some(Action::StartStandbys(1));
        let actions = standbys.into_iter().chain([Action::Join]).collect();
        let mut context = Context {
            settings,
            stopped_by: None,
            is_hurried: false,
            fault: None,
            awaits_end: false,
            actions,
        };
        let mut health = Health::default();
        health.check(&mut context, now);
        Self {
            phase: Phase::Waiting,
            context,
            unsettled: None,
            end: None,
            last_round: None,
            told_unfit: health.unfit(),
            health,
            needs_check: false,
            is_reporter: false,
        }
    }

    pub(crate) fn handle_input(&mut self, event: Event, now: Instant) {
        // After a freeze, whatever has happened meanwhile is the result of the lease's end.
        if let Phase::InRound(round) = &mut self.phase {
            round.check_lease(&mut self.context, now);
        }
        match (event, &mut self.phase) {
            (Event::Signal(request), _) => self.take_request(request, now),
            (Event::RoundFormed(info, node), Phase::Waiting) => self.begin_round(info, node, now),
            (Event::HealthChecked(result), Phase::Waiting | Phase::InRound(_)) => {
                self.health.take_result(result, &mut self.context, now);
            }
            (Event::Excluded(why), _) => {
                if let Some(why) = &why {
                    self.publish(JobEvent::Excluded(why.clone()));
                }
                self.context.say(Notice::Excluded(why));
            }
            (Event::Drained(by), _) => self.context.say(Notice::Drained(by)),
            (Event::Report, _) => self.is_reporter = true,
            (Event::Pause(time), _) => self.context.say(Notice::Pause(time)),
            (Event::Settled(ending), _) => self.take_settled(ending),
            (Event::JobOver(end), phase) => {
                if let Phase::InRound(round) = phase {
                    round.abandon(&end, &mut self.context, now);
                }
                self.end = Some(end);
            }
            (Event::OutputWritten { is_complete }, &mut Phase::Flushing(_, code)) => {
                self.exit(code, is_complete);
            }
            (event, Phase::InRound(round)) => round.handle_input(event, &mut self.context, now),
            // It is about a round that this node is done with.
            _ => {}
        }
        self.advance(now);
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Waiting => self.health.next_timeout(),
            Phase::InRound(round) => {
                round.next_timeout().into_iter().chain(self.health.next_timeout()).min()
            }
            Phase::Leaving(deadline) | Phase::Flushing(deadline, _) => *deadline,
            Phase::Exited => None,
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        let is_due = self.next_timeout().is_some_and(|at| now >= at);
        match &mut self.phase {
            Phase::Waiting => self.health.handle_timeout(&mut self.context, now),
            Phase::InRound(round) => {
                self.health.handle_timeout(&mut self.context, now);
                round.handle_timeout(&mut self.context, now);
            }
            Phase::Leaving(_) if is_due => self.flush(now),
            &mut Phase::Flushing(_, code) if is_due => {
                self.context.act(Action::AbandonOutput);
                self.exit(code, false);
            }
            _ => {}
        }
        self.advance(now);
    }

    pub(crate) fn poll_output(&mut self) -> Option<Action> {
        self.context.actions.pop_front()
    }

    fn begin_round(&mut self, info: RoundInfo, node: usize, now: Instant) {
        self.save_unsettled();
        (self.unsettled, self.context.awaits_end) = (None, false);
        let last = self.last_round.replace(info.clone());
        // A spare may have waited for weeks since its last check.
        if info.id.number != last.as_ref().map_or(0, |last| last.id.number.saturating_add(1)) {
            self.health.check_unless_fresh(&mut self.context, now);
        }
        self.report_exclusions(
            last.as_ref().map_or(&[], |last| &last.faults.exclusions),
            &info.faults.exclusions,
        );
        self.phase = Phase::InRound(Box::new(Round::new(info, node, now)));
    }

    fn report_exclusions(&mut self, known: &[Exclusion], new: &[Exclusion]) {
        let lifted = known.iter().filter(|known| new.iter().all(|new| new.node != known.node));
        lifted.for_each(|each| self.context.say(Notice::OtherReadmitted(each.process.clone())));
        let added = new.iter().filter(|new| !known.contains(new));
        added.for_each(|each| self.context.say(Notice::OtherExcluded(each.clone())));
    }

    /// Tells the job whether this node wants the next round.
    fn report_fitness(&mut self) {
        self.told_unfit = self.health.unfit();
        self.context.act(self.told_unfit.clone().map_or(Action::Ready, Action::StayOut));
    }

    fn take_request(&mut self, request: Request, now: Instant) {
        let context = &mut self.context;
        let signal = match request {
            Request::Stop(signal) => signal,
            Request::Forward(signal) => return context.act(Action::Forward(signal)),
            Request::Suspend => return context.act(Action::Suspend),
        };
        let (is_repeat, grace_end) =
            (context.stopped_by.is_some(), after(now, context.grace(LONG_GRACE)));
        let (_, grace_end) = *context.stopped_by.get_or_insert((signal, grace_end));
        match &mut self.phase {
            // A scheduler may send its signal twice, so only a second Ctrl-C cuts the grace short.
            Phase::InRound(round) => {
                context.is_hurried |= is_repeat && signal == Signal::SIGINT;
                round.interrupt(signal, context, now);
            }
            Phase::Leaving(deadline) | Phase::Flushing(deadline, _) => {
                context.is_hurried |= is_repeat;
                *deadline = Some(if is_repeat { now } else { grace_end.max(now + MIN_WAIT) });
            }
            Phase::Waiting | Phase::Exited => {}
        }
    }

    /// Moves on from each phase that is complete.
    fn advance(&mut self, now: Instant) {
        if let Phase::InRound(round) = &mut self.phase {
            round.note_health(self.health.unfit(), &mut self.context, now);
            if let Some(conclusion) = round.advance(&mut self.context, now) {
                self.conclude_round(conclusion);
            }
            let is_leaving = self.end.is_some() || self.context.is_leaving();
            if let Phase::InRound(round) = &self.phase
                && round.is_over(is_leaving)
            {
                self.context.act(Action::CloseRound);
                self.phase = Phase::Waiting;
                if !is_leaving {
                    if std::mem::take(&mut self.needs_check) {
                        self.health.check(&mut self.context, now);
                    }
                    self.report_fitness();
                }
            }
        }
        match self.phase {
            Phase::Waiting | Phase::Leaving(_) if self.end.is_some() => self.flush(now),
            Phase::Waiting if self.context.is_leaving() => {
                self.context.act(Action::Leave);
                // The job's own waits are bounded, so this one is cut short only on request.
                self.phase = Phase::Leaving(self.context.is_hurried.then(|| now + MIN_WAIT));
            }
            Phase::Waiting if self.told_unfit != self.health.unfit() => self.report_fitness(),
            _ => {}
        }
    }

    /// Reports how a round has ended, once its workers have.
    fn conclude_round(&mut self, Conclusion { round, node, placement, ending }: Conclusion) {
        if node == round.reporter(&ending) {
            self.publish(JobEvent::RoundEnded(ending.clone()));
            if ending.is_failure() {
                self.publish(JobEvent::RootCause(Box::new(Verdict::of_ending(
                    &ending,
                    placement.as_deref(),
                ))));
            }
        }
        let is_last = round.outcome(&ending).is_some();
        self.context.awaits_end &= is_last;
        if self.context.fault.is_some() || matches!(ending, Ending::Finished | Ending::Stopped(_)) {
            return;
        }
        if !ending.is_failure() {
            return self.context.say(Notice::RoundStops(ending));
        }
        self.needs_check = !is_last;
        if !is_last && self.end.is_none() {
            let verdict = Verdict::of_ending(&ending, placement.as_deref());
            let sequel = match ending.uses_restart() {
                true => Sequel::Restart(round.restarts + 1, round.max_restarts),
                false => Sequel::FreeRestart,
            };
            self.context.say(Notice::Verdict(Box::new(verdict), sequel));
            // A round that has failed at once has left none, and they can import during a pause.
            let has_standbys = self.context.settings.has_standbys;
            self.context.actions.extend(has_standbys.then_some(Action::StartStandbys(1)));
        }
        self.unsettled =
            Some(Unsettled { placement, ending: ending.clone(), is_saved: false, is_last });
        // Each side of a silence blames the other. On any other ending, all nodes agree.
        if !ending.is_silence() {
            self.take_settled(ending);
        }
    }

    fn publish(&mut self, event: JobEvent) {
        self.context.publish(self.last_round.as_ref(), event);
    }

    fn take_settled(&mut self, ending: Ending) {
        if let Some(unsettled) = &mut self.unsettled {
            unsettled.ending = ending;
            unsettled.save(true, &mut self.context);
        }
    }

    /// Keeps this node's own view of the last round, unless another node has kept the job's.
    fn save_unsettled(&mut self) {
        if let Some(unsettled) = self.unsettled.as_mut().filter(|round| !round.is_saved) {
            unsettled.save(false, &mut self.context);
        }
    }

    /// Says how the job has ended, and waits for the output.
    fn flush(&mut self, now: Instant) {
        let fault = self.context.fault.clone();
        if let Some(fault) = fault.clone() {
            self.publish(JobEvent::LauncherFailed(fault));
        }
        let outcome = match fault {
            // A job on one node ends with its launcher, whatever restarts are left.
            Some(fault) if !self.context.settings.is_distributed => Some(JobEnd::Error(fault)),
            _ => self.end.clone().filter(|_| self.is_reporter),
        };
        if let Some(outcome) = outcome {
            self.publish(JobEvent::Outcome(outcome));
        }
        let code = match (self.context.fault.take(), self.end.take()) {
            // Whoever has stopped the job needs no reason for its end.
            _ if self.context.stopped_by.is_some() => 1,
            (Some(fault), _) | (None, Some(JobEnd::Error(fault))) => {
                let code = fault.exit_code();
                self.context.say(Notice::Fault(fault));
                code
            }
            (None, Some(JobEnd::Failed(ending))) => self.report_failure(ending),
            (None, Some(JobEnd::Stopped(by))) => {
                self.context.say(Notice::Stopped(by));
                1
            }
            (None, Some(JobEnd::Succeeded))
                if self.last_round.is_some() || self.context.settings.is_named =>
            {
                0
            }
            // Whoever has started this node may have meant it for a run of its own.
            (None, Some(JobEnd::Succeeded)) => {
                self.context.say(Notice::Fault(Fault::NeverUsed));
                1
            }
            (None, None) => 1,
        };
        self.save_unsettled();
        self.context.act(Action::FlushOutput);
        let grace_end =
            self.context.stopped_by.map(|(_, end)| if self.context.is_hurried { now } else { end });
        self.phase = Phase::Flushing(grace_end.map(|end| end.max(now + MIN_WAIT)), code);
    }

    fn report_failure(&mut self, ending: Ending) -> u8 {
        let last = self.unsettled.as_mut().filter(|round| round.is_last);
        let verdict =
            Verdict::of_ending(&ending, last.as_ref().and_then(|r| r.placement.as_deref()));
        if let Some(round) = last {
            round.ending = ending.clone();
        }
        let (code, verdict) = (verdict.exit_code(), Box::new(verdict));
        self.context.act(Action::WriteErrorFile(verdict.clone()));
        let sequel = if ending.blame() == Blame::Fatal { Sequel::FatalEnd } else { Sequel::End };
        self.context.say(Notice::Verdict(verdict, sequel));
        code
    }

    fn exit(&mut self, code: u8, is_output_complete: bool) {
        self.context.act(Action::Exit(match self.context.stopped_by {
            Some((signal, _)) => 128 + signal as u8,
            None => code.max(u8::from(!is_output_complete)),
        }));
        self.phase = Phase::Exited;
    }
}

impl Unsettled {
    fn save(&mut self, is_settled: bool, context: &mut Context) {
        self.is_saved = true;
        if let Some(placement) = self.placement.clone() {
            let verdict = Box::new(Verdict::of_ending(&self.ending, Some(&placement)));
            context.act(Action::SaveVerdict { verdict, placement, replaces: is_settled });
        }
    }
}

impl Context {
    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn say(&mut self, notice: Notice) {
        self.act(Action::Say(notice));
    }

    fn publish(&mut self, round: Option<&RoundInfo>, event: JobEvent) {
        if self.settings.policy.reports_events {
            self.act(Action::Publish(event, round.cloned().map(Box::new)));
        }
    }

    /// Whether this node is to leave the job as soon as its workers are gone.
    fn is_leaving(&self) -> bool {
        self.stopped_by.is_some() || (self.fault.is_some() && !self.awaits_end)
    }

    fn grace(&self, default: Duration) -> Duration {
        self.settings.grace.unwrap_or(default)
    }

    /// The most that stopping the workers can take after a failure, when some get the grace twice.
    fn patience(&self) -> Duration {
        self.grace(SHORT_GRACE).saturating_mul(2).saturating_add(2 * KILL_TIMEOUT)
    }

    /// A node may check its health first.
    fn hello_timeout(&self) -> Duration {
        HELLO_TIMEOUT.saturating_add(self.settings.policy.health_timeout.unwrap_or_default())
    }

    fn lead_settings(&self) -> LeadSettings {
        let Settings { stall_after, ref policy, is_distributed, .. } = self.settings;
        LeadSettings {
            stall_after,
            hang_after: policy
                .hang_after
                .map(|time| Quiet { time, has_pattern: policy.progress.is_some() }),
            startup: policy.startup,
            hello_timeout: self.hello_timeout(),
            patience: self.patience(),
            names_hosts: is_distributed,
        }
    }
}
