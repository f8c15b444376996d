//! Who is waiting for which keys.
//!
//! In a job of N ranks that all wait for each other's keys there are N² links between waits and
//! keys, so a link is four bytes in each direction. That leaves no room for unlinking in place.
//! A cancelled wait stays in its keys' lists as a tombstone, and a list is swept once half of it
//! may be tombstones, which keeps the cost of a cancellation proportional to its own keys.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use slab::Slab;

use super::SessionId;

const WAIT_COST: usize = 96;
const WATCH_COST: usize = 160;
const LINK_COST: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WaitId(u32);

#[derive(Debug)]
pub(super) struct Wait {
    /// `None` in a tombstone.
    pub(super) session: Option<SessionId>,
    pub(super) since: Instant,
    pub(super) barrier: Option<Arrival>,
    /// How many lists hold this wait.
    pub(super) unseen: u32,
    /// The slots that its keys had. A key that was written has given its slot up for reuse.
    watches: Box<[u32]>,
}

/// A client's place in a barrier's count.
#[derive(Debug, Clone, Copy)]
pub(super) struct Arrival {
    pub(super) size: i64,
    /// The key's deletions so far. Another one takes this arrival out of the count.
    deletions: u64,
}

#[derive(Debug)]
struct Watch {
    key: Arc<[u8]>,
    /// Oldest first.
    waits: VecDeque<WaitId>,
    /// Never less than the tombstones in `waits`.
    suspects: usize,
    deletions: u64,
}

#[derive(Debug, Default)]
pub(super) struct Waits {
    waits: Slab<Wait>,
    watches: Slab<Watch>,
    slots: HashMap<Arc<[u8]>, u32>,
    cost: usize,
}

impl Waits {
    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Waits for all of `keys`, unless there are none. A barrier has one key and a size.
    pub(super) fn park<'k>(
        &mut self,
        session: SessionId,
        keys: impl Iterator<Item = &'k [u8]>,
        barrier_size: Option<i64>,
        now: Instant,
    ) -> Option<WaitId> {
        let id = WaitId(self.waits.vacant_key() as u32);
        let mut watches = Vec::with_capacity(keys.size_hint().0);
        for key in keys {
            let slot = self.slots.get(key).copied().unwrap_or_else(|| self.watch(key));
            let waits = &mut self.watches[slot as usize].waits;
            if waits.back() != Some(&id) {
                waits.push_back(id);
                watches.push(slot);
            }
        }
        let deletions = self.watches[*watches.first()? as usize].deletions;
        self.cost += WAIT_COST + LINK_COST * watches.len();
        self.waits.insert(Wait {
            session: Some(session),
            since: now,
            barrier: barrier_size.map(|size| Arrival { size, deletions }),
            unseen: watches.len() as u32,
            watches: watches.into(),
        });
        Some(id)
    }

    /// Shows `key` to its oldest `count` waits, and calls `done` for each that needs nothing more.
    #[inline]
    pub(super) fn notify(
        &mut self,
        key: &[u8],
        mut count: usize,
        mut done: impl FnMut(SessionId, WaitId),
    ) {
        let Some(&slot) = self.slots.get(key) else { return };
        while count > 0
            && let Some(id) = self.watches[slot as usize].waits.pop_front()
        {
            count -= usize::from(self.waits[id.0 as usize].session.is_some());
            if let Some(session) = self.unlink(id) {
                done(session, id);
            }
        }
        self.tidy(slot);
    }

    pub(super) fn note_deletion(&mut self, key: &[u8]) {
        if let Some(&slot) = self.slots.get(key) {
            self.watches[slot as usize].deletions += 1;
        }
    }

    /// Ends a wait, and gives the key of the barrier in whose count it still stands, if any.
    pub(super) fn cancel(&mut self, id: WaitId) -> Option<Arc<[u8]>> {
        let wait = &mut self.waits[id.0 as usize];
        wait.session = None;
        let slots = std::mem::take(&mut wait.watches);
        self.cost -= LINK_COST * slots.len();
        let counted_in = wait.barrier.and_then(|arrival| {
            let watch = &self.watches[slots[0] as usize];
            (watch.deletions == arrival.deletions).then(|| Arc::clone(&watch.key))
        });
        for slot in slots {
            // If another key has the slot by now, it is merely swept early.
            if let Some(watch) = self.watches.get_mut(slot as usize) {
                watch.suspects += 1;
                self.tidy(slot);
            }
        }
        counted_in
    }

    /// Every live wait, with up to `most` of the keys that it still needs.
    pub(super) fn survey(&self, most: usize) -> impl Iterator<Item = (&Wait, Vec<&[u8]>)> {
        let mut needs = vec![Vec::new(); self.waits.capacity()];
        for (_, watch) in &self.watches {
            for id in &watch.waits {
                let keys = &mut needs[id.0 as usize];
                if keys.len() < most {
                    keys.push(&*watch.key);
                }
            }
        }
        let live = self.waits.iter().filter(|(_, wait)| wait.session.is_some());
        live.map(move |(index, wait)| (wait, std::mem::take(&mut needs[index])))
    }

    fn watch(&mut self, key: &[u8]) -> u32 {
        self.cost += WATCH_COST + key.len();
        let key = Arc::<[u8]>::from(key);
        let watch = Watch { key: key.clone(), waits: VecDeque::new(), suspects: 0, deletions: 0 };
        let slot = self.watches.insert(watch) as u32;
        self.slots.insert(key, slot);
        slot
    }

    /// Accounts for a wait's removal from one list, and gives its session if that was the last.
    fn unlink(&mut self, id: WaitId) -> Option<SessionId> {
        let wait = &mut self.waits[id.0 as usize];
        wait.unseen -= 1;
        if wait.unseen > 0 {
            return None;
        }
        let wait = self.waits.remove(id.0 as usize);
        self.cost -= WAIT_COST + LINK_COST * wait.watches.len();
        wait.session
    }

    fn tidy(&mut self, slot: u32) {
        let watch = &mut self.watches[slot as usize];
        if 2 * watch.suspects < watch.waits.len() {
            return;
        }
        watch.suspects = 0;
        let mut waits = std::mem::take(&mut watch.waits);
        waits.retain(|&id| {
            let is_live = self.waits[id.0 as usize].session.is_some();
            if !is_live {
                self.unlink(id);
            }
            is_live
        });
        if waits.is_empty() {
            let key = self.watches.remove(slot as usize).key;
            self.cost -= WATCH_COST + key.len();
            self.slots.remove(&key);
        } else {
            waits.shrink_to(2 * waits.len());
            self.watches[slot as usize].waits = waits;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn random_use_agrees_with_a_plain_list_and_leaves_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut waits, mut model) = (Waits::default(), Vec::<(WaitId, BTreeSet<u8>)>::new());
        for _ in 0..20_000 {
            match random.u8(..5) {
                0..=2 => {
                    let keys: Vec<_> = (0..random.u8(1..5)).map(|_| random.u8(..12)).collect();
                    let id = waits.park(SessionId(0), keys.chunks(1), None, Instant::now());
                    model.push((id.unwrap(), keys.into_iter().collect()));
                }
                3 if !model.is_empty() => {
                    _ = waits.cancel(model.remove(random.usize(..model.len())).0)
                }
                _ => {
                    let (key, count) =
                        (random.u8(..12), if random.bool() { 1 } else { usize::MAX });
                    let mut done = Vec::new();
                    waits.notify(&[key], count, |_, id| done.push(id));
                    let waiting = model.iter_mut().filter(|(_, keys)| keys.contains(&key));
                    waiting.take(count).for_each(|(_, keys)| _ = keys.remove(&key));
                    let finished = model.extract_if(.., |(_, keys)| keys.is_empty());
                    assert_eq!(done, finished.map(|(id, _)| id).collect::<Vec<_>>());
                }
            }
        }
        model.into_iter().for_each(|(id, _)| _ = waits.cancel(id));
        assert_eq!((waits.cost, waits.waits.len(), waits.watches.len()), (0, 0, 0));
    }
}
