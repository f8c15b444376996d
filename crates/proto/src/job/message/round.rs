//! The messages between a round's members and its store. They travel as messages of its group.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Ending;

/// From a member to the round's store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoundCall {
    /// Asks for a renewal, and gives the round's silence time. It shows that the member has had
    /// the last renewal, since it sends one only after that.
    Heartbeat(Duration),
    /// Ends the round. [`Ending::Finished`] begins to, once every member has sent it.
    End(Ending),
    /// The answer to [`RoundNotice::AllFinished`].
    Acknowledge,
}

/// From the round's store to a member. The round's end comes as the failure of its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoundNotice {
    /// Every member has sent a heartbeat.
    Renewed {
        /// How long the store has held this member's.
        held: Duration,
        /// How long the lease lasts from the end of that time.
        left: Duration,
    },
    /// Every member has finished. The round ends as a success once all have acknowledged that.
    AllFinished,
}
