//! Shares one reply among clients that read the same keys.
//!
//! A PyTorch job exchanges addresses by having every rank read every rank's key. Without this,
//! that is N² look-ups and a copy of the reply for each rank.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::keyspace::Keyspace;
use crate::wire::{Fields, put_field};

/// A shorter list is as cheap to look up again, and a longer list or reply is too much to keep.
const WORTH_KEEPING: RangeInclusive<usize> = 2 << 10..=16 << 20;

/// The last long MULTI_GET.
#[derive(Debug, Default)]
pub(super) struct Repeats {
    keys: Vec<u8>,
    version: u64,
    reply: Reply,
}

#[derive(Debug, Default)]
enum Reply {
    /// Most requests never come again, so the reply is built on the second sight.
    #[default]
    Unbuilt,
    Built(Bytes),
    TooLarge,
}

impl Repeats {
    /// The whole reply, if the same keys were just asked for and nothing has been written since.
    pub(super) fn reply_to(&mut self, keys: Fields<'_>, keyspace: &mut Keyspace) -> Option<Bytes> {
        if !WORTH_KEEPING.contains(&keys.0.len()) {
            return None;
        }
        if self.version != keyspace.version() || self.keys != keys.0 {
            keys.0.clone_into(&mut self.keys);
            self.version = keyspace.version();
            if let Reply::Built(old) = std::mem::take(&mut self.reply) {
                keyspace.retired.add(old);
            }
            return None;
        }
        if let Reply::Unbuilt = self.reply {
            self.reply = build(keys, keyspace);
        }
        if let Reply::Built(reply) = &self.reply { Some(reply.clone()) } else { None }
    }
}

fn build(keys: Fields<'_>, keyspace: &Keyspace) -> Reply {
    let lens = keys.map(|key| 8 + keyspace.read(key, |value| value.map_or(0, Bytes::len)));
    let len = lens.fold(0, usize::saturating_add);
    if len > *WORTH_KEEPING.end() {
        return Reply::TooLarge;
    }
    let mut reply = Vec::with_capacity(len);
    for key in keys {
        keyspace.read(key, |value| put_field(&mut reply, &[value.map_or(&[], |value| value)]));
    }
    Reply::Built(reply.into())
}
