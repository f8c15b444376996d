//! A store that runs inside a member's process.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use musterpoint_acceptor::{Acceptor, Endpoint};
use musterpoint_store::ServerBuilder;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

/// How long the others get to hear their last result, or why there is none.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);

/// The store has a thread to itself, so that the others are served however busy this member is.
/// Once it is released, it runs on until its last client has gone.
#[derive(Debug)]
pub(crate) struct Host {
    held: Option<oneshot::Sender<Infallible>>,
    stopped: oneshot::Receiver<Infallible>,
    /// The same signal for `drop`, which cannot await.
    stopped_blocking: std::sync::Mutex<mpsc::Receiver<Infallible>>,
}

impl Host {
    /// Gives the address that the store listens on.
    pub(crate) async fn start(
        endpoint: Endpoint,
        builder: ServerBuilder,
    ) -> io::Result<(Self, SocketAddr)> {
        let (held, released) = oneshot::channel();
        let (report, bound) = oneshot::channel();
        let (running, stopped) = oneshot::channel();
        let (running_blocking, stopped_blocking) = mpsc::channel();
        thread::Builder::new().name("musterpoint-store".into()).spawn(move || {
            let _signals = (running, running_blocking);
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(serve(endpoint, builder, report, released)),
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        let addr = bound.await.map_err(io::Error::other)??;
        Ok((Self { held: Some(held), stopped, stopped_blocking: stopped_blocking.into() }, addr))
    }

    /// Whether the store's last client had gone by `deadline`.
    pub(crate) async fn release(mut self, deadline: Instant) -> bool {
        self.held = None;
        timeout_at(deadline, &mut self.stopped).await.is_ok()
    }
}

impl Drop for Host {
    /// The process is probably about to exit, perhaps with the others' last results still unsent.
    fn drop(&mut self) {
        if self.held.take().is_some()
            && let Ok(stopped) = self.stopped_blocking.get_mut()
        {
            _ = stopped.recv_timeout(LINGER);
        }
    }
}

async fn serve(
    endpoint: Endpoint,
    builder: ServerBuilder,
    report: oneshot::Sender<io::Result<SocketAddr>>,
    released: oneshot::Receiver<Infallible>,
) {
    let server = match Acceptor::bind(endpoint).await {
        Ok(acceptor) => builder.listen(acceptor),
        Err(error) => return drop(report.send(Err(error.into()))),
    };
    _ = report.send(Ok(server.local_addr()));
    _ = released.await;
    while server.totals().clients > 0 {
        sleep(POLL).await;
    }
    server.shutdown().await;
}
