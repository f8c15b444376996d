//! A store's totals and its jobs, as Prometheus reads them.

use std::sync::atomic::AtomicU64;

use musterpoint::store::status::{Job, JobState, NodeState, Totals};
use musterpoint_launcher::FaultKind;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::runtime::Handle;

const JOB_STATES: [JobState; 7] = {
    use JobState::*;
    [Gathering, Running, Stopping, OutOfTouch, Succeeded, Failed, Stopped]
};

pub(crate) fn encode(totals: &Totals, jobs: &[Job]) -> String {
    let mut registry = Registry::with_prefix("musterpoint");
    for (name, help, value) in [
        ("clients", "Open client connections", totals.clients),
        ("waiting_clients", "Connections that wait for keys", totals.waiting_clients),
        ("groups", "Groups that are forming or running", totals.groups),
        ("jobs", "Jobs that have a node connected", totals.jobs),
        ("job_nodes", "The nodes of those jobs, spares included", totals.job_nodes),
        ("registrations", "Entries under all names", totals.registrations),
        ("watchers", "Watches of names", totals.watchers),
        ("lock_holders", "Locks that are held", totals.lock_holders),
        ("lock_waiters", "Claims that wait for a lock", totals.lock_waiters),
        ("keys", "Stored keys", totals.keys),
        ("queues", "Queues that hold something", totals.queues),
        ("memory_bytes", "What counts against the memory limit", totals.memory_bytes),
        ("max_memory_bytes", "The memory limit", totals.max_memory_bytes),
        ("tasks", "Tasks of the async runtime", Handle::current().metrics().num_alive_tasks()),
        ("uptime_seconds", "The time since the store started", totals.uptime_seconds as usize),
    ] {
        registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    }
    for (name, help, value) in [
        ("rounds", "Rounds of jobs that have begun", totals.rounds),
        ("failed_rounds", "Rounds of jobs that have failed", totals.failed_rounds),
        ("requests", "Requests received", totals.requests),
        (
            "failed_connections",
            "Connections turned away or closed for a fault",
            totals.failed_connections,
        ),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    if !jobs.is_empty() {
        register_jobs(&mut registry, jobs);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

/// The label is not `job`, which Prometheus sets itself.
fn register_jobs(registry: &mut Registry, jobs: &[Job]) {
    let [state, nodes, missing, restarts_left] = [(); 4].map(|()| Labelled::<Gauge>::default());
    let (restarts, lost) =
        (Labelled::<Counter>::default(), Labelled::<Counter<f64, AtomicU64>>::default());
    for job in jobs {
        let name = vec![("job_name", job.name.clone())];
        let with =
            |label, value: &dyn ToString| [name.clone(), vec![(label, value.to_string())]].concat();
        for each in JOB_STATES {
            state.get_or_create(&with("state", &each)).set((job.state == each).into());
        }
        for node in &job.nodes {
            nodes.get_or_create(&with("state", &node.state)).inc();
        }
        nodes.get_or_create(&with("state", &NodeState::Member)).inc_by(job.unlisted_nodes as i64);
        let workers = job.workers.as_ref().filter(|_| job.state == JobState::Running);
        missing.get_or_create(&name).set(workers.map_or(0, |all| all.missing.len()) as i64);
        if let Some(left) = job.restarts_left {
            restarts_left.get_or_create(&name).set(left.into());
        }
        // A counter that begins at 1 shows no increase.
        for kind in FaultKind::ALL {
            _ = restarts.get_or_create(&with("cause", &kind.name()));
        }
        for (cause, &count) in &job.restarts_by_cause {
            restarts.get_or_create(&with("cause", cause)).inc_by(count);
        }
        lost.get_or_create(&name).inc_by(job.lost_seconds);
    }
    registry.register("job_state", "1 for the state that a job is in", state);
    registry.register("job_nodes_by_state", "A job's nodes", nodes);
    registry.register("job_missing_ranks", "Ranks that others are waiting for", missing);
    registry.register("job_restarts_left", "Failures that a job would yet outlast", restarts_left);
    registry.register("job_restarts", "Rounds that were followed by another", restarts);
    registry.register("job_lost_seconds", "The time between a job's rounds", lost);
}
