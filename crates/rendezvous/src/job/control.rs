//! Stops, restarts and drains a job from outside.

#[cfg(feature = "etcd")]
mod elected;

use std::fmt;
use std::future::poll_fn;
use std::time::Duration;

use musterpoint_connector::{Connector, EndpointList, ToEndpoint};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::job::REDIAL_TIME;
use musterpoint_proto::job::message::{
    self, Answer, JobCall, JobNotice, Objection, Operator, Order, Steer,
};
use musterpoint_proto::wire::{MAX_TEXT_LEN, decode};
use musterpoint_socket::host_name;
use musterpoint_store::link::StoreLink;
use musterpoint_util::{deadline_in, timeout_at};

use super::identity::user;
use crate::error::{Cause, Context, Step, Subject};
use crate::{Error, Security};

/// A coordinator that does not answer within this time is taken to be gone.
const SILENCE: Duration = Duration::from_secs(5);
/// How long to look for the next one. That outlasts a try at the last one's address, and an election.
const TAKEOVER_TIME: Duration = Duration::from_secs(12);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const MAX_ANSWER_LEN: usize = 64 << 10;

/// Steers a [`Job`](super::Job), or a job of launchers, from any process that its coordinator admits.
///
/// Each call waits for its effect, and may be repeated. None uses one of the job's restarts.
///
/// ```no_run
/// use musterpoint_rendezvous::JobControl;
///
/// # async fn run() -> std::io::Result<()> {
/// let job = JobControl::new("leader:29400")?.job("training");
/// println!("{}", job.drain("gpu-17").await?);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// - [`NotFound`](crate::ErrorKind::NotFound) if no job or host has that name, with those that there are.
/// - [`Declined`](crate::ErrorKind::Declined) if the job has ended, or cannot do without the host.
/// - [`TimedOut`](crate::ErrorKind::TimedOut) if there is no coordinator, if that has lost touch
///   with the job, or if there is no effect in time.
///
/// # Cancel safety
///
/// An order that has reached the coordinator stands, after a timeout too.
#[derive(Debug, Clone)]
#[must_use]
pub struct JobControl {
    place: Place,
    job: Option<String>,
    timeout: Duration,
    connector: Connector,
    security: Security,
}

#[derive(Debug, Clone)]
enum Place {
    Fixed(EndpointList),
    #[cfg(feature = "etcd")]
    Elected(Box<crate::Etcd>),
}

/// What a call of [`JobControl`] has done, in words.
///
/// ```text
/// job "training": gpu-17 is drained; round 4 runs on 8 nodes without it
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Effect(String, message::Effect);

impl JobControl {
    /// For a job whose coordinator is the Musterpoint store at `coordinator`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if that is no endpoint.
    pub fn new(coordinator: impl ToEndpoint) -> Result<Self, Error> {
        let invalid = |error| Context::default().error(Cause::Invalid(format!("{error}")));
        Ok(Self::at(Place::Fixed(coordinator.to_endpoint_list().map_err(invalid)?)))
    }

    /// For a job whose nodes elect their coordinator through `etcd`.
    #[cfg(feature = "etcd")]
    pub fn with_etcd(etcd: crate::Etcd) -> Self {
        Self::at(Place::Elected(Box::new(etcd)))
    }

    /// The job's name. Without it, there must be only one job.
    pub fn job(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// How long a call waits for its effect. The default is 120 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How to connect to the coordinator. Unless it has a timeout of its own, that may take 5 s.
    pub fn connector(self, connector: Connector) -> Self {
        Self { connector, ..self }
    }

    /// Whether to use mutual TLS. The default is plain text.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Ends the job. Its workers get their grace, and every node gets an error of the kind
    /// [`Stopped`](crate::ErrorKind::Stopped), which says by whom. A job that has ended is no error.
    pub async fn stop(&self) -> Result<Effect, Error> {
        self.give(Order::Stop).await
    }

    /// Ends the round that is running, or a pause, and waits until the next has begun.
    pub async fn restart(&self) -> Result<Effect, Error> {
        self.give(Order::Restart(None)).await
    }

    /// Takes every node on `host` out of the job, and keeps out those that start there later. It
    /// waits until a round runs without them.
    pub async fn drain(&self, host: &str) -> Result<Effect, Error> {
        self.give(Order::Drain { host: host.into(), is_forced: false }).await
    }

    /// Like [`drain`](Self::drain), even if the job then has too few nodes, and waits for more.
    pub async fn force_drain(&self, host: &str) -> Result<Effect, Error> {
        self.give(Order::Drain { host: host.into(), is_forced: true }).await
    }

    /// Lets the nodes on `host` have a rank again, if they are drained or excluded.
    pub async fn undrain(&self, host: &str) -> Result<Effect, Error> {
        self.give(Order::Undrain(host.into())).await
    }

    fn at(place: Place) -> Self {
        let (connector, security) = (Connector::new(), Security::none());
        Self { place, job: None, timeout: Duration::from_secs(120), connector, security }
    }

    async fn give(&self, order: Order) -> Result<Effect, Error> {
        let mut steer = Steer {
            job: self.job.clone(),
            by: Operator::new(&format!("{}@{}", user(), host_name())),
            order,
        };
        let trying = timeout_at(deadline_in(self.timeout), self.keep_trying(&mut steer));
        let result = match trying.await.unwrap_or(Err(Cause::NoEffect(self.timeout))) {
            // It is etcd that says so, since the coordinator has ended with the job.
            Err(Cause::Objection(Objection::Ended(outcome))) if steer.order == Order::Stop => {
                let job = steer.job.clone().unwrap_or_default();
                Ok(Effect(job, message::Effect::HadEnded(outcome)))
            }
            result => result,
        };
        let subject = steer.job.map_or(Subject::None, |name| Subject::Job(name.into()));
        result.map_err(|cause| Context { subject, step: Step::Other }.error(cause))
    }

    /// Repeats the order when another coordinator takes over, since that knows nothing of it.
    async fn keep_trying(&self, steer: &mut Steer) -> Result<Effect, Cause> {
        if !JobCall::Steer(Box::new(steer.clone())).is_valid() {
            return Err(Cause::Invalid(format!("a name is over {MAX_TEXT_LEN} bytes")));
        }
        let is_elected = !matches!(self.place, Place::Fixed(_));
        let (mut lost_at, mut unknown_since, mut is_taken) = (crate::now(), None, false);
        loop {
            let cause = match self.try_once(steer, &mut is_taken).await {
                Ok(effect) => return Ok(effect),
                Err(cause) => cause,
            };
            let now = crate::now();
            let mut is_recent = || now < *unknown_since.get_or_insert(now) + REDIAL_TIME;
            let may_pass = match &cause {
                Cause::StoreLost { .. } => {
                    lost_at = now;
                    true
                }
                Cause::Open(_) => is_taken || is_elected,
                Cause::NobodyElected => true,
                // A new coordinator knows the job and its hosts only once their nodes are back.
                Cause::Objection(Objection::NoSuchJob(_) | Objection::NoSuchHost(_)) => {
                    (is_taken || is_elected) && is_recent()
                }
                // Between two coordinators, etcd may have only the end of an earlier run.
                Cause::Objection(Objection::Ended(_)) => is_elected && !is_taken && is_recent(),
                Cause::Objection(_) => false,
                _ => is_taken,
            };
            if !may_pass || now >= lost_at + TAKEOVER_TIME {
                return Err(cause);
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    async fn try_once(&self, steer: &mut Steer, is_taken: &mut bool) -> Result<Effect, Cause> {
        let limit = self.connector.stated_timeout().unwrap_or(SILENCE.min(self.timeout / 2));
        let (connector, coordinator) =
            (self.connector.clone().timeout(limit), self.find(steer, limit).await?);
        let link =
            StoreLink::open(connector, &self.security, coordinator, Role::Observer, |_| {}).await?;
        let mut link = link.max_field_len(MAX_ANSWER_LEN).with_heartbeats(SILENCE, SILENCE);
        let mut request = Some(JobCall::Steer(Box::new(steer.clone())).to_request());
        loop {
            let field = poll_fn(|cx| link.poll_exchange(cx, || request.take())).await;
            let field = field.map_err(|error| Cause::StoreLost { loss: link.loss(error) })?;
            match decode(&field) {
                // It answers a heartbeat.
                _ if field.is_empty() => {}
                Ok(JobNotice::Answer(Answer::Taken(taken))) => (*steer, *is_taken) = (*taken, true),
                Ok(JobNotice::Answer(Answer::Done(job, effect))) => return Ok(Effect(job, effect)),
                Ok(JobNotice::Answer(Answer::Declined(objection))) => {
                    return Err(Cause::Objection(objection));
                }
                _ => return Err(Cause::OutOfTurn),
            }
        }
    }

    #[cfg_attr(not(feature = "etcd"), expect(unused_variables))]
    async fn find(&self, steer: &mut Steer, limit: Duration) -> Result<EndpointList, Cause> {
        match &self.place {
            Place::Fixed(endpoints) => Ok(endpoints.clone()),
            #[cfg(feature = "etcd")]
            Place::Elected(etcd) => elected::find(etcd, &mut steer.job, limit).await,
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {:?}: {}", self.0, self.1)
    }
}
