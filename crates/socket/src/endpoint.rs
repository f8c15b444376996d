use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use crate::{EndpointError, parse};

/// A host and a port, checked but not yet looked up, or the path of a Unix socket.
///
/// | Written as | Meaning |
/// |---|---|
/// | `host:80`, `tcp://host:80`, `('host', 80)` | A name |
/// | `127.0.0.1:80`, `[::1]:80`, `[fe80::1%eth0]:80` | An address, which no resolver sees |
/// | `*:80`, `[::]:80` | Every interface, over both families |
/// | `host:0` | Any free port, for listening |
/// | `host:9000-9010` | The first free port, both ends included, for listening |
/// | `unix:/run/app.sock`, `unix:app.sock` | A Unix socket. On Linux, `unix:@app` is an abstract one |
///
/// Surrounding white space, quotes and a byte-order mark are ignored, as is the case of a name.
///
/// ```
/// use musterpoint_socket::Endpoint;
///
/// let endpoint: Endpoint = "tcp://Node-1:9000-9010".parse()?;
/// assert_eq!((endpoint.host(), endpoint.ports()), ("node-1".into(), 9000..=9010));
/// # Ok::<(), musterpoint_socket::EndpointError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) host: Host,
    pub(crate) ports: RangeInclusive<u16>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Name(Box<str>),
    /// The port is always 0. An `IpAddr` could not hold the zone of a link-local address.
    Literal(SocketAddr),
    /// The path of a Unix socket.
    Unix(Box<str>),
}

impl Endpoint {
    /// Joins a host and a port that were given apart. An IPv6 host needs no brackets here.
    ///
    /// ```
    /// # use musterpoint_socket::Endpoint;
    /// assert_eq!(Endpoint::new("::1", 29500)?.to_string(), "[::1]:29500");
    /// # Ok::<(), musterpoint_socket::EndpointError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the host is empty, is neither an address nor a possible name, or has an unknown zone.
    pub fn new(host: &str, port: u16) -> Result<Self, EndpointError> {
        Ok(Self { host: parse::host_without_port(host)?, ports: port..=port })
    }

    /// The name or address, without brackets. A Unix socket's is `localhost`, as TLS needs a name.
    pub fn host(&self) -> String {
        match &self.host {
            Host::Name(name) => name.to_string(),
            Host::Literal(SocketAddr::V6(addr)) if addr.scope_id() != 0 => {
                format!("{}%{}", addr.ip(), addr.scope_id())
            }
            Host::Literal(addr) => addr.ip().to_string(),
            Host::Unix(_) => "localhost".into(),
        }
    }

    /// The port, or the first port of a range. A Unix socket's is 0.
    pub fn port(&self) -> u16 {
        *self.ports.start()
    }

    /// Every port that a listener may take.
    pub fn ports(&self) -> RangeInclusive<u16> {
        self.ports.clone()
    }

    /// The same host with another port. A Unix socket stays as it is.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        let port = if self.path().is_some() { 0 } else { port };
        Self { host: self.host.clone(), ports: port..=port }
    }

    /// The socket address, if the host is an IP address.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        let Host::Literal(mut addr) = self.host else { return None };
        addr.set_port(self.port());
        Some(addr)
    }

    /// The path, if this is a Unix socket.
    pub fn path(&self) -> Option<&Path> {
        if let Host::Unix(path) = &self.host { Some(Path::new(&**path)) } else { None }
    }

    pub(crate) fn unix(path: &str) -> Self {
        Self { host: Host::Unix(path.into()), ports: 0..=0 }
    }
}

/// An endpoint's [`path`](Endpoint::path) as the system takes it, where a NUL marks an abstract name.
#[cfg(unix)]
pub fn unix_address(path: &Path) -> std::path::PathBuf {
    match path.to_str().and_then(|text| text.strip_prefix('@')) {
        Some(name) if cfg!(target_os = "linux") => format!("\0{name}").into(),
        _ => path.into(),
    }
}

/// The endpoint of a Unix socket that is bound to `addr`.
#[cfg(unix)]
pub fn endpoint_of_unix(addr: &socket2::SockAddr) -> Option<Endpoint> {
    let name = || Some([b"@", addr.as_abstract_namespace()?].concat());
    let path = addr.as_pathname().map(|path| path.as_os_str().as_encoded_bytes().to_vec());
    Some(Endpoint::unix(&String::from_utf8_lossy(&path.or_else(name)?)))
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        parse::endpoint(text)
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(mut addr: SocketAddr) -> Self {
        let port = addr.port();
        addr.set_port(0);
        Self { host: Host::Literal(addr), ports: port..=port }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.socket_addr()) {
            (Host::Unix(path), _) => write!(f, "unix:{path}")?,
            (_, Some(addr)) => write!(f, "{addr}")?,
            (_, None) => write!(f, "{}:{}", self.host(), self.port())?,
        }
        if self.ports.len() > 1 {
            write!(f, "-{}", self.ports.end())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({self})")
    }
}
