//! What is remembered of one worker's output, for the case that it fails or hangs.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Instant;

use musterpoint_util::lock;

use super::Stream;

/// Enough for a traceback through a deep framework, with the warnings that follow it.
const TAIL_LEN: usize = 16 << 10;

#[derive(Debug, Default)]
pub(crate) struct Transcript(Mutex<State>);

#[derive(Debug)]
struct State {
    stderr: VecDeque<u8>,
    stderr_closed_at: Option<Instant>,
    last_progress: Instant,
    /// How many of its streams are held up by a slow reader of our own output, and since when.
    blocked_streams: usize,
    blocked_since: Instant,
}

impl Default for State {
    fn default() -> Self {
        let (stderr, now) = (VecDeque::new(), Instant::now());
        Self {
            stderr,
            stderr_closed_at: None,
            last_progress: now,
            blocked_streams: 0,
            blocked_since: now,
        }
    }
}

impl State {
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
    pub(super) fn note(&self, stream: Stream, bytes: &[u8]) {
        let mut state = lock(&self.0);
        match (stream, bytes) {
            (Stream::Stdout, _) => {}
            (Stream::Stderr, []) => state.stderr_closed_at = Some(Instant::now()),
            (Stream::Stderr, _) => {
                let bytes = &bytes[bytes.len().saturating_sub(TAIL_LEN)..];
                let excess = (state.stderr.len() + bytes.len()).saturating_sub(TAIL_LEN);
                state.stderr.drain(..excess);
                state.stderr.extend(bytes);
            }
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
