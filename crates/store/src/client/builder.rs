use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use musterpoint_connector::{Connector, Endpoint, ToEndpoint};

use super::link::{Link, Role};
use super::pipeline::Pipeline;
use super::{Client, Shared};
use crate::Security;
use crate::error::{Cause, Error};
use crate::status::Status;
use crate::wire::op;
use crate::wire::reply::{Shape, Values, invalid};

/// Settings for a [`Client`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientBuilder {
    pub(crate) connector: Connector,
    security: Security,
    timeout: Duration,
    max_reply_len: usize,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        Self {
            connector: Connector::new(),
            security: Security::none(),
            timeout: Duration::from_secs(300),
            max_reply_len: 1 << 30,
        }
    }
}

impl ClientBuilder {
    /// The deadline for connecting, and then for each call. The default is PyTorch's 300 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How to connect. The connector's own timeout is replaced by [`timeout`](Self::timeout).
    pub fn connector(self, connector: Connector) -> Self {
        Self { connector, ..self }
    }

    /// Whether to use mutual TLS. The default is plain text.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// The longest reply. A longer one ends the connection. The default is 1 GiB.
    pub fn max_reply_len(self, max_reply_len: usize) -> Self {
        Self { max_reply_len, ..self }
    }

    /// Connects to a store, ours or PyTorch's, and waits for it if it is not up yet.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: dropping the future leaves nothing open.
    pub async fn connect(&self, endpoint: impl ToEndpoint) -> Result<Client, Error> {
        let (link, store) = self.open(endpoint, Role::Client).await?;
        let shared = Shared {
            builder: self.clone(),
            addr: link.stream.tcp().peer_addr().map_err(|error| Cause::lost(&store, error))?,
            store,
            extensions: link.extensions,
            pipeline: Pipeline::start(link),
            spare_links: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
        };
        Ok(Client {
            shared: Arc::new(shared),
            prefix: Bytes::from_static(b"/"),
            timeout: self.timeout,
        })
    }

    /// Asks a Musterpoint server for its status, without counting as one of its clients.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: it changes nothing.
    pub async fn status(&self, endpoint: impl ToEndpoint) -> Result<Status, Error> {
        let (mut link, store) = self.open_ours(endpoint, Role::Observer).await?;
        link.queue(&[op::STATUS]);
        let reply =
            tokio::time::timeout(self.timeout, link.reply(Shape::values(Values::Exactly(1))));
        let Ok(reply) = reply.await else {
            return Err(Cause::NoAnswer { store, timeout: self.timeout }.into());
        };
        let json = reply.map_err(|error| Cause::lost(&store, error))?.map_err(Cause::Refused)?;
        // serde's own message would quote the server.
        let malformed = |_| Cause::lost(&store, invalid("its status is malformed")).into();
        serde_json::from_slice(&json[8..]).map_err(malformed)
    }

    pub(crate) async fn open(
        &self,
        endpoint: impl ToEndpoint,
        role: Role,
    ) -> Result<(Link, Endpoint), Cause> {
        let store = endpoint.to_endpoint().map_err(|error| Cause::Connect(error.into()))?;
        let connector = self.connector.clone().timeout(self.timeout);
        let greet = |stream| async move {
            Link::greet(self.security.connect(stream).await?, role, self.max_reply_len).await
        };
        Ok((connector.connect_with(store.clone(), greet).await.map_err(Cause::Connect)?, store))
    }

    pub(crate) async fn open_ours(
        &self,
        endpoint: impl ToEndpoint,
        role: Role,
    ) -> Result<(Link, Endpoint), Cause> {
        match self.open(endpoint, role).await? {
            (Link { extensions: None, .. }, store) => Err(Cause::Unsupported(store)),
            opened => Ok(opened),
        }
    }
}
