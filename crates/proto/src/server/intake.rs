//! Bounds the memory of large requests that are still arriving.
//!
//! Such a request reserves its length before it is read on. When the reservations are at their
//! limit, further ones queue and TCP holds their senders back. One connection at a time may go over
//! the limit, or several requests whose lengths show only bit by bit could each wait for the others.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::connection::STALL_TIMEOUT;
use crate::wire::ConnectionId;

/// What each connection may hold without a reservation.
pub(super) const UNRESERVED: usize = 256 << 10;
/// What a connection with a reservation must send in [`STALL_TIMEOUT`].
const MIN_PROGRESS: usize = 64 << 10;

#[derive(Debug)]
struct Reservation {
    bytes: usize,
    /// How much had arrived at the last sign of progress, and when that was.
    received: usize,
    progressed: Instant,
    /// What it is queueing for, if it is.
    wanted: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Intake {
    limit: usize,
    /// The sum of the reservations, without that of `over_limit`.
    reserved: usize,
    reservations: BTreeMap<ConnectionId, Reservation>,
    over_limit: Option<ConnectionId>,
    queue: VecDeque<ConnectionId>,
    next_check: Option<Instant>,
}

impl Intake {
    pub(super) fn new(limit: usize) -> Self {
        let (reservations, queue) = Default::default();
        Self { limit, reserved: 0, reservations, over_limit: None, queue, next_check: None }
    }

    /// Whether a request of which `received` bytes are here may be read on, up to `needed` bytes.
    pub(super) fn reserve(
        &mut self,
        id: ConnectionId,
        received: usize,
        needed: usize,
        now: Instant,
    ) -> bool {
        let fresh = Reservation { bytes: 0, received, progressed: now, wanted: None };
        let reservation = self.reservations.entry(id).or_insert(fresh);
        if received >= reservation.received + MIN_PROGRESS {
            (reservation.received, reservation.progressed) = (received, now);
        }
        if needed <= reservation.bytes || self.over_limit == Some(id) {
            return true;
        }
        if reservation.wanted.replace(needed).is_some() {
            return false;
        }
        if self.queue.is_empty() && self.grant(id, now) {
            return true;
        }
        self.queue.push_back(id);
        self.next_check.get_or_insert(now + STALL_TIMEOUT);
        false
    }

    /// Notes that a request is whole and waits for the store, which is not its sender's fault.
    pub(super) fn excuse(&mut self, id: ConnectionId, now: Instant) {
        self.reservations.entry(id).and_modify(|reservation| reservation.progressed = now);
    }

    /// Ends a reservation. Call [`next_granted`](Self::next_granted) afterwards.
    pub(super) fn release(&mut self, id: ConnectionId) {
        let Some(reservation) = self.reservations.remove(&id) else { return };
        self.reserved -= reservation.bytes;
        self.over_limit.take_if(|holder| *holder == id);
        if reservation.wanted.is_some() {
            self.queue.retain(|&queued| queued != id);
        }
    }

    /// The next connection in the queue, if there is room for it now.
    pub(super) fn next_granted(&mut self, now: Instant) -> Option<ConnectionId> {
        let Some(&first) = self.queue.front() else {
            self.next_check = None;
            return None;
        };
        self.grant(first, now).then(|| self.queue.pop_front())?
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.next_check
    }

    /// The connections that hold the queue up without sending.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> Vec<ConnectionId> {
        if self.next_check.is_none_or(|at| now < at) {
            return Vec::new();
        }
        self.next_check = Some(now + STALL_TIMEOUT / 10);
        let is_stalled =
            |r: &Reservation| r.wanted.is_none() && now >= r.progressed + STALL_TIMEOUT;
        self.reservations.iter().filter(|(_, r)| is_stalled(r)).map(|(&id, _)| id).collect()
    }

    fn grant(&mut self, id: ConnectionId, now: Instant) -> bool {
        let Some(reservation) = self.reservations.get_mut(&id) else { return false };
        let wanted = reservation.wanted.unwrap_or(reservation.bytes);
        let others = self.reserved - reservation.bytes;
        reservation.bytes = if others.saturating_add(wanted) <= self.limit {
            wanted
        } else if self.over_limit.is_none() {
            self.over_limit = Some(id);
            0
        } else {
            return false;
        };
        self.reserved = others + reservation.bytes;
        (reservation.wanted, reservation.progressed) = (None, now);
        true
    }
}
