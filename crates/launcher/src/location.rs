//! Where a job's coordinator is.

use std::sync::{Arc, Weak};

use musterpoint_proto::status::JobState;
use musterpoint_rendezvous::internal::OwnCoordinator;
use musterpoint_rendezvous::{Endpoint, Etcd};
use musterpoint_socket::EndpointList;
use musterpoint_store::Server;

/// What the user has given.
#[derive(Debug, Clone)]
pub enum Location {
    /// A store at one of these endpoints.
    Store(EndpointList),
    /// Wherever the node is that this cluster has elected.
    Etcd(Box<Etcd>),
}

/// The store that has a job's status at the moment.
#[derive(Debug, Clone, Default)]
pub struct Source {
    /// Its address, once it is known.
    pub endpoint: Option<Endpoint>,
    /// The store itself, while it runs in this process.
    pub hosted: Weak<Server>,
    /// That of a job on one node, which has the job's history where each round's store has its workers.
    pub own_coordinator: Option<OwnCoordinator>,
    /// Set when the launcher is about to exit.
    pub end: Option<LauncherEnd>,
}

/// How a launcher's part in its job has ended.
#[derive(Debug, Clone)]
pub struct LauncherEnd {
    /// The job's name.
    pub job: String,
    /// Its outcome, as far as this launcher knows.
    pub state: JobState,
    /// What the launcher has said last, with each line escaped.
    pub text: String,
}

impl From<&Arc<Server>> for Source {
    fn from(server: &Arc<Server>) -> Self {
        Self {
            endpoint: Some(server.local_addr().into()),
            hosted: Arc::downgrade(server),
            ..Self::default()
        }
    }
}
