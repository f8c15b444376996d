//! Runs the TLS handshake on either side of a connection.

mod algorithms;
mod config;
mod explain;
mod pem_input;
mod renewed;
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
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) use self::explain::explain;
use self::pem_input::PemInput;
use self::renewed::Renewed;
use self::verifier::Verifier;
use crate::Error;

/// How long a refused peer has to read why.
const LINGER: Duration = Duration::from_millis(500);

pub(crate) type TlsStream<S = TcpStream> = tokio_rustls::TlsStream<S>;
/// The lenient profile, since we parse only for dates and names. rustls judges the rest.
type Certificate = x509_cert::certificate::CertificateInner<x509_cert::certificate::Raw>;

/// Mutual TLS by PyTorch's rules.
#[derive(Clone)]
pub(crate) struct Tls(Renewed<Configs>);

struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Configs {
    fn new([cert, key, ca]: [PemInput<'_>; 3]) -> Result<Self, Error> {
        let (identity, verifier) = (config::identity(cert, key)?, Verifier::load(ca)?);
        Ok(Self {
            client: config::client(verifier.clone(), Some(identity.clone())).into(),
            server: config::server(identity, Some(verifier)).into(),
        })
    }
}

impl Tls {
    pub(crate) fn load(cert: &Path, key: &Path, ca: &Path) -> Result<Self, Error> {
        Renewed::from_files([cert, key, ca], Configs::new).map(Self)
    }

    pub(crate) fn from_pem(cert: &[u8], key: &[u8], ca: &[u8]) -> Result<Self, Error> {
        Ok(Self(Renewed::fixed(Configs::new([cert, key, ca].map(PemInput::Text))?.into())))
    }

    pub(crate) async fn connect(self, stream: TcpStream) -> io::Result<TlsStream> {
        let unchecked_name = stream.peer_addr()?.ip().into();
        connect(Arc::clone(&self.0.get().await.client), unchecked_name, stream).await
    }

    pub(crate) async fn accept(self, mut stream: TcpStream) -> io::Result<TlsStream> {
        let mut first = [HANDSHAKE];
        stream.peek(&mut first).await?;
        if first == [HANDSHAKE] {
            return accept(Arc::clone(&self.0.get().await.server), stream).await;
        }
        stream.write_all(&REQUIRED).await?;
        close_lingering(stream, LINGER).await;
        let message = "the client sent plain text, and this server requires TLS";
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}

async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    stream: S,
) -> io::Result<TlsStream<S>> {
    TlsConnector::from(config).connect(name, stream).await.map(Into::into).map_err(explain)
}

async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    config: Arc<ServerConfig>,
    stream: S,
) -> io::Result<TlsStream<S>> {
    match TlsAcceptor::from(config).accept(stream).into_fallible().await {
        Ok(stream) => Ok(stream.into()),
        Err((error, stream)) => {
            close_lingering(stream, LINGER).await;
            Err(explain(error))
        }
    }
}

pub(crate) fn socket<S>(stream: &TlsStream<S>) -> &S {
    stream.get_ref().0
}
