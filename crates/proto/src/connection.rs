//! What the store remembers of each connection.

pub(crate) mod outgoing;
pub(crate) mod output;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;

use self::outgoing::Outgoing;
use crate::greeting::OpenFileLimit;
use crate::kv::reply::WaitOutcome;
use crate::kv::request::Decoder;
use crate::kv::waits::WaitId;
use crate::wire::{ConnectionId, NO, ProtocolViolation, REFUSED, Refusal, YES};

/// While others queue, a connection with a reservation must make progress in this time.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A node is sent a few for each round, and these are not charged to the memory limit.
pub(crate) const MAX_UNREAD_NOTICES: usize = 1024;

/// The indices of [`Connection::buffered`].
pub(crate) const INPUT: usize = 0;
pub(crate) const OUTPUT: usize = 1;

/// Why a connection's next request cannot run yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hold {
    /// Its last request is running in the background.
    LongRequest,
    /// It has asked for the status, and the scan with this number will answer.
    StatusScan(u32),
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) peer: SocketAddr,
    /// The nonce of the first PING, for which PyTorch's client and ours use their process id.
    pub(crate) pid: Option<u32>,
    /// Whether it has sent HELLO, and so may use more than PyTorch's operations.
    pub(crate) is_native: bool,
    /// Whether it was admitted for PyTorch's operations alone.
    pub(crate) is_restricted: bool,
    /// Whether it has done more than look at the status.
    pub(crate) is_client: bool,
    /// Whether it has a reservation for a large request.
    pub(crate) has_reservation: bool,
    /// Whether it is in the list of those that wait for the keyspace.
    pub(crate) is_blocked: bool,
    /// Whether the driver has yet to hear that it needs a turn, or is giving it one now.
    pub(crate) is_woken: bool,
    /// Whether its last turn left the driver nothing to do but to wait for input.
    pub(crate) is_idle: bool,
    /// Whether a name that it watches has changed.
    pub(crate) has_news: bool,
    pub(crate) hold: Option<Hold>,
    pub(crate) decoder: Decoder,
    /// The bytes of its unfinished request, and of its unread replies.
    pub(crate) buffered: [usize; 2],
    pub(crate) waits: Vec<WaitId>,
    /// Short replies that come out of order, such as those of waits. They follow `outgoing`.
    pub(crate) notices: Vec<u8>,
    pub(crate) outgoing: VecDeque<Outgoing>,
    /// What few connections need, kept apart so that the others stay small.
    pub(crate) extras: Option<Box<Extras>>,
}

#[derive(Debug, Default)]
pub(crate) struct Extras {
    pub(crate) tags: HashMap<u16, WaitId>,
    /// Set if it may only look at the status.
    pub(crate) file_limit: Option<OpenFileLimit>,
    /// Set if it is to be closed at its next turn.
    pub(crate) close_reason: Option<CloseReason>,
}

impl Connection {
    pub(crate) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<(), CloseReason> {
        self.extras.as_ref().and_then(|extras| extras.close_reason).map_or(Ok(()), Err)
    }

    pub(crate) fn tagged(&self, tag: u16) -> Option<WaitId> {
        self.extras.as_ref()?.tags.get(&tag).copied()
    }

    pub(crate) fn untagged_waits(&self) -> usize {
        self.waits.len() - self.extras.as_ref().map_or(0, |extras| extras.tags.len())
    }

    pub(crate) fn file_limit(&self) -> Option<OpenFileLimit> {
        self.extras.as_ref()?.file_limit
    }

    /// Queues the reply to a wait.
    pub(crate) fn answer_wait(&mut self, tag: Option<u16>, outcome: WaitOutcome) {
        match (tag, outcome) {
            (Some(tag), _) => self.notices.extend(outcome.encode_tagged(tag)),
            (None, WaitOutcome::Released) => self.notices.push(YES),
            (None, WaitOutcome::Cancelled) => self.notices.push(NO),
            (None, WaitOutcome::Refused(refusal)) => self.refuse(refusal),
        }
    }

    /// Only our own client can be told. To PyTorch's, closing is the one way to say no.
    pub(crate) fn refuse(&mut self, refusal: Refusal) {
        if !self.is_native {
            self.extras().close_reason = Some(refusal.into());
        } else {
            self.notices.extend([REFUSED, refusal as u8]);
        }
    }
}

/// All connections, and the events for the driver.
#[derive(Debug, Default)]
pub(crate) struct Connections {
    all: Slab<Connection>,
    pub(crate) events: VecDeque<StoreAction>,
}

impl Connections {
    pub(crate) fn open(&mut self, peer: SocketAddr) -> ConnectionId {
        ConnectionId::from_index(self.all.insert(Connection {
            peer,
            pid: None,
            is_native: false,
            is_restricted: false,
            is_client: false,
            has_reservation: false,
            is_blocked: false,
            is_woken: false,
            is_idle: false,
            has_news: false,
            hold: None,
            decoder: Decoder::default(),
            buffered: [0; 2],
            waits: Vec::new(),
            notices: Vec::new(),
            outgoing: VecDeque::new(),
            extras: None,
        }))
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) -> Connection {
        self.all.remove(id.index())
    }

    /// For ids from lists that closed connections are not removed from.
    pub(crate) fn ids_where(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<ConnectionId> {
        let wanted = self.all.iter().filter(|(_, connection)| is_wanted(connection));
        wanted.map(|(index, _)| ConnectionId::from_index(index)).collect()
    }

    pub(crate) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(id.index())
    }

    /// Asks the driver to give the connection a turn.
    #[inline]
    pub(crate) fn wake(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self[id].is_woken, true) {
            self.events.push_back(StoreAction::Wake(id));
        }
    }

    /// Has the driver close the connection at its next turn.
    pub(crate) fn close_soon(&mut self, id: ConnectionId, reason: CloseReason) {
        self[id].extras().close_reason = Some(reason);
        self.wake(id);
    }

    /// Tells the driver that a wait has been released, which may not need a whole turn.
    pub(crate) fn release(&mut self, id: ConnectionId, tag: Option<u16>) {
        let connection = &mut self[id];
        let is_first = connection.notices.is_empty();
        connection.answer_wait(tag, WaitOutcome::Released);
        if is_first && !connection.is_woken {
            self.events.push_back(StoreAction::Released(id));
        }
    }

    pub(crate) fn send(&mut self, id: ConnectionId, outgoing: Outgoing) {
        self[id].outgoing.push_back(outgoing);
        self.wake(id);
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.all[id.index()]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.all[id.index()]
    }
}

/// What a driver has to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreAction {
    /// Give this connection a turn, unless it has been closed since.
    Wake(ConnectionId),
    /// A wait of this connection has ended. Call [`send_releases`](crate::server::Store::send_releases).
    Released(ConnectionId),
    /// The store has forgotten everything, since its last client has gone.
    Reset,
}

/// Why the store ends a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    /// The client broke the protocol.
    #[error(transparent)]
    Violation(#[from] ProtocolViolation),
    /// A request was refused, and the client has no way to be told.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The connection was admitted only to look at the status.
    #[error(transparent)]
    OpenFileLimit(#[from] OpenFileLimit),
    /// The connection took the buffers past [`max_buffered`](crate::server::Config::max_buffered).
    #[error("unfinished requests and unread replies exceed {0} bytes")]
    TooMuchBuffered(usize),
    /// The client held memory for a large request without sending it.
    #[error(
        "it stalled for {STALL_TIMEOUT:?} inside a large request, while others needed the room"
    )]
    Stalled,
    /// The client has let the time that it gave in its last heartbeat pass.
    #[error("its heartbeats have stopped")]
    Silent,
    /// The client has made a newer connection for its registrations, watches or locks.
    #[error("it has been replaced by a newer connection")]
    Replaced,
    /// The client does not read what the coordinator or the relay has to tell it.
    #[error("it has too many messages unread")]
    NotReading,
    /// The store is cleared for a job's next round.
    #[error("it belongs to an earlier round")]
    NewRound,
    /// The relay has no way to refuse a call.
    #[error("the memory limit leaves no room for its relay message")]
    NoRoom,
}
