//! A job's history, as it travels between coordinators by way of its nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::RoundId;

/// The most rounds in a history.
pub const MAX_PAST_ROUNDS: usize = 16;
/// The longest account of how one of them ended.
pub const MAX_PAST_TEXT_LEN: usize = 5 << 10;

const MAX_CAUSE_LEN: usize = 32;

/// A round that has begun. Times are ages, since the hosts' clocks may disagree.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastRound {
    /// Which round it is.
    pub id: RoundId,
    /// How many members it had.
    pub size: usize,
    /// How many failures there were before it.
    pub restarts: u32,
    /// How long ago it began.
    pub age: Duration,
    /// How it ended, if it has.
    pub end: Option<PastEnd>,
}

/// The end of a [`PastRound`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastEnd {
    /// How long ago it was.
    pub age: Duration,
    /// Whether it was a failure.
    pub is_failure: bool,
    /// The cause in a word.
    pub cause: String,
    /// The same in full.
    pub text: String,
}

impl PastRound {
    pub(crate) fn text_len(&self) -> usize {
        self.end.as_ref().map_or(0, |end| end.text.len() + end.cause.len())
    }

    pub(crate) fn are_valid(rounds: &[Self]) -> bool {
        rounds.len() <= MAX_PAST_ROUNDS
            && rounds.iter().all(|round| {
                round.end.as_ref().is_none_or(|end| {
                    end.text.len() <= MAX_PAST_TEXT_LEN && end.cause.len() <= MAX_CAUSE_LEN
                })
            })
    }
}
