//! Processes that are stopped past a deadline, while what they wait for arrives.

use musterpoint::rendezvous::Group;
use musterpoint::store::{Client, Server};
use nix::sys::signal::{SIGCONT, SIGSTOP};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};

use crate::command::start;
use crate::groups::until_present;
use crate::process::Process;
use crate::raw::{self, Raw, serve};
use crate::support::*;

const TIMEOUT_MS: u64 = 700;

/// Stops `process`, runs `meanwhile`, and lets it go on once every timer of its own is overdue.
async fn pause<T>(process: &Process, meanwhile: impl Future<Output = T>) -> T {
    let overdue = Instant::now() + ms(TIMEOUT_MS + 600);
    process.signal(SIGSTOP);
    let stat = format!("/proc/{}/stat", process.child.id().unwrap());
    eventually(async || std::fs::read_to_string(&stat).unwrap().contains(") T ")).await;
    let value = meanwhile.await;
    sleep_until(overdue).await;
    process.signal(SIGCONT);
    value
}

#[tokio::test]
async fn a_client_reads_the_key_that_came_in_time() {
    let server = serve(Server::builder()).await;
    let store = Client::connect(server.local_addr()).await.unwrap();
    let reader =
        start(&format!("kv get k --timeout {TIMEOUT_MS}ms --store {}", server.local_addr()));
    eventually(async || server.totals().waiting_clients == 1).await;
    pause(&reader, store.set("k", "v")).await.unwrap();
    assert_eq!(reader.finish().await.success(), "v");
}

#[tokio::test]
async fn a_member_takes_the_rank_that_it_got_in_time() {
    let server = serve(Server::builder()).await;
    let member = start(&format!(
        "join job --size 2 --timeout {TIMEOUT_MS}ms --store {}",
        server.local_addr()
    ));
    until_present(&server, 1).await;
    let _other = pause(&member, Group::builder("job", 2).join(server.local_addr())).await.unwrap();
    assert_says(member.finish().await.success(), &[r#""size":2"#]);
}

#[tokio::test]
async fn a_store_greets_the_client_that_came_in_time_and_keeps_its_keys() {
    let mut server = start(&format!(
        "serve --listen 127.0.0.1:0 --reset-when-idle --greeting-timeout {TIMEOUT_MS}ms"
    ));
    let addr = server.listening().await;
    let mut late = musterpoint::connect(addr).await.unwrap();
    Raw::to(addr).await.quiet(&raw::set("k", "v")).await;
    eventually(async || Client::builder().status(addr).await.unwrap().totals.clients == 0).await;
    pause(&server, late.write_all(&[raw::VALIDATE, &raw::get("k")].concat())).await.unwrap();
    assert_eq!(soon(late.read_u64_le()).await.unwrap(), 1);
}
