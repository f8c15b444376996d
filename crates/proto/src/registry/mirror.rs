//! A watcher's copy of a name's entries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::message::{Entry, EntryId, MAX_PER_NAME, MAX_VALUE_LEN, Page};
use crate::wire::{MAX_TEXT_LEN, ProtocolViolation};

/// The time for an entry's process to dial again, once the store is back in its reach. It pauses for
/// up to 400 ms between dials, however short its silence time is.
const MIN_RETENTION: Duration = Duration::from_secs(1);

/// One step from a set that a watcher has been shown to the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// Adds this, in place of any with its id.
    Put(Arc<Entry>),
    /// Removes the one with this id.
    Remove(EntryId),
}

#[derive(Debug, Default)]
pub(super) struct Mirror {
    /// `None` until the first whole set has come.
    shown: Option<Entries>,
    /// Those of them that the store has not listed on this connection, with the time until which they may return.
    retained: BTreeMap<EntryId, Instant>,
    /// What the pages since the last whole set have said, so that no half of one is ever shown.
    unshown: BTreeMap<EntryId, Option<Arc<Entry>>>,
    is_replacing: bool,
    /// The store whose set is shown, and whether that has come on this connection.
    store: Option<u64>,
    is_current: bool,
}

type Entries = BTreeMap<EntryId, Arc<Entry>>;

/// The store at the other end of a connection.
#[derive(Debug, Clone, Copy)]
pub(super) struct Origin {
    pub(super) store: u64,
    /// It had been up for this long at that time.
    pub(super) uptime: (Duration, Instant),
}

impl Mirror {
    /// Nothing is removed while there is no store to say so.
    pub(super) fn disconnected(&mut self) {
        self.is_current = false;
    }

    /// Gives the changes if the page completes the first set, or one that differs from the last.
    /// `retain` is told each time at which to call [`expire`](Self::expire).
    pub(super) fn take(
        &mut self,
        page: Page,
        origin: Origin,
        now: Instant,
        retain: impl FnMut(Instant),
    ) -> Result<Option<Vec<Change>>, ProtocolViolation> {
        if page.is_first {
            self.unshown.clear();
            self.is_replacing = true;
        }
        let is_first_set = self.shown.is_none();
        for id in page.removed {
            match self.shown.as_ref().is_some_and(|shown| shown.contains_key(&id)) {
                true => self.unshown.insert(id, None),
                false => self.unshown.remove(&id),
            };
        }
        for entry in page.added {
            if entry.value.len() > MAX_VALUE_LEN || entry.process.host.len() > MAX_TEXT_LEN {
                return Err(ProtocolViolation::RegistryMessage);
            }
            self.unshown.insert(entry.id, Some(Arc::new(entry)));
        }
        // A true store has at most one set to add, beside one that is shown and one that is retained.
        if self.unshown.len() + self.shown.as_ref().map_or(0, Entries::len) > 6 * MAX_PER_NAME {
            return Err(ProtocolViolation::RegistryMessage);
        }
        if !page.is_last {
            return Ok(None);
        }
        if std::mem::take(&mut self.is_replacing) {
            self.settle_missing(origin, now, retain);
        }
        self.is_current = true;
        let changes = self.show();
        Ok((is_first_set || !changes.is_empty()).then_some(changes))
    }

    /// Removes the retained entries whose holders have not come back in time.
    pub(super) fn expire(&mut self, now: Instant) -> Vec<Change> {
        let (true, Some(shown)) = (self.is_current, &mut self.shown) else { return Vec::new() };
        let expired = self.retained.extract_if(.., |_, until| now >= *until);
        expired.filter_map(|(id, _)| shown.remove(&id).map(|_| Change::Remove(id))).collect()
    }

    /// Decides on the entries that are shown, and that a whole new set lacks.
    fn settle_missing(&mut self, origin: Origin, now: Instant, retain: impl FnMut(Instant)) {
        let has_restarted = self.store.replace(origin.store) != Some(origin.store);
        let (earlier, (uptime, at)) = (std::mem::take(&mut self.retained), origin.uptime);
        for (&id, entry) in self.shown.iter().flatten() {
            let until = match has_restarted {
                true => Some(after(at, entry.silence.max(MIN_RETENTION).saturating_sub(uptime))),
                // What has cut this watcher off may have cut that process off too.
                false if !self.is_current && entry.fence.is_none() => {
                    Some(earlier.get(&id).copied().unwrap_or_else(|| after(at, MIN_RETENTION)))
                }
                false => earlier.get(&id).copied(),
            };
            match until.filter(|&until| now < until) {
                Some(until) => _ = self.retained.insert(id, until),
                None => _ = self.unshown.entry(id).or_insert(None),
            }
        }
        BTreeSet::from_iter(self.retained.values().copied()).into_iter().for_each(retain);
    }

    fn show(&mut self) -> Vec<Change> {
        let (shown, mut changes) = (self.shown.get_or_insert_default(), Vec::new());
        if self.unshown.values().flatten().any(|entry| entry.fence.is_some()) {
            // The lock has a holder, so an earlier one will not return.
            for id in self.retained.keys().filter(|id| shown[id].fence.is_some()) {
                self.unshown.entry(*id).or_insert(None);
            }
        }
        for (id, entry) in std::mem::take(&mut self.unshown) {
            self.retained.remove(&id);
            match entry {
                None => changes.extend(shown.remove(&id).map(|_| Change::Remove(id))),
                Some(entry) if shown.get(&id) == Some(&entry) => {}
                Some(entry) => {
                    shown.insert(id, Arc::clone(&entry));
                    changes.push(Change::Put(entry));
                }
            }
        }
        changes
    }
}
