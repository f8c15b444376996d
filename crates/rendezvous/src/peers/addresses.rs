//! Where a member listens, what it tells the others, and how they read that.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use musterpoint_acceptor::Endpoint;

/// A free port on the address from which this member reached the store.
pub(super) fn to_listen_on(local: SocketAddr, spans_hosts: bool) -> Endpoint {
    // This member is on the store's host, and remote members cannot reach its loopback address.
    let is_beside_store = local.ip().is_loopback() && spans_hosts;
    let addr = if is_beside_store { (Ipv6Addr::UNSPECIFIED, 0).into() } else { local };
    Endpoint::from(addr).with_port(0)
}

pub(super) fn to_advertise(
    stated: Option<Endpoint>,
    bound: SocketAddr,
    mut local: SocketAddr,
) -> Endpoint {
    match stated {
        Some(endpoint) if endpoint.port() != 0 => endpoint,
        Some(endpoint) => endpoint.with_port(bound.port()),
        // A member on the store's host leaves its address unspecified, for each dialer to fill in.
        None if bound.ip().is_unspecified() && !local.ip().is_loopback() => {
            local.set_port(bound.port());
            local.into()
        }
        None => bound.into(),
    }
}

/// The addresses at which to look for a member that has advertised `addr`.
///
/// A zone is an interface's index, which means nothing on another host. So a link-local address is
/// dialed on the interface that leads to the store, or else on each that has such an address.
pub(crate) fn to_dial(addr: SocketAddr, mut store: SocketAddr) -> Vec<SocketAddr> {
    match (addr, store) {
        _ if addr.ip().is_unspecified() && !store.ip().is_loopback() => {
            store.set_port(addr.port());
            vec![store]
        }
        (SocketAddr::V6(addr), _) if addr.ip().is_unicast_link_local() => {
            let zones = match store {
                SocketAddr::V6(store) if store.scope_id() != 0 => vec![store.scope_id()],
                _ => link_local_zones(),
            };
            let zoned = |zone| SocketAddrV6::new(*addr.ip(), addr.port(), 0, zone).into();
            zones.into_iter().map(zoned).collect()
        }
        _ => vec![addr],
    }
}

fn link_local_zones() -> Vec<u32> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    interfaces.filter(|i| i.ip().is_ipv6() && i.is_link_local()).filter_map(|i| i.index).collect()
}
