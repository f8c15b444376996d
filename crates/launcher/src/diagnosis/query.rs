//! `musterpoint stacks`: asks a job's launchers where their workers are.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use musterpoint_proto::relay::message::{RelayNotice, Role, Target};
use musterpoint_proto::status::{Launcher, Workers};
use musterpoint_proto::wire::decode;
use musterpoint_rendezvous::{Connector, Security};
use musterpoint_socket::EndpointList;
use musterpoint_util::{deadline_in, timeout_at};

use super::stacks::{describe, group};
use crate::message::{FromNode, Message, ToNodes};
use crate::relay::Relay;
use crate::text::{printable, ranks_text};

/// Grouping takes memory for each rank that a store says there is.
const MAX_RANKS: usize = 1 << 22;

/// Asks the launchers of `workers` through `store`. Gives the text, and whether all have answered.
///
/// # Errors
///
/// If the store cannot be reached or is lost, or the job has too many ranks.
pub async fn ask_for_stacks(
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
    relay.send(Target::Nodes, &Message::ToNodes(ToNodes::AskStacks { patience: timeout / 2 }));

    let mut samples = BTreeMap::new();
    while samples.len() < workers.launchers.len() {
        let Ok(event) = timeout_at(deadline, relay.recv()).await else { break };
        if let RelayNotice::Message(_, data) = event?
            && let Ok(Message::FromNode(node, FromNode::Stacks { round, sample })) = decode(&data)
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

    #[tokio::test]
    async fn a_job_with_too_many_ranks_is_refused() {
        let workers = json!({
            "round": 0, "size": 1, "launchers": [{ "host": "", "pid": 1, "ranks": [[1, MAX_RANKS]] }],
            "waiting": [], "missing": [], "finished": [], "failed": [], "stopped": [], "report": [],
        });
        let store = musterpoint_store::Server::bind("127.0.0.1:0").await.unwrap();
        let (job, security) = (("job", &from_value(workers).unwrap()), Security::default());
        let error = ask_for_stacks(
            Endpoint::from(store.local_addr()).into(),
            &security,
            job,
            Duration::from_secs(1),
        )
        .await;
        assert!(error.unwrap_err().to_string().contains("has 4194304 ranks"));
    }
}
