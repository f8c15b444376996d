//! Drives a connection's heartbeats with tokio's clock.

use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use futures::FutureExt;
use futures::future::BoxFuture;
use musterpoint_proto::job::Heartbeat;
use musterpoint_util::expiry;

use super::now;

pub(super) struct Heartbeats {
    pub(super) heartbeat: Heartbeat,
    timer: BoxFuture<'static, ()>,
}

impl Heartbeats {
    pub(super) fn new(silence: Duration, patience: Duration) -> Self {
        let heartbeat = Heartbeat::new(silence, patience, now());
        Self { timer: expiry(heartbeat.next_timeout().into()).boxed(), heartbeat }
    }

    /// Acts on the time, and fails if the store has been silent for too long.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready(()) = self.timer.poll_unpin(cx) {
            let result = self.heartbeat.handle_timeout(now());
            self.timer = expiry(self.heartbeat.next_timeout().into()).boxed();
            result.map_err(|silent| io::Error::new(io::ErrorKind::TimedOut, silent))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Heartbeats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.heartbeat.fmt(f)
    }
}
