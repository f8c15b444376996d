//! The keys in sorted order, so that listing a prefix costs only as much as its answer.
//!
//! Keeping it slows every new key, and PyTorch's jobs never need it. So it is built in the background
//! after the first such listing. Its few bytes for each key are part of that key's fixed cost.

use super::records::{NEVER, Records};
use crate::memory::arena::BlockId;
use crate::memory::budget::{Budget, PER_ENTRY, PER_KEY, for_bytes};

/// Making room in a leaf of this size costs less than finding the place.
const MAX_LEAF: usize = 512;

/// A key and its record. A key that was deleted during a listing can have several.
pub(super) type Position<'a> = (&'a [u8], u32);

/// The records that some listing may show.
#[derive(Debug, Default)]
pub(super) struct Order {
    /// None is empty.
    leaves: Vec<Vec<BlockId>>,
    state: State,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Unwanted,
    /// It has the records whose ids are below this.
    Building(u32),
    Complete,
}

impl Order {
    /// Gives whether it is complete, and has it built if not.
    pub(super) fn request(&mut self) -> bool {
        if self.state == State::Unwanted {
            self.state = State::Building(0);
        }
        self.state == State::Complete
    }

    #[inline]
    pub(super) fn is_building(&self) -> bool {
        matches!(self.state, State::Building(_))
    }

    /// Takes in one more record.
    pub(super) fn build(&mut self, records: &Records, budget: &mut Budget) {
        let State::Building(next) = self.state else { return };
        let (id, is_last) = (BlockId(next), next as usize + 1 >= records.arena.id_count());
        self.state = if is_last { State::Complete } else { State::Building(next + 1) };
        budget.spend(PER_ENTRY);
        // One that has been deleted is only for listings that do not use this order.
        let header = records.arena.contains(id).then(|| records.header(id));
        if header.is_some_and(|header| header.born != NEVER && header.died == NEVER) {
            self.insert(records, id, budget);
        }
    }

    #[inline]
    pub(super) fn insert(&mut self, records: &Records, id: BlockId, budget: &mut Budget) {
        if self.covers(id) {
            let (leaf, index) = self.find(records, (records.key(id), id.0), budget);
            self.insert_at(leaf, index, id);
        }
    }

    /// Call it while the record still exists.
    #[inline]
    pub(super) fn remove(&mut self, records: &Records, id: BlockId, budget: &mut Budget) {
        if self.covers(id) {
            let (leaf, index) = self.find(records, (records.key(id), id.0), budget);
            self.remove_at(leaf, index, id);
        }
    }

    /// The records from `start` on.
    pub(super) fn from<'a>(
        &'a self,
        records: &Records,
        start: Position<'_>,
        budget: &mut Budget,
    ) -> impl Iterator<Item = BlockId> + use<'a> {
        let (leaf, index) = self.find(records, start, budget);
        self.leaves[leaf..].iter().flatten().skip(index).copied()
    }

    #[inline]
    fn covers(&self, id: BlockId) -> bool {
        match self.state {
            State::Unwanted => false,
            State::Building(next) => id.0 < next,
            State::Complete => true,
        }
    }

    /// The leaf that `target` belongs in, and its index there.
    fn find(&self, records: &Records, target: Position<'_>, budget: &mut Budget) -> (usize, usize) {
        let mut is_before = |id: &BlockId| {
            budget.spend(PER_KEY / 2 + for_bytes(target.0.len()));
            (records.key(*id), id.0) < target
        };
        let Some((_, all_but_last)) = self.leaves.split_last() else { return (0, 0) };
        let leaf = all_but_last.partition_point(|leaf| leaf.last().is_some_and(&mut is_before));
        (leaf, self.leaves[leaf].partition_point(is_before))
    }

    fn insert_at(&mut self, leaf: usize, index: usize, id: BlockId) {
        let Some(ids) = self.leaves.get_mut(leaf) else { return self.leaves.push(vec![id]) };
        ids.insert(index, id);
        if ids.len() == MAX_LEAF {
            let upper = ids.split_off(MAX_LEAF / 2);
            self.leaves.insert(leaf + 1, upper);
        }
    }

    fn remove_at(&mut self, leaf: usize, index: usize, id: BlockId) {
        let Some(ids) = self.leaves.get_mut(leaf).filter(|ids| ids.get(index) == Some(&id)) else {
            return;
        };
        ids.remove(index);
        match ids.len() {
            0 => drop(self.leaves.remove(leaf)),
            len if len < ids.capacity() / 4 => ids.shrink_to(2 * len),
            _ => {}
        }
    }
}
