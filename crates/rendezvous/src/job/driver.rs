//! The task that drives a node's state machine with its connections and with tokio's clock.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, OptionFuture};
use musterpoint_proto::group::member::GRACE;
use musterpoint_proto::job::message::{Ending, Outcome, Reach, RoundId, Standing};
use musterpoint_proto::job::{Node, NodeEvent, Settings};
use musterpoint_proto::wire::Departure;
use musterpoint_store::Server;
use musterpoint_util::{expiry, timeout};
use tokio::sync::{mpsc, watch};

use super::coordinator_link::CoordinatorLink;
use super::hosting::{self, Offer};
use super::locator::Locator;
use super::participation::{self, Participation};
use super::{JobBuilder, Roster, Round, RoundEnd, now};
use crate::Error;
use crate::error::{Cause, Context, NoRound};
use crate::host::LINGER;

/// From the task to its [`Job`](super::Job).
#[derive(Debug)]
pub(super) enum Update {
    Round(Box<Round>),
    Over(Result<(), Error>),
}

/// How the task ends.
enum Exit {
    Over(Result<(), Cause>),
    Left,
}

type Pending<T> = Fuse<BoxFuture<'static, T>>;

pub(super) struct Driver {
    job: Arc<JobBuilder>,
    node: Node,
    coordinator: CoordinatorLink,
    updates: mpsc::UnboundedSender<Update>,
    /// How many rounds the caller has been sent.
    sent: u64,
    joining: Pending<Result<(Participation, Round), Ending>>,
    /// How the coordinator has asked for the round to end, while this node was still joining.
    asked_ending: Option<Ending>,
    round: Option<Participation>,
    probe: Pending<(RoundId, Reach)>,
    /// The store that this node has offered for the next round, and that of its last one.
    offered: Option<Server>,
    hosted: Option<Arc<Server>>,
}

impl Driver {
    pub(super) fn new(
        job: Arc<JobBuilder>,
        settings: Settings,
        locator: Box<dyn Locator>,
        updates: mpsc::UnboundedSender<Update>,
    ) -> Self {
        Self {
            node: Node::new(settings, now()),
            coordinator: CoordinatorLink::new(Arc::clone(&job), locator),
            job,
            updates,
            sent: 0,
            joining: Fuse::terminated(),
            asked_ending: None,
            round: None,
            probe: Fuse::terminated(),
            offered: None,
            hosted: None,
        }
    }

    /// `done` counts the rounds that the caller is done with, and closes when it leaves.
    pub(super) async fn run(mut self, done: watch::Receiver<u64>, context: Context) {
        let (outcome, linger) = match self.drive(done).await {
            Exit::Over(outcome) => (outcome, LINGER),
            Exit::Left => {
                self.leave().await;
                (Ok(()), self.job.grace)
            }
        };
        drop(self.joining);
        tokio::join!(
            self.coordinator.close(&mut self.node),
            hosting::wait_for_clients(self.hosted, linger)
        );
        _ = self.updates.send(Update::Over(outcome.map_err(|cause| context.error(cause))));
    }

    async fn drive(&mut self, mut done: watch::Receiver<u64>) -> Exit {
        let (mut timer, mut deadline) = (pin!(Fuse::terminated()), None);
        loop {
            if *done.borrow_and_update() == self.sent {
                self.node.ready(now());
            }
            while let Some(event) = self.coordinator.next_event(&mut self.node) {
                if let ControlFlow::Break(outcome) = self.carry_out(event).await {
                    return Exit::Over(outcome);
                }
            }
            if deadline != self.node.next_timeout() {
                deadline = self.node.next_timeout();
                timer.set(deadline.map_or(Fuse::terminated(), |at| expiry(at.into()).fuse()));
            }
            // The coordinator comes last, or one that never stops talking could starve the rest.
            tokio::select! {
                biased;
                changed = done.changed() => if changed.is_err() {
                    return Exit::Left;
                },
                Some(ending) = OptionFuture::from(self.round.as_ref().map(Participation::ended)) => {
                    self.end_round(ending);
                }
                joined = &mut self.joining => self.begin_round(joined),
                (round, reach) = &mut self.probe => self.node.probed(round, reach, now()),
                () = &mut timer => {
                    deadline = None;
                    self.node.handle_timeout(now());
                }
                served = self.coordinator.serve(&mut self.node) => if let Err(cause) = served {
                    return Exit::Over(Err(cause));
                },
            }
        }
    }

    async fn carry_out(&mut self, event: NodeEvent) -> ControlFlow<Result<(), Cause>> {
        let (job, (local, coordinator)) = (Arc::clone(&self.job), self.coordinator.addrs);
        match event {
            NodeEvent::Host(remote) => match hosting::offer_store(&job, local, remote).await {
                Ok(Offer { store, address, is_loopback }) => {
                    self.offered = Some(store);
                    self.node.hosting(address.to_string(), is_loopback);
                }
                Err(cause) => return ControlFlow::Break(Err(cause)),
            },
            NodeEvent::Join(round, rank) => {
                tracing::debug!(number = round.id.number, rank, round.size, "joining a round");
                self.hosted = self.offered.take().filter(|_| rank == 0).map(Arc::new);
                let joining =
                    Participation::join(job, (round, rank), self.hosted.clone(), coordinator);
                (self.joining, self.asked_ending) = (joining.boxed().fuse(), None);
            }
            NodeEvent::Probe(round) => {
                let probe = async move {
                    (round.id, participation::probe(&job, &round, coordinator).await)
                };
                self.probe = probe.boxed().fuse();
            }
            NodeEvent::End(ending) => match &self.round {
                Some(round) => round.propose(ending),
                None => self.asked_ending = Some(ending),
            },
            // These are an election's, and no coordinator asks them of a node that has none.
            NodeEvent::Commit(_) | NodeEvent::Confirm(..) => {}
            NodeEvent::Progress(roster) => {
                job.observer.iter().for_each(|f| f(&Roster(roster.clone())))
            }
            NodeEvent::TimedOut(roster) => {
                return ControlFlow::Break(Err(self.no_round(roster.map(Roster)).await));
            }
            NodeEvent::Refused(conflict) => {
                return ControlFlow::Break(Err(Cause::Refused(conflict)));
            }
            NodeEvent::Over(outcome) => return ControlFlow::Break(self.conclude(outcome)),
        }
        ControlFlow::Continue(())
    }

    fn begin_round(&mut self, joined: Result<(Participation, Round), Ending>) {
        match joined {
            Ok((participation, round)) => {
                if let Some(ending) = self.asked_ending.take() {
                    participation.propose(ending);
                }
                self.node.formed(now());
                self.round = Some(participation);
                self.sent += 1;
                _ = self.updates.send(Update::Round(Box::new(round)));
            }
            Err(ending) => {
                tracing::warn!("{ending}");
                self.node.ended(ending, now());
            }
        }
    }

    fn end_round(&mut self, ending: Ending) {
        if let Some(round) = self.round.take() {
            round.publish(ending.clone());
            self.node.ended(ending, now());
        }
    }

    /// The coordinator may know the outcome before this node has seen its round end.
    fn conclude(&mut self, outcome: Outcome) -> Result<(), Cause> {
        let (ending, result) = match outcome {
            Outcome::Succeeded => (Ending::Finished, Ok(())),
            Outcome::Failed(ending) => (ending.clone(), Err(Cause::JobFailed(RoundEnd(ending)))),
            Outcome::Superseded => (Ending::Broken(outcome.to_string()), Err(Cause::Superseded)),
            Outcome::Forgotten => (Ending::Broken(outcome.to_string()), Err(Cause::Forgotten)),
        };
        self.end_round(ending);
        result
    }

    async fn no_round(&mut self, roster: Option<Roster>) -> Cause {
        let last = match self.node.standing() {
            Standing::Back(round, _, ending) => Some((round.id.number, ending.clone())),
            _ => None,
        };
        let coordinator = self.coordinator.failure().await;
        let timeout = (!self.node.is_decided()).then_some(self.job.timeout);
        Cause::NoRound(Box::new(NoRound { timeout, last, roster, coordinator }))
    }

    async fn leave(&mut self) {
        if let Some(round) = &self.round {
            let left = round.departure(Departure::Left);
            round.propose(left.clone());
            let ending = timeout(GRACE, round.ended()).await.unwrap_or(left);
            self.end_round(ending);
        }
        self.node.leave();
    }
}
