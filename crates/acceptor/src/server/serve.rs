//! The ways to give a server its greeting and its handler.

use std::error::Error;
use std::io;

use futures::{TryFutureExt, future};
use musterpoint_socket::SocketStream;
use musterpoint_util::deadline_in;

use super::{FIRST_BYTE_TIME, Server, accept_loop};
use crate::failure::into_io_error;
use crate::{Closing, ShutdownReport};

impl<S: SocketStream> Server<S> {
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
        handler: impl Fn(S, S::Peer) -> Handling + Send + Sync + 'static,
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
        greeting: impl Fn(S, S::Peer) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, S::Peer) -> Handling + Send + Sync + 'static,
    ) -> io::Result<()>
    where
        Greeting: Future<Output = io::Result<Greeted>> + Send + 'static,
        Greeted: Send + 'static,
        Handling: Future<Output = io::Result<()>> + Send + 'static,
    {
        // With no time to drain, cutting connections off is what the caller has asked for.
        let is_draining = !self.limits.drain_timeout.is_zero();
        let shutdown = accept_loop::run(self, greeting, handler).await?;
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
        handler: impl Fn(S, S::Peer, Closing) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport<S::Peer>>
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
        greeting: impl Fn(S, S::Peer) -> Greeting + Send + Sync + 'static,
        handler: impl Fn(Greeted, S::Peer, Closing) -> Handling + Send + Sync + 'static,
    ) -> io::Result<ShutdownReport<S::Peer>>
    where
        Greeting: Future<Output = Result<Greeted, GreetingError>> + Send + 'static,
        Greeted: Send + 'static,
        GreetingError: Into<Box<dyn Error + Send + Sync>> + 'static,
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let (closing, grace) = (self.closing(), FIRST_BYTE_TIME.min(self.limits.drain_timeout / 2));
        let closing = move || closing.not_before(deadline_in(grace));
        accept_loop::run(
            self,
            move |stream, peer| greeting(stream, peer).map_err(into_io_error),
            move |greeted, peer| handler(greeted, peer, closing()).map_err(into_io_error),
        )
        .await
    }
}
