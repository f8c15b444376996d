//! TLS as services use it, with rustls's own checks of certificates and host names.

use std::io;
use std::path::Path;
use std::sync::Arc;

use musterpoint_util::Printable;
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};

use super::pem_input::PemInput;
use super::renewed::Renewed;
use super::trusted_ca::{TrustedCa, root_store};
use super::{accept, config, connect};
use crate::stream::Inner;
use crate::{Error, Stream};

/// The calling side of TLS, which checks that the server's certificate has the host's name.
///
/// Make one from PEM files or text, or from your own [`ClientConfig`] with `From`. Clones are cheap.
///
/// ```no_run
/// use musterpoint_transport::TlsConnector;
///
/// # async fn run(stream: tokio::net::TcpStream) -> std::io::Result<()> {
/// let tls = TlsConnector::from_files("ca.pem")?;
/// let stream = tls.connect(stream, "db.example").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct TlsConnector(Renewed<ClientConfig>);

/// The accepting side of TLS.
///
/// Make one from PEM files or text, or from your own [`ServerConfig`] with `From`. Clones are cheap.
///
/// ```no_run
/// use musterpoint_transport::TlsAcceptor;
///
/// # async fn run(stream: tokio::net::TcpStream) -> std::io::Result<()> {
/// let tls = TlsAcceptor::from_files("db.pem", "db.key")?;
/// let stream = tls.accept(stream).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct TlsAcceptor(Renewed<ServerConfig>);

impl TlsConnector {
    /// Trusts the CAs in `ca`, and shows no certificate.
    ///
    /// # Errors
    ///
    /// [`InvalidFile`](crate::ErrorKind::InvalidFile) if the text is damaged, or has no CA that has
    /// not expired.
    pub fn from_pem(ca: impl AsRef<[u8]>) -> Result<Self, Error> {
        client([PemInput::Text(ca.as_ref())]).map(Self::from)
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
        mutual_client([cert.as_ref(), key.as_ref(), ca.as_ref()].map(PemInput::Text))
            .map(Self::from)
    }

    /// Like [`from_pem`](Self::from_pem), and follows changes to the file.
    ///
    /// A handshake uses what it held at most 100 ms before. If that is bad, it is logged once, and
    /// the last good settings stay.
    ///
    /// # Errors
    ///
    /// As for [`from_pem`](Self::from_pem), or if a file cannot be read.
    pub fn from_files(ca: impl AsRef<Path>) -> Result<Self, Error> {
        Renewed::from_files([ca.as_ref()], client).map(Self)
    }

    /// Like [`mutual_from_pem`](Self::mutual_from_pem), and follows changes as
    /// [`from_files`](Self::from_files) does.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn mutual_from_files(
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        Renewed::from_files([cert.as_ref(), key.as_ref(), ca.as_ref()], mutual_client).map(Self)
    }

    /// Calls `observer` when the files have changed and cannot be used. Clones share it.
    #[must_use]
    pub fn on_bad_files(self, observer: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.0.on_failure(observer);
        self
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
    pub fn connect<S: AsyncRead + AsyncWrite + Unpin + Send>(
        &self,
        stream: S,
        host: &str,
    ) -> impl Future<Output = io::Result<Stream<S>>> + Send + use<S> {
        let (config, name) = (self.0.clone(), server_name(host));
        async move { Ok(Stream(Inner::Tls(connect(config.get().await, name?, stream).await?.into()))) }
    }
}

impl TlsAcceptor {
    /// Shows `cert`, which may be a chain, and asks clients for none. `key` may be the same text.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Self, Error> {
        server([cert.as_ref(), key.as_ref()].map(PemInput::Text)).map(Self::from)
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
        mutual_server([cert.as_ref(), key.as_ref(), ca.as_ref()].map(PemInput::Text))
            .map(Self::from)
    }

    /// Like [`from_pem`](Self::from_pem), and follows changes to the files.
    ///
    /// A handshake uses what they held at most 100 ms before. If that is bad, it is logged once, and
    /// the last good settings stay.
    ///
    /// # Errors
    ///
    /// As for [`from_pem`](Self::from_pem), or if a file cannot be read.
    pub fn from_files(cert: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        Renewed::from_files([cert.as_ref(), key.as_ref()], server).map(Self)
    }

    /// Like [`mutual_from_pem`](Self::mutual_from_pem), and follows changes as
    /// [`from_files`](Self::from_files) does.
    ///
    /// # Errors
    ///
    /// As for [`Security::mutual_tls`](crate::Security::mutual_tls).
    pub fn mutual_from_files(
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        Renewed::from_files([cert.as_ref(), key.as_ref(), ca.as_ref()], mutual_server).map(Self)
    }

    /// Calls `observer` when the files have changed and cannot be used. Clones share it.
    #[must_use]
    pub fn on_bad_files(self, observer: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.0.on_failure(observer);
        self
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
    pub fn accept<S: AsyncRead + AsyncWrite + Unpin + Send>(
        &self,
        stream: S,
    ) -> impl Future<Output = io::Result<Stream<S>>> + Send + use<S> {
        let config = self.0.clone();
        async move { Ok(Stream(Inner::Tls(accept(config.get().await, stream).await?.into()))) }
    }
}

fn client([ca]: [PemInput<'_>; 1]) -> Result<ClientConfig, Error> {
    Ok(config::client(server_verifier(ca)?, None))
}

fn mutual_client([cert, key, ca]: [PemInput<'_>; 3]) -> Result<ClientConfig, Error> {
    let identity = config::identity(cert, key)?;
    Ok(config::client(server_verifier(ca)?, Some(identity)))
}

fn server([cert, key]: [PemInput<'_>; 2]) -> Result<ServerConfig, Error> {
    Ok(config::server(config::identity(cert, key)?, None))
}

fn mutual_server([cert, key, ca]: [PemInput<'_>; 3]) -> Result<ServerConfig, Error> {
    Ok(config::server(config::identity(cert, key)?, Some(client_verifier(ca)?)))
}

fn server_verifier(ca: PemInput<'_>) -> Result<Arc<WebPkiServerVerifier>, Error> {
    let builder = WebPkiServerVerifier::builder_with_provider(roots(ca)?, config::provider());
    builder.build().map_err(|error| ca.error("CA", error))
}

fn client_verifier(ca: PemInput<'_>) -> Result<Arc<dyn ClientCertVerifier>, Error> {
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
        Self(Renewed::fixed(config))
    }
}

impl From<ClientConfig> for TlsConnector {
    fn from(config: ClientConfig) -> Self {
        Arc::new(config).into()
    }
}

impl From<Arc<ServerConfig>> for TlsAcceptor {
    fn from(config: Arc<ServerConfig>) -> Self {
        Self(Renewed::fixed(config))
    }
}

impl From<ServerConfig> for TlsAcceptor {
    fn from(config: ServerConfig) -> Self {
        Arc::new(config).into()
    }
}
