//! Waiting for keys, and naming those that never came.

use bytes::Bytes;
use musterpoint_proto::kv::reply::Shape;
use musterpoint_proto::wire::{YES, op};
use tokio::time::Instant;

use super::Client;
use super::keys::owned;
use crate::error::{Awaited, Cause, Error};

impl Client {
    /// Waits until each of `keys` has been seen. It is
    /// [cancel safe and has a deadline](Self#deadlines-and-cancel-safety).
    ///
    /// ```no_run
    /// # async fn run(store: musterpoint_store::Client) -> std::io::Result<()> {
    /// store.wait((0..8).map(|rank| format!("ready/{rank}"))).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// After a timeout, [`Error::absent_keys`] has the keys that were still absent.
    pub async fn wait(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        let (keys, deadline) = (owned(keys), self.deadline());
        if !self.with_grace(deadline, self.check_untimed(&keys)).await? {
            self.await_keys(&keys, deadline).await?;
        }
        Ok(())
    }

    /// Waits for `keys` and reads them. If one is deleted in between, it waits again.
    pub(super) async fn await_values(
        &self,
        keys: &[impl AsRef<[u8]>],
        deadline: Instant,
    ) -> Result<Vec<Bytes>, Cause> {
        loop {
            self.await_keys(keys, deadline).await?;
            match self.with_grace(deadline, self.fetch_if_all_present(keys)).await? {
                Some(values) => return Ok(values),
                None if Instant::now() < deadline => {}
                None => {
                    let keys = owned(keys);
                    return Err(self.waited_for(Awaited::Keys { keys, confirmed: false }));
                }
            }
        }
    }

    async fn await_keys(&self, keys: &[impl AsRef<[u8]>], deadline: Instant) -> Result<(), Cause> {
        if self.park_for_keys(keys, deadline).await? {
            return Ok(());
        }
        let mut checks = Vec::new();
        for key in keys {
            checks.extend(self.key_list(op::CHECK, &[key])?);
        }
        let answers = self.with_grace(deadline, self.call(checks, Shape::fixed(keys.len())));
        let answers = answers.await.ok();
        let is_absent = |index: usize| answers.as_ref().is_none_or(|answers| answers[index] != YES);
        let absent =
            owned(keys.iter().enumerate().filter(|&(i, _)| is_absent(i)).map(|(_, key)| key));
        if absent.is_empty() {
            return Ok(());
        }
        Err(self.waited_for(Awaited::Keys { keys: absent, confirmed: answers.is_some() }))
    }
}
