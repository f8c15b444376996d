//! Passes the ranks' output on, in whole lines behind their rank.

use std::io::{self, Write};
use std::process::{ChildStderr, ChildStdout};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

/// A longer line is broken, so that output with no newline needs bounded memory.
const MAX_LINE: usize = 1 << 20;
/// Once the job is over, a pipe is still open only if some process escaped with it.
const ESCAPE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Stream {
    Stdout,
    Stderr,
}

pub(super) struct Output {
    lines: mpsc::Sender<(Stream, Vec<u8>)>,
    readers: JoinSet<()>,
    writer: JoinHandle<()>,
}

impl Output {
    /// Writing has a thread of its own, so that a slow reader holds up the ranks but not the store.
    pub(super) fn start() -> Self {
        let (lines, mut queued) = mpsc::channel::<(Stream, Vec<u8>)>(16);
        let writer = tokio::task::spawn_blocking(move || {
            while let Some((stream, lines)) = queued.blocking_recv() {
                // The job goes on even if nobody reads this any more.
                _ = match stream {
                    Stream::Stdout => io::stdout().write_all(&lines),
                    Stream::Stderr => io::stderr().write_all(&lines),
                };
            }
        });
        Self { lines, readers: JoinSet::new(), writer }
    }

    pub(super) fn forward(
        &mut self,
        rank: usize,
        stdout: ChildStdout,
        stderr: ChildStderr,
    ) -> io::Result<()> {
        let stdout = tokio::process::ChildStdout::from_std(stdout)?;
        let stderr = tokio::process::ChildStderr::from_std(stderr)?;
        self.readers.spawn(relay(rank, stdout, Stream::Stdout, self.lines.clone()));
        self.readers.spawn(relay(rank, stderr, Stream::Stderr, self.lines.clone()));
        Ok(())
    }

    /// Writes the launcher's own words to stderr.
    pub(super) async fn say(&self, text: &str) {
        let lines: String = text.lines().map(|line| format!("musterpoint: {line}\n")).collect();
        _ = self.lines.send((Stream::Stderr, lines.into())).await;
    }

    /// Waits until all that the stopped ranks wrote has been queued.
    pub(super) async fn drain(&mut self) {
        while !self.readers.is_empty() {
            let is_late =
                tokio::time::timeout(ESCAPE_PATIENCE, self.readers.join_next()).await.is_err();
            if is_late && self.lines.capacity() == self.lines.max_capacity() {
                self.readers.shutdown().await;
            }
        }
    }

    pub(super) async fn finish(self) {
        drop(self.lines);
        _ = self.writer.await;
    }
}

async fn relay(
    rank: usize,
    mut pipe: impl AsyncRead + Unpin,
    stream: Stream,
    lines: mpsc::Sender<(Stream, Vec<u8>)>,
) {
    let (prefix, mut pending, mut is_open) = (format!("[{rank}] "), Vec::new(), true);
    while is_open {
        let start = pending.len();
        pending.reserve(8 << 10);
        is_open = pipe.read_buf(&mut pending).await.is_ok_and(|len| len > 0);
        let whole = match pending[start..].iter().rposition(|&byte| byte == b'\n') {
            Some(last) => start + last + 1,
            None if !is_open || pending.len() >= MAX_LINE => pending.len(),
            None => continue,
        };
        let mut batch = Vec::new();
        for line in pending[..whole].split_inclusive(|&byte| byte == b'\n') {
            batch.extend(
                [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat(),
            );
        }
        pending.drain(..whole);
        _ = lines.send((stream, batch)).await;
    }
}
