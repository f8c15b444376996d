//! Who is waiting for which keys.
//!
//! In a job of N ranks that all wait for each other's keys there are N² links between waits and
//! keys, so a link is just a 32-bit id in each direction. That leaves no room for unlinking in place.
//! A cancelled wait stays in its keys' lists, marked as such, and a list is compacted once half of
//! it may be cancelled, which keeps the cost of a cancellation proportional to its own keys.
//!
//! Releasing, cancelling and compacting can each touch millions of links, so they are queued and
//! carried out by [`Waits::run`] within a budget.

use std::collections::VecDeque;
use std::time::Instant;

use slab::Slab;

use crate::memory::arena::{Arena, BlockId};
use crate::memory::budget::{Budget, PER_ENTRY, PER_KEY};
use crate::memory::index::Index;
use crate::wire::ConnectionId;

const WAIT_COST: usize = 160;
const WATCH_COST: usize = 160;
const LINK_COST: usize = 12;

/// For [`Waits::notify`].
pub(crate) const EVERYONE: usize = usize::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WaitId(u32);

/// Who is to be told when a wait ends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Waiter {
    pub(crate) connection: ConnectionId,
    /// Where the wait is in its connection's list.
    pub(crate) position: u32,
    pub(crate) tag: Option<u16>,
}

#[derive(Debug)]
pub(crate) struct Wait {
    /// `None` once it is cancelled.
    pub(crate) waiter: Option<Waiter>,
    pub(crate) since: Instant,
    pub(crate) barrier: Option<Arrival>,
    /// How many keys' lists hold this wait.
    pub(crate) unseen: u32,
    /// Its place in the order in which waits began.
    number: u64,
    /// The slots of its keys' watches. Once a key has been seen, its slot may go to another key.
    watches: Box<[u32]>,
}

/// A client's place in a barrier's count.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) size: i64,
    generation: u32,
}

/// A key that is waited for.
#[derive(Debug)]
struct Watch {
    key: BlockId,
    /// Oldest first.
    waits: VecDeque<WaitId>,
    /// No wait with a lower number is in the list.
    first_number: u64,
    /// At least the number of cancelled waits in the list.
    cancelled: u32,
    /// Changes when the key is deleted or written, which takes earlier arrivals out of its count.
    generation: u32,
}

/// A wait whose keys are still being added. No other wait may begin, and no key be written.
#[derive(Debug)]
pub(crate) struct Draft {
    id: WaitId,
    watches: Vec<u32>,
}

/// Unfinished work on the list of the watch in `slot`.
#[derive(Debug)]
enum Sweep {
    Release { slot: u32, count: usize },
    Compact { slot: u32, read: usize, written: usize },
}

#[derive(Debug, Default)]
pub(crate) struct Waits {
    waits: Slab<Wait>,
    watches: Slab<Watch>,
    keys: Arena,
    index: Index,
    sweeps: VecDeque<Sweep>,
    /// The slots of cancelled waits whose watches have yet to count them.
    cancellations: Vec<Vec<u32>>,
    begun: u64,
    pending: usize,
    cost: usize,
}

impl Waits {
    #[inline]
    pub(crate) fn cost(&self) -> usize {
        self.cost
    }

    /// How many waits have neither ended nor been cancelled.
    pub(crate) fn pending(&self) -> usize {
        self.pending
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.index.len() == 0
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arena {
        &self.keys
    }

    pub(crate) fn arena_mut(&mut self) -> &mut Arena {
        &mut self.keys
    }

    /// Whether a list is half swept. Until it is done, no wait may begin and no key be written.
    #[inline]
    pub(crate) fn is_sweeping(&self) -> bool {
        !self.sweeps.is_empty()
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.is_sweeping() || !self.cancellations.is_empty()
    }

    pub(crate) fn draft(&mut self, waiter: Waiter, now: Instant) -> Draft {
        self.begun += 1;
        self.pending += 1;
        self.cost += WAIT_COST;
        let (waiter, number, watches) = (Some(waiter), self.begun, Box::default());
        let wait = Wait { waiter, since: now, barrier: None, unseen: 0, number, watches };
        Draft { id: WaitId(self.waits.insert(wait) as u32), watches: Vec::with_capacity(1) }
    }

    #[inline]
    pub(crate) fn add_key(&mut self, draft: &mut Draft, key: &[u8], budget: &mut Budget) {
        let slot = self.find(key).unwrap_or_else(|| self.watch(key, budget));
        let waits = &mut self.watches[slot as usize].waits;
        if waits.back() != Some(&draft.id) {
            waits.push_back(draft.id);
            draft.watches.push(slot);
            self.cost += LINK_COST;
        }
    }

    /// Completes a draft that has at least one key. A barrier has exactly one, and a size.
    pub(crate) fn park(&mut self, draft: Draft, barrier_size: Option<i64>) -> WaitId {
        let generation = self.watches[draft.watches[0] as usize].generation;
        let wait = &mut self.waits[draft.id.0 as usize];
        wait.barrier = barrier_size.map(|size| Arrival { size, generation });
        wait.unseen = draft.watches.len() as u32;
        wait.watches = draft.watches.into();
        draft.id
    }

    /// Notes that a wait has moved within its connection's list.
    pub(crate) fn set_position(&mut self, id: WaitId, position: u32) {
        if let Some(waiter) = &mut self.waits[id.0 as usize].waiter {
            waiter.position = position;
        }
    }

    /// Queues showing `key` to its oldest `count` waits.
    #[inline]
    pub(crate) fn notify(&mut self, key: &[u8], count: usize) {
        if let Some(slot) = self.find(key) {
            self.sweeps.push_back(Sweep::Release { slot, count });
            if count == EVERYONE {
                self.restart_count(slot);
            }
        }
    }

    pub(crate) fn note_deletion(&mut self, key: &[u8]) {
        if let Some(slot) = self.find(key) {
            self.restart_count(slot);
        }
    }

    /// Ends a wait. Gives its waiter, and the key of the barrier in whose count it still stands.
    pub(crate) fn cancel(&mut self, id: WaitId) -> (Option<Waiter>, Option<Vec<u8>>) {
        let wait = &mut self.waits[id.0 as usize];
        let slots = Vec::from(std::mem::take(&mut wait.watches));
        let counted_in = wait.barrier.and_then(|arrival| {
            let watch = &self.watches[slots[0] as usize];
            (watch.generation == arrival.generation).then(|| self.keys.get(watch.key).to_vec())
        });
        self.pending -= 1;
        self.cancellations.push(slots);
        (wait.waiter.take(), counted_in)
    }

    /// Does queued work until a wait needs nothing more, and gives its waiter.
    pub(crate) fn run(&mut self, budget: &mut Budget) -> Option<Waiter> {
        while !budget.is_spent() {
            budget.spend(PER_ENTRY);
            if let Some(sweep) = self.sweeps.pop_front() {
                let released = self.step(sweep, budget);
                if released.is_some() {
                    return released;
                }
            } else if let Some(slot) = self.cancellations.last_mut()?.pop() {
                self.cost -= LINK_COST;
                // If another key has the slot by now, its list is merely compacted early.
                if let Some(watch) = self.watches.get_mut(slot as usize) {
                    watch.cancelled = watch.cancelled.saturating_add(1);
                    self.tidy(slot, budget);
                }
            } else {
                self.cancellations.pop();
            }
        }
        None
    }

    /// The number of slots that [`get`](Self::get) may find a wait in.
    pub(crate) fn slots(&self) -> usize {
        self.waits.capacity()
    }

    pub(crate) fn get(&self, slot: usize) -> Option<&Wait> {
        self.waits.get(slot)
    }

    /// For each key of `wait` in turn, that key if the wait still needs it.
    pub(crate) fn keys_of<'a>(&'a self, wait: &'a Wait) -> impl Iterator<Item = Option<&'a [u8]>> {
        wait.watches.iter().map(|&slot| {
            let watch = self.watches.get(slot as usize)?;
            (watch.first_number <= wait.number).then(|| self.keys.get(watch.key))
        })
    }

    #[inline]
    fn find(&self, key: &[u8]) -> Option<u32> {
        let has_key = |slot: u32| self.keys.get(self.watches[slot as usize].key) == key;
        self.index.find(self.index.hash(key), has_key)
    }

    fn watch(&mut self, key: &[u8], budget: &mut Budget) -> u32 {
        self.cost += WATCH_COST + key.len();
        let slot = self.watches.insert(Watch {
            key: self.keys.insert(&[key], key.len()),
            waits: VecDeque::new(),
            first_number: self.begun,
            cancelled: 0,
            generation: 0,
        }) as u32;
        self.index.insert(self.index.hash(key), slot, budget);
        budget.spend(PER_KEY);
        slot
    }

    fn restart_count(&mut self, slot: u32) {
        let watch = &mut self.watches[slot as usize];
        watch.generation = watch.generation.wrapping_add(1);
    }

    /// Deals with one entry of a list, and queues the rest of the sweep again.
    fn step(&mut self, sweep: Sweep, budget: &mut Budget) -> Option<Waiter> {
        match sweep {
            Sweep::Release { slot, count } => {
                // A request that writes a key twice finds its watch gone the second time.
                let watch = self.watches.get_mut(slot as usize)?;
                let id = watch.waits.pop_front()?;
                let wait = &self.waits[id.0 as usize];
                watch.first_number = wait.number + 1;
                let count = count - usize::from(wait.waiter.is_some());
                let has_more = count > 0 && !watch.waits.is_empty();
                let released = self.unlink(id);
                if has_more {
                    self.sweeps.push_front(Sweep::Release { slot, count });
                } else {
                    self.tidy(slot, budget);
                }
                released
            }
            Sweep::Compact { slot, read, mut written } => {
                let list = &mut self.watches[slot as usize].waits;
                let Some(&id) = list.get(read) else {
                    list.truncate(written);
                    self.shrink(slot, budget);
                    return None;
                };
                if self.waits[id.0 as usize].waiter.is_some() {
                    list[written] = id;
                    written += 1;
                } else {
                    self.unlink(id);
                }
                self.sweeps.push_front(Sweep::Compact { slot, read: read + 1, written });
                None
            }
        }
    }

    /// Accounts for a wait's removal from one list, and gives its waiter if that was the last.
    fn unlink(&mut self, id: WaitId) -> Option<Waiter> {
        let wait = &mut self.waits[id.0 as usize];
        wait.unseen -= 1;
        if wait.unseen > 0 {
            return None;
        }
        let wait = self.waits.remove(id.0 as usize);
        self.cost -= WAIT_COST + LINK_COST * wait.watches.len();
        self.pending -= usize::from(wait.waiter.is_some());
        release_if_empty(&mut self.waits);
        wait.waiter
    }

    fn tidy(&mut self, slot: u32, budget: &mut Budget) {
        let watch = &mut self.watches[slot as usize];
        if (1..=2 * watch.cancelled as usize).contains(&watch.waits.len()) {
            watch.cancelled = 0;
            self.sweeps.push_front(Sweep::Compact { slot, read: 0, written: 0 });
        } else {
            self.shrink(slot, budget);
        }
    }

    /// Gives back the memory that a list no longer needs, and the whole watch if it is empty.
    fn shrink(&mut self, slot: u32, budget: &mut Budget) {
        let list = &mut self.watches[slot as usize].waits;
        if !list.is_empty() {
            if list.capacity() > 4 * list.len() {
                list.shrink_to(2 * list.len());
            }
            return;
        }
        let key = self.watches.remove(slot as usize).key;
        let bytes = self.keys.get(key);
        budget.spend(2 * PER_KEY);
        budget.spend_on_bytes(bytes.len());
        self.cost -= WATCH_COST + bytes.len();
        self.index.remove(self.index.hash(bytes), slot, budget);
        self.keys.remove(key);
        release_if_empty(&mut self.watches);
    }
}

/// A slab that has been large keeps its memory. One of an ordinary job's size is worth keeping.
fn release_if_empty<T>(slab: &mut Slab<T>) {
    if slab.is_empty() && slab.capacity() > 16 << 10 {
        *slab = Slab::new();
    }
}
