//! Carries out the calls for discovery and locks.

use super::execute::Execution;
use super::{Store, Turn};
use crate::connection::CloseReason;
use crate::registry::HangUp;
use crate::registry::message::RegistryCall;
use crate::registry::table::Caller;
use crate::wire::{ConnectionId, encode};

impl Store {
    /// Notes that it is the client who has ended a connection. [`close`](Self::close) follows.
    #[inline]
    pub fn note_hang_up(&mut self, id: ConnectionId, how: HangUp) {
        self.registry.hang_up(id, how);
    }

    pub(super) fn registry_call(
        &mut self,
        call: RegistryCall,
        ex: &mut Execution<'_>,
    ) -> Result<(), CloseReason> {
        let (room, connections) = (self.room(), &mut self.connections);
        let mut caller = Caller { id: ex.id, room, connections, budget: ex.budget, now: ex.now };
        if let Some(reply) = self.registry.call(call, &mut caller)? {
            ex.out.put_field(&encode(&reply));
        }
        self.registry.run(&mut self.connections, ex.budget, ex.now);
        Ok(())
    }

    /// Ends a turn whose requests have all run. A name that never rests could otherwise keep its
    /// watcher's heartbeats from being read.
    pub(super) fn send_news(&mut self, id: ConnectionId, turn: &mut Turn<'_>) {
        self.connections[id].has_news = self.registry.produce(id, turn.output, turn.budget);
        if self.connections[id].has_news {
            self.connections.wake(id);
        }
    }
}
