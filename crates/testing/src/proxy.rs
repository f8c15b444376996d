mod direction;
mod relay;

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use musterpoint_acceptor::Server;
use musterpoint_util::lock;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub use self::direction::Direction;
use self::relay::relay;
use crate::ReservedPort;

/// A TCP proxy that can cut, freeze, delay and split the traffic to one server.
///
/// Each setting applies at once, to every connection, open or yet to come. Those of the proxy itself
/// apply to both directions. A client whose server refuses is accepted and then reset. Dropping the
/// proxy cuts it.
#[derive(Debug)]
pub struct Proxy {
    port: ReservedPort,
    upstream: SocketAddr,
    to_server: Direction,
    to_client: Direction,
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
        let ((port, serving), [to_server, to_client]) =
            (Default::default(), [(); 2].map(|()| Direction::new()));
        let proxy = Self { port, upstream, to_server, to_client, serving };
        proxy.restore();
        proxy
    }

    /// The address for clients to connect to.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// For faults in what clients send.
    pub fn to_server(&self) -> &Direction {
        &self.to_server
    }

    /// For faults in what the server sends.
    pub fn to_client(&self) -> &Direction {
        &self.to_client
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
        self.both().for_each(Direction::freeze);
    }

    /// Passes each byte on this long after it came. A round trip takes twice as long.
    pub fn delay(&self, one_way: Duration) {
        self.both().for_each(|direction| direction.delay(one_way));
    }

    /// Writes at most this many bytes (at least 1) at a time, and lets other tasks run in between.
    pub fn split(&self, max_len: usize) {
        self.both().for_each(|direction| direction.split(max_len));
    }

    /// Ends a cut, and every fault of either direction.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn restore(&self) {
        self.both().for_each(Direction::restore);
        lock(&self.serving).get_or_insert_with(|| {
            let (open, closed) = oneshot::channel();
            let upstream = self.upstream;
            let conditions = [&self.to_server, &self.to_client].map(Direction::subscribe);
            let serving = Server::new(self.port.listen())
                .shutdown_on(closed)
                .make_way_after(Duration::MAX)
                .drain_timeout(Duration::ZERO)
                .serve(move |client, _| {
                    let relaying = relay(client, upstream, conditions.clone());
                    // The two ends learn of a failure, and it is no fault of the proxy's to log.
                    async { relaying.await.or(Ok(())) }
                });
            Serving { open, task: tokio::spawn(serving) }
        });
    }

    fn both(&self) -> impl Iterator<Item = &Direction> {
        [&self.to_server, &self.to_client].into_iter()
    }
}
