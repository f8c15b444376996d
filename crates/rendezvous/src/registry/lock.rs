use std::sync::Arc;
use std::time::Duration;

use musterpoint_proto::job::Lease;
use musterpoint_proto::registry::Loss;
use musterpoint_proto::registry::message::{ClaimKind, Obstacle, Standing};
use musterpoint_proto::wire::GRACE;
use musterpoint_util::timeout;
use tokio::time::{Instant, sleep_until};

use super::Failure;
use super::claim::{Backend, Handle, Stage};
use crate::error::Cause;
use crate::{Error, now};

/// How often a try asks whether a lock that nobody held has gone to another.
const TRY_INTERVAL: Duration = Duration::from_millis(100);

/// The lock of a name, which is released when this is dropped.
///
/// It is lost if its process is frozen or cut off for the silence time. [`lost`](Self::lost) and
/// [`is_held`](Self::is_held) say so before another is granted it. A process can be frozen just after
/// it has looked, so give the [`fence`](Self::fence) to whatever the lock guards.
///
/// ```no_run
/// # async fn compact(fence: u64) {}
/// # async fn run(registry: musterpoint_rendezvous::Registry) -> std::io::Result<()> {
/// let lock = registry.lock("compaction").await?;
/// tokio::select! {
///     error = lock.lost() => return Err(error.into()),
///     () = compact(lock.fence()) => {}
/// }
/// lock.release().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping a lock releases it"]
pub struct Lock {
    handle: Handle,
    fence: u64,
}

/// How long to wait for others who want a lock.
#[derive(Debug, Clone, Copy)]
pub enum WaitLimit {
    /// Not at all.
    Try,
    /// This long, with the time that the store takes.
    Within(Duration),
    /// For as long as it takes.
    Unlimited,
}

impl Lock {
    pub(super) async fn acquire(
        backend: &Arc<Backend>,
        name: &str,
        value: String,
        limit: WaitLimit,
    ) -> Result<Self, Error> {
        let started = Instant::now();
        loop {
            let handle = backend.claim(name, ClaimKind::Lock(value.clone(), Standing::New))?;
            let result = match limit {
                WaitLimit::Try => first_turn(&handle).await,
                WaitLimit::Within(limit) => turn_within(&handle, limit, started).await,
                WaitLimit::Unlimited => turn(&handle).await,
            };
            let fence = match result {
                Ok(fence) => fence,
                Err(error) => {
                    // Its caller may be about to exit, and must not leave a place in the queue behind.
                    _ = timeout(GRACE, handle.release()).await;
                    return Err(error);
                }
            };
            // Otherwise this process has been frozen since its turn came, and asks again.
            if let Some(lock) = fence.map(|fence| Self { handle, fence }).filter(Self::is_held) {
                return Ok(lock);
            }
        }
    }

    /// A number that is higher than that of any earlier holder of this lock.
    ///
    /// Whatever the lock guards should keep the highest that it has seen, and refuse lower ones.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Whether it is still held. This reads the clock, so it is right just after a freeze too.
    pub fn is_held(&self) -> bool {
        self.lease().is_ok()
    }

    /// Waits until the lock is lost, and says why. That leaves 7% of the silence time to stop in.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn lost(&self) -> Error {
        let mut known = None;
        loop {
            match self.next_lease(known).await {
                Ok(lease) => known = Some(lease),
                Err(error) => return error,
            }
        }
    }

    /// Releases it, and waits up to 2 s for the store to say so.
    ///
    /// Dropping it does the same [in the background](super::Registry::flush).
    ///
    /// # Errors
    ///
    /// [`LockLost`](crate::ErrorKind::LockLost) unless it was held right up to this call.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the release goes on in the background.
    pub async fn release(self) -> Result<(), Error> {
        let held = self.lease();
        self.handle.release().await;
        held.map(drop)
    }

    /// Waits until the lease is not the `known` one, or the lock is lost.
    #[doc(hidden)]
    pub async fn next_lease(&self, known: Option<Lease>) -> Result<Lease, Error> {
        let mut state = self.handle.state.clone();
        loop {
            state.mark_unchanged();
            let lease = self.lease()?;
            if Some(lease) != known {
                return Ok(lease);
            }
            tokio::select! {
                _ = state.changed() => {}
                () = sleep_until(lease.stop_at().into()) => {}
            }
        }
    }

    fn lease(&self) -> Result<Lease, Error> {
        let has_task = self.handle.state.has_changed().is_ok();
        Err(match self.handle.state.borrow().stage {
            Stage::Lost(loss) => self.handle.error(Failure::Lost(loss)),
            _ if !has_task => self.handle.error(Cause::DriverStopped),
            Stage::Held { lease, .. } if now() < lease.stop_at() => return Ok(lease),
            _ => self.handle.error(Failure::Lost(Loss::Lapsed)),
        })
    }
}

/// The fence, unless the lock is lost already, or else what is in the way.
fn standing(stage: &Stage) -> Option<Result<Option<u64>, Obstacle>> {
    match stage {
        Stage::Held { fence, .. } => Some(Ok(Some(*fence))),
        Stage::Lost(_) => Some(Ok(None)),
        Stage::Queued(obstacle) => Some(Err(obstacle.clone())),
        _ => None,
    }
}

async fn turn(handle: &Handle) -> Result<Option<u64>, Error> {
    handle.until(|state| standing(&state.stage)?.ok()).await
}

async fn turn_within(
    handle: &Handle,
    limit: Duration,
    started: Instant,
) -> Result<Option<u64>, Error> {
    if let Ok(result) = timeout(limit.saturating_sub(started.elapsed()), turn(handle)).await {
        return result;
    }
    let asking = async {
        handle.refresh().await;
        handle.until(|state| standing(&state.stage)).await
    };
    let last = timeout(GRACE, asking).await.map_err(|_| handle.unanswered(limit))??;
    last.map_err(|obstacle| handle.error(Failure::Outwaited(limit, obstacle)))
}

/// Waits only while nobody holds the lock: in a store that has just started, or between two holders.
async fn first_turn(handle: &Handle) -> Result<Option<u64>, Error> {
    let (limit, started) = (handle.backend.timeout, Instant::now());
    loop {
        match handle.answer(standing).await? {
            Ok(fence) => return Ok(fence),
            Err(obstacle) if obstacle.holder.is_some() => {
                return Err(handle.error(Failure::Taken(obstacle)));
            }
            Err(obstacle) if started.elapsed() >= limit => {
                return Err(handle.error(Failure::Outwaited(limit, obstacle)));
            }
            Err(_) => {}
        }
        if let Ok(result) = timeout(TRY_INTERVAL, turn(handle)).await {
            return result;
        }
        timeout(limit, handle.refresh()).await.map_err(|_| handle.unanswered(limit))?;
    }
}
