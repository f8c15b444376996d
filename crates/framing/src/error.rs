use std::io;

use musterpoint_util::{IoCause, debug_as_display};

use crate::progress::MinProgress;

/// A frame that could not be sent or received.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

debug_as_display!(Error);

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
    /// A frame has begun, and the rest comes [too slowly](crate::Framed::min_progress).
    Stalled,
    /// The stream failed.
    Io,
    /// A typed message cannot be encoded. Nothing was written, and the stream is still usable.
    Encode,
    /// A frame is not a message of the expected type. It was skipped, and the stream is still usable.
    Decode,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("cannot send a frame of {len} bytes: the limit is {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("the peer announced a frame of {len} bytes, outside the limit of 0 to {limit}{hint}")]
    InvalidLength { len: i128, limit: usize, hint: &'static str },
    #[error("the stream ended inside a {part}: expected {expected} bytes, got {got}{hint}")]
    Truncated { part: &'static str, expected: usize, got: usize, hint: &'static str },
    #[error("a frame has stalled: {got} more bytes came in {:?}, and {} are needed", min.period, min.bytes)]
    Stalled { got: usize, min: MinProgress },
    #[error("the stream failed: {0}")]
    Io(#[source] IoCause),
    #[cfg(feature = "serde")]
    #[error("cannot encode a message in {encoding}: {problem}")]
    Encode { encoding: &'static str, problem: String },
    #[cfg(feature = "serde")]
    #[error("a frame of {len} bytes is not the expected {encoding} message: {problem}")]
    Decode { len: usize, encoding: &'static str, problem: String },
}

/// For an error about a frame that begins with `input`.
#[cold]
pub(crate) fn hint(input: &[u8]) -> &'static str {
    match input {
        // The start of an alert, and of a handshake.
        [0x15 | 0x16, 3, 0..=4, ..] => "; the peer seems to speak TLS",
        [b'P', b'R', b'O', b'X', ..] | [b'\r', b'\n', b'\r', b'\n', ..] => {
            "; it seems to be a PROXY header"
        }
        _ => "",
    }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::TooLong { .. } => ErrorKind::TooLong,
            Cause::InvalidLength { .. } => ErrorKind::InvalidLength,
            Cause::Truncated { .. } => ErrorKind::Truncated,
            Cause::Stalled { .. } => ErrorKind::Stalled,
            Cause::Io(_) => ErrorKind::Io,
            #[cfg(feature = "serde")]
            Cause::Encode { .. } => ErrorKind::Encode,
            #[cfg(feature = "serde")]
            Cause::Decode { .. } => ErrorKind::Decode,
        }
    }

    #[cold]
    pub(crate) fn new(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Cause::Io(error.into()))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match *error.0 {
            Cause::Io(error) => return error.into_inner(),
            Cause::TooLong { .. } => io::ErrorKind::InvalidInput,
            Cause::InvalidLength { .. } => io::ErrorKind::InvalidData,
            Cause::Truncated { .. } => io::ErrorKind::UnexpectedEof,
            Cause::Stalled { .. } => io::ErrorKind::TimedOut,
            #[cfg(feature = "serde")]
            Cause::Encode { .. } => io::ErrorKind::InvalidInput,
            #[cfg(feature = "serde")]
            Cause::Decode { .. } => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}
