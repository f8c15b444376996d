//! Options and value formats that several commands share.

use std::time::Duration;

use musterpoint::store::{Client, ClientBuilder};
use musterpoint::{Endpoint, EndpointList};
use musterpoint_launcher::Location;

use crate::failure::{Failure, Result};
use crate::location;
use crate::tls::TlsOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreOptions {
    /// The store to use, or a list of where it may be. For jobs, also etcd://HOST:PORT,… [default: $MUSTERPOINT_STORE, then $MASTER_ADDR and $MASTER_PORT, then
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
                "{etcd} is for run, status and stacks; this command needs a store's own address"
            ))),
        }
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
        let (source, text) = match (&self.store, variable("MUSTERPOINT_STORE")) {
            (Some(location), _) => return Ok(location.clone()),
            (None, Some(text)) => ("MUSTERPOINT_STORE", text),
            (None, None) => {
                let (host, port) =
                    default.map_or(("127.0.0.1".into(), 29500), |d| (d.host(), d.port()));
                let host = variable("MASTER_ADDR").unwrap_or(host);
                let port = variable("MASTER_PORT").unwrap_or(port.to_string());
                if port.contains("://") {
                    return Err(service_link_error(&port));
                }
                // This spelling takes an IPv6 host with or without brackets.
                ("MASTER_ADDR and MASTER_PORT", format!("({}, {})", host.trim(), port.trim()))
            }
        };
        location::parse(&text).map_err(|error| Failure::usage(format!("{source}: {error}")))
    }

    pub(crate) fn client(&self, timeout: Duration) -> Result<ClientBuilder> {
        Ok(Client::builder().timeout(timeout).security(self.tls.security()?))
    }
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

/// `30s`, `500ms`, `1h 30m`, or a bare number of seconds.
pub(crate) fn duration(text: &str) -> std::result::Result<Duration, String> {
    let text = text.trim();
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let duration = duration.ok_or("write a duration such as 500ms, 30s, 5m or 1h")?;
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        let minutes = text.replace('M', "m");
        tracing::warn!("in the duration {text:?}, M means months; for minutes, write {minutes:?}");
    }
    Ok(duration)
}

/// `512MiB`, `2GB`, or a bare number of bytes.
pub(crate) fn size(text: &str) -> std::result::Result<usize, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    let size = size.map_err(|_| "write a size such as 512MiB or 2GB")?;
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}
