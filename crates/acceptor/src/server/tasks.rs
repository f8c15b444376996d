use std::io;

use musterpoint_util::panic_error;
use tokio::task::{AbortHandle, JoinError, JoinSet};

/// The tasks of a server's connections.
///
/// A task reports the panics of its greeting and its handler to the observer. One that still
/// escapes came from the observer itself or from a destructor, and is kept for the server's caller.
#[derive(Default)]
pub(super) struct Tasks {
    running: JoinSet<()>,
    first_panic: Option<io::Error>,
}

impl Tasks {
    pub(super) fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.running.spawn(task)
    }

    pub(super) fn len(&self) -> usize {
        self.running.len()
    }

    /// Removes a task that has ended, if there is one.
    pub(super) fn try_join_next(&mut self) -> Option<()> {
        self.running.try_join_next().map(|end| self.note(end))
    }

    /// Waits for a task to end, and gives `None` if there is none. Cancel safe.
    pub(super) async fn join_next(&mut self) -> Option<()> {
        self.running.join_next().await.map(|end| self.note(end))
    }

    /// Cancels the remaining tasks, and fails if any task has ever panicked.
    pub(super) async fn shutdown(mut self) -> io::Result<()> {
        self.running.abort_all();
        while self.join_next().await.is_some() {}
        self.first_panic.map_or(Ok(()), Err)
    }

    fn note(&mut self, end: Result<(), JoinError>) {
        if let Err(Ok(payload)) = end.map_err(JoinError::try_into_panic)
            && self.first_panic.is_none()
        {
            let error = panic_error(&*payload);
            tracing::error!(%error, "a connection ended without its failure being reported");
            self.first_panic = Some(io::Error::other(format!("a connection failed: {error}")));
        }
    }
}
