//! Forms a round: its lead opens a store, etcd commits it if the job uses that, and its members are told.

use std::time::Instant;

use super::{Job, LastRound, NodeEntry, Outbox, Phase, Role};
use crate::job::coordinator::plan::plan;
use crate::job::message::{JobNotice, NodeCount, Outcome, Progress, Record, RoundId, RoundInfo};

/// How many members of each round keep the job's history. It is lost only with all of them.
const HISTORY_KEEPERS: usize = 8;

/// The lead's answer: where the next round's store listens.
#[derive(Debug)]
pub(super) struct Offer {
    pub(super) address: String,
    pub(super) free_port: u16,
    pub(super) is_loopback: bool,
    pub(super) run: u64,
}

/// A round that no member has been told of yet.
#[derive(Debug)]
pub(super) struct Proposal {
    round: RoundInfo,
    /// The members' ids, by rank.
    members: Vec<u64>,
}

impl Job {
    /// Whether the next round is held up by its lead, or by the node that has to commit it.
    pub(super) fn awaits_answer(&self) -> bool {
        matches!(self.offer, Some((_, None)))
            || self.proposal.is_some()
            || (self.rules.needs_commit && self.elected.is_none())
    }

    pub(super) fn form(&mut self, outbox: &mut Outbox, now: Instant) {
        let members = plan(&self.nodes, self.exclusions(), self.rules.terms.nodes);
        if members.iter().any(|node| self.begins_another_job(node)) {
            return self.end_run(Outcome::Superseded, outbox, now);
        }
        let command =
            members[0].command.filter(|_| members.iter().all(|n| n.command == members[0].command));
        // Spares count too, since they have to probe the store.
        let coordinator =
            self.nodes.iter().map(|node| node.coordinator).find(|ip| !ip.is_loopback());
        let (lead, size) = (members[0], members.len());
        let Offer { address, free_port, is_loopback, run } = match self.offer.take() {
            Some((host, Some(offer)))
                if host == lead.peer && !(offer.is_loopback && coordinator.is_some()) =>
            {
                offer
            }
            _ => {
                self.offer = Some((lead.peer, None));
                return outbox.send(lead.peer, &JobNotice::Lead { coordinator });
            }
        };
        let (run, number, restarts, max_restarts) = match &self.last {
            Some(LastRound { round, phase: Phase::Over { restarts, .. }, .. })
                if !self.is_new_run() =>
            {
                (round.id.run, round.id.number.saturating_add(1), *restarts, round.max_restarts)
            }
            _ => (run, 0, 0, self.rules.terms.max_restarts),
        };
        let id = RoundId { run, number, lead: lead.id };
        let (lead, silence) = (lead.process.clone(), self.rules.terms.silence);
        let faults = Box::new(self.faults_with(&members));
        let round = RoundInfo {
            id,
            lead,
            size,
            restarts,
            max_restarts,
            silence,
            address,
            free_port,
            is_loopback,
            command,
            faults,
        };
        let members: Vec<_> = members.iter().map(|node| node.id).collect();
        if self.is_new_run() {
            self.forget_run(Outcome::Superseded);
        }
        match self.elected {
            None => self.assign(Proposal { round, members }, outbox, now),
            Some(elected) => {
                self.proposal = Some(Proposal { round: round.clone(), members: members.clone() });
                outbox.send(
                    elected,
                    &JobNotice::Commit(Record { round, members, progress: Progress::Begun }),
                );
            }
        }
    }

    /// Whether `node` has come for a rank whose host has moved on, as to a script's next stage.
    fn begins_another_job(&self, node: &NodeEntry) -> bool {
        let NodeCount { min, max } = self.rules.terms.nodes;
        let last = self.last.as_ref().filter(|_| !self.is_new_run() && min == max && max > 1);
        node.stated_rank.is_some()
            && last.is_some_and(|last| last.round.runs_other_than(node.command))
    }

    /// etcd has the round `id`, which may be the one that was proposed.
    pub(super) fn take_commit(&mut self, id: RoundId, outbox: &mut Outbox, now: Instant) {
        if let Some(proposal) = self.proposal.take_if(|proposal| proposal.round.id == id) {
            self.assign(proposal, outbox, now);
        }
    }

    /// A member may have gone while the round was being committed. The others then see it not form.
    fn assign(&mut self, Proposal { round, members }: Proposal, outbox: &mut Outbox, now: Instant) {
        tracing::debug!(number = round.id.number, round.size, round.restarts, "assigned a round");
        self.begin_round(LastRound::formed(round.clone(), now), now);
        let Some(last) = &mut self.last else { return };
        let mut keepers = Vec::new();
        for (rank, id) in members.into_iter().enumerate() {
            let Some(peer) = self.nodes.with_id(id).map(|node| node.peer) else {
                last.absences.note_lost(rank, None);
                continue;
            };
            self.nodes.update(peer, |node| {
                (node.role, node.last_rank, node.is_excluded) = (Role::Member, Some(rank), false);
            });
            outbox.send(peer, &JobNotice::Assigned(round.clone(), rank));
            keepers.extend((keepers.len() < HISTORY_KEEPERS).then_some(peer));
        }
        outbox.send_all(keepers, &JobNotice::History(self.history.rounds(now)));
        self.tell_waiting(outbox);
    }
}
