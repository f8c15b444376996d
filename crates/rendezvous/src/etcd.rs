//! Where etcd is, and how to be let in.

mod cluster;
mod keys;
pub(crate) mod names;

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use std::{env, fmt, fs};

use etcdrs::Client;
use futures::future::try_join;
use musterpoint_connector::{Endpoint, EndpointList};
use musterpoint_proto::job::message::Record;
use musterpoint_proto::status::Name;
use musterpoint_socket::internal::Url;
use musterpoint_transport::TlsConnector;
use percent_encoding::percent_decode_str;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

pub(crate) use self::cluster::{Cluster, Failure};
pub(crate) use self::keys::{Keys, revoke};
use self::names::NameKeys;
use crate::Error;
use crate::error::{Cause, Context};

const SCHEME: &str = "etcd";
const DEFAULT_PORT: u16 = 2379;
const DEFAULT_PREFIX: &str = "musterpoint";

/// An etcd cluster, through which the nodes of a [`Job`](crate::Job) elect their coordinator, or which
/// keeps a [`Registry`](crate::Registry).
///
/// Its text is `etcd://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PREFIX]`. The port defaults to
/// 2379, and all keys are under `/PREFIX/`, which defaults to `/musterpoint/`. No message, log or
/// formatted form of this type has the password.
///
/// ```no_run
/// use musterpoint_rendezvous::{Etcd, Job};
///
/// # async fn run() -> std::io::Result<()> {
/// let etcd = "etcd://etcd-0,etcd-1,etcd-2".parse::<Etcd>()?.tls("ca.pem")?;
/// let job = Job::builder("training", 6..=8).join_etcd(etcd)?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Etcd {
    pub(crate) endpoints: EndpointList,
    prefix: String,
    tls: Option<ClientTlsConfig>,
    credentials: Option<(String, String)>,
}

/// What etcd has of each job, by name.
pub(crate) struct Jobs {
    pub(crate) coordinators: Vec<(String, Endpoint)>,
    pub(crate) records: Vec<(String, Record)>,
}

impl Etcd {
    /// Uses TLS, and trusts the CAs in this PEM file, which is read now. Host names are checked.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the file is unreadable or damaged.
    pub fn tls(self, ca: impl AsRef<Path>) -> Result<Self, Error> {
        let ca = read(ca.as_ref())?;
        // tonic passes over what it cannot use, and would later fail with no cause.
        TlsConnector::from_pem(&ca).map_err(|error| invalid(format!("etcd's TLS: {error}")))?;
        Ok(Self {
            tls: Some(
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(for_tonic(&ca)?)),
            ),
            ..self
        })
    }

    /// Like [`tls`](Self::tls), and shows etcd a client certificate.
    ///
    /// # Errors
    ///
    /// As for [`tls`](Self::tls), or if the key is not the certificate's.
    pub fn mutual_tls(
        self,
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        let (cert, key, ca) = (read(cert.as_ref())?, read(key.as_ref())?, read(ca.as_ref())?);
        TlsConnector::mutual_from_pem(&cert, &key, &ca)
            .map_err(|error| invalid(format!("etcd's TLS: {error}")))?;
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(for_tonic(&ca)?))
            .identity(Identity::from_pem(for_tonic(&cert)?, for_tonic(&key)?));
        Ok(Self { tls: Some(tls), ..self })
    }

    /// Logs in as this user, whose role must be able to read and write under the prefix.
    pub fn credentials(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { credentials: Some((user.into(), password.into())), ..self }
    }

    /// Takes whichever of TLS and the credentials is not set yet from `etcdctl`'s variables:
    /// `ETCDCTL_CACERT`, `_CERT`, `_KEY`, `_USER` and `_PASSWORD`. An empty one counts as unset.
    ///
    /// # Errors
    ///
    /// As for [`mutual_tls`](Self::mutual_tls), or if a variable is set without one that it needs.
    pub fn or_env(mut self) -> Result<Self, Error> {
        let setting =
            |name| env::var_os(format!("ETCDCTL_{name}")).filter(|value| !value.is_empty());
        self = match ["CERT", "KEY", "CACERT"].map(setting) {
            _ if self.tls.is_some() => self,
            [None, None, None] => self,
            [None, None, Some(ca)] => self.tls(ca)?,
            [Some(cert), Some(key), Some(ca)] => self.mutual_tls(cert, key, ca)?,
            _ => {
                return Err(invalid(
                    "a certificate for etcd needs all of ETCDCTL_CERT, ETCDCTL_KEY and ETCDCTL_CACERT",
                ));
            }
        };
        let text = |name| Some(setting(name)?.to_string_lossy().into_owned());
        match ["USER", "PASSWORD"].map(text) {
            _ if self.credentials.is_some() => Ok(self),
            [None, None] => Ok(self),
            [Some(user), Some(password)] => Ok(self.credentials(user, password)),
            [Some(ref both), None] if let Some((user, password)) = both.split_once(':') => {
                Ok(self.credentials(user, password))
            }
            _ => Err(invalid("logging in to etcd needs both ETCDCTL_USER and ETCDCTL_PASSWORD")),
        }
    }

    /// The jobs that have a coordinator now, by name, each with the address of that store.
    ///
    /// # Errors
    ///
    /// [`Store`](crate::ErrorKind::Store) if every member of etcd fails, or none answers in time.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: it changes nothing.
    #[doc(hidden)]
    pub async fn coordinators(&self, timeout: Duration) -> Result<Vec<(String, Endpoint)>, Error> {
        let listing = self.read(timeout, |client| keys::list_leaders(client, &self.prefix));
        listing.await.map_err(|cause| Context::default().error(cause))
    }

    /// The same, and every job's newest round.
    pub(crate) async fn jobs(&self, timeout: Duration) -> Result<Jobs, Cause> {
        let listing = self.read(timeout, |client| {
            let leaders = keys::list_leaders(client.clone(), &self.prefix);
            try_join(leaders, keys::list_records(client, &self.prefix))
        });
        listing.await.map(|(coordinators, records)| Jobs { coordinators, records })
    }

    /// The names that have registrations or a lock. It fails as [`coordinators`](Self::coordinators) does.
    #[doc(hidden)]
    pub async fn names(&self, timeout: Duration) -> Result<Vec<Name>, Error> {
        let listing = self.read(timeout, |client| names::describe_all(client, &self.prefix));
        listing.await.map_err(|cause| Context::default().error(cause))
    }

    /// Makes one request, on connections of its own.
    async fn read<T, F>(&self, timeout: Duration, request: impl Fn(Client) -> F) -> Result<T, Cause>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let cluster = Cluster::new(self.clone());
        cluster.ask(timeout, request).await.map_err(|failure| Cause::Etcd(failure.text))
    }

    pub(crate) fn name_keys(&self, name: &str) -> NameKeys {
        NameKeys::new(&self.prefix, name)
    }

    pub(crate) fn keys_of(&self, job: &str) -> Keys {
        Keys::new(&self.prefix, job)
    }
}

impl FromStr for Etcd {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let Url { login, endpoints, path } =
            Url::parse(text, SCHEME, DEFAULT_PORT).map_err(|error| invalid(error.to_string()))?;
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self {
            endpoints,
            prefix: if path.is_empty() { DEFAULT_PREFIX.into() } else { path },
            tls: None,
            credentials: login.map(|(user, password)| (decoded(user), decoded(password))),
        })
    }
}

impl fmt::Display for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}://{}", self.endpoints)?;
        if self.prefix == DEFAULT_PREFIX { Ok(()) } else { write!(f, "/{}", self.prefix) }
    }
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Etcd({self})")
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path)
        .map_err(|error| invalid(format!("etcd's TLS: cannot read {}: {error}", path.display())))
}

/// Writes the blocks out afresh, since tonic silently skips one that is indented.
fn for_tonic(text: &[u8]) -> Result<String, Error> {
    let blocks =
        pem::parse_many(text).map_err(|_| invalid("etcd's TLS: a PEM block is damaged"))?;
    Ok(pem::encode_many(&blocks))
}

fn invalid(message: impl Into<String>) -> Error {
    Context::default().error(Cause::Invalid(message.into()))
}
