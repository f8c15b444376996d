use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ranks::Ranks;
use crate::relay::message::WorkerStatus;
use crate::text::shown;

/// A job that this store coordinates, or whose round runs on it.
///
/// In every text here, control characters are escaped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Job {
    /// Its name.
    pub name: String,
    /// Where it stands.
    pub state: JobState,
    /// For how long it has stood there.
    pub state_seconds: f64,
    /// Its current or last run, in hexadecimal. `None` if that has had no round.
    pub run: Option<String>,
    /// How many more failures are followed by another round, unless there is no limit or it is over.
    pub restarts_left: Option<u32>,
    /// How many of that run's rounds have ended for each [cause](Round::cause) and been followed by
    /// another, as far as this coordinator has seen.
    pub restarts_by_cause: BTreeMap<String, u64>,
    /// The time between those rounds and the next.
    pub lost_seconds: f64,
    /// Who has stopped it, as `user@host`.
    pub stopped_by: Option<String>,
    /// The least number of nodes in a round.
    pub min_nodes: usize,
    /// The most.
    pub max_nodes: usize,
    /// Who has come and who has not, while no round is running.
    pub roster: Option<String>,
    /// The nodes that are connected, with spares and other waiting ones first. Up to 2,048.
    pub nodes: Vec<Node>,
    /// How many further nodes there are.
    pub unlisted_nodes: usize,
    /// The hosts that are drained and have no node in the job, each with who has drained it.
    pub drained_hosts: BTreeMap<String, String>,
    /// Its last 16 rounds, the oldest first, which may be of earlier runs under the same name.
    pub rounds: Vec<Round>,
    /// The workers of its newest round, if its nodes are launchers and their lead is connected.
    pub workers: Option<Workers>,
}

/// Where a [`Job`] stands. JSON and messages have the name in lower case, as in `out of touch`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JobState {
    /// It waits for enough nodes.
    Gathering,
    /// A round is running.
    Running,
    /// A round has ended, and its members are stopping their work.
    Stopping,
    /// The coordinator hears from no member of a round that may be running.
    #[serde(rename = "out of touch")]
    OutOfTouch,
    /// Its last run has succeeded.
    Succeeded,
    /// Its last run has not.
    Failed,
    /// An operator has ended its last run.
    Stopped,
}

/// The part that a [`Node`] has. JSON and messages have the name in lower case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NodeState {
    /// It is in the running round.
    Member,
    /// A round is running without it.
    Spare,
    /// It waits for the next round.
    Waiting,
    /// It is stopping the work of a round that has ended.
    Stopping,
    /// The job keeps it out, for the failures that it has caused.
    Excluded,
    /// It has not passed its health check, or has processes that cannot be ended.
    Unfit,
    /// An operator keeps its host out.
    Drained,
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One node of a [`Job`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Its part in the job.
    pub state: NodeState,
    /// The rank that it has, last had or states.
    pub rank: Option<usize>,
    /// Why it is excluded, unfit or drained.
    pub reason: Option<String>,
}

/// One round of a [`Job`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Round {
    /// Its run, in hexadecimal.
    pub run: String,
    /// Its number.
    pub number: u64,
    /// How many nodes it had.
    pub size: usize,
    /// How many restarts had been used before it.
    pub restarts: u32,
    /// How long ago it began.
    pub began_seconds_ago: f64,
    /// How long ago it ended, if it has.
    pub ended_seconds_ago: Option<f64>,
    /// Whether that was a failure.
    pub has_failed: bool,
    /// What ended it, in a word. For a failure, that is `code`, `rank`, `hardware`, `memory`, `network`,
    /// `hang`, `node` or `unknown`. Otherwise it is `finished`, `grown`, `restarted`, `drained`,
    /// `stopped`, `displaced`, `not_formed` or `out_of_touch`.
    pub cause: Option<String>,
    /// What ended it, in one line or more. For a launcher's job, this is the root cause.
    pub ending: Vec<String>,
}

/// The workers of one round. A rank that is in none of the sets is running.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Workers {
    /// The round's number.
    pub round: u64,
    /// The number of ranks.
    pub size: usize,
    /// Each node's launcher and ranks, in the order of the nodes' own ranks.
    pub launchers: Vec<Launcher>,
    /// The ranks that have been waiting in the round's store for a second or more.
    pub waiting: Ranks,
    /// The ranks that have not connected to that store, while others wait there.
    pub missing: Ranks,
    /// The ranks that have exited with code 0, as far as is known yet.
    pub finished: Ranks,
    /// The ranks that have failed.
    pub failed: Ranks,
    /// The ranks that their launcher has stopped.
    pub stopped: Ranks,
    /// Who is missing, and who waits for what.
    pub report: Vec<String>,
}

/// The launcher of some [`Workers`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Launcher {
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Its workers.
    pub ranks: Ranks,
}

impl Job {
    /// What the round's own store knows of a job.
    pub(crate) fn of_workers(name: &str, posted: &WorkerStatus) -> Self {
        Self {
            name: shown(name),
            state: JobState::Running,
            state_seconds: 0.0,
            run: None,
            restarts_left: None,
            restarts_by_cause: BTreeMap::new(),
            lost_seconds: 0.0,
            stopped_by: None,
            min_nodes: posted.nodes.len(),
            max_nodes: posted.nodes.len(),
            roster: None,
            nodes: Vec::new(),
            unlisted_nodes: 0,
            drained_hosts: BTreeMap::new(),
            rounds: Vec::new(),
            workers: None,
        }
    }

    /// About the length of its JSON.
    pub(crate) fn text_len(&self) -> usize {
        const ITEM_LEN: usize = 48;

        let nodes = self.nodes.iter().flat_map(|node| [&node.host].into_iter().chain(&node.reason));
        let endings = self.rounds.iter().flat_map(|round| &round.ending);
        let workers = self.workers.iter();
        let hosts =
            workers.clone().flat_map(|w| w.launchers.iter().map(|l| &l.host).chain(&w.report));
        let drains = self.drained_hosts.iter().flat_map(|(host, by)| [host, by]);
        let texts =
            nodes.chain(drains).chain(endings).chain(hosts).chain([&self.name]).chain(&self.roster);
        let sets =
            workers.flat_map(|w| [&w.waiting, &w.missing, &w.finished, &w.failed, &w.stopped]);
        texts.map(|text| ITEM_LEN + text.len()).sum::<usize>()
            + sets.map(|ranks| 9 * ranks.range_count()).sum::<usize>()
    }
}

impl Workers {
    /// `shows_waits` is false where the waits are in the same status already.
    pub(crate) fn new(posted: &WorkerStatus, shows_waits: bool) -> Self {
        let WorkerStatus { round, waiting, missing, finished, failed, stopped, .. } =
            posted.clone();
        let mut next = 0;
        let launchers = posted.nodes.iter().map(|(process, workers)| {
            let ranks = next..next + usize::from(*workers);
            next = ranks.end;
            let ranks = Ranks::from_ranges([ranks].into_iter().filter(|ranks| !ranks.is_empty()));
            Launcher { host: shown(&process.host), pid: process.pid, ranks }
        });
        let waits = posted.waits.iter().filter(|_| shows_waits);
        let report = posted.report.iter().chain(waits).map(|line| shown(line)).collect();
        let (size, launchers) = (posted.size(), launchers.collect());
        Self { round, size, launchers, waiting, missing, finished, failed, stopped, report }
    }
}
