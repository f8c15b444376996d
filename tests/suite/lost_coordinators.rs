//! Launchers whose coordinator dies, is cut off, or is replaced.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Instant;

use musterpoint::store::status::Job;
use musterpoint::store::{Client, Server};
use musterpoint::testing::Proxy;
use nix::sys::signal::SIGKILL;

use crate::launching::launch;
use crate::process::Process;
use crate::raw::{serve, serve_again};
use crate::support::*;

/// Fails in the rounds before `$FIRST`, and then exits with the code that is put in its round's store.
const WORKER: &str = "$0 join all >/dev/null; test $MUSTERPOINT_ROUND -ge $FIRST || exit 3
    echo $MUSTERPOINT_ROUND $RANK/$WORLD_SIZE $MUSTERPOINT_STORE; exit $($0 kv get exit || echo 9)";

fn node(coordinator: SocketAddr, options: &str, first: u32) -> Process {
    launch(
        &format!("-n 1 --job job --store {coordinator} {options}"),
        &format!("FIRST={first}; {WORKER}"),
    )
}

/// Waits for the node's worker, which must be in this place, and gives the round's store.
async fn working(node: &mut Process, place: &str) -> String {
    let line = node.line().await;
    let (said, store) = line.rsplit_once(' ').unwrap();
    assert_eq!(&said[4..], place);
    store.into()
}

async fn end_round(store: &str, code: &str) {
    Client::connect(store).await.unwrap().set("exit", code).await.unwrap();
}

async fn log_until(node: &mut Process, text: &str) {
    while !node.log_line().await.contains(text) {}
}

async fn job_at(coordinator: &Server, is_wanted: impl Fn(&Job) -> bool) -> Job {
    let find = || coordinator.status().jobs.into_iter().find(&is_wanted);
    eventually(async || find().is_some()).await;
    find().unwrap()
}

#[tokio::test]
async fn a_new_coordinator_learns_the_job_and_no_worker_restarts() {
    let old = serve(Server::builder()).await;
    let (address, options) = (old.local_addr(), "--nodes 2 --restarts 3");
    let mut nodes = [0, 1].map(|rank| node(address, &format!("{options} --node-rank {rank}"), 1));
    let store = working(&mut nodes[0], "1 0/2").await;
    working(&mut nodes[1], "1 1/2").await;
    let mut spare = node(address, options, 1);
    log_until(&mut spare, "waiting as a spare").await;
    let before = job_at(&old, |job| job.nodes.len() == 3 && job.workers.is_some()).await;

    old.shutdown().await;
    for node in &mut nodes {
        log_until(node, "lost the coordinator").await;
    }
    let (new, started) = (serve_again(address).await, Instant::now());
    let after =
        job_at(&new, |job| job.nodes.len() == 3 && job.rounds.len() == 2 && job.workers.is_some())
            .await;
    assert!(started.elapsed() < ms(2000));
    let summary = |job: &Job| {
        let nodes = job.nodes.iter().map(|node| (node.pid, node.state, node.rank));
        let rounds = job.rounds.iter().map(|r| (r.number, r.size, r.restarts, r.ending.clone()));
        (job.state, BTreeSet::from_iter(nodes), Vec::from_iter(rounds))
    };
    assert_eq!(summary(&after), summary(&before));
    let stacks = crate::command::start(&format!("stacks --store {address}")).finish().await;
    assert_says(stacks.success(), &["0-1"]);

    end_round(&store, "0").await;
    for node in nodes.into_iter().chain([spare]) {
        let finished = node.finish().await;
        assert_eq!(finished.success(), "");
    }
}

#[tokio::test]
async fn a_round_finishes_though_the_coordinator_never_returns_and_that_is_said_once() {
    let coordinator = serve(Server::builder()).await;
    let mut node = node(coordinator.local_addr(), "--nodes 1 --timeout 300ms", 0);
    let store = working(&mut node, "0 0/1").await;
    coordinator.shutdown().await;
    log_until(&mut node, "lost the coordinator").await;
    tokio::time::sleep(ms(700)).await;
    end_round(&store, "0").await;
    let finished = node.finish().await;
    assert_eq!((finished.code, finished.stderr.as_str()), (Some(0), ""));
}

#[tokio::test]
async fn a_failure_with_no_coordinator_names_both_causes() {
    let coordinator = serve(Server::builder()).await;
    let options = "--nodes 2 --restarts 1 --timeout 1s";
    let mut nodes = [0, 1]
        .map(|rank| node(coordinator.local_addr(), &format!("{options} --node-rank {rank}"), 0));
    let store = working(&mut nodes[0], "0 0/2").await;
    coordinator.shutdown().await;
    end_round(&store, "3").await;
    for node in nodes {
        let stderr = node.finish().await.failure(1);
        let error = stderr.split_once("error: ").unwrap().1;
        assert_says(error, &["exited with code 3", "there is no coordinator", "refused"]);
    }
}

#[tokio::test]
async fn a_spare_on_the_coordinators_host_leaves_its_port_to_the_next() {
    let coordinator = serve(Server::builder()).await;
    let (address, options) = (coordinator.local_addr(), "--nodes 1 --timeout 1s");
    let mut member = node(address, options, 0);
    working(&mut member, "0 0/1").await;
    let mut spare = node(address, options, 0);
    log_until(&mut spare, "waiting as a spare").await;
    coordinator.shutdown().await;
    assert_says(spare.finish().await.failure(1), &["there is no coordinator", "refused"]);
}

#[tokio::test]
async fn spares_start_no_rival_to_a_round_that_is_out_of_reach() {
    let coordinator = serve(Server::builder()).await;
    let (proxy, options) =
        (Proxy::start(coordinator.local_addr()), "--nodes 1 --restarts 1 --silence 500ms");
    let mut member = node(proxy.addr(), options, 0);
    let store = working(&mut member, "0 0/1").await;
    let mut spare = node(coordinator.local_addr(), &format!("{options} --timeout 2s"), 0);
    log_until(&mut spare, "waiting as a spare").await;
    proxy.freeze();
    // It has had several silence times in which to start one.
    let gave_up = spare.finish().await;
    assert_eq!(gave_up.stdout, "");
    assert_says(gave_up.failure(1), &["round 0", "may still be running"]);
    end_round(&store, "0").await;
    member.finish().await.success();
}

#[tokio::test]
async fn of_two_rounds_that_meet_the_one_that_has_run_longer_goes_on() {
    let old = serve(Server::builder()).await;
    let address = old.local_addr();
    let proxy = Proxy::start(address);
    let mut elder = node(proxy.addr(), "--nodes 1", 0);
    let store = working(&mut elder, "0 0/1").await;
    proxy.freeze();
    old.shutdown().await;
    let _new = serve_again(address).await;
    let mut newcomer = node(address, "--nodes 1", 0);
    working(&mut newcomer, "0 0/1").await;

    proxy.restore();
    assert_says(newcomer.finish().await.failure(1), &["another run of the job has taken"]);
    end_round(&store, "0").await;
    assert_eq!(elder.finish().await.success(), "");
}

#[tokio::test]
async fn a_node_that_is_lost_while_there_is_no_coordinator_is_replaced_under_the_next() {
    let old = serve(Server::builder()).await;
    let (address, options) = (old.local_addr(), "--nodes 2 --restarts 1 --silence 1s");
    let [mut lead, mut other] =
        [0, 1].map(|rank| node(address, &format!("{options} --node-rank {rank}"), 0));
    working(&mut lead, "0 0/2").await;
    working(&mut other, "0 1/2").await;
    old.shutdown().await;
    lead.signal(SIGKILL);
    log_until(&mut other, "restart 1 of 1").await;

    let new = serve_again(address).await;
    job_at(&new, |job| job.nodes.len() == 1).await;
    let mut replacement = node(address, options, 0);
    working(&mut other, "1 1/2").await;
    end_round(&working(&mut replacement, "1 0/2").await, "0").await;
    for node in [other, replacement] {
        node.finish().await.success();
    }
}
