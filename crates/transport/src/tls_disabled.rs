//! Stands in for `tls.rs` without the feature, so that no other code needs to know of it.

use std::io;
use std::path::Path;

use tokio::net::TcpStream;

use crate::{Error, ErrorKind};

pub(crate) type TlsStream<S = TcpStream> = S;

#[derive(Clone)]
pub(crate) enum Tls {}

impl Tls {
    pub(crate) fn load(_cert: &Path, _key: &Path, _ca: &Path) -> Result<Self, Error> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "TLS is asked for, but this build lacks the `tls` feature",
        ))
    }

    pub(crate) async fn connect(self, _: TcpStream) -> io::Result<TlsStream> {
        match self {}
    }

    pub(crate) async fn accept(self, _: TcpStream) -> io::Result<TlsStream> {
        match self {}
    }
}

pub(crate) fn socket<S>(stream: &TlsStream<S>) -> &S {
    stream
}

pub(crate) fn explain(error: io::Error) -> io::Error {
    error
}
