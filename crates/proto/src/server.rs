//! Everything that the server knows, and what each request does to it.
//!
//! A driver gives each connection turns with [`Store::handle_input`], writes the [`Output`], and
//! acts on the [`StoreAction`]s. No call does more work than its [`Budget`] allows. What does not fit is
//! left for [`Store::run_background`].

mod background;
mod execute;
mod intake;
mod list_request;
mod liveness;
mod registry;
mod relay;
mod status_scan;
mod turn;
mod waiting;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::background::Blocked;
use self::intake::Intake;
use self::list_request::LongRequest;
use self::liveness::Liveness;
pub use self::status_scan::StatusScan;
use self::status_scan::SurveyQueue;
pub use self::turn::{Stop, Turn};
use crate::connection::outgoing::Outgoing;
pub use crate::connection::output::Output;
pub use crate::connection::{CloseReason, StoreAction};
use crate::connection::{Connection, Connections, MAX_UNREAD_NOTICES, OUTPUT};
use crate::greeting::OpenFileLimit;
use crate::group::table::GroupTable;
use crate::job::Coordinator;
use crate::kv::keyspace::{Keyspace, Room};
use crate::kv::reply_cache::ReplyCache;
use crate::kv::waits::Waits;
pub use crate::memory::budget::Budget;
use crate::memory::budget::PER_KEY;
use crate::memory::ledger::{Ledger, Pool};
use crate::registry::table::Table;
use crate::relay::channels::Relay;
use crate::relay::clients::ClientProcesses;
pub use crate::wire::ConnectionId;
use crate::wire::Departure;
use crate::wire::Limits;

/// The settings of a [`Store`].
#[derive(Debug, Clone)]
pub struct Config {
    /// What one request may hold.
    pub limits: Limits,
    /// The most that is stored.
    pub max_memory: usize,
    /// The most that unfinished requests and unread replies hold together.
    pub max_buffered: usize,
    /// How long after its last client has gone the store forgets everything.
    pub reset_after: Option<Duration>,
    /// Whether the driver admits only one owner, whose user names may then differ between hosts.
    pub has_one_owner: bool,
    /// Whether a job's node hosts it, and so takes it along when it ends.
    pub is_in_node: bool,
    /// The longest silence time of a lock's holder.
    pub max_silence: Duration,
    /// Whether no client can have known an earlier store at this one's address.
    pub is_first: bool,
    /// The time of day at the start, since 1970.
    pub clock: Duration,
    /// The name of the store's host.
    pub host: String,
    /// The port that it listens on.
    pub port: u16,
}

impl Default for Config {
    fn default() -> Self {
        let four_gib = usize::try_from(4_u64 << 30).unwrap_or(usize::MAX / 4);
        let limits = Limits { request_len: 64 << 20, ..Limits::PYTORCH };
        Self {
            limits,
            max_memory: four_gib,
            max_buffered: four_gib,
            reset_after: None,
            has_one_owner: false,
            is_in_node: false,
            max_silence: Duration::from_secs(10),
            is_first: true,
            clock: Duration::ZERO,
            host: String::new(),
            port: 0,
        }
    }
}

impl Config {
    /// How much each of the overheads may take: arriving requests, shared replies, and the holes in
    /// the arenas. With the pool's half share, that keeps the whole under 1.5 times the limit.
    fn overhead_share(&self) -> usize {
        self.max_memory / 8
    }
}

/// The server's state machine.
#[derive(Debug)]
pub struct Store {
    config: Config,
    connections: Connections,
    keyspace: Keyspace,
    waits: Waits,
    groups: GroupTable,
    jobs: Coordinator,
    registry: Table,
    liveness: Liveness,
    relay: Relay,
    processes: ClientProcesses,
    reply_cache: ReplyCache,
    /// Counts cached replies and status reports, which many clients may be reading.
    shared_replies: Ledger,
    pool: Arc<Pool>,
    /// When the pool's buffers are given back, and whether that is under way.
    pool_expiry: Option<Instant>,
    is_draining_pool: bool,
    intake: Intake,
    /// The sum of every connection's `buffered`.
    buffered: usize,
    long_request: Option<LongRequest>,
    blocked: Blocked,
    /// Closed connections that still have waits to be cancelled.
    closing: VecDeque<ConnectionId>,
    scans: SurveyQueue,
    clients: usize,
    waiting_clients: usize,
    /// When the store is to reset, unless a client comes first.
    reset_at: Option<Instant>,
    started: Instant,
    requests: u64,
    failed_connections: u64,
    /// Set while new connections are admitted only to look at the status.
    file_limit: Option<OpenFileLimit>,
}

impl Store {
    /// An empty store.
    pub fn new(config: Config, now: Instant) -> Self {
        let pool = Arc::default();
        Self {
            connections: Connections::default(),
            keyspace: Keyspace::new(&pool),
            waits: Waits::default(),
            groups: GroupTable::new(Ledger::new(&pool)),
            jobs: Coordinator::new(config.is_in_node),
            registry: Table::new(&config, now),
            liveness: Liveness::default(),
            relay: Relay::default(),
            processes: ClientProcesses::default(),
            reply_cache: ReplyCache::default(),
            shared_replies: Ledger::new(&pool),
            pool,
            pool_expiry: None,
            is_draining_pool: false,
            intake: Intake::new(config.overhead_share()),
            buffered: 0,
            long_request: None,
            blocked: Blocked::default(),
            closing: VecDeque::new(),
            scans: SurveyQueue::default(),
            clients: 0,
            waiting_clients: 0,
            reset_at: None,
            started: now,
            requests: 0,
            failed_connections: 0,
            file_limit: None,
            config,
        }
    }

    /// Adds a connection that has sent VALIDATE. Under a `file_limit` it may only see the status.
    pub fn open(&mut self, peer: SocketAddr, file_limit: Option<OpenFileLimit>) -> ConnectionId {
        let id = self.connections.open(peer);
        if file_limit.is_some() {
            self.connections[id].extras().file_limit = file_limit;
        }
        self.file_limit = file_limit;
        id
    }

    /// Keeps a connection to PyTorch's operations, and so out of groups, jobs and the status.
    pub fn restrict(&mut self, id: ConnectionId) {
        self.connections[id].is_restricted = true;
    }

    /// Removes a connection. If it is a member of a group, the others are told `how` it went.
    pub fn close(&mut self, id: ConnectionId, how: Departure, budget: &mut Budget, now: Instant) {
        self.abandon_long_request(id);
        self.release_reservation(id, now);
        let is_silent = self.connections[id].check_open() == Err(CloseReason::Silent);
        let how = if is_silent { Departure::Silent } else { how };
        self.liveness.forget(id);
        self.relay.close(id);
        if let Connection { pid: Some(pid), peer, .. } = self.connections[id] {
            self.processes.note_close(peer.ip(), pid, now.saturating_duration_since(self.started));
        }
        self.jobs.close(id.index(), how == Departure::Silent, now);
        self.send_job_events(budget);
        self.groups.depart(id, how, &mut self.connections, budget);
        self.registry.close(id);
        self.registry.run(&mut self.connections, budget, now);

        let connection = &mut self.connections[id];
        // Nothing more is to wake it.
        (connection.is_woken, connection.hold) = (true, None);
        self.buffered -= connection.buffered.iter().sum::<usize>();
        connection.outgoing.drain(..).for_each(|outgoing| outgoing.abandon(&mut self.keyspace));
        if connection.file_limit().is_none() {
            self.file_limit = None;
        }
        if !self.finish_closing(id, budget, now) {
            self.closing.push_back(id);
        }
        self.run_waits(budget);
        self.keyspace.clean_up(budget);
        self.settle(now);
    }

    /// Notes that the driver holds `bytes` of replies that the client has not read yet.
    ///
    /// While it does, this call takes the place of the connection's turns.
    pub fn handle_unsent(&mut self, id: ConnectionId, bytes: usize) -> Result<(), CloseReason> {
        self.connections[id].is_woken = false;
        self.connections[id].check_open()?;
        self.set_buffered(id, OUTPUT, bytes)
    }

    /// Lets the driver write the replies to an idle connection's waits without giving it a turn.
    ///
    /// `write` gives how many bytes it took. If any are left, or if the connection is in the middle
    /// of something else, it is woken instead.
    pub fn send_releases(&mut self, id: ConnectionId, write: impl FnOnce(&[u8]) -> usize) {
        let Some(connection) = self.connections.get_mut(id).filter(|c| !c.is_woken) else { return };
        if connection.is_idle && !connection.notices.is_empty() {
            connection.notices.drain(..write(&connection.notices));
            connection.notices.shrink_to(64);
        }
        if !connection.notices.is_empty() {
            self.connections.wake(id);
        }
    }

    /// Notes that a connection has been accepted with the process's last few descriptors.
    pub fn note_file_limit(&mut self, limit: OpenFileLimit) {
        self.file_limit = Some(limit);
    }

    /// Counts a connection that was turned away or closed for a fault.
    pub fn count_failed_connection(&mut self) {
        self.failed_connections += 1;
    }

    /// The next thing for the driver to do.
    #[inline]
    pub fn poll_output(&mut self) -> Option<StoreAction> {
        self.connections.events.pop_front()
    }

    fn send_job_events(&mut self, budget: &mut Budget) {
        while let Some((peer, event)) = self.jobs.poll_output() {
            let id = ConnectionId::from_index(peer);
            budget.spend(PER_KEY);
            if self.connections[id].outgoing.len() < MAX_UNREAD_NOTICES {
                self.connections.send(id, Outgoing::Field(&[], event));
            } else {
                self.connections.close_soon(id, CloseReason::NotReading);
            }
        }
    }

    /// Cancels some of a closed connection's waits, and forgets it once it has none.
    fn finish_closing(&mut self, id: ConnectionId, budget: &mut Budget, now: Instant) -> bool {
        if !self.cancel_waits(id, budget) {
            return false;
        }
        if self.connections.remove(id).is_client {
            self.clients -= 1;
            let delay = self.config.reset_after.filter(|_| self.clients == 0);
            self.reset_at = delay.map(|delay| musterpoint_util::after(now, delay));
        }
        true
    }

    #[inline]
    fn set_buffered(
        &mut self,
        id: ConnectionId,
        direction: usize,
        bytes: usize,
    ) -> Result<(), CloseReason> {
        let before = std::mem::replace(&mut self.connections[id].buffered[direction], bytes);
        self.buffered = self.buffered - before + bytes;
        if bytes > before && self.buffered > self.config.max_buffered {
            return Err(CloseReason::TooMuchBuffered(self.config.max_buffered));
        }
        Ok(())
    }

    fn release_reservation(&mut self, id: ConnectionId, now: Instant) {
        if std::mem::take(&mut self.connections[id].has_reservation) {
            self.intake.release(id);
            while let Some(next) = self.intake.next_granted(now) {
                self.connections.wake(next);
            }
        }
    }

    #[inline]
    fn memory(&self) -> usize {
        self.keyspace.cost()
            + self.waits.cost()
            + self.groups.cost()
            + self.jobs.cost()
            + self.registry.cost()
            + self.relay.cost()
    }

    #[inline]
    fn room(&self) -> Room {
        Room::new(self.config.max_memory, self.memory())
    }

    /// What a new cached reply or status report may take.
    fn room_for_shared_reply(&self) -> usize {
        self.config.overhead_share().max(1 << 20).saturating_sub(self.shared_replies.total())
    }
}
