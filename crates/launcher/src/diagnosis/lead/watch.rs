//! The lead's watch over a running round, for stalls and hangs.
//!
//! At intervals it reads the store's status. If a client has been waiting there, or the job may have
//! been quiet for too long, it asks the nodes for a survey. If all have been quiet, it asks for stacks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::{MAX_REPORT_LINES, WorkerStatus};
use musterpoint_proto::status::Status;
use musterpoint_proto::wire::MAX_TEXT_LEN;
use musterpoint_util::after;

use super::{LeadAction, LeadSettings, RoundState};
use crate::diagnosis::evidence::{Quiet, Survey};
use crate::diagnosis::hang;
use crate::diagnosis::stacks::{self, Sample};
use crate::diagnosis::stall::{Stall, longest_wait};
use crate::diagnosis::verdict::Hang;
use crate::message::{ToNodes, Trouble};
use crate::text::cut;

/// Clients that wait for this long, while the store has no descriptors for more, wait in vain.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(2);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);
const STACKS_TIMEOUT: Duration = Duration::from_secs(10);
/// A wait shows in the status once it is this old.
const SHOWN_AFTER: Duration = Duration::from_secs(1);
/// The stacks that are printed must fit one message.
const MAX_STACKS_LEN: usize = 256 << 10;
/// One stall is reported again when it has lasted this many times as long.
const REPORT_FACTOR: u32 = 3;

#[derive(Debug)]
pub(super) struct Watch {
    step: Step,
    interval: Duration,
    surveys: BTreeMap<usize, Survey>,
    samples: BTreeMap<usize, Sample>,
    /// How long the stall had lasted when it was last reported.
    reported: Duration,
    short_since: Option<Instant>,
    /// The earliest time at which the job can have been quiet for too long.
    hang_at: Option<Instant>,
}

/// Each has the time at which it ends, unless all answers come before that.
#[derive(Debug)]
enum Step {
    Pausing(Instant),
    ReadingStore,
    Surveying(Instant, Box<Status>),
    Sampling(Instant, Box<Status>),
}

impl Watch {
    pub(super) fn new(settings: &LeadSettings, now: Instant) -> Self {
        let mut watch = Self {
            step: Step::ReadingStore,
            interval: (settings.stall_after / 4).clamp(Duration::from_millis(50), SHOWN_AFTER),
            surveys: BTreeMap::new(),
            samples: BTreeMap::new(),
            reported: Duration::ZERO,
            short_since: None,
            hang_at: settings.hang_after.map(|limit| after(now, limit.time.max(settings.startup))),
        };
        watch.pause(false, now);
        watch
    }

    pub(super) fn take_survey(&mut self, node: usize, survey: Survey) {
        self.surveys.insert(node, survey);
    }

    pub(super) fn take_sample(&mut self, node: usize, sample: Sample) {
        self.samples.insert(node, sample);
    }

    pub(super) fn take_status(&mut self, status: Status, round: &mut RoundState, now: Instant) {
        let longest = longest_wait(&status);
        self.check_descriptors(&status, round, now);
        self.surveys.clear();
        let is_shown = longest >= Some(SHOWN_AFTER.min(round.settings.stall_after));
        if is_shown || self.hang_at.is_some_and(|at| now >= at) {
            round.broadcast(ToNodes::AskSurvey);
            self.step = Step::Surveying(now + SURVEY_TIMEOUT, Box::new(status));
        } else {
            self.show(&status, round);
            self.pause(longest.is_some(), now);
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        match self.step {
            Step::Pausing(end) | Step::Surveying(end, _) | Step::Sampling(end, _) => Some(end),
            Step::ReadingStore => None,
        }
    }

    /// Gives what is known of a hang, once one is found.
    pub(super) fn advance(&mut self, round: &mut RoundState, now: Instant) -> Option<Hang> {
        let answers = match self.step {
            Step::Pausing(_) | Step::ReadingStore => 0,
            Step::Surveying(..) => self.surveys.len(),
            Step::Sampling(..) => self.samples.len(),
        };
        if answers < round.size && self.next_timeout().is_none_or(|end| now < end) {
            return None;
        }
        match std::mem::replace(&mut self.step, Step::ReadingStore) {
            Step::Pausing(_) | Step::ReadingStore => {
                round.actions.push_back(LeadAction::ReadStoreStatus);
            }
            Step::Surveying(_, status) => {
                self.show(&status, round);
                if self.is_hung(round, now) {
                    self.samples.clear();
                    round.broadcast(ToNodes::AskStacks { patience: STACKS_TIMEOUT / 2 });
                    self.step = Step::Sampling(now + STACKS_TIMEOUT, status);
                } else {
                    self.pause(longest_wait(&status).is_some(), now);
                }
            }
            Step::Sampling(_, status) => return Some(self.explain_hang(&status, round)),
        }
        None
    }

    fn pause(&mut self, is_anyone_waiting: bool, now: Instant) {
        // While nobody waits, no stall can be due for a good while.
        let end = now + if is_anyone_waiting { self.interval } else { 3 * self.interval };
        self.step = Step::Pausing(self.hang_at.map_or(end, |at| at.min(end)));
    }

    fn check_descriptors(&mut self, status: &Status, round: &mut RoundState, now: Instant) {
        let Some((limit, longest)) =
            status.totals.open_file_limit_reached.zip(longest_wait(status))
        else {
            return self.short_since = None;
        };
        if longest.min(now - *self.short_since.get_or_insert(now)) >= SHORTAGE_TIMEOUT {
            round.broadcast(ToNodes::Trouble(Trouble::OpenFileLimit(limit)));
        }
    }

    /// Posts who is missing and who waits, or that nobody does, and reports a stall.
    fn show(&mut self, status: &Status, round: &mut RoundState) {
        let (longest, layout) = (longest_wait(status), &round.layout);
        let stall = (longest >= Some(SHOWN_AFTER.min(round.settings.stall_after)))
            .then(|| Stall::new(layout, &round.status.nodes, status, &self.surveys));
        let [report, waits] = [Stall::absences, Stall::waits]
            .map(|lines| stall.as_ref().map(lines).unwrap_or_default());
        let text = [&report[..], &waits].concat().join("\n");
        let shown = |lines: Vec<String>| {
            lines.iter().take(MAX_REPORT_LINES).map(|line| cut(line, MAX_TEXT_LEN)).collect()
        };
        let surveyed = self.surveys.iter().flat_map(|(&node, s)| layout.among(node, &s.finished));
        let finished = round.finished.iter().flat_map(|&node| layout.ranks_of(node));
        let posted = WorkerStatus {
            waiting: stall.as_ref().map(Stall::waiting).unwrap_or_default(),
            missing: stall.as_ref().map(Stall::missing).unwrap_or_default(),
            finished: round.status.finished.iter().chain(surveyed).chain(finished).collect(),
            report: shown(report),
            waits: shown(waits),
            ..round.status.clone()
        };
        if std::mem::replace(&mut round.status, posted) != round.status {
            round.post();
        }
        match longest.filter(|&longest| longest >= round.settings.stall_after) {
            Some(longest) if longest > self.reported.saturating_mul(REPORT_FACTOR) => {
                self.reported = longest;
                round.broadcast(ToNodes::Stalled(text));
            }
            Some(_) => {}
            None => self.reported = Duration::ZERO,
        }
    }

    fn is_hung(&mut self, round: &RoundState, now: Instant) -> bool {
        let Some(Quiet { time: limit, .. }) =
            round.settings.hang_after.filter(|_| self.hang_at <= Some(now))
        else {
            return false;
        };
        // A node that has not answered may be printing. If it is frozen, the round ends for that.
        let quiet = self.surveys.values().map(|survey| survey.quiet_for).min();
        let quiet = quiet.filter(|_| self.surveys.len() == round.size);
        let rest = limit.saturating_sub(quiet.unwrap_or(limit));
        self.hang_at = Some(after(now, rest.max(self.interval)));
        quiet >= Some(limit) && round.finished.len() < round.size
    }

    fn explain_hang(&mut self, status: &Status, round: &mut RoundState) -> Hang {
        let (layout, nodes) = (&round.layout, &round.status.nodes);
        let samples = std::mem::take(&mut self.samples).into_iter();
        let groups = stacks::group(
            samples.map(|(node, sample)| (&*nodes[node].0.host, layout.ranks_of(node), sample)),
        );
        let missing = Stall::new(layout, nodes, status, &self.surveys).missing();
        let time = round.settings.hang_after.unwrap_or_default();
        round.broadcast(ToNodes::Hung(time, cut(&stacks::describe(&groups), MAX_STACKS_LEN)));
        (hang::judge(&groups, &missing), time)
    }
}
