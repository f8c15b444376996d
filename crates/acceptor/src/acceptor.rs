use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::{Stream, future, stream};
use musterpoint_socket::{SocketOptions, ToEndpoint};
use tokio::net::{TcpListener, TcpStream};

use crate::accept_error::{AcceptError, open_file_limit};
use crate::throttle::Throttle;
use crate::{AcceptorBuilder, Error};

/// Nothing signals that a descriptor is free again, so accepting is retried this often.
const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// After this many failed connections in a row, accepting pauses, in case the error never clears.
const MAX_SKIPS_IN_A_ROW: u32 = 16;
/// A condition that lasts is logged this often.
pub(crate) const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// One or more listening sockets that share a port.
///
/// ```no_run
/// # async fn run() -> std::io::Result<()> {
/// let acceptor = musterpoint_acceptor::Acceptor::bind("localhost:0").await?;
/// println!("listening on port {}", acceptor.local_addr().port());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Acceptor {
    listeners: Vec<TcpListener>,
    addrs: Vec<SocketAddr>,
    /// The options to set on each accepted socket, or `None` if it inherits them from the listener.
    options: Option<SocketOptions>,
    /// Which listener is asked first, so that a busy one cannot starve the others.
    next_listener: AtomicUsize,
    shortage_warnings: Throttle,
    skip_warnings: Throttle,
}

impl Acceptor {
    /// Listens on `endpoint` with the defaults. See [`AcceptorBuilder::bind`].
    ///
    /// # Errors
    ///
    /// As for [`AcceptorBuilder::bind`].
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete bound nothing.
    pub async fn bind(endpoint: impl ToEndpoint) -> Result<Self, Error> {
        Self::builder().bind(endpoint).await
    }

    /// Settings for binding, and the way to adopt an inherited socket.
    pub fn builder() -> AcceptorBuilder {
        AcceptorBuilder::default()
    }

    /// The first address that was bound, with its real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs[0]
    }

    /// Every address that was bound.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addrs
    }

    /// The sockets themselves, in the order of [`local_addrs`](Self::local_addrs).
    pub fn listeners(&self) -> &[TcpListener] {
        &self.listeners
    }

    /// Waits for the next connection. An IPv4 peer is reported as IPv4 on a dual-stack socket too.
    ///
    /// Connections that died in the queue are skipped, and a shortage of descriptors or memory is
    /// waited out.
    ///
    /// ```no_run
    /// # async fn run(acceptor: musterpoint_acceptor::Acceptor) -> std::io::Result<()> {
    /// let (stream, peer) = acceptor.accept().await?;
    /// println!("{peer} has connected");
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Only if the listening socket itself is unusable, or the runtime is shutting down.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete took no connection.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let mut skipped = 0;
        loop {
            let error = match self.accept_once().await {
                Ok(accepted) => return Ok(accepted),
                Err(error) => error,
            };
            match AcceptError::classify(&error, &self.listeners) {
                AcceptError::Fatal => return Err(error),
                AcceptError::Connection => {
                    tracing::debug!(%error, "skipped a connection that had failed");
                    skipped += 1;
                    if skipped < MAX_SKIPS_IN_A_ROW {
                        continue;
                    }
                    skipped = 0;
                    if self.skip_warnings.allow_log().is_some() {
                        tracing::warn!(%error, "accepting keeps failing, and is being retried");
                    }
                }
                _ if self.shortage_warnings.allow_log().is_none() => {}
                AcceptError::OpenFileLimit => tracing::warn!(
                    %error,
                    open_file_limit = open_file_limit(),
                    "cannot accept until some connections close; `ulimit -n` raises the limit",
                ),
                AcceptError::HostResources => {
                    tracing::warn!(%error, "cannot accept until the host has resources again");
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// The results of [`accept`](Self::accept) as a stream, which ends after an error.
    ///
    /// ```no_run
    /// use futures::TryStreamExt;
    ///
    /// # async fn run(acceptor: musterpoint_acceptor::Acceptor) -> std::io::Result<()> {
    /// let mut incoming = acceptor.into_stream();
    /// while let Some((stream, peer)) = incoming.try_next().await? {
    ///     println!("{peer} has connected");
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_stream(
        self,
    ) -> impl Stream<Item = io::Result<(TcpStream, SocketAddr)>> + Send + Unpin {
        Box::pin(stream::unfold(Some(self), |acceptor| async {
            let accepted = acceptor.as_ref()?.accept().await;
            let next = acceptor.filter(|_| accepted.is_ok());
            Some((accepted, next))
        }))
    }

    pub(crate) fn new(
        listeners: Vec<TcpListener>,
        options: Option<SocketOptions>,
    ) -> io::Result<Self> {
        Ok(Self {
            addrs: listeners.iter().map(TcpListener::local_addr).collect::<io::Result<_>>()?,
            listeners,
            options,
            next_listener: AtomicUsize::new(0),
            shortage_warnings: Throttle::new(1, WARNING_PERIOD),
            skip_warnings: Throttle::new(1, WARNING_PERIOD),
        })
    }

    async fn accept_once(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, mut peer) = match &self.listeners[..] {
            [only] => only.accept().await?,
            all => {
                let first = self.next_listener.fetch_add(1, Ordering::Relaxed) % all.len();
                let rotated = all[first..].iter().chain(&all[..first]);
                future::select_all(rotated.map(|listener| Box::pin(listener.accept()))).await.0?
            }
        };
        if let Some(options) = &self.options {
            // macOS refuses options on a socket whose peer has already gone.
            let aborted = |error| io::Error::new(io::ErrorKind::ConnectionAborted, error);
            options.apply(&stream).map_err(aborted)?;
        }
        peer.set_ip(peer.ip().to_canonical());
        Ok((stream, peer))
    }
}
