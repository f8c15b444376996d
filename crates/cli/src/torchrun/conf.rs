//! torchrun's `--rdzv-conf`.

use std::time::Duration;

use musterpoint::rendezvous::Etcd;

use super::Flags;
use crate::failure::{Failure, Result};
use crate::options::duration;

/// torchrun's defaults, for when only one of the two factors of the silence is given.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEP_ALIVE_ATTEMPTS: u32 = 3;

/// What `--rdzv-conf` says.
#[derive(Default)]
pub(super) struct Conf {
    /// The key that the back end has for forming a round, and the longest of the other two.
    pub(super) join_timeout: Option<Duration>,
    pub(super) other_timeout: Option<Duration>,
    pub(super) settle: Option<Duration>,
    keep_alive_interval: Option<Duration>,
    keep_alive_attempts: Option<u32>,
    pub(super) is_host: Option<bool>,
    is_https: Option<bool>,
    cert: Option<String>,
    key: Option<String>,
    ca: Option<String>,
    etcd_prefix: String,
}

impl Conf {
    pub(super) fn parse(flags: &Flags) -> Result<Self> {
        let mut conf = Self::default();
        let backend = flags.rdzv_backend.as_str();
        let join_key =
            if ["static", "etcd"].contains(&backend) { "timeout" } else { "join_timeout" };
        for pair in &flags.rdzv_conf.0 {
            conf.set(pair, join_key, backend.starts_with("etcd"))
                .map_err(|error| Failure::usage(format!("--rdzv-conf {pair}: {error}")))?;
        }
        conf.settle = flags.settle.or(conf.settle);
        conf.is_host = if flags.no_host { Some(false) } else { conf.is_host };
        Ok(conf)
    }

    fn set(
        &mut self,
        pair: &str,
        join_key: &str,
        is_etcd: bool,
    ) -> std::result::Result<(), String> {
        let (key, value) = pair.split_once('=').ok_or("write KEY=VALUE")?;
        match (key.trim(), value.trim()) {
            (key, value) if key == join_key => self.join_timeout = Some(duration(value)?),
            // One deadline covers reaching the coordinator and waiting for the others.
            ("timeout" | "join_timeout" | "read_timeout", value) => {
                self.other_timeout = self.other_timeout.max(Some(duration(value)?));
            }
            ("last_call_timeout", value) => self.settle = Some(duration(value)?),
            ("keep_alive_interval", value) => self.keep_alive_interval = Some(duration(value)?),
            ("keep_alive_max_attempt", value) => {
                self.keep_alive_attempts = Some(value.parse().map_err(|_| "write a whole number")?);
            }
            ("is_host", value) => {
                self.is_host = Some(match value.to_lowercase().as_str() {
                    "1" | "true" | "t" | "yes" | "y" => true,
                    "0" | "false" | "f" | "no" | "n" => false,
                    _ => return Err("write 0 or 1".into()),
                });
            }
            // These bound steps that take no time here.
            ("close_timeout" | "heartbeat_timeout" | "cas_backoff_max_seconds", value) => {
                duration(value)?;
            }
            ("store_type", value) if value.eq_ignore_ascii_case("tcp") => {}
            ("protocol", value) if is_etcd => {
                self.is_https = Some(match value.to_lowercase().as_str() {
                    "https" => true,
                    "http" => false,
                    _ => return Err("write http or https".into()),
                });
            }
            ("cert" | "ssl_cert", path) if is_etcd => self.cert = Some(path.into()),
            ("key" | "ssl_cert_key", path) if is_etcd => self.key = Some(path.into()),
            ("cacert" | "ca_cert", path) if is_etcd => self.ca = Some(path.into()),
            ("etcd_prefix", prefix) if is_etcd => self.etcd_prefix = prefix.into(),
            ("store_type", _) => return Err("this is not supported".into()),
            // torchrun ignores them, so scripts have them.
            (key, _) => tracing::warn!("--rdzv-conf: {key:?} has no effect"),
        }
        Ok(())
    }

    /// The cluster at `endpoint`, for the two etcd back ends.
    pub(super) fn etcd(&self, endpoint: &str) -> Result<Etcd> {
        let members = if endpoint.is_empty() { "localhost" } else { endpoint };
        let etcd: Etcd = (format!("etcd://{members}/{}", self.etcd_prefix).parse())
            .map_err(|error| Failure::usage(format!("--rdzv-endpoint: {error}")))?;
        let etcd = match (&self.cert, &self.key, &self.ca, self.is_https) {
            (.., Some(false)) | (None, None, None, None) => Ok(etcd),
            (None, None, Some(ca), _) => etcd.tls(ca),
            (Some(cert), key, Some(ca), _) => {
                etcd.mutual_tls(cert, key.as_ref().unwrap_or(cert), ca)
            }
            (_, _, None, _) => {
                return Err(Failure::usage("--rdzv-conf: TLS needs etcd's CA, as ca_cert=FILE"));
            }
            (None, Some(_), ..) => {
                return Err(Failure::usage(
                    "--rdzv-conf: the key needs its certificate, as ssl_cert=FILE",
                ));
            }
        };
        etcd.and_then(Etcd::or_env).map_err(Failure::usage)
    }

    pub(super) fn silence(&self) -> Option<Duration> {
        let interval =
            self.keep_alive_interval.or(self.keep_alive_attempts.and(Some(KEEP_ALIVE_INTERVAL)))?;
        Some(interval.saturating_mul(self.keep_alive_attempts.unwrap_or(KEEP_ALIVE_ATTEMPTS)))
    }
}
