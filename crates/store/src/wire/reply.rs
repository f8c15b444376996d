//! Finds where a reply ends. Replies describe nothing about themselves, so the request must.

use std::io;

use bytes::{Buf, Bytes, BytesMut};

use super::{REFUSED, Refusal, YES};

/// What a request is answered with: a verdict, `head` bytes, values, and `tail` bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) verdict: bool,
    pub(crate) head: usize,
    pub(crate) values: Values,
    pub(crate) tail: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Values {
    Exactly(usize),
    /// The head is a 64-bit count of them.
    Counted,
    /// The head is a queue's length, and there is one unless that is 0.
    Popped,
}

impl Shape {
    pub(crate) const fn fixed(len: usize) -> Self {
        Self { verdict: false, head: len, values: Values::Exactly(0), tail: 0 }
    }

    pub(crate) fn is_empty(self) -> bool {
        matches!(self, Self { verdict: false, head: 0, values: Values::Exactly(0), tail: 0 })
    }

    pub(crate) const fn values(values: Values) -> Self {
        let head = if matches!(values, Values::Exactly(_)) { 0 } else { 8 };
        Self { verdict: false, head, values, tail: 0 }
    }
}

/// A reply without its verdict, and known to have the shape that was asked for.
pub(crate) type Reply = Result<Bytes, Refusal>;

/// Remembers how many values of an incomplete reply it has passed, so that it passes each once.
#[derive(Debug)]
pub(crate) struct Decoder {
    max_len: usize,
    passed_values: u64,
    passed_len: usize,
}

impl Decoder {
    pub(crate) fn new(max_len: usize) -> Self {
        Self { max_len: max_len.min(isize::MAX as usize), passed_values: 0, passed_len: 0 }
    }

    /// Takes the next reply out of `input`, if all of it is there.
    pub(crate) fn decode(
        &mut self,
        input: &mut BytesMut,
        shape: Shape,
    ) -> io::Result<Option<Reply>> {
        /// A reply up to this size is copied, so that keeping it does not keep the read buffer.
        const SMALL: usize = 4 << 10;

        let body = match (shape.verdict, &input[..]) {
            (false, body) | (true, [YES, body @ ..]) => body,
            (true, [] | [REFUSED]) => return Ok(None),
            (true, &[REFUSED, code, ..]) => {
                input.advance(2);
                return Ok(Some(Err(code.into())));
            }
            (true, [other, ..]) => return Err(invalid(format!("unexpected reply code {other}"))),
        };
        let Some(len) = self.measure(body, shape)? else { return Ok(None) };
        *self = Self::new(self.max_len);
        input.advance(shape.verdict.into());
        if len > SMALL {
            return Ok(Some(Ok(input.split_to(len).freeze())));
        }
        let reply = Bytes::copy_from_slice(&input[..len]);
        input.advance(len);
        Ok(Some(Ok(reply)))
    }

    fn measure(&mut self, body: &[u8], shape: Shape) -> io::Result<Option<usize>> {
        let number_at = |at: usize| Some(u64::from_le_bytes(*body.get(at..)?.first_chunk()?));
        let count = match shape.values {
            Values::Exactly(count) => Some(count as u64),
            Values::Counted => number_at(0),
            Values::Popped => number_at(0).map(|len| len.min(1)),
        };
        let Some(count) = count else { return Ok(None) };
        self.check(count.saturating_mul(8))?;
        while self.passed_values < count {
            let Some(len) = number_at(shape.head + self.passed_len) else { return Ok(None) };
            self.passed_len = self.check(len.saturating_add(self.passed_len as u64 + 8))?;
            self.passed_values += 1;
        }
        let len = shape.head + self.passed_len + shape.tail;
        Ok((body.len() >= len).then_some(len))
    }

    fn check(&self, len: u64) -> io::Result<usize> {
        let limit = self.max_len;
        usize::try_from(len).ok().filter(|&len| len <= limit).ok_or_else(|| {
            invalid(format!("a reply of {len} bytes or more is over the limit of {limit}"))
        })
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
