//! Everything that the server knows, and what each request does to it. There is no I/O here.

mod execute;
mod groups;
mod keyspace;
mod output;
mod repeats;
mod retired;
mod session;
mod survey;
mod waits;

use std::net::SocketAddr;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use slab::Slab;

use self::execute::Turn;
use self::groups::Groups;
use self::keyspace::Keyspace;
pub(crate) use self::output::Output;
use self::repeats::Repeats;
use self::session::Session;
pub(crate) use self::session::SessionId;
use self::waits::Waits;
use crate::wire::group::Departure;
use crate::wire::request::{Decoder, Request, Stop, Violation};
use crate::wire::{Limits, Refusal};

#[derive(Debug)]
pub(crate) struct State {
    limits: Limits,
    max_memory: usize,
    keyspace: Keyspace,
    repeats: Repeats,
    waits: Waits,
    groups: Groups,
    sessions: Slab<Session>,
    clients: usize,
    /// When the last client left, unless one has come or the store was reset since.
    pub(crate) idle_since: Option<Instant>,
    started: Instant,
    requests: u64,
    pub(crate) failed_connections: u64,
}

/// Why a connection is closed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Offence {
    #[error(transparent)]
    Invalid(#[from] Violation),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// How far one turn got through its input.
#[derive(Debug)]
pub(crate) struct Progress {
    pub(crate) consumed: usize,
    /// The least length of the next request if that is incomplete, or `None` if the turn ended early.
    pub(crate) needed: Option<usize>,
    /// Set when the client has joined a group, and its host may from now on be silent only so long.
    pub(crate) silence: Option<Duration>,
}

/// Received bytes. A request that fills a buffer of its own gives it to the value that it stores.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Input<'a> {
    Borrowed(&'a [u8]),
    Owned(&'a Bytes),
}

impl<'a> Input<'a> {
    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }

    fn keep(self, value: &[u8]) -> Bytes {
        match self {
            Self::Owned(all) if value.len() >= all.len() - all.len() / 16 => all.slice_ref(value),
            _ => Bytes::copy_from_slice(value),
        }
    }
}

impl State {
    pub(crate) fn new(limits: Limits, max_memory: usize, now: Instant) -> Self {
        Self {
            limits,
            max_memory,
            keyspace: Keyspace::default(),
            repeats: Repeats::default(),
            waits: Waits::default(),
            groups: Groups::default(),
            sessions: Slab::new(),
            clients: 0,
            idle_since: None,
            started: now,
            requests: 0,
            failed_connections: 0,
        }
    }

    pub(crate) fn open(&mut self, peer: SocketAddr) -> SessionId {
        SessionId(self.sessions.insert(Session::new(peer)) as u32)
    }

    /// `waker` is woken whenever another connection leaves this one something to send.
    #[inline]
    pub(crate) fn register(&mut self, id: SessionId, waker: &Waker) {
        self.session(id).waker.clone_from(waker);
    }

    pub(crate) fn close(&mut self, id: SessionId, how: Departure, now: Instant) {
        self.cancel_waits(id);
        self.groups.depart(id, how);
        self.deliver_mail();
        if self.sessions.remove(id.0 as usize).is_client {
            self.clients -= 1;
            self.idle_since = (self.clients == 0).then_some(now);
        }
    }

    pub(crate) fn reset(&mut self) {
        (self.keyspace, self.repeats, self.waits, self.idle_since) = Default::default();
    }

    /// Runs the whole requests in `input`, until `out` is full or it is someone else's turn.
    pub(crate) fn take_turn(
        &mut self,
        id: SessionId,
        decoder: &mut Decoder,
        input: Input<'_>,
        out: &mut Output,
        now: Instant,
    ) -> Result<Progress, Offence> {
        self.keyspace.retired.sweep_some();
        let mut progress = Progress { consumed: 0, needed: None, silence: None };
        loop {
            if !out.is_full() {
                self.session(id).collect(out);
            }
            if out.is_full() {
                return Ok(progress);
            }
            let rest = &input.bytes()[progress.consumed..];
            let (request, len) = match decoder.decode(rest, &self.limits) {
                Ok(decoded) => decoded,
                Err(Stop::Incomplete(len)) => {
                    return Ok(Progress { needed: Some(len), ..progress });
                }
                Err(Stop::Invalid(violation)) => return Err(violation.into()),
            };
            progress.consumed += len;
            let mut turn = Turn { id, input, out, now, silence: &mut progress.silence };
            self.execute(request, &mut turn)?;
            // These cost far more than their one byte suggests.
            if matches!(request, Request::ListKeys | Request::Status) {
                return Ok(progress);
            }
        }
    }

    fn deliver_mail(&mut self) {
        for (id, message) in std::mem::take(&mut self.groups.outbox) {
            self.session(id).post(message);
        }
    }

    #[inline]
    fn session(&mut self, id: SessionId) -> &mut Session {
        &mut self.sessions[id.0 as usize]
    }

    #[inline]
    fn memory(&self) -> usize {
        self.keyspace.cost() + self.waits.cost() + self.groups.cost()
    }

    #[inline]
    fn room(&self) -> usize {
        self.max_memory.saturating_sub(self.memory())
    }
}
