//! Takes one of a server's connections through its greeting and its handler.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use musterpoint_socket::{AnyStream, Peer, SocketStream};
use musterpoint_util::{deadline_in, lock, panic_error, timeout_at};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::admission::Admission;
use super::silent::Progress;
use crate::FailureKind;
use crate::failure::Reporter;

/// What the connections of one server have in common.
pub(super) struct Shared<S: SocketStream, G, H> {
    pub(super) greeting: G,
    pub(super) handler: H,
    pub(super) greeting_timeout: Duration,
    pub(super) admission: Admission,
    pub(super) reporter: Reporter<S::Peer>,
    /// Once the drain is over, the peers whose tasks are cancelled.
    pub(super) cut_off: Mutex<Option<Vec<S::Peer>>>,
}

/// Lives as long as the connection's task, however that ends.
pub(super) struct Connection<S: SocketStream, G, H> {
    shared: Arc<Shared<S, G, H>>,
    peer: Peer,
    /// A proxy's connection is not, until its header has named the client.
    is_admitted: bool,
    is_finished: bool,
}

impl<S: SocketStream, G, H> Connection<S, G, H> {
    /// Gives `None` if the peer is refused.
    pub(super) fn new(shared: &Arc<Shared<S, G, H>>, peer: Peer) -> Option<Self> {
        let mut this =
            Self { shared: Arc::clone(shared), peer, is_admitted: false, is_finished: false };
        (shared.admission.is_proxy(peer) || this.admit()).then_some(this)
    }

    pub(super) fn peer(&self) -> Peer {
        self.peer
    }

    /// Greets the connection, and gives the future that handles it from then on.
    pub(super) async fn open<Greeting, T, Handling>(
        mut self,
        stream: AnyStream,
        progress: Option<Arc<Progress>>,
        _slot: Option<OwnedSemaphorePermit>,
    ) -> Option<impl Future<Output = Option<()>>>
    where
        G: Fn(S, S::Peer) -> Greeting,
        Greeting: Future<Output = io::Result<T>>,
        H: Fn(T, S::Peer) -> Handling,
        Handling: Future<Output = io::Result<()>>,
    {
        let deadline = deadline_in(self.shared.greeting_timeout);
        #[cfg(feature = "proxy")]
        let stream = match self.is_admitted {
            true => stream,
            false => Box::pin(self.find_client(stream, progress.as_deref(), deadline)).await?,
        };
        let (stream, peer, shared) =
            (S::from_any(stream), S::name_peer(self.peer), Arc::clone(&self.shared));
        // Pinned here, or the timeout would hold a second copy of it.
        let greeting = pin!(async { (shared.greeting)(stream, peer).await });
        let greeted = self.greet(deadline, greeting).await?;
        progress.inspect(|progress| progress.is_greeted.store(true, Ordering::Relaxed));

        let handling = catch_unwind(AssertUnwindSafe(|| Ok((shared.handler)(greeted, peer))));
        let handling = AssertUnwindSafe(self.value_or_fail(FailureKind::HandlerFailed, handling)?);
        Some(handling.catch_unwind().map(move |end| {
            self.is_finished = true;
            self.value_or_fail(FailureKind::HandlerFailed, end)
        }))
    }

    #[cfg(feature = "proxy")]
    async fn find_client(
        &mut self,
        stream: AnyStream,
        progress: Option<&Progress>,
        deadline: Instant,
    ) -> Option<AnyStream> {
        let mut stream = tokio::net::TcpStream::from_any(stream);
        let header = self.greet(deadline, super::proxy::read_header(&mut stream)).await?;
        self.peer = header.client.map_or(self.peer, Peer::from);
        tracing::Span::current().record("peer", tracing::field::display(self.peer));
        progress.inspect(|progress| _ = progress.proxied.set((self.peer, header.len)));
        self.admit().then(|| stream.into())
    }

    fn admit(&mut self) -> bool {
        match self.shared.admission.admit(self.peer) {
            Ok(()) => self.is_admitted = true,
            Err((kind, error)) => self.fail(kind, error),
        }
        self.is_admitted
    }

    async fn greet<T>(
        &mut self,
        deadline: Instant,
        step: impl Future<Output = io::Result<T>>,
    ) -> Option<T> {
        let Ok(result) = timeout_at(deadline, AssertUnwindSafe(step).catch_unwind()).await else {
            let message = format!("no greeting within {:?}", self.shared.greeting_timeout);
            self.fail(
                FailureKind::GreetingTimedOut,
                io::Error::new(io::ErrorKind::TimedOut, message),
            );
            return None;
        };
        self.value_or_fail(FailureKind::GreetingFailed, result)
    }

    fn value_or_fail<T>(
        &mut self,
        kind_of_error: FailureKind,
        result: std::thread::Result<io::Result<T>>,
    ) -> Option<T> {
        match result {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => self.fail(kind_of_error, error),
            Err(panic) => self.fail(FailureKind::Panicked, panic_error(&*panic)),
        }
        None
    }

    fn fail(&mut self, kind: FailureKind, error: io::Error) {
        self.is_finished = true;
        self.shared.reporter.report(S::name_peer(self.peer), kind, error);
    }
}

impl<S: SocketStream, G, H> Drop for Connection<S, G, H> {
    fn drop(&mut self) {
        if self.is_admitted {
            self.shared.admission.release(self.peer);
        }
        if !self.is_finished
            && let Some(cut_off) = &mut *lock(&self.shared.cut_off)
        {
            cut_off.push(S::name_peer(self.peer));
        }
    }
}
