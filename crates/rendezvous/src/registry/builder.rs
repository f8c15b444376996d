use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_connector::{Connector, ToEndpoint};
use musterpoint_proto::wire::GRACE;
use musterpoint_socket::internal::{Url, destinations};
use tokio::sync::watch;

use super::claim::Backend;
use super::{Registry, store};
use crate::error::{Cause, Context};
use crate::{Error, MIN_SILENCE, Security};

type LinkObserver = dyn Fn(socket2::Socket) + Send + Sync;

/// Settings for a [`Registry`].
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_rendezvous::Registry;
///
/// # async fn run() -> std::io::Result<()> {
/// let registry = Registry::builder().silence_timeout(Duration::from_secs(3)).open("store:29500")?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct RegistryBuilder {
    pub(super) silence: Duration,
    pub(super) timeout: Duration,
    pub(super) connector: Connector,
    pub(super) security: Security,
    pub(super) on_link: Option<Arc<LinkObserver>>,
}

impl Default for RegistryBuilder {
    fn default() -> Self {
        Self {
            silence: Duration::from_secs(10),
            timeout: Duration::from_secs(300),
            connector: Connector::new(),
            security: Security::none(),
            on_link: None,
        }
    }
}

impl RegistryBuilder {
    /// How long this process may be frozen or out of reach before its entries and its locks go. The
    /// default is 10 s, and the least is 100 ms.
    ///
    /// For locks, our store refuses more than [its own limit](crate::ServerBuilder::max_silence). etcd
    /// rounds it up to whole seconds, and to its own least lease.
    pub fn silence_timeout(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// How long a call waits for the store's answer. The default is 300 s, and the least is 500 ms.
    ///
    /// Once the store has answered, watches and waits for a lock outlast any absence of it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.max(GRACE), ..self }
    }

    /// How to connect to our store. If it gives up before the store has ever answered, calls fail.
    pub fn connector(self, connector: Connector) -> Self {
        Self { connector, ..self }
    }

    /// Whether to use mutual TLS with our store. The default is plain text. It is an error with etcd.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// Gives `observer` another handle of each connection to our store, before that claims anything.
    #[doc(hidden)]
    pub fn on_link(self, observer: impl Fn(socket2::Socket) + Send + Sync + 'static) -> Self {
        Self { on_link: Some(Arc::new(observer)), ..self }
    }

    /// Uses the Musterpoint store at `store`, which is dialled when it is first needed and may start
    /// later. A list must lead to one running store, since two would each grant the same lock.
    ///
    /// With the `etcd` feature, the text may also be `etcd://…`. TLS and a login then come from
    /// `etcdctl`'s variables.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address or a setting is impossible.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn open(self, store: impl ToEndpoint) -> Result<Registry, Error> {
        if let Some(text) = store.endpoint_text().filter(|text| Url::is_meant(text, "etcd")) {
            return self.open_url(text);
        }
        let stores = destinations(store).map_err(invalid)?;
        self.check()?;
        let id =
            getrandom::u64().map_err(|error| invalid(format!("no random numbers: {error}")))?;
        let contact = watch::Sender::default();
        let start = |lane, commands| {
            let driver =
                store::Driver::new(id, lane, self.clone(), stores.clone(), contact.clone());
            tokio::spawn(driver.run(commands));
        };
        let name = format!("the store at {stores}");
        Ok(Registry(Backend::new(name, self.timeout, contact.clone(), start).into()))
    }

    /// Like [`open`](Self::open), with an etcd cluster that has its own TLS and login.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[cfg(feature = "etcd")]
    pub fn open_etcd(self, etcd: crate::Etcd) -> Result<Registry, Error> {
        self.check()?;
        if self.security.is_tls() {
            return Err(invalid(
                "the store's TLS does not apply to etcd, which has settings of its own",
            ));
        }
        let (name, contact) = (etcd.to_string(), watch::Sender::default());
        let shared = Arc::new(super::etcd::Shared::new(etcd, self.silence, contact.clone()));
        let start =
            |_, commands| drop(tokio::spawn(super::etcd::run(Arc::clone(&shared), commands)));
        Ok(Registry(Backend::new(name, self.timeout, contact, start).into()))
    }

    #[cfg(feature = "etcd")]
    fn open_url(self, text: &str) -> Result<Registry, Error> {
        self.open_etcd(text.parse::<crate::Etcd>()?.or_env()?)
    }

    #[cfg(not(feature = "etcd"))]
    fn open_url(self, _: &str) -> Result<Registry, Error> {
        Err(invalid("an address of etcd needs the crate's `etcd` feature"))
    }

    fn check(&self) -> Result<(), Error> {
        match self.silence {
            short if short < MIN_SILENCE => {
                Err(invalid(format!("the silence timeout is {short:?}, under {MIN_SILENCE:?}")))
            }
            _ => Ok(()),
        }
    }
}

fn invalid(message: impl ToString) -> Error {
    Context::default().error(Cause::Invalid(message.to_string()))
}

impl fmt::Debug for RegistryBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryBuilder")
            .field("silence", &self.silence)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
