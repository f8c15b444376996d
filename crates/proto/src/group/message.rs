//! The messages between a group's members and the server, in postcard's encoding.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::message::{Ending, RoundCall, RoundNotice};
use crate::ranks::Ranks;
use crate::wire::{Departure, Process, encode, op, put_field};

/// The most members that a group can have.
pub const MAX_GROUP_SIZE: usize = 1 << 20;
/// The longest card.
pub const MAX_CARD_LEN: usize = 64 << 10;
/// The most that the values of one collective hold together.
pub const MAX_RESULT_LEN: usize = 1 << 30;

/// From a member to the server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupCall<'a> {
    /// Asks to be a member.
    Join(#[serde(borrow)] Join<'a>),
    /// Arrives at a collective with a value, or with the end of one that was sent in parts.
    Contribute(Collective, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Asks for the next piece of a result.
    More,
    /// Asks who has arrived so far.
    AskAttendance,
    /// The member's deadline has passed.
    GiveUp,
    /// The member fails the group, for this reason.
    Abort(&'a str),
    /// The member goes without failing anyone.
    Leave,
    /// A further part of the next contribution.
    Part(#[serde(with = "serde_bytes")] &'a [u8]),
    /// For a group that is a job's round.
    Round(RoundCall),
}

impl GroupCall<'_> {
    /// The whole GROUP request.
    pub fn to_request(&self) -> Vec<u8> {
        let mut request = vec![op::GROUP];
        put_field(&mut request, &[&encode(self)]);
        request
    }
}

/// What a member says of itself when it joins.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join<'a> {
    /// The group's name.
    pub group: &'a str,
    /// The number of members that it is for.
    pub size: usize,
    /// The rank that it wants, or `None` for any.
    pub rank: Option<usize>,
    /// What every member receives from it.
    #[serde(with = "serde_bytes")]
    pub card: &'a [u8],
    /// Who it is.
    pub process: Process,
    /// Whether the store runs in its process.
    pub hosts_store: bool,
    /// How soon the store is to notice that its host has fallen silent.
    pub silence: Duration,
    /// The largest piece of a result that fits the member's receive buffer.
    pub window: usize,
}

/// From the server to a member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupNotice {
    /// The group has formed. The cards follow as a result.
    Formed(Assignment),
    /// The next field on the wire is a piece of a result.
    Piece {
        /// Whether it completes the result. If not, the member asks for [`GroupCall::More`].
        is_last: bool,
    },
    /// The answer to [`GroupCall::AskAttendance`].
    Attendance(Attendance),
    /// The group is over, or this member was not let in.
    Failed(Failure),
    /// The answer to [`GroupCall::Leave`].
    Left,
    /// The answer to [`GroupCall::Part`].
    PartReceived,
    /// For a group that is a job's round.
    Round(RoundNotice),
}

impl GroupNotice {
    /// What precedes the encoded [`Attendance`] in a [`GroupNotice::Attendance`].
    pub(crate) const BEFORE_ATTENDANCE: &[u8] = &[2];
    /// The same for a [`GroupNotice::Failed`] with [`Failure::TimedOut`].
    pub(crate) const BEFORE_TIMED_OUT: &[u8] = &[3, 0];
}

/// A member's place in a group that has formed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// Its rank.
    pub rank: usize,
    /// A secret that tells the members of this round from everyone else.
    pub token: [u64; 2],
    /// Whether some member reached the store from beyond loopback.
    pub spans_hosts: bool,
    /// The member in whose process the store runs, if any, with its rank.
    pub store_host: Option<(usize, Process)>,
}

/// What the members of a group do together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is the method of `Group` with that name")]
pub enum Collective {
    Barrier,
    AllGather,
    Broadcast { root: usize },
    Peers,
    Ring,
    Mesh,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => write!(f, "barrier"),
            Self::AllGather => write!(f, "all_gather"),
            Self::Broadcast { root } => write!(f, "broadcast from rank {root}"),
            Self::Peers => write!(f, "peers"),
            Self::Ring => write!(f, "ring"),
            Self::Mesh => write!(f, "mesh"),
        }
    }
}

/// Who has yet to arrive at a join or a collective.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attendance {
    pub(crate) size: usize,
    pub(crate) missing: Ranks,
    pub(crate) left: Ranks,
}

impl Attendance {
    /// The size of the group.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many members are there and waiting.
    pub fn present(&self) -> usize {
        self.size.saturating_sub(self.missing.len()).saturating_sub(self.left.len())
    }

    /// The ranks that never came.
    pub fn missing(&self) -> &Ranks {
        &self.missing
    }

    /// The ranks that came and have left again.
    pub fn left(&self) -> &Ranks {
        &self.left
    }

    /// The ranks that are [missing](Self::missing) or have [left](Self::left).
    pub fn absent(&self) -> Ranks {
        self.missing.union(&self.left)
    }

    /// Callers go through these ranks one by one, so a store may not name any number of them.
    pub(crate) fn is_valid(&self) -> bool {
        self.size <= MAX_GROUP_SIZE
            && [&self.missing, &self.left].iter().all(|ranks| ranks.is_ordered_below(self.size))
    }
}

impl fmt::Display for Attendance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "missing {} of {}", self.missing, self.size)?;
        if self.left.is_empty() { Ok(()) } else { write!(f, "; came and left: {}", self.left) }
    }
}

/// Why a group is over, or a member was not let in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("timed out: {0}")]
    TimedOut(Attendance),
    #[error("rank {rank} ({process}) {how}")]
    Departed { rank: usize, process: Process, how: Departure },
    #[error("rank {rank} is already taken ({by})")]
    DuplicateRank { rank: usize, by: Process },
    #[error("this member says that the size is {claimed}, but the group has size {size}")]
    WrongSize { claimed: usize, size: usize },
    #[error("it has already formed, and all {size} ranks are taken")]
    Full { size: usize },
    #[error("rank {} called {}, but rank {} called {}", .0[0].0, .0[0].1, .0[1].0, .0[1].1)]
    Mismatch([(usize, Collective); 2]),
    #[error("the members' data is over the store's memory limit, or over 1 GiB")]
    TooMuchData,
    #[error("the round has ended: {0}")]
    Ended(Ending),
}
