//! The workers' Python stacks, with identical ones grouped.

mod sample;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::time::Duration;

use crate::launch::relay::Relay;
use musterpoint_proto::relay::message::{Call, Event, Role, Target};
use musterpoint_proto::status::{Launcher, Ranks, Workers};
use musterpoint_rendezvous::{Connector, Security};
use musterpoint_socket::EndpointList;
use musterpoint_util::{deadline_in, timeout_at};
use serde::{Deserialize, Serialize};

pub(super) use self::sample::sample;
use super::blame::message::{Answer, Question, decode, encode};
use super::place::within;
use crate::report::{first_few, printable, ranks_text};

/// Grouping takes memory for each rank that a store says there is.
const MAX_RANKS: usize = 1 << 22;

/// Where a worker is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Place {
    /// Its main thread's frames, the innermost first. Each is a function, a file and a line.
    Frames(Vec<String>),
    /// The state of its process, and why its stack cannot be read.
    Unreadable {
        state: String,
        reason: String,
    },
    Exited(String),
}

/// One node's workers, by where they are.
pub(super) type Sample = Vec<(Place, Ranks)>;

/// The workers of all nodes that are in one place.
#[derive(Debug)]
pub(super) struct Group {
    pub(super) place: Place,
    pub(super) ranks: Ranks,
    hosts: BTreeSet<String>,
}

/// Merges the samples, each with its node's host and ranks, and puts the smallest group first.
pub(super) fn group<'a>(
    samples: impl Iterator<Item = (&'a str, Range<usize>, Sample)>,
) -> Vec<Group> {
    let mut by_place = BTreeMap::<Place, (Vec<usize>, BTreeSet<String>)>::new();
    for (host, own, sample) in samples {
        // A few bytes can name any number of ranks, again and again.
        let mut left = own.len();
        for (place, ranks) in sample {
            let ranks: Vec<_> = within(own.clone(), &ranks).take(left).collect();
            if !ranks.is_empty() {
                left -= ranks.len();
                let (all, hosts) = by_place.entry(place).or_default();
                all.extend(ranks);
                hosts.insert(host.into());
            }
        }
    }
    let group = |(place, (ranks, hosts))| Group { place, ranks: Ranks::from_iter(ranks), hosts };
    let mut groups: Vec<_> = by_place.into_iter().map(group).collect();
    groups.sort_by_key(|group| (group.ranks.len(), group.ranks.iter().next()));
    groups
}

/// A heading for each group, and its frames below that.
pub(super) fn describe(groups: &[Group]) -> String {
    let describe = |Group { place, ranks, hosts }: &Group| {
        let lines = match place {
            Place::Frames(frames) => frames.clone(),
            Place::Unreadable { state, reason } => vec![format!("{state}; no stack: {reason}")],
            Place::Exited(how) => vec![how.clone()],
        };
        let hosts = first_few(hosts.iter().map(|host| printable(host)), hosts.len());
        let lines: String = lines.iter().map(|line| format!("    {}\n", printable(line))).collect();
        format!("{} on {hosts}\n{lines}", ranks_text(ranks))
    };
    groups.iter().map(describe).collect()
}

/// Asks the launchers of `workers` through `store`. Gives the text, and whether all have answered.
///
/// # Errors
///
/// If the store cannot be reached or is lost, or the job has too many ranks.
pub async fn ask(
    store: EndpointList,
    security: &Security,
    (job, workers): (&str, &Workers),
    timeout: Duration,
) -> io::Result<(String, bool)> {
    let sizes = workers.launchers.iter().map(|launcher| launcher.ranks.len());
    if let size @ MAX_RANKS.. = sizes.fold(0, usize::saturating_add) {
        let why = format!("the job has {size} ranks, and stacks are shown for under {MAX_RANKS}");
        return Err(io::Error::other(why));
    }
    let deadline = deadline_in(timeout);
    let opening =
        Relay::open(Connector::new().timeout(timeout), security, store, |_| {}, (job, Role::Guest));
    let mut relay = timeout_at(deadline, opening).await??;
    // A launcher should give up on a worker in time to answer for the others.
    relay.send(&Call::Send(Target::Nodes, &encode(&Question::Stacks { patience: timeout / 2 })));

    let mut samples = BTreeMap::new();
    while samples.len() < workers.launchers.len() {
        let Ok(event) = timeout_at(deadline, relay.recv()).await else { break };
        if let Event::Message(_, data) = event?
            && let Some(Answer::Stacks { round, node, sample }) = decode(&data)
            && round == workers.round
            && node < workers.launchers.len()
        {
            samples.insert(node, sample);
        }
    }
    let silent =
        workers.launchers.iter().enumerate().filter(|(node, _)| !samples.contains_key(node));
    let silent: String = (silent.map(|(node, launcher)| {
        let (ranks, host, pid) =
            (ranks_text(&launcher.ranks), printable(&launcher.host), launcher.pid);
        format!("{ranks} on {host}\n    node {node}'s launcher (pid {pid}) has not answered\n")
    }))
    .collect();
    let samples = samples.into_iter().map(|(node, sample)| {
        let Launcher { host, ranks, .. } = &workers.launchers[node];
        let first = ranks.iter().next().unwrap_or(0);
        (&**host, first..first.saturating_add(ranks.len()), sample)
    });
    Ok((describe(&group(samples)) + &silent, silent.is_empty()))
}

#[cfg(test)]
mod tests {
    use musterpoint_socket::Endpoint;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_node_speaks_for_each_of_its_own_ranks_once() {
        let everyone = |n: usize| json!([{ "Exited": n.to_string() }, [[0, usize::MAX]]]);
        let sample = from_value((0..100).map(everyone).collect()).unwrap();
        let groups = group([("host", 4..8, sample)].into_iter());
        assert_eq!(describe(&groups), "ranks 4-7 on host\n    0\n");
    }

    #[tokio::test]
    async fn a_job_with_too_many_ranks_is_refused() {
        let workers = json!({
            "round": 0, "size": 1, "launchers": [{ "host": "", "pid": 1, "ranks": [[1, MAX_RANKS]] }],
            "waiting": [], "missing": [], "finished": [], "failed": [], "stopped": [], "report": [],
        });
        let store = musterpoint_store::Server::bind("127.0.0.1:0").await.unwrap();
        let (job, security) = (("job", &from_value(workers).unwrap()), Security::default());
        let error =
            ask(Endpoint::from(store.local_addr()).into(), &security, job, Duration::from_secs(1))
                .await;
        assert!(error.unwrap_err().to_string().contains("has 4194304 ranks"));
    }
}
