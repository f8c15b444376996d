//! TLS as services use it, with rustls's own checks of certificates and host names.

use std::io;
use std::sync::Arc;

use musterpoint_util::Printable;
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;

use super::pem_input::PemInput;
use super::trusted_ca::{TrustedCa, root_store};
use super::{accept, config, connect};
use crate::stream::Inner;
use crate::{Error, Stream};

/// The calling side of TLS, which checks that the server's certificate has the host's name.
///
/// Make one from PEM text, or from your own [`ClientConfig`] with `From`. Clones are cheap.
///
/// ```no_run
/// use musterpoint_transport::TlsConnector;
///
/// # async fn run(stream: tokio::net::TcpStream) -> std::io::Result<()> {
/// let tls = TlsConnector::from_pem(std::fs::read("ca.pem")?)?;
/// let stream = tls.connect(stream, "db.example").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct TlsConnector(Arc<ClientConfig>);

/// The accepting side of TLS.
///
/// Make one from PEM text, or from your own [`ServerConfig`] with `From`. Clones are cheap.
///
/// ```no_run
/// use musterpoint_transport::TlsAcceptor;
///
/// # async fn run(stream: tokio::net::TcpStream) -> std::io::Result<()> {
/// let tls = TlsAcceptor::from_pem(std::fs::read("db.pem")?, std::fs::read("db.key")?)?;
/// let stream = tls.accept(stream).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct TlsAcceptor(Arc<ServerConfig>);

impl TlsConnector {
    /// Trusts the CAs in `ca`, and shows no certificate.
    ///
    /// # Errors
    ///
    /// [`InvalidFile`](crate::ErrorKind::InvalidFile) if the text is damaged, or has no CA that has
    /// not expired.
    pub fn from_pem(ca: impl AsRef<[u8]>) -> Result<Self, Error> {
        let verifier = server_verifier(ca.as_ref())?;
        Ok(config::client(verifier, None).into())
    }

    /// Like [`from_pem`](Self::from_pem), and shows `cert` to a server that asks for one.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn mutual_from_pem(
        cert: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
        ca: impl AsRef<[u8]>,
    ) -> Result<Self, Error> {
        let identity =
            config::identity(PemInput::Text(cert.as_ref()), PemInput::Text(key.as_ref()))?;
        let verifier = server_verifier(ca.as_ref())?;
        Ok(config::client(verifier, Some(identity)).into())
    }

    /// Runs the handshake with `host`, a name or an IP address. Run it in a greeting, which has a
    /// deadline.
    ///
    /// # Errors
    ///
    /// If the connection fails, the server does not speak TLS, or its certificate is refused or is
    /// for another host. If the server refuses ours, the first read may be what fails.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection.
    pub fn connect(
        &self,
        stream: TcpStream,
        host: &str,
    ) -> impl Future<Output = io::Result<Stream>> + Send + use<> {
        let (config, name) = (Arc::clone(&self.0), server_name(host));
        async move { Ok(Stream(Inner::Tls(connect(config, name?, stream).await?.into()))) }
    }
}

impl TlsAcceptor {
    /// Shows `cert`, which may be a chain, and asks clients for none. `key` may be the same text.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Self, Error> {
        let identity =
            config::identity(PemInput::Text(cert.as_ref()), PemInput::Text(key.as_ref()))?;
        Ok(config::server(identity, None).into())
    }

    /// Like [`from_pem`](Self::from_pem), and admits only clients with a certificate from `ca`.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn mutual_from_pem(
        cert: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
        ca: impl AsRef<[u8]>,
    ) -> Result<Self, Error> {
        let identity =
            config::identity(PemInput::Text(cert.as_ref()), PemInput::Text(key.as_ref()))?;
        let verifier = client_verifier(ca.as_ref())?;
        Ok(config::server(identity, Some(verifier)).into())
    }

    /// Runs the handshake. Run it in a greeting, which has a deadline.
    ///
    /// # Errors
    ///
    /// If the connection fails, the client does not speak TLS, or either side refuses the other's
    /// certificate.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection.
    pub fn accept(
        &self,
        stream: TcpStream,
    ) -> impl Future<Output = io::Result<Stream>> + Send + use<> {
        let config = Arc::clone(&self.0);
        async move { Ok(Stream(Inner::Tls(accept(config, stream).await?.into()))) }
    }
}

fn server_verifier(ca: &[u8]) -> Result<Arc<WebPkiServerVerifier>, Error> {
    let ca = PemInput::Text(ca);
    let builder = WebPkiServerVerifier::builder_with_provider(roots(ca)?, config::provider());
    builder.build().map_err(|error| ca.error("CA", error))
}

fn client_verifier(ca: &[u8]) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let ca = PemInput::Text(ca);
    let builder = WebPkiClientVerifier::builder_with_provider(roots(ca)?, config::provider());
    builder.build().map_err(|error| ca.error("CA", error))
}

/// rustls ignores the dates of a CA, so those that have expired are left out here.
fn roots(ca: PemInput<'_>) -> Result<Arc<RootCertStore>, Error> {
    let (all, now) = (TrustedCa::load_all(ca)?, UnixTime::now());
    Ok(root_store(all.iter().filter(|ca| now <= ca.not_after())).into())
}

/// A certificate has no place for the zone of a link-local address.
fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    let without_zone = host.split_once('%').map_or(host, |(ip, _)| ip);
    ServerName::try_from(without_zone.to_owned()).map_err(|_| {
        let host = Printable(host.as_bytes());
        let message =
            format!("TLS needs a host name or an IP address, with no port, not \"{host}\"");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}

impl From<Arc<ClientConfig>> for TlsConnector {
    fn from(config: Arc<ClientConfig>) -> Self {
        Self(config)
    }
}

impl From<ClientConfig> for TlsConnector {
    fn from(config: ClientConfig) -> Self {
        Self(config.into())
    }
}

impl From<Arc<ServerConfig>> for TlsAcceptor {
    fn from(config: Arc<ServerConfig>) -> Self {
        Self(config)
    }
}

impl From<ServerConfig> for TlsAcceptor {
    fn from(config: ServerConfig) -> Self {
        Self(config.into())
    }
}
