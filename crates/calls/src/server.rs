//! Answers the calls of one connection.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::task::{Context, Poll};

use futures::future::{AbortHandle, AbortRegistration, Abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use musterpoint_framing::Typed;
use musterpoint_util::{deadline_in, panic_error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, timeout_at};

use crate::MAX_IN_FLIGHT;
use crate::link::Link;
use crate::message::{CallId, Failure, Header, violation};

/// Answers the calls on `connection` with the defaults. See [`Responder::serve`].
///
/// # Errors
///
/// As for [`Responder::serve`].
///
/// # Cancel safety
///
/// As for [`Responder::serve`].
pub fn serve<S, Request, Reply, Handling>(
    connection: Typed<S, Request, Reply>,
    closing: impl Future<Output = ()>,
    handler: impl FnMut(Request) -> Handling,
) -> impl Future<Output = io::Result<()>>
where
    S: AsyncRead + AsyncWrite + Unpin,
    Request: DeserializeOwned,
    Reply: Serialize,
    Handling: Future<Output = Reply>,
{
    Responder::new().serve(connection, closing, handler)
}

/// Settings for answering the calls of one connection. At a limit, further requests are left unread.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Responder {
    max_in_flight: usize,
    max_in_flight_bytes: usize,
}

impl Default for Responder {
    fn default() -> Self {
        Self { max_in_flight: MAX_IN_FLIGHT, max_in_flight_bytes: 64 << 20 }
    }
}

impl Responder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many handlers (at least 1) may run at once. The default is 1,024.
    ///
    /// A client that sends more has its cancellations held up behind them.
    pub fn max_in_flight(self, calls: usize) -> Self {
        Self { max_in_flight: calls.max(1), ..self }
    }

    /// No handler starts while the requests of those that run are this long. The default is 64 MiB.
    pub fn max_in_flight_bytes(self, bytes: usize) -> Self {
        Self { max_in_flight_bytes: bytes.max(1), ..self }
    }

    /// Runs `handler` for each request, many at once, until the client closes the connection.
    ///
    /// A handler's future is dropped if its caller cancels, times out or is gone. Its panic fails
    /// only that call. Handlers share this task, so they can borrow, and should spawn heavy work.
    ///
    /// When `closing` completes, the client is asked to take further calls elsewhere. Those that it
    /// has sent are still answered.
    ///
    /// # Errors
    ///
    /// If the connection fails with calls in flight, or the client breaks the protocol.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection and drops every handler.
    pub fn serve<S, Request, Reply, Handling>(
        self,
        connection: Typed<S, Request, Reply>,
        closing: impl Future<Output = ()>,
        mut handler: impl FnMut(Request) -> Handling,
    ) -> impl Future<Output = io::Result<()>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
        Request: DeserializeOwned,
        Reply: Serialize,
        Handling: Future<Output = Reply>,
    {
        let (link, in_flight) = (Link::new(connection), HashMap::new());
        let mut session =
            Session { link, limits: self, in_flight, bytes: 0, last_id: None, next: None };
        async move {
            let (mut closing, mut running) = (pin!(closing.fuse()), FuturesUnordered::new());
            poll_fn(|cx| {
                if closing.as_mut().poll(cx).is_ready() {
                    session.link.queue_text(Header::Closing, "")?;
                }
                loop {
                    let intake = session.poll_next_call(cx)?;
                    let is_busy = intake.is_ready();
                    match intake {
                        Poll::Ready(Some(call)) => {
                            let abort = session.start(&call);
                            running.push(handle(call, abort, &mut handler));
                        }
                        Poll::Ready(None) => return Poll::Ready(Ok(())),
                        Poll::Pending => {}
                    }
                    let was_full = session.next.is_some();
                    while let Poll::Ready(Some((id, outcome))) = running.poll_next_unpin(cx) {
                        session.finish(id, outcome)?;
                    }
                    if !(is_busy || was_full && session.has_capacity()) {
                        session.link.flush(cx)?;
                        return Poll::Pending;
                    }
                }
            })
            .await
        }
    }
}

struct Session<S, Request> {
    link: Link<S>,
    limits: Responder,
    /// With the length of each request.
    in_flight: HashMap<CallId, (AbortHandle, usize)>,
    bytes: usize,
    last_id: Option<CallId>,
    /// Has been read, and waits for a handler to end. Reading that far lets cancellations through.
    next: Option<Call<Request>>,
}

struct Call<Request> {
    id: CallId,
    request: Request,
    len: usize,
    deadline: Instant,
}

enum Outcome<Reply> {
    Replied(Reply),
    Panicked(io::Error),
    /// Nobody waits for it any more.
    Abandoned,
}

fn handle<Request, Handling: Future, Handler: FnMut(Request) -> Handling>(
    Call { id, request, deadline, .. }: Call<Request>,
    abort: AbortRegistration,
    handler: &mut Handler,
) -> impl Future<Output = (CallId, Outcome<Handling::Output>)> + use<Request, Handling, Handler> {
    let started = std::panic::catch_unwind(AssertUnwindSafe(|| handler(request)));
    let handling = async { AssertUnwindSafe(started?).catch_unwind().await };
    Abortable::new(timeout_at(deadline, handling), abort).map(move |ended| match ended {
        Ok(Ok(Ok(reply))) => (id, Outcome::Replied(reply)),
        Ok(Ok(Err(panic))) => (id, Outcome::Panicked(panic_error(&*panic))),
        Ok(Err(_)) | Err(_) => (id, Outcome::Abandoned),
    })
}

impl<S: AsyncRead + AsyncWrite + Unpin, Request: DeserializeOwned> Session<S, Request> {
    /// The next call to start, or `None` once the client has gone.
    fn poll_next_call(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Call<Request>>>> {
        // A client that does not read its replies is not read from either.
        while self.next.is_none() && self.link.has_room(cx)? {
            match self.poll_message(cx) {
                Poll::Ready(Ok(true)) => {}
                Poll::Ready(Err(error)) if !(self.in_flight.is_empty() && is_hang_up(&error)) => {
                    return Poll::Ready(Err(error));
                }
                Poll::Ready(_) => {
                    self.link.close(cx);
                    return Poll::Ready(Ok(None));
                }
                Poll::Pending => break,
            }
        }
        let has_capacity = self.has_capacity();
        self.next
            .take_if(|_| has_capacity)
            .map_or(Poll::Pending, |call| Poll::Ready(Ok(Some(call))))
    }

    fn start(&mut self, call: &Call<Request>) -> AbortRegistration {
        let (abort, registration) = AbortHandle::new_pair();
        self.in_flight.insert(call.id, (abort, call.len));
        self.bytes += call.len;
        registration
    }

    /// Acts on one, and gives whether there was one before the end of the stream.
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        match std::task::ready!(self.link.poll_receive(cx))? {
            None => return Poll::Ready(Ok(false)),
            Some((Header::Request(id, timeout), body)) if self.last_id < Some(id) => {
                self.last_id = Some(id);
                let (len, deadline) = (body.bytes.len(), deadline_in(timeout));
                match body.decode() {
                    Ok(request) => self.next = Some(Call { id, request, len, deadline }),
                    Err(error) => self.fail(id, Failure::Undecodable, &error.to_string())?,
                }
            }
            Some((Header::Cancel(id), _)) => {
                self.in_flight.get(&id).into_iter().for_each(|call| call.0.abort())
            }
            Some(_) => {
                return Poll::Ready(Err(violation("it sent a reply, or a request out of order")));
            }
        }
        Poll::Ready(Ok(true))
    }

    fn has_capacity(&self) -> bool {
        self.in_flight.len() < self.limits.max_in_flight
            && self.bytes < self.limits.max_in_flight_bytes
    }

    fn finish(&mut self, id: CallId, outcome: Outcome<impl Serialize>) -> io::Result<()> {
        self.bytes -= self.in_flight.remove(&id).map_or(0, |(_, len)| len);
        match outcome {
            Outcome::Replied(reply) => {
                self.link.queue(Header::Reply(id), &reply).or_else(|error| {
                    tracing::warn!(%error, "cannot send a handler's reply");
                    self.fail(id, Failure::HandlerFailed, &error.to_string())
                })
            }
            Outcome::Panicked(error) => {
                tracing::error!(%error, "a call's handler has failed");
                // The panic's message may hold what the client must not see.
                self.fail(id, Failure::HandlerFailed, "it panicked")
            }
            Outcome::Abandoned => Ok(()),
        }
    }

    /// The reason is left out if it does not fit a frame.
    fn fail(&mut self, id: CallId, failure: Failure, reason: &str) -> io::Result<()> {
        let header = Header::Failure(id, failure);
        Ok(self.link.queue_text(header, reason).or_else(|_| self.link.queue_text(header, ""))?)
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), ConnectionAborted | ConnectionReset | UnexpectedEof)
}
