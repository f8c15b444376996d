//! A client's side of the greeting.

use std::io;

use bytes::Buf;
use musterpoint_util::tls;

use super::{CHALLENGE, Denial, EMPTY_CHECK, OpenFileLimit, discovery_check, invalid, verdict};
use crate::token::{Nonce, Proof, Purpose, Token};
use crate::wire::{Limits, NO, ProtocolViolation, VALIDATE, VERSION, YES, op};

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
    /// To be a node of the store's round. Its workers come from the same place, and have no token.
    Member,
}

/// Send the [`request`](Self::take_request), read exactly [`reply_len`](Self::reply_len) bytes, and
/// pass the outcome to [`handle_input`](Self::handle_input).
#[derive(Debug)]
pub struct Greeting {
    role: Role,
    awaited: Awaited,
    request: Vec<u8>,
}

/// What a [`Greeting`] needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GreetingStep {
    /// Another request and reply.
    Exchange,
    /// A call of [`Greeting::prove`] with this, the server's nonce, and then an exchange.
    Prove(Nonce),
    /// Nothing.
    Done(Dialect),
}

#[derive(Debug)]
enum Awaited {
    /// Whether the server has the key that only ours has.
    Discovery,
    /// The answer to the empty CHECK. It shows that a server without that key is a store at all,
    /// for which PyTorch 2.4 has no PING.
    Confirmation {
        is_native: bool,
    },
    ChallengeVersion,
    ChallengeNonce,
    Verdict(Box<Transcript>),
    ServerProof(Box<Transcript>),
    Version,
    /// The rest of HELLO's reply, whose form depends on the version.
    Limits,
    /// The echo of the PING that went with HELLO.
    Echo(Dialect, u32),
}

#[derive(Debug)]
struct Transcript {
    token: Token,
    bytes: Vec<u8>,
}

impl Greeting {
    /// The greeting of a new connection.
    pub fn new(role: Role) -> Self {
        let request = [&VALIDATE[..], &discovery_check(), &EMPTY_CHECK].concat();
        Self { role, awaited: Awaited::Discovery, request }
    }

    /// What to send now, in one write. It may be nothing.
    pub fn take_request(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.request)
    }

    /// How many bytes to read next.
    pub fn reply_len(&self) -> usize {
        match self.awaited {
            Awaited::Discovery | Awaited::Confirmation { .. } | Awaited::Verdict(_) => 1,
            Awaited::ChallengeVersion | Awaited::Version | Awaited::Echo(..) => 4,
            Awaited::ChallengeNonce => size_of::<Nonce>(),
            Awaited::ServerProof(_) => size_of::<Proof>(),
            Awaited::Limits => Limits::ENCODED_LEN + 8,
        }
    }

    /// An error ends the greeting, and its kind tells whether to retry.
    pub fn handle_input(&mut self, reply: io::Result<Vec<u8>>) -> io::Result<GreetingStep> {
        let mut reply = &reply.map_err(|error| self.explain(error))?[..];
        self.awaited = match (std::mem::replace(&mut self.awaited, Awaited::Discovery), reply) {
            (Awaited::Discovery, &[found @ (YES | NO)]) => {
                Awaited::Confirmation { is_native: found == YES }
            }
            (Awaited::Discovery, &[first]) if first == tls::REQUIRED[0] => {
                return Err(invalid("the server requires TLS, and this client sent plain text"));
            }
            (Awaited::Confirmation { is_native: false }, [YES]) => {
                return Ok(GreetingStep::Done(Dialect {
                    is_native: false,
                    limits: Limits::PYTORCH,
                }));
            }
            (Awaited::Confirmation { is_native: true }, [YES]) => {
                self.say_hello();
                Awaited::Version
            }
            (Awaited::Confirmation { is_native: true }, [CHALLENGE]) => Awaited::ChallengeVersion,
            (Awaited::ChallengeVersion, _) => {
                check_version(reply).map(|()| Awaited::ChallengeNonce)?
            }
            (Awaited::ChallengeNonce, _) if let Ok(nonce) = reply.try_into() => {
                return Ok(GreetingStep::Prove(nonce));
            }
            (Awaited::Verdict(transcript), [verdict::ADMITTED]) => Awaited::ServerProof(transcript),
            (Awaited::Verdict(_), [verdict::WRONG_TOKEN]) => return Err(Denial::WrongToken.into()),
            (Awaited::Verdict(_), [verdict::SERVER_HAS_NO_TOKEN]) => {
                return Err(Denial::ServerHasNoToken.into());
            }
            (Awaited::ServerProof(sent), _) => {
                let is_proven = sent.token.accepts(reply, Purpose::Server, &[&sent.bytes]);
                is_proven.then_some(Awaited::Version).ok_or(Denial::FalseServer)?
            }
            (Awaited::Version, _) => check_version(reply).map(|()| Awaited::Limits)?,
            (Awaited::Limits, _) => {
                let dialect = Dialect { is_native: true, limits: Limits::decode(&mut reply) };
                match (self.role, reply.get_u64_le()) {
                    (Role::Client { .. }, limit @ 1..) => return Err(OpenFileLimit(limit).into()),
                    (Role::Client { pid }, 0) => Awaited::Echo(dialect, pid),
                    (Role::Observer | Role::Member, _) => return Ok(GreetingStep::Done(dialect)),
                }
            }
            (Awaited::Echo(dialect, pid), _) if reply == pid.to_le_bytes() => {
                return Ok(GreetingStep::Done(dialect));
            }
            _ => return Err(invalid("the server does not speak the store's protocol")),
        };
        Ok(GreetingStep::Exchange)
    }

    /// Answers the server's nonce. HELLO goes along, so a proof costs no round trip.
    pub fn prove(&mut self, token: Token, theirs: Nonce, own: Nonce) {
        let claim = [&[op::PROOF, u8::from(self.role == Role::Member)][..], &own].concat();
        let bytes = [&theirs[..], &claim].concat();
        self.request = [claim, token.prove(Purpose::Client, &[&bytes]).into()].concat();
        self.say_hello();
        self.awaited = Awaited::Verdict(Box::new(Transcript { token, bytes }));
    }

    fn say_hello(&mut self) {
        self.request.push(op::HELLO);
        self.request.extend(VERSION.to_le_bytes());
        if let Role::Client { pid } = self.role {
            self.request.push(op::PING);
            self.request.extend(pid.to_le_bytes());
        }
    }

    /// Adds the likely cause to an error of the connection itself.
    fn explain(&self, error: io::Error) -> io::Error {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        match (&self.awaited, error.kind()) {
            (Awaited::Discovery, kind @ (ConnectionReset | UnexpectedEof)) => io::Error::new(
                kind,
                "the server closed the connection, as it does for a client that it does not admit, \
                 or if it is PyTorch's and older than 2.2",
            ),
            (_, UnexpectedEof) => io::Error::new(UnexpectedEof, "the server closed the connection"),
            _ => error,
        }
    }
}

fn check_version(mut reply: &[u8]) -> Result<(), ProtocolViolation> {
    match reply.get_u32_le() {
        VERSION => Ok(()),
        other => Err(ProtocolViolation::Version(other)),
    }
}
