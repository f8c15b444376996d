//! This node's part in a round: it starts the workers, watches them, and stops them.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_proto::relay::message::{Board, Role};
use musterpoint_rendezvous::{Connector, RoundEnd, RoundEndKind};
use musterpoint_store::Server;
use musterpoint_util::timeout;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::sync::watch;

use super::blame::{Order, Verdict, Witness, lead};
use super::logs::Logs;
use super::output::{Output, Transcript};
use super::place::Place;
use super::preload::{Imported, Preloader, Readiness};
use super::relay::Relay;
use super::requests::Requests;
use super::roll::Roll;
use super::spawn::Input;
use super::workers::{Event, KILL_TIMEOUT, Workers};
use super::{LONG_GRACE, Launch, SHORT_GRACE, environment, spawn};
use crate::report::printable;

/// The round's store is known to be up, so this is only for one that has frozen since.
const RELAY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Node<'a> {
    pub(super) launch: &'a Launch,
    pub(super) requests: Requests,
    pub(super) output: Output,
    pub(super) roll: Roll,
    /// The state of the round's workers, while this node is its lead.
    pub(super) boards: watch::Sender<Option<Board>>,
    workers: Workers,
    preloader: Option<Preloader>,
    logs: Logs,
}

/// Why this node's work in a round is over.
#[derive(Debug)]
pub(super) enum Outcome {
    Succeeded,
    /// A worker has failed here or elsewhere, or the job hangs. The lead may suspect a rank already.
    Inquiry {
        suspect: Option<usize>,
    },
    /// This node cannot run the job.
    Broken(io::Error),
    Stopped(Signal),
    /// The round has ended on another node.
    Ended(RoundEnd),
}

impl<'a> Node<'a> {
    pub(super) fn new(launch: &'a Launch) -> io::Result<Self> {
        let roll = Roll::default();
        Ok(Self {
            launch,
            requests: Requests::catch(&launch.stop_signals)?,
            logs: Logs::open(launch)?,
            workers: Workers::new(roll.clone())?,
            preloader: None,
            output: Output::start()?,
            roll,
            boards: watch::Sender::default(),
        })
    }

    /// Imports the modules that workers are to start with, unless the job is stopped first.
    pub(super) async fn preload(&mut self) -> io::Result<()> {
        if self.launch.preload.is_empty() {
            return Ok(());
        }
        if cfg!(not(target_os = "linux")) {
            self.give_up_preloading("--preload needs Linux").await;
            return Ok(());
        }
        let preloader = self.preloader.insert(Preloader::start(self.launch, &mut self.workers)?);
        let importing =
            timeout(self.launch.hang_after.unwrap_or(Duration::MAX), preloader.imported());
        let failure =
            |what| io::Error::other(format!("importing {} {what}", self.launch.preload.join(", ")));
        let Some(imported) = self.requests.unless_stopped(importing).await else { return Ok(()) };
        let Imported { output, readiness } = imported.map_err(|_| failure("hangs"))?;
        if !output.is_empty() {
            self.report(&output).await;
        }
        match readiness {
            Readiness::Ready => {}
            Readiness::Unfit(why) => self.give_up_preloading(&printable(&why)).await,
            Readiness::Failed => return Err(failure("has failed")),
        }
        Ok(())
    }

    /// Enters the relay of the round's store, which is `hosted` here if this node is the lead.
    pub(super) fn enter(
        &self,
        place: &Place,
        hosted: Option<Arc<Server>>,
    ) -> impl Future<Output = io::Result<Witness>> + use<'a> {
        let (launch, roll, say) = (self.launch, self.roll.clone(), self.output.reporter());
        let (node, store) = (place.node_rank, place.store.clone());
        roll.reset(Some((place.launchers.round, node)));
        self.boards.send_replace(None);
        let lead = hosted.map(|store| lead::Settings {
            launchers: Arc::clone(&place.launchers),
            store,
            stall_after: launch.stall_after,
            hang_after: launch.hang_after,
            patience: self.patience(),
            boards: self.boards.clone(),
        });
        async move {
            let own = lead.as_ref().map(|lead| Arc::clone(&lead.store));
            let open = async |role| {
                // As the workers do, so that the store sees this node and them at one address. The
                // lead's own need not be one that leads back to it.
                let store = own
                    .as_ref()
                    .filter(|_| role == Role::Lead)
                    .map_or(store.clone(), |own| own.local_addr().into());
                let admit = |from| own.iter().for_each(|own| own.allow_connection(from));
                let connector = Connector::new().timeout(RELAY_TIMEOUT);
                Relay::open(connector, &launch.security, store.into(), admit, (&launch.name, role))
                    .await
            };
            let mut witness = Witness::start(open(Role::Node).await?, node, roll, say);
            if let Some(lead) = lead {
                witness.tasks.spawn(lead::run(open(Role::Lead).await?, lead));
            }
            Ok(witness)
        }
    }

    /// Starts the workers, and waits until there is a reason to stop them.
    pub(super) async fn work(
        &mut self,
        place: &Place,
        witness: &mut Witness,
        ended: impl Future<Output = RoundEnd>,
    ) -> Outcome {
        let (mut ended, mut started) = (pin!(ended), 0);
        while started < self.launch.workers {
            // The yield lets signals and heartbeats through, however many workers there are.
            tokio::select! {
                biased;
                request = self.requests.next() => if let Some(signal) = self.workers.obey(request) {
                    return Outcome::Stopped(signal);
                },
                end = &mut ended => return Outcome::Ended(end),
                () = tokio::task::yield_now() => match self.start_worker(place, started).await {
                    Ok(()) => started += 1,
                    Err(error) => return Outcome::Broken(spawn::explain(error, self.launch)),
                },
            }
        }
        tokio::select! {
            biased;
            event = self.workers.watch(&mut self.requests) => match event {
                Event::Succeeded => {
                    witness.report_success();
                    Outcome::Succeeded
                }
                Event::Failed => {
                    witness.report_failure();
                    Outcome::Inquiry { suspect: None }
                }
                Event::Stop(signal) => Outcome::Stopped(signal),
            },
            end = ended => Outcome::Ended(end),
            order = witness.next_order() => match order {
                Order::GiveUp(why) => Outcome::Broken(io::Error::other(why)),
                Order::Testify { suspect } => Outcome::Inquiry { suspect },
                Order::Fail(_) => Outcome::Inquiry { suspect: None },
            },
        }
    }

    /// Stops the workers, and tells the lead how each has ended. Gives the verdict if this node is to
    /// fail the round with it, and nothing if the round ends otherwise.
    pub(super) async fn inquire(
        &mut self,
        (place, witness): (&Place, &mut Witness),
        suspect: Option<usize>,
        ended: impl Future<Output = RoundEnd>,
    ) -> Option<Verdict> {
        let (attendance, patience) = (witness.attendance().await, self.patience());
        self.stop(Signal::SIGTERM, SHORT_GRACE, attendance.leavers(&self.roll)).await;
        witness.testify(&attendance, suspect);
        self.logs.end_round();
        let verdict = async {
            loop {
                if let Order::Fail(verdict) = witness.next_order().await {
                    break *verdict;
                }
            }
        };
        let waiting = async {
            tokio::select! {
                verdict = timeout(patience.saturating_add(KILL_TIMEOUT), verdict) => Some(verdict.ok()),
                _ = ended => None,
            }
        };
        let verdict = self.requests.unless_stopped(waiting).await??;
        Some(verdict.unwrap_or_else(|| witness.own_verdict(&attendance, &place.launchers)))
    }

    /// Ends every process that is left, when there is no inquiry.
    pub(super) async fn stop_workers(&mut self, outcome: &Outcome) {
        tracing::debug!(?outcome, "stopping the workers");
        let (signal, grace) = match outcome {
            Outcome::Stopped(signal) => (*signal, LONG_GRACE),
            Outcome::Ended(end)
                if matches!(end.kind(), RoundEndKind::Left | RoundEndKind::Grown) =>
            {
                (Signal::SIGTERM, LONG_GRACE)
            }
            _ => (Signal::SIGTERM, SHORT_GRACE),
        };
        self.stop(signal, grace, HashSet::new()).await;
        self.logs.end_round();
    }

    /// Writes a message of the launcher's own.
    pub(super) async fn report(&mut self, text: &str) {
        self.requests.wait_for(self.output.report(text)).await;
    }

    /// Reports a round that has failed. Gives the exit code, if that was the job's last.
    pub(super) async fn report_verdict(
        &mut self,
        verdict: &Verdict,
        place: Option<&Place>,
    ) -> Option<u8> {
        let restart = place.filter(|place| place.restarts < place.max_restarts);
        let note = restart
            .map(|place| format!("; restart {} of {}", place.restarts + 1, place.max_restarts));
        let mut saved = place.map_or(Ok(()), |place| self.logs.save(verdict, place));
        if let Some(path) = std::env::var_os(environment::ERROR_FILE)
            .filter(|path| !path.is_empty() && restart.is_none())
        {
            saved = saved.and(verdict.write_error_file(path.as_ref()));
        }
        if let Err(error) = saved {
            self.report(&format!("cannot save the report: {error}")).await;
        }
        self.report(&format!(
            "{verdict}\n{}{}",
            printable(&verdict.summary),
            note.unwrap_or_default()
        ))
        .await;
        restart.is_none().then_some(verdict.launcher_exit_code.max(1))
    }

    /// Waits for the output to be written, and gives the process's exit code.
    pub(super) async fn finish(mut self, result: io::Result<u8>) -> io::Result<u8> {
        let is_written = self.requests.wait_for(self.output.finish()).await;
        match (self.requests.stopped_by(), result?) {
            (Some(signal), _) => Ok(128 + signal as u8),
            (None, 0) if is_written == Some(false) => Ok(1),
            (None, code) => Ok(code),
        }
    }

    /// The most that stopping the workers can take after a failure, when some get the grace twice.
    fn patience(&self) -> Duration {
        self.launch.grace.unwrap_or(SHORT_GRACE).saturating_mul(2).saturating_add(2 * KILL_TIMEOUT)
    }

    /// Ends every process, and waits for the last of their output.
    async fn stop(&mut self, signal: Signal, grace: Duration, leavers: HashSet<Pid>) {
        let grace = self.launch.grace.unwrap_or(grace);
        let killed = self.workers.stop(signal, grace, leavers, &mut self.requests).await;
        self.requests.wait_for(self.output.drain()).await;
        for killed in killed {
            self.report(&killed.to_string()).await;
        }
    }

    async fn start_worker(&mut self, place: &Place, local_rank: usize) -> io::Result<()> {
        let (rank, streams) =
            (place.own().first_rank + local_rank, self.logs.streams(place, local_rank)?);
        let mut command = Command::new(&self.launch.program);
        environment::apply(&mut command, self.launch, place, local_rank)?;
        // That of an earlier run in the same folder would be taken for this worker's.
        _ = std::fs::remove_file(&streams.error_file);
        command.env(environment::ERROR_FILE, &streams.error_file);
        let (stdout, stderr) = (streams.stdout.open()?, streams.stderr.open()?);
        let own_ends = [streams.input.open()?, stdout.0, stderr.0];
        let pid = self.create_process(rank, command, streams.input, own_ends).await?;
        tracing::debug!(rank, %pid, "started a worker");
        let transcript = Arc::<Transcript>::default();
        self.roll.lock().add(rank, pid, Arc::clone(&transcript), streams.error_file);
        for (pipe, route) in [(stdout.1, streams.stdout), (stderr.1, streams.stderr)] {
            pipe.map(|pipe| self.output.forward(pipe, route, &transcript)).transpose()?;
        }
        Ok(())
    }

    async fn create_process(
        &mut self,
        rank: usize,
        mut command: Command,
        input: Input,
        streams: [OwnedFd; 3],
    ) -> io::Result<Pid> {
        if let Some(preloader) = &self.preloader {
            match preloader.fork(&command, input, &streams).await {
                Ok(forked) => {
                    let pid = forked.pid;
                    self.workers.adopt(rank, pid, input);
                    forked.release();
                    return Ok(pid);
                }
                Err(error) => {
                    let why = "the process with the preloaded modules has died, or cannot fork";
                    self.give_up_preloading(&format!("{why} ({})", error.kind())).await;
                }
            }
        }
        let [stdin, stdout, stderr] = streams;
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        self.workers.spawn(rank, command, input)
    }

    async fn give_up_preloading(&mut self, why: &str) {
        self.preloader = None;
        self.workers.end_helper();
        self.report(&format!("{why}; workers start the ordinary way")).await;
    }
}
