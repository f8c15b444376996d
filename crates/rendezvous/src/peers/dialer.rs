//! Dials other members at the addresses that they have advertised.

use std::io;
use std::net::SocketAddr;

use futures::future;
use musterpoint_connector::{Connector, Endpoint};
use musterpoint_handshake as handshake;
use musterpoint_proto::group::Gathered;
use musterpoint_store::internal::nonce;
use musterpoint_transport::Security;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::credentials::Credentials;
use super::{Link, addresses};

#[derive(Debug)]
pub(super) struct Dialer {
    pub(super) addresses: Gathered,
    pub(super) credentials: Credentials,
    pub(super) connector: Connector,
    pub(super) security: Security,
    /// Where this member has reached the store.
    pub(super) store: SocketAddr,
}

impl Dialer {
    pub(super) async fn dial(&self, rank: usize, deadline: Instant) -> io::Result<Link> {
        let mut endpoint: Endpoint = String::from_utf8_lossy(&self.addresses[rank]).parse()?;
        let mut connector =
            self.connector.clone().within(deadline.saturating_duration_since(Instant::now()));
        match endpoint.socket_addr().map(|addr| addresses::to_dial(addr, self.store)) {
            Some(several) if several.len() > 1 => {
                // A name makes the connector race them, and this resolver is the only one to see it.
                endpoint = Endpoint::new(&format!("rank-{rank}"), endpoint.port())?;
                connector = connector.resolver(move |_| future::ok(several.clone()));
            }
            one => endpoint = one.and_then(|mut one| one.pop()).map_or(endpoint, Endpoint::from),
        }
        let (secure, request) =
            (|stream| self.security.connect(stream), self.credentials.request(rank, nonce()?));
        let (mut stream, reply) =
            handshake::connect_over(&connector, endpoint, secure, &request).await?;
        let stranger = || io::Error::other("what listens at its address is no member of the group");
        stream
            .write_all(&self.credentials.confirmation(&request, &reply).ok_or_else(stranger)?)
            .await?;
        stream.flush().await?;
        Ok(super::link(stream))
    }
}
