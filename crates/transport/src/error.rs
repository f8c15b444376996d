use std::io;

/// TLS settings that cannot be used. Nothing falls back to plain text.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The settings are incomplete or malformed.
    InvalidSettings,
    /// A file cannot be read, or does not hold what it should.
    InvalidFile,
    /// A setting asks for something that this build cannot do.
    Unsupported,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    #[cfg(feature = "tls")]
    pub(crate) fn in_file(
        what: &str,
        path: &std::path::Path,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        let source = source.into();
        let message = format!("cannot use {path:?} as the TLS {what}: {source}");
        Self { kind: ErrorKind::InvalidFile, message, source: Some(source) }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}
