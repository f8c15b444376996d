use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use musterpoint_acceptor::Cidr;
use musterpoint_connector::{Connector, Endpoint, ToEndpoint};
use musterpoint_proto::group::message::MAX_CARD_LEN;
use musterpoint_proto::job::Settings;
use musterpoint_proto::job::message::{
    CommandDigest, Fingerprint, MAX_NODES, NodeCount, Policy, Terms,
};
use musterpoint_proto::wire::MAX_TEXT_LEN;
use musterpoint_store::internal::allowed_by_variable;
use musterpoint_store::{Server, ServerBuilder};
use tracing::Instrument;

use super::coordination::{Coordination, OwnCoordinator};
use super::driver::Driver;
use super::hosting::is_loopback;
use super::locator;
use super::task::Task;
use super::{Hosting, Job};
use crate::builder::this_process;
use crate::error::{Cause, Context, Step, Subject};
use crate::{Error, MIN_SILENCE, Roster, Security};

type Observer = dyn Fn(&Roster) + Send + Sync;
type CoordinatorObserver = dyn Fn(Weak<Server>) + Send + Sync;

/// How a process joins a [`Job`].
///
/// A job's nodes must agree on the node count, the restarts, the settle time and the silence timeout.
/// A newcomer that differs gets an error with both values.
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_rendezvous::Job;
///
/// # async fn run() -> std::io::Result<()> {
/// let job = Job::builder("training", 6..=8)
///     .max_restarts(10)
///     .timeout(Duration::from_secs(60))
///     .on_progress(|roster| eprintln!("{roster}"))
///     .join("leader:29400")?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct JobBuilder {
    pub(super) name: Arc<str>,
    pub(super) nodes: NodeCount,
    pub(super) rank: Option<usize>,
    pub(super) card: Bytes,
    pub(super) restarts: u32,
    pub(super) settle: Duration,
    pub(super) timeout: Duration,
    pub(super) silence: Duration,
    pub(super) grace: Duration,
    pub(super) connector: Connector,
    pub(super) security: Security,
    pub(super) allowed: Option<Vec<Cidr>>,
    pub(super) advertised: Option<String>,
    pub(super) hosting: Option<Hosting>,
    pub(super) on_coordinator: Option<Arc<CoordinatorObserver>>,
    pub(super) observer: Option<Arc<Observer>>,
    /// Whether this is a launcher.
    pub(super) has_workers: bool,
    pub(super) policy: Policy,
    pub(super) unnamed: Option<Fingerprint>,
    pub(super) command: Option<CommandDigest>,
    /// Whether no other node knows the job's name.
    pub(super) is_private: bool,
    /// Whether a coordinator that it hosts listens on every interface, even if it was given loopback.
    pub(super) hosts_everywhere: bool,
    /// Whether such a coordinator is each round's store too, if this node is the lead.
    pub(super) has_one_port: bool,
}

impl JobBuilder {
    pub(super) fn new(name: &str, nodes: RangeInclusive<usize>) -> Self {
        Self {
            name: name.into(),
            nodes: NodeCount { min: *nodes.start(), max: *nodes.end() },
            rank: None,
            card: Bytes::new(),
            restarts: u32::MAX,
            settle: Duration::from_secs(3),
            timeout: Duration::from_secs(600),
            silence: Duration::from_secs(10),
            grace: Duration::from_secs(30),
            connector: Connector::new(),
            security: Security::none(),
            allowed: None,
            advertised: None,
            hosting: None,
            on_coordinator: None,
            observer: None,
            has_workers: false,
            policy: Policy::default(),
            unnamed: None,
            command: None,
            is_private: false,
            hosts_everywhere: false,
            has_one_port: false,
        }
    }

    /// States this node's rank. If the job's size can vary, stated ranks give only the order.
    ///
    /// A node that states none is assigned one, and keeps it over rounds where the size allows.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Up to 64 KiB that every member of a round finds in its group's [cards](crate::Group::cards).
    pub fn card(self, card: impl AsRef<[u8]>) -> Self {
        Self { card: Bytes::copy_from_slice(card.as_ref()), ..self }
    }

    /// How many failed rounds are followed by another. Growth uses none. The default is no limit.
    pub fn max_restarts(self, restarts: u32) -> Self {
        Self { restarts, ..self }
    }

    /// How long nobody must have arrived before a round forms, or grows, with fewer than the most
    /// nodes. The default is 3 s.
    pub fn settle(self, settle: Duration) -> Self {
        Self { settle, ..self }
    }

    /// The deadline for each round to form, and then for each collective. The default is 600 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a node may be frozen or out of reach before it counts as lost. The default is 10 s,
    /// and the least is 100 ms. A pause of up to four fifths of this time is ridden out.
    pub fn silence_timeout(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// How long this node may need, after a round has ended, until it calls
    /// [`next_round`](Job::next_round). The others go on without it once this time and the silence
    /// timeout have passed. The default is 30 s.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// How to connect to the coordinator and to other nodes. If it has a timeout of its own, a node
    /// that waits for a round fails once the coordinator has been out of reach for that long.
    pub fn connector(self, connector: Connector) -> Self {
        Self { connector, ..self }
    }

    /// Whether to use mutual TLS, on every connection of the job. The default is plain text.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Admits only peers in these blocks, and those of earlier calls, to the stores that this node
    /// hosts. A round's store also admits this node's own address. The default is `MUSTERPOINT_ALLOW`,
    /// and without that the stores admit [only their owner](Server).
    pub fn allow(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.allowed.get_or_insert_default().extend(blocks);
        self
    }

    /// The name or address at which other nodes are told to find this one. The default is the
    /// address from which it reached the coordinator or etcd.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertised: Some(host.into()), ..self }
    }

    /// Whether this process may host the coordinator. The default is never to, except with etcd,
    /// where a node stands for election unless this is [`Hosting::Never`].
    pub fn hosting(self, hosting: Hosting) -> Self {
        Self { hosting: Some(hosting), ..self }
    }

    /// Calls `observer` with who has come, at most once a second and only when that has changed,
    /// while this node waits for a round.
    pub fn on_progress(self, observer: impl Fn(&Roster) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Begins to wait for the first round, at the Musterpoint store `coordinator`, which may start
    /// later.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is impossible. All other
    /// errors come from [`Job::next_round`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn join(self, coordinator: impl ToEndpoint) -> Result<Job, Error> {
        let endpoints = coordinator.to_endpoint_list().map_err(|error| error.to_string());
        self.or_allowed_by_variable()?.start(|job| {
            Ok(Coordination::remote(job, locator::Fixed::new(Arc::clone(job), endpoints?)))
        })
    }

    /// Like [`join`](Self::join), with a coordinator that the job's nodes elect through `etcd`. Any
    /// node may then be lost, and no round starts without etcd's quorum.
    ///
    /// # Errors
    ///
    /// As for [`join`](Self::join).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[cfg(feature = "etcd")]
    pub fn join_etcd(self, etcd: crate::Etcd) -> Result<Job, Error> {
        self.or_allowed_by_variable()?.start(|job| {
            Ok(Coordination::remote(job, locator::Elected::new(Arc::clone(job), etcd)))
        })
    }

    pub(super) fn run_alone(
        self,
        coordinator: OwnCoordinator,
        store: Endpoint,
    ) -> Result<Job, Error> {
        // On loopback, the cluster's list would only let other users in.
        let job = if is_loopback(&store) { self } else { self.or_allowed_by_variable()? };
        job.start(|_| Ok(Coordination::Alone(coordinator, store)))
    }

    fn or_allowed_by_variable(mut self) -> Result<Self, Error> {
        if self.allowed.is_none() {
            let invalid = |error| self.context().error(Cause::Invalid(format!("{error}")));
            self.allowed = allowed_by_variable().map_err(invalid)?;
        }
        Ok(self)
    }

    fn context(&self) -> Context {
        Context { subject: Subject::Job(Arc::clone(&self.name)), step: Step::Other }
    }

    fn start(
        self,
        coordinate: impl FnOnce(&Arc<Self>) -> Result<Coordination, String>,
    ) -> Result<Job, Error> {
        let context = self.context();
        let invalid = |message| context.error(Cause::Invalid(message));
        let (settings, job) = (self.validate().map_err(invalid)?, Arc::new(self));
        let coordination = coordinate(&job).map_err(invalid)?;
        let span = tracing::debug_span!("job", name = ?job.name);
        let run =
            |channels| Driver::new(job, settings, coordination, channels).run().instrument(span);
        Ok(Job { task: Task::spawn(context, run), given: 0 })
    }

    /// The settings that the coordinator and each round's store share, if this node hosts them.
    pub(super) fn store(&self) -> ServerBuilder {
        let store = ServerBuilder::default().security(self.security.clone());
        self.allowed.iter().cloned().fold(store, ServerBuilder::allow)
    }

    fn validate(&self) -> Result<Settings, String> {
        let Self { nodes, rank, settle, timeout, silence, .. } = *self;
        let NodeCount { min, max } = nodes;
        if min == 0 || min > max || max > MAX_NODES {
            return Err(format!(
                "the node count is {nodes}, and must be from 1 to {MAX_NODES}, the least first"
            ));
        }
        if let Some(rank) = rank.filter(|&rank| min == max && rank >= max) {
            return Err(format!("there is no node rank {rank} among {max}; ranks start at 0"));
        }
        if self.name.len() > MAX_TEXT_LEN {
            return Err(format!("the name is over {MAX_TEXT_LEN} bytes"));
        }
        if let len @ (1..) = self.card.len().saturating_sub(MAX_CARD_LEN) {
            return Err(format!("the card is {len} bytes over the limit of {MAX_CARD_LEN}"));
        }
        if silence < MIN_SILENCE {
            return Err(format!("the silence timeout is {silence:?}, under {MIN_SILENCE:?}"));
        }
        if let Some(host) = &self.advertised {
            Endpoint::new(host, 0).map_err(|error| format!("cannot advertise that: {error}"))?;
        }
        Ok(Settings {
            job: self.name.to_string(),
            terms: Terms {
                nodes,
                max_restarts: self.restarts,
                settle,
                silence,
                policy: self.policy.clone(),
                has_workers: self.has_workers,
                unnamed: self.unnamed.clone(),
            },
            grace: self.grace,
            timeout,
            id: getrandom::u64().map_err(|error| format!("no random numbers: {error}"))?,
            process: this_process(),
            rank,
            command: self.command,
            reports_progress: self.observer.is_some() || self.has_workers,
        })
    }
}

impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, nodes, rank, timeout, .. } = self;
        f.debug_struct("JobBuilder")
            .field("name", name)
            .field("nodes", nodes)
            .field("rank", rank)
            .field("timeout", timeout)
            .finish_non_exhaustive()
    }
}
