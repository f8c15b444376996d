//! The store's side: sessions, their connections and their deadlines.
//!
//! Whatever concerns many claims or many watchers is queued as [`Work`], and done a step at a time.

mod claims;
mod listing;
mod locks;
mod watches;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use musterpoint_util::after;

use self::claims::{Name, Record, State};
use super::message::{Answer, ClaimId, EntryId, Hello, RegistryCall, RegistryNotice};
use crate::connection::{CloseReason, Connections};
use crate::kv::keyspace::Room;
use crate::memory::budget::{Budget, PER_KEY};
use crate::server::Config;
use crate::wire::{ConnectionId, MAX_TEXT_LEN, Process, ProtocolViolation};

/// The work of one call or one step, which changes a few ordered maps.
const PER_STEP: usize = 5 * PER_KEY;

type SessionId = u64;

/// How a client has ended its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HangUp {
    /// With a FIN.
    Closed,
    /// With an RST, which a firewall may send in its name.
    Reset,
}

#[derive(Debug)]
pub(crate) struct Table {
    sessions: HashMap<SessionId, Session>,
    by_connection: HashMap<ConnectionId, SessionId>,
    deadlines: BTreeSet<(Instant, SessionId)>,
    names: BTreeMap<Arc<str>, Name>,
    work: VecDeque<Work>,
    locks: locks::Rules,
    /// The name of the store's host, and its port.
    own: (String, u16),
    counts: Counts,
    cost: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) entries: usize,
    pub(crate) holders: usize,
    pub(crate) waiters: usize,
    pub(crate) watchers: usize,
}

/// It is kept for as long as it has a connection or a claim.
#[derive(Debug)]
struct Session {
    process: Process,
    silence: Duration,
    deadline: Instant,
    attempt: u64,
    link: Option<Link>,
    claims: BTreeMap<ClaimId, Record>,
    /// The watches that have news, and the last that was served.
    due: BTreeSet<ClaimId>,
    last_served: ClaimId,
}

#[derive(Debug, Clone, Copy)]
struct Link {
    id: ConnectionId,
    /// Whether the peer is the session's own process, and not a proxy.
    is_direct: bool,
    has_told_all: bool,
}

#[derive(Debug)]
enum Work {
    /// Ends a session's claims from this one on, unless a later attempt has told them again.
    Sweep { from: EntryId, attempt: u64, scope: Scope },
    /// Gives a lock that is free to its first waiter.
    Grant(Arc<str>),
    /// The same for each name from here on.
    GrantAll(Bound<Arc<str>>),
    /// Wakes the watchers that have not seen a name's newest version.
    Announce(Arc<str>),
}

/// Which claims a sweep ends. Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    /// Watches and waits, which are of no use without a connection.
    Waits,
    Entries,
    Holds,
}

/// What a call needs of the store around the table.
pub(crate) struct Caller<'a> {
    pub(crate) id: ConnectionId,
    pub(crate) room: Room,
    pub(crate) connections: &'a mut Connections,
    pub(crate) budget: &'a mut Budget,
    pub(crate) now: Instant,
}

impl Table {
    pub(crate) fn new(config: &Config, now: Instant) -> Self {
        let (sessions, by_connection, deadlines, names, work, counts) = Default::default();
        let (locks, own) = (locks::Rules::new(config, now), (config.host.clone(), config.port));
        Self { sessions, by_connection, deadlines, names, work, locks, own, counts, cost: 0 }
    }

    #[inline]
    pub(crate) fn cost(&self) -> usize {
        self.cost
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counts
    }

    /// Gives the reply, if the call has one. Call [`run`](Self::run) once that is on its way.
    pub(crate) fn call(
        &mut self,
        call: RegistryCall,
        caller: &mut Caller<'_>,
    ) -> Result<Option<RegistryNotice>, CloseReason> {
        caller.budget.spend(PER_STEP);
        let session = match (&call, self.by_connection.get(&caller.id)) {
            (RegistryCall::Open(hello), None) if hello.process.host.len() <= MAX_TEXT_LEN => {
                hello.session
            }
            (RegistryCall::Open(_), _) | (_, None) => {
                return Err(ProtocolViolation::RegistryMessage.into());
            }
            (_, Some(&session)) => session,
        };
        let reply = match call {
            RegistryCall::Open(hello) => Some(self.open(hello, caller)?),
            RegistryCall::Beat => Some(self.beat(session)),
            RegistryCall::QuietBeat => None,
            RegistryCall::Claim(claim, wanted) => {
                let answer = self.claim(EntryId { session, claim }, wanted, caller)?;
                answer.map(|answer| RegistryNotice::About(claim, answer))
            }
            RegistryCall::Release(claim) => {
                self.end_claim(EntryId { session, claim });
                Some(RegistryNotice::About(claim, Answer::Released))
            }
        };
        let own = self.sessions.get_mut(&session).expect("it has a connection");
        self.deadlines.remove(&(own.deadline, session));
        own.deadline = after(caller.now, own.silence);
        self.deadlines.insert((own.deadline, session));
        Ok(reply)
    }

    /// Notes that the client has ended the connection `id`.
    ///
    /// Its entries go at once, since a client that lives will list them again. A hold is another
    /// matter, and outlasts everything but a FIN from the holder's own kernel.
    pub(crate) fn hang_up(&mut self, id: ConnectionId, how: HangUp) {
        self.detach(id, |link| match how {
            HangUp::Closed if link.is_direct => Scope::Holds,
            _ => Scope::Entries,
        });
    }

    /// Forgets a connection. If the client has not hung up, its entries and holds stay.
    #[inline]
    pub(crate) fn close(&mut self, id: ConnectionId) {
        self.detach(id, |_| Scope::Waits);
    }

    #[inline]
    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        let expiry = self.deadlines.first().map(|&(at, _)| at);
        expiry.into_iter().chain(self.locks.next_timeout()).min()
    }

    pub(crate) fn handle_timeout(&mut self, connections: &mut Connections, now: Instant) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(at, _)| now >= at) {
            self.deadlines.pop_first();
            let session = self.sessions.get_mut(&id).expect("only a session has a deadline");
            if let Some(link) = session.link.take() {
                self.by_connection.remove(&link.id);
                connections.close_soon(link.id, CloseReason::Silent);
            }
            let attempt = session.attempt;
            self.sweep(id, attempt, Scope::Holds);
        }
        if self.locks.has_just_recovered(now) {
            self.work.push_back(Work::GrantAll(Bound::Unbounded));
        }
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    /// Takes a step of each piece of work in turn, so that a long one holds up no other.
    pub(crate) fn run(&mut self, connections: &mut Connections, budget: &mut Budget, now: Instant) {
        while !budget.is_spent()
            && let Some(work) = self.work.pop_front()
        {
            budget.spend(PER_STEP);
            let rest = match work {
                Work::Sweep { from, attempt, scope } => self.sweep_step(from, attempt, scope),
                Work::Grant(name) => self.grant(name, connections, now),
                Work::GrantAll(from) => {
                    let next = self.names.range((from, Bound::Unbounded)).next();
                    next.map(|(name, _)| {
                        self.work.push_back(Work::Grant(Arc::clone(name)));
                        Work::GrantAll(Bound::Excluded(Arc::clone(name)))
                    })
                }
                Work::Announce(name) => self.announce(name, connections),
            };
            self.work.extend(rest);
        }
    }

    fn open(
        &mut self,
        hello: Hello,
        caller: &mut Caller<'_>,
    ) -> Result<RegistryNotice, CloseReason> {
        let is_direct = self.is_direct(&hello, caller.connections[caller.id].peer);
        let Hello { session: id, attempt, process, silence, highest_fence, .. } = hello;
        let session = self.sessions.entry(id).or_insert_with(|| Session {
            process,
            silence,
            deadline: caller.now,
            attempt,
            link: None,
            claims: BTreeMap::new(),
            due: BTreeSet::new(),
            last_served: 0,
        });
        if attempt < session.attempt {
            return Err(CloseReason::Replaced);
        }
        let link = Link { id: caller.id, is_direct, has_told_all: false };
        if let Some(earlier) = session.link.replace(link) {
            self.by_connection.remove(&earlier.id);
            caller.connections.close_soon(earlier.id, CloseReason::Replaced);
        }
        session.attempt = attempt;
        session.due.clear();
        self.by_connection.insert(caller.id, id);
        self.locks.note_number(highest_fence, caller.now);
        Ok(self.locks.opened(caller.now))
    }

    /// A proxy's own port may match the client's by chance, so the rest must match too.
    fn is_direct(&self, hello: &Hello, peer: SocketAddr) -> bool {
        let ((local, port), ip) = (hello.route, peer.ip().to_canonical());
        (local.ip().to_canonical(), local.port(), port) == (ip, peer.port(), self.own.1)
            && (!ip.is_loopback() || hello.process.host == self.own.0)
    }

    fn beat(&mut self, id: SessionId) -> RegistryNotice {
        let session = self.sessions.get_mut(&id).expect("it has a connection");
        if let Some(link) = &mut session.link
            && !std::mem::replace(&mut link.has_told_all, true)
            && let Some(earlier) = session.attempt.checked_sub(1)
        {
            self.sweep(id, earlier, Scope::Holds);
        }
        RegistryNotice::Alive
    }

    #[inline]
    fn detach(&mut self, id: ConnectionId, scope: impl FnOnce(Link) -> Scope) {
        let Some(id) = self.by_connection.remove(&id) else { return };
        let session = self.sessions.get_mut(&id).expect("it has a connection");
        let (link, attempt) = (session.link.take().expect("it is this one"), session.attempt);
        self.sweep(id, attempt, scope(link));
    }

    fn sweep(&mut self, session: SessionId, attempt: u64, scope: Scope) {
        self.work.push_back(Work::Sweep { from: EntryId { session, claim: 0 }, attempt, scope });
        self.forget_if_unused(session);
    }

    fn sweep_step(&mut self, from: EntryId, attempt: u64, scope: Scope) -> Option<Work> {
        let claims = &self.sessions.get(&from.session)?.claims;
        let (&claim, record) = claims.range(from.claim..).next()?;
        let needed = match record.state {
            State::Watching { .. } | State::Waiting { .. } => Scope::Waits,
            State::Listed(_) => Scope::Entries,
            State::Holding(_) => Scope::Holds,
        };
        if record.attempt <= attempt && scope >= needed {
            self.end_claim(EntryId { claim, ..from });
        }
        Some(Work::Sweep { from: EntryId { claim: claim.checked_add(1)?, ..from }, attempt, scope })
    }

    fn forget_if_unused(&mut self, id: SessionId) {
        let is_unused = |session: &Session| session.link.is_none() && session.claims.is_empty();
        if self.sessions.get(&id).is_some_and(is_unused)
            && let Some(session) = self.sessions.remove(&id)
        {
            self.deadlines.remove(&(session.deadline, id));
        }
    }
}
