//! Takes the service through faults with the test kit. No acknowledged write may be lost.

mod client;
mod node;
mod primary;
mod protocol;
mod replica;

use std::time::Duration;

use musterpoint::rendezvous::Registry;
use musterpoint::testing::{Proxy, ReservedPort};
use musterpoint::{Server, store};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::client::{Client, to_replica};
use crate::protocol::{Log, NAME, Reply, Request};

const SILENCE: Duration = Duration::from_secs(1);

struct Cluster {
    registry: Registry,
    replicas: [Replica; 3],
    _store: store::Server,
}

/// One proxy stands between it and its peers, and another between it and the store.
struct Replica {
    port: ReservedPort,
    front: Proxy,
    to_store: Proxy,
    running: Option<(oneshot::Sender<()>, JoinHandle<anyhow::Result<()>>)>,
}

impl Cluster {
    async fn new() -> Self {
        let store = store::Server::bind("127.0.0.1:0").await.unwrap();
        let replicas = [(); 3].map(|()| {
            let (port, to_store) = (ReservedPort::new(), Proxy::start(store.local_addr()));
            Replica { front: Proxy::start(port.addr()), port, to_store, running: None }
        });
        Self { registry: Registry::open(store.local_addr()).unwrap(), replicas, _store: store }
    }

    async fn started() -> Self {
        let mut cluster = Self::new().await;
        cluster.replicas.iter_mut().for_each(Replica::start);
        cluster
    }

    /// The index of the elected replica, and its fence.
    async fn primary(&self) -> (usize, u64) {
        let mut watch = self.registry.watch(NAME).unwrap();
        loop {
            if let Some(holder) = soon(watch.next()).await.unwrap().holder() {
                let is_it = |replica: &Replica| replica.front.addr().to_string() == holder.value();
                return (self.replicas.iter().position(is_it).unwrap(), holder.fence().unwrap());
            }
        }
    }

    /// Until another than `old` is elected.
    async fn failover(&self, old: usize) {
        let mut watch = self.registry.watch(NAME).unwrap();
        let address = self.replicas[old].front.addr().to_string();
        while soon(watch.next()).await.unwrap().leader().is_none_or(|leader| leader == address) {}
    }

    async fn assert_has(&self, keys: &[String]) {
        let client = Client::new(&self.registry).unwrap();
        for key in keys {
            assert_eq!(client.get(key.clone()).await.unwrap(), Some(value_of(key)));
        }
    }
}

impl Replica {
    fn start(&mut self) {
        let registry =
            Registry::builder().silence_timeout(SILENCE).open(self.to_store.addr()).unwrap();
        let ((stop, stopped), address) = (oneshot::channel(), self.front.addr());
        let server = Server::new(self.port.listen()).shutdown_on(stopped);
        let task = tokio::spawn(async move { node::run(server, &registry, address, 3).await });
        self.running = Some((stop, task));
    }

    async fn stop(&mut self) {
        let (stop, task) = self.running.take().unwrap();
        drop(stop);
        soon(task).await.unwrap().unwrap();
    }
}

/// Clients that write new keys for as long as this lives.
struct Load {
    acknowledged: watch::Receiver<Vec<String>>,
    clients: JoinSet<()>,
}

impl Load {
    fn start(registry: &Registry) -> Self {
        let ((record, acknowledged), mut clients) = (watch::channel(Vec::new()), JoinSet::new());
        for name in 0..4 {
            let (record, client) = (record.clone(), Client::new(registry).unwrap());
            clients.spawn(async move {
                for key in (0..).map(|number: u64| format!("{name}/{number}")) {
                    if client.set(key.clone(), value_of(&key)).await.is_ok() {
                        record.send_modify(|keys| keys.push(key));
                    }
                }
            });
        }
        Self { acknowledged, clients }
    }

    async fn progress(&mut self) {
        let goal = self.acknowledged.borrow().len() + 100;
        soon(self.acknowledged.wait_for(|keys| keys.len() >= goal)).await.unwrap();
    }

    async fn stop(mut self) -> Vec<String> {
        self.clients.shutdown().await;
        self.acknowledged.borrow().clone()
    }
}

fn value_of(key: &str) -> String {
    format!("the value of {key}")
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), future).await.expect("it should be done by now")
}

#[tokio::test]
async fn clients_may_start_first_and_a_majority_is_enough() {
    let mut cluster = Cluster::new().await;
    let mut load = Load::start(&cluster.registry);
    cluster.replicas[2].start();
    assert_eq!(cluster.primary().await.0, 2);
    assert!(load.acknowledged.borrow().is_empty());
    cluster.replicas[0].start();
    load.progress().await;
    cluster.assert_has(&load.stop().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_primary_in_turn_is_stopped_and_restarted_under_load() {
    let mut cluster = Cluster::started().await;
    let mut load = Load::start(&cluster.registry);
    for _ in 0..3 {
        load.progress().await;
        let (old, _) = cluster.primary().await;
        cluster.replicas[old].stop().await;
        cluster.failover(old).await;
        load.progress().await;
        cluster.replicas[old].start();
    }
    cluster.assert_has(&load.stop().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_is_cut_off_from_the_store_is_replaced_and_fenced() {
    let cluster = Cluster::started().await;
    let mut load = Load::start(&cluster.registry);
    load.progress().await;
    let (old, fence) = cluster.primary().await;
    cluster.replicas[old].to_store.cut().await;
    cluster.failover(old).await;
    load.progress().await;

    for other in [1, 2].map(|step| &cluster.replicas[(old + step) % 3]) {
        let late = Request::Append(0, Log { fence, writes: Vec::new() });
        let reply = to_replica(&other.port.addr().to_string()).unwrap().call(late).await;
        assert!(matches!(reply, Ok(Reply::Fenced)), "{reply:?}");
    }
    cluster.assert_has(&load.stop().await).await;
}

#[tokio::test]
async fn a_primary_that_restarts_empty_does_not_make_a_majority_with_a_replica_that_lags() {
    let mut cluster = Cluster::started().await;
    let mut load = Load::start(&cluster.registry);
    load.progress().await;
    let (old, _) = cluster.primary().await;
    let [lagging, slow] = [1, 2].map(|step| (old + step) % 3);
    cluster.replicas[lagging].front.freeze();
    load.progress().await;
    let keys = load.stop().await;

    cluster.replicas[slow].front.freeze();
    cluster.replicas[old].stop().await;
    cluster.replicas[old].start();
    cluster.replicas[lagging].front.restore();
    // Time for the other two to take over by themselves, if they would.
    tokio::time::sleep(Duration::from_millis(500)).await;
    cluster.replicas[slow].front.restore();
    cluster.assert_has(&keys).await;
}

#[tokio::test]
async fn replication_works_over_slow_links_that_split_messages_while_one_is_frozen() {
    let cluster = Cluster::started().await;
    for replica in &cluster.replicas {
        replica.front.delay(Duration::from_millis(1));
        replica.front.split(7);
    }
    let mut load = Load::start(&cluster.registry);
    // The first primary waits for every replica that is listed, since none has a log.
    load.progress().await;
    cluster.replicas[(cluster.primary().await.0 + 1) % 3].front.freeze();
    load.progress().await;
    cluster.assert_has(&load.stop().await).await;
}
