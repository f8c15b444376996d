mod relay;

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use musterpoint_acceptor::Server;
use musterpoint_util::lock;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use self::relay::{Conditions, relay};
use crate::ReservedPort;

/// A TCP proxy that can cut, freeze, delay and split the traffic to one server.
///
/// Each setting applies at once, to both directions of every connection, open or yet to come. A
/// client whose server refuses is accepted and then reset. Dropping the proxy cuts it.
#[derive(Debug)]
pub struct Proxy {
    port: ReservedPort,
    upstream: SocketAddr,
    conditions: watch::Sender<Conditions>,
    /// `None` while it is cut.
    serving: Mutex<Option<Serving>>,
}

#[derive(Debug)]
struct Serving {
    /// Dropping this stops the task.
    open: oneshot::Sender<()>,
    task: JoinHandle<io::Result<()>>,
}

impl Proxy {
    /// Starts passing connections on to `upstream`, unharmed.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn start(upstream: SocketAddr) -> Self {
        let (port, conditions, serving) = Default::default();
        let proxy = Self { port, upstream, conditions, serving };
        proxy.restore();
        proxy
    }

    /// The address for clients to connect to.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// Resets every connection at both ends, and refuses new ones until [`restore`](Self::restore).
    ///
    /// # Panics
    ///
    /// If the proxy's own task has failed.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the cut happens even if the future is dropped.
    pub async fn cut(&self) {
        let serving = lock(&self.serving).take();
        if let Some(Serving { open, task }) = serving {
            drop(open);
            task.await
                .expect("the proxy's task has not panicked")
                .expect("the proxy has not failed");
        }
    }

    /// Holds back every byte and every close until [`restore`](Self::restore). Nothing is lost, and
    /// new connections are accepted and held too.
    pub fn freeze(&self) {
        self.conditions.send_modify(|conditions| conditions.is_frozen = true);
    }

    /// Passes each byte on this long after it came. A round trip takes twice as long.
    pub fn delay(&self, one_way: Duration) {
        self.conditions.send_modify(|conditions| conditions.delay = one_way);
    }

    /// Writes at most this many bytes (at least 1) at a time, and lets other tasks run in between.
    pub fn split(&self, max_len: usize) {
        self.conditions.send_modify(|conditions| conditions.max_write = Some(max_len.max(1)));
    }

    /// Ends a cut, a freeze, a delay and splitting.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn restore(&self) {
        self.conditions.send_replace(Conditions::default());
        lock(&self.serving).get_or_insert_with(|| {
            let (open, closed) = oneshot::channel();
            let (upstream, conditions) = (self.upstream, self.conditions.clone());
            let serving = Server::new(self.port.listen())
                .shutdown_on(closed)
                .drain_timeout(Duration::ZERO)
                .serve(move |client, _| {
                    let relaying = relay(client, upstream, conditions.subscribe());
                    // The two ends learn of a failure, and it is no fault of the proxy's to log.
                    async { relaying.await.or(Ok(())) }
                });
            Serving { open, task: tokio::spawn(serving) }
        });
    }
}
