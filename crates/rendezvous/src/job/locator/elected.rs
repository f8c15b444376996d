//! A coordinator that one of the nodes hosts. This drives an [`Election`] with etcd and tokio's clock.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use musterpoint_acceptor::Acceptor;
use musterpoint_connector::{Endpoint, Retry};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::job::election::{Request, Revision, View};
use musterpoint_proto::job::message::Standing;
use musterpoint_proto::job::{Election, Node, NodeAction};
use musterpoint_store::Server;
use musterpoint_store::link::StoreLink;
use musterpoint_util::{Timer, timeout};
use tokio::time::{Instant, sleep};

use super::{Dial, Locator};
use crate::Etcd;
use crate::error::Cause;
use crate::etcd::{Cluster, Failure, Keys};
use crate::host::LINGER;
use crate::job::{Hosting, JobBuilder, hosting};
use crate::now;

/// How long a node that has ended tries to leave etcd in order. The leases do the rest.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a coordinator that has resigned stays up, so that it can write that to its nodes.
const RESIGN_TIME: Duration = Duration::from_millis(50);

type Answer = Result<View, Failure>;

pub(in crate::job) struct Elected {
    access: Arc<Access>,
    election: Election,
    /// The request that is on its way. It has the candidacy meanwhile.
    request: Fuse<BoxFuture<'static, (Option<Candidacy>, Answer)>>,
    candidacy: Option<Candidacy>,
    /// The coordinator and the address in its key, while this node is elected.
    hosted: Option<(Arc<Server>, String)>,
    timer: Timer,
    /// Why etcd's last answer is missing.
    failure: Option<Failure>,
    has_answered: bool,
    has_leader: bool,
}

struct Access {
    job: Arc<JobBuilder>,
    cluster: Cluster,
    keys: Keys,
}

/// A port that listens before its address is put in etcd, so that nobody is refused there.
struct Candidacy {
    acceptor: Acceptor,
    address: String,
}

impl Access {
    async fn execute(&self, request: &Request, own: Option<&str>, limit: Duration) -> Answer {
        self.cluster.ask(limit, |client| self.keys.execute(client, request, own)).await
    }

    async fn stand(&self, limit: Duration) -> Result<Candidacy, Failure> {
        let listening =
            hosting::listen_as_candidate(&self.job, &self.cluster.etcd.endpoints, limit);
        let (acceptor, address) = listening.await.map_err(|error| {
            Failure::new(format!("this node cannot stand for election: {error}"))
        })?;
        Ok(Candidacy { acceptor, address: address.to_string() })
    }
}

impl Elected {
    pub(in crate::job) fn new(job: Arc<JobBuilder>, etcd: Etcd) -> Self {
        Self {
            election: Election::new(job.hosting != Some(Hosting::Never), job.silence, now()),
            access: Arc::new(Access {
                keys: etcd.keys_of(&job.name),
                cluster: Cluster::new(etcd),
                job,
            }),
            request: Fuse::terminated(),
            candidacy: None,
            hosted: None,
            timer: Timer::default(),
            failure: None,
            has_answered: false,
            has_leader: false,
        }
    }

    fn send(&mut self, request: Request) {
        let (access, limit) = (Arc::clone(&self.access), self.election.ttl());
        let (mut candidacy, hosted_at) =
            (self.candidacy.take(), self.hosted.as_ref().map(|(_, at)| at.clone()));
        let sending = async move {
            if matches!(request, Request::Claim(_)) && candidacy.is_none() {
                match access.stand(limit).await {
                    Ok(new) => candidacy = Some(new),
                    Err(failure) => return (None, Err(failure)),
                }
            }
            let own = hosted_at.or(candidacy.as_ref().map(|own| own.address.clone()));
            let answer = access.execute(&request, own.as_deref(), limit).await;
            (candidacy, answer)
        };
        self.request = sending.boxed().fuse();
    }

    fn take_view(&mut self, view: &View, node: &mut Node) {
        if self.failure.take().is_some() {
            tracing::info!("etcd answers");
        }
        (self.has_answered, self.has_leader) = (true, view.leader.is_some());
        let is_alone =
            self.hosted.as_ref().is_some_and(|(server, _)| server.totals().job_nodes <= 1);
        self.election.handle_response(view, is_alone, node, now());
        self.candidacy.take_if(|_| view.leader.as_ref().is_some_and(|leader| !leader.is_own));
    }

    fn take_failure(&mut self, failure: Failure, node: &Node) -> Result<(), Cause> {
        // Later, it may only be a token that has expired.
        if (failure.is_denied && !self.has_answered) || (failure.is_forbidden && node.is_newcomer())
        {
            return Err(Cause::Etcd(failure.text));
        }
        if self.failure.is_none() && !failure.is_denied {
            tracing::warn!(
                "{}; no round starts without it, and a running one goes on",
                failure.text
            );
        }
        self.failure = Some(failure);
        self.election.handle_failure(now());
        Ok(())
    }

    /// Runs a coordinator for exactly as long as this node is the leader.
    fn follow_leadership(&mut self) {
        if !self.election.leader().is_some_and(|leader| leader.is_own) {
            if let Some((server, _)) = self.hosted.take() {
                tracing::debug!("no longer hosting the coordinator");
                server.resign();
                tokio::spawn(sleep(RESIGN_TIME).map(|()| drop(server)));
            }
        } else if let Some(Candidacy { acceptor, address }) = self.candidacy.take() {
            tracing::info!("elected to host the coordinator, at {address}");
            self.hosted = Some((Arc::new(self.access.job.store().listen(acceptor)), address));
        }
    }
}

impl Locator for Elected {
    fn next_action(&mut self, node: &mut Node) -> Option<NodeAction> {
        self.election.poll_output(node, now())
    }

    fn poll_search(&mut self, cx: &mut Context<'_>, node: &mut Node) -> Poll<Result<(), Cause>> {
        if let Some(request) = self.election.poll_request(node, now()) {
            self.send(request);
        }
        if let Poll::Ready((candidacy, answer)) = self.request.poll_unpin(cx) {
            self.candidacy = candidacy;
            match answer {
                Ok(view) => self.take_view(&view, node),
                Err(failure) => self.take_failure(failure, node)?,
            }
        } else {
            ready!(self.timer.poll_at(cx, self.election.next_timeout(node)));
            self.election.handle_timeout(node, now());
        }
        self.follow_leadership();
        Poll::Ready(Ok(()))
    }

    fn term(&self) -> Option<Revision> {
        self.election.leader().map(|leader| leader.term)
    }

    fn dial(&self, _: &Node, _: Instant) -> Option<Dial> {
        let (job, hosted) = (Arc::clone(&self.access.job), self.hosted());
        let endpoint: Endpoint = match hosted.upgrade() {
            Some(own) => own.local_addr().into(),
            None => self.election.leader()?.address.parse().ok()?,
        };
        let dial = async move {
            // After a failure, etcd says where to try next.
            let connector = job.connector.clone().retry(Retry::never()).within(job.silence);
            let admit =
                |from| hosted.upgrade().into_iter().for_each(|own| own.allow_connection(from));
            let link =
                StoreLink::open(connector, &job.security, endpoint.into(), Role::Observer, admit);
            Ok(link.await?)
        };
        Some(dial.boxed())
    }

    /// By then another may be elected, which must outwait this one's extensions before the next round.
    fn patience(&self) -> Duration {
        self.election.ttl()
    }

    fn hosted(&self) -> Weak<Server> {
        self.hosted.as_ref().map(|(server, _)| Arc::downgrade(server)).unwrap_or_default()
    }

    fn connection_lost(&mut self, is_closed: bool, node: &mut Node) {
        self.election.connection_lost(is_closed, node, now());
        self.follow_leadership();
    }

    fn dial_failed(&mut self, cause: &Cause, node: &mut Node) -> bool {
        self.election.dial_failed(cause.is_refusal(), node, now());
        self.follow_leadership();
        !cause.is_denial()
    }

    fn explain(&self, last: Option<Cause>) -> Option<Cause> {
        Some(Cause::Etcd(match (&self.failure, last) {
            (Some(failure), _) => failure.text.clone(),
            _ if !self.has_answered => format!("{} has not answered", self.access.cluster.etcd),
            (None, Some(cause)) if self.has_leader => {
                format!("etcd names one that is out of reach: {cause}")
            }
            (None, None) if self.has_leader => "etcd names one that has not answered".into(),
            (None, _) => "no node that may host it has reached etcd".into(),
        }))
    }

    fn close<'a>(self: Box<Self>, node: &'a Node) -> BoxFuture<'a, ()> {
        let Self { access, election, hosted, candidacy, .. } = *self;
        let (server, own) = hosted.unzip();
        let own = own.or(candidacy.map(|candidacy| candidacy.address));
        let cleanup = async move {
            let mut next =
                (own.is_some() || *node.standing() != Standing::New).then_some(Request::Read);
            while let Some(request) = next {
                let view = access.execute(&request, own.as_deref(), CLEANUP_TIMEOUT).await;
                next = view.ok().and_then(|view| election.cleanup(&view, node));
            }
        };
        // The others look to etcd once this coordinator is gone, so that has to be in order first.
        async move {
            _ = timeout(CLEANUP_TIMEOUT, cleanup).await;
            hosting::wait_for_clients(server.filter(|_| node.job_outcome().is_some()), LINGER)
                .await;
        }
        .boxed()
    }
}
