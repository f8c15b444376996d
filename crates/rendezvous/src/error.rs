use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use musterpoint_proto::group::message::{Attendance, Collective, Failure};
use musterpoint_proto::job::message::{Conflict, Difference, Ending, Objection, Operator, Outcome};
use musterpoint_proto::wire::ProtocolViolation;
use musterpoint_proto::wire::{Departure, Process};
use musterpoint_store::link::{Loss, OpenError};
use musterpoint_util::Printable;
use musterpoint_util::{IoCause, debug_as_display};

use crate::{Ranks, Roster, RoundEnd, registry};

/// A join, a collective, a link, a job or a registry's call that failed.
///
/// ```text
/// group "training", in join: timed out: missing 3, 17-20 of 80; came and left: 41
/// group "training", in barrier: rank 7 (host node-2, pid 4242) exited, was killed or dropped the group
/// ```
#[derive(Clone)]
pub struct Error {
    context: Context,
    cause: Arc<Cause>,
}

debug_as_display!(Error);

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A deadline passed, while waiting for other members or for the store. If the store has said
    /// who was missing, that is in [`Error::attendance`] or [`Error::roster`].
    TimedOut,
    /// A member exited, was killed, fell silent, aborted or left too early. See
    /// [`Error::lost_ranks`] and [`Error::abort_reason`].
    MemberLost,
    /// Another member has this rank. See [`Error::rank`].
    DuplicateRank,
    /// The group has another size.
    WrongSize,
    /// The group has formed already, and has no free rank.
    Full,
    /// Members called different collectives, or a job's nodes differ in a setting of the whole job.
    Mismatch,
    /// An earlier collective of this member was cancelled.
    Cancelled,
    /// An argument or an environment variable is impossible, or the data is too large.
    InvalidInput,
    /// The store or etcd was lost, turned this member away, has no room for it, or is not
    /// Musterpoint's.
    Store,
    /// A link between members could not be made.
    Link,
    /// The group is a job's round, and that has ended with no member lost.
    /// [`Round::ended`](crate::Round::ended) says why.
    RoundEnded,
    /// A round has failed with no restart left. See [`Error::round_end`].
    JobFailed,
    /// Other nodes have a run of their own under the job's name, and that goes on.
    Superseded,
    /// A [`Lock`](crate::Lock) is no longer held, and another may have it.
    LockLost,
    /// An operator has stopped the job.
    Stopped,
    /// No job or host has the name that [`JobControl`](crate::JobControl) was given, or several may be meant.
    NotFound,
    /// The job cannot do what [`JobControl`](crate::JobControl) has asked.
    Declined,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Group(#[from] Failure),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Registry(#[from] registry::Failure),
    #[error("the request was not sent: {0}")]
    TooLarge(ProtocolViolation),
    #[error("{loss}")]
    StoreLost { loss: Loss },
    #[error("rank {rank} ({process}) is gone, and it hosted the store: {loss}")]
    HostLost { rank: usize, process: Process, loss: Loss },
    #[error(
        "{loss}; either this host is cut off, or that of rank {rank} ({process}), \
         which hosts the store, is down or cut off"
    )]
    HostUnreachable { rank: usize, process: Process, loss: Loss },
    #[error("timed out, and the store did not say who is missing; it may be frozen")]
    NoAnswer,
    #[error("the store has reached its memory limit, or the members' cards are over 1 GiB")]
    StoreFull,
    #[error("the store sent a message out of turn")]
    OutOfTurn,
    #[error("an earlier collective was cancelled, so this member is out of step")]
    Cancelled,
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Listen(IoCause),
    #[error(
        "the master's port is in use by the launcher of another job; give this one another port"
    )]
    PortOfAnotherJob,
    #[error("cannot reach rank {rank}: {error}")]
    Dial { rank: usize, error: IoCause },
    #[error("the link with rank {rank} broke while the others were being made: {error}")]
    LinkLost { rank: usize, error: IoCause },
    #[error("timed out: no connection from {}", .0.as_ref().map_or("any member".into(), |ranks| format!("rank {ranks}")))]
    NotDialed(Option<Ranks>),
    #[error("timed out while other clients still use the hosted store")]
    StillHosting,
    /// What stands between a node and the coordinator that etcd is to name.
    #[cfg(feature = "etcd")]
    #[error("{0}")]
    Etcd(String),
    #[error(transparent)]
    Refused(Conflict),
    #[error("{0}")]
    NoRound(Box<NoRound>),
    #[error("{}", Outcome::Failed(RoundEnd::clone(.0).0))]
    JobFailed(RoundEnd),
    #[error("stopped by {0}")]
    Stopped(Operator),
    #[error(transparent)]
    Objection(Objection),
    #[error("no effect within {0:?}; an order that the coordinator has taken stands")]
    NoEffect(Duration),
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    #[error(
        "etcd has its last round, but no coordinator: its nodes are gone, or cannot reach etcd"
    )]
    NobodyElected,
    #[error("{}", Outcome::Superseded)]
    Superseded,
    #[error("{}", Outcome::Forgotten)]
    Forgotten,
    #[error("cannot clear the store for the next round, since other clients keep using its keys")]
    KeysInUse,
    #[error("the runtime has shut down")]
    DriverStopped,
    #[error("the task that drives it has failed: {0}")]
    DriverPanicked(tokio::task::JoinError),
    #[error("cannot join its own round: {0}")]
    Alone(Ending),
}

impl Cause {
    /// Whether a dial has reached a store that does not admit this side.
    #[cfg(feature = "etcd")]
    pub(crate) fn is_denial(&self) -> bool {
        let Self::Open(OpenError::Connect(error)) = self else { return false };
        error.outcomes().iter().any(|outcome| {
            outcome.step() == musterpoint_connector::Step::Greeting
                && outcome.error().kind() == io::ErrorKind::PermissionDenied
        })
    }

    /// Whether a dial has found every port closed.
    pub(crate) fn is_refusal(&self) -> bool {
        let Self::Open(OpenError::Connect(error)) = self else { return false };
        let mut kinds = error.outcomes().iter().map(|outcome| outcome.error().kind());
        kinds.len() > 0 && kinds.all(|kind| kind == io::ErrorKind::ConnectionRefused)
    }
}

/// What a node knows when its wait for a round times out.
#[derive(Debug)]
pub(crate) struct NoRound {
    /// `None` if the node has waited only to learn the job's outcome.
    pub(crate) timeout: Option<Duration>,
    /// The number of this node's last round, and how that ended.
    pub(crate) last: Option<(u64, Ending)>,
    pub(crate) roster: Option<Roster>,
    /// Why there is no coordinator, if there is none.
    pub(crate) coordinator: Option<Cause>,
}

impl fmt::Display for NoRound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.timeout {
            Some(timeout) => write!(f, "no round has formed within {timeout:?}")?,
            None => write!(f, "this node cannot learn the outcome")?,
        }
        match (&self.roster, &self.coordinator) {
            (Some(roster), None) => write!(f, ": {roster}")?,
            (None, None) => write!(f, ", and the coordinator did not say why; it may be frozen")?,
            (_, Some(_)) if self.timeout.is_some() && self.last.is_some() => {
                write!(f, ", and this node cannot learn the outcome")?;
            }
            (_, Some(_)) => {}
        }
        match &self.last {
            // A launcher's reason is its whole report.
            Some((number, Ending::Failed { rank, process, reason, .. })) => {
                let first = Printable(reason.lines().next().unwrap_or_default().as_bytes());
                write!(f, "\nround {number} had ended: node {rank} ({process}) failed: {first}")?;
            }
            Some((number, ending)) => write!(f, "\nround {number} had ended: {ending}")?,
            None => {}
        }
        self.coordinator
            .iter()
            .try_for_each(|cause| write!(f, "\nthere is no coordinator: {cause}"))
    }
}

/// Which group and which call an error is about.
#[derive(Debug, Clone, Default)]
pub(crate) struct Context {
    pub(crate) subject: Subject,
    pub(crate) step: Step,
}

#[derive(Debug, Clone, Default)]
pub(crate) enum Subject {
    #[default]
    None,
    /// With the rank that this member states, and the size.
    Group(Arc<str>, #[cfg_attr(not(unix), expect(dead_code))] (Option<usize>, usize)),
    Job(Arc<str>),
    /// The group of a job's round, with that round's number.
    Round(Arc<str>, u64),
    /// A name in a registry.
    Name(Arc<str>),
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) enum Step {
    #[default]
    Other,
    Join,
    In(Collective),
}

impl Context {
    pub(crate) fn error(&self, cause: impl Into<Cause>) -> Error {
        let error = Error { context: self.clone(), cause: Arc::new(cause.into()) };
        // Every failure of a group comes this way, whatever the program then makes of it.
        #[cfg(unix)]
        if let Subject::Group(_, place) = self.subject {
            crate::launcher::report(error.lost_ranks(), place);
        }
        error
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Subject::None => return Ok(()),
            Subject::Group(name, _) => write!(f, "group {name:?}")?,
            Subject::Job(name) => write!(f, "job {name:?}")?,
            Subject::Name(name) => write!(f, "name {name:?}")?,
            Subject::Round(name, number) => write!(f, "job {name:?}, round {number}")?,
        }
        match self.step {
            Step::Other => write!(f, ": "),
            Step::Join => write!(f, ", in join: "),
            Step::In(collective) => write!(f, ", in {collective}: "),
        }
    }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match &*self.cause {
            Cause::Group(Failure::TimedOut(_))
            | Cause::NoAnswer
            | Cause::NoRound(_)
            | Cause::NoEffect(_)
            | Cause::NobodyElected
            | Cause::Objection(Objection::OutOfTouch)
            | Cause::NotDialed(_)
            | Cause::StillHosting => ErrorKind::TimedOut,
            Cause::Open(OpenError::Connect(error))
                if error.kind() == musterpoint_connector::ErrorKind::TimedOut =>
            {
                ErrorKind::TimedOut
            }
            Cause::Group(Failure::Departed { .. } | Failure::Ended(Ending::Lost { .. }))
            | Cause::HostLost { .. } => ErrorKind::MemberLost,
            Cause::Group(Failure::DuplicateRank { .. }) | Cause::Refused(Conflict::Rank { .. }) => {
                ErrorKind::DuplicateRank
            }
            Cause::Group(Failure::WrongSize { .. })
            | Cause::Refused(Conflict::Terms { difference: Difference::NodeCount(_), .. }) => {
                ErrorKind::WrongSize
            }
            Cause::Group(Failure::Ended(_)) => ErrorKind::RoundEnded,
            Cause::Registry(failure) => failure.kind(),
            Cause::JobFailed(_) => ErrorKind::JobFailed,
            Cause::Stopped(_) => ErrorKind::Stopped,
            Cause::Objection(
                Objection::BelowMinimum { .. }
                | Objection::Ended(_)
                | Objection::Undone
                | Objection::TooMany,
            ) => ErrorKind::Declined,
            Cause::Objection(_) => ErrorKind::NotFound,
            Cause::Superseded => ErrorKind::Superseded,
            Cause::Group(Failure::Full { .. }) => ErrorKind::Full,
            Cause::Group(Failure::Mismatch(_))
            | Cause::Refused(Conflict::Terms { .. } | Conflict::Command) => ErrorKind::Mismatch,
            Cause::Group(Failure::TooMuchData) | Cause::TooLarge(_) | Cause::Invalid(_) => {
                ErrorKind::InvalidInput
            }
            Cause::Open(_)
            | Cause::StoreLost { .. }
            | Cause::HostUnreachable { .. }
            | Cause::StoreFull
            | Cause::KeysInUse
            | Cause::Forgotten
            | Cause::Alone(_)
            | Cause::Refused(Conflict::Full)
            | Cause::OutOfTurn => ErrorKind::Store,
            #[cfg(feature = "etcd")]
            Cause::Etcd(_) => ErrorKind::Store,
            Cause::Cancelled | Cause::DriverStopped | Cause::DriverPanicked(_) => {
                ErrorKind::Cancelled
            }
            Cause::Listen(_)
            | Cause::PortOfAnotherJob
            | Cause::Dial { .. }
            | Cause::LinkLost { .. } => ErrorKind::Link,
        }
    }

    /// Who was missing, if a join or a collective timed out.
    pub fn attendance(&self) -> Option<&Attendance> {
        if let Cause::Group(Failure::TimedOut(attendance)) = &*self.cause {
            Some(attendance)
        } else {
            None
        }
    }

    /// Who had come, if a job's round did not form in time and a coordinator has said so.
    pub fn roster(&self) -> Option<&Roster> {
        if let Cause::NoRound(no_round) = &*self.cause { no_round.roster.as_ref() } else { None }
    }

    /// How the last round ended, if a job has failed for that.
    pub fn round_end(&self) -> Option<&RoundEnd> {
        if let Cause::JobFailed(end) = &*self.cause { Some(end) } else { None }
    }

    /// The rank that was lost, has failed, is taken or could not be reached.
    pub fn rank(&self) -> Option<usize> {
        match *self.cause {
            Cause::Group(Failure::Ended(ref ending)) | Cause::JobFailed(RoundEnd(ref ending)) => {
                ending.rank()
            }
            Cause::Group(Failure::Departed { rank, .. } | Failure::DuplicateRank { rank, .. })
            | Cause::Refused(Conflict::Rank { rank, .. })
            | Cause::HostLost { rank, .. }
            | Cause::Dial { rank, .. }
            | Cause::LinkLost { rank, .. } => Some(rank),
            _ => None,
        }
    }

    /// The ranks that this member has had to do without, whatever the kind of error.
    ///
    /// Those are the ones that went or aborted, that were missing at a deadline, or that could not
    /// be reached. The rank that hosts the store counts if that fell silent, although it may be
    /// this member that is cut off.
    pub fn lost_ranks(&self) -> Ranks {
        match &*self.cause {
            Cause::Group(Failure::TimedOut(attendance)) => attendance.absent(),
            Cause::NotDialed(Some(ranks)) => ranks.clone(),
            Cause::HostUnreachable { rank, .. } => Ranks::from_iter([*rank]),
            Cause::NoRound(_) => self.roster().map(Roster::missing).cloned().unwrap_or_default(),
            Cause::Group(Failure::DuplicateRank { .. }) | Cause::Refused(_) => Ranks::default(),
            _ => Ranks::from_iter(self.rank()),
        }
    }

    /// What the lost member gave as its reason, if it [aborted](crate::Group::abort).
    ///
    /// This is the peer's own text. The error's message has it with control characters escaped.
    pub fn abort_reason(&self) -> Option<&str> {
        match &*self.cause {
            Cause::Group(Failure::Departed { how: Departure::Aborted(reason), .. }) => Some(reason),
            _ => None,
        }
    }

    /// Whether a try has found that another holds the lock, or waits for it.
    #[doc(hidden)]
    pub fn is_lock_taken(&self) -> bool {
        matches!(*self.cause, Cause::Registry(registry::Failure::Taken(_)))
    }

    pub(crate) fn cause(&self) -> &Cause {
        &self.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.context, self.cause)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &*self.cause {
            Cause::StoreLost { loss }
            | Cause::HostLost { loss, .. }
            | Cause::HostUnreachable { loss, .. } => Some(&*loss.error),
            Cause::Listen(error) | Cause::Dial { error, .. } | Cause::LinkLost { error, .. } => {
                Some(&**error)
            }
            other => other.source(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::MemberLost => io::ErrorKind::ConnectionAborted,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
