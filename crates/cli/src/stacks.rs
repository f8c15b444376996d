use std::time::{Duration, Instant};

use musterpoint::store::status::{Job, JobState};
use musterpoint_launcher::ask_for_stacks;
use musterpoint_launcher::text::{first_few, printable};

use crate::failure::{Failure, Result};
use crate::location::statuses;
use crate::options::{StoreOptions, duration, name};

/// Show where each worker of a job is, with identical Python stacks grouped
#[derive(clap::Args)]
#[command(after_help = "\
Each launcher needs py-spy on its PATH. The smallest group comes first, and no variable's value is read.

Example:
  musterpoint stacks --job training --store node-0:29400")]
pub(crate) struct Args {
    /// The job's name, unless only one is running
    #[arg(long, value_name = "NAME", allow_hyphen_values = true, value_parser = name)]
    job: Option<String>,
    /// How long to wait, for the store and the launchers together
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    timeout: Duration,
}

pub(crate) async fn stacks(args: Args, options: StoreOptions) -> Result {
    let (location, started) = (options.location_or(None)?, Instant::now());
    let answers =
        statuses(&location, args.job.as_deref(), options.client(args.timeout)?, args.timeout).await;
    let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;
    let jobs =
        answers.iter().flat_map(|(store, status)| status.jobs.iter().map(move |job| (store, job)));
    let (store, job) = choose(jobs.collect(), args.job.as_deref())?;
    let Some(workers) = job.workers.as_ref().filter(|_| job.state == JobState::Running) else {
        let (name, state) = (printable(&job.name), job.state);
        return Err(Failure::Failed(format!(
            "job \"{name}\" is {state}, and no launcher has workers to show"
        )));
    };
    let (name, left) =
        (args.job.as_ref().unwrap_or(&job.name), args.timeout.saturating_sub(started.elapsed()));
    let (text, is_complete) =
        ask_for_stacks(store.clone(), &options.tls.security()?, (name, workers), left).await?;
    crate::print(text)?;
    if is_complete {
        Ok(())
    } else {
        Err(Failure::Failed("not every launcher has answered".into()))
    }
}

/// Each job comes with its coordinator.
fn choose<'a, C: Copy>(jobs: Vec<(C, &'a Job)>, name: Option<&str>) -> Result<(C, &'a Job)> {
    let running: Vec<_> =
        jobs.iter().copied().filter(|(_, job)| job.state == JobState::Running).collect();
    let names = first_few(
        running.iter().map(|(_, job)| format!("\"{}\"", printable(&job.name))),
        running.len(),
    );
    let others = if running.is_empty() {
        "no job is running there".into()
    } else {
        format!("running there: {names}")
    };
    match (name.map(printable), &running[..]) {
        (Some(name), _) => (jobs.into_iter().find(|(_, job)| job.name == name))
            .ok_or(Failure::Failed(format!("the store has no job \"{name}\"; {others}"))),
        (None, [only]) => Ok(*only),
        (None, []) => Err(Failure::Failed(format!("the store has no stacks to show: {others}"))),
        (None, _) => Err(Failure::usage(format!("give --job; {others}"))),
    }
}
