use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared};
use tokio::time::{Instant, sleep_until};

/// A future that completes once a [`Server`](crate::Server) has begun to shut down, or is dropped.
///
/// The one that a handler is given also waits until the handler has run for a second, or half of the
/// drain timeout if that is less. So a client that has only just connected still gets its answer.
///
/// Clones are cheap, and it may be polled again after it has completed.
///
/// ```no_run
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # async fn run(server: musterpoint_acceptor::Server) -> std::io::Result<()> {
/// server
///     .run(|mut stream, _peer, closing| async move {
///         // A request that has been read is answered. Only the wait for the next one is given up.
///         while let Some(request) = closing.interrupt(stream.read_u8()).await {
///             stream.write_u8(request?).await?;
///         }
///         std::io::Result::Ok(())
///     })
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use = "futures do nothing unless they are awaited"]
pub struct Closing(Option<Shared<BoxFuture<'static, ()>>>);

impl Closing {
    /// The future completes when the sender is dropped.
    pub(crate) fn new() -> (oneshot::Sender<()>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(Some(receiver.map(drop).boxed().shared())))
    }

    pub(crate) fn not_before(&self, earliest: Instant) -> Self {
        let delayed = self.clone().then(move |()| sleep_until(earliest));
        Self(Some(delayed.boxed().shared()))
    }

    /// Runs `future`, and drops it and gives `None` if the server is closing or begins to.
    ///
    /// # Cancel safety
    ///
    /// As safe as `future` is.
    pub async fn interrupt<F: Future>(&self, future: F) -> Option<F::Output> {
        tokio::select! {
            // Closing comes first, or a client that always has a request ready could delay it.
            biased;
            () = self.clone() => None,
            output = future => Some(output),
        }
    }
}

impl Future for Closing {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.take_if(|signal| signal.poll_unpin(cx).is_ready());
        if self.0.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl fmt::Debug for Closing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Closing").finish_non_exhaustive()
    }
}
