//! Gets a WAIT or a BARRIER to the server, and its reply back to the call that sent it.
//!
//! Such a request is "parked": the server holds it until it can be answered.
//!
//! Its reply comes out of order, so it cannot share the connection of the other calls. Our server
//! takes [tagged] waits, which share one further connection. On PyTorch's, each needs a
//! [dedicated] one. Either way the number is bounded, and the calls beyond it poll instead.

mod dedicated;
mod tagged;

use std::io;
use std::time::Duration;

use musterpoint_proto::kv::reply::WaitOutcome;
use musterpoint_proto::wire::op;
use musterpoint_util::timeout_at;
use tokio::time::{Instant, sleep};

use self::dedicated::ConnectionPool;
use self::tagged::TaggedWaits;
use super::connection::Connection;
use super::{Client, GRACE};
use crate::error::Cause;

/// The pauses between polls double from the first to the last.
const FIRST_POLL: Duration = Duration::from_millis(5);
const LAST_POLL: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Parking {
    tagged: TaggedWaits,
    pool: ConnectionPool,
}

impl Client {
    /// Waits on the server for `keys`, and tells whether that ended before the deadline.
    pub(super) async fn park_for_keys(
        &self,
        keys: &[impl AsRef<[u8]>],
        deadline: Instant,
    ) -> Result<bool, Cause> {
        let request = self.key_list(op::WAIT, keys)?;
        let Parking { tagged, pool } = &self.shared.parking;
        let polling = self.poll_until(|| self.check_untimed(keys), deadline);
        if !self.is_pytorch() {
            tokio::select! {
                biased;
                slot = tagged.slot() => self.parked(tagged.park(self, slot, request, deadline), deadline).await,
                present = polling => present,
            }
        } else {
            tokio::select! {
                biased;
                _slot = pool.slot() => self.parked(pool.park(self, &request, deadline), deadline).await,
                present = polling => present,
            }
        }
    }

    /// Sends a BARRIER, and tells whether it was released before the deadline.
    pub(super) async fn park_at_barrier<Poll: Future<Output = Result<bool, Cause>>>(
        &self,
        request: Vec<u8>,
        is_full: impl Fn() -> Poll,
        deadline: Instant,
    ) -> Result<bool, Cause> {
        let Parking { tagged, pool } = &self.shared.parking;
        if !self.is_pytorch() {
            let parking = async { tagged.park(self, tagged.slot().await, request, deadline).await };
            return self.parked(parking, deadline).await;
        }
        if let Some(_slot) = pool.try_slot() {
            return self.parked(pool.park(self, &request, deadline), deadline).await;
        }
        Ok(self.parked(pool.send_and_cancel(self, &request), deadline).await?
            || self.poll_until(is_full, deadline).await?)
    }

    /// Asks ever more rarely whether a condition holds, and tells whether it did by the deadline.
    pub(super) async fn poll_until<Poll: Future<Output = Result<bool, Cause>>>(
        &self,
        holds: impl Fn() -> Poll,
        deadline: Instant,
    ) -> Result<bool, Cause> {
        let polling = async {
            let mut pause = FIRST_POLL;
            loop {
                sleep(pause).await;
                if holds().await? {
                    return Ok(true);
                }
                pause = LAST_POLL.min(2 * pause);
            }
        };
        timeout_at(deadline, polling).await.unwrap_or(Ok(false))
    }

    /// Opens a further connection to the same server.
    pub(super) async fn open_another(&self) -> Result<Connection, Cause> {
        let builder = self.shared.builder.clone().timeout(self.timeout.max(GRACE / 2));
        let connection = match builder.open(self.shared.addr).await {
            Err(Cause::Connect(error))
                if error.outcomes().iter().all(|o| o.error().kind() == io::ErrorKind::TimedOut) =>
            {
                return Err(self.no_answer());
            }
            opened => opened?.0,
        };
        // If the shared connection still works, the new one has not reached a restarted server.
        self.round_trip().await?;
        Ok(connection)
    }

    /// Runs a wait that cancels itself at the deadline. It also ends if the shared connection is
    /// lost, or the server does not confirm the cancellation within [`GRACE`].
    async fn parked(
        &self,
        parking: impl Future<Output = Result<WaitOutcome, Cause>>,
        deadline: Instant,
    ) -> Result<bool, Cause> {
        let outcome = tokio::select! {
            biased;
            outcome = timeout_at(deadline + GRACE, parking) => outcome,
            lost = self.disconnected() => return Err(lost),
        };
        match outcome.unwrap_or(Ok(WaitOutcome::Cancelled))? {
            WaitOutcome::Released => Ok(true),
            WaitOutcome::Cancelled => Ok(false),
            WaitOutcome::Refused(refusal) => Err(Cause::Refused(refusal)),
        }
    }
}
