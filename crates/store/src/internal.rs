//! What the other Musterpoint crates need from this one. It is not API.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};

use musterpoint_acceptor::{Acceptor, Cidr, Endpoint, Error, ToEndpoint};

pub use crate::origin::{Origin, Origins};
pub use crate::token::{nonce, token_text};

/// The blocks in `MUSTERPOINT_ALLOW`, if that is set.
///
/// # Errors
///
/// If one is malformed.
pub fn allowed_by_variable() -> io::Result<Option<Vec<Cidr>>> {
    let text = std::env::var_os("MUSTERPOINT_ALLOW").unwrap_or_default();
    let blocks = (text.to_string_lossy().split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|block| !block.is_empty())
        .map(str::parse)
        .collect::<Result<Vec<Cidr>, _>>();
    match blocks {
        Ok(blocks) => Ok(Some(blocks).filter(|blocks| !blocks.is_empty())),
        Err(error) => {
            Err(io::Error::new(io::ErrorKind::InvalidInput, format!("MUSTERPOINT_ALLOW: {error}")))
        }
    }
}

/// Binds so that other hosts can come by the same name. Debian maps a host's own to 127.0.1.1, and
/// such a name stands for every interface here.
///
/// # Errors
///
/// As for [`Acceptor::bind`].
pub async fn bind_reachable(endpoint: impl ToEndpoint) -> Result<Acceptor, Error> {
    let named = endpoint.to_endpoint_list().and_then(Endpoint::try_from);
    // Such as `localhost.localdomain` and `ip6-loopback`, which say what they are.
    let means_loopback = |name: String| name.contains("localhost") || name.contains("loopback");
    let is_any_port = named.as_ref().is_ok_and(|name| name.ports() == (0..=0));
    let is_for_others =
        named.is_ok_and(|name| name.socket_addr().is_none() && !means_loopback(name.host()));
    let acceptor = Acceptor::bind(endpoint).await?;
    if !(is_for_others && is_loopback_only(&acceptor)) {
        return Ok(acceptor);
    }
    let port = if is_any_port { 0 } else { acceptor.local_addr().port() };
    let everywhere = SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
    drop(acceptor);
    Acceptor::bind(everywhere).await
}

/// Whether no other host can reach it.
pub fn is_loopback_only(acceptor: &Acceptor) -> bool {
    acceptor.local_addrs().iter().all(|addr| addr.ip().to_canonical().is_loopback())
}
