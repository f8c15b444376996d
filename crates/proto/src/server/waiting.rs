//! Ties waits to their connections: parking, releasing and cancelling them.

use std::time::Instant;

use super::Store;
use super::execute::Execution;
use crate::kv::keyspace::Room;
use crate::kv::reply::WaitOutcome;
use crate::kv::waits::{Draft, EVERYONE, WaitId, Waiter};
use crate::memory::budget::{Budget, PER_KEY};
use crate::wire::ConnectionId;
use crate::wire::{ProtocolViolation, Refusal, op};

/// PyTorch's client has one pending at most.
const MAX_UNTAGGED_WAITS: usize = 1024;

impl Store {
    pub(super) fn check_tag(
        &self,
        id: ConnectionId,
        tag: Option<u16>,
    ) -> Result<(), ProtocolViolation> {
        let connection = &self.connections[id];
        match tag {
            Some(_) if !connection.is_native => Err(ProtocolViolation::Opcode(op::TAG)),
            Some(tag) if connection.tagged(tag).is_some() => Err(ProtocolViolation::TagInUse(tag)),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn notify(&mut self, key: &[u8], count: usize) {
        if !self.waits.is_empty() {
            self.waits.notify(key, count);
        }
    }

    /// Does the waits' queued work, and answers those that it releases.
    pub(super) fn run_waits(&mut self, budget: &mut Budget) {
        while let Some(waiter) = self.waits.run(budget) {
            self.detach(waiter);
            self.connections.release(waiter.connection, waiter.tag);
        }
    }

    /// Counts an arrival at a barrier, and parks it unless it is the last.
    pub(super) fn arrive(
        &mut self,
        key: &[u8],
        size: i64,
        tag: Option<u16>,
        ex: &mut Execution<'_>,
    ) {
        let outcome = match self.keyspace.add(key, 1, self.room(), ex.budget) {
            Ok(count) if count < size => {
                let mut draft = self.draft_wait(ex.id, tag, ex.now);
                self.waits.add_key(&mut draft, key, ex.budget);
                return self.park(ex.id, draft, tag, Some(size), ex.budget);
            }
            Ok(_) => {
                self.notify(key, EVERYONE);
                WaitOutcome::Released
            }
            Err(refusal) => WaitOutcome::Refused(refusal),
        };
        self.connections[ex.id].answer_wait(tag, outcome);
    }

    pub(super) fn draft_wait(&mut self, id: ConnectionId, tag: Option<u16>, now: Instant) -> Draft {
        self.waits.draft(Waiter { connection: id, position: 0, tag }, now)
    }

    pub(super) fn discard_draft(&mut self, draft: Draft) {
        let wait = self.waits.park(draft, None);
        self.waits.cancel(wait);
    }

    /// What a wait costs is known only once it has its keys, so one that is too much is taken back.
    pub(super) fn park(
        &mut self,
        id: ConnectionId,
        draft: Draft,
        tag: Option<u16>,
        barrier_size: Option<i64>,
        budget: &mut Budget,
    ) {
        let wait = self.waits.park(draft, barrier_size);
        let is_full = self.memory() > self.config.max_memory;
        let connection = &mut self.connections[id];
        if is_full || (tag.is_none() && connection.untagged_waits() == MAX_UNTAGGED_WAITS) {
            let refusal = if is_full { Refusal::Full } else { Refusal::TooManyWaits };
            connection.answer_wait(tag, WaitOutcome::Refused(refusal));
            self.withdraw(wait, budget);
            return;
        }
        self.waiting_clients += usize::from(connection.waits.is_empty());
        self.waits.set_position(wait, connection.waits.len() as u32);
        connection.waits.push(wait);
        if let Some(tag) = tag {
            connection.extras().tags.insert(tag, wait);
        }
    }

    /// A wait that has ended already has had its one reply, and gets no other.
    pub(super) fn cancel_tagged_wait(&mut self, id: ConnectionId, tag: u16, budget: &mut Budget) {
        if let Some(wait) = self.connections[id].tagged(tag) {
            self.cancel(wait, budget);
        }
    }

    /// Cancels a connection's waits while the budget lasts, and gives whether none is left.
    pub(super) fn cancel_waits(&mut self, id: ConnectionId, budget: &mut Budget) -> bool {
        while let Some(&wait) = self.connections[id].waits.last() {
            if budget.is_spent() {
                return false;
            }
            self.cancel(wait, budget);
        }
        true
    }

    fn cancel(&mut self, wait: WaitId, budget: &mut Budget) {
        let Some(waiter) = self.withdraw(wait, budget) else { return };
        self.detach(waiter);
        if waiter.tag.is_some() {
            self.connections[waiter.connection].answer_wait(waiter.tag, WaitOutcome::Cancelled);
        }
    }

    fn withdraw(&mut self, wait: WaitId, budget: &mut Budget) -> Option<Waiter> {
        budget.spend(PER_KEY);
        let (waiter, barrier) = self.waits.cancel(wait);
        if let Some(key) = barrier {
            // The key is still a counter, since any write would have ended the arrival.
            budget.spend_on_bytes(key.len());
            _ = self.keyspace.add(&key, -1, Room::UNLIMITED, budget);
        }
        waiter
    }

    /// Takes a wait that has ended off its connection's list.
    fn detach(&mut self, waiter: Waiter) {
        let connection = &mut self.connections[waiter.connection];
        connection.waits.swap_remove(waiter.position as usize);
        if let Some(&moved) = connection.waits.get(waiter.position as usize) {
            self.waits.set_position(moved, waiter.position);
        }
        if let Some(tag) = waiter.tag {
            connection.extras().tags.remove(&tag);
        }
        if connection.waits.is_empty() {
            self.waiting_clients -= 1;
            connection.waits.shrink_to(16);
            if let Some(extras) = &mut connection.extras {
                extras.tags.shrink_to(16);
            }
        }
    }
}
