//! Passes messages between the launchers of each job, and keeps what they post for the status.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use hashbrown::HashMap;

use super::message::{Role, Target, WorkerStatus};
use crate::text::shown;
use crate::wire::ConnectionId;

/// About what a client, a message or one entry of a posted status takes, apart from its text.
pub(crate) const ITEM_COST: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct Relay {
    channels: BTreeMap<Arc<str>, Channel>,
    clients: HashMap<ConnectionId, Client>,
    /// Connections' own ids are reused, so a late answer could reach a stranger.
    by_number: HashMap<u64, ConnectionId>,
    next_number: u64,
    cost: usize,
}

#[derive(Debug, Default)]
struct Channel {
    clients: usize,
    lead: Option<ConnectionId>,
    nodes: BTreeSet<ConnectionId>,
    /// With the client that has posted it.
    posted: Option<(ConnectionId, WorkerStatus)>,
}

#[derive(Debug)]
struct Client {
    job: Arc<str>,
    number: u64,
}

impl Relay {
    #[inline]
    pub(crate) fn cost(&self) -> usize {
        self.cost
    }

    /// The first job after `name` whose workers' status has been posted.
    pub(crate) fn next_posted(&self, name: Bound<&str>) -> Option<&Arc<str>> {
        let mut channels = self.channels.range::<str, _>((name, Bound::Unbounded));
        channels.find(|(_, channel)| channel.posted.is_some()).map(|(name, _)| name)
    }

    pub(crate) fn posted(&self, job: &str) -> Option<&WorkerStatus> {
        self.channels.get(job)?.posted.as_ref().map(|(_, posted)| posted)
    }

    #[inline]
    pub(crate) fn close(&mut self, id: ConnectionId) {
        let Some(Client { job, number }) = self.clients.remove(&id) else { return };
        self.by_number.remove(&number);
        self.cost -= ITEM_COST + job.len();
        let Some(channel) = self.channels.get_mut(&job) else { return };
        channel.lead.take_if(|lead| *lead == id);
        channel.nodes.remove(&id);
        self.cost -=
            channel.posted.take_if(|(poster, _)| *poster == id).map_or(0, |(_, b)| cost_of(&b));
        channel.clients -= 1;
        if channel.clients == 0 {
            self.channels.remove(&job);
        }
    }

    pub(crate) fn room_count(&self) -> usize {
        self.channels.len()
    }

    /// The job whose channel a connection is in, and its number there.
    pub(crate) fn client(&self, id: ConnectionId) -> Option<(Arc<str>, u64)> {
        self.clients.get(&id).map(|client| (Arc::clone(&client.job), client.number))
    }

    /// Replaces the status of a job's workers, if `fits` allows its cost in place of the old one's.
    pub(crate) fn post(
        &mut self,
        id: ConnectionId,
        job: &str,
        posted: WorkerStatus,
        fits: impl FnOnce(usize, usize) -> bool,
    ) {
        let (cost, old) = (cost_of(&posted), self.posted(job).map_or(0, cost_of));
        if let Some(channel) = self.channels.get_mut(job).filter(|_| fits(cost, old)) {
            channel.posted = Some((id, posted));
            self.cost = self.cost + cost - old;
        }
    }

    pub(crate) fn open(&mut self, id: ConnectionId, job: &str, role: Role) {
        // A guest may know the job only from the status, where its name is escaped.
        let is_escaped =
            role == Role::Guest && job.contains('\\') && !self.channels.contains_key(job);
        let known =
            is_escaped.then(|| self.channels.keys().find(|name| shown(name) == job)).flatten();
        let (job, number) = (known.cloned().unwrap_or_else(|| job.into()), self.next_number);
        let channel = self.channels.entry(Arc::clone(&job)).or_default();
        channel.clients += 1;
        match role {
            Role::Lead => _ = channel.nodes.insert(*channel.lead.insert(id)),
            Role::Node => _ = channel.nodes.insert(id),
            Role::Guest => {}
        }
        self.cost += ITEM_COST + job.len();
        self.next_number += 1;
        self.by_number.insert(number, id);
        self.clients.insert(id, Client { job, number });
    }

    pub(crate) fn addressees(&self, job: &str, target: Target) -> Vec<ConnectionId> {
        match target {
            Target::Lead => Vec::from_iter(self.channels[job].lead),
            Target::Nodes => self.channels[job].nodes.iter().copied().collect(),
            Target::Client(number) => Vec::from_iter(self.by_number.get(&number).copied()),
        }
    }
}

fn cost_of(posted: &WorkerStatus) -> usize {
    let ranges: usize = posted.rank_sets().iter().map(|ranks| ranks.range_count()).sum();
    posted.texts().map(|text| ITEM_COST + text.len()).sum::<usize>() + 16 * ranges
}
