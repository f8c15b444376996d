//! Lets nodes into a job, learns from them where it stands, and lets them go.

use std::time::{Duration, Instant};

use super::{Job, NodeEntry, Outbox, Peer, Role};
use crate::job::coordinator::round::{LastRound, Phase};
use crate::job::message::{
    Announcement, Conflict, Ending, Introduction, JobNotice, MAX_NODES, NodeReport, Obstacle,
    Outcome, Standing, Success,
};

impl Job {
    pub(super) fn announce(
        &mut self,
        peer: Peer,
        announcement: Box<Announcement>,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if self.nodes.get(peer).is_some() {
            return self.take_report(peer, announcement.report, outbox, now);
        }
        self.withdraw_contender(peer);
        if let Some(outcome) = self.outcome_for(&announcement.report.standing) {
            return outbox.send(peer, &JobNotice::Over(outcome));
        }
        // The same node on two connections: it has noticed the older one's loss before we have.
        let earlier = match self.nodes.with_id(announcement.id) {
            Some(known) if known.connection > announcement.connection => return,
            known => known.map(|node| node.peer),
        };
        earlier.map(|earlier| self.remove(earlier));

        if self.nodes.len() == 0 {
            self.rules = (&*announcement).into();
            (self.abandoned, self.is_timeout_reported) = (None, false);
            // A node that comes back may have missed a drain.
            if announcement.report.standing == Standing::New {
                (self.drains, self.departed) = Default::default();
            }
        }
        match self.conflict(&announcement) {
            _ if self.nodes.len() >= MAX_NODES => {
                outbox.send(peer, &JobNotice::Refused(Conflict::Full))
            }
            // The other may be dead, and this its replacement. Its answer or its silence will tell.
            Some((opponent, _)) => {
                outbox.send(opponent, &JobNotice::Ping);
                self.opponents.insert(peer, opponent);
                self.contenders.insert((opponent, peer), announcement);
            }
            None => self.admit(peer, *announcement, outbox, now),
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
        if self.nodes.get(peer).is_some() {
            self.note_attendance();
        }
        let Some(node) = self.remove(peer) else { return };
        self.note_departure(&node.process.host);
        if let (Role::Member | Role::Survivor, Some(rank), Some(last)) =
            (node.role, node.last_rank, &mut self.last)
        {
            last.note_gone(rank, node.process);
            if node.role == Role::Member && !is_silent {
                last.absences.note_lost(rank, Some(now));
            }
        }
        self.retry_contenders(peer, outbox, now);
    }

    /// Acts on what a node says of the newest round that it knows.
    pub(super) fn take_report(
        &mut self,
        peer: Peer,
        mut report: NodeReport,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let Some(id) = self.nodes.get(peer).map(|node| node.id) else { return };
        if let Some(round) = report.standing.round()
            && !self.reconcile(peer, round, report.running_for, outbox, now)
        {
            outbox.send(peer, &JobNotice::Over(Outcome::Superseded));
            return self.close(peer, false, outbox, now);
        }
        let newest = self.last.as_ref().map(|last| &last.round);
        if let Some(round) = newest.filter(|round| round.id.lead == id)
            && report.standing.membership() != Some(round)
        {
            // No round forms without its lead, so this one is known to be over.
            let ending = Ending::NotFormed(Obstacle::LeadUnaware);
            report.standing = Standing::Back(round.clone(), 0, ending);
            (report.leases_left, report.success) = (Duration::ZERO, Success::No);
        }
        if report.saw_member_die && report.standing.round() == newest {
            self.take_death_of_lead(outbox, now);
        }
        let is_its_round = |last: &&mut LastRound| report.standing.round() == Some(&last.round);
        let (last, rank) = (self.last.as_mut().filter(is_its_round), report.standing.rank());
        let was_running = last.as_ref().is_some_and(|last| last.is_running());
        let (mut cannot_reach, unfit) = (None, report.unfit.take());
        let role = match (&report.standing, last) {
            (Standing::New, _) => Role::Newcomer,
            (&Standing::Member(_, rank), Some(last)) => {
                last.note_present(rank, &report);
                // It may have missed that request while it was away.
                if let (0, Phase::Running { is_asked_to_grow, .. }) = (rank, &mut last.phase) {
                    *is_asked_to_grow = false;
                }
                self.repeat_request(peer, outbox);
                Role::Member
            }
            (Standing::Member(round, _), None) => {
                outbox.send(peer, &JobNotice::End(round.id, Ending::Displaced));
                Role::Straggler
            }
            (Standing::Back(round, rank, ending), Some(last)) => {
                cannot_reach = matches!(ending, Ending::Unreachable(_)).then_some(round.id.lead);
                last.note_present(*rank, &report);
                self.take_ending(report, now);
                Role::Survivor
            }
            // What it says of an older round counts for nothing.
            (Standing::Back(..) | Standing::Spare(_), _) => Role::Spare,
        };
        let has_ended = was_running && role == Role::Survivor;
        self.nodes.update(peer, |node| {
            if node.unfit.is_some() && unfit.is_none() && role != Role::Survivor {
                self.last_arrival = now;
            }
            node.unfit = unfit;
            (node.role, node.last_rank, node.cannot_reach) = (role, rank, cannot_reach);
        });
        match role {
            _ if has_ended => self.tell_waiting(outbox),
            Role::Survivor | Role::Member | Role::Straggler => {}
            Role::Newcomer | Role::Spare | Role::Candidate => self.tell(peer, outbox),
        }
    }

    fn admit(&mut self, peer: Peer, announcement: Announcement, outbox: &mut Outbox, now: Instant) {
        let Announcement { id, process, rank, coordinator, report, .. } = announcement;
        self.rules.grace = self.rules.grace.max(announcement.grace);
        if let Some(Introduction { is_elected, recorded }) = announcement.introduction {
            self.rules.needs_commit = true;
            self.elected = self.elected.or(is_elected.then_some(peer));
            self.take_record(recorded, outbox, now);
        }
        self.last_arrival = now;
        self.nodes.insert(NodeEntry {
            peer,
            id,
            connection: announcement.connection,
            is_drained: self.drains.hosts.contains_key(&process.host),
            process,
            stated_rank: rank,
            command: announcement.command,
            coordinator,
            role: Role::Straggler,
            last_rank: None,
            cannot_reach: None,
            extended_until: None,
            unfit: None,
            is_excluded: false,
        });
        self.exchange_drains(peer, announcement.drains, outbox);
        self.take_report(peer, report, outbox, now);
    }

    pub(super) fn remove(&mut self, peer: Peer) -> Option<NodeEntry> {
        self.offer.take_if(|(lead, _)| *lead == peer);
        self.elected.take_if(|elected| *elected == peer);
        let node = self.nodes.remove(peer)?;
        if let (Role::Member, Some(rank), Some(last)) = (node.role, node.last_rank, &mut self.last)
        {
            last.absences.note_lost(rank, None);
            last.extensions_end =
                node.extended_until.into_iter().fold(last.extensions_end, Ord::max);
        }
        Some(node)
    }

    pub(super) fn outcome_for(&self, standing: &Standing) -> Option<Outcome> {
        let run = standing.round()?.id.run;
        self.outcomes.iter().find(|(ended, _)| *ended == run).map(|(_, outcome)| outcome.clone())
    }

    /// The node that `newcomer` cannot be in the job with, and why.
    fn conflict(&self, newcomer: &Announcement) -> Option<(Peer, Conflict)> {
        let own = newcomer.process.clone();
        if let Some(difference) = newcomer.terms.difference(&self.rules.terms) {
            let NodeEntry { peer, process: other, .. } = self.nodes.iter().next()?;
            return Some((*peer, Conflict::Terms { difference, own, other: other.clone() }));
        }
        let rank = newcomer.rank?;
        let NodeEntry { peer, process: other, .. } = self.nodes.stating(rank)?;
        Some((*peer, Conflict::Rank { rank, own, other: other.clone() }))
    }

    /// `opponent` has answered, so it is alive.
    pub(super) fn refuse_contenders(&mut self, opponent: Peer, outbox: &mut Outbox) {
        for (peer, announcement) in self.take_contenders(opponent) {
            let conflict =
                self.conflict(&announcement).map_or(Conflict::Full, |(_, conflict)| conflict);
            outbox.send(peer, &JobNotice::Refused(conflict));
        }
    }

    /// `opponent` has gone.
    pub(super) fn retry_contenders(&mut self, opponent: Peer, outbox: &mut Outbox, now: Instant) {
        for (peer, announcement) in self.take_contenders(opponent) {
            self.announce(peer, announcement, outbox, now);
        }
    }

    fn take_contenders(&mut self, opponent: Peer) -> Vec<(Peer, Box<Announcement>)> {
        let taken = self.contenders.extract_if((opponent, 0)..=(opponent, Peer::MAX), |_, _| true);
        let taken: Vec<_> = taken.map(|((_, peer), announcement)| (peer, announcement)).collect();
        taken.iter().for_each(|(peer, _)| _ = self.opponents.remove(peer));
        taken
    }

    fn withdraw_contender(&mut self, peer: Peer) {
        if let Some(opponent) = self.opponents.remove(&peer) {
            self.contenders.remove(&(opponent, peer));
        }
    }
}
