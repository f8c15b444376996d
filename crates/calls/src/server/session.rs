//! Reads one connection's requests, runs their handlers and writes the replies, all in one task.

use std::future::poll_fn;
use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use futures::future::{AbortHandle, AbortRegistration, Abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use hashbrown::HashMap;
use musterpoint_util::{Timer, deadline_in, panic_error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, timeout_at};

use super::Responder;
use crate::link::Link;
use crate::message::{CallId, Failure, Header, violation};

pub(super) struct Session<S, Request> {
    link: Link<S>,
    limits: Responder,
    /// With the length of each request.
    in_flight: HashMap<CallId, (AbortHandle, usize)>,
    bytes: usize,
    last_id: Option<CallId>,
    /// Has been read, and waits for a handler to end. Reading that far lets cancellations through.
    next: Option<Call<Request>>,
    idle: Idle,
}

#[derive(Default)]
struct Idle {
    /// `None` while a handler runs.
    until: Option<Instant>,
    has_asked_to_close: bool,
    timer: Timer,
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
    pub(super) fn new(link: Link<S>, limits: Responder) -> Self {
        let (in_flight, idle) = Default::default();
        Self { link, limits, in_flight, bytes: 0, last_id: None, next: None, idle }
    }

    pub(super) async fn run<Handling: Future<Output: Serialize>>(
        mut self,
        closing: impl Future<Output = ()>,
        mut handler: impl FnMut(Request) -> Handling,
    ) -> io::Result<()> {
        let (mut closing, mut running) = (pin!(closing.fuse()), FuturesUnordered::new());
        poll_fn(|cx| {
            if closing.as_mut().poll(cx).is_ready() {
                self.link.queue_text(Header::Closing, "")?;
            }
            loop {
                let intake = self.poll_next_call(cx)?;
                let is_busy = intake.is_ready();
                match intake {
                    Poll::Ready(Some(call)) => {
                        let abort = self.start(&call);
                        running.push(handle(call, abort, &mut handler));
                    }
                    Poll::Ready(None) => return Poll::Ready(Ok(())),
                    Poll::Pending => {}
                }
                let was_full = self.next.is_some();
                while let Poll::Ready(Some((id, outcome))) = running.poll_next_unpin(cx) {
                    self.finish(id, outcome)?;
                }
                if !(is_busy || was_full && self.has_capacity()) {
                    let idleness = self.poll_idle(cx)?;
                    self.link.flush(cx)?;
                    return idleness.map(Ok);
                }
            }
        })
        .await
    }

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
        (self.idle.until, self.idle.has_asked_to_close) = (None, false);
        registration
    }

    /// Acts on one, and gives whether there was one before the end of the stream.
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        match ready!(self.link.poll_receive(cx))? {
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
                if let Some(call) = self.in_flight.get(&id) {
                    call.0.abort();
                }
            }
            Some((Header::Optional, _)) => {}
            Some(_) => {
                return Poll::Ready(Err(violation("it sent a reply, or a request out of order")));
            }
        }
        Poll::Ready(Ok(true))
    }

    /// Is ready once an idle client has been asked to close, and has not.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(timeout) = self.limits.idle_timeout.filter(|_| self.in_flight.is_empty()) else {
            return Poll::Pending;
        };
        loop {
            let until = *self.idle.until.get_or_insert_with(|| deadline_in(timeout));
            ready!(self.idle.timer.poll_lazily_at(cx, until.into_std()));
            if std::mem::replace(&mut self.idle.has_asked_to_close, true) {
                return Poll::Ready(Ok(()));
            }
            self.idle.until = None;
            self.link.queue_text(Header::Closing, "")?;
        }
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
