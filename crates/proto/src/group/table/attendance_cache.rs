//! Shares one encoded attendance among the members that ask for it at about the same time.
//!
//! When a large group times out, every member asks, and an answer can list thousands of ranges.
//! Working it out for each would take time in proportion to the square of the size.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::group::message::Attendance;
use crate::memory::budget::{Budget, PER_KEY};
use crate::memory::ledger::Ledger;
use crate::wire::encode;

/// An answer with up to this many ranges is cheap, and so always fresh.
const MAX_UNCACHED: usize = 64;
/// How old an answer may be. It is half the time between a member's questions.
const MAX_AGE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct AttendanceCache(Option<Cached>);

#[derive(Debug)]
struct Cached {
    encoded: Bytes,
    built: Instant,
    /// Whether someone has arrived since, whom it would wrongly call missing.
    is_outdated: bool,
}

/// How exact an answer has to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It may lag, since another follows.
    Progress,
    /// The missing must be exact. Members that have just left may still count as present.
    Timeout,
}

impl AttendanceCache {
    pub(super) fn note_arrival(&mut self) {
        if let Some(cached) = &mut self.0 {
            cached.is_outdated = true;
        }
    }

    pub(super) fn get(&self, purpose: Purpose, now: Instant) -> Option<Bytes> {
        let cached = self.0.as_ref().filter(|cached| now < cached.built + MAX_AGE)?;
        (purpose == Purpose::Progress || !cached.is_outdated).then(|| cached.encoded.clone())
    }

    pub(super) fn put(
        &mut self,
        attendance: &Attendance,
        ledger: &Ledger,
        budget: &mut Budget,
        now: Instant,
    ) -> Bytes {
        let ranges = attendance.missing.range_count() + attendance.left.range_count();
        budget.spend(ranges * PER_KEY);
        let encoded = ledger.share(encode(attendance));
        let cached = Cached { encoded: encoded.clone(), built: now, is_outdated: false };
        self.0 = (ranges > MAX_UNCACHED).then_some(cached);
        encoded
    }
}
