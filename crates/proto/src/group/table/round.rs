//! Runs the [`Monitor`] of a group that is a job's round.

use std::time::Instant;

use super::forming::WantedRank;
use super::group::Phase;
use super::{Caller, GroupTable, post};
use crate::connection::Connections;
use crate::group::message::{Failure, GroupNotice};
use crate::job::message::RoundCall;
use crate::job::{Monitor, MonitorAction};
use crate::memory::budget::{Budget, PER_KEY};
use crate::wire::{Departure, ProtocolViolation};

/// What the monitor keeps for each member.
const MEMBER_COST: usize = size_of::<Option<Instant>>();

impl GroupTable {
    #[inline]
    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Ends the first round in which a member has been silent for too long, if there is one.
    pub(crate) fn handle_timeout(&mut self, connections: &mut Connections, now: Instant) {
        let Some(&(_, id)) = self.timers.first() else { return };
        let group = &self.groups[id];
        if let Some(rank) = group.monitor().and_then(|monitor| monitor.silent_member(now))
            && let Some(connection) = group.holder_of(rank)
        {
            let process = self.members[&connection].process.clone();
            let failure = Failure::Departed { rank, process, how: Departure::Silent };
            self.fail(id, failure, connections, &mut { Budget::FULL });
        }
    }

    pub(super) fn call_round(
        &mut self,
        caller: &mut Caller<'_>,
        id: usize,
        call: RoundCall,
        connections: &mut Connections,
    ) -> Result<(), ProtocolViolation> {
        let (size, wanted) = (self.groups[id].size, self.members[&caller.id].wanted);
        let (Phase::Formed(formed), WantedRank::Rank(rank)) = (&mut self.groups[id].phase, wanted)
        else {
            return Err(ProtocolViolation::GroupMessage);
        };
        if let Some(departure) = formed.departure.take() {
            self.fail(id, departure, connections, caller.budget);
            return Ok(());
        }
        let (monitor, _) = &mut **formed.monitor.get_or_insert_with(|| {
            Box::new((Monitor::new(size, formed.formed_at), self.ledger.charge(size * MEMBER_COST)))
        });
        let timeout = monitor.next_timeout();
        let action = monitor.handle_input(rank, call, caller.now)?;
        if monitor.next_timeout() != timeout {
            timeout.map(|at| self.timers.remove(&(at, id)));
            self.timers.extend(monitor.next_timeout().map(|at| (at, id)));
        }
        match action {
            Some(MonitorAction::Notify(notices)) => {
                caller.budget.spend(size * PER_KEY);
                for (&member, notice) in formed.slots.iter().flatten().zip(notices) {
                    post(connections, member, &GroupNotice::Round(notice));
                }
            }
            Some(MonitorAction::End(ending)) => {
                self.fail(id, Failure::Ended(ending), connections, caller.budget);
            }
            None => {}
        }
        Ok(())
    }
}
