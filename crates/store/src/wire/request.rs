//! Decodes requests without copying them, however they are split.

use super::{Fields, Limits, op};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    Set { key: &'a [u8], value: &'a [u8] },
    CompareSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    Get { key: &'a [u8] },
    Add { key: &'a [u8], amount: i64 },
    Check { keys: Fields<'a> },
    Wait { keys: Fields<'a> },
    NumKeys,
    DeleteKey { key: &'a [u8] },
    Append { key: &'a [u8], value: &'a [u8] },
    MultiGet { keys: Fields<'a> },
    MultiSet { pairs: Fields<'a> },
    CancelWait,
    Ping { nonce: u32 },
    QueuePush { key: &'a [u8], value: &'a [u8] },
    QueuePop { key: &'a [u8] },
    QueueLen { key: &'a [u8] },
    ListKeys,
    Barrier { key: &'a [u8], size: i64 },
    Hello { version: u32 },
    Status,
    Group { call: &'a [u8] },
}

/// Why no request can be taken from the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The request is at least this long.
    Incomplete(usize),
    Invalid(Violation),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("unexpected opcode {0}")]
    Opcode(u8),
    #[error("a group message is malformed or out of turn")]
    GroupCall,
    #[error("the {what} is {size}, over the limit of {limit}")]
    Limit { what: &'static str, size: u64, limit: usize },
}

/// Remembers how much of an incomplete list has been checked, so that no byte is checked twice.
///
/// Inlining is forced, here and in execution, so that a request stays in registers on its way.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    checked_items: usize,
    checked_len: usize,
}

impl Decoder {
    /// The request at the start of `input`, with its length.
    ///
    /// After [`Stop::Incomplete`], the next input must start with the same bytes.
    #[inline(always)]
    pub(crate) fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<(Request<'a>, usize), Stop> {
        let at = &mut Cursor { input, position: 0, limits };
        let request = match u8::from_le_bytes(at.array()?) {
            op::SET => Request::Set { key: at.key()?, value: at.value()? },
            op::COMPARE_SET => {
                Request::CompareSet { key: at.key()?, expected: at.value()?, desired: at.value()? }
            }
            op::GET => Request::Get { key: at.key()? },
            op::ADD => Request::Add { key: at.key()?, amount: i64::from_le_bytes(at.array()?) },
            op::CHECK => Request::Check { keys: self.list(at, Cursor::key)? },
            op::WAIT => Request::Wait { keys: self.list(at, Cursor::key)? },
            op::NUM_KEYS => Request::NumKeys,
            op::DELETE_KEY => Request::DeleteKey { key: at.key()? },
            op::APPEND => Request::Append { key: at.key()?, value: at.value()? },
            op::MULTI_GET => Request::MultiGet { keys: self.list(at, Cursor::key)? },
            op::MULTI_SET => {
                Request::MultiSet { pairs: self.list(at, |at| at.key().and_then(|_| at.value()))? }
            }
            op::CANCEL_WAIT => Request::CancelWait,
            op::PING => Request::Ping { nonce: u32::from_le_bytes(at.array()?) },
            op::QUEUE_PUSH => Request::QueuePush { key: at.key()?, value: at.value()? },
            op::QUEUE_POP => Request::QueuePop { key: at.key()? },
            op::QUEUE_LEN => Request::QueueLen { key: at.key()? },
            op::LIST_KEYS => Request::ListKeys,
            op::BARRIER => {
                Request::Barrier { key: at.key()?, size: i64::from_le_bytes(at.array()?) }
            }
            op::HELLO => Request::Hello { version: u32::from_le_bytes(at.array()?) },
            op::STATUS => Request::Status,
            op::GROUP => Request::Group { call: at.group_call()? },
            other => return Err(Stop::Invalid(Violation::Opcode(other))),
        };
        Ok((request, at.position))
    }

    fn list<'a, 'l>(
        &mut self,
        at: &mut Cursor<'a, 'l>,
        item: impl Fn(&mut Cursor<'a, 'l>) -> Result<&'a [u8], Stop>,
    ) -> Result<Fields<'a>, Stop> {
        let count = at.length("number of keys", at.limits.keys)?;
        let start = at.position;
        at.position += self.checked_len;
        while self.checked_items < count {
            item(at)?;
            self.checked_items += 1;
            self.checked_len = at.position - start;
        }
        *self = Self::default();
        Ok(Fields(&at.input[start..at.position]))
    }
}

struct Cursor<'a, 'l> {
    input: &'a [u8],
    position: usize,
    limits: &'l Limits,
}

impl<'a> Cursor<'a, '_> {
    #[inline(always)]
    fn key(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.length("key length", self.limits.key_len)?;
        self.take(len)
    }

    #[inline(always)]
    fn value(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.length("value length", self.limits.value_len)?;
        self.take(len)
    }

    fn group_call(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.length("group message length", self.limits.request_len)?;
        self.take(len)
    }

    #[inline(always)]
    fn length(&mut self, what: &'static str, limit: usize) -> Result<usize, Stop> {
        within(what, u64::from_le_bytes(self.array()?), limit)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Result<&'a [u8], Stop> {
        let end = self.position.saturating_add(len);
        within("request length", end as u64, self.limits.request_len)?;
        let taken = self.input.get(self.position..end).ok_or(Stop::Incomplete(end))?;
        self.position = end;
        Ok(taken)
    }
}

#[inline(always)]
fn within(what: &'static str, size: u64, limit: usize) -> Result<usize, Stop> {
    match usize::try_from(size) {
        Ok(size) if size <= limit => Ok(size),
        _ => Err(Stop::Invalid(Violation::Limit { what, size, limit })),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::put_field;

    #[test]
    fn a_list_that_arrives_bytewise_is_never_checked_twice() {
        let mut wire = [&[op::MULTI_SET][..], &100_u64.to_le_bytes()].concat();
        (0..200).for_each(|_| put_field(&mut wire, &[b"abc"]));
        let mut decoder = Decoder::default();
        for len in 0..wire.len() {
            let stop = decoder.decode(&wire[..len], &Limits::PYTORCH).unwrap_err();
            assert!(matches!(stop, Stop::Incomplete(end) if len < end && end <= wire.len()));
            assert!(len - decoder.checked_len < 9 + 22);
        }
        let whole = (Request::MultiSet { pairs: Fields(&wire[9..]) }, wire.len());
        assert_eq!(decoder.decode(&wire, &Limits::PYTORCH), Ok(whole));
    }
}
