//! A launcher's end of the coordinator's relay, where `stacks` asks and the status is posted.

use std::convert::Infallible;
use std::io;
use std::sync::Weak;
use std::time::Duration;

use crate::launch::relay::Relay;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use musterpoint_proto::relay::message::{Board, Call, Event, Role};
use musterpoint_rendezvous::{Connector, Endpoint, Security};
use musterpoint_store::Server;
use tokio::sync::watch;

use super::message::{Question, decode};
use super::witness::{MAX_SAMPLINGS, answer_stacks};
use crate::Source;
use crate::launch::roll::Roll;

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);

pub(in super::super) struct Desk {
    pub(in super::super) job: String,
    pub(in super::super) security: Security,
    pub(in super::super) roll: Roll,
    /// The newest board, while this node is a round's lead.
    pub(in super::super) boards: watch::Receiver<Option<Board>>,
}

impl Desk {
    /// Follows the job from one connection to the next. This one has no heartbeats, and would
    /// otherwise stay with a coordinator whose host has died.
    pub(in super::super) async fn run(mut self, mut sources: watch::Receiver<Source>) {
        loop {
            let source = sources.borrow_and_update().clone();
            tokio::select! {
                Some(never) = self.stay_with(source) => match never {},
                changed = sources.changed() => if changed.is_err() {
                    return;
                },
            }
        }
    }

    /// The job itself reports a coordinator that is lost, so this only dials again.
    async fn stay_with(&mut self, Source { endpoint, hosted }: Source) -> Option<Infallible> {
        let endpoint = endpoint?;
        loop {
            let Err(error) = self.attend(endpoint.clone(), &hosted).await;
            tracing::debug!(%error, "lost the coordinator's relay");
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
    }

    async fn attend(
        &mut self,
        endpoint: Endpoint,
        hosted: &Weak<Server>,
    ) -> io::Result<Infallible> {
        let connector = Connector::new().report_interval(Duration::MAX).overlap_greetings(true);
        // The allow-list of a coordinator in this process need not have this host.
        let admit = |own| hosted.upgrade().iter().for_each(|hosted| hosted.allow_connection(own));
        let room = (&*self.job, Role::Node);
        let mut relay =
            Relay::open(connector, &self.security, endpoint.into(), admit, room).await?;
        let mut samplings = FuturesUnordered::new();
        self.boards.mark_changed();
        loop {
            tokio::select! {
                event = relay.recv() => {
                    if let Event::Message(asker, data) = event?
                        && let Some(Question::Stacks { patience }) = decode(&data)
                        && samplings.len() < MAX_SAMPLINGS
                    {
                        samplings.push(answer_stacks(&self.roll, asker, patience));
                    }
                }
                Ok(()) = self.boards.changed() => {
                    let board = self.boards.borrow().clone();
                    board.into_iter().for_each(|board| relay.send(&Call::Post(board)));
                }
                Some(Some((asker, answer))) = samplings.next() => {
                    let answer: Vec<u8> = answer;
                    relay.send(&Call::Send(asker, &answer));
                }
            }
        }
    }
}
