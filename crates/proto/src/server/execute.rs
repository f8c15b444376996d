//! What each request does. A request that is refused changes nothing.

use std::time::{Duration, Instant};

use bytes::Bytes;
use musterpoint_util::after;

use super::Store;
use super::list_request::Operation;
use crate::connection::CloseReason;
use crate::connection::outgoing::Outgoing;
use crate::connection::output::Output;
use crate::group::message::GroupCall;
use crate::group::table::Caller;
use crate::job::message::JobCall;
use crate::kv::keyspace::{Incoming, MAX_INLINE, Value};
use crate::kv::reply_cache::Lookup;
use crate::kv::request::Request;
use crate::kv::waits::EVERYONE;
use crate::memory::budget::Budget;
use crate::wire::ConnectionId;
use crate::wire::{DISCOVERY_KEY, NO, ProtocolViolation, Refusal, VERSION, YES, decode, op};

/// Who is asking, and where the results go.
pub(super) struct Execution<'a> {
    pub(super) id: ConnectionId,
    /// The request, if it has an allocation to itself.
    pub(super) source: Option<&'a Bytes>,
    pub(super) out: &'a mut Output,
    pub(super) budget: &'a mut Budget,
    pub(super) now: Instant,
    pub(super) new_token: &'a mut dyn FnMut() -> [u64; 2],
    pub(super) silence: &'a mut Option<Duration>,
}

impl Store {
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        request: Request<'_>,
        execution: &mut Execution<'_>,
    ) -> Result<(), ProtocolViolation> {
        let id = execution.id;
        self.requests += 1;
        match self.apply(request, execution) {
            Ok(()) => {}
            Err(CloseReason::Violation(violation)) => return Err(violation),
            Err(CloseReason::Refused(refusal)) => self.connections[id].refuse(refusal),
            Err(other) => self.connections[id].extras().close_reason = Some(other),
        }
        if self.waits.has_work() {
            self.run_waits(execution.budget);
        }
        if self.connections[id].has_reservation && self.connections[id].hold.is_none() {
            self.release_reservation(id, execution.now);
        }
        Ok(())
    }

    #[inline(always)]
    fn apply(&mut self, request: Request<'_>, ex: &mut Execution<'_>) -> Result<(), CloseReason> {
        let (id, source, room) = (ex.id, ex.source, self.room());
        let is_native = self.connections[id].is_native;
        let require_hello =
            |opcode| is_native.then_some(()).ok_or(ProtocolViolation::Opcode(opcode));
        let incoming = |bytes| Incoming { bytes, request: source };
        match request {
            Request::Set { key, value } => {
                self.keyspace.set(key, incoming(value), room, ex.budget)?;
                self.confirm_write(key, EVERYONE, is_native, ex.out);
            }
            Request::CompareSet { key, expected, desired } => {
                self.compare_set(key, expected, incoming(desired), ex)?;
            }
            Request::Append { key, value } => {
                self.keyspace.append(key, incoming(value), room, ex.budget)?;
                self.confirm_write(key, EVERYONE, is_native, ex.out);
            }
            Request::Add { key, amount } => {
                let total = self.keyspace.add(key, amount, room, ex.budget)?;
                self.confirm_write(key, EVERYONE, is_native, ex.out);
                ex.out.put_integer(total);
            }
            Request::MultiSet { pairs } => self.run_list(Operation::multi_set(), pairs, ex),
            Request::DeleteKey { key } => {
                if !self.waits.is_empty() {
                    self.waits.note_deletion(key);
                }
                ex.out.put_integer(self.keyspace.delete(key, ex.budget).into());
            }

            Request::QueuePush { key, value } => {
                self.keyspace.push(key, incoming(value), room, ex.budget)?;
                self.confirm_write(key, 1, is_native, ex.out);
            }
            Request::QueuePop { key } => {
                ex.out.put_len(self.keyspace.queue_len(key));
                if let Some(item) = self.keyspace.pop(key, ex.budget) {
                    self.connections.send(id, Outgoing::values(vec![item]));
                }
            }
            Request::QueueLen { key } => ex.out.put_len(self.keyspace.queue_len(key)),

            Request::Get { key } => self.get(key, ex),
            Request::MultiGet { keys } => {
                match self.reply_cache.look_up(keys.fields.0, self.keyspace.version()) {
                    Lookup::Hit(reply) => ex.out.put_shared(reply),
                    Lookup::Repeat => self.run_list(Operation::multi_get(keys, true), keys, ex),
                    Lookup::Miss => self.run_list(Operation::multi_get(keys, false), keys, ex),
                }
            }
            Request::Check { keys } => self.run_list(Operation::Check, keys, ex),
            Request::NumKeys => ex.out.put_len(self.keyspace.len()),
            Request::ListKeys => {
                self.connections.send(id, Outgoing::keys(self.keyspace.begin_listing(&[])))
            }
            Request::ListPrefix { prefix } => {
                require_hello(op::LIST_PREFIX)?;
                self.connections.send(id, Outgoing::keys(self.keyspace.begin_listing(prefix)));
            }

            Request::Wait { keys, tag } => {
                self.check_tag(id, tag)?;
                self.run_list(Operation::Wait { tag, draft: None }, keys, ex);
            }
            Request::Barrier { key, size, tag } => {
                self.check_tag(id, tag)?;
                self.arrive(key, size, tag, ex);
            }
            // Its waits were cancelled before the request was let through.
            Request::CancelWait => ex.out.raw().push(NO),
            Request::CancelTag { tag } => {
                require_hello(op::CANCEL_TAG)?;
                self.cancel_tagged_wait(id, tag, ex.budget);
            }

            Request::Ping { nonce } => {
                let connection = &mut self.connections[id];
                if connection.pid.is_none() {
                    connection.pid = Some(nonce);
                    self.processes.note_arrival(connection.peer.ip(), nonce);
                }
                ex.out.raw().extend(nonce.to_le_bytes());
            }
            Request::Hello { version } => self.hello(id, version, ex.out)?,
            Request::Status => {
                require_hello(op::STATUS)?;
                self.request_scan(id);
            }
            Request::Group { call } => {
                require_hello(op::GROUP)?;
                self.group_call(decode(call)?, ex)?;
            }
            Request::Job { call } => {
                require_hello(op::JOB)?;
                let mut call: JobCall = decode(call)?;
                if self.config.has_one_owner {
                    call.forget_user();
                }
                let has_room = |cost| room.fit(cost, 0).is_ok();
                self.jobs.handle_input(id.index(), call, has_room, ex.now)?;
                self.send_job_events(ex.budget);
            }
            Request::Registry { call } => {
                require_hello(op::REGISTRY)?;
                self.registry_call(decode(call)?, ex)?;
            }
            Request::Relay { call } => {
                require_hello(op::RELAY)?;
                self.relay_call(decode(call)?, ex)?;
            }
            Request::Heartbeat { millis } => {
                require_hello(op::HEARTBEAT)?;
                self.liveness.renew(id, after(ex.now, Duration::from_millis(millis)));
                ex.out.put_len(0);
            }
        }
        Ok(())
    }

    /// Shows a written key to its oldest `count` waits, and tells a client that wants verdicts.
    #[inline(always)]
    fn confirm_write(&mut self, key: &[u8], count: usize, is_native: bool, out: &mut Output) {
        self.notify(key, count);
        if is_native {
            out.raw().push(YES);
        }
    }

    #[inline(always)]
    fn get(&mut self, key: &[u8], ex: &mut Execution<'_>) {
        match self.keyspace.get(key) {
            None => ex.out.put_field(&[]),
            Some(Value::Chunked(..)) => {
                self.connections.send(ex.id, Outgoing::values(vec![self.keyspace.pin(key)]));
            }
            Some(value) => {
                let mut digits = itoa::Buffer::new();
                let (_, bytes) = value.parts(&mut digits);
                ex.budget.spend_on_bytes(bytes.len());
                ex.out.put_field(bytes);
            }
        }
    }

    fn compare_set(
        &mut self,
        key: &[u8],
        expected: &[u8],
        desired: Incoming<'_>,
        ex: &mut Execution<'_>,
    ) -> Result<(), Refusal> {
        let old = self.keyspace.get(key);
        let is_absent = old.is_none();
        let matches = old.map_or(expected.is_empty(), |old| old.equals(expected));
        // A key that stays absent is answered with `expected`, and a long one must be kept for that.
        let echo = (is_absent && !matches).then_some(expected);
        if matches {
            self.keyspace.set(key, desired, self.room(), ex.budget)?;
            self.notify(key, EVERYONE);
        } else if echo.is_some_and(|echo| echo.len() > MAX_INLINE) {
            self.room().fit(expected.len(), 0)?;
        }
        if self.connections[ex.id].is_native {
            ex.out.raw().push(YES);
        }
        match echo {
            None => self.get(key, ex),
            Some(echo) if echo.len() <= MAX_INLINE => ex.out.put_field(echo),
            Some(bytes) => {
                let echo = self.keyspace.count(Incoming { bytes, request: ex.source }.to_bytes());
                self.connections.send(ex.id, Outgoing::Field(&[], echo));
            }
        }
        Ok(())
    }

    fn hello(
        &mut self,
        id: ConnectionId,
        version: u32,
        out: &mut Output,
    ) -> Result<(), ProtocolViolation> {
        let connection = &mut self.connections[id];
        if connection.is_restricted {
            return Err(ProtocolViolation::Opcode(op::HELLO));
        }
        // A client of another version is answered too, so that it can name both.
        out.raw().extend(VERSION.to_le_bytes());
        self.config.limits.encode(out.raw());
        out.raw().extend(connection.file_limit().map_or(0, |limit| limit.0).to_le_bytes());
        connection.is_native = version == VERSION;
        if connection.is_native { Ok(()) } else { Err(ProtocolViolation::Version(version)) }
    }

    fn group_call(
        &mut self,
        call: GroupCall<'_>,
        ex: &mut Execution<'_>,
    ) -> Result<(), ProtocolViolation> {
        let connection = &self.connections[ex.id];
        if let GroupCall::Join(join) = &call {
            *ex.silence = Some(join.silence);
        }
        let mut caller = Caller {
            id: ex.id,
            is_remote: !connection.peer.ip().is_loopback(),
            source: ex.source,
            room: self.room(),
            max_contribution: self.config.limits.request_len,
            budget: ex.budget,
            now: ex.now,
            new_token: ex.new_token,
        };
        self.groups.call(&mut caller, call, &mut self.connections)
    }
}

/// Whether `request` is one that a client sends on its way to the status.
#[inline]
pub(super) fn only_observes(request: Request<'_>) -> bool {
    match request {
        Request::Check { keys } => keys.count == 0 || keys.fields.eq([DISCOVERY_KEY]),
        Request::Hello { .. } | Request::Relay { .. } | Request::Status => true,
        _ => false,
    }
}
