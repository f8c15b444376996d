//! The bytes by which a peer with TLS and one without recognise each other.

/// The first byte of a TLS connection.
pub const HANDSHAKE: u8 = 0x16;
/// What PyTorch's server sends to a plain-text client when it requires TLS, and ours too.
pub const REQUIRED: [u8; 4] = *b"RSL\x7f";
