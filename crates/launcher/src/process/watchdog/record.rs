//! What the launcher tells its watchdog.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Every record is padded to this length, which a pipe writes whole or not at all.
pub(super) const RECORD_LEN: usize = 48;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Record {
    /// The first record. The launcher may be dead before the watchdog can ask for its parent.
    Launcher(i32),
    Register(i32),
    Unregister(i32),
    Spare(i32),
    Announce,
    Retract,
    /// The launcher is ending by itself.
    Quit,
    Arm {
        epoch: u64,
        stop_at: Option<SharedTime>,
        kill_at: Option<SharedTime>,
    },
}

impl Record {
    /// It allocates nothing.
    pub(super) fn to_bytes(self) -> [u8; RECORD_LEN] {
        let mut bytes = [0; RECORD_LEN];
        postcard::to_slice(&self, &mut bytes).expect("the longest record fits");
        bytes
    }
}

/// A moment on the clock that all processes of a host share. An `Instant` cannot be sent, and a
/// duration would count from whenever its record is written, which may be after a freeze.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct SharedTime(Duration);

impl SharedTime {
    pub(super) fn now() -> Self {
        Self(clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from))
    }

    /// A freeze between the two readings of the clock makes it earlier, never later.
    pub(super) fn of(instant: Instant) -> Self {
        let Self(now) = Self::now();
        Self(now + instant.saturating_duration_since(Instant::now()))
    }

    pub(super) fn time_left(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }
}
