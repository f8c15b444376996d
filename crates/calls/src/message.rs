//! What a frame holds: a kind, the number of a call, and more that depends on the kind.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut};

/// Rises with each request on a connection.
pub(crate) type CallId = u64;

const REQUEST: u8 = 1;
const CANCEL: u8 = 2;
const REPLY: u8 = 3;
const FAILURE: u8 = 4;
const CLOSING: u8 = 5;
/// The kinds from here on are for later releases, and a peer that does not know one passes over it.
const OPTIONAL: u8 = 128;

/// Stands for a time that does not fit the field, which is 49 days or more.
const NO_TIMEOUT: u32 = u32::MAX;

/// The start of a frame. The rest is its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Header {
    /// With the time that the caller still waits, since the two sides share no clock.
    Request(CallId, Duration),
    Cancel(CallId),
    Reply(CallId),
    /// Its body says why, in UTF-8.
    Failure(CallId, Failure),
    /// The server goes on answering, and asks the client to close once it has its replies.
    Closing,
    Optional,
}

/// Why a request has no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    /// No handler has seen it.
    Undecodable = 1,
    HandlerFailed = 2,
}

impl Header {
    pub(crate) fn append_to(self, mut frame: Vec<u8>) -> Vec<u8> {
        let (kind, id) = match self {
            Self::Request(id, _) => (REQUEST, id),
            Self::Cancel(id) => (CANCEL, id),
            Self::Reply(id) => (REPLY, id),
            Self::Failure(id, _) => (FAILURE, id),
            Self::Closing => (CLOSING, 0),
            Self::Optional => (OPTIONAL, 0),
        };
        frame.put_u8(kind);
        frame.put_u64_le(id);
        match self {
            Self::Request(_, timeout) => {
                // Rounded up, so that the server never gives up before the caller.
                frame.put_u32_le((timeout.as_millis() + 1).try_into().unwrap_or(NO_TIMEOUT));
            }
            Self::Failure(_, failure) => frame.put_u8(failure as u8),
            _ => {}
        }
        frame
    }

    /// Gives the body too.
    pub(crate) fn decode(mut frame: &[u8]) -> io::Result<(Self, &[u8])> {
        let header = Self::read(&mut frame).ok_or_else(|| violation("a frame has no valid header"));
        header.map(|header| (header, frame))
    }

    fn read(frame: &mut &[u8]) -> Option<Self> {
        let (kind, id) = (frame.try_get_u8().ok()?, frame.try_get_u64_le().ok()?);
        Some(match kind {
            REQUEST => match frame.try_get_u32_le().ok()? {
                NO_TIMEOUT => Self::Request(id, Duration::MAX),
                millis => Self::Request(id, Duration::from_millis(millis.into())),
            },
            CANCEL => Self::Cancel(id),
            REPLY => Self::Reply(id),
            FAILURE => match frame.try_get_u8().ok()? {
                1 => Self::Failure(id, Failure::Undecodable),
                _ => Self::Failure(id, Failure::HandlerFailed),
            },
            CLOSING => Self::Closing,
            OPTIONAL.. => Self::Optional,
            _ => return None,
        })
    }
}

pub(crate) fn violation(what: &str) -> io::Error {
    let message = format!("the peer does not speak the protocol of calls: {what}");
    io::Error::new(io::ErrorKind::InvalidData, message)
}
