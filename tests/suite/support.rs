use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use musterpoint::Acceptor;
use musterpoint::socket::Resolver;
pub(crate) use musterpoint::testing::{ReservedPort, SilentPeer, pair};
use proptest::test_runner::{Config, RngSeed};
use tokio::io::{AsyncRead, AsyncReadExt};

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Turns a hang into a failure.
#[track_caller]
pub(crate) fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let result = tokio::time::timeout(ms(20_000), future).await;
        result.unwrap_or_else(|_| panic!("the wait at {caller} should have ended by now"))
    }
}

/// Asserts that `future` is still waiting once `proof` has completed.
///
/// `proof` is an event after which a wrong implementation would have finished, such as a round trip
/// through the same server. A mere pause would pass whenever the machine is slow.
pub(crate) async fn pending_after<T>(future: impl Future, proof: impl Future<Output = T>) -> T {
    let proved = async {
        let value = proof.await;
        // Lets the runtime deliver whatever was sent before the proof.
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        value
    };
    tokio::select! {
        biased;
        _ = future => panic!("it should still be waiting"),
        value = soon(proved) => value,
    }
}

/// Runs a test on tokio's single-threaded runtime and on its multi-threaded one.
macro_rules! both_runtimes {
    ($(#[$attribute:meta])* async fn $name:ident() $body:block) => {
        $(#[$attribute])*
        mod $name {
            use super::*;

            async fn body() $body

            #[tokio::test]
            async fn current_thread() {
                body().await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
            async fn multi_thread() {
                body().await;
            }
        }
    };
}
pub(crate) use both_runtimes;
pub(crate) use macro_rules_attribute::apply;

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub(crate) async fn listen() -> (Acceptor, SocketAddr) {
    let acceptor = Acceptor::bind("127.0.0.1:0").await.unwrap();
    let addr = acceptor.local_addr();
    (acceptor, addr)
}

/// A port of 127.0.0.`host`, which stays free if no other test uses that address.
pub(crate) fn free_address(host: u8) -> SocketAddr {
    // It must not listen: a process that another test is starting holds a copy until its `exec`.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    socket.local_addr().unwrap()
}

/// Binds the port of a listener that has closed, once no such copy of it is left.
pub(crate) async fn bind_again(addr: SocketAddr) -> Acceptor {
    let mut acceptor = None;
    eventually(async || {
        acceptor = Acceptor::bind(addr).await.ok();
        acceptor.is_some()
    })
    .await;
    acceptor.unwrap()
}

pub(crate) fn resolving_to(addrs: &[SocketAddr]) -> impl Resolver + use<> {
    let addrs = addrs.to_vec();
    move |_| std::future::ready(Ok(addrs.clone()))
}

pub(crate) fn has_ipv6() -> bool {
    std::net::TcpListener::bind("[::1]:0").is_ok()
}

/// Waits for the peer to close or reset the connection, and gives what it sent first.
pub(crate) async fn until_closed(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut received = Vec::new();
    if let Err(error) = soon(stream.read_to_end(&mut received)).await {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    received
}

/// What this thread logs at the level of warnings, for as long as the value lives.
pub(crate) struct Log {
    text: Arc<Mutex<Vec<u8>>>,
    _subscription: tracing::subscriber::DefaultGuard,
}

impl Log {
    pub(crate) fn capture() -> Self {
        struct Writer(Arc<Mutex<Vec<u8>>>);
        impl io::Write for Writer {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.lock().unwrap().write(bytes)
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        // Otherwise a thread with no subscriber can mark a call site as unwanted for all threads.
        _ = tracing::subscriber::set_global_default(tracing_subscriber::registry());

        let text = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&text);
        let subscriber = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(tracing::Level::WARN)
            .with_writer(move || Writer(Arc::clone(&sink)));
        Self { text, _subscription: tracing::subscriber::set_default(subscriber.finish()) }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.text.lock().unwrap().clone()).unwrap()
    }
}

/// Waits for a state that announces itself to nobody, such as a server having seen a close.
pub(crate) async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(ms(2)).await;
        }
    })
    .await;
}
