use std::sync::Arc;
use std::time::{Duration, SystemTime};

use musterpoint_acceptor::{Acceptor, Cidr};
use musterpoint_proto::server::Config;
use musterpoint_proto::wire::DISCOVERY_KEY;
use musterpoint_socket::host_name;
use tokio::sync::oneshot;

use super::admission::{AccessPolicy, RESERVED_DESCRIPTORS};
use super::allow_list::AllowList;
use super::owner::OwnerCheck;
use super::shared::Shared;
use super::{Server, tasks};
use crate::Security;
use crate::internal::{allowed_by_variable, is_loopback_only};

/// Settings for a [`Server`].
///
/// A request past a limit is not applied, and closes the connection that sent it. Our own
/// [`Client`](crate::Client) gets an error and keeps its connection.
///
/// ```
/// use musterpoint_store::{Acceptor, Server};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let server = Server::builder()
///     .max_memory(64 << 20)
///     .allow(["127.0.0.0/8".parse()?])
///     .listen(Acceptor::bind("127.0.0.1:0").await?);
/// assert_eq!(server.totals().max_memory_bytes, 64 << 20);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ServerBuilder {
    config: Config,
    security: Security,
    allowed: Option<Vec<Cidr>>,
    is_for_round: bool,
    greeting_timeout: Duration,
}

impl Default for ServerBuilder {
    fn default() -> Self {
        Self {
            config: Config::default(),
            security: Security::none(),
            allowed: None,
            is_for_round: false,
            // PyTorch's client may sit out a reverse DNS look-up before its first byte.
            greeting_timeout: Duration::from_secs(30),
        }
    }
}

impl ServerBuilder {
    /// The longest key, with its prefix and leading slash. The default is PyTorch's 8 KiB.
    pub fn max_key_len(mut self, bytes: usize) -> Self {
        // The key of our client's greeting must always fit.
        self.config.limits.key_len = bytes.max(DISCOVERY_KEY.len());
        self
    }

    /// The longest value in a request. The default is PyTorch's 8 MiB.
    pub fn max_value_len(mut self, bytes: usize) -> Self {
        self.config.limits.value_len = bytes;
        self
    }

    /// The most keys in one request. The default is PyTorch's 131,072.
    pub fn max_request_keys(mut self, keys: usize) -> Self {
        self.config.limits.keys = keys.max(1);
        self
    }

    /// The longest request, of at least 64 bytes. The default is 64 MiB.
    pub fn max_request_len(mut self, bytes: usize) -> Self {
        self.config.limits.request_len = bytes.max(64);
        self
    }

    /// The most that is stored, bookkeeping and pending waits included. The default is 4 GiB.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.config.max_memory = bytes;
        self
    }

    /// The most that unfinished requests and unread replies hold together. The default is 4 GiB.
    ///
    /// A connection that takes the sum past this is closed, even one of our own client's. Large
    /// requests wait their turn once they hold an eighth of [`max_memory`](Self::max_memory), so the
    /// default is rarely reached.
    pub fn max_buffered(mut self, bytes: usize) -> Self {
        self.config.max_buffered = bytes;
        self
    }

    /// Whether to require mutual TLS. The default is plain text.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Admits only peers in these blocks and those of earlier calls. An empty list admits nobody.
    ///
    /// They need no token. For a store that listens beyond loopback, the default is `MUSTERPOINT_ALLOW`.
    pub fn allow(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.allowed.get_or_insert_default().extend(blocks);
        self
    }

    /// Also admits PyTorch's clients from wherever a member of a round has proved the token.
    #[doc(hidden)]
    pub fn for_round(self) -> Self {
        Self { is_for_round: true, ..self }
    }

    /// Tells the nodes that it coordinates that another may host the coordinator once it is gone.
    #[doc(hidden)]
    pub fn in_node(mut self) -> Self {
        self.config.is_in_node = true;
        self
    }

    /// How long a new connection may take to identify itself. The default is 30 s.
    pub fn greeting_timeout(self, greeting_timeout: Duration) -> Self {
        Self { greeting_timeout, ..self }
    }

    /// The longest silence time that a lock's holder may have. The default is 10 s.
    ///
    /// A store cannot know who held its locks before it started, so it grants none for this long,
    /// unless it was bound to port 0. Lower it only across a restart at which no lock is held.
    pub fn max_silence(mut self, silence: Duration) -> Self {
        self.config.max_silence = silence;
        self
    }

    /// Forgets everything once the last client has been gone for `delay`.
    pub fn reset_when_idle(mut self, delay: Duration) -> Self {
        self.config.reset_after = Some(delay);
        self
    }

    /// Starts the store on `acceptor`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn listen(self, acceptor: Acceptor) -> Server {
        let addrs = acceptor.local_addrs().to_vec();
        let allowed = self.allowed.or_else(|| allowed_by_default(&acceptor));
        let has_one_owner = allowed.is_none() && !self.security.is_tls();
        let access = AccessPolicy {
            allow_list: allowed.map(AllowList::new),
            security: self.security,
            owner: has_one_owner.then(|| OwnerCheck::new(self.is_for_round)),
        };
        let (is_first, host, port) = (acceptor.has_new_ports(), host_name(), addrs[0].port());
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let config = Config { has_one_owner, is_first, clock, host, port, ..self.config };
        let shared = Arc::new(Shared::new(config, access));
        let (running, stop) = oneshot::channel();
        let server = musterpoint_acceptor::Server::new(acceptor)
            .greeting_timeout(self.greeting_timeout)
            .spare_descriptors(RESERVED_DESCRIPTORS as usize / 2)
            // PyTorch's client may be silent for long at first, and fails if it is closed then.
            .make_way_after(Duration::MAX)
            // Clients stay for as long as their job runs, so there is nothing to drain.
            .drain_timeout(Duration::ZERO);
        tasks::spawn(server, Arc::clone(&shared), stop);
        Server { addrs, shared, running }
    }
}

/// A cluster's list need not have loopback, and would shut a private store's own user out.
fn allowed_by_default(acceptor: &Acceptor) -> Option<Vec<Cidr>> {
    if is_loopback_only(acceptor) {
        return None;
    }
    let listed = allowed_by_variable();
    listed.inspect_err(|error| tracing::error!("{error}; the store admits only its owner")).ok()?
}
