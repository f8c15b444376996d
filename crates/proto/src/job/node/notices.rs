//! What a node does with each notice from its coordinator.

use std::time::Instant;

use musterpoint_util::after;

use super::{Node, NodeAction, SoleMember};
use crate::job::history::History;
use crate::job::message::{
    Drains, Ending, Exclusion, JobCall, JobNotice, MAX_NODES, Operator, Outcome, PastRound, Stage,
    Standing,
};
use crate::wire::ProtocolViolation;

impl Node {
    /// Takes an event from the coordinator.
    pub fn handle_input(
        &mut self,
        event: JobNotice,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        match event {
            JobNotice::Ping => self.send(JobCall::Pong),
            JobNotice::Over(outcome) => {
                if let (Outcome::Failed(ending), true) = (&outcome, self.is_decided()) {
                    self.events.push_back(NodeAction::Settled(ending.clone()));
                }
                self.is_reporter.get_or_insert(false);
                self.conclude(outcome);
            }
            JobNotice::InNode => self.is_coordinator_in_node = true,
            JobNotice::Resigned => self.sole_member = None,
            JobNotice::Report => self.is_reporter = Some(true),
            JobNotice::Drains(drains) if drains.is_valid() => self.take_drains(drains),
            JobNotice::Grow(id) => self.grow(id, now),
            JobNotice::End(id, ending)
                if ending.is_valid() && (ending.is_ordered() || ending == Ending::Displaced) =>
            {
                self.ask_to_end(id, ending);
            }
            JobNotice::Drains(_) | JobNotice::End(..) | JobNotice::Answer(_) => {
                return Err(ProtocolViolation::JobMessage);
            }
            JobNotice::Extended(time) => self.take_extension(time, now),
            JobNotice::Settled(id, ending) => {
                if matches!(&self.standing, Standing::Back(round, ..) if round.id == id) {
                    self.events.push_back(NodeAction::Settled(ending));
                }
            }
            JobNotice::Commit(record) => self.events.push_back(NodeAction::Commit(record)),
            JobNotice::History(rounds) if !PastRound::are_valid(&rounds) => {
                return Err(ProtocolViolation::JobMessage);
            }
            JobNotice::History(rounds) => self.history = Some(History::new(rounds, now)),
            JobNotice::Roster(roster) if !roster.missing.is_ordered_below(MAX_NODES) => {
                return Err(ProtocolViolation::JobMessage);
            }
            // A round needs no coordinator, so a refusal waits until this node announces itself again.
            _ if self.is_member() => {}
            JobNotice::Refused(conflict) => self.finish(NodeAction::Refused(conflict)),
            JobNotice::Excluded(exclusion) => self.note_exclusion(exclusion),
            JobNotice::Pause(time) => {
                let resumed = after(now, time.saturating_add(self.settings.timeout));
                if let Some(deadline) = &mut self.deadline {
                    *deadline = resumed.max(*deadline);
                }
                if let Some(at) = &mut self.next_roster {
                    *at = after(*at, time);
                }
                self.events.push_back(NodeAction::Pause(time));
            }
            JobNotice::Lead { coordinator } => self.events.push_back(NodeAction::Host(coordinator)),
            JobNotice::Assigned(round, rank) if rank >= round.size => {
                return Err(ProtocolViolation::JobMessage);
            }
            // It has found the round in etcd first, and has said that it will not come.
            JobNotice::Assigned(round, _) if self.standing.membership() == Some(&round) => {}
            JobNotice::Assigned(round, rank) => {
                (self.next_roster, self.next_probe, self.probing) = (None, None, None);
                self.deadline.get_or_insert(after(now, self.settings.timeout));
                self.stand(Standing::Member(round.clone(), rank));
                self.note_exclusion(None);
                let join = if self.introduction.is_some() {
                    NodeAction::Confirm
                } else {
                    NodeAction::Join
                };
                self.events.push_back(join(round, rank));
            }
            JobNotice::Standby { round, is_in_touch, probe, is_hosted_by_round } => {
                self.next_probe = probe.then(|| (round.clone(), now));
                // An earlier coordinator may have lifted it while this node was away.
                if round.faults.exclusion_of(self.settings.id).is_none() {
                    self.note_exclusion(None);
                }
                // A newcomer does not belong to a run that it has never seen alive.
                if is_in_touch || self.standing != Standing::New {
                    self.stand(Standing::Spare(round));
                }
                if is_in_touch {
                    self.sole_member = is_hosted_by_round.then_some(SoleMember::Connected);
                }
                match is_in_touch {
                    true => (self.deadline, self.is_past_deadline) = (None, false),
                    false => self.begin_waiting(now),
                }
            }
            JobNotice::Gathering => {
                (self.next_probe, self.probing, self.sole_member) = (None, None, None);
                self.begin_waiting(now);
            }
            JobNotice::Roster(roster) if self.is_past_deadline => {
                self.is_reporter.get_or_insert(false);
                self.finish(NodeAction::TimedOut(Some(roster)));
            }
            JobNotice::Roster(roster) => {
                self.schedule_roster(now);
                let is_told = match roster.stage {
                    Stage::Running { .. } => {
                        self.exclusion.is_some()
                            || self.unfit.is_some()
                            || self.drained_by().is_some()
                    }
                    stage => matches!(stage, Stage::Pausing { .. }),
                };
                if self.roster.as_ref() != Some(&roster) && !is_told {
                    self.events.push_back(NodeAction::Progress(roster.clone()));
                }
                self.roster = Some(roster);
            }
        }
        Ok(())
    }

    fn take_drains(&mut self, drains: Drains) {
        let before = self.drained_by();
        self.drains = drains;
        if self.drained_by() != before {
            self.events.push_back(NodeAction::Drained(self.drained_by()));
        }
    }

    fn drained_by(&self) -> Option<Operator> {
        self.drains.hosts.get(&self.settings.process.host).cloned()
    }

    fn note_exclusion(&mut self, exclusion: Option<Exclusion>) {
        if self.exclusion != exclusion {
            self.events.push_back(NodeAction::Excluded(exclusion.clone()));
            self.exclusion = exclusion;
        }
    }
}
