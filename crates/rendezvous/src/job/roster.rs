use std::fmt;

use musterpoint_proto::job::message;

use crate::Ranks;

/// Who has come for a job's next round, and who has not.
///
/// ```text
/// 2 of 4 nodes have come: 0 (host node-0, pid 71), 2 (host node-2, pid 69); missing node ranks 1, 3
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Roster(pub(super) message::Roster);

impl Roster {
    /// How many nodes are waiting for a round.
    pub fn present(&self) -> usize {
        self.0.present
    }

    /// The ranks that nobody has come for, if the job has a fixed size and its nodes have ranks.
    pub fn missing(&self) -> &Ranks {
        &self.0.missing
    }
}

impl fmt::Display for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
