//! A rank, what it has done, and why that may not be the cause.

use std::fmt;
use std::ops::Range;

use musterpoint_proto::job::message::Ending;
use musterpoint_proto::status::Ranks;
use serde::{Deserialize, Serialize};

use super::evidence::{Exit, ExitReport};
use super::stacks::Location;
use crate::text::ranks_text;

/// The most ranges in a set of ranks, so that a verdict fits a round's failure.
const MAX_RANGES: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(super) rank: Option<usize>,
    pub(super) cause: Cause,
    pub(super) doubt: Option<Doubt>,
}

/// What the rank has done, or else what has happened to the job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Cause {
    Failed(Exit),
    /// These ranks have raised the same exception.
    FailedAlike(Ranks),
    /// Other ranks' exceptions list it, with this error.
    Accused(String),
    ExitedEarly,
    LeftAndStayed,
    PrintedException,
    /// Our library, on every rank that has failed, names it as the one that was missing.
    Missed,
    /// It has set a timer with this name.
    TimerExpired(String),
    NeverConnected(Option<Location>),
    Hangs(Location),
    JobHangs,
    Unknown,
    /// The round has ended so, and the node at fault had these ranks.
    NodeLost(Range<usize>, Ending),
    RoundEnded(Ending),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Doubt {
    FailedToo(usize),
    LostConnectionBefore(usize),
    LeftBefore(usize),
    LeftToo(Ranks),
    AnotherMayHang,
    MayHaveWaited,
    HangsButComplained(usize),
    SameMoment(Ranks),
    MayHaveHandled,
    MayUseAnotherStore(Ranks),
    MissingToo(Ranks),
    NoneStandsOut,
    /// With the ranks that are as likely.
    SeveralPlaces(Ranks),
    Unreadable(Ranks),
    SamePlace(Ranks),
    NobodyHasSaid,
    NoWordFromNodes(Ranks),
    MayBeCutOff,
    Unrecognised(usize),
    NotAlike(Ranks),
    MayBeInSubgroup,
    AllLostTouch,
    /// These ranks have lost a plain connection.
    MayBeAboutPeer(Ranks),
    OneHasEnded,
}

impl Finding {
    pub(super) fn of(rank: usize, cause: Cause, doubt: Option<Doubt>) -> Self {
        Self { rank: Some(rank), cause, doubt }
    }

    /// Its rank among `workers`, or the first of those that have failed alike.
    pub(super) fn culprit<'a>(&self, workers: &'a [ExitReport]) -> Option<&'a ExitReport> {
        let Cause::FailedAlike(ranks) = &self.cause else {
            return workers.iter().find(|worker| Some(worker.rank) == self.rank);
        };
        let first_failed = workers.iter().find(|worker| worker.has_failed());
        first_failed.or_else(|| workers.iter().find(|worker| ranks.contains(worker.rank)))
    }
}

/// As many of `ranks` as a verdict has room for, if there are any.
pub(super) fn some_of(ranks: impl IntoIterator<Item = usize>) -> Option<Ranks> {
    let all = Ranks::from_iter(ranks);
    (!all.is_empty()).then(|| all.ranges().take(MAX_RANGES).flatten().collect())
}

/// A launcher that gives up has put its host in the reason already.
pub(super) struct EndingText<'a>(pub(super) &'a Ending);

impl fmt::Display for EndingText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Ending::Failed { reason, .. } => f.write_str(reason),
            other => other.fmt(f),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(exit) => exit.fmt(f),
            Self::FailedAlike(ranks) => write!(f, "{} failed alike", ranks_text(ranks)),
            Self::Accused(_) => write!(f, "could not save or load its part of a checkpoint"),
            Self::ExitedEarly => write!(f, "exited with code 0 while the others still needed it"),
            Self::LeftAndStayed => write!(
                f,
                "closed its process group while the others still needed it, and did not exit \
                 within the grace"
            ),
            Self::PrintedException => write!(f, "had printed an exception, and was still running"),
            Self::Missed => write!(f, "did not come while the others of its group waited for it"),
            Self::TimerExpired(scope) => write!(f, "was ended by its timer \"{scope}\""),
            Self::NeverConnected(None) => write!(f, "never connected to the store"),
            Self::NeverConnected(Some(at)) => write!(f, "never connected to the store, and {at}"),
            Self::Hangs(at) => at.fmt(f),
            Self::JobHangs => write!(f, "the job hangs"),
            Self::Unknown => write!(f, "a worker has failed"),
            Self::NodeLost(ranks, ending) => {
                let ranks = match ranks.len() {
                    0 | 1 => format!("rank {}", ranks.start),
                    _ => format!("ranks {}-{}", ranks.start, ranks.end - 1),
                };
                write!(f, "was lost with its node, which had {ranks}: {}", EndingText(ending))
            }
            Self::RoundEnded(ending) => EndingText(ending).fmt(f),
        }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FailedToo(rank) => write!(f, "rank {rank} has failed too"),
            Self::LostConnectionBefore(rank) => {
                write!(f, "rank {rank} had lost a connection before that")
            }
            Self::LeftBefore(rank) => write!(f, "rank {rank} had left before that"),
            Self::LeftToo(ranks) => write!(f, "{} had left too", ranks_text(ranks)),
            Self::AnotherMayHang => write!(
                f,
                "it has lost a connection or waited in vain, and no other rank had failed or left; \
                 one may hang, which --hang-after finds"
            ),
            Self::MayHaveWaited => write!(f, "it may have been waiting for another rank"),
            Self::HangsButComplained(rank) => {
                write!(f, "rank {rank} hangs, but has complained of a peer")
            }
            Self::SameMoment(ranks) => write!(f, "{} failed at the same moment", ranks_text(ranks)),
            Self::MayHaveHandled => write!(f, "it may have handled that"),
            Self::MayUseAnotherStore(ranks) => {
                let ranks = ranks_text(ranks);
                write!(f, "the store has seen no process of {ranks}, which may use another")
            }
            Self::MissingToo(ranks) => write!(f, "the same holds for {}", ranks_text(ranks)),
            Self::NoneStandsOut => write!(f, "no rank stands out from the others"),
            Self::SeveralPlaces(_) => {
                write!(f, "the ranks are in several places, and this is only the least common")
            }
            Self::Unreadable(_) => write!(f, "its stack cannot be read"),
            Self::SamePlace(ranks) => write!(f, "in the same place: {}", ranks_text(ranks)),
            Self::NobodyHasSaid => write!(f, "no launcher has said which"),
            Self::NoWordFromNodes(nodes) => write!(f, "no word has come from node {nodes}"),
            Self::Unrecognised(rank) => {
                write!(f, "rank {rank}'s last words do not say whose fault they are")
            }
            Self::NotAlike(ranks) => write!(f, "{} had not raised that", ranks_text(ranks)),
            Self::MayBeInSubgroup => {
                write!(f, "that may be its rank in a group of only some ranks")
            }
            Self::AllLostTouch => {
                write!(f, "every rank has lost touch with another, and this was only the first")
            }
            Self::MayBeAboutPeer(ranks) => {
                write!(
                    f,
                    "the connection that {} lost may have been to another rank",
                    ranks_text(ranks)
                )
            }
            Self::OneHasEnded => {
                write!(f, "only one has exited, and the others may have handled that")
            }
            Self::MayBeCutOff => write!(f, "it may be this side that is cut off"),
        }
    }
}
