//! Who gets a lock, when, and with which fence.

use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::claims::{Name, State};
use super::{Table, Work};
use crate::connection::Connections;
use crate::connection::outgoing::Outgoing;
use crate::registry::message::{Answer, Entry, Obstacle, Refusal, RegistryNotice, Standing};
use crate::server::Config;
use crate::wire::encode;

/// A client tells a store the highest fence that it has seen. This caps how far ahead of the clock that
/// may be, so that fences cannot overflow: a century, in microseconds.
const MAX_LEAD: u64 = 100 * 365 * 86_400 * 1_000_000;

#[derive(Debug)]
pub(super) struct Rules {
    max_silence: Duration,
    started: Instant,
    /// The time of day at the start, in microseconds.
    clock: u64,
    /// The newest fence or ticket.
    last_number: u64,
    /// Until when the holders of an earlier store may still have a lease.
    recovers_at: Option<Instant>,
}

/// Where a new claim on a lock goes.
pub(super) enum Place {
    Queue { ticket: u64 },
    Hold { fence: u64 },
}

impl Rules {
    pub(super) fn new(&Config { max_silence, is_first, clock, .. }: &Config, now: Instant) -> Self {
        let recovers_at = (!is_first).then(|| after(now, max_silence));
        Self { max_silence, started: now, clock: micros(clock), last_number: 0, recovers_at }
    }

    pub(super) fn opened(&self, now: Instant) -> RegistryNotice {
        let uptime = now.saturating_duration_since(self.started);
        RegistryNotice::Opened { store: self.clock, uptime }
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.recovers_at
    }

    pub(super) fn has_just_recovered(&mut self, now: Instant) -> bool {
        self.recovers_at.take_if(|at| now >= *at).is_some()
    }

    /// For how much longer an earlier holder of this lock may still think that it has it.
    pub(super) fn recovery(&self, name: &Name, now: Instant) -> Option<Duration> {
        let until = self.recovers_at.filter(|&at| now < at && !name.is_recovered)?;
        Some(until - now)
    }

    pub(super) fn admit(
        &self,
        name: &Name,
        standing: Standing,
        silence: Duration,
        now: Instant,
    ) -> Result<(), Refusal> {
        match standing {
            _ if silence > self.max_silence => Err(Refusal::SilenceTooLong(self.max_silence)),
            Standing::Holding(_) if self.recovery(name, now).is_none() => Err(Refusal::NotHeld),
            _ => Ok(()),
        }
    }

    /// For a claim that has been [admitted](Self::admit).
    pub(super) fn place(&mut self, name: &mut Name, standing: Standing, now: Instant) -> Place {
        if let Standing::Holding(number) | Standing::Waiting(number) = standing {
            self.note_number(number, now);
        }
        let is_free =
            name.holder.is_none() && name.queue.is_empty() && self.recovery(name, now).is_none();
        match standing {
            Standing::Holding(fence) => {
                name.is_recovered = true;
                Place::Hold { fence }
            }
            _ if is_free => Place::Hold { fence: self.next_number(now) },
            Standing::Waiting(ticket) => Place::Queue { ticket },
            Standing::New => Place::Queue { ticket: self.next_number(now) },
        }
    }

    /// For one of the name's waiters.
    pub(super) fn obstacle(&self, name: &Name, now: Instant) -> Obstacle {
        Obstacle {
            holder: name.holder.map(|version| name.listing.get(version).process.clone()),
            waiters: name.queue.len() - 1,
            recovery: self.recovery(name, now),
        }
    }

    pub(super) fn note_number(&mut self, told: u64, now: Instant) {
        self.last_number = self.last_number.max(told.min(self.time(now) + MAX_LEAD));
    }

    fn next_number(&mut self, now: Instant) -> u64 {
        self.last_number = self.time(now).max(self.last_number + 1);
        self.last_number
    }

    /// The time of day, which is all that a store without a disk shares with the one before it.
    fn time(&self, now: Instant) -> u64 {
        self.clock + micros(now.saturating_duration_since(self.started))
    }
}

impl Name {
    pub(super) fn hand_to(&mut self, holder: Entry) -> State {
        State::Holding(*self.holder.insert(self.listing.add(holder)))
    }
}

impl Table {
    /// Takes the first waiter off the queue of a lock that is free. Gives what is left to do.
    pub(super) fn grant(
        &mut self,
        key: Arc<str>,
        connections: &mut Connections,
        now: Instant,
    ) -> Option<Work> {
        let name = self.names.get_mut(&key)?;
        if name.holder.is_some() || self.locks.recovery(name, now).is_some() {
            return None;
        }
        let &(_, id) = name.queue.first()?;
        let session = self.sessions.get_mut(&id.session).expect("it has a claim");
        // One that is away could not be told, and would keep the lock for its whole silence time.
        let is_told = session.claims[&id.claim].attempt == session.attempt;
        let Some(link) = session.link.filter(|_| is_told) else {
            self.end_claim(id);
            return Some(Work::Grant(key));
        };
        name.queue.pop_first();
        let State::Waiting { value, .. } = &session.claims[&id.claim].state else {
            unreachable!("only a waiter is in a queue");
        };
        let fence = self.locks.next_number(now);
        let state = name.hand_to(session.entry(id, value.to_string(), Some(fence)));
        session.claims.entry(id.claim).and_modify(|record| record.state = state);
        self.counts.waiters -= 1;
        self.counts.holders += 1;
        let notice = encode(&RegistryNotice::About(id.claim, Answer::Granted(fence)));
        connections.send(link.id, Outgoing::Field(&[], notice.into()));
        self.follow_change(&key);
        None
    }
}

fn micros(time: Duration) -> u64 {
    // Room is left for the sums above.
    time.as_micros().min(1 << 60) as u64
}
