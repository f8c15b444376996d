//! Runs the command of `--on-event`, in a task that nothing but the launcher's exit waits for.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::process::helpers::Helpers;
use crate::text::printable;

/// Events wait this long for the command of the one before. So quick commands keep their order, and
/// one that hangs holds up no other.
const TURN: Duration = Duration::from_secs(2);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the launcher stays for them once the job is over.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUEUED: usize = 64;
const MAX_RUNNING: usize = 16;

pub(super) struct EventHook {
    queue: mpsc::Sender<Value>,
    task: JoinHandle<()>,
}

impl EventHook {
    pub(super) fn start(script: OsString, helpers: Helpers) -> Self {
        let (queue, queued) = mpsc::channel(MAX_QUEUED);
        Self { queue, task: tokio::spawn(async move { run_each(queued, &script, helpers).await }) }
    }

    pub(super) fn send(&self, event: Value) {
        if self.queue.try_send(event).is_err() {
            tracing::warn!(
                "--on-event: an event is dropped, since {MAX_QUEUED} are waiting for the command"
            );
        }
    }

    pub(super) async fn finish(self) {
        drop(self.queue);
        if timeout(EXIT_TIMEOUT, self.task).await.is_err() {
            tracing::warn!("--on-event: the command is still running, and ends with this launcher");
        }
    }
}

async fn run_each(mut queued: mpsc::Receiver<Value>, script: &OsStr, helpers: Helpers) {
    let (mut running, mut turn) = (FuturesUnordered::new(), TURN);
    loop {
        // The outcome is the last in the queue, and must have its turn before the launcher exits.
        if queued.is_closed() {
            turn = turn.min(EXIT_TIMEOUT / (queued.len() as u32 + 2));
        }
        _ = timeout(turn, running.by_ref().count()).await;
        tokio::select! {
            Some(event) = queued.recv(), if running.len() < MAX_RUNNING => running.push(run(event, script, helpers.clone())),
            Some(()) = running.next() => {}
            else => return,
        }
    }
}

async fn run(event: Value, script: &OsStr, helpers: Helpers) {
    let line = format!("{event}\n");
    if let Err(failure) = helpers.run(script, line.as_bytes(), sleep(COMMAND_TIMEOUT)).await {
        tracing::warn!("--on-event: for {}, the command {}", event["event"], printable(&failure));
    }
}
