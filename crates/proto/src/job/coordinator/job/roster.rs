//! Says who has come to a job, and who has not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::{Fitness, Job, NodeEntry, Outbox, Peer, Role};
use crate::job::coordinator::round::{LastRound, NAMES_KEPT, Phase};
use crate::job::message::{JobNotice, Roster, Stage};
use crate::ranks::Ranks;
use crate::wire::encode;

/// A roster takes a pass over all nodes, so in a larger job than this, one is shared for a moment.
const SHARED_FROM: usize = 64;
const SHARED_FOR: Duration = Duration::from_millis(200);

impl Job {
    pub(super) fn send_roster(
        &mut self,
        peer: Peer,
        others: &[Arc<str>],
        outbox: &mut Outbox,
        now: Instant,
    ) {
        self.roster.take_if(|(_, until)| now >= *until || self.nodes.len() < SHARED_FROM);
        let (roster, until) = match self.roster.take() {
            Some(shared) => shared,
            None => {
                let others = others.iter().filter(|_| self.lacks_nodes()).map(ToString::to_string);
                let roster = Roster { other_jobs: others.collect(), ..self.make_roster() };
                (encode(&JobNotice::Roster(roster)).into(), now + SHARED_FOR)
            }
        };
        outbox.0.push_back((peer, roster.clone()));
        self.roster = Some((roster, until));
    }

    /// A node is going. If no round can form, this may be all that is ever known of the attempt.
    pub(super) fn note_attendance(&mut self) {
        let ready = self.nodes.waiting_count(Fitness::Fit);
        let is_fuller = self.abandoned.as_ref().is_none_or(|roster| ready > roster.present);
        if self.is_gathering() && is_fuller {
            self.abandoned = Some(Roster { stage: Stage::Abandoned, ..self.make_roster() });
        }
    }

    pub(super) fn make_roster(&self) -> Roster {
        let rank_of = |node: &NodeEntry| {
            node.stated_rank.or(node.last_rank.filter(|_| node.role == Role::Survivor))
        };
        let count = self.rules.terms.nodes;
        let mut named: Vec<_> =
            self.nodes.ready().map(|node| (rank_of(node), &node.process)).collect();
        named.sort_by_key(|(rank, _)| rank.unwrap_or(usize::MAX));

        // A node with no rank could take any, so then none can be called missing.
        let slots = named.iter().map(|&(rank, _)| rank.map(|rank| rank..rank.saturating_add(1)));
        let missing = match slots.collect::<Option<RangeSet<usize>>>() {
            Some(taken) if count.min == count.max => {
                Ranks::from_ranges(taken.gaps(&(0..count.max)))
            }
            _ => Ranks::default(),
        };
        let last = self.last.iter().filter(|_| !self.is_new_run());
        let gone = last.flat_map(|last| &last.gone).map(|(&rank, p)| (rank, p.clone()));
        let stopping = self.nodes.iter().filter(|node| node.role == Role::Member);
        let stopping = stopping.filter_map(|node| Some((node.last_rank?, node.process.clone())));
        let cut_off = self.nodes.waiting().filter(|node| node.cannot_reach.is_some());
        let unfit = self
            .nodes
            .waiting()
            .filter_map(|node| Some((node.process.clone(), node.unfit.clone()?)));
        Roster {
            nodes: count,
            present: named.len(),
            named: named.into_iter().take(NAMES_KEPT).map(|(rank, p)| (rank, p.clone())).collect(),
            missing,
            not_back: gone.chain(stopping).take(NAMES_KEPT).collect(),
            cut_off: cut_off.take(NAMES_KEPT).map(|node| node.process.clone()).collect(),
            unfit: unfit.take(NAMES_KEPT).collect(),
            other_jobs: Vec::new(),
            stage: self.stage(),
        }
    }

    fn stage(&self) -> Stage {
        let Some(last @ LastRound { round, phase, .. }) = &self.last else {
            return Stage::Gathering;
        };
        let number = round.id.number;
        match phase {
            Phase::Running { out_of_touch: None, .. } => {
                Stage::Running { number, size: round.size }
            }
            Phase::Running { .. } => Stage::OutOfTouch { number },
            Phase::Stopping { .. } if last.is_in_doubt() => Stage::InDoubt { number },
            Phase::Stopping { .. } => Stage::Stopping { number },
            Phase::Over { paused_until: Some(_), .. } => Stage::Pausing { number },
            Phase::Over { .. } => Stage::Gathering,
        }
    }
}
