//! Stores that run inside a member's process.
//!
//! Each has a thread to itself, so that the others are served however busy that member is. It runs
//! until nobody here holds it and its last client has gone. Until then, hosting the same endpoint
//! again reuses it, since members that retry after a failure may have joined it already.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{io, thread};

use futures::FutureExt;
use futures::future::OptionFuture;
use musterpoint_acceptor::Endpoint;
use musterpoint_store::internal::bind_reachable;
use musterpoint_store::{Server, ServerBuilder};
use musterpoint_util::{catch_panic, lock};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

/// How long the others get to hear their last result, or why there is none.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
pub(crate) const POLL: Duration = Duration::from_millis(10);

static RUNNING: Mutex<Vec<Arc<HostedStore>>> = Mutex::new(Vec::new());
/// The process that has registered [`linger`].
static LINGERING_PROCESS: OnceLock<u32> = OnceLock::new();

#[derive(Debug)]
struct HostedStore {
    endpoint: Endpoint,
    addr: SocketAddr,
    /// `None` once it is stopping.
    server: Mutex<Option<Arc<Server>>>,
    stage: Mutex<Stage>,
    released: Notify,
    /// When a member last dropped its hold, instead of waiting for the others.
    dropped_at: Mutex<Option<std::time::Instant>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Held(usize),
    Stopping,
    Stopped,
}

/// One member's hold on a store.
#[derive(Debug)]
pub(crate) struct Host {
    store: Arc<HostedStore>,
    is_held: bool,
}

impl Host {
    pub(crate) async fn start(endpoint: Endpoint, builder: ServerBuilder) -> io::Result<Self> {
        let is_reusable = |store: &&Arc<HostedStore>| {
            store.endpoint == endpoint
                && store.addr.port() == endpoint.port()
                && store.failure().is_none()
        };
        while let Some(store) = { lock(&RUNNING).iter().find(is_reusable).cloned() } {
            if let Stage::Held(holders) = &mut *lock(&store.stage) {
                *holders += 1;
                return Ok(Self { store: Arc::clone(&store), is_held: true });
            }
            sleep(POLL).await;
        }
        let (report, started) = oneshot::channel();
        thread::Builder::new().name("musterpoint-store".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(serve(endpoint, builder, report)),
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        started.await.map_err(io::Error::other)?
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.store.addr
    }

    pub(crate) fn server(&self) -> Weak<Server> {
        lock(&self.store.server).as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    /// Lets this member's own connection in, whatever the store's allow-list says.
    pub(crate) fn admit(&self, connection: SocketAddr) {
        if let Some(server) = &*lock(&self.store.server) {
            server.allow_connection(connection);
        }
    }

    /// Whether, by `deadline`, the store's clients no longer depend on this member.
    pub(crate) async fn release(mut self, deadline: Instant) -> bool {
        self.let_go();
        while self.store.is_needed() && Instant::now() < deadline {
            sleep(POLL).await;
        }
        !self.store.is_needed()
    }

    /// Whether it was held until now.
    fn let_go(&mut self) -> bool {
        let was_held = std::mem::take(&mut self.is_held);
        if was_held && let Stage::Held(holders) = &mut *lock(&self.store.stage) {
            *holders -= 1;
            self.store.released.notify_one();
        }
        was_held
    }
}

impl HostedStore {
    fn is_needed(&self) -> bool {
        matches!(*lock(&self.stage), Stage::Held(0) | Stage::Stopping)
    }

    fn failure(&self) -> Option<io::Error> {
        lock(&self.server).as_ref()?.failed().now_or_never()
    }

    /// Waits until nobody here holds it and its last client has gone.
    async fn unused(&self) {
        loop {
            let stage = {
                let mut stage = lock(&self.stage);
                let has_clients = || lock(&self.server).iter().any(|s| s.totals().clients > 0);
                if *stage == Stage::Held(0) && !has_clients() {
                    *stage = Stage::Stopping;
                }
                *stage
            };
            match stage {
                Stage::Held(0) => sleep(POLL).await,
                Stage::Held(_) => self.released.notified().await,
                Stage::Stopping | Stage::Stopped => return,
            }
        }
    }
}

/// Why the store at the far end of a connection has stopped, if this process hosts it.
///
/// The connection itself shows only that it was closed.
pub(crate) fn failure_of((local, store): (SocketAddr, SocketAddr)) -> Option<io::Error> {
    let is_this_host = store.ip().is_loopback() || store.ip() == local.ip();
    let is_there = |hosted: &&Arc<HostedStore>| {
        hosted.addr.port() == store.port()
            && (hosted.addr.ip() == store.ip()
                || (hosted.addr.ip().is_unspecified() && is_this_host))
    };
    // The newest, since a store that has failed stays listed for as long as it is held.
    lock(&RUNNING).iter().rfind(is_there)?.failure()
}

impl Drop for Host {
    /// The process may be about to exit, with the others' last results still unsent. Waiting here
    /// would block the caller's runtime, so it is the exit that waits.
    fn drop(&mut self) {
        if self.let_go() {
            *lock(&self.store.dropped_at) = Some(std::time::Instant::now());
            LINGERING_PROCESS.get_or_init(|| {
                atexit(linger);
                std::process::id()
            });
        }
    }
}

#[allow(unsafe_code, reason = "no kept crate wraps atexit")]
// SAFETY: this is C's signature, and registering a function has no precondition.
unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> c_int;
}

extern "C" fn linger() {
    // A forked child inherits this callback, but none of the stores' threads.
    if LINGERING_PROCESS.get() != Some(&std::process::id()) {
        return;
    }
    let is_lingering = |store: &Arc<HostedStore>| {
        store.is_needed() && lock(&store.dropped_at).is_some_and(|at| at.elapsed() < LINGER)
    };
    while lock(&RUNNING).iter().any(is_lingering) {
        thread::sleep(POLL);
    }
}

async fn serve(
    endpoint: Endpoint,
    builder: ServerBuilder,
    report: oneshot::Sender<io::Result<Host>>,
) {
    let starting = async { Ok(builder.listen(bind_reachable(&endpoint).await?)) };
    let server = match catch_panic(starting).await {
        Ok(server) => server,
        Err(error) => return drop(report.send(Err(error))),
    };
    let (addr, stage) = (server.local_addr(), Mutex::new(Stage::Held(1)));
    let server = Mutex::new(Some(Arc::new(server)));
    let (released, dropped_at) = Default::default();
    let store = Arc::new(HostedStore { endpoint, addr, server, stage, released, dropped_at });
    lock(&RUNNING).push(Arc::clone(&store));
    if let Err(Ok(mut unwanted)) =
        report.send(Ok(Host { store: Arc::clone(&store), is_held: true }))
    {
        unwanted.let_go();
    }

    // The clean-up must follow a panic too, or those who wait for it would wait in vain.
    if let Err(error) = catch_panic(store.unused().map(Ok)).await {
        tracing::error!(%error, "the hosted store has stopped");
    }
    // If a caller has a reference for the moment, the server stops when that is dropped.
    let server = lock(&store.server).take().and_then(Arc::into_inner);
    OptionFuture::from(server.map(Server::shutdown)).await;
    lock(&RUNNING).retain(|other| !Arc::ptr_eq(other, &store));
    *lock(&store.stage) = Stage::Stopped;
}

#[cfg(test)]
mod tests {
    use musterpoint_store::Client;

    use super::*;

    /// Panics at the line that a store's housekeeping logs when it resets.
    struct PanicAtReset;

    impl io::Write for PanicAtReset {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            assert!(!String::from_utf8_lossy(line).contains("reset the store"), "injected");
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_hosted_store_that_panics_says_so_and_is_not_used_again() {
        tracing_subscriber::fmt().with_writer(|| PanicAtReset).init();
        // No other test uses this address, so the port stays free after the store has closed it.
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket
            .bind(([127, 0, 0, if cfg!(target_os = "linux") { 97 } else { 1 }], 0).into())
            .unwrap();
        let addr = socket.local_addr().unwrap();
        drop(socket);

        let builder = Server::builder().reset_when_idle(Duration::ZERO);
        let host = Host::start(addr.into(), builder).await.unwrap();
        Client::connect(addr).await.unwrap().set("key", "value").await.unwrap();
        let deadline = musterpoint_util::deadline_in(Duration::from_secs(20));
        let server = host.server().upgrade().unwrap();
        tokio::time::timeout_at(deadline, server.failed()).await.unwrap();
        let error = failure_of((addr, addr)).unwrap();
        assert_eq!(error.to_string(), "the store has stopped: its task panicked: injected");

        // The port closes just after the failure is known.
        let _second = loop {
            match Host::start(addr.into(), Server::builder()).await {
                Err(_) if Instant::now() < deadline => sleep(POLL).await,
                started => break started.unwrap(),
            }
        };
        assert!(failure_of((addr, addr)).is_none());
        assert!(host.release(deadline).await);
    }
}
