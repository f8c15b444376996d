use std::time::Duration;

use tokio::sync::watch;

/// The faults of one direction through a [`Proxy`](super::Proxy).
///
/// ```no_run
/// # fn run(proxy: musterpoint_testing::Proxy) {
/// // Requests arrive, and no reply does.
/// proxy.to_client().freeze();
/// # }
/// ```
#[derive(Debug)]
pub struct Direction(watch::Sender<Conditions>);

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Conditions {
    pub(super) is_frozen: bool,
    pub(super) delay: Duration,
    pub(super) max_write: Option<usize>,
    pub(super) close_after: Option<usize>,
    /// Rises with each call of `close_after`, from which a connection counts anew.
    pub(super) generation: u64,
}

impl Direction {
    /// Holds back every byte and the close. Nothing is lost.
    pub fn freeze(&self) {
        self.0.send_modify(|conditions| conditions.is_frozen = true);
    }

    /// Passes each byte on this long after it came.
    pub fn delay(&self, delay: Duration) {
        self.0.send_modify(|conditions| conditions.delay = delay);
    }

    /// Writes at most this many bytes (at least 1) at a time, and lets other tasks run in between.
    pub fn split(&self, max_len: usize) {
        self.0.send_modify(|conditions| conditions.max_write = Some(max_len.max(1)));
    }

    /// Passes on this many more bytes of each connection, and then closes it at both ends.
    ///
    /// The receiver gets exactly those bytes, and then the end of the stream. With 0, it closes when
    /// the next byte comes.
    pub fn close_after(&self, bytes: usize) {
        self.0.send_modify(|conditions| {
            conditions.close_after = Some(bytes);
            conditions.generation += 1;
        });
    }

    /// Ends the faults of this direction.
    pub fn restore(&self) {
        self.0.send_modify(|old| {
            *old = Conditions { generation: old.generation, ..Conditions::default() }
        });
    }

    pub(super) fn new() -> Self {
        Self(watch::Sender::default())
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Conditions> {
        self.0.subscribe()
    }
}
