//! One connection's turn: first what it is owed, and then its requests for as long as they fit.

use std::fmt;
use std::time::{Duration, Instant};

use musterpoint_util::RecvBuffer;

use super::Store;
use super::execute::{Execution, only_observes};
use super::intake::UNRESERVED;
use super::list_request::is_long;
use crate::connection::CloseReason;
use crate::connection::output::Output;
use crate::connection::{INPUT, OUTPUT};
use crate::kv::keyspace::MAX_INLINE;
use crate::kv::request::{self, Request};
use crate::memory::budget::{self, Budget, PER_KEY};
use crate::wire::ConnectionId;
use crate::wire::{Fields, Limits, op};

/// What a driver lends the store for one turn.
pub struct Turn<'a> {
    /// The bytes received. The requests that run are consumed.
    pub(super) input: &'a mut RecvBuffer,
    /// Where the replies go. It must be empty.
    pub(super) output: &'a mut Output,
    /// How much the turn may do.
    pub(super) budget: &'a mut Budget,
    /// The time.
    pub(super) now: Instant,
    /// Gives an unguessable token, if a group forms.
    pub(super) new_token: &'a mut dyn FnMut() -> [u64; 2],
    /// Set by the store when the client joins a group: its host may be silent only this long.
    pub silence: Option<Duration>,
    /// Set by the store to an empty buffer that the unfinished request may move to.
    pub spare_buffer: Option<Vec<u8>>,
}

impl<'a> Turn<'a> {
    /// A turn for which the store has set nothing yet.
    #[inline]
    pub fn new(
        input: &'a mut RecvBuffer,
        output: &'a mut Output,
        budget: &'a mut Budget,
        now: Instant,
        new_token: &'a mut dyn FnMut() -> [u64; 2],
    ) -> Self {
        Self { input, output, budget, now, new_token, silence: None, spare_buffer: None }
    }
}

impl fmt::Debug for Turn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("budget", &self.budget).finish_non_exhaustive()
    }
}

/// Why a turn has ended. In each case the output is to be written first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Read more. The number is the length that the input must reach, or 0 if that is unknown.
    NeedsInput(usize),
    /// Give it another turn. Usually the output was full.
    Again,
    /// Give it a turn with a full budget, after the others have had theirs.
    OutOfBudget,
    /// Read nothing until it is [woken](super::StoreAction::Wake).
    Blocked,
}

impl Store {
    /// Gives a connection a turn. After an error, write what can be written at once and close it.
    pub fn handle_input(
        &mut self,
        id: ConnectionId,
        turn: &mut Turn<'_>,
    ) -> Result<Stop, CloseReason> {
        self.connections[id].is_woken = true;
        let stop = self.run_requests(id, turn);
        let needs_input = matches!(stop, Ok(Stop::NeedsInput(_)));
        self.connections[id].is_woken = false;
        if needs_input && self.connections[id].has_news {
            self.send_news(id, turn);
        }
        self.connections[id].is_idle = needs_input && turn.output.is_empty();
        self.settle(turn.now);
        let stop = stop?;
        self.set_buffered(id, OUTPUT, 0)?;
        self.set_buffered(id, INPUT, turn.input.unread().len())?;
        Ok(stop)
    }

    #[inline(always)]
    fn run_requests(&mut self, id: ConnectionId, turn: &mut Turn<'_>) -> Result<Stop, CloseReason> {
        let mut prefetched = 0;
        loop {
            if let Some(stop) = self.produce(id, turn)? {
                return Ok(stop);
            }
            let connection = &mut self.connections[id];
            let mut decoder = std::mem::take(&mut connection.decoder);
            let (request, len) = match decoder.decode(turn.input.unread(), &self.config.limits) {
                Ok(decoded) => decoded,
                Err(request::Stop::Invalid(violation)) => return Err(violation.into()),
                Err(request::Stop::Incomplete(needed)) => {
                    connection.decoder = decoder;
                    return Ok(self.await_input(id, needed, turn));
                }
            };
            if !connection.is_client && !only_observes(request) {
                self.admit_client(id)?;
            }
            if let Some(stop) = self.postpone(id, request, len, turn.budget) {
                self.connections[id].decoder = decoder;
                self.intake.excuse(id, turn.now);
                return Ok(stop);
            }

            if prefetched == 0 && self.keyspace.outgrows_cache() {
                prefetched =
                    self.keyspace.prefetch(upcoming_keys(turn.input.unread(), &self.config.limits));
            }
            prefetched = prefetched.saturating_sub(1);

            // A large request is taken out of the input, so that its value can be kept uncopied.
            let (taken, is_alone);
            let (request, source) = if len > MAX_INLINE {
                is_alone = len >= turn.input.capacity() - turn.input.capacity() / 8;
                taken = turn.input.take(0..len);
                let again = decoder.decode(&taken, &self.config.limits);
                (again.expect("it was decoded a moment ago").0, Some(&taken).filter(|_| is_alone))
            } else {
                (request, None)
            };
            let mut execution = Execution {
                id,
                source,
                out: turn.output,
                budget: turn.budget,
                now: turn.now,
                new_token: turn.new_token,
                silence: &mut turn.silence,
            };
            self.execute(request, &mut execution)?;
            if len <= MAX_INLINE {
                turn.input.lend(0..len);
            }
        }
    }

    /// Produces what the connection is owed, and says why its next request cannot run, if so.
    #[inline(always)]
    fn produce(
        &mut self,
        id: ConnectionId,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Stop>, CloseReason> {
        let connection = &mut self.connections[id];
        connection.check_open()?;
        loop {
            if turn.output.is_full() {
                return Ok(Some(Stop::Again));
            }
            let Some(outgoing) = connection.outgoing.pop_front() else { break };
            if let Some(rest) = outgoing.produce(&mut self.keyspace, turn.output, turn.budget) {
                connection.outgoing.push_front(rest);
                if turn.budget.is_spent() {
                    return Ok(Some(Stop::OutOfBudget));
                }
            }
        }
        if !connection.notices.is_empty() {
            turn.output.raw().append(&mut connection.notices);
            connection.notices.shrink_to(64);
        }
        Ok(connection.hold.map(|_| Stop::Blocked))
    }

    fn await_input(&mut self, id: ConnectionId, needed: usize, turn: &mut Turn<'_>) -> Stop {
        let connection = &mut self.connections[id];
        let is_list = connection.decoder.is_inside_list();
        if needed > UNRESERVED {
            connection.has_reservation = true;
            let reserved = if is_list { needed.next_multiple_of(UNRESERVED) } else { needed };
            if !self.intake.reserve(id, turn.input.unread().len(), reserved, turn.now) {
                return Stop::Blocked;
            }
            let fits = |capacity| (needed..=needed + needed / 8).contains(&capacity);
            if !is_list && turn.input.capacity() < needed && self.pool.bytes() > 0 {
                turn.spare_buffer = self.pool.take(fits);
            }
        }
        Stop::NeedsInput(if is_list { 0 } else { needed })
    }

    fn admit_client(&mut self, id: ConnectionId) -> Result<(), CloseReason> {
        let connection = &mut self.connections[id];
        if let Some(limit) = connection.file_limit() {
            return Err(limit.into());
        }
        connection.is_client = true;
        self.clients += 1;
        self.reset_at = None;
        Ok(())
    }

    /// Says why `request` must wait for a later turn, or else charges the budget for it.
    #[inline(always)]
    fn postpone(
        &mut self,
        id: ConnectionId,
        request: Request<'_>,
        len: usize,
        budget: &mut Budget,
    ) -> Option<Stop> {
        let list = match request {
            Request::Check { keys } | Request::Wait { keys, .. } | Request::MultiGet { keys } => {
                Some(keys)
            }
            Request::MultiSet { pairs } => Some(pairs),
            _ => None,
        };
        let is_long = list.is_some_and(is_long);
        if self.is_keyspace_busy() && uses_keyspace(request) {
            self.block(id, is_long);
            return Some(Stop::Blocked);
        }
        // The keys of a list are charged as they are looked up.
        let work = PER_KEY + budget::for_bytes(len);
        if budget.is_spent() || !budget.affords(work + list.map_or(0, |list| list.count * PER_KEY))
        {
            return Some(Stop::OutOfBudget);
        }
        if matches!(request, Request::CancelWait) && !self.connections[id].waits.is_empty() {
            // The request stays in the input until its waits are gone and their replies are out.
            self.cancel_waits(id, budget);
            return Some(Stop::Again);
        }
        budget.spend(work);
        None
    }
}

fn uses_keyspace(request: Request<'_>) -> bool {
    use Request::{Group, Heartbeat, Job, Ping, Registry};
    !matches!(request, Ping { .. } | Group { .. } | Job { .. } | Heartbeat { .. } | Registry { .. })
        && !only_observes(request)
}

/// The keys of the requests at the start of `input`, for as long as each has just one.
fn upcoming_keys<'a>(mut input: &'a [u8], limits: &Limits) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || {
        input
            .first()
            .filter(|opcode| [op::SET, op::GET, op::ADD, op::DELETE_KEY].contains(opcode))?;
        let (_, len) = request::Decoder::default().decode(input, limits).ok()?;
        Fields(&input.split_off(..len)?[1..]).next()
    })
}
