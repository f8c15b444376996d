//! Drives a member's state machine with its connection to the store and with tokio's clock.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use futures::FutureExt;
use futures::future::Fuse;
use musterpoint_proto::group::Gathered;
use musterpoint_proto::group::member::{GRACE, GroupEvent, Member};
use musterpoint_proto::group::message::{Attendance, Collective, Join, Seat};
use musterpoint_proto::job::message::Ending;
use musterpoint_store::link::StoreLink;
use musterpoint_util::{expiry, timeout, timeout_at};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::error::Cause;

pub(crate) type Observer = dyn Fn(&Attendance) + Send + Sync;

pub(crate) struct Session {
    link: StoreLink,
    member: Member,
    observer: Option<Arc<Observer>>,
    /// Ends a job's round, whichever task has the session at the time.
    endings: Option<mpsc::UnboundedReceiver<Ending>>,
}

impl Session {
    /// Begins to join. The request goes out while [`result`](Self::result) is awaited.
    pub(crate) fn join(
        link: StoreLink,
        join: Join<'_>,
        observer: Option<Arc<Observer>>,
        endings: Option<mpsc::UnboundedReceiver<Ending>>,
        deadline: Instant,
    ) -> Result<Self, Cause> {
        link.watch_host(join.silence)
            .map_err(|error| Cause::StoreLost { loss: link.loss(error) })?;
        let member = Member::join(link.limits, join, observer.is_some(), deadline.into(), now());
        Ok(Self { member: member.map_err(Cause::TooLarge)?, link, observer, endings })
    }

    /// This end of the connection, and the store's.
    pub(crate) fn addrs(&self) -> (SocketAddr, SocketAddr) {
        self.link.addrs
    }

    pub(crate) fn seat(&self) -> Option<&Seat> {
        self.member.seat()
    }

    /// Begins a collective, as [`join`](Self::join) does the join.
    pub(crate) fn contribute(
        &mut self,
        collective: Collective,
        value: &[u8],
        deadline: Instant,
    ) -> Result<(), Cause> {
        self.member.contribute(collective, value, deadline.into(), now()).map_err(Cause::TooLarge)
    }

    /// Waits for the result of the join or collective that has been begun.
    pub(crate) async fn result(&mut self) -> Result<Gathered, Cause> {
        self.result_unless(std::future::pending()).await
    }

    /// Like [`result`](Self::result), and fails the group if `fault` comes before any member has
    /// its result. A later one may be no fault, but a member that has finished and moved on.
    pub(crate) async fn result_unless(
        &mut self,
        fault: impl Future<Output = Cause>,
    ) -> Result<Gathered, Cause> {
        let (mut fault, mut found) = (pin!(fault.fuse()), None);
        let (mut timer, mut deadline) = (pin!(Fuse::terminated()), None);
        loop {
            if deadline != self.member.next_timeout() {
                deadline = self.member.next_timeout();
                timer.set(deadline.map_or(Fuse::terminated(), |at| expiry(at.into()).fuse()));
            }
            // The timer comes first, or a store that never stops talking could outlast it.
            let event = tokio::select! {
                biased;
                () = &mut timer => {
                    deadline = None;
                    self.member.handle_timeout(now());
                    continue;
                }
                event = self.next_event() => event?,
                cause = &mut fault => {
                    found = Some(cause);
                    self.member.ask_if_open();
                    continue;
                }
            };
            match event {
                GroupEvent::Completed(gathered) => return Ok(gathered),
                GroupEvent::Progress(attendance) => {
                    self.observer.iter().for_each(|f| f(&attendance))
                }
                GroupEvent::StillOpen => {
                    let cause = found.unwrap_or(Cause::OutOfTurn);
                    self.abort(&cause.to_string()).await;
                    return Err(cause);
                }
                other => return Err(failure(other)),
            }
        }
    }

    /// Waits between collectives, when nothing can happen but a failure. Cancel safe.
    pub(crate) async fn failure(&mut self) -> Cause {
        poll_fn(|cx| self.poll_failure(cx)).await
    }

    pub(crate) fn poll_failure(&mut self, cx: &mut Context<'_>) -> Poll<Cause> {
        self.poll_event(cx).map(|event| event.map_or_else(|error| self.explain(error), failure))
    }

    /// Tells the others why this member is going, as far as the store can still be told.
    pub(crate) async fn abort(&mut self, reason: &str) {
        self.member.abort(reason);
        _ = timeout(GRACE, poll_fn(|cx| self.link.poll_send(cx, || self.member.poll_transmit())))
            .await;
    }

    /// A store that is gone, or a group that has failed meanwhile, is as good as left.
    pub(crate) async fn leave(mut self, deadline: Instant) -> Result<(), Cause> {
        self.member.leave();
        let acknowledged =
            async { while !matches!(self.next_event().await, Ok(GroupEvent::Left) | Err(_)) {} };
        timeout_at(deadline + GRACE, acknowledged).await.map_err(|_| Cause::NoAnswer)
    }

    /// Cancel safe.
    async fn next_event(&mut self) -> Result<GroupEvent, Cause> {
        poll_fn(|cx| self.poll_event(cx)).await.map_err(|error| self.explain(error))
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<GroupEvent>> {
        loop {
            if let Some(event) = self.member.poll_output() {
                return Poll::Ready(Ok(event));
            }
            while let Some(Poll::Ready(Some(ending))) =
                self.endings.as_mut().map(|endings| endings.poll_recv(cx))
            {
                self.member.end_round(ending);
            }
            let field = ready!(self.link.poll_exchange(cx, || self.member.poll_transmit()))?;
            self.member.handle_input(field, now())?;
        }
    }

    /// Only a close shows that the store's process has gone. Silence may be this member's own.
    fn explain(&self, error: io::Error) -> Cause {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

        if self.link.has_missed_heartbeats() {
            return Cause::Frozen;
        }
        let is_closed = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        let is_garbled = error.kind() == io::ErrorKind::InvalidData;
        let loss = self.link.loss(crate::host::failure_of(self.addrs()).unwrap_or(error));
        match self.seat().and_then(|seat| seat.store_host.clone()).filter(|_| !is_garbled) {
            Some((rank, process)) if is_closed => Cause::HostLost { rank, process, loss },
            Some((rank, process)) => Cause::HostUnreachable { rank, process, loss },
            None => Cause::StoreLost { loss },
        }
    }
}

fn failure(event: GroupEvent) -> Cause {
    match event {
        GroupEvent::Failed(failure) => failure.into(),
        GroupEvent::NoAnswer => Cause::NoAnswer,
        _ => Cause::OutOfTurn,
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("link", &self.link).finish_non_exhaustive()
    }
}
