//! The deadlines of connections that have promised heartbeats.

use std::collections::BTreeSet;
use std::time::Instant;

use hashbrown::HashMap;

use crate::wire::ConnectionId;

#[derive(Debug, Default)]
pub(super) struct Liveness {
    by_time: BTreeSet<(Instant, ConnectionId)>,
    by_connection: HashMap<ConnectionId, Instant>,
}

impl Liveness {
    pub(super) fn renew(&mut self, id: ConnectionId, deadline: Instant) {
        self.forget(id);
        self.by_connection.insert(id, deadline);
        self.by_time.insert((deadline, id));
    }

    #[inline]
    pub(super) fn forget(&mut self, id: ConnectionId) {
        if let Some(deadline) = self.by_connection.remove(&id) {
            self.by_time.remove(&(deadline, id));
        }
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.by_time.first().map(|&(deadline, _)| deadline)
    }

    /// Takes out a connection whose deadline has passed.
    pub(super) fn next_expired(&mut self, now: Instant) -> Option<ConnectionId> {
        let &(_, id) = self.by_time.first().filter(|&&(deadline, _)| now >= deadline)?;
        self.forget(id);
        Some(id)
    }
}
