//! Plain TCP or mutual TLS behind one stream type, for the store and the links of a group.
//!
//! The rules are PyTorch's: both sides show a certificate, any that the CA has signed is accepted,
//! and host names are not checked.

mod error;
mod security;
mod stream;
#[cfg_attr(not(feature = "tls"), path = "tls_disabled.rs")]
mod tls;

pub use error::{Error, ErrorKind};
pub use security::Security;
pub use stream::Stream;

/// What PyTorch's server sends to a plain-text client when it requires TLS, and ours too.
#[doc(hidden)]
pub const TLS_REQUIRED: [u8; 4] = *b"RSL\x7f";
/// The first byte of a TLS connection.
#[doc(hidden)]
pub const TLS_HANDSHAKE: u8 = 0x16;
