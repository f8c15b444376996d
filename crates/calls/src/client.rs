mod connection;
mod driver;
mod queue;
#[cfg(feature = "tower")]
pub(crate) mod service;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_connector::Reconnecting;
use musterpoint_framing::Typed;
use musterpoint_util::{deadline_in, timeout_at};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::driver::Source;
use self::queue::Caller;
use crate::error::Cause;
use crate::{Error, MAX_IN_FLIGHT};

/// Longer than a connector's by default, whose error says more about a server that is not there.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Makes calls, many at once on one connection. Clones share that, and it closes with the last.
///
/// No request is ever sent twice. After an error,
/// [`may_have_been_delivered`](Error::may_have_been_delivered) says whether it is safe to repeat.
///
/// ```no_run
/// use musterpoint_calls::Client;
/// use musterpoint_connector::{Connector, Reconnecting};
/// use musterpoint_framing::Framed;
///
/// # async fn run() -> std::io::Result<()> {
/// let greet = async |stream, _| Ok(Framed::new(stream).postcard());
/// let client = Client::reconnecting(Reconnecting::new(Connector::new(), "a:7000,b:7000", greet)?);
/// let length: usize = client.call("how long is this?".to_owned()).await?;
/// # Ok(())
/// # }
/// ```
pub struct Client<Request, Reply> {
    caller: Arc<Caller<Request, Reply>>,
    slots: Arc<Semaphore>,
    timeout: Duration,
}

impl<Request, Reply> Client<Request, Reply>
where
    Request: Serialize + Send + 'static,
    Reply: DeserializeOwned + Send + 'static,
{
    /// Calls over `connection`, until that ends or its server begins to close.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new<S>(connection: Typed<S, Reply, Request>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        Self::start(Source::Once(Box::new(connection)))
    }

    /// Connects when a call needs it, and again after a loss.
    ///
    /// When a server begins to close, new calls go to a new connection while those in flight
    /// finish, so none fails. The same happens if a call is given up after 10 s with no word from
    /// the server, or if the server is taken off the registered name that led to it.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn reconnecting<S>(server: Reconnecting<Typed<S, Reply, Request>>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        Self::start(Source::Reconnecting(Box::new(server)))
    }

    fn start<S>(source: Source<Typed<S, Reply, Request>>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (caller, queue) = queue::new();
        tokio::spawn(driver::run(source, queue));
        let slots = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        Self { caller: Arc::new(caller), slots, timeout: DEFAULT_TIMEOUT }
    }
}

impl<Request, Reply> Client<Request, Reply> {
    /// A clone whose calls may take this long, with waiting and connecting. The default is 60 s.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Lets this client and its later clones have this many calls (at least 1) in flight. Further
    /// ones wait their turn. The default is 1,024.
    #[must_use]
    pub fn max_in_flight(self, calls: usize) -> Self {
        Self { slots: Arc::new(Semaphore::new(calls.clamp(1, Semaphore::MAX_PERMITS))), ..self }
    }

    /// Sends `request`, and waits for its reply.
    ///
    /// # Errors
    ///
    /// Of any [kind](crate::ErrorKind). An error of the service's own belongs in the reply's type.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the request, or has the server drop its handler. Other calls
    /// go on.
    pub async fn call(&self, request: Request) -> Result<Reply, Error> {
        let deadline = deadline_in(self.timeout);
        let _slot = match self.slots.try_acquire() {
            Ok(slot) => Ok(slot),
            Err(_) => {
                let waiting = Box::pin(timeout_at(deadline, self.slots.acquire()));
                waiting.await.map_err(|_| Cause::Crowded(self.timeout))?
            }
        };
        self.call_in_slot(request, deadline).await
    }

    async fn call_in_slot(&self, request: Request, deadline: Instant) -> Result<Reply, Error> {
        let mut call = self.caller.submit(request, deadline)?;
        let outcome = timeout_at(deadline, &mut call).await;
        Ok(outcome.unwrap_or_else(|_| call.give_up(self.timeout))?)
    }
}

impl<Request, Reply> Clone for Client<Request, Reply> {
    fn clone(&self) -> Self {
        Self {
            caller: Arc::clone(&self.caller),
            slots: Arc::clone(&self.slots),
            timeout: self.timeout,
        }
    }
}

impl<Request, Reply> fmt::Debug for Client<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
