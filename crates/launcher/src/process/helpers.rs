//! Runs a user's shell command beside the job, such as its health check or that of `--on-event`.
//! No round's stop or lease covers it, and it does not outlive the launcher.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use musterpoint_util::lock;
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use super::spawn::Spawner;
use super::watchdog::WatchdogSender;
use crate::diagnosis::evidence::Exit;
use crate::text::cut;

/// How much of the end of a command's output is kept.
const TAIL_LEN: usize = 4 << 10;
const MAX_LINE_SHOWN: usize = 200;
/// More than a pipe holds.
const MAX_DRAINED: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Helpers {
    /// The launcher reaps every child in one place, which tells these of their exit.
    running: Arc<Mutex<HashMap<Pid, oneshot::Sender<Exit>>>>,
    /// How many are being started, and so may be children that are not listed yet.
    starting: Arc<AtomicUsize>,
    spawner: Spawner,
    watchdog: WatchdogSender,
}

impl Helpers {
    pub(super) fn new(spawner: Spawner, watchdog: WatchdogSender) -> Self {
        Self { running: Arc::default(), starting: Arc::default(), spawner, watchdog }
    }

    /// Runs `script` with `sh`, and with `input` on its stdin. Once `cancelled` is ready, it kills that
    /// and waits for its end. The error says how it has failed, with its last line.
    pub(crate) async fn run(
        self,
        script: &OsStr,
        input: &[u8],
        cancelled: impl Future<Output = ()>,
    ) -> Result<(), String> {
        let (exit, output) = self
            .try_run(script, input, cancelled)
            .await
            .map_err(|error| format!("cannot start: {error}"))?;
        let output = String::from_utf8_lossy(&output);
        match output.lines().map(str::trim).rfind(|line| !line.is_empty()) {
            _ if exit.is_success() => Ok(()),
            Some(line) => Err(format!("{exit}: {}", cut(line, MAX_LINE_SHOWN))),
            None => Err(exit.to_string()),
        }
    }

    pub(super) fn is_starting(&self) -> bool {
        self.starting.load(Ordering::Acquire) > 0
    }

    async fn try_run(
        &self,
        script: &OsStr,
        input: &[u8],
        cancelled: impl Future<Output = ()>,
    ) -> io::Result<(Exit, Vec<u8>)> {
        let ((stdin, feed), (output, writer)) = (io::pipe()?, io::pipe()?);
        let (mut command, (exited, mut exit)) = (Command::new("/bin/sh"), oneshot::channel());
        command.arg("-c").arg(script).stdin(stdin).stdout(writer.try_clone()?).stderr(writer);
        let own = self.clone();
        let note = move |pid| {
            own.watchdog.spare(pid);
            lock(&own.running).insert(pid, exited);
        };
        self.starting.fetch_add(1, Ordering::AcqRel);
        let started = self.spawner.spawn_helper(command, note).await;
        self.starting.fetch_sub(1, Ordering::AcqRel);
        let (pid, mut feed) = (started?, pipe::Sender::from_owned_fd(feed.into())?);
        // It need not read that.
        let writing = async move { _ = feed.write_all(input).await };
        let (mut output, mut tail) = (pipe::Receiver::from_owned_fd(output.into())?, Vec::new());
        let reading = async {
            while output.read_buf(&mut tail).await.is_ok_and(|len| len > 0) {
                tail.drain(..tail.len().saturating_sub(TAIL_LEN));
                tail.reserve(TAIL_LEN);
            }
        };
        let killing = async {
            cancelled.await;
            // Once it is reaped, its id may be another's.
            _ = self.contains(pid).then(|| killpg(pid, SIGKILL));
        };
        let beside = async {
            tokio::join!(writing, reading, killing);
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = &mut exit => exit.map_err(io::Error::other)?,
            never = beside => never,
        };
        // What it has started may hold the pipe open, so this takes only what is there.
        _ = std::fs::File::from(output.into_nonblocking_fd()?)
            .take(MAX_DRAINED)
            .read_to_end(&mut tail);
        Ok((exit, tail))
    }

    pub(super) fn contains(&self, pid: Pid) -> bool {
        lock(&self.running).contains_key(&pid)
    }

    /// A child has been reaped. If it was a helper, what it has left in its group ends with it.
    pub(super) fn note_exit(&self, pid: Pid, exit: Exit) {
        if let Some(exited) = lock(&self.running).remove(&pid) {
            _ = killpg(pid, SIGKILL);
            self.watchdog.unregister(pid);
            _ = exited.send(exit);
        }
    }
}
