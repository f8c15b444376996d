//! CHECK, WAIT, MULTI_GET and MULTI_SET, which can each name 131,072 keys.
//!
//! A short one runs at once. A long one runs in the background, a budget at a time, and other
//! requests for keys wait meanwhile, so that it is still applied at a single moment.

use std::time::Instant;

use bytes::Bytes;

use super::Store;
use super::execute::Execution;
use crate::connection::Hold;
use crate::connection::outgoing::Outgoing;
use crate::kv::keyspace::{Incoming, Pin, Room};
use crate::kv::reply::WaitOutcome;
use crate::kv::request::List;
use crate::kv::waits::{Draft, EVERYONE};
use crate::memory::budget::{self, Budget, PER_KEY};
use crate::wire::ConnectionId;
use crate::wire::{DISCOVERY_KEY, Fields, NO, Refusal, YES};

/// A list with up to this much work runs in one step, of at most a few milliseconds.
const MAX_SHORT: usize = 500_000;

pub(super) fn is_long(list: List<'_>) -> bool {
    list.count * PER_KEY + budget::for_bytes(list.fields.0.len()) > MAX_SHORT
}

/// How far a request has got.
#[derive(Debug)]
pub(super) enum Operation {
    Check,
    /// The draft begins at the first absent key.
    Wait {
        tag: Option<u16>,
        draft: Option<Draft>,
    },
    MultiGet {
        pins: Vec<Pin>,
        is_repeat: bool,
    },
    /// MULTI_SET's first pass, which adds up the memory that it needs.
    Measure {
        growth: usize,
    },
    /// Its second pass, which cannot fail.
    Apply,
}

impl Operation {
    pub(super) fn multi_get(keys: List<'_>, is_repeat: bool) -> Self {
        Self::MultiGet { pins: Vec::with_capacity(keys.count), is_repeat }
    }

    pub(super) fn multi_set() -> Self {
        Self::Measure { growth: 0 }
    }
}

#[derive(Debug)]
pub(super) struct LongRequest {
    /// `None` if the client has gone while its write was being applied.
    owner: Option<ConnectionId>,
    operation: Operation,
    all: Bytes,
    /// How many of those bytes this pass has dealt with.
    done: usize,
}

impl Store {
    pub(super) fn run_list(
        &mut self,
        operation: Operation,
        list: List<'_>,
        ex: &mut Execution<'_>,
    ) {
        let all = list.fields;
        if is_long(list) {
            let all = ex.source.map_or_else(|| all.0.to_vec().into(), |s| s.slice_ref(all.0));
            self.connections[ex.id].hold = Some(Hold::LongRequest);
            self.long_request = Some(LongRequest { owner: Some(ex.id), operation, all, done: 0 });
        } else {
            let mut budget = Budget::UNLIMITED;
            self.advance(Some(ex.id), operation, all, &mut { all }, &mut budget, ex.now);
            ex.budget.spend(budget.spent());
        }
    }

    /// Goes on with the long request, if there is one.
    pub(super) fn run_long_request(&mut self, budget: &mut Budget, now: Instant) {
        let Some(LongRequest { owner, operation, all, done }) = self.long_request.take() else {
            return;
        };
        let mut rest = Fields(&all[done..]);
        if let Some(operation) =
            self.advance(owner, operation, Fields(&all), &mut rest, budget, now)
        {
            let done = all.len() - rest.0.len();
            self.long_request = Some(LongRequest { owner, operation, all, done });
        } else if let Some(id) = owner {
            self.connections[id].hold = None;
            self.connections.wake(id);
            self.release_reservation(id, now);
        }
    }

    /// Drops the long request of a connection that is closing. A write that has begun goes on.
    pub(super) fn abandon_long_request(&mut self, id: ConnectionId) {
        let Some(request) = self.long_request.take_if(|request| request.owner == Some(id)) else {
            return;
        };
        match request.operation {
            Operation::Apply => self.long_request = Some(LongRequest { owner: None, ..request }),
            Operation::Wait { draft: Some(draft), .. } => self.discard_draft(draft),
            Operation::MultiGet { pins, .. } => self.keyspace.abandon(pins.into_iter()),
            Operation::Check | Operation::Wait { .. } | Operation::Measure { .. } => {}
        }
    }

    /// Works through `rest`. Gives the operation back if the budget ran out, and replies otherwise.
    fn advance<'a>(
        &mut self,
        owner: Option<ConnectionId>,
        mut operation: Operation,
        all: Fields<'a>,
        rest: &mut Fields<'a>,
        budget: &mut Budget,
        now: Instant,
    ) -> Option<Operation> {
        loop {
            if budget.is_spent() {
                return Some(operation);
            }
            let Some(key) = rest.next() else {
                match operation {
                    Operation::Measure { growth } if self.room().fit(growth, 0).is_ok() => {
                        (operation, *rest) = (Operation::Apply, all);
                        continue;
                    }
                    _ => break,
                }
            };
            budget.spend(PER_KEY + budget::for_bytes(key.len()));
            match &mut operation {
                Operation::Check if self.keyspace.is_present(key) || key == DISCOVERY_KEY => {}
                Operation::Check => {
                    self.connections[owner?].notices.push(NO);
                    return None;
                }
                Operation::Wait { .. } if self.keyspace.is_present(key) => {}
                Operation::Wait { tag, draft } => {
                    let id = owner?;
                    let draft = draft.get_or_insert_with(|| self.draft_wait(id, *tag, now));
                    self.waits.add_key(draft, key, budget);
                    if self.memory() > self.config.max_memory {
                        break;
                    }
                }
                Operation::MultiGet { pins, .. } => pins.push(self.keyspace.pin(key)),
                Operation::Measure { growth } => {
                    *growth += self.keyspace.growth(key, next_value(rest));
                }
                Operation::Apply => {
                    let value = next_value(rest);
                    budget.spend(2 * PER_KEY + value.bytes.len());
                    _ = self.keyspace.set(key, value, Room::UNLIMITED, budget);
                    self.notify(key, EVERYONE);
                }
            }
        }
        self.reply(owner?, operation, budget);
        None
    }

    fn reply(&mut self, id: ConnectionId, operation: Operation, budget: &mut Budget) {
        let connection = &mut self.connections[id];
        match operation {
            Operation::Check => connection.notices.push(YES),
            Operation::Wait { tag, draft: None } => {
                connection.answer_wait(tag, WaitOutcome::Released)
            }
            Operation::Wait { tag, draft: Some(draft) } => self.park(id, draft, tag, None, budget),
            Operation::Measure { .. } => connection.refuse(Refusal::Full),
            Operation::Apply if connection.is_native => connection.notices.push(YES),
            Operation::Apply => {}
            Operation::MultiGet { pins, is_repeat } => {
                let room = (&self.shared_replies, self.room_for_shared_reply());
                let cached =
                    is_repeat.then(|| self.reply_cache.build(&pins, &self.keyspace, room, budget));
                let reply = match cached.flatten() {
                    Some(reply) => {
                        pins.into_iter().for_each(|pin| self.keyspace.unpin(pin));
                        Outgoing::Raw(reply)
                    }
                    None => Outgoing::values(pins),
                };
                self.connections.send(id, reply);
            }
        }
    }
}

fn next_value<'a>(pairs: &mut Fields<'a>) -> Incoming<'a> {
    Incoming { bytes: pairs.next().unwrap_or_default(), request: None }
}
