//! What each request does. A request that is refused changes nothing.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::groups::Caller;
use super::keyspace::fit;
use super::waits::WaitId;
use super::{Input, Offence, Output, SessionId, State};
use crate::wire::group::Call;
use crate::wire::request::{Request, Violation};
use crate::wire::{DISCOVERY_KEY, Fields, NO, REFUSED, Refusal, YES, op, put_field};

/// PyTorch's client has one wait pending at most.
const MAX_WAITS: usize = 1024;
const EVERYONE: usize = usize::MAX;

/// Who is asking, and where the results go.
pub(super) struct Turn<'a> {
    pub(super) id: SessionId,
    pub(super) input: Input<'a>,
    pub(super) out: &'a mut Output,
    pub(super) now: Instant,
    pub(super) silence: &'a mut Option<Duration>,
}

impl State {
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        request: Request<'_>,
        turn: &mut Turn<'_>,
    ) -> Result<(), Offence> {
        self.requests += 1;
        let session = &mut self.sessions[turn.id.0 as usize];
        let is_extended = session.is_extended;
        if !session.is_client && !only_observes(request) {
            session.is_client = true;
            self.clients += 1;
            self.idle_since = None;
        }
        match self.apply(request, turn, is_extended) {
            // Only our own client can be told. To PyTorch's, closing is the one way to say no.
            Err(Offence::Refused(refusal)) if is_extended => {
                turn.out.raw().extend([REFUSED, refusal as u8]);
                Ok(())
            }
            result => result,
        }
    }

    #[inline(always)]
    fn apply(
        &mut self,
        request: Request<'_>,
        turn: &mut Turn<'_>,
        is_extended: bool,
    ) -> Result<(), Offence> {
        let (id, input, now, room) = (turn.id, turn.input, turn.now, self.room());
        let answer = &mut Answer { out: turn.out, is_extended };
        match request {
            Request::Set { key, value } => {
                self.set(key, input.keep(value), room)?;
                answer.applied();
            }
            Request::CompareSet { key, expected, desired } => {
                if self.keyspace.read(key, |old| old.map_or(&[][..], |old| old) == expected) {
                    self.set(key, input.keep(desired), room)?;
                }
                let out = answer.applied();
                self.keyspace.read(key, |value| match value {
                    Some(_) => out.put_value(value),
                    None => put_field(out.raw(), &[expected]),
                });
            }
            Request::Append { key, value } => {
                self.keyspace.append(key, value, room)?;
                self.notify(key, EVERYONE);
                answer.applied();
            }
            Request::Add { key, amount } => {
                let total = self.keyspace.add(key, amount, room)?;
                self.notify(key, EVERYONE);
                answer.applied().put_integer(total);
            }
            Request::MultiSet { pairs } => {
                let growth =
                    pairs.pairs().map(|(key, value)| self.keyspace.growth(key, value.len()));
                fit(growth.sum(), room)?;
                for (key, value) in pairs.pairs() {
                    self.set(key, input.keep(value), usize::MAX)?;
                }
                answer.applied();
            }
            Request::QueuePush { key, value } => {
                self.keyspace.push(key, input.keep(value), room)?;
                self.notify(key, 1);
                answer.applied();
            }
            Request::QueuePop { key } => {
                answer.out.put_integer(self.keyspace.queue_len(key) as i64);
                if let Some(item) = self.keyspace.pop(key) {
                    answer.out.put_value(Some(&item));
                    self.keyspace.retired.add(item);
                }
            }
            Request::DeleteKey { key } => {
                self.waits.note_deletion(key);
                answer.out.put_integer(self.keyspace.delete(key).into());
            }

            Request::Get { key } => self.keyspace.read(key, |value| answer.out.put_value(value)),
            Request::MultiGet { keys } => match self.repeats.reply_to(keys, &mut self.keyspace) {
                Some(reply) => answer.out.put_shared(reply),
                None => keys
                    .for_each(|key| self.keyspace.read(key, |value| answer.out.put_value(value))),
            },
            Request::Check { mut keys } => {
                let present = keys.all(|key| self.keyspace.is_present(key) || key == DISCOVERY_KEY);
                answer.out.raw().push(if present { YES } else { NO });
            }
            Request::NumKeys => answer.out.put_integer(self.keyspace.keys().len() as i64),
            Request::QueueLen { key } => {
                answer.out.put_integer(self.keyspace.queue_len(key) as i64)
            }
            Request::ListKeys => {
                answer.out.put_integer(self.keyspace.keys().len() as i64);
                self.keyspace.keys().for_each(|key| put_field(answer.out.raw(), &[key]));
            }

            Request::Wait { keys } => self.wait(id, keys, answer.out, now)?,
            Request::Barrier { key, size } => self.arrive(id, key, size, answer.out, now)?,
            Request::CancelWait => {
                self.cancel_waits(id);
                answer.out.raw().push(NO);
            }

            Request::Ping { nonce } => {
                self.session(id).pid.get_or_insert(nonce);
                answer.out.raw().extend(nonce.to_le_bytes());
            }
            Request::Hello { version: 1.. } => {
                self.session(id).is_extended = true;
                self.limits.put_hello(answer.out.raw());
            }
            Request::Status if is_extended => {
                let status = serde_json::to_vec(&self.status(now)).unwrap_or_default();
                put_field(answer.out.raw(), &[&status]);
            }
            Request::Group { call } if is_extended => {
                let call = postcard::from_bytes(call).map_err(|_| Violation::GroupCall)?;
                if let Call::Join(join) = &call {
                    *turn.silence = Some(join.silence);
                }
                let caller = Caller { session: id, ip: self.session(id).peer.ip(), room, now };
                self.groups.call(&caller, call)?;
                self.deliver_mail();
            }
            Request::Group { .. } => return Err(Violation::Opcode(op::GROUP).into()),
            Request::Hello { .. } => return Err(Violation::Opcode(op::HELLO).into()),
            Request::Status => return Err(Violation::Opcode(op::STATUS).into()),
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: Bytes, room: usize) -> Result<(), Refusal> {
        self.keyspace.set(key, value, room)?;
        self.notify(key, EVERYONE);
        Ok(())
    }

    #[inline(always)]
    fn notify(&mut self, key: &[u8], count: usize) {
        if self.waits.is_empty() {
            return;
        }
        self.waits.notify(key, count, |session, wait| {
            self.sessions[session.0 as usize].release(wait);
        });
    }

    fn wait(
        &mut self,
        id: SessionId,
        keys: Fields<'_>,
        out: &mut Output,
        now: Instant,
    ) -> Result<(), Refusal> {
        let absent = keys.filter(|key| !self.keyspace.is_present(key));
        match self.waits.park(id, absent, None, now) {
            Some(wait) => return self.keep_parked(id, wait),
            None => out.raw().push(YES),
        }
        Ok(())
    }

    fn arrive(
        &mut self,
        id: SessionId,
        key: &[u8],
        size: i64,
        out: &mut Output,
        now: Instant,
    ) -> Result<(), Refusal> {
        if self.keyspace.add(key, 1, self.room())? >= size {
            self.notify(key, EVERYONE);
            out.raw().push(YES);
            return Ok(());
        }
        let wait = self.waits.park(id, [key].into_iter(), Some(size), now);
        wait.map_or(Ok(()), |wait| self.keep_parked(id, wait))
    }

    /// What a wait costs is known only once it is parked, so one that is too much is taken back.
    fn keep_parked(&mut self, id: SessionId, wait: WaitId) -> Result<(), Refusal> {
        let refusal = if self.memory() > self.max_memory {
            Refusal::Full
        } else if self.session(id).waits.len() == MAX_WAITS {
            Refusal::TooManyWaits
        } else {
            self.session(id).waits.push(wait);
            return Ok(());
        };
        self.withdraw(wait);
        Err(refusal)
    }

    pub(super) fn cancel_waits(&mut self, id: SessionId) {
        for wait in std::mem::take(&mut self.session(id).waits) {
            self.withdraw(wait);
        }
    }

    fn withdraw(&mut self, wait: WaitId) {
        if let Some(barrier) = self.waits.cancel(wait) {
            // The key is still a counter, since any write would have ended the wait.
            _ = self.keyspace.add(&barrier, -1, 0);
        }
    }
}

struct Answer<'a> {
    out: &'a mut Output,
    is_extended: bool,
}

impl Answer<'_> {
    /// Confirms a write to a client that asked for verdicts. The usual reply, if any, follows.
    #[inline(always)]
    fn applied(&mut self) -> &mut Output {
        if self.is_extended {
            self.out.raw().push(YES);
        }
        self.out
    }
}

fn only_observes(request: Request<'_>) -> bool {
    match request {
        Request::Check { keys } => keys.eq([DISCOVERY_KEY]),
        Request::Hello { .. } | Request::Status => true,
        _ => false,
    }
}
