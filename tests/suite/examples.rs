use musterpoint::testing::Authority;
use musterpoint::{Framed, handshake};

use crate::process::Process;
use crate::support::*;

#[tokio::test]
async fn hello_meets_its_clients() {
    let output = Process::start("examples/hello", &[]).finish().await.success();
    assert_says(output, &["\"hello, alpha\"", "\"hello, gamma\"", "met all 3"]);
}

#[tokio::test]
async fn the_echo_client_prints_each_echo() {
    let mut server = Process::start("examples/echo_server", &["localhost:0"]);
    let addr = server.listening().await.to_string();
    let client = Process::start("examples/echo_client", &[&addr, "one", "", "two words"]);
    assert_eq!(client.finish().await.success(), "one\n\ntwo words\n");
}

#[tokio::test]
async fn the_echo_client_explains_a_failure() {
    let (closed, frozen) = (ReservedPort::new(), SilentPeer::frozen());
    for (addr, cause) in [(closed.addr(), "refused"), (frozen.addr(), "no echo")] {
        let args = [&addr.to_string(), "--timeout", "0.2", "hi"];
        let error = Process::start("examples/echo_client", &args).finish().await.failure(1);
        assert_says(error, &[&addr.to_string(), cause]);
    }
}

#[tokio::test]
async fn the_tracker_hands_out_an_offer_once() {
    let mut tracker = Process::start("examples/tvm_tracker", &["127.0.0.1:0"]);
    let addr = tracker.listening().await.to_string();
    let (put, request) = (r#"[3, "k", [9091, "k:1"], null]"#, r#"[4, "k", "", 1]"#);
    let client = Process::start("peer", &["tvm", &addr, "[1]", put, "[7]", request, "[7]"]);
    let replies = "0\n0\n[\"k:1\"]\n[0,[\"127.0.0.1\",9091,\"k:1\"]]\n[]\n";
    assert_eq!(client.finish().await.success(), replies);
}

#[tokio::test]
async fn the_gatekeeper_admits_only_the_word() {
    let mut gatekeeper = Process::start("examples/gatekeeper", &["127.0.0.1:0", "sesame"]);
    let addr = gatekeeper.listening().await;
    let error = handshake::connect(addr, "barley").await.unwrap_err();
    assert_eq!(error.rejection().unwrap(), b"wrong word");

    let (stream, reply) = handshake::connect(addr, "sesame").await.unwrap();
    assert_eq!(reply, "welcome");
    let mut frames = Framed::new(stream);
    frames.send_bytes("echo").await.unwrap();
    assert_eq!(frames.recv_bytes().await.unwrap().unwrap(), "echo");
}

#[tokio::test]
async fn hyper_fetches_from_axum_and_refuses_https() {
    let mut server = Process::start("examples/axum_server", &["localhost:0"]);
    let port = server.listening().await.port();
    let fetch = |scheme| {
        Process::start("examples/hyper_client", &[&format!("{scheme}://localhost:{port}/")])
            .finish()
    };
    assert_eq!(fetch("http").await.success(), "200 OK\nhello from axum\n");
    let peer = Process::start("examples/hyper_client", &[&format!("http://127.0.0.1:{port}/peer")]);
    assert_says(peer.finish().await.success(), &["200 OK\n127.0.0.1:"]);
    assert_says(fetch("https").await.failure(1), &["nothing here adds TLS"]);
}

#[tokio::test]
#[cfg(unix)]
async fn axum_finishes_a_request_after_ctrl_c() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let mut server = Process::start("examples/axum_server", &["localhost:0"]);
    let mut client = musterpoint::connect(server.listening().await).await.unwrap();
    let head = "POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    client.write_all(head.as_bytes()).await.unwrap();
    client.read_u8().await.unwrap();

    server.signal(nix::sys::signal::SIGINT);
    assert_eq!(server.line().await, "draining");
    client.write_all(b"late").await.unwrap();
    assert!(until_closed(&mut client).await.ends_with(b"\r\n\r\nlate"));
    server.finish().await.success();
}

#[tokio::test]
async fn tokio_util_reads_our_frames_and_we_read_its() {
    let output = Process::start("examples/length_delimited", &[]).finish().await.success();
    assert_eq!(output, "tokio-util read b\"ping\"\nmusterpoint read b\"pong\"\n");
}

#[tokio::test]
async fn muster_counts_the_primes() {
    let output = Process::start("examples/muster", &[]).finish().await.success();
    assert_says(output, &["rank 3 found", "together: 78498 primes"]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn tonics_client_waits_for_whichever_server_comes_up() {
    let (down, late) = (ReservedPort::new(), ReservedPort::new());
    let client =
        Process::start("examples/tonic_client", &[&format!("{},{}", down.addr(), late.addr())]);
    let _server = Process::start("examples/tonic_server", &[&late.addr().to_string()]);
    assert_eq!(client.finish().await.success(), "SERVING\n");
}

/// A folder with a CA, and the paths of a certificate for `localhost` and of that CA.
fn certificates() -> (tempfile::TempDir, [String; 2]) {
    let (folder, ca) = (tempfile::tempdir().unwrap(), Authority::new());
    let own = ca.issue(["localhost"]);
    let paths =
        [("own", &[own.cert(), own.key()].concat()[..]), ("ca", ca.cert())].map(|(name, pem)| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).display().to_string()
        });
    (folder, paths)
}

#[tokio::test]
async fn the_tls_service_answers_under_its_own_name_only() {
    let (_folder, [own, ca]) = certificates();
    let mut server = Process::start("examples/tls_server", &["localhost:0", &own, &ca]);
    let port = server.listening().await.port();
    let call = |host| {
        Process::start("examples/tls_client", &[&format!("{host}:{port}"), &own, &ca, "Ada"])
            .finish()
    };
    assert_eq!(call("localhost").await.success(), "hello, Ada; certificates shown: 1\n");
    assert_says(call("127.0.0.1").await.failure(1), &["for another host"]);
}

#[tokio::test]
async fn the_replicated_service_is_found_by_name_and_outlives_its_primary() {
    let store = musterpoint::store::Server::bind("127.0.0.1:0").await.unwrap();
    let flag = format!("--store={}", store.local_addr());
    let start =
        |args: &[&str]| Process::start("examples/replicated_kv", &[args, &[&flag]].concat());
    let primary = start(&["replica", "127.0.0.1:0"]);
    eventually(async || store.totals().lock_holders == 1).await;
    let _others = [(); 2].map(|()| start(&["replica", "127.0.0.1:0"]));
    start(&["set", "colour", "teal"]).finish().await.success();
    primary.kill().await;
    assert_eq!(start(&["get", "colour"]).finish().await.success(), "teal\n");
    assert_says(start(&["get", "size"]).finish().await.failure(1), &["no such key"]);
}

#[tokio::test]
#[cfg(unix)]
async fn every_server_stops_cleanly_on_sigterm_despite_idle_and_unfinished_clients() {
    use tokio::io::AsyncWriteExt;

    let ((_folder, [own, ca]), any) = (certificates(), "127.0.0.1:0");
    let stop = async |(name, args): (&str, &[&str])| {
        let mut server = Process::start(&format!("examples/{name}"), args);
        let addr = server.listening().await;
        let (_idle, mut unfinished) =
            tokio::try_join!(musterpoint::connect(addr), musterpoint::connect(addr)).unwrap();
        unfinished.write_all(b"P").await.unwrap();
        server.signal(nix::sys::signal::SIGTERM);
        server.finish().await.success();
    };
    let store = ReservedPort::new();
    let store = store.addr().to_string();
    let servers = [
        ("axum_server", &[any][..]),
        ("echo_server", &[any]),
        ("gatekeeper", &[any, "word"]),
        ("replicated_kv", &["replica", any, "--store", &store]),
        ("tls_server", &[any, &own, &ca]),
        ("tonic_server", &[any]),
        ("tvm_tracker", &[any]),
    ];
    futures::future::join_all(servers.map(stop)).await;
}

#[tokio::test]
#[cfg(unix)]
async fn the_echo_server_does_not_wait_for_an_idle_client() {
    let mut server = Process::start("examples/echo_server", &["127.0.0.1:0"]);
    let mut idle = Framed::new(musterpoint::connect(server.listening().await).await.unwrap());
    idle.send_bytes("hello").await.unwrap();
    idle.recv_bytes().await.unwrap();
    server.signal(nix::sys::signal::SIGTERM);
    let finished = server.finish().await;
    assert_eq!((finished.code, &*finished.stderr), (Some(0), "shut down: 1 connection finished\n"));
}

#[tokio::test]
async fn the_elastic_service_shares_out_its_shards_again() {
    let coordinator = crate::raw::serve(musterpoint::store::Server::builder()).await;
    let start = || Process::start("examples/elastic", &[&coordinator.local_addr().to_string()]);
    let mut first = start();
    assert_says(first.line().await, &["round 0: serving shards [0, 1, 2, "]);
    let mut second = start();
    assert_says(first.line().await, &["more nodes have come"]);
    assert_eq!(first.line().await, "round 1: serving shards [0, 2, 4, 6, 8, 10]");
    assert_eq!(second.line().await, "round 1: serving shards [1, 3, 5, 7, 9, 11]");
    first.kill().await;
    assert_says(second.line().await, &["node 0 (host ", "was killed"]);
    assert_says(second.line().await, &["round 2: serving shards [0, 1, 2, "]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_readmes_job_loses_a_node_and_goes_on() {
    let programs = crate::process::path_of("musterpoint").parent().unwrap().display().to_string();
    let mut demo = tokio::process::Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../examples/lose-a-node"
    ));
    demo.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
    let finished = Process::spawn(&mut demo).finish().await;
    assert_says(&finished.stderr, &["node 2 (host ", "restart 1 of 1"]);
    assert_says(finished.success(), &["step 3 with 6 workers", "step 6 with 4 workers"]);
}
