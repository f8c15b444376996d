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

#[derive(Debug, Default)]
struct State {
    stderr: VecDeque<u8>,
    stderr_closed_at: Option<Instant>,
    last_output: Option<Instant>,
    /// How many of its streams are held up by a slow reader of our own output.
    blocked_streams: usize,
}

impl Transcript {
    /// The end of its stderr.
    pub(crate) fn tail(&self) -> String {
        String::from_utf8_lossy(lock(&self.0).stderr.make_contiguous()).into_owned()
    }

    pub(crate) fn stderr_closed_at(&self) -> Option<Instant> {
        lock(&self.0).stderr_closed_at
    }

    /// A worker whose output is held up is not quiet by its own fault.
    pub(crate) fn last_output(&self) -> Option<Instant> {
        let state = lock(&self.0);
        if state.blocked_streams > 0 { Some(Instant::now()) } else { state.last_output }
    }

    /// Takes what has been read from a stream. Nothing means its end.
    pub(super) fn note(&self, stream: Stream, bytes: &[u8]) {
        let mut state = lock(&self.0);
        match (stream, bytes) {
            (Stream::Stderr, []) => state.stderr_closed_at = Some(Instant::now()),
            (Stream::Stdout, []) => {}
            (Stream::Stdout, _) => state.last_output = Some(Instant::now()),
            (Stream::Stderr, _) => {
                state.last_output = Some(Instant::now());
                let bytes = &bytes[bytes.len().saturating_sub(TAIL_LEN)..];
                let excess = (state.stderr.len() + bytes.len()).saturating_sub(TAIL_LEN);
                state.stderr.drain(..excess);
                state.stderr.extend(bytes);
            }
        }
    }

    pub(super) async fn while_blocked<T>(&self, writing: impl Future<Output = T>) -> T {
        lock(&self.0).blocked_streams += 1;
        let _blocked = Blocked(self);
        writing.await
    }
}

struct Blocked<'a>(&'a Transcript);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        (state.blocked_streams, state.last_output) =
            (state.blocked_streams - 1, Some(Instant::now()));
    }
}
