//! What the tasks of one server have in common.

use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use musterpoint_proto::server::{Config, Store, StoreAction};
use musterpoint_util::lock;
use tokio::sync::{Notify, Semaphore, SetOnce};

use super::admission::AccessPolicy;
use super::handles::Handles;

/// Tasks are woken in batches of this size, so that a barrier of thousands does not put them all in
/// the runtime's queue ahead of the next request.
pub(super) const WAKE_BATCH: usize = 256;

#[derive(Debug)]
pub(super) struct Shared {
    state: Mutex<State>,
    pub(super) access: AccessPolicy,
    /// The one permit for a full turn. However many clients are busy, a small request then waits
    /// for just one full turn, and for a small turn of each of the others.
    pub(super) full_turn: Semaphore,
    /// Tells the housekeeping task that it has work, or an earlier timer.
    pub(super) housekeeping: Notify,
    /// Why the server stops by itself. Setting it closes the port and every connection.
    pub(super) failure: SetOnce<io::Error>,
    pub(super) stopped: SetOnce<()>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) store: Store,
    pub(super) handles: Handles,
    /// What the housekeeping task is doing.
    pub(super) housekeeping_state: HousekeepingState,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum HousekeepingState {
    /// It will look at the store again by itself.
    Busy,
    /// It is waiting for the store's timer, if there is one, or to be notified.
    Idle { until: Option<Instant> },
}

impl Shared {
    pub(super) fn new(config: Config, access: AccessPolicy) -> Self {
        let state = State {
            store: Store::new(config, Instant::now()),
            handles: Handles::default(),
            housekeeping_state: HousekeepingState::Busy,
        };
        Self {
            state: Mutex::new(state),
            access,
            full_turn: Semaphore::new(1),
            housekeeping: Notify::new(),
            failure: SetOnce::new(),
            stopped: SetOnce::new(),
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Stops the server. Only the first cause is kept.
    pub(super) fn fail(&self, cause: &io::Error) {
        let error = io::Error::new(cause.kind(), format!("the store has stopped: {cause}"));
        if self.failure.set(error).is_ok() {
            tracing::error!(%cause, "the store has stopped");
        }
    }

    /// Stops the server if a connection's task has panicked while it held the lock, since a request
    /// may then be half applied. Any other panic concerns that connection alone.
    pub(super) fn handle_connection_panic(&self, panic: &io::Error) {
        if self.state.is_poisoned() {
            self.fail(panic);
        }
    }

    /// Carries out what a call of the store has asked for, and leaves the rest to housekeeping.
    #[inline]
    pub(super) fn follow_up(&self, state: &mut State) {
        state.dispatch_events();
        if let HousekeepingState::Idle { until } = state.housekeeping_state
            && (state.store.has_background_work()
                || state.store.wants_scan()
                || state
                    .store
                    .next_timeout()
                    .is_some_and(|at| until.is_none_or(|until| at < until)))
        {
            state.housekeeping_state = HousekeepingState::Busy;
            self.housekeeping.notify_one();
        }
    }
}

impl State {
    #[inline]
    pub(super) fn dispatch_events(&mut self) {
        for _ in 0..WAKE_BATCH {
            match self.store.poll_output() {
                Some(StoreAction::Wake(id)) => self.handles.wake(id),
                Some(StoreAction::Released(id)) => {
                    self.store.send_releases(id, |bytes| self.handles.try_write(id, bytes));
                }
                Some(StoreAction::Reset) => {
                    tracing::info!("reset the store, since its last client has gone");
                }
                None => return,
            }
        }
    }
}
