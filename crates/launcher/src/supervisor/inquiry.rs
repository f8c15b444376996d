//! A node's part in finding the cause of a failure: it stops its workers, and tells the round's lead
//! how each has ended.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use musterpoint_util::after;
use nix::sys::signal::SIGTERM;

use super::workers::Workers;
use super::{Action, Context, KILL_TIMEOUT, SHORT_GRACE};
use crate::diagnosis::evidence::ExitReport;
use crate::diagnosis::flight_recorder::DUMP_TIMEOUT;
use crate::diagnosis::verdict::Verdict;
use crate::message::{FromNode, Message};

/// The workers are not left running for longer than this, for a store that does not answer.
const DEPARTED_TIMEOUT: Duration = Duration::from_millis(500);
const REPORTS_IN_A_MESSAGE: usize = 256;

#[derive(Debug)]
pub(super) struct Inquiry {
    step: Step,
    /// The rank whose last lines the lead wants in any case.
    suspect: Option<usize>,
    /// Whether the lead has asked for the reports. It takes none before that.
    is_asked: bool,
    /// Whether the workers' flight recorders have yet to get their time.
    awaits_dumps: bool,
    /// How much longer the other nodes may take for that.
    others_need: Duration,
    reports: Vec<ExitReport>,
}

#[derive(Debug)]
enum Step {
    /// The workers must all have started, or those that have not would look like missing ones.
    Starting,
    Dumping(Instant),
    FindingDeparted(Instant),
    Stopping,
    Collecting,
    /// Until when the lead's verdict is awaited, and whether it has been sent the reports.
    Awaiting(Instant, bool),
}

impl Inquiry {
    pub(super) fn new(awaits_dumps: bool) -> Self {
        let others_need = if awaits_dumps { DUMP_TIMEOUT } else { Duration::ZERO };
        let (step, reports) = (Step::Starting, Vec::new());
        Self { step, suspect: None, is_asked: false, awaits_dumps, others_need, reports }
    }

    pub(super) fn note_dumps_written(&mut self) {
        if let Step::Dumping(_) = self.step {
            self.step = Step::Starting;
        }
    }

    pub(super) fn note_question(&mut self, suspect: Option<usize>) {
        (self.suspect, self.is_asked) = (suspect, true);
    }

    /// Those that have left the store may be cleaning up, with an exception yet to print.
    pub(super) fn take_departed(
        &mut self,
        departed: BTreeSet<usize>,
        workers: &mut Workers,
        context: &mut Context,
        now: Instant,
    ) {
        if let Step::FindingDeparted(_) = self.step {
            workers.stop((SIGTERM, SHORT_GRACE), departed, context, now);
            self.step = Step::Stopping;
        }
    }

    pub(super) fn take_reports(
        &mut self,
        reports: Vec<ExitReport>,
        context: &Context,
        now: Instant,
    ) {
        let deadline =
            after(now, context.patience().saturating_add(KILL_TIMEOUT + self.others_need));
        (self.step, self.reports) = (Step::Awaiting(deadline, false), reports);
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        match self.step {
            Step::Dumping(deadline)
            | Step::FindingDeparted(deadline)
            | Step::Awaiting(deadline, _) => Some(deadline),
            Step::Starting | Step::Stopping | Step::Collecting => None,
        }
    }

    /// Takes whatever step is due. Gives a verdict from this node's workers alone if the lead has
    /// given none in time.
    pub(super) fn advance(
        &mut self,
        (node, size): (usize, usize),
        workers: &mut Workers,
        context: &mut Context,
        now: Instant,
    ) -> Option<Verdict> {
        if std::mem::take(&mut self.awaits_dumps) {
            context.act(Action::AwaitDumps);
            self.step = Step::Dumping(now + DUMP_TIMEOUT);
        }
        if matches!(self.step, Step::Dumping(deadline) if now >= deadline) {
            self.note_dumps_written();
        }
        if let Step::Starting = self.step
            && (workers.have_all_started() || !workers.are_running())
        {
            context.act(Action::FindDeparted);
            self.step = Step::FindingDeparted(now + DEPARTED_TIMEOUT);
        }
        if matches!(self.step, Step::FindingDeparted(deadline) if now >= deadline) {
            self.take_departed(BTreeSet::new(), workers, context, now);
        }
        match &mut self.step {
            Step::Stopping if workers.have_ended() => {
                context.act(Action::CollectReports { suspect: self.suspect });
                self.step = Step::Collecting;
            }
            Step::Awaiting(_, is_sent @ false) if self.is_asked => {
                *is_sent = true;
                let parts = self.reports.chunks(REPORTS_IN_A_MESSAGE).map(|part| (part, false));
                for (part, is_last) in parts.chain([(&[][..], true)]) {
                    let message = FromNode::Reports { reports: part.to_vec(), is_last };
                    context.act(Action::Send(Message::FromNode(node, message)));
                }
            }
            Step::Awaiting(deadline, _) if now >= *deadline => {
                let (host, names_hosts) =
                    (&context.settings.hello.process.host, context.settings.is_distributed);
                let reports = std::mem::take(&mut self.reports);
                let mut verdict =
                    Verdict::reach(reports, None, |_| Some(host.clone()), names_hosts);
                verdict.note_silence((0..size).filter(|&other| other != node));
                return Some(verdict);
            }
            _ => {}
        }
        None
    }
}
