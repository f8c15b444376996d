//! Runs the TLS handshake on either side of a connection.

mod algorithms;
mod config;
mod explain;
mod pem_input;
pub(crate) mod service;
mod trusted_ca;
mod verifier;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_util::close_lingering;
use musterpoint_util::tls::{HANDSHAKE, REQUIRED};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) use self::explain::explain;
use self::pem_input::PemInput;
use self::verifier::Verifier;
use crate::Error;

/// How long a refused peer has to read why.
const LINGER: Duration = Duration::from_millis(500);

pub(crate) type TlsStream = tokio_rustls::TlsStream<TcpStream>;
/// The lenient profile, since we parse only for dates and names. rustls judges the rest.
type Certificate = x509_cert::certificate::CertificateInner<x509_cert::certificate::Raw>;

/// Mutual TLS by PyTorch's rules.
#[derive(Clone)]
pub(crate) struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub(crate) fn load(cert: &Path, key: &Path, ca: &Path) -> Result<Self, Error> {
        Self::new([cert, key, ca].map(PemInput::File))
    }

    pub(crate) fn from_pem(cert: &[u8], key: &[u8], ca: &[u8]) -> Result<Self, Error> {
        Self::new([cert, key, ca].map(PemInput::Text))
    }

    fn new([cert, key, ca]: [PemInput<'_>; 3]) -> Result<Self, Error> {
        let (identity, verifier) = (config::identity(cert, key)?, Verifier::load(ca)?);
        Ok(Self {
            client: config::client(verifier.clone(), Some(identity.clone())).into(),
            server: config::server(identity, Some(verifier)).into(),
        })
    }

    pub(crate) async fn connect(self, stream: TcpStream) -> io::Result<TlsStream> {
        let unchecked_name = stream.peer_addr()?.ip().into();
        connect(self.client, unchecked_name, stream).await
    }

    pub(crate) async fn accept(self, mut stream: TcpStream) -> io::Result<TlsStream> {
        let mut first = [HANDSHAKE];
        stream.peek(&mut first).await?;
        if first == [HANDSHAKE] {
            return accept(self.server, stream).await;
        }
        stream.write_all(&REQUIRED).await?;
        close_lingering(stream, LINGER).await;
        let message = "the client sent plain text, and this server requires TLS";
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}

async fn connect(
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    stream: TcpStream,
) -> io::Result<TlsStream> {
    TlsConnector::from(config).connect(name, stream).await.map(Into::into).map_err(explain)
}

async fn accept(config: Arc<ServerConfig>, stream: TcpStream) -> io::Result<TlsStream> {
    match TlsAcceptor::from(config).accept(stream).into_fallible().await {
        Ok(stream) => Ok(stream.into()),
        Err((error, stream)) => {
            close_lingering(stream, LINGER).await;
            Err(explain(error))
        }
    }
}

pub(crate) fn tcp(stream: &TlsStream) -> &TcpStream {
    stream.get_ref().0
}
