//! A connection to a store's relay.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;

use musterpoint_proto::greeting;
use musterpoint_proto::relay::message::{RelayCall, RelayNotice, Role, Target};
use musterpoint_proto::wire::{decode, encode};
use musterpoint_rendezvous::{Connector, Security};
use musterpoint_socket::EndpointList;
use musterpoint_store::link::StoreLink;

use crate::message::Message;

/// Past this many unwritten calls, the store is not reading and further ones are dropped.
const MAX_UNSENT: usize = 256;

/// One client in the channel of a job.
#[derive(Debug)]
pub(crate) struct Relay {
    link: StoreLink,
    unsent: VecDeque<Vec<u8>>,
}

impl Relay {
    /// Connects and opens the channel of `job`. `admit` is given this end of each connection.
    ///
    /// The connector's deadline does not cover the store's answer to the last step.
    pub(crate) async fn open(
        connector: Connector,
        security: &Security,
        store: EndpointList,
        admit: impl Fn(SocketAddr),
        (job, role): (&str, Role),
    ) -> io::Result<Self> {
        // A launcher dials a round's store as its workers do, which may differ from its node's way.
        let greeting_role = match role {
            Role::Lead | Role::Node => greeting::Role::Member,
            Role::Guest => greeting::Role::Observer,
        };
        let link = StoreLink::open(connector, security, store, greeting_role, admit).await;
        let link = link.map_err(io::Error::other)?;
        let mut relay = Self { link, unsent: VecDeque::new() };
        relay.call(&RelayCall::Open(job, role));
        match relay.recv().await? {
            RelayNotice::Opened => Ok(relay),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the store sent a message out of turn",
            )),
        }
    }

    /// This end of the connection.
    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.link.addrs.0
    }

    /// Queues a call, which is written while [`recv`](Self::recv) is awaited.
    pub(crate) fn call(&mut self, call: &RelayCall<'_>) {
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(call.to_request());
        }
    }

    /// The same for a message to other launchers.
    pub(crate) fn send(&mut self, target: Target, message: &Message) {
        self.call(&RelayCall::Send(target, &encode(message)));
    }

    /// The next notice. Cancel safe.
    pub(crate) async fn recv(&mut self) -> io::Result<RelayNotice> {
        let field = poll_fn(|cx| self.link.poll_exchange(cx, || self.unsent.pop_front())).await?;
        Ok(decode(&field)?)
    }
}
