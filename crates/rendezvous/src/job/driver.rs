//! The task that drives a node's state machine with its connections and with tokio's clock.

use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, OptionFuture};
use musterpoint_proto::job::message::{Ending, Outcome, Reach, RoundId, Standing};
use musterpoint_proto::job::{Node, NodeAction, RoundBreak, Settings};
use musterpoint_proto::wire::{Departure, GRACE};
use musterpoint_store::Server;
use musterpoint_util::{Timer, timeout};

use super::coordination::Coordination;
use super::hosting::{self, Offer, Offered};
use super::internal::NodeUpdate;
use super::participation::{self, Participation};
use super::task::{Channels, Command, Update};
use super::{JobBuilder, Roster, Round, RoundEnd};
use crate::error::{Cause, NoRound};
use crate::host::LINGER;
use crate::now;

/// How the task ends.
enum Exit {
    Over(Result<(), Cause>),
    Left,
}

type Pending<T> = Fuse<BoxFuture<'static, T>>;

pub(super) struct Driver {
    job: Arc<JobBuilder>,
    node: Node,
    coordination: Coordination,
    channels: Channels,
    /// How many rounds the caller has been sent, and how many it is done with.
    sent: u64,
    done: u64,
    joining: Pending<Result<(Participation, Round), Ending>>,
    round: Option<Participation>,
    probe: Pending<(RoundId, Reach)>,
    /// The store that this node has offered for the next round, and that of its last one.
    offered: Option<Offered>,
    hosted: Option<Arc<Server>>,
}

impl Driver {
    pub(super) fn new(
        job: Arc<JobBuilder>,
        settings: Settings,
        coordination: Coordination,
        channels: Channels,
    ) -> Self {
        let mut node = Node::new(settings, now());
        if let Coordination::Alone(..) = coordination {
            node.connected(Ipv4Addr::LOCALHOST.into(), now());
        }
        Self {
            job,
            node,
            coordination,
            channels,
            sent: 0,
            done: 0,
            joining: Fuse::terminated(),
            round: None,
            probe: Fuse::terminated(),
            offered: None,
            hosted: None,
        }
    }

    pub(super) async fn run(mut self) -> Result<(), Cause> {
        let (outcome, linger) = match self.drive().await {
            ControlFlow::Break(Exit::Over(outcome)) => (outcome, LINGER),
            ControlFlow::Break(Exit::Left) => {
                self.leave().await;
                (Ok(()), self.job.grace)
            }
        };
        drop((self.joining, self.round));
        if let Coordination::Remote(link) = self.coordination {
            let hosted = hosting::wait_for_clients(self.hosted, linger);
            tokio::join!(link.close(&mut self.node), hosted);
        }
        outcome
    }

    async fn drive(&mut self) -> ControlFlow<Exit, std::convert::Infallible> {
        let mut timer = Timer::default();
        loop {
            while let Some(action) = self.coordination.next_action(&mut self.node) {
                self.carry_out(action).await.map_break(Exit::Over)?;
            }
            if let Some(round) = &self.round {
                round.transmit(&mut self.node);
            }
            let deadline = self.node.next_timeout();
            // The peers come last, or one that never stops talking could starve the rest.
            tokio::select! {
                biased;
                Some(command) = self.channels.commands.recv() => self.obey(command)?,
                () = poll_fn(|cx| timer.poll_at(cx, deadline)) => self.node.handle_timeout(now()),
                joined = &mut self.joining => self.begin_round(joined)?,
                (round, reach) = &mut self.probe => self.node.probed(round, reach, now()),
                Some(deliver) = OptionFuture::from(self.round.as_ref().map(Participation::receive)) => {
                    deliver(&mut self.node);
                }
                served = self.coordination.serve(&mut self.node) => match served {
                    Ok(news) => news.into_iter().for_each(|news| self.tell_launcher(news)),
                    Err(cause) => return ControlFlow::Break(Exit::Over(Err(cause))),
                },
            }
        }
    }

    fn obey(&mut self, command: Command) -> ControlFlow<Exit> {
        match command {
            Command::Leave => return ControlFlow::Break(Exit::Left),
            Command::Stop(by) => self.node.stop_job(by),
            Command::Propose(count, ending) if count == self.sent => self.node.propose(ending),
            Command::Lapse(count) if count == self.sent => self.node.lapse(now()),
            Command::StayOut(count, why) if count == self.sent => self.node.stay_out(why, now()),
            Command::OfferGrowth(count) if count == self.sent => self.node.offer_growth(now()),
            Command::Ready(count) if count == self.sent => {
                self.done = count;
                self.node.ready(now());
            }
            // It is about a round that is over.
            _ => {}
        }
        ControlFlow::Continue(())
    }

    async fn carry_out(&mut self, action: NodeAction) -> ControlFlow<Result<(), Cause>> {
        let (job, (local, coordinator)) = (Arc::clone(&self.job), self.coordination.addrs());
        match action {
            NodeAction::Host(remote) => {
                let offer = match &self.coordination {
                    Coordination::Remote(link) => {
                        match link.hosted().upgrade().filter(|_| job.has_one_port) {
                            Some(coordinator) => {
                                hosting::offer_coordinator(&job, coordinator).await
                            }
                            None => hosting::offer_store(&job, (local, coordinator), remote).await,
                        }
                    }
                    Coordination::Alone(_, address) => {
                        // The last round's may have the same port.
                        let last = self.hosted.take().and_then(Arc::into_inner);
                        OptionFuture::from(last.map(Server::shutdown)).await;
                        hosting::offer_store_at(&job, address).await
                    }
                };
                match offer {
                    Ok(Offer { store, address, is_loopback }) => {
                        self.offered = Some(store);
                        let address = address.map_or(String::new(), |address| address.to_string());
                        self.node.hosting(
                            address,
                            job.has_workers.then(hosting::free_port).flatten().unwrap_or(0),
                            is_loopback,
                        );
                    }
                    Err(cause) => return ControlFlow::Break(Err(cause)),
                }
            }
            NodeAction::Join(round, rank) => {
                tracing::debug!(number = round.id.number, rank, round.size, "joining a round");
                let hosted =
                    self.offered.take().filter(|_| rank == 0).and_then(Offered::into_store);
                // The coordinator has a life of its own.
                self.hosted = hosted.clone().filter(|_| !round.address.is_empty());
                let joining =
                    Participation::join(job, (round, rank), hosted, self.coordination.place());
                self.joining = joining.boxed().fuse();
            }
            NodeAction::Probe(round) => {
                let coordinator = self.coordination.place();
                let probe = async move {
                    (round.id, participation::probe(&job, &round, coordinator).await)
                };
                self.probe = probe.boxed().fuse();
            }
            NodeAction::Lease(lease) => self.tell_launcher(NodeUpdate::Lease(lease)),
            NodeAction::Ended(ending) => self.end_round(ending),
            NodeAction::Settled(ending) => self.tell_launcher(NodeUpdate::Settled(ending)),
            NodeAction::Excluded(why) => self.tell_launcher(NodeUpdate::Excluded(why)),
            NodeAction::Pause(time) => self.tell_launcher(NodeUpdate::Pause(time)),
            NodeAction::Drained(by) => self.tell_launcher(NodeUpdate::Drained(by)),
            NodeAction::Report => self.tell_launcher(NodeUpdate::Report),
            // These are an election's, and no coordinator asks them of a node that has none.
            NodeAction::Commit(_) | NodeAction::Confirm(..) => {}
            NodeAction::Progress(roster) => {
                let roster = Roster(roster);
                if let Some(observer) = &job.observer {
                    observer(&roster);
                }
                self.tell_launcher(NodeUpdate::Progress(roster));
            }
            NodeAction::TimedOut(roster) => {
                return ControlFlow::Break(Err(self.no_round(roster.map(Roster)).await));
            }
            NodeAction::Refused(conflict) => {
                return ControlFlow::Break(Err(Cause::Refused(conflict)));
            }
            NodeAction::Over(outcome) => return ControlFlow::Break(self.conclude(outcome)),
        }
        ControlFlow::Continue(())
    }

    fn tell_launcher(&self, update: NodeUpdate) {
        if self.job.has_workers {
            _ = self.channels.updates.send(Update::Supervision(update));
        }
    }

    fn begin_round(&mut self, joined: Result<(Participation, Round), Ending>) -> ControlFlow<Exit> {
        match (joined, &self.coordination) {
            (Ok((participation, mut round)), _) => {
                self.node.formed(now());
                self.round = Some(participation);
                self.sent += 1;
                round.task = Some((self.channels.sender.clone(), self.sent));
                _ = self.channels.updates.send(Update::Round(Box::new(round)));
            }
            (Err(ending), Coordination::Remote(_)) => {
                tracing::warn!("{ending}");
                self.node.not_joined(ending, now());
            }
            // Another try would go the same way.
            (Err(ending), Coordination::Alone(..)) => {
                return ControlFlow::Break(Exit::Over(Err(Cause::Alone(ending))));
            }
        }
        ControlFlow::Continue(())
    }

    fn end_round(&mut self, ending: Ending) {
        let Some(round) = self.round.take() else { return };
        tracing::debug!(%ending, "the round has ended");
        round.publish(ending.clone());
        self.tell_launcher(NodeUpdate::Ended(ending));
        if self.done == self.sent {
            self.node.ready(now());
        }
    }

    /// The coordinator may know the outcome before this node has seen its round end.
    fn conclude(&mut self, outcome: Outcome) -> Result<(), Cause> {
        let (ending, result) = match outcome {
            Outcome::Succeeded => (Ending::Finished, Ok(())),
            Outcome::Failed(ending) => (ending.clone(), Err(Cause::JobFailed(RoundEnd(ending)))),
            Outcome::Stopped(by) => (Ending::Stopped(by.clone()), Err(Cause::Stopped(by))),
            Outcome::Superseded => (Ending::Broken(outcome.to_string()), Err(Cause::Superseded)),
            Outcome::Forgotten => (Ending::Broken(outcome.to_string()), Err(Cause::Forgotten)),
        };
        self.round.take().inspect(|round| round.publish(ending));
        result
    }

    async fn no_round(&mut self, roster: Option<Roster>) -> Cause {
        let last = match self.node.standing() {
            Standing::Back(round, _, ending) => Some((round.id.number, ending.clone())),
            _ => None,
        };
        let coordinator = match &mut self.coordination {
            Coordination::Remote(link) => link.failure().await,
            Coordination::Alone(..) => None,
        };
        let timeout = (!self.node.is_decided()).then_some(self.job.timeout);
        Cause::NoRound(Box::new(NoRound { timeout, last, roster, coordinator }))
    }

    /// Ends the round, if one is running, and gives its store a moment to say how.
    async fn leave(&mut self) {
        if let Some(round) = self.round.take() {
            let left = round.departure(Departure::Left);
            self.node.propose(left.clone());
            let hearing = async {
                while self.node.ending().is_none() {
                    round.transmit(&mut self.node);
                    round.receive().await(&mut self.node);
                }
            };
            _ = timeout(GRACE, hearing).await;
            self.node.round_broke(RoundBreak::Own(left.clone()), now());
            round.publish(self.node.ending().cloned().unwrap_or(left));
        }
        self.node.leave(now());
    }
}
