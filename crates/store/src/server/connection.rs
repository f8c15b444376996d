//! Moves bytes between one socket and the store.
//!
//! The usual turn is one read, one lock and one write. A connection that needs more than a small
//! budget needs a full turn. Only one connection has that at a time, and the runtime reads its
//! sockets after each, so busy clients cannot delay a small request for long.

mod buffers;

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::BufMut;
use musterpoint_proto::registry::HangUp;
use musterpoint_proto::server::{Budget, CloseReason, ConnectionId, Output, Stop, Turn};
use musterpoint_proto::wire::Departure;
use musterpoint_transport::Stream;
use musterpoint_util::{RecvBuffer, timeout};
use tokio::io::{AsyncReadExt, AsyncWrite};

use self::buffers::{Buffers, take_unread};
use super::admission::Admitted;
use super::dead_host;
use super::owner::Access;
use super::shared::Shared;
use crate::liveness::watch_host;

/// The work of a read or a write, apart from its bytes.
const SYSTEM_CALL: usize = 2_000;
/// The most that a small turn reads at once, which keeps down what it holds while it queues.
const SMALL_READ: usize = 256;
const SMALL_WRITE: usize = 16 << 10;
/// The most that a full turn reads or writes at once.
const FULL_TRANSFER: usize = 1 << 20;
/// The longest request that fits the thread's buffer.
const MAX_BULK_READ: usize = 256 << 10;
/// How long a connection may keep one of the process's last descriptors.
const LIFETIME_AT_LIMIT: Duration = Duration::from_secs(5);

pub(super) fn serve(
    Admitted { stream, input, reply, access, file_limit }: Admitted,
    peer: SocketAddr,
    shared: Arc<Shared>,
) -> impl Future<Output = io::Result<()>> {
    let id = shared.lock().store.open(peer, file_limit);
    if access == Access::PyTorchOnly {
        shared.lock().store.restrict(id);
    }
    let mut own = Buffers { input: RecvBuffer::from_vec(input), output: Output::default() };
    *own.output.raw() = reply;
    let mut connection = Connection {
        stream,
        shared,
        id,
        own: Some(Box::new(own)),
        last_stop: Stop::Again,
        is_new: true,
        has_handle: false,
        is_check_due: false,
        fell_silent: false,
        hang_up: None,
    };
    async move {
        let result = match file_limit {
            None => connection.run().await,
            Some(limit) => Box::pin(timeout(LIFETIME_AT_LIMIT, connection.run()))
                .await
                .unwrap_or_else(|_| Err(limit.into())),
        };
        result.or_else(|error| connection.fail(error))
    }
}

struct Connection {
    stream: Stream,
    shared: Arc<Shared>,
    id: ConnectionId,
    /// An unfinished request and unread replies, if it has either.
    own: Option<Box<Buffers>>,
    last_stop: Stop,
    is_new: bool,
    has_handle: bool,
    /// Whether it is to look for a [`dead_host`].
    is_check_due: bool,
    fell_silent: bool,
    /// Set if it is the client who has ended the connection.
    hang_up: Option<HangUp>,
}

/// Why a connection stops working although its socket may be ready.
enum Pause {
    /// It has had a full turn.
    Yield,
    /// It needs a full turn, and another connection has that.
    Queue,
    Closed,
}

impl Connection {
    async fn run(&mut self) -> io::Result<()> {
        let (shared, mut permit) = (Arc::clone(&self.shared), None);
        loop {
            match poll_fn(|cx| self.poll(cx, permit.is_some())).await? {
                Pause::Yield => {
                    // Held until the runtime has read its sockets, so that new requests come first.
                    let _permit = permit.take().or_else(|| shared.full_turn.try_acquire().ok());
                    tokio::task::yield_now().await;
                }
                Pause::Queue => permit = Box::pin(shared.full_turn.acquire()).await.ok(),
                Pause::Closed => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    fn fail(&mut self, error: io::Error) -> io::Result<()> {
        use io::ErrorKind::*;
        self.fell_silent = matches!(error.kind(), HostUnreachable | NetworkUnreachable | TimedOut);
        self.hang_up = match error.kind() {
            // A write fails so when the client's FIN came before its RST.
            BrokenPipe | UnexpectedEof => Some(HangUp::Closed),
            ConnectionReset => Some(HangUp::Reset),
            // That is no fault of the client's.
            _ if reason_of(&error) == Some(&CloseReason::NewRound) => None,
            _ => return Err(error),
        };
        // Exiting without a word is the usual way for a client to leave.
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>, has_permit: bool) -> Poll<io::Result<Pause>> {
        let is_full = has_permit || self.shared.full_turn.available_permits() > 0;
        let mut budget = if is_full { Budget::FULL } else { Budget::SMALL };
        let polled = Buffers::with_thread_local(|lent| {
            let polled = self.poll_turns(cx, lent, &mut budget);
            self.keep_leftovers(lent);
            polled
        })?;
        if polled == Poll::Ready(End::Closed) {
            return Poll::Ready(Ok(Pause::Closed));
        }
        if let Some(own) = self.own.as_deref().filter(|own| !own.output.is_empty()) {
            let mut state = self.shared.lock();
            self.is_check_due |= state.handles.take_due_check(self.id);
            state.handles.note_write(self.id);
            state.store.handle_unsent(self.id, own.output.cost()).map_err(closing)?;
        }
        if std::mem::take(&mut self.is_check_due) && !dead_host::is_acknowledged(self.stream.tcp())?
        {
            self.shared.lock().handles.note_write(self.id);
        }
        match polled {
            Poll::Ready(_) if !is_full => Poll::Ready(Ok(Pause::Queue)),
            Poll::Pending if !has_permit && (!is_full || budget.was_small()) => Poll::Pending,
            _ => Poll::Ready(Ok(Pause::Yield)),
        }
    }

    /// Writes, reads and takes turns, until the socket or the budget stops it.
    fn poll_turns(
        &mut self,
        cx: &mut Context<'_>,
        lent: &mut Buffers,
        budget: &mut Budget,
    ) -> Poll<io::Result<End>> {
        // The end of the greeting goes out in one packet with the first replies.
        if let (true, Some(own)) = (std::mem::take(&mut self.is_new), &mut self.own) {
            lent.output.raw().append(own.output.raw());
        }
        let unsent = self.own.as_deref_mut().map_or(&mut lent.output, |own| &mut own.output);
        ready!(poll_write(&mut self.stream, cx, unsent, budget))?;
        if !unsent.is_empty() {
            return Poll::Ready(Ok(End::OutOfBudget));
        }
        // The first turn is taken in any case, since the store may be what has woken this task.
        let mut is_first = true;
        loop {
            match self.last_stop {
                Stop::NeedsInput(needed) => match self.poll_read(cx, lent, needed, budget)? {
                    Poll::Ready(0) => return Poll::Ready(Ok(End::Closed)),
                    Poll::Pending if !is_first => return Poll::Pending,
                    _ => {}
                },
                Stop::Blocked if !is_first => return Poll::Pending,
                Stop::OutOfBudget if !is_first => return Poll::Ready(Ok(End::OutOfBudget)),
                _ => {}
            }
            is_first = false;

            let result = self.take_turn(cx, lent, budget);
            // Replies to the requests before a bad one still go out, if they can at once.
            let written = poll_write(&mut self.stream, cx, &mut lent.output, budget);
            result?;
            ready!(written)?;
            if !lent.output.is_empty() || (budget.is_spent() && self.last_stop != Stop::Blocked) {
                return Poll::Ready(Ok(End::OutOfBudget));
            }
        }
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        lent: &mut Buffers,
        needed: usize,
        budget: &mut Budget,
    ) -> Poll<io::Result<usize>> {
        if let Some(own) = self.own.as_deref_mut().filter(|_| needed <= MAX_BULK_READ) {
            own.move_short_input(&mut lent.input);
        }
        let input = current_input(&mut self.own, &mut lent.input);
        let most = if budget.is_full_turn() { FULL_TRANSFER } else { SMALL_READ };
        let mut room = input.room(needed)?.limit(most);
        let len = ready!(pin!(self.stream.read_buf(&mut room)).poll(cx))?;
        input.record_read(len);
        budget.spend(SYSTEM_CALL);
        budget.spend_on_bytes(len);
        Poll::Ready(Ok(len))
    }

    fn take_turn(
        &mut self,
        cx: &Context<'_>,
        lent: &mut Buffers,
        budget: &mut Budget,
    ) -> io::Result<()> {
        let (input, new_token) = (current_input(&mut self.own, &mut lent.input), &mut new_token);
        let mut turn = Turn::new(input, &mut lent.output, budget, Instant::now(), new_token);
        let mut state = self.shared.lock();
        if !std::mem::replace(&mut self.has_handle, true) {
            state.handles.insert(
                self.id,
                cx.waker().clone(),
                &self.stream,
                self.shared.access.security.is_tls(),
            );
        }
        let stop = state.store.handle_input(self.id, &mut turn);
        let Turn { silence, spare_buffer, .. } = turn;
        self.is_check_due |= state.handles.take_due_check(self.id);
        if !lent.output.is_empty() {
            state.handles.note_write(self.id);
        }
        self.shared.follow_up(&mut state);
        drop(state);

        self.last_stop = stop.map_err(closing)?;
        if spare_buffer.is_some() || !lent.input.unread().is_empty() {
            let input = current_input(&mut self.own, &mut lent.input);
            let unread = take_unread(input, spare_buffer.unwrap_or_default());
            self.own.get_or_insert_default().input = unread;
        }
        silence.map_or(Ok(()), |silence| watch_host(self.stream.tcp(), silence))
    }

    /// Empties the thread's buffers, and drops this connection's own if they are empty.
    fn keep_leftovers(&mut self, lent: &mut Buffers) {
        if !lent.input.unread().is_empty() {
            self.own.get_or_insert_default().input = take_unread(&mut lent.input, Vec::new());
        }
        if !lent.output.is_empty() {
            self.own.get_or_insert_default().output = lent.output.take_unsent();
        }
        self.own.take_if(|own| own.is_empty());
        if let Some(own) = self.own.as_deref_mut().filter(|own| own.input.unread().is_empty()) {
            own.input = RecvBuffer::default();
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // First, so that the store sees what its unread replies have freed.
        self.own = None;
        let how = if self.fell_silent { Departure::Silent } else { Departure::Disconnected };
        let mut state = self.shared.lock();
        state.handles.remove(self.id);
        if let Some(how) = self.hang_up {
            state.store.note_hang_up(self.id, how);
        }
        state.store.close(self.id, how, &mut { Budget::SMALL }, Instant::now());
        self.shared.follow_up(&mut state);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    OutOfBudget,
    Closed,
}

/// The connection's own input if a request has begun there, and otherwise the thread's.
#[inline]
fn current_input<'a>(
    own: &'a mut Option<Box<Buffers>>,
    lent: &'a mut RecvBuffer,
) -> &'a mut RecvBuffer {
    match own {
        Some(own) if !own.input.unread().is_empty() => &mut own.input,
        _ => lent,
    }
}

/// Writes `output`, or some of it if the budget runs out.
fn poll_write(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    output: &mut Output,
    budget: &mut Budget,
) -> Poll<io::Result<()>> {
    let most = if budget.is_full_turn() { FULL_TRANSFER } else { SMALL_WRITE };
    while !output.is_empty() {
        let stream = Pin::new(&mut *stream);
        let written = match output.pending().map(|part| &part[..part.len().min(most)]) {
            [copied, shared] if shared.is_empty() || copied.len() == most => {
                ready!(stream.poll_write(cx, copied))?
            }
            both => ready!(stream.poll_write_vectored(cx, &both.map(IoSlice::new)))?,
        };
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        output.advance(written);
        budget.spend(SYSTEM_CALL);
        budget.spend_on_bytes(written);
        if budget.is_spent() {
            break;
        }
    }
    // TLS may be holding the end of it.
    Pin::new(stream).poll_flush(cx)
}

fn new_token() -> [u64; 2] {
    [(); 2].map(|()| getrandom::u64().expect("the system has a source of random numbers"))
}

fn closing(reason: CloseReason) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

fn reason_of(error: &io::Error) -> Option<&CloseReason> {
    error.get_ref()?.downcast_ref()
}
