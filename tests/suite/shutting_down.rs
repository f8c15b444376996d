//! `Server::run`: handlers that are told of a shutdown, any type of error, and idle clients.

use std::error::Error;
use std::io;

use anyhow::Context;
use futures::FutureExt;
use musterpoint::acceptor::{Closing, FailureKind, IdleTimeout};
use musterpoint::{Server, connect};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use crate::support::*;

const STUCK: u8 = b'!';

/// Echoes bytes, and says goodbye at a shutdown. After [`STUCK`] it does neither.
async fn polite(mut stream: TcpStream, closing: Closing) -> io::Result<()> {
    while let Some(byte) = closing.interrupt(stream.read_u8()).await.transpose()? {
        stream.write_u8(byte).await?;
        if byte == STUCK {
            std::future::pending::<()>().await;
        }
    }
    stream.write_all(b"bye").await
}

async fn client_that_says(addr: std::net::SocketAddr, byte: u8) -> TcpStream {
    let mut stream = connect(addr).await.unwrap();
    stream.write_u8(byte).await.unwrap();
    assert_eq!(soon(stream.read_u8()).await.unwrap(), byte);
    stream
}

#[apply(both_runtimes)]
async fn idle_handlers_are_told_and_hold_nothing_up() {
    let ((acceptor, addr), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = Server::new(acceptor).shutdown_on(stopped).drain_timeout(ms(600_000));
    let mut closing = server.closing();
    let running = tokio::spawn(server.run(|stream, _, closing| polite(stream, closing)));
    let idle = [client_that_says(addr, 1).await, client_that_says(addr, 2).await];
    assert!((&mut closing).now_or_never().is_none());

    drop(stop);
    let shutdown = soon(running).await.unwrap().unwrap();
    assert_eq!((shutdown.finished(), shutdown.cut_off()), (2, &[][..]));
    assert_eq!(shutdown.to_string(), "shut down: 2 connections finished");
    for mut client in idle {
        assert_eq!(until_closed(&mut client).await, b"bye");
        assert!((&mut closing).now_or_never().is_some());
    }
    assert_eq!(closing.interrupt(async { "ready" }).await, None);
}

#[apply(both_runtimes)]
async fn the_report_names_who_was_cut_off() {
    let ((acceptor, addr), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = Server::new(acceptor).shutdown_on(stopped).drain_timeout(ms(300));
    let running = tokio::spawn(server.run(|stream, _, closing| polite(stream, closing)));
    let (_idle, stuck) = (client_that_says(addr, 1).await, client_that_says(addr, STUCK).await);

    drop(stop);
    let (shutdown, stuck) = (soon(running).await.unwrap().unwrap(), stuck.local_addr().unwrap());
    assert_eq!((shutdown.finished(), shutdown.cut_off()), (1, &[stuck][..]));
    assert_says(shutdown, &[&format!("1 connection finished, and 1 was cut off: {stuck}")]);
}

#[tokio::test]
async fn serve_logs_a_bounded_list_of_who_was_cut_off() {
    let log = Log::capture();
    let ((acceptor, addr), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = Server::new(acceptor).shutdown_on(stopped).drain_timeout(ms(1));
    let closing = server.closing();
    let serving = tokio::spawn(server.serve(move |stream, _| polite(stream, closing.clone())));
    let _stuck = futures::future::join_all((0..20).map(|_| client_that_says(addr, STUCK))).await;

    drop(stop);
    soon(serving).await.unwrap().unwrap();
    assert_says(log.text(), &["WARN", "20 were cut off", ", …"]);
    assert_eq!(log.text().matches("127.0.0.1").count(), 8);
}

#[tokio::test]
async fn a_greeting_that_outlasts_the_drain_counts_as_cut_off() {
    let ((acceptor, addr), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = Server::new(acceptor).shutdown_on(stopped).drain_timeout(ms(10));
    let running = tokio::spawn(server.run_with(
        async |mut stream: TcpStream, _| {
            stream.write_u8(1).await?;
            stream.read_u8().await
        },
        async |_, _, _| io::Result::Ok(()),
    ));
    let mut silent = connect(addr).await.unwrap();
    silent.read_u8().await.unwrap();
    drop(stop);
    let shutdown = soon(running).await.unwrap().unwrap();
    assert_eq!((shutdown.finished(), shutdown.cut_off()), (0, &[silent.local_addr().unwrap()][..]));
}

#[apply(both_runtimes)]
async fn whoever_has_connected_before_a_shutdown_is_answered() {
    let (acceptor, addr) = listen().await;
    // They are still in the kernel's queue when it begins, and speak only after that.
    let clients = futures::future::try_join_all((0..50).map(|_| connect(addr))).await.unwrap();
    let server = Server::new(acceptor).shutdown_on(async {});
    let closing = server.closing();
    let running = tokio::spawn(server.run(|stream, _, closing| polite(stream, closing)));
    soon(closing).await;
    let talking = clients.into_iter().map(async |mut client| {
        client.write_u8(7).await.unwrap();
        assert_eq!(until_closed(&mut client).await, b"\x07bye");
    });
    futures::future::join_all(talking).await;
    assert_eq!(
        soon(running).await.unwrap().unwrap().to_string(),
        "shut down: 50 connections finished"
    );
}

#[apply(both_runtimes)]
async fn greetings_and_handlers_share_a_state() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    let (acceptor, addr) = listen().await;
    tokio::spawn(Server::new(acceptor).with_state(Arc::new(AtomicU8::new(0))).run_with(
        async |stream, _, count: Arc<AtomicU8>| {
            count.fetch_add(10, Relaxed);
            io::Result::Ok(stream)
        },
        async |mut stream: TcpStream, _, _, count: Arc<AtomicU8>| {
            stream.write_u8(count.fetch_add(1, Relaxed)).await
        },
    ));
    for expected in [10, 21, 32] {
        assert_eq!(until_closed(&mut connect(addr).await.unwrap()).await, [expected]);
    }
}

#[tokio::test]
async fn dropping_the_server_is_closing_too() {
    let closing = Server::new(listen().await.0).closing();
    assert!(closing.now_or_never().is_some());
}

#[tokio::test]
async fn the_observer_gets_any_error_with_its_causes_and_a_panics_message() {
    async fn greet(mut stream: TcpStream) -> Result<u8, Box<dyn Error + Send + Sync>> {
        match stream.read_u8().await? {
            0 => Err("a boxed error".into()),
            1 => panic!("a literal"),
            other => Ok(other),
        }
    }
    async fn handle(case: u8) -> anyhow::Result<()> {
        assert!(case != 2, "formatted {case}\x1b[2J");
        Err(io::Error::new(io::ErrorKind::NotFound, "the root")).context("the context")
    }
    let ((acceptor, addr), (report, mut failures)) = (listen().await, mpsc::unbounded_channel());
    let server = Server::new(acceptor).on_failure(move |failure| _ = report.send(failure));
    tokio::spawn(server.run_with(|stream, _| greet(stream), |case, _, _| handle(case)));

    use io::ErrorKind::{NotFound, Other, UnexpectedEof};
    for (sent, kind, io_kind, end) in [
        (&[0][..], FailureKind::GreetingFailed, Other, ": a boxed error"),
        (&[1], FailureKind::Panicked, Other, "panicked: a literal"),
        (&[2], FailureKind::Panicked, Other, "panicked: formatted 2\\u{1b}[2J"),
        (&[3], FailureKind::HandlerFailed, NotFound, ": the context: the root"),
        (&[], FailureKind::GreetingFailed, UnexpectedEof, ""),
    ] {
        connect(addr).await.unwrap().write_all(sent).await.unwrap();
        let failure = soon(failures.recv()).await.unwrap();
        assert_eq!((failure.kind(), failure.error().kind()), (kind, io_kind));
        assert!(failure.to_string().ends_with(end), "{failure}");
    }
}

fn idle_pair() -> (IdleTimeout<DuplexStream>, DuplexStream) {
    let (near, far) = duplex(16);
    (IdleTimeout::new(near, ms(1000)), far)
}

#[tokio::test(start_paused = true)]
async fn a_read_or_a_write_that_waits_too_long_fails() {
    let ((mut stream, _far), started) = (idle_pair(), Instant::now());
    let error = stream.read_u8().await.unwrap_err();
    assert_eq!((error.kind(), started.elapsed()), (io::ErrorKind::TimedOut, ms(1000)));
    assert_says(error, &["idle for 1s"]);

    assert_eq!(stream.write_all(&[0; 17]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(started.elapsed(), ms(2000));
}

#[tokio::test(start_paused = true)]
async fn bytes_in_either_direction_keep_a_connection_alive() {
    let ((stream, _far), started) = (idle_pair(), Instant::now());
    let (mut reader, mut writer) = tokio::io::split(stream);
    let reading = tokio::spawn(async move { reader.read_u8().await });
    for _ in 0..5 {
        sleep(ms(900)).await;
        writer.write_u8(0).await.unwrap();
    }
    assert!(reading.await.unwrap().is_err());
    assert_eq!(started.elapsed(), ms(5500));
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_work_does_not_count_and_a_cancelled_read_does() {
    let (mut stream, mut far) = idle_pair();
    let (read, _) = tokio::join!(biased; stream.read_u8(), far.write_u8(7));
    assert_eq!(read.unwrap(), 7);
    sleep(ms(5000)).await;

    let started = Instant::now();
    while tokio::time::timeout(ms(300), stream.read_u8()).await.is_err() {}
    assert_eq!(started.elapsed(), ms(1000));
}
