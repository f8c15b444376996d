//! A node's end of the relay in its round's store. It answers by itself the questions that need no
//! decision: those for surveys and stacks.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::future::{Fuse, LocalBoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt};
use musterpoint_proto::relay::message::{
    ClientProcess, RelayCall, RelayNotice, Role, Target, WorkerStatus,
};
use musterpoint_proto::wire::decode;
use musterpoint_rendezvous::{Connector, Endpoint};
use musterpoint_store::Server;

use crate::Launch;
use crate::diagnosis::collect::{StoreView, survey};
use crate::diagnosis::lead::HELLO_TIMEOUT;
use crate::diagnosis::sample::Sampler;
use crate::message::{FromNode, Message, ToNodes};
use crate::process::spawn::Spawner;
use crate::process::table::WorkerTable;
use crate::relay::Relay;
use crate::supervisor::{Event, Fault};

pub(super) struct RoundRelay<'a> {
    pub(super) store: Endpoint,
    /// That store, if this node is the lead.
    hosted: Weak<Server>,
    node: usize,
    opening: Fuse<LocalBoxFuture<'a, io::Result<Relay>>>,
    /// `None` again once it is lost, since the round then ends by itself.
    relay: Option<Relay>,
    /// What each list of client processes is for that has been asked for, and when.
    purposes: VecDeque<(Purpose, Instant)>,
    view: StoreView,
    table: WorkerTable,
    sampler: Sampler,
}

enum Purpose {
    Survey,
    Departures,
}

impl<'a> RoundRelay<'a> {
    pub(super) fn new(
        (store, hosted): (Endpoint, Weak<Server>),
        node: usize,
        table: WorkerTable,
        spawner: Spawner,
    ) -> Self {
        let (opening, sampler) = (Fuse::terminated(), Sampler::new(table.clone(), spawner));
        let (relay, purposes, view) = Default::default();
        Self { store, hosted, node, opening, relay, purposes, view, table, sampler }
    }

    /// It dials as the workers do, so that the store sees this node and them at one address.
    pub(super) fn open(&mut self, launch: &'a Launch) {
        let (store, hosted) = (self.store.clone().into(), self.hosted.clone());
        let channel = (launch.job_name(), if self.node == 0 { Role::Lead } else { Role::Node });
        let admit = move |from| hosted.upgrade().iter().for_each(|own| own.allow_connection(from));
        let connector = Connector::new().timeout(HELLO_TIMEOUT);
        self.opening =
            Relay::open(connector, &launch.security, store, admit, channel).boxed_local().fuse();
    }

    pub(super) fn send(&mut self, message: &Message) {
        let target = if let Message::ToNodes(_) = message { Target::Nodes } else { Target::Lead };
        if let Some(relay) = &mut self.relay {
            relay.send(target, message);
        }
    }

    pub(super) fn post(&mut self, status: WorkerStatus) {
        self.call(&RelayCall::Post(status));
    }

    pub(super) fn store_status(&self) -> Option<Event> {
        Some(Event::StoreStatus(Box::new(self.hosted.upgrade()?.status())))
    }

    pub(super) fn find_departed(&mut self) {
        self.ask_for_clients(Purpose::Departures);
    }

    /// What the store had seen when it was last asked who had left.
    pub(super) fn take_view(&mut self) -> StoreView {
        std::mem::take(&mut self.view)
    }

    /// Cancel safe.
    pub(super) async fn next(&mut self) -> Event {
        loop {
            tokio::select! {
                opened = &mut self.opening => return match opened {
                    Ok(relay) => {
                        self.relay = Some(relay);
                        Event::RelayOpened
                    }
                    Err(error) => Event::RelayFailed(Fault::Error(Arc::new(error))),
                },
                Some(notice) = OptionFuture::from(self.relay.as_mut().map(Relay::recv)) => match notice {
                    Ok(notice) => if let Some(event) = self.take_notice(notice) {
                        return event;
                    },
                    Err(_) => self.relay = None,
                },
                Some((asker, answer)) = self.sampler.answers.next() => {
                    if let Some(relay) = &mut self.relay { relay.send(asker, &answer); }
                }
                else => std::future::pending().await,
            }
        }
    }

    fn take_notice(&mut self, notice: RelayNotice) -> Option<Event> {
        match notice {
            RelayNotice::ClientProcesses(time, clients) => {
                return self.take_clients(time, &clients);
            }
            RelayNotice::Message(asker, data) => match decode(&data).ok()? {
                Message::ToNodes(ToNodes::AskStacks { patience }) => {
                    self.sampler.ask(asker, patience)
                }
                Message::ToNodes(ToNodes::AskSurvey) if self.purposes.is_empty() => {
                    self.ask_for_clients(Purpose::Survey);
                }
                message => return Some(Event::Message(message)),
            },
            RelayNotice::Opened => {}
        }
        None
    }

    fn take_clients(&mut self, store_time: Duration, clients: &[ClientProcess]) -> Option<Event> {
        match self.purposes.pop_front()? {
            (Purpose::Departures, asked) => {
                // The store has read its clock about halfway through the round trip.
                let clocks = (asked + asked.elapsed() / 2, store_time);
                self.view = StoreView::new(&self.table.lock(), clocks, clients);
                Some(Event::Departed(self.view.departed().collect()))
            }
            (Purpose::Survey, _) => {
                let survey =
                    survey(&self.table.lock(), self.relay.as_ref()?.local_addr().ip(), clients);
                self.send(&Message::FromNode(self.node, FromNode::Survey(survey)));
                None
            }
        }
    }

    fn ask_for_clients(&mut self, purpose: Purpose) {
        self.purposes.push_back((purpose, Instant::now()));
        self.call(&RelayCall::ClientProcesses);
    }

    fn call(&mut self, call: &RelayCall<'_>) {
        if let Some(relay) = &mut self.relay {
            relay.call(call);
        }
    }
}
