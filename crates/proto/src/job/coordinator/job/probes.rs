//! What follows when a node that waits has tried to reach the running round's store.

use std::time::Instant;

use musterpoint_util::after;

use super::{Job, Outbox, Peer, Phase, Role};
use crate::job::NAME_HOLD;
use crate::job::message::{Ending, NodeReport, Outcome, Reach, RoundId, Standing, Success};
use crate::wire::Departure;

impl Job {
    pub(super) fn take_probe(
        &mut self,
        peer: Peer,
        id: RoundId,
        reach: Reach,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let Some(last) = self.last.as_mut().filter(|last| last.round.id == id) else { return };
        let Phase::Running { out_of_touch, .. } = last.phase else { return };
        let (role, is_reached) = (self.nodes.get(peer).map(|n| n.role), reach == Reach::Admitted);
        let Some(since) = out_of_touch else {
            if let Some(Role::Spare | Role::Candidate) = role {
                self.nodes.update(peer, |node| {
                    node.role =
                        if is_reached && !node.is_out() { Role::Candidate } else { Role::Spare };
                    node.cannot_reach = (!is_reached).then_some(id.lead);
                });
            }
            return;
        };
        if is_reached {
            // Whatever has closed the lead's connection, it was not its death.
            return last.absences.note_lost(0, None);
        }
        let (silence, have_died) = (last.round.silence, last.absences.have_all_closed());
        if reach == Reach::Refused {
            last.refused_since.get_or_insert(now);
        }
        // Without its store, a round's leases end within the silence time.
        let has_ended = last.refused_since.is_some_and(|at| now >= after(at, silence));
        // Much later, a closed port may mean that the round has run on unseen, and has succeeded.
        let was_killed = have_died && reach == Reach::Refused && now < after(since, silence);
        let has_spares = self.nodes.count(Role::Spare) + self.nodes.count(Role::Candidate) > 0;
        if was_killed && has_spares {
            self.take_death_of_lead(outbox, now);
        } else if role == Some(Role::Newcomer)
            && (have_died || has_ended || now >= since + NAME_HOLD)
        {
            self.end_run(Outcome::Superseded, outbox, now);
        }
    }

    /// Ends the running round in the name of its lead, which has died before it could succeed.
    pub(super) fn take_death_of_lead(&mut self, outbox: &mut Outbox, now: Instant) {
        let Some(last) = self.last.as_ref().filter(|last| last.is_running()) else { return };
        let ending = Ending::Lost {
            rank: 0,
            process: last.round.lead.clone(),
            how: Departure::Disconnected,
        };
        let standing = Standing::Back(last.round.clone(), 0, ending);
        self.take_ending(NodeReport { success: Success::No, ..standing.into() }, now);
        self.tell_waiting(outbox);
    }
}
