use std::io;

/// A frame that could not be sent or received.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A message was too long to send. Nothing was written, and the stream is still usable.
    TooLong,
    /// The peer announced a length that is negative or over the limit.
    InvalidLength,
    /// The stream ended inside a frame.
    Truncated,
    /// The stream failed.
    Io,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("cannot send a frame of {len} bytes: the limit is {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("the peer announced a frame of {len} bytes, outside the limit of 0 to {limit}")]
    InvalidLength { len: i128, limit: usize },
    #[error("the stream ended inside a {part}: expected {expected} bytes, got {got}")]
    Truncated { part: &'static str, expected: usize, got: usize },
    #[error("the stream failed: {0}")]
    Io(#[source] io::Error),
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::TooLong { .. } => ErrorKind::TooLong,
            Cause::InvalidLength { .. } => ErrorKind::InvalidLength,
            Cause::Truncated { .. } => ErrorKind::Truncated,
            Cause::Io(_) => ErrorKind::Io,
        }
    }

    #[cold]
    pub(crate) fn new(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Cause::Io(error))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match *error.0 {
            Cause::Io(error) => return error,
            Cause::TooLong { .. } => io::ErrorKind::InvalidInput,
            Cause::InvalidLength { .. } => io::ErrorKind::InvalidData,
            Cause::Truncated { .. } => io::ErrorKind::UnexpectedEof,
        };
        Self::new(kind, error)
    }
}
