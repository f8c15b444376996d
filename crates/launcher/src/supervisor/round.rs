//! This node's part in one round, from its forming until the workers are gone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_proto::job::message::{
    Blame, Ending, FaultKind, MAX_REASON_LEN, NodeFault, Obstacle, RoundInfo, Unfit,
};
use musterpoint_proto::wire::Departure;
use musterpoint_util::after;
use nix::sys::signal::Signal::{self, SIGCONT, SIGTERM};

use super::inquiry::Inquiry;
use super::workers::Workers;
use super::{
    Action, Context, Event, Fault, JobEnd, JobEvent, LONG_GRACE, MIN_WAIT, Notice, SHORT_GRACE,
    STANDBY_DELAY, Settings,
};
use crate::diagnosis::blame::blame;
use crate::diagnosis::lead::{Lead, LeadAction};
use crate::diagnosis::verdict::Verdict;
use crate::message::{FromNode, Message, ToNodes, Trouble};
use crate::placement::{Layout, NodeRun, Placement};
use crate::text::{cut, printable};

#[derive(Debug)]
pub(super) struct Round {
    info: RoundInfo,
    node: usize,
    formed_at: Instant,
    placement: Option<Arc<Placement>>,
    lead: Option<Lead>,
    workers: Workers,
    inquiry: Option<Inquiry>,
    progress: Progress,
    /// Until when what the workers have left running may go on, once they have succeeded.
    leftovers_end: Option<Instant>,
    /// When to start the next round's standbys.
    standbys_at: Option<Instant>,
}

#[derive(Debug)]
enum Progress {
    /// This node has yet to show that it is healthy.
    Checking,
    /// The lead has until then to say which ranks this node has.
    Greeting(Instant),
    Working,
    /// This node's workers have succeeded, and the other nodes have until then.
    Finished(Instant),
    /// This node has done its part in ending the round.
    Closing,
    Ended(Ending),
    /// The ending has been reported.
    Concluded,
}

/// A round that has ended, and whose workers have.
pub(super) struct Conclusion {
    pub(super) round: RoundInfo,
    pub(super) node: usize,
    pub(super) placement: Option<Arc<Placement>>,
    pub(super) ending: Ending,
}

impl Round {
    pub(super) fn new(info: RoundInfo, node: usize, now: Instant) -> Self {
        Self {
            info,
            node,
            formed_at: now,
            placement: None,
            lead: None,
            workers: Workers::default(),
            inquiry: None,
            progress: Progress::Checking,
            leftovers_end: None,
            standbys_at: None,
        }
    }

    /// Begins once this node is known to be fit, or ends the round if it is not.
    pub(super) fn note_health(
        &mut self,
        unfit: Option<Unfit>,
        context: &mut Context,
        now: Instant,
    ) {
        match (&self.progress, unfit) {
            (Progress::Checking, None) => {
                context.act(Action::OpenRelay);
                // The lead's own deadline comes first, since it can name the nodes at fault.
                let patience = context.hello_timeout().saturating_mul(2);
                self.progress = Progress::Greeting(after(now, patience));
            }
            (Progress::Checking, Some(Unfit::Unhealthy(_))) => {
                self.propose(Ending::NotFormed(Obstacle::Unhealthy(self.node)), context);
            }
            _ => {}
        }
    }

    pub(super) fn handle_input(&mut self, event: Event, context: &mut Context, now: Instant) {
        match event {
            // The lease has been dropped, so that the workers' leftovers may outlast it.
            Event::LeaseRenewed(_) if self.has_succeeded() && self.leftovers_end.is_some() => {}
            Event::LeaseRenewed(lease) => self.workers.renew(lease, context),
            Event::WatchdogFired => {
                self.lapse(context, now);
                self.workers.handle_timeout(context, now);
            }
            Event::RoundEnded(ending) => self.take_ending(ending, context, now),
            // Once the workers are being stopped, a start that fails changes nothing.
            Event::Broken(fault) if self.workers.are_running() => self.give_up(fault, context, now),
            Event::RelayFailed(fault) => self.fail_for(&fault, self.own_fault(), context, now),
            Event::RelayOpened if self.node > 0 => self.say_hello(context),
            Event::RelayOpened if self.is_open() => {
                let (number, size) = (self.info.id.number, self.info.size);
                self.lead = Some(Lead::new(context.lead_settings(), number, size, now));
            }
            Event::Message(Message::ToNodes(message)) => self.take_message(message, context, now),
            Event::Message(Message::FromNode(node, message)) if let Some(lead) = &mut self.lead => {
                lead.handle_input(node, message, now);
            }
            Event::StoreStatus(status) if let Some(lead) = &mut self.lead => {
                lead.handle_store_status(*status, now);
            }
            Event::Departed(ranks) if let Some(inquiry) = &mut self.inquiry => {
                inquiry.take_departed(ranks, &mut self.workers, context, now);
            }
            Event::DumpsWritten if let Some(inquiry) = &mut self.inquiry => {
                inquiry.note_dumps_written()
            }
            Event::MayGrow if self.is_open() => context.act(Action::OfferGrowth),
            Event::Reports(reports) if let Some(inquiry) = &mut self.inquiry => {
                inquiry.take_reports(reports, context, now);
            }
            Event::Prepared if let Some(own) = &self.placement => {
                self.workers.note_prepared(own.ranks());
            }
            Event::WorkerStarted => self.note_started(&context.settings, now),
            Event::WorkerExited { rank, how } => self.workers.note_exit(rank, how, context, now),
            Event::ProcessesGone => self.workers.note_gone(context),
            _ => {}
        }
    }

    /// Stops the workers if their lease is about to end.
    pub(super) fn check_lease(&mut self, context: &mut Context, now: Instant) {
        if self.workers.has_lease_lapsed(now) {
            self.lapse(context, now);
        }
    }

    /// The launcher has been sent `signal`, and is to leave the job.
    pub(super) fn interrupt(&mut self, signal: Signal, context: &mut Context, now: Instant) {
        let (rank, process) = (self.node, context.settings.hello.process.clone());
        self.propose(Ending::Lost { rank, process, how: Departure::Left }, context);
        match self.workers.are_running() {
            true => self.stop((signal, LONG_GRACE), context, now),
            false => self.workers.interrupt(signal, context, now),
        }
    }

    /// The job is over before this node has heard that the round is.
    pub(super) fn abandon(&mut self, end: &JobEnd, context: &mut Context, now: Instant) {
        match end {
            JobEnd::Failed(ending) => self.take_ending(ending.clone(), context, now),
            JobEnd::Stopped(by) => self.take_ending(Ending::Stopped(by.clone()), context, now),
            JobEnd::Succeeded if self.leftovers_end.is_some() => {
                self.take_ending(Ending::Finished, context, now);
            }
            JobEnd::Succeeded | JobEnd::Error(_) => {
                self.close();
                self.stop((SIGTERM, SHORT_GRACE), context, now);
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let own = match self.progress {
            Progress::Greeting(deadline) | Progress::Finished(deadline) => Some(deadline),
            Progress::Working if self.inquiry.is_none() => self.workers.failure_due(),
            _ => None,
        };
        let lead = self.lead.as_ref().and_then(Lead::next_timeout);
        let inquiry = self.inquiry.as_ref().and_then(Inquiry::next_timeout);
        [own, lead, inquiry, self.leftovers_end, self.standbys_at, self.workers.next_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn handle_timeout(&mut self, context: &mut Context, now: Instant) {
        self.check_lease(context, now);
        self.workers.handle_timeout(context, now);
        if let Some(lead) = &mut self.lead {
            lead.handle_timeout(now);
        }
        if self.standbys_at.take_if(|at| now >= *at).is_some() && self.is_open() {
            // A bad host fails the next round at once, and only the one after that is without it.
            let may_exclude = context.settings.policy.excludes_nodes && self.info.size > 1;
            let has_two_left = self.info.max_restarts.saturating_sub(self.info.restarts) > 1;
            context.act(Action::StartStandbys(if may_exclude && has_two_left { 2 } else { 1 }));
        }
        match self.progress {
            Progress::Greeting(end) if now >= end => {
                self.fail_for(&Fault::NoLayout, Blame::Nobody, context, now)
            }
            Progress::Finished(end) if now >= end => {
                context.fault = Some(Fault::OthersUnfinished(context.settings.finish_timeout));
                self.close();
            }
            _ => {}
        }
    }

    /// Takes whatever step is due. Gives the round's ending, once, when its workers have ended too.
    pub(super) fn advance(&mut self, context: &mut Context, now: Instant) -> Option<Conclusion> {
        while let Some(action) = self.lead.as_mut().and_then(Lead::poll_output) {
            context.act(match action {
                LeadAction::Broadcast(message) => Action::Send(Message::ToNodes(message)),
                LeadAction::Post(status) => Action::Post(status),
                LeadAction::ReadStoreStatus => Action::ReadStoreStatus,
            });
        }
        if let (Progress::Working, None) = (&self.progress, &self.inquiry) {
            self.watch_workers(context, now);
        }
        if self.leftovers_end.take_if(|end| now >= *end || !self.workers.are_running()).is_some()
            && self.workers.are_running()
        {
            context.say(Notice::Leftovers);
            self.stop((SIGTERM, SHORT_GRACE), context, now);
        }
        self.workers.start_next(context);
        let (place, workers) = ((self.node, self.info.size), &mut self.workers);
        if let Some(verdict) =
            self.inquiry.as_mut().and_then(|i| i.advance(place, workers, context, now))
        {
            self.fail(&verdict, context, now);
        }
        let Progress::Ended(ending) = &self.progress else { return None };
        if !self.workers.have_ended() || context.is_leaving() {
            return None;
        }
        let (round, placement, ending) =
            (self.info.clone(), self.placement.clone(), ending.clone());
        self.progress = Progress::Concluded;
        if self.workers.are_stuck() {
            context.act(Action::StayOut(Unfit::Stuck));
        }
        Some(Conclusion { round, node: self.node, placement, ending })
    }

    /// Whether the supervisor may go on. Only a node that is leaving does so with processes stuck.
    pub(super) fn is_over(&self, is_leaving: bool) -> bool {
        let is_concluded = matches!(self.progress, Progress::Concluded);
        self.workers.have_ended() && (is_leaving || (is_concluded && !self.workers.are_stuck()))
    }

    fn note_started(&mut self, settings: &Settings, now: Instant) {
        self.workers.note_started();
        // A job on several nodes may also grow, which needs no restart.
        let may_go_on = settings.is_distributed || self.info.restarts < self.info.max_restarts;
        if settings.has_standbys && may_go_on && self.workers.have_all_started() {
            self.standbys_at = Some(now + STANDBY_DELAY);
        }
    }

    fn watch_workers(&mut self, context: &mut Context, now: Instant) {
        let is_nobody_left = self.info.size == 1 && self.workers.have_all_exited();
        if self.workers.failure_due().is_some_and(|due| now >= due || is_nobody_left) {
            let has_timed_out = self.workers.has_timed_out;
            self.tell_lead(FromNode::Failed { has_timed_out }, context);
            self.inquiry = Some(Inquiry::new(has_timed_out));
        } else if self.workers.have_succeeded() {
            self.tell_lead(FromNode::Finished, context);
            self.finish(context, now);
        }
    }

    fn finish(&mut self, context: &mut Context, now: Instant) {
        context.act(Action::Propose(Ending::Finished));
        self.progress = Progress::Finished(after(now, context.settings.finish_timeout));
        if context.settings.awaits_leftovers {
            // It harms nobody, and has the driver say when they are gone.
            context.act(Action::Stop { signal: SIGCONT, except: BTreeSet::new() });
            self.leftovers_end = Some(after(now, context.grace(LONG_GRACE).max(MIN_WAIT)));
        } else {
            self.stop((SIGTERM, SHORT_GRACE), context, now);
        }
    }

    fn take_message(&mut self, message: ToNodes, context: &mut Context, now: Instant) {
        match (message, &self.progress) {
            (ToNodes::AskHello, Progress::Greeting(_)) => self.say_hello(context),
            (ToNodes::Layout(runs), Progress::Greeting(_)) => self.take_layout(&runs, context),
            (ToNodes::Stalled(report), _) => context.say(Notice::Stalled(report)),
            (ToNodes::Hung(quiet, stacks), _) => {
                let text = Vec::from_iter(stacks.lines().map(printable)).join("\n");
                context
                    .actions
                    .extend(self.placement.clone().map(|own| Action::SaveStacks(text, own)));
                context.say(Notice::Hung(quiet, stacks));
            }
            // A worker that has succeeded may yet be the culprit.
            (
                ToNodes::AskReports { suspect, awaits_dumps },
                Progress::Working | Progress::Finished(_),
            ) => {
                self.inquiry
                    .get_or_insert_with(|| Inquiry::new(awaits_dumps))
                    .note_question(suspect);
            }
            (ToNodes::Verdict { node, verdict }, _) if node == self.node => {
                self.fail(&verdict, context, now);
            }
            (ToNodes::Trouble(trouble), _) if self.node == 0 && self.is_open() => match trouble {
                // Another round would run out of descriptors too.
                Trouble::OpenFileLimit(_) => self.give_up(Fault::Trouble(trouble), context, now),
                Trouble::NoHello(_) => {
                    self.fail_for(&Fault::Trouble(trouble), Blame::Nobody, context, now)
                }
            },
            _ => {}
        }
    }

    fn take_layout(&mut self, runs: &[NodeRun], context: &mut Context) {
        let workers = usize::from(context.settings.hello.workers);
        let fits = |layout: &Layout| layout.ranks_of(self.node).len() == workers;
        let Some(layout) = Layout::new(runs, self.info.size).filter(fits) else { return };
        let own = Arc::new(Placement { round: self.info.clone(), node: self.node, layout });
        if context.settings.is_distributed {
            context.say(Notice::RoundBegins(Arc::clone(&own)));
        }
        if self.node == 0 {
            context.publish(Some(&self.info), JobEvent::RoundStarted { ranks: own.layout.size() });
        }
        context.act(Action::Prepare(Arc::clone(&own)));
        (self.placement, self.progress) = (Some(own), Progress::Working);
    }

    fn take_ending(&mut self, ending: Ending, context: &mut Context, now: Instant) {
        if matches!(self.progress, Progress::Ended(_) | Progress::Concluded) {
            return;
        }
        let is_orderly = ending.is_ordered()
            || matches!(ending, Ending::Grown | Ending::Lost { how: Departure::Left, .. });
        let spares_leftovers = ending == Ending::Finished && self.leftovers_end.is_some();
        self.close();
        self.progress = Progress::Ended(ending);
        if spares_leftovers {
            // No round follows a success, so they need no lease.
            return self.workers.drop_lease(context);
        }
        self.stop((SIGTERM, if is_orderly { LONG_GRACE } else { SHORT_GRACE }), context, now);
    }

    /// The lease has not been renewed, so whatever the workers do from now on counts for nothing.
    fn lapse(&mut self, context: &mut Context, now: Instant) {
        if self.workers.are_running() {
            context.act(Action::Lapse);
            context.say(Notice::LeaseLapsed);
            self.close();
            self.stop((SIGTERM, SHORT_GRACE), context, now);
        }
    }

    fn fail(&mut self, verdict: &Verdict, context: &mut Context, now: Instant) {
        let (Settings { policy, hello, .. }, age) = (&context.settings, now - self.formed_at);
        let blame =
            self.placement.as_ref().map_or(Blame::Nobody, |own| blame(verdict, own, policy, age));
        self.propose(verdict.to_ending(self.node, hello.process.clone(), blame), context);
        self.stop((SIGTERM, SHORT_GRACE), context, now);
    }

    /// This node cannot run the job, and leaves it once the round has ended.
    fn give_up(&mut self, fault: Fault, context: &mut Context, now: Instant) {
        self.fail_for(&fault, self.own_fault(), context, now);
        (context.fault, context.awaits_end) = (Some(fault), true);
    }

    /// For a failure of this launcher to begin the round.
    fn own_fault(&self) -> Blame {
        let is_new = self.info.faults.newcomers.contains(self.node);
        Blame::Node(self.node, if is_new { NodeFault::Newcomer } else { NodeFault::Unspecified })
    }

    fn fail_for(&mut self, fault: &Fault, blame: Blame, context: &mut Context, now: Instant) {
        let process = context.settings.hello.process.clone();
        let reason = cut(&format!("{fault} on host {}", process.host), MAX_REASON_LEN);
        let data = Default::default();
        self.propose(
            Ending::Failed { rank: self.node, process, reason, data, kind: FaultKind::Node, blame },
            context,
        );
        self.stop((SIGTERM, SHORT_GRACE), context, now);
    }

    fn propose(&mut self, ending: Ending, context: &mut Context) {
        if self.is_open() {
            context.act(Action::Propose(ending));
            self.close();
        }
    }

    fn has_succeeded(&self) -> bool {
        matches!(self.progress, Progress::Ended(Ending::Finished))
    }

    /// Whether nothing is known that ends the round.
    fn is_open(&self) -> bool {
        !matches!(self.progress, Progress::Closing | Progress::Ended(_) | Progress::Concluded)
    }

    fn close(&mut self) {
        if self.is_open() {
            (self.progress, self.lead, self.inquiry) = (Progress::Closing, None, None);
        }
    }

    fn stop(&mut self, how: (Signal, Duration), context: &mut Context, now: Instant) {
        self.workers.stop(how, BTreeSet::new(), context, now);
    }

    fn say_hello(&self, context: &mut Context) {
        self.tell_lead(FromNode::Hello(context.settings.hello.clone()), context);
    }

    fn tell_lead(&self, message: FromNode, context: &mut Context) {
        context.act(Action::Send(Message::FromNode(self.node, message)));
    }
}
