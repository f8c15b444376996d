//! The time for which a node's workers may run, and how that time is divided.
//!
//! A round's lease lasts for the silence time, from the last moment at which its store knew that
//! every member was in touch. The steps towards its end are fractions of that time:
//!
//! ```text
//! 0     0.1                            0.9            0.93       0.95         0.99     1
//! |------|------------------------------|--------------|----------|------------|-------|
//!   members ask for                the store ends   workers   the watchdog   SIGKILL  the next
//!   a renewal                      the round        get SIGTERM  sends it,            round may
//!                                                             if nobody has           start
//! ```
//!
//! So an outage of four fifths of the silence time is ridden out. The holder of a lock has the same
//! lease, from the last heartbeat that its store has answered.

use std::time::{Duration, Instant};

/// Longer times count as this, so that no sum overflows.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Until when a node's workers may run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease {
    end: Instant,
    silence: Duration,
}

impl Lease {
    /// One that lasts for the whole of `silence`.
    pub fn starting(start: Instant, silence: Duration) -> Self {
        let silence = silence.min(LONGEST);
        Self { end: start + silence, silence }
    }

    /// One with the same silence time that lasts for `time` from `start`.
    pub(super) fn replaced(self, start: Instant, time: Duration) -> Self {
        Self { end: start + time.min(self.silence), ..self }
    }

    /// When its holder asks for another.
    pub fn renew_at(self) -> Instant {
        self.percent_before_end(90)
    }

    pub(super) fn give_up_at(self) -> Instant {
        self.percent_before_end(10)
    }

    /// When the launcher tells its workers to stop.
    pub fn stop_at(self) -> Instant {
        self.percent_before_end(7)
    }

    /// When the watchdog does so, if the launcher has not.
    pub fn watchdog_stop_at(self) -> Instant {
        self.percent_before_end(5)
    }

    /// When the workers are killed. The rest of the time is for that, and for clocks that drift.
    pub fn kill_at(self) -> Instant {
        self.percent_before_end(1)
    }

    /// When another may take the holder's place.
    pub fn end(self) -> Instant {
        self.end
    }

    /// Whether a process that looks only now cannot have been running at the end.
    pub(super) fn is_long_over(self, now: Instant) -> bool {
        now >= self.end + self.silence / 10
    }

    fn percent_before_end(self, percent: u32) -> Instant {
        // An `Instant` cannot go far back on every system.
        self.end.checked_sub(self.silence * percent / 100).unwrap_or(self.end)
    }
}
