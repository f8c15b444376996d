//! Turns text and times into the form that the status has.

use std::time::{Duration, Instant};

use musterpoint_util::Printable;

pub(crate) fn shown(text: &str) -> String {
    Printable(text.as_bytes()).to_string()
}

pub(crate) fn seconds(since: Instant, now: Instant) -> f64 {
    in_seconds(now.saturating_duration_since(since))
}

pub(crate) fn in_seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
