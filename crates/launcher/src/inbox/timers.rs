//! The timers that workers set with PyTorch's `FileTimerClient`, one line of JSON each. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use musterpoint_util::after;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::Deserialize;

use crate::text::cut;

/// A pipe keeps the writes of several processes apart only up to this length.
const MAX_LINE_LEN: usize = 4 << 10;
/// Further timers are not set while this many are running.
const MAX_TIMERS: usize = 16 << 10;
const SCOPE_SHOWN: usize = 200;

#[derive(Debug, Default)]
pub(super) struct Timers {
    deadlines: HashMap<Key, Instant>,
    queue: BTreeMap<(Instant, Key), Signal>,
    /// The start of a line.
    partial: Vec<u8>,
}

/// A process's id, and its name for the timer.
type Key = (i32, String);

#[derive(Deserialize)]
struct Request {
    pid: i32,
    scope_id: String,
    /// In seconds since 1970. A negative one releases the timer.
    expiration_time: f64,
    signal: i32,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Expired {
    pub(crate) pid: Pid,
    pub(crate) scope: String,
    pub(crate) signal: Signal,
}

impl Timers {
    /// Takes what has been read from the pipe at the time of day `clock`.
    pub(super) fn take(&mut self, bytes: &[u8], clock: SystemTime, now: Instant) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(part);
            self.partial.truncate(MAX_LINE_LEN);
            if part.ends_with(b"\n")
                && let Ok(request) = serde_json::from_slice(&std::mem::take(&mut self.partial))
            {
                self.set(request, clock, now);
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.queue.first_key_value().map(|((deadline, _), _)| *deadline)
    }

    pub(super) fn take_expired(&mut self, now: Instant) -> Option<Expired> {
        let ((_, key), signal) =
            self.queue.first_entry().filter(|e| now >= e.key().0)?.remove_entry();
        self.deadlines.remove(&key);
        Some(Expired { pid: Pid::from_raw(key.0), scope: cut(&key.1, SCOPE_SHOWN), signal })
    }

    fn set(&mut self, request: Request, clock: SystemTime, now: Instant) {
        let key = (request.pid, request.scope_id);
        self.deadlines.remove(&key).map(|deadline| self.queue.remove(&(deadline, key.clone())));
        if let Ok(expiry) = Duration::try_from_secs_f64(request.expiration_time)
            && let Ok(signal) = Signal::try_from(request.signal)
            && self.deadlines.len() < MAX_TIMERS
        {
            let left = expiry.saturating_sub(clock.duration_since(UNIX_EPOCH).unwrap_or_default());
            self.deadlines.insert(key.clone(), after(now, left));
            self.queue.insert((after(now, left), key), signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(scope: &str, expiry: f64, signal: i32) -> String {
        format!(
            r#"{{"version": 1, "pid": 7, "scope_id": "{scope}", "expiration_time": {expiry:?}, "signal": {signal}}}"#
        ) + "\n"
    }

    #[test]
    fn a_timer_expires_unless_it_is_released_moved_or_has_no_signal() {
        let (mut timers, now, second) = (Timers::default(), Instant::now(), Duration::from_secs(1));
        let lines = [
            line("released", 101.0, 9),
            line("moved", 102.0, 9),
            "x".repeat(3 * MAX_LINE_LEN) + "\n",
            line("silent", 101.0, 0),
            line("far", 1e300, 9),
            line("released", -1.0, 0),
            line("moved", 105.0, 15),
        ];
        for bytes in lines.concat().as_bytes().chunks(50) {
            timers.take(bytes, UNIX_EPOCH + 100 * second, now);
        }
        assert_eq!(timers.next_timeout(), Some(now + 5 * second));
        assert_eq!(timers.take_expired(now + 4 * second), None);
        let expired =
            Expired { pid: Pid::from_raw(7), scope: "moved".into(), signal: Signal::SIGTERM };
        assert_eq!(timers.take_expired(now + 5 * second), Some(expired));
        assert_eq!(timers.next_timeout(), None);
    }
}
