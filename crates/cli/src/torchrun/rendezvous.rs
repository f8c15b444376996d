//! torchrun's back ends, as a local job or one around a coordinator.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use musterpoint::Endpoint;
use musterpoint::rendezvous::internal::as_torchrun;
use musterpoint::rendezvous::{Hosting, Job};
use musterpoint::socket::host_name;
use musterpoint::socket::internal::{host_and_port, with_default_port};
use musterpoint_launcher::Location;
use musterpoint_launcher::{Cluster, Nodes};

use super::Flags;
use super::conf::Conf;
use super::flags::or_variable;
use crate::failure::{Failure, Result};
use crate::run::{on_loopback, random_name};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const LAST_CALL_TIMEOUT: Duration = Duration::from_secs(30);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

/// The job's name, and where it runs. `store` takes the place of the back end and its endpoint.
pub(super) async fn choose(flags: &Flags, store: Option<Location>) -> Result<(String, Nodes)> {
    let (conf, endpoint) = (Conf::parse(flags)?, flags.rdzv_endpoint.trim());
    let (name, most) = (flags.rdzv_id.clone(), *flags.nnodes.end());
    let local_addr = flags.local_addr.as_deref().map(str::trim).filter(|host| !host.is_empty());
    let on_free_port = || match local_addr {
        Some(host) => Endpoint::new(host, 0).map(Nodes::Local).map_err(wrong("--local-addr")),
        None => Ok(on_loopback()),
    };
    let (mut job, coordinator, is_host) = match flags.rdzv_backend.as_str() {
        _ if flags.standalone && *flags.nnodes.start() > 1 => {
            return Err(Failure::usage(
                "--standalone runs on one node, and --nnodes asks for more",
            ));
        }
        _ if flags.standalone => return Ok((random_name(), on_free_port()?)),
        _ if let Some(store) = store => {
            let job = Job::builder(&name, flags.nnodes.clone());
            match flags.node_rank {
                Some(rank) if flags.rdzv_backend == "static" => {
                    (job.rank(rank), store, conf.is_host)
                }
                _ => (job, store, conf.is_host),
            }
        }
        "static" if flags.node_rank >= Some(most) => {
            return Err(Failure::usage(format!(
                "--node-rank must be below --nnodes, which is {most}"
            )));
        }
        "static" if most == 1 && endpoint.is_empty() && flags.master_port.is_none() => {
            return Ok((random_name(), on_free_port()?));
        }
        "static" => {
            let (master, rank) = (master(flags, endpoint)?, flags.node_rank.unwrap_or(0));
            if most == 1 {
                let is_known = resolves(&master).await;
                return Ok((
                    name,
                    Nodes::Local(if is_known { master } else { loopback(master.port()) }),
                ));
            }
            let job = as_torchrun(Job::builder(&name, most..=most).rank(rank), true);
            (job, meeting_at(master)?, Some(rank == 0 && !flags.no_host))
        }
        "c10d" => {
            warn_of_static_flags(flags);
            let endpoint = if endpoint.is_empty() { "localhost" } else { endpoint };
            let coordinator =
                with_default_port(endpoint, C10D_PORT).map_err(wrong("--rdzv-endpoint"))?;
            if coordinator.port() == 0 && *flags.nnodes.start() == 1 {
                return Ok((name, on_free_port()?));
            }
            let is_too_early =
                most == 1 && is_own_name(&coordinator) && !resolves(&coordinator).await;
            let coordinator = if is_too_early { loopback(coordinator.port()) } else { coordinator };
            (
                as_torchrun(Job::builder(&name, flags.nnodes.clone()), false),
                meeting_at(coordinator)?,
                conf.is_host,
            )
        }
        "etcd" | "etcd-v2" => {
            warn_of_static_flags(flags);
            let etcd = Location::Etcd(Box::new(conf.etcd(endpoint)?));
            (Job::builder(&name, flags.nnodes.clone()), etcd, conf.is_host)
        }
        other => {
            let message = format!(
                "--rdzv-backend {other:?} is not supported: use static, c10d, etcd or etcd-v2"
            );
            return Err(Failure::usage(message));
        }
    };
    job = job.hosting(match is_host {
        Some(true) => Hosting::Always,
        Some(false) => Hosting::Never,
        None => Hosting::IfLocal,
    });
    if let Some(host) = local_addr {
        job = job.advertise(host);
    }
    let timeout =
        conf.join_timeout.unwrap_or(JOIN_TIMEOUT).max(conf.other_timeout.unwrap_or_default());
    job = job.timeout(flags.timeout.unwrap_or(timeout));
    if let Some(settle) = conf.settle {
        job = job.settle(settle);
    }
    if let Some(silence) = flags.silence.or(conf.silence()) {
        job = job.silence_timeout(silence);
    }
    let finish = or_variable(flags.exit_barrier_timeout, "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")?;
    // An empty id is what an unset variable gives.
    let is_named = !["none", ""].contains(&name.trim());
    // Growing costs a second start, which a short wait at the first is meant to save.
    let first_settle =
        (conf.settle.is_none() && *flags.nnodes.start() < most).then_some(LAST_CALL_TIMEOUT);
    let finish_timeout = finish.unwrap_or(Duration::MAX);
    let cluster = Cluster { job, is_named, coordinator, first_settle, finish_timeout };
    Ok((name, Nodes::Distributed(Box::new(cluster))))
}

/// A pod's own name does not, until its service has taken it in.
async fn resolves(endpoint: &Endpoint) -> bool {
    let lookup = tokio::net::lookup_host((endpoint.host(), endpoint.port()));
    tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await.is_ok_and(|found| found.is_ok())
}

fn is_own_name(endpoint: &Endpoint) -> bool {
    endpoint.host().split('.').next() == host_name().split('.').next()
}

fn loopback(port: u16) -> Endpoint {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()
}

fn meeting_at(endpoint: Endpoint) -> Result<Location> {
    match endpoint.port() {
        0 => Err(Failure::usage("--rdzv-endpoint: several nodes cannot meet on port 0")),
        _ => Ok(Location::Store(endpoint.into())),
    }
}

fn master(flags: &Flags, endpoint: &str) -> Result<Endpoint> {
    if !endpoint.is_empty() {
        return endpoint.parse().map_err(wrong("--rdzv-endpoint"));
    }
    let host = flags.master_addr.as_deref().unwrap_or("127.0.0.1");
    match flags.master_port {
        // One node then takes a free port.
        Some(0) => Endpoint::new(host.trim(), 0).map_err(wrong("--master-addr")),
        port => host_and_port(host, port.map(|port| port.to_string()).as_deref(), STATIC_PORT)
            .map_err(wrong("--master-addr")),
    }
}

/// Scripts often pass these to every back end, so an error would break them for nothing.
fn warn_of_static_flags(flags: &Flags) {
    for (flag, is_given) in [
        ("--node-rank", flags.node_rank.is_some()),
        ("--master-addr", flags.master_addr.is_some()),
        ("--master-port", flags.master_port.is_some()),
    ] {
        if is_given {
            tracing::warn!(
                "{flag} has no effect with the {} back end, as under torchrun",
                flags.rdzv_backend
            );
        }
    }
}

fn wrong<E: std::fmt::Display>(flag: &str) -> impl Fn(E) -> Failure {
    move |error| Failure::usage(format!("{flag}: {error}"))
}
