//! The TCPStore protocol and our additions to it. `docs/protocol.md` describes both.

pub(crate) mod gathered;
#[expect(missing_docs, reason = "public only to the rendezvous crate")]
pub(crate) mod group;
#[expect(missing_docs, reason = "public only to the rendezvous crate")]
pub(crate) mod news;
pub(crate) mod reply;
pub(crate) mod request;

use bytes::{Buf, BufMut};

use self::request::{Decoder, Stop, Violation};

/// The first request of every connection: opcode 0 and a magic number.
pub(crate) const VALIDATE: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];

/// Our server reports this key as present. A PyTorch client's keys all start with `/`.
pub(crate) const DISCOVERY_KEY: &[u8] = b"musterpoint/extensions";
pub(crate) const EXTENSIONS_VERSION: u32 = 1;

/// CHECK's "all present", WAIT's "released", and the verdict on a write that was applied.
pub(crate) const YES: u8 = 0;
/// CHECK's "not all present", and CANCEL_WAIT's reply.
pub(crate) const NO: u8 = 1;
/// Stands in place of [`YES`] once HELLO has been sent, and is followed by a [`Refusal`] code.
pub(crate) const REFUSED: u8 = 2;

pub(crate) mod op {
    pub(crate) const SET: u8 = 1;
    pub(crate) const COMPARE_SET: u8 = 2;
    pub(crate) const GET: u8 = 3;
    pub(crate) const ADD: u8 = 4;
    pub(crate) const CHECK: u8 = 5;
    pub(crate) const WAIT: u8 = 6;
    pub(crate) const NUM_KEYS: u8 = 7;
    pub(crate) const DELETE_KEY: u8 = 8;
    pub(crate) const APPEND: u8 = 9;
    pub(crate) const MULTI_GET: u8 = 10;
    pub(crate) const MULTI_SET: u8 = 11;
    pub(crate) const CANCEL_WAIT: u8 = 12;
    pub(crate) const PING: u8 = 13;
    pub(crate) const QUEUE_PUSH: u8 = 14;
    pub(crate) const QUEUE_POP: u8 = 15;
    pub(crate) const QUEUE_LEN: u8 = 16;
    pub(crate) const LIST_KEYS: u8 = 17;
    pub(crate) const BARRIER: u8 = 18;

    pub(crate) const HELLO: u8 = 128;
    pub(crate) const STATUS: u8 = 129;
    pub(crate) const GROUP: u8 = 130;
}

/// Why a well-formed request was not applied. The numbers are on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the store has reached its memory limit")]
    Full = 1,
    #[error("the key's value is not a 64-bit integer")]
    NotANumber = 2,
    #[error("the connection has too many waits pending")]
    TooManyWaits = 3,
    /// Any code of a later version.
    #[error("the server refused the request")]
    Other = 0,
}

impl From<u8> for Refusal {
    fn from(code: u8) -> Self {
        let known = [Self::Full, Self::NotANumber, Self::TooManyWaits];
        known.into_iter().find(|&refusal| refusal as u8 == code).unwrap_or(Self::Other)
    }
}

/// What one request may hold.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) key_len: usize,
    pub(crate) value_len: usize,
    pub(crate) keys: usize,
    pub(crate) request_len: usize,
}

impl Limits {
    pub(crate) const PYTORCH: Self =
        Self { key_len: 8 << 10, value_len: 8 << 20, keys: 128 << 10, request_len: usize::MAX };

    /// Lets a client refuse what the server would. The server's decoder is the judge.
    pub(crate) fn check(&self, request: &[u8]) -> Result<(), Violation> {
        match Decoder::default().decode(request, self) {
            Err(Stop::Invalid(violation)) => Err(violation),
            _ => Ok(()),
        }
    }

    /// HELLO's reply: the version in use, and then the limits.
    pub(crate) const HELLO_LEN: usize = 4 + 4 * 8;

    pub(crate) fn put_hello(&self, out: &mut Vec<u8>) {
        out.put_u32_le(EXTENSIONS_VERSION);
        for limit in [self.key_len, self.value_len, self.keys, self.request_len] {
            out.put_u64_le(limit as u64);
        }
    }

    pub(crate) fn from_hello(reply: &[u8]) -> Self {
        let mut limits = &reply[4..];
        let mut next = || limits.get_u64_le().try_into().unwrap_or(usize::MAX);
        Self { key_len: next(), value_len: next(), keys: next(), request_len: next() }
    }
}

/// Appends a length-prefixed field made of `parts`.
#[inline]
pub(crate) fn put_field(out: &mut Vec<u8>, parts: &[&[u8]]) {
    out.extend_from_slice(&parts.iter().map(|part| part.len() as u64).sum::<u64>().to_le_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// A run of length-prefixed fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn pairs(mut self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone {
        std::iter::from_fn(move || Some((self.next()?, self.next()?)))
    }
}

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
