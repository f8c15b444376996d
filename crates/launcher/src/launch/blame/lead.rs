//! The lead's watch over a whole round: it reports stalls, finds hangs, and leads the inquiry.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::launch::relay::Relay;
use humantime::format_duration;
use musterpoint_proto::relay::message::{Board, Call, Event, MAX_REPORT_LINES, Target};
use musterpoint_proto::status::Status;
use musterpoint_proto::wire::MAX_TEXT_LEN;
use musterpoint_store::Server;
use musterpoint_util::{deadline_in, timeout_at};
use tokio::sync::watch;
use tokio::time::Instant;

use super::judge::Finding;
use super::message::{Answer, Question, decode, encode};
use super::stall::{Stall, longest_wait};
use super::survey::Survey;
use super::testimony::Testimony;
use super::{Verdict, hang};
use crate::launch::place::Launchers;
use crate::launch::stacks::{self, Sample};
use crate::report::{self, cut};

/// Clients that wait for this long, while the store has no descriptors for more, wait in vain.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(2);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);
const STACKS_TIMEOUT: Duration = Duration::from_secs(10);
/// A wait shows in the status once it is this old, in seconds.
const SHOWN_AFTER: f64 = 1.0;
/// The stacks that are printed must fit one message.
const MAX_STACKS_LEN: usize = 256 << 10;

pub(in super::super) struct Settings {
    pub(in super::super) launchers: Arc<Launchers>,
    pub(in super::super) store: Arc<Server>,
    pub(in super::super) stall_after: Duration,
    pub(in super::super) hang_after: Option<Duration>,
    /// How long a node may take to stop its workers.
    pub(in super::super) patience: Duration,
    /// Gets each board too, for the coordinator.
    pub(in super::super) boards: watch::Sender<Option<Board>>,
}

struct Lead {
    settings: Settings,
    relay: Relay,
    board: Board,
    /// What the nodes have said, by their ranks.
    finished: BTreeSet<usize>,
    failed: Option<usize>,
    surveys: BTreeMap<usize, Survey>,
    samples: BTreeMap<usize, Sample>,
    testimonies: BTreeMap<usize, Testimony>,
    testified: BTreeSet<usize>,
}

/// Ends only if the relay is lost.
pub(in super::super) async fn run(relay: Relay, settings: Settings) -> io::Result<()> {
    let mut lead = Lead {
        board: settings.launchers.board(),
        settings,
        relay,
        finished: BTreeSet::new(),
        failed: None,
        surveys: BTreeMap::new(),
        samples: BTreeMap::new(),
        testimonies: BTreeMap::new(),
        testified: BTreeSet::new(),
    };
    lead.post();
    let hang = lead.watch().await?;
    lead.inquire(hang).await?;
    lead.listen(Duration::MAX, |_| false).await
}

impl Lead {
    /// Watches until a worker has failed, or else gives what is known of a hang.
    async fn watch(&mut self) -> io::Result<Option<(Finding, String)>> {
        let Settings { stall_after, hang_after, .. } = self.settings;
        let interval = (stall_after / 4).clamp(Duration::from_millis(50), Duration::from_secs(1));
        let (mut reported, mut short_since, mut longest) = (0.0, None, None);
        let mut hang_at = deadline_in(hang_after.unwrap_or(Duration::MAX));
        loop {
            // While nobody waits, no stall can be due for a good while.
            let pause = if longest.is_some() { interval } else { 3 * interval };
            self.listen(pause.min(hang_at - Instant::now()), |lead| lead.failed.is_some()).await?;
            let status = self.status();
            longest = longest_wait(&status);
            self.check_descriptors(&status, &mut short_since);

            let is_stalled = longest.is_some_and(|longest| longest >= stall_after.as_secs_f64());
            let is_shown = is_stalled || longest >= Some(SHOWN_AFTER);
            let hang_after = hang_after.filter(|_| Instant::now() >= hang_at);
            self.surveys.clear();
            if self.failed.is_none() && (is_shown || hang_after.is_some()) {
                self.ask(&Question::Survey);
                self.listen(SURVEY_TIMEOUT, |lead| {
                    lead.failed.is_some() || lead.surveys.len() == lead.size()
                })
                .await?;
            }
            if self.failed.is_some() {
                return Ok(None);
            }
            let report = self.show(is_shown.then_some(&status));
            // One stall is reported again only when it has lasted three times as long.
            reported = longest.filter(|_| is_stalled).map_or(0.0, |longest| {
                match longest > 3.0 * reported {
                    true => {
                        self.ask(&Question::Say(format!("the job has stalled\n{report}")));
                        longest
                    }
                    false => reported,
                }
            });
            if let Some(after) = hang_after {
                // A node that has not answered may be printing. If it is frozen, the round ends for that.
                let quiet = self.surveys.values().map(|survey| survey.quiet_for).min();
                match quiet.filter(|_| self.surveys.len() == self.size()) {
                    Some(quiet) if quiet >= after && self.finished.len() < self.size() => {
                        return self.explain_hang(after).await;
                    }
                    quiet => {
                        hang_at =
                            deadline_in(after.saturating_sub(quiet.unwrap_or(after)).max(interval))
                    }
                }
            }
        }
    }

    fn check_descriptors(&mut self, status: &Status, short_since: &mut Option<Instant>) {
        let Some((shortage, longest)) =
            report::file_shortage(&status.totals).zip(longest_wait(status))
        else {
            return *short_since = None;
        };
        let short_for = short_since.get_or_insert_with(Instant::now).elapsed();
        if short_for.min(Duration::from_secs_f64(longest)) >= SHORTAGE_TIMEOUT {
            self.ask(&Question::GiveUp(format!("the workers' store is {shortage}")));
        }
    }

    /// Posts who is missing and who waits in `status`, or that nobody does, and gives that as text.
    fn show(&mut self, status: Option<&Status>) -> String {
        let launchers = Arc::clone(&self.settings.launchers);
        let stall = status.map(|status| Stall::new(&launchers, status, &self.surveys));
        let report = stall.as_ref().map(Stall::report).unwrap_or_default();
        let surveyed =
            self.surveys.iter().flat_map(|(&node, survey)| launchers.among(node, &survey.finished));
        let finished = self.finished.iter().flat_map(|&node| launchers.nodes[node].range());
        let board = Board {
            waiting: stall.as_ref().map(Stall::waiting).unwrap_or_default(),
            missing: stall.as_ref().map(Stall::missing).unwrap_or_default(),
            finished: self.board.finished.iter().chain(surveyed).chain(finished).collect(),
            report: report
                .lines()
                .take(MAX_REPORT_LINES)
                .map(|line| cut(line, MAX_TEXT_LEN))
                .collect(),
            ..self.board.clone()
        };
        if std::mem::replace(&mut self.board, board) != self.board {
            self.post();
        }
        report
    }

    async fn explain_hang(&mut self, after: Duration) -> io::Result<Option<(Finding, String)>> {
        self.ask(&Question::Stacks { patience: STACKS_TIMEOUT / 2 });
        self.listen(STACKS_TIMEOUT, |lead| {
            lead.failed.is_some() || lead.samples.len() == lead.size()
        })
        .await?;
        if self.failed.is_some() {
            return Ok(None);
        }
        let (launchers, status) = (Arc::clone(&self.settings.launchers), self.status());
        let samples = std::mem::take(&mut self.samples).into_iter();
        let groups = stacks::group(samples.map(|(node, sample)| {
            let card = &launchers.nodes[node];
            (&*card.process.host, card.range(), sample)
        }));
        let summary = format!("no rank has printed anything for {}", format_duration(after));
        self.ask(&Question::Say(cut(
            &format!("{summary}\n{}", stacks::describe(&groups)),
            MAX_STACKS_LEN,
        )));
        let missing = Stall::new(&launchers, &status, &self.surveys).missing();
        Ok(Some((hang::judge(&groups, &missing), summary)))
    }

    async fn inquire(&mut self, hang: Option<(Finding, String)>) -> io::Result<()> {
        self.ask(&Question::Testify {
            suspect: hang.as_ref().and_then(|(finding, _)| finding.rank),
        });
        self.listen(self.settings.patience, |lead| lead.testified.len() == lead.size()).await?;
        let launchers = Arc::clone(&self.settings.launchers);
        let workers = std::mem::take(&mut self.testimonies).into_values().collect();
        let mut verdict = Verdict::reach(&launchers, workers, hang);
        verdict.note_silence(
            &(0..self.size()).filter(|node| !self.testified.contains(node)).collect(),
        );

        (self.board.failed, self.board.stopped) = (verdict.failed(), verdict.stopped.clone());
        (self.board.waiting, self.board.missing, self.board.report) = Default::default();
        self.post();
        // A node that has finished can no longer fail the round.
        let nodes = [verdict.rank.and_then(|rank| launchers.node_of(rank)), self.failed]
            .into_iter()
            .flatten();
        let can_fail =
            |node: &usize| !self.finished.contains(node) && self.testified.contains(node);
        let node = nodes.chain(0..self.size()).find(can_fail).unwrap_or(0);
        self.ask(&Question::Verdict { node, verdict: Box::new(verdict) });
        Ok(())
    }

    /// Takes in the nodes' messages until `is_done`, for at most `time`.
    async fn listen(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) -> io::Result<()> {
        let deadline = deadline_in(time);
        while !is_done(self) {
            let Ok(event) = timeout_at(deadline, self.relay.recv()).await else { break };
            if let Event::Message(_, data) = event? {
                decode(&data).into_iter().for_each(|answer| self.take(answer));
            }
        }
        Ok(())
    }

    fn take(&mut self, answer: Answer) {
        let launchers = &self.settings.launchers;
        match answer {
            Answer::Stacks { node, .. }
            | Answer::Survey { node, .. }
            | Answer::Finished { node }
            | Answer::Failed { node }
            | Answer::Testimony { node, .. }
                if node >= launchers.nodes.len() => {}
            Answer::Stacks { node, sample, .. } => drop(self.samples.insert(node, sample)),
            Answer::Survey { node, survey } => drop(self.surveys.insert(node, survey)),
            Answer::Finished { node } => drop(self.finished.insert(node)),
            Answer::Failed { node } => drop(self.failed.get_or_insert(node)),
            Answer::Testimony { node, workers, is_last } => {
                let own = workers
                    .into_iter()
                    .filter(|worker| launchers.node_of(worker.rank) == Some(node));
                self.testimonies.extend(own.map(|worker| (worker.rank, worker)));
                self.testified.extend(is_last.then_some(node));
            }
        }
    }

    /// Without the group that the launchers themselves form, which says nothing of the workers.
    fn status(&self) -> Status {
        let (mut status, own) =
            (self.settings.store.status(), format!("round {} of run ", self.board.round));
        status.groups.retain(|group| !group.name.starts_with(&own));
        status
    }

    fn size(&self) -> usize {
        self.settings.launchers.nodes.len()
    }

    fn ask(&mut self, question: &Question) {
        self.relay.send(&Call::Send(Target::Nodes, &encode(question)));
    }

    fn post(&mut self) {
        self.relay.send(&Call::Post(self.board.clone()));
        self.settings.boards.send_replace(Some(self.board.clone()));
    }
}
