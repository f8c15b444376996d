//! A connection to a store for groups, jobs, the registry and the relay: requests out, and length-prefixed fields in.
//!
//! This module is for the other Musterpoint crates, and is not API.

mod heartbeats;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::StreamExt;
use musterpoint_connector::{Connector, Endpoint, EndpointList};
use musterpoint_framing::{Framed, Prefix};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::group::message::MAX_RESULT_LEN;
use musterpoint_proto::wire::GRACE;
use musterpoint_proto::wire::Limits;
use musterpoint_transport::{Security, Stream};
use musterpoint_util::{IoCause, close_lingering, timeout};
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;

use self::heartbeats::Heartbeats;
use crate::greet::greet;

/// Asked of the kernel, which may give less. Most results then arrive in one piece.
const RECV_BUFFER: usize = 1 << 20;

/// Why there is no [`StoreLink`].
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum OpenError {
    #[error(transparent)]
    Connect(musterpoint_connector::Error),
    #[error("the store at {0} is not a Musterpoint server, so it has keys and queues only")]
    NotOurs(Endpoint),
}

/// Why a [`StoreLink`] has ended.
#[derive(Debug, thiserror::Error)]
#[error("lost the connection to the store at {store}: {error}")]
pub struct Loss {
    store: Endpoint,
    /// The cause.
    pub error: IoCause,
}

/// Whether the other end has closed the connection, as it does when its process dies.
pub fn is_close(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// A connection that has been greeted.
#[derive(Debug)]
pub struct StoreLink {
    framed: Framed<Stream>,
    /// What the store allows in one request.
    pub limits: Limits,
    /// The endpoint that has answered.
    pub store: Endpoint,
    /// This end of the connection, and the store's.
    pub addrs: (SocketAddr, SocketAddr),
    /// The rest of the request that is being written.
    unsent: Bytes,
    heartbeats: Option<Box<Heartbeats>>,
}

impl StoreLink {
    /// `admit` is given this end of each connection before that sends anything.
    pub async fn open(
        connector: Connector,
        security: &Security,
        stores: EndpointList,
        role: Role,
        admit: impl Fn(SocketAddr),
    ) -> Result<Self, OpenError> {
        Self::open_reporting(connector, security, stores, role, admit, |_| {}).await
    }

    /// After each step that fails, `on_failure` can ask what every address has done so far.
    pub async fn open_reporting(
        connector: Connector,
        security: &Security,
        stores: EndpointList,
        role: Role,
        admit: impl Fn(SocketAddr),
        on_failure: impl FnMut(&dyn Fn() -> musterpoint_connector::Error),
    ) -> Result<Self, OpenError> {
        let admit = &admit;
        let greeting = |stream: TcpStream, store| async move {
            let addrs = (stream.local_addr()?, stream.peer_addr()?);
            admit(addrs.0);
            let mut stream = security.connect(stream).await?;
            let dialect = greet(&mut stream, role).await?;
            Ok((stream, dialect, addrs, store))
        };
        let connector = connector.or_recv_buffer_size(RECV_BUFFER);
        let (stream, dialect, addrs, store) =
            connector.connect_as(stores, greeting, on_failure).await.map_err(OpenError::Connect)?;
        if !dialect.is_native {
            return Err(OpenError::NotOurs(store));
        }
        let framed = Framed::new(stream).prefix(Prefix::U64Le).max_frame_len(MAX_RESULT_LEN);
        // Its users have their own deadlines, and a store may be stopped in the middle of a frame.
        let framed = framed.min_progress(0, Duration::MAX);
        Ok(Self {
            framed,
            limits: dialect.limits,
            store,
            addrs,
            unsent: Bytes::new(),
            heartbeats: None,
        })
    }

    /// Sends heartbeats. The store then gives this end up after `silence`, and this end the store
    /// after `patience`.
    pub fn with_heartbeats(self, silence: Duration, patience: Duration) -> Self {
        Self { heartbeats: Some(Box::new(Heartbeats::new(silence, patience))), ..self }
    }

    /// A quarter of the buffer, since Linux reports double and spends some on bookkeeping.
    pub fn window(&self) -> usize {
        socket2::SockRef::from(self.framed.get_ref().tcp()).recv_buffer_size().unwrap_or(0) / 4
    }

    /// Another handle of the socket, which keeps the connection open when this is dropped.
    pub fn duplicate(&self) -> io::Result<socket2::Socket> {
        socket2::SockRef::from(self.framed.get_ref().tcp()).try_clone()
    }

    /// Has the connection end with an RST, however it is closed, which the store does not take for
    /// the exit of this process.
    pub fn reset_on_close(&self) -> io::Result<()> {
        socket2::SockRef::from(self.framed.get_ref().tcp()).set_linger(Some(Duration::ZERO))
    }

    /// Has Linux end the connection if what is sent goes unacknowledged for `limit`, unless the caller's
    /// socket options have such a limit already.
    pub fn limit_retransmission(&self, limit: Duration) -> io::Result<()> {
        crate::liveness::limit_retransmission(self.framed.get_ref().tcp(), limit)
    }

    /// Refuses longer fields.
    pub fn max_field_len(self, len: usize) -> Self {
        Self { framed: self.framed.max_frame_len(len), ..self }
    }

    /// Has the kernel give the store's host up after `silence`.
    pub fn watch_host(&self, silence: Duration) -> io::Result<()> {
        crate::liveness::watch_host(self.framed.get_ref().tcp(), silence)
    }

    /// Names the store in an error of this connection.
    pub fn loss(&self, error: io::Error) -> Loss {
        Loss { store: self.store.clone(), error: error.into() }
    }

    /// Writes requests as [`poll_send`](Self::poll_send) does, and reads the next field.
    pub fn poll_exchange(
        &mut self,
        cx: &mut Context<'_>,
        next: impl FnMut() -> Option<Vec<u8>>,
    ) -> Poll<io::Result<Bytes>> {
        self.heartbeats.iter_mut().try_for_each(|heartbeats| heartbeats.poll(cx))?;
        _ = self.poll_send(cx, next)?;
        let closed =
            || io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection");
        let field = ready!(self.framed.poll_next_unpin(cx)).ok_or_else(closed)??;
        if let Some(heartbeats) = &mut self.heartbeats {
            heartbeats.heartbeat.handle_input(now());
        }
        Poll::Ready(Ok(field))
    }

    /// Writes the last requests, and closes once the store has read them.
    pub async fn close(mut self, mut next: impl FnMut() -> Option<Vec<u8>>) {
        if let Ok(Ok(())) = timeout(GRACE, poll_fn(|cx| self.poll_send(cx, &mut next))).await {
            close_lingering(self.framed.get_mut(), GRACE).await;
        }
    }

    /// Writes requests until `next` has no more.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        mut next: impl FnMut() -> Option<Vec<u8>>,
    ) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(self.framed.get_mut());
        loop {
            if self.unsent.is_empty() {
                let beat = self.heartbeats.as_mut().and_then(|s| s.heartbeat.poll_transmit());
                let request = next().unwrap_or_default();
                self.unsent =
                    if let Some(beat) = beat { [beat, request].concat() } else { request }.into();
            }
            if self.unsent.is_empty() {
                return stream.poll_flush(cx);
            }
            match ready!(stream.as_mut().poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
    }
}

fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
