//! Fails a frame that has begun and then comes too slowly, as from a peer that only holds a slot.

use std::task::{Context, Poll};
use std::time::Duration;

use musterpoint_util::{Timer, deadline_in};
use tokio::time::Instant;

use crate::error::{Cause, Error};

/// How many bytes of an unfinished frame must come in each period.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MinProgress {
    pub(crate) bytes: usize,
    pub(crate) period: Duration,
}

impl Default for MinProgress {
    /// About 2 kbit/s, which any working link exceeds. The period outlasts several lost packets.
    fn default() -> Self {
        Self { bytes: 8 << 10, period: Duration::from_secs(30) }
    }
}

/// Made only once a frame has had to be waited for.
#[derive(Default)]
pub(crate) struct Progress {
    /// The end of this period, and how much of the frame was here at its start.
    period: Option<(Instant, usize)>,
    timer: Timer,
}

impl Progress {
    /// Call it whenever a read has to wait, with the bytes of the frame that are here.
    pub(crate) fn poll_stall(
        &mut self,
        cx: &mut Context<'_>,
        min: MinProgress,
        held: usize,
    ) -> Poll<Error> {
        // Without a runtime there are no timers, as when frames are read from memory.
        if min.bytes == 0 || tokio::runtime::Handle::try_current().is_err() {
            return Poll::Pending;
        }
        self.period.take_if(|&mut (_, before)| held.saturating_sub(before) >= min.bytes);
        let &mut (end, before) = self.period.get_or_insert_with(|| (deadline_in(min.period), held));
        self.timer.poll_lazily_at(cx, end.into_std()).map(|()| {
            self.period = None;
            Error::new(Cause::Stalled { got: held.saturating_sub(before), min })
        })
    }

    pub(crate) fn end_frame(&mut self) {
        self.period = None;
    }
}
