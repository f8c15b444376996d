//! A view of a running store. These types are also the JSON of `musterpoint status --json`.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use crate::job::status::{Job, JobState, Launcher, Node, NodeState, Round, Workers};
pub use crate::ranks::Ranks;
pub use crate::registry::status::{Claimant, Name};

/// What a store holds, and who is waiting for what.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Counts for the whole store.
    pub totals: Totals,
    /// The jobs that have nodes, and the last 256 that have ended within a day.
    pub jobs: Vec<Job>,
    /// The groups that are forming or running.
    pub groups: Vec<Group>,
    /// The names that have registrations, watchers or a lock.
    pub names: Vec<Name>,
    /// The pending waits and barrier arrivals: up to 131,072, and fewer if their keys are long.
    pub waits: Vec<Wait>,
    /// How many further waits there was no room for.
    pub unlisted_waits: usize,
    /// Whether the room ran out before the waits, so that jobs, groups or names are missing.
    pub is_cut_short: bool,
}

/// Counts for a whole store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Totals {
    /// The time since the server started.
    pub uptime_seconds: u64,
    /// Open connections, apart from those that only look at the status.
    pub clients: usize,
    /// Connections with a wait or a barrier arrival pending.
    pub waiting_clients: usize,
    /// Groups that are forming or running.
    pub groups: usize,
    /// Stored keys.
    pub keys: usize,
    /// Queues that hold something.
    pub queues: usize,
    /// What counts against the memory limit.
    pub memory_bytes: usize,
    /// The memory limit.
    pub max_memory_bytes: usize,
    /// Requests since the server started.
    pub requests: u64,
    /// Connections that were turned away or closed for a fault since the server started.
    pub failed_connections: u64,
    /// The limit on the server's open files, for as long as it turns clients away because of it.
    pub open_file_limit_reached: Option<u64>,
    /// Jobs that have a node connected to this store as their coordinator.
    pub jobs: usize,
    /// Those nodes, spares included.
    pub job_nodes: usize,
    /// The rounds that have begun since the server started.
    pub rounds: u64,
    /// How many of them have failed.
    pub failed_rounds: u64,
    /// Registrations, under all names.
    pub registrations: usize,
    /// Watches of names.
    pub watchers: usize,
    /// Locks that are held.
    pub lock_holders: usize,
    /// Claims that wait for a lock.
    pub lock_waiters: usize,
}

/// One group of the rendezvous layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// Its name, with control characters escaped.
    pub name: String,
    /// The number of members that it is for.
    pub size: usize,
    /// `join` while it forms, and afterwards the collective that some members are waiting in.
    pub waiting_in: Option<String>,
    /// How long that has been so.
    pub seconds: f64,
    /// The ranks that are waiting, or all that are connected if none is.
    pub present: Ranks,
    /// The ranks that are awaited and have not come.
    pub missing: Ranks,
    /// The ranks that came and have left.
    pub left: Ranks,
}

/// One client's pending wait.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The client's end of the connection.
    pub client: SocketAddr,
    /// The process id that the client gave.
    pub pid: Option<u32>,
    /// How long it has waited.
    pub seconds: f64,
    /// How many keys it still needs.
    pub absent: usize,
    /// Up to 8 of those keys, cut to 256 bytes and with control characters escaped.
    pub keys: Vec<String>,
    /// Set if this is an arrival at a barrier.
    pub barrier: Option<Barrier>,
}

/// How far a barrier has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Barrier {
    /// The count so far.
    pub arrived: i64,
    /// The count that releases it.
    pub size: i64,
}
