//! Tells a client of the store from whatever else has connected.

use std::io;

use musterpoint_util::{Printable, tls};

use super::invalid;
use crate::wire::VALIDATE;

/// A fatal `protocol_version` alert, from which PyTorch's client concludes that TLS is off.
const NO_TLS_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 0x46];

/// What the first bytes of a connection show to the server.
#[derive(Debug)]
pub enum Opening<'a> {
    /// Too little to tell.
    Incomplete,
    /// A client of the store, and the bytes that followed its VALIDATE.
    Validated(&'a [u8]),
    /// Someone else, who is sent `reply` and then closed.
    Refused {
        /// What such a peer understands as a refusal.
        reply: &'static [u8],
        /// What to log.
        error: io::Error,
    },
}

impl<'a> Opening<'a> {
    /// Judges all that has been received so far.
    pub fn of(received: &'a [u8]) -> Self {
        let refused = |reply, message: String| Self::Refused { reply, error: invalid(message) };
        match received {
            _ if received.starts_with(&VALIDATE) => Self::Validated(&received[VALIDATE.len()..]),
            _ if VALIDATE.starts_with(received) => Self::Incomplete,
            [tls::HANDSHAKE, ..] => {
                refused(&NO_TLS_ALERT, "the client uses TLS, and this server does not".into())
            }
            // Those versions start with a request: a low opcode, and a small 64-bit length.
            [0..=11, _, _, 0, 0, 0, 0, 0, 0, ..] => refused(
                &[],
                "the client sent no VALIDATE, so it is probably PyTorch 2.1 or older; \
                 this store needs PyTorch 2.2 or later"
                    .into(),
            ),
            _ => {
                let start = Printable(&received[..received.len().min(16)]);
                refused(&[], format!("not a store client: it began with \"{start}\""))
            }
        }
    }
}
