use std::error::Error;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use futures::channel::oneshot;
use futures::future::{self, BoxFuture, OptionFuture};
use futures::{FutureExt, TryFutureExt};
use musterpoint_util::{lock, timeout};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tracing::Instrument;

use crate::acceptor::WARNING_PERIOD;
use crate::connection::Shared;
use crate::failure::{Reporter, into_io_error};
use crate::tasks::Tasks;
use crate::throttle::Throttle;
use crate::{Acceptor, Cidr, Closing, Failure, FailureKind, ShutdownReport};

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
pub struct Server {
    acceptor: Acceptor,
    /// `None` admits everyone.
    allowed: Option<Vec<Cidr>>,
    max_connections: usize,
    max_greetings: usize,
    greeting_timeout: Duration,
    drain_timeout: Duration,
    shutdown: BoxFuture<'static, ()>,
    reporter: Reporter,
    closing: Closing,
    /// Dropping this completes `closing`.
    open: oneshot::Sender<()>,
}

impl Server {
    /// A server that admits everyone and runs until it is dropped.
    pub fn new(acceptor: Acceptor) -> Self {
        let (open, closing) = Closing::new();
        Self {
            acceptor,
            allowed: None,
            max_connections: usize::MAX,
            max_greetings: 8192,
            greeting_timeout: Duration::from_secs(10),
            drain_timeout: Duration::from_secs(30),
            shutdown: future::pending().boxed(),
            reporter: Reporter::new(),
            closing,
            open,
        }
    }

    /// Admits only peers in these blocks and those of earlier calls. An empty list admits nobody.
    pub fn allow(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.allowed.get_or_insert_default().extend(blocks);
        self
    }

    /// Leaves further connections in the kernel's queue while this many (at least 1) are open.
    ///
    /// There is no cap by default, since one below the size of a job deadlocks its barrier.
    /// Reaching the cap is logged as a warning, at most once a minute.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = connections.max(1);
        self
    }

    /// Like [`max_connections`](Self::max_connections), counting only connections that are still
    /// being greeted. The default is 8,192.
    pub fn max_greetings(mut self, greetings: usize) -> Self {
        self.max_greetings = greetings.clamp(1, Semaphore::MAX_PERMITS);
        self
    }

    /// How long a greeting may take. The default is 10 s.
    pub fn greeting_timeout(mut self, timeout: Duration) -> Self {
        self.greeting_timeout = timeout;
        self
    }

    /// When `signal` completes, closes the port, ends greetings, tells the handlers through
    /// [`Closing`], and waits for them.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = signal.map(drop).boxed();
        self
    }

    /// How long a shutdown waits before it cancels the handlers. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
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
    pub fn on_failure(mut self, observer: impl Fn(Failure) + Send + Sync + 'static) -> Self {
        self.reporter.observer = Some(Box::new(observer));
        self
    }

    /// Runs `handler` on each connection. Its errors and panics end only that connection.
    ///
    /// Returns after a shutdown, and logs a warning if that had to cut connections off.
    /// [`run`](Self::run) returns them instead, and takes handlers with other types of error.
    ///
    /// # Errors
    ///
    /// If the listening socket fails. The handlers are drained first, as in a shutdown.
    ///
    /// A panic in the [observer](Self::on_failure), or in the destructor of a cancelled greeting or
    /// handler, cannot go to the observer. It is logged, and is the error after the shutdown.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the port and cancels every handler.
    pub async fn serve<Handling>(
        self,
        handler: impl Fn(TcpStream, SocketAddr) -> Handling + Send + Sync + 'static,
    ) -> io::Result<()>
    where
        Handling: Future<Output = io::Result<()>> + Send + 'static,
    {
        self.serve_with(|stream, _| future::ok(stream), handler).await
    }

    /// Like [`serve`](Self::serve), with a first exchange whose result `handler` receives.
    ///
    /// Greetings run concurrently, capped and timed, so a silent peer holds nobody up.
    ///
    /// ```no_run
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// # async fn run(server: musterpoint_acceptor::Server) -> std::io::Result<()> {
    /// let greeting = |mut stream: tokio::net::TcpStream, _peer| async move {
    ///     Ok((stream.read_u8().await?, stream))
    /// };
    /// server
    ///     .serve_with(greeting, |(version, mut stream), _peer| async move {
    ///         stream.write_u8(version).await
    ///     })
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    ///
    /// # Cancel safety
    ///
    /// As for [`serve`](Self::serve).
    pub async fn serve_with<Greeting, Greeted, Handling>(
        self,
        greeting: impl Fn(TcpStream, SocketAddr) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, SocketAddr) -> Handling + Send + Sync + 'static,
    ) -> io::Result<()>
    where
        Greeting: Future<Output = io::Result<Greeted>> + Send + 'static,
        Greeted: Send + 'static,
        Handling: Future<Output = io::Result<()>> + Send + 'static,
    {
        // With no time to drain, cutting connections off is what the caller has asked for.
        let is_draining = !self.drain_timeout.is_zero();
        let shutdown = self.accept_and_drain(greeting, handler).await?;
        if is_draining && !shutdown.cut_off().is_empty() {
            tracing::warn!("{shutdown}");
        }
        Ok(())
    }

    /// Like [`serve`](Self::serve), and gives each handler a [`Closing`] and the caller a report.
    ///
    /// A handler may fail with an `io::Error`, an `anyhow::Error`, a boxed error or any other.
    /// anyhow hides the kind of an I/O error that has no context, so a peer that hangs up is then
    /// logged as a warning.
    ///
    /// ```no_run
    /// use std::error::Error;
    /// use std::net::SocketAddr;
    /// use musterpoint_acceptor::{Closing, Server};
    /// use tokio::{io::AsyncReadExt, net::TcpStream};
    ///
    /// async fn handle(
    ///     mut stream: TcpStream,
    ///     peer: SocketAddr,
    ///     closing: Closing,
    /// ) -> Result<(), Box<dyn Error + Send + Sync>> {
    ///     while let Some(code) = closing.interrupt(stream.read_u32()).await {
    ///         println!("{peer} says {}", char::try_from(code?)?);
    ///     }
    ///     Ok(())
    /// }
    ///
    /// # async fn run(server: Server) -> std::io::Result<()> {
    /// let shutdown = server.run(handle).await?;
    /// eprintln!("{shutdown}");
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    ///
    /// # Cancel safety
    ///
    /// As for [`serve`](Self::serve).
    pub async fn run<Handling, E>(
        self,
        handler: impl Fn(TcpStream, SocketAddr, Closing) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport>
    where
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        self.run_with(|stream, _| future::ok::<_, io::Error>(stream), handler).await
    }

    /// Like [`run`](Self::run), with a greeting as in [`serve_with`](Self::serve_with).
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    ///
    /// # Cancel safety
    ///
    /// As for [`serve`](Self::serve).
    pub async fn run_with<Greeting, Greeted, GreetingError, Handling, E>(
        self,
        greeting: impl Fn(TcpStream, SocketAddr) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, SocketAddr, Closing) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport>
    where
        Greeting: Future<Output = Result<Greeted, GreetingError>> + Send + 'static,
        Greeted: Send + 'static,
        GreetingError: Into<Box<dyn Error + Send + Sync>> + 'static,
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let closing = self.closing();
        self.accept_and_drain(
            move |stream, peer| greeting(stream, peer).map_err(into_io_error),
            move |greeted, peer| handler(greeted, peer, closing.clone()).map_err(into_io_error),
        )
        .await
    }

    async fn accept_and_drain<Greeting, Greeted, Handling>(
        self,
        greeting: impl Fn(TcpStream, SocketAddr) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, SocketAddr) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport>
    where
        Greeting: Future<Output = io::Result<Greeted>> + Send + 'static,
        Greeted: Send + 'static,
        Handling: Future<Output = io::Result<()>> + Send + 'static,
    {
        let Self { acceptor, allowed, mut shutdown, reporter, greeting_timeout, closing, .. } =
            self;
        let greeting_slots = Arc::new(Semaphore::new(self.max_greetings));
        let cut_off = Mutex::default();
        let shared =
            Arc::new(Shared { greeting, handler, greeting_timeout, reporter, closing, cut_off });
        let mut connections = Tasks::default();
        let [connection_warnings, greeting_warnings] =
            [(); 2].map(|()| Throttle::new(1, WARNING_PERIOD));

        let accepting = async {
            loop {
                while connections.len() >= self.max_connections {
                    if connections.try_join_next().is_none() {
                        if connection_warnings.allow_log().is_some() {
                            tracing::warn!(
                                max_connections = self.max_connections,
                                "every connection slot is taken, so new connections must wait",
                            );
                        }
                        connections.join_next().await;
                    }
                }
                if greeting_slots.available_permits() == 0
                    && greeting_warnings.allow_log().is_some()
                {
                    tracing::warn!(
                        max_greetings = self.max_greetings,
                        "every greeting slot is taken, so new connections must wait",
                    );
                }
                let slot =
                    Arc::clone(&greeting_slots).acquire_owned().await.map_err(io::Error::other)?;
                let (stream, peer) = loop {
                    tokio::select! {
                        biased;
                        Some(()) = connections.join_next() => {}
                        accepted = acceptor.accept() => break accepted?,
                    }
                };
                if allowed.as_ref().is_some_and(|all| !all.iter().any(|b| b.contains(peer.ip()))) {
                    let error = io::Error::other("the address is not on the allow-list");
                    shared.reporter.report(peer, FailureKind::NotAllowed, error);
                    continue;
                }
                // The greeting has its own allocation, which is freed once it has finished.
                let opening = Box::pin(Arc::clone(&shared).open(stream, peer, slot));
                let serving = opening.then(|handling| OptionFuture::from(handling).map(drop));
                connections.spawn(serving.instrument(tracing::debug_span!("connection", %peer)));
            }
        };
        let result = tokio::select! {
            biased;
            () = &mut shutdown => Ok(()),
            failed = accepting => failed,
        };

        drop(acceptor);
        while connections.try_join_next().is_some() {}
        let being_greeted = self.max_greetings - greeting_slots.available_permits();
        let open = connections.len().saturating_sub(being_greeted);
        drop(self.open);
        let drained = async { while connections.join_next().await.is_some() {} };
        _ = timeout(self.drain_timeout, drained).await;
        let result = result.and(connections.shutdown().await);
        let cut_off = std::mem::take(&mut *lock(&shared.cut_off));
        result.map(|()| ShutdownReport { finished: open.saturating_sub(cut_off.len()), cut_off })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("acceptor", &self.acceptor).finish_non_exhaustive()
    }
}
