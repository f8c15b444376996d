use std::net::IpAddr;
use std::str::FromStr;
use std::{fmt, io};

use ipnet::{IpNet, Ipv4Net};
use musterpoint_util::debug_as_display;

/// A block of addresses, written `10.0.0.0/8`, `fd00::/8` or as one address.
///
/// ```
/// let block: musterpoint_acceptor::Cidr = "127.0.0.1".parse()?;
/// assert_eq!(block.to_string(), "127.0.0.1/32");
/// # Ok::<(), musterpoint_acceptor::CidrError>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cidr(IpNet);

/// Text that is not a [`Cidr`].
#[derive(Clone, thiserror::Error)]
#[error("invalid address block {0:?}: write it as in 10.0.0.0/8, fd00::/8 or 127.0.0.1")]
pub struct CidrError(String);

debug_as_display!(CidrError);

impl Cidr {
    /// Whether `ip` is in this block. An IPv4-mapped IPv6 address counts as IPv4.
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&ip.to_canonical())
    }
}

impl FromStr for Cidr {
    type Err = CidrError;

    fn from_str(text: &str) -> Result<Self, CidrError> {
        let text = text.trim();
        let net = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let net = net.map_err(|_| CidrError(text.to_owned()))?;
        // Peers are reported as IPv4, so `::ffff:10.0.0.0/104` would otherwise match nobody.
        let unmapped = match (net.addr().to_canonical(), net.prefix_len().checked_sub(96)) {
            (IpAddr::V4(ip), Some(prefix_len)) => Ipv4Net::new(ip, prefix_len).ok(),
            _ => None,
        };
        Ok(Self(unmapped.map_or(net, IpNet::V4)))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<CidrError> for io::Error {
    fn from(error: CidrError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Cidr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Cidr {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
