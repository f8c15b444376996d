//! One connection for all of a client's waits, whose replies carry the tag of their request.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use musterpoint_proto::kv::reply::{Shape, WaitOutcome};
use musterpoint_proto::wire::op;
use musterpoint_util::{catch_panic, timeout_at};
use slab::Slab;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use crate::client::Client;
use crate::client::connection::Connection;
use crate::client::pipeline::unasked_reply;
use crate::error::Cause;

/// A tag has 16 bits.
const MAX_PARKED: usize = 1 << 16;

/// A permit to use a tag. It is held until the server has answered, even if the call has gone.
pub(super) type Slot = Option<OwnedSemaphorePermit>;
type Outcome = Result<WaitOutcome, Arc<io::Error>>;

#[derive(Debug)]
pub(super) struct TaggedWaits {
    slots: Arc<Semaphore>,
    /// Leads to the connection's task, from the first wait until that connection is lost.
    commands: Mutex<Option<mpsc::UnboundedSender<Command>>>,
}

/// The channel keeps their order, so a withdrawn arrival is never counted beside its retry.
#[derive(Debug)]
enum Command {
    Park(Vec<u8>, Parked),
    Cancel(Arc<Tag>),
}

/// A wait's tag, which the connection's task sets when it sends the request.
type Tag = std::sync::OnceLock<u16>;

#[derive(Debug)]
struct Parked {
    tag: Arc<Tag>,
    reply_to: oneshot::Sender<Outcome>,
    _slot: Slot,
}

impl Default for TaggedWaits {
    fn default() -> Self {
        Self { slots: Arc::new(Semaphore::new(MAX_PARKED)), commands: Mutex::default() }
    }
}

impl TaggedWaits {
    pub(super) async fn slot(&self) -> Slot {
        Arc::clone(&self.slots).acquire_owned().await.ok()
    }

    /// Parks `request`, and cancels it at the deadline. The release may win that race.
    pub(super) async fn park(
        &self,
        client: &Client,
        _slot: Slot,
        request: Vec<u8>,
        deadline: Instant,
    ) -> Result<WaitOutcome, Cause> {
        let request = client.checked([&[op::TAG, 0, 0], &request[..]].concat())?;
        let commands = self.connection(client).await?;
        let ((reply_to, mut reply), tag) = (oneshot::channel(), Arc::<Tag>::default());
        _ = commands
            .send(Command::Park(request, Parked { tag: Arc::clone(&tag), reply_to, _slot }));

        let mut cancel = CancelOnDrop(Some((commands, tag)));
        let outcome = match timeout_at(deadline, &mut reply).await {
            Ok(outcome) => {
                cancel.0 = None;
                outcome
            }
            Err(_) => {
                drop(cancel);
                reply.await
            }
        };
        let closed = || Arc::new(io::Error::from(io::ErrorKind::ConnectionAborted));
        let outcome = outcome.unwrap_or_else(|_| Err(closed()));
        outcome.map_err(|error| Cause::lost_by_all(&client.shared.store, error))
    }

    async fn connection(&self, client: &Client) -> Result<mpsc::UnboundedSender<Command>, Cause> {
        let mut current = self.commands.lock().await;
        if let Some(commands) = current.as_ref().filter(|commands| !commands.is_closed()) {
            return Ok(commands.clone());
        }
        let (commands, queued) = mpsc::unbounded_channel();
        let mut driver =
            Driver { connection: client.open_another().await?, queued, parked: Slab::new() };
        tokio::spawn(async move {
            if let Err(error) = catch_panic(poll_fn(|cx| driver.poll(cx))).await {
                driver.fail_all(&Arc::new(error)).await;
            }
        });
        Ok(current.insert(commands).clone())
    }
}

struct CancelOnDrop(Option<(mpsc::UnboundedSender<Command>, Arc<Tag>)>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some((commands, tag)) = self.0.take() {
            _ = commands.send(Command::Cancel(tag));
        }
    }
}

struct Driver {
    connection: Connection,
    queued: mpsc::UnboundedReceiver<Command>,
    /// By tag.
    parked: Slab<Parked>,
}

impl Driver {
    /// Runs until the connection fails, or the last clone of the client is gone.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Poll::Ready(command) = self.queued.poll_recv(cx) {
            match command {
                Some(command) => self.send(command),
                None => return Poll::Ready(Ok(())),
            }
        }
        _ = self.connection.poll_flush(cx)?;
        let shape = Shape::fixed(WaitOutcome::TAGGED_LEN);
        while let Poll::Ready(reply) = self.connection.poll_reply(cx, shape)? {
            let reply = reply.ok().and_then(|reply| reply.first_chunk().copied());
            let (tag, outcome) = WaitOutcome::decode_tagged(reply.ok_or_else(unasked_reply)?)?;
            let call = self.parked.try_remove(tag.into()).ok_or_else(unasked_reply)?;
            _ = call.reply_to.send(Ok(outcome));
        }
        Poll::Pending
    }

    /// Gives `error` to every wait, including those that have not been sent yet.
    async fn fail_all(mut self, error: &Arc<io::Error>) {
        self.queued.close();
        // Unlike `try_recv`, this waits for one that another thread is just sending.
        while let Some(command) = self.queued.recv().await {
            if let Command::Park(_, call) = command {
                self.parked.insert(call);
            }
        }
        self.parked.drain().for_each(|call| _ = call.reply_to.send(Err(Arc::clone(error))));
    }

    fn send(&mut self, command: Command) {
        match command {
            Command::Park(mut request, call) => {
                let tag = *call.tag.get_or_init(|| self.parked.vacant_key() as u16);
                request[1..3].copy_from_slice(&tag.to_le_bytes());
                self.connection.queue(&request);
                self.parked.insert(call);
            }
            Command::Cancel(own) => {
                // If the reply has come meanwhile, the tag may be another call's by now.
                let is_own = |&&tag: &&u16| {
                    self.parked.get(tag.into()).is_some_and(|call| Arc::ptr_eq(&call.tag, &own))
                };
                if let Some([low, high]) = own.get().filter(is_own).map(|tag| tag.to_le_bytes()) {
                    self.connection.queue(&[op::CANCEL_TAG, low, high]);
                }
            }
        }
    }
}
