//! Elastic jobs: a series of rounds, each a group on the fresh store of its lead.
//!
//! The [`Coordinator`] decides who is in the next round, and a [`Node`] is the other end of that
//! conversation. A node announces all that the coordinator knows of it, so a coordinator that is
//! lost loses nothing. Once a round has formed, the [`Monitor`] in its store renews its [`Lease`],
//! and it needs no coordinator until it ends. With etcd, an [`Election`] finds the coordinator.

mod coordinator;
pub mod election;
mod heartbeat;
mod history;
mod lease;
pub mod message;
mod monitor;
mod node;
pub(crate) mod status;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::coordinator::{Coordinator, Peer};
pub use self::election::Election;
pub use self::heartbeat::{Heartbeat, Silent};
pub use self::lease::Lease;
pub use self::monitor::{Monitor, MonitorAction};
pub use self::node::{Node, NodeAction, RoundBreak, Settings};

/// Every node that can reach a new coordinator has done so by then.
pub const REDIAL_TIME: Duration = Duration::from_secs(2);
/// How long a round keeps the job's name if it is out of touch, and its store neither answers nor refuses.
const NAME_HOLD: Duration = Duration::from_secs(600);
