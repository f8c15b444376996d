//! Watches and locks beside etcd's, and what idle registrations cost.

use std::cell::Cell;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use musterpoint::rendezvous::Registry;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::report::Report;
use super::servers::{Kind, Server, command};
use super::{WALL, block_on};

/// These two are the same in `etcd_client.go`.
const CHANGES: usize = 21;
const TURNS: usize = 2000;
/// Six heartbeats, of which the store answers one.
const IDLE_TIME: Duration = Duration::from_secs(24);

pub(super) fn compare(report: &mut Report) {
    let (theirs, ours) = (|| on_etcd("watchers 1000"), || [block_on(watchers(1000))]);
    report.compare("A change reaches 1,000 watchers", "etcd", [(WALL, Some(5.0))], theirs, ours);
    let (theirs, ours) = (|| on_etcd("contenders 8"), || [block_on(contenders(8))]);
    report.compare("A lock changes hands 2,000 times", "etcd", [(WALL, Some(10.0))], theirs, ours);
    report.time("A killed holder's entry is gone", 50, || {
        block_on(after_kill("register name value"))
    });
    report.time("A killed holder's lock is passed on", 50, || block_on(after_kill("lock name")));
    report.note("1,000 idle registrations", "A tenth of the next", || block_on(idle(1000)));
    report.note("10,000 idle registrations", "Under 64 MiB and 2%", || block_on(idle(10_000)));
}

fn on_etcd(work: &str) -> [f64; 1] {
    let server = block_on(Server::start(Kind::Etcd));
    let output =
        command(&format!("etcd_client {} {work}", server.addr)).stdout(Stdio::piped()).output();
    [String::from_utf8(output.unwrap().stdout).unwrap().trim().parse().unwrap()]
}

/// The median time from the start of a registration until the last watcher has it.
async fn watchers(count: usize) -> f64 {
    let (server, (seen, mut sightings)) =
        (Server::start(Kind::Ours).await, mpsc::unbounded_channel());
    let mut tasks = JoinSet::new();
    for _ in 0..count {
        let (mut watch, seen) =
            (Registry::open(server.addr).unwrap().watch("name").unwrap(), seen.clone());
        watch.next().await.unwrap();
        tasks.spawn(async move {
            while seen.send(watch.next().await.unwrap().entries().len()).is_ok() {}
        });
    }
    let writer = Registry::open(server.addr).unwrap();
    let (mut entries, mut times) = (vec![writer.register("warm", "up").await.unwrap()], Vec::new());
    for change in 1..=CHANGES {
        sleep(Duration::from_millis(100)).await;
        let started = Instant::now();
        entries.push(writer.register("name", "host:7000").await.unwrap());
        for _ in 0..count {
            assert_eq!(sightings.recv().await, Some(change));
        }
        times.push(started.elapsed());
    }
    times.sort_unstable();
    times[CHANGES / 2].as_secs_f64()
}

async fn contenders(count: usize) -> f64 {
    let (server, last) = (Server::start(Kind::Ours).await, Cell::new(0));
    let registries = Vec::from_iter((0..count).map(|_| Registry::open(server.addr).unwrap()));
    for registry in &registries {
        drop(registry.lock("warm").await.unwrap());
    }
    let contend = async |registry: &Registry| {
        for _ in 0..TURNS / count {
            let lock = registry.lock("lock").await?;
            assert!(last.replace(lock.fence()) < lock.fence());
            lock.release().await?;
        }
        std::io::Result::Ok(())
    };
    let started = Instant::now();
    try_join_all(registries.iter().map(contend)).await.unwrap();
    started.elapsed().as_secs_f64()
}

/// From the SIGKILL of the command until the name is empty, or its lock is ours.
async fn after_kill(claim: &str) -> Duration {
    let server = Server::start(Kind::Ours).await;
    let line = format!("musterpoint {claim} --store {} -- sleep 60", server.addr);
    let (mut holder, registry) =
        (command(&line).spawn().unwrap(), Registry::open(server.addr).unwrap());
    let mut watch = registry.watch("name").unwrap();
    let is_lock = loop {
        let view = watch.next().await.unwrap();
        if view.holder().is_some() || !view.entries().is_empty() {
            break view.holder().is_some();
        }
    };
    let passed_on = async {
        if is_lock {
            drop(registry.lock("name").await.unwrap());
        } else {
            assert_eq!(watch.next().await.unwrap().entries(), []);
        }
        Instant::now()
    };
    let kill = async {
        sleep(Duration::from_millis(100)).await;
        let killed = Instant::now();
        holder.kill().map(|()| killed).unwrap()
    };
    let (passed_on, killed) = tokio::join!(passed_on, kill);
    holder.wait().unwrap();
    passed_on - killed
}

/// Each has a connection of its own, and they come evenly, as those of separate processes would.
async fn idle(count: usize) -> String {
    let (server, mut tasks) = (Server::start(Kind::Ours).await, JoinSet::new());
    let (addr, heartbeat) = (server.addr, Duration::from_secs(4));
    tasks.extend((0..count).map(|index| async move {
        sleep(heartbeat * index as u32 / count as u32).await;
        let (name, value) = (format!("service-{}", index % 100), format!("host-{index}:7000"));
        Registry::open(addr).unwrap().register(&name, value).await.unwrap()
    }));
    let (_entries, before) = (tasks.join_all().await, server.cpu());
    sleep(IDLE_TIME).await;
    let share = (server.cpu() - before).as_secs_f64() / IDLE_TIME.as_secs_f64();
    let status = musterpoint::store::Client::builder().status(addr).await.unwrap();
    assert_eq!((status.totals.registrations, status.totals.failed_connections), (count, 0));
    format!("{:.1} MiB and {:.2}% of a core in the store", server.resident_mib(), 100.0 * share)
}
