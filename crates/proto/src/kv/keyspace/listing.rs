//! Lists the keys as they were at one moment, a few at a time and without a copy.
//!
//! Every record knows between which versions of the keyspace it was a key. One that is deleted while
//! a listing may still need it stays stored, and counts against the memory limit, until then.

use std::collections::{BTreeMap, VecDeque};

use super::Keyspace;
use crate::memory::arena::BlockId;
use crate::memory::budget::{Budget, PER_ENTRY, PER_KEY, for_bytes};

/// An unfinished listing, which must be given back to [`Keyspace::end_listing`].
#[derive(Debug)]
pub(crate) struct Listing {
    version: u64,
    prefix: Box<[u8]>,
    /// How many keys the whole keyspace had.
    total: usize,
    cursor: Cursor,
}

/// The next record to look at.
#[derive(Debug)]
enum Cursor {
    /// Goes through all of them, until it has met this many more keys.
    ById { next: BlockId, remaining: usize },
    /// Goes through those with the prefix. The key is a copy, since its record may be dropped.
    InOrder { key: Vec<u8>, id: u32 },
}

impl Listing {
    /// How many keys it will give, if that is known without going through them.
    pub(crate) fn known_len(&self) -> Option<usize> {
        self.prefix.is_empty().then_some(self.total)
    }

    /// Starts again, to give the same keys once more.
    pub(crate) fn rewind(&mut self) {
        self.cursor = match self.cursor {
            Cursor::ById { .. } => Cursor::ById { next: BlockId(0), remaining: self.total },
            Cursor::InOrder { .. } => Cursor::InOrder { key: self.prefix.to_vec(), id: 0 },
        };
    }
}

#[derive(Debug, Default)]
pub(super) struct Listings {
    /// How many unfinished listings there are of each version.
    unfinished: BTreeMap<u64, usize>,
    /// Deleted records, each with the version that deleted it, oldest first.
    deleted: VecDeque<(u64, BlockId)>,
}

impl Listings {
    /// Takes over the index's reference to a deleted record if some listing may show it.
    pub(super) fn keep(&mut self, id: BlockId, born: u64, died: u64) -> bool {
        let is_needed = self.unfinished.last_key_value().is_some_and(|(&newest, _)| born <= newest);
        if is_needed {
            self.deleted.push_back((died, id));
        }
        is_needed
    }

    /// The oldest deleted record, if no listing needs it any more.
    #[inline]
    pub(super) fn first_unneeded(&self) -> Option<BlockId> {
        let &(died, id) = self.deleted.front()?;
        self.unfinished.first_key_value().is_none_or(|(&oldest, _)| died <= oldest).then_some(id)
    }

    pub(super) fn pop_unneeded(&mut self) -> Option<BlockId> {
        let id = self.first_unneeded()?;
        self.deleted.pop_front();
        if self.deleted.is_empty() {
            self.deleted = VecDeque::new();
        }
        Some(id)
    }
}

impl Keyspace {
    pub(crate) fn begin_listing(&mut self, prefix: &[u8]) -> Listing {
        *self.listings.unfinished.entry(self.version).or_default() += 1;
        let cursor = match !prefix.is_empty() && self.order.request() {
            true => Cursor::InOrder { key: prefix.into(), id: 0 },
            false => Cursor::ById { next: BlockId(0), remaining: self.len() },
        };
        Listing { version: self.version, prefix: prefix.into(), total: self.len(), cursor }
    }

    /// Gives the next keys to `take`, while that wants more and the budget lasts. Gives whether the
    /// listing is at its end.
    pub(crate) fn continue_listing(
        &self,
        listing: &mut Listing,
        budget: &mut Budget,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let Listing { version, prefix, cursor, .. } = listing;
        let was_key = |id| {
            let header = self.records.header(id);
            (header.born..header.died).contains(version)
        };
        let mut wants_more = true;
        match cursor {
            Cursor::ById { next, remaining } => {
                while *remaining > 0 && wants_more && !budget.is_spent() {
                    let id = std::mem::replace(next, BlockId(next.0 + 1));
                    budget.spend(PER_ENTRY);
                    if self.records.arena.contains(id) && was_key(id) {
                        *remaining -= 1;
                        let key = self.records.key(id);
                        budget.spend_on_bytes(key.len());
                        wants_more = !key.starts_with(prefix) || take(key);
                    }
                }
                *remaining == 0
            }
            Cursor::InOrder { key: next_key, id: next_id } => {
                // Finding the place must not use up a small budget, or the listing would never move.
                let mut seeking = budget.renewed();
                let ids = self.order.from(&self.records, (next_key, *next_id), &mut seeking);
                let records = ids.map(|id| (self.records.key(id), id));
                let stop =
                    records.take_while(|(key, _)| key.starts_with(prefix)).find(|&(key, id)| {
                        let must_stop = !wants_more || budget.is_spent();
                        budget.spend(PER_KEY + for_bytes(key.len()));
                        wants_more = must_stop || !was_key(id) || take(key);
                        must_stop
                    });
                budget.spend(seeking.spent());
                stop.map(|(key, id)| (*next_key, *next_id) = (key.into(), id.0)).is_none()
            }
        }
    }

    pub(crate) fn end_listing(&mut self, listing: Listing) {
        match self.listings.unfinished.get_mut(&listing.version) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.listings.unfinished.remove(&listing.version),
        }
    }
}
