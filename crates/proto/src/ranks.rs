use std::fmt;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

/// A set of ranks, shown as `3, 17-20`. In JSON it is `[[3,3],[17,20]]`.
///
/// Collect one from ranks in any order. A set of more than 64 ranges is shown cut short.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks(Vec<(usize, usize)>);

impl Ranks {
    /// The number of ranks.
    pub fn len(&self) -> usize {
        let lens = self.0.iter().map(|&(first, last)| last.saturating_add(1).saturating_sub(first));
        lens.fold(0, usize::saturating_add)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ranges().all(|range| range.is_empty())
    }

    /// The ranks as ascending ranges.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<usize>> {
        self.0.iter().map(|&(first, last)| first..=last)
    }

    /// Each rank, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.ranges().flatten()
    }

    /// Whether `rank` is one of them.
    pub fn contains(&self, rank: usize) -> bool {
        self.ranges().any(|range| range.contains(&rank))
    }

    pub(crate) fn range_count(&self) -> usize {
        self.0.len()
    }

    /// Whether a peer's set is one that this type could have made, of ranks below `size`.
    pub(crate) fn is_ordered_below(&self, size: usize) -> bool {
        self.0.iter().all(|&(first, last)| first <= last && last < size)
            && self.0.is_sorted_by(|earlier, later| earlier.1 < later.0)
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        let mut ranges = [&self.0[..], &other.0].concat();
        ranges.sort_unstable();
        ranges.dedup_by(|next, merged| {
            let touches = next.0 <= merged.1.saturating_add(1);
            if touches {
                merged.1 = merged.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }

    /// The ranges must be ascending and apart.
    pub(crate) fn from_ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self(ranges.into_iter().map(|range| (range.start, range.end - 1)).collect())
    }
}

impl FromIterator<usize> for Ranks {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        Self(ranks.chunk_by(|a, b| b - a <= 1).map(|run| (run[0], run[run.len() - 1])).collect())
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// A few lines of a terminal.
        const SHOWN: usize = 64;

        if self.is_empty() {
            return write!(f, "none");
        }
        for (index, &(first, last)) in self.0.iter().take(SHOWN).enumerate() {
            write!(f, "{}{first}", if index == 0 { "" } else { ", " })?;
            if last != first {
                write!(f, "-{last}")?;
            }
        }
        match self.0.get(SHOWN..) {
            Some(rest @ [_, ..]) => write!(f, " and {} more", Self(rest.into()).len()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_a_long_list_is_cut() {
        let ranks = Ranks::from_iter([9, 3, 4, 4, 6]);
        assert_eq!(ranks.to_string(), "3-4, 6, 9");
        assert_eq!(ranks.union(&Ranks::from_iter([0, 5])).to_string(), "0, 3-6, 9");
        assert!(Ranks::from_iter((0..140).step_by(2)).to_string().ends_with("126 and 6 more"));
    }
}
