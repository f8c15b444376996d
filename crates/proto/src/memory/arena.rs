//! Small blocks of bytes, packed into large segments that can be compacted.
//!
//! A general allocator cannot move what it has handed out. After a client has deleted nine small
//! values in ten, it keeps nearly all of their pages, and the process outgrows any limit on the data.
//! Blocks here are reached through an id, so the survivors can be moved and their segment freed.

use std::ops::Range;

use slab::Slab;

use super::budget::{Budget, PER_ENTRY};
use super::ledger::Pool;

/// Large enough for allocators to map it by itself, and small enough to move within one turn.
const SEGMENT_LEN: usize = 1 << 20;
/// A block's id and its length, each in 32 bits.
const PREFIX_LEN: usize = 8;
/// In place of an id in a freed block, and of a segment in a vacant slot.
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockId(pub(crate) u32);

/// Where a block's prefix is. In a vacant slot, `offset` is the next vacant slot.
#[derive(Debug, Clone, Copy)]
struct Slot {
    segment: u32,
    offset: u32,
}

#[derive(Debug)]
struct Segment {
    bytes: Vec<u8>,
    /// How many of the bytes belong to freed blocks.
    holes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Arena {
    slots: Vec<Slot>,
    first_vacant: Option<u32>,
    segments: Slab<Segment>,
    /// The segment that new blocks go to.
    open: Option<usize>,
    live: usize,
    holes: usize,
}

impl Arena {
    /// Makes a block of `len` bytes that starts with `parts`.
    pub(crate) fn insert(&mut self, parts: &[&[u8]], len: usize) -> BlockId {
        let id = self.first_vacant.unwrap_or(self.slots.len() as u32);
        let slot = self.append(id, parts, len);
        match self.slots.get_mut(id as usize) {
            Some(vacant) => {
                self.first_vacant = Some(vacant.offset).filter(|&next| next != NONE);
                *vacant = slot;
            }
            None => self.slots.push(slot),
        }
        BlockId(id)
    }

    /// Like [`insert`](Self::insert), in place of the block `id`.
    pub(crate) fn replace(&mut self, id: BlockId, parts: &[&[u8]], len: usize) {
        let new = self.append(id.0, parts, len);
        let old = std::mem::replace(&mut self.slots[id.0 as usize], new);
        self.vacate(old);
    }

    pub(crate) fn remove(&mut self, id: BlockId) {
        let vacant = Slot { segment: NONE, offset: self.first_vacant.unwrap_or(NONE) };
        let old = std::mem::replace(&mut self.slots[id.0 as usize], vacant);
        self.first_vacant = Some(id.0);
        self.vacate(old);
        if self.live == 0 {
            self.slots.clear();
            self.slots.shrink_to(64);
            self.first_vacant = None;
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: BlockId) -> &[u8] {
        let slot = self.slots[id.0 as usize];
        let bytes = &self.segments[slot.segment as usize].bytes;
        &bytes[read_prefix(bytes, slot.offset as usize).1]
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: BlockId) -> &mut [u8] {
        let slot = self.slots[id.0 as usize];
        let bytes = &mut self.segments[slot.segment as usize].bytes;
        let body = read_prefix(bytes, slot.offset as usize).1;
        &mut bytes[body]
    }

    /// Every id is below this.
    pub(crate) fn id_count(&self) -> usize {
        self.slots.len()
    }

    /// Whether a block has this id now.
    pub(crate) fn contains(&self, id: BlockId) -> bool {
        self.slots.get(id.0 as usize).is_some_and(|slot| slot.segment != NONE)
    }

    /// Whether freed blocks take up over `allowed` bytes, and enough to be worth a segment's move.
    #[inline]
    pub(crate) fn wastes_over(&self, allowed: usize) -> bool {
        self.holes > allowed.max(2 * SEGMENT_LEN)
    }

    #[inline]
    pub(crate) fn live_bytes(&self) -> usize {
        self.live
    }

    /// Moves the live blocks out of the segment with the most holes, and frees it.
    pub(crate) fn compact(&mut self, budget: &mut Budget) {
        let emptiest = self.segments.iter().max_by_key(|(_, segment)| segment.holes);
        let Some((index, _)) = emptiest else { return };
        let Segment { bytes, holes } = self.segments.remove(index);
        self.open.take_if(|open| *open == index);
        self.holes -= holes;
        self.live -= bytes.len() - holes;

        let mut offset = 0;
        while offset < bytes.len() {
            let (id, body) = read_prefix(&bytes, offset);
            offset = body.end;
            if id != NONE {
                self.slots[id as usize] = self.append(id, &[&bytes[body.clone()]], body.len());
            }
            budget.spend(PER_ENTRY);
        }
        budget.spend_on_bytes(bytes.len());
    }

    /// Leaves the segments for `pool` to free.
    pub(crate) fn discard(self, pool: &Pool) {
        self.segments.into_iter().for_each(|(_, segment)| pool.put(segment.bytes));
    }

    fn append(&mut self, id: u32, parts: &[&[u8]], len: usize) -> Slot {
        let total = PREFIX_LEN + len;
        let has_room = |&open: &usize| self.segments[open].bytes.len() + total <= SEGMENT_LEN;
        let index = self.open.filter(has_room).unwrap_or_else(|| {
            let bytes = Vec::with_capacity(total.max(SEGMENT_LEN));
            let new = self.segments.insert(Segment { bytes, holes: 0 });
            if let Some(old) = self.open.replace(new)
                && self.segments[old].bytes.is_empty()
            {
                self.segments.remove(old);
            }
            new
        });
        let bytes = &mut self.segments[index].bytes;
        let offset = bytes.len();
        bytes.extend_from_slice(&id.to_ne_bytes());
        bytes.extend_from_slice(&(len as u32).to_ne_bytes());
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        bytes.resize(offset + total, 0);
        self.live += total;
        Slot { segment: index as u32, offset: offset as u32 }
    }

    fn vacate(&mut self, slot: Slot) {
        let (index, offset) = (slot.segment as usize, slot.offset as usize);
        let segment = &mut self.segments[index];
        let total = read_prefix(&segment.bytes, offset).1.end - offset;
        segment.bytes[offset..][..4].copy_from_slice(&NONE.to_ne_bytes());
        segment.holes += total;
        self.holes += total;
        self.live -= total;
        if segment.holes == segment.bytes.len() {
            self.holes -= std::mem::take(&mut segment.holes);
            segment.bytes.clear();
            if self.open != Some(index) {
                self.segments.remove(index);
            }
        }
    }
}

/// The id of the block at `offset`, and where its bytes are.
#[inline]
fn read_prefix(segment: &[u8], offset: usize) -> (u32, Range<usize>) {
    let start = offset + PREFIX_LEN;
    let (words, _) = segment[offset..start].as_chunks();
    (u32::from_ne_bytes(words[0]), start..start + u32::from_ne_bytes(words[1]) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_bytes_and_compaction_bounds_the_waste() {
        let (mut random, mut arena) = (fastrand::Rng::with_seed(1), Arena::default());
        let mut model: Vec<(BlockId, Vec<u8>)> = Vec::new();
        for step in 0..12_000 {
            let len = if step % 3000 == 0 { SEGMENT_LEN } else { random.usize(..6000) };
            let bytes = vec![step as u8; len];
            let victim = random.usize(..model.len().max(1));
            match random.u8(..if step < 6000 { 3 } else { 9 }) {
                _ if model.is_empty() => model.push((arena.insert(&[&bytes], len), bytes)),
                0 | 1 => model.push((arena.insert(&[&bytes], len), bytes)),
                2 => {
                    arena.replace(model[victim].0, &[&bytes], len);
                    model[victim].1 = bytes;
                }
                _ => {
                    let (id, bytes) = model.swap_remove(victim);
                    assert!(arena.contains(id) && arena.get(id) == bytes);
                    arena.remove(id);
                    assert!(!arena.contains(id));
                }
            }
            while arena.wastes_over(0) {
                arena.compact(&mut Budget::new(0));
            }
            let held: usize = arena.segments.iter().map(|(_, s)| s.bytes.len()).sum();
            assert!(held == arena.live + arena.holes && arena.holes <= 2 * SEGMENT_LEN);
            assert!(arena.segments.len() <= held / SEGMENT_LEN + 6);
        }
        for (id, bytes) in model {
            assert!(arena.get(id) == bytes);
            arena.remove(id);
        }
        assert_eq!((arena.live, arena.holes, arena.slots.len()), (0, 0, 0));
        assert!(arena.segments.len() <= 1);
    }
}
