//! A background task that panics gives its caller an error that says so.
//!
//! A task runs the caller's code when it wakes a future or logs, and these tests panic there.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use futures::FutureExt;
use musterpoint::handshake::Listener;
use musterpoint::store::{self, Client};
use musterpoint::{Server, connect, rendezvous, testing};
use tokio::sync::oneshot;
use tracing::subscriber::DefaultGuard;

use crate::raw::serve;
use crate::support::*;

const PANICKED: &[&str] = &["panicked: injected"];

/// Makes the task that next wakes `future` panic. The flag is set when it does.
fn panic_at_wake(future: Pin<&mut impl Future>) -> Arc<AtomicBool> {
    struct Panic(Arc<AtomicBool>);
    impl Wake for Panic {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
            panic!("injected");
        }
    }
    let is_woken = Arc::<AtomicBool>::default();
    let waker = Waker::from(Arc::new(Panic(Arc::clone(&is_woken))));
    assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
    is_woken
}

/// Makes the task on this thread that logs `text` panic.
fn panic_at_log(text: &'static str) -> DefaultGuard {
    struct Panic(&'static str);
    impl io::Write for Panic {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            assert!(!String::from_utf8_lossy(line).contains(self.0), "injected");
            Ok(line.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    // As in `Log::capture`, this keeps other threads from turning the call site off.
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry());
    tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(move || Panic(text)).finish(),
    )
}

#[tokio::test]
async fn a_servers_observer() {
    let ((acceptor, addr), (stop, stopped)) = (listen().await, oneshot::channel::<()>());
    let server = Server::new(acceptor).shutdown_on(stopped).on_failure(|_| panic!("injected"));
    let serving = tokio::spawn(server.serve(async |_, _| Err(io::Error::other("a failure"))));
    // The second connection shows that the server has gone on.
    for _ in 0..2 {
        until_closed(&mut connect(addr).await.unwrap()).await;
    }
    drop(stop);
    assert_says(soon(serving).await.unwrap().unwrap_err(), PANICKED);
}

#[tokio::test]
async fn a_handshake_listener() {
    let (_guard, (acceptor, addr)) = (panic_at_log("allow-list"), listen().await);
    let mut listener = Listener::builder().allow([]).listen(acceptor);
    let _stranger = connect(addr).await.unwrap();
    assert_says(soon(listener.next_request()).await.unwrap_err(), PANICKED);
    assert_says(soon(listener.next_event()).await.unwrap_err(), PANICKED);
}

#[tokio::test]
async fn a_stores_housekeeping() {
    let _guard = panic_at_log("reset the store");
    let server = serve(store::Server::builder().reset_when_idle(ms(1))).await;
    Client::connect(server.local_addr()).await.unwrap().set("key", "value").await.unwrap();
    assert_says(soon(server.failed()).await, PANICKED);
    soon(server.shutdown()).await;
}

#[test]
fn a_store_whose_runtime_has_shut_down() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = runtime().block_on(serve(store::Server::builder()));
    runtime().block_on(async {
        assert_says(soon(server.failed()).await, &["runtime has shut down"]);
        soon(server.shutdown()).await;
    });
}

#[tokio::test]
async fn a_clients_shared_connection() {
    let server = serve(store::Server::builder()).await;
    let client = Client::connect(server.local_addr()).await.unwrap();
    let mut call = Box::pin(client.ping());
    panic_at_wake(call.as_mut());
    assert_says(soon(client.closed()).await, PANICKED);
    assert_says(client.ping().await.unwrap_err(), PANICKED);
}

#[tokio::test]
async fn a_clients_connection_for_waits() {
    let server = serve(store::Server::builder()).await;
    let client = Client::connect(server.local_addr()).await.unwrap();
    let [mut first, mut second] = ["a", "b"].map(|key| Box::pin(client.wait([key])));
    let both = futures::future::select(&mut first, &mut second);
    pending_after(both, eventually(async || server.status().waits.len() == 2)).await;

    panic_at_wake(first.as_mut());
    client.set("a", "").await.unwrap();
    assert_says(soon(second).await.unwrap_err(), PANICKED);
}

#[tokio::test]
async fn the_admission_of_peers() {
    let mut group = testing::group(1).await.remove(0);
    let peers = group.peers().await.unwrap();
    let mut accepting = Box::pin(peers.accept());
    let is_woken = panic_at_wake(accepting.as_mut());
    let _link = soon(peers.connect(0)).await.unwrap();
    eventually(async || is_woken.load(Ordering::Relaxed)).await;
    // The link was queued before the panic.
    accepting.now_or_never().unwrap().unwrap();

    let error = soon(peers.accept()).await.unwrap_err();
    assert_eq!(error.kind(), rendezvous::ErrorKind::Link);
    assert_says(error, PANICKED);
}

#[tokio::test]
async fn a_jobs_task() {
    let coordinator = serve(store::Server::builder()).await;
    let builder = rendezvous::Job::builder("job", 2..=2).on_progress(|_| panic!("injected"));
    let mut job = builder.join(coordinator.local_addr()).unwrap();
    assert_says(soon(job.next_round()).await.unwrap_err(), &["panicked", "injected"]);
}
