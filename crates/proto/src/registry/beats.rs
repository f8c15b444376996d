//! When a session sends its heartbeats on one connection, and when that has stalled.
//!
//! Heartbeats are all that an idle registration costs the store, and most of that is waking up and
//! replying. So the sessions of a store beat together, and one that only has entries is rarely answered.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::message::RegistryCall;
use super::mirror::Origin;
use crate::job::Lease;

/// Sessions beat at this many moments in each silence time.
const SLOTS_PER_SILENCE: u32 = 20;
/// Without a lock. It leaves over half of the silence time for a heartbeat to get through.
const SLOTS_PER_BEAT: u32 = 8;
/// The rare answer shows that the store still reads, and not only its kernel or a proxy.
const MAX_QUIET_BEATS: u32 = 5;
/// A connection that has answered nothing for this part of the silence time has stalled.
const STALLS_PER_SILENCE: u32 = 4;

#[derive(Debug)]
pub(super) struct Beats {
    silence: Duration,
    phase: Phase,
    last_heard: Instant,
    /// How many more may go unanswered.
    quiet_left: u32,
}

/// Each time is that at which the newest heartbeat was sent.
#[derive(Debug, Clone, Copy)]
enum Phase {
    Due,
    Awaited(Instant),
    Stalled(Instant),
    Done(Instant),
}

impl Beats {
    /// The first is due at once, and is answered.
    pub(super) fn new(silence: Duration, now: Instant) -> Self {
        Self { silence, phase: Phase::Due, last_heard: now, quiet_left: 0 }
    }

    pub(super) fn is_due(&self) -> bool {
        matches!(self.phase, Phase::Due)
    }

    pub(super) fn has_stalled(&self) -> bool {
        matches!(self.phase, Phase::Stalled(_))
    }

    /// The heartbeat that is due.
    pub(super) fn send(&mut self, needs_answer: bool, now: Instant) -> RegistryCall {
        if needs_answer || self.quiet_left == 0 {
            (self.phase, self.quiet_left) = (Phase::Awaited(now), MAX_QUIET_BEATS);
            return RegistryCall::Beat;
        }
        (self.phase, self.quiet_left) = (Phase::Done(now), self.quiet_left - 1);
        RegistryCall::QuietBeat
    }

    /// Notes that the store has sent something.
    pub(super) fn note_input(&mut self, now: Instant) {
        self.last_heard = now;
        if let Phase::Stalled(sent) = self.phase {
            self.phase = Phase::Awaited(sent);
        }
    }

    /// Gives when the heartbeat was sent that has been answered, if one was awaited.
    pub(super) fn take_answer(&mut self) -> Option<Instant> {
        let Phase::Awaited(sent) = self.phase else { return None };
        self.phase = Phase::Done(sent);
        Some(sent)
    }

    /// The next is sent at `wanted` at the latest, and sooner than otherwise while a lock `is_held`.
    pub(super) fn next_timeout(
        &self,
        origin: Option<Origin>,
        is_held: bool,
        wanted: Option<Instant>,
    ) -> Option<Instant> {
        let usual = match self.phase {
            Phase::Due | Phase::Stalled(_) => return None,
            Phase::Awaited(sent) => {
                return Some(after(sent.max(self.last_heard), self.silence / STALLS_PER_SILENCE));
            }
            Phase::Done(sent) if is_held => Lease::starting(sent, self.silence).renew_at(),
            Phase::Done(sent) => self.slot_after(sent, origin?),
        };
        Some(wanted.map_or(usual, |wanted| wanted.min(usual)))
    }

    /// The time of [`next_timeout`](Self::next_timeout) has come.
    pub(super) fn handle_timeout(&mut self) {
        self.phase =
            if let Phase::Awaited(sent) = self.phase { Phase::Stalled(sent) } else { Phase::Due };
    }

    /// The slots are counted from the store's start, which all its sessions know alike.
    fn slot_after(&self, sent: Instant, Origin { uptime: (uptime, at), .. }: Origin) -> Instant {
        let slot = self.silence / SLOTS_PER_SILENCE;
        let (latest, slot) = (after(sent, slot * SLOTS_PER_BEAT), slot.as_nanos().max(1));
        let into_slot =
            (uptime.as_nanos() + latest.saturating_duration_since(at).as_nanos()) % slot;
        latest
            .checked_sub(Duration::from_nanos_u128(into_slot))
            .map_or(latest, |start| start.max(sent))
    }
}
