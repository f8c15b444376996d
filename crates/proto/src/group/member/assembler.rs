//! Puts a result together from its pieces.

use bytes::Bytes;

use crate::group::Gathered;
use crate::group::message::{MAX_GROUP_SIZE, MAX_RESULT_LEN};
use crate::kv::reply::MAX_COPIED;
use crate::wire::ProtocolViolation;

/// The data, and the most that its table of lengths can take.
const MAX_ENCODED_LEN: usize = MAX_RESULT_LEN + 16 * MAX_GROUP_SIZE;

#[derive(Debug, Default)]
pub(super) struct Assembler(Vec<u8>);

impl Assembler {
    pub(super) fn has_begun(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn add(&mut self, piece: &[u8]) -> Result<(), ProtocolViolation> {
        if piece.is_empty() {
            return Err(ProtocolViolation::GroupMessage);
        }
        ProtocolViolation::check("result", (self.0.len() + piece.len()) as u64, MAX_ENCODED_LEN)?;
        self.0.extend_from_slice(piece);
        Ok(())
    }

    /// Adds the last piece, and gives the values of a group of `size`.
    pub(super) fn finish(
        &mut self,
        mut last: Bytes,
        size: usize,
    ) -> Result<Gathered, ProtocolViolation> {
        if self.has_begun() || last.len() <= MAX_COPIED {
            self.add(&last)?;
            last = std::mem::take(&mut self.0).into();
        }
        Gathered::decode(&last, size).ok_or(ProtocolViolation::GroupMessage)
    }
}
