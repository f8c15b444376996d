//! What the supervisor is told, and what it asks for.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use musterpoint_proto::job::Lease;
use musterpoint_proto::job::message::{Ending, Exclusion, Operator, RoundInfo, Unfit};
use musterpoint_proto::relay::message::WorkerStatus;
use musterpoint_proto::status::Status;
use nix::sys::signal::Signal;

use super::{JobEvent, Notice};
use crate::diagnosis::evidence::ExitReport;
use crate::diagnosis::verdict::Verdict;
use crate::message::{Message, Trouble};
use crate::placement::Placement;

#[derive(Debug)]
pub(crate) enum Event {
    Signal(Request),
    /// [`Action::StartWorker`] has failed.
    Broken(Fault),

    /// A round has formed, in which this node has this rank.
    RoundFormed(RoundInfo, usize),
    LeaseRenewed(Lease),
    RoundEnded(Ending),
    /// The coordinator has settled on this ending for the last round.
    Settled(Ending),
    /// The job keeps this node out from now on, or no longer.
    Excluded(Option<Exclusion>),
    /// The next round forms no sooner than after this time.
    Pause(Duration),
    /// This operator keeps this node's host out from now on, or nobody does.
    Drained(Option<Operator>),
    /// This node is the one to publish the job's end, which follows.
    Report,
    /// The answer to [`Action::CheckHealth`]. The error says how it has failed.
    HealthChecked(Result<(), String>),
    /// The job is over, or this node has left it.
    JobOver(JobEnd),

    /// The answers to [`Action::OpenRelay`].
    RelayOpened,
    RelayFailed(Fault),
    Message(Message),
    /// The answer to [`Action::ReadStoreStatus`].
    StoreStatus(Box<Status>),
    /// The answer to [`Action::FindDeparted`]: the ranks that have left the round's store.
    Departed(BTreeSet<usize>),
    /// The answer to [`Action::AwaitDumps`].
    DumpsWritten,
    /// The answer to [`Action::CollectReports`].
    Reports(Vec<ExitReport>),

    /// The answer to [`Action::Prepare`].
    Prepared,
    WorkerStarted,
    WorkerExited {
        rank: usize,
        how: WorkerEnd,
    },
    /// A worker has printed a line after which the job may grow.
    MayGrow,
    /// The watchdog has signalled the workers, since it had no renewal in time.
    WatchdogFired,
    /// After [`Action::Stop`], no process of the round is left, and their output is in the queue.
    ProcessesGone,
    /// The answer to [`Action::FlushOutput`].
    OutputWritten {
        is_complete: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkerEnd {
    Succeeded,
    Failed,
    /// It has failed with an exception of its own, and last wrote to stderr at this time.
    Raised(Instant),
    /// It has failed, and its last words do not put that down to a fault of its own.
    Complained,
    /// The same, for a collective's timeout.
    TimedOut,
}

/// What a signal asks of the launcher.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Request {
    /// Pass this signal on, and end the job.
    Stop(Signal),
    /// Pass this signal on, and nothing more.
    Forward(Signal),
    /// Ctrl-Z.
    Suspend,
}

#[derive(Debug, Clone)]
pub(crate) enum JobEnd {
    /// Or this node has left, as it asked to.
    Succeeded,
    /// The last round has ended so, with no restart left.
    Failed(Ending),
    Stopped(Operator),
    Error(Fault),
}

/// Why this node cannot go on.
#[derive(Debug, Clone)]
pub(crate) enum Fault {
    /// An error of the driver's or of the job's, which has its own message.
    Error(Arc<dyn Error + Send + Sync>),
    /// The same for a setting that is impossible.
    Usage(Arc<dyn Error + Send + Sync>),
    Trouble(Trouble),
    /// The round's lead has not said which ranks this node has.
    NoLayout,
    /// The other nodes have not finished within this time of this one.
    OthersUnfinished(Duration),
    /// A job with no name has succeeded while this node was a spare all along.
    NeverUsed,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Start standbys until each worker has them for so many rounds, to import modules ahead.
    StartStandbys(usize),
    Join,
    /// Ask the round's store to end it so.
    Propose(Ending),
    /// Tell the job that the workers are being stopped because the lease is running out.
    Lapse,
    /// Tell it that they are gone, and that this node wants the next round.
    Ready,
    /// Tell it why the next round has to do without this node.
    StayOut(Unfit),
    /// Tell it that this is a good moment to end the round, if more nodes can join.
    OfferGrowth,
    Leave,

    CheckHealth,
    KillHealthCheck,

    OpenRelay,
    Send(Message),
    /// Show this in the status of the round's store and of the coordinator.
    Post(WorkerStatus),
    ReadStoreStatus,
    FindDeparted,
    /// Wait until each running worker's flight recorder has written its dump.
    AwaitDumps,
    CollectReports {
        suspect: Option<usize>,
    },
    /// Drop the relay, and whatever else belongs to the round.
    CloseRound,

    /// Make the folders for the round's logs.
    Prepare(Arc<Placement>),
    /// Start the worker with this rank, unless it is too late for that.
    StartWorker {
        rank: usize,
        not_after: Instant,
    },
    /// Have the watchdog send SIGTERM and SIGKILL at these times, in place of earlier ones.
    ArmWatchdog {
        stop_at: Option<Instant>,
        kill_at: Instant,
    },
    DisarmWatchdog,
    /// Send `signal` to every process of the round, apart from the groups of these workers.
    Stop {
        signal: Signal,
        except: BTreeSet<usize>,
    },
    /// Send it to the workers alone.
    Forward(Signal),
    /// Suspend the workers and this process, until someone continues it.
    Suspend,

    Say(Notice),
    /// Give it to the command of `--on-event`, with the newest round that this node has been in.
    Publish(JobEvent, Option<Box<RoundInfo>>),
    /// Put it beside the round's logs. Unless it `replaces` one that is there, that stays.
    SaveVerdict {
        verdict: Box<Verdict>,
        placement: Arc<Placement>,
        replaces: bool,
    },
    /// Put the stacks of a hang there too.
    SaveStacks(String, Arc<Placement>),
    /// Write it where whoever has started this launcher looks for its failure.
    WriteErrorFile(Box<Verdict>),
    FlushOutput,
    /// Say what has not been written, and wait for it no longer.
    AbandonOutput,
    Exit(u8),
}

impl Fault {
    pub(super) fn exit_code(&self) -> u8 {
        if let Self::Usage(_) = self { 2 } else { 1 }
    }
}
