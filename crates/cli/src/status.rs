use std::io::{self, IsTerminal};
use std::time::Duration;

use musterpoint::EndpointList;
use musterpoint::store::ClientBuilder;
use musterpoint::store::status::Status;
use musterpoint_launcher::{Location, report};

use crate::failure::{Failure, Result};
use crate::location::statuses;
use crate::options::{StoreOptions, duration};
use crate::{json_line, print};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Show the jobs, groups, registrations and locks, who waits for which keys, and totals
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  musterpoint status --watch
  musterpoint status --json | jq '.groups[].missing'")]
pub(crate) struct Args {
    /// Print everything, as one line of JSON for each coordinator
    #[arg(long)]
    json: bool,
    /// Print it again every second
    #[arg(long)]
    watch: bool,
    /// How long to wait for the store
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    timeout: Duration,
}

pub(crate) async fn status(args: Args, options: StoreOptions) -> Result {
    let (client, location) = (options.client(args.timeout)?, options.location_or(None)?);
    let separator = match (args.watch && !args.json, io::stdout().is_terminal()) {
        (false, _) => "",
        (true, true) => CLEAR_SCREEN,
        (true, false) => "\n",
    };
    loop {
        let (text, mut failures) = look(&location, &client, &args).await?;
        if !text.is_empty() {
            print(format!("{separator}{text}"))?;
        }
        // Elected coordinators come and go, so a watch goes on past one that is missing.
        let goes_on = args.watch && matches!(location, Location::Etcd(_));
        let last = failures.pop_if(|_| !goes_on);
        failures.into_iter().for_each(|failure| _ = failure.report());
        if last.is_some() || !args.watch {
            return last.map_or(Ok(()), Err);
        }
        tokio::time::sleep(REFRESH).await;
    }
}

/// What there is to print, and why the rest is missing.
async fn look(
    location: &Location,
    client: &ClientBuilder,
    args: &Args,
) -> Result<(String, Vec<Failure>)> {
    let (mut text, mut failures) = (String::new(), Vec::new());
    if let Location::Etcd(etcd) = location {
        match tokio::try_join!(etcd.names(args.timeout), etcd.coordinators(args.timeout)) {
            Err(error) => return Ok((text, vec![error.into()])),
            Ok((names, _)) if names.is_empty() => {}
            Ok((names, jobs)) => {
                text = match args.json {
                    true => json_line(&serde_json::json!({ "names": names }))?,
                    false => format!("{etcd}\n{}", report::names(&names)),
                };
                if jobs.is_empty() {
                    return Ok((text, failures));
                }
            }
        }
    }
    for answer in statuses(location, None, client.clone(), args.timeout).await {
        match answer {
            Ok((_, status)) if args.json => text += &json_line(&status)?,
            Ok((endpoint, status)) => text += &describe(&endpoint, &status),
            Err(failure) => failures.push(failure),
        }
    }
    Ok((text, failures))
}

fn describe(store: &EndpointList, status: &Status) -> String {
    let (jobs, names) = (report::jobs::describe(status), report::names(&status.names));
    let waiting = report::waiting(status, report::by_address);
    let cut = report::cut_short(status).map_or(String::new(), |note| format!("… {note}\n"));
    format!("{}\n{jobs}{names}{waiting}{cut}", report::totals(store, &status.totals))
}
