//! Carries out the calls to the relay.

use bytes::Bytes;

use super::execute::Execution;
use super::{MAX_UNREAD_NOTICES, Store};
use crate::connection::CloseReason;
use crate::connection::outgoing::Outgoing;
use crate::job::message::MAX_NODES;
use crate::memory::budget::{PER_ENTRY, PER_KEY};
use crate::memory::ledger::Charge;
use crate::relay::channels::ITEM_COST;
use crate::relay::message::{RelayCall, RelayNotice, Role, Target};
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
        call: RelayCall<'_>,
        ex: &mut Execution<'_>,
    ) -> Result<(), CloseReason> {
        let (id, room) = (ex.id, self.room());
        match (call, self.relay.client(id)) {
            (RelayCall::Open(job, role), None) if job.len() <= MAX_TEXT_LEN => {
                room.fit(ITEM_COST + job.len(), 0).map_err(|_: Refusal| CloseReason::NoRoom)?;
                ex.budget.spend(self.relay.room_count() * PER_ENTRY);
                self.relay.open(id, job, role);
                if role == Role::Lead {
                    self.processes.begin();
                }
                self.pass_on(&RelayNotice::Opened, vec![id], MAX_UNREAD_NOTICES)?;
            }
            (RelayCall::Send(target, data), Some((job, number))) => {
                let addressees = self.relay.addressees(&job, target);
                ex.budget.spend(addressees.len() * PER_KEY);
                // Every node may answer one client at the same moment.
                let most = if target == Target::Nodes { MAX_UNREAD_NOTICES } else { 2 * MAX_NODES };
                // Whoever has asked has a deadline, and names the nodes whose answers are lost.
                _ = self.pass_on(&RelayNotice::Message(number, data.into()), addressees, most);
            }
            (RelayCall::Post(posted), Some((job, _))) if posted.is_valid() => {
                ex.budget.spend(posted.nodes.len() * PER_KEY);
                self.relay.post(id, &job, posted, |cost, old| room.fit(cost, old).is_ok());
            }
            (RelayCall::ClientProcesses, Some(_)) => {
                let processes = self.processes.from(self.connections[id].peer.ip());
                ex.budget.spend(processes.len() * PER_ENTRY);
                let now = ex.now.saturating_duration_since(self.started);
                self.pass_on(
                    &RelayNotice::ClientProcesses(now, processes),
                    vec![id],
                    MAX_UNREAD_NOTICES,
                )?;
            }
            _ => return Err(ProtocolViolation::JobMessage.into()),
        }
        Ok(())
    }

    /// Closes each addressee that has `most_unread` messages unread.
    fn pass_on(
        &mut self,
        event: &RelayNotice,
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
