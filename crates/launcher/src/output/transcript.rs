//! What is remembered of one worker's output, for the case that it fails or hangs.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use musterpoint_util::lock;

use super::Stream;

/// Enough for a traceback through a deep framework, with the warnings that follow it.
const TAIL_LEN: usize = 16 << 10;
/// When stderr was written is known to within this time, for the last so many writes.
const TIME_STEP: Duration = Duration::from_millis(100);
const TIMES_KEPT: usize = 512;
/// A process that is exiting flushes its stdout at once. One that prints for this long is at work.
const WORK_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Transcript(Mutex<State>);

#[derive(Debug)]
struct State {
    stderr: VecDeque<u8>,
    /// How much stderr there has been in all, and before each of these times.
    stderr_len: u64,
    stderr_times: VecDeque<(Instant, u64)>,
    stderr_closed_at: Option<Instant>,
    /// The last two writes to stdout that were [`WORK_TIME`] apart.
    worked_at: Option<Instant>,
    printed_at: Option<Instant>,
    last_progress: Instant,
    /// How many of its streams are held up by a slow reader of our own output, and since when.
    blocked_streams: usize,
    blocked_since: Instant,
}

impl Default for State {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            stderr: VecDeque::new(),
            stderr_len: 0,
            stderr_times: VecDeque::new(),
            stderr_closed_at: None,
            worked_at: None,
            printed_at: None,
            last_progress: now,
            blocked_streams: 0,
            blocked_since: now,
        }
    }
}

impl State {
    fn note_stderr(&mut self, bytes: &[u8], now: Instant) {
        if self.stderr_times.back().is_none_or(|&(at, _)| now >= at + TIME_STEP) {
            self.stderr_times.drain(..self.stderr_times.len().saturating_sub(TIMES_KEPT - 1));
            self.stderr_times.push_back((now, self.stderr_len));
        }
        self.stderr_len += bytes.len() as u64;
        let bytes = &bytes[bytes.len().saturating_sub(TAIL_LEN)..];
        let excess = (self.stderr.len() + bytes.len()).saturating_sub(TAIL_LEN);
        self.stderr.drain(..excess);
        self.stderr.extend(bytes);
    }

    fn note_stdout(&mut self, now: Instant) {
        if self.printed_at.is_none_or(|at| now >= at + WORK_TIME) {
            self.worked_at = self.printed_at.replace(now);
        }
    }

    /// A worker whose output is held up is not quiet by its own fault, so that time does not count.
    fn discount_blocked_time(&mut self) {
        let now = Instant::now();
        if self.blocked_streams > 0 {
            self.last_progress = now.min(self.last_progress + (now - self.blocked_since));
        }
        self.blocked_since = now;
    }
}

impl Transcript {
    /// The end of its stderr.
    pub(crate) fn tail(&self) -> String {
        String::from_utf8_lossy(lock(&self.0).stderr.make_contiguous()).into_owned()
    }

    /// The part of that which is from `since` or later, and which the worker has not gone on
    /// working after.
    pub(crate) fn recent_tail(&self, since: Option<Instant>) -> String {
        let mut state = lock(&self.0);
        let since = since.max(state.worked_at);
        let first = state.stderr_times.iter().find(|&&(at, _)| Some(at + TIME_STEP) > since);
        let len = first.map_or(0, |&(_, before)| state.stderr_len - before);
        let all = state.stderr.make_contiguous();
        String::from_utf8_lossy(&all[all.len() - len.min(all.len() as u64) as usize..]).into_owned()
    }

    pub(crate) fn stderr_written_at(&self) -> Option<Instant> {
        lock(&self.0).stderr_times.back().map(|&(at, _)| at)
    }

    pub(crate) fn stderr_closed_at(&self) -> Option<Instant> {
        lock(&self.0).stderr_closed_at
    }

    /// When it last showed progress, or else started.
    pub(crate) fn last_progress(&self) -> Instant {
        let mut state = lock(&self.0);
        state.discount_blocked_time();
        state.last_progress
    }

    pub(super) fn note_progress(&self) {
        lock(&self.0).last_progress = Instant::now();
    }

    /// Takes what has been read from a stream. Nothing means its end.
    pub(crate) fn note(&self, stream: Stream, bytes: &[u8], now: Instant) {
        let mut state = lock(&self.0);
        match (stream, bytes) {
            (Stream::Stdout, []) => {}
            (Stream::Stdout, _) => state.note_stdout(now),
            (Stream::Stderr, []) => state.stderr_closed_at = Some(now),
            (Stream::Stderr, _) => state.note_stderr(bytes, now),
        }
    }

    pub(super) async fn while_blocked<T>(&self, writing: impl Future<Output = T>) -> T {
        let _blocked = Blocked::new(self);
        writing.await
    }
}

struct Blocked<'a>(&'a Transcript);

impl<'a> Blocked<'a> {
    fn new(transcript: &'a Transcript) -> Self {
        let mut state = lock(&transcript.0);
        state.discount_blocked_time();
        state.blocked_streams += 1;
        Self(transcript)
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.discount_blocked_time();
        state.blocked_streams -= 1;
    }
}
