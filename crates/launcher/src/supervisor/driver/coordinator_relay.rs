//! A launcher's end of the coordinator's relay, where `stacks` asks and the workers' status is posted.

use std::convert::Infallible;
use std::io;
use std::sync::Weak;
use std::time::Duration;

use futures::StreamExt;
use musterpoint_proto::relay::message::{RelayCall, RelayNotice, Role, WorkerStatus};
use musterpoint_proto::wire::decode;
use musterpoint_rendezvous::{Connector, Endpoint};
use musterpoint_store::Server;
use tokio::sync::watch;

use crate::diagnosis::sample::Sampler;
use crate::message::{Message, ToNodes};
use crate::process::spawn::Spawner;
use crate::process::table::WorkerTable;
use crate::relay::Relay;
use crate::{Launch, Source};

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct CoordinatorRelay<'a> {
    pub(super) launch: &'a Launch,
    pub(super) table: WorkerTable,
    pub(super) spawner: Spawner,
    /// The newest status, while this node is a round's lead.
    pub(super) posted: watch::Receiver<Option<WorkerStatus>>,
}

impl CoordinatorRelay<'_> {
    /// Follows the job from one connection to the next. This one has no heartbeats, and would
    /// otherwise stay with a coordinator whose host has died.
    pub(super) async fn run(mut self) {
        let mut sources = self.launch.source.subscribe();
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
    async fn stay_with(&mut self, Source { endpoint, hosted, .. }: Source) -> Option<Infallible> {
        let endpoint = endpoint?;
        loop {
            let Err(error) = self.serve(endpoint.clone(), &hosted).await;
            tracing::debug!(%error, "lost the coordinator's relay");
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
    }

    async fn serve(&mut self, endpoint: Endpoint, hosted: &Weak<Server>) -> io::Result<Infallible> {
        let connector = Connector::new().report_interval(Duration::MAX).overlap_greetings(true);
        // The allow-list of a coordinator in this process need not have this host.
        let admit = |own| hosted.upgrade().iter().for_each(|hosted| hosted.allow_connection(own));
        let (security, channel) = (&self.launch.security, (self.launch.job_name(), Role::Node));
        let mut relay = Relay::open(connector, security, endpoint.into(), admit, channel).await?;
        let mut sampler = Sampler::new(self.table.clone(), self.spawner.clone());
        self.posted.mark_changed();
        loop {
            tokio::select! {
                notice = relay.recv() => {
                    if let RelayNotice::Message(asker, data) = notice?
                        && let Ok(Message::ToNodes(ToNodes::AskStacks { patience })) = decode(&data)
                    {
                        sampler.ask(asker, patience);
                    }
                }
                Ok(()) = self.posted.changed() => {
                    let status = self.posted.borrow().clone();
                    if let Some(status) = status { relay.call(&RelayCall::Post(status)); }
                }
                Some((asker, answer)) = sampler.answers.next() => relay.send(asker, &answer),
            }
        }
    }
}
