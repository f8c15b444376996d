use std::fmt;

use musterpoint_proto::group::message::Failure;
use musterpoint_proto::job::RoundBreak;
use musterpoint_proto::job::message::{Ending, MAX_REASON_LEN};
use musterpoint_proto::wire::Departure;

use crate::Error;
use crate::builder::this_process;
use crate::error::Cause;

/// Why a [`Round`](super::Round) has ended.
///
/// ```text
/// node 2 (host gpu-17, pid 4242) exited, was killed or dropped the round
/// ```
///
/// The round's lead tells every member the same. One that has lost the lead can only say that.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoundEnd(pub(crate) Ending);

/// The class of a [`RoundEnd`]. Each from [`Failed`](Self::Failed) on uses one of the job's restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoundEndKind {
    /// Every member has finished. [`next_round`](super::Job::next_round) gives the outcome.
    Finished,
    /// More nodes have come, and the next round takes them in.
    Grown,
    /// It has met another round of its job, which goes on in its place.
    Displaced,
    /// An operator has [stopped](super::JobControl::stop) the job.
    Stopped,
    /// An operator has asked for a new round, or has drained a member's host.
    Restarted,
    /// A member has called [`Round::fail`](super::Round::fail).
    Failed,
    /// A member has left the job.
    Left,
    /// A member exited, was killed, dropped the round or fell silent.
    Lost,
    /// The round's group has failed in another way, as when a collective timed out.
    Broken,
}

impl RoundEnd {
    /// The class of this ending.
    pub fn kind(&self) -> RoundEndKind {
        match self.0 {
            Ending::Finished => RoundEndKind::Finished,
            Ending::Grown => RoundEndKind::Grown,
            Ending::Displaced => RoundEndKind::Displaced,
            Ending::Stopped(_) => RoundEndKind::Stopped,
            Ending::Restarted(_) | Ending::Drained { .. } => RoundEndKind::Restarted,
            Ending::Failed { .. } => RoundEndKind::Failed,
            Ending::Lost { how: Departure::Left, .. } => RoundEndKind::Left,
            Ending::Lost { .. } => RoundEndKind::Lost,
            Ending::Broken(_) | Ending::NotFormed(_) | Ending::Unreachable(_) => {
                RoundEndKind::Broken
            }
        }
    }

    /// The rank of the member that failed, left or was lost.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank()
    }

    /// Whether that member has only fallen silent. It may still be working, and may hold the same of
    /// this one.
    pub fn is_silence(&self) -> bool {
        self.0.is_silence()
    }

    /// What a member that failed gave as its reason.
    ///
    /// This is the peer's own text. The message has it with control characters escaped.
    pub fn reason(&self) -> Option<&str> {
        if let Ending::Failed { reason, .. } = &self.0 { Some(reason) } else { None }
    }
}

impl fmt::Display for RoundEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What the failure of a round's group means to the member with `own_rank`.
pub(super) fn of_failed_group(error: &Error, own_rank: usize) -> RoundBreak {
    match error.cause() {
        Cause::Group(Failure::Ended(ending)) => RoundBreak::Told(ending.clone()),
        Cause::Group(Failure::Departed { rank, process, how }) => {
            let (rank, process, how) = (*rank, process.clone(), how.clone());
            RoundBreak::Told(Ending::Lost { rank, process, how })
        }
        Cause::Group(_) => RoundBreak::Told(Ending::Broken(shortened(error))),
        Cause::HostLost { .. } => RoundBreak::LeadLost(Departure::Disconnected),
        Cause::HostUnreachable { .. } => RoundBreak::LeadLost(Departure::Silent),
        Cause::Cancelled => RoundBreak::Own(own_departure(own_rank, Departure::Disconnected)),
        _ => RoundBreak::Own(Ending::Broken(shortened(error))),
    }
}

pub(super) fn own_departure(rank: usize, how: Departure) -> Ending {
    Ending::Lost { rank, process: this_process(), how }
}

/// As much of `text` as a message can carry.
pub(super) fn shortened(text: impl fmt::Display) -> String {
    musterpoint_util::cut(&text.to_string(), MAX_REASON_LEN)
}
