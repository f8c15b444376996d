use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use musterpoint_util::{Causes, IoCause};

use crate::throttle::Throttle;

/// A connection that a [`Server`](crate::Server) turned away or lost.
///
/// Its message has the whole chain of causes, on one line, with control characters escaped.
#[derive(thiserror::Error)]
#[error("connection from {peer}: {}", Causes(source.get_ref()))]
pub struct Failure<P: fmt::Display = SocketAddr> {
    peer: P,
    kind: FailureKind,
    source: IoCause,
}

impl<P: fmt::Display> fmt::Debug for Failure<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The class of a [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The peer is not on the allow-list.
    NotAllowed,
    /// The peer's address has [as many connections as it may](crate::Server::max_connections_per_address).
    TooManyConnections,
    /// The peer had sent nothing, and [had to make way](crate::Server::make_way_after).
    MadeWay,
    /// The greeting did not finish in time.
    GreetingTimedOut,
    /// The greeting returned an error, or a proxy sent no valid header.
    GreetingFailed,
    /// The handler returned an error.
    HandlerFailed,
    /// The greeting or the handler panicked. The error has the panic's message.
    Panicked,
}

impl<P: fmt::Display + Copy> Failure<P> {
    /// Who had connected.
    pub fn peer(&self) -> P {
        self.peer
    }

    /// The class of this failure.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// What went wrong.
    pub fn error(&self) -> &io::Error {
        self.source.get_ref()
    }
}

/// Logs failures without flooding, and hands every one to the observer.
pub(crate) struct Reporter<P: fmt::Display> {
    pub(crate) observer: Option<Box<dyn Fn(Failure<P>) + Send + Sync>>,
    /// Throttled separately, so that port scanners cannot crowd out the failures of real clients.
    greeting_warnings: Throttle,
    handler_warnings: Throttle,
}

impl<P: fmt::Display> Reporter<P> {
    pub(crate) fn new() -> Self {
        let period = Duration::from_secs(10);
        Self {
            observer: None,
            greeting_warnings: Throttle::new(5, period),
            handler_warnings: Throttle::new(20, period),
        }
    }

    pub(crate) fn report(&self, peer: P, kind: FailureKind, error: io::Error) {
        use io::ErrorKind::*;

        let throttle = match kind {
            FailureKind::HandlerFailed | FailureKind::Panicked => &self.handler_warnings,
            _ => &self.greeting_warnings,
        };
        // Windows may call it aborted, and macOS not connected.
        let hang_ups =
            [BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected, UnexpectedEof];
        if hang_ups.contains(&error.kind()) {
            tracing::debug!(%peer, cause = %Causes(&error), "a peer hung up");
        } else if let Some(suppressed) = throttle.allow_log() {
            let suppressed = (suppressed > 0).then_some(suppressed);
            tracing::warn!(%peer, cause = %Causes(&error), suppressed, "closed a connection");
        }
        if let Some(observer) = &self.observer {
            observer(Failure { peer, kind, source: error.into() });
        }
    }
}

/// Keeps the kind of the first I/O error in the chain, which tells a peer that has hung up.
pub(crate) fn into_io_error(error: impl Into<Box<dyn Error + Send + Sync>>) -> io::Error {
    error.into().downcast().map_or_else(
        |error: Box<dyn Error + Send + Sync>| {
            let kind =
                Causes(&*error).iter().find_map(|cause| cause.downcast_ref().map(io::Error::kind));
            io::Error::new(kind.unwrap_or(io::ErrorKind::Other), error)
        },
        |error| *error,
    )
}
