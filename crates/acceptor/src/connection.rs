//! Takes one of a server's connections through its greeting and its handler.

use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use musterpoint_util::{lock, panic_error, timeout};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::failure::Reporter;
use crate::{Closing, FailureKind};

/// What the connections of one server have in common.
pub(crate) struct Shared<G, H> {
    pub(crate) greeting: G,
    pub(crate) handler: H,
    pub(crate) greeting_timeout: Duration,
    pub(crate) reporter: Reporter,
    pub(crate) closing: Closing,
    /// The peers whose handlers have been dropped before their end.
    pub(crate) cut_off: Mutex<Vec<SocketAddr>>,
}

/// Notes its peer as cut off, unless it is finished before it is dropped.
struct CutOffGuard<G, H> {
    shared: Arc<Shared<G, H>>,
    peer: SocketAddr,
    is_finished: bool,
}

impl<G, H> CutOffGuard<G, H> {
    fn finish(mut self, end: std::thread::Result<io::Result<()>>) -> Option<()> {
        self.is_finished = true;
        self.shared.value_or_report(self.peer, FailureKind::HandlerFailed, end)
    }
}

impl<G, H> Drop for CutOffGuard<G, H> {
    fn drop(&mut self) {
        if !self.is_finished {
            lock(&self.shared.cut_off).push(self.peer);
        }
    }
}

impl<G, H> Shared<G, H> {
    /// Greets a connection, and gives the future that handles it from then on.
    pub(crate) async fn open<Greeting, T, Handling>(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        _slot: OwnedSemaphorePermit,
    ) -> Option<impl Future<Output = Option<()>>>
    where
        G: Fn(TcpStream, SocketAddr) -> Greeting,
        Greeting: Future<Output = io::Result<T>>,
        H: Fn(T, SocketAddr) -> Handling,
        Handling: Future<Output = io::Result<()>>,
    {
        let greeted = self.greet(stream, peer).await?;
        let handling = catch_unwind(AssertUnwindSafe(|| Ok((self.handler)(greeted, peer))));
        let handling =
            AssertUnwindSafe(self.value_or_report(peer, FailureKind::HandlerFailed, handling)?);
        let running = CutOffGuard { shared: self, peer, is_finished: false };
        Some(handling.catch_unwind().map(move |end| running.finish(end)))
    }

    async fn greet<Greeting, T>(&self, stream: TcpStream, peer: SocketAddr) -> Option<T>
    where
        G: Fn(TcpStream, SocketAddr) -> Greeting,
        Greeting: Future<Output = io::Result<T>>,
    {
        let greeting = AssertUnwindSafe(async { (self.greeting)(stream, peer).await });
        // Pinned here, or the timeout would hold a second copy of it.
        let greeting = pin!(greeting.catch_unwind());
        let result = tokio::select! {
            biased;
            result = timeout(self.greeting_timeout, greeting) => result,
            () = self.closing.clone() => return None,
        };
        let Ok(result) = result else {
            let message = format!("no greeting within {:?}", self.greeting_timeout);
            let error = io::Error::new(io::ErrorKind::TimedOut, message);
            self.reporter.report(peer, FailureKind::GreetingTimedOut, error);
            return None;
        };
        self.value_or_report(peer, FailureKind::GreetingFailed, result)
    }

    fn value_or_report<T>(
        &self,
        peer: SocketAddr,
        kind_of_error: FailureKind,
        result: std::thread::Result<io::Result<T>>,
    ) -> Option<T> {
        let (kind, error) = match result {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => (kind_of_error, error),
            Err(panic) => (FailureKind::Panicked, panic_error(&*panic)),
        };
        self.reporter.report(peer, kind, error);
        None
    }
}
