//! Queues. Each is a record that holds the ends of a linked list of item records.

use bytes::{Buf, BufMut};

use super::records::{ENTRY_COST, ITEM_COST, NEVER, NewValue, Value};
use super::{Incoming, Keyspace, Pin, Room};
use crate::memory::arena::BlockId;
use crate::memory::budget::Budget;
use crate::wire::Refusal;

/// The value of a queue's record. No queue is empty, since its record goes with its last item.
#[derive(Debug, Clone, Copy)]
struct Ends {
    front: BlockId,
    back: BlockId,
    len: u32,
}

impl Ends {
    const LEN: usize = 12;

    fn read(mut bytes: &[u8]) -> Self {
        let mut next = || bytes.get_u32_ne();
        Self { front: BlockId(next()), back: BlockId(next()), len: next() }
    }

    fn write(self, mut bytes: &mut [u8]) {
        [self.front.0, self.back.0, self.len].into_iter().for_each(|word| bytes.put_u32_ne(word));
    }
}

impl Keyspace {
    pub(crate) fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub(crate) fn queue_len(&self, key: &[u8]) -> usize {
        match self.find_queue(key).map(|queue| self.records.value(queue)) {
            Some(Value::Inline(ends)) => Ends::read(ends).len as usize,
            _ => 0,
        }
    }

    pub(crate) fn push(
        &mut self,
        key: &[u8],
        item: Incoming<'_>,
        room: Room,
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        let queue = self.find_queue(key);
        let new_queue = if queue.is_some() { 0 } else { ENTRY_COST + key.len() + Ends::LEN };
        room.fit(new_queue + ITEM_COST + item.cost(), 0)?;
        let item = self.adopt(item, budget);
        let item = self.records.insert(&[], item, [NEVER, 0]);

        let (queue, ends) = match queue {
            Some(queue) => {
                let ends = Ends::read(self.records.inline_mut(queue));
                self.records.update(ends.back, |header| header.next = item.0);
                (queue, Ends { back: item, len: ends.len + 1, ..ends })
            }
            None => {
                let blank = NewValue::Bytes(None, &[0; Ends::LEN]);
                let queue = self.records.insert(key, blank, [NEVER, NEVER]);
                self.queues.insert(self.queues.hash(key), queue.0, budget);
                (queue, Ends { front: item, back: item, len: 1 })
            }
        };
        ends.write(self.records.inline_mut(queue));
        Ok(())
    }

    /// Takes the front item out of its queue. It stays stored until the pin is released.
    pub(crate) fn pop(&mut self, key: &[u8], budget: &mut Budget) -> Option<Pin> {
        let queue = self.find_queue(key)?;
        let ends = Ends::read(self.records.inline_mut(queue));
        if ends.len == 1 {
            self.queues.remove(self.queues.hash(key), queue.0, budget);
            self.records.release(queue);
        } else {
            let front = BlockId(self.records.header(ends.front).next);
            Ends { front, len: ends.len - 1, ..ends }.write(self.records.inline_mut(queue));
        }
        Some(Pin::of(Some(ends.front)))
    }

    #[inline]
    pub(super) fn find_queue(&self, key: &[u8]) -> Option<BlockId> {
        if self.queues.len() == 0 {
            return None;
        }
        let has_key = |id| self.records.key(BlockId(id)) == key;
        self.queues.find(self.queues.hash(key), has_key).map(BlockId)
    }
}
