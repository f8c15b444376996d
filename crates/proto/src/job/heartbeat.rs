//! A client's side of a connection that either end gives up after a silence.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use crate::wire::op;

/// A pause or an outage of up to four fifths of the patience is then ridden out.
const BEATS_PER_PATIENCE: u32 = 5;

/// Sends HEARTBEAT at intervals, and notices when the store has stopped answering.
#[derive(Debug)]
pub struct Heartbeat {
    /// How long the store is to wait for this side, and how long this side waits for the store.
    silence: Duration,
    patience: Duration,
    last_heard: Instant,
    next_beat: Instant,
    is_due: bool,
}

/// The store has sent nothing for this long.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it has been silent for {0:?}")]
pub struct Silent(Duration);

impl Heartbeat {
    /// Begins with a beat that is due now. `patience` is at most `silence`.
    pub fn new(silence: Duration, patience: Duration, now: Instant) -> Self {
        let next_beat = after(now, patience / BEATS_PER_PATIENCE);
        Self { silence, patience, last_heard: now, next_beat, is_due: true }
    }

    /// Notes that the store has sent something.
    pub fn handle_input(&mut self, now: Instant) {
        self.last_heard = now;
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn next_timeout(&self) -> Instant {
        self.next_beat.min(after(self.last_heard, self.patience))
    }

    /// Acts on the time. Pass in all input that has arrived first.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), Silent> {
        if now >= after(self.last_heard, self.patience) {
            return Err(Silent(self.patience));
        }
        if now >= self.next_beat {
            (self.is_due, self.next_beat) = (true, after(now, self.patience / BEATS_PER_PATIENCE));
        }
        Ok(())
    }

    /// The request to write, if one is due.
    pub fn poll_transmit(&mut self) -> Option<Vec<u8>> {
        let millis = u64::try_from(self.silence.as_millis()).unwrap_or(u64::MAX);
        let request = || [&[op::HEARTBEAT][..], &millis.to_le_bytes()].concat();
        std::mem::take(&mut self.is_due).then(request)
    }
}
