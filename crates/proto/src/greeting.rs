//! The start of a connection, from either end.

use std::io;

use bytes::Buf;
use musterpoint_util::{Printable, tls};

use crate::wire::{
    DISCOVERY_KEY, Limits, NO, ProtocolViolation, VALIDATE, VERSION, YES, op, put_field,
};

/// A fatal `protocol_version` alert, from which PyTorch's client concludes that TLS is off.
const NO_TLS_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 0x46];

/// What a client has learnt about its server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dialect {
    /// Whether it is Musterpoint's, and not PyTorch's.
    pub is_native: bool,
    /// What the server allows in one request.
    pub limits: Limits,
}

/// Why a client connects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// To use the store.
    Client {
        /// Its process id, which the status shows.
        pid: u32,
    },
    /// To look at the status, which does not keep an idle store from resetting.
    Observer,
}

/// A client's side of the greeting: send [`request`](Self::request), read exactly
/// [`reply_len`](Self::reply_len) bytes, and pass the outcome to [`handle_input`](Self::handle_input).
#[derive(Debug)]
pub struct Greeting {
    role: Role,
    step: Step,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    /// Asks for the key that only our server has.
    Discover,
    /// Checks that a server without that key is a store at all. PyTorch 2.4 has no PING for this.
    Confirm,
    Hello,
    /// Reads the rest of HELLO's reply, whose form depends on the version.
    Limits,
    /// Reads the echo of the PING that went with HELLO.
    Echo(Dialect, u32),
}

impl Greeting {
    /// The greeting of a new connection.
    pub fn new(role: Role) -> Self {
        Self { role, step: Step::Discover }
    }

    /// What to send now, in one write. It may be nothing.
    pub fn request(&self) -> Vec<u8> {
        let mut request = Vec::new();
        match self.step {
            Step::Discover => {
                request.extend([&VALIDATE[..], &[op::CHECK], &1_u64.to_le_bytes()].concat());
                put_field(&mut request, &[DISCOVERY_KEY]);
            }
            Step::Confirm => request.extend([&[op::CHECK][..], &0_u64.to_le_bytes()].concat()),
            Step::Hello => {
                request.push(op::HELLO);
                request.extend(VERSION.to_le_bytes());
                if let Role::Client { pid } = self.role {
                    request.push(op::PING);
                    request.extend(pid.to_le_bytes());
                }
            }
            Step::Limits | Step::Echo(..) => {}
        }
        request
    }

    /// How many bytes to read next.
    pub fn reply_len(&self) -> usize {
        match self.step {
            Step::Discover | Step::Confirm => 1,
            Step::Hello => 4,
            Step::Limits => Limits::ENCODED_LEN + 8,
            Step::Echo(..) => 4,
        }
    }

    /// Gives the dialect once the greeting is complete. An error's kind tells whether to retry.
    pub fn handle_input(&mut self, reply: io::Result<Vec<u8>>) -> io::Result<Option<Dialect>> {
        let mut reply = &reply.map_err(|error| self.explain(error))?[..];
        let not_a_store = || invalid("the server does not speak the store's protocol");
        self.step = match (self.step, reply) {
            (Step::Discover, [YES]) => Step::Hello,
            (Step::Discover, [NO]) => Step::Confirm,
            (Step::Discover, &[first]) if first == tls::REQUIRED[0] => {
                return Err(invalid("the server requires TLS, and this client sent plain text"));
            }
            (Step::Confirm, [YES]) => {
                return Ok(Some(Dialect { is_native: false, limits: Limits::PYTORCH }));
            }
            (Step::Hello, _) => match reply.get_u32_le() {
                VERSION => Step::Limits,
                other => return Err(ProtocolViolation::Version(other).into()),
            },
            (Step::Limits, _) => {
                match (Limits::decode(&mut reply), reply.get_u64_le(), self.role) {
                    (_, limit @ 1.., Role::Client { .. }) => {
                        return Err(OpenFileLimit(limit).into());
                    }
                    (limits, ..) => {
                        return Ok(self.after_hello(Dialect { is_native: true, limits }));
                    }
                }
            }
            (Step::Echo(dialect, pid), _) if reply == pid.to_le_bytes() => {
                return Ok(Some(dialect));
            }
            (Step::Discover | Step::Confirm | Step::Echo(..), _) => return Err(not_a_store()),
        };
        Ok(None)
    }

    /// Adds the likely cause to an error of the connection itself.
    fn explain(&self, error: io::Error) -> io::Error {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        match (self.step, error.kind()) {
            (Step::Discover, kind @ (ConnectionReset | UnexpectedEof)) => io::Error::new(
                kind,
                "the server closed the connection, as it does for a client that it does not admit, \
                 or if it is PyTorch's and older than 2.2",
            ),
            (_, UnexpectedEof) => io::Error::new(UnexpectedEof, "the server closed the connection"),
            _ => error,
        }
    }

    fn after_hello(&mut self, dialect: Dialect) -> Option<Dialect> {
        let Role::Client { pid } = self.role else { return Some(dialect) };
        self.step = Step::Echo(dialect, pid);
        None
    }
}

/// A server has too few descriptors left to take another client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the store is at its limit of {0} open files; `ulimit -n` on its host raises the limit")]
pub struct OpenFileLimit(pub u64);

impl From<OpenFileLimit> for io::Error {
    fn from(limit: OpenFileLimit) -> Self {
        // A connector retries this kind, and the shortage may pass.
        Self::new(io::ErrorKind::ConnectionAborted, limit)
    }
}

/// What the first bytes of a connection show to the server.
#[derive(Debug)]
pub enum Opening<'a> {
    /// Too little to tell.
    Incomplete,
    /// A client of the store, and the bytes that followed its VALIDATE.
    Validated(&'a [u8]),
    /// Someone else, who is sent `reply` and then closed.
    Refused {
        /// What such a peer understands as a refusal.
        reply: &'static [u8],
        /// What to log.
        error: io::Error,
    },
}

impl<'a> Opening<'a> {
    /// Judges all that has been received so far.
    pub fn of(received: &'a [u8]) -> Self {
        let refused = |reply, message: String| Self::Refused { reply, error: invalid(message) };
        match received {
            _ if received.starts_with(&VALIDATE) => Self::Validated(&received[VALIDATE.len()..]),
            _ if VALIDATE.starts_with(received) => Self::Incomplete,
            [tls::HANDSHAKE, ..] => {
                refused(&NO_TLS_ALERT, "the client uses TLS, and this server does not".into())
            }
            // Those versions start with a request: a low opcode, and a small 64-bit length.
            [0..=11, _, _, 0, 0, 0, 0, 0, 0, ..] => refused(
                &[],
                "the client sent no VALIDATE, so it is probably PyTorch 2.1 or older; \
                 this store needs PyTorch 2.2 or later"
                    .into(),
            ),
            _ => {
                let start = Printable(&received[..received.len().min(16)]);
                refused(&[], format!("not a store client: it began with \"{start}\""))
            }
        }
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
