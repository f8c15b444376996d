//! Runs a user's shell command beside the job, such as its health check. No round's stop or lease
//! covers it, and it does not outlive the launcher.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use musterpoint_util::lock;
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use super::spawn::Spawner;
use super::watchdog::WatchdogSender;
use crate::diagnosis::evidence::Exit;

/// How much of the end of a command's output is kept.
const TAIL_LEN: usize = 4 << 10;
/// More than a pipe holds.
const MAX_DRAINED: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Helpers {
    /// The launcher reaps every child in one place, which tells these of their exit.
    running: Arc<Mutex<HashMap<Pid, oneshot::Sender<Exit>>>>,
    spawner: Spawner,
    watchdog: WatchdogSender,
}

/// How a helper has ended, and its last line on stdout or stderr.
#[derive(Debug)]
pub(crate) struct HelperEnd {
    pub(crate) exit: Exit,
    pub(crate) last_line: Option<String>,
}

impl Helpers {
    pub(super) fn new(spawner: Spawner, watchdog: WatchdogSender) -> Self {
        Self { running: Arc::default(), spawner, watchdog }
    }

    /// Runs `script` with `sh`. Once `cancelled` is ready, it kills that and waits for its end.
    pub(crate) async fn run(
        self,
        script: &OsStr,
        cancelled: impl Future<Output = ()>,
    ) -> io::Result<HelperEnd> {
        let ((output, writer), (exited, mut exit)) = (io::pipe()?, oneshot::channel());
        let mut command = Command::new("/bin/sh");
        command
            .arg("-c")
            .arg(script)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let own = self.clone();
        let note = move |pid| {
            own.watchdog.spare(pid);
            lock(&own.running).insert(pid, exited);
        };
        let pid = self.spawner.spawn_helper(command, note).await?;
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
            tokio::join!(reading, killing);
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
        let text = String::from_utf8_lossy(&tail);
        let last_line = text.lines().map(str::trim).rfind(|line| !line.is_empty());
        Ok(HelperEnd { exit, last_line: last_line.map(Into::into) })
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
