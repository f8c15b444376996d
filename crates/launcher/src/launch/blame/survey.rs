//! How one node's workers stand while they are running.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use musterpoint_proto::relay::message::Visit;
use musterpoint_proto::status::Ranks;
use serde::{Deserialize, Serialize};

use crate::launch::children::processes;
use crate::launch::roll::Roll;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in super::super) struct Survey {
    /// Where its workers connect from.
    pub(super) address: IpAddr,
    pub(super) quiet_for: Duration,
    /// The processes from that address that the store has seen, each with its rank if it is ours.
    pub(super) visitors: Vec<(u32, Option<usize>)>,
    /// The workers that none of those belong to, and which of them are suspended.
    pub(super) unseen: Ranks,
    pub(super) suspended: Ranks,
    pub(super) finished: Ranks,
    /// The workers that have closed all their connections to the store, and then opened another.
    pub(super) returned: Ranks,
}

impl Survey {
    pub(super) fn take(roll: &Roll, address: IpAddr, visits: &[Visit]) -> Self {
        let roll = roll.lock();
        let rank_of = |visit: &Visit| roll.owner_of(visit.pid).map(|worker| worker.rank);
        let visitors: Vec<_> = visits.iter().map(|visit| (visit.pid, rank_of(visit))).collect();
        let seen: HashSet<_> = visitors.iter().filter_map(|&(_, rank)| rank).collect();
        let unseen = roll.workers.iter().filter(|worker| !seen.contains(&worker.rank));
        let suspended: HashSet<_> = match seen.len() < roll.workers.len() {
            true => processes()
                .filter(|process| process.state == 'T')
                .map(|process| process.group)
                .collect(),
            false => HashSet::new(),
        };
        let finished =
            roll.workers.iter().filter(|w| w.exit.is_some_and(|(status, _)| status.success()));
        Self {
            address,
            quiet_for: roll.quiet_for(),
            visitors,
            suspended: unseen
                .clone()
                .filter(|w| suspended.contains(&w.pid))
                .map(|w| w.rank)
                .collect(),
            unseen: unseen.map(|worker| worker.rank).collect(),
            finished: finished.map(|worker| worker.rank).collect(),
            returned: visits
                .iter()
                .filter(|visit| visit.has_returned)
                .filter_map(rank_of)
                .collect(),
        }
    }
}
