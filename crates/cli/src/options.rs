//! Options and value formats that several commands share.

use std::str::FromStr;
use std::time::Duration;

use musterpoint::acceptor::Cidr;
use musterpoint::rendezvous::{Registry, RegistryBuilder};
use musterpoint::socket::internal::host_and_port;
use musterpoint::store::internal::allowed_by_variable;
use musterpoint::store::{Client, ClientBuilder};
use musterpoint::{Endpoint, EndpointList};
use musterpoint_launcher::Location;

use crate::failure::{Failure, Result};
use crate::location;
use crate::tls::TlsOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreOptions {
    /// The store to use, or a list of where it may be. For jobs, discovery and locks, also etcd://HOST:PORT,… [default: $MUSTERPOINT_STORE, then $MASTER_ADDR and $MASTER_PORT, then
    /// 127.0.0.1:29500]
    #[arg(long, global = true, value_name = "ENDPOINT", value_parser = location::Parser)]
    store: Option<Location>,
    #[command(flatten)]
    pub(crate) tls: TlsOptions,
}

impl StoreOptions {
    pub(crate) fn endpoint(&self) -> Result<EndpointList> {
        match self.given_or(None)? {
            Location::Store(endpoints) => Ok(endpoints),
            Location::Etcd(etcd) => Err(Failure::usage(format!(
                "{etcd} is for jobs, discovery and locks; this command needs a store's own address"
            ))),
        }
    }

    /// That of `--store`, whatever the variables say.
    #[cfg(unix)]
    pub(crate) fn stated(&self) -> Result<Option<Location>> {
        self.store.as_ref().map(|_| self.location_or(None)).transpose()
    }

    /// `default` stands in for the host and the port that no flag or variable gives.
    pub(crate) fn location_or(&self, default: Option<Endpoint>) -> Result<Location> {
        Ok(match self.given_or(default)? {
            Location::Etcd(etcd) => {
                Location::Etcd(Box::new(etcd.or_env().map_err(Failure::usage)?))
            }
            store => store,
        })
    }

    fn given_or(&self, default: Option<Endpoint>) -> Result<Location> {
        let text = match (&self.store, variable("MUSTERPOINT_STORE")) {
            (Some(location), _) => return Ok(location.clone()),
            (None, Some(text)) => text,
            (None, None) => {
                let (host, port) =
                    default.map_or(("127.0.0.1".into(), 29500), |d| (d.host(), d.port()));
                return Ok(Location::Store(master(host, port)?.into()));
            }
        };
        location::parse(&text)
            .map_err(|error| Failure::usage(format!("MUSTERPOINT_STORE: {error}")))
    }

    pub(crate) fn registry(&self, builder: RegistryBuilder) -> Result<Registry> {
        let registry = match self.location_or(None)? {
            Location::Store(endpoints) => builder.security(self.tls.security()?).open(endpoints),
            Location::Etcd(_) if self.tls.files()?.is_some() => {
                return Err(Failure::usage(
                    "the --tls flags are for our store; etcd's TLS comes from ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY",
                ));
            }
            Location::Etcd(etcd) => builder.open_etcd(*etcd),
        };
        registry.map_err(Failure::usage)
    }

    pub(crate) fn client(&self, timeout: Duration) -> Result<ClientBuilder> {
        Ok(Client::builder().timeout(timeout).security(self.tls.security()?))
    }
}

/// `MASTER_ADDR` and `MASTER_PORT`, with the defaults for either.
fn master(host: String, port: u16) -> Result<Endpoint> {
    let stated = match variable("MASTER_PORT") {
        Some(text) if text.contains("://") => return Err(service_link_error(&text)),
        stated => stated,
    };
    let host = variable("MASTER_ADDR").unwrap_or(host);
    host_and_port(&host, stated.as_deref(), port)
        .map_err(|error| Failure::usage(format!("MASTER_ADDR and MASTER_PORT: {error}")))
}

/// The address in such a value is that of some other service, so it must not be used instead.
fn service_link_error(master_port: &str) -> Failure {
    Failure::usage(format!(
        "MASTER_PORT is {master_port:?}, and must be a port number. Kubernetes sets it to such a \
         URL when a service is named \"master\"; set MASTER_PORT in the pod's manifest, rename \
         that service, or give --store"
    ))
}

/// An environment variable, with an empty one taken as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

/// `--allow`, or else `MUSTERPOINT_ALLOW`.
pub(crate) fn allowed(flag: &[Cidr]) -> Result<Vec<Cidr>> {
    match flag {
        [] => Ok(allowed_by_variable().map_err(Failure::usage)?.unwrap_or_default()),
        given => Ok(given.into()),
    }
}

/// A number, which may have the white space that `wc` or a file leaves around it.
pub(crate) fn number<T: FromStr<Err: std::fmt::Display>>(
    text: &str,
) -> std::result::Result<T, String> {
    text.trim().parse().map_err(|error| format!("{error}"))
}

/// The name of a job, a group or a lock. An empty one would be shared with whoever makes the same mistake.
pub(crate) fn name(text: &str) -> std::result::Result<String, &'static str> {
    match text.trim() {
        "" => Err("the name is empty; is a shell variable unset?"),
        _ => Ok(text.into()),
    }
}

/// `30s`, `500ms`, `1h 30m`, or a bare number of seconds.
pub(crate) fn duration(text: &str) -> std::result::Result<Duration, String> {
    let (text, lower) = (text.trim(), text.trim().to_lowercase());
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("M could be months or minutes; for minutes, write {lower}"));
    }
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&lower).ok(),
    };
    duration.ok_or("write a duration such as 500ms, 30s, 5m or 1h".into())
}

/// A [`duration`] for a limit that nothing could meet at 0, which users write for "none".
pub(crate) fn time_limit(text: &str) -> std::result::Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => {
            Err("0 would end everything at once; for the default, leave the flag out".into())
        }
        limit => Ok(limit),
    }
}

/// `512MiB`, `2GB`, or a bare number of bytes.
pub(crate) fn size(text: &str) -> std::result::Result<usize, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    let size = size.map_err(|_| "write a size such as 512MiB or 2GB")?;
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}
