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
    let ((_socket, refused), (_acceptor, mute)) = (refusing(), listen().await);
    for (addr, cause) in [(refused, "refused"), (mute, "no echo")] {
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
