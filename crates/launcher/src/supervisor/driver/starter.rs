//! Starts workers: from their standbys where there are any, or the ordinary way.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use futures::future::{LocalBoxFuture, ready};
use futures::stream::{FuturesOrdered, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use musterpoint_socket::Endpoint;
use nix::unistd::Pid;

use crate::Launch;
use crate::output::logs::{Logs, Streams};
use crate::output::{Output, PREFIX, Transcript};
use crate::placement::Placement;
use crate::preload::{self, Control};
use crate::process::spawn::{self, Input};
use crate::process::{Processes, environment};
use crate::supervisor::{Event, Fault};
use crate::text::printable;

/// Our ends of a process's stdout and stderr, where those are pipes.
type Pipes = [Option<OwnedFd>; 2];

pub(super) struct Starter<'a> {
    launch: &'a Launch,
    /// The round, and where its store is.
    round: Option<(Arc<Placement>, Endpoint)>,
    /// In order, so that a worker finds the standby that was asked for before it.
    steps: FuturesOrdered<LocalBoxFuture<'a, Step>>,
    /// By local rank, the oldest first.
    standbys: HashMap<usize, VecDeque<Standby>>,
    notes: FuturesUnordered<LocalBoxFuture<'a, Option<String>>>,
    said: HashSet<String>,
}

/// A step that is complete.
pub(super) enum Step {
    StandbyStarted(usize, io::Result<Standby>),
    Note(String),
    WorkerDue(Box<Worker>),
    Spawned(Box<Worker>, io::Result<(Pid, Pipes)>),
}

pub(super) struct Standby {
    pid: Pid,
    control: Control,
    input: Input,
    pipes: Pipes,
}

/// A worker that is yet to be started.
pub(super) struct Worker {
    rank: usize,
    local_rank: usize,
    variables: Vec<(&'static str, OsString)>,
    streams: Streams,
    error_file: PathBuf,
    not_after: Instant,
}

impl<'a> Starter<'a> {
    pub(super) fn new(launch: &'a Launch) -> Self {
        let (round, steps, standbys, notes, said) = Default::default();
        Self { launch, round, steps, standbys, notes, said }
    }

    pub(super) fn is_starting(&self) -> bool {
        !self.steps.is_empty()
    }

    pub(super) fn start_standbys(&mut self, rounds: usize, logs: &Logs, processes: &Processes) {
        if cfg!(not(target_os = "linux")) {
            return self.begin(ready(Step::Note("it needs Linux".into())));
        }
        let mut wanted = Vec::new();
        for local_rank in 0..self.launch.workers {
            let own = self.standbys.entry(local_rank).or_default();
            own.retain(|standby| processes.has_standby(standby.pid));
            wanted.extend((own.len()..rounds).map(|_| local_rank));
        }
        for local_rank in wanted {
            let (launch, spawner) = (self.launch, processes.spawner.clone());
            let streams = logs.standby_streams(local_rank);
            let starting = async move {
                let (mut command, socket, control) = preload::command(launch, local_rank)?;
                let pipes = streams.open(&mut command)?;
                let pid = spawner.spawn(command, streams.input, None, Some(socket)).await?;
                Ok(Standby { pid, control, input: streams.input, pipes })
            };
            self.begin(starting.map(move |standby| Step::StandbyStarted(local_rank, standby)));
        }
    }

    pub(super) fn begin_round(&mut self, placement: Arc<Placement>, store: Endpoint) {
        self.round = Some((placement, store));
    }

    pub(super) fn start(&mut self, rank: usize, not_after: Instant, logs: &Logs) {
        let (placement, store) = self.round.as_ref().expect("a round is prepared before it starts");
        let local_rank = rank - placement.ranks().start;
        let (streams, error_file) =
            (logs.streams(placement, local_rank), logs.error_file(placement, local_rank));
        let variables = environment::varying((placement, store), local_rank, &error_file);
        let worker = Worker { rank, local_rank, variables, streams, error_file, not_after };
        self.begin(ready(Step::WorkerDue(Box::new(worker))));
    }

    /// Waits for the next step. Cancel safe.
    pub(super) async fn next(&mut self) -> Step {
        loop {
            tokio::select! {
                Some(step) = self.steps.next() => return step,
                Some(note) = self.notes.next() => if let Some(note) = note {
                    return Step::Note(note);
                },
                else => return std::future::pending().await,
            }
        }
    }

    /// Takes the next step, or gives the event that the supervisor waits for.
    pub(super) fn take(
        &mut self,
        step: Step,
        processes: &mut Processes,
        output: &mut Output,
    ) -> Option<Event> {
        let (worker, started) = match step {
            Step::StandbyStarted(local_rank, Ok(standby)) => {
                processes.add_standby(standby.pid);
                self.notes.extend((local_rank == 0).then(|| standby.control.note().boxed_local()));
                self.standbys.entry(local_rank).or_default().push_back(standby);
                return None;
            }
            Step::StandbyStarted(_, Err(error)) => {
                self.say(format!("cannot start a standby: {error}"), output);
                return None;
            }
            Step::Note(note) => {
                self.say(note, output);
                return None;
            }
            Step::WorkerDue(worker) => match self.release_standby(&worker, processes) {
                Some(released) => (worker, Ok(released)),
                None => {
                    self.spawn(worker, processes);
                    return None;
                }
            },
            Step::Spawned(worker, started) => (worker, started),
        };
        Some(match started.and_then(|started| add(*worker, started, processes, output)) {
            Ok(()) => Event::WorkerStarted,
            Err(error) => {
                let error = spawn::explain(error, &self.launch.command[0], self.launch.workers);
                Event::Broken(Fault::Error(Arc::new(error)))
            }
        })
    }

    /// Gives `None` if the worker has no standby that is alive and has the right streams.
    fn release_standby(
        &mut self,
        worker: &Worker,
        processes: &mut Processes,
    ) -> Option<(Pid, Pipes)> {
        let Standby { pid, control, input, pipes } =
            self.standbys.get_mut(&worker.local_rank)?.pop_front()?;
        // An attached rank is the only one whose streams depend on its round.
        if input != worker.streams.input || !processes.has_standby(pid) {
            processes.end_standby(pid);
            return None;
        }
        processes.enlist(pid);
        // If it is too late, the watchdog may have acted before it knew of this one.
        if Instant::now() < worker.not_after && control.release(&worker.variables).is_ok() {
            return Some((pid, pipes));
        }
        processes.add_standby(pid);
        processes.end_standby(pid);
        None
    }

    fn spawn(&mut self, worker: Box<Worker>, processes: &Processes) {
        let (launch, spawner) = (self.launch, processes.spawner.clone());
        self.begin(async move {
            let spawning = async {
                let words = environment::command_line(launch, worker.local_rank);
                let mut command = Command::new(&words[0]);
                environment::apply_constant(&mut command, launch, worker.local_rank)?;
                command.args(&words[1..]).envs(worker.variables.iter().cloned());
                let pipes = worker.streams.open(&mut command)?;
                let (input, not_after) = (worker.streams.input, Some(worker.not_after));
                Ok((spawner.spawn(command, input, not_after, None).await?, pipes))
            };
            let started = spawning.await;
            Step::Spawned(worker, started)
        });
    }

    /// Every round's standbys would repeat it.
    fn say(&mut self, note: String, output: &Output) {
        let line = format!("--preload: {}", printable(&note));
        if self.said.insert(note) {
            output.say(PREFIX, &line);
        }
    }

    fn begin(&mut self, step: impl Future<Output = Step> + 'a) {
        self.steps.push_back(step.boxed_local());
    }
}

fn add(
    Worker { rank, streams, error_file, .. }: Worker,
    (pid, pipes): (Pid, Pipes),
    processes: &mut Processes,
    output: &mut Output,
) -> io::Result<()> {
    let transcript = Arc::<Transcript>::default();
    tracing::debug!(rank, %pid, "started a worker");
    processes.add(rank, pid, streams.input);
    processes.table.lock().add(rank, pid, Arc::clone(&transcript), error_file);
    let routes = pipes.into_iter().zip([streams.stdout, streams.stderr]);
    let mut routes = routes.filter_map(|(pipe, route)| Some((pipe?, route)));
    routes.try_for_each(|(pipe, route)| output.forward(pipe, route, &transcript))
}
