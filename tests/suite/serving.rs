use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use musterpoint::acceptor::FailureKind;
use musterpoint::{Server, connect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::support::*;

/// A server that expects `+` as a greeting and echoes bytes. `!` makes either step panic.
struct Echo {
    addr: SocketAddr,
    failures: mpsc::UnboundedReceiver<FailureKind>,
    task: JoinHandle<io::Result<()>>,
}

impl Echo {
    async fn start(configure: impl FnOnce(Server) -> Server) -> Self {
        let (acceptor, addr) = listen().await;
        let (report, failures) = mpsc::unbounded_channel();
        let server =
            configure(Server::new(acceptor)).on_failure(move |f| _ = report.send(f.kind()));
        let greet = |mut stream: TcpStream, _| async move {
            match stream.read_u8().await? {
                b'+' => stream.write_u8(b'+').await.map(|()| stream),
                b'!' => panic!("as asked"),
                _ => Err(io::Error::other("a stranger")),
            }
        };
        let handle = |mut stream: TcpStream, _| async move {
            while let Ok(byte) = stream.read_u8().await {
                assert_ne!(byte, b'!');
                stream.write_u8(byte).await?;
            }
            Ok(())
        };
        Self { addr, failures, task: tokio::spawn(server.serve_with(greet, handle)) }
    }

    async fn say(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = connect(self.addr).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream
    }

    async fn greeted(&self) -> TcpStream {
        let mut stream = self.say(b"+").await;
        assert_eq!(soon(stream.read_u8()).await.unwrap(), b'+');
        stream
    }
}

/// Takes more turns of the server than accepting and greeting another connection would.
async fn round_trips(stream: &mut TcpStream) {
    for byte in 0..8 {
        stream.write_u8(byte).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), byte);
    }
}

#[apply(both_runtimes)]
async fn silent_clients_are_closed_at_the_deadline_and_delay_nobody() {
    let patient = Echo::start(|server| server.greeting_timeout(ms(600_000))).await;
    let _silent = patient.say(b"").await;
    patient.greeted().await;

    let mut strict = Echo::start(|server| server.greeting_timeout(ms(20))).await;
    until_closed(&mut strict.say(b"").await).await;
    assert_eq!(strict.failures.recv().await, Some(FailureKind::GreetingTimedOut));
}

#[tokio::test]
async fn probes_are_closed_and_counted_without_flooding_the_log() {
    let log = Log::capture();
    let mut echo = Echo::start(|server| server).await;
    for probe in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\x16\x03\x01\x02\x00"].repeat(50) {
        until_closed(&mut echo.say(probe).await).await;
        assert_eq!(echo.failures.recv().await, Some(FailureKind::GreetingFailed));
    }
    assert!((1..=10).contains(&log.text().lines().count()));
    assert_says(log.text(), &["peer=127.0.0.1:", "a stranger"]);
}

#[apply(both_runtimes)]
async fn a_panic_ends_only_its_connection() {
    let mut echo = Echo::start(|server| server.max_connections(1).max_greetings(1)).await;
    for bytes in [&b"!"[..], b"+!"] {
        until_closed(&mut echo.say(bytes).await).await;
        assert_eq!(echo.failures.recv().await, Some(FailureKind::Panicked));
    }
    echo.greeted().await;
}

#[apply(both_runtimes)]
async fn a_cap_holds_connections_back_until_there_is_room() {
    let caps: [fn(Server) -> Server; 2] = [|s| s.max_connections(2), |s| s.max_greetings(1)];
    for cap in caps {
        let echo = Echo::start(|server| cap(server).make_way_after(Duration::MAX)).await;
        let mut served = echo.greeted().await;
        let (silent, mut queued) = (echo.say(b"").await, echo.say(b"+").await);
        pending_after(queued.read_u8(), round_trips(&mut served)).await;
        drop(silent);
        assert_eq!(soon(queued.read_u8()).await.unwrap(), b'+');
    }
}

#[tokio::test]
async fn reaching_a_cap_is_warned_about_once() {
    for (cap, limit) in [
        (Server::max_greetings as fn(_, _) -> _, "max_greetings=2"),
        (Server::max_connections, "max_connections=2"),
    ] {
        let log = Log::capture();
        let echo = Echo::start(|server| cap(server, 2)).await;
        for _ in 0..3 {
            let mut client = echo.greeted().await;
            client.shutdown().await.unwrap();
            until_closed(&mut client).await;
        }
        assert_eq!(log.text(), "", "connections that have ended count for nothing");

        for _ in 0..3 {
            let silent = (echo.say(b"").await, echo.say(b"").await);
            let mut queued = echo.say(b"+").await;
            eventually(async || !log.text().is_empty()).await;
            drop(silent);
            soon(queued.read_u8()).await.unwrap();
        }
        assert_eq!(log.text().lines().count(), 1, "{}", log.text());
        assert_says(log.text(), &["WARN", limit]);
    }
}

#[tokio::test]
async fn each_connection_and_each_connect_has_a_span() {
    // Installs the global subscriber, which keeps other threads from disabling the spans.
    let _log = Log::capture();
    let _subscription = tracing::subscriber::set_default(tracing_subscriber::registry());
    fn span_name() -> &'static str {
        tracing::Span::current().metadata().map_or("none", |span| span.name())
    }
    let (acceptor, addr) = listen().await;
    tokio::spawn(Server::new(acceptor).serve_with(
        async |stream, _| Ok((stream, span_name())),
        async |(mut stream, greeting): (TcpStream, _), _| {
            stream.write_all(format!("{greeting} {}", span_name()).as_bytes()).await
        },
    ));
    let connector = musterpoint::Connector::new();
    let connecting = connector.connect_with(addr, async |stream| Ok((stream, span_name())));
    let (mut stream, name) = connecting.await.unwrap();
    assert_eq!(name, "connect");
    assert_eq!(until_closed(&mut stream).await, b"connection connection");
}

#[apply(both_runtimes)]
async fn only_the_allow_list_gets_in() {
    for block in ["127.0.0.0/8", "127.0.0.1", "::ffff:127.0.0.0/104"] {
        Echo::start(|server| server.allow([block.parse().unwrap()])).await.greeted().await;
    }
    for blocks in [vec![], vec!["127.0.0.2/31".parse().unwrap(), "::1".parse().unwrap()]] {
        let mut echo = Echo::start(|server| server.allow(blocks)).await;
        assert_eq!(until_closed(&mut echo.say(b"").await).await, b"");
        assert_eq!(echo.failures.recv().await, Some(FailureKind::NotAllowed));
    }
}

#[apply(both_runtimes)]
async fn shutdown_drains_greetings_and_handlers() {
    let (stop, stopped) = oneshot::channel::<()>();
    let mut echo = Echo::start(|s| s.greeting_timeout(ms(600_000)).shutdown_on(stopped)).await;
    let (mut slow, mut busy) = (echo.say(b"").await, echo.greeted().await);
    drop(stop);
    pending_after(&mut echo.task, round_trips(&mut busy)).await;
    drop(busy);

    slow.write_u8(b'+').await.unwrap();
    assert_eq!(soon(slow.read_u8()).await.unwrap(), b'+');
    pending_after(&mut echo.task, round_trips(&mut slow)).await;
    drop(slow);
    soon(echo.task).await.unwrap().unwrap();
}

#[apply(both_runtimes)]
async fn the_drain_has_a_deadline() {
    let (stop, stopped) = oneshot::channel::<()>();
    let echo = Echo::start(|server| server.drain_timeout(ms(10)).shutdown_on(stopped)).await;
    let mut lingering = echo.greeted().await;
    drop(stop);
    soon(echo.task).await.unwrap().unwrap();
    assert_eq!(until_closed(&mut lingering).await, b"");
}

#[tokio::test]
async fn an_upgraded_http_connection_still_counts_against_the_caps() {
    use axum::http::StatusCode;

    let upgrade = async |mut request: axum::extract::Request| {
        let upgrading = hyper::upgrade::on(&mut request);
        tokio::spawn(async {
            let (mut reader, mut writer) =
                tokio::io::split(hyper_util::rt::TokioIo::new(upgrading.await.unwrap()));
            tokio::io::copy(&mut reader, &mut writer).await
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("upgrade", "echo")])
    };
    let ((acceptor, addr), router) = (listen().await, axum::Router::new().fallback(upgrade));
    let server = Server::new(acceptor).max_connections_per_address(1);
    tokio::spawn(server.with_state(router).run(musterpoint::acceptor::serve_axum));
    let open = async || {
        let (mut stream, mut head) = (connect(addr).await.unwrap(), Vec::new());
        stream.write_all(b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n").await?;
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await?);
        }
        io::Result::Ok(stream)
    };
    let mut first = soon(open()).await.unwrap();
    soon(round_trips(&mut first)).await;
    soon(open()).await.unwrap_err();
    drop(first);
    eventually(async || open().await.is_ok()).await;
}
