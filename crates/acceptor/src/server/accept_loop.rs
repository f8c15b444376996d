//! Accepts within a server's limits until it shuts down, and then drains it.

use std::io;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::OptionFuture;
use musterpoint_socket::{AnyStream, SocketStream};
use musterpoint_util::{lock, timeout};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{self, coop};
use tracing::Instrument;

use super::connection::{Connection, Shared};
use super::silent::{Probe, Progress, Silent};
use super::tasks::Tasks;
use super::{Limits, Server};
use crate::descriptors::Spare;
use crate::listeners::RETRY_PAUSE;
use crate::throttle::Throttle;
use crate::{Acceptor, FailureKind, ShutdownReport};

pub(super) async fn run<S: SocketStream, Greeting, Greeted, Handling>(
    server: Server<S>,
    greeting: impl Fn(S, S::Peer) -> Greeting + Send + Sync + 'static,
    handler: impl Fn(Greeted, S::Peer) -> Handling + Send + Sync + 'static,
) -> io::Result<ShutdownReport<S::Peer>>
where
    Greeting: Future<Output = io::Result<Greeted>> + Send + 'static,
    Greeted: Send + 'static,
    Handling: Future<Output = io::Result<()>> + Send + 'static,
{
    let Server { acceptor, admission, limits, shutdown, reporter, open, .. } = server;
    let (greeting_timeout, cut_off) = (limits.greeting_timeout, Mutex::default());
    let mut this = AcceptLoop {
        shared: Arc::new(Shared {
            greeting,
            handler,
            greeting_timeout,
            admission,
            reporter,
            cut_off,
        }),
        limits,
        tasks: Tasks::default(),
        greeting_slots: Arc::new(Semaphore::new(limits.max_greetings)),
        spare: Spare::new(limits.spare_descriptors),
        silent: Silent::new(limits.make_way_after),
        next: None,
        warnings: Default::default(),
    };
    #[cfg(all(unix, feature = "restart"))]
    let replaced = OptionFuture::from(acceptor.restart.as_ref().map(|own| own.restart.replaced()));
    #[cfg(not(all(unix, feature = "restart")))]
    let replaced = std::future::ready(None);

    let (result, is_queue_ours) = tokio::select! {
        biased;
        () = shutdown => (Ok(()), true),
        Some(()) = replaced => (Ok(()), false),
        failed = this.accept(&acceptor) => (failed, false),
    };
    this.start_next(None);
    if is_queue_ours && !limits.drain_timeout.is_zero() {
        this.accept_queued(&acceptor).await;
    }
    drop(acceptor);
    let drained = this.drain(open).await;
    result.and(drained)
}

struct AcceptLoop<S: SocketStream, G, H> {
    shared: Arc<Shared<S, G, H>>,
    limits: Limits,
    tasks: Tasks,
    greeting_slots: Arc<Semaphore>,
    spare: Spare,
    silent: Option<Silent>,
    /// Waits for a slot. One is accepted ahead, so that nobody makes way unless someone has come.
    next: Option<(Connection<S, G, H>, AnyStream)>,
    /// About connections and about greetings.
    warnings: [Throttle; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    Descriptors,
    Connections,
    Greetings,
}

impl<S: SocketStream, G, H, Greeting, Greeted, Handling> AcceptLoop<S, G, H>
where
    G: Fn(S, S::Peer) -> Greeting + Send + Sync + 'static,
    H: Fn(Greeted, S::Peer) -> Handling + Send + Sync + 'static,
    Greeting: Future<Output = io::Result<Greeted>> + Send + 'static,
    Greeted: Send + 'static,
    Handling: Future<Output = io::Result<()>> + Send + 'static,
{
    /// Returns only if a listening socket fails. Cancel safe.
    async fn accept(&mut self, acceptor: &Acceptor<S>) -> io::Result<()> {
        loop {
            while self.is_short_of_descriptors(acceptor) {
                acceptor.listeners.warn_of_open_file_limit();
                self.make_room(Shortage::Descriptors).await;
            }
            let accepted = loop {
                tokio::select! {
                    biased;
                    Some(()) = self.tasks.join_next() => {}
                    accepted = acceptor.listeners.accept() => break accepted?,
                }
            };
            let Some((stream, peer)) = accepted else {
                self.make_room(Shortage::Descriptors).await;
                continue;
            };
            self.spare.note_accepted(&stream);
            self.next = Connection::new(&self.shared, peer).map(|connection| (connection, stream));
            while self.next.is_some() {
                match self.slot() {
                    Ok(slot) => self.start_next(Some(slot)),
                    Err(shortage) => self.make_room(shortage).await,
                }
            }
        }
    }

    /// Takes in the connections that the kernel has completed, which closing the port would reset.
    async fn accept_queued(&mut self, acceptor: &Acceptor<S>) {
        // The runtime polls its sockets before it resumes a task that has yielded.
        task::yield_now().await;
        for _ in 0..self.limits.max_greetings {
            let Ok(slot) = self.slot() else { return };
            let accepting = coop::unconstrained(acceptor.listeners.accept());
            let Some(Ok(Some((stream, peer)))) = accepting.now_or_never() else { return };
            self.next = Connection::new(&self.shared, peer).map(|connection| (connection, stream));
            self.start_next(Some(slot));
        }
    }

    /// Dropping `open` tells the handlers.
    async fn drain(mut self, open: impl Sized) -> io::Result<ShutdownReport<S::Peer>> {
        while self.tasks.try_join_next().is_some() {}
        let count = self.tasks.len();
        drop(open);
        let drained = async { while self.tasks.join_next().await.is_some() {} };
        _ = timeout(self.limits.drain_timeout, drained).await;
        *lock(&self.shared.cut_off) = Some(Vec::new());
        self.tasks.shutdown().await?;
        let cut_off = lock(&self.shared.cut_off).take().unwrap_or_default();
        Ok(ShutdownReport { finished: count.saturating_sub(cut_off.len()), cut_off })
    }

    fn is_short_of_descriptors(&self, acceptor: &Acceptor<S>) -> bool {
        // With no connection to wait for, a spare one is better than serving nobody.
        let any = acceptor.listeners.sockets().next().filter(|_| self.tasks.len() > 0);
        any.is_some_and(|any| self.spare.is_next(any))
    }

    fn slot(&mut self) -> Result<OwnedSemaphorePermit, Shortage> {
        while self.tasks.len() >= self.limits.max_connections {
            self.tasks.try_join_next().ok_or(Shortage::Connections)?;
        }
        Arc::clone(&self.greeting_slots).try_acquire_owned().map_err(|_| Shortage::Greetings)
    }

    fn start_next(&mut self, slot: Option<OwnedSemaphorePermit>) {
        let Some((connection, mut stream)) = self.next.take() else { return };
        let peer = connection.peer();
        let is_from_proxy = self.shared.admission.is_proxy(peer);
        let watched = self
            .silent
            .as_mut()
            .map(|silent| (silent, Probe::of(&mut stream), Progress::new(is_from_proxy)));
        let progress = watched.as_ref().map(|(.., progress)| Arc::clone(progress));
        // The greeting has its own allocation, which is freed once it has finished.
        let opening = Box::pin(connection.open(stream, progress, slot));
        let serving = opening.then(|handling| OptionFuture::from(handling).map(drop));
        let task = self.tasks.spawn(serving.instrument(tracing::debug_span!("connection", %peer)));
        if let Some((silent, probe, progress)) = watched {
            silent.prune(self.tasks.len());
            silent.watch(task, probe, peer, progress);
        }
    }

    /// Has a silent connection make way, and waits until there may be room.
    async fn make_room(&mut self, shortage: Shortage) {
        self.warn(shortage);
        let is_for_greeting = shortage == Shortage::Greetings;
        if let Some(client) = self.silent.as_mut().and_then(|all| all.evict(is_for_greeting)) {
            let error = io::Error::other("it had sent nothing, and has made way for others");
            self.shared.reporter.report(S::name_peer(client), FailureKind::MadeWay, error);
        }
        tokio::select! {
            Some(()) = self.tasks.join_next() => {}
            _ = self.greeting_slots.acquire(), if is_for_greeting => {}
            () = tokio::time::sleep(RETRY_PAUSE) => {}
        }
    }

    fn warn(&self, shortage: Shortage) {
        let Limits { max_connections, max_greetings, .. } = self.limits;
        match (shortage, &self.warnings) {
            (Shortage::Connections, [throttle, _]) if throttle.allow_log().is_some() => {
                tracing::warn!(
                    max_connections,
                    "every connection slot is taken, so new connections must wait"
                );
            }
            (Shortage::Greetings, [_, throttle]) if throttle.allow_log().is_some() => {
                tracing::warn!(
                    max_greetings,
                    "every greeting slot is taken, so new connections must wait"
                );
            }
            _ => {}
        }
    }
}
