//! What has passed over a stream, for a server that has given the stream to a handler.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// It is kept until the stream has received its first byte.
#[derive(Debug, Default)]
pub struct Activity {
    is_waiting: AtomicBool,
    has_received: AtomicBool,
    has_sent: AtomicBool,
}

impl Activity {
    /// Whether a read has given a byte.
    pub fn has_received(&self) -> bool {
        self.has_received.load(Relaxed)
    }

    /// Whether a read has had to wait. Until then, input may have come and be unread.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    /// Whether anything has been written since the last call.
    pub fn take_sent(&self) -> bool {
        self.has_sent.swap(false, Relaxed)
    }

    pub(crate) fn note_read(&self, has_received: bool) {
        if has_received { &self.has_received } else { &self.is_waiting }.store(true, Relaxed);
    }

    pub(crate) fn note_write(&self) {
        self.has_sent.store(true, Relaxed);
    }
}
