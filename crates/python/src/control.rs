//! Steers a job from outside.

use musterpoint::rendezvous;
use pyo3::prelude::*;

use crate::arguments::{Seconds, destination, invalid, is_etcd, security};
use crate::call::Call;
use crate::error::of_group;
use crate::process::connector;

/// Gives `order` to a job, and gives what has happened in words. Only the last three take a `host`.
#[pyfunction]
pub(crate) fn steer(
    store: &str,
    job: Option<String>,
    timeout: Seconds,
    order: String,
    host: String,
) -> PyResult<Call> {
    let control = match is_etcd(store) {
        true => rendezvous::JobControl::with_etcd(
            store.parse().and_then(rendezvous::Etcd::or_env).map_err(invalid)?,
        ),
        false => rendezvous::JobControl::new(destination(store)?).map_err(of_group)?,
    };
    let control = control.timeout(timeout.0).connector(connector()?).security(security()?);
    let control = job.into_iter().fold(control, rendezvous::JobControl::job);
    Ok(Call::new(async move {
        let effect = match &*order {
            "stop" => control.stop().await,
            "restart" => control.restart().await,
            "drain" => control.drain(&host).await,
            "force_drain" => control.force_drain(&host).await,
            _ => control.undrain(&host).await,
        };
        effect.map(|effect| effect.to_string()).map_err(of_group)
    }))
}
