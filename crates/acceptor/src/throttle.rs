use std::sync::Mutex;
use std::time::{Duration, Instant};

use musterpoint_util::lock;

/// Limits how often a repeated event is logged.
#[derive(Debug)]
pub(crate) struct Throttle {
    burst: u32,
    period: Duration,
    window: Mutex<Window>,
}

#[derive(Debug, Default)]
struct Window {
    start: Option<Instant>,
    logged: u32,
    suppressed: u64,
}

impl Throttle {
    /// Allows `burst` events in each `period`.
    pub(crate) fn new(burst: u32, period: Duration) -> Self {
        Self { burst, period, window: Mutex::default() }
    }

    /// If this event is to be logged, gives the number suppressed since the last that was.
    pub(crate) fn allow_log(&self) -> Option<u64> {
        let mut window = lock(&self.window);
        if window.start.is_none_or(|start| start.elapsed() >= self.period) {
            (window.start, window.logged) = (Some(Instant::now()), 0);
        }
        if window.logged == self.burst {
            window.suppressed += 1;
            return None;
        }
        window.logged += 1;
        Some(std::mem::take(&mut window.suppressed))
    }
}

/// For a condition that lasts: one event a minute.
impl Default for Throttle {
    fn default() -> Self {
        Self::new(1, Duration::from_secs(60))
    }
}
