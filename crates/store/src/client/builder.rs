use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_connector::{Connector, Endpoint, ToEndpoint};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::kv::reply::{Shape, Values};
use musterpoint_proto::wire::op;
use musterpoint_util::timeout;

use super::connection::Connection;
use super::features::Features;
use super::parking::Parking;
use super::pipeline::Pipeline;
use super::{Client, Shared};
use crate::Security;
use crate::error::{Cause, Error};
use crate::status::Status;

/// Settings for a [`Client`].
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_store::{Client, Security};
///
/// # async fn run() -> std::io::Result<()> {
/// let builder = Client::builder().timeout(Duration::from_secs(10));
/// let store = builder.security(Security::from_env()?).connect("leader:29500").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientBuilder {
    connector: Connector,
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

    /// How to connect. If it has a timeout of its own, that is the deadline for connecting.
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
    /// # Errors
    ///
    /// [`Connect`](crate::ErrorKind::Connect), with what each address did.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: dropping the future leaves nothing open.
    pub async fn connect(&self, endpoint: impl ToEndpoint) -> Result<Client, Error> {
        let (connection, store) = self.open(endpoint).await?;
        let shared = Shared {
            builder: self.clone(),
            addr: connection
                .stream
                .tcp()
                .peer_addr()
                .map_err(|error| Cause::lost(&store, error))?,
            store,
            dialect: connection.dialect,
            features: Features::default(),
            pipeline: Pipeline::start(connection),
            parking: Parking::default(),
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
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), or [`Unsupported`](crate::ErrorKind::Unsupported) if the
    /// server is PyTorch's.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: it changes nothing.
    pub async fn status(&self, endpoint: impl ToEndpoint) -> Result<Status, Error> {
        let (mut connection, store) = self.open_as(endpoint, Role::Observer).await?;
        if !connection.dialect.is_native {
            return Err(Cause::Unsupported(store).into());
        }
        connection.queue(&[op::STATUS]);
        let Ok(reply) =
            timeout(self.timeout, connection.reply(Shape::values(Values::Exactly(1)))).await
        else {
            return Err(Cause::NoAnswer { store, timeout: self.timeout }.into());
        };
        let json = reply.map_err(|error| Cause::lost(&store, error))?.map_err(Cause::Refused)?;
        serde_json::from_slice(&json[8..]).map_err(|_| {
            // serde's own message would quote the server.
            let malformed = io::Error::new(io::ErrorKind::InvalidData, "its status is malformed");
            Cause::lost(&store, malformed).into()
        })
    }

    pub(super) async fn open(
        &self,
        endpoint: impl ToEndpoint,
    ) -> Result<(Connection, Endpoint), Cause> {
        self.open_as(endpoint, Role::Client { pid: std::process::id() }).await
    }

    async fn open_as(
        &self,
        endpoint: impl ToEndpoint,
        role: Role,
    ) -> Result<(Connection, Endpoint), Cause> {
        let timeout = self.connector.stated_timeout().unwrap_or(self.timeout);
        let connector = self.connector.clone().timeout(timeout);
        let greet = |stream, store| async move {
            let stream = self.security.connect(stream).await?;
            Ok((Connection::greet(stream, role, self.max_reply_len).await?, store))
        };
        connector.connect_with_endpoint(endpoint, greet).await.map_err(Cause::Connect)
    }
}
