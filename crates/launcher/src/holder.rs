//! Runs one command for as long as it has a registration or a lock.
//!
//! The command runs as a job's worker does: it cannot outlive this process, and under a lock the
//! watchdog ends it before the lease does, even if this process is frozen.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::future::OptionFuture;
use musterpoint_proto::job::Lease;
use musterpoint_rendezvous::{Error, Lock, Registration, RegistryBuilder};
use musterpoint_util::Timer;
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use tokio::signal::unix::{SignalKind, signal};

use crate::diagnosis::evidence::Exit;
use crate::process::signals::Signals;
use crate::process::spawn::{self, Input};
use crate::process::{Change, Processes, SWEEP_INTERVAL};
use crate::supervisor::{LONG_GRACE, Request, SHORT_GRACE};

const FENCE: &str = "MUSTERPOINT_FENCE";

/// What a command runs under.
#[derive(Debug)]
pub enum Hold {
    /// It is withdrawn as soon as the command exits, or is told to.
    Entry(Registration),
    /// It is released once all that the command has started is gone.
    Lock(Lock),
}

/// Takes this process over, as [`Launch::run`](crate::Launch::run) does.
pub struct Holder {
    signals: Signals,
    processes: Processes,
    entry: Option<Registration>,
    lock: Option<(Lock, Lease)>,
    /// Why the lock did not last.
    loss: Option<String>,
    kill_at: Option<Instant>,
}

impl Holder {
    /// Begins to catch signals, and starts the watchdog.
    ///
    /// # Errors
    ///
    /// If either fails.
    pub fn new() -> io::Result<Self> {
        let signals = Signals::catch(&[SIGTERM, SIGINT, SIGQUIT, SIGHUP])?;
        let processes = Processes::new()?;
        Ok(Self { signals, processes, entry: None, lock: None, loss: None, kill_at: None })
    }

    /// Has the watchdog keep the registry's connection open. If this process is killed, the store
    /// then learns of it only once the command has been killed too.
    pub fn guard(&self, registry: RegistryBuilder) -> RegistryBuilder {
        let keeper = self.processes.watchdog.socket_keeper().clone();
        registry.on_link(move |socket| keeper.hold_open(socket.as_fd()))
    }

    /// Waits for `hold`, runs `command` under it, and gives the exit code for this process. With no
    /// command, it keeps the hold until a signal.
    ///
    /// # Errors
    ///
    /// If `hold` fails, the command cannot be started, or it succeeds although its lock was lost.
    pub async fn run(
        mut self,
        hold: impl Future<Output = Result<Hold, Error>>,
        command: &[OsString],
    ) -> io::Result<u8> {
        let hold = tokio::select! {
            biased;
            signal = self.next_stop() => return Ok(shell_code(signal)),
            hold = hold => hold?,
        };
        match hold {
            Hold::Entry(entry) => self.entry = Some(entry),
            Hold::Lock(lock) => {
                let lease = lock.next_lease(None).await?;
                self.lock = Some((lock, lease));
            }
        }
        let exit = if command.is_empty() {
            Ok(shell_code(self.next_stop().await))
        } else {
            self.supervise(command).await.map(Exit::shell_code)
        };
        self.withdraw().await;
        if let Some((lock, _)) = self.lock.take() {
            let released = lock.release().await;
            self.loss = self.loss.or(released.err().map(|error| error.to_string()));
        }
        match (exit?, self.loss) {
            (0, Some(loss)) => Err(io::Error::other(loss)),
            (code, _) => Ok(code),
        }
    }

    async fn supervise(&mut self, words: &[OsString]) -> io::Result<Exit> {
        let (mut child_changed, mut timer) = (signal(SignalKind::child())?, Timer::default());
        self.start(words).await.map_err(|error| spawn::explain(error, &words[0], 1))?;
        let mut exit = None;
        loop {
            let renewal = self.lock.as_ref().filter(|_| self.loss.is_none());
            let renewal = renewal.map(|(lock, lease)| lock.next_lease(Some(*lease)));
            tokio::select! {
                biased;
                request = poll_fn(|cx| self.signals.poll_next(cx)) => self.pass_on(request).await,
                Some(renewed) = OptionFuture::from(renewal) => match renewed {
                    Ok(lease) => self.renew(lease),
                    Err(error) => self.lose(error.to_string()),
                },
                () = poll_fn(|cx| timer.poll_at(cx, self.kill_at)) => {
                    self.kill_at = None;
                    self.processes.stop(SIGKILL, &BTreeSet::new());
                }
                _ = child_changed.recv() => {}
                () = tokio::time::sleep(SWEEP_INTERVAL), if exit.is_some() => {}
            }
            for change in self.processes.reap(false) {
                match change {
                    Change::Exited { exit: own, .. } => exit = Some(own),
                    Change::Suspended => self.processes.suspend(),
                    Change::Interrupted => {}
                }
            }
            if self.processes.watchdog.has_fired() && self.loss.is_none() {
                self.lose("the lock is lost: its lease was not renewed in time".into());
            }
            if let Some(exit) = exit {
                self.withdraw().await;
                // What it has left running would go on without the lock.
                let was_told = self.processes.is_stopping();
                self.stop(SIGTERM, Some(if was_told { LONG_GRACE } else { SHORT_GRACE }));
                if self.processes.sweep(false) {
                    self.processes.watchdog.disarm();
                    return Ok(exit);
                }
            }
        }
    }

    async fn start(&mut self, words: &[OsString]) -> io::Result<()> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        let held = self.lock.as_ref().map(|(lock, lease)| (lock.fence(), *lease));
        if let Some((fence, lease)) = held {
            command.env(FENCE, fence.to_string());
            self.renew(lease);
        }
        let not_after = held.map(|(_, lease)| lease.stop_at());
        let pid = self.processes.spawner.spawn(command, Input::Attached, not_after, None).await?;
        self.processes.add(0, pid, Input::Attached);
        Ok(())
    }

    /// For while no command is running.
    async fn next_stop(&mut self) -> Signal {
        loop {
            match poll_fn(|cx| self.signals.poll_next(cx)).await {
                Request::Stop(signal) => return signal,
                Request::Suspend => self.processes.suspend(),
                Request::Forward(_) => {}
            }
        }
    }

    async fn pass_on(&mut self, request: Request) {
        match request {
            Request::Stop(signal) if signal != SIGHUP && !self.processes.is_stopping() => {
                // First, so that clients stop coming before the command stops serving.
                self.withdraw().await;
                self.stop(signal, None);
            }
            Request::Stop(signal) | Request::Forward(signal) => self.processes.forward(signal),
            Request::Suspend => self.processes.suspend(),
        }
    }

    fn renew(&mut self, lease: Lease) {
        if let Some((_, own)) = &mut self.lock {
            *own = lease;
        }
        self.processes.watchdog.arm(Some(lease.watchdog_stop_at()), lease.kill_at());
    }

    fn lose(&mut self, why: String) {
        tracing::error!("{why}; stopping the command");
        self.loss = Some(why);
        let Some(&(_, lease)) = self.lock.as_ref() else { return };
        let kill_at = lease.kill_at().min(Instant::now() + (lease.kill_at() - lease.stop_at()));
        self.processes.watchdog.arm(None, kill_at);
        self.stop(SIGTERM, Some(kill_at.saturating_duration_since(Instant::now())));
    }

    /// Sends `signal` unless one has been sent already, and kills what is left after `grace`.
    fn stop(&mut self, signal: Signal, grace: Option<Duration>) {
        if !self.processes.is_stopping() {
            self.processes.stop(signal, &BTreeSet::new());
        }
        self.kill_at =
            self.kill_at.into_iter().chain(grace.map(|grace| Instant::now() + grace)).min();
    }

    async fn withdraw(&mut self) {
        OptionFuture::from(self.entry.take().map(Registration::withdraw)).await;
    }
}

impl fmt::Debug for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Holder").field("lock", &self.lock).finish_non_exhaustive()
    }
}

fn shell_code(signal: Signal) -> u8 {
    128 + signal as u8
}
