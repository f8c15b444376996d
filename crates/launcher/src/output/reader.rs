//! Cuts a worker's stream into chunks that end where lines do, unless a line is slow to end.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use musterpoint_util::{deadline_in, expiry};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, watch};

use super::patterns::Scanner;
use super::writer::Writers;
use super::{Chunk, Route, Transcript};

/// A line with no end after this time is a prompt or a progress bar, which someone wants to see.
const PATIENCE: Duration = Duration::from_millis(100);
/// A read of this size is part of one long write, whose rest is on its way.
const BULK_LEN: usize = 4 << 10;
/// A longer line is passed on in pieces, so that output with no newline needs bounded memory.
const MAX_LINE: usize = 1 << 20;
/// More than a pipe holds. A writer that could not be found and stopped might go on for ever.
const MAX_DRAINED: u64 = 4 << 20;

pub(super) struct Reader {
    pub(super) pipe: pipe::Receiver,
    pub(super) route: Arc<Route>,
    pub(super) transcript: Arc<Transcript>,
    pub(super) scanner: Scanner,
    pub(super) writers: Arc<Writers>,
    /// A permit for each chunk that may be unwritten.
    pub(super) room: Arc<Semaphore>,
    pub(super) is_draining: watch::Receiver<bool>,
}

impl Reader {
    pub(super) async fn run(mut self) {
        let (mut pending, mut continues, mut is_draining) =
            (Vec::new(), false, self.is_draining.clone());
        // The files are there from the worker's start.
        self.writers.write(self.chunk(Vec::new(), false), None);
        let is_at_end = tokio::select! {
            biased;
            _ = is_draining.wait_for(|&is_draining| is_draining) => false,
            () = self.forward(&mut pending, &mut continues) => true,
        };
        let Self { pipe, route, transcript, writers, .. } = self;
        if let (false, Ok(pipe)) = (is_at_end, pipe.into_nonblocking_fd()) {
            let start = pending.len();
            _ = File::from(pipe).take(MAX_DRAINED).read_to_end(&mut pending);
            transcript.note(route.stream, &pending[start..], Instant::now());
            transcript.note(route.stream, &[], Instant::now());
        }
        writers.write(Chunk { route, bytes: pending, continues, is_last: true }, None);
    }

    /// Ends with the stream. If it is cancelled, `pending` has all that was read and not queued.
    async fn forward(&mut self, pending: &mut Vec<u8>, continues: &mut bool) {
        let mut due = None;
        loop {
            let start = pending.len();
            pending.reserve(2 * BULK_LEN);
            let read = tokio::select! {
                biased;
                read = self.pipe.read_buf(pending) => Some(read.unwrap_or(0)),
                Some(()) = OptionFuture::from(due.map(expiry)) => None,
            };
            if read.is_some() {
                self.transcript.note(self.route.stream, &pending[start..], Instant::now());
            }
            if read > Some(0) && self.scanner.scan(&pending[start..]) {
                self.transcript.note_progress();
            }
            let end = match pending[start..].iter().rposition(|&byte| byte == b'\n') {
                _ if read == Some(0) => return,
                Some(newline) => start + newline + 1,
                None if read.is_none() || pending.len() >= MAX_LINE => pending.len(),
                None => 0,
            };
            if end > 0 {
                let permit =
                    self.transcript.while_blocked(Arc::clone(&self.room).acquire_owned()).await;
                let bytes: Vec<_> = pending.drain(..end).collect();
                let continued = std::mem::replace(continues, !bytes.ends_with(b"\n"));
                self.writers.write(self.chunk(bytes, continued), permit.ok());
            }
            if due.is_none() || end > 0 || read >= Some(BULK_LEN) {
                due = (!pending.is_empty()).then(|| deadline_in(PATIENCE));
            }
        }
    }

    fn chunk(&self, bytes: Vec<u8>, continues: bool) -> Chunk {
        Chunk { route: Arc::clone(&self.route), bytes, continues, is_last: false }
    }
}
