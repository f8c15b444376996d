//! Decodes requests without copying them, however they are split.

use crate::registry::message::MAX_REGISTRY_CALL_LEN;
use crate::wire::MAX_RELAY_CALL_LEN;
use crate::wire::{Fields, Limits, ProtocolViolation, op};

/// More than the longest valid one.
const MAX_JOB_CALL_LEN: usize = 96 << 10;

/// A request that borrows from the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "docs/protocol.md has the table")]
pub enum Request<'a> {
    Set { key: &'a [u8], value: &'a [u8] },
    CompareSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    Get { key: &'a [u8] },
    Add { key: &'a [u8], amount: i64 },
    Check { keys: List<'a> },
    Wait { keys: List<'a>, tag: Option<u16> },
    NumKeys,
    DeleteKey { key: &'a [u8] },
    Append { key: &'a [u8], value: &'a [u8] },
    MultiGet { keys: List<'a> },
    MultiSet { pairs: List<'a> },
    CancelWait,
    Ping { nonce: u32 },
    QueuePush { key: &'a [u8], value: &'a [u8] },
    QueuePop { key: &'a [u8] },
    QueueLen { key: &'a [u8] },
    ListKeys,
    Barrier { key: &'a [u8], size: i64, tag: Option<u16> },
    Hello { version: u32 },
    Status,
    Group { call: &'a [u8] },
    CancelTag { tag: u16 },
    Job { call: &'a [u8] },
    Heartbeat { millis: u64 },
    Relay { call: &'a [u8] },
    ListPrefix { prefix: &'a [u8] },
    Registry { call: &'a [u8] },
}

/// The keys of a request, or its keys and values in turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct List<'a> {
    /// The number of keys.
    pub count: usize,
    /// The encoded items.
    pub fields: Fields<'a>,
}

/// Why no request can be taken from the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The request is at least this long.
    Incomplete(usize),
    /// The request is not allowed.
    Invalid(ProtocolViolation),
}

impl From<ProtocolViolation> for Stop {
    fn from(violation: ProtocolViolation) -> Self {
        Self::Invalid(violation)
    }
}

/// Decodes one request. It remembers how much of a list it has checked, so it checks no byte twice.
///
/// Inlining is forced, here and in execution, so that a request stays in registers on its way.
#[derive(Debug, Clone, Copy, Default)]
pub struct Decoder {
    checked_items: usize,
    checked_len: usize,
}

impl Decoder {
    /// The request at the start of `input`, with its length.
    ///
    /// Every call must be given the same request. The next one needs a new decoder.
    #[inline(always)]
    pub fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<(Request<'a>, usize), Stop> {
        let at = &mut Cursor { input, position: 0, limits };
        let (mut opcode, mut tag) = (u8::from_le_bytes(at.array()?), None);
        if opcode == op::TAG {
            tag = Some(u16::from_le_bytes(at.array()?));
            opcode = u8::from_le_bytes(at.array()?);
            if !matches!(opcode, op::WAIT | op::BARRIER) {
                return Err(ProtocolViolation::Opcode(opcode).into());
            }
        }
        let request = match opcode {
            op::SET => Request::Set { key: at.key()?, value: at.value()? },
            op::COMPARE_SET => {
                Request::CompareSet { key: at.key()?, expected: at.value()?, desired: at.value()? }
            }
            op::GET => Request::Get { key: at.key()? },
            op::ADD => Request::Add { key: at.key()?, amount: i64::from_le_bytes(at.array()?) },
            op::CHECK => Request::Check { keys: self.list(at, Cursor::key)? },
            op::WAIT => Request::Wait { keys: self.list(at, Cursor::key)?, tag },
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
                Request::Barrier { key: at.key()?, size: i64::from_le_bytes(at.array()?), tag }
            }
            op::HELLO => Request::Hello { version: u32::from_le_bytes(at.array()?) },
            op::STATUS => Request::Status,
            op::GROUP => {
                Request::Group { call: at.field("group message length", limits.request_len)? }
            }
            op::CANCEL_TAG => Request::CancelTag { tag: u16::from_le_bytes(at.array()?) },
            op::JOB => Request::Job { call: at.field("job message length", MAX_JOB_CALL_LEN)? },
            op::HEARTBEAT => Request::Heartbeat { millis: u64::from_le_bytes(at.array()?) },
            op::RELAY => {
                Request::Relay { call: at.field("relay message length", MAX_RELAY_CALL_LEN)? }
            }
            op::LIST_PREFIX => Request::ListPrefix { prefix: at.key()? },
            op::REGISTRY => Request::Registry {
                call: at.field("registry message length", MAX_REGISTRY_CALL_LEN)?,
            },
            other => return Err(ProtocolViolation::Opcode(other).into()),
        };
        Ok((request, at.position))
    }

    /// Whether the request is a list, whose full length shows only at its last item.
    pub(crate) fn is_inside_list(&self) -> bool {
        self.checked_items > 0
    }

    fn list<'a, 'l>(
        &mut self,
        at: &mut Cursor<'a, 'l>,
        item: impl Fn(&mut Cursor<'a, 'l>) -> Result<&'a [u8], Stop>,
    ) -> Result<List<'a>, Stop> {
        let count = at.length("number of keys", at.limits.keys)?;
        let start = at.position;
        at.position += self.checked_len;
        while self.checked_items < count {
            item(at)?;
            self.checked_items += 1;
            self.checked_len = at.position - start;
        }
        Ok(List { count, fields: Fields(&at.input[start..at.position]) })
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
        self.field("key length", self.limits.key_len)
    }

    #[inline(always)]
    fn value(&mut self) -> Result<&'a [u8], Stop> {
        self.field("value length", self.limits.value_len)
    }

    #[inline(always)]
    fn field(&mut self, what: &'static str, limit: usize) -> Result<&'a [u8], Stop> {
        let len = self.length(what, limit)?;
        self.take(len)
    }

    #[inline(always)]
    fn length(&mut self, what: &'static str, limit: usize) -> Result<usize, Stop> {
        Ok(ProtocolViolation::check(what, u64::from_le_bytes(self.array()?), limit)?)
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
        ProtocolViolation::check("request length", end as u64, self.limits.request_len)?;
        let taken = self.input.get(self.position..end).ok_or(Stop::Incomplete(end))?;
        self.position = end;
        Ok(taken)
    }
}

impl Limits {
    /// Runs the server's own decoder on `request`, so that a client can refuse what it would.
    pub fn check(&self, request: &[u8]) -> Result<(), ProtocolViolation> {
        match Decoder::default().decode(request, self) {
            Err(Stop::Invalid(violation)) => Err(violation),
            _ => Ok(()),
        }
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
            assert_eq!(decoder.is_inside_list(), len >= 9 + 22);
        }
        let pairs = List { count: 100, fields: Fields(&wire[9..]) };
        let whole = (Request::MultiSet { pairs }, wire.len());
        assert_eq!(decoder.decode(&wire, &Limits::PYTORCH), Ok(whole));
    }
}
