//! The client, and the plumbing that its calls share.

mod barrier;
mod builder;
mod connection;
mod features;
mod keys;
mod parking;
mod pipeline;
mod queues;
mod waits;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use musterpoint_connector::{Endpoint, ToEndpoint};
use musterpoint_proto::greeting::Dialect;
use musterpoint_proto::kv::reply::{Reply, Shape};
use musterpoint_proto::wire::{op, put_field};
use musterpoint_util::{deadline_in, timeout_at};
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use self::builder::ClientBuilder;
use self::features::Features;
use self::parking::Parking;
use self::pipeline::Pipeline;
use crate::error::{Awaited, Cause, Error};

/// How long after its deadline a call may spend on learning what was missing.
const GRACE: Duration = Duration::from_millis(100);
/// A request that changes nothing and has a one-byte reply. PyTorch 2.4 has no PING.
const ROUND_TRIP: [u8; 9] = [op::CHECK, 0, 0, 0, 0, 0, 0, 0, 0];

/// A client of a store, ours or PyTorch's. Clones are cheap and share the connection.
///
/// Concurrent calls are pipelined. A call that has to wait does so on another connection, so it
/// delays no other.
///
/// A client never reconnects or repeats a request, since a restarted store has lost its keys.
/// Once the connection is lost, every call fails with [`Disconnected`](crate::ErrorKind).
///
/// ```
/// use std::time::Duration;
/// use musterpoint_store::{Client, ErrorKind, Server};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let server = Server::bind("127.0.0.1:0").await?;
/// let store = Client::connect(server.local_addr()).await?.with_prefix("job-7");
/// assert_eq!(store.add("started", 1).await?, 1);
///
/// let hasty = store.with_timeout(Duration::from_millis(20));
/// let error = hasty.wait(["started", "config"]).await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::TimedOut);
/// assert_eq!(error.absent_keys(), ["config"]);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Every call can fail as [`TimedOut`](crate::ErrorKind::TimedOut),
/// [`Disconnected`](crate::ErrorKind::Disconnected) or [`TooLarge`](crate::ErrorKind::TooLarge).
/// Writes and waits are [`Refused`](crate::ErrorKind::Refused) when the store is full.
///
/// # Deadlines and cancel safety
///
/// Every call ends at the client's [timeout](Self::with_timeout), and is cancel safe: the client
/// stays usable, a wait is withdrawn, and a write is applied once or not at all. When a write
/// returns `Ok`, the server has it.
#[derive(Debug, Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// Starts and ends with a slash, as PyTorch spells it.
    prefix: Bytes,
    timeout: Duration,
}

#[derive(Debug)]
struct Shared {
    builder: ClientBuilder,
    store: Endpoint,
    /// Further connections go here, since the name may lead to another server by then.
    addr: SocketAddr,
    dialect: Dialect,
    features: Features,
    pipeline: Pipeline,
    parking: Parking,
    runtime: tokio::runtime::Handle,
}

impl Client {
    /// Connects with the defaults. See [`ClientBuilder::connect`].
    ///
    /// # Errors
    ///
    /// [`Connect`](crate::ErrorKind::Connect) if no store has answered within 300 s.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: dropping the future leaves nothing open.
    pub async fn connect(endpoint: impl ToEndpoint) -> Result<Self, Error> {
        Self::builder().connect(endpoint).await
    }

    /// Settings for a client.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// A clone whose keys are under `prefix`, as with PyTorch's `PrefixStore`.
    #[must_use]
    pub fn with_prefix(&self, prefix: impl AsRef<[u8]>) -> Self {
        Self { prefix: [&self.prefix[..], prefix.as_ref(), b"/"].concat().into(), ..self.clone() }
    }

    /// A clone whose calls each end after `timeout`.
    ///
    /// A call that waits for others takes up to 100 ms more to ask the server what is missing.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Waits for a round trip to the server. [Cancel safe](Self#deadlines-and-cancel-safety).
    pub async fn ping(&self) -> Result<(), Error> {
        self.timed(self.round_trip()).await
    }

    /// Waits until the connection is lost, with no deadline and with no call of its own.
    ///
    /// The error says why, and is the one that later calls give. A host that has fallen silent is
    /// noticed by the connector's [keepalive](musterpoint_connector::Keepalive).
    ///
    /// ```no_run
    /// # async fn work() {}
    /// # async fn run(store: musterpoint_store::Client) -> std::io::Result<()> {
    /// tokio::select! {
    ///     () = work() => Ok(()),
    ///     error = store.closed() => Err(error.into()),
    /// }
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn closed(&self) -> Error {
        self.disconnected().await.into()
    }

    async fn round_trip(&self) -> Result<(), Cause> {
        self.call(ROUND_TRIP.into(), Shape::fixed(1)).await.map(drop)
    }

    fn is_pytorch(&self) -> bool {
        !self.shared.dialect.is_native
    }

    /// Encodes a request that starts with one key, and refuses it if the server would.
    fn keyed(&self, opcode: u8, key: &[u8], values: &[&[u8]]) -> Result<Vec<u8>, Cause> {
        let values_len: usize = values.iter().map(|value| 8 + value.len()).sum();
        let mut request = Vec::with_capacity(32 + self.prefix.len() + key.len() + values_len);
        request.push(opcode);
        put_field(&mut request, &[&self.prefix, key]);
        values.iter().for_each(|value| put_field(&mut request, &[value]));
        self.checked(request)
    }

    /// Like [`Self::keyed`], for a list of keys, each of which may have a value.
    fn listed<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &self,
        opcode: u8,
        items: impl IntoIterator<Item = (K, Option<V>)>,
    ) -> Result<Vec<u8>, Cause> {
        let (mut request, mut count) = (vec![opcode; 9], 0);
        for (key, value) in items {
            put_field(&mut request, &[&self.prefix, key.as_ref()]);
            value.inspect(|value| put_field(&mut request, &[value.as_ref()]));
            count += 1;
        }
        (&mut request[1..9]).put_u64_le(count);
        self.checked(request)
    }

    fn key_list(&self, opcode: u8, keys: &[impl AsRef<[u8]>]) -> Result<Vec<u8>, Cause> {
        self.listed(opcode, keys.iter().map(|key| (key, None::<&[u8]>)))
    }

    fn checked(&self, request: Vec<u8>) -> Result<Vec<u8>, Cause> {
        self.shared.dialect.limits.check(&request).map(|()| request).map_err(Cause::TooLarge)
    }

    async fn call(&self, request: Vec<u8>, shape: Shape) -> Result<Bytes, Cause> {
        let mut reply = self.shared.pipeline.submit(request, shape).await;
        self.receive(&mut reply).await
    }

    /// Like [`Self::call`], and returns only once the server has applied the request.
    async fn write(&self, mut request: Vec<u8>, mut shape: Shape) -> Result<Bytes, Cause> {
        if !self.is_pytorch() {
            shape.verdict = true;
        } else if shape.is_empty() {
            // PyTorch's server does not answer this write, but it does answer in order.
            request.extend(ROUND_TRIP);
            shape = Shape::fixed(1);
        }
        self.call(request, shape).await
    }

    async fn receive(&self, reply: &mut oneshot::Receiver<Reply>) -> Result<Bytes, Cause> {
        match reply.await {
            Ok(reply) => reply.map_err(Cause::Refused),
            Err(_) => Err(self.disconnected().await),
        }
    }

    /// Completes when the shared connection is lost.
    async fn disconnected(&self) -> Cause {
        Cause::lost_by_all(&self.shared.store, self.shared.pipeline.loss().await)
    }

    async fn timed<T>(&self, call: impl Future<Output = Result<T, Cause>>) -> Result<T, Error> {
        Ok(self.until(self.deadline(), call).await?)
    }

    async fn until<T>(
        &self,
        deadline: Instant,
        call: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, Cause> {
        timeout_at(deadline, call).await.unwrap_or_else(|_| Err(self.no_answer()))
    }

    /// Like [`Self::until`], for the steps around a wait.
    async fn with_grace<T>(
        &self,
        deadline: Instant,
        call: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, Cause> {
        self.until(deadline + GRACE, call).await
    }

    fn waited_for(&self, awaited: Awaited) -> Cause {
        Cause::Waited { timeout: self.timeout, awaited }
    }

    fn no_answer(&self) -> Cause {
        Cause::NoAnswer { store: self.shared.store.clone(), timeout: self.timeout }
    }

    fn deadline(&self) -> Instant {
        deadline_in(self.timeout)
    }
}
