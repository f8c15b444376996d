use std::path::Path;
use std::{env, fmt, io};

use tokio::net::TcpStream;

use crate::stream::Inner;
use crate::tls::Tls;
use crate::{Error, ErrorKind, Stream};

const PREFIX: &str = "TORCH_TCPSTORE_TLS_";
const FILES: [&str; 3] = ["CERT", "KEY", "CA"];

/// Whether a store and its clients use mutual TLS, and with which certificates.
///
/// The default is plain text.
///
/// ```no_run
/// use musterpoint_transport::Security;
///
/// let security = Security::mutual_tls("node.pem", "node.key", "ca.pem")?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Security(Option<Tls>);

impl Security {
    /// Plain text.
    pub fn none() -> Self {
        Self(None)
    }

    /// Mutual TLS from three PEM files, which are read now, and again when they change. It needs
    /// the `tls` feature.
    ///
    /// `cert` and `key` may be one file. The certificate serves as a client's and as a server's, so
    /// it needs both extended key usages or none.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidFile`] if a file is unreadable or damaged, if the key is encrypted, of
    /// an unsupported type or not the certificate's, or if the certificate or every CA has expired.
    /// [`ErrorKind::Unsupported`] without the `tls` feature.
    pub fn mutual_tls(
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        Tls::load(cert.as_ref(), key.as_ref(), ca.as_ref()).map(|tls| Self(Some(tls)))
    }

    /// Like [`mutual_tls`](Self::mutual_tls), from PEM text in memory.
    ///
    /// # Errors
    ///
    /// As for [`mutual_tls`](Self::mutual_tls).
    #[cfg(feature = "tls")]
    pub fn mutual_from_pem(
        cert: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
        ca: impl AsRef<[u8]>,
    ) -> Result<Self, Error> {
        Tls::from_pem(cert.as_ref(), key.as_ref(), ca.as_ref()).map(|tls| Self(Some(tls)))
    }

    /// What `TORCH_TCPSTORE_TLS_CERT`, `_KEY`, `_CA` and `_REQUIRE` ask for, as in PyTorch.
    ///
    /// White space is part of a value, and an empty variable counts as unset.
    ///
    /// ```no_run
    /// # async fn run() -> std::io::Result<()> {
    /// let security = musterpoint_transport::Security::from_env()?;
    /// println!("TLS is {}", if security.is_tls() { "on" } else { "off" });
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidSettings`] if only some of the files are set, or `_REQUIRE` is malformed
    /// or unmet. [`ErrorKind::Unsupported`] for any other variable with that prefix, such as
    /// PyTorch's pre-shared key. Otherwise as for [`mutual_tls`](Self::mutual_tls).
    pub fn from_env() -> Result<Self, Error> {
        let setting =
            |name| env::var_os(format!("{PREFIX}{name}")).filter(|value| !value.is_empty());
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidSettings, message));

        for (name, value) in env::vars_os() {
            if let Some(suffix) = name.to_string_lossy().strip_prefix(PREFIX)
                && !(value.is_empty() || suffix == "REQUIRE" || FILES.contains(&suffix))
            {
                let message =
                    format!("{PREFIX}{suffix} is not supported; use {PREFIX}CERT, _KEY and _CA");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let is_required = match setting("REQUIRE") {
            Some(value) if value != "0" && value != "1" => {
                return invalid(format!("{PREFIX}REQUIRE is {value:?}, and must be 0 or 1"));
            }
            value => value.is_some_and(|value| value == "1"),
        };
        match FILES.map(setting) {
            [Some(cert), Some(key), Some(ca)] => Self::mutual_tls(cert, key, ca),
            [None, None, None] if !is_required => Ok(Self::none()),
            [None, None, None] => {
                invalid(format!("{PREFIX}REQUIRE is 1, but no certificate is set"))
            }
            found => {
                let unset = FILES.iter().zip(found).filter(|(_, value)| value.is_none());
                let unset: Vec<_> = unset.map(|(name, _)| format!("{PREFIX}{name}")).collect();
                invalid(format!("mutual TLS also needs {}", unset.join(" and ")))
            }
        }
    }

    /// Whether this is TLS.
    pub fn is_tls(&self) -> bool {
        self.0.is_some()
    }

    /// Secures the calling side of a connection to a store or a member.
    #[doc(hidden)]
    pub fn connect(
        &self,
        stream: TcpStream,
    ) -> impl Future<Output = io::Result<Stream>> + Send + use<> {
        let tls = self.0.clone();
        async move {
            Ok(Stream(match tls {
                None => Inner::Plain(stream),
                // The TLS future takes kilobytes, which boxing keeps out of plain connections.
                Some(tls) => Inner::Tls(Box::pin(tls.connect(stream)).await?.into()),
            }))
        }
    }

    /// Secures the accepting side.
    #[doc(hidden)]
    pub fn accept(
        &self,
        stream: TcpStream,
    ) -> impl Future<Output = io::Result<Stream>> + Send + use<> {
        let tls = self.0.clone();
        async move {
            Ok(Stream(match tls {
                None => Inner::Plain(stream),
                Some(tls) => Inner::Tls(Box::pin(tls.accept(stream)).await?.into()),
            }))
        }
    }
}

impl fmt::Debug for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Security").field("is_tls", &self.is_tls()).finish()
    }
}
