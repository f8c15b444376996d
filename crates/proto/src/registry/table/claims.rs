//! Makes and ends claims, and keeps what the names and the sessions know of them in step.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Instant;

use super::listing::{Cursor, Listing, Version};
use super::locks::Place;
use super::{Caller, Session, Table, Work};
use crate::registry::message::{Answer, Claim, ClaimKind, Entry, EntryId, Refusal};
use crate::registry::message::{MAX_CLAIMS, MAX_PER_NAME, MAX_VALUE_LEN};
use crate::registry::status;
use crate::text::in_seconds;
use crate::wire::{MAX_TEXT_LEN, ProtocolViolation};

/// About what each takes apart from its text. A session and a name have ordered maps, and each of
/// those allocates a whole B-tree node for its first item.
const SESSION_COST: usize = 1280;
const NAME_COST: usize = 2048;
const CLAIM_COST: usize = 512;

/// It is kept for as long as any claim is on it.
#[derive(Debug, Default)]
pub(super) struct Name {
    /// The registrations, and the holder.
    pub(super) listing: Listing,
    pub(super) holder: Option<Version>,
    /// Each waiter with its ticket.
    pub(super) queue: BTreeSet<(u64, EntryId)>,
    /// Whether its holder has come back since the store started, so that there can be no other.
    pub(super) is_recovered: bool,
    pub(super) watchers: usize,
    /// The watchers that have been told everything up to a version.
    pub(super) idle: BTreeSet<(Version, EntryId)>,
    pub(super) is_announcing: bool,
}

#[derive(Debug)]
pub(super) struct Record {
    pub(super) name: Arc<str>,
    /// The session's connection on which it was last told.
    pub(super) attempt: u64,
    cost: usize,
    pub(super) state: State,
}

#[derive(Debug)]
pub(super) enum State {
    Listed(Version),
    Waiting { ticket: u64, value: Box<str> },
    Holding(Version),
    Watching { cursor: Cursor, idle_at: Version },
}

impl Session {
    pub(super) fn entry(&self, id: EntryId, value: String, fence: Option<u64>) -> Entry {
        Entry { id, value, process: self.process.clone(), silence: self.silence, fence }
    }
}

impl Name {
    fn entry_count(&self) -> usize {
        self.listing.len() - usize::from(self.holder.is_some())
    }
}

impl Table {
    /// A watch that is accepted is answered by its first page.
    pub(super) fn claim(
        &mut self,
        id: EntryId,
        claim: Claim,
        caller: &mut Caller<'_>,
    ) -> Result<Option<Answer>, ProtocolViolation> {
        if claim.name.len() > MAX_TEXT_LEN || claim.value().len() > MAX_VALUE_LEN {
            return Err(ProtocolViolation::RegistryMessage);
        }
        caller.budget.spend_on_bytes(claim.name.len() + claim.value().len());
        if !self.sessions[&id.session].claims.contains_key(&id.claim)
            && let Err(refusal) = self.add(id, claim, caller)
        {
            return Ok(Some(Answer::Refused(refusal)));
        }
        let session = self.sessions.get_mut(&id.session).expect("it is the caller's");
        let record = session.claims.get_mut(&id.claim).expect("it is there, or has been added");
        let name = self.names.get_mut(&record.name).expect("it has a claim");
        record.attempt = session.attempt;
        Ok(match &mut record.state {
            State::Listed(_) => Some(Answer::Registered),
            State::Holding(version) => name.listing.get(*version).fence.map(Answer::Granted),
            State::Waiting { ticket, .. } => {
                Some(Answer::Queued(*ticket, self.locks.obstacle(name, caller.now)))
            }
            State::Watching { cursor, idle_at } => {
                name.idle.remove(&(*idle_at, id));
                *cursor = Cursor::default();
                session.due.insert(id.claim);
                caller.connections[caller.id].has_news = true;
                None
            }
        })
    }

    fn add(&mut self, id: EntryId, claim: Claim, caller: &Caller<'_>) -> Result<(), Refusal> {
        let session = self.sessions.get_mut(&id.session).expect("it is the caller's");
        let (unused, known) = (Name::default(), self.names.get_key_value(claim.name.as_str()));
        let name = known.map_or(&unused, |(_, name)| name);
        let others = match &claim.kind {
            ClaimKind::Entry(_) => name.entry_count(),
            ClaimKind::Watch => name.watchers,
            ClaimKind::Lock(_, standing) => {
                self.locks.admit(name, *standing, session.silence, caller.now)?;
                name.queue.len()
            }
        };
        if others >= MAX_PER_NAME {
            return Err(Refusal::CrowdedName);
        }
        if session.claims.len() >= MAX_CLAIMS {
            return Err(Refusal::TooManyClaims);
        }
        let host_len = session.process.host.len();
        let cost = CLAIM_COST + claim.value().len() + host_len;
        let total = cost
            + if session.claims.is_empty() { SESSION_COST + host_len } else { 0 }
            + if known.is_none() { NAME_COST + claim.name.len() } else { 0 };
        caller.room.fit(total, 0).map_err(|_| Refusal::Full)?;
        self.cost += total;

        let key = known.map_or_else(|| claim.name.into(), |(key, _)| Arc::clone(key));
        let name = self.names.entry(Arc::clone(&key)).or_default();
        let state = match claim.kind {
            ClaimKind::Entry(value) => {
                self.counts.entries += 1;
                State::Listed(name.listing.add(session.entry(id, value, None)))
            }
            ClaimKind::Watch => {
                self.counts.watchers += 1;
                name.watchers += 1;
                State::Watching { cursor: Cursor::default(), idle_at: 0 }
            }
            ClaimKind::Lock(value, standing) => {
                match self.locks.place(name, standing, caller.now) {
                    Place::Queue { ticket } => {
                        self.counts.waiters += 1;
                        name.queue.insert((ticket, id));
                        State::Waiting { ticket, value: value.into() }
                    }
                    Place::Hold { fence } => {
                        self.counts.holders += 1;
                        name.hand_to(session.entry(id, value, Some(fence)))
                    }
                }
            }
        };
        let record = Record { name: Arc::clone(&key), attempt: session.attempt, cost, state };
        session.claims.insert(id.claim, record);
        self.follow_change(&key);
        Ok(())
    }

    pub(super) fn end_claim(&mut self, id: EntryId) {
        let Some(session) = self.sessions.get_mut(&id.session) else { return };
        let Some(record) = session.claims.remove(&id.claim) else { return };
        let name = self.names.get_mut(&record.name).expect("it has a claim");
        match record.state {
            State::Listed(version) => {
                self.counts.entries -= 1;
                name.listing.remove(version);
            }
            State::Holding(version) => {
                self.counts.holders -= 1;
                name.holder = None;
                name.listing.remove(version);
                self.work.push_back(Work::Grant(Arc::clone(&record.name)));
            }
            State::Waiting { ticket, .. } => {
                self.counts.waiters -= 1;
                name.queue.remove(&(ticket, id));
            }
            State::Watching { idle_at, .. } => {
                self.counts.watchers -= 1;
                name.watchers -= 1;
                name.idle.remove(&(idle_at, id));
                session.due.remove(&id.claim);
            }
        }
        self.cost -= record.cost;
        if session.claims.is_empty() {
            self.cost -= SESSION_COST + session.process.host.len();
        }
        if name.listing.len() + name.queue.len() + name.watchers == 0 {
            self.cost -= NAME_COST + record.name.len();
            self.names.remove(&record.name);
        }
        self.follow_change(&record.name);
        self.forget_if_unused(id.session);
    }

    /// The first name from `start` on.
    pub(crate) fn describe(
        &self,
        start: Bound<&str>,
        now: Instant,
    ) -> Option<(Arc<str>, status::Name)> {
        let (key, name) = self.names.range::<str, _>((start, Bound::Unbounded)).next()?;
        let entries = name.listing.entries().filter(|entry| entry.fence.is_none());
        let holder = name.holder.map(|version| name.listing.get(version));
        let waiters = name.queue.iter().filter_map(|(_, id)| {
            let session = &self.sessions[&id.session];
            let State::Waiting { value, .. } = &session.claims[&id.claim].state else {
                return None;
            };
            Some((&**value, &session.process))
        });
        let mut shown = status::Name::new(
            key,
            (entries.map(|entry| (&*entry.value, &entry.process)), name.entry_count()),
            holder.and_then(|entry| Some((&*entry.value, &entry.process, entry.fence?))),
            (waiters, name.queue.len()),
        );
        shown.watcher_count = name.watchers;
        let recovery = self.locks.recovery(name, now).filter(|_| !name.queue.is_empty());
        shown.recovery_seconds = recovery.map(in_seconds);
        Some((Arc::clone(key), shown))
    }
}
