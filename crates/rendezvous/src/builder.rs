use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_connector::{Connector, Endpoint, EndpointList, ToEndpoint};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::group::message::{Attendance, Failure, Join, MAX_CARD_LEN, MAX_GROUP_SIZE};
use musterpoint_proto::wire::{MAX_TEXT_LEN, Process};
use musterpoint_socket::{EndpointError, host_name};
use musterpoint_store::ServerBuilder;
use musterpoint_store::link::StoreLink;
use musterpoint_util::deadline_in;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::error::{Cause, Context, Step, Subject};
use crate::host::{Host, LINGER};
use crate::session::{Observer, Session};
use crate::{Error, Group, Security};

/// How a process joins a [`Group`].
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_rendezvous::Group;
///
/// # async fn run(rank: usize) -> std::io::Result<()> {
/// let builder = Group::builder("training", 80).rank(rank).timeout(Duration::from_secs(60));
/// let group = match rank {
///     0 => builder.host("*:29500").await?,
///     _ => builder.join("leader:29500").await?,
/// };
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct GroupBuilder {
    name: Arc<str>,
    /// What its errors call the group, if not by its name.
    pub(crate) subject: Option<Subject>,
    pub(crate) size: usize,
    rank: Option<usize>,
    card: Bytes,
    pub(crate) timeout: Duration,
    silence: Duration,
    pub(crate) connector: Connector,
    pub(crate) security: Security,
    pub(crate) listen_on: Option<Endpoint>,
    pub(crate) advertised: Option<Endpoint>,
    pub(crate) observer: Option<Arc<Observer>>,
}

impl GroupBuilder {
    pub(crate) fn new(name: &str, size: usize) -> Self {
        Self {
            name: name.into(),
            subject: None,
            size,
            rank: None,
            card: Bytes::new(),
            timeout: Duration::from_secs(300),
            silence: Group::SILENCE,
            connector: Connector::new(),
            security: Security::none(),
            listen_on: None,
            advertised: None,
            observer: None,
        }
    }

    /// States this member's rank. Members that state none get the free ones in order of arrival.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Up to 64 KiB that every member receives when the group forms.
    pub fn card(self, card: impl AsRef<[u8]>) -> Self {
        Self { card: Bytes::copy_from_slice(card.as_ref()), ..self }
    }

    /// The deadline for joining, and then for each collective and link. The default is 300 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How soon the others learn that this member's host has fallen silent. The default is 30 s,
    /// and less than 6 s counts as 6 s.
    ///
    /// One lost packet, or an outage shorter than an eighth of this time, is ridden out. The kernel
    /// answers for the process, so one that is busy, or even stopped, is never taken for dead.
    pub fn silence_timeout(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// How to connect to the store and to other members. If it has a timeout of its own, that
    /// bounds each connect, and the time for joining starts once the store has answered.
    pub fn connector(self, connector: Connector) -> Self {
        Self { connector, ..self }
    }

    /// Whether to use mutual TLS, with the store and on every link. The default is plain text.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Where to listen for other members. The default is a free port on the address from which
    /// this member reached the store.
    pub fn listen_on(self, endpoint: Endpoint) -> Self {
        Self { listen_on: Some(endpoint), ..self }
    }

    /// Where other members are told to find this one. Port 0 stands for the port that was bound.
    pub fn advertise(self, endpoint: Endpoint) -> Self {
        Self { advertised: Some(endpoint), ..self }
    }

    /// Calls `observer` about five times a second while the join or a collective is waiting.
    pub fn on_progress(self, observer: impl Fn(&Attendance) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Joins through the Musterpoint store at `store`, which may start later, and waits until the
    /// group has formed.
    ///
    /// `store` may be a list. Members meet only at the same store, so only one entry should be up,
    /// or all should lead to the same server.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) names the missing ranks. A taken rank, another size
    /// or a group that has formed already is reported at once.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future frees the rank. If the group had just formed, it fails.
    pub async fn join(self, store: impl ToEndpoint) -> Result<Group, Error> {
        let deadline = deadline_in(self.timeout);
        let store = self.validate(store.to_endpoint_list());
        self.enter(store.map_err(|cause| self.context(Step::Join).error(cause))?, None, deadline)
            .await
    }

    /// Like [`join`](Self::join), and first starts the store at `endpoint` inside this process.
    ///
    /// The store stays for the others until they have gone too, so end with [`Group::leave`].
    /// Dropping the group instead never blocks. If the process then exits, that waits until up to a
    /// second after the drop, to let their last results out.
    ///
    /// If this process still hosts a store at `endpoint`, that one is used, with its settings.
    ///
    /// # Errors
    ///
    /// As for [`join`](Self::join), or [`Link`](crate::ErrorKind::Link) if `endpoint` cannot be bound.
    ///
    /// # Cancel safety
    ///
    /// As for [`join`](Self::join). The store lingers as it does after a dropped group.
    pub async fn host(self, endpoint: impl ToEndpoint) -> Result<Group, Error> {
        self.host_with(endpoint, ServerBuilder::default()).await
    }

    /// Like [`host`](Self::host), with settings for the store, such as an allow-list.
    ///
    /// This member is admitted whatever that list says. Other processes on its host are not.
    ///
    /// # Errors
    ///
    /// As for [`host`](Self::host).
    ///
    /// # Cancel safety
    ///
    /// As for [`host`](Self::host).
    pub async fn host_with(
        self,
        endpoint: impl ToEndpoint,
        store: ServerBuilder,
    ) -> Result<Group, Error> {
        let (deadline, context) = (deadline_in(self.timeout), self.context(Step::Join));
        let endpoint = self
            .validate(endpoint.to_endpoint_list().and_then(Endpoint::try_from))
            .map_err(|cause| context.error(cause))?;
        let store =
            if self.security.is_tls() { store.security(self.security.clone()) } else { store };
        let host = Host::start(endpoint, store)
            .await
            .map_err(|error| context.error(Cause::Listen(error.into())))?;
        match self.enter(Endpoint::from(host.addr()).into(), Some(&host), deadline).await {
            Ok(group) => Ok(group.hosting(host)),
            Err(error) => {
                host.release(deadline_in(LINGER)).await;
                Err(error)
            }
        }
    }

    pub(crate) fn context(&self, step: Step) -> Context {
        let by_name = || Subject::Group(Arc::clone(&self.name), (self.rank, self.size));
        Context { subject: self.subject.clone().unwrap_or_else(by_name), step }
    }

    fn validate<T>(&self, store: Result<T, EndpointError>) -> Result<T, Cause> {
        let Self { size, .. } = *self;
        Err(Cause::Invalid(match self.rank {
            _ if !(1..=MAX_GROUP_SIZE).contains(&size) => {
                format!("the size is {size}, and must be from 1 to {MAX_GROUP_SIZE}")
            }
            Some(rank) if rank >= size => return Err(no_such_rank(rank, size)),
            _ if self.name.len() > MAX_TEXT_LEN => format!("the name is over {MAX_TEXT_LEN} bytes"),
            _ if self.card.len() > MAX_CARD_LEN => {
                format!("the card has {} bytes, over the limit of {MAX_CARD_LEN}", self.card.len())
            }
            _ => return store.map_err(|error| Cause::Invalid(error.to_string())),
        }))
    }

    async fn enter(
        &self,
        store: EndpointList,
        host: Option<&Host>,
        deadline: Instant,
    ) -> Result<Group, Error> {
        let stated = self.connector.stated_timeout();
        let connector = self.connector.clone().timeout(stated.unwrap_or(self.timeout));
        let admit = |connection| host.into_iter().for_each(|host| host.admit(connection));
        let role = Role::Client { pid: std::process::id() };
        let link =
            StoreLink::open(connector, &self.security, store, role, admit).instrument(self.span());
        let link = link.await.map_err(|error| self.context(Step::Join).error(error))?;
        let deadline = stated.map_or(deadline, |_| deadline_in(self.timeout));
        self.join_over(link, host.is_some(), deadline).await
    }

    /// Joins over a connection that is open.
    pub(crate) async fn join_over(
        &self,
        link: StoreLink,
        hosts_store: bool,
        deadline: Instant,
    ) -> Result<Group, Error> {
        let join = Join {
            group: &self.name,
            size: self.size,
            rank: self.rank,
            card: &self.card,
            process: this_process(),
            hosts_store,
            silence: self.silence,
            window: link.window(),
        };
        let (context, span, addrs) = (self.context(Step::Join), self.span(), link.addrs);
        let (observer, failed) = (self.observer.as_deref(), |cause| context.error(cause));
        let labels = (context.clone(), span.clone());
        let session =
            Session::join(link, join, observer.is_some(), labels, deadline).map_err(failed)?;
        match session.result(observer, std::future::pending()).instrument(span.clone()).await {
            Ok(cards) => Group::new(self.clone(), session, addrs, cards, span).map_err(failed),
            // This member's own card has passed its checks, so the fault is not in its input.
            Err(error) if matches!(error.cause(), Cause::Group(Failure::TooMuchData)) => {
                Err(failed(Cause::StoreFull))
            }
            Err(error) => Err(error),
        }
    }

    fn span(&self) -> Span {
        tracing::debug_span!("group", name = ?self.name, size = self.size, rank = self.rank)
    }
}

pub(crate) fn this_process() -> Process {
    Process { host: host_name(), pid: std::process::id() }
}

pub(crate) fn no_such_rank(rank: usize, size: usize) -> Cause {
    Cause::Invalid(format!("there is no rank {rank} in a group of {size}; ranks start at 0"))
}

impl fmt::Debug for GroupBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, size, rank, timeout, .. } = self;
        f.debug_struct("GroupBuilder")
            .field("name", name)
            .field("size", size)
            .field("rank", rank)
            .field("timeout", timeout)
            .finish_non_exhaustive()
    }
}
