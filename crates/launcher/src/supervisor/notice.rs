//! What the supervisor has to tell the user, and its words.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use musterpoint_proto::job::message::{Ending, Exclusion, Operator, STEADY_AFTER};
use musterpoint_proto::status::Ranks;
use musterpoint_proto::wire::Process;

use super::health::RETRY_INTERVAL;
use super::{Fault, KILL_TIMEOUT};
use crate::diagnosis::evidence::Quiet;
use crate::diagnosis::verdict::Verdict;
use crate::message::Trouble;
use crate::placement::Placement;
use crate::report::turning_away;
use crate::text::{printable, ranks_text};

#[derive(Debug)]
pub(crate) enum Notice {
    RoundBegins(Arc<Placement>),
    /// It has ended so, and that is no failure.
    RoundStops(Ending),
    Verdict(Box<Verdict>, Sequel),
    /// The job keeps this node out, or no longer does.
    Excluded(Option<Exclusion>),
    /// The same for another node.
    OtherExcluded(Exclusion),
    OtherReadmitted(Process),
    Drained(Option<Operator>),
    Stopped(Operator),
    Pause(Duration),
    /// With how its health check has failed.
    Unhealthy(String),
    HealthyAgain,
    /// These two have text from the round's lead.
    Stalled(String),
    Hung(Quiet, String),
    LeaseLapsed,
    Leftovers,
    /// These workers had not stopped after their grace, or after the time that the lease left them.
    Killed {
        ranks: Ranks,
        after: Duration,
        is_for_lease: bool,
    },
    /// These workers, or else processes that they have started, have outlasted SIGKILL.
    Unkillable(Ranks),
    UnkillableGone,
    Fault(Fault),
}

/// What follows a round's failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sequel {
    /// With its number, and the most that there may be.
    Restart(u32, u32),
    /// A round that uses none.
    FreeRestart,
    /// The job's end, for lack of restarts.
    End,
    /// The same, for a worker's exit code.
    FatalEnd,
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let write_lines = |f: &mut fmt::Formatter<'_>, text: &str| {
            text.lines().try_for_each(|line| write!(f, "\n{}", printable(line)))
        };
        match self {
            Self::RoundBegins(own) => {
                let (number, nodes, size) =
                    (own.round.id.number, own.round.size, own.layout.size());
                let ranks = ranks_text(&own.ranks().collect());
                write!(f, "round {number}: node {} of {nodes}, {ranks} of {size}", own.node)
            }
            Self::RoundStops(ending @ Ending::Grown) => {
                write!(f, "{ending}; starting again with them")
            }
            Self::RoundStops(ending) => write!(f, "this round stops: {ending}"),
            Self::Verdict(verdict, sequel) => {
                write!(f, "{verdict}\n{}", printable(&verdict.summary()))?;
                match sequel {
                    Sequel::Restart(next, most) => write!(f, "; restart {next} of {most}"),
                    Sequel::FreeRestart => write!(f, "; that node is new, so this uses no restart"),
                    Sequel::FatalEnd => write!(f, "; no restart, for --fatal-exit-codes"),
                    Sequel::End => Ok(()),
                }
            }
            Self::Excluded(Some(why)) => write!(
                f,
                "this node is excluded from the job, since {why}. It stays in reserve; once it is \
                 repaired, start its launcher again"
            ),
            Self::Excluded(None) => write!(f, "this node is no longer excluded"),
            Self::OtherExcluded(why) => {
                write!(f, "the node ({}) is excluded, since {why}", why.process)
            }
            Self::OtherReadmitted(process) => {
                write!(f, "the node ({process}) is no longer excluded")
            }
            Self::Drained(Some(by)) => write!(
                f,
                "{by} has drained this host, so it gets no rank until `musterpoint drain --undo`"
            ),
            Self::Drained(None) => write!(f, "this host is no longer drained"),
            Self::Stopped(by) => write!(f, "the job was stopped by {by}"),
            Self::Pause(time) => write!(
                f,
                "rounds keep failing within {} of their start, so the next waits for {}",
                format_duration(STEADY_AFTER),
                format_duration(*time)
            ),
            Self::Unhealthy(failure) => write!(
                f,
                "the health check {}; this node stays out of the job, and tries again every {}",
                printable(failure),
                format_duration(RETRY_INTERVAL)
            ),
            Self::HealthyAgain => {
                write!(f, "the health check has passed, so this node joins the job")
            }
            Self::Stalled(report) => {
                write!(f, "the job has stalled")?;
                write_lines(f, report)
            }
            Self::Hung(quiet, stacks) => {
                write!(f, "{quiet}")?;
                write_lines(f, stacks)
            }
            Self::Leftovers => {
                write!(f, "stopping what the workers have left running, which has had its grace")
            }
            Self::LeaseLapsed => write!(
                f,
                "the round's lease has run out, so its workers stop: this node was frozen, or \
                 cannot reach node 0"
            ),
            Self::Killed { ranks, after, is_for_lease } => {
                write!(f, "killed {}, which had not stopped after {after:.1?}", ranks_text(ranks))?;
                match is_for_lease {
                    true => write!(f, "; with no coordinator, the grace ends with the lease"),
                    false => Ok(()),
                }
            }
            Self::Unkillable(ranks) => {
                let who = match ranks.is_empty() {
                    true => "a process that a worker has started".into(),
                    false => ranks_text(ranks),
                };
                write!(
                    f,
                    "SIGKILL has not ended {who} within {}, as when a process is stuck in a driver \
                     or on a disk; this node stays out of the job until it has",
                    format_duration(KILL_TIMEOUT)
                )
            }
            Self::UnkillableGone => {
                write!(f, "the stuck processes have ended, so this node rejoins")
            }
            Self::Fault(fault) => fault.fmt(f),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) | Self::Usage(error) => error.fmt(f),
            Self::Trouble(Trouble::OpenFileLimit(limit)) => {
                write!(f, "the workers' store is {}", turning_away(*limit))
            }
            Self::Trouble(Trouble::NoHello(nodes)) => {
                write!(f, "node {nodes} has joined the round, but has not answered its lead")
            }
            Self::NeverUsed => write!(
                f,
                "this node has run nothing: it was a spare of a job with no name, which has now \
                 succeeded. Name the job with --job, to keep it apart from others or to let its \
                 spares exit with 0"
            ),
            Self::NoLayout => write!(f, "the round's lead has not said which ranks this node has"),
            Self::OthersUnfinished(time) => {
                let time = format_duration(*time);
                write!(f, "the other nodes have not finished within {time} of this one")
            }
        }
    }
}
