//! What the `--metrics` port shows, and to whom. `tests/page` has the page in a browser.

use std::net::SocketAddr;

use musterpoint::rendezvous::{Job, Registry};
use tokio::io::AsyncWriteExt;

use crate::launching::launch;
use crate::process::Process;
use crate::support::*;

async fn request(port: u16, line: &str, host: &str) -> String {
    let mut stream = musterpoint::connect(SocketAddr::from(([127, 0, 0, 1], port))).await.unwrap();
    stream.write_all(format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
    String::from_utf8(until_closed(&mut stream).await).unwrap()
}

async fn serve(more: &str) -> (Process, SocketAddr, u16) {
    let mut server = crate::command::start(&format!("serve --listen 127.0.0.1:0 {more}"));
    let store = server.listening().await;
    let port = server.line().await.rsplit(':').next().unwrap().parse().unwrap();
    (server, store, port)
}

#[tokio::test]
async fn the_first_response_has_the_state_as_text_and_only_its_viewers_get_jobs_metrics() {
    let (_server, store, port) = serve("--metrics 127.0.0.1:0").await;
    let mut job = Job::builder("<b>job", 1..=1).join(store).unwrap();
    job.next_round().await.unwrap().unwrap().fail("<script>alert(1)</script>\nsecond line");
    let _round = job.next_round().await.unwrap();

    let page = request(port, "GET /", "localhost:1").await;
    assert_says(
        &page,
        &[
            "Job &lt;b&gt;job",
            "&lt;/script&gt;\nsecond line",
            "round 1, on 1 node",
            "default-src 'none'",
        ],
    );
    assert!(!page.contains("<script>") && !page.contains("//"), "{page}");
    let metrics = request(port, "GET /metrics", "any").await;
    assert_says(
        &metrics,
        &["_jobs 1\n", "_job_nodes 1\n", "_rounds_total 2\n", "_failed_rounds_total 1\n"],
    );
    assert!(!metrics.contains("job_name"), "{metrics}");
    assert_says(
        request(port, "GET /metrics", "localhost").await,
        &[
            r#"_job_state{job_name="<b>job",state="running"} 1"#,
            r#"_job_restarts_total{job_name="<b>job",cause="unknown"} 1"#,
            "_job_lost_seconds_total{",
        ],
    );
    assert_says(request(port, "POST /", "127.0.0.1").await, &["405"]);
    assert_says(request(port, "GET /", "rebound.example").await, &["404"]);
}

#[tokio::test]
async fn registrations_holders_and_waiters_are_shown_and_counted() {
    let (_server, store, port) = serve("--metrics 127.0.0.1:0").await;
    let registry = Registry::open(store).unwrap();
    let _claims =
        (registry.register("<b>db", "<i>a").await, registry.elect("<b>db", "first").await);
    let counted = async || {
        let metrics = request(port, "GET /metrics", "any").await;
        ["_registrations 1\n", "_lock_holders 1\n", "_lock_waiters 1\n"]
            .iter()
            .all(|line| metrics.contains(line))
    };
    let mut waiting = std::pin::pin!(registry.elect("<b>db", "second"));
    pending_after(&mut waiting, eventually(counted)).await;
    assert_says(
        request(port, "GET /", "localhost").await,
        &["Name &lt;b&gt;db", "holds the lock</td><td>first", "waits</td><td>second", "&lt;i&gt;a"],
    );
}

#[tokio::test]
async fn beyond_loopback_the_page_needs_its_flag() {
    for (flag, answer) in [("", "needs --page"), (" --page", "<h1>Musterpoint")] {
        let (_server, _, port) =
            serve(&format!("--metrics 0.0.0.0:0 --allow 127.0.0.1{flag}")).await;
        assert_says(request(port, "GET /", "127.0.0.1").await, &[answer]);
    }
}

#[tokio::test]
async fn a_launcher_that_hosts_the_coordinator_can_open_it_too() {
    let (store, page) = (ReservedPort::new(), ReservedPort::new());
    let options = format!(
        "-n 2 --nodes 1 --store {} --metrics 127.0.0.1:{}",
        store.addr(),
        page.addr().port()
    );
    let _run = launch(&options, "exec sleep 99");
    eventually(async || {
        request(page.addr().port(), "GET /", "localhost").await.contains("rank 1, running")
    })
    .await;
}
