//! Queues, which have names of their own apart from keys.

use std::time::Duration;

use bytes::{Buf, Bytes};
use musterpoint_proto::kv::reply::{Reply, Shape, Values};
use musterpoint_proto::wire::op;
use musterpoint_util::timeout_at;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::Client;
use super::features::Feature;
use crate::error::{Awaited, Cause, Error};

/// A push wakes one waiter. If that one has just given up, the others find the item this way.
const RECHECK: Duration = Duration::from_secs(1);
/// A key with the queue's name ends every wait at once, which must not become a busy loop.
const AFTER_FALSE_ALARM: Duration = Duration::from_millis(10);

/// Give a queue a name that no key has. As in PyTorch, a queue that holds something counts as a
/// present key with an empty value, and a push ends one wait on that name.
///
/// On a PyTorch server older than 2.8, they fail as [`Unsupported`](crate::ErrorKind::Unsupported).
///
/// Each of these is [cancel safe and has a deadline](Self#deadlines-and-cancel-safety).
impl Client {
    /// Adds `item` to the back of `queue`.
    pub async fn queue_push(
        &self,
        queue: impl AsRef<[u8]>,
        item: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        let request = self.keyed(op::QUEUE_PUSH, queue.as_ref(), &[item.as_ref()])?;
        let pushing = async {
            self.require(Feature::Queues).await?;
            self.write(request, Shape::fixed(0)).await
        };
        self.timed(pushing).await.map(drop)
    }

    /// The number of items in `queue`.
    pub async fn queue_len(&self, queue: impl AsRef<[u8]>) -> Result<u64, Error> {
        let request = self.keyed(op::QUEUE_LEN, queue.as_ref(), &[])?;
        let asking = async {
            self.require(Feature::Queues).await?;
            self.call(request, Shape::fixed(8)).await
        };
        Ok(self.timed(asking).await?.get_u64_le())
    }

    /// Takes the item at the front of `queue`, waiting until there is one.
    ///
    /// If the call is cancelled or times out with an item on its way, that item is pushed again,
    /// and so goes to the back.
    ///
    /// ```no_run
    /// # async fn run(store: musterpoint_store::Client) -> std::io::Result<()> {
    /// store.queue_push("tasks", "shard-0").await?;
    /// assert_eq!(store.queue_pop("tasks").await?, "shard-0");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn queue_pop(&self, queue: impl AsRef<[u8]>) -> Result<Bytes, Error> {
        let (queue, deadline) = (queue.as_ref(), self.deadline());
        let mut popped = self.until(deadline, self.pop(queue)).await?;
        let waiting = async {
            while popped.is_none() {
                let recheck = async {
                    sleep(RECHECK).await;
                    while let Ok(0) = self.queue_len(queue).await {
                        sleep(RECHECK).await;
                    }
                };
                tokio::select! {
                    woken = self.park_for_keys(std::slice::from_ref(&queue), deadline) => { woken?; }
                    () = recheck => {}
                }
                popped = self.pop(queue).await?;
                if popped.is_none() {
                    sleep(AFTER_FALSE_ALARM).await;
                }
            }
            Ok::<_, Cause>(())
        };
        timeout_at(deadline, waiting).await.unwrap_or(Ok(()))?;
        popped.ok_or_else(|| self.waited_for(Awaited::Item { queue: queue.to_vec().into() }).into())
    }

    /// Like [`queue_pop`](Self::queue_pop), and gives `None` instead of waiting.
    pub async fn try_queue_pop(&self, queue: impl AsRef<[u8]>) -> Result<Option<Bytes>, Error> {
        self.timed(self.pop(queue.as_ref())).await
    }

    async fn pop(&self, queue: &[u8]) -> Result<Option<Bytes>, Cause> {
        let request = self.keyed(op::QUEUE_POP, queue, &[])?;
        self.require(Feature::Queues).await?;
        let reply = self.shared.pipeline.submit(request, Shape::values(Values::Popped)).await;
        let mut pop = PendingPop { client: self, queue, reply: None };
        let received = self.receive(pop.reply.insert(reply)).await;
        pop.reply = None;
        received.map(item_of)
    }
}

/// The reply is the queue's length, and then the item behind its own length if there is one.
fn item_of(reply: Bytes) -> Option<Bytes> {
    (reply.len() > 8).then(|| reply.slice(16..))
}

/// Returns the item to its queue if the caller is gone before it arrives.
struct PendingPop<'a> {
    client: &'a Client,
    queue: &'a [u8],
    reply: Option<oneshot::Receiver<Reply>>,
}

impl Drop for PendingPop<'_> {
    fn drop(&mut self) {
        let Some(reply) = self.reply.take().filter(|reply| !reply.is_terminated()) else { return };
        let (client, queue) = (self.client.with_timeout(Duration::MAX), self.queue.to_vec());
        self.client.shared.runtime.spawn(async move {
            if let Some(item) = reply.await.ok().and_then(Result::ok).and_then(item_of)
                && let Err(error) = client.queue_push(queue, item).await
            {
                tracing::warn!(%error, "an item that a cancelled call had popped is lost");
            }
        });
    }
}
