use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use musterpoint_socket::internal::or_recv_buffer_size;
use musterpoint_socket::{
    AnyStream, Endpoint, Family, Resolver, SocketOptions, SocketStream, ToEndpoint,
};
use tokio::net::{TcpSocket, TcpStream};

use crate::destination::Destination;
use crate::error::Cause;
use crate::machine::Policy;
use crate::{Error, Retry, driver};

/// Connects with the defaults of [`Connector`]: it keeps trying for 30 s.
///
/// ```no_run
/// # async fn run() -> std::io::Result<()> {
/// let stream = musterpoint_connector::connect("localhost:7000").await?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// As for [`Connector::connect`].
///
/// # Cancel safety
///
/// As for [`Connector::connect`].
pub async fn connect(endpoint: impl ToEndpoint) -> Result<TcpStream, Error> {
    Connector::new().connect(endpoint).await
}

/// Like [`connect`], and takes `unix:PATH` too.
///
/// ```no_run
/// # async fn run() -> std::io::Result<()> {
/// let stream = musterpoint_connector::connect_any("unix:/run/app.sock,localhost:7000").await?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// As for [`Connector::connect`].
///
/// # Cancel safety
///
/// As for [`Connector::connect`].
pub async fn connect_any(endpoint: impl ToEndpoint) -> Result<AnyStream, Error> {
    Connector::new().connect_any(endpoint).await
}

/// Settings for connecting, cheap to clone and to reuse.
///
/// Each attempt looks the name up afresh and races its addresses as RFC 8305 describes.
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_connector::{Connector, Family};
///
/// # async fn run() -> std::io::Result<()> {
/// let connector = Connector::new().timeout(Duration::from_secs(600)).family(Family::PreferIpv4);
/// let stream = connector.connect("localhost:7000").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Connector {
    pub(crate) policy: Policy,
    /// Whether the policy's timeout is the caller's own.
    has_timeout: bool,
    pub(crate) family: Family,
    pub(crate) options: SocketOptions,
    pub(crate) local_addr: Option<SocketAddr>,
    pub(crate) resolver: Option<Arc<dyn Resolver>>,
    pub(crate) configure: Option<Arc<Configure>>,
}

type Configure = dyn Fn(&TcpSocket, SocketAddr) -> io::Result<()> + Send + Sync;

impl Connector {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// One deadline over every look-up, connect and greeting. The default is 30 s.
    ///
    /// `Duration::MAX` waits for ever. Less than 25 ms counts as 25 ms, so that one attempt is made.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        (self.policy.timeout, self.has_timeout) = (timeout, true);
        self
    }

    /// The timeout, if the caller has set one. An upper layer does not replace that.
    #[doc(hidden)]
    pub fn stated_timeout(&self) -> Option<Duration> {
        self.has_timeout.then_some(self.policy.timeout)
    }

    /// Ends after `limit`, or sooner if the caller's own timeout says so.
    #[doc(hidden)]
    pub fn within(self, limit: Duration) -> Self {
        let timeout = self.stated_timeout().map_or(limit, |own| own.min(limit));
        self.timeout(timeout)
    }

    /// Sets the size of the receive buffer, unless the caller has.
    #[doc(hidden)]
    pub fn or_recv_buffer_size(self, bytes: usize) -> Self {
        Self { options: or_recv_buffer_size(self.options, bytes), ..self }
    }

    /// Gives up on a single look-up, or on one address's connect and greeting, after this long.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.policy.attempt_timeout = timeout;
        self
    }

    /// How long to pause between attempts.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.policy.retry = retry;
        self
    }

    /// How long a silent address or endpoint has before the next is tried beside it.
    ///
    /// The default is 250 ms. Less than 10 ms counts as 10 ms, as RFC 8305 requires.
    pub fn stagger(mut self, delay: Duration) -> Self {
        self.policy.stagger = delay.max(Duration::from_millis(10));
        self
    }

    /// Whether another address of a name may be greeted beside a silent greeting, as by default.
    ///
    /// Turn it off for a greeting that must not reach one server twice. A frozen server then holds
    /// its name up until the [`attempt_timeout`](Self::attempt_timeout).
    pub fn overlap_greetings(mut self, overlap: bool) -> Self {
        self.policy.overlaps_greetings = overlap;
        self
    }

    /// How often a "still waiting" warning is logged, at most every 100 ms. The default is 10 s.
    pub fn report_interval(mut self, interval: Duration) -> Self {
        self.policy.report_interval = interval.max(Duration::from_millis(100));
        self
    }

    /// Which IP versions to use, and which to try first.
    pub fn family(mut self, family: Family) -> Self {
        self.family = family;
        self
    }

    /// The options of the connection.
    pub fn socket_options(mut self, options: SocketOptions) -> Self {
        self.options = options;
        self
    }

    /// Calls `hook` with each new socket and the address that it is about to connect to.
    ///
    /// It runs after the [`socket_options`](Self::socket_options) are set, and before any bind. Its
    /// error rules that address out. `socket2::SockRef` reaches the options that tokio does not.
    ///
    /// ```
    /// # #[cfg(target_os = "linux")]
    /// let connector = musterpoint_connector::Connector::new()
    ///     .configure_socket(|socket, _addr| socket.bind_device(Some(b"eth1")));
    /// ```
    pub fn configure_socket(
        mut self,
        hook: impl Fn(&TcpSocket, SocketAddr) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.configure = Some(Arc::new(hook));
        self
    }

    /// Connects from this address, and so only to its family. Port 0 means any port.
    pub fn bind_to(mut self, addr: SocketAddr) -> Self {
        self.local_addr = Some(addr);
        self
    }

    /// Replaces the system's resolver.
    pub fn resolver(mut self, resolver: impl Resolver) -> Self {
        self.resolver = Some(Arc::new(resolver));
        self
    }

    /// Connects to `endpoint`. An unspecified address, such as `0.0.0.0`, means this host.
    ///
    /// Given a list, such as `a:7000,b:7000`, it connects to any one entry. Each starts once the
    /// one before has failed or has had its [`stagger`](Self::stagger), and all share the deadline.
    /// A name from a registry is such a list, and is followed as it changes.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) at the deadline, and
    /// [`Failed`](crate::ErrorKind::Failed) if retrying cannot help or is off.
    /// [`InvalidEndpoint`](crate::ErrorKind::InvalidEndpoint) and
    /// [`InvalidSettings`](crate::ErrorKind::InvalidSettings) come before any attempt.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes its sockets, and it spawns no task. See
    /// [`SystemResolver`](musterpoint_socket::SystemResolver) for a look-up that is under way.
    pub async fn connect(&self, endpoint: impl ToEndpoint) -> Result<TcpStream, Error> {
        self.connect_with(endpoint, futures::future::ok).await
    }

    /// Connects and runs `greeting`, a first exchange, inside the same deadline and retry loop.
    ///
    /// A greeting that fails because the connection was reset, closed or timed out is retried on a
    /// new one, as is one that returns a [`Redirect`](crate::Redirect). Any other error rules its
    /// endpoint out.
    ///
    /// Only the winner among a name's addresses is greeted, unless it stays silent: another address
    /// is then tried beside it, after 1 s by default, or 10 s if that is of the other IP version.
    /// The entries of a list do not wait for each other's greetings beyond their stagger. So
    /// several greetings may be under way, and the first to succeed closes the others. See
    /// [`overlap_greetings`](Self::overlap_greetings).
    ///
    /// ```no_run
    /// # use musterpoint_connector::Connector;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// # async fn run() -> std::io::Result<()> {
    /// let (stream, version) = Connector::new()
    ///     .connect_with("localhost:7000", |mut stream| async move {
    ///         stream.write_all(b"hello").await?;
    ///         let version = stream.read_u8().await?;
    ///         Ok((stream, version))
    ///     })
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect). The greeting's own error is in [`Error::outcomes`].
    ///
    /// # Cancel safety
    ///
    /// As for [`connect`](Self::connect). A greeting that is under way is dropped.
    pub async fn connect_with<T, Greeting>(
        &self,
        endpoint: impl ToEndpoint,
        mut greeting: impl FnMut(TcpStream) -> Greeting,
    ) -> Result<T, Error>
    where
        Greeting: Future<Output = io::Result<T>>,
    {
        self.connect_with_endpoint(endpoint, move |stream, _| greeting(stream)).await
    }

    /// Like [`connect_with`](Self::connect_with), and tells `greeting` which endpoint it has
    /// reached, as TLS needs for checking a host name.
    ///
    /// # Errors
    ///
    /// As for [`connect_with`](Self::connect_with).
    ///
    /// # Cancel safety
    ///
    /// As for [`connect_with`](Self::connect_with).
    pub async fn connect_with_endpoint<T, Greeting>(
        &self,
        endpoint: impl ToEndpoint,
        greeting: impl FnMut(TcpStream, Endpoint) -> Greeting,
    ) -> Result<T, Error>
    where
        Greeting: Future<Output = io::Result<T>>,
    {
        self.connect_as(endpoint, greeting, |_| {}).await
    }

    /// Like [`connect`](Self::connect), and takes `unix:PATH` too. The settings for TCP do not
    /// apply to that.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    ///
    /// # Cancel safety
    ///
    /// As for [`connect`](Self::connect).
    pub async fn connect_any(&self, endpoint: impl ToEndpoint) -> Result<AnyStream, Error> {
        self.connect_any_with(endpoint, |stream, _| futures::future::ok(stream)).await
    }

    /// Like [`connect_with_endpoint`](Self::connect_with_endpoint), and takes `unix:PATH` too.
    ///
    /// # Errors
    ///
    /// As for [`connect_with`](Self::connect_with).
    ///
    /// # Cancel safety
    ///
    /// As for [`connect_with`](Self::connect_with).
    pub async fn connect_any_with<T, Greeting>(
        &self,
        endpoint: impl ToEndpoint,
        greeting: impl FnMut(AnyStream, Endpoint) -> Greeting,
    ) -> Result<T, Error>
    where
        Greeting: Future<Output = io::Result<T>>,
    {
        self.connect_as(endpoint, greeting, |_| {}).await
    }

    /// After each step that fails, `on_failure` can ask what every address has done so far.
    #[doc(hidden)]
    pub async fn connect_as<S: SocketStream, T, Greeting>(
        &self,
        endpoint: impl ToEndpoint,
        greeting: impl FnMut(S, Endpoint) -> Greeting,
        on_failure: impl FnMut(&dyn Fn() -> Error),
    ) -> Result<T, Error>
    where
        Greeting: Future<Output = io::Result<T>>,
    {
        let mut destination = self.validate::<S>(endpoint)?;
        driver::run(self, &mut destination, greeting, on_failure).await
    }

    pub(crate) fn validate<S: SocketStream>(
        &self,
        endpoints: impl ToEndpoint,
    ) -> Result<Destination, Cause> {
        let endpoints = Destination::new::<S>(endpoints).map_err(Cause::Endpoint)?;
        match (self.family, self.local_addr) {
            (Family::Ipv4Only, Some(SocketAddr::V6(_)))
            | (Family::Ipv6Only, Some(SocketAddr::V4(_))) => {
                Err(Cause::Settings("the local address is of the family that is ruled out"))
            }
            _ if self.policy.attempt_timeout.is_zero() => {
                Err(Cause::Settings("the attempt timeout must be above zero"))
            }
            _ => self.policy.retry.validate().map(|()| endpoints).map_err(Cause::Settings),
        }
    }

    pub(crate) fn usable_family(&self) -> Family {
        match self.local_addr {
            Some(SocketAddr::V4(_)) => Family::Ipv4Only,
            Some(SocketAddr::V6(_)) => Family::Ipv6Only,
            None => self.family,
        }
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("policy", &self.policy)
            .field("family", &self.family)
            .field("options", &self.options)
            .field("local_addr", &self.local_addr)
            .finish_non_exhaustive()
    }
}
