//! Moves bytes between one socket and the state.
//!
//! A turn is one read, one lock and one write, through buffers that belong to the thread. A
//! connection has buffers of its own only for an unfinished request or an unread reply.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::{BufMut, Bytes};
use musterpoint_transport::Stream;
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::Shared;
use crate::liveness;
use crate::state::{Input, Output, SessionId};
use crate::wire::group::Departure;
use crate::wire::request::Decoder;

/// The most input that one turn takes in, and so the longest that it holds others up.
const TURN_LEN: usize = 128 << 10;
/// A value's own buffer is reserved once this fraction of it has come, or sooner in steps.
const MAX_RESERVE_FACTOR: usize = 128;

thread_local! {
    static SCRATCH: RefCell<(Vec<u8>, Output)> = RefCell::default();
}

pub(super) fn serve(
    (stream, input): (Stream, Vec<u8>),
    peer: SocketAddr,
    shared: Arc<Shared>,
) -> impl Future<Output = io::Result<()>> {
    let held = Held { input, ..Held::default() };
    let session = shared.state().open(peer);
    let mut connection =
        Connection { stream, shared, session, held: Some(held.into()), fell_silent: false };
    async move {
        loop {
            match poll_fn(|cx| connection.poll(cx)).await {
                Ok(Pause::Yield) => tokio::task::yield_now().await,
                Ok(Pause::Closed) => return Ok(()),
                Err(error) => return connection.fail(error),
            }
        }
    }
}

enum Pause {
    Yield,
    Closed,
}

struct Connection {
    stream: Stream,
    shared: Arc<Shared>,
    session: SessionId,
    held: Option<Box<Held>>,
    fell_silent: bool,
}

/// What is left over between turns.
#[derive(Default)]
struct Held {
    input: Vec<u8>,
    decoder: Decoder,
    /// The length that `input` must reach for a request to be whole. `None` if one may be already.
    needed: Option<usize>,
    output: Output,
    /// This connection's part of [`Shared::buffered`].
    charged: usize,
}

impl Connection {
    fn fail(&mut self, error: io::Error) -> io::Result<()> {
        use io::ErrorKind::*;
        self.fell_silent = matches!(error.kind(), HostUnreachable | NetworkUnreachable | TimedOut);
        match error.kind() {
            // Exiting without closing is the usual way for a client to leave.
            BrokenPipe | ConnectionReset | UnexpectedEof => Ok(()),
            _ => Err(error),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Pause>> {
        let mut held = self.held.take();
        let mut idle = Held { needed: Some(1), ..Held::default() };
        let current = held.as_deref_mut().unwrap_or(&mut idle);
        let polled = SCRATCH.with_borrow_mut(|(received, replies)| {
            let polled = self.poll_turns(cx, current, received, replies);
            received.clear();
            if !replies.is_empty() {
                current.output = replies.take_unsent();
            }
            polled
        });

        let charge = self.charge(current);
        if !current.input.is_empty() || !current.output.is_empty() || current.needed.is_none() {
            self.held = Some(held.unwrap_or_else(|| Box::new(idle)));
        }
        charge.map_or_else(|error| Poll::Ready(Err(error)), |()| polled)
    }

    fn poll_turns(
        &mut self,
        cx: &mut Context<'_>,
        held: &mut Held,
        received: &mut Vec<u8>,
        replies: &mut Output,
    ) -> Poll<io::Result<Pause>> {
        ready!(self.poll_write(cx, &mut held.output))?;
        held.output = Output::default();
        let (mut budget, mut is_first) = (TURN_LEN, true);
        loop {
            if let Some(needed) = held.needed {
                match self.poll_read(cx, held, needed, received)? {
                    Poll::Ready(0) => return Poll::Ready(Ok(Pause::Closed)),
                    // Even a small read has the fixed cost of a turn.
                    Poll::Ready(len) => budget = budget.saturating_sub(len.max(TURN_LEN / 16)),
                    // This poll may be for a reply that another connection has left.
                    Poll::Pending if is_first => {}
                    Poll::Pending => return Poll::Pending,
                }
            }
            is_first = false;

            let result = self.take_turn(cx, held, received, replies);
            // Replies to the requests before a bad one still go out, if they can at once.
            let written = self.poll_write(cx, replies);
            result?;
            ready!(written)?;
            if budget == 0 || held.needed.is_none() {
                return Poll::Ready(Ok(Pause::Yield));
            }
        }
    }

    /// Reads into `received`, or into the held input if a request has begun there.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        held: &mut Held,
        needed: usize,
        received: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let (missing, input) = (needed - held.input.len(), &mut held.input);
        if missing > TURN_LEN && input.len() == input.capacity() {
            let paid_for = input.len().saturating_mul(MAX_RESERVE_FACTOR);
            // The floor keeps growth geometric for a request with many large values.
            input.try_reserve_exact(missing.min(paid_for).max(input.len() / 8))?;
        }
        let spare = input.capacity() - input.len();
        if needed > TURN_LEN && (1..=missing).contains(&spare) {
            return pin!(self.stream.read_buf(&mut input.limit(spare))).poll(cx);
        }

        received.reserve(TURN_LEN);
        let len = ready!(pin!(self.stream.read_buf(&mut received.limit(TURN_LEN))).poll(cx))?;
        if !input.is_empty() {
            input.append(received);
        }
        Poll::Ready(Ok(len))
    }

    fn take_turn(
        &mut self,
        cx: &Context<'_>,
        held: &mut Held,
        received: &mut Vec<u8>,
        replies: &mut Output,
    ) -> io::Result<()> {
        let len = held.input.len();
        let fills_its_buffer =
            len > TURN_LEN && held.needed == Some(len) && len == held.input.capacity();
        let owned = fills_its_buffer.then(|| Bytes::from(mem::take(&mut held.input)));
        let input = match &owned {
            Some(owned) => Input::Owned(owned),
            None if len > 0 => Input::Borrowed(&held.input),
            None => Input::Borrowed(received),
        };

        let mut state = self.shared.state();
        state.register(self.session, cx.waker());
        let progress =
            state.take_turn(self.session, &mut held.decoder, input, replies, Instant::now());
        drop(state);
        let progress =
            progress.map_err(|offence| io::Error::new(io::ErrorKind::InvalidData, offence))?;

        if let Some(silence) = progress.silence {
            liveness::watch(self.stream.tcp(), silence)?;
        }
        held.needed = progress.needed;
        match owned {
            Some(owned) if progress.consumed == 0 => held.input = owned.into(),
            None if progress.consumed == 0 && len > 0 => {}
            _ => held.input = input.bytes()[progress.consumed..].to_vec(),
        }
        received.clear();
        Ok(())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, output: &mut Output) -> Poll<io::Result<()>> {
        while !output.is_empty() {
            let stream = Pin::new(&mut self.stream);
            let written = match output.pending() {
                [encoded, []] => ready!(stream.poll_write(cx, encoded))?,
                both => ready!(stream.poll_write_vectored(cx, &both.map(IoSlice::new)))?,
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            output.advance(written);
        }
        // TLS may be holding the end of it.
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn charge(&self, held: &mut Held) -> io::Result<()> {
        let cost = held.input.len() + held.output.cost();
        let before = mem::replace(&mut held.charged, cost);
        if cost == before {
            return Ok(());
        }
        let change = cost.wrapping_sub(before);
        let total = self.shared.buffered.fetch_add(change, Ordering::Relaxed).wrapping_add(change);
        let limit = self.shared.max_buffered;
        if cost > before && total > limit {
            let message = format!("unfinished requests and unread replies exceed {limit} bytes");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(held) = &self.held {
            self.shared.buffered.fetch_sub(held.charged, Ordering::Relaxed);
        }
        let how = if self.fell_silent { Departure::Silent } else { Departure::Disconnected };
        let mut state = self.shared.state();
        state.close(self.session, how, Instant::now());
        if state.idle_since.is_some() {
            self.shared.became_idle.notify_one();
        }
    }
}
