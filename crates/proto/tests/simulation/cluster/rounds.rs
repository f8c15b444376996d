//! A model of a round's store. It forms when every member has come, and tells all who can reach it
//! the first ending that it learns of.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use musterpoint_proto::job::message::{Ending, Reach, Round};
use musterpoint_proto::wire::Departure;

use super::{Cluster, GRACE, SILENCE, State, process};
use crate::Dice;

pub(crate) struct Store {
    pub(crate) round: Round,
    /// By rank, the host that has been assigned it, and whether it has come.
    pub(crate) seats: BTreeMap<usize, (usize, bool)>,
    pub(crate) formed_at: Option<Instant>,
    pub(crate) ending: Option<Ending>,
    finished: BTreeSet<usize>,
}

impl Cluster {
    /// Has a host's work end as `ending` makes of its rank, if it is working.
    pub(crate) fn propose(&mut self, host: usize, ending: impl FnOnce(usize) -> Ending) {
        let State::Working(index, rank) = self.hosts[host].state else { return };
        if !self.reaches(host, self.lead_of(index)) {
            return;
        }
        let (store, ending) = (&mut self.rounds[index], ending(rank));
        let is_over = match ending {
            Ending::Finished => {
                store.finished.insert(rank) && store.finished.len() == store.round.size
            }
            Ending::Grown => store.finished.is_empty(),
            _ => true,
        };
        if is_over {
            store.ending.get_or_insert(ending);
        }
    }

    pub(super) fn join(&mut self, host: usize, round: Round, rank: usize) {
        let index = self.rounds.iter().position(|store| store.round == round);
        let index = index.unwrap_or_else(|| {
            let (seats, finished) = Default::default();
            let round = round.clone();
            self.rounds.push(Store { round, seats, formed_at: None, ending: None, finished });
            self.rounds.len() - 1
        });
        let earlier = self.rounds[index].seats.insert(rank, (host, false));
        assert_eq!(earlier, None, "rank {rank} of {round:?} is given twice");
        assert_eq!(self.hosts[host].state, State::Waiting);
        let last = self.hosts[host].last_number.replace(round.id.number);
        assert!(last < Some(round.id.number), "host {host} goes from {last:?} to {round:?}");
        self.hosts[host].state = State::Joining(index, rank, self.now + SILENCE);
    }

    /// The coordinator has asked `host` to end its round.
    pub(super) fn end(&mut self, host: usize, ending: Ending) {
        if let State::Joining(index, ..) | State::Working(index, _) = self.hosts[host].state
            && self.reaches(host, self.lead_of(index))
            && (ending != Ending::Grown || self.rounds[index].finished.is_empty())
        {
            self.rounds[index].ending.get_or_insert(ending);
        }
    }

    pub(super) fn probe(&self, host: usize, round: &Round) -> Reach {
        let lead = round.id.lead as usize;
        match (self.reaches(host, lead), self.hosts[lead].is_alive()) {
            (false, _) => Reach::Failed,
            (true, true) => Reach::Admitted,
            (true, false) => Reach::Refused,
        }
    }

    pub(super) fn watch_round(&mut self, host: usize, dice: &mut Dice<'_>) {
        let now = self.now;
        match self.hosts[host].state {
            State::Joining(index, rank, deadline) => {
                let lead = self.lead_of(index);
                let is_reached = self.reaches(host, lead);
                let is_up = self.hosts[lead].is_alive();
                let store = &mut self.rounds[index];
                if is_reached && is_up {
                    store.seats.insert(rank, (host, true));
                    if store.seats.values().filter(|(_, has_come)| *has_come).count()
                        == store.round.size
                    {
                        store.formed_at.get_or_insert(now);
                    }
                }
                if is_reached && is_up && store.formed_at.is_some() {
                    self.hosts[host].node.formed(now);
                    self.hosts[host].state = State::Working(index, rank);
                } else if now >= deadline || (is_reached && !is_up) {
                    let has_come = store.seats.insert(rank, (host, false)).unwrap().1;
                    let ending = if has_come { Ending::NotFormed } else { Ending::Unreachable };
                    self.hosts[host].node.ended(ending(String::new()), now);
                    self.hosts[host].state = State::Waiting;
                }
            }
            State::Working(index, _) => {
                if let Some(ending) = self.ending_seen_by(host, index) {
                    self.hosts[host].node.ended(ending, now);
                    let stopping = GRACE * dice.pick(&[0, 0, 1, 4]) / 4;
                    self.hosts[host].state = State::Stopping(now + stopping);
                    self.watch_round(host, dice);
                }
            }
            State::Stopping(until) if now >= until => {
                self.hosts[host].node.ready(now);
                self.hosts[host].state = State::Waiting;
            }
            _ => {}
        }
    }

    fn ending_seen_by(&mut self, host: usize, index: usize) -> Option<Ending> {
        let lead = self.lead_of(index);
        let departure = |other: usize, from: usize| {
            let cut = [other, from].into_iter().filter_map(|host| self.hosts[host].cut_since).min();
            match cut.filter(|_| other != from) {
                Some(since) => (self.now >= since + SILENCE).then_some(Departure::Silent),
                None => {
                    let is_in = matches!(self.hosts[other].state, State::Joining(i, ..) | State::Working(i, _) if i == index);
                    (!is_in).then_some(Departure::Disconnected)
                }
            }
        };
        let lost = |rank, host, how| Ending::Lost { rank, process: process(host), how };
        let store = &self.rounds[index];
        if !self.reaches(host, lead) || (store.ending.is_none() && !self.hosts[lead].is_alive()) {
            return departure(lead, host).map(|how| lost(0, lead, how));
        }
        let found = store.seats.iter().find_map(|(&rank, &(member, _))| {
            departure(member, lead).map(|how| lost(rank, member, how))
        });
        let store = &mut self.rounds[index];
        store.ending = store.ending.take().or(found);
        store.ending.clone()
    }

    fn lead_of(&self, index: usize) -> usize {
        self.rounds[index].round.id.lead as usize
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
        from == to || [from, to].iter().all(|&host| self.hosts[host].cut_since.is_none())
    }
}
