//! The messages between a job's nodes and their coordinator, in postcard's encoding.

mod past;
mod record;
mod roster;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_util::Printable;
use serde::{Deserialize, Serialize};

pub use self::past::{MAX_PAST_ROUNDS, MAX_PAST_TEXT_LEN, PastEnd, PastRound};
pub use self::record::{Progress, Record};
pub use self::roster::Roster;
pub(crate) use self::roster::Stage;
use crate::wire::{Departure, MAX_TEXT_LEN, Process, encode};
use crate::wire::{op, put_field};

/// The most nodes that a job can have, spares included. Forming a round sorts them in one step.
pub const MAX_NODES: usize = 1 << 16;
/// The longest reason for a failure.
pub const MAX_REASON_LEN: usize = 4 << 10;
/// The most data that a failure can carry.
pub const MAX_DATA_LEN: usize = 16 << 10;

/// From a node to the coordinator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// All that a coordinator has to know of this node. It is sent again when that changes.
    Enlist(Box<Enlistment>),
    /// The node is going for good.
    Leave(Standing),
    /// The answer to [`Event::Lead`]: where the next round's store listens.
    Hosting {
        /// An endpoint, as text.
        address: String,
        /// Whether other hosts cannot reach it.
        is_loopback: bool,
        /// Never used before. It names the run, if this round is its first.
        run: u64,
    },
    /// Whether a spare could reach the lead of this round.
    Probed(RoundId, Reach),
    /// Asks for a [`Roster`].
    RollCall,
    /// The answer to [`Event::Ping`].
    Pong,
    /// What an earlier coordinator has given this node to keep. It follows the first enlistment.
    History(Vec<PastRound>),
    /// The answer to [`Event::Commit`], once etcd has that round.
    Committed(RoundId),
}

/// What has come of dialing a round's store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// Its state is unknown.
    Failed,
    /// It admits the node.
    Admitted,
    /// Its port is closed.
    Refused,
}

impl Call {
    /// The whole JOB request.
    pub fn to_request(&self) -> Vec<u8> {
        let mut request = vec![op::JOB];
        put_field(&mut request, &[&encode(self)]);
        request
    }

    pub(crate) fn is_valid(&self) -> bool {
        match self {
            Self::Enlist(enlistment) => enlistment.is_valid(),
            Self::Leave(standing) => standing.is_valid(),
            Self::Hosting { address, .. } => address.len() <= MAX_TEXT_LEN,
            Self::History(rounds) => PastRound::are_valid(rounds),
            Self::Probed(..) | Self::RollCall | Self::Pong | Self::Committed(_) => true,
        }
    }
}

/// From the coordinator to a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Open a fresh store, and answer with [`Call::Hosting`].
    Lead {
        /// Where the round's nodes on other hosts reach the coordinator, if it has such nodes.
        coordinator: Option<IpAddr>,
    },
    /// Join this round with this rank.
    Assigned(Round, usize),
    /// This round runs without the node.
    Standby {
        /// The round.
        round: Round,
        /// Whether the coordinator hears from any of its members.
        is_in_touch: bool,
        /// Whether the node is to find out if it can reach the lead.
        probe: bool,
    },
    /// No round is running, and the next is being gathered.
    Gathering,
    /// To a lead: end this round, since more nodes can join.
    Grow(RoundId),
    /// The answer to [`Call::RollCall`].
    Roster(Roster),
    /// A newcomer is in conflict with this node, and is refused if the node answers.
    Ping,
    /// The node is not let in.
    Refused(Conflict),
    /// The run that the node belongs to is over.
    Over(Outcome),
    /// To a few members of each round: keep this for the next coordinator.
    History(Vec<PastRound>),
    /// To a member: end this round, since another goes on in its place.
    Displaced(RoundId),
    /// To the node that etcd has elected: write this there, and answer with [`Call::Committed`].
    Commit(Record),
}

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enlistment {
    /// The job's name.
    pub job: String,
    /// How many nodes a round has.
    pub nodes: NodeCount,
    /// How many failures are followed by another round. A run's first round fixes it.
    pub max_restarts: u32,
    /// How long nobody must have arrived before a round forms below the maximum.
    pub settle: Duration,
    /// How long a node may be out of reach.
    pub silence: Duration,
    /// How long it may take to come back, once it has seen its round end.
    pub grace: Duration,
    /// Random, and the same on each of the node's connections.
    pub id: u64,
    /// Which of them this is. Their first messages can arrive in any order.
    pub connection: u64,
    /// Who it is.
    pub process: Process,
    /// The rank that it states.
    pub rank: Option<usize>,
    /// The address at which it has reached the coordinator.
    pub coordinator: IpAddr,
    /// Where it stands.
    pub standing: Standing,
    /// For how long it has been working in that round, if it still is.
    pub running_for: Option<Duration>,
    /// What it has from etcd, if it has found the coordinator there.
    pub introduction: Option<Introduction>,
}

/// What a node has read in etcd before it connected.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    /// Whether it hosts this coordinator, and so commits its rounds.
    pub is_elected: bool,
    /// The newest round that was committed, as if some other node had this standing.
    pub recorded: Standing,
}

impl Enlistment {
    fn is_valid(&self) -> bool {
        let NodeCount { min, max } = self.nodes;
        self.job.len().max(self.process.host.len()) <= MAX_TEXT_LEN
            && (1..=max).contains(&min)
            && max <= MAX_NODES
            && self.rank.is_none_or(|rank| min < max || rank < max)
            && self.standing.is_valid()
            && self.introduction.as_ref().is_none_or(|told| told.recorded.is_valid())
    }
}

/// The least and the most nodes of a round.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct NodeCount {
    pub min: usize,
    pub max: usize,
}

impl fmt::Display for NodeCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { min, max } = self;
        if min == max { write!(f, "{min}") } else { write!(f, "{min}:{max}") }
    }
}

/// The newest round that a node knows of, and its part in that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// It knows of none.
    New,
    /// It was left out.
    Spare(Round),
    /// It has this rank, and is joining, working or stopping.
    Member(Round, usize),
    /// It had this rank, has seen the round end so, and is ready for the next.
    Back(Round, usize, Ending),
}

impl Standing {
    /// The round.
    pub fn round(&self) -> Option<&Round> {
        match self {
            Self::New => None,
            Self::Spare(round) | Self::Member(round, _) | Self::Back(round, ..) => Some(round),
        }
    }

    /// That round, if the node has a rank in it.
    pub(crate) fn membership(&self) -> Option<&Round> {
        self.rank().and(self.round())
    }

    /// The node's rank in that round.
    pub fn rank(&self) -> Option<usize> {
        match *self {
            Self::New | Self::Spare(_) => None,
            Self::Member(_, rank) | Self::Back(_, rank, _) => Some(rank),
        }
    }

    fn is_valid(&self) -> bool {
        self.round().is_none_or(|round| {
            self.rank().unwrap_or(0) < round.size
                && round.size <= MAX_NODES
                && round.address.len() <= MAX_TEXT_LEN
        }) && !matches!(self, Self::Back(.., ending) if !ending.is_valid())
    }
}

/// Names a round.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoundId {
    /// Random for each run of a job.
    pub run: u64,
    /// From 0, within the run.
    pub number: u64,
    /// The id of the node with rank 0.
    pub lead: u64,
}

/// What all nodes know of a round.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    /// Which round it is.
    pub id: RoundId,
    /// How many members it has.
    pub size: usize,
    /// How many failures there were before it.
    pub restarts: u32,
    /// The most that there may be.
    pub max_restarts: u32,
    /// Where its store listens.
    pub address: String,
    /// Whether other hosts cannot reach that.
    pub is_loopback: bool,
}

impl Round {
    /// The outcome of the job, if `ending` leaves nothing to follow this round.
    pub fn outcome(&self, ending: &Ending) -> Option<Outcome> {
        match ending {
            Ending::Finished => Some(Outcome::Succeeded),
            _ if ending.is_failure() && self.restarts >= self.max_restarts => {
                Some(Outcome::Failed(ending.clone()))
            }
            _ => None,
        }
    }
}

/// Why a round is over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Ending {
    #[error("every node has finished")]
    Finished,
    #[error("more nodes have come")]
    Grown,
    #[error("node {rank} ({process}) failed: {}", Printable(reason.as_bytes()))]
    Failed { rank: usize, process: Process, reason: String, data: Bytes },
    #[error("node {rank} ({process}) {}", describe(how))]
    Lost { rank: usize, process: Process, how: Departure },
    /// Its group has failed in some other way, as when a collective timed out.
    #[error("{}", Printable(.0.as_bytes()))]
    Broken(String),
    /// Not all of its members came to its store, so none began to work.
    #[error("the round did not form: {}", Printable(.0.as_bytes()))]
    NotFormed(String),
    /// The node that says so is one that did not come.
    #[error("cannot reach the round's lead: {}", Printable(.0.as_bytes()))]
    Unreachable(String),
    #[error("another round of the job goes on in its place")]
    Displaced,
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
    /// Whether it uses up a restart.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed { .. } | Self::Lost { .. } | Self::Broken(_))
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
            Self::Broken(text) | Self::NotFormed(text) | Self::Unreachable(text) => text.len(),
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
    #[error("{0}; no restart is left")]
    Failed(Ending),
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
    #[error(
        "this node ({own}) says that the job has {claimed} nodes, but another ({other}) says {actual}"
    )]
    NodeCount { claimed: NodeCount, actual: NodeCount, own: Process, other: Process },
    #[error("the coordinator has reached its memory limit, or the job has {MAX_NODES} nodes")]
    Full,
}
