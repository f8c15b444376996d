//! Drives a member's state machine with its connection to the store and with tokio's clock.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use musterpoint_proto::group::member::{Member, MemberEvent};
use musterpoint_proto::group::message::Join;
use musterpoint_proto::wire::GRACE;
use musterpoint_store::link::{StoreLink, is_close};
use musterpoint_util::{Timer, timeout, timeout_at};
use tokio::time::Instant;

use crate::error::Cause;
use crate::host::failure_of;
use crate::now;

pub(super) struct Connection {
    link: StoreLink,
    pub(super) member: Member,
    timer: Timer,
}

impl Connection {
    /// Begins to join. The request goes out when this is polled.
    pub(super) fn join(
        link: StoreLink,
        join: Join<'_>,
        reports_progress: bool,
        deadline: Instant,
    ) -> Result<Self, Cause> {
        link.watch_host(join.silence)
            .map_err(|error| Cause::StoreLost { loss: link.loss(error) })?;
        let member = Member::join(link.limits, join, reports_progress, deadline.into(), now());
        Ok(Self { member: member.map_err(Cause::TooLarge)?, link, timer: Timer::default() })
    }

    pub(super) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<MemberEvent, Cause>> {
        self.poll_io(cx).map_err(|error| self.explain(error))
    }

    /// Tells the others why this member is going, as far as the store can still be told.
    pub(super) async fn abort(mut self, reason: &str) {
        self.member.abort(reason);
        let sending = poll_fn(|cx| self.link.poll_send(cx, || self.member.poll_transmit()));
        _ = timeout(GRACE, sending).await;
    }

    /// A store that is gone, or a group that has failed meanwhile, is as good as left.
    pub(super) async fn leave(mut self, deadline: Instant) -> Result<(), Cause> {
        self.member.leave();
        let acknowledged = async {
            while !matches!(poll_fn(|cx| self.poll_io(cx)).await, Ok(MemberEvent::Left) | Err(_)) {}
        };
        timeout_at(deadline + GRACE, acknowledged).await.map_err(|_| Cause::NoAnswer)
    }

    fn poll_io(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<MemberEvent>> {
        loop {
            if let Some(event) = self.member.poll_output() {
                return Poll::Ready(Ok(event));
            }
            // The timer comes first, or a store that never stops talking could outlast it.
            if self.timer.poll_at(cx, self.member.next_timeout()).is_ready() {
                self.member.handle_timeout(now());
                continue;
            }
            let field = ready!(self.link.poll_exchange(cx, || self.member.poll_transmit()))?;
            self.member.handle_input(field, now())?;
        }
    }

    /// Only a close shows that the store's process has gone. Silence may be this member's own.
    fn explain(&self, error: io::Error) -> Cause {
        let is_garbled = error.kind() == io::ErrorKind::InvalidData;
        let is_closed = is_close(&error);
        let loss = self.link.loss(failure_of(self.link.addrs).unwrap_or(error));
        match self
            .member
            .assignment()
            .and_then(|assignment| assignment.store_host.clone())
            .filter(|_| !is_garbled)
        {
            Some((rank, process)) if is_closed => Cause::HostLost { rank, process, loss },
            Some((rank, process)) => Cause::HostUnreachable { rank, process, loss },
            None => Cause::StoreLost { loss },
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("link", &self.link).finish_non_exhaustive()
    }
}
