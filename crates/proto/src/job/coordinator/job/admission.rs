//! Lets nodes into a job, learns from them where it stands, and lets them go.

use std::time::{Duration, Instant};

use musterpoint_util::after;

use super::{Job, Node, Outbox, Peer, Role};
use crate::job::coordinator::round::{LastRound, Phase};
use crate::job::message::{
    Conflict, Ending, Enlistment, Event, Introduction, MAX_NODES, Outcome, Standing,
};

impl Job {
    pub(super) fn enlist(
        &mut self,
        peer: Peer,
        enlistment: Box<Enlistment>,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if self.nodes.get(peer).is_some() {
            return self.take_standing(
                peer,
                enlistment.standing,
                enlistment.running_for,
                outbox,
                now,
            );
        }
        self.withdraw_contender(peer);
        if let Some(outcome) = self.outcome_for(&enlistment.standing) {
            return outbox.send(peer, &Event::Over(outcome));
        }
        // The same node on two connections: it has noticed the older one's loss before we have.
        let earlier = match self.nodes.with_id(enlistment.id) {
            Some(known) if known.connection > enlistment.connection => return,
            known => known.map(|node| node.peer),
        };
        earlier.map(|earlier| self.remove(earlier));

        if self.nodes.len() == 0 {
            self.rules = (&*enlistment).into();
        }
        match self.conflict(&enlistment) {
            _ if self.nodes.len() >= MAX_NODES => {
                outbox.send(peer, &Event::Refused(Conflict::Full))
            }
            // The other may be dead, and this its replacement. Its answer or its silence will tell.
            Some((opponent, _)) => {
                outbox.send(opponent, &Event::Ping);
                self.opponents.insert(peer, opponent);
                self.contenders.insert((opponent, peer), enlistment);
            }
            None => self.admit(peer, *enlistment, outbox, now),
        }
        earlier.inspect(|&earlier| self.retry_contenders(earlier, outbox, now));
    }

    pub(in super::super) fn close(
        &mut self,
        peer: Peer,
        is_silent: bool,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        self.withdraw_contender(peer);
        let Some(node) = self.remove(peer) else { return };
        if let (Role::Member | Role::Survivor, Some(rank), Some(last)) =
            (node.role, node.last_rank, &mut self.last)
        {
            last.note_gone(rank, node.process, is_silent);
        }
        self.retry_contenders(peer, outbox, now);
    }

    /// Acts on what a node says of the newest round that it knows.
    pub(super) fn take_standing(
        &mut self,
        peer: Peer,
        standing: Standing,
        running_for: Option<Duration>,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let Some(id) = self.nodes.get(peer).map(|node| node.id) else { return };
        if let Some(round) = standing.round()
            && !self.reconcile(peer, round, running_for, outbox, now)
        {
            outbox.send(peer, &Event::Over(Outcome::Superseded));
            return self.close(peer, false, outbox, now);
        }
        let standing = match self.last.as_ref().map(|last| &last.round) {
            // No round forms without its lead, so this one is known to be over.
            Some(round) if round.id.lead == id && standing.membership() != Some(round) => {
                let ending = Ending::NotFormed("its lead has not heard of it".into());
                Standing::Back(round.clone(), 0, ending)
            }
            _ => standing,
        };
        let is_its_round = |last: &&mut LastRound| standing.round() == Some(&last.round);
        let (last, rank) = (self.last.as_mut().filter(is_its_round), standing.rank());
        let was_running = last.as_ref().is_some_and(|last| last.is_running());
        let mut cannot_reach = None;
        let role = match (standing, last) {
            (Standing::New, _) => Role::Newcomer,
            (Standing::Member(_, rank), Some(last)) => {
                last.note_present(rank);
                // It may have missed that request while it was away.
                if let (0, Phase::Running { is_asked_to_grow, .. }) = (rank, &mut last.phase) {
                    *is_asked_to_grow = false;
                }
                Role::Member
            }
            (Standing::Member(round, _), None) => {
                outbox.send(peer, &Event::Displaced(round.id));
                Role::Straggler
            }
            (Standing::Back(round, rank, ending), Some(last)) => {
                cannot_reach = matches!(ending, Ending::Unreachable(_)).then_some(round.id.lead);
                last.note_present(rank);
                self.take_ending(rank, ending, now);
                Role::Survivor
            }
            // What it says of an older round counts for nothing.
            (Standing::Back(..) | Standing::Spare(_), _) => Role::Spare,
        };
        self.nodes.update(peer, |node| {
            (node.role, node.last_rank, node.cannot_reach) = (role, rank, cannot_reach);
        });
        match role {
            Role::Survivor if was_running => self.tell_waiting(outbox),
            Role::Survivor | Role::Member | Role::Straggler => {}
            Role::Newcomer | Role::Spare | Role::Candidate => self.tell(peer, outbox),
        }
    }

    /// Takes the word of the member with `rank` for how the last round has ended.
    pub(super) fn take_ending(&mut self, rank: usize, ending: Ending, now: Instant) {
        let Some(last) = &mut self.last else { return };
        last.note_ending(
            rank,
            ending,
            after(now, self.rules.silence.saturating_add(self.rules.grace)),
        );
        if let Phase::Stopping { ending, .. } = &last.phase {
            self.history.end(last.round.id, ending, now);
        }
    }

    fn admit(&mut self, peer: Peer, enlistment: Enlistment, outbox: &mut Outbox, now: Instant) {
        let Enlistment { id, process, rank, coordinator, standing, running_for, .. } = enlistment;
        self.rules.silence = self.rules.silence.max(enlistment.silence);
        self.rules.grace = self.rules.grace.max(enlistment.grace);
        if let Some(Introduction { is_elected, recorded }) = enlistment.introduction {
            self.rules.needs_commit = true;
            self.elected = self.elected.or(is_elected.then_some(peer));
            self.take_record(recorded, outbox, now);
        }
        self.last_arrival = now;
        self.nodes.insert(Node {
            peer,
            id,
            connection: enlistment.connection,
            process,
            stated_rank: rank,
            coordinator,
            role: Role::Straggler,
            last_rank: None,
            cannot_reach: None,
        });
        self.take_standing(peer, standing, running_for, outbox, now);
    }

    pub(super) fn remove(&mut self, peer: Peer) -> Option<Node> {
        self.offer.take_if(|(lead, _)| *lead == peer);
        self.elected.take_if(|elected| *elected == peer);
        self.nodes.remove(peer)
    }

    pub(super) fn outcome_for(&self, standing: &Standing) -> Option<Outcome> {
        let run = standing.round()?.id.run;
        self.outcomes.iter().find(|(ended, _)| *ended == run).map(|(_, outcome)| outcome.clone())
    }

    /// The node that `newcomer` cannot be in the job with, and why.
    fn conflict(&self, newcomer: &Enlistment) -> Option<(Peer, Conflict)> {
        let (own, claimed, actual) = (newcomer.process.clone(), newcomer.nodes, self.rules.nodes);
        if claimed != actual {
            let Node { peer, process: other, .. } = self.nodes.iter().next()?;
            return Some((
                *peer,
                Conflict::NodeCount { claimed, actual, own, other: other.clone() },
            ));
        }
        let rank = newcomer.rank?;
        let Node { peer, process: other, .. } = self.nodes.stating(rank)?;
        Some((*peer, Conflict::Rank { rank, own, other: other.clone() }))
    }

    /// `opponent` has answered, so it is alive.
    pub(super) fn refuse_contenders(&mut self, opponent: Peer, outbox: &mut Outbox) {
        for (peer, enlistment) in self.take_contenders(opponent) {
            let conflict =
                self.conflict(&enlistment).map_or(Conflict::Full, |(_, conflict)| conflict);
            outbox.send(peer, &Event::Refused(conflict));
        }
    }

    /// `opponent` has gone.
    pub(super) fn retry_contenders(&mut self, opponent: Peer, outbox: &mut Outbox, now: Instant) {
        for (peer, enlistment) in self.take_contenders(opponent) {
            self.enlist(peer, enlistment, outbox, now);
        }
    }

    fn take_contenders(&mut self, opponent: Peer) -> Vec<(Peer, Box<Enlistment>)> {
        let taken = self.contenders.extract_if((opponent, 0)..=(opponent, Peer::MAX), |_, _| true);
        let taken: Vec<_> = taken.map(|((_, peer), enlistment)| (peer, enlistment)).collect();
        taken.iter().for_each(|(peer, _)| _ = self.opponents.remove(peer));
        taken
    }

    fn withdraw_contender(&mut self, peer: Peer) {
        if let Some(opponent) = self.opponents.remove(&peer) {
            self.contenders.remove(&(opponent, peer));
        }
    }
}
