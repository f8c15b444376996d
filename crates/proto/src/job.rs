//! Elastic jobs: a series of rounds, each a group on the fresh store of its lead.
//!
//! The [`Coordinator`] decides who is in the next round, and a [`Node`] is the other end of that
//! conversation. A node's enlistment holds all that the coordinator knows of it, so a coordinator
//! that is lost loses nothing. Once a round has formed, it watches itself with [`Heartbeat`]s, and
//! needs no coordinator until it ends. With etcd, an [`Election`] finds each node its coordinator.

mod coordinator;
pub mod election;
mod heartbeat;
mod history;
pub mod message;
mod node;
pub(crate) mod status;

use std::time::Duration;

pub use self::coordinator::{Coordinator, Peer};
pub use self::election::Election;
pub use self::heartbeat::{Heartbeat, Silent};
pub use self::node::{Node, NodeEvent, Settings};

/// How long a round that is out of touch keeps the job's name.
const NAME_HOLD: Duration = Duration::from_secs(600);
