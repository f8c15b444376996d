//! How a round and a run end, and why a node is refused.

use std::fmt;

use bytes::Bytes;
use musterpoint_util::Printable;
use serde::{Deserialize, Serialize};

use super::{Difference, MAX_DATA_LEN, MAX_NODES, MAX_REASON_LEN, Operator};
use crate::wire::{Departure, MAX_TEXT_LEN, Process};

/// Why a round is over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Ending {
    #[error("every node has finished")]
    Finished,
    #[error("more nodes have come")]
    Grown,
    #[error("node {rank} ({process}) failed: {}", Printable(reason.as_bytes()))]
    Failed {
        rank: usize,
        process: Process,
        reason: String,
        data: Bytes,
        kind: FaultKind,
        blame: Blame,
    },
    #[error("node {rank} ({process}) {}", describe(how))]
    Lost { rank: usize, process: Process, how: Departure },
    /// Its group has failed in some other way, as when a collective timed out.
    #[error("{}", Printable(.0.as_bytes()))]
    Broken(String),
    /// Not all of its members came to its store, so none began to work.
    #[error("the round did not form: {0}")]
    NotFormed(Obstacle),
    /// The node that says so is one that did not come.
    #[error("cannot reach the round's lead: {}", Printable(.0.as_bytes()))]
    Unreachable(String),
    #[error("another round of the job goes on in its place")]
    Displaced,
    #[error("{0} has stopped the job")]
    Stopped(Operator),
    #[error("{0} has asked for a new round")]
    Restarted(Operator),
    #[error("{by} has drained {}", Printable(host.as_bytes()))]
    Drained { host: String, by: Operator },
}

/// What has gone wrong in a round that has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum FaultKind {
    Code,
    Rank,
    Hardware,
    Memory,
    Network,
    Hang,
    Node,
    Unknown,
}

impl FaultKind {
    /// Every kind.
    pub const ALL: [Self; 8] = {
        use FaultKind::*;
        [Code, Rank, Hardware, Memory, Network, Hang, Node, Unknown]
    };

    /// As JSON and the metrics have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Code => "code",
            Self::Rank => "rank",
            Self::Hardware => "hardware",
            Self::Memory => "memory",
            Self::Network => "network",
            Self::Hang => "hang",
            Self::Node => "node",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Code => "a fault in what they share, such as the code or its input",
            Self::Rank => "a fault of one rank",
            Self::Hardware => "a fault in its host's hardware",
            Self::Memory => "a lack of memory",
            Self::Network => "a fault in the network",
            Self::Hang => "a hang",
            Self::Node => "the loss of a node",
            Self::Unknown => "a fault of unknown kind",
        })
    }
}

/// What is to come of a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blame {
    /// The evidence points at no single node.
    Nobody,
    /// No restart could help.
    Fatal,
    /// It points at the node with this rank.
    Node(usize, NodeFault),
}

/// What is wrong with a node that is to blame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeFault {
    /// It may be the node, its rank's work, or chance.
    Unspecified,
    /// A device of its host has failed.
    Hardware,
    /// It is new to the job, and its workers have failed at once.
    Newcomer,
}

/// Why a node cannot take a rank now.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unfit {
    #[error("it has processes that SIGKILL has not ended")]
    Stuck,
    #[error("its health check is running")]
    Checking,
    #[error("its health check {}", Printable(.0.as_bytes()))]
    Unhealthy(String),
}

impl Unfit {
    /// The longest account of a health check.
    pub const MAX_LEN: usize = 256;

    pub(super) fn is_valid(&self) -> bool {
        !matches!(self, Self::Unhealthy(text) if text.len() > Self::MAX_LEN)
    }
}

/// Why a round did not form.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Obstacle {
    #[error("its lead has not heard of it")]
    LeadUnaware,
    #[error("a member has lost the coordinator")]
    CoordinatorLost,
    #[error("a member has no answer from etcd")]
    EtcdSilent,
    #[error("etcd has another round")]
    EtcdDisagrees,
    #[error("node {0} has failed its health check")]
    Unhealthy(usize),
    /// The error with which a member's join has failed.
    #[error("{}", Printable(.0.as_bytes()))]
    Join(String),
}

fn describe(how: &Departure) -> String {
    match how {
        Departure::Left => "has left the job".into(),
        Departure::Disconnected => "exited, was killed or dropped the round".into(),
        Departure::Silent => "fell silent: it is frozen or down, or the link to it is cut".into(),
        Departure::Aborted(_) => how.to_string(),
    }
}

impl Ending {
    /// Whether something has gone wrong in a round that had begun.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed { .. } | Self::Lost { .. } | Self::Broken(_))
    }

    /// A newcomer's failure is no reason to bring the job nearer to its end.
    pub fn uses_restart(&self) -> bool {
        self.is_failure() && !matches!(self.blame(), Blame::Node(_, NodeFault::Newcomer))
    }

    /// What is to come of it.
    pub fn blame(&self) -> Blame {
        if let Self::Failed { blame, .. } = *self { blame } else { Blame::Nobody }
    }

    /// Its cause in a word, as JSON and the metrics have it.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Grown => "grown",
            Self::Failed { kind, .. } => kind.name(),
            Self::Lost { .. } => FaultKind::Node.name(),
            Self::Broken(_) => FaultKind::Unknown.name(),
            Self::NotFormed(_) | Self::Unreachable(_) => "not_formed",
            Self::Displaced => "displaced",
            Self::Stopped(_) => "stopped",
            Self::Restarted(_) => "restarted",
            Self::Drained { .. } => "drained",
        }
    }

    /// Whether an operator has asked for it.
    pub fn is_ordered(&self) -> bool {
        matches!(self, Self::Stopped(_) | Self::Restarted(_) | Self::Drained { .. })
    }

    /// Whether a member has only fallen silent. It may have seen the round end otherwise.
    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Lost { how: Departure::Silent, .. })
    }

    /// The node at fault.
    pub fn rank(&self) -> Option<usize> {
        if let Self::Failed { rank, .. } | Self::Lost { rank, .. } = *self {
            Some(rank)
        } else {
            None
        }
    }

    /// The length of its text and data.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Finished | Self::Grown | Self::Displaced => 0,
            Self::Failed { process, reason, data, .. } => {
                process.host.len() + reason.len() + data.len()
            }
            Self::Lost { process, how, .. } => process.host.len() + how.to_string().len(),
            Self::Broken(text)
            | Self::NotFormed(Obstacle::Join(text))
            | Self::Unreachable(text) => text.len(),
            Self::NotFormed(_) => 0,
            Self::Stopped(by) | Self::Restarted(by) => by.len(),
            Self::Drained { host, by } => host.len() + by.len(),
        }
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.len() <= MAX_DATA_LEN + MAX_REASON_LEN + MAX_TEXT_LEN
    }
}

/// How a run of a job has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Outcome {
    #[error("every node has finished")]
    Succeeded,
    #[error("{0}; {why}", why = if .0.blame() == Blame::Fatal { "that is fatal" } else { "no restart is left" })]
    Failed(Ending),
    #[error("stopped by {0}")]
    Stopped(Operator),
    #[error("another run of the job has taken this one's place")]
    Superseded,
    #[error(
        "this node cannot learn the outcome: etcd has no record of its run, which has ended \
         or has been out of touch for too long"
    )]
    Forgotten,
}

/// Why a node is not let in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Conflict {
    #[error("this node ({own}) states node rank {rank}, and so does another ({other})")]
    Rank { rank: usize, own: Process, other: Process },
    #[error("{}", difference.describe(own, other))]
    Terms { difference: Difference, own: Process, other: Process },
    #[error(
        "this node has run nothing: it was a spare of a job that has succeeded, but with another \
         script or other arguments. Give each job a name of its own"
    )]
    Command,
    #[error("the coordinator has reached its memory limit, or the job has {MAX_NODES} nodes")]
    Full,
}
