//! The members of a group that has not formed yet.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use crate::group::message::Attendance;
use crate::ranks::Ranks;
use crate::wire::ConnectionId;

/// What a member asked for. Ranks are assigned only when the group forms, so that an assigned rank
/// can never collide with one that is stated later.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WantedRank {
    Rank(usize),
    /// Any rank. The number is the order of arrival.
    Any(u64),
}

#[derive(Debug, Default)]
pub(super) struct Forming {
    waiting: BTreeMap<WantedRank, ConnectionId>,
    arrivals: u64,
    /// The stated ranks of those who wait and those who left, as ranges, so that the attendance costs
    /// what its answer does and not the size of the group.
    stated: RangeSet<usize>,
    left: RangeSet<usize>,
    unstated: usize,
    unstated_left: usize,
}

impl Forming {
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.waiting.values().copied()
    }

    pub(super) fn holder_of(&self, rank: usize) -> Option<ConnectionId> {
        self.waiting.get(&WantedRank::Rank(rank)).copied()
    }

    pub(super) fn enter(&mut self, connection: ConnectionId, rank: Option<usize>) -> WantedRank {
        self.arrivals += 1;
        if let Some(rank) = rank {
            self.stated.insert(rank..rank + 1);
            self.left.remove(rank..rank + 1);
        } else {
            self.unstated += 1;
            self.unstated_left = self.unstated_left.saturating_sub(1);
        }
        let wanted = rank.map_or(WantedRank::Any(self.arrivals), WantedRank::Rank);
        self.waiting.insert(wanted, connection);
        wanted
    }

    pub(super) fn leave(&mut self, wanted: WantedRank) {
        self.waiting.remove(&wanted);
        if let WantedRank::Rank(rank) = wanted {
            self.stated.remove(rank..rank + 1);
            self.left.insert(rank..rank + 1);
        } else {
            self.unstated -= 1;
            self.unstated_left += 1;
        }
    }

    /// The connections in the order of their ranks. The forming must be full.
    pub(super) fn members_by_rank(&self) -> Vec<ConnectionId> {
        let mut unstated =
            self.waiting.range(WantedRank::Any(0)..).map(|(_, &connection)| connection);
        (0..self.len())
            .filter_map(|rank| self.holder_of(rank).or_else(|| unstated.next()))
            .collect()
    }

    /// Members without a rank are counted in the lowest ranks that are free.
    pub(super) fn attendance(&self, size: usize) -> Attendance {
        let (mut taken, mut left) = (self.stated.clone(), self.left.clone());
        for range in lowest_gaps(&self.stated, size, self.unstated) {
            taken.insert(range.clone());
            left.remove(range);
        }
        taken.extend(left.iter().cloned());
        for range in lowest_gaps(&taken, size, self.unstated_left) {
            taken.insert(range.clone());
            left.insert(range);
        }
        Attendance {
            size,
            missing: Ranks::from_ranges(taken.gaps(&(0..size))),
            left: Ranks::from_ranges(left),
        }
    }
}

fn lowest_gaps(
    taken: &RangeSet<usize>,
    size: usize,
    mut count: usize,
) -> Vec<std::ops::Range<usize>> {
    let all = 0..size;
    let lowest = taken.gaps(&all).map_while(|gap| {
        let len = gap.len().min(count);
        count -= len;
        (len > 0).then_some(gap.start..gap.start + len)
    });
    lowest.collect()
}
