//! A hash index from keys to ids. The keys themselves are kept by its owner.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::budget::{Budget, PER_ENTRY};

/// A table moves all its entries when it grows. With this many, that takes milliseconds at most.
const SHARDS: usize = 64;
/// A table this small is not shrunk, so that one key coming and going does not allocate each time.
const MIN_CAPACITY: usize = 28;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct KeyHash(u64);

impl KeyHash {
    fn shard(self) -> usize {
        (self.0 >> 32) as usize % SHARDS
    }

    fn kept(self) -> u32 {
        self.0 as u32
    }
}

/// It keeps part of the hash, so that growing and most mismatches need not look at the key.
#[derive(Debug, Clone, Copy)]
struct Entry {
    hash: u32,
    id: u32,
}

#[derive(Debug)]
pub(crate) struct Index {
    /// Its seed varies, but no reply depends on the order of entries.
    hasher: DefaultHashBuilder,
    shards: Box<[HashTable<Entry>; SHARDS]>,
    len: usize,
}

impl Default for Index {
    fn default() -> Self {
        let shards = Box::new([const { HashTable::new() }; SHARDS]);
        Self { hasher: DefaultHashBuilder::default(), shards, len: 0 }
    }
}

impl Index {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn hash(&self, key: &[u8]) -> KeyHash {
        KeyHash(self.hasher.hash_one(key))
    }

    #[inline(always)]
    pub(crate) fn find(&self, hash: KeyHash, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        // hashbrown's own `find` calls its closure through a pointer, which costs as much as the rest.
        for entry in self.shards[hash.shard()].iter_hash(widen(hash.kept())) {
            if entry.hash == hash.kept() && has_key(entry.id) {
                return Some(entry.id);
            }
        }
        None
    }

    /// Loads the entries of these keys into the processor's cache.
    ///
    /// The loads do not depend on each other, so the processor waits for all of them at once.
    pub(crate) fn prefetch(&self, hashes: &[KeyHash]) {
        for &hash in hashes {
            std::hint::black_box(self.find(hash, |_| true));
        }
    }

    /// The key must not be in the index.
    pub(crate) fn insert(&mut self, hash: KeyHash, id: u32, budget: &mut Budget) {
        let table = &mut self.shards[hash.shard()];
        if table.len() == table.capacity() {
            budget.spend(table.len() * PER_ENTRY);
        }
        let entry = Entry { hash: hash.kept(), id };
        table.insert_unique(widen(entry.hash), entry, |entry| widen(entry.hash));
        self.len += 1;
    }

    pub(crate) fn remove(&mut self, hash: KeyHash, id: u32, budget: &mut Budget) {
        let table = &mut self.shards[hash.shard()];
        if let Ok(entry) = table.find_entry(widen(hash.kept()), |entry| entry.id == id) {
            entry.remove();
            self.len -= 1;
        }
        if table.capacity() > MIN_CAPACITY.max(8 * table.len()) {
            budget.spend(table.capacity() + table.len() * PER_ENTRY);
            table.shrink_to(2 * table.len(), |entry| widen(entry.hash));
        }
    }
}

/// hashbrown uses both ends of a 64-bit hash.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
