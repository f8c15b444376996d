//! A server's settings. The modules here accept, admit and serve by them.

mod accept_loop;
mod admission;
mod connection;
#[cfg(feature = "proxy")]
mod proxy;
mod serve;
mod silent;
mod state;
mod tasks;

use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{self, BoxFuture};
use musterpoint_socket::SocketStream;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use self::admission::Admission;
pub use self::state::StatefulServer;
use crate::failure::Reporter;
use crate::{Acceptor, Cidr, Closing, Failure};

/// A client that speaks first does so at once. This leaves time to resend a lost packet.
pub(crate) const FIRST_BYTE_TIME: Duration = Duration::from_secs(1);

/// A serve loop that runs each connection in a task of its own.
///
/// ```no_run
/// use musterpoint_acceptor::{Acceptor, Server};
///
/// # async fn run(stop: impl Future<Output = ()> + Send + 'static) -> std::io::Result<()> {
/// Server::new(Acceptor::bind("*:7000").await?)
///     .allow(["10.0.0.0/8".parse()?])
///     .shutdown_on(stop)
///     .serve(|mut stream, _peer| async move {
///         let (mut reader, mut writer) = stream.split();
///         tokio::io::copy(&mut reader, &mut writer).await.map(drop)
///     })
///     .await
/// # }
/// ```
#[must_use = "a server does nothing until it is served"]
pub struct Server<S: SocketStream = TcpStream> {
    acceptor: Acceptor<S>,
    admission: Admission,
    limits: Limits,
    shutdown: BoxFuture<'static, ()>,
    reporter: Reporter<S::Peer>,
    closing: Closing,
    /// Dropping this completes `closing`.
    open: oneshot::Sender<()>,
}

#[derive(Debug, Clone, Copy)]
struct Limits {
    max_connections: usize,
    max_greetings: usize,
    spare_descriptors: usize,
    make_way_after: Duration,
    greeting_timeout: Duration,
    drain_timeout: Duration,
}

impl<S: SocketStream> Server<S> {
    /// A server that admits everyone and runs until it is dropped.
    pub fn new(acceptor: Acceptor<S>) -> Self {
        let (open, closing) = Closing::new();
        Self {
            acceptor,
            admission: Admission::default(),
            limits: Limits {
                max_connections: usize::MAX,
                max_greetings: 8192,
                spare_descriptors: 16,
                make_way_after: FIRST_BYTE_TIME,
                greeting_timeout: Duration::from_secs(10),
                drain_timeout: Duration::from_secs(30),
            },
            shutdown: future::pending().boxed(),
            reporter: Reporter::new(),
            closing,
            open,
        }
    }

    /// Admits only peers in these blocks and those of earlier calls. An empty list admits nobody.
    ///
    /// It does not concern a Unix socket, whose file's permissions say who may connect.
    pub fn allow(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.admission.allowed.get_or_insert_default().extend(blocks);
        self
    }

    /// Takes peers in these blocks, and those of earlier calls, for proxies.
    ///
    /// A proxy must begin each connection with a PROXY header of version 1 or 2. The client that it
    /// names is then the peer: for the allow-list, the caps, the logs, the greeting and the handler.
    /// A header that names none, as in a health check, leaves the proxy as the peer. From anyone
    /// else, a header is ordinary data.
    #[cfg(feature = "proxy")]
    pub fn trust_proxies(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.admission.proxies.extend(blocks);
        self
    }

    /// Closes further connections from an address while it has this many (at least 1) open.
    ///
    /// An IPv6 /64 counts as one address, as does one user on a Unix socket. There is no cap by
    /// default, since many clients can share an address.
    pub fn max_connections_per_address(mut self, connections: usize) -> Self {
        self.admission.max_per_address = Some(connections.max(1));
        self
    }

    /// How long a client that has sent nothing may keep its place once slots or descriptors have run
    /// out. The default is 1 s, and `Duration::MAX` is for ever.
    ///
    /// The time starts again whenever something is sent to it. For a [`TcpStream`] this needs Linux.
    pub fn make_way_after(mut self, silence: Duration) -> Self {
        self.limits.make_way_after = silence;
        self
    }

    /// Leaves this many descriptors to the rest of the process, or a sixteenth of its limit if that
    /// is less. The default is 16.
    pub fn spare_descriptors(mut self, descriptors: usize) -> Self {
        self.limits.spare_descriptors = descriptors;
        self
    }

    /// Has further connections wait while this many (at least 1) are open.
    ///
    /// There is no cap by default, since one below the size of a job deadlocks its barrier.
    /// Reaching the cap is logged as a warning, at most once a minute.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.limits.max_connections = connections.max(1);
        self
    }

    /// Like [`max_connections`](Self::max_connections), counting only connections that are still
    /// being greeted. The default is 8,192.
    pub fn max_greetings(mut self, greetings: usize) -> Self {
        self.limits.max_greetings = greetings.clamp(1, Semaphore::MAX_PERMITS);
        self
    }

    /// How long a greeting may take. The default is 10 s.
    pub fn greeting_timeout(mut self, timeout: Duration) -> Self {
        self.limits.greeting_timeout = timeout;
        self
    }

    /// When `signal` completes, closes the port, tells the handlers through [`Closing`], and waits
    /// for them and for the greetings.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = signal.map(drop).boxed();
        self
    }

    /// How long a shutdown waits before it cancels what is left. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.limits.drain_timeout = timeout;
        self
    }

    /// A future for the start of this server's shutdown, for handlers and for other tasks.
    pub fn closing(&self) -> Closing {
        self.closing.clone()
    }

    /// Calls `observer` for every failed connection, where the log shows only a sample.
    ///
    /// ```no_run
    /// # async fn run(server: musterpoint_acceptor::Server) -> std::io::Result<()> {
    /// let server = server.on_failure(|failure| eprintln!("{:?}: {failure}", failure.kind()));
    /// # Ok(())
    /// # }
    /// ```
    pub fn on_failure(
        mut self,
        observer: impl Fn(Failure<S::Peer>) + Send + Sync + 'static,
    ) -> Self {
        self.reporter.observer = Some(Box::new(observer));
        self
    }

    /// Gives each greeting and each handler a clone of `state`, as its last argument.
    ///
    /// ```no_run
    /// use std::net::SocketAddr;
    /// use std::sync::Arc;
    /// use musterpoint_acceptor::{Closing, Server};
    /// use tokio::{io::AsyncWriteExt, net::TcpStream};
    ///
    /// async fn handle(mut stream: TcpStream, _: SocketAddr, _: Closing, motto: Arc<str>) -> std::io::Result<()> {
    ///     stream.write_all(motto.as_bytes()).await
    /// }
    ///
    /// # async fn run(server: Server) -> std::io::Result<()> {
    /// server.with_state(Arc::from("festina lente")).run(handle).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn with_state<State: Clone + Send + Sync + 'static>(
        self,
        state: State,
    ) -> StatefulServer<State, S> {
        StatefulServer { server: self, state }
    }
}

impl<S: SocketStream> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (listeners, limits) = (&self.acceptor.listeners, &self.limits);
        f.debug_struct("Server")
            .field("listeners", listeners)
            .field("limits", limits)
            .finish_non_exhaustive()
    }
}
