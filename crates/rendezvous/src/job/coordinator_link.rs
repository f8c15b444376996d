//! A node's connection to the coordinator, which it dials again whenever that is lost.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use musterpoint_proto::job::election::Revision;
use musterpoint_proto::job::message::{JobCall, JobNotice};
use musterpoint_proto::job::{Node, NodeAction};
use musterpoint_proto::wire::GRACE;
use musterpoint_proto::wire::decode;
use musterpoint_store::Server;
use musterpoint_store::link::{StoreLink, is_close};
use musterpoint_util::timeout;
use tokio::time::{Instant, sleep_until};

use super::internal::NodeUpdate;
use super::locator::{Dial, Locator};
use super::{Hosting, JobBuilder};
use crate::error::Cause;
use crate::{Endpoint, now};

/// The least time between two dials, for a coordinator that admits a node and then drops it.
const REDIAL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct CoordinatorLink {
    job: Arc<JobBuilder>,
    locator: Box<dyn Locator>,
    state: State,
    /// Whose coordinator the state is about.
    term: Option<Revision>,
    /// Both ends of the newest connection.
    pub(super) addrs: Option<(SocketAddr, SocketAddr)>,
    /// The endpoint that it was made to.
    pub(super) endpoint: Option<Endpoint>,
    /// For a launcher, until it has been told of that connection.
    news: Option<NodeUpdate>,
    next_dial: Instant,
    /// Why there is no connection.
    failure: Option<Cause>,
    is_reported_lost: bool,
}

enum State {
    Idle,
    /// With the node's deadline when it began, at which it ends with a report.
    Dialing(Dial, Option<std::time::Instant>),
    Connected(Box<StoreLink>),
}

impl CoordinatorLink {
    pub(super) fn new(job: Arc<JobBuilder>, locator: Box<dyn Locator>) -> Self {
        Self {
            job,
            term: locator.term(),
            locator,
            state: State::Idle,
            addrs: None,
            endpoint: None,
            news: None,
            next_dial: Instant::now(),
            failure: None,
            is_reported_lost: false,
        }
    }

    /// The next thing that `node` needs of the driver.
    pub(super) fn next_action(&mut self, node: &mut Node) -> Option<NodeAction> {
        self.locator.next_action(node)
    }

    /// The coordinator, if it runs in this process.
    pub(super) fn hosted(&self) -> Weak<Server> {
        self.locator.hosted()
    }

    /// Writes the calls of `node`, and completes once it has been given some input. Cancel safe.
    ///
    /// It fails if `node` needs a coordinator and no amount of dialing will bring one.
    pub(super) async fn serve(&mut self, node: &mut Node) -> Result<Option<NodeUpdate>, Cause> {
        poll_fn(|cx| match self.locator.poll_search(cx, node) {
            Poll::Pending => self.poll_connection(cx, node),
            searched => searched,
        })
        .await?;
        if std::mem::replace(&mut self.term, self.locator.term()) != self.term
            && let State::Connected(_) = std::mem::replace(&mut self.state, State::Idle)
        {
            self.report_loss("etcd does not confirm it", node);
        }
        Ok(self.news.take())
    }

    /// Why there is no connection, if there is none. The node's deadline must have passed.
    pub(super) async fn failure(&mut self) -> Option<Cause> {
        let last = match &mut self.state {
            State::Connected(_) => return None,
            State::Idle => self.failure.take(),
            State::Dialing(dial, _) => match timeout(GRACE, dial).await {
                Ok(Err(cause)) => Some(cause),
                Ok(Ok(_)) | Err(_) => self.failure.take(),
            },
        };
        self.locator.explain(last)
    }

    /// Writes the last calls of `node`.
    pub(super) async fn close(self, node: &mut Node) {
        match self.state {
            State::Connected(link) => link.close(|| Some(node.poll_transmit()?.to_request())).await,
            State::Dialing(dial, _) => drop(dial),
            State::Idle => {}
        }
        self.locator.close(node).await;
    }

    fn poll_connection(
        &mut self,
        cx: &mut Context<'_>,
        node: &mut Node,
    ) -> Poll<Result<(), Cause>> {
        match &mut self.state {
            State::Connected(link) => {
                let field =
                    ready!(link.poll_exchange(cx, || Some(node.poll_transmit()?.to_request())));
                if let Err(error) = field.and_then(|field| deliver(&field, node)) {
                    let (is_closed, cause) =
                        (is_close(&error), Cause::StoreLost { loss: link.loss(error) });
                    let mut farewell = (!is_closed).then(|| JobCall::HangUp.to_request());
                    _ = link.poll_send(cx, || farewell.take());
                    self.report_loss(&cause, node);
                    (self.state, self.failure) = (State::Idle, Some(cause));
                    self.locator.connection_lost(is_closed, node);
                } else if node.is_coordinator_in_node() && self.lacks_own_port() {
                    return Poll::Ready(Err(Cause::PortOfAnotherJob));
                }
            }
            State::Dialing(dial, deadline) if *deadline == node.deadline() => {
                let dialed = ready!(dial.poll_unpin(cx));
                self.state = State::Idle;
                match dialed {
                    Ok(link) => self.take_link(link, node),
                    Err(cause) if self.locator.dial_failed(&cause, node) || node.is_member() => {
                        self.failure = Some(cause);
                    }
                    Err(cause) => return Poll::Ready(Err(cause)),
                }
            }
            // The node is about to time out, and another try would only replace the report.
            State::Idle
                if self.failure.is_some() && node.deadline().is_some_and(|at| now() >= at) =>
            {
                return Poll::Pending;
            }
            State::Idle | State::Dialing(..) => {
                let Some(dial) = self.dial(node) else { return Poll::Pending };
                self.state = State::Dialing(dial, node.deadline());
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Whether its workers are to find their store at the coordinator's port, which it does not have.
    fn lacks_own_port(&self) -> bool {
        self.job.has_one_port
            && self.job.hosting == Some(Hosting::Always)
            && self.hosted().strong_count() == 0
    }

    fn take_link(&mut self, link: StoreLink, node: &mut Node) {
        if std::mem::take(&mut self.is_reported_lost) {
            tracing::info!("the coordinator is back, at {}", link.store);
        }
        if let Some(observer) = &self.job.on_coordinator {
            observer(self.locator.hosted());
        }
        self.news = self.job.has_workers.then(|| NodeUpdate::Connected {
            endpoint: link.store.clone(),
            hosted: self.locator.hosted(),
            socket: link.duplicate().ok(),
        });
        let (local, remote) = *self.addrs.insert(link.addrs);
        self.endpoint = Some(link.store.clone());
        // The address at which a host reaches itself says nothing of how others do.
        let address =
            if local.ip() == remote.ip() { Ipv4Addr::LOCALHOST.into() } else { remote.ip() };
        let (silence, patience) = (self.job.silence, self.locator.patience());
        self.state =
            State::Connected(Box::new(link.with_heartbeats(silence, patience.min(silence))));
        node.connected(address, now());
    }

    fn report_loss(&mut self, cause: impl std::fmt::Display, node: &Node) {
        let is_over = node.is_decided() || node.job_outcome().is_some();
        if !is_over && !std::mem::replace(&mut self.is_reported_lost, true) {
            tracing::warn!(%cause, "lost the coordinator; a running round goes on without it");
        }
    }

    fn dial(&mut self, node: &Node) -> Option<Dial> {
        let start = self.next_dial.max(Instant::now());
        let dial = self.locator.dial(node, start)?;
        self.next_dial = start + REDIAL_INTERVAL;
        // A sleep would wait for the timer's next tick.
        Some(if start > Instant::now() { sleep_until(start).then(|()| dial).boxed() } else { dial })
    }
}

fn deliver(field: &[u8], node: &mut Node) -> io::Result<()> {
    // An empty field answers a heartbeat.
    if !field.is_empty() {
        node.handle_input(decode::<JobNotice>(field)?, now())?;
    }
    Ok(())
}
