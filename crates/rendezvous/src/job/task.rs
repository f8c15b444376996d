//! The caller's end of the task that drives a node.

use musterpoint_proto::job::message::{Ending, Operator, Unfit};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Round;
use super::internal::NodeUpdate;
use crate::Error;
use crate::error::{Cause, Context};

/// From the caller to the task. Each number counts the rounds that the caller had been given.
#[derive(Debug)]
pub(super) enum Command {
    Propose(u64, Ending),
    Lapse(u64),
    /// The work of that round has stopped.
    Ready(u64),
    StayOut(u64, Unfit),
    OfferGrowth(u64),
    Stop(Operator),
    Leave,
}

/// From the task to the caller.
#[derive(Debug)]
pub(super) enum Update {
    Round(Box<Round>),
    /// Sent only to a launcher, which takes each as it comes.
    Supervision(NodeUpdate),
    Over(Result<(), Error>),
}

/// Dropping this leaves the job.
#[derive(Debug)]
pub(super) struct Task {
    commands: mpsc::UnboundedSender<Command>,
    updates: mpsc::UnboundedReceiver<Update>,
    handle: JoinHandle<Result<(), Cause>>,
    outcome: Option<Result<(), Error>>,
    context: Context,
}

/// The task's own ends of the channels.
pub(super) struct Channels {
    pub(super) commands: mpsc::UnboundedReceiver<Command>,
    /// For the rounds that it hands out.
    pub(super) sender: mpsc::UnboundedSender<Command>,
    pub(super) updates: mpsc::UnboundedSender<Update>,
}

impl Task {
    pub(super) fn spawn<F>(context: Context, run: impl FnOnce(Channels) -> F) -> Self
    where
        F: Future<Output = Result<(), Cause>> + Send + 'static,
    {
        let ((sender, commands), (update, updates)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let channels = Channels { commands, sender: sender.clone(), updates: update };
        let handle = tokio::spawn(run(channels));
        Self { commands: sender, updates, handle, outcome: None, context }
    }

    pub(super) fn send(&self, command: Command) {
        _ = self.commands.send(command);
    }

    /// Once the job is over, it says so again and again. Cancel safe.
    pub(super) async fn recv(&mut self) -> Update {
        if let Some(update) = self.updates.recv().await {
            return update;
        }
        if let Some(outcome) = &self.outcome {
            return Update::Over(outcome.clone());
        }
        let outcome = (&mut self.handle).await.unwrap_or_else(|error| {
            Err(if error.is_panic() { Cause::DriverPanicked(error) } else { Cause::DriverStopped })
        });
        let outcome = outcome.map_err(|cause| self.context.error(cause));
        Update::Over(self.outcome.insert(outcome).clone())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.send(Command::Leave);
    }
}
