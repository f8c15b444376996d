//! The hosts that operators keep out of a job, and the names by which they may call a host.

use std::collections::BTreeSet;

use super::{Fitness, Job, NodeEntry, Outbox, Peer, Role};
use crate::job::message::{Drains, JobNotice, Objection, Operator};

/// How many hosts can still be drained after their nodes have gone.
const DEPARTED_KEPT: usize = 16;

impl Job {
    /// Takes the list that a node has kept, if it is newer, or else gives the node ours.
    pub(super) fn exchange_drains(&mut self, peer: Peer, kept: Drains, outbox: &mut Outbox) {
        if kept.version > self.drains.version {
            self.set_drains(kept, outbox);
        } else if kept != self.drains {
            outbox.send(peer, &JobNotice::Drains(self.drains.clone()));
        }
    }

    pub(super) fn drain(
        &mut self,
        host: &str,
        by: &Operator,
        is_forced: bool,
        outbox: &mut Outbox,
    ) -> Result<(), Objection> {
        if self.drains.hosts.contains_key(host) {
            return Ok(());
        }
        let usable = self.nodes.iter().filter(|node| node.fitness() != Fitness::Unfit);
        let (lost, left): (Vec<_>, Vec<_>) = usable.partition(|node| node.process.host == host);
        let (left, min) = (left.len(), self.rules.terms.nodes.min);
        if left < min && !lost.is_empty() && !is_forced {
            return Err(Objection::BelowMinimum { left, min });
        }
        let mut drains = self.drains.next_version();
        drains.hosts.insert(host.into(), by.clone());
        if !drains.is_valid() {
            return Err(Objection::TooMany);
        }
        self.set_drains(drains, outbox);
        Ok(())
    }

    /// It lifts exclusions too. Gives whether the host was kept out.
    pub(super) fn undrain(&mut self, host: &str, outbox: &mut Outbox) -> bool {
        let is_excluded =
            |node: &&NodeEntry| node.process.host == host && self.exclusion_of(node).is_some();
        let excluded = Vec::from_iter(self.nodes.iter().filter(is_excluded).map(|node| node.id));
        if let Some(last) = &mut self.last {
            excluded.iter().for_each(|&id| last.faults.lift(id));
        }
        let mut drains = self.drains.next_version();
        let was_out = drains.hosts.remove(host).is_some() || !excluded.is_empty();
        if was_out {
            self.set_drains(drains, outbox);
        }
        was_out
    }

    pub(super) fn drained_member(&self) -> Option<&NodeEntry> {
        // A drained node counts as unfit. Checking that first spares each call a pass over all nodes.
        if self.nodes.count_with(Role::Member, Fitness::Unfit) == 0 {
            return None;
        }
        self.nodes.iter().find(|node| node.role == Role::Member && node.is_drained)
    }

    /// A host whose launcher has just died is the likeliest to be drained.
    pub(super) fn note_departure(&mut self, host: &str) {
        self.departed.retain(|known| known != host);
        self.departed.truncate(DEPARTED_KEPT - 1);
        self.departed.push_front(host.into());
    }

    /// The name as the host's own nodes give it. People leave its domain out, or add one.
    pub(super) fn find_host(&self, typed: &str) -> Result<String, Objection> {
        let present = self.nodes.iter().map(|node| &node.process.host);
        let hosts = present.chain(self.drains.hosts.keys()).chain(&self.departed);
        let (hosts, typed) = (BTreeSet::from_iter(hosts.map(String::as_str)), typed.trim());
        if hosts.contains(typed) {
            return Ok(typed.into());
        }
        let is_short_for = |short: &str, long: &str| {
            long.split('.').next().is_some_and(|label| label.eq_ignore_ascii_case(short))
        };
        let is_alike = |host: &&str| {
            host.eq_ignore_ascii_case(typed)
                || is_short_for(typed, host)
                || is_short_for(host, typed)
        };
        match Vec::from_iter(hosts.iter().copied().filter(is_alike))[..] {
            [] => Err(Objection::NoSuchHost(hosts.iter().collect())),
            [only] => Ok(only.into()),
            ref several => Err(Objection::WhichHost(several.iter().collect())),
        }
    }

    fn set_drains(&mut self, drains: Drains, outbox: &mut Outbox) {
        let peers = Vec::from_iter(self.nodes.iter().map(|node| node.peer));
        for &peer in &peers {
            self.nodes.update(peer, |node| {
                node.is_drained = drains.hosts.contains_key(&node.process.host)
            });
        }
        outbox.send_all(peers, &JobNotice::Drains(drains.clone()));
        self.drains = drains;
        self.tell_waiting(outbox);
    }
}
