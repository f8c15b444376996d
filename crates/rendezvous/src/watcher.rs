use crate::Error;
use crate::session::Session;

/// A handle with which any task can await the failure of a [`Group`](crate::Group).
///
/// Clones are cheap. A watcher does not keep its member in the group.
///
/// ```no_run
/// # async fn run(mut group: musterpoint_rendezvous::Group) -> std::io::Result<()> {
/// let watcher = group.watcher();
/// tokio::spawn(async move {
///     if let Some(error) = watcher.failed().await {
///         eprintln!("lost ranks {}: {error}", error.lost_ranks());
///     }
/// });
/// group.barrier().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Watcher(pub(crate) Session);

impl Watcher {
    /// Waits until the group fails. Gives `None` if this member leaves or drops it before that.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn failed(&self) -> Option<Error> {
        self.0.failed().await
    }
}
