//! Groups: forming them, running their collectives, and telling the members when one fails.
//!
//! A failed group is forgotten at once, and its name is free as soon as any member has left.

mod group;
mod ledger;
mod lobby;

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hashbrown::HashMap;
use rangemap::RangeSet;
use slab::Slab;

use self::group::{Formed, Group, Phase, Round};
use self::ledger::{Charge, Ledger};
use self::lobby::{Lobby, Ticket};
use super::SessionId;
use crate::status;
use crate::wire::gathered::Gathered;
use crate::wire::group::*;
use crate::wire::request::Violation;

const MEMBER_COST: usize = 256;
const MIN_WINDOW: usize = 4 << 10;

#[derive(Debug, Default)]
pub(super) struct Groups {
    groups: Slab<Group>,
    by_name: HashMap<Arc<str>, usize>,
    members: HashMap<SessionId, Box<Member>>,
    ledger: Ledger,
    /// Messages for the caller to deliver, in order.
    pub(super) outbox: Vec<(SessionId, Bytes)>,
}

#[derive(Debug)]
struct Member {
    /// `None` once the group has failed. The member may still be fetching an earlier result.
    group: Option<usize>,
    ticket: Ticket,
    card: Bytes,
    process: Process,
    hosts_store: bool,
    is_remote: bool,
    window: usize,
    /// The part of a result that it has yet to ask for.
    unsent: Bytes,
    _charge: Charge,
}

/// What the rest of the state knows about a call.
pub(super) struct Caller {
    pub(super) session: SessionId,
    pub(super) ip: IpAddr,
    pub(super) room: usize,
    pub(super) now: Instant,
}

impl Groups {
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.ledger.total()
    }

    pub(super) fn len(&self) -> usize {
        self.groups.len()
    }

    pub(super) fn describe(&self, now: Instant) -> Vec<status::Group> {
        self.groups.iter().map(|(_, group)| group.describe(now)).collect()
    }

    pub(super) fn call(&mut self, caller: &Caller, call: Call) -> Result<(), Violation> {
        let session = caller.session;
        let group = self.members.get(&session).and_then(|member| member.group);
        match (call, group) {
            (Call::Join(join), _) => {
                if !is_valid(&join) || self.members.contains_key(&session) {
                    return Err(Violation::GroupCall);
                }
                if let Err(failure) = self.join(caller, join) {
                    self.post(session, &Event::Failed(failure));
                }
            }
            (Call::More, _) => self.send_more(session)?,
            (Call::Leave, _) => {
                self.depart(session, Departure::Left);
                self.post(session, &Event::Left);
            }
            (Call::Abort(reason), _) if reason.len() > MAX_TEXT_LEN => {
                return Err(Violation::GroupCall);
            }
            (Call::Abort(reason), _) => self.depart(session, Departure::Aborted(reason)),
            // News of the group's failure is on its way to the caller.
            (_, None) => {}
            (Call::Contribute(collective, value), Some(id)) => {
                if let Err(failure) = self.contribute(caller, id, collective, value)? {
                    self.fail(id, failure);
                }
            }
            (Call::RollCall, Some(id)) => {
                self.post(session, &Event::Attendance(self.groups[id].attendance()))
            }
            (Call::GiveUp, Some(id)) => self.give_up(session, id),
        }
        Ok(())
    }

    pub(super) fn depart(&mut self, session: SessionId, how: Departure) {
        let Some(member) = self.members.remove(&session) else { return };
        let Some(id) = member.group else { return };
        let remaining = match (&mut self.groups[id].phase, member.ticket) {
            (Phase::Formed(formed), Ticket::Rank(rank)) => {
                formed.seats[rank] = None;
                formed.seated -= 1;
                let is_harmless = matches!(how, Departure::Left) && formed.round.is_none();
                let failure = Failure::Departed { rank, process: member.process, how };
                if !is_harmless {
                    return self.fail(id, failure);
                }
                formed.departure.get_or_insert(failure);
                let seated = formed.seated;
                self.free_name(id);
                seated
            }
            (Phase::Forming(lobby), ticket) => {
                lobby.leave(ticket);
                lobby.len()
            }
            (Phase::Formed(_), Ticket::Any(_)) => unreachable!("forming gives every member a rank"),
        };
        if remaining == 0 {
            self.remove(id);
        }
    }

    fn join(&mut self, caller: &Caller, join: Join) -> Result<(), Failure> {
        let Join { group: name, size, rank, card, process, hosts_store, window, .. } = join;
        let cost = MEMBER_COST + name.len() + process.host.len() + card.len();
        if cost > caller.room {
            return Err(Failure::TooMuchData);
        }
        let id = *self.by_name.entry(name.into()).or_insert_with_key(|name| {
            let phase = Phase::Forming(Lobby::default());
            self.groups.insert(Group { name: Arc::clone(name), size, since: caller.now, phase })
        });
        let group = &mut self.groups[id];
        if group.size != size {
            return Err(Failure::WrongSize { claimed: size, size: group.size });
        }
        if let Some(rank) = rank
            && let Some(holder) = group.holder_of(rank)
        {
            return Err(Failure::DuplicateRank { rank, by: self.members[&holder].process.clone() });
        }
        let Phase::Forming(lobby) = &mut group.phase else { return Err(Failure::Full { size }) };

        let member = Member {
            group: Some(id),
            ticket: lobby.enter(caller.session, rank),
            card,
            process,
            hosts_store,
            is_remote: !caller.ip.is_loopback(),
            window: window.max(MIN_WINDOW),
            unsent: Bytes::new(),
            _charge: self.ledger.charge(cost),
        };
        self.members.insert(caller.session, Box::new(member));
        if lobby.len() == size {
            let sessions = lobby.seat();
            self.form(id, &sessions, caller.now);
        }
        Ok(())
    }

    fn form(&mut self, id: usize, sessions: &[SessionId], now: Instant) {
        // Each `RandomState` is a fresh secret key, so these cannot be guessed.
        let token = [0, 1].map(|half| RandomState::new().hash_one(half));
        let mut seat = Seat { rank: 0, token, spans_hosts: false, store_host: None };
        let mut cards = Vec::with_capacity(sessions.len());
        for (rank, session) in sessions.iter().enumerate() {
            let Some(member) = self.members.get_mut(session) else { continue };
            member.ticket = Ticket::Rank(rank);
            cards.push(std::mem::take(&mut member.card));
            seat.spans_hosts |= member.is_remote;
            if member.hosts_store {
                seat.store_host = Some((rank, member.process.clone()));
            }
        }
        if cards.iter().map(Bytes::len).sum::<usize>() > MAX_RESULT_LEN {
            return self.fail(id, Failure::TooMuchData);
        }
        for (rank, &session) in sessions.iter().enumerate() {
            self.post(session, &Event::Seated(Seat { rank, ..seat.clone() }));
        }
        let seats = sessions.iter().copied().map(Some).collect();
        let formed = Formed { seats, seated: sessions.len(), round: None, departure: None };
        self.groups[id].phase = Phase::Formed(formed);
        self.publish(id, &cards, now);
    }

    fn contribute(
        &mut self,
        caller: &Caller,
        id: usize,
        collective: Collective,
        value: Bytes,
    ) -> Result<Result<(), Failure>, Violation> {
        let (group, member) = (&mut self.groups[id], &self.members[&caller.session]);
        let (Phase::Formed(formed), Ticket::Rank(rank), true) =
            (&mut group.phase, member.ticket, member.unsent.is_empty())
        else {
            return Err(Violation::GroupCall);
        };
        if let Some(departure) = formed.departure.take() {
            return Ok(Err(departure));
        }
        let round = formed.round.get_or_insert_with(|| {
            group.since = caller.now;
            let (opened_by, charge) = ((rank, collective), self.ledger.charge(0));
            Round { opened_by, arrived: RangeSet::new(), values: Vec::new(), charge }
        });
        if round.arrived.contains(&rank) {
            return Err(Violation::GroupCall);
        }
        if round.opened_by.1 != collective {
            return Ok(Err(Failure::Mismatch([round.opened_by, (rank, collective)])));
        }
        if value.len() > caller.room || round.charge.add(value.len()) > MAX_RESULT_LEN {
            return Ok(Err(Failure::TooMuchData));
        }
        round.arrived.insert(rank..rank + 1);
        round.values.push((rank, value));

        if let Some(round) = formed.round.take_if(|round| round.values.len() == group.size) {
            let mut values = vec![Bytes::new(); group.size];
            round.values.into_iter().for_each(|(rank, value)| values[rank] = value);
            self.publish(id, &values, caller.now);
        }
        Ok(Ok(()))
    }

    fn give_up(&mut self, session: SessionId, id: usize) {
        let (group, member) = (&self.groups[id], &self.members[&session]);
        let failure = Failure::TimedOut(group.attendance());
        match (&group.phase, member.ticket) {
            // The others may be more patient, unless the store is about to go with this member.
            (Phase::Forming(_), _) if !member.hosts_store => {
                self.depart(session, Departure::Left);
                self.post(session, &Event::Failed(failure));
            }
            (Phase::Forming(_), _) => self.fail(id, failure),
            (Phase::Formed(Formed { round: Some(round), .. }), Ticket::Rank(rank))
                if round.arrived.contains(&rank) =>
            {
                self.fail(id, failure);
            }
            // What it was waiting for is already on its way.
            (Phase::Formed(_), _) => {}
        }
    }

    fn publish(&mut self, id: usize, values: &[Bytes], now: Instant) {
        let result = self.ledger.share(Gathered::encode(values));
        self.groups[id].since = now;
        for session in self.groups[id].sessions() {
            self.members.entry(session).and_modify(|member| member.unsent = result.clone());
            _ = self.send_more(session);
        }
    }

    /// A result goes in pieces that the member's kernel can take without its help. Otherwise the
    /// full buffer of a member that is merely busy would trip the timeout that detects dead hosts.
    fn send_more(&mut self, session: SessionId) -> Result<(), Violation> {
        let member = self.members.get_mut(&session).filter(|member| !member.unsent.is_empty());
        let member = member.ok_or(Violation::GroupCall)?;
        let is_last = member.unsent.len() <= member.window;
        let piece = if is_last {
            std::mem::take(&mut member.unsent)
        } else {
            member.unsent.split_to(member.window)
        };
        self.post(session, &Event::Piece { is_last });
        self.outbox.push((session, piece));
        Ok(())
    }

    fn fail(&mut self, id: usize, failure: Failure) {
        let group = self.remove(id);
        let (name, sessions) = (&*group.name, group.sessions());
        if !sessions.is_empty() {
            tracing::debug!(group = ?name, %failure, "a group has ended");
        }
        let news = encode(&Event::Failed(failure));
        for session in sessions {
            self.members.entry(session).and_modify(|member| member.group = None);
            self.outbox.push((session, news.clone()));
        }
    }

    fn remove(&mut self, id: usize) -> Group {
        self.free_name(id);
        self.groups.remove(id)
    }

    fn free_name(&mut self, id: usize) {
        let name = &self.groups[id].name;
        if self.by_name.get(name) == Some(&id) {
            self.by_name.remove(name);
        }
    }

    fn post(&mut self, session: SessionId, event: &Event) {
        self.outbox.push((session, encode(event)));
    }
}

fn is_valid(join: &Join) -> bool {
    (1..=MAX_GROUP_SIZE).contains(&join.size)
        && join.rank.is_none_or(|rank| rank < join.size)
        && join.group.len().max(join.process.host.len()) <= MAX_TEXT_LEN
        && join.card.len() <= MAX_CARD_LEN
}
