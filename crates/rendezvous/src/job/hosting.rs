//! Where a node listens when it hosts the coordinator, or a round's store.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Weak};
use std::time::Duration;

use musterpoint_acceptor::{Acceptor, Endpoint};
use musterpoint_connector::{EndpointList, Outcome, Retry};
use musterpoint_store::status::NodeState;
use musterpoint_store::{Server, ServerBuilder};
use musterpoint_util::timeout;

use super::JobBuilder;
use crate::error::Cause;
use crate::host::{Host, POLL};

/// How often a node looks again whether the coordinator's place is free.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A large job's status takes a few milliseconds to collect.
const STATUS_INTERVAL: Duration = Duration::from_millis(50);

/// Whether a node hosts its job's coordinator. At a fixed address, it does so only until it is a
/// member or a spare.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hosting {
    /// It only dials.
    Never,
    /// It does if the address is one of this host's, and nobody answers there. For a name other
    /// than `localhost`, it listens on every interface.
    IfLocal,
    /// It does if the port is free, whosever the address is, as behind a router.
    Always,
}

/// A fresh store for the next round, with the address that its members are told.
pub(super) struct Offer {
    pub(super) store: Offered,
    /// `None` stands for the coordinator's.
    pub(super) address: Option<Endpoint>,
    pub(super) is_loopback: bool,
}

pub(super) enum Offered {
    Own(Server),
    Coordinator(Weak<Server>),
}

impl Offered {
    pub(super) fn into_store(self) -> Option<Arc<Server>> {
        match self {
            Self::Own(store) => Some(Arc::new(store)),
            Self::Coordinator(store) => store.upgrade(),
        }
    }
}

/// Makes the coordinator that this node hosts as good as a fresh store.
pub(super) async fn offer_coordinator(
    job: &JobBuilder,
    coordinator: Arc<Server>,
) -> Result<Offer, Cause> {
    let clearing = async {
        while !coordinator.try_clear_keys() {
            tokio::time::sleep(POLL).await;
        }
    };
    // Only a flood of new clients could make it take so long.
    timeout(job.silence, clearing).await.map_err(|_| Cause::KeysInUse)?;
    Ok(Offer {
        store: Offered::Coordinator(Arc::downgrade(&coordinator)),
        address: None,
        is_loopback: false,
    })
}

/// One that nothing on this host listens on now.
pub(super) fn free_port() -> Option<u16> {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0))
        .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)));
    Some(listener.ok()?.local_addr().ok()?.port())
}

/// Opens a round's store. This node has reached the coordinator from `local` at `remote`, and the round's
/// nodes on other hosts, if it has any, reach it at `coordinator`.
pub(super) async fn offer_store(
    job: &JobBuilder,
    (mut local, remote): (SocketAddr, SocketAddr),
    coordinator: Option<IpAddr>,
) -> Result<Offer, Cause> {
    local.set_port(0);
    let (address, listen_on) = advertised(job).unwrap_or_else(|| match coordinator {
        // This is the coordinator's host, so the others know the way here.
        Some(ip) if local.ip().is_loopback() || local.ip() == remote.ip() => {
            (SocketAddr::new(ip, 0).into(), every_interface(0))
        }
        _ => (local.into(), local.into()),
    });
    let acceptor = Acceptor::bind(listen_on).await;
    let acceptor = acceptor.map_err(|error| Cause::Listen(io::Error::from(error).into()))?;
    let bound = acceptor.local_addr();
    // The lead's own workers connect to that address, and so from it.
    let own = [local.ip()].into_iter().chain(address.socket_addr().map(|addr| addr.ip()));
    Ok(Offer {
        store: Offered::Own(round_store(job, own).listen(acceptor)),
        address: Some(address.with_port(bound.port())),
        // A loopback address that was asked for stays, whoever else is in the round.
        is_loopback: bound.ip().is_loopback() && coordinator.is_none(),
    })
}

/// Opens the store of a job that has one node. `address` may be any of this host's, or one that
/// forwards to it, and its port may be 0.
pub(super) async fn offer_store_at(job: &JobBuilder, address: &Endpoint) -> Result<Offer, Cause> {
    let place =
        if is_loopback(address) { address.clone() } else { every_interface(address.port()) };
    let acceptor = Acceptor::bind(place).await;
    let acceptor = acceptor.map_err(|error| Cause::Listen(io::Error::from(error).into()))?;
    let address = address.with_port(acceptor.local_addr().port());
    let store = Offered::Own(round_store(job, own_addresses()).in_node().listen(acceptor));
    Ok(Offer { store, address: Some(address), is_loopback: false })
}

/// They are looked up only if they are used.
fn own_addresses() -> impl Iterator<Item = IpAddr> {
    std::iter::once_with(if_addrs::get_if_addrs).flatten().flatten().map(|interface| interface.ip())
}

fn coordinator_store(job: &JobBuilder) -> ServerBuilder {
    if job.has_one_port { round_store(job, own_addresses()) } else { job.store() }.in_node()
}

/// An allow-list is given this host's `own` addresses too.
fn round_store(job: &JobBuilder, own: impl Iterator<Item = IpAddr>) -> ServerBuilder {
    match job.allowed {
        Some(_) => job.store().allow(own.filter_map(|ip| ip.to_string().parse().ok())),
        None => job.store().for_round(),
    }
}

/// The host that this node was told to advertise, and where it listens for that.
pub(super) fn advertised(job: &JobBuilder) -> Option<(Endpoint, Endpoint)> {
    let advertised = Endpoint::new(job.advertised.as_ref()?, 0).ok()?;
    // The address may be that of a router, which forwards to any of ours.
    let listen_on = if is_loopback(&advertised) { advertised.clone() } else { every_interface(0) };
    Some((advertised, listen_on))
}

/// Listens for a coordinator that this node may be elected to host. Gives the address for the others.
#[cfg(feature = "etcd")]
pub(super) async fn listen_as_candidate(
    job: &JobBuilder,
    etcd: &EndpointList,
    limit: Duration,
) -> io::Result<(Acceptor, Endpoint)> {
    let (address, listen_on) = match advertised(job) {
        Some(advertised) => advertised,
        None => {
            let connector = job.connector.clone().retry(Retry::never()).within(limit);
            let look =
                async |stream: tokio::net::TcpStream, member| Ok((stream.local_addr()?, member));
            let (local, member) = connector.connect_with_endpoint(etcd, look).await?;
            let local = Endpoint::from(local).with_port(0);
            // The name leads to this host, so the others know the way here by it.
            let is_own_name = is_loopback(&local) && !is_loopback(&member);
            if is_own_name { (member, every_interface(0)) } else { (local.clone(), local) }
        }
    };
    let acceptor = Acceptor::bind(listen_on).await?;
    let address = address.with_port(acceptor.local_addr().port());
    Ok((acceptor, address))
}

/// Keeps a store up until its clients have read why it has ended, and have gone.
pub(super) async fn wait_for_clients(store: Option<Arc<Server>>, at_most: Duration) {
    let waiting = async {
        while store.as_ref().is_some_and(|store| store.totals().clients > 0) {
            tokio::time::sleep(POLL).await;
        }
    };
    _ = timeout(at_most, waiting).await;
}

/// Waits until no node at this coordinator is stopping the work of a round that has ended.
pub(super) async fn wait_for_stopping_nodes(coordinator: Weak<Server>, at_most: Duration) {
    let is_needed = |coordinator: Arc<Server>| {
        let mut nodes = coordinator.status().jobs.into_iter().flat_map(|job| job.nodes);
        nodes.any(|node| node.state == NodeState::Stopping)
    };
    let waiting = async {
        while coordinator.upgrade().is_some_and(is_needed) {
            tokio::time::sleep(STATUS_INTERVAL).await;
        }
    };
    _ = timeout(at_most, waiting).await;
}

/// Hosts the coordinator at a fixed address. Gives `None` if that is left to others.
pub(super) async fn host_coordinator(
    job: &JobBuilder,
    coordinator: &EndpointList,
    choice: Hosting,
) -> Option<Result<Host, Cause>> {
    let first = &coordinator[0];
    let place = if is_loopback(first) && !job.hosts_everywhere {
        first.clone()
    } else {
        every_interface(first.port())
    };
    match choice {
        Hosting::Never => None,
        Hosting::IfLocal => host_if_local(job, coordinator).await.map(Ok),
        Hosting::Always => Some(host_once_free(job, place).await),
    }
}

/// If the port's holder is a `musterpoint serve`, the caller reaches that first.
async fn host_once_free(job: &JobBuilder, place: Endpoint) -> Result<Host, Cause> {
    let mut tries = 0;
    loop {
        match Host::start(place.clone(), coordinator_store(job)).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                tries += 1;
                if tries == 2 {
                    tracing::warn!(%error, "waiting for the coordinator's port to fall free");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            started => return started.map_err(|error| Cause::Listen(error.into())),
        }
    }
}

/// Hosts it as soon as nobody else does, unless it belongs on another host.
async fn host_if_local(job: &JobBuilder, coordinator: &EndpointList) -> Option<Host> {
    let connector = job.connector.clone().retry(Retry::never()).within(job.silence);
    let mut has_warned = false;
    loop {
        if let Err(error) = connector.connect(coordinator).await {
            let own = error.outcomes().iter().find(|outcome| outcome.addr().is_some_and(is_own));
            match own.map(Outcome::endpoint) {
                Some(own) => {
                    match Host::start(place_for_coordinator(job, own), coordinator_store(job)).await
                    {
                        Ok(host) => return Some(host),
                        // Another node on this host has just taken the place.
                        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                        Err(error) if !std::mem::replace(&mut has_warned, true) => {
                            tracing::warn!(%error, "cannot host the coordinator");
                        }
                        Err(_) => {}
                    }
                }
                // A name that has no address yet may turn out to be ours.
                None if error.outcomes().iter().any(|outcome| outcome.addr().is_none()) => {}
                None => return None,
            }
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// On its own host, a name often has another address than elsewhere, such as 127.0.1.1.
fn place_for_coordinator(job: &JobBuilder, endpoint: &Endpoint) -> Endpoint {
    let is_exact = endpoint.socket_addr().is_some() || is_loopback(endpoint);
    if is_exact && !job.hosts_everywhere {
        endpoint.clone()
    } else {
        every_interface(endpoint.port())
    }
}

fn is_own(addr: SocketAddr) -> bool {
    let ip = addr.ip().to_canonical();
    ip.is_loopback() || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|i| i.ip() == ip))
}

pub(super) fn is_loopback(endpoint: &Endpoint) -> bool {
    endpoint.socket_addr().map_or(endpoint.host() == "localhost", |addr| addr.ip().is_loopback())
}

fn every_interface(port: u16) -> Endpoint {
    SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into()
}
