//! A shared secret, and proofs of it that do not reveal it.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Random, and used for one connection. It makes a recorded proof worthless.
pub type Nonce = [u8; 16];
/// An HMAC-SHA256.
pub type Proof = [u8; 32];

/// Which step of which exchange a proof is for, so that it cannot be reflected into another.
#[derive(Debug, Clone, Copy)]
#[expect(missing_docs, reason = "docs/protocol.md has the exchanges")]
pub enum Purpose {
    Client = 1,
    Server = 2,
    LinkRequest = 3,
    LinkReply = 4,
    LinkConfirmation = 5,
}

/// The secret.
#[derive(Clone)]
pub struct Token(Hmac<Sha256>);

impl Token {
    /// Any bytes will do.
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// Proves the secret over `transcript`, whose parts must have fixed lengths.
    pub fn prove(&self, purpose: Purpose, transcript: &[&[u8]]) -> Proof {
        self.mac(purpose, transcript).finalize().into_bytes().into()
    }

    /// Checks a peer's proof in constant time.
    pub fn accepts(&self, proof: &[u8], purpose: Purpose, transcript: &[&[u8]]) -> bool {
        self.mac(purpose, transcript).verify_slice(proof).is_ok()
    }

    fn mac(&self, purpose: Purpose, transcript: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.0.clone().chain_update(b"musterpoint").chain_update([purpose as u8]);
        transcript.iter().for_each(|part| mac.update(part));
        mac
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}
