use std::net::SocketAddr;
use std::{fmt, io};

use musterpoint_socket::{Endpoint, EndpointError};
use musterpoint_util::{IoCause, debug_as_display};

/// A socket that could not be bound or adopted. The message lists each address with its reason.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Cause);

debug_as_display!(Error);

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The endpoint is malformed.
    InvalidEndpoint,
    /// The name has no usable address.
    Lookup,
    /// The port, every port of the range, or the path is taken.
    AddrInUse,
    /// The inherited descriptor is not a bound TCP socket on the expected port.
    UnsuitableSocket,
    /// The system refused for another reason.
    Io,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Endpoint(EndpointError),
    #[error("cannot listen on {endpoint}: finding its address failed: {source}")]
    Lookup { endpoint: Endpoint, source: IoCause },
    #[error("cannot listen on {endpoint}{}:{errors}", range_note(endpoint, errors))]
    Bind { endpoint: Endpoint, errors: BindErrors, source: Option<IoCause> },
    #[cfg(unix)]
    #[error("cannot listen on {endpoint}: {source}")]
    Unix { endpoint: Endpoint, source: IoCause },
    #[error("cannot listen on the inherited descriptor: {0}")]
    Unsuitable(&'static str),
    #[error("cannot listen on the inherited descriptor: it is on port {port}, not {expected}")]
    WrongPort { port: u16, expected: u16 },
    #[error("cannot listen: {0}")]
    Io(#[source] IoCause),
}

impl Cause {
    pub(crate) fn bind(endpoint: Endpoint, errors: BindErrors) -> Self {
        let source = errors.0.last().map(|(_, last)| io::Error::from(last.kind()).into());
        Self::Bind { endpoint, errors, source }
    }

    #[cfg(unix)]
    pub(crate) fn unix(endpoint: &Endpoint, error: io::Error) -> Self {
        Self::Unix { endpoint: endpoint.clone(), source: error.into() }
    }

    pub(crate) fn io(error: io::Error) -> Self {
        Self::Io(error.into())
    }
}

fn range_note(endpoint: &Endpoint, errors: &BindErrors) -> &'static str {
    if endpoint.ports().len() > 1 && errors.any_in_use() { " (every port is in use)" } else { "" }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Cause::Endpoint(_) => ErrorKind::InvalidEndpoint,
            Cause::Lookup { .. } => ErrorKind::Lookup,
            Cause::Bind { errors, .. } if errors.any_in_use() => ErrorKind::AddrInUse,
            #[cfg(unix)]
            Cause::Unix { source, .. } => match source.kind() {
                io::ErrorKind::AddrInUse => ErrorKind::AddrInUse,
                _ => ErrorKind::Io,
            },
            Cause::Unsuitable(_) | Cause::WrongPort { .. } => ErrorKind::UnsuitableSocket,
            Cause::Bind { .. } | Cause::Io(_) => ErrorKind::Io,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error.0 {
            Cause::Bind { errors, .. } if errors.any_in_use() => io::ErrorKind::AddrInUse,
            Cause::Bind { errors, .. } => {
                errors.0.last().map_or(io::ErrorKind::Other, |(_, error)| error.kind())
            }
            Cause::Lookup { source, .. } | Cause::Io(source) => source.kind(),
            #[cfg(unix)]
            Cause::Unix { source, .. } => source.kind(),
            _ => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

/// The addresses that could not be bound on the last port tried.
#[derive(Debug, Default)]
pub(crate) struct BindErrors(pub(crate) Vec<(SocketAddr, io::Error)>);

impl BindErrors {
    pub(crate) fn record<T>(&mut self, addr: SocketAddr, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push((addr, error))).ok()
    }

    pub(crate) fn any_in_use(&self) -> bool {
        self.0.iter().any(|(_, error)| match error.kind() {
            io::ErrorKind::AddrInUse => true,
            // Windows says this of a port that is held exclusively, or that it has set aside.
            io::ErrorKind::PermissionDenied => cfg!(windows),
            _ => false,
        })
    }
}

impl fmt::Display for BindErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(addr, error)| write!(f, "\n  {addr}: {error}"))
    }
}
