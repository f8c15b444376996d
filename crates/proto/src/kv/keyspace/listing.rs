//! Lists the keys as they were at one moment, a few at a time and without a copy.
//!
//! Every record knows between which versions of the keyspace it was a key. One that is deleted while
//! a listing may still need it stays stored, and counts against the memory limit, until then.

use std::collections::{BTreeMap, VecDeque};

use super::Keyspace;
use crate::memory::arena::BlockId;
use crate::memory::budget::{Budget, PER_ENTRY};

/// An unfinished listing, which must be given back to [`Keyspace::end_listing`].
#[derive(Debug)]
pub(crate) struct Listing {
    version: u64,
    next: BlockId,
    remaining: usize,
}

impl Listing {
    pub(crate) fn is_finished(&self) -> bool {
        self.remaining == 0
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
    pub(crate) fn begin_listing(&mut self) -> Listing {
        *self.listings.unfinished.entry(self.version).or_default() += 1;
        Listing { version: self.version, next: BlockId(0), remaining: self.len() }
    }

    /// The next key, unless the listing is finished or the budget is spent.
    pub(crate) fn next_key(&self, listing: &mut Listing, budget: &mut Budget) -> Option<&[u8]> {
        while !listing.is_finished() && !budget.is_spent() {
            let id = listing.next;
            listing.next.0 += 1;
            budget.spend(PER_ENTRY);
            let header = self.records.arena.contains(id).then(|| self.records.header(id));
            if header.is_some_and(|header| (header.born..header.died).contains(&listing.version)) {
                listing.remaining -= 1;
                return Some(self.records.key(id));
            }
        }
        None
    }

    pub(crate) fn end_listing(&mut self, listing: Listing) {
        match self.listings.unfinished.get_mut(&listing.version) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.listings.unfinished.remove(&listing.version),
        }
    }
}
