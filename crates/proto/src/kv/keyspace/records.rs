//! Keys with their values, and queue items, as blocks of the arena.
//!
//! A record is a header, a key and up to [`MAX_INLINE`] bytes of value. A longer value has its start
//! in chunks that never change, so a reply refers to them and APPEND never moves them.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use slab::Slab;

use super::integer::LeadingInteger;
use crate::memory::arena::{Arena, BlockId};
use crate::memory::budget::{Budget, PER_ENTRY};
use crate::memory::ledger::{Ledger, Pool};

/// A shorter value is copied into replies. From this size on, a write of its own costs less.
pub(crate) const MAX_INLINE: usize = 128 << 10;
/// What a key costs beyond its bytes and its value's: the header, and its slots in arena and index.
pub(super) const ENTRY_COST: usize = 128;
/// The same for a queue item, which no index knows.
pub(super) const ITEM_COST: usize = 64;
/// What each record that refers to a chunk pays for that.
pub(super) const CHUNK_COST: usize = size_of::<Bytes>();

/// As `born`, marks a record that is never a listed key. As `died`, one that is still a key.
pub(super) const NEVER: u64 = u64::MAX;
const NONE: u32 = u32::MAX;
const COUNTER: u32 = u32::MAX - 1;

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    /// The keyspace's version when this became a key, and when it ceased to be one.
    pub(super) born: u64,
    pub(super) died: u64,
    /// How many things refer to it: its index or queue, unread replies, unfinished listings.
    references: u32,
    /// The item after this one in its queue.
    pub(super) next: u32,
    key_len: u32,
    inline_len: u32,
    /// The index of its chunks, or `NONE`, or `COUNTER` if the inline bytes are an `i64`.
    chunks: u32,
}

impl Header {
    const LEN: usize = 36;

    #[inline(always)]
    fn read(block: &[u8]) -> Self {
        let (times, words) = block[..Self::LEN].split_at(16);
        let (times, words) = (times.as_chunks().0, words.as_chunks().0);
        let word = |index: usize| u32::from_ne_bytes(words[index]);
        Self {
            born: u64::from_ne_bytes(times[0]),
            died: u64::from_ne_bytes(times[1]),
            references: word(0),
            next: word(1),
            key_len: word(2),
            inline_len: word(3),
            chunks: word(4),
        }
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; Self::LEN] {
        let mut array = [0; Self::LEN];
        let mut bytes = &mut array[..];
        [self.born, self.died].into_iter().for_each(|word| bytes.put_u64_ne(word));
        for word in [self.references, self.next, self.key_len, self.inline_len, self.chunks] {
            bytes.put_u32_ne(word);
        }
        array
    }

    /// Whether something besides its index refers to it, so that it must not change.
    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.references > 1
    }

    fn value_start(&self) -> usize {
        Self::LEN + self.key_len as usize
    }

    /// The record's cost without its chunks. A counter's bytes are part of the entry.
    fn cost(&self) -> usize {
        let value = if self.chunks == COUNTER { 0 } else { self.inline_len as usize };
        value + if self.is_item() { ITEM_COST } else { ENTRY_COST + self.key_len as usize }
    }

    fn is_item(&self) -> bool {
        self.born == NEVER && self.died != NEVER
    }
}

/// The start of a long value.
#[derive(Debug, Clone, Default)]
pub(crate) struct Chunks {
    pub(crate) parts: Vec<Bytes>,
    len: usize,
    /// Kept up to date as chunks are added, so that ADD never scans them.
    integer: LeadingInteger,
    /// Counts the records and unsent replies that keep any of these chunks in memory.
    holders: Arc<()>,
}

/// A chunk in a reply.
struct Loan {
    chunk: Bytes,
    _holder: Arc<()>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.chunk
    }
}

impl Chunks {
    pub(super) fn push(&mut self, chunk: Bytes, budget: &mut Budget) {
        budget.spend(self.integer.scan(&chunk));
        self.len += chunk.len();
        self.parts.push(chunk);
    }
}

/// A stored value.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Value<'a> {
    /// Reads as decimal text. Kept apart so that ADD neither parses nor allocates.
    Counter(i64),
    Inline(&'a [u8]),
    /// The chunks, and then the inline bytes.
    Chunked(&'a Chunks, &'a [u8]),
}

impl<'a> Value<'a> {
    /// The chunks and the bytes that follow them. A counter's digits go into `digits`.
    #[inline]
    pub(crate) fn parts(self, digits: &'a mut itoa::Buffer) -> (&'a [Bytes], &'a [u8]) {
        match self {
            Self::Counter(count) => (&[], digits.format(count).as_bytes()),
            Self::Inline(bytes) => (&[], bytes),
            Self::Chunked(chunks, tail) => (&chunks.parts, tail),
        }
    }

    /// One of its chunks, for a reply.
    pub(crate) fn lend_chunk(self, index: usize) -> Option<Bytes> {
        let Self::Chunked(chunks, _) = self else { return None };
        let chunk = chunks.parts.get(index)?.clone();
        Some(Bytes::from_owner(Loan { chunk, _holder: Arc::clone(&chunks.holders) }))
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::Counter(count) => itoa::Buffer::new().format(count).len(),
            Self::Inline(bytes) => bytes.len(),
            Self::Chunked(chunks, tail) => chunks.len + tail.len(),
        }
    }

    pub(crate) fn equals(self, mut other: &[u8]) -> bool {
        let mut digits = itoa::Buffer::new();
        let (chunks, tail) = self.parts(&mut digits);
        self.len() == other.len()
            && chunks.iter().all(|chunk| other.split_off(..chunk.len()) == Some(chunk))
            && other == tail
    }

    /// What ADD takes it for.
    pub(super) fn integer(self, budget: &mut Budget) -> Option<i64> {
        let (mut integer, text) = match self {
            Self::Counter(count) => return Some(count),
            Self::Inline(text) => (LeadingInteger::default(), text),
            Self::Chunked(chunks, tail) => (chunks.integer, tail),
        };
        budget.spend(integer.scan(text));
        integer.value()
    }
}

/// A value to be stored.
#[derive(Debug)]
pub(super) enum NewValue<'a> {
    Counter(i64),
    Bytes(Option<Chunks>, &'a [u8]),
}

#[derive(Debug)]
pub(super) struct Records {
    pub(super) arena: Arena,
    chunks: Slab<Chunks>,
    /// Counts the bytes of chunks, which may outlive their records.
    pub(super) ledger: Ledger,
    cost: usize,
}

impl Records {
    pub(super) fn new(pool: &Arc<Pool>) -> Self {
        Self { arena: Arena::default(), chunks: Slab::new(), ledger: Ledger::new(pool), cost: 0 }
    }

    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.cost + self.ledger.total()
    }

    #[inline(always)]
    pub(super) fn header(&self, id: BlockId) -> Header {
        Header::read(self.arena.get(id))
    }

    pub(super) fn update(&mut self, id: BlockId, change: impl FnOnce(&mut Header)) -> Header {
        let block = self.arena.get_mut(id);
        let mut header = Header::read(block);
        change(&mut header);
        block[..Header::LEN].copy_from_slice(&header.to_bytes());
        header
    }

    #[inline(always)]
    pub(super) fn key(&self, id: BlockId) -> &[u8] {
        let block = self.arena.get(id);
        &block[Header::LEN..Header::read(block).value_start()]
    }

    #[inline(always)]
    pub(super) fn value(&self, id: BlockId) -> Value<'_> {
        let block = self.arena.get(id);
        let header = Header::read(block);
        let mut inline = &block[header.value_start()..][..header.inline_len as usize];
        match header.chunks {
            NONE => Value::Inline(inline),
            COUNTER => Value::Counter(inline.get_i64_ne()),
            index => Value::Chunked(&self.chunks[index as usize], inline),
        }
    }

    /// The inline bytes, to be changed in place.
    pub(super) fn inline_mut(&mut self, id: BlockId) -> &mut [u8] {
        let block = self.arena.get_mut(id);
        let header = Header::read(block);
        &mut block[header.value_start()..][..header.inline_len as usize]
    }

    /// Adds to the value if it is a counter that nothing else refers to, and gives the total.
    #[inline(always)]
    pub(super) fn add_in_place(&mut self, id: BlockId, amount: i64) -> Option<i64> {
        let block = self.arena.get_mut(id);
        let header = Header::read(block);
        if header.chunks != COUNTER || header.is_shared() {
            return None;
        }
        let count = block[header.value_start()..].first_chunk_mut()?;
        let total = i64::from_ne_bytes(*count).wrapping_add(amount);
        *count = total.to_ne_bytes();
        Some(total)
    }

    /// Appends to the value if its block has room to spare. Nothing else may refer to it.
    pub(super) fn append_in_place(&mut self, id: BlockId, more: &[u8]) -> bool {
        let block = self.arena.get_mut(id);
        let header = Header::read(block);
        let end = header.value_start() + header.inline_len as usize;
        let spare = block.get_mut(end..end + more.len()).filter(|_| header.chunks != COUNTER);
        let Some(spare) = spare else { return false };
        spare.copy_from_slice(more);
        self.update(id, |header| header.inline_len += more.len() as u32);
        self.cost += more.len();
        true
    }

    /// A new record with one reference. `times` are its `born` and `died`.
    pub(super) fn insert(&mut self, key: &[u8], value: NewValue<'_>, times: [u64; 2]) -> BlockId {
        let ([born, died], key_len) = (times, key.len() as u32);
        let mut header =
            Header { born, died, references: 1, next: NONE, key_len, inline_len: 0, chunks: NONE };
        let mut count = [0; 8];
        let inline = self.describe(&mut header, value, &mut count);
        self.arena.insert(&[&header.to_bytes(), key, inline], header.value_start() + inline.len())
    }

    /// Gives a record that nothing else refers to a new value, with `spare` bytes to grow into.
    pub(super) fn overwrite(&mut self, id: BlockId, key: &[u8], value: NewValue<'_>, spare: usize) {
        let (mut header, mut count) = (self.header(id), [0; 8]);
        self.forget(&header);
        let inline = self.describe(&mut header, value, &mut count);
        let (block, len) = (self.arena.get_mut(id), header.value_start() + inline.len());
        if (len..=len + len / 8).contains(&block.len()) {
            block[..Header::LEN].copy_from_slice(&header.to_bytes());
            block[header.value_start()..len].copy_from_slice(inline);
        } else {
            self.arena.replace(id, &[&header.to_bytes(), key, inline], len + spare);
        }
    }

    /// A record's chunks, for a new value that starts with them.
    pub(super) fn inherit_chunks(&mut self, id: BlockId, budget: &mut Budget) -> Option<Chunks> {
        let header = self.header(id);
        let chunks = self.chunks.get_mut(header.chunks as usize)?;
        if header.is_shared() {
            budget.spend(chunks.parts.len() * PER_ENTRY);
            return Some(chunks.clone());
        }
        self.cost -= chunks.parts.len() * CHUNK_COST;
        Some(std::mem::take(chunks))
    }

    /// What dropping the value of a record that nothing else refers to is sure to free.
    pub(super) fn value_cost(&self, id: BlockId) -> usize {
        match self.value(id) {
            Value::Counter(_) => 0,
            Value::Inline(bytes) => bytes.len(),
            Value::Chunked(chunks, tail) => {
                let own = if Arc::strong_count(&chunks.holders) == 1 { chunks.len } else { 0 };
                own + chunks.parts.len() * CHUNK_COST + tail.len()
            }
        }
    }

    pub(super) fn retain(&mut self, id: BlockId) {
        self.update(id, |header| header.references += 1);
    }

    /// Drops one reference, and the record with the last.
    pub(super) fn release(&mut self, id: BlockId) {
        let header = self.update(id, |header| header.references -= 1);
        if header.references == 0 {
            self.forget(&header);
            self.arena.remove(id);
        }
    }

    /// Fills in the header's fields for `value`, counts its cost, and gives its inline bytes.
    fn describe<'a>(
        &mut self,
        header: &mut Header,
        value: NewValue<'a>,
        count: &'a mut [u8; 8],
    ) -> &'a [u8] {
        let inline;
        (header.chunks, inline) = match value {
            NewValue::Counter(value) => {
                *count = value.to_ne_bytes();
                (COUNTER, &count[..])
            }
            NewValue::Bytes(None, inline) => (NONE, inline),
            NewValue::Bytes(Some(chunks), inline) => {
                self.cost += chunks.parts.len() * CHUNK_COST;
                (self.chunks.insert(chunks) as u32, inline)
            }
        };
        header.inline_len = inline.len() as u32;
        self.cost += header.cost();
        inline
    }

    /// The reverse of [`describe`](Self::describe).
    fn forget(&mut self, header: &Header) {
        self.cost -= header.cost();
        if let Some(chunks) = self.chunks.try_remove(header.chunks as usize) {
            self.cost -= chunks.parts.len() * CHUNK_COST;
        }
    }
}
