//! The stored values and queues, and how much memory they take.

mod integer;
mod listing;
mod order;
mod queues;
mod records;

use std::sync::Arc;

use bytes::Bytes;

pub(crate) use self::listing::Listing;
use self::listing::Listings;
use self::order::Order;
use self::records::{CHUNK_COST, Chunks, ENTRY_COST, NEVER, NewValue, Records};
pub(crate) use self::records::{MAX_INLINE, Value};
use crate::memory::arena::{Arena, BlockId};
use crate::memory::budget::{Budget, PER_KEY};
use crate::memory::index::{Index, KeyHash};
use crate::memory::ledger::Pool;
use crate::wire::Refusal;

/// The index of this many keys takes about a megabyte.
const MAX_CACHED_KEYS: usize = 64 << 10;
/// A few times the number of loads that a core can have under way.
const PREFETCH_BATCH: usize = 64;

/// The memory that is left under the limit. It is negative if the store is over it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Room(i128);

impl Room {
    pub(crate) const UNLIMITED: Self = Self(i128::MAX);

    #[inline]
    pub(crate) fn new(limit: usize, used: usize) -> Self {
        Self(limit as i128 - used as i128)
    }

    /// Whether a write may go ahead that adds `added` bytes and frees `freed`.
    #[inline]
    pub(crate) fn fit(self, added: usize, freed: usize) -> Result<(), Refusal> {
        let fits = added == 0 || added as i128 - freed as i128 <= self.0;
        if fits { Ok(()) } else { Err(Refusal::Full) }
    }
}

/// A value in a request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Incoming<'a> {
    pub(crate) bytes: &'a [u8],
    /// The request, if it has an allocation to itself.
    pub(crate) request: Option<&'a Bytes>,
}

impl Incoming<'_> {
    /// A value that is nearly all of its request keeps that allocation, and any other is copied.
    pub(crate) fn to_bytes(self) -> Bytes {
        match self.request {
            Some(all) if self.bytes.len() >= all.len() - all.len() / 16 => {
                all.slice_ref(self.bytes)
            }
            _ => Bytes::copy_from_slice(self.bytes),
        }
    }

    fn cost(self) -> usize {
        self.bytes.len() + if self.bytes.len() > MAX_INLINE { CHUNK_COST } else { 0 }
    }
}

/// Keeps a value, or a key's absence, as it was. It must be given back to [`Keyspace::unpin`].
#[derive(Debug)]
pub(crate) struct Pin(u32);

impl Pin {
    /// Four bytes, since a reply can hold 131,072 of these.
    fn of(record: Option<BlockId>) -> Self {
        Self(record.map_or(u32::MAX, |id| id.0))
    }

    fn record(&self) -> Option<BlockId> {
        (self.0 != u32::MAX).then_some(BlockId(self.0))
    }
}

/// A write that does not fit its [`Room`] changes nothing.
#[derive(Debug)]
pub(crate) struct Keyspace {
    records: Records,
    values: Index,
    queues: Index,
    listings: Listings,
    order: Order,
    /// The pins of replies whose clients have gone, to be released a few at a time.
    abandoned: Vec<std::vec::IntoIter<Pin>>,
    /// Rises whenever a value may have changed.
    version: u64,
}

impl Keyspace {
    pub(crate) fn new(pool: &Arc<Pool>) -> Self {
        Self {
            records: Records::new(pool),
            values: Index::default(),
            queues: Index::default(),
            listings: Listings::default(),
            order: Order::default(),
            abandoned: Vec::new(),
            version: 0,
        }
    }

    /// Forgets everything, and leaves the memory for `pool` to free.
    pub(crate) fn clear(&mut self, pool: &Arc<Pool>) {
        let empty = Self { version: self.version + 1, ..Self::new(pool) };
        std::mem::replace(self, empty).records.arena.discard(pool);
    }

    #[inline]
    pub(crate) fn cost(&self) -> usize {
        self.records.cost()
    }

    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arena {
        &self.records.arena
    }

    pub(crate) fn arena_mut(&mut self) -> &mut Arena {
        &mut self.records.arena
    }

    /// Speeds up the look-ups of the first few of `keys`, and gives how many that were.
    ///
    /// Once the index outgrows the processor's caches, each look-up waits for main memory, and that
    /// takes longer than all the rest of a request. Waiting for a batch takes no longer than for one.
    pub(crate) fn prefetch<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> usize {
        let mut hashes = [KeyHash::default(); PREFETCH_BATCH];
        let count =
            hashes.iter_mut().zip(keys).map(|(hash, key)| *hash = self.values.hash(key)).count();
        self.values.prefetch(&hashes[..count]);
        count
    }

    /// Whether there are too many keys for the index to stay in a core's own cache.
    #[inline]
    pub(crate) fn outgrows_cache(&self) -> bool {
        self.values.len() > MAX_CACHED_KEYS
    }

    /// What CHECK and WAIT ask.
    #[inline]
    pub(crate) fn is_present(&self, key: &[u8]) -> bool {
        self.find(key).1.is_some() || self.find_queue(key).is_some()
    }

    #[inline]
    pub(crate) fn get(&self, key: &[u8]) -> Option<Value<'_>> {
        self.find(key).1.map(|id| self.records.value(id))
    }

    pub(crate) fn pin(&mut self, key: &[u8]) -> Pin {
        Pin::of(self.find(key).1.inspect(|&id| self.records.retain(id)))
    }

    /// An absent key reads as empty.
    pub(crate) fn pinned(&self, pin: &Pin) -> Value<'_> {
        pin.record().map_or(Value::Inline(&[]), |id| self.records.value(id))
    }

    pub(crate) fn unpin(&mut self, pin: Pin) {
        if let Some(id) = pin.record() {
            self.records.release(id);
        }
    }

    /// Counts `bytes` against the memory limit for as long as they are in use.
    pub(crate) fn count(&self, bytes: Bytes) -> Bytes {
        self.records.ledger.share(bytes)
    }

    /// Leaves pins for [`clean_up`](Self::clean_up) to release.
    pub(crate) fn abandon(&mut self, pins: std::vec::IntoIter<Pin>) {
        self.abandoned.push(pins);
    }

    #[inline]
    pub(crate) fn needs_clean_up(&self) -> bool {
        !self.abandoned.is_empty()
            || self.listings.first_unneeded().is_some()
            || self.order.is_building()
    }

    /// Drops the records that only finished or abandoned replies kept, and builds the order.
    pub(crate) fn clean_up(&mut self, budget: &mut Budget) {
        while self.needs_clean_up() && !budget.is_spent() {
            budget.spend(PER_KEY);
            if let Some(id) = self.listings.pop_unneeded() {
                self.order.remove(&self.records, id, budget);
                self.records.release(id);
            } else if let Some(pin) = self.abandoned.last_mut().and_then(Iterator::next) {
                self.unpin(pin);
            } else if self.abandoned.pop().is_none() {
                self.order.build(&self.records, budget);
            }
        }
    }

    /// The most that setting `key` to `value` would add, however often a request repeats the key.
    pub(crate) fn growth(&self, key: &[u8], value: Incoming<'_>) -> usize {
        let (added, freed) = self.change(key, self.find(key).1, value.cost());
        added.saturating_sub(freed)
    }

    pub(crate) fn set(
        &mut self,
        key: &[u8],
        value: Incoming<'_>,
        room: Room,
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        let (hash, old) = self.find(key);
        let (added, freed) = self.change(key, old, value.cost());
        room.fit(added, freed)?;
        let value = self.adopt(value, budget);
        self.put(key, (hash, old), value, 0, budget);
        Ok(())
    }

    pub(crate) fn append(
        &mut self,
        key: &[u8],
        more: Incoming<'_>,
        room: Room,
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        let (hash, Some(id)) = self.find(key) else { return self.set(key, more, room, budget) };
        let (value, mut digits) = (self.records.value(id), itoa::Buffer::new());
        let (chunks, tail) = value.parts(&mut digits);
        let is_shared = self.records.header(id).is_shared();
        // A record that a reply still refers to is copied, apart from the bytes of its chunks.
        let copied = match value {
            _ if is_shared => ENTRY_COST + key.len() + chunks.len() * CHUNK_COST + tail.len(),
            Value::Counter(_) => tail.len(),
            _ => 0,
        };
        let is_long = tail.len() + more.bytes.len() > MAX_INLINE;
        room.fit(copied + more.bytes.len() + if is_long { CHUNK_COST } else { 0 }, 0)?;

        self.version += 1;
        if !is_shared && self.records.append_in_place(id, more.bytes) {
            return Ok(());
        }
        let (_, tail) = self.records.value(id).parts(&mut digits);
        let joined = match tail {
            [] => more.to_bytes(),
            _ => [tail, more.bytes].concat().into(),
        };
        budget.spend_on_bytes(joined.len());
        let mut chunks = self.records.inherit_chunks(id, budget);
        let inline = if is_long { &[][..] } else { &joined };
        if is_long {
            chunks.get_or_insert_default().push(self.count(joined.clone()), budget);
        }
        // The spare room makes a run of small appends take linear time.
        let spare = (inline.len() / 8).min(MAX_INLINE - inline.len());
        self.put(key, (hash, Some(id)), NewValue::Bytes(chunks, inline), spare, budget);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        key: &[u8],
        amount: i64,
        room: Room,
        budget: &mut Budget,
    ) -> Result<i64, Refusal> {
        let (hash, old) = self.find(key);
        if let Some(total) = old.and_then(|id| self.records.add_in_place(id, amount)) {
            self.version += 1;
            return Ok(total);
        }
        let before = old.map_or(Some(0), |id| self.records.value(id).integer(budget));
        let total = before.ok_or(Refusal::NotANumber)?.wrapping_add(amount);
        let (added, freed) = self.change(key, old, 0);
        room.fit(added, freed)?;
        self.put(key, (hash, old), NewValue::Counter(total), 0, budget);
        Ok(total)
    }

    pub(crate) fn delete(&mut self, key: &[u8], budget: &mut Budget) -> bool {
        let (hash, Some(id)) = self.find(key) else { return false };
        self.version += 1;
        self.remove(hash, id, budget);
        true
    }

    #[inline(always)]
    fn find(&self, key: &[u8]) -> (KeyHash, Option<BlockId>) {
        let hash = self.values.hash(key);
        (hash, self.values.find(hash, |id| self.records.key(BlockId(id)) == key).map(BlockId))
    }

    /// What replacing the record `old` by a value that costs `cost` adds, and what it frees.
    fn change(&self, key: &[u8], old: Option<BlockId>, cost: usize) -> (usize, usize) {
        match old.filter(|&id| !self.records.header(id).is_shared()) {
            Some(id) => (cost, self.records.value_cost(id)),
            None => (ENTRY_COST + key.len() + cost, 0),
        }
    }

    fn adopt<'a>(&self, value: Incoming<'a>, budget: &mut Budget) -> NewValue<'a> {
        if value.bytes.len() <= MAX_INLINE {
            return NewValue::Bytes(None, value.bytes);
        }
        let mut chunks = Chunks::default();
        chunks.push(self.count(value.to_bytes()), budget);
        NewValue::Bytes(Some(chunks), &[])
    }

    /// Stores `value`. A record that a reply refers to is left to it, and a new one takes its place.
    fn put(
        &mut self,
        key: &[u8],
        (hash, old): (KeyHash, Option<BlockId>),
        value: NewValue<'_>,
        spare: usize,
        budget: &mut Budget,
    ) {
        self.version += 1;
        match old {
            Some(id) if !self.records.header(id).is_shared() => {
                return self.records.overwrite(id, key, value, spare);
            }
            Some(id) => self.remove(hash, id, budget),
            None => {}
        }
        let id = self.records.insert(key, value, [self.version, NEVER]);
        self.values.insert(hash, id.0, budget);
        self.order.insert(&self.records, id, budget);
    }

    fn remove(&mut self, hash: KeyHash, id: BlockId, budget: &mut Budget) {
        self.values.remove(hash, id.0, budget);
        let header = self.records.update(id, |header| header.died = self.version);
        if !self.listings.keep(id, header.born, header.died) {
            self.order.remove(&self.records, id, budget);
            self.records.release(id);
        } else if !header.is_shared() {
            // A listing needs only the key.
            let key = self.records.key(id).to_vec();
            self.records.overwrite(id, &key, NewValue::Counter(0), 0);
        }
    }
}
