//! One value for each rank, as the server sends them: runs of equal lengths, and then the bytes.
//!
//! Members tend to send equal lengths, so this is next to nothing more than the data, and nothing
//! at all for a barrier or for empty cards.

use std::fmt;
use std::ops::Index;

use bytes::Bytes;

/// The values that the members of a group contributed, in the order of their ranks.
///
/// `gathered[rank]` is that rank's value, and panics if the group has no such rank.
#[derive(Clone, PartialEq, Eq)]
pub struct Gathered {
    runs: Vec<Run>,
    len: usize,
    data: Bytes,
}

#[derive(Clone, PartialEq, Eq)]
struct Run {
    first_rank: usize,
    offset: usize,
    each_len: usize,
}

impl Gathered {
    /// The number of values, which is the size of the group.
    #[expect(clippy::len_without_is_empty, reason = "no group is empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The value of `rank`, if the group has that rank.
    pub fn get(&self, rank: usize) -> Option<&[u8]> {
        (rank < self.len).then(|| &self[rank])
    }

    /// Every value, from rank 0 up.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len).map(|rank| &self[rank])
    }

    /// Gives `None` unless `encoded` holds exactly `len` values.
    pub(crate) fn decode(encoded: &Bytes, len: usize) -> Option<Self> {
        let (run_count, mut rest) = postcard::take_from_bytes::<usize>(encoded).ok()?;
        let (mut runs, mut first_rank, mut offset) = (Vec::new(), 0_usize, 0_usize);
        for _ in 0..(run_count <= len).then_some(run_count)? {
            let (count, each_len);
            ((count, each_len), rest) = postcard::take_from_bytes::<(usize, usize)>(rest).ok()?;
            runs.push(Run { first_rank, offset, each_len });
            first_rank = first_rank.checked_add(count)?;
            offset = offset.checked_add(count.checked_mul(each_len)?)?;
        }
        (first_rank == len && offset == rest.len()).then(|| Self {
            runs,
            len,
            data: encoded.slice_ref(rest),
        })
    }
}

/// The table that precedes the bytes, from runs of a count of ranks and the length that each has.
pub(crate) fn encode_lengths(runs: impl IntoIterator<Item = (usize, usize)>) -> Vec<u8> {
    let mut merged: Vec<(usize, usize)> = Vec::new();
    for (count, len) in runs.into_iter().filter(|&(count, _)| count > 0) {
        match merged.last_mut() {
            Some(last) if last.1 == len => last.0 += count,
            _ => merged.push((count, len)),
        }
    }
    crate::wire::encode(&merged)
}

impl Index<usize> for Gathered {
    type Output = [u8];

    fn index(&self, rank: usize) -> &[u8] {
        assert!(rank < self.len, "there is no rank {rank} in a group of {}", self.len);
        let run = &self.runs[self.runs.partition_point(|run| run.first_rank <= rank) - 1];
        &self.data[run.offset + (rank - run.first_rank) * run.each_len..][..run.each_len]
    }
}

impl fmt::Debug for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|value| self.data.slice_ref(value))).finish()
    }
}
