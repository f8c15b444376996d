//! Where a node's coordinator is: behind a connection, or in the node's own task.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use musterpoint_proto::job::{Coordinator, Node, NodeAction};
use musterpoint_proto::status;
use musterpoint_proto::wire::decode;
use musterpoint_util::lock;

use super::JobBuilder;
use super::coordinator_link::CoordinatorLink;
use super::internal::NodeUpdate;
use super::locator::Locator;
use crate::error::Cause;
use crate::{Endpoint, now};

pub(super) enum Coordination {
    Remote(Box<CoordinatorLink>),
    /// For a job of one node, with where its rounds' stores listen.
    Alone(OwnCoordinator, Endpoint),
}

pub(super) struct Place {
    pub(super) address: SocketAddr,
    pub(super) endpoint: Endpoint,
}

/// The coordinator of a job on one node, which no store has.
#[derive(Debug, Clone, Default)]
pub struct OwnCoordinator(Arc<Mutex<Coordinator>>);

impl OwnCoordinator {
    /// The job, without its workers.
    pub fn describe(&self) -> Option<status::Job> {
        let coordinator = lock(&self.0);
        coordinator.describe(coordinator.next_name(Bound::Unbounded)?, now())
    }
}

impl Coordination {
    pub(super) fn remote(job: &Arc<JobBuilder>, locator: impl Locator + 'static) -> Self {
        Self::Remote(Box::new(CoordinatorLink::new(Arc::clone(job), Box::new(locator))))
    }

    /// Both ends of the newest connection to the coordinator.
    pub(super) fn addrs(&self) -> (SocketAddr, SocketAddr) {
        let nowhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        match self {
            Self::Remote(link) => link.addrs.unwrap_or((nowhere, nowhere)),
            Self::Alone(..) => (nowhere, nowhere),
        }
    }

    /// The coordinator's address, and the endpoint by which this node has reached it.
    pub(super) fn place(&self) -> Place {
        let (address, endpoint) = (
            self.addrs().1,
            if let Self::Remote(link) = self { link.endpoint.clone() } else { None },
        );
        Place { address, endpoint: endpoint.unwrap_or(address.into()) }
    }

    /// The next thing that `node` needs of the driver.
    pub(super) fn next_action(&mut self, node: &mut Node) -> Option<NodeAction> {
        let mut coordinator = match self {
            Self::Remote(link) => return link.next_action(node),
            Self::Alone(coordinator, _) => lock(&coordinator.0),
        };
        loop {
            while let Some((_, notice)) = coordinator.poll_output() {
                let taken = decode(&notice).and_then(|notice| node.handle_input(notice, now()));
                taken.expect("a coordinator's notices are valid");
            }
            let Some(call) = node.poll_transmit() else { break };
            coordinator.handle_input(0, call, |_| true, now()).expect("a node's calls are valid");
        }
        node.poll_output()
    }

    /// See [`CoordinatorLink::serve`].
    pub(super) async fn serve(&mut self, node: &mut Node) -> Result<Option<NodeUpdate>, Cause> {
        match self {
            Self::Remote(link) => link.serve(node).await,
            Self::Alone(coordinator, _) => {
                let next = lock(&coordinator.0).next_timeout();
                let Some(at) = next else {
                    return std::future::pending().await;
                };
                tokio::time::sleep_until(at.into()).await;
                lock(&coordinator.0).handle_timeout(now());
                Ok(None)
            }
        }
    }
}
