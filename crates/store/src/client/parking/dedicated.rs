//! A connection for each wait, for PyTorch's server, whose replies to waits carry no tag.
//!
//! Closing that connection is what withdraws a call that is dropped.

use std::io;
use std::sync::Mutex;

use musterpoint_proto::kv::reply::{Shape, WaitOutcome};
use musterpoint_proto::wire::{NO, ProtocolViolation, YES, op};
use musterpoint_util::{lock, timeout_at};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::client::Client;
use crate::client::connection::Connection;
use crate::error::Cause;

/// Far below the usual limit of 1,024 descriptors, even with several clients in a process.
const MAX_PARKED: usize = 32;
const MAX_IDLE: usize = 8;

#[derive(Debug)]
pub(super) struct ConnectionPool {
    slots: Semaphore,
    /// One more connection, for requests that are cancelled as soon as they are sent.
    brief: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

impl Default for ConnectionPool {
    fn default() -> Self {
        Self { slots: Semaphore::new(MAX_PARKED), brief: Semaphore::new(1), idle: Mutex::default() }
    }
}

impl ConnectionPool {
    /// A permit to [`park`](Self::park).
    pub(super) async fn slot(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.acquire().await.ok()
    }

    pub(super) fn try_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.try_acquire().ok()
    }

    /// Parks `request`, and cancels it at the deadline. The release may win that race.
    pub(super) async fn park(
        &self,
        client: &Client,
        request: &[u8],
        deadline: Instant,
    ) -> Result<WaitOutcome, Cause> {
        self.exchange(client, request, Some(deadline)).await
    }

    /// Sends `request` and cancels it at once. PyTorch goes on counting such an arrival.
    pub(super) async fn send_and_cancel(
        &self,
        client: &Client,
        request: &[u8],
    ) -> Result<WaitOutcome, Cause> {
        let _turn = self.brief.acquire().await;
        self.exchange(client, request, None).await
    }

    async fn exchange(
        &self,
        client: &Client,
        request: &[u8],
        deadline: Option<Instant>,
    ) -> Result<WaitOutcome, Cause> {
        let idle = lock(&self.idle).pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => client.open_another().await?,
        };
        connection.queue(request);
        let outcome = await_outcome(&mut connection, deadline).await;
        let outcome = outcome.map_err(|error| Cause::lost(&client.shared.store, error))?;

        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(connection);
        }
        Ok(outcome)
    }
}

async fn await_outcome(
    connection: &mut Connection,
    deadline: Option<Instant>,
) -> io::Result<WaitOutcome> {
    let verdict = Shape { verdict: true, ..Shape::fixed(0) };
    if let Some(deadline) = deadline
        && let Ok(reply) = timeout_at(deadline, connection.reply(verdict)).await
    {
        return Ok(reply?.map_or_else(WaitOutcome::Refused, |_| WaitOutcome::Released));
    }
    connection.queue(&[op::CANCEL_WAIT]);
    let outcome = match connection.read_byte().await? {
        NO => return Ok(WaitOutcome::Cancelled),
        YES => WaitOutcome::Released,
        other => return Err(ProtocolViolation::ReplyCode(other).into()),
    };
    // The cancellation is answered even when it came too late.
    connection.read_byte().await.map(|_| outcome)
}
