use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{Stream, future};
use musterpoint_acceptor::{Acceptor, Cidr, Failure, Server, ToEndpoint};
use musterpoint_util::catch_panic;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::request::{self, LINGER, Request};
use crate::wire::{self, Kind};

/// Beyond this many unread events, requests wait their turn and failures are only logged.
const EVENT_QUEUE: usize = 256;

/// Yields connection requests, by method and as a [`Stream`].
///
/// Handshakes run concurrently in the background. Dropping the listener closes the port and
/// rejects every request that is still unanswered. The stream ends if the listener fails, and
/// [`next_request`](Self::next_request) then says why.
///
/// ```no_run
/// # async fn run() -> std::io::Result<()> {
/// let mut listener = musterpoint_handshake::Listener::bind("localhost:7000").await?;
/// let request = listener.next_request().await?;
/// let stream = request.accept("welcome").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Listener<S = TcpStream> {
    addrs: Vec<SocketAddr>,
    // Dropped before `events`, so that queued requests are rejected with "the listener has closed".
    open: watch::Sender<()>,
    events: mpsc::Receiver<Event<S>>,
    server: JoinHandle<()>,
    /// Why the server has stopped by itself. It is set before `events` closes.
    failure: Arc<OnceLock<io::Error>>,
}

/// What a [`Listener`] has seen.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<S = TcpStream> {
    /// A peer is waiting for an answer.
    Request(Request<S>),
    /// A handshake was malformed, abandoned or too slow, or its request expired.
    Failed(Failure),
}

impl Listener {
    /// Listens on `endpoint` with the defaults.
    ///
    /// # Errors
    ///
    /// As for [`Acceptor::bind`].
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete bound nothing.
    pub async fn bind(endpoint: impl ToEndpoint) -> Result<Self, musterpoint_acceptor::Error> {
        Ok(Self::builder().listen(Acceptor::bind(endpoint).await?))
    }

    /// Settings for a listener.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder::default()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Listener<S> {
    /// The first address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs[0]
    }

    /// Every address that was bound.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addrs
    }

    /// Waits for a request, passing over failed handshakes.
    ///
    /// # Errors
    ///
    /// Only if the listening socket has failed, or the listener's task has panicked.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: no request is lost.
    pub async fn next_request(&mut self) -> io::Result<Request<S>> {
        futures::StreamExt::next(self).await.ok_or_else(|| self.failure())
    }

    /// Waits for a request or a failed handshake.
    ///
    /// ```no_run
    /// use musterpoint_handshake::Event;
    ///
    /// # async fn run(mut listener: musterpoint_handshake::Listener) -> std::io::Result<()> {
    /// match listener.next_event().await? {
    ///     Event::Request(request) => request.reject("not today").await?,
    ///     Event::Failed(failure) => eprintln!("{failure}"),
    ///     _ => {}
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Only if the listening socket has failed, or the listener's task has panicked.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: no event is lost.
    pub async fn next_event(&mut self) -> io::Result<Event<S>> {
        future::poll_fn(|cx| self.poll_event(cx)).await.ok_or_else(|| self.failure())
    }

    /// Closes as dropping does, and waits a second or so at most for the rejections to be read.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: closing goes on in the background.
    pub async fn close(self) {
        drop(self.open);
        _ = self.server.await;
    }

    fn failure(&self) -> io::Error {
        match self.failure.get() {
            Some(error) => {
                io::Error::new(error.kind(), format!("the listener has stopped: {error}"))
            }
            None => {
                io::Error::new(io::ErrorKind::NotConnected, "the listener's runtime has shut down")
            }
        }
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Option<Event<S>>> {
        loop {
            match ready!(self.events.poll_recv(cx)) {
                Some(Event::Request(request)) if request.has_expired() => {}
                event => return Poll::Ready(event),
            }
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for Listener<S> {
    type Item = Request<S>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Request<S>>> {
        loop {
            match ready!(self.poll_event(cx)) {
                Some(Event::Request(request)) => return Poll::Ready(Some(request)),
                Some(Event::Failed(_)) => {}
                None => return Poll::Ready(None),
            }
        }
    }
}

/// Settings for a [`Listener`].
///
/// ```no_run
/// use musterpoint_handshake::{Acceptor, Listener};
///
/// # async fn run() -> std::io::Result<()> {
/// let builder = Listener::builder().allow(["10.0.0.0/8".parse()?]).max_pending(64);
/// let listener = builder.listen(Acceptor::bind("*:7000").await?);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ListenerBuilder {
    /// `None` admits everyone.
    allowed: Option<Vec<Cidr>>,
    max_pending: usize,
    greeting_timeout: Duration,
    answer_timeout: Duration,
}

impl Default for ListenerBuilder {
    fn default() -> Self {
        Self {
            allowed: None,
            max_pending: 8192,
            greeting_timeout: Duration::from_secs(10),
            answer_timeout: Duration::from_secs(30),
        }
    }
}

impl ListenerBuilder {
    /// Admits only peers in these blocks and those of earlier calls. An empty list admits nobody.
    pub fn allow(mut self, blocks: impl IntoIterator<Item = Cidr>) -> Self {
        self.allowed.get_or_insert_default().extend(blocks);
        self
    }

    /// How many handshakes may be unfinished before further peers queue. The default is 8,192.
    pub fn max_pending(self, max_pending: usize) -> Self {
        Self { max_pending, ..self }
    }

    /// How long a peer may take to send its request. The default is 10 s.
    pub fn greeting_timeout(self, greeting_timeout: Duration) -> Self {
        Self { greeting_timeout, ..self }
    }

    /// How long a request may go unanswered before it is rejected. The default is 30 s.
    pub fn answer_timeout(self, answer_timeout: Duration) -> Self {
        Self { answer_timeout, ..self }
    }

    /// Starts to take requests on `acceptor`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn listen(self, acceptor: Acceptor) -> Listener {
        self.listen_over(acceptor, future::ok)
    }

    /// Like [`listen`](Self::listen), inside the stream that `wrap` makes of each connection.
    pub fn listen_over<S, Wrapping>(
        self,
        acceptor: Acceptor,
        wrap: impl Fn(TcpStream) -> Wrapping + Send + Sync + 'static,
    ) -> Listener<S>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        Wrapping: Future<Output = io::Result<S>> + Send + 'static,
    {
        let addrs = acceptor.local_addrs().to_vec();
        let (open, closed) = watch::channel(());
        let (queue, events) = mpsc::channel(EVENT_QUEUE);

        let (failures, keep_open, mut stop) = (queue.clone(), queue.clone(), closed.clone());
        let mut server = Server::new(acceptor)
            .max_connections(self.max_pending)
            .max_greetings(self.max_pending)
            .greeting_timeout(self.greeting_timeout)
            .drain_timeout(2 * LINGER)
            .shutdown_on(async move { stop.changed().await })
            .on_failure(move |failure| _ = failures.try_send(Event::Failed(failure)));
        if let Some(blocks) = self.allowed {
            server = server.allow(blocks);
        }

        let read_request = move |stream, _| {
            let wrapping = wrap(stream);
            async move {
                let mut stream = wrapping.await?;
                let (_, data) = wire::receive(&mut stream, &[Kind::Request]).await?;
                Ok((stream, data.into()))
            }
        };
        let await_decision = move |greeted, peer| {
            let (queue, mut closed) = (queue.clone(), closed.clone());
            request::await_decision(greeted, peer, self.answer_timeout, |request| async move {
                _ = queue.send(Event::Request(request)).await;
                closed.changed().await
            })
        };
        let failure = Arc::new(OnceLock::new());
        let server = tokio::spawn({
            let failure = Arc::clone(&failure);
            async move {
                if let Err(error) =
                    catch_panic(server.serve_with(read_request, await_decision)).await
                {
                    _ = failure.set(error);
                }
                drop(keep_open);
            }
        });
        Listener { addrs, open, events, server, failure }
    }
}
