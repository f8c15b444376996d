use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use musterpoint_util::deadline_in;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::PollSemaphore;

use crate::{Client, Error};

/// A [`Client`] as a `tower::Service`, which is ready while it may have one more call in flight.
///
/// ```no_run
/// use tower_service::Service;
///
/// # async fn run(client: musterpoint_calls::Client<u32, u32>) -> std::io::Result<()> {
/// let mut service = client.into_service();
/// std::future::poll_fn(|cx| service.poll_ready(cx)).await?;
/// let reply = service.call(21).await?;
/// # Ok(())
/// # }
/// ```
pub struct Service<Request, Reply> {
    client: Client<Request, Reply>,
    slots: PollSemaphore,
    slot: Option<OwnedSemaphorePermit>,
}

impl<Request, Reply> Client<Request, Reply> {
    /// This client as a `tower::Service`.
    pub fn into_service(self) -> Service<Request, Reply> {
        Service { slots: PollSemaphore::new(Arc::clone(&self.slots)), client: self, slot: None }
    }
}

impl<Request: Send + 'static, Reply: Send + 'static> tower_service::Service<Request>
    for Service<Request, Reply>
{
    type Response = Reply;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Reply, Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.slot.is_none() {
            self.slot = ready!(self.slots.poll_acquire(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (client, slot) = (self.client.clone(), self.slot.take());
        Box::pin(async move {
            match slot {
                Some(_slot) => client.call_in_slot(request, deadline_in(client.timeout)).await,
                None => client.call(request).await,
            }
        })
    }
}

impl<Request, Reply> Clone for Service<Request, Reply> {
    fn clone(&self) -> Self {
        self.client.clone().into_service()
    }
}

impl<Request, Reply> fmt::Debug for Service<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Service").field(&self.client).finish()
    }
}
