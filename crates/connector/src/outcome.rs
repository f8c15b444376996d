use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use musterpoint_socket::Endpoint;
use musterpoint_util::Causes;

use crate::Redirect;
use crate::dial::BadSetup;
use crate::machine::Address;

/// The last thing that happened to one address, or to the look-up.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub(crate) endpoint: Endpoint,
    pub(crate) addr: Option<Address>,
    pub(crate) step: Step,
    pub(crate) error: Arc<io::Error>,
}

/// A step on the way to a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Finding the addresses.
    Lookup,
    /// TCP's handshake, or connecting to a Unix socket.
    Connect,
    /// The caller's first exchange.
    Greeting,
}

impl Outcome {
    /// The entry of the list, or the endpoint from a [`Redirect`], that this belongs to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The address, unless the step is the look-up or the endpoint is a Unix socket.
    pub fn addr(&self) -> Option<SocketAddr> {
        self.addr?.tcp()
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
            (Step::Connect, kind) if self.addr == Some(Address::Unix) => match kind {
                NotFound => "the server has not started, or uses another path or working folder",
                ConnectionRefused => {
                    "nothing listens there; the server has ended, or it is no socket"
                }
                PermissionDenied => "this user may not write to the socket, or enter its folder",
                WouldBlock => "the server's accept queue is full",
                _ => return None,
            },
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
        match self.addr {
            None => write!(f, "name look-up: ")?,
            Some(Address::Tcp(addr)) => write!(f, "{addr}: ")?,
            Some(Address::Unix) => write!(f, "{}: ", self.endpoint)?,
        }
        if self.step == Step::Greeting {
            f.write_str("connected, but in the greeting: ")?;
        }
        Causes(&*self.error).fmt(f)
    }
}
