//! What has become of a job's last rounds. A few nodes keep a copy, for the next coordinator.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use musterpoint_util::{after, cut};

use super::message::{
    Ending, MAX_PAST_ROUNDS, MAX_PAST_TEXT_LEN, PastEnd, PastRound, RoundId, RoundInfo,
};
use crate::status;
use crate::text::{self, shown};

const LINES_SHOWN: usize = 32;
/// More than there are. A peer could name any number.
const MAX_CAUSES: usize = 32;
const CUT: &str = "…";

#[derive(Debug)]
pub(super) struct History {
    /// The oldest first.
    rounds: Vec<PastRound>,
    /// The time from which their ages count back.
    as_of: Instant,
    /// Since this was last taken.
    pub(super) new_rounds: RoundCounts,
    /// For the newest run, as far as this coordinator has seen it: what has brought about its rounds,
    /// and the time between them.
    pub(super) causes: BTreeMap<String, u64>,
    pub(super) lost: Duration,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RoundCounts {
    pub(crate) begun: u64,
    pub(crate) failed: u64,
}

impl History {
    pub(super) fn new(rounds: Vec<PastRound>, now: Instant) -> Self {
        Self {
            rounds,
            as_of: now,
            new_rounds: RoundCounts::default(),
            causes: BTreeMap::new(),
            lost: Duration::ZERO,
        }
    }

    /// The rounds, with their ages at `now`.
    pub(super) fn rounds(&self, now: Instant) -> Vec<PastRound> {
        let mut copy = Self::new(self.rounds.clone(), self.as_of);
        copy.advance(now);
        copy.rounds
    }

    /// How long ago the first known round of `run` began.
    pub(super) fn age_of_run(&self, run: u64, now: Instant) -> Duration {
        let rounds = self.rounds.iter().filter(|round| round.id.run == run);
        let age = rounds.map(|round| round.age).max().unwrap_or_default();
        age.saturating_add(now.saturating_duration_since(self.as_of))
    }

    /// When the round has been running for `age`, or will have been.
    pub(super) fn time_at_age(&self, id: RoundId, age: Duration) -> Option<Instant> {
        let round = self.rounds.iter().find(|round| round.id == id)?;
        Some(after(self.as_of, age.saturating_sub(round.age)))
    }

    /// For how long a round that has ended had run.
    pub(super) fn length_of(&self, id: RoundId) -> Option<Duration> {
        let round = self.rounds.iter().find(|round| round.id == id)?;
        Some(round.age.saturating_sub(round.end.as_ref()?.age))
    }

    pub(super) fn begin(
        &mut self,
        &RoundInfo { id, size, restarts, .. }: &RoundInfo,
        now: Instant,
    ) {
        self.advance(now);
        match self.rounds.last().filter(|last| last.id.run == id.run).map(|last| &last.end) {
            Some(Some(end)) if self.causes.len() < MAX_CAUSES => {
                *self.causes.entry(shown(&end.cause)).or_default() += 1;
                self.lost = self.lost.saturating_add(end.age);
            }
            Some(_) => {}
            None => (self.causes, self.lost) = Default::default(),
        }
        self.merge([PastRound { id, size, restarts, age: Duration::ZERO, end: None }], now);
        self.new_rounds.begun += 1;
    }

    /// Adds what another coordinator knew. Where both know how a round ended, ours stands.
    pub(super) fn merge(&mut self, told: impl IntoIterator<Item = PastRound>, now: Instant) {
        self.advance(now);
        for round in told {
            match self.find(round.id) {
                Some(own) => {
                    (own.age, own.end) = (own.age.max(round.age), own.end.take().or(round.end))
                }
                None => self.rounds.push(round),
            }
        }
        // Within a run the numbers decide, since each age is off by the time of its message.
        let unsorted = Self::new(self.rounds.clone(), now);
        self.rounds.sort_by_key(|PastRound { id, .. }| {
            (Reverse(unsorted.age_of_run(id.run, now)), id.run, id.number)
        });
        self.rounds.drain(..self.rounds.len().saturating_sub(MAX_PAST_ROUNDS));
    }

    /// A member says that the round has been running for `age`.
    pub(super) fn backdate(&mut self, id: RoundId, age: Duration, now: Instant) {
        self.advance(now);
        if let Some(round) = self.find(id) {
            round.age = round.age.max(age);
        }
    }

    /// A later call for the same round corrects the cause, and leaves the time.
    pub(super) fn end(&mut self, id: RoundId, ending: &Ending, now: Instant) {
        let text = match ending {
            // The reason's lines are kept apart.
            Ending::Failed { rank, process, reason, .. } => {
                format!("node {rank} ({process}) failed: {reason}")
            }
            other => other.to_string(),
        };
        self.end_with(id, (ending.cause(), text), ending.is_failure(), now);
    }

    /// The coordinator has no word of the round's members since `now`.
    pub(super) fn lose_touch(&mut self, id: RoundId, text: String, now: Instant) {
        self.end_with(id, ("out_of_touch", text), false, now);
    }

    pub(super) fn regain_touch(&mut self, id: RoundId) {
        if let Some(round) = self.find(id) {
            round.end = None;
        }
    }

    pub(super) fn cost(&self) -> usize {
        self.rounds.iter().map(PastRound::text_len).sum()
    }

    pub(super) fn describe(&self, now: Instant) -> Vec<status::Round> {
        let describe = |PastRound { id, size, restarts, age, end }| status::Round {
            run: format!("{:016x}", id.run),
            number: id.number,
            size,
            restarts,
            began_seconds_ago: text::in_seconds(age),
            ended_seconds_ago: end.as_ref().map(|end| text::in_seconds(end.age)),
            has_failed: end.as_ref().is_some_and(|end| end.is_failure),
            cause: end.as_ref().map(|end| shown(&end.cause)),
            ending: end.as_ref().map(|end| first_lines(&end.text)).unwrap_or_default(),
        };
        self.rounds(now).into_iter().map(describe).collect()
    }

    fn end_with(
        &mut self,
        id: RoundId,
        (cause, text): (&str, String),
        is_failure: bool,
        now: Instant,
    ) {
        self.advance(now);
        let Some(PastRound { end, .. }) = self.find(id) else { return };
        let (age, was_failure) =
            end.as_ref().map_or((Duration::ZERO, false), |end| (end.age, end.is_failure));
        *end = Some(PastEnd {
            age,
            is_failure,
            cause: cause.into(),
            text: cut(&text, MAX_PAST_TEXT_LEN),
        });
        self.new_rounds.failed += u64::from(is_failure && !was_failure);
    }

    fn find(&mut self, id: RoundId) -> Option<&mut PastRound> {
        self.rounds.iter_mut().find(|round| round.id == id)
    }

    fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.as_of);
        for PastRound { age, end, .. } in &mut self.rounds {
            *age = age.saturating_add(elapsed);
            if let Some(end) = end {
                end.age = end.age.saturating_add(elapsed);
            }
        }
        self.as_of = self.as_of.max(now);
    }
}

fn first_lines(text: &str) -> Vec<String> {
    let mut lines = text.lines();
    let first = Vec::from_iter(lines.by_ref().take(LINES_SHOWN).map(shown));
    first.into_iter().chain(lines.next().map(|_| CUT.into())).collect()
}
