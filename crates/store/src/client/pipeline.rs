//! The connection that all calls share. It carries only requests that are answered at once.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use musterpoint_proto::kv::reply::{Reply, Shape};
use musterpoint_util::catch_panic;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::connection::Connection;

/// Past either of these, calls wait their turn, so a stalled server costs bounded memory.
const MAX_IN_FLIGHT: usize = 4096;
const MAX_UNSENT: usize = 256 << 10;
const CALL_QUEUE: usize = 256;

#[derive(Debug)]
struct Call {
    request: Vec<u8>,
    shape: Shape,
    reply_to: oneshot::Sender<Reply>,
}

#[derive(Debug)]
pub(super) struct Pipeline {
    calls: mpsc::Sender<Call>,
    loss: Arc<SetOnce<Arc<io::Error>>>,
    /// Dropped with the last client, which ends the task even if the server has stalled.
    _alive: oneshot::Sender<()>,
}

impl Pipeline {
    pub(super) fn start(connection: Connection) -> Self {
        let (calls, mut queued) = mpsc::channel(CALL_QUEUE);
        let (_alive, mut dropped) = oneshot::channel();
        let loss = Arc::new(SetOnce::new());
        let mut driver = Driver { connection, in_flight: VecDeque::new(), loss: loss.clone() };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                Err(error) = catch_panic(poll_fn(|cx| driver.poll(cx, &mut queued))) => {
                    _ = driver.loss.set(Arc::new(error));
                }
                _ = &mut dropped => {}
            }
            drop(driver);
            // Dropping the queue would miss a call that another thread is just sending.
            queued.close();
            while queued.recv().await.is_some() {}
        });
        Self { calls, loss, _alive }
    }

    /// Queues a request. If the receiver is gone before its turn, it is not sent.
    pub(super) async fn submit(&self, request: Vec<u8>, shape: Shape) -> oneshot::Receiver<Reply> {
        let (reply_to, reply) = oneshot::channel();
        _ = self.calls.send(Call { request, shape, reply_to }).await;
        reply
    }

    /// Waits for the connection to be lost, and gives the cause.
    pub(super) async fn loss(&self) -> Arc<io::Error> {
        Arc::clone(self.loss.wait().await)
    }
}

struct Driver {
    connection: Connection,
    in_flight: VecDeque<(Shape, oneshot::Sender<Reply>)>,
    loss: Arc<SetOnce<Arc<io::Error>>>,
}

impl Driver {
    /// Runs until the connection fails.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        queued: &mut mpsc::Receiver<Call>,
    ) -> Poll<io::Result<()>> {
        loop {
            while self.has_room()
                && let Poll::Ready(Some(call)) = queued.poll_recv(cx)
            {
                if !call.reply_to.is_closed() {
                    self.connection.queue(&call.request);
                    self.in_flight.push_back((call.shape, call.reply_to));
                }
            }
            let was_full = !self.has_room();
            _ = self.connection.poll_flush(cx)?;

            // With nothing in flight, this read is what notices a closed connection.
            while let Poll::Ready(reply) = {
                let shape = self.in_flight.front().map_or(Shape::fixed(1), |&(shape, _)| shape);
                self.connection.poll_reply(cx, shape)?
            } {
                _ = self.in_flight.pop_front().ok_or_else(unasked_reply)?.1.send(reply);
            }
            if !(was_full && self.has_room()) {
                return Poll::Pending;
            }
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_IN_FLIGHT && self.connection.unsent() < MAX_UNSENT
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        _ = self.loss.set(Arc::new(io::Error::other("the client's runtime has shut down")));
    }
}

pub(super) fn unasked_reply() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server replied to no request")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Client, Server};

    #[tokio::test]
    async fn a_call_that_is_being_queued_as_the_connection_is_lost_fails_at_once() {
        let server = Server::bind("127.0.0.1:0").await.unwrap();
        let client = Client::connect(server.local_addr()).await.unwrap();
        let pipeline = &client.shared.pipeline;
        // A send reserves its place first, and another thread may be just there.
        let place = pipeline.calls.reserve().await.unwrap();
        server.shutdown().await;
        pipeline.calls.closed().await;

        let (reply_to, reply) = oneshot::channel();
        place.send(Call { request: Vec::new(), shape: Shape::fixed(1), reply_to });
        let reply = tokio::time::timeout(Duration::from_secs(10), reply).await;
        assert!(reply.expect("the call is still waiting").is_err());
    }
}
