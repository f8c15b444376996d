//! Finds where a reply ends. Replies describe nothing about themselves, so the request must.

use bytes::Bytes;
use musterpoint_util::RecvBuffer;

use crate::wire::{NO, ProtocolViolation, REFUSED, Refusal, YES};

/// A reply up to this size is copied, so that keeping it does not keep the read buffer.
pub(crate) const MAX_COPIED: usize = 4 << 10;

/// What a request is answered with, in this order.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    /// Whether it starts with [`YES`], or is a refusal instead.
    pub verdict: bool,
    /// A fixed number of bytes.
    pub head: usize,
    /// Length-prefixed values.
    pub values: Values,
    /// A fixed number of bytes again.
    pub tail: usize,
}

/// How many values a reply has.
#[derive(Debug, Clone, Copy)]
pub enum Values {
    /// This many.
    Exactly(usize),
    /// The head is a 64-bit count of them.
    Counted,
    /// The head is a queue's length, and there is one unless that is 0.
    Popped,
}

impl Shape {
    /// Just `len` bytes.
    pub const fn fixed(len: usize) -> Self {
        Self { verdict: false, head: len, values: Values::Exactly(0), tail: 0 }
    }

    /// Just values, behind their count if they have one.
    pub const fn values(values: Values) -> Self {
        let head = if matches!(values, Values::Exactly(_)) { 0 } else { 8 };
        Self { verdict: false, head, values, tail: 0 }
    }

    /// Whether the server sends nothing at all.
    pub fn is_empty(self) -> bool {
        matches!(self, Self { verdict: false, head: 0, values: Values::Exactly(0), tail: 0 })
    }
}

/// A reply without its verdict, and known to have the shape that was asked for.
pub type Reply = Result<Bytes, Refusal>;

/// Remembers how many values of an incomplete reply it has passed, so that it passes each once.
#[derive(Debug)]
pub struct Decoder {
    max_len: usize,
    passed_values: u64,
    passed_len: usize,
    needed: usize,
}

impl Decoder {
    /// A decoder that refuses a reply whose values take more than `max_len` bytes.
    pub fn new(max_len: usize) -> Self {
        let max_len = max_len.min(isize::MAX as usize / 2);
        Self { max_len, passed_values: 0, passed_len: 0, needed: 0 }
    }

    /// The length of the incomplete reply, or 0 if that is not known yet.
    pub fn needed(&self) -> usize {
        self.needed
    }

    /// Takes the next reply out of `input`, if all of it is there.
    pub fn decode(
        &mut self,
        input: &mut RecvBuffer,
        shape: Shape,
    ) -> Result<Option<Reply>, ProtocolViolation> {
        let body = match (shape.verdict, input.unread()) {
            (false, body) | (true, [YES, body @ ..]) => body,
            (true, [] | [REFUSED]) => return Ok(None),
            (true, &[REFUSED, code, ..]) => {
                let refusal = code.try_into()?;
                input.lend(0..2);
                return Ok(Some(Err(refusal)));
            }
            (true, &[other, ..]) => return Err(ProtocolViolation::ReplyCode(other)),
        };
        let Some(len) = self.measure(body, shape)? else { return Ok(None) };
        let start = usize::from(shape.verdict);
        if body.len() < len {
            self.needed = start + len;
            return Ok(None);
        }
        *self = Self::new(self.max_len);
        let reply = start..start + len;
        Ok(Some(Ok(match len {
            ..=MAX_COPIED => Bytes::copy_from_slice(input.lend(reply)),
            _ => input.take(reply),
        })))
    }

    fn measure(&mut self, body: &[u8], shape: Shape) -> Result<Option<usize>, ProtocolViolation> {
        let number_at = |at: usize| Some(u64::from_le_bytes(*body.get(at..)?.first_chunk()?));
        let check = |len: u64| ProtocolViolation::check("reply length", len, self.max_len);
        let count = match shape.values {
            Values::Exactly(count) => Some(count as u64),
            Values::Counted => number_at(0),
            Values::Popped => number_at(0).map(|len| len.min(1)),
        };
        let Some(count) = count else { return Ok(None) };
        check(count.saturating_mul(8))?;
        while self.passed_values < count {
            let Some(len) = number_at(shape.head + self.passed_len) else { return Ok(None) };
            self.passed_len = check(len.saturating_add(self.passed_len as u64 + 8))?;
            self.passed_values += 1;
        }
        Ok(Some(shape.head + self.passed_len + shape.tail))
    }
}

/// How a wait or a barrier arrival has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitOutcome {
    /// What it waited for has happened.
    Released,
    /// The client has withdrawn it.
    Cancelled,
    /// It never began.
    Refused(Refusal),
}

impl WaitOutcome {
    /// The length of the reply to a tagged wait.
    pub const TAGGED_LEN: usize = 4;

    pub(crate) fn encode_tagged(self, tag: u16) -> [u8; Self::TAGGED_LEN] {
        let [low, high] = tag.to_le_bytes();
        match self {
            Self::Released => [low, high, YES, 0],
            Self::Cancelled => [low, high, NO, 0],
            Self::Refused(refusal) => [low, high, REFUSED, refusal as u8],
        }
    }

    /// Reads the reply to a tagged wait, and gives the tag too.
    pub fn decode_tagged(reply: [u8; Self::TAGGED_LEN]) -> Result<(u16, Self), ProtocolViolation> {
        let [low, high, verdict, code] = reply;
        let outcome = match verdict {
            YES => Self::Released,
            NO => Self::Cancelled,
            REFUSED => Self::Refused(code.try_into()?),
            other => return Err(ProtocolViolation::ReplyCode(other)),
        };
        Ok((u16::from_le_bytes([low, high]), outcome))
    }
}
