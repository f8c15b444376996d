//! A coordinator at an address that every node is given.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use musterpoint_connector::{EndpointList, ErrorKind};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::job::election::Revision;
use musterpoint_proto::job::{Node, NodeAction};
use musterpoint_store::Server;
use musterpoint_store::link::{OpenError, StoreLink};
use musterpoint_util::deadline_in;
use tokio::time::Instant;

use super::{Dial, Locator};
use crate::error::Cause;
use crate::host::{Host, LINGER};
use crate::job::{Hosting, JobBuilder, hosting};
use crate::now;

pub(in crate::job) struct Fixed {
    job: Arc<JobBuilder>,
    endpoints: EndpointList,
    hosted: Arc<OnceLock<Host>>,
}

impl Fixed {
    pub(in crate::job) fn new(job: Arc<JobBuilder>, endpoints: EndpointList) -> Self {
        Self { job, endpoints, hosted: Arc::default() }
    }
}

impl Locator for Fixed {
    fn next_action(&mut self, node: &mut Node) -> Option<NodeAction> {
        node.poll_output()
    }

    fn poll_search(&mut self, _: &mut Context<'_>, _: &mut Node) -> Poll<Result<(), Cause>> {
        Poll::Pending
    }

    fn term(&self) -> Option<Revision> {
        Some(0)
    }

    fn dial(&self, node: &Node, start: Instant) -> Option<Dial> {
        let connector = self.job.connector.clone().overlap_greetings(true);
        let connector = match node.deadline() {
            Some(deadline) => connector.within(Instant::from(deadline).duration_since(start)),
            // The loss has been reported, and nothing waits for the coordinator.
            None => connector.timeout(Duration::MAX).report_interval(Duration::MAX),
        };
        let (job, endpoints, hosted) =
            (Arc::clone(&self.job), self.endpoints.clone(), Arc::clone(&self.hosted));
        // A place that falls free once the job runs is left to whoever restarts the coordinator.
        // A private job may have had that of another such job, which nobody restarts.
        let is_stranded = self.job.is_private && node.deadline().is_some();
        let may_host =
            hosted.get().is_none() && (node.is_newcomer() || is_stranded) && node.may_take_over();
        let choice = self.job.hosting.filter(|_| may_host).unwrap_or(Hosting::Never);
        let dial = async move {
            let admit = |connection| hosted.get().into_iter().for_each(|h| h.admit(connection));
            let open = || {
                StoreLink::open(
                    connector.clone(),
                    &job.security,
                    endpoints.clone(),
                    Role::Observer,
                    admit,
                )
            };
            let link = tokio::select! {
                link = open() => link,
                Some(host) = hosting::host_coordinator(&job, &endpoints, choice) => {
                    let host = host?;
                    tracing::debug!(addr = %host.addr(), "hosting the coordinator");
                    _ = hosted.set(host);
                    open().await
                }
            };
            Ok(link?)
        };
        Some(dial.boxed())
    }

    fn hosted(&self) -> Weak<Server> {
        self.hosted.get().map(Host::server).unwrap_or_default()
    }

    fn connection_lost(&mut self, is_closed: bool, node: &mut Node) {
        node.disconnected(is_closed, now());
    }

    fn dial_failed(&mut self, cause: &Cause, node: &mut Node) -> bool {
        // Before the node's own deadline, it is the caller's timeout for connecting that has passed.
        let is_stated = self.job.connector.stated_timeout().is_some()
            && node.deadline().is_some_and(|at| now() < at);
        !is_stated
            && matches!(cause, Cause::Open(OpenError::Connect(error)) if error.kind() == ErrorKind::TimedOut)
    }

    fn explain(&self, last: Option<Cause>) -> Option<Cause> {
        last
    }

    fn close<'a>(self: Box<Self>, _: &'a Node) -> BoxFuture<'a, ()> {
        let Self { job, hosted, .. } = *self;
        let host = Arc::into_inner(hosted).and_then(OnceLock::into_inner);
        let closing = async move {
            let Some(host) = host else { return };
            // Workers that are being stopped need it to extend their leases.
            if job.has_workers {
                hosting::wait_for_stopping_nodes(host.server(), job.grace).await;
            }
            host.release(deadline_in(LINGER)).await;
        };
        closing.boxed()
    }
}
