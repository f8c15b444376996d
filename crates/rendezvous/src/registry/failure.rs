use std::time::Duration;

use musterpoint_proto::registry::Loss;
use musterpoint_proto::registry::message::{Obstacle, Refusal};

use crate::ErrorKind;

/// Why a call of a registry has failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("no answer from {store} within {timeout:?}{}", last.iter().map(|last| format!(": {last}")).collect::<String>())]
    Unanswered { store: String, timeout: Duration, last: Option<String> },
    #[error("{0}")]
    TurnedAway(String),
    #[error(transparent)]
    Refused(Refusal),
    #[error("the lock is not free: {0}")]
    Taken(Obstacle),
    #[error("timed out after {0:?} waiting for the lock: {1}")]
    Outwaited(Duration, Obstacle),
    #[error("the lock is lost: {0}")]
    Lost(Loss),
}

impl Failure {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Unanswered { .. } | Self::Taken(_) | Self::Outwaited(..) => ErrorKind::TimedOut,
            Self::TurnedAway(_) | Self::Refused(_) => ErrorKind::Store,
            Self::Lost(_) => ErrorKind::LockLost,
        }
    }
}
