//! Reads `--store`, and asks for the status of whatever that leads to.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use futures::future::join_all;
use musterpoint::EndpointList;
use musterpoint::rendezvous::Etcd;
use musterpoint::socket::internal::{Url, destinations};
use musterpoint::store::ClientBuilder;
use musterpoint::store::status::Status;
use musterpoint_launcher::Location;
use musterpoint_launcher::text::printable;

use crate::failure::{Failure, Result};

/// How often etcd is asked again while a job is between two coordinators.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Like [`parse`] as a value parser, but clap does not get to quote a value with a password.
#[derive(Clone)]
pub(crate) struct Parser;

impl TypedValueParser for Parser {
    type Value = Location;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> clap::error::Result<Location> {
        let text = value.to_string_lossy();
        if !text.contains('@') {
            return parse.parse_ref(command, flag, value);
        }
        let message = |error| format!("invalid value for '--store': {error}\n");
        parse(&text).map_err(|error| {
            clap::Error::raw(ErrorKind::ValueValidation, message(error)).with_cmd(command)
        })
    }
}

/// No error has any of the text before an `@`.
pub(crate) fn parse(text: &str) -> std::result::Result<Location, String> {
    match Url::is_meant(text, "etcd") {
        true => text.parse().map(Box::<Etcd>::new).map(Location::Etcd).map_err(|e| e.to_string()),
        false => destinations(text).map(Location::Store).map_err(|e| e.to_string()),
    }
}

/// The status of each coordinator, or of the one for `job`, or why it has given none.
pub(crate) async fn statuses(
    location: &Location,
    job: Option<&str>,
    client: ClientBuilder,
    timeout: Duration,
) -> Vec<Result<(EndpointList, Status)>> {
    let etcd = match location {
        Location::Etcd(etcd) => etcd,
        Location::Store(store) => {
            return vec![
                client
                    .status(store)
                    .await
                    .map(|status| (store.clone(), status))
                    .map_err(Into::into),
            ];
        }
    };
    let started = Instant::now();
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        // Time is left to find the next one, if a coordinator has just died.
        let client = client.clone().timeout(left.min(timeout / 2));
        let answers = match etcd.coordinators(left).await {
            Ok(found) => ask_each(etcd, found, job, &client).await,
            Err(error) => return vec![Err(error.into())],
        };
        if answers.iter().all(Result::is_ok) || started.elapsed() + 2 * RETRY_INTERVAL >= timeout {
            return answers;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn ask_each(
    etcd: &Etcd,
    mut found: Vec<(String, musterpoint::Endpoint)>,
    job: Option<&str>,
    client: &ClientBuilder,
) -> Vec<Result<(EndpointList, Status)>> {
    found.retain(|(name, _)| job.is_none_or(|job| job == name));
    if found.is_empty() {
        let which = job.map_or("no job".into(), |job| format!("no job \"{}\"", printable(job)));
        return vec![Err(Failure::Failed(format!("{which} has a coordinator at {etcd}")))];
    }
    let ask = async |(name, endpoint): (String, musterpoint::Endpoint)| match client
        .status(&endpoint)
        .await
    {
        Ok(status) => Ok((endpoint.into(), status)),
        Err(error) => Err(Failure::Failed(format!(
            "the coordinator of job \"{}\": {error}",
            printable(&name)
        ))),
    };
    join_all(found.into_iter().map(ask)).await
}
