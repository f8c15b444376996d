//! One group, and where it stands.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use musterpoint_util::Printable;
use rangemap::RangeSet;

use super::Caller;
use super::attendance_cache::{AttendanceCache, Purpose};
use super::forming::Forming;
use crate::group::message::{Attendance, Collective, Failure};
use crate::job::Monitor;
use crate::memory::budget::{Budget, PER_ENTRY};
use crate::memory::ledger::{Charge, Ledger};
use crate::ranks::Ranks;
use crate::status::{self};
use crate::text;
use crate::wire::ConnectionId;

#[derive(Debug)]
pub(super) struct GroupEntry {
    pub(super) name: Arc<str>,
    pub(super) size: usize,
    /// When it began to wait for what it now waits for.
    pub(super) since: Instant,
    pub(super) phase: Phase,
    pub(super) attendance_cache: AttendanceCache,
    pub(super) span: tracing::Span,
}

#[derive(Debug)]
pub(super) enum Phase {
    Forming(Forming),
    Formed(Formed),
}

#[derive(Debug)]
pub(super) struct Formed {
    /// By rank, and `None` once that member has left.
    pub(super) slots: Vec<Option<ConnectionId>>,
    pub(super) present: usize,
    pub(super) pending: Option<PendingCollective>,
    /// The first clean departure, which fails the group only if it calls another collective.
    pub(super) departure: Option<Failure>,
    pub(super) formed_at: Instant,
    /// Set by the first call that shows the group to be a job's round.
    pub(super) monitor: Option<Box<(Monitor, Charge)>>,
}

/// A collective that some members have called.
#[derive(Debug)]
pub(super) struct PendingCollective {
    pub(super) opened_by: (usize, Collective),
    pub(super) arrived: RangeSet<usize>,
    pub(super) values: Vec<(usize, Bytes)>,
    /// The length of those values together.
    pub(super) len: usize,
    pub(super) charge: Charge,
}

impl GroupEntry {
    pub(super) fn new(name: Arc<str>, size: usize, now: Instant) -> Self {
        let span = tracing::debug_span!(parent: None, "group", ?name, size);
        let (phase, attendance_cache) =
            (Phase::Forming(Forming::default()), AttendanceCache::default());
        Self { name, size, since: now, phase, attendance_cache, span }
    }

    /// Its members, in the order of their ranks once it has formed.
    pub(super) fn connections(&self) -> Vec<ConnectionId> {
        match &self.phase {
            Phase::Forming(forming) => forming.connections().collect(),
            Phase::Formed(formed) => formed.slots.iter().flatten().copied().collect(),
        }
    }

    pub(super) fn monitor(&self) -> Option<&Monitor> {
        let Phase::Formed(formed) = &self.phase else { return None };
        formed.monitor.as_deref().map(|(monitor, _)| monitor)
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.monitor()?.next_timeout()
    }

    pub(super) fn holder_of(&self, rank: usize) -> Option<ConnectionId> {
        match &self.phase {
            Phase::Forming(forming) => forming.holder_of(rank),
            Phase::Formed(formed) => formed.slots[rank],
        }
    }

    pub(super) fn encoded_attendance(
        &mut self,
        purpose: Purpose,
        ledger: &Ledger,
        caller: &mut Caller<'_>,
    ) -> Bytes {
        self.attendance_cache.get(purpose, caller.now).unwrap_or_else(|| {
            let attendance = self.attendance();
            self.attendance_cache.put(&attendance, ledger, caller.budget, caller.now)
        })
    }

    /// A member can time out while its contribution is on its way, before any other has come.
    pub(super) fn attendance_at_timeout(&self) -> Attendance {
        let mut attendance = self.attendance();
        if let Phase::Formed(Formed { pending: None, .. }) = self.phase {
            attendance.missing = Ranks::from_ranges(std::iter::once(0..self.size));
        }
        attendance
    }

    fn attendance(&self) -> Attendance {
        let size = self.size;
        let missing = match &self.phase {
            Phase::Forming(forming) => return forming.attendance(size),
            Phase::Formed(Formed { pending: None, .. }) => Ranks::default(),
            Phase::Formed(Formed { pending: Some(pending), .. }) => {
                Ranks::from_ranges(pending.arrived.gaps(&(0..size)))
            }
        };
        Attendance { size, missing, left: Ranks::default() }
    }

    pub(super) fn describe(&self, budget: &mut Budget, now: Instant) -> status::Group {
        let Attendance { size, missing, mut left } = self.attendance();
        let waiting_in = match &self.phase {
            Phase::Forming(_) => Some("join".to_owned()),
            Phase::Formed(Formed { slots, pending, .. }) => {
                budget.spend(size * PER_ENTRY);
                left = (0..size).filter(|&rank| slots[rank].is_none()).collect();
                pending.as_ref().map(|pending| pending.opened_by.1.to_string())
            }
        };
        let away =
            missing.ranges().chain(left.ranges()).map(|range| *range.start()..range.end() + 1);
        status::Group {
            name: Printable(self.name.as_bytes()).to_string(),
            size,
            waiting_in,
            seconds: text::seconds(self.since, now),
            present: Ranks::from_ranges(RangeSet::from_iter(away).gaps(&(0..size))),
            missing,
            left,
        }
    }
}
