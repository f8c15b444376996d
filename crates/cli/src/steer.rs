//! `stop`, `restart` and `drain`.

use std::time::Duration;

use musterpoint::rendezvous::internal::needs_force;
use musterpoint::rendezvous::{Effect, Error, JobControl};
use musterpoint_launcher::Location;

use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, name, time_limit};

#[derive(clap::Args)]
struct Target {
    /// The job's name, unless the coordinator has only one
    #[arg(long, value_name = "NAME", allow_hyphen_values = true, value_parser = name)]
    job: Option<String>,
    /// How long to wait for the effect
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = time_limit)]
    timeout: Duration,
}

/// End a job: its workers get their grace, and every launcher exits with 1
#[derive(clap::Args)]
#[command(after_help = "Example:\n  musterpoint stop --job training --store node-0:29400")]
pub(crate) struct StopArgs {
    #[command(flatten)]
    target: Target,
}

/// Start a job's workers again in a new round, which uses no restart
#[derive(clap::Args)]
#[command(after_help = "Example:\n  musterpoint restart --job training --store node-0:29400")]
pub(crate) struct RestartArgs {
    #[command(flatten)]
    target: Target,
}

/// Take a host out of a job and keep it out, which uses no restart
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  musterpoint drain gpu-17 --job training --store node-0:29400
  musterpoint drain gpu-17 --undo --job training --store node-0:29400")]
pub(crate) struct DrainArgs {
    /// The host's name, as `musterpoint status` shows it
    #[arg(value_parser = name)]
    host: String,
    /// Even if the job then has too few nodes, and waits for more
    #[arg(long)]
    force: bool,
    /// Let the host in again, if it is drained or excluded
    #[arg(long, conflicts_with = "force")]
    undo: bool,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn stop(args: StopArgs, store: StoreOptions) -> Result {
    report(args.target.control(&store)?.stop().await)
}

pub(crate) async fn restart(args: RestartArgs, store: StoreOptions) -> Result {
    report(args.target.control(&store)?.restart().await)
}

pub(crate) async fn drain(args: DrainArgs, store: StoreOptions) -> Result {
    let job = args.target.control(&store)?;
    report(match (args.undo, args.force) {
        (true, _) => job.undrain(&args.host).await,
        (false, true) => job.force_drain(&args.host).await,
        (false, false) => job.drain(&args.host).await,
    })
}

impl Target {
    fn control(self, store: &StoreOptions) -> Result<JobControl> {
        let control = match store.location_or(None)? {
            Location::Store(endpoints) => JobControl::new(endpoints).map_err(Failure::usage)?,
            Location::Etcd(etcd) => JobControl::with_etcd(*etcd),
        };
        let control = control.timeout(self.timeout).security(store.tls.security()?);
        Ok(match self.job {
            Some(name) => control.job(name),
            None => control,
        })
    }
}

fn report(result: std::result::Result<Effect, Error>) -> Result {
    match result {
        Ok(effect) => crate::print(format!("{effect}\n")),
        Err(error) if needs_force(&error) => {
            Err(Failure::Failed(format!("{error}; to drain it anyway, give --force")))
        }
        Err(error) => Err(error.into()),
    }
}
