//! What the launcher and the Python package need of a job. This module is not API.

use std::sync::{Arc, Weak};
use std::time::Duration;

use musterpoint_proto::job::Lease;
use musterpoint_proto::job::message::{
    Ending, Exclusion, Objection, Operator, Policy, RoundInfo, Unfit,
};
use musterpoint_store::Server;

pub use super::coordination::OwnCoordinator;
pub use super::identity::running;
use super::task::{Command, Update};
use super::{Hosting, Job, JobBuilder, Roster, Round};
use crate::error::Cause;
pub use crate::placement::scheduler::Scheduled;
use crate::{Endpoint, Error};

/// A job as a stream of events, for a node that runs workers on its rounds' leases.
#[derive(Debug)]
pub struct NodeHandle {
    job: Job,
    round: Option<Box<Round>>,
    own_coordinator: Option<OwnCoordinator>,
}

/// What has happened to a node.
#[derive(Debug)]
pub enum NodeUpdate {
    /// There is a new connection to the coordinator.
    Connected {
        /// Its address.
        endpoint: Endpoint,
        /// The store itself, if it runs in this process.
        hosted: Weak<Server>,
        /// The coordinator takes the close of this socket for the end of the node's workers.
        socket: Option<socket2::Socket>,
    },
    /// Who has come so far.
    Progress(Roster),
    /// A round has formed with this node.
    Round {
        /// What all nodes know of it.
        info: RoundInfo,
        /// This node's rank.
        rank: usize,
        /// Where its store listens.
        store: Endpoint,
        /// That store, if it runs in this process.
        hosted: Weak<Server>,
    },
    /// The workers may run on this lease.
    Lease(Lease),
    /// The round is over.
    Ended(Ending),
    /// The coordinator has settled on this ending for the last round.
    Settled(Ending),
    /// The job keeps this node out from now on, or no longer.
    Excluded(Option<Exclusion>),
    /// The next round forms no sooner than after this time.
    Pause(Duration),
    /// This operator keeps this node's host out from now on, or nobody does.
    Drained(Option<Operator>),
    /// This node is the one to tell the user of the end that follows.
    Report,
    /// The job is over, or this node has left it.
    Over(Result<(), Error>),
}

impl NodeHandle {
    /// Joins the job in the way that `join` does.
    pub fn join(
        builder: JobBuilder,
        join: impl FnOnce(JobBuilder) -> Result<Job, Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            job: join(JobBuilder { has_workers: true, ..builder })?,
            round: None,
            own_coordinator: None,
        })
    }

    /// Runs a job of one node that is its own coordinator, with each round's store at `store`.
    ///
    /// No other node can start a round, so its leases never end.
    pub fn alone(builder: JobBuilder, store: Endpoint) -> Result<Self, Error> {
        let builder = builder.silence_timeout(Duration::MAX).hosting(Hosting::Never);
        let own = OwnCoordinator::default();
        let handle = Self::join(builder, |builder| builder.run_alone(own.clone(), store))?;
        Ok(Self { own_coordinator: Some(own), ..handle })
    }

    /// That of a node that runs [alone](Self::alone).
    pub fn own_coordinator(&self) -> Option<OwnCoordinator> {
        self.own_coordinator.clone()
    }

    /// Once it has given [`NodeUpdate::Over`], it always does. Cancel safe.
    pub async fn next(&mut self) -> NodeUpdate {
        match self.job.task.recv().await {
            Update::Round(round) => {
                self.job.given += 1;
                let round = self.round.insert(round);
                NodeUpdate::Round {
                    info: round.info.clone(),
                    rank: round.rank,
                    store: round.store.clone(),
                    hosted: round
                        .hosted_store
                        .take()
                        .as_ref()
                        .map(Arc::downgrade)
                        .unwrap_or_default(),
                }
            }
            Update::Supervision(update) => update,
            Update::Over(outcome) => NodeUpdate::Over(outcome),
        }
    }

    /// Asks the round's store to end it so.
    pub fn propose(&self, ending: Ending) {
        self.job.task.send(Command::Propose(self.job.given, ending));
    }

    /// Says that the workers are being stopped because the lease is running out.
    pub fn lapse(&self) {
        self.job.task.send(Command::Lapse(self.job.given));
    }

    /// Says that the workers of the round that has ended are gone.
    pub fn ready(&self) {
        self.job.task.send(Command::Ready(self.job.given));
    }

    /// Says why the node joins no round until it is [`ready`](Self::ready).
    pub fn stay_out(&self, why: Unfit) {
        self.job.task.send(Command::StayOut(self.job.given, why));
    }

    /// Says that this is a good moment for the round to end, if more nodes can join.
    pub fn offer_growth(&self) {
        self.job.task.send(Command::OfferGrowth(self.job.given));
    }

    /// Leaves the job. [`NodeUpdate::Over`] follows.
    pub fn leave(&self) {
        self.job.task.send(Command::Leave);
    }
}

/// The name under which the coordinator knows the job.
pub fn name_of(builder: &JobBuilder) -> &str {
    &builder.name
}

/// Sets what a job of launchers does about trouble.
pub fn with_policy(builder: JobBuilder, policy: Policy) -> JobBuilder {
    JobBuilder { policy, ..builder }
}

/// Calls `observer` on each new connection to a coordinator, with that if it runs in this process.
pub fn on_coordinator(
    builder: JobBuilder,
    observer: impl Fn(Weak<Server>) + Send + Sync + 'static,
) -> JobBuilder {
    JobBuilder { on_coordinator: Some(Arc::new(observer)), ..builder }
}

/// The round's store, if this node is its lead.
pub fn hosted_store(round: &Round) -> Option<&Arc<Server>> {
    round.hosted_store.as_ref()
}

/// How the last round has ended, if the job has failed for that.
pub fn last_ending(error: &Error) -> Option<&Ending> {
    error.round_end().map(|end| &end.0)
}

/// Who has stopped the job, if that is the error.
pub fn stopped_by(error: &Error) -> Option<&Operator> {
    if let Cause::Stopped(by) = error.cause() { Some(by) } else { None }
}

/// Whether a drain was declined only because it was not forced.
pub fn needs_force(error: &Error) -> bool {
    matches!(error.cause(), Cause::Objection(Objection::BelowMinimum { .. }))
}

/// Follows torchrun, whose store listens on every interface. With `has_one_port`, as under its static
/// back end, the workers' store is at the coordinator's address too.
pub fn as_torchrun(builder: JobBuilder, has_one_port: bool) -> JobBuilder {
    JobBuilder { hosts_everywhere: builder.nodes.max > 1, has_one_port, ..builder }
}

/// Has the coordinator end the job for all its nodes, and tell them that `by` has stopped it.
pub fn stop(job: &Job, by: &str) {
    job.task.send(Command::Stop(Operator::new(by)));
}
