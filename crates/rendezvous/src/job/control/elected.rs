//! Finds the job that an operator means in etcd.

use std::collections::BTreeSet;
use std::time::Duration;

use musterpoint_connector::EndpointList;
use musterpoint_proto::job::message::{Objection, Progress};

use crate::Etcd;
use crate::error::Cause;
use crate::etcd::Jobs;

/// Where the coordinator of `job` is. If there is no name, it fills in that of the only job.
pub(super) async fn find(
    etcd: &Etcd,
    job: &mut Option<String>,
    limit: Duration,
) -> Result<EndpointList, Cause> {
    let Jobs { coordinators, records } = etcd.jobs(limit).await?;
    let outcome_of = |name: &String| {
        records.iter().find(|(own, _)| own == name).and_then(|(_, record)| match &record.progress {
            Progress::Over(outcome) => Some(outcome.clone()),
            Progress::Begun | Progress::Ended(..) => None,
        })
    };
    let coordinator_of = |name: &String| coordinators.iter().find(|(own, _)| own == name);
    let names = coordinators.iter().map(|(name, _)| name);
    let all = BTreeSet::from_iter(names.chain(records.iter().map(|(name, _)| name)));
    let is_live = |name: &&String| coordinator_of(name).is_some() || outcome_of(name).is_none();
    let live = BTreeSet::from_iter(all.iter().copied().filter(is_live));
    let choice = if live.is_empty() { &all } else { &live };
    let name = match (job.as_ref(), Vec::from_iter(choice).as_slice()) {
        (Some(name), _) if all.contains(name) => name.clone(),
        (None, [only]) => String::clone(only),
        (None, [_, _, ..]) => {
            return Err(Cause::Objection(Objection::WhichJob(choice.iter().collect())));
        }
        _ => return Err(Cause::Objection(Objection::NoSuchJob(all.iter().collect()))),
    };
    let name = job.insert(name);
    match (coordinator_of(name), outcome_of(name)) {
        (Some((_, endpoint)), _) => Ok(endpoint.clone().into()),
        (None, None) => Err(Cause::NobodyElected),
        (None, outcome) => Err(Cause::Objection(Objection::Ended(outcome))),
    }
}
