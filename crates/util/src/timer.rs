use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use crate::expiry;

type Expiry = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// Follows the next timeout of a state machine, with the patience of [`expiry`].
#[derive(Default)]
pub struct Timer(Option<(Instant, Expiry)>);

impl Timer {
    /// Is ready once `deadline` has expired. It may differ from one call to the next.
    pub fn poll_at(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        if self.0.as_ref().map(|&(at, _)| at) != deadline {
            self.0 = deadline.map(|at| (at, Box::pin(expiry(at.into())) as Expiry));
        }
        let Some((_, expiry)) = &mut self.0 else { return Poll::Pending };
        ready!(expiry.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(())
    }

    /// Like [`poll_at`](Self::poll_at), for a deadline that mostly moves later. It waits out the
    /// earlier one first, which is cheaper than a new timer for each move.
    pub fn poll_lazily_at(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        if let Some(earlier) = self.0.as_ref().map(|&(at, _)| at).filter(|&at| at < deadline) {
            ready!(self.poll_at(cx, Some(earlier)));
        }
        self.poll_at(cx, Some(deadline))
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Timer").field(&self.0.as_ref().map(|(at, _)| at)).finish()
    }
}
