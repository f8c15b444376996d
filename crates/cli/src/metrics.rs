//! A store's totals, as Prometheus reads them.

use musterpoint::store::status::Totals;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::runtime::Handle;

/// There are no labels, so nothing that a client chooses reaches the metrics.
pub(crate) fn encode(totals: &Totals) -> String {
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
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}
