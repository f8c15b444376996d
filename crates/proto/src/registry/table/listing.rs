//! The entries of one name, kept so that a watcher can be told what it has missed.
//!
//! Nothing is queued for a watcher. It has a [`Cursor`], and is told of the changes since then when
//! its connection has room, so one that is slow costs no memory and skips to the newest state.

use std::collections::BTreeMap;

use crate::registry::message::{Entry, EntryId, Page};

/// A page ends once it is about this long.
const PAGE_LEN: usize = 32 << 10;
/// At least what an encoded entry takes apart from its text, and what a removal takes.
const ENTRY_LEN: usize = 64;
const REMOVAL_LEN: usize = 20;
/// Removals are remembered while they number no more than the entries and this. Past that, the whole
/// set is the shorter news.
const SPARE_REMOVALS: usize = 16;

/// Counts the changes of a listing, from 1.
pub(super) type Version = u64;

#[derive(Debug, Default)]
pub(super) struct Listing {
    version: Version,
    entries: BTreeMap<Version, Entry>,
    removals: BTreeMap<Version, EntryId>,
    /// The newest removal that is no longer remembered.
    forgotten: Version,
}

/// The newest addition and the newest removal that a watcher has been told of.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Cursor(Option<(Version, Version)>);

impl Listing {
    pub(super) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn get(&self, version: Version) -> &Entry {
        &self.entries[&version]
    }

    /// The oldest first.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub(super) fn add(&mut self, entry: Entry) -> Version {
        self.version += 1;
        self.entries.insert(self.version, entry);
        self.version
    }

    pub(super) fn remove(&mut self, version: Version) {
        let entry = self.entries.remove(&version).expect("a claim's entry is listed");
        self.version += 1;
        self.removals.insert(self.version, entry.id);
        while self.removals.len() > self.entries.len() + SPARE_REMOVALS
            && let Some((oldest, _)) = self.removals.pop_first()
        {
            self.forgotten = oldest;
        }
    }

    /// The next changes after `cursor`, which is moved past them.
    pub(super) fn page(&self, cursor: &mut Cursor) -> Page {
        cursor.0.take_if(|&mut (_, removed)| removed < self.forgotten);
        let is_first = cursor.0.is_none();
        let (added, removed) = cursor.0.get_or_insert((0, self.version));
        let (mut page, mut len) = (Page { is_first, ..Page::default() }, 0);
        for (&version, &id) in self.removals.range(*removed + 1..) {
            if len >= PAGE_LEN {
                return page;
            }
            page.removed.push(id);
            (*removed, len) = (version, len + REMOVAL_LEN);
        }
        *removed = self.version;
        for (&version, entry) in self.entries.range(*added + 1..) {
            if len >= PAGE_LEN {
                return page;
            }
            page.added.push(entry.clone());
            (*added, len) =
                (version, len + ENTRY_LEN + entry.value.len() + entry.process.host.len());
        }
        Page { is_last: true, ..page }
    }
}
