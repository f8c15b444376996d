//! The store's side of a round: it renews the lease while every member is in touch, and settles
//! whether the round has succeeded.
//!
//! Heartbeats are answered together, when the last has come. So no member's lease outlasts another's
//! silence, and each member can tell the coordinator by when all leases have ended.

use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::Lease;
use super::message::{Ending, RoundCall, RoundNotice};
use crate::wire::ProtocolViolation;

/// Watches one round that has formed.
#[derive(Debug)]
pub struct Monitor {
    /// When the last renewal was sent, or else when the round formed.
    answered_at: Instant,
    /// `None` until the first heartbeat has given the silence time.
    lease: Option<(Lease, Duration)>,
    /// By rank, when the heartbeat came that waits for its answer.
    heartbeats: Vec<Option<Instant>>,
    heartbeat_count: usize,
    finished: RangeSet<usize>,
    acknowledged: RangeSet<usize>,
}

/// What a [`Monitor`] needs of its store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MonitorAction {
    /// Send each member the notice at its rank.
    Notify(Vec<RoundNotice>),
    /// End the round.
    End(Ending),
}

impl Monitor {
    /// For a round of `size` members that formed at `formed_at`.
    pub fn new(size: usize, formed_at: Instant) -> Self {
        Self {
            answered_at: formed_at,
            lease: None,
            heartbeats: vec![None; size],
            heartbeat_count: 0,
            finished: RangeSet::new(),
            acknowledged: RangeSet::new(),
        }
    }

    /// Takes a call from the member with `rank`.
    pub fn handle_input(
        &mut self,
        rank: usize,
        call: RoundCall,
        now: Instant,
    ) -> Result<Option<MonitorAction>, ProtocolViolation> {
        let (size, have_all_finished) = (self.heartbeats.len(), self.has_all(&self.finished));
        Ok(match call {
            RoundCall::Heartbeat(silence) if self.heartbeats[rank].is_none() => {
                self.take_heartbeat(rank, silence, now)
            }
            RoundCall::Acknowledge if have_all_finished => {
                self.acknowledged.insert(rank..rank + 1);
                self.has_all(&self.acknowledged).then_some(MonitorAction::End(Ending::Finished))
            }
            RoundCall::End(_) if have_all_finished => None,
            RoundCall::End(Ending::Finished) => {
                self.finished.insert(rank..rank + 1);
                let notify = || MonitorAction::Notify(vec![RoundNotice::AllFinished; size]);
                self.has_all(&self.finished).then(notify)
            }
            // Work that is done is not begun again just to take in more nodes.
            RoundCall::End(Ending::Grown) if !self.finished.is_empty() => None,
            RoundCall::End(ending) if ending.is_valid() => Some(MonitorAction::End(ending)),
            _ => return Err(ProtocolViolation::JobMessage),
        })
    }

    /// When to call [`silent_member`](Self::silent_member).
    pub fn next_timeout(&self) -> Option<Instant> {
        self.lease.map(|(lease, _)| lease.give_up_at())
    }

    /// The rank for whose silence the round is to end, if it is time for that.
    pub fn silent_member(&self, now: Instant) -> Option<usize> {
        self.next_timeout().filter(|&at| now >= at)?;
        self.heartbeats.iter().position(Option::is_none)
    }

    fn take_heartbeat(
        &mut self,
        rank: usize,
        silence: Duration,
        now: Instant,
    ) -> Option<MonitorAction> {
        let first = (Lease::starting(self.answered_at, silence), silence);
        let (lease, silence) = *self.lease.get_or_insert(first);
        if now >= lease.give_up_at() {
            return None;
        }
        self.heartbeats[rank] = Some(now);
        self.heartbeat_count += 1;
        if self.heartbeat_count < self.heartbeats.len() {
            return None;
        }
        // A heartbeat may have been on its way for any time, but was sent after the last answer.
        let lease = Lease::starting(std::mem::replace(&mut self.answered_at, now), silence);
        (self.lease, self.heartbeat_count) = (Some((lease, silence)), 0);
        let left = lease.end().saturating_duration_since(now);
        let arrivals = self.heartbeats.iter_mut().filter_map(Option::take);
        let renew = |arrival| RoundNotice::Renewed { held: now.duration_since(arrival), left };
        Some(MonitorAction::Notify(arrivals.map(renew).collect()))
    }

    fn has_all(&self, ranks: &RangeSet<usize>) -> bool {
        ranks.gaps(&(0..self.heartbeats.len())).next().is_none()
    }
}
