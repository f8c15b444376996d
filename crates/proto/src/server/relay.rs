//! Carries out the calls to the relay.

use bytes::Bytes;

use super::execute::Execution;
use super::{MAX_UNREAD_EVENTS, Store};
use crate::connection::CloseReason;
use crate::connection::outgoing::Outgoing;
use crate::job::message::MAX_NODES;
use crate::memory::budget::{PER_ENTRY, PER_KEY};
use crate::memory::ledger::Charge;
use crate::relay::message::{Call, Event, Role, Target};
use crate::relay::rooms::ITEM_COST;
use crate::wire::{ConnectionId, MAX_TEXT_LEN, ProtocolViolation, Refusal, encode};

/// A message that counts against the room for shared replies until its last addressee has it.
struct Charged(Vec<u8>, #[expect(dead_code, reason = "kept for its drop")] Charge);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Store {
    pub(super) fn relay_call(
        &mut self,
        call: Call<'_>,
        ex: &mut Execution<'_>,
    ) -> Result<(), CloseReason> {
        let (id, room) = (ex.id, self.room());
        match (call, self.relay.client(id)) {
            (Call::Open(job, role), None) if job.len() <= MAX_TEXT_LEN => {
                room.fit(ITEM_COST + job.len(), 0).map_err(|_: Refusal| CloseReason::NoRoom)?;
                ex.budget.spend(self.relay.room_count() * PER_ENTRY);
                self.relay.open(id, job, role);
                if role == Role::Lead {
                    self.visits.begin();
                }
                self.pass_on(&Event::Opened, vec![id], MAX_UNREAD_EVENTS)?;
            }
            (Call::Send(target, data), Some((job, number))) => {
                let addressees = self.relay.addressees(&job, target);
                ex.budget.spend(addressees.len() * PER_KEY);
                // Every node may answer one client at the same moment.
                let most = if target == Target::Nodes { MAX_UNREAD_EVENTS } else { 2 * MAX_NODES };
                // Whoever has asked has a deadline, and names the nodes whose answers are lost.
                _ = self.pass_on(&Event::Message(number, data.into()), addressees, most);
            }
            (Call::Post(board), Some((job, _))) if board.is_valid() => {
                ex.budget.spend(board.nodes.len() * PER_KEY);
                self.relay.post(id, &job, board, |cost, old| room.fit(cost, old).is_ok());
            }
            (Call::Visits, Some(_)) => {
                let visits = self.visits.from(self.connections[id].peer.ip());
                ex.budget.spend(visits.len() * PER_ENTRY);
                let now = ex.now.saturating_duration_since(self.started);
                self.pass_on(&Event::Visits(now, visits), vec![id], MAX_UNREAD_EVENTS)?;
            }
            _ => return Err(ProtocolViolation::JobMessage.into()),
        }
        Ok(())
    }

    /// Closes each addressee that has `most_unread` messages unread.
    fn pass_on(
        &mut self,
        event: &Event,
        addressees: Vec<ConnectionId>,
        most_unread: usize,
    ) -> Result<(), CloseReason> {
        let bytes = encode(event);
        let cost = bytes.len() + ITEM_COST * addressees.len();
        if cost > self.room_for_shared_reply() {
            return Err(CloseReason::NoRoom);
        }
        let bytes = Bytes::from_owner(Charged(bytes, self.shared_replies.charge(cost)));
        for id in addressees {
            match self.connections[id].outgoing.len() < most_unread {
                true => self.connections.send(id, Outgoing::Field(&[], bytes.clone())),
                false => self.connections.close_soon(id, CloseReason::NotReading),
            }
        }
        Ok(())
    }
}
