//! A node's part in one round: it joins the group on the lead's store, and watches it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_connector::{Endpoint, Retry};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::job::message::{self as job, Ending, Reach};
use musterpoint_proto::wire::Departure;
use musterpoint_store::Server;
use musterpoint_store::link::{OpenError, StoreLink};
use musterpoint_util::deadline_in;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::ending::{self, own_departure, shortened};
use super::{JobBuilder, Round, RoundEnd};
use crate::error::{Cause, Subject};
use crate::{Group, GroupBuilder, Watcher, peers};

/// Keeps a job whose rounds cannot form from spinning.
const PAUSE_AFTER_FAILED_JOIN: Duration = Duration::from_millis(100);
/// The kernel may give up at a third of its limit, and must not do so before the heartbeats.
const KERNEL_SILENCE_FACTOR: u32 = 3;

/// What the job's task keeps of a round that has formed.
pub(super) struct Participation {
    rank: usize,
    watcher: Watcher,
    endings: mpsc::UnboundedSender<Ending>,
    end: Arc<SetOnce<RoundEnd>>,
    /// Holds the group once the caller is done with it.
    _kept: oneshot::Receiver<Group>,
}

impl Participation {
    /// Joins `round`, whose store is `hosted` here if this node is its lead.
    pub(super) async fn join(
        job: Arc<JobBuilder>,
        (round, rank): (job::Round, usize),
        hosted: Option<Arc<Server>>,
        coordinator: SocketAddr,
    ) -> Result<(Self, Round), Ending> {
        let (endings, to_send) = mpsc::unbounded_channel();
        let joining = async {
            let (deadline, store) = (deadline_in(job.silence), store_of(&round, coordinator)?);
            let nearest = hosted.as_ref().map_or(store.clone(), |own| own.local_addr().into());
            let link = reach(&job, nearest, hosted.as_deref()).await?.with_heartbeats(job.silence);
            let settings = group_settings(&job, &round, rank);
            Ok((settings.join_over(link, hosted.is_some(), Some(to_send), deadline).await?, store))
        };
        let (group, store): (Group, _) = match joining.await {
            Ok(joined) => joined,
            Err(cause) => {
                tokio::time::sleep(PAUSE_AFTER_FAILED_JOIN).await;
                return Err(match cause {
                    Cause::Open(OpenError::Connect(_)) => {
                        Ending::Unreachable(shortened(one_line(&cause)))
                    }
                    _ => Ending::NotFormed(shortened(cause)),
                });
            }
        };
        let ((keeper, _kept), end) = (oneshot::channel(), Arc::new(SetOnce::new()));
        let watcher = group.watcher();
        let own = Self { rank, watcher, endings: endings.clone(), end: Arc::clone(&end), _kept };
        let group = Some((group, keeper));
        Ok((own, Round { round, rank, store, hosted_store: hosted, group, endings, end }))
    }

    /// Waits until the round has ended. Cancel safe.
    pub(super) async fn ended(&self) -> Ending {
        match self.watcher.failed().await {
            Some(error) => ending::of_failed_group(&error, self.rank),
            None => self.departure(Departure::Disconnected),
        }
    }

    /// Asks the lead's store to end the round.
    pub(super) fn propose(&self, ending: Ending) {
        _ = self.endings.send(ending);
    }

    pub(super) fn departure(&self, how: Departure) -> Ending {
        own_departure(self.rank, how)
    }

    /// Tells the caller how the round has ended.
    pub(super) fn publish(self, ending: Ending) {
        tracing::debug!(%ending, "the round has ended");
        _ = self.end.set(RoundEnd(ending));
    }
}

impl Drop for Participation {
    /// The job's task has panicked, unless an ending is published already.
    fn drop(&mut self) {
        if !self.end.initialized() {
            _ = self.end.set(RoundEnd(self.departure(Departure::Disconnected)));
        }
    }
}

/// Whether the store of `round` admits this node.
pub(super) async fn probe(job: &JobBuilder, round: &job::Round, coordinator: SocketAddr) -> Reach {
    match async { reach(job, store_of(round, coordinator)?, None).await }.await {
        Ok(_) => Reach::Admitted,
        Err(cause) if cause.is_refusal() => Reach::Refused,
        Err(_) => Reach::Failed,
    }
}

/// The lead was listening before anyone was told of it, so there is nothing to retry.
async fn reach(
    job: &JobBuilder,
    store: Endpoint,
    own: Option<&Server>,
) -> Result<StoreLink, Cause> {
    let connector = job.connector.clone().retry(Retry::never()).timeout(job.silence);
    let admit = |connection| own.into_iter().for_each(|own| own.allow_connection(connection));
    // It gives no process id, so that the store does not take it for a worker.
    Ok(StoreLink::open(connector, &job.security, store.into(), Role::Observer, admit).await?)
}

/// The lead's address, with this host's own zone if it is link-local.
fn store_of(round: &job::Round, coordinator: SocketAddr) -> Result<Endpoint, Cause> {
    let store: Endpoint = round.address.parse().map_err(|_| Cause::OutOfTurn)?;
    let zoned = store.socket_addr().and_then(|addr| peers::to_dial(addr, coordinator).pop());
    Ok(zoned.map_or(store, Endpoint::from))
}

fn group_settings(job: &JobBuilder, round: &job::Round, rank: usize) -> GroupBuilder {
    // The name keeps out a member of another round whose store had the same port.
    let name = format!("round {} of run {:016x}", round.id.number, round.id.run);
    let mut group = Group::builder(name, round.size)
        .rank(rank)
        .card(&job.card)
        .timeout(job.timeout)
        .silence_timeout(job.silence.saturating_mul(KERNEL_SILENCE_FACTOR).max(Group::SILENCE))
        .connector(job.connector.clone())
        .security(job.security.clone());
    group.subject = Subject::Round(Arc::clone(&job.name), round.id.number);
    if let Some((advertised, listen_on)) = super::hosting::advertised(job) {
        group = group.advertise(advertised).listen_on(listen_on);
    }
    group
}

/// The connector gives each address a line.
fn one_line(cause: &Cause) -> String {
    cause.to_string().replace("\n  ", "; ")
}
