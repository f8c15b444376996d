use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use musterpoint_socket::{AnyStream, Endpoint, SocketStream, ToEndpoint};
use musterpoint_util::{Causes, deadline_in};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

use crate::destination::Destination;
use crate::{Connector, Error, Pauses, driver};

/// A connection that lasts this long was a success, and the pauses start afresh after it.
const STABLE_AFTER: Duration = Duration::from_secs(1);

type Greeting<T> =
    dyn FnMut(AnyStream, Endpoint) -> BoxFuture<'static, io::Result<T>> + Send + Sync;

/// A connection that is dialled and greeted again when it is next needed after a loss.
///
/// It never resends. Only its owner knows whether a request that may have arrived can be repeated.
///
/// Given a name from a registry, it also moves once its endpoint has been taken off that name and
/// another is there. It does so between calls, so work that is under way goes on.
///
/// ```no_run
/// use musterpoint_connector::{Connector, Reconnecting};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # async fn run() -> std::io::Result<()> {
/// let mut feed = Reconnecting::new(Connector::new(), "a:7000,b:7000", async |mut stream, _| {
///     stream.write_all(b"subscribe").await?;
///     Ok(stream)
/// })?
/// .on_change(|change| eprintln!("{change}"));
///
/// loop {
///     // `?` gives up once no server can be reached within the connector's timeout.
///     if let Ok(price) = feed.with(async |stream| stream.read_u64().await).await? {
///         println!("{price}");
///     }
/// }
/// # }
/// ```
pub struct Reconnecting<T> {
    connector: Connector,
    endpoints: Destination,
    greeting: Box<Greeting<T>>,
    observer: Box<dyn FnMut(Change) + Send + Sync>,
    /// Whether the greeting takes a Unix socket.
    takes_unix: bool,
    connection: Option<T>,
    /// Where the connection leads and since when, also while it is [lent](Self::lend).
    current: Option<(Endpoint, Instant)>,
    /// Whether that endpoint was on the list then, and did not come from a redirect.
    was_listed: bool,
    /// These carry on over short-lived connections, so a server that hangs up is not hammered.
    pauses: Pauses,
    next_dial: Instant,
}

/// What has happened to a [`Reconnecting`] connection.
#[derive(Debug)]
#[non_exhaustive]
pub enum Change {
    /// A connection has been made and greeted.
    #[non_exhaustive]
    Connected {
        /// Where it leads.
        endpoint: Endpoint,
    },
    /// The connection has been closed.
    #[non_exhaustive]
    Lost {
        /// Where it led.
        endpoint: Endpoint,
        /// Why it was closed.
        reason: io::Error,
    },
}

impl<T> Reconnecting<T> {
    /// Prepares to connect as [`Connector::connect_with_endpoint`] does. Nothing is dialled yet.
    ///
    /// # Errors
    ///
    /// If an endpoint or the connector's settings are invalid.
    pub fn new<F>(
        connector: Connector,
        endpoints: impl ToEndpoint,
        greeting: impl FnMut(TcpStream, Endpoint) -> F + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        F: Future<Output = io::Result<T>> + Send + 'static,
    {
        Self::over(connector, endpoints, greeting)
    }

    /// Like [`new`](Self::new), and takes `unix:PATH` too.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn new_any<F>(
        connector: Connector,
        endpoints: impl ToEndpoint,
        greeting: impl FnMut(AnyStream, Endpoint) -> F + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        F: Future<Output = io::Result<T>> + Send + 'static,
    {
        Self::over(connector, endpoints, greeting)
    }

    fn over<S: SocketStream, F>(
        connector: Connector,
        endpoints: impl ToEndpoint,
        mut greeting: impl FnMut(S, Endpoint) -> F + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        F: Future<Output = io::Result<T>> + Send + 'static,
    {
        Ok(Self {
            endpoints: connector.validate::<S>(endpoints)?,
            greeting: Box::new(move |stream, to| greeting(S::from_any(stream), to).boxed()),
            takes_unix: S::MAY_BE_UNIX,
            connection: None,
            observer: Box::new(drop),
            current: None,
            was_listed: false,
            pauses: connector.policy.retry.pauses(),
            next_dial: Instant::now(),
            connector,
        })
    }

    /// Calls `observer` each time that a connection is made or lost.
    #[must_use]
    pub fn on_change(self, observer: impl FnMut(Change) + Send + Sync + 'static) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Connects if need be, and runs `work` once. If that fails, the connection counts as lost.
    ///
    /// # Errors
    ///
    /// The outer error means that there was no connection, so `work` did not run. The inner one is
    /// that of `work`, whose request may or may not have arrived.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future during `work` closes the connection, so that a late reply is never
    /// taken for that of the next request. Use [`get`](Self::get) for work that is cancel safe.
    pub async fn with<R>(
        &mut self,
        work: impl AsyncFnOnce(&mut T) -> io::Result<R>,
    ) -> Result<io::Result<R>, Error> {
        self.get().await?;
        let mut unfinished = CloseOnCancel(Some(self));
        let this = unfinished.0.as_deref_mut().expect("it was set on the line above");
        let result = work(this.connection.as_mut().expect("it has just been made")).await;
        if let Err(error) = &result {
            this.lose(io::Error::new(error.kind(), error.to_string()));
        }
        unfinished.0 = None;
        Ok(result)
    }

    /// The connection, which is made first if there is none. Call [`lose`](Self::lose) if it fails.
    ///
    /// # Errors
    ///
    /// As for [`Connector::connect`]. The timeout covers the pause after a loss too. The next call
    /// tries again, after a pause.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe. A dial that is under way is dropped, and the next call begins another.
    pub async fn get(&mut self) -> Result<&mut T, Error> {
        let connection = self.lend(|_| {}).await?;
        Ok(self.connection.insert(connection))
    }

    /// Closes the connection, if there is one, and tells the observer why.
    pub fn lose(&mut self, reason: io::Error) {
        self.connection = None;
        let Some((endpoint, since)) = self.current.take() else { return };
        if since.elapsed() >= STABLE_AFTER {
            self.pauses = self.connector.policy.retry.pauses();
        }
        self.start_pause();
        self.report(Change::Lost { endpoint, reason });
    }

    /// Like [`get`](Self::get), for an owner who may keep the connection after it counts as lost.
    /// After each step that fails, `on_failure` can ask what every address has done so far.
    #[doc(hidden)]
    pub async fn lend(&mut self, on_failure: impl FnMut(&dyn Fn() -> Error)) -> Result<T, Error> {
        if self.poll_unlisted(&mut Context::from_waker(Waker::noop())).is_ready() {
            self.replace(io::Error::other(format!("it is no longer listed as {}", self.endpoints)));
        }
        match self.connection.take() {
            Some(connection) => Ok(connection),
            None => self.connect(on_failure).await,
        }
    }

    #[doc(hidden)]
    pub fn endpoints(&self) -> impl fmt::Display {
        &self.endpoints
    }

    /// Is ready once a list that is followed has other endpoints, and not that of the connection.
    #[doc(hidden)]
    pub fn poll_unlisted(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((own, _)) = self.current.as_ref().filter(|_| self.was_listed) else {
            return Poll::Pending;
        };
        loop {
            ready!(self.endpoints.poll_change(cx));
            if !self.endpoints.first().is_empty() && !self.endpoints.lists(own) {
                return Poll::Ready(());
            }
        }
    }

    /// Like [`lose`](Self::lose), for a connection that did its work, so the next needs no pause.
    #[doc(hidden)]
    pub fn replace(&mut self, reason: io::Error) {
        self.lose(reason);
        (self.pauses, self.next_dial) = (self.connector.policy.retry.pauses(), Instant::now());
    }

    /// Like [`lose`](Self::lose), for a server that still accepts, so the others are to come first.
    #[doc(hidden)]
    pub fn avoid(&mut self, reason: io::Error) {
        if let Some((at, _)) = &self.current {
            self.endpoints.put_last(at);
        }
        self.lose(reason);
    }

    async fn connect(&mut self, on_failure: impl FnMut(&dyn Fn() -> Error)) -> Result<T, Error> {
        let (start, timeout) = (Instant::now(), self.connector.policy.timeout);
        let pause = self.next_dial.saturating_duration_since(start).min(timeout / 2);
        match pause {
            // A caller that loops on an error must not keep its thread to itself.
            Duration::ZERO => tokio::task::coop::consume_budget().await,
            _ => sleep_until(start + pause).await,
        }
        let connector = self.connector.clone().timeout(timeout - pause);
        let mut greet = |stream, endpoint: Endpoint| {
            (self.greeting)(stream, endpoint.clone()).map_ok(|connection| (connection, endpoint))
        };
        let connected = if self.takes_unix {
            driver::run(&connector, &mut self.endpoints, greet, on_failure).await
        } else {
            let greet = |tcp: TcpStream, to| greet(tcp.into(), to);
            driver::run(&connector, &mut self.endpoints, greet, on_failure).await
        };
        let (connection, endpoint) = connected.inspect_err(|_| self.start_pause())?;
        self.report(Change::Connected { endpoint: endpoint.clone() });
        self.was_listed = self.endpoints.lists(&endpoint);
        self.current = Some((endpoint, Instant::now()));
        Ok(connection)
    }

    fn start_pause(&mut self) {
        self.next_dial = deadline_in(self.pauses.next().unwrap_or_default());
    }

    fn report(&mut self, change: Change) {
        tracing::debug!("{change}");
        (self.observer)(change);
    }
}

/// Closes the connection if the work on it is cancelled.
struct CloseOnCancel<'a, T>(Option<&'a mut Reconnecting<T>>);

impl<T> Drop for CloseOnCancel<'_, T> {
    fn drop(&mut self) {
        if let Some(owner) = &mut self.0 {
            owner.lose(io::Error::new(io::ErrorKind::Interrupted, "a request was cancelled"));
        }
    }
}

impl<T> fmt::Debug for Reconnecting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconnecting")
            .field("endpoints", &format_args!("{}", self.endpoints))
            .field("connected_to", &self.current.as_ref().map(|(endpoint, _)| endpoint))
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected { endpoint } => write!(f, "connected to {endpoint}"),
            Self::Lost { endpoint, reason } => {
                write!(f, "lost {endpoint}: {}", Causes(reason))
            }
        }
    }
}
