//! The report on a round that has failed, which every launcher of the job prints.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_proto::job::message::{Blame, Ending, MAX_DATA_LEN, MAX_REASON_LEN};
use musterpoint_proto::status::Ranks;
use musterpoint_proto::wire::{Process, decode, encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::evidence::{Exit, ExitReport, Quiet};
use super::finding::{Cause, Doubt, EndingText, Finding, some_of};
use super::judge::{judge, review_hang};
use super::kind::{evidence_for, kind_of};
use super::symptom::Symptom;
use crate::placement::Placement;
use crate::text::{cut, printable, ranks_text};

pub(super) const STALE_KEYS: &str = "called init_process_group again after destroy_process_group. \
    The store still has the first call's keys, so a rank can dial a peer's old address. Give each call \
    keys of its own, with store=PrefixStore(a new name, TCPStore(MASTER_ADDR, MASTER_PORT))";

const OOM_KILL: &str = "the kernel's OOM killer has ended a process in its cgroup during this round: \
    the host, or the job's limit, has run out of memory";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(super) finding: Finding,
    /// The host of the finding's rank, and how that rank has ended, or the first that has failed alike.
    host: Option<String>,
    pub(super) culprit: Option<ExitReport>,
    /// Those with which ranks have exited for no fault of a peer.
    pub(super) own_exit_codes: BTreeSet<u8>,
    /// The ranks whose flight recorder has written a dump, and where the first has.
    dumps: Option<(Ranks, String)>,
    /// The ranks that may have read keys which they had left behind.
    stale_readers: Option<Ranks>,
    failed_afterwards: Ranks,
    pub(super) stopped: Ranks,
    summary: Summary,
}

/// What the launcher's last line and its exit code are about.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Summary {
    Failure { rank: usize, pid: u32, exit: Exit, host: Option<String> },
    Quiet(Quiet),
    Cause,
}

/// What the stacks of a job suggest that has been quiet for this long.
pub(super) type Hang = (Finding, Quiet);

impl Verdict {
    /// `host_of` gives a rank's host, and `names_hosts` whether the summary is to have it.
    pub(crate) fn reach(
        mut workers: Vec<ExitReport>,
        hang: Option<Hang>,
        host_of: impl Fn(usize) -> Option<String>,
        names_hosts: bool,
    ) -> Self {
        workers.sort_by_key(|worker| (worker.left_at.is_none(), worker.left_at));
        let unknown =
            Finding { rank: None, cause: Cause::Unknown, doubt: Some(Doubt::NobodyHasSaid) };
        let (finding, quiet_for) = match hang {
            Some((by_stacks, time)) => (review_hang(by_stacks, &workers), Some(time)),
            None => (judge(&workers).unwrap_or(unknown), None),
        };
        let culprit = finding.culprit(&workers);
        let first = culprit.into_iter().chain(&workers).find(|worker| worker.has_failed());
        let summary = match (quiet_for, first) {
            (Some(time), _) => Summary::Quiet(time),
            (None, Some(&ExitReport { rank, pid, exit: Some(exit), .. })) => {
                Summary::Failure { rank, pid, exit, host: host_of(rank).filter(|_| names_hosts) }
            }
            (None, _) => Summary::Cause,
        };
        let others = |is_listed: fn(&ExitReport) -> bool| {
            let listed = workers.iter().filter(|worker| is_listed(worker)).map(|w| w.rank);
            some_of(listed.filter(|&rank| Some(rank) != finding.rank)).unwrap_or_default()
        };
        let is_about_peers = culprit.is_none_or(|c| !c.has_failed() || !c.symptom.is_own());
        let returned = workers.iter().filter(|worker| worker.has_returned && is_about_peers);
        let own = workers.iter().filter(|worker| {
            let is_past = worker.symptom == Symptom::LostConnection && worker.is_exception_old;
            worker.symptom.is_own() || is_past
        });
        let dumped = workers.iter().filter(|worker| worker.dump.is_some());
        let first_dump = dumped.clone().min_by_key(|w| w.rank).and_then(|w| w.dump.clone());
        Self {
            own_exit_codes: own.filter_map(|w| w.exit?.code()?.try_into().ok()).collect(),
            dumps: some_of(dumped.map(|worker| worker.rank)).zip(first_dump),
            host: finding.rank.and_then(&host_of),
            culprit: culprit.cloned(),
            stale_readers: some_of(returned.map(|worker| worker.rank)),
            failed_afterwards: others(ExitReport::has_failed),
            stopped: others(|worker| worker.exit.is_none()),
            summary,
            finding,
        }
    }

    /// The verdict that a launcher has failed the round with, or else one on the node at fault.
    pub(crate) fn of_ending(ending: &Ending, placement: Option<&Placement>) -> Self {
        let node = match ending {
            Ending::Failed { data, .. } if let Ok(verdict) = decode(data) => return verdict,
            Ending::Failed { rank, process, .. } | Ending::Lost { rank, process, .. } => {
                let layout = placement.map(|own| &own.layout).filter(|l| *rank < l.node_count());
                layout.map(|layout| (layout.ranks_of(*rank), process.host.clone()))
            }
            _ => None,
        };
        let doubt = ending.is_silence().then_some(Doubt::MayBeCutOff);
        let (ranks, host) = node.unzip();
        let finding = match ranks {
            Some(ranks) => Finding::of(ranks.start, Cause::NodeLost(ranks, ending.clone()), doubt),
            None => Finding { rank: None, cause: Cause::RoundEnded(ending.clone()), doubt },
        };
        Self {
            finding,
            host,
            culprit: None,
            own_exit_codes: BTreeSet::new(),
            dumps: None,
            stale_readers: None,
            failed_afterwards: Ranks::default(),
            stopped: Ranks::default(),
            summary: Summary::Cause,
        }
    }

    /// The ending with which the node with `rank` passes this on. The coordinator shows its text.
    pub(crate) fn to_ending(&self, rank: usize, process: Process, blame: Blame) -> Ending {
        let data = Some(encode(self)).filter(|data| data.len() <= MAX_DATA_LEN);
        let reason = cut(&self.to_string(), MAX_REASON_LEN);
        Ending::Failed {
            rank,
            process,
            reason,
            data: data.map_or(Bytes::new(), Bytes::from),
            kind: kind_of(&self.finding, self.culprit.as_ref()),
            blame,
        }
    }

    /// Names the nodes whose workers the verdict knows nothing of.
    pub(crate) fn note_silence(&mut self, nodes: impl IntoIterator<Item = usize>) {
        if let Some(nodes) = some_of(nodes) {
            self.finding.doubt = Some(Doubt::NoWordFromNodes(nodes));
        }
    }

    pub(crate) fn rank(&self) -> Option<usize> {
        self.finding.rank
    }

    pub(crate) fn is_certain(&self) -> bool {
        self.finding.doubt.is_none()
    }

    /// How long the fault had lasted before it could be noticed.
    pub(super) fn quiet_time(&self) -> Duration {
        if let Summary::Quiet(quiet) = self.summary { quiet.time } else { Duration::ZERO }
    }

    pub(super) fn failed(&self) -> Ranks {
        self.failed_afterwards.iter().chain(self.rank()).collect()
    }

    /// That of the launcher, which is never 0.
    pub(crate) fn exit_code(&self) -> u8 {
        match self.summary {
            Summary::Failure { exit, .. } => exit.shell_code().max(1),
            Summary::Quiet(_) | Summary::Cause => 1,
        }
    }

    /// The culprit and its exception in one line, not yet escaped.
    pub(crate) fn headline(&self) -> String {
        let culprit = self
            .rank()
            .zip(self.host.as_ref())
            .map(|(rank, host)| format!("rank {rank} on {host} "));
        let exception = self.exception().map(|exception| format!(": {exception}"));
        let doubt = if self.is_certain() { "" } else { "likely " };
        format!(
            "{doubt}root cause: {}{}{}",
            culprit.unwrap_or_default(),
            self.finding.cause,
            exception.unwrap_or_default()
        )
    }

    /// The launcher's last line, not yet escaped.
    pub(crate) fn summary(&self) -> String {
        match (&self.summary, &self.finding.cause) {
            (Summary::Failure { rank, pid, exit, host }, _) => {
                let host = host.as_ref().map_or(String::new(), |host| format!(" on host {host}"));
                format!("rank {rank} (pid {pid}) {exit}{host}")
            }
            (Summary::Quiet(time), _) => time.to_string(),
            (Summary::Cause, Cause::NodeLost(_, ending)) => EndingText(ending).to_string(),
            (Summary::Cause, cause) => cause.to_string(),
        }
    }

    /// `root_cause.json`, whose fields `docs/diagnosis.md` lists.
    pub(crate) fn to_json(&self, round: u64) -> Value {
        let (culprit, exit) = (self.culprit.as_ref(), self.exit());
        json!({
            "round": round,
            "rank": self.rank(),
            "host": self.host,
            "pid": self.rank().and(culprit).map(|culprit| culprit.pid),
            "kind": kind_of(&self.finding, culprit).name(),
            "evidence": evidence_for(&self.finding, culprit),
            "what": self.finding.cause.to_string(),
            "exit_code": exit.and_then(Exit::code),
            "signal": exit.and_then(Exit::signal),
            "exception": self.exception(),
            "stderr": self.stderr(),
            "certain": self.is_certain(),
            "doubt": self.finding.doubt.as_ref().map(Doubt::to_string),
            "hint": self.hint(),
            "flight_recorder": self.dumps.as_ref().map(|(ranks, first)| json!({ "ranks": ranks, "first": first })),
            "failed_afterwards": self.failed_afterwards,
            "stopped": self.stopped,
            "summary": self.summary(),
            "launcher_exit_code": self.exit_code(),
        })
    }

    /// What PyTorch's `@record` would write at this many seconds since 1970.
    pub(crate) fn to_error_file(&self, timestamp: u64) -> Value {
        let code = self.exit().and_then(|exit| exit.code().or(exit.signal().map(|signal| -signal)));
        json!({ "message": {
            "message": self.exception().map_or_else(|| self.summary(), str::to_owned),
            "extraInfo": { "py_callstack": self.to_string(), "timestamp": timestamp.to_string() },
            "errorCode": code.unwrap_or(1),
        }})
    }

    fn exit(&self) -> Option<Exit> {
        self.culprit.as_ref()?.exit
    }

    fn exception(&self) -> Option<&str> {
        match &self.finding.cause {
            Cause::Accused(error) => Some(error),
            _ => self.culprit.as_ref()?.exception.as_deref(),
        }
    }

    fn stderr(&self) -> &[String] {
        self.culprit.as_ref().map_or(&[], |culprit| &culprit.stderr)
    }

    fn hint(&self) -> Option<String> {
        let is_oom = self.culprit.as_ref().is_some_and(|w| w.has_oom_kill && w.has_failed());
        let stale =
            self.stale_readers.as_ref().map(|ranks| format!("{} {STALE_KEYS}", ranks_text(ranks)));
        is_oom.then(|| OOM_KILL.into()).or(stale)
    }

    fn dumps(&self) -> Option<String> {
        let (ranks, first) = self.dumps.as_ref()?;
        Some(format!(
            "NCCL's flight recorder has written dumps of {}, each on its own host, as in {first}",
            ranks_text(ranks)
        ))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = printable(&self.finding.cause.to_string());
        match self.rank().zip(self.host.as_ref()) {
            Some((rank, host)) => {
                write!(f, "root cause: rank {rank} on {} {what}", printable(host))?
            }
            None => write!(f, "root cause: {what}")?,
        }
        let doubt =
            self.finding.doubt.as_ref().map(|doubt| format!("this is not certain: {doubt}"));
        for text in
            [self.exception(), doubt.as_deref(), self.hint().as_deref(), self.dumps().as_deref()]
                .iter()
                .flatten()
        {
            write!(f, "\n  {}", printable(text))?;
        }
        for (ranks, what) in [
            (
                &self.failed_afterwards,
                if self.rank().is_some() { "failed afterwards" } else { "failed" },
            ),
            (&self.stopped, "stopped by the launchers"),
        ] {
            if !ranks.is_empty() {
                write!(f, "\n  {what}: {}", ranks_text(ranks))?;
            }
        }
        if let Some(evidence) = evidence_for(&self.finding, self.culprit.as_ref()) {
            write!(
                f,
                "\n  {}; evidence: {evidence}",
                kind_of(&self.finding, self.culprit.as_ref())
            )?;
        }
        if !self.stderr().is_empty() {
            write!(f, "\n  its last lines on stderr:")?;
        }
        self.stderr().iter().try_for_each(|line| write!(f, "\n  | {}", printable(line)))
    }
}
