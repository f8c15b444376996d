//! A client's task. It keeps one connection for new calls, and earlier ones until theirs are over.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use musterpoint_connector::Reconnecting;
use musterpoint_framing::Typed;
use musterpoint_util::catch_panic;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use super::connection::{Connection, Retirement};
use super::queue::{Queue, Status};
use crate::error::Cause;
use crate::link::Link;
use crate::message::CallId;

/// Where connections come from.
pub(super) enum Source<T> {
    Once(Box<T>),
    Reconnecting(Box<Reconnecting<T>>),
}

struct Driver<'a, S, Request, Reply> {
    queue: &'a Queue<Request, Reply>,
    draining: Vec<Connection<S, Reply>>,
}

/// Why a connection takes no more calls.
enum End {
    Retired(Retirement),
    Lost(io::Error),
}

pub(super) async fn run<S, Request, Reply>(
    source: Source<Typed<S, Reply, Request>>,
    queue: Queue<Request, Reply>,
) where
    S: AsyncRead + AsyncWrite + Unpin,
    Request: Serialize,
    Reply: DeserializeOwned,
{
    let mut driver = Driver { queue: &queue, draining: Vec::new() };
    // The caller's code runs here: its greeting, and the encoding of its types.
    match source {
        Source::Once(connection) => {
            if let Err(panic) = catch_panic(driver.use_once(connection).map(Ok)).await {
                queue.close(panic.into());
            }
        }
        Source::Reconnecting(mut server) => {
            while let Err(panic) = catch_panic(driver.keep_connected(&mut server).map(Ok)).await {
                let panic = Arc::new(panic);
                queue.fail_all(&Cause::Unreachable(Arc::clone(&panic)));
                driver.draining.clear();
                server.lose(io::Error::other(panic));
            }
        }
    }
}

/// Each async method gives `None` once every client has been dropped.
impl<S, Request, Reply> Driver<'_, S, Request, Reply>
where
    S: AsyncRead + AsyncWrite + Unpin,
    Request: Serialize,
    Reply: DeserializeOwned,
{
    async fn use_once(&mut self, connection: Box<Typed<S, Reply, Request>>) -> Option<()> {
        let mut connection = Connection::new(Link::new(*connection));
        let end = loop {
            match self.use_connection(&mut connection, |_| Poll::Pending).await? {
                // There is nowhere else to go.
                End::Retired(Retirement::Silent) => {}
                end => break end,
            }
        };
        self.queue.close(self.set_aside(connection, end));
        self.drain_until(|this| this.draining.is_empty()).await
    }

    async fn keep_connected(
        &mut self,
        server: &mut Reconnecting<Typed<S, Reply, Request>>,
    ) -> Option<()> {
        let queue = self.queue;
        let explain = |why| queue.set_status(Status::Unconnected(Some(Arc::new(why))));
        explain(io::Error::other(format!("no answer yet from {}", server.endpoints())));
        loop {
            self.drain_until(|this| !this.queue.is_empty()).await?;
            let connected = tokio::select! {
                // Boxed, so that an idle client is small.
                connected = Box::pin(server.lend(|so_far| explain(so_far().into()))) => connected,
                None = self.drain_until(|_| false) => return None,
            };
            let reason = match connected {
                Ok(connection) => {
                    let mut connection = Connection::new(Link::new(connection));
                    let end =
                        self.use_connection(&mut connection, |cx| server.poll_unlisted(cx)).await?;
                    let report = match end {
                        // One that closes before it has answered anything must not be hammered.
                        End::Retired(
                            Retirement::Closing { has_replied: true } | Retirement::Unlisted,
                        ) => Reconnecting::replace,
                        End::Retired(Retirement::Silent) => Reconnecting::avoid,
                        _ => Reconnecting::lose,
                    };
                    let reason = self.set_aside(connection, end);
                    report(server, io::Error::new(reason.kind(), Arc::clone(&reason)));
                    reason
                }
                Err(error) => {
                    let reason = Arc::new(io::Error::from(error));
                    self.queue.fail_all(&Cause::Unreachable(Arc::clone(&reason)));
                    reason
                }
            };
            self.queue.set_status(Status::Unconnected(Some(reason)));
        }
    }

    async fn use_connection(
        &mut self,
        connection: &mut Connection<S, Reply>,
        mut poll_unlisted: impl FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Option<End> {
        self.queue.set_status(Status::Connected);
        poll_fn(|cx| {
            let Some(cancelled) = self.drain(cx) else {
                connection.close(cx);
                return Poll::Ready(None);
            };
            // Reading comes first, so that no request goes to a server that is known to have left.
            let end = connection.receive(cx, &cancelled).and_then(|()| {
                let unlisted = || poll_unlisted(cx).is_ready().then_some(Retirement::Unlisted);
                match connection.take_retirement().or_else(unlisted) {
                    None => connection.send(cx, self.queue).map(|()| connection.take_retirement()),
                    retirement => Ok(retirement),
                }
            });
            match end {
                Ok(None) => Poll::Pending,
                Ok(Some(retirement)) => Poll::Ready(Some(End::Retired(retirement))),
                Err(error) => Poll::Ready(Some(End::Lost(error))),
            }
        })
        .await
    }

    /// Gives the reason.
    fn set_aside(&mut self, mut connection: Connection<S, Reply>, end: End) -> Arc<io::Error> {
        match end {
            End::Retired(retirement) => {
                self.draining.push(connection);
                io::Error::new(io::ErrorKind::ConnectionAborted, retirement).into()
            }
            End::Lost(error) => {
                let error = Arc::new(error);
                connection.fail(&error);
                error
            }
        }
    }

    async fn drain_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Option<()> {
        poll_fn(|cx| match self.drain(cx) {
            Some(_) if !is_done(self) => Poll::Pending,
            cancelled => Poll::Ready(cancelled.map(drop)),
        })
        .await
    }

    /// Serves the earlier connections, and gives the calls that have been cancelled.
    fn drain(&mut self, cx: &mut Context<'_>) -> Option<Vec<CallId>> {
        let cancelled = self.queue.watch(cx)?;
        self.draining.retain_mut(|connection| connection.drain(cx, &cancelled));
        Some(cancelled)
    }
}
