//! The task that does whatever belongs to no connection's turn.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Instant;

use futures::FutureExt;
use futures::future::Fuse;
use musterpoint_proto::server::Budget;
use musterpoint_util::expiry;
use tokio::task::yield_now;

use super::dead_host;
use super::shared::{HousekeepingState, Shared};
use super::status_writer::StatusWriter;

pub(super) async fn run(shared: &Shared) -> Infallible {
    tokio::select! {
        never = drive_store(shared) => never,
        never = dead_host::schedule_checks(shared) => never,
    }
}

async fn drive_store(shared: &Shared) -> Infallible {
    let (mut report, mut deadline) = (None, None);
    let mut timer = pin!(Fuse::terminated());
    loop {
        let (is_busy, next_timeout) = step(shared, &mut report);
        if deadline != next_timeout {
            deadline = next_timeout;
            timer.set(deadline.map_or(Fuse::terminated(), |at: Instant| expiry(at.into()).fuse()));
        }
        tokio::select! {
            biased;
            () = &mut timer => {
                deadline = None;
                shared.lock().store.handle_timeout(Instant::now());
            }
            () = yield_now(), if is_busy => {}
            () = shared.housekeeping.notified() => {}
        }
    }
}

/// Does one budget of background work, and one of the status report that is being written.
///
/// Gives whether there is more to do, and the store's next timer.
fn step(shared: &Shared, report: &mut Option<StatusWriter>) -> (bool, Option<Instant>) {
    let (mut state, now) = (shared.lock(), Instant::now());
    state.store.run_background(&mut { Budget::FULL }, now);
    if report.is_none() && state.store.wants_scan() {
        *report = Some(StatusWriter::begin(&mut state.store, now));
    }
    *report = report.take().and_then(|report| report.advance(&mut state.store, now));
    state.dispatch_events();

    let store = &state.store;
    let is_busy = report.is_some() || store.wants_scan() || store.has_background_work();
    let until = store.next_timeout();
    state.housekeeping_state =
        if is_busy { HousekeepingState::Busy } else { HousekeepingState::Idle { until } };
    (is_busy, until)
}
