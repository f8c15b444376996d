//! Work that belongs to no turn: the rest of whatever outgrew its budget, and the timers.

use std::time::{Duration, Instant};

use super::Store;
use crate::connection::outgoing::Outgoing;
use crate::connection::{CloseReason, Connection, StoreAction};
use crate::job::Coordinator;
use crate::kv::reply_cache::ReplyCache;
use crate::memory::arena::Arena;
use crate::memory::budget::Budget;
use crate::wire::ConnectionId;

/// How long unused buffers are kept for the next large request.
const POOL_LIFETIME: Duration = Duration::from_secs(1);
/// Enough for a few clients that overwrite values of the largest default size.
const MAX_POOLED: usize = 32 << 20;

/// Connections whose next request waits for the keyspace.
#[derive(Debug, Default)]
pub(super) struct Blocked {
    short: Vec<ConnectionId>,
    /// These go last, so that short requests get through between one long request and the next.
    long: Vec<ConnectionId>,
}

impl Store {
    /// Whether [`run_background`](Self::run_background) or [`poll_output`](Self::poll_output) has
    /// anything to do.
    #[inline]
    pub fn has_background_work(&self) -> bool {
        !self.connections.events.is_empty()
            || self.has_unfinished_work()
            || self.registry.has_work()
    }

    /// Does some of the work that turns have left.
    pub fn run_background(&mut self, budget: &mut Budget, now: Instant) {
        while self.has_unfinished_work() && !budget.is_spent() {
            // What holds other requests up comes first.
            if self.waits.is_sweeping() {
                self.run_waits(budget);
            } else if self.has_pool_excess() {
                self.free_pooled_buffer(budget);
            } else if self.wants_compaction(self.keyspace.arena()) {
                self.keyspace.arena_mut().compact(budget);
            } else if self.wants_compaction(self.waits.arena()) {
                self.waits.arena_mut().compact(budget);
            } else if self.long_request.is_some() {
                self.run_long_request(budget, now);
            } else {
                break;
            }
        }
        self.settle(now);

        // With a budget of its own, so that a run of long requests cannot starve it.
        let mut spare = budget.renewed();
        while let Some(&id) = self.closing.front()
            && self.finish_closing(id, &mut spare, now)
        {
            self.closing.pop_front();
        }
        self.run_waits(&mut spare);
        self.keyspace.clean_up(&mut spare);
        self.registry.run(&mut self.connections, &mut spare, now);
        budget.spend(spare.spent());
        self.settle(now);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub fn next_timeout(&self) -> Option<Instant> {
        // A reset waits for unfinished work, which may refer to what it would drop.
        let reset_at = self.reset_at.filter(|_| !self.has_unfinished_work());
        let (intake, liveness) = (self.intake.next_timeout(), self.liveness.next_timeout());
        [
            reset_at,
            self.pool_expiry,
            intake,
            liveness,
            self.groups.next_timeout(),
            self.jobs.next_timeout(),
            self.registry.next_timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Acts on the time. Give the connections that have input their turns first.
    pub fn handle_timeout(&mut self, now: Instant) {
        if !self.has_unfinished_work() && self.reset_at.take_if(|at| now >= *at).is_some() {
            self.keyspace.clear(&self.pool);
            (self.reply_cache, self.jobs) =
                (ReplyCache::default(), Coordinator::new(self.config.is_in_node));
            self.connections.events.push_back(StoreAction::Reset);
        }
        if self.pool_expiry.take_if(|at| now >= *at).is_some() {
            self.is_draining_pool = self.pool.bytes() > 0;
        }
        for id in self.intake.handle_timeout(now) {
            self.connections.close_soon(id, CloseReason::Stalled);
        }
        while let Some(id) = self.liveness.next_expired(now) {
            self.connections.close_soon(id, CloseReason::Silent);
        }
        self.groups.handle_timeout(&mut self.connections, now);
        self.registry.handle_timeout(&mut self.connections, now);
        self.jobs.handle_timeout(now);
        self.send_job_events(&mut { Budget::FULL });
        self.settle(now);
    }

    /// See [`Coordinator::resign`].
    pub fn resign(&mut self) {
        self.jobs.resign();
        self.send_job_events(&mut { Budget::FULL });
    }

    /// Forgets every key and every client's process, for a store that serves one round after another.
    /// First it closes the connections that may use keys, and gives `false` until they are gone.
    pub fn try_clear_keys(&mut self) -> bool {
        let uses_keys = |own: &Connection| {
            let has_reply = own.outgoing.iter().any(|next| !matches!(next, Outgoing::Field(..)));
            own.pid.is_some() || !own.is_native || !own.waits.is_empty() || has_reply
        };
        let stale = self.connections.ids_where(uses_keys);
        stale.iter().for_each(|&id| self.connections.close_soon(id, CloseReason::NewRound));
        let is_idle = stale.is_empty() && !self.has_unfinished_work();
        if is_idle {
            self.keyspace.clear(&self.pool);
            (self.reply_cache, self.processes) = Default::default();
        }
        is_idle
    }

    /// Whether requests for keys must wait: one is half done, or memory must be freed first.
    #[inline(always)]
    pub(super) fn is_keyspace_busy(&self) -> bool {
        let allowed = self.config.overhead_share() / 2;
        self.long_request.is_some()
            || self.waits.is_sweeping()
            || self.keyspace.arena().wastes_over(allowed)
            || self.waits.arena().wastes_over(allowed)
            || self.pool.bytes() > allowed.max(MAX_POOLED)
    }

    pub(super) fn block(&mut self, id: ConnectionId, is_long: bool) {
        if !std::mem::replace(&mut self.connections[id].is_blocked, true) {
            if is_long { &mut self.blocked.long } else { &mut self.blocked.short }.push(id);
        }
    }

    /// Wakes those who need wait no longer, and starts the pool's timer.
    #[inline]
    pub(super) fn settle(&mut self, now: Instant) {
        if self.pool_expiry.is_none() && self.pool.bytes() > 0 {
            self.pool_expiry = Some(now + POOL_LIFETIME);
        }
        let Blocked { short, long } = &self.blocked;
        if (short.is_empty() && long.is_empty()) || self.is_keyspace_busy() {
            return;
        }
        let Blocked { short, long } = std::mem::take(&mut self.blocked);
        for id in short.into_iter().chain(long) {
            if let Some(connection) = self.connections.get_mut(id) {
                connection.is_blocked = false;
                self.connections.wake(id);
            }
        }
    }

    #[inline]
    fn has_unfinished_work(&self) -> bool {
        self.long_request.is_some()
            || self.waits.has_work()
            || !self.closing.is_empty()
            || self.keyspace.needs_clean_up()
            || self.has_pool_excess()
            || self.wants_compaction(self.keyspace.arena())
            || self.wants_compaction(self.waits.arena())
    }

    /// Compaction starts well before [`is_keyspace_busy`](Self::is_keyspace_busy) enforces it. In a
    /// store far from its limit, it waits until it frees as many bytes as it moves.
    #[inline]
    fn wants_compaction(&self, arena: &Arena) -> bool {
        arena.wastes_over(arena.live_bytes().min(self.config.overhead_share() * 3 / 8))
    }

    #[inline]
    fn has_pool_excess(&self) -> bool {
        let kept = MAX_POOLED.min(self.config.overhead_share() / 2);
        self.pool.bytes() > if self.is_draining_pool { 0 } else { kept }
    }

    fn free_pooled_buffer(&mut self, budget: &mut Budget) {
        let freed = self.pool.take(|_| true).map_or(0, |buffer| buffer.capacity());
        budget.spend_on_bytes(freed.max(1 << 10));
        self.is_draining_pool &= self.pool.bytes() > 0;
    }
}
