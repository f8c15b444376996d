//! The server's side, for one connection.

mod session;

use std::io;
use std::time::Duration;

use musterpoint_framing::Typed;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use self::session::Session;
use crate::MAX_IN_FLIGHT;
use crate::link::Link;

/// Answers the calls on `connection` with the defaults. See [`Responder::serve`].
///
/// # Errors
///
/// As for [`Responder::serve`].
///
/// # Cancel safety
///
/// As for [`Responder::serve`].
pub fn serve<S, Request, Reply, Handling>(
    connection: Typed<S, Request, Reply>,
    closing: impl Future<Output = ()>,
    handler: impl FnMut(Request) -> Handling,
) -> impl Future<Output = io::Result<()>>
where
    S: AsyncRead + AsyncWrite + Unpin,
    Request: DeserializeOwned,
    Reply: Serialize,
    Handling: Future<Output = Reply>,
{
    Responder::new().serve(connection, closing, handler)
}

/// Settings for answering the calls of one connection. At a limit, further requests are left unread.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Responder {
    max_in_flight: usize,
    max_in_flight_bytes: usize,
    idle_timeout: Option<Duration>,
}

impl Default for Responder {
    fn default() -> Self {
        Self { max_in_flight: MAX_IN_FLIGHT, max_in_flight_bytes: 64 << 20, idle_timeout: None }
    }
}

impl Responder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many handlers (at least 1) may run at once. The default is 1,024.
    ///
    /// A client that sends more has its cancellations held up behind them, and its close too.
    pub fn max_in_flight(self, calls: usize) -> Self {
        Self { max_in_flight: calls.max(1), ..self }
    }

    /// No handler starts while the requests of those that run are this long. The default is 64 MiB.
    pub fn max_in_flight_bytes(self, bytes: usize) -> Self {
        Self { max_in_flight_bytes: bytes.max(1), ..self }
    }

    /// Asks a client to close once no handler has run for this long, which fails no call. If as
    /// much time passes again, it is closed, with any replies that it has not read.
    ///
    /// There is no limit by default.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// Runs `handler` for each request, many at once, until the client closes the connection.
    ///
    /// A handler's future is dropped if its caller cancels, times out or is gone. Its panic fails
    /// only that call. Handlers share this task, so they can borrow, and should spawn heavy work.
    ///
    /// When `closing` completes, the client is asked to take further calls elsewhere. Those that it
    /// has sent are still answered.
    ///
    /// # Errors
    ///
    /// If the connection fails with calls in flight, or the client breaks the protocol.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection and drops every handler.
    pub fn serve<S, Request, Reply, Handling>(
        self,
        connection: Typed<S, Request, Reply>,
        closing: impl Future<Output = ()>,
        handler: impl FnMut(Request) -> Handling,
    ) -> impl Future<Output = io::Result<()>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
        Request: DeserializeOwned,
        Reply: Serialize,
        Handling: Future<Output = Reply>,
    {
        Session::new(Link::new(connection), self).run(closing, handler)
    }
}
