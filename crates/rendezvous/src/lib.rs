//! Processes that start in any order form a group, or learn who is missing.
//!
//! ```no_run
//! use musterpoint_rendezvous::Group;
//!
//! # async fn run() -> std::io::Result<()> {
//! let mut group = Group::builder("training", 80).join("leader:29500").await?;
//! let hosts = group.all_gather("node-7").await?;
//! let mut ring = group.ring().await?;
//! ring.next.send_bytes("hello, neighbour").await?;
//! group.barrier().await?;
//! group.leave().await?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Job`] is a series of such groups, which goes on while its members come and go.
//! Services that come and go one at a time find each other, and elect a leader, through a [`Registry`].

mod builder;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
mod group;
mod host;
mod job;
#[cfg(unix)]
mod launcher;
mod peers;
mod placement;
mod registry;
mod session;
mod topology;
mod watcher;

pub use builder::GroupBuilder;
pub use error::{Error, ErrorKind};
#[cfg(feature = "etcd")]
pub use etcd::Etcd;
pub use group::Group;
#[doc(hidden)]
pub use job::internal;
pub use job::{
    Effect, Hosting, Job, JobBuilder, JobControl, Roster, Round, RoundEnd, RoundEndKind,
};
pub use musterpoint_proto::group::Gathered;
pub use musterpoint_proto::group::message::Attendance;
#[doc(inline)]
pub use musterpoint_proto::status::Ranks;
pub use musterpoint_store::{Cidr, Connector, Endpoint, ServerBuilder, ToEndpoint};
pub use musterpoint_transport::Security;
pub use peers::{Link, Peers};
pub use placement::Placement;
#[doc(hidden)]
pub use registry::WaitLimit;
pub use registry::{
    Entry, Lock, NamedEndpoints, Registration, Registry, RegistryBuilder, View, Watch,
};
pub use topology::Ring;
pub use watcher::Watcher;

/// Any shorter, and the system's scheduler alone would make processes count as lost.
const MIN_SILENCE: std::time::Duration = std::time::Duration::from_millis(100);

fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
