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
mod inquiry;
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

use musterpoint_proto::job::message::Ending;
use musterpoint_util::after;
use nix::sys::signal::Signal;

pub(crate) use self::event::{Action, Event, Fault, JobEnd, Request, WorkerEnd};
pub(crate) use self::notice::Notice;
use self::round::{Conclusion, Round};
use crate::diagnosis::lead::LeadSettings;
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
    pub(crate) hang_after: Option<Duration>,
    /// How long to wait for the other nodes once this one's workers have succeeded.
    pub(crate) finish_timeout: Duration,
    /// Whether the job may have other nodes.
    pub(crate) is_distributed: bool,
    /// Whether someone has named the job, so that a node which shares the name means this job.
    pub(crate) is_named: bool,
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
    /// Whether this node has been in a round.
    was_member: bool,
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
    actions: VecDeque<Action>,
}

#[derive(Debug)]
struct Unsettled {
    placement: Option<Arc<Placement>>,
    /// As this node has seen it, until the coordinator says otherwise.
    ending: Ending,
    is_saved: bool,
    /// Whether no restart is left, so that the job's outcome is about this round.
    is_last: bool,
}

impl Supervisor {
    pub(crate) fn new(settings: Settings) -> Self {
        let standbys = settings.has_standbys.then_some(Action::StartStandbys);
        let (stopped_by, fault) = (None, None);
        let actions = standbys.into_iter().chain([Action::Join]).collect();
        let context = Context { settings, stopped_by, is_hurried: false, fault, actions };
        Self { phase: Phase::Waiting, context, unsettled: None, end: None, was_member: false }
    }

    pub(crate) fn handle_input(&mut self, event: Event, now: Instant) {
        // After a freeze, whatever has happened meanwhile is the result of the lease's end.
        if let Phase::InRound(round) = &mut self.phase {
            round.check_lease(&mut self.context, now);
        }
        match (event, &mut self.phase) {
            (Event::Signal(request), _) => self.take_request(request, now),
            (Event::RoundFormed(info, node), Phase::Waiting) => {
                self.save_unsettled();
                (self.unsettled, self.was_member) = (None, true);
                self.phase =
                    Phase::InRound(Box::new(Round::new(info, node, &mut self.context, now)));
            }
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
            Phase::InRound(round) => round.next_timeout(),
            Phase::Leaving(deadline) | Phase::Flushing(deadline, _) => *deadline,
            Phase::Waiting | Phase::Exited => None,
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        let is_due = self.next_timeout().is_some_and(|at| now >= at);
        match &mut self.phase {
            Phase::InRound(round) => round.handle_timeout(&mut self.context, now),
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
            if let Some(conclusion) = round.advance(&mut self.context, now) {
                self.conclude_round(conclusion);
            }
            let is_leaving = self.end.is_some() || self.context.is_leaving();
            if let Phase::InRound(round) = &self.phase
                && round.is_over(is_leaving)
            {
                self.context.act(Action::CloseRound);
                self.context.actions.extend((!is_leaving).then_some(Action::Ready));
                self.phase = Phase::Waiting;
            }
        }
        match self.phase {
            Phase::Waiting | Phase::Leaving(_) if self.end.is_some() => self.flush(now),
            Phase::Waiting if self.context.is_leaving() => {
                self.context.act(Action::Leave);
                // The job's own waits are bounded, so this one is cut short only on request.
                self.phase = Phase::Leaving(self.context.is_hurried.then(|| now + MIN_WAIT));
            }
            _ => {}
        }
    }

    /// Reports how a round has ended, once its workers have.
    fn conclude_round(&mut self, Conclusion { round, placement, ending }: Conclusion) {
        if ending == Ending::Finished {
            return;
        }
        if !ending.is_failure() {
            return self.context.say(Notice::RoundStops(ending));
        }
        let is_last = round.restarts >= round.max_restarts;
        if !is_last && self.end.is_none() {
            let verdict = Verdict::of_ending(&ending, placement.as_deref());
            let restart = Some((round.restarts + 1, round.max_restarts));
            self.context.say(Notice::Verdict { verdict: Box::new(verdict), restart });
        }
        self.unsettled =
            Some(Unsettled { placement, ending: ending.clone(), is_saved: false, is_last });
        // Each side of a silence blames the other. On any other ending, all nodes agree.
        if !ending.is_silence() {
            self.take_settled(ending);
        }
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
        let code = match (self.context.fault.take(), self.end.take()) {
            // Whoever has stopped the job needs no reason for its end.
            _ if self.context.stopped_by.is_some() => 1,
            (Some(fault), _) | (None, Some(JobEnd::Error(fault))) => {
                let code = fault.exit_code();
                self.context.say(Notice::Fault(fault));
                code
            }
            (None, Some(JobEnd::Failed(ending))) => self.report_failure(ending),
            (None, Some(JobEnd::Succeeded))
                if self.was_member || self.context.settings.is_named =>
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
        last.into_iter().for_each(|round| round.ending = ending.clone());
        let (code, verdict) = (verdict.exit_code(), Box::new(verdict));
        self.context.act(Action::WriteErrorFile(verdict.clone()));
        self.context.say(Notice::Verdict { verdict, restart: None });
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

    /// Whether this node is to leave the job as soon as its workers are gone.
    fn is_leaving(&self) -> bool {
        self.stopped_by.is_some() || self.fault.is_some()
    }

    fn grace(&self, default: Duration) -> Duration {
        self.settings.grace.unwrap_or(default)
    }

    /// The most that stopping the workers can take after a failure, when some get the grace twice.
    fn patience(&self) -> Duration {
        self.grace(SHORT_GRACE).saturating_mul(2).saturating_add(2 * KILL_TIMEOUT)
    }

    fn lead_settings(&self) -> LeadSettings {
        let Settings { stall_after, hang_after, is_distributed, .. } = self.settings;
        LeadSettings {
            stall_after,
            hang_after,
            patience: self.patience(),
            names_hosts: is_distributed,
        }
    }
}
