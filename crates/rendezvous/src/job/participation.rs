//! A node's part in one round: it joins the group on the lead's store, and watches it.

use std::sync::Arc;
use std::time::Duration;

use musterpoint_connector::{Endpoint, Retry};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::group::message::Failure;
use musterpoint_proto::job::message::{Ending, Obstacle, Reach, RoundInfo};
use musterpoint_proto::job::{Node, RoundBreak};
use musterpoint_proto::wire::Departure;
use musterpoint_store::Server;
use musterpoint_store::link::{OpenError, StoreLink};
use musterpoint_util::deadline_in;
use tokio::sync::SetOnce;

use super::coordination::Place;
use super::ending::{self, own_departure, shortened};
use super::{JobBuilder, Round, RoundEnd};
use crate::error::{Cause, Step, Subject};
use crate::session::Session;
use crate::{Group, GroupBuilder, now, peers};

/// Keeps a job whose rounds cannot form from spinning.
const PAUSE_AFTER_FAILED_JOIN: Duration = Duration::from_millis(100);
/// The kernel may give up at a third of its limit, and must not do so before the heartbeats.
const KERNEL_SILENCE_FACTOR: u32 = 3;

/// What the job's task keeps of a round that has formed.
pub(super) struct Participation {
    rank: usize,
    session: Session,
    end: Arc<SetOnce<RoundEnd>>,
}

impl Participation {
    /// Joins the round, whose store is `hosted` here if this node is its lead.
    pub(super) async fn join(
        job: Arc<JobBuilder>,
        (info, rank): (RoundInfo, usize),
        hosted: Option<Arc<Server>>,
        coordinator: Place,
    ) -> Result<(Self, Round), Ending> {
        let not_joined = |cause: &Cause| match cause {
            Cause::Open(OpenError::Connect(_)) => Ending::Unreachable(shortened(one_line(cause))),
            _ => Ending::NotFormed(Obstacle::Join(shortened(cause))),
        };
        let joining = async {
            let deadline = deadline_in(job.silence);
            let store = store_of(&info, coordinator).map_err(|cause| not_joined(&cause))?;
            let nearest = hosted.as_ref().map_or(store.clone(), |own| own.local_addr().into());
            let link = reach(&job, nearest, Role::Member, hosted.as_deref()).await;
            let link = link.map_err(|cause| not_joined(&cause))?;
            let settings = group_settings(&job, &info, rank);
            let group = settings.join_over(link, hosted.is_some(), deadline).await;
            Ok((group.map_err(|error| not_joined(error.cause()))?, store))
        };
        let joined = joining.await;
        if joined.is_err() {
            tokio::time::sleep(PAUSE_AFTER_FAILED_JOIN).await;
        }
        let ((group, store), end): ((Group, _), _) = (joined?, Arc::new(SetOnce::new()));
        let own = Self { rank, session: group.session.clone(), end: Arc::clone(&end) };
        Ok((own, Round { info, rank, store, hosted_store: hosted, group, task: None, end }))
    }

    /// Queues the calls that `node` has for the round's store.
    pub(super) fn transmit(&self, node: &mut Node) {
        std::iter::from_fn(|| node.poll_round_transmit()).for_each(|c| self.session.call_round(c));
    }

    /// Writes those calls, and gives what the store sends next to a function that passes it to the
    /// node. Cancel safe.
    pub(super) async fn receive(&self) -> impl FnOnce(&mut Node) + use<> {
        let (received, rank) = (self.session.round_notice().await, self.rank);
        move |node: &mut Node| {
            let cause = match received.map(|notice| node.handle_round_input(notice, now())) {
                Ok(Ok(())) => return,
                Ok(Err(violation)) => RoundBreak::Own(Ending::Broken(violation.to_string())),
                Err(Some(error)) => ending::of_failed_group(&error, rank),
                Err(None) => RoundBreak::Own(own_departure(rank, Departure::Disconnected)),
            };
            node.round_broke(cause, now());
        }
    }

    pub(super) fn departure(&self, how: Departure) -> Ending {
        own_departure(self.rank, how)
    }

    /// Fails the round's group, if it has not failed yet, and tells the caller how it has ended.
    pub(super) fn publish(&self, ending: Ending) {
        self.session.fail(Step::Other, Failure::Ended(ending.clone()).into());
        _ = self.end.set(RoundEnd(ending));
    }
}

impl Drop for Participation {
    /// The job's task has panicked, unless an ending is published already.
    fn drop(&mut self) {
        if !self.end.initialized() {
            self.publish(self.departure(Departure::Disconnected));
        }
    }
}

/// Whether the store of `round` admits this node.
pub(super) async fn probe(job: &JobBuilder, round: &RoundInfo, coordinator: Place) -> Reach {
    match async { reach(job, store_of(round, coordinator)?, Role::Observer, None).await }.await {
        Ok(_) => Reach::Admitted,
        Err(cause) if cause.is_refusal() => Reach::Refused,
        Err(_) => Reach::Failed,
    }
}

/// The lead was listening before anyone was told of it, so there is nothing to retry.
async fn reach(
    job: &JobBuilder,
    store: Endpoint,
    role: Role,
    own: Option<&Server>,
) -> Result<StoreLink, Cause> {
    let connector = job.connector.clone().retry(Retry::never()).within(job.silence);
    let admit = |connection| own.into_iter().for_each(|own| own.allow_connection(connection));
    Ok(StoreLink::open(connector, &job.security, store.into(), role, admit).await?)
}

/// The lead's address, with this host's own zone if it is link-local.
fn store_of(round: &RoundInfo, coordinator: Place) -> Result<Endpoint, Cause> {
    if round.address.is_empty() {
        return Ok(coordinator.endpoint);
    }
    let store: Endpoint = round.address.parse().map_err(|_| Cause::OutOfTurn)?;
    let zoned =
        store.socket_addr().and_then(|addr| peers::to_dial(addr, coordinator.address).pop());
    Ok(zoned.map_or(store, Endpoint::from))
}

fn group_settings(job: &JobBuilder, round: &RoundInfo, rank: usize) -> GroupBuilder {
    // The name keeps out a member of another round whose store had the same port.
    let name = format!("round {} of run {:016x}", round.id.number, round.id.run);
    let mut group = Group::builder(name, round.size)
        .rank(rank)
        .card(&job.card)
        .timeout(job.timeout)
        .silence_timeout(job.silence.saturating_mul(KERNEL_SILENCE_FACTOR).max(Group::SILENCE))
        .connector(job.connector.clone())
        .security(job.security.clone());
    group.subject = Some(Subject::Round(Arc::clone(&job.name), round.id.number));
    if let Some((advertised, listen_on)) = super::hosting::advertised(job) {
        group = group.advertise(advertised).listen_on(listen_on);
    }
    group
}

/// The connector gives each address a line.
fn one_line(cause: &Cause) -> String {
    cause.to_string().replace("\n  ", "; ")
}
