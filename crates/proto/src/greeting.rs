//! The start of a connection: a client's [`Greeting`], and the server's [`Opening`] and [`Challenge`].

mod challenge;
mod client;
mod opening;

use std::io;

pub use self::challenge::{Challenge, ChallengeStep, Denial};
pub use self::client::{Dialect, Greeting, GreetingStep, Role};
pub use self::opening::Opening;
use crate::wire::{DISCOVERY_KEY, op, put_field};

/// A CHECK of no keys, which every store answers with a yes, unless it wants a proof first.
const EMPTY_CHECK: [u8; 9] = [op::CHECK, 0, 0, 0, 0, 0, 0, 0, 0];
/// That other answer. The server's version and its nonce follow.
const CHALLENGE: u8 = 2;

/// The server's answer to a proof.
mod verdict {
    /// Its own proof follows.
    pub(super) const ADMITTED: u8 = 0;
    pub(super) const WRONG_TOKEN: u8 = 1;
    pub(super) const SERVER_HAS_NO_TOKEN: u8 = 2;
}

/// A server has too few descriptors left to take another client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the store is at its limit of {0} open files; `ulimit -n` on its host raises the limit")]
pub struct OpenFileLimit(pub u64);

impl From<OpenFileLimit> for io::Error {
    fn from(limit: OpenFileLimit) -> Self {
        // A connector retries this kind, and the shortage may pass.
        Self::new(io::ErrorKind::ConnectionAborted, limit)
    }
}

/// A CHECK of the key that only our server has.
fn discovery_check() -> Vec<u8> {
    let mut request = [&[op::CHECK][..], &1_u64.to_le_bytes()].concat();
    put_field(&mut request, &[DISCOVERY_KEY]);
    request
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
