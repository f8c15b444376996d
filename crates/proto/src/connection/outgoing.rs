//! Replies that are produced as the client reads them, so that a long one takes no memory.

use std::sync::Arc;

use bytes::Bytes;

use super::output::Output;
use crate::kv::keyspace::{Keyspace, Listing, Pin};
use crate::memory::budget::{Budget, PER_ENTRY};

/// Something that a connection has yet to be sent.
#[derive(Debug)]
pub(crate) enum Outgoing {
    /// Bytes that are encoded already.
    Raw(Bytes),
    /// One length-prefixed field, made of both parts.
    Field(&'static [u8], Bytes),
    /// The next bytes of a group's result, as one field.
    Piece(Piece),
    /// Values as they were when the request ran, each as a field.
    Values(Box<Values>),
    /// The number of a listing's keys, and then each as a field.
    Keys(Box<Keys>),
}

impl Outgoing {
    pub(crate) fn values(pins: Vec<Pin>) -> Self {
        Self::Values(Box::new(Values { pins: pins.into_iter(), chunks_sent: None }))
    }

    pub(crate) fn keys(listing: Listing) -> Self {
        Self::Keys(Box::new(Keys { listing, counted: Some(0) }))
    }

    /// Adds to `out` until it is full or the budget is spent, and gives back what is left.
    pub(crate) fn produce(
        mut self,
        keyspace: &mut Keyspace,
        out: &mut Output,
        budget: &mut Budget,
    ) -> Option<Self> {
        match self {
            Self::Raw(bytes) => out.put_shared(bytes),
            Self::Field(start, rest) => {
                out.put_len(start.len() + rest.len());
                out.raw().extend_from_slice(start);
                out.put_shared(rest);
            }
            Self::Piece(ref mut piece) => return (!piece.produce(out, budget)).then_some(self),
            Self::Values(ref mut values) => {
                return (!values.produce(keyspace, out, budget)).then_some(self);
            }
            Self::Keys(mut keys) => {
                if !keys.produce(keyspace, out, budget) {
                    return Some(Self::Keys(keys));
                }
                keyspace.end_listing(keys.listing);
            }
        }
        None
    }

    /// Lets go of what this keeps in the keyspace, since its client has gone.
    pub(crate) fn abandon(self, keyspace: &mut Keyspace) {
        match self {
            Self::Raw(_) | Self::Field(..) | Self::Piece(_) => {}
            Self::Values(values) => keyspace.abandon(values.pins),
            Self::Keys(keys) => keyspace.end_listing(keys.listing),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Keys {
    listing: Listing,
    /// How many have been counted, until their number is out.
    counted: Option<usize>,
}

impl Keys {
    /// Gives whether all have been produced.
    fn produce(&mut self, keyspace: &Keyspace, out: &mut Output, budget: &mut Budget) -> bool {
        if let Some(counted) = &mut self.counted {
            let known = self.listing.known_len();
            let count = |_: &[u8]| {
                *counted += 1;
                true
            };
            if known.is_none() && !keyspace.continue_listing(&mut self.listing, budget, count) {
                return false;
            }
            out.put_len(known.unwrap_or(*counted));
            self.listing.rewind();
            self.counted = None;
        }
        keyspace.continue_listing(&mut self.listing, budget, |key| {
            out.put_field(key);
            !out.is_full()
        })
    }
}

#[derive(Debug)]
pub(crate) struct Values {
    pins: std::vec::IntoIter<Pin>,
    /// How many chunks of the first value are out, once its length is.
    chunks_sent: Option<usize>,
}

impl Values {
    /// Gives whether all have been produced.
    fn produce(&mut self, keyspace: &mut Keyspace, out: &mut Output, budget: &mut Budget) -> bool {
        while let Some(pin) = self.pins.as_slice().first() {
            if out.is_full() || budget.is_spent() {
                return false;
            }
            let (value, mut digits) = (keyspace.pinned(pin), itoa::Buffer::new());
            let (_, tail) = value.parts(&mut digits);
            let sent = self.chunks_sent.get_or_insert_with(|| {
                out.put_len(value.len());
                0
            });
            budget.spend(2 * PER_ENTRY);
            if let Some(chunk) = value.lend_chunk(*sent) {
                out.put_shared(chunk);
                *sent += 1;
                continue;
            }
            budget.spend_on_bytes(tail.len());
            out.raw().extend_from_slice(tail);
            self.chunks_sent = None;
            if let Some(pin) = self.pins.next() {
                keyspace.unpin(pin);
            }
        }
        true
    }
}

/// A range of a byte string that is kept in several parts, which all members of a group share.
#[derive(Debug, Clone)]
pub(crate) struct Rope {
    parts: Arc<[Bytes]>,
    /// The part in which the range starts, and where in that part.
    index: u32,
    offset: u32,
    len: usize,
}

impl Rope {
    pub(crate) fn new(parts: Vec<Bytes>) -> Self {
        Self { len: parts.iter().map(Bytes::len).sum(), parts: parts.into(), index: 0, offset: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Takes the first `len` bytes off, which must be fewer than there are.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        let (front, mut offset) = (Self { len, ..self.clone() }, self.offset as usize + len);
        while let Some(rest) = offset.checked_sub(self.parts[self.index as usize].len()) {
            (self.index, offset) = (self.index + 1, rest);
        }
        (self.offset, self.len) = (offset as u32, self.len - len);
        front
    }
}

#[derive(Debug)]
pub(crate) struct Piece {
    rope: Rope,
    is_begun: bool,
}

impl Piece {
    pub(crate) fn new(rope: Rope) -> Self {
        Self { rope, is_begun: false }
    }

    /// Gives whether all has been produced.
    fn produce(&mut self, out: &mut Output, budget: &mut Budget) -> bool {
        let rope = &mut self.rope;
        if !std::mem::replace(&mut self.is_begun, true) {
            out.put_len(rope.len);
        }
        while rope.len > 0 && !out.is_full() {
            let (part, start) = (&rope.parts[rope.index as usize], rope.offset as usize);
            let len = rope.len.min(part.len() - start);
            out.put_shared(part.slice(start..start + len));
            budget.spend(PER_ENTRY);
            (rope.index, rope.offset, rope.len) = (rope.index + 1, 0, rope.len - len);
        }
        rope.len == 0
    }
}
