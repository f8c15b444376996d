use std::borrow::Cow;
use std::io;

use musterpoint_util::{Printable, debug_as_display};

/// Text that is not an endpoint. The message gives the cause and the right form.
#[derive(Clone, thiserror::Error)]
#[error("invalid endpoint \"{input}\": {advice}")]
pub struct EndpointError {
    input: String,
    kind: EndpointErrorKind,
    advice: Cow<'static, str>,
}

debug_as_display!(EndpointError);

/// What is wrong with an endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndpointErrorKind {
    /// There is no host.
    MissingHost,
    /// There is no port.
    MissingPort,
    /// The host is neither an address nor a possible name.
    InvalidHost,
    /// The port is not a number up to 65535 or an ascending range of them.
    InvalidPort,
    /// An IPv6 address has no brackets to set it apart from the port.
    MissingBrackets,
    /// The zone of an IPv6 address is not an interface of this host.
    UnknownZone,
    /// The path of a Unix socket is too long, or has a character that separates a list.
    InvalidPath,
    /// The scheme is neither `tcp` nor `unix`, or is `unix` where only TCP will do.
    UnsupportedScheme,
    /// There are several endpoints where one is needed.
    UnexpectedList,
    /// A list has more than 64 endpoints.
    TooMany,
}

use EndpointErrorKind as Kind;

impl EndpointError {
    /// What is wrong.
    pub fn kind(&self) -> EndpointErrorKind {
        self.kind
    }

    pub(crate) fn new(input: &str, kind: Kind) -> Self {
        Self { input: Printable(input.as_bytes()).to_string(), kind, advice: kind.advice().into() }
    }

    /// Replaces the general advice for this kind of error.
    pub(crate) fn advising(self, advice: impl Into<Cow<'static, str>>) -> Self {
        Self { advice: advice.into(), ..self }
    }
}

impl Kind {
    fn advice(self) -> &'static str {
        match self {
            Self::MissingHost => {
                "the host is empty; write HOST:PORT, or *:PORT to listen on every interface"
            }
            Self::MissingPort => "the port is missing; write HOST:PORT, as in localhost:29500",
            Self::InvalidHost => {
                "the host is not an IP address or a host name; \
                 write it as in node-1:29500, 127.0.0.1:29500 or [::1]:29500"
            }
            Self::InvalidPort => {
                "the port must be a number from 0 to 65535, or a range such as 9000-9010"
            }
            Self::MissingBrackets => "an IPv6 address needs brackets, as in [::1]:29500",
            Self::UnknownZone => {
                "the zone after % is not an interface of this host; give its name or index"
            }
            Self::InvalidPath => "write the path as in unix:/run/app.sock",
            Self::UnsupportedScheme => "write HOST:PORT, tcp://HOST:PORT or unix:PATH",
            Self::UnexpectedList => "one HOST:PORT is needed here, and this is a list",
            Self::TooMany => "a list may have at most 64 endpoints, and this is one more",
        }
    }
}

impl From<EndpointError> for io::Error {
    fn from(error: EndpointError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}
