//! A server that has run out of slots or descriptors.

use std::io;
use std::time::Duration;

use futures::future::try_join_all;
use musterpoint::acceptor::FailureKind;
use musterpoint::{Acceptor, AnyStream, Connector, Endpoint, Framed, Server, connect, connect_any};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::process::{Process, path_of};
use crate::support::*;

const SILENCE: Duration = ms(100);

type AnyServer = Server<AnyStream>;

/// One server on TCP and one on a Unix socket, since each kind is watched in its own way.
async fn both_kinds<Serving: Future<Output = io::Result<()>> + Send + 'static>(
    serve: impl Fn(AnyServer) -> Serving,
    test: impl AsyncFn(Endpoint, mpsc::UnboundedReceiver<FailureKind>),
) {
    let folder = tempfile::tempdir().unwrap();
    for endpoint in ["127.0.0.1:0".into(), format!("unix:{}/s", folder.path().display())] {
        let (acceptor, (report, failures)) =
            (Acceptor::bind_any(endpoint).await.unwrap(), mpsc::unbounded_channel());
        let endpoint = acceptor.local_endpoints()[0].clone();
        let server =
            Server::new(acceptor).on_failure(move |failure| _ = report.send(failure.kind()));
        tokio::spawn(serve(server.make_way_after(SILENCE)));
        test(endpoint, failures).await;
    }
}

async fn echo(stream: AnyStream) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::io::copy(&mut reader, &mut writer).await.map(drop)
}

async fn speaking(endpoint: &Endpoint) -> AnyStream {
    let mut stream = connect_any(endpoint).await.unwrap();
    stream.write_u8(7).await.unwrap();
    stream
}

async fn served(endpoint: &Endpoint) -> AnyStream {
    let mut stream = speaking(endpoint).await;
    assert_eq!(soon(stream.read_u8()).await.unwrap(), 7);
    stream
}

#[apply(both_runtimes)]
async fn only_those_that_never_spoke_make_way_and_only_for_somebody() {
    let serve = |server: AnyServer| server.max_connections(3).serve(|stream, _| echo(stream));
    both_kinds(serve, async |endpoint, mut failures| {
        let mut idle = served(&endpoint).await;
        let mut silent = try_join_all([(); 2].map(|()| connect_any(&endpoint))).await.unwrap();
        let _newcomer = served(&endpoint).await;
        assert_eq!(failures.recv().await, Some(FailureKind::MadeWay));

        // A time must pass here, to show that nobody else goes.
        pending_after(failures.recv(), tokio::time::sleep(3 * SILENCE)).await;
        let mut answers = 0;
        for stream in silent.iter_mut().chain([&mut idle]) {
            _ = stream.write_u8(1).await;
            answers += usize::from(soon(stream.read_u8()).await.is_ok());
        }
        assert_eq!(answers, 2);
    })
    .await;
}

#[apply(both_runtimes)]
async fn a_silent_greeting_makes_way() {
    let greet = async |mut stream: AnyStream, _| Ok((stream.read_u8().await?, stream));
    let serve = |server: AnyServer| {
        let server = server.max_greetings(1).greeting_timeout(ms(600_000));
        server.serve_with(greet, async |(byte, mut stream), _| stream.write_u8(byte).await)
    };
    both_kinds(serve, async |endpoint, _| {
        let mut silent = connect_any(&endpoint).await.unwrap();
        served(&endpoint).await;
        assert_eq!(until_closed(&mut silent).await, b"");
    })
    .await;
}

#[tokio::test]
async fn a_subscriber_that_is_being_fed_and_a_request_that_is_unread_keep_their_places() {
    async fn feed(mut stream: AnyStream) -> io::Result<()> {
        while tokio::time::timeout(ms(5), stream.read_u8()).await.is_err() {
            stream.write_u8(0).await?;
        }
        Ok(())
    }
    async fn nobody_goes(
        mut holder: AnyStream,
        endpoint: Endpoint,
        mut failures: mpsc::UnboundedReceiver<FailureKind>,
    ) {
        let _waiting = speaking(&endpoint).await;
        let (mut fed, limit) = (tokio::io::sink(), 3 * ms(500));
        let closed = tokio::time::timeout(limit, tokio::io::copy(&mut holder, &mut fed)).await;
        assert!(closed.is_err() && failures.try_recv().is_err(), "it has had to make way");
    }
    let limited = |server: AnyServer| server.max_connections(1).make_way_after(ms(500));
    let busy = async |_stream, _| std::future::pending().await;
    tokio::join!(
        both_kinds(
            |server| limited(server).serve(|stream, _| feed(stream)),
            async |endpoint, failures| {
                nobody_goes(connect_any(&endpoint).await.unwrap(), endpoint, failures).await;
            }
        ),
        both_kinds(
            |server| limited(server).serve(busy),
            async |endpoint, failures| {
                nobody_goes(speaking(&endpoint).await, endpoint, failures).await;
            }
        ),
    );
}

#[apply(both_runtimes)]
async fn an_address_or_a_user_has_only_its_share() {
    let serve =
        |server: AnyServer| server.max_connections_per_address(2).serve(|stream, _| echo(stream));
    both_kinds(serve, async |endpoint, mut failures| {
        let (first, _second) = (served(&endpoint).await, served(&endpoint).await);
        assert_eq!(until_closed(&mut connect_any(&endpoint).await.unwrap()).await, b"");
        assert_eq!(failures.recv().await, Some(FailureKind::TooManyConnections));
        if endpoint.path().is_none() {
            let elsewhere = Connector::new().bind_to("127.0.0.2:0".parse().unwrap());
            let mut other = elsewhere.connect(&endpoint).await.unwrap();
            other.write_u8(1).await.and(soon(other.read_u8()).await).unwrap();
        }
        drop(first);
        eventually(async || {
            let mut again = connect_any(&endpoint).await.unwrap();
            again.write_u8(1).await.is_ok() && again.read_u8().await.is_ok()
        })
        .await;
    })
    .await;
}

/// Runs `ask` on a client that was there before 100 silent ones, on a new one, and on the first again.
async fn flood(program: &str, first_word: &[&str], ask: impl AsyncFn(&mut TcpStream)) {
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", "ulimit -n 64 && exec \"$@\" 127.0.0.1:0", "sh"])
        .arg(path_of(program))
        .args(first_word);
    let mut server = Process::spawn(&mut shell);
    let addr = server.listening().await;
    let mut at_work = connect(addr).await.unwrap();
    soon(ask(&mut at_work)).await;
    let _silent = try_join_all((0..100).map(|_| connect(addr))).await.unwrap();
    soon(ask(&mut connect(addr).await.unwrap())).await;
    soon(ask(&mut at_work)).await;
}

#[tokio::test]
async fn silent_clients_that_take_every_descriptor_shut_nobody_out() {
    let echo = async |stream: &mut TcpStream| {
        let mut frames = Framed::new(stream);
        frames.send_bytes("hi").await.unwrap();
        assert_eq!(frames.recv_bytes().await.unwrap().unwrap(), "hi");
    };
    let get = async |stream: &mut TcpStream| {
        stream.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").await.unwrap();
        let mut reply = Vec::new();
        while !reply.ends_with(b"hello from axum") {
            reply.push(stream.read_u8().await.unwrap());
        }
    };
    tokio::join!(
        flood("examples/echo_server", &[], echo),
        flood("examples/axum_server", &[], get),
        flood("peer", &["axum"], get),
    );
}
