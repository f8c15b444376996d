//! A node's part in a round that has formed: its heartbeats, its lease, and what it knows of the end.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::job::Lease;
use crate::job::message::{Ending, RoundCall, RoundNotice, Success};
use crate::wire::{Departure, Process, ProtocolViolation};

/// How a node has learnt that its round is over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RoundBreak {
    /// The round's store has said so.
    Told(Ending),
    /// The connection to that store is lost.
    LeadLost(Departure),
    /// The node has given up that connection itself.
    Own(Ending),
}

#[derive(Debug)]
pub(super) struct Membership {
    lead: Process,
    /// This node's rank and process.
    own: (usize, Process),
    silence: Duration,
    pub(super) formed_at: Instant,
    /// Until the first renewal, no worker may run on it.
    pub(super) lease: Lease,
    pub(super) is_granted: bool,
    /// What the coordinator has made of it since.
    pub(super) extended: Option<Lease>,
    /// Set once the workers are being stopped for lack of a renewal. None is taken after that.
    pub(super) has_lapsed: bool,
    /// When the heartbeat was sent that has no answer yet.
    heartbeat_sent: Option<Instant>,
    /// By when every member's lease ends, if the store has granted none since the last that came.
    granted_until: Instant,
    /// The same, whatever it has granted.
    pub(super) leases_end: Instant,
    pub(super) success: Success,
    have_all_finished: bool,
    /// How an operator wants the round to end. That holds even if the lead never answers.
    pub(super) ordered: Option<Ending>,
    pub(super) has_ended: bool,
    pub(super) calls: VecDeque<RoundCall>,
}

impl Membership {
    pub(super) fn new(
        lead: Process,
        own: (usize, Process),
        silence: Duration,
        now: Instant,
    ) -> Self {
        let lease = Lease::starting(now, silence);
        Self {
            lead,
            own,
            silence,
            formed_at: now,
            lease,
            is_granted: false,
            extended: None,
            has_lapsed: false,
            heartbeat_sent: Some(now),
            granted_until: now,
            leases_end: lease.end(),
            success: Success::No,
            have_all_finished: false,
            ordered: None,
            has_ended: false,
            calls: [RoundCall::Heartbeat(silence)].into(),
        }
    }

    pub(super) fn propose(&mut self, ending: Ending) {
        if ending == Ending::Finished {
            self.success = Success::Possible;
        }
        // One of a kind is enough, which bounds the queue for a store that does not read.
        let call = RoundCall::End(ending);
        if !self.calls.contains(&call) {
            self.calls.push_back(call);
        }
    }

    /// Gives whether the lease has been renewed.
    pub(super) fn handle_input(
        &mut self,
        notice: RoundNotice,
        now: Instant,
    ) -> Result<bool, ProtocolViolation> {
        match (notice, self.heartbeat_sent) {
            (RoundNotice::Renewed { held, left }, Some(sent)) => {
                self.has_lapsed |= now >= self.lease.stop_at();
                self.heartbeat_sent = None;
                self.leases_end = Lease::starting(now, self.silence).end();
                self.granted_until = now + left.min(self.leases_end - now);
                if !self.has_lapsed {
                    // An answer that has been long on its way may leave less than the last one did.
                    let lease = self.lease.replaced(sent + held.min(now - sent), left);
                    if !self.is_granted || lease.end() > self.lease.end() {
                        self.lease = lease;
                    }
                    self.is_granted = true;
                }
                Ok(!self.has_lapsed)
            }
            (RoundNotice::AllFinished, _)
                if self.success == Success::Possible && !self.have_all_finished =>
            {
                self.have_all_finished = true;
                self.calls.push_back(RoundCall::Acknowledge);
                Ok(false)
            }
            _ => Err(ProtocolViolation::JobMessage),
        }
    }

    pub(super) fn next_timeout(&self) -> Instant {
        match (self.has_lapsed, self.heartbeat_sent) {
            (true, _) => self.lease.end(),
            (false, Some(_)) => self.lease.stop_at(),
            (false, None) => self.lease.renew_at(),
        }
    }

    /// Gives whether the store has been silent for too long.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        self.has_lapsed |= now >= self.lease.stop_at();
        if !self.has_lapsed && self.heartbeat_sent.is_none() && now >= self.lease.renew_at() {
            self.heartbeat_sent = Some(now);
            self.calls.push_back(RoundCall::Heartbeat(self.silence));
        }
        now >= self.lease.end()
    }

    /// Gives the ending that this node reports.
    pub(super) fn end(&mut self, cause: RoundBreak, now: Instant) -> Ending {
        self.has_ended = true;
        self.calls.clear();
        if let RoundBreak::Told(ending) = &cause {
            self.leases_end = self.granted_until;
            match ending {
                Ending::Finished if self.have_all_finished => self.success = Success::Confirmed,
                _ if self.have_all_finished => {}
                _ => self.success = Success::No,
            }
        }
        let owes_heartbeat = self.heartbeat_sent.is_none() && now >= self.lease.stop_at();
        let (rank, process) = self.own.clone();
        match cause {
            // Having acknowledged that, it must never report anything else.
            _ if self.have_all_finished => Ending::Finished,
            // Whatever a node finds when it thaws is the result of its own silence.
            _ if owes_heartbeat || self.lease.is_long_over(now) => {
                Ending::Lost { rank, process, how: Departure::Silent }
            }
            RoundBreak::Told(Ending::Finished) => {
                Ending::Broken("the round's store has reported success out of turn".into())
            }
            RoundBreak::Told(ending) | RoundBreak::Own(ending) => ending,
            RoundBreak::LeadLost(how) => {
                let lost = Ending::Lost { rank: 0, process: self.lead.clone(), how };
                self.ordered.take().unwrap_or(lost)
            }
        }
    }
}
