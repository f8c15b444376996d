//! Barriers on a key, in each of the forms that PyTorch has.

use musterpoint_proto::kv::reply::Shape;
use musterpoint_proto::wire::op;
use musterpoint_util::Printable;
use tokio::time::Instant;

use super::Client;
use super::features::Feature;
use crate::error::{Awaited, Cause, Error};

impl Client {
    /// Waits until `size` callers have arrived at `key`. A key serves for one barrier only.
    ///
    /// ```no_run
    /// # async fn run(store: musterpoint_store::Client) -> std::io::Result<()> {
    /// for epoch in 0..10 {
    ///     store.barrier(format!("epoch/{epoch}"), 8).await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// A timeout says how many had arrived.
    ///
    /// # Cancel safety
    ///
    /// Our server withdraws the arrival of a call that is cancelled or times out. PyTorch's goes on
    /// counting it, and so does ours once a PyTorch `PrefixStore` client has arrived after it.
    pub async fn barrier(&self, key: impl AsRef<[u8]>, size: usize) -> Result<(), Error> {
        let (key, size, deadline) = (key.as_ref(), on_the_wire(size), self.deadline());
        // `PrefixStore` builds its barrier from two keys, and a client of ours must meet it there.
        let is_prefixed = self.prefix.len() > 1;
        let counter = if is_prefixed { [key, b"/num_members"].concat() } else { key.to_vec() };

        let mut is_released = self.arrive(&counter, size, deadline).await?;
        let is_withdrawn = !is_released && !self.is_pytorch();
        if is_released && is_prefixed {
            let done = [key, b"/last_member"].concat();
            if self.with_grace(deadline, self.count(&counter)).await? >= size {
                let request = self.keyed(op::SET, &done, &[b"<val_ignored>"])?;
                self.with_grace(deadline, self.write(request, Shape::fixed(0))).await?;
            } else {
                is_released = self.park_for_keys(&[done], deadline).await?;
            }
        }
        if is_released {
            return Ok(());
        }
        let others = self.with_grace(deadline, self.count(&counter)).await.ok();
        let arrived = others.map(|others| others.saturating_add(is_withdrawn.into()));
        let at = format!("the barrier \"{}\"", Printable(key));
        Err(self.waited_for(Awaited::Arrivals { at, arrived, size }).into())
    }

    /// The value of a counter, which is 0 if it is absent or is no number.
    pub(super) async fn count(&self, key: &[u8]) -> Result<i64, Cause> {
        let text = self.fetch(key).await?.unwrap_or_default();
        Ok(str::from_utf8(&text).ok().and_then(|text| text.parse().ok()).unwrap_or(0))
    }

    /// Counts one arrival, and tells whether it was released before the deadline.
    async fn arrive(&self, counter: &[u8], size: i64, deadline: Instant) -> Result<bool, Cause> {
        let mut request = self.keyed(op::BARRIER, counter, &[])?;
        request.extend(size.to_le_bytes());
        let is_full = || async move { Ok(self.count(counter).await? >= size) };
        if self.with_grace(deadline, self.has(Feature::Barrier)).await? {
            return self.park_at_barrier(request, is_full, deadline).await;
        }
        let arrived = self.with_grace(deadline, self.add_untimed(counter, 1)).await?;
        Ok(arrived >= size || self.poll_until(is_full, deadline).await?)
    }
}

pub(super) fn on_the_wire(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}
