//! Says who is missing, and who waits for what, when a job stops making progress.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use musterpoint_proto::relay::message::host;
use musterpoint_proto::status::{Ranks, Status, Wait};
use musterpoint_proto::wire::Process;

use super::evidence::Survey;
use super::verdict::STALE_KEYS;
use crate::placement::Layout;
use crate::report;
use crate::text::{printable, ranks_text};

const LINES_SHOWN: usize = 10;

/// The store's waits, with what each node has said of its workers.
pub(super) struct Stall<'a> {
    layout: &'a Layout,
    nodes: &'a [(Process, u16)],
    status: &'a Status,
    surveys: &'a BTreeMap<usize, Survey>,
    /// The rank of each process that the store has seen.
    ranks: HashMap<(IpAddr, u32), usize>,
}

/// How long the oldest wait has lasted.
pub(super) fn longest_wait(status: &Status) -> Option<Duration> {
    let groups = status.groups.iter().filter(|group| group.waiting_in.is_some());
    groups
        .map(|group| group.seconds)
        .chain(status.waits.iter().map(|wait| wait.seconds))
        .reduce(f64::max)
        .map(Duration::from_secs_f64)
}

impl<'a> Stall<'a> {
    pub(super) fn new(
        layout: &'a Layout,
        nodes: &'a [(Process, u16)],
        status: &'a Status,
        surveys: &'a BTreeMap<usize, Survey>,
    ) -> Self {
        let ranks = surveys.values().flat_map(|survey| {
            survey
                .clients
                .iter()
                .filter_map(|&(pid, rank)| Some(((host(survey.address), pid), rank?)))
        });
        Self { layout, nodes, status, surveys, ranks: ranks.collect() }
    }

    pub(super) fn waiting(&self) -> Ranks {
        self.status
            .waits
            .iter()
            .filter_map(|wait| self.rank_of(wait))
            .filter(|&r| r < self.layout.size())
            .collect()
    }

    /// The ranks that have never connected to the store, if someone waits there.
    pub(super) fn missing(&self) -> Ranks {
        let nodes = self.surveys.iter().filter(|(_, survey)| self.knows_everyone_at(survey));
        let unseen = nodes.flat_map(|(&node, survey)| self.layout.among(node, &survey.unseen));
        unseen.filter(|_| longest_wait(self.status).is_some()).collect()
    }

    /// Lines on who waits for what.
    pub(super) fn waits(&self) -> Vec<String> {
        report::waiting(self.status, |waits| self.name(waits)).lines().map(str::to_owned).collect()
    }

    /// Lines on who is missing, or may be why others wait.
    pub(super) fn absences(&self) -> Vec<String> {
        let (missing, mut lines) = (self.missing(), Vec::new());
        if !missing.is_empty() {
            lines.push(format!(
                "missing {missing} of {}, which never connected to the store",
                self.layout.size()
            ));
            lines.extend(shortened(self.absentees(&missing)));
        }
        let silent = (0..self.nodes.len()).filter(|node| !self.surveys.contains_key(node));
        let silent = silent.map(|node| {
            let ranks = ranks_text(&self.layout.ranks_of(node).collect());
            format!("node {node} ({}) has not answered for {ranks}", self.nodes[node].0)
        });
        lines.extend(shortened(silent.collect()));
        let returned = self
            .surveys
            .iter()
            .flat_map(|(&node, survey)| self.layout.among(node, &survey.returned));
        if let returned = returned.collect::<Ranks>()
            && !returned.is_empty()
            && missing.is_empty()
        {
            lines.push(format!("{} {STALE_KEYS}", ranks_text(&returned)));
        }
        lines
    }

    /// A line for the missing ranks of each host that are in one state.
    fn absentees(&self, missing: &Ranks) -> Vec<String> {
        let (missing, mut lines) = (missing.iter().collect::<HashSet<_>>(), Vec::new());
        for (&node, survey) in self.surveys {
            let [finished, suspended]: [HashSet<_>; 2] = [&survey.finished, &survey.suspended]
                .map(|ranks| self.layout.among(node, ranks).collect());
            let mut by_state = BTreeMap::<_, Vec<_>>::new();
            for rank in self.layout.ranks_of(node).filter(|rank| missing.contains(rank)) {
                let state = match (finished.contains(&rank), suspended.contains(&rank)) {
                    (true, _) => "exited with code 0",
                    (_, true) => "suspended",
                    _ => "running",
                };
                by_state.entry(state).or_default().push(rank);
            }
            let host = printable(&self.nodes[node].0.host);
            let line = |(state, ranks)| {
                format!("  {} on {host}: {state}", ranks_text(&Ranks::from_iter(ranks)))
            };
            lines.extend(by_state.into_iter().map(line));
        }
        lines
    }

    /// A process that has ended, or has ids of its own as in a container, could be any rank's.
    fn knows_everyone_at(&self, survey: &Survey) -> bool {
        survey.clients.iter().all(|&(pid, _)| self.ranks.contains_key(&(host(survey.address), pid)))
    }

    fn rank_of(&self, wait: &Wait) -> Option<usize> {
        self.ranks.get(&(host(wait.client.ip()), wait.pid?)).copied()
    }

    fn name(&self, waits: &[&Wait]) -> String {
        let ranks = waits.iter().map(|wait| self.rank_of(wait)).collect::<Option<Ranks>>();
        ranks.map_or_else(|| report::by_address(waits), |ranks| ranks_text(&ranks))
    }
}

fn shortened(mut lines: Vec<String>) -> Vec<String> {
    if let more @ 1.. = lines.len().saturating_sub(LINES_SHOWN) {
        lines.truncate(LINES_SHOWN);
        lines.push(format!("  … and {more} more such lines"));
    }
    lines
}
