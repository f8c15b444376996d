//! The TCPStore protocol and our additions to it. `docs/protocol.md` describes both.

use std::fmt;
use std::time::Duration;

use bytes::{Buf, BufMut};
use musterpoint_util::Printable;
use serde::{Deserialize, Serialize};

/// The version of everything beyond PyTorch's operations. Raise it with any change to a message.
pub const VERSION: u32 = 4;

/// How long the store gets, after a deadline, to say who is missing.
pub const GRACE: Duration = Duration::from_millis(500);

/// The longest name of a group or a host, and the longest reason for giving up.
pub const MAX_TEXT_LEN: usize = 1 << 10;
/// The longest call to the relay.
pub const MAX_RELAY_CALL_LEN: usize = 2 << 20;

/// The first request of every connection: opcode 0 and a magic number.
pub const VALIDATE: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];

/// Our server reports this key as present. A PyTorch client's keys all start with `/`.
pub const DISCOVERY_KEY: &[u8] = b"musterpoint/extensions";

/// CHECK's "all present", WAIT's "released", and the verdict on a write that was applied.
pub const YES: u8 = 0;
/// CHECK's "not all present", and the reply to a cancellation.
pub const NO: u8 = 1;
/// Stands in place of [`YES`] once HELLO has been sent, and is followed by a [`Refusal`] code.
pub const REFUSED: u8 = 2;

/// The first byte of each request.
#[expect(missing_docs, reason = "docs/protocol.md has the table")]
pub mod op {
    pub const SET: u8 = 1;
    pub const COMPARE_SET: u8 = 2;
    pub const GET: u8 = 3;
    pub const ADD: u8 = 4;
    pub const CHECK: u8 = 5;
    pub const WAIT: u8 = 6;
    pub const NUM_KEYS: u8 = 7;
    pub const DELETE_KEY: u8 = 8;
    pub const APPEND: u8 = 9;
    pub const MULTI_GET: u8 = 10;
    pub const MULTI_SET: u8 = 11;
    pub const CANCEL_WAIT: u8 = 12;
    pub const PING: u8 = 13;
    pub const QUEUE_PUSH: u8 = 14;
    pub const QUEUE_POP: u8 = 15;
    pub const QUEUE_LEN: u8 = 16;
    pub const LIST_KEYS: u8 = 17;
    pub const BARRIER: u8 = 18;

    pub const HELLO: u8 = 128;
    pub const STATUS: u8 = 129;
    pub const GROUP: u8 = 130;
    pub const TAG: u8 = 131;
    pub const CANCEL_TAG: u8 = 132;
    pub const JOB: u8 = 133;
    pub const HEARTBEAT: u8 = 134;
    pub const RELAY: u8 = 135;
    pub const PROOF: u8 = 136;
    pub const LIST_PREFIX: u8 = 137;
    pub const REGISTRY: u8 = 138;
}

/// Why a well-formed request was not applied. The numbers are on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It needs more memory than is left.
    #[error("the store has reached its memory limit")]
    Full = 1,
    /// It adds to a value that is no number.
    #[error("the key's value is not a 64-bit integer")]
    NotANumber = 2,
    /// It is one wait too many.
    #[error("the connection has too many waits pending")]
    TooManyWaits = 3,
}

impl TryFrom<u8> for Refusal {
    type Error = ProtocolViolation;

    fn try_from(code: u8) -> Result<Self, ProtocolViolation> {
        let known = [Self::Full, Self::NotANumber, Self::TooManyWaits];
        let found = known.into_iter().find(|&refusal| refusal as u8 == code);
        found.ok_or(ProtocolViolation::ReplyCode(code))
    }
}

/// Input that the protocol does not allow, after which the connection cannot go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolViolation {
    /// An opcode that is unknown, or that needs a HELLO first.
    #[error("unexpected opcode {0}")]
    Opcode(u8),
    /// A first byte that no reply to this request has.
    #[error("unexpected reply code {0}")]
    ReplyCode(u8),
    /// A group message that makes no sense now.
    #[error("a group message is invalid or out of turn")]
    GroupMessage,
    /// The same for a job's message.
    #[error("a job message is invalid or out of turn")]
    JobMessage,
    /// The same for a message about discovery or locks.
    #[error("a registry message is invalid or out of turn")]
    RegistryMessage,
    /// A message in postcard's encoding that cannot be decoded.
    #[error("a message is malformed")]
    Malformed,
    /// The peer has another [`VERSION`].
    #[error(
        "it speaks version {0} of Musterpoint's protocol, and this side version {VERSION}; \
         run the same release on both"
    )]
    Version(u32),
    /// A tag that a pending wait has already.
    #[error("the tag {0} is in use")]
    TagInUse(u16),
    /// A size over its limit.
    #[error("the {what} is {size}, over the limit of {limit}")]
    Limit {
        /// What was measured.
        what: &'static str,
        /// What the peer announced.
        size: u64,
        /// The most that is allowed.
        limit: usize,
    },
}

impl ProtocolViolation {
    /// Gives `size` if it is within `limit`.
    #[inline(always)]
    pub(crate) fn check(what: &'static str, size: u64, limit: usize) -> Result<usize, Self> {
        match usize::try_from(size) {
            Ok(size) if size <= limit => Ok(size),
            _ => Err(Self::Limit { what, size, limit }),
        }
    }
}

impl From<ProtocolViolation> for std::io::Error {
    fn from(violation: ProtocolViolation) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, violation)
    }
}

/// What one request may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// The longest key.
    pub key_len: usize,
    /// The longest value.
    pub value_len: usize,
    /// The most keys.
    pub keys: usize,
    /// The length of the whole request.
    pub request_len: usize,
}

impl Limits {
    /// The limits of PyTorch's server.
    pub const PYTORCH: Self =
        Self { key_len: 8 << 10, value_len: 8 << 20, keys: 128 << 10, request_len: usize::MAX };

    pub(crate) const ENCODED_LEN: usize = 4 * 8;

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        for limit in [self.key_len, self.value_len, self.keys, self.request_len] {
            out.put_u64_le(limit as u64);
        }
    }

    pub(crate) fn decode(input: &mut &[u8]) -> Self {
        let mut next = || input.get_u64_le().try_into().unwrap_or(usize::MAX);
        Self { key_len: next(), value_len: next(), keys: next(), request_len: next() }
    }
}

/// Appends a length-prefixed field made of `parts`.
#[inline]
pub fn put_field(out: &mut Vec<u8>, parts: &[&[u8]]) {
    out.extend_from_slice(&parts.iter().map(|part| part.len() as u64).sum::<u64>().to_le_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// A run of length-prefixed fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
        self.0 = rest;
        Some(field)
    }
}

/// Names a connection from [`Store::open`](crate::server::Store::open) until it is closed.
///
/// Ids are reused, and stay small, so a driver can use [`index`](Self::index) with a `Vec`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u32);

impl ConnectionId {
    /// The id as a number.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn from_index(index: usize) -> Self {
        Self(index as u32)
    }
}

/// A member's process, for messages about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its host's name.
    pub host: String,
    /// Its id there.
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", Printable(self.host.as_bytes()), self.pid)
    }
}

/// How a member went.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Departure {
    #[error("has left the group")]
    Left,
    #[error("exited, was killed or dropped the group")]
    Disconnected,
    #[error("fell silent: its host is down or cut off")]
    Silent,
    #[error("gave up: {}", Printable(.0.as_bytes()))]
    Aborted(String),
}

/// A message in postcard's encoding.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("these types always serialise")
}

/// The reverse of [`encode`].
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, ProtocolViolation> {
    postcard::from_bytes(bytes).map_err(|_| ProtocolViolation::Malformed)
}
