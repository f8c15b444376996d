use std::io;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_util::{Causes, IoCause, debug_as_display};

/// A call that has no reply. It says whether the request may have been delivered.
#[derive(thiserror::Error)]
#[error("{cause}; the request {}", if *may_have_been_delivered { "may have been delivered" } else { "was not delivered" })]
pub struct Error {
    cause: Cause,
    may_have_been_delivered: bool,
    source: Option<IoCause>,
}

debug_as_display!(Error);

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call's deadline has passed.
    TimedOut,
    /// There is no connection: none could be made, or the only one has ended.
    NotConnected,
    /// The connection ended while the call was in flight.
    Lost,
    /// The request is too long, or one side cannot encode or decode it.
    InvalidRequest,
    /// The reply is not of the expected type.
    InvalidReply,
    /// The handler has panicked, or its reply is too long or cannot be encoded.
    HandlerFailed,
}

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Cause {
    #[error("no reply within {0:?}")]
    NoReply(Duration),
    #[error("timed out after {0:?}, behind the other calls in flight")]
    Crowded(Duration),
    #[error("timed out after {0:?}, with no connection{last}", last = last_failure(.1))]
    Unconnected(Duration, Option<Arc<io::Error>>),
    #[error("{0}")]
    Unreachable(Arc<io::Error>),
    #[error("the connection has ended: {}", Causes(&**.0))]
    Closed(Arc<io::Error>),
    #[error("the connection was lost: {}", Causes(&**.0))]
    Lost(Arc<io::Error>),
    #[error("{0}")]
    InvalidRequest(String),
    #[error("{0}")]
    InvalidReply(String),
    #[error("{0}")]
    HandlerFailed(String),
}

fn last_failure(error: &Option<Arc<io::Error>>) -> String {
    error.as_ref().map_or(String::new(), |error| format!(": {error}"))
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self.cause {
            Cause::NoReply(_) | Cause::Crowded(_) | Cause::Unconnected(..) => ErrorKind::TimedOut,
            Cause::Unreachable(_) | Cause::Closed(_) => ErrorKind::NotConnected,
            Cause::Lost(_) => ErrorKind::Lost,
            Cause::InvalidRequest(_) => ErrorKind::InvalidRequest,
            Cause::InvalidReply(_) => ErrorKind::InvalidReply,
            Cause::HandlerFailed(_) => ErrorKind::HandlerFailed,
        }
    }

    /// If this is `false`, no handler has seen the request or ever will, so it is safe to repeat.
    pub fn may_have_been_delivered(&self) -> bool {
        self.may_have_been_delivered
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        use Cause::*;

        let may_have_been_delivered = match cause {
            NoReply(_) | Lost(_) | InvalidReply(_) | HandlerFailed(_) => true,
            Crowded(_) | Unconnected(..) | Unreachable(_) | Closed(_) | InvalidRequest(_) => false,
        };
        let source = match &cause {
            Unreachable(error) | Closed(error) | Lost(error) => {
                Some(io::Error::from(error.kind()).into())
            }
            _ => None,
        };
        Self { cause, may_have_been_delivered, source }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::NotConnected => io::ErrorKind::NotConnected,
            ErrorKind::Lost => io::ErrorKind::ConnectionAborted,
            ErrorKind::InvalidRequest => io::ErrorKind::InvalidInput,
            ErrorKind::InvalidReply => io::ErrorKind::InvalidData,
            ErrorKind::HandlerFailed => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
