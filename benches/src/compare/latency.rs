//! How soon things happen with the default settings.

use std::future::ready;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use musterpoint::rendezvous::Group;
use musterpoint::{Connector, connect};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;

use super::block_on;
use super::load::{Rank, Wire, connect_all, run_all};
use super::report::Report;
use super::servers::{Kind, Server, command};

pub(super) fn measure(report: &mut Report) {
    report.time("Connected, with the first address silent", 300, |_| block_on(silent_first()));
    report.time("Connected, after a late server came up", 1000, |run| block_on(late_server(run)));
    report.time("Overrun of a connect deadline", 50, |_| block_on(overrun()));
    report.time("A barrier fails, after a member was killed", 1000, |_| block_on(killed_member()));
    report.time("`status` with 10,000 clients waiting", 1000, |_| block_on(busy_status()));
}

fn unopened() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let addr = socket.local_addr().unwrap();
    (socket, addr)
}

/// A listener whose queue is full, so that it ignores further connects.
async fn silent() -> ((TcpListener, TcpStream), SocketAddr) {
    let (socket, addr) = unopened();
    ((socket.listen(0).unwrap(), connect(addr).await.unwrap()), addr)
}

async fn silent_first() -> Duration {
    let ((_silent, first), (socket, second)) = (silent().await, unopened());
    let (_listener, started) = (socket.listen(1).unwrap(), Instant::now());
    Connector::new()
        .resolver(move |_| ready(Ok(vec![first, second])))
        .connect("peer.test:1")
        .await
        .unwrap();
    started.elapsed()
}

async fn late_server(run: usize) -> Duration {
    let (socket, addr) = unopened();
    let connecting = tokio::spawn(connect(addr));
    sleep(Duration::from_millis(1500 + 37 * run as u64)).await;
    let (_listener, started) = (socket.listen(1).unwrap(), Instant::now());
    connecting.await.unwrap().unwrap();
    started.elapsed()
}

async fn overrun() -> Duration {
    let ((_silent, addr), timeout, started) =
        (silent().await, Duration::from_millis(300), Instant::now());
    Connector::new().timeout(timeout).connect(addr).await.unwrap_err();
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
