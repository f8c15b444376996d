//! The workers' Python stacks, with identical ones grouped.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use musterpoint_proto::status::Ranks;
use serde::{Deserialize, Serialize};

use super::evidence::Exit;
use crate::placement::within;
use crate::text::{first_few, printable, ranks_text};

/// Where a worker is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Location {
    /// Its main thread's frames, the innermost first. Each is a function, a file and a line.
    Frames {
        frames: Vec<String>,
        /// The index of the innermost that is not in a library, or else 0.
        own_frame: usize,
        is_suspended: bool,
    },
    /// The state of its process, and why its stack cannot be read.
    Unreadable {
        state: String,
        reason: String,
        is_suspended: bool,
    },
    Exited(Exit),
}

/// One node's workers, by where they are.
pub(crate) type Sample = Vec<(Location, Ranks)>;

/// The workers of all nodes that are in one place.
#[derive(Debug)]
pub(super) struct StackGroup {
    pub(super) location: Location,
    pub(super) ranks: Ranks,
    hosts: BTreeSet<String>,
}

impl Location {
    pub(super) fn is_suspended(&self) -> bool {
        use Location::*;
        matches!(self, Frames { is_suspended: true, .. } | Unreadable { is_suspended: true, .. })
    }

    /// The same, with only the innermost frame of the user's own code.
    pub(super) fn innermost(&self) -> Self {
        let mut location = self.clone();
        if let Self::Frames { frames, own_frame, .. } = &mut location {
            *frames = Vec::from_iter(frames.get(std::mem::take(own_frame)).cloned());
        }
        location
    }
}

/// Completes a sentence that begins with a rank.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frames { frames, is_suspended, .. } => {
                let verb = if *is_suspended { "is suspended" } else { "hangs" };
                write!(f, "{verb} in {}", frames.first().map_or("", String::as_str))
            }
            Self::Unreadable { state, .. } => write!(f, "hangs ({state})"),
            Self::Exited(exit) => exit.fmt(f),
        }
    }
}

/// Merges the samples, each with its node's host and ranks, and puts the smallest group first.
pub(super) fn group<'a>(
    samples: impl Iterator<Item = (&'a str, Range<usize>, Sample)>,
) -> Vec<StackGroup> {
    let mut by_location = BTreeMap::<Location, (Vec<usize>, BTreeSet<String>)>::new();
    for (host, own, sample) in samples {
        // A few bytes can name any number of ranks, again and again.
        let mut left = own.len();
        for (location, ranks) in sample {
            let ranks: Vec<_> = within(own.clone(), &ranks).take(left).collect();
            if !ranks.is_empty() {
                left -= ranks.len();
                let (all, hosts) = by_location.entry(location).or_default();
                all.extend(ranks);
                hosts.insert(host.into());
            }
        }
    }
    let group =
        |(location, (ranks, hosts))| StackGroup { location, ranks: Ranks::from_iter(ranks), hosts };
    let mut groups: Vec<_> = by_location.into_iter().map(group).collect();
    groups.sort_by_key(|group| (group.ranks.len(), group.ranks.iter().next()));
    groups
}

/// A heading for each group, and its frames below that.
pub(super) fn describe(groups: &[StackGroup]) -> String {
    let describe = |StackGroup { location, ranks, hosts }: &StackGroup| {
        let lines = match location {
            Location::Frames { frames, is_suspended, .. } => {
                is_suspended.then(|| "suspended".into()).into_iter().chain(frames.clone()).collect()
            }
            Location::Unreadable { state, reason, .. } => {
                vec![format!("{state}; no stack: {reason}")]
            }
            Location::Exited(exit) => vec![exit.to_string()],
        };
        let hosts = first_few(hosts.iter().map(|host| printable(host)), hosts.len());
        let lines: String = lines.iter().map(|line| format!("    {}\n", printable(line))).collect();
        format!("{} on {hosts}\n{lines}", ranks_text(ranks))
    };
    groups.iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_node_speaks_for_each_of_its_own_ranks_once() {
        let everyone = |n: i32| json!([{ "Exited": n << 8 }, [[0, usize::MAX]]]);
        let sample = from_value((0..100).map(everyone).collect()).unwrap();
        let groups = group([("host", 4..8, sample)].into_iter());
        assert_eq!(describe(&groups), "ranks 4-7 on host\n    exited with code 0\n");
    }
}
