//! The members of a round that are neither connected nor known to have stopped their work.

use std::collections::BTreeSet;
use std::time::Instant;

use hashbrown::HashMap;

/// About what one absent member takes.
const ENTRY_COST: usize = 64;

#[derive(Debug)]
pub(super) struct Absences {
    /// By rank, whether this coordinator has never heard of the member, as after taking over.
    is_unknown: Vec<bool>,
    unknown: usize,
    /// The other ranks, each with the time at which its connection was closed, unless that fell silent.
    lost: HashMap<usize, Option<Instant>>,
    closes: BTreeSet<(Instant, usize)>,
}

impl Absences {
    pub(super) fn none(size: usize) -> Self {
        let (lost, closes) = Default::default();
        Self { is_unknown: vec![false; size], unknown: 0, lost, closes }
    }

    pub(super) fn all_unknown(size: usize) -> Self {
        Self { is_unknown: vec![true; size], unknown: size, ..Self::none(0) }
    }

    pub(super) fn cost(&self) -> usize {
        self.is_unknown.len() + ENTRY_COST * self.lost.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unknown == 0 && self.lost.is_empty()
    }

    pub(super) fn has_unknown(&self) -> bool {
        self.unknown > 0
    }

    /// Whether each has closed its connection, as a process does when it dies.
    pub(super) fn have_all_closed(&self) -> bool {
        self.unknown == 0 && self.closes.len() == self.lost.len()
    }

    pub(super) fn oldest_close(&self) -> Option<Instant> {
        self.closes.first().map(|&(at, _)| at)
    }

    /// The member is connected, or has said that its work has stopped.
    pub(super) fn note_present(&mut self, rank: usize) {
        if let Some(is_unknown @ true) = self.is_unknown.get_mut(rank) {
            (*is_unknown, self.unknown) = (false, self.unknown - 1);
        }
        if let Some(Some(at)) = self.lost.remove(&rank) {
            self.closes.remove(&(at, rank));
        }
    }

    pub(super) fn note_lost(&mut self, rank: usize, closed_at: Option<Instant>) {
        self.note_present(rank);
        self.lost.insert(rank, closed_at);
        self.closes.extend(closed_at.map(|at| (at, rank)));
    }

    /// Another member has seen this one go. That counts if the coordinator has seen nothing itself.
    pub(super) fn note_named(&mut self, rank: usize, closed_at: Option<Instant>) {
        if self.is_unknown.get(rank) == Some(&true) {
            self.note_lost(rank, closed_at);
        }
    }
}
