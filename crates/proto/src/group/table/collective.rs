//! Runs the collectives of a group that has formed, and sends out their results.

use bytes::Bytes;
use rangemap::RangeSet;

use super::attendance_cache::AttendanceCache;
use super::forming::WantedRank;
use super::group::{PendingCollective, Phase};
use super::{Caller, GroupTable, post, result};
use crate::connection::Connections;
use crate::connection::outgoing::{Outgoing, Piece};
use crate::group::message::{Collective, Failure, GroupNotice, MAX_RESULT_LEN};
use crate::kv::keyspace::Incoming;
use crate::memory::budget::PER_KEY;
use crate::wire::ConnectionId;
use crate::wire::ProtocolViolation;

/// What a member's entry in a round costs beyond its value.
const ARRIVAL_COST: usize = 64;

impl GroupTable {
    /// Keeps a part of the caller's next contribution.
    pub(super) fn add_part(
        &mut self,
        caller: &Caller<'_>,
        part: &[u8],
    ) -> Result<Result<(), Failure>, ProtocolViolation> {
        let member = self.members.get_mut(&caller.id).ok_or(ProtocolViolation::GroupMessage)?;
        let (parts, charge) =
            member.upload.get_or_insert_with(|| (Vec::new(), self.ledger.charge(0)));
        let len = parts.len() + part.len();
        ProtocolViolation::check("contribution", len as u64, caller.max_contribution)?;
        if caller.room.fit(part.len(), 0).is_err() {
            return Ok(Err(Failure::TooMuchData));
        }
        if len > parts.capacity() {
            // Doubling would take twice the memory that is counted.
            parts.reserve_exact(part.len().max(parts.len() / 8));
        }
        parts.extend_from_slice(part);
        charge.add(part.len());
        Ok(Ok(()))
    }

    pub(super) fn contribute(
        &mut self,
        caller: &mut Caller<'_>,
        id: usize,
        (collective, value): (Collective, &[u8]),
        connections: &mut Connections,
    ) -> Result<Result<(), Failure>, ProtocolViolation> {
        let fits = match self.members[&caller.id].upload {
            Some(_) => self.add_part(caller, value)?.is_ok(),
            None => caller.room.fit(value.len(), 0).is_ok(),
        };
        let member = self.members.get_mut(&caller.id).ok_or(ProtocolViolation::GroupMessage)?;
        let group = &mut self.groups[id];
        let (Phase::Formed(formed), WantedRank::Rank(rank), None) =
            (&mut group.phase, member.wanted, &member.unsent)
        else {
            return Err(ProtocolViolation::GroupMessage);
        };
        if let Some(departure) = formed.departure.take() {
            return Ok(Err(departure));
        }
        let pending = formed.pending.get_or_insert_with(|| {
            (group.since, group.attendance_cache) = (caller.now, AttendanceCache::default());
            let (opened_by, charge) = ((rank, collective), self.ledger.charge(0));
            PendingCollective {
                opened_by,
                arrived: RangeSet::new(),
                values: Vec::new(),
                len: 0,
                charge,
            }
        });
        if pending.arrived.contains(&rank) {
            return Err(ProtocolViolation::GroupMessage);
        }
        if pending.opened_by.1 != collective {
            return Ok(Err(Failure::Mismatch([pending.opened_by, (rank, collective)])));
        }

        let value = match member.upload.take() {
            Some((parts, _)) => parts.into_boxed_slice().into(),
            None => Incoming { bytes: value, request: caller.source }.to_bytes(),
        };
        pending.len += value.len();
        if !fits || pending.len > MAX_RESULT_LEN {
            return Ok(Err(Failure::TooMuchData));
        }
        let (value, uncounted) = result::count(value, &self.ledger);
        pending.charge.add(ARRIVAL_COST + uncounted);
        pending.arrived.insert(rank..rank + 1);
        pending.values.push((rank, value));
        group.attendance_cache.note_arrival();

        if let Some(pending) = formed.pending.take_if(|pending| pending.values.len() == group.size)
        {
            let mut values = vec![Bytes::new(); group.size];
            pending.values.into_iter().for_each(|(rank, value)| values[rank] = value);
            self.publish(caller, id, &values, collective == Collective::Ring, connections);
        }
        Ok(Ok(()))
    }

    /// Sends each member its result. In a ring, a member dials only the next and gets only its value.
    pub(super) fn publish(
        &mut self,
        caller: &mut Caller<'_>,
        id: usize,
        values: &[Bytes],
        is_ring: bool,
        connections: &mut Connections,
    ) {
        let group = &mut self.groups[id];
        (group.since, group.attendance_cache) = (caller.now, AttendanceCache::default());
        caller.budget.spend(values.len() * PER_KEY);
        let everything = (!is_ring).then(|| result::gather(values, &self.ledger));
        for (rank, connection) in group.connections().into_iter().enumerate() {
            let of_next = || result::only((rank + 1) % values.len(), values, &self.ledger);
            let result = everything.clone().unwrap_or_else(of_next);
            self.members.entry(connection).and_modify(|member| member.unsent = Some(result));
            _ = self.send_more(connection, connections);
        }
    }

    /// A result goes in pieces that the member's kernel can take without its help. Otherwise the
    /// full buffer of a member that is merely busy would trip the timeout that detects dead hosts.
    pub(super) fn send_more(
        &mut self,
        id: ConnectionId,
        connections: &mut Connections,
    ) -> Result<(), ProtocolViolation> {
        let member = self.members.get_mut(&id).ok_or(ProtocolViolation::GroupMessage)?;
        let mut piece = member.unsent.take().ok_or(ProtocolViolation::GroupMessage)?;
        if piece.len() > member.window {
            piece = member.unsent.insert(piece).split_to(member.window);
        }
        post(connections, id, &GroupNotice::Piece { is_last: member.unsent.is_none() });
        connections.send(id, Outgoing::Piece(Piece::new(piece)));
        Ok(())
    }
}
