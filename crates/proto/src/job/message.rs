//! The messages between a job's nodes and their coordinator, in postcard's encoding.

mod ending;
mod faults;
mod past;
mod policy;
mod record;
mod roster;
mod round;
mod steering;
mod terms;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::ending::{Blame, Conflict, Ending, FaultKind, NodeFault, Obstacle, Outcome, Unfit};
pub(crate) use self::faults::Culprit;
pub use self::faults::{Exclusion, Faults, STEADY_AFTER};
pub use self::past::{MAX_PAST_ROUNDS, MAX_PAST_TEXT_LEN, PastEnd, PastRound};
pub use self::policy::{Growth, Policy};
pub use self::record::{Progress, Record};
pub use self::roster::Roster;
pub(crate) use self::roster::Stage;
pub use self::round::{RoundCall, RoundNotice};
pub use self::steering::{Answer, Drains, Effect, Names, Objection, Operator, Order, Steer};
pub use self::terms::{CommandDigest, Difference, Fingerprint, Terms};
use crate::wire::{MAX_TEXT_LEN, Process, encode};
use crate::wire::{op, put_field};

/// The most nodes that a job can have, spares included. Forming a round sorts them in one step.
pub const MAX_NODES: usize = 1 << 16;
/// The longest reason for a failure.
pub const MAX_REASON_LEN: usize = 4 << 10;
/// The most data that a failure can carry.
pub const MAX_DATA_LEN: usize = 16 << 10;

/// From a node to the coordinator, or from an operator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobCall {
    /// All that a coordinator has to know of this node. It is sent again when that changes.
    Announce(Box<Announcement>),
    /// The node is going for good.
    Leave(Box<NodeReport>),
    /// The answer to [`JobNotice::Lead`]: where the next round's store listens.
    Hosting {
        /// An endpoint, as text. It is empty if that store is the coordinator.
        address: String,
        /// Another port of its host, which nothing listens on.
        free_port: u16,
        /// Whether other hosts cannot reach it.
        is_loopback: bool,
        /// Never used before. It names the run, if this round is its first.
        run: u64,
    },
    /// Whether a spare could reach the lead of this round.
    Probed(RoundId, Reach),
    /// Asks for a [`Roster`].
    AskRoster,
    /// The answer to [`JobNotice::Ping`].
    Pong,
    /// What an earlier coordinator has given this node to keep. It follows the first announcement.
    History(Vec<PastRound>),
    /// The answer to [`JobNotice::Commit`], once etcd has that round.
    Committed(RoundId),
    /// The same, once etcd has the run's outcome.
    Recorded,
    /// Asks for more time to stop the workers of a round that is over.
    Extend,
    /// This moment suits a job that grows only [after a certain line](Growth::After).
    MayGrow,
    /// Asks for a last [`Roster`], since the node has waited for a round for too long.
    GiveUp,
    /// Stops the job, since this node cannot go on and the others are not to.
    Stop(Operator),
    /// The node gives this connection up, since nothing is answered. Its close, which may be read much
    /// later, is then not taken for the node's death.
    HangUp,
    /// An operator's order, which is all that its connection carries.
    Steer(Box<Steer>),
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

impl JobCall {
    /// The whole JOB request.
    pub fn to_request(&self) -> Vec<u8> {
        let mut request = vec![op::JOB];
        put_field(&mut request, &[&encode(self)]);
        request
    }

    /// For a coordinator that knows all its clients to have one owner.
    pub(crate) fn forget_user(&mut self) {
        if let Self::Announce(announcement) = self {
            announcement.terms.forget_user();
        }
    }

    /// Whether it is within the limits.
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Announce(announcement) => announcement.is_valid(),
            Self::Leave(report) => report.is_valid(),
            Self::Hosting { address, .. } => address.len() <= MAX_TEXT_LEN,
            Self::Stop(by) => by.is_valid(),
            Self::Steer(steer) => steer.is_valid(),
            Self::History(rounds) => PastRound::are_valid(rounds),
            Self::Probed(..)
            | Self::AskRoster
            | Self::Pong
            | Self::Extend
            | Self::Committed(_)
            | Self::Recorded
            | Self::MayGrow
            | Self::HangUp
            | Self::GiveUp => true,
        }
    }
}

/// From the coordinator to a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobNotice {
    /// Open a fresh store, and answer with [`JobCall::Hosting`].
    Lead {
        /// Where the round's nodes on other hosts reach the coordinator, if it has such nodes.
        coordinator: Option<IpAddr>,
    },
    /// Join this round with this rank.
    Assigned(RoundInfo, usize),
    /// This round runs without the node.
    Standby {
        /// The round.
        round: RoundInfo,
        /// Whether the coordinator hears from any of its members.
        is_in_touch: bool,
        /// Whether the node is to find out if it can reach the lead.
        probe: bool,
        /// Whether the round's only member hosts this coordinator.
        is_hosted_by_round: bool,
    },
    /// No round is running, and the next is being gathered.
    Gathering,
    /// To a lead, or the answer to [`JobCall::MayGrow`]: end this round, since more nodes can join.
    Grow(RoundId),
    /// The answer to [`JobCall::AskRoster`].
    Roster(Roster),
    /// A newcomer is in conflict with this node, and is refused if the node answers.
    Ping,
    /// The node is not let in.
    Refused(Conflict),
    /// The run that the node belongs to is over.
    Over(Outcome),
    /// To a few members of each round: keep this for the next coordinator.
    History(Vec<PastRound>),
    /// To a member: end this round so, for an operator or since another goes on in its place.
    End(RoundId, Ending),
    /// To the node that etcd has elected: write this there, and answer with [`JobCall::Committed`]
    /// or [`JobCall::Recorded`].
    Commit(Record),
    /// The answer to [`JobCall::Extend`]: for this long after that was sent, no round starts unless
    /// the node is back.
    Extended(Duration),
    /// To the members that are back from a round that has ended in silence: the ending that counts.
    Settled(RoundId, Ending),
    /// The node is kept out from now on, or no longer.
    Excluded(Option<Exclusion>),
    /// The next round forms no sooner than after this time, since rounds keep failing.
    Pause(Duration),
    /// Keep this for the next coordinator.
    Drains(Drains),
    /// This node is the one to tell the user of the outcome or the timeout that follows.
    Report,
    /// A node hosts this coordinator, so another may take its place once it is gone.
    InNode,
    /// To an operator.
    Answer(Answer),
    /// This coordinator is about to close the connection, and the node that hosts it lives on.
    Resigned,
}

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// The job's name.
    pub job: String,
    /// What it must agree on with the other nodes.
    pub terms: Terms,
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
    /// What its workers run, if it has any.
    pub command: Option<CommandDigest>,
    /// The address at which it has reached the coordinator.
    pub coordinator: IpAddr,
    /// What it knows of its newest round.
    pub report: NodeReport,
    /// What it has from etcd, if it has found the coordinator there.
    pub introduction: Option<Introduction>,
    /// What an earlier coordinator has given it to keep.
    pub drains: Drains,
}

/// What a node knows of its newest round.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Its part in that round.
    pub standing: Standing,
    /// For how long it has been working there, if it still is.
    pub running_for: Option<Duration>,
    /// Once it is back, the most that is left of any member's lease.
    pub leases_left: Duration,
    /// Whether the round can have succeeded.
    pub success: Success,
    /// Why it cannot join a round yet.
    pub unfit: Option<Unfit>,
    /// Whether, as a spare, it has seen the round's only member die with the coordinator.
    pub saw_member_die: bool,
}

impl NodeReport {
    fn is_valid(&self) -> bool {
        self.standing.is_valid() && self.unfit.as_ref().is_none_or(Unfit::is_valid)
    }
}

impl From<Standing> for NodeReport {
    /// A report that rules nothing out.
    fn from(standing: Standing) -> Self {
        Self {
            leases_left: standing.round().map_or(Duration::ZERO, |round| round.silence),
            standing,
            running_for: None,
            success: Success::Possible,
            unfit: None,
            saw_member_die: false,
        }
    }
}

/// What one member knows of whether its round has succeeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Success {
    /// It has not: this member has not finished, or the store has ended the round otherwise.
    No,
    /// This member has finished, and the others may have.
    Possible,
    /// Every member knows that all have finished, so none will ask for another round.
    Confirmed,
}

/// What a node has read in etcd before it connected.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    /// Whether it hosts this coordinator, and so commits its rounds.
    pub is_elected: bool,
    /// The newest round that was committed, as if some other node had this standing.
    pub recorded: Standing,
}

impl Announcement {
    fn is_valid(&self) -> bool {
        let NodeCount { min, max } = self.terms.nodes;
        self.job.len().max(self.process.host.len()) <= MAX_TEXT_LEN
            && self.terms.is_valid()
            && self.drains.is_valid()
            && (1..=max).contains(&min)
            && max <= MAX_NODES
            && self.rank.is_none_or(|rank| min < max || rank < max)
            && self.report.is_valid()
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
    Spare(RoundInfo),
    /// It has this rank, and is joining, working or stopping.
    Member(RoundInfo, usize),
    /// It had this rank, has seen the round end so, and is ready for the next.
    Back(RoundInfo, usize, Ending),
}

impl Standing {
    /// The round.
    pub fn round(&self) -> Option<&RoundInfo> {
        match self {
            Self::New => None,
            Self::Spare(round) | Self::Member(round, _) | Self::Back(round, ..) => Some(round),
        }
    }

    /// That round, if the node has a rank in it.
    pub(crate) fn membership(&self) -> Option<&RoundInfo> {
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
                && round.faults.is_valid()
                && round.address.len().max(round.lead.host.len()) <= MAX_TEXT_LEN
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
pub struct RoundInfo {
    /// Which round it is.
    pub id: RoundId,
    /// The member with rank 0.
    pub lead: Process,
    /// How many members it has.
    pub size: usize,
    /// How many failures there were before it.
    pub restarts: u32,
    /// The most that there may be.
    pub max_restarts: u32,
    /// How long its lease lasts.
    pub silence: Duration,
    /// Where its store listens. It is empty if that is the coordinator, wherever a node finds that.
    pub address: String,
    /// Another port of the lead's host, which was free when the round formed.
    pub free_port: u16,
    /// Whether other hosts cannot reach that.
    pub is_loopback: bool,
    /// What its members run, if that is the same on all.
    pub command: Option<CommandDigest>,
    /// What has gone wrong before it.
    pub faults: Box<Faults>,
}

impl RoundInfo {
    /// The rank of the one member that tells the user of `ending`.
    pub fn reporter(&self, ending: &Ending) -> usize {
        let is_about_lead = match ending {
            Ending::Lost { rank, .. } => *rank == 0,
            Ending::Drained { host, .. } => *host == self.lead.host,
            _ => false,
        };
        usize::from(is_about_lead && self.size > 1)
    }

    /// Whether all its members run one command, and `own` is another.
    pub(crate) fn runs_other_than(&self, own: Option<CommandDigest>) -> bool {
        self.command.zip(own).is_some_and(|(theirs, own)| theirs != own)
    }

    /// The outcome of the job, if `ending` leaves nothing to follow this round.
    pub fn outcome(&self, ending: &Ending) -> Option<Outcome> {
        let has_no_restart = ending.uses_restart() && self.restarts >= self.max_restarts;
        match ending {
            Ending::Finished => Some(Outcome::Succeeded),
            Ending::Stopped(by) => Some(Outcome::Stopped(by.clone())),
            _ if has_no_restart || ending.blame() == Blame::Fatal => {
                Some(Outcome::Failed(ending.clone()))
            }
            _ => None,
        }
    }
}
