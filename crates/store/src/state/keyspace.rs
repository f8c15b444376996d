//! The stored values and queues, and how much memory they take.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use hashbrown::{DefaultHashBuilder, HashMap};
use indexmap::IndexMap;

use super::retired::Retired;
use crate::wire::Refusal;

/// What an entry costs beyond its key and value: a table slot and two allocation headers.
const ENTRY_COST: usize = 128;
const QUEUE_ITEM_COST: usize = 64;

#[derive(Debug)]
enum Value {
    Bytes(Bytes),
    /// Reads as decimal text. Kept apart so that ADD neither parses nor allocates.
    Counter(i64),
}

impl Value {
    fn cost(&self) -> usize {
        if let Self::Bytes(bytes) = self { bytes.len() } else { 0 }
    }

    fn freed_by_dropping(&self) -> usize {
        if matches!(self, Self::Bytes(bytes) if bytes.is_unique()) { self.cost() } else { 0 }
    }

    fn retire(self, retired: &mut Retired) {
        if let Self::Bytes(bytes) = self {
            retired.add(bytes);
        }
    }

    fn into_bytes(self) -> Bytes {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Counter(count) => count.to_string().into(),
        }
    }
}

/// Every write takes `room`, the bytes by which it may grow, and does nothing if it needs more.
#[derive(Debug, Default)]
pub(super) struct Keyspace {
    /// Its entries are dense and keep their hashes, so growing it is cheap in time and memory.
    values: IndexMap<Box<[u8]>, Value, DefaultHashBuilder>,
    /// No queue in here is empty.
    queues: HashMap<Box<[u8]>, VecDeque<Bytes>>,
    cost: usize,
    pub(super) retired: Retired,
    /// Changes whenever a value may have.
    version: u64,
}

impl Keyspace {
    pub(super) fn cost(&self) -> usize {
        self.cost + self.retired.cost()
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.values.keys().map(|key| &**key)
    }

    pub(super) fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// What CHECK and WAIT ask.
    #[inline]
    pub(super) fn is_present(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    #[inline]
    pub(super) fn read<T>(&self, key: &[u8], reader: impl FnOnce(Option<&Bytes>) -> T) -> T {
        match self.values.get(key) {
            Some(Value::Bytes(bytes)) => reader(Some(bytes)),
            Some(&Value::Counter(count)) => reader(Some(&Value::Counter(count).into_bytes())),
            None => reader(None),
        }
    }

    /// How much setting `key` to `len` bytes would add.
    pub(super) fn growth(&self, key: &[u8], len: usize) -> usize {
        match self.values.get(key) {
            Some(old) => len.saturating_sub(old.freed_by_dropping()),
            None => ENTRY_COST + key.len() + len,
        }
    }

    pub(super) fn set(&mut self, key: &[u8], value: Bytes, room: usize) -> Result<(), Refusal> {
        self.put(key, Value::Bytes(value), room)
    }

    pub(super) fn append(&mut self, key: &[u8], more: &[u8], room: usize) -> Result<(), Refusal> {
        self.version += 1;
        let Some(value) = self.values.get_mut(key) else {
            return self.set(key, Bytes::copy_from_slice(more), room);
        };
        let digits = if let Value::Counter(count) = value { count.to_string().len() } else { 0 };
        // A value that a reply still holds has to be copied, and then exists twice.
        let is_shared = matches!(value, Value::Bytes(bytes) if !bytes.is_unique());
        fit(digits + more.len() + if is_shared { value.cost() } else { 0 }, room)?;
        self.cost += digits + more.len();
        let old = std::mem::replace(value, Value::Counter(0)).into_bytes();
        let mut bytes = old.try_into_mut().unwrap_or_else(|shared| {
            let copy = BytesMut::from(&shared[..]);
            self.retired.add(shared);
            copy
        });
        bytes.extend_from_slice(more);
        *value = Value::Bytes(bytes.freeze());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn add(&mut self, key: &[u8], amount: i64, room: usize) -> Result<i64, Refusal> {
        self.version += 1;
        let total = match self.values.get_mut(key) {
            Some(Value::Counter(count)) => {
                *count = count.wrapping_add(amount);
                return Ok(*count);
            }
            Some(Value::Bytes(text)) => {
                leading_integer(text).ok_or(Refusal::NotANumber)?.wrapping_add(amount)
            }
            None => amount,
        };
        self.put(key, Value::Counter(total), room).map(|()| total)
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> bool {
        self.version += 1;
        let Some(old) = self.values.swap_remove(key) else { return false };
        self.cost -= ENTRY_COST + key.len() + old.cost();
        old.retire(&mut self.retired);
        true
    }

    pub(super) fn push(&mut self, key: &[u8], item: Bytes, room: usize) -> Result<(), Refusal> {
        let new_queue = if self.queues.contains_key(key) { 0 } else { ENTRY_COST + key.len() };
        self.cost += fit(new_queue + QUEUE_ITEM_COST + item.len(), room)?;
        self.queues.entry(key.into()).or_default().push_back(item);
        Ok(())
    }

    pub(super) fn pop(&mut self, key: &[u8]) -> Option<Bytes> {
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front()?;
        self.cost -= QUEUE_ITEM_COST + item.len();
        if queue.is_empty() {
            self.queues.remove(key);
            self.cost -= ENTRY_COST + key.len();
        } else if queue.len() < queue.capacity() / 4 {
            queue.shrink_to(2 * queue.len());
        }
        Some(item)
    }

    pub(super) fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    fn put(&mut self, key: &[u8], value: Value, room: usize) -> Result<(), Refusal> {
        self.version += 1;
        if let Some(old) = self.values.get_mut(key) {
            fit(value.cost().saturating_sub(old.freed_by_dropping()), room)?;
            self.cost = self.cost - old.cost() + value.cost();
            std::mem::replace(old, value).retire(&mut self.retired);
        } else {
            self.cost += fit(ENTRY_COST + key.len() + value.cost(), room)?;
            self.values.insert(key.into(), value);
        }
        Ok(())
    }
}

pub(super) fn fit(cost: usize, room: usize) -> Result<usize, Refusal> {
    if cost <= room { Ok(cost) } else { Err(Refusal::Full) }
}

/// Reads text as C's `strtoll` does, since PyTorch's ADD uses that.
fn leading_integer(text: &[u8]) -> Option<i64> {
    let start = text.iter().position(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'))?;
    let text = &text[start..];
    let sign = usize::from(matches!(text[0], b'+' | b'-'));
    let digits = text[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&text[..sign + digits]).ok()?.parse().ok()
}
