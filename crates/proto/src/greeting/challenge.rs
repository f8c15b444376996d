//! The server's side of the greeting, with a client that has to prove the token.
//!
//! The client proves it first, so a stranger gets nothing to try guesses against.

use std::io;

use super::{CHALLENGE, EMPTY_CHECK, discovery_check, verdict};
use crate::token::{Nonce, Proof, Purpose, Token};
use crate::wire::{ProtocolViolation, VERSION, YES, op};

/// The opcode, whether the client is a member, and its nonce.
const CLAIM_LEN: usize = 2 + size_of::<Nonce>();

/// Takes what follows VALIDATE. After each call, write the [`reply`](Self::take_reply).
#[derive(Debug)]
pub struct Challenge {
    nonce: Nonce,
    awaited: Awaited,
    input: Vec<u8>,
    reply: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Discovery,
    EmptyCheck,
    Proof,
}

/// What a [`Challenge`] needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChallengeStep {
    /// More input.
    Read,
    /// A call of [`Challenge::verify`].
    Verify,
    /// Nothing, since the client does not begin as ours does, and so cannot prove anything.
    Foreign,
}

/// Why a client is not admitted. Each message is for the client's user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Denial {
    #[error(
        "the store admits only its owner, and this side's token is not the store's. Set \
         MUSTERPOINT_TOKEN here to what `musterpoint token` prints there, or start the store with --allow"
    )]
    WrongToken,
    #[error(
        "the store admits only its owner, and has no token by which to know them. Set \
         MUSTERPOINT_TOKEN to one secret on both sides, or start the store with --allow"
    )]
    ServerHasNoToken,
    #[error("the server has asked for the token, but cannot prove that it has it too")]
    FalseServer,
}

impl From<Denial> for io::Error {
    fn from(denial: Denial) -> Self {
        Self::new(io::ErrorKind::PermissionDenied, denial)
    }
}

impl Challenge {
    /// `nonce` must be random.
    pub fn new(nonce: Nonce) -> Self {
        Self { nonce, awaited: Awaited::Discovery, input: Vec::new(), reply: Vec::new() }
    }

    /// It asks for more only while it holds less than one request.
    pub fn handle_input(&mut self, bytes: &[u8]) -> Result<ChallengeStep, ProtocolViolation> {
        self.input.extend(bytes);
        if self.awaited == Awaited::Discovery {
            match self.consume(&discovery_check()) {
                None => return Ok(ChallengeStep::Read),
                Some(false) => return Ok(ChallengeStep::Foreign),
                Some(true) => self.reply.push(YES),
            }
            self.awaited = Awaited::EmptyCheck;
        }
        if self.awaited == Awaited::EmptyCheck {
            match (self.consume(&EMPTY_CHECK), &self.input[..]) {
                (Some(true), _) => self.reply.push(CHALLENGE),
                // It is answered, so that it can name both versions.
                (_, &[op::HELLO, a, b, c, d, ..]) => {
                    self.reply.extend(VERSION.to_le_bytes());
                    return Err(match u32::from_le_bytes([a, b, c, d]) {
                        VERSION => ProtocolViolation::Opcode(op::HELLO),
                        other => ProtocolViolation::Version(other),
                    });
                }
                (None, _) | (_, [op::HELLO, ..]) => return Ok(ChallengeStep::Read),
                (Some(false), _) => return Err(ProtocolViolation::Opcode(self.input[0])),
            }
            self.reply.extend(VERSION.to_le_bytes().into_iter().chain(self.nonce));
            self.awaited = Awaited::Proof;
        }
        match self.input.first() {
            Some(&opcode) if opcode != op::PROOF => Err(ProtocolViolation::Opcode(opcode)),
            _ if self.input.len() < CLAIM_LEN + size_of::<Proof>() => Ok(ChallengeStep::Read),
            _ => Ok(ChallengeStep::Verify),
        }
    }

    /// Judges the proof by the server's token, if that has one. Gives whether the client is a
    /// [`Member`](super::Role::Member).
    pub fn verify(&mut self, token: Option<&Token>) -> Result<bool, Denial> {
        let request: Vec<_> = self.input.drain(..CLAIM_LEN + size_of::<Proof>()).collect();
        let (claim, proof) = request.split_at(CLAIM_LEN);
        let transcript = [&self.nonce, claim];
        let (verdict, denial) = match token {
            Some(token) if token.accepts(proof, Purpose::Client, &transcript) => {
                self.reply.push(verdict::ADMITTED);
                self.reply.extend(token.prove(Purpose::Server, &transcript));
                return Ok(claim[1] == 1);
            }
            Some(_) => (verdict::WRONG_TOKEN, Denial::WrongToken),
            None => (verdict::SERVER_HAS_NO_TOKEN, Denial::ServerHasNoToken),
        };
        self.reply.push(verdict);
        Err(denial)
    }

    /// What to write now. It may be nothing.
    pub fn take_reply(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.reply)
    }

    /// The input that is the store's to handle.
    pub fn into_unread(self) -> Vec<u8> {
        self.input
    }

    /// Gives whether the input began with `request`, or `None` if it is too short to tell.
    fn consume(&mut self, request: &[u8]) -> Option<bool> {
        if self.input.starts_with(request) {
            self.input.drain(..request.len());
            return Some(true);
        }
        (!request.starts_with(&self.input)).then_some(false)
    }
}
