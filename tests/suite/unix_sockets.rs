//! `unix:PATH` wherever a service names an endpoint.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use musterpoint::connector::{self, Redirect, Retry};
use musterpoint::testing::Authority;
use musterpoint::transport::{TlsAcceptor, TlsConnector};
use musterpoint::{
    Acceptor, Connector, Endpoint, Reconnecting, Server, acceptor, connect, connect_any, store,
};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::process::Process;
use crate::support::*;

fn socket_file() -> (TempDir, PathBuf, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my app.sock");
    let endpoint = format!("unix:{}", path.display());
    (folder, path, endpoint)
}

/// A process that another test is starting holds a copy of the last listener until its `exec`.
async fn bind_after_close(endpoint: &str) -> Acceptor<musterpoint::AnyStream> {
    let mut acceptor = None;
    eventually(async || {
        acceptor = Acceptor::bind_any(endpoint).await.ok();
        acceptor.is_some()
    })
    .await;
    acceptor.unwrap()
}

#[apply(both_runtimes)]
async fn one_server_takes_both_kinds_and_knows_the_user() {
    let (_folder, _, unix) = socket_file();
    let acceptor = Acceptor::bind_any(format!("{unix},127.0.0.1:0")).await.unwrap();
    let [path, tcp] = <[Endpoint; 2]>::try_from(acceptor.local_endpoints().to_vec()).unwrap();
    assert_eq!(path.to_string(), unix);
    tokio::spawn(Server::new(acceptor).serve(async |mut stream, peer| {
        let seen = (peer.user_id(), peer.process_id(), peer.addr().map(|addr| addr.ip()));
        stream.write_all(format!("{seen:?}").as_bytes()).await
    }));
    let (user, pid) = (nix::unistd::geteuid(), std::process::id());
    for (endpoint, seen) in [
        (path, format!("(Some({user}), Some({pid}), None)")),
        (tcp, "(None, None, Some(127.0.0.1))".into()),
    ] {
        assert_eq!(until_closed(&mut connect_any(endpoint).await.unwrap()).await, seen.as_bytes());
    }
}

#[tokio::test]
async fn only_a_stale_socket_is_replaced() {
    let (folder, path, endpoint) = socket_file();
    let refusal = async |cause| {
        let error = Acceptor::bind_any(&endpoint).await.unwrap_err();
        assert_eq!(error.kind(), acceptor::ErrorKind::AddrInUse);
        assert_says(error, &[&endpoint, cause]);
    };
    let live = Acceptor::builder().backlog(0).bind_any(&endpoint).await.unwrap();
    // The first of these fills its queue.
    for _ in 0..3 {
        refusal("another server is listening").await;
    }
    drop(live);
    let second = bind_after_close(&endpoint).await;
    tokio::try_join!(second.accept(), async { Ok(connect_any(&endpoint).await?) }).unwrap();

    std::fs::rename(&path, folder.path().join("moved")).unwrap();
    drop(second);
    std::os::unix::fs::symlink("moved", &path).unwrap();
    refusal("no socket").await;
    std::fs::remove_file(&path).unwrap();
    let datagrams = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    refusal("may be in use").await;
    drop((datagrams, std::fs::remove_file(&path)));
    std::fs::write(&path, "precious").unwrap();
    refusal("no socket").await;
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn of_servers_that_start_together_one_gets_the_path() {
    for _ in 0..30 {
        let (_folder, _, endpoint) = socket_file();
        let binding = (0..8).map(|_| tokio::spawn(Acceptor::bind_any(endpoint.clone())));
        let bound = futures::future::try_join_all(binding).await.unwrap();
        assert_eq!(bound.iter().flatten().count(), 1);
    }
}

#[tokio::test]
async fn the_file_gets_its_mode_and_a_missing_folder_is_named() {
    let (_folder, path, endpoint) = socket_file();
    let _acceptor = Acceptor::builder().file_mode(0o660).bind_any(&endpoint).await.unwrap();
    assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o660);
    let error = Acceptor::bind_any(endpoint.replace("my app", "no/app")).await.unwrap_err();
    assert_says(error, &["no/app.sock", "folder does not exist"]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn an_abstract_name_has_no_file_and_no_mode() {
    let endpoint = format!("unix:@musterpoint-test-{}", std::process::id());
    let error = Acceptor::builder().file_mode(0o600).bind_any(&endpoint).await.unwrap_err();
    assert_says(error, &["admits every user"]);
    let acceptor = Acceptor::bind_any(&endpoint).await.unwrap();
    assert_eq!(acceptor.local_endpoints()[0].to_string(), endpoint);
    assert!(connect_any(&endpoint).await.unwrap().unix().is_some());
}

#[apply(both_runtimes)]
async fn a_client_waits_for_a_late_server_and_follows_its_restart_under_tls() {
    let ((_folder, _, endpoint), down, ca) = (socket_file(), ReservedPort::new(), Authority::new());
    let (identity, tls) = (ca.issue(["localhost"]), TlsConnector::from_pem(ca.cert()).unwrap());
    let greet = move |stream, server: Endpoint| tls.connect(stream, &server.host());
    let mut client =
        Reconnecting::new_any(Connector::new(), [down.addr().to_string(), endpoint.clone()], greet)
            .unwrap();
    for life in 0..2 {
        let serving = async {
            let (stream, _) = bind_after_close(&endpoint).await.accept().await?;
            let mut stream =
                TlsAcceptor::from_pem(identity.cert(), identity.key())?.accept(stream).await?;
            stream.write_u8(life).await.and(stream.shutdown().await)
        };
        let (read, served) =
            soon(async { tokio::join!(biased; client.with(async |s| s.read_u8().await), serving) })
                .await;
        assert_eq!((read.unwrap().unwrap(), served.unwrap()), (life, ()));
        assert!(client.with(async |stream| stream.read_u8().await).await.unwrap().is_err());
    }
}

#[tokio::test]
async fn a_failure_names_the_path_and_the_likely_cause() {
    let ((_folder, path, endpoint), once) = (socket_file(), Connector::new().retry(Retry::never()));
    let error = once.connect_any(&endpoint).await.unwrap_err();
    assert_eq!(
        (error.outcomes()[0].step(), error.outcomes()[0].addr()),
        (connector::Step::Connect, None)
    );
    assert_says(error, &[&format!("\n  {endpoint}: No such file"), "has not started"]);
    std::fs::write(path, "").unwrap();
    assert_says(once.connect_any(&endpoint).await.unwrap_err(), &["nothing listens there"]);
}

#[tokio::test]
async fn whatever_needs_tcp_refuses_a_path_at_once() {
    let (_folder, _, endpoint) = socket_file();
    let _live = Acceptor::bind_any(&endpoint).await.unwrap();
    let errors: [io::Error; 6] = [
        connect(&endpoint).await.unwrap_err().into(),
        Acceptor::bind(&endpoint).await.unwrap_err().into(),
        Reconnecting::new(Connector::new(), &endpoint, async |stream, _| Ok(stream))
            .unwrap_err()
            .into(),
        store::Client::connect(&endpoint).await.unwrap_err().into(),
        store::Server::bind(&endpoint).await.unwrap_err().into(),
        soon(async {
            musterpoint::rendezvous::Job::builder("j", 1..=1).join(&endpoint)?.next_round().await
        })
        .await
        .unwrap_err()
        .into(),
    ];
    errors.iter().for_each(|error| assert_says(error, &["needs a TCP address", "connect_any"]));

    let ((_acceptor, addr), once) = (listen().await, Connector::new().retry(Retry::never()));
    let redirect = async |_| Err::<(), _>(Redirect::to(endpoint.parse()?).into());
    assert_says(once.connect_with(addr, redirect).await.unwrap_err(), &["needs a TCP address"]);
}

#[tokio::test]
async fn the_programs_take_a_path() {
    let (_folder, _, endpoint) = socket_file();
    let start = async |name: &str, endpoint: &str| {
        let mut server = Process::start(&format!("examples/{name}"), &[endpoint]);
        assert_eq!(server.line().await, format!("listening on {endpoint}"));
        server
    };
    let probe = Process::start("musterpoint", &["probe", &endpoint]);
    let _echo = start("echo_server", &endpoint).await;
    assert_eq!(probe.finish().await.success(), format!("connected to {endpoint}\n"));
    assert_eq!(
        Process::start("examples/echo_client", &[&endpoint, "hi"]).finish().await.success(),
        "hi\n"
    );

    let grpc = endpoint.replace("my app", "grpc");
    let _tonic = start("tonic_server", &grpc).await;
    assert_eq!(
        Process::start("examples/tonic_client", &[&grpc]).finish().await.success(),
        "SERVING\n"
    );

    let http = endpoint.replace("my app", "http");
    let (_axum, mut client) =
        (start("axum_server", &http).await, connect_any(&http).await.unwrap());
    client.write_all(b"GET /peer HTTP/1.0\r\n\r\n").await.unwrap();
    let reply = String::from_utf8(until_closed(&mut client).await).unwrap();
    assert_says(
        reply,
        &["200 OK", &format!("user {} (pid {})", nix::unistd::geteuid(), std::process::id())],
    );
}
