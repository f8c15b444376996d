mod successor;

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, io};

use futures::future::{self, BoxFuture, Shared};
use futures::{FutureExt, Stream, StreamExt, stream};
use musterpoint_util::{Causes, lock};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use self::successor::Program;
use crate::builder::Origin;
use crate::inherited;
use crate::listeners::Listeners;

/// Replaces this process by a new run of its command line, with no connection refused or reset.
///
/// The successor gets the listening sockets. Once it serves, each [`Server`](crate::Server) here
/// shuts down and drains. If it fails to start, this process goes on.
///
/// Make one for the whole process, and give a clone to each acceptor. Bind them all before any is
/// served, since the first server reports the process ready, to its predecessor or to systemd.
///
/// ```no_run
/// use musterpoint_acceptor::{Acceptor, Restart};
///
/// # async fn run() -> std::io::Result<()> {
/// let acceptor = Acceptor::builder().restart(Restart::on_hangup()?).bind("*:7000").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Restart {
    state: Arc<Mutex<State>>,
    replaced: Shared<BoxFuture<'static, ()>>,
}

struct State {
    sockets: Vec<(Origin, Weak<[OwnedFd]>)>,
    /// The successor that is starting.
    starting: Weak<successor::Starting>,
    ready_timeout: Duration,
    observer: Arc<dyn Fn(io::Error) + Send + Sync>,
}

/// Has an acceptor's sockets handed over, for as long as it lives.
#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) restart: Restart,
    sockets: Arc<[OwnedFd]>,
}

impl Restart {
    /// Restarts at each SIGHUP, which no longer ends the process.
    ///
    /// # Errors
    ///
    /// If the system refuses a handler.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn on_hangup() -> io::Result<Self> {
        let mut hangups = signal(SignalKind::hangup())?;
        Ok(Self::on(stream::poll_fn(move |cx| hangups.poll_recv(cx))))
    }

    /// Restarts at each item of `requests`.
    ///
    /// Call this, or [`on_hangup`](Self::on_hangup), early in `main`. It removes systemd's `LISTEN_`
    /// variables, which is unsafe while C code on another thread reads the environment.
    pub fn on(requests: impl Stream + Send + 'static) -> Self {
        inherited::claim();
        let state = Arc::new(Mutex::new(State {
            sockets: Vec::new(),
            starting: Weak::new(),
            ready_timeout: Duration::from_secs(60),
            observer: Arc::new(drop),
        }));
        let running = run(Program::this(), requests.map(drop), Arc::clone(&state));
        Self { state, replaced: running.boxed().shared() }
    }

    /// How long a successor may take to begin serving before it is killed. The default is 60 s.
    pub fn ready_timeout(self, timeout: Duration) -> Self {
        lock(&self.state).ready_timeout = timeout;
        self
    }

    /// Calls `observer` for each restart that fails, which is also logged.
    pub fn on_failure(self, observer: impl Fn(io::Error) + Send + Sync + 'static) -> Self {
        lock(&self.state).observer = Arc::new(observer);
        self
    }

    /// Reports this process ready, carries out restarts, and completes once a successor serves.
    ///
    /// A [`Server`](crate::Server) does this by itself. Await it beside any other accept loop, and
    /// end that loop when it completes.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe. A successor that is starting gets SIGTERM once every acceptor has been dropped.
    pub fn replaced(&self) -> impl Future<Output = ()> + Send + use<> {
        self.replaced.clone()
    }

    pub(crate) fn register(&self, listeners: &Listeners, from: Origin) -> io::Result<Registration> {
        let copies = listeners.sockets().map(|socket| socket.try_clone().map(OwnedFd::from));
        let sockets = copies.collect::<io::Result<Arc<[_]>>>()?;
        lock(&self.state).sockets.push((from, Arc::downgrade(&sockets)));
        Ok(Registration { restart: self.clone(), sockets })
    }
}

/// A process that is shutting down must not leave a successor behind.
impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = lock(&self.restart.state);
        state.sockets.retain(|(_, known)| !known.ptr_eq(&Arc::downgrade(&self.sockets)));
        if let Some(successor) = state.starting.upgrade().filter(|_| state.sockets.is_empty()) {
            successor.stop();
        }
    }
}

async fn run(program: Program, requests: impl Stream<Item = ()>, state: Arc<Mutex<State>>) {
    if !inherited::report_ready() {
        tell_systemd(&[NotifyState::Ready]);
    }
    let mut requests = pin!(requests);
    while requests.next().await.is_some() {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            tell_systemd(&[NotifyState::Reloading, now]);
        }
        let (sockets, timeout, observer) = {
            let State { sockets, ready_timeout, observer, .. } = &*lock(&state);
            let open = sockets.iter().filter_map(|(from, all)| Some((*from, all.upgrade()?)));
            (open.collect(), *ready_timeout, Arc::clone(observer))
        };
        let starting = async {
            let successor = program.start(sockets)?;
            lock(&state).starting = successor.handle();
            successor.ready(timeout).await
        };
        match starting.await {
            Ok(pid) => {
                tell_systemd(&[NotifyState::MainPid(pid), NotifyState::Ready]);
                return tracing::info!(pid, "a successor serves now");
            }
            Err(error) => {
                tell_systemd(&[NotifyState::Ready]);
                tracing::error!(cause = %Causes(&error), "the restart has failed, so this process goes on");
                observer(error);
            }
        }
    }
    future::pending().await
}

/// It does nothing unless systemd listens.
fn tell_systemd(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

impl fmt::Debug for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Restart").finish_non_exhaustive()
    }
}
