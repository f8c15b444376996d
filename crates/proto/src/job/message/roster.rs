//! The coordinator's account of who has come.

use std::fmt;

use musterpoint_util::Printable;
use serde::{Deserialize, Serialize};

use super::{NodeCount, Unfit};
use crate::ranks::Ranks;
use crate::wire::Process;

/// Who has come for a job's next round, and who has not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub(crate) nodes: NodeCount,
    /// How many nodes are waiting for a round.
    pub present: usize,
    /// The first few of them, each with the rank that it states or last had.
    pub(crate) named: Vec<(Option<usize>, Process)>,
    /// The ranks that nobody has come for, if the job has a fixed size and its nodes have ranks.
    pub missing: Ranks,
    /// A few members of the last round that have not come back.
    pub(crate) not_back: Vec<(usize, Process)>,
    /// A few nodes that could not reach the last lead.
    pub(crate) cut_off: Vec<Process>,
    /// A few nodes that have come and are not counted.
    pub(crate) unfit: Vec<(Process, Unfit)>,
    /// A few other jobs that wait for nodes there, which may be this one under a mistaken name.
    pub(crate) other_jobs: Vec<String>,
    pub(crate) stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Gathering,
    Running {
        number: u64,
        size: usize,
    },
    OutOfTouch {
        number: u64,
    },
    Stopping {
        number: u64,
    },
    InDoubt {
        number: u64,
    },
    Pausing {
        number: u64,
    },
    /// The nodes have given up.
    Abandoned,
}

impl fmt::Display for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, present, named, missing, not_back, cut_off, unfit, other_jobs, stage } =
            self;
        match stage {
            Stage::Gathering | Stage::Abandoned => {}
            Stage::Running { number, size } => {
                return write!(
                    f,
                    "waiting as a spare, while round {number} runs with {size} nodes"
                );
            }
            Stage::OutOfTouch { number } => {
                return write!(
                    f,
                    "the coordinator has lost all members of round {number}, which may still be \
                     running, so no other round may start under this job's name"
                );
            }
            Stage::InDoubt { number } => {
                return write!(
                    f,
                    "round {number} may have succeeded before this coordinator started, and no \
                     member has come that knows"
                );
            }
            Stage::Stopping { number } => write!(f, "round {number} is stopping; ")?,
            Stage::Pausing { number } => {
                write!(f, "pausing, since round {number} has failed soon after its start too; ")?
            }
        }
        let verb = match (stage, present) {
            (Stage::Abandoned, _) => "came",
            (_, 1) => "has come",
            _ => "have come",
        };
        write!(f, "{present} of {nodes} nodes {verb}")?;
        let name = |rank: Option<usize>, process| match rank {
            Some(rank) => format!("{rank} ({process})"),
            None => format!("({process})"),
        };
        write_list(f, ": ", named.iter().map(|(rank, process)| name(*rank, process)))?;
        if *present > named.len() {
            write!(f, " and {} more", present - named.len())?;
        }
        if !missing.is_empty() {
            write!(
                f,
                "; missing node rank{} {missing}",
                if missing.len() == 1 { "" } else { "s" }
            )?;
        }
        write_list(f, "; not back: ", not_back.iter().map(|(rank, p)| name(Some(*rank), p)))?;
        write_list(
            f,
            "; cannot reach node 0: ",
            cut_off.iter().map(|process| name(None, process)),
        )?;
        let other_jobs = other_jobs.iter().map(|job| format!("\"{}\"", Printable(job.as_bytes())));
        write_list(f, "; nodes also wait there under another job's name: ", other_jobs)?;
        unfit
            .iter()
            .try_for_each(|(process, why)| write!(f, "; ({process}) stays out, since {why}"))
    }
}

fn write_list(
    f: &mut fmt::Formatter<'_>,
    heading: &str,
    items: impl Iterator<Item = String>,
) -> fmt::Result {
    items
        .enumerate()
        .try_for_each(|(i, item)| write!(f, "{}{item}", if i == 0 { heading } else { ", " }))
}
