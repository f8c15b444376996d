//! Groups: forming them, and telling the members when one fails.
//!
//! A failed group is forgotten at once, and its name is free as soon as any member has left.

mod attendance_cache;
mod collective;
mod forming;
mod group;
mod result;
mod round;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hashbrown::HashMap;
use slab::Slab;

use self::attendance_cache::Purpose;
use self::forming::WantedRank;
use self::group::{Formed, GroupEntry, Phase};
use super::message::{
    Assignment, Failure, GroupCall, GroupNotice, Join, MAX_CARD_LEN, MAX_GROUP_SIZE, MAX_RESULT_LEN,
};
use crate::connection::Connections;
use crate::connection::outgoing::{Outgoing, Rope};
use crate::kv::keyspace::Room;
use crate::memory::budget::{Budget, PER_KEY};
use crate::memory::ledger::{Charge, Ledger};
use crate::status;
use crate::wire::ConnectionId;
use crate::wire::ProtocolViolation;
use crate::wire::{Departure, MAX_TEXT_LEN, Process, encode};

const MEMBER_COST: usize = 256;
const MIN_WINDOW: usize = 4 << 10;

#[derive(Debug)]
pub(crate) struct GroupTable {
    groups: Slab<GroupEntry>,
    by_name: HashMap<Arc<str>, usize>,
    members: HashMap<ConnectionId, Box<MemberEntry>>,
    /// When the monitor of each group that is a job's round gives up on a member.
    timers: BTreeSet<(Instant, usize)>,
    ledger: Ledger,
}

#[derive(Debug)]
struct MemberEntry {
    /// `None` once the group has failed. The member may still be fetching an earlier result.
    group: Option<usize>,
    wanted: WantedRank,
    card: Bytes,
    process: Process,
    hosts_store: bool,
    is_remote: bool,
    window: usize,
    /// The parts of its next contribution that have come so far.
    upload: Option<(Vec<u8>, Charge)>,
    /// The part of a result that it has yet to ask for.
    unsent: Option<Rope>,
    _charge: Charge,
}

/// What the rest of the store knows about a call.
pub(crate) struct Caller<'a> {
    pub(crate) id: ConnectionId,
    pub(crate) is_remote: bool,
    /// The request, if it has an allocation to itself.
    pub(crate) source: Option<&'a Bytes>,
    pub(crate) room: Room,
    pub(crate) max_contribution: usize,
    pub(crate) budget: &'a mut Budget,
    pub(crate) now: Instant,
    pub(crate) new_token: &'a mut dyn FnMut() -> [u64; 2],
}

impl GroupTable {
    pub(crate) fn new(ledger: Ledger) -> Self {
        let (groups, by_name, members, timers) = Default::default();
        Self { groups, by_name, members, timers, ledger }
    }

    #[inline]
    pub(crate) fn cost(&self) -> usize {
        self.ledger.total()
    }

    pub(crate) fn len(&self) -> usize {
        self.groups.len()
    }

    /// The number of slots that [`describe`](Self::describe) may find a group in.
    pub(crate) fn slots(&self) -> usize {
        self.groups.capacity()
    }

    pub(crate) fn describe(
        &self,
        slot: usize,
        budget: &mut Budget,
        now: Instant,
    ) -> Option<status::Group> {
        // A job's round is shown as that, unless its members are in a collective.
        let is_idle_round = |group: &GroupEntry| {
            matches!(&group.phase, Phase::Formed(Formed { monitor: Some(_), pending: None, .. }))
        };
        Some(self.groups.get(slot).filter(|group| !is_idle_round(group))?.describe(budget, now))
    }

    pub(crate) fn call(
        &mut self,
        caller: &mut Caller<'_>,
        call: GroupCall<'_>,
        connections: &mut Connections,
    ) -> Result<(), ProtocolViolation> {
        let id = caller.id;
        match (call, self.members.get(&id).and_then(|member| member.group)) {
            (GroupCall::Join(join), _) => {
                if !is_valid(&join) || self.members.contains_key(&id) {
                    return Err(ProtocolViolation::GroupMessage);
                }
                if let Err(failure) = self.join(caller, join, connections) {
                    post(connections, id, &GroupNotice::Failed(failure));
                }
            }
            (GroupCall::More, _) => self.send_more(id, connections)?,
            (GroupCall::Leave, _) => {
                self.depart(id, Departure::Left, connections, caller.budget);
                post(connections, id, &GroupNotice::Left);
            }
            (GroupCall::Abort(reason), _) if reason.len() > MAX_TEXT_LEN => {
                return Err(ProtocolViolation::GroupMessage);
            }
            (GroupCall::Abort(reason), _) => {
                self.depart(id, Departure::Aborted(reason.into()), connections, caller.budget);
            }
            // The group has failed, and the caller is about to read that.
            (_, None) => {}
            (GroupCall::Part(part), Some(group)) => match self.add_part(caller, part)? {
                Ok(()) => post(connections, id, &GroupNotice::PartReceived),
                Err(failure) => self.fail(group, failure, connections, caller.budget),
            },
            (GroupCall::Contribute(collective, value), Some(group)) => {
                if let Err(failure) =
                    self.contribute(caller, group, (collective, value), connections)?
                {
                    self.fail(group, failure, connections, caller.budget);
                }
            }
            (GroupCall::AskAttendance, Some(group)) => {
                let attendance =
                    self.groups[group].encoded_attendance(Purpose::Progress, &self.ledger, caller);
                connections.send(id, Outgoing::Field(GroupNotice::BEFORE_ATTENDANCE, attendance));
            }
            (GroupCall::GiveUp, Some(group)) => self.give_up(caller, group, connections),
            (GroupCall::Round(call), Some(group)) => {
                self.call_round(caller, group, call, connections)?
            }
        }
        Ok(())
    }

    pub(crate) fn depart(
        &mut self,
        connection: ConnectionId,
        how: Departure,
        connections: &mut Connections,
        budget: &mut Budget,
    ) {
        let Some(member) = self.members.remove(&connection) else { return };
        let Some(id) = member.group else { return };
        let remaining = match (&mut self.groups[id].phase, member.wanted) {
            (Phase::Formed(formed), WantedRank::Rank(rank)) => {
                formed.slots[rank] = None;
                formed.present -= 1;
                let is_harmless = matches!(how, Departure::Left)
                    && formed.pending.is_none()
                    && formed.monitor.is_none();
                let failure = Failure::Departed { rank, process: member.process, how };
                if !is_harmless {
                    return self.fail(id, failure, connections, budget);
                }
                formed.departure.get_or_insert(failure);
                let present = formed.present;
                self.free_name(id);
                present
            }
            (Phase::Forming(forming), wanted) => {
                forming.leave(wanted);
                forming.len()
            }
            (Phase::Formed(_), WantedRank::Any(_)) => {
                unreachable!("forming gives every member a rank")
            }
        };
        if remaining == 0 {
            self.remove(id);
        }
    }

    fn join(
        &mut self,
        caller: &mut Caller<'_>,
        join: Join<'_>,
        connections: &mut Connections,
    ) -> Result<(), Failure> {
        let Join { group: name, size, rank, card, process, hosts_store, window, .. } = join;
        let cost = MEMBER_COST + name.len() + process.host.len() + card.len();
        caller.room.fit(cost, 0).map_err(|_| Failure::TooMuchData)?;
        let id = *self.by_name.entry(name.into()).or_insert_with_key(|name| {
            self.groups.insert(GroupEntry::new(Arc::clone(name), size, caller.now))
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
        let Phase::Forming(forming) = &mut group.phase else { return Err(Failure::Full { size }) };

        let member = MemberEntry {
            group: Some(id),
            wanted: forming.enter(caller.id, rank),
            card: Bytes::copy_from_slice(card),
            process,
            hosts_store,
            is_remote: caller.is_remote,
            window: window.max(MIN_WINDOW),
            upload: None,
            unsent: None,
            _charge: self.ledger.charge(cost),
        };
        self.members.insert(caller.id, Box::new(member));
        group.attendance_cache.note_arrival();
        if forming.len() == size {
            let slots = forming.members_by_rank();
            self.form(caller, id, &slots, connections);
        }
        Ok(())
    }

    fn form(
        &mut self,
        caller: &mut Caller<'_>,
        id: usize,
        slots: &[ConnectionId],
        connections: &mut Connections,
    ) {
        let token = (caller.new_token)();
        let mut assignment = Assignment { rank: 0, token, spans_hosts: false, store_host: None };
        let mut cards = Vec::with_capacity(slots.len());
        for (rank, connection) in slots.iter().enumerate() {
            let Some(member) = self.members.get_mut(connection) else { continue };
            member.wanted = WantedRank::Rank(rank);
            cards.push(result::count(std::mem::take(&mut member.card), &self.ledger).0);
            assignment.spans_hosts |= member.is_remote;
            if member.hosts_store {
                assignment.store_host = Some((rank, member.process.clone()));
            }
        }
        if cards.iter().map(Bytes::len).sum::<usize>() > MAX_RESULT_LEN {
            return self.fail(id, Failure::TooMuchData, connections, caller.budget);
        }
        for (rank, &connection) in slots.iter().enumerate() {
            post(
                connections,
                connection,
                &GroupNotice::Formed(Assignment { rank, ..assignment.clone() }),
            );
        }
        let (present, slots) = (slots.len(), slots.iter().copied().map(Some).collect());
        let group = &mut self.groups[id];
        group.span.in_scope(|| tracing::debug!("the group has formed"));
        group.phase = Phase::Formed(Formed {
            slots,
            present,
            pending: None,
            departure: None,
            formed_at: caller.now,
            monitor: None,
        });
        self.publish(caller, id, &cards, false, connections);
    }

    fn give_up(&mut self, caller: &mut Caller<'_>, id: usize, connections: &mut Connections) {
        let (group, member) = (&mut self.groups[id], &self.members[&caller.id]);
        let is_waiting = match (&group.phase, member.wanted) {
            // The others may be more patient, unless the store is about to go with this member.
            (Phase::Forming(_), _) if !member.hosts_store => {
                let attendance = group.encoded_attendance(Purpose::Timeout, &self.ledger, caller);
                self.depart(caller.id, Departure::Left, connections, caller.budget);
                return connections
                    .send(caller.id, Outgoing::Field(GroupNotice::BEFORE_TIMED_OUT, attendance));
            }
            (Phase::Forming(_), _) => true,
            (Phase::Formed(Formed { pending: Some(pending), .. }), WantedRank::Rank(rank)) => {
                pending.arrived.contains(&rank)
            }
            (Phase::Formed(_), _) => false,
        };
        // Otherwise what it was waiting for is already on its way.
        if is_waiting || member.upload.is_some() {
            let failure = Failure::TimedOut(group.attendance_at_timeout());
            self.fail(id, failure, connections, caller.budget);
        }
    }

    fn fail(
        &mut self,
        id: usize,
        failure: Failure,
        connections: &mut Connections,
        budget: &mut Budget,
    ) {
        let group = self.remove(id);
        let members = group.connections();
        if !members.is_empty() {
            group.span.in_scope(|| tracing::debug!(%failure, "the group has ended"));
        }
        budget.spend(members.len() * PER_KEY);
        let message = self.ledger.share(encode(&GroupNotice::Failed(failure)));
        for connection in members {
            self.members.entry(connection).and_modify(|m| (m.group, m.upload) = (None, None));
            connections.send(connection, Outgoing::Field(&[], message.clone()));
        }
    }

    fn remove(&mut self, id: usize) -> GroupEntry {
        self.free_name(id);
        self.groups[id].next_timeout().map(|at| self.timers.remove(&(at, id)));
        self.groups.remove(id)
    }

    fn free_name(&mut self, id: usize) {
        let name = &self.groups[id].name;
        if self.by_name.get(name) == Some(&id) {
            self.by_name.remove(name);
        }
    }
}

fn post(connections: &mut Connections, id: ConnectionId, event: &GroupNotice) {
    connections.send(id, Outgoing::Field(&[], encode(event).into()));
}

fn is_valid(join: &Join<'_>) -> bool {
    (1..=MAX_GROUP_SIZE).contains(&join.size)
        && join.rank.is_none_or(|rank| rank < join.size)
        && join.group.len().max(join.process.host.len()) <= MAX_TEXT_LEN
        && join.card.len() <= MAX_CARD_LEN
}
