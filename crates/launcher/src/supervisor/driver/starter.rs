//! Starts workers: as forks of a process with preloaded modules, or the ordinary way.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, ready};
use musterpoint_socket::Endpoint;
use musterpoint_util::timeout;
use nix::unistd::Pid;

use crate::Launch;
use crate::output::logs::Logs;
use crate::output::{Output, PREFIX, Route, Transcript};
use crate::placement::Placement;
use crate::preload::{Forked, Imported, Preloader, Readiness};
use crate::process::spawn::{self, Input};
use crate::process::{Processes, environment};
use crate::supervisor::{Event, Fault};
use crate::text::printable;

pub(super) struct Starter<'a> {
    launch: &'a Launch,
    preloader: Option<Rc<Preloader>>,
    /// The round, and where its store is.
    round: Option<(Arc<Placement>, Endpoint)>,
    step: Option<LocalBoxFuture<'a, Step>>,
}

/// A step that is complete.
pub(super) enum Step {
    Failed(Fault),
    Preloaded,
    Unsupported,
    HelperStarted(Preloader, Pid),
    Imported(Preloader, Imported),
    Forked(Box<Start>, io::Result<Forked>),
    Spawned(Box<Worker>, io::Result<Pid>),
}

/// A worker that is yet to be started.
pub(super) struct Start {
    command: Command,
    /// Its stdin, stdout and stderr.
    streams: [OwnedFd; 3],
    not_after: Instant,
    worker: Box<Worker>,
}

/// What the launcher keeps of it.
pub(super) struct Worker {
    rank: usize,
    input: Input,
    pipes: [(Option<OwnedFd>, Route); 2],
    error_file: PathBuf,
}

impl<'a> Starter<'a> {
    pub(super) fn new(launch: &'a Launch) -> Self {
        Self { launch, preloader: None, round: None, step: None }
    }

    pub(super) fn is_starting(&self) -> bool {
        self.step.is_some()
    }

    pub(super) fn preload(&mut self, processes: &Processes) {
        if self.launch.preload.is_empty() {
            return self.begin(ready(Step::Preloaded));
        }
        if cfg!(not(target_os = "linux")) {
            return self.begin(ready(Step::Unsupported));
        }
        let (launch, spawner) = (self.launch, processes.spawner.clone());
        self.begin(async move {
            match Preloader::start(launch, &spawner).await {
                Ok((preloader, pid)) => Step::HelperStarted(preloader, pid),
                Err(fault) => Step::Failed(fault),
            }
        });
    }

    pub(super) fn begin_round(&mut self, placement: Arc<Placement>, store: Endpoint) {
        self.round = Some((placement, store));
    }

    pub(super) fn start(
        &mut self,
        rank: usize,
        not_after: Instant,
        logs: &mut Logs,
        processes: &Processes,
    ) {
        match (self.describe(rank, not_after, logs), self.preloader.clone()) {
            (Err(error), _) => self.begin(ready(Step::Failed(self.explain(error)))),
            (Ok(start), None) => self.spawn(*start, processes),
            (Ok(start), Some(preloader)) => self.begin(async move {
                let forked =
                    preloader.fork(&start.command, start.worker.input, &start.streams).await;
                Step::Forked(start, forked)
            }),
        }
    }

    /// Waits for the step that is under way. Cancel safe.
    pub(super) async fn next(&mut self) -> Step {
        let Some(step) = &mut self.step else { return pending().await };
        let done = step.await;
        self.step = None;
        done
    }

    /// Takes the next step, or gives the event that the supervisor waits for.
    pub(super) fn take(
        &mut self,
        step: Step,
        processes: &mut Processes,
        output: &mut Output,
    ) -> Option<Event> {
        let added = match step {
            Step::Failed(fault) => return Some(Event::Broken(fault)),
            Step::Preloaded => return Some(Event::Preloaded),
            Step::Unsupported => {
                self.start_cold("--preload needs Linux", processes, output);
                return Some(Event::Preloaded);
            }
            Step::HelperStarted(preloader, pid) => {
                processes.add_helper(pid);
                self.begin(import(preloader, self.launch));
                return None;
            }
            Step::Imported(preloader, imported) => {
                return Some(self.take_imports(preloader, imported, processes, output));
            }
            Step::Forked(start, Ok(forked)) => {
                processes.watchdog.sender().register(forked.pid);
                let added = add(*start.worker, forked.pid, processes, output);
                // Otherwise it exits, since the watchdog may have acted before it knew of this one.
                if Instant::now() < start.not_after {
                    forked.release();
                }
                added
            }
            Step::Forked(start, Err(error)) => {
                let why = "the process with the preloaded modules has died, or cannot fork";
                self.start_cold(&format!("{why} ({})", error.kind()), processes, output);
                self.spawn(*start, processes);
                return None;
            }
            Step::Spawned(worker, pid) => pid.and_then(|pid| add(*worker, pid, processes, output)),
        };
        Some(
            added
                .map_or_else(|error| Event::Broken(self.explain(error)), |()| Event::WorkerStarted),
        )
    }

    fn take_imports(
        &mut self,
        preloader: Preloader,
        Imported { output: printed, readiness }: Imported,
        processes: &mut Processes,
        output: &Output,
    ) -> Event {
        if !printed.is_empty() {
            output.say(PREFIX, &printed);
        }
        match readiness {
            Readiness::Ready => self.preloader = Some(Rc::new(preloader)),
            Readiness::Unfit(why) => self.start_cold(&printable(&why), processes, output),
            Readiness::Failed => return Event::Broken(import_fault(self.launch, "has failed")),
        }
        Event::Preloaded
    }

    fn start_cold(&mut self, why: &str, processes: &mut Processes, output: &Output) {
        self.preloader = None;
        processes.end_helper();
        output.say(PREFIX, &format!("{why}; workers start the ordinary way"));
    }

    fn describe(&self, rank: usize, not_after: Instant, logs: &mut Logs) -> io::Result<Box<Start>> {
        let (placement, store) = self.round.as_ref().expect("a round is prepared before it starts");
        let local_rank = rank - placement.ranks().start;
        let (mut command, streams) =
            (Command::new(&self.launch.program), logs.streams(placement, local_rank));
        environment::apply(&mut command, self.launch, (placement, store), local_rank)?;
        command.env(environment::ERROR_FILE, &streams.error_file);
        let (stdin, stdout, stderr) =
            (streams.input.open()?, streams.stdout.open()?, streams.stderr.open()?);
        let pipes = [(stdout.1, streams.stdout), (stderr.1, streams.stderr)];
        let worker =
            Box::new(Worker { rank, input: streams.input, pipes, error_file: streams.error_file });
        Ok(Box::new(Start { command, streams: [stdin, stdout.0, stderr.0], not_after, worker }))
    }

    fn spawn(&mut self, start: Start, processes: &Processes) {
        let Start { mut command, streams: [stdin, stdout, stderr], not_after, worker } = start;
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        let spawning = processes.spawner.spawn(command, worker.input, Some(not_after));
        self.begin(spawning.map(|pid| Step::Spawned(worker, pid)));
    }

    fn begin(&mut self, step: impl Future<Output = Step> + 'a) {
        self.step = Some(step.boxed_local());
    }

    fn explain(&self, error: io::Error) -> Fault {
        Fault::Error(Arc::new(spawn::explain(error, self.launch)))
    }
}

fn add(worker: Worker, pid: Pid, processes: &mut Processes, output: &mut Output) -> io::Result<()> {
    let (Worker { rank, input, pipes, error_file }, transcript) =
        (worker, Arc::<Transcript>::default());
    tracing::debug!(rank, %pid, "started a worker");
    processes.add(rank, pid, input);
    processes.table.lock().add(rank, pid, Arc::clone(&transcript), error_file);
    let mut pipes = pipes.into_iter().filter_map(|(pipe, route)| Some((pipe?, route)));
    pipes.try_for_each(|(pipe, route)| output.forward(pipe, route, &transcript))
}

async fn import(mut preloader: Preloader, launch: &Launch) -> Step {
    match timeout(launch.hang_after.unwrap_or(Duration::MAX), preloader.imported()).await {
        Ok(imported) => Step::Imported(preloader, imported),
        Err(_) => Step::Failed(import_fault(launch, "hangs")),
    }
}

fn import_fault(launch: &Launch, what: &str) -> Fault {
    let message = format!("importing {} {what}", launch.preload.join(", "));
    Fault::Error(Arc::new(io::Error::other(message)))
}
