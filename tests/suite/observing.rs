//! `musterpoint status` and the metrics.

use musterpoint::rendezvous::Group;
use musterpoint::store::{Client, Server};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::command::{run, start};
use crate::groups::until_present;
use crate::raw::{self, Raw, serve};
use crate::support::*;

#[tokio::test]
async fn status_shows_groups_waits_and_totals() {
    let server = serve(Server::builder()).await;
    let addr = server.local_addr();
    for rank in [0, 1, 4] {
        tokio::spawn(Group::builder("job\x1b", 6).rank(rank).join(addr));
    }
    let [mut waiter, mut arrival] = Raw::several(&server).await;
    waiter.quiet(&[raw::set("/here", ""), raw::wait(&["/here", "/b\n", "/a"])].concat()).await;
    arrival.quiet(&raw::barrier("/meet", 3)).await;
    until_present(&server, 3).await;

    let (text, peer) =
        (run(&format!("status --store {addr}")).await.success(), waiter.0.local_addr().unwrap());
    assert_says(&text, &["5 clients (2 waiting for keys), 1 group, 2 keys"]);
    assert_says(&text, &["group \"job\\u{1b}\" in join", "missing 2-3, 5 of 6; present 0-1, 4"]);
    assert_says(
        &text,
        &["keys \"a\", \"b\\n\" awaited", &peer.to_string(), "barrier \"meet\" at 1 of 3"],
    );

    let mut watch = start(&format!("status --json --watch --store {addr}"));
    let status: Value = serde_json::from_str(&watch.line().await).unwrap();
    assert_eq!(status["groups"][0]["missing"], json!([[2, 3], [5, 5]]));
    assert_eq!(
        (&status["waits"][0]["client"], &status["waits"][0]["absent"]),
        (&json!(peer), &json!(2))
    );
    drop((waiter, arrival));
    while !watch.line().await.contains(r#""waits":[]"#) {}
}

#[tokio::test]
async fn status_stays_short_however_many_wait() {
    let server = serve(Server::builder()).await;
    let mut clients = Raw::several::<10>(&server).await;
    for (index, client) in clients.iter_mut().enumerate() {
        let own = (0..500).flat_map(|key| raw::wait(&[&format!("/own/{index}/{key}")]));
        client
            .quiet(&raw::wait(&["/shared"]).repeat(500).into_iter().chain(own).collect::<Vec<_>>())
            .await;
    }
    let text = run(&format!("status --store {}", server.local_addr())).await.success();
    assert_says(&text, &["and 4981 more sets of keys"]);
    assert!(text.lines().count() < 25 && text.lines().all(|line| line.len() < 200), "{text}");
}

#[tokio::test]
async fn metrics_and_health_are_served() {
    let mut server = start("serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0");
    let store = Client::connect(server.listening().await).await.unwrap();
    store.set("k", "v").await.unwrap();
    let endpoint = server.line().await.strip_prefix("metrics on ").unwrap().to_owned();
    for (path, expected) in [
        (
            "metrics",
            &["200 OK", "\nmusterpoint_keys 1\n", "\nmusterpoint_clients 1\n", "requests_total"][..],
        ),
        ("healthz", &["200 OK"]),
        ("other", &["404"]),
    ] {
        assert_says(fetch(&endpoint, path).await, expected);
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn status_and_health_name_the_limit_when_descriptors_run_out() {
    use crate::process::{Process, path_of};

    let mut shell = tokio::process::Command::new("sh");
    shell.args([
        "-c",
        "ulimit -n 128 && exec \"$0\" serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0",
    ]);
    let mut server = Process::spawn(shell.arg(path_of("musterpoint")));
    let addr = server.listening().await;
    let metrics = server.line().await.strip_prefix("metrics on ").unwrap().to_owned();
    let mut clients = Vec::new();
    for _ in 0..200 {
        clients.push(musterpoint::connect(addr).await.unwrap());
        clients.last_mut().unwrap().write_all(&[raw::VALIDATE, raw::PING].concat()).await.unwrap();
    }

    let limit = "its limit of 128 open files";
    assert_says(run(&format!("status --store {addr}")).await.success(), &[limit]);
    // These take each descriptor that falls free, and hold it for as long as they may.
    let crowd = futures::future::try_join_all((0..600).map(|_| musterpoint::connect(addr))).await;
    for _ in 0..5 {
        let health = tokio::time::timeout(ms(2000), fetch(&metrics, "healthz")).await;
        assert_says(health.expect("it does not queue behind them"), &["200 OK", limit]);
    }
    drop(crowd);
    assert_says(
        run(&format!("kv add n --timeout 500ms --store {addr}")).await.failure(1),
        &[limit],
    );
    while !server.log_line().await.contains(limit) {}

    let patient = start(&format!("kv add n --store {addr}"));
    clients.clear();
    assert_eq!(patient.finish().await.success(), "1\n");
    assert!(fetch(&metrics, "healthz").await.ends_with("\r\n\r\nok\n"));
}

async fn fetch(endpoint: &str, path: &str) -> String {
    let mut http = musterpoint::connect(endpoint).await.unwrap();
    http.write_all(format!("GET /{path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.unwrap();
    String::from_utf8(until_closed(&mut http).await).unwrap()
}
