//! Tells watchers of changes, each when its connection has room.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::claims::State;
use super::{PER_STEP, Table, Work};
use crate::connection::Connections;
use crate::connection::output::Output;
use crate::memory::budget::{Budget, PER_ENTRY, PER_KEY};
use crate::registry::message::{Answer, EntryId, RegistryNotice};
use crate::wire::{ConnectionId, encode};

impl Table {
    /// Has a name's watchers woken, if it has changed since any of them was last told.
    pub(super) fn follow_change(&mut self, key: &Arc<str>) {
        let Some(name) = self.names.get_mut(key) else { return };
        if name.idle.first().is_some_and(|&(seen, _)| seen < name.listing.version())
            && !std::mem::replace(&mut name.is_announcing, true)
        {
            self.work.push_back(Work::Announce(Arc::clone(key)));
        }
    }

    /// Wakes one watcher. Gives what is left to do.
    pub(super) fn announce(
        &mut self,
        key: Arc<str>,
        connections: &mut Connections,
    ) -> Option<Work> {
        let name = self.names.get_mut(&key)?;
        name.is_announcing =
            name.idle.first().is_some_and(|&(seen, _)| seen < name.listing.version());
        if !name.is_announcing {
            return None;
        }
        let (_, id) = name.idle.pop_first()?;
        let session = self.sessions.get_mut(&id.session).expect("it has a claim");
        // A watch that has yet to be told again on this connection begins afresh then.
        if let Some(link) = session.link
            && session.claims[&id.claim].attempt == session.attempt
        {
            session.due.insert(id.claim);
            connections[link.id].has_news = true;
            connections.wake(link.id);
        }
        Some(Work::Announce(key))
    }

    /// Adds a page for each watch that has news, in turn. Gives whether any news is left.
    pub(crate) fn produce(
        &mut self,
        id: ConnectionId,
        out: &mut Output,
        budget: &mut Budget,
    ) -> bool {
        let Some(&own) = self.by_connection.get(&id) else { return false };
        let session = self.sessions.get_mut(&own).expect("it has a connection");
        loop {
            let mut later = session.due.range((Excluded(session.last_served), Unbounded));
            let Some(&claim) = later.next().or(session.due.first()) else { return false };
            session.last_served = claim;
            let record = session.claims.get_mut(&claim).expect("only a claim is due");
            let name = self.names.get_mut(&record.name).expect("it has a claim");
            let State::Watching { cursor, idle_at } = &mut record.state else {
                unreachable!("only a watch is due");
            };
            let page = name.listing.page(cursor);
            budget.spend(PER_STEP + page.added.len() * PER_KEY + page.removed.len() * PER_ENTRY);
            if page.is_last {
                *idle_at = name.listing.version();
                name.idle.insert((*idle_at, EntryId { session: own, claim }));
                session.due.remove(&claim);
            }
            let notice = encode(&RegistryNotice::About(claim, Answer::Changed(page)));
            budget.spend_on_bytes(notice.len());
            out.put_field(&notice);
            if out.is_full() || budget.is_spent() {
                return !session.due.is_empty();
            }
        }
    }
}
