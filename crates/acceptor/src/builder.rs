use std::net::SocketAddr;
#[cfg(unix)]
use std::os::fd::OwnedFd as OwnedSocket;
#[cfg(windows)]
use std::os::windows::io::OwnedSocket;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use musterpoint_socket::internal::{endpoints_of, order_addresses};
use musterpoint_socket::{
    AnyStream, Endpoint, Family, Resolver, SocketOptions, SocketStream, SystemResolver, ToEndpoint,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::bind::Binder;
use crate::error::Cause;
use crate::listeners::Listeners;
use crate::{Acceptor, Error, adopt};

/// Settings for an [`Acceptor`].
///
/// ```no_run
/// use musterpoint_acceptor::{Acceptor, Family};
///
/// # async fn run() -> std::io::Result<()> {
/// let acceptor = Acceptor::builder().family(Family::Ipv4Only).backlog(128).bind("*:7000").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct AcceptorBuilder {
    binder: Binder,
    resolver: Arc<dyn Resolver>,
    lookup_timeout: Duration,
    #[cfg(unix)]
    file_mode: Option<u32>,
    #[cfg(all(unix, feature = "restart"))]
    restart: Option<crate::Restart>,
}

impl Default for AcceptorBuilder {
    fn default() -> Self {
        Self {
            binder: Binder {
                family: Family::default(),
                options: SocketOptions::default(),
                backlog: i32::MAX,
                reuse_address: true,
                configure: None,
            },
            resolver: Arc::new(SystemResolver),
            lookup_timeout: Duration::from_secs(30),
            #[cfg(unix)]
            file_mode: None,
            #[cfg(all(unix, feature = "restart"))]
            restart: None,
        }
    }
}

impl AcceptorBuilder {
    /// Which IP versions to listen on, and which is reported first.
    pub fn family(mut self, family: Family) -> Self {
        self.binder.family = family;
        self
    }

    /// The options of accepted connections.
    pub fn socket_options(mut self, options: SocketOptions) -> Self {
        self.binder.options = options;
        self
    }

    /// How many connections may queue. The default is the most that the system allows.
    pub fn backlog(mut self, connections: u32) -> Self {
        self.binder.backlog = connections.try_into().unwrap_or(i32::MAX);
        self
    }

    /// Whether a port can be bound while an earlier server's connections linger, as by default.
    ///
    /// That is `SO_REUSEADDR`, which on Windows would also bind a port that another server is
    /// using. There, `true` sets `SO_EXCLUSIVEADDRUSE` instead, and `false` sets neither. No other
    /// socket can take over an exclusive port, but Windows may refuse to bind it again until the
    /// earlier server's connections have ended.
    pub fn reuse_address(mut self, reuse: bool) -> Self {
        self.binder.reuse_address = reuse;
        self
    }

    /// Calls `hook` with each new socket and the address that it is about to be bound to.
    ///
    /// It runs after every other option is set, and not for a socket that is adopted. Its error
    /// rules that address out. `socket2::SockRef` reaches the options that tokio does not.
    ///
    /// ```
    /// # #[cfg(unix)]
    /// let builder = musterpoint_acceptor::Acceptor::builder()
    ///     .configure_socket(|socket, _addr| socket.set_reuseport(true));
    /// ```
    pub fn configure_socket(
        mut self,
        hook: impl Fn(&TcpSocket, SocketAddr) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.binder.configure = Some(Arc::new(hook));
        self
    }

    /// Replaces the system's resolver.
    pub fn resolver(mut self, resolver: impl Resolver) -> Self {
        self.resolver = Arc::new(resolver);
        self
    }

    /// How long looking up a name may take. The default is 30 s.
    pub fn lookup_timeout(mut self, timeout: Duration) -> Self {
        self.lookup_timeout = timeout;
        self
    }

    /// The permissions of a Unix socket's file, such as `0o660`. Connecting takes the one to write.
    ///
    /// The default follows the umask, whose usual value admits only this user.
    #[cfg(unix)]
    pub fn file_mode(mut self, mode: u32) -> Self {
        self.file_mode = Some(mode);
        self
    }

    /// Hands the sockets to a successor at each restart, and takes a predecessor's or systemd's
    /// where they have the addresses that are asked for.
    #[cfg(all(unix, feature = "restart"))]
    pub fn restart(mut self, restart: crate::Restart) -> Self {
        self.restart = Some(restart);
        self
    }

    /// Listens on `endpoint`.
    ///
    /// A name is bound on each of its addresses that this host has, all on one port. `*` is one
    /// dual-stack socket, or an IPv4 one on a host without IPv6.
    ///
    /// # Errors
    ///
    /// [`InvalidEndpoint`](crate::ErrorKind::InvalidEndpoint) or
    /// [`Lookup`](crate::ErrorKind::Lookup) if the endpoint gives no address,
    /// [`AddrInUse`](crate::ErrorKind::AddrInUse) if every port that it allows is taken, and
    /// [`Io`](crate::ErrorKind::Io) if the system refuses every address for another reason.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete bound nothing.
    pub async fn bind(&self, endpoint: impl ToEndpoint) -> Result<Acceptor, Error> {
        let endpoints = endpoints_of::<TcpStream>(endpoint);
        self.bind_all(&[endpoints.and_then(Endpoint::try_from).map_err(Cause::Endpoint)?]).await
    }

    /// Listens on each of `endpoints`, which may be `unix:PATH` too.
    ///
    /// A socket file that nobody listens on is replaced. The new one stays when the acceptor is
    /// dropped, since a successor may have the socket.
    ///
    /// ```no_run
    /// # async fn run() -> std::io::Result<()> {
    /// let acceptor = musterpoint_acceptor::Acceptor::bind_any("*:7000,unix:/run/app.sock").await?;
    /// let (stream, peer) = acceptor.accept().await?;
    /// println!("{peer} has the user id {:?}", peer.user_id());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind). It is [`AddrInUse`](crate::ErrorKind::AddrInUse) too if a path
    /// has a live socket, or anything that is no socket.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete listens on nothing.
    pub async fn bind_any(&self, endpoints: impl ToEndpoint) -> Result<Acceptor<AnyStream>, Error> {
        self.bind_all(&endpoints_of::<AnyStream>(endpoints).map_err(Cause::Endpoint)?).await
    }

    /// Takes over all the sockets that systemd has passed, or gives `None` if it has passed none.
    ///
    /// ```no_run
    /// # async fn run() -> std::io::Result<()> {
    /// let builder = musterpoint_acceptor::Acceptor::builder();
    /// let acceptor = match builder.adopt_from_systemd()? {
    ///     Some(acceptor) => acceptor,
    ///     None => builder.bind_any("localhost:7000").await?,
    /// };
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`UnsuitableSocket`](crate::ErrorKind::UnsuitableSocket) if one is not a listening stream
    /// socket.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[cfg(all(unix, feature = "restart"))]
    pub fn adopt_from_systemd(&self) -> Result<Option<Acceptor<AnyStream>>, Error> {
        let mut listeners = Listeners::default();
        let is_any = self.adopt_all(crate::inherited::take_from_systemd()?, &mut listeners)?;
        is_any.then(|| self.finish(listeners, Origin::Systemd)).transpose()
    }

    /// Takes over a TCP socket that is already bound, and perhaps listening.
    ///
    /// ```no_run
    /// # async fn run() -> std::io::Result<()> {
    /// let socket = std::net::TcpListener::bind("127.0.0.1:7000")?;
    /// let acceptor = musterpoint_acceptor::Acceptor::builder().adopt(socket, Some(7000))?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`UnsuitableSocket`](crate::ErrorKind::UnsuitableSocket) if it is not a bound TCP socket, is
    /// connected, or is not on `expected_port`. [`Io`](crate::ErrorKind::Io) if it cannot listen.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn adopt(
        &self,
        socket: impl Into<OwnedSocket>,
        expected_port: Option<u16>,
    ) -> Result<Acceptor, Error> {
        let socket = adopt::listen(socket.into().into(), expected_port, self.binder.backlog)?;
        let listener = TcpListener::from_std(socket.into()).map_err(Cause::io)?;
        self.adopt_listener(listener)
    }

    /// Takes over a tokio listener, with the connections in its queue. Its backlog stays as it is.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the system cannot tell its address.
    pub fn adopt_listener(&self, listener: TcpListener) -> Result<Acceptor, Error> {
        let mut listeners = Listeners::default();
        listeners.options = Some(self.binder.options);
        listeners.add_tcp(listener).map_err(Cause::io)?;
        self.finish(listeners, Origin::Program)
    }

    async fn bind_all<S: SocketStream>(
        &self,
        endpoints: &[Endpoint],
    ) -> Result<Acceptor<S>, Error> {
        let mut listeners = Listeners::default();
        // Linux copies a listener's options to its connections, which saves five calls on each.
        listeners.options = cfg!(not(target_os = "linux")).then_some(self.binder.options);
        listeners.has_new_ports = endpoints.iter().all(|endpoint| endpoint.ports() == (0..=0));
        for endpoint in endpoints {
            let addrs = self.addresses(endpoint).await?;
            #[cfg(all(unix, feature = "restart"))]
            if self.restart.is_some()
                && self.adopt_all(crate::inherited::take(endpoint, &addrs), &mut listeners)?
            {
                if let (Some(path), Some(mode)) = (endpoint.path(), self.file_mode) {
                    crate::unix::set_mode(path, mode)
                        .map_err(|error| Cause::unix(endpoint, error))?;
                }
                continue;
            }
            #[cfg(unix)]
            if let Some(path) = endpoint.path() {
                let bound = crate::unix::listen(path, self.file_mode, self.binder.backlog).await;
                let added = bound.and_then(|listener| listeners.add_unix(listener));
                added.map_err(|error| Cause::unix(endpoint, error))?;
                continue;
            }
            let bound = self.binder.listen_on_first_free(&addrs, endpoint.ports());
            for listener in bound.map_err(|errors| Cause::bind(endpoint.clone(), errors))? {
                listeners.add_tcp(listener).map_err(Cause::io)?;
            }
        }
        self.finish(listeners, Origin::Program)
    }

    async fn addresses(&self, endpoint: &Endpoint) -> Result<Vec<SocketAddr>, Cause> {
        let addrs = match endpoint.socket_addr() {
            Some(addr) if addr.is_ipv6() && addr.ip().is_unspecified() => Ok(vec![addr]),
            Some(addr) => order_addresses(self.binder.family, [addr], endpoint.port()),
            None if endpoint.path().is_some() => Ok(Vec::new()),
            None => {
                let lookup = self.resolver.resolve(&endpoint.host());
                musterpoint_util::timeout(self.lookup_timeout, lookup)
                    .await
                    .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
                    .and_then(|found| order_addresses(self.binder.family, found, endpoint.port()))
            }
        };
        addrs.map_err(|error| Cause::Lookup { endpoint: endpoint.clone(), source: error.into() })
    }

    /// Gives whether there were any.
    #[cfg(all(unix, feature = "restart"))]
    fn adopt_all(
        &self,
        sockets: Vec<socket2::Socket>,
        into: &mut Listeners,
    ) -> Result<bool, Cause> {
        let is_any = !sockets.is_empty();
        for socket in sockets {
            (into.options, into.has_new_ports) = (Some(self.binder.options), false);
            adopt::add(socket, self.binder.backlog, into)?;
        }
        Ok(is_any)
    }

    #[cfg(all(unix, feature = "restart"))]
    fn finish<S: SocketStream>(&self, all: Listeners, from: Origin) -> Result<Acceptor<S>, Error> {
        let registered = self.restart.as_ref().map(|restart| restart.register(&all, from));
        let mut acceptor = Acceptor::new(all);
        acceptor.restart = registered.transpose().map_err(Cause::io)?;
        Ok(acceptor)
    }

    #[cfg(not(all(unix, feature = "restart")))]
    fn finish<S: SocketStream>(&self, all: Listeners, _: Origin) -> Result<Acceptor<S>, Error> {
        Ok(Acceptor::new(all))
    }
}

/// Who has opened an acceptor's sockets. A successor finds them again in the same way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    #[cfg(all(unix, feature = "restart"))]
    Systemd,
    Program,
}

impl fmt::Debug for AcceptorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AcceptorBuilder").field("binder", &self.binder).finish_non_exhaustive()
    }
}
