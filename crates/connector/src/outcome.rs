use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use musterpoint_socket::Endpoint;
use musterpoint_util::Causes;

use crate::Redirect;
use crate::dial::BadSetup;

/// The last thing that happened to one address, or to the look-up.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub(crate) endpoint: Endpoint,
    pub(crate) addr: Option<SocketAddr>,
    pub(crate) step: Step,
    pub(crate) error: Arc<io::Error>,
}

/// A step on the way to a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Finding the addresses.
    Lookup,
    /// TCP's handshake.
    Connect,
    /// The caller's first exchange.
    Greeting,
}

impl Outcome {
    /// The entry of the list, or the endpoint from a [`Redirect`], that this belongs to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The address, unless the step is the look-up.
    pub fn addr(&self) -> Option<SocketAddr> {
        self.addr
    }

    /// The step that failed or stalled.
    pub fn step(&self) -> Step {
        self.step
    }

    /// What happened. A step that got no answer has the kind `TimedOut`.
    pub fn error(&self) -> &io::Error {
        &self.error
    }

    /// Whether the same step could succeed later. Names, routes and firewall rules all change
    /// while a cluster starts.
    pub(crate) fn is_retryable(&self) -> bool {
        use io::ErrorKind::*;
        match (self.step, self.error.kind()) {
            (Step::Lookup, kind) => kind != InvalidInput,
            (Step::Connect, kind) => kind != Unsupported && !self.is_bad_setup(),
            (Step::Greeting, _) if self.is_redirect() => true,
            (Step::Greeting, kind) => matches!(
                kind,
                BrokenPipe
                    | ConnectionAborted
                    | ConnectionReset
                    | HostUnreachable
                    | NetworkUnreachable
                    | NotConnected
                    | TimedOut
                    | UnexpectedEof
            ),
        }
    }

    fn is_bad_setup(&self) -> bool {
        self.error.get_ref().is_some_and(|inner| inner.is::<BadSetup>())
    }

    pub(crate) fn is_redirect(&self) -> bool {
        Redirect::in_error(&self.error).is_some()
    }

    pub(crate) fn likely_cause(&self) -> Option<&'static str> {
        use io::ErrorKind::*;
        Some(match (self.step, self.error.kind()) {
            _ if self.is_bad_setup() => return None,
            _ if self.is_redirect() => "every server sends clients elsewhere, as with no leader",
            (Step::Lookup, TimedOut) => "the DNS server is down or out of reach",
            (Step::Lookup, InvalidInput) => return None,
            (Step::Lookup, _) => "the name is misspelt, or is not in DNS yet",
            (Step::Connect, ConnectionRefused) => {
                "nothing listens on that port; the server has not started, or uses another port"
            }
            (Step::Connect, TimedOut) => {
                "a firewall drops the packets, the host is down, or its accept queue is full"
            }
            (Step::Connect, HostUnreachable | NetworkUnreachable) => {
                "the host is down, or there is no route to it"
            }
            (Step::Connect, AddrNotAvailable) => {
                "this host has no address of that family, or no free port"
            }
            (Step::Connect, PermissionDenied) => "a firewall or policy on this host forbids it",
            (Step::Greeting, TimedOut) => "the server is frozen, or speaks another protocol",
            (Step::Greeting, ConnectionReset | UnexpectedEof) => {
                "the server does not admit this client, or speaks another protocol"
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.addr, self.step) {
            (None, _) => write!(f, "name look-up: ")?,
            (Some(addr), Step::Greeting) => write!(f, "{addr}: connected, but in the greeting: ")?,
            (Some(addr), _) => write!(f, "{addr}: ")?,
        }
        Causes(&*self.error).fmt(f)
    }
}
