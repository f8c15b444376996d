use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;

use futures::{Stream, stream};
use musterpoint_socket::{AnyStream, Endpoint, SocketStream, ToEndpoint};
use tokio::net::{TcpListener, TcpStream};

use crate::listeners::{Listeners, RETRY_PAUSE};
use crate::{AcceptorBuilder, Error};

/// One or more listening sockets.
///
/// It gives a [`TcpStream`] and an address. One from [`bind_any`](Self::bind_any) may have Unix
/// sockets too, and gives an [`AnyStream`] and a [`Peer`](crate::Peer).
///
/// ```no_run
/// # async fn run() -> std::io::Result<()> {
/// let acceptor = musterpoint_acceptor::Acceptor::bind("localhost:0").await?;
/// println!("listening on port {}", acceptor.local_addr().port());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Acceptor<S = TcpStream> {
    pub(crate) listeners: Listeners,
    #[cfg(all(unix, feature = "restart"))]
    pub(crate) restart: Option<crate::restart::Registration>,
    #[cfg(feature = "axum")]
    pub(crate) waiting: crate::axum::Waiting,
    stream: PhantomData<fn() -> S>,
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
        self.listeners.addrs[0]
    }

    /// Every address that was bound.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.listeners.addrs
    }

    /// The sockets themselves, in the order of [`local_addrs`](Self::local_addrs).
    pub fn listeners(&self) -> &[TcpListener] {
        &self.listeners.tcp
    }

    /// Whether it was bound to port 0, so that no client knows an earlier server at its address.
    #[doc(hidden)]
    pub fn has_new_ports(&self) -> bool {
        self.listeners.has_new_ports
    }
}

impl Acceptor<AnyStream> {
    /// Listens on each of `endpoints` with the defaults. See [`AcceptorBuilder::bind_any`].
    ///
    /// # Errors
    ///
    /// As for [`AcceptorBuilder::bind_any`].
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a call that did not complete listens on nothing.
    pub async fn bind_any(endpoints: impl ToEndpoint) -> Result<Self, Error> {
        Acceptor::builder().bind_any(endpoints).await
    }
}

impl<S: SocketStream> Acceptor<S> {
    /// Every socket's address or path, in the order given. There is at least one.
    pub fn local_endpoints(&self) -> &[Endpoint] {
        &self.listeners.endpoints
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
    pub async fn accept(&self) -> io::Result<(S, S::Peer)> {
        loop {
            match self.listeners.accept().await? {
                Some((stream, peer)) => return Ok((S::from_any(stream), S::name_peer(peer))),
                None => tokio::time::sleep(RETRY_PAUSE).await,
            }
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
    pub fn into_stream(self) -> impl Stream<Item = io::Result<(S, S::Peer)>> + Send + Unpin {
        Box::pin(stream::unfold(Some(self), |acceptor| async {
            let accepted = acceptor.as_ref()?.accept().await;
            let next = acceptor.filter(|_| accepted.is_ok());
            Some((accepted, next))
        }))
    }

    pub(crate) fn new(listeners: Listeners) -> Self {
        Self {
            listeners,
            #[cfg(all(unix, feature = "restart"))]
            restart: None,
            #[cfg(feature = "axum")]
            waiting: Default::default(),
            stream: PhantomData,
        }
    }
}
