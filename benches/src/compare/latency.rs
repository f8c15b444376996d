//! How soon things happen with the default settings.

use std::future::ready;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use musterpoint::rendezvous::Group;
use musterpoint::testing::{ReservedPort, SilentPeer};
use musterpoint::{Connector, connect};
use tokio::time::sleep;

use super::block_on;
use super::load::{Rank, Wire, connect_all, run_all};
use super::report::Report;
use super::servers::{Kind, Server, command};

pub(super) fn measure(report: &mut Report) {
    report.time("Connected, with the first address silent", 300, || block_on(silent_first()));
    report.time("Connected, after a server that is 40 ms late", 40, || block_on(late_server(40)));
    report
        .time("Connected, after a server that is 10 s late", 450, || block_on(late_server(10_000)));
    report.time("Overrun of a connect deadline", 50, || block_on(overrun()));
    report.time("A barrier fails, after a member was killed", 1000, || block_on(killed_member()));
    report.time("`status` with 10,000 clients waiting", 1000, || block_on(busy_status()));
    report.time("The first listing of 10 keys among 200,000", 44, || block_on(listings())[0]);
    report.time("Such a listing, a second later", 1, || block_on(listings())[1]);
}

async fn listings() -> [Duration; 2] {
    let server = Server::start(Kind::Ours).await;
    let store = musterpoint::store::Client::connect(server.addr).await.unwrap();
    for (folder, count) in [("a", 100_000), ("b", 10), ("c", 100_000)] {
        store.multi_set((0..count).map(|index| (format!("{folder}/{index}"), ""))).await.unwrap();
    }
    let list = async || {
        let started = Instant::now();
        assert_eq!(store.list_keys_with_prefix("b/").await.unwrap().len(), 10);
        started.elapsed()
    };
    let first = list().await;
    sleep(Duration::from_secs(1)).await;
    [first, list().await]
}

async fn silent_first() -> Duration {
    let (silent, port) = (SilentPeer::unreachable().await, ReservedPort::new());
    let (addrs, _acceptor, started) = ([silent.addr(), port.addr()], port.listen(), Instant::now());
    Connector::new()
        .resolver(move |_| ready(Ok(addrs.into())))
        .connect("peer.test:1")
        .await
        .unwrap();
    started.elapsed()
}

async fn late_server(millis: u64) -> Duration {
    let port = ReservedPort::new();
    let connecting = tokio::spawn(connect(port.addr()));
    sleep(Duration::from_millis(millis)).await;
    let (_acceptor, started) = (port.listen(), Instant::now());
    connecting.await.unwrap().unwrap();
    started.elapsed()
}

async fn overrun() -> Duration {
    let (silent, timeout, started) =
        (SilentPeer::unreachable().await, Duration::from_millis(300), Instant::now());
    Connector::new().timeout(timeout).connect(&silent).await.unwrap_err();
    started.elapsed() - timeout
}

async fn killed_member() -> Duration {
    let server = Server::start(Kind::Ours).await;
    let mut victim = command(&format!("compare --member-of {}", server.addr)).spawn().unwrap();
    let mut group = Group::builder("job", 2).join(server.addr).await.unwrap();
    let started = Instant::now();
    victim.kill().unwrap();
    group.barrier().await.unwrap_err();
    let elapsed = started.elapsed();
    victim.wait().unwrap();
    elapsed
}

/// The victim's side.
pub(super) async fn stay_member(store: SocketAddr) {
    Group::builder("job", 2).join(store).await.unwrap().failed().await;
}

async fn busy_status() -> Duration {
    let server = Server::start(Kind::Ours).await;
    let park = async |rank: &mut Rank| {
        let wait_then_count = Wire::default().byte(6).number(1).key("never", rank.index).byte(7);
        rank.exchange(&wait_then_count, &Wire::default().number(0)).await;
    };
    let (_ranks, started) =
        (run_all(connect_all(server.addr, 10_000).await, park).await, Instant::now());
    assert!(
        command(&format!("musterpoint status --store {}", server.addr)).status().unwrap().success()
    );
    started.elapsed()
}
