//! Drives the supervisor with real processes, pipes, connections and tokio's clock. It decides nothing.
//!
//! Whatever may block, such as a disk or the start of a program, is done on another thread.

mod coordinator_relay;
mod event_hook;
mod health_check;
mod round_relay;
mod starter;

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::future::{LocalBoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use musterpoint_proto::relay::message::WorkerStatus;
use musterpoint_proto::status::JobState;
use musterpoint_rendezvous::ErrorKind;
use musterpoint_rendezvous::internal::{NodeHandle, NodeUpdate, last_ending, stopped_by};
use musterpoint_util::Timer;
use nix::sys::signal::SIGINT;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tracing::Span;

use self::coordinator_relay::CoordinatorRelay;
use self::event_hook::EventHook;
use self::health_check::HealthCheck;
use self::round_relay::RoundRelay;
use self::starter::{Starter, Step};
use super::{
    Action, Event, Fault, JobEnd, MIN_WAIT, Notice, Request, Sequel, Supervisor, WorkerEnd,
};
use crate::diagnosis::collect::{last_words, read_files};
use crate::diagnosis::evidence::Exit;
use crate::diagnosis::flight_recorder::{DUMP_POLL_INTERVAL, FlightRecorder};
use crate::diagnosis::symptom::Symptom;
use crate::inbox::{Inbox, Letter};
use crate::output::logs::{self, Logs};
use crate::output::{Output, PREFIX, Patterns};
use crate::process::signals::Signals;
use crate::process::table::{WorkerTable, Workers};
use crate::process::{Change, Processes, SWEEP_INTERVAL, environment};
use crate::{Launch, LauncherEnd, Source};

/// A round goes on without a step on its files that takes longer, as on a disk that is stuck. One
/// that is only busy must not cost the verdict a recorded exception.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);

type Answers<'a> = FuturesUnordered<LocalBoxFuture<'a, Event>>;

pub(crate) struct Driver<'a> {
    launch: &'a Launch,
    supervisor: Supervisor,
    /// What has happened, in its order, and has yet to be passed on.
    events: VecDeque<Event>,
    /// The answers to actions that take time.
    answers: Answers<'a>,
    signals: Signals,
    job: Option<NodeHandle>,
    round: Option<RoundRelay<'a>>,
    posted: watch::Sender<Option<WorkerStatus>>,
    starter: Starter<'a>,
    health_check: HealthCheck<'a>,
    event_hook: Option<EventHook>,
    inbox: Inbox,
    /// For the dumps of the current round.
    recorder: Option<FlightRecorder>,
    processes: Processes,
    output: Output,
    logs: Logs,
    span: Span,
}

impl<'a> Driver<'a> {
    pub(crate) fn new(launch: &'a Launch, inbox: Inbox) -> io::Result<Self> {
        Ok(Self {
            launch,
            supervisor: Supervisor::new(launch.settings(), Instant::now()),
            events: VecDeque::new(),
            answers: Answers::new(),
            // First, so that a signal can end a wait for the log folder's disk.
            logs: Logs::open(launch)?,
            signals: Signals::catch(&launch.stop_signals)?,
            job: None,
            round: None,
            posted: watch::Sender::default(),
            starter: Starter::new(launch),
            health_check: HealthCheck::idle(),
            event_hook: None,
            inbox,
            recorder: None,
            processes: Processes::new()?,
            output: Output::start(Patterns::new(&launch.policy).map_err(io::Error::other)?)?,
            span: Span::none(),
        })
    }

    /// Gives the exit code.
    pub(crate) async fn run(mut self) -> io::Result<u8> {
        let (mut child_changed, mut timer) = (signal(SignalKind::child())?, Timer::default());
        let mut coordinator_relay = std::pin::pin!(self.follow_coordinator());
        let start_hook = |script| EventHook::start(script, self.processes.helpers.clone());
        self.event_hook = self.launch.on_event.clone().map(start_hook);
        let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
        sweeps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if let ControlFlow::Break(code) = self.settle().await {
                return Ok(code);
            }
            let deadline = self.supervisor.next_timeout();
            // Signals come first: a scheduler signals the workers too, and their end is then no failure.
            tokio::select! {
                biased;
                request = poll_fn(|cx| self.signals.poll_next(cx)) => self.events.push_back(Event::Signal(request)),
                Some(update) = OptionFuture::from(self.job.as_mut().map(NodeHandle::next)) => self.take_update(update),
                () = poll_fn(|cx| timer.poll_at(cx, deadline)) => self.supervisor.handle_timeout(Instant::now()),
                step = self.starter.next() => self.take_step(step).await,
                _ = child_changed.recv() => self.reap().await,
                _ = sweeps.tick(), if self.processes.is_stopping() => self.reap().await,
                Some(event) = self.answers.next() => self.events.push_back(event),
                Some(event) = OptionFuture::from(self.round.as_mut().map(RoundRelay::next)) => self.events.push_back(event),
                result = &mut self.health_check.result => self.events.push_back(Event::HealthChecked(result)),
                () = self.output.patterns.may_grow.notified() => self.events.push_back(Event::MayGrow),
                letter = self.inbox.next() => match letter {
                    Letter::LostPeers(report) => self.processes.table.lock().note_lost_peers(report),
                    Letter::Expired(timer) => self.processes.expire(timer),
                },
                never = &mut coordinator_relay => match never {},
            }
        }
    }

    /// Passes events and actions on until there are no more.
    async fn settle(&mut self) -> ControlFlow<u8> {
        loop {
            while let Some(action) = self.supervisor.poll_output() {
                self.carry_out(action).await?;
            }
            let Some(event) = self.events.pop_front() else { return ControlFlow::Continue(()) };
            self.supervisor.handle_input(event, Instant::now());
        }
    }

    /// It waits only for other tasks of this process to take a turn.
    async fn carry_out(&mut self, action: Action) -> ControlFlow<u8> {
        match (action, &self.job, &mut self.round) {
            (Action::StartStandbys(rounds), ..) => {
                self.starter.start_standbys(rounds, &self.logs, &self.processes)
            }
            (Action::Join, ..) => match self.launch.join() {
                Ok(job) => {
                    self.launch
                        .source
                        .send_modify(|source| source.own_coordinator = job.own_coordinator());
                    self.job = Some(job);
                }
                Err(error) => self.events.push_back(Event::JobOver(job_end(Err(error)))),
            },
            (Action::Propose(ending), Some(job), _) => {
                job.propose(ending);
                // The other nodes should hear of the cause before their workers miss ours.
                tokio::task::yield_now().await;
            }
            (Action::Lapse, Some(job), _) => job.lapse(),
            (Action::Ready, Some(job), _) => job.ready(),
            (Action::StayOut(why), Some(job), _) => job.stay_out(why),
            (Action::OfferGrowth, Some(job), _) => job.offer_growth(),
            (Action::Leave, Some(job), _) => job.leave(),

            (Action::CheckHealth, ..) if let Some((script, _)) = &self.launch.health_check => {
                self.health_check = HealthCheck::start(script, self.processes.helpers.clone());
            }
            (Action::KillHealthCheck, ..) => self.health_check.kill(),

            (Action::OpenRelay, _, Some(round)) => round.open(self.launch),
            (Action::Send(message), _, Some(round)) => round.send(&message),
            (Action::Post(status), _, Some(round)) => {
                round.post(status.clone());
                self.posted.send_replace(Some(status));
            }
            (Action::ReadStoreStatus, _, Some(round)) => self.events.extend(round.store_status()),
            (Action::FindDeparted, _, Some(round)) => round.find_departed(),
            (Action::CollectReports { suspect }, _, Some(round)) => {
                let (view, table) = (round.take_view(), self.processes.table.clone());
                // A process that is stuck holds its pipes open.
                self.output.drain().await;
                self.read_inbox();
                let files = on_disk(read_files(&table.lock(), self.recorder.clone()));
                self.answer(async move {
                    let files = files.await.unwrap_or_default();
                    Event::Reports(view.reports(&table.lock(), files, suspect))
                });
            }
            (Action::AwaitDumps, ..) => {
                let table = self.processes.table.clone();
                let written = self.recorder.clone().map(|recorder| dumps_written(recorder, table));
                self.answer(OptionFuture::from(written).map(|_| Event::DumpsWritten));
            }
            (Action::CloseRound, ..) => self.close_round().await,

            (Action::Prepare(placement), _, Some(round)) => {
                let (prepare, has_room) = (self.logs.prepare(&placement), self.output.has_room());
                self.recorder = FlightRecorder::from_env();
                self.starter.begin_round(placement, round.store.clone());
                self.answer(async move {
                    has_room.await;
                    on_disk(prepare).await;
                    Event::Prepared
                });
            }
            (Action::StartWorker { rank, not_after }, ..) => {
                self.starter.start(rank, not_after, &self.logs);
            }
            (Action::ArmWatchdog { stop_at, kill_at }, ..) => {
                self.processes.watchdog.arm(stop_at, kill_at);
                self.check_watchdog();
            }
            (Action::DisarmWatchdog, ..) => self.processes.watchdog.disarm(),
            (Action::Stop { signal, except }, ..) => {
                tracing::debug!(parent: &self.span, %signal, "stopping the workers");
                self.processes.stop(signal, &except);
                self.reap().await;
            }
            (Action::Forward(signal), ..) => self.processes.forward(signal),
            (Action::Suspend, ..) => self.processes.suspend(),

            (Action::Say(notice), ..) => self.say(&notice),
            (Action::Publish(event, round), ..) => {
                if let Some(hook) = &self.event_hook {
                    let (job, own) = (&self.launch.name, self.launch.settings().hello.process);
                    hook.send(event.to_json(job, round.as_deref(), &own, SystemTime::now()));
                }
            }
            (Action::SaveVerdict { verdict, placement, replaces }, ..) => {
                if let Some(path) = self.logs.verdict_file(&placement) {
                    let json = verdict.to_json(placement.round.id.number);
                    self.output
                        .with_files(move || logs::save(&path, &format!("{json:#}"), replaces));
                }
            }
            (Action::SaveStacks(text, placement), ..) => {
                if let Some(path) = self.logs.stacks_file(&placement) {
                    self.output.with_files(move || logs::save(&path, &text, false));
                }
            }
            (Action::WriteErrorFile(verdict), ..) => {
                if let Some(path) =
                    std::env::var_os(environment::ERROR_FILE).filter(|p| !p.is_empty())
                {
                    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                    let json = verdict.to_error_file(now.as_secs());
                    self.output
                        .with_files(move || logs::write(path.as_ref(), &format!("{json:#}")));
                }
            }
            (Action::FlushOutput, ..) => {
                let (hook, flush) =
                    (self.event_hook.take().map(EventHook::finish), self.output.flush());
                self.answer(async {
                    OptionFuture::from(hook).await;
                    Event::OutputWritten { is_complete: flush.await }
                });
            }
            (Action::AbandonOutput, ..) => self.output.abandon(MIN_WAIT).await,
            (Action::Exit(code), ..) => {
                let state = if code == 0 { JobState::Succeeded } else { JobState::Failed };
                let text = format!("the launcher has exited with code {code}");
                self.show_end(state, text);
                return ControlFlow::Break(code);
            }
            // The job or the round that it is for has ended.
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn say(&self, notice: &Notice) {
        match notice {
            Notice::Fault(fault) => self.output.say_error(&fault.to_string()),
            _ => self.output.say(PREFIX, &notice.to_string()),
        }
        match notice {
            Notice::Stopped(_) => self.show_end(JobState::Stopped, notice.to_string()),
            Notice::Fault(_) | Notice::Verdict(_, Sequel::End | Sequel::FatalEnd) => {
                self.show_end(JobState::Failed, notice.to_string());
            }
            _ => {}
        }
    }

    /// For the page, unless that has a better account already.
    fn show_end(&self, state: JobState, text: String) {
        let end = LauncherEnd { job: self.launch.job_name().into(), state, text };
        self.launch.source.send_if_modified(|source| {
            source.end.get_or_insert(end);
            false
        });
    }

    fn answer(&mut self, answer: impl Future<Output = Event> + 'a) {
        self.answers.push(answer.boxed_local());
    }

    fn take_update(&mut self, update: NodeUpdate) {
        let event = match update {
            NodeUpdate::Connected { endpoint, hosted, socket } => {
                socket.iter().for_each(|socket| {
                    self.processes.watchdog.socket_keeper().hold_open(socket.as_fd())
                });
                self.launch
                    .source
                    .send_modify(|own| (own.endpoint, own.hosted) = (Some(endpoint), hosted));
                return;
            }
            NodeUpdate::Progress(roster) => return self.output.say(PREFIX, &roster.to_string()),
            NodeUpdate::Round { info, rank, store, hosted } => {
                self.span = tracing::debug_span!("round", number = info.id.number);
                if let (false, Some(store)) = (self.launch.is_distributed(), hosted.upgrade()) {
                    let Source { endpoint, hosted, .. } = (&store).into();
                    self.launch
                        .source
                        .send_modify(|own| (own.endpoint, own.hosted) = (endpoint, hosted));
                }
                let Processes { table, spawner, .. } = &self.processes;
                table.reset(Some((info.id.number, rank)));
                self.posted.send_replace(None);
                self.round =
                    Some(RoundRelay::new((store, hosted), rank, table.clone(), spawner.clone()));
                Event::RoundFormed(info, rank)
            }
            NodeUpdate::Lease(lease) => Event::LeaseRenewed(lease),
            NodeUpdate::Ended(ending) => Event::RoundEnded(ending),
            NodeUpdate::Settled(ending) => Event::Settled(ending),
            NodeUpdate::Excluded(why) => Event::Excluded(why),
            NodeUpdate::Drained(by) => Event::Drained(by),
            NodeUpdate::Report => Event::Report,
            NodeUpdate::Pause(time) => Event::Pause(time),
            NodeUpdate::Over(outcome) => {
                self.job = None;
                Event::JobOver(job_end(outcome))
            }
        };
        self.events.push_back(event);
    }

    async fn take_step(&mut self, step: Step) {
        let (processes, output) = (&mut self.processes, &mut self.output);
        self.events.extend(self.span.in_scope(|| self.starter.take(step, processes, output)));
        // Its children may have changed while they could not be told apart from the new one.
        self.reap().await;
    }

    async fn reap(&mut self) {
        let changes = self.processes.reap(self.starter.is_starting());
        self.check_watchdog();
        let has_failed =
            |change: &Change| matches!(change, Change::Exited { exit, .. } if !exit.is_success());
        if !self.processes.is_stopping() && changes.iter().any(has_failed) {
            // Their last words are in their pipes, and the readers get a turn after the runtime's next poll.
            for _ in 0..2 {
                tokio::task::yield_now().await;
            }
            self.read_inbox();
        }
        self.events.extend(changes.into_iter().map(|change| match change {
            Change::Exited { rank, exit } => Event::WorkerExited {
                rank,
                how: worker_end(&mut self.processes.table.lock(), rank, exit),
            },
            Change::Interrupted => Event::Signal(Request::Stop(SIGINT)),
            Change::Suspended => Event::Signal(Request::Suspend),
        }));
        if self.processes.sweep(self.starter.is_starting()) {
            self.output.drain().await;
            self.events.push_back(Event::ProcessesGone);
        }
    }

    /// Takes what workers have said just before their end.
    fn read_inbox(&self) {
        let unread = self.inbox.unread(self.launch.workers);
        unread.for_each(|report| self.processes.table.lock().note_lost_peers(report));
    }

    fn check_watchdog(&mut self) {
        self.events.extend(self.processes.watchdog.has_fired().then_some(Event::WatchdogFired));
    }

    async fn close_round(&mut self) {
        (self.round, self.span) = (None, Span::none());
        self.answers.clear();
        self.inbox.forget_timers();
        self.processes.table.reset(None);
        self.output.drain().await;
        self.logs.clean_up().into_iter().for_each(|work| self.output.with_files(work));
    }

    /// A job on this node alone has its status in each round's store.
    fn follow_coordinator(&self) -> impl Future<Output = std::convert::Infallible> + use<'a> {
        let relay = self.launch.is_distributed().then(|| CoordinatorRelay {
            launch: self.launch,
            table: self.processes.table.clone(),
            spawner: self.processes.spawner.clone(),
            posted: self.posted.subscribe(),
        });
        async move {
            OptionFuture::from(relay.map(CoordinatorRelay::run)).await;
            pending().await
        }
    }
}

fn worker_end(workers: &mut Workers, rank: usize, exit: Exit) -> WorkerEnd {
    if exit.is_success() {
        return WorkerEnd::Succeeded;
    }
    let Some(worker) = workers.with_rank(rank) else { return WorkerEnd::Failed };
    let (words, _) = last_words(worker, None);
    let raised_at = worker.transcript.stderr_written_at().filter(|_| words.has_fresh_exception());
    match words.symptom {
        symptom if symptom.is_from_program() => {
            raised_at.map_or(WorkerEnd::Failed, WorkerEnd::Raised)
        }
        Symptom::Hardware => WorkerEnd::Failed,
        _ if words.is_collective_timeout() => WorkerEnd::TimedOut,
        _ => WorkerEnd::Complained,
    }
}

/// Ends once every worker that is running has a dump, and none of those is growing.
async fn dumps_written(recorder: FlightRecorder, table: WorkerTable) {
    let mut last = None;
    loop {
        let running =
            Vec::from_iter(table.lock().all.iter().filter(|w| w.exit.is_none()).map(|w| w.rank));
        let recorder = recorder.clone();
        let look =
            move || running.iter().map(|&rank| recorder.dump_of(rank)).collect::<Option<Vec<_>>>();
        match on_disk(look).await {
            // The disk is stuck, and each further look would leave another thread behind.
            None => return pending().await,
            Some(Some(dumps)) if dumps.is_empty() || last.as_ref() == Some(&dumps) => return,
            Some(dumps) => last = dumps,
        }
        tokio::time::sleep(DUMP_POLL_INTERVAL).await;
    }
}

fn job_end(outcome: Result<(), musterpoint_rendezvous::Error>) -> JobEnd {
    let Err(error) = outcome else { return JobEnd::Succeeded };
    if let Some(by) = stopped_by(&error) {
        return JobEnd::Stopped(by.clone());
    }
    match (last_ending(&error), error.kind()) {
        (Some(ending), _) => JobEnd::Failed(ending.clone()),
        (None, ErrorKind::InvalidInput) => JobEnd::Error(Fault::Usage(Arc::new(error))),
        (None, _) => JobEnd::Error(Fault::Error(Arc::new(error))),
    }
}

/// Runs `work` on a thread of its own, which is left behind if it takes too long.
async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().name("disk".into()).spawn(move || _ = done.send(work())).ok()?;
    musterpoint_util::timeout(DISK_TIMEOUT, result).await.ok()?.ok()
}
