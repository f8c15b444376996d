//! Shares one reply among clients that read the same keys.
//!
//! A PyTorch job exchanges addresses by having every rank read every rank's key. Without this,
//! that is N² look-ups and a copy of the reply for each rank.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::keyspace::{Keyspace, Pin};
use crate::memory::budget::{Budget, PER_ENTRY};
use crate::memory::ledger::Ledger;

/// A shorter list is as cheap to look up again, and a longer one takes too long to copy.
const KEYS_WORTH_KEEPING: RangeInclusive<usize> = 2 << 10..=4 << 20;
/// A reply is built in one step, so it must not take more than a few milliseconds.
const MAX_REPLY_LEN: usize = 16 << 20;

/// The last long MULTI_GET.
#[derive(Debug, Default)]
pub(crate) struct ReplyCache {
    keys: Vec<u8>,
    version: u64,
    reply: Option<Bytes>,
}

pub(crate) enum Lookup {
    Hit(Bytes),
    /// The request is a repeat, so its reply is worth [building](ReplyCache::build).
    Repeat,
    Miss,
}

impl ReplyCache {
    /// Whether the same keys were just asked for, and nothing has been written since.
    pub(crate) fn look_up(&mut self, keys: &[u8], version: u64) -> Lookup {
        if !KEYS_WORTH_KEEPING.contains(&keys.len()) {
            return Lookup::Miss;
        }
        if self.version == version && self.keys == keys {
            return self.reply.clone().map_or(Lookup::Repeat, Lookup::Hit);
        }
        keys.clone_into(&mut self.keys);
        (self.version, self.reply) = (version, None);
        Lookup::Miss
    }

    /// Encodes and keeps the reply to the request that was looked up last, if it fits in `room`.
    pub(crate) fn build(
        &mut self,
        pins: &[Pin],
        keyspace: &Keyspace,
        (ledger, room): (&Ledger, usize),
        budget: &mut Budget,
    ) -> Option<Bytes> {
        budget.spend(pins.len() * PER_ENTRY);
        let values = pins.iter().map(|pin| keyspace.pinned(pin));
        let len = values.clone().map(|value| 8 + value.len()).fold(0, usize::saturating_add);
        if len > MAX_REPLY_LEN.min(room) {
            return None;
        }
        budget.spend_on_bytes(len);
        let mut reply = Vec::with_capacity(len);
        for value in values {
            let mut digits = itoa::Buffer::new();
            let (chunks, tail) = value.parts(&mut digits);
            reply.extend((value.len() as u64).to_le_bytes());
            chunks.iter().for_each(|chunk| reply.extend_from_slice(chunk));
            reply.extend_from_slice(tail);
        }
        Some(self.reply.insert(ledger.share(reply)).clone())
    }
}
