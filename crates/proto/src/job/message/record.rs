//! What etcd holds of a job's newest round.

use serde::{Deserialize, Serialize};

use super::{Ending, Outcome, RoundInfo, Standing};
use crate::wire::{VERSION, decode, encode};

/// The first byte of a stored record.
const FORMAT: u8 = VERSION as u8;

/// A round that has been committed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The round.
    pub round: RoundInfo,
    /// Its members' ids by rank, for those that miss their assignment. Empty once it has formed,
    /// if a member has had to write it again.
    pub members: Vec<u64>,
    /// What has become of it.
    pub progress: Progress,
}

/// What the nodes that are gone have said of a [`Record`]'s round.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// Nothing, so it may be running.
    Begun,
    /// The member with this rank has seen it end so.
    Ended(usize, Ending),
    /// It was the last of its run.
    Over(Outcome),
}

impl Record {
    /// The value to store.
    pub fn to_bytes(&self) -> Vec<u8> {
        [vec![FORMAT], encode(self)].concat()
    }

    /// Gives `None` for a value that is not a record.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let record: Self = decode(bytes.strip_prefix(&[FORMAT])?).ok()?;
        let is_valid = record.members.len() <= record.round.size && record.as_standing().is_valid();
        is_valid.then_some(record)
    }

    /// Whether its run may go on.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.progress, Progress::Over(_))
    }

    /// What a coordinator can learn from it, as if some node had that standing.
    pub(crate) fn as_standing(&self) -> Standing {
        match self.progress.clone() {
            Progress::Begun => Standing::Spare(self.round.clone()),
            Progress::Ended(rank, ending) => Standing::Back(self.round.clone(), rank, ending),
            Progress::Over(_) => Standing::New,
        }
    }
}
