//! What a round's lead does beyond its own node: it counts the ranks, reports stalls, finds hangs,
//! and gives the verdict on a failure. It does no I/O.

mod watch;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::WorkerStatus;
use musterpoint_proto::status::Status;
use musterpoint_proto::wire::MAX_TEXT_LEN;
use musterpoint_util::after;

use self::watch::Watch;
use super::evidence::{ExitReport, Quiet};
use super::flight_recorder::DUMP_TIMEOUT;
use super::verdict::{Hang, Verdict};
use crate::message::{FromNode, Hello, ToNodes, Trouble};
use crate::placement::{Layout, NodeRun};

/// Every node has reached the round's store already, so this is only for one that has frozen since.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub(crate) struct LeadSettings {
    pub(crate) stall_after: Duration,
    pub(crate) hang_after: Option<Quiet>,
    /// No hang is found sooner than this.
    pub(crate) startup: Duration,
    /// How long a node may take to say hello.
    pub(crate) hello_timeout: Duration,
    /// How long a node may take to stop its workers.
    pub(crate) patience: Duration,
    /// Whether the job may have other hosts.
    pub(crate) names_hosts: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum LeadAction {
    Broadcast(ToNodes),
    /// Show this in the status of the round's store and of the coordinator.
    Post(WorkerStatus),
    /// Call [`Lead::handle_store_status`].
    ReadStoreStatus,
}

#[derive(Debug)]
pub(crate) struct Lead {
    stage: Stage,
    round: RoundState,
}

/// What every stage has.
#[derive(Debug)]
struct RoundState {
    settings: LeadSettings,
    size: usize,
    /// Empty until every node has said hello.
    layout: Layout,
    status: WorkerStatus,
    /// The nodes whose workers have all succeeded, and the first on which one has failed.
    finished: BTreeSet<usize>,
    failed: Option<usize>,
    /// Whether that was for a collective's timeout.
    has_timed_out: bool,
    actions: VecDeque<LeadAction>,
}

#[derive(Debug)]
enum Stage {
    Greeting { hellos: BTreeMap<usize, Hello>, deadline: Instant },
    Watching(Box<Watch>),
    Inquiring(Box<Inquiry>),
    Done,
}

#[derive(Debug)]
struct Inquiry {
    hang: Option<Hang>,
    /// By the workers' ranks.
    reports: BTreeMap<usize, ExitReport>,
    /// The nodes that have sent all theirs.
    answered: BTreeSet<usize>,
    deadline: Instant,
}

impl Lead {
    /// For the round with this number and `size` nodes.
    pub(crate) fn new(settings: LeadSettings, number: u64, size: usize, now: Instant) -> Self {
        let round = RoundState {
            settings,
            size,
            layout: Layout::default(),
            status: WorkerStatus { round: number, ..WorkerStatus::default() },
            finished: BTreeSet::new(),
            failed: None,
            has_timed_out: false,
            actions: [LeadAction::Broadcast(ToNodes::AskHello)].into(),
        };
        let stage = Stage::Greeting {
            hellos: BTreeMap::new(),
            deadline: after(now, settings.hello_timeout),
        };
        Self { stage, round }
    }

    pub(crate) fn handle_input(&mut self, node: usize, message: FromNode, now: Instant) {
        let round = &mut self.round;
        match (message, &mut self.stage) {
            _ if node >= round.size => return,
            (FromNode::Hello(hello), Stage::Greeting { hellos, .. })
                if hello.workers > 0 && hello.process.host.len() <= MAX_TEXT_LEN =>
            {
                hellos.insert(node, hello);
            }
            (FromNode::Finished, _) => _ = round.finished.insert(node),
            (FromNode::Failed { has_timed_out }, _) => {
                round.failed.get_or_insert(node);
                round.has_timed_out |= has_timed_out;
            }
            (FromNode::Survey(survey), Stage::Watching(watch)) => watch.take_survey(node, survey),
            (FromNode::Stacks { sample, .. }, Stage::Watching(watch)) => {
                watch.take_sample(node, sample);
            }
            (FromNode::Reports { reports, is_last }, Stage::Inquiring(inquiry)) => {
                let ranks = round.layout.ranks_of(node);
                let own = reports.into_iter().filter(|report| ranks.contains(&report.rank));
                inquiry.reports.extend(own.map(|report| (report.rank, report)));
                inquiry.answered.extend(is_last.then_some(node));
            }
            // It is late for its question.
            _ => {}
        }
        self.handle_timeout(now);
    }

    pub(crate) fn handle_store_status(&mut self, status: Status, now: Instant) {
        if let Stage::Watching(watch) = &mut self.stage {
            watch.take_status(status, &mut self.round, now);
        }
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Greeting { deadline, .. } => Some(*deadline),
            Stage::Watching(watch) => watch.next_timeout(),
            Stage::Inquiring(inquiry) => Some(inquiry.deadline),
            Stage::Done => None,
        }
    }

    /// Takes whatever step the answers so far and the time allow.
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        let round = &mut self.round;
        self.stage = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Greeting { hellos, .. } if hellos.len() == round.size => {
                round.begin(hellos);
                Stage::Watching(Box::new(Watch::new(&round.settings, now)))
            }
            Stage::Greeting { hellos, deadline } if now >= deadline => {
                let silent = (0..round.size).filter(|node| !hellos.contains_key(node));
                round.broadcast(ToNodes::Trouble(Trouble::NoHello(silent.collect())));
                Stage::Done
            }
            Stage::Watching(_) if round.failed.is_some() => round.inquire(None, now),
            Stage::Watching(mut watch) => match watch.advance(round, now) {
                Some(hang) => round.inquire(Some(hang), now),
                None => Stage::Watching(watch),
            },
            Stage::Inquiring(inquiry)
                if inquiry.answered.len() == round.size || now >= inquiry.deadline =>
            {
                round.conclude(*inquiry);
                Stage::Done
            }
            unchanged => unchanged,
        }
    }

    pub(crate) fn poll_output(&mut self) -> Option<LeadAction> {
        self.round.actions.pop_front()
    }
}

impl RoundState {
    fn begin(&mut self, hellos: BTreeMap<usize, Hello>) {
        let (mut runs, mut roles) = (Vec::<NodeRun>::new(), HashMap::new());
        for Hello { process, workers, role } in hellos.into_values() {
            let next = roles.len();
            let role = *roles.entry(role).or_insert(next);
            match runs.last_mut() {
                Some(run) if (run.workers, run.role) == (workers, role) => run.nodes += 1,
                _ => runs.push(NodeRun { nodes: 1, workers, role }),
            }
            self.status.nodes.push((process, workers));
        }
        self.layout = Layout::new(&runs, self.size).expect("each node has a run");
        self.post();
        self.broadcast(ToNodes::Layout(runs));
    }

    fn inquire(&mut self, hang: Option<Hang>, now: Instant) -> Stage {
        let suspect = hang.as_ref().and_then(|(finding, _)| finding.rank);
        self.broadcast(ToNodes::AskReports { suspect, awaits_dumps: self.has_timed_out });
        let (reports, answered) = Default::default();
        let for_dumps = if self.has_timed_out { DUMP_TIMEOUT } else { Duration::ZERO };
        let deadline = after(now, self.settings.patience.saturating_add(for_dumps));
        Stage::Inquiring(Box::new(Inquiry { hang, reports, answered, deadline }))
    }

    fn conclude(&mut self, Inquiry { hang, reports, answered, .. }: Inquiry) {
        let host_of = |rank| Some(self.status.nodes[self.layout.node_of(rank)?].0.host.clone());
        let reports = reports.into_values().collect();
        let mut verdict = Verdict::reach(reports, hang, host_of, self.settings.names_hosts);
        verdict.note_silence((0..self.size).filter(|node| !answered.contains(node)));

        let status = &mut self.status;
        (status.failed, status.stopped) = (verdict.failed(), verdict.stopped.clone());
        (status.waiting, status.missing, status.report, status.waits) = Default::default();
        self.post();
        // The coordinator's history names the node that fails the round, so the culprit's is best.
        let culprit = verdict.rank().and_then(|rank| self.layout.node_of(rank));
        let mut nodes = culprit.into_iter().chain(self.failed).chain(0..self.size);
        let can_fail = |node: &usize| !self.finished.contains(node) && answered.contains(node);
        let node = nodes.find(can_fail).unwrap_or(0);
        self.broadcast(ToNodes::Verdict { node, verdict: Box::new(verdict) });
    }

    fn broadcast(&mut self, message: ToNodes) {
        self.actions.push_back(LeadAction::Broadcast(message));
    }

    fn post(&mut self) {
        self.actions.push_back(LeadAction::Post(self.status.clone()));
    }
}
