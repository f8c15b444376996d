//! One connection of a client, with the calls that are in flight on it.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hashbrown::HashMap;
use musterpoint_util::Printable;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;

use super::queue::{Queue, Queued, ReplyTo};
use crate::error::Cause;
use crate::link::{Body, Link};
use crate::message::{CallId, Failure, Header, violation};

/// A server that has owed a reply for this long, and has said nothing, may be frozen or cut off.
const SUSPECT_AFTER: Duration = Duration::from_secs(10);
/// How much of a server's reason for a failure is shown.
const MAX_REASON_LEN: usize = 512;

pub(super) struct Connection<S, Reply> {
    link: Link<S>,
    in_flight: HashMap<CallId, ReplyTo<Reply>>,
    /// When the first request was sent that nothing from the server has followed.
    unanswered_since: Option<Instant>,
    has_replied: bool,
    /// Why new calls should go elsewhere.
    retirement: Option<Retirement>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Retirement {
    #[error("the server is closing")]
    Closing { has_replied: bool },
    #[error("the server has said nothing for {SUSPECT_AFTER:?}")]
    Silent,
    #[error("the server is no longer listed under its name")]
    Unlisted,
}

impl<S: AsyncRead + AsyncWrite + Unpin, Reply: DeserializeOwned> Connection<S, Reply> {
    pub(super) fn new(link: Link<S>) -> Self {
        Self {
            link,
            in_flight: HashMap::new(),
            unanswered_since: None,
            has_replied: false,
            retirement: None,
        }
    }

    pub(super) fn take_retirement(&mut self) -> Option<Retirement> {
        self.retirement.take()
    }

    /// Cancels those of the calls that are in flight here, and passes on the replies that have come.
    pub(super) fn receive(&mut self, cx: &mut Context<'_>, cancelled: &[CallId]) -> io::Result<()> {
        for &id in cancelled {
            if self.in_flight.remove(&id).is_some() {
                self.link.queue_text(Header::Cancel(id), "")?;
                self.retire_if_silent();
            }
        }
        while let Poll::Ready(message) = self.link.poll_receive(cx)? {
            let closed =
                || io::Error::new(io::ErrorKind::UnexpectedEof, "the server has closed it");
            let (header, body) = message.ok_or_else(closed)?;
            self.unanswered_since = None;
            match header {
                // A call that is not in flight has been cancelled.
                Header::Reply(id) | Header::Failure(id, _) => {
                    self.has_replied = true;
                    if let Some(caller) = self.in_flight.remove(&id) {
                        _ = caller.send(outcome(header, &body));
                    }
                }
                Header::Closing => {
                    self.retirement = Some(Retirement::Closing { has_replied: self.has_replied })
                }
                Header::Optional => {}
                Header::Request(..) | Header::Cancel(_) => {
                    return Err(violation("it sent a request"));
                }
            }
        }
        Ok(())
    }

    /// Takes requests only while they can be written, so that the rest can still go elsewhere.
    pub(super) fn send<Request: Serialize>(
        &mut self,
        cx: &mut Context<'_>,
        queue: &Queue<Request, Reply>,
    ) -> io::Result<()> {
        let now = Instant::now();
        loop {
            if !self.link.has_room(cx)? {
                // Calls that time out before they are written are not seen here otherwise.
                self.retire_if_silent();
                break;
            }
            let Some(Queued { id, request, deadline, reply_to }) = queue.take() else { break };
            match self.link.queue(Header::Request(id, deadline - now), &request) {
                Ok(()) => {
                    self.unanswered_since.get_or_insert(now);
                    self.in_flight.insert(id, reply_to);
                }
                Err(error) => _ = reply_to.send(Err(Cause::InvalidRequest(error.to_string()))),
            }
        }
        self.link.flush(cx)
    }

    fn retire_if_silent(&mut self) {
        if self.unanswered_since.take_if(|since| since.elapsed() >= SUSPECT_AFTER).is_some() {
            self.retirement.get_or_insert(Retirement::Silent);
        }
    }

    /// For one that takes no new calls. Gives whether any is still in flight, and closes if not.
    pub(super) fn drain(&mut self, cx: &mut Context<'_>, cancelled: &[CallId]) -> bool {
        match self.receive(cx, cancelled).and_then(|()| self.link.flush(cx)) {
            Ok(()) if self.in_flight.is_empty() => self.close(cx),
            Ok(()) => {}
            Err(error) => self.fail(&error.into()),
        }
        !self.in_flight.is_empty()
    }

    pub(super) fn close(&mut self, cx: &mut Context<'_>) {
        self.link.close(cx);
    }

    pub(super) fn fail(&mut self, error: &Arc<io::Error>) {
        for (_, caller) in self.in_flight.drain() {
            _ = caller.send(Err(Cause::Lost(Arc::clone(error))));
        }
    }
}

fn outcome<Reply: DeserializeOwned>(header: Header, body: &Body<'_>) -> Result<Reply, Cause> {
    let reason = Printable(&body.bytes[..body.bytes.len().min(MAX_REASON_LEN)]);
    match header {
        Header::Failure(_, Failure::Undecodable) => {
            Err(Cause::InvalidRequest(format!("the server cannot read the request: {reason}")))
        }
        Header::Failure(..) => {
            Err(Cause::HandlerFailed(format!("the handler has failed: {reason}")))
        }
        _ => body.decode().map_err(|error| Cause::InvalidReply(error.to_string())),
    }
}
