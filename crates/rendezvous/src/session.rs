//! A member's connection to the store, shared by all that wait on it: a collective, the group's
//! watchers, and the task of a job whose round this is.
//!
//! No task runs in the background. Whoever is polled drives the connection for all, so a future that
//! is left unpolled holds up none of the others.

mod connection;

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};

use futures::FutureExt;
use musterpoint_proto::group::Gathered;
use musterpoint_proto::group::member::{Member, MemberEvent};
use musterpoint_proto::group::message::{Assignment, Attendance, Collective, Join};
use musterpoint_proto::job::message::{RoundCall, RoundNotice};
use musterpoint_store::link::StoreLink;
use musterpoint_util::lock;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use self::connection::Connection;
use crate::error::{Cause, Context, Error, Step};
use crate::now;

/// A store sends at most two before it has to wait for an answer.
const MAX_ROUND_NOTICES: usize = 2;

pub(crate) type Observer = dyn Fn(&Attendance) + Send + Sync;

#[derive(Debug, Clone)]
pub(crate) struct Session(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    changed: Arc<Changed>,
}

#[derive(Debug)]
struct State {
    stage: Stage,
    /// For errors. It names the join or the collective while one is pending.
    context: Context,
    /// What has come for that, until its future takes it.
    result: Option<Gathered>,
    progress: Option<Attendance>,
    is_still_open: bool,
    assignment: Option<Assignment>,
    notices: VecDeque<RoundNotice>,
    span: Span,
}

#[derive(Debug)]
enum Stage {
    Open(Box<Connection>),
    Failed(Error),
    Left,
}

/// What the future of a join or a collective is woken for.
enum Wakeup {
    Done(Result<Gathered, Error>),
    Progress(Attendance),
    StillOpen,
}

/// A socket keeps only one waker. This one wakes every waiter, so any of them may be cancelled.
#[derive(Debug, Default)]
struct Changed(Notify);

impl Wake for Changed {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

/// Takes the member out of its group if the future that holds this is dropped half way.
pub(crate) struct CancelGuard<'a>(Option<&'a Session>);

impl CancelGuard<'_> {
    pub(crate) fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        self.0.map(|session| session.fail(Step::Other, Cause::Cancelled));
    }
}

impl Session {
    /// Begins to join. The request goes out while [`result`](Self::result) is awaited.
    pub(crate) fn join(
        link: StoreLink,
        join: Join<'_>,
        reports_progress: bool,
        (context, span): (Context, Span),
        deadline: Instant,
    ) -> Result<Self, Cause> {
        let connection = Connection::join(link, join, reports_progress, deadline)?;
        let state = State {
            stage: Stage::Open(Box::new(connection)),
            context,
            result: None,
            progress: None,
            is_still_open: false,
            assignment: None,
            notices: VecDeque::new(),
            span,
        };
        Ok(Self(Arc::new(Shared { state: Mutex::new(state), changed: Arc::default() })))
    }

    pub(crate) fn take_assignment(&self) -> Option<Assignment> {
        lock(&self.0.state).assignment.take()
    }

    pub(crate) fn cancel_guard(&self) -> CancelGuard<'_> {
        CancelGuard(Some(self))
    }

    /// Begins a collective, as [`join`](Self::join) does the join. Data that is too large is
    /// refused, and leaves the group as it was.
    pub(crate) fn contribute(
        &self,
        collective: Collective,
        value: &[u8],
        deadline: Instant,
    ) -> Result<(), Error> {
        let state = &mut *lock(&self.0.state);
        let context = Context { step: Step::In(collective), ..state.context.clone() };
        match &mut state.stage {
            Stage::Failed(error) => return Err(error.clone()),
            // Only a future that was forgotten, rather than dropped, leaves one pending.
            Stage::Open(open) if matches!(state.context.step, Step::Other) => {
                let begun = open.member.contribute(collective, value, deadline.into(), now());
                begun.map_err(|violation| context.error(Cause::TooLarge(violation)))?;
            }
            Stage::Open(_) | Stage::Left => return Err(context.error(Cause::Cancelled)),
        }
        (state.context, state.result, state.is_still_open) = (context, None, false);
        Ok(())
    }

    /// Waits for the result of the join or collective that has been begun.
    ///
    /// It fails the group if `fault` comes before any member has its result. A later one may be no
    /// fault, but a member that has finished and moved on.
    pub(crate) async fn result(
        &self,
        observer: Option<&Observer>,
        fault: impl Future<Output = Cause>,
    ) -> Result<Gathered, Error> {
        let (mut fault, mut found) = (pin!(fault.fuse()), None);
        loop {
            tokio::select! {
                biased;
                wakeup = self.wait(State::take_wakeup) => match wakeup {
                    Wakeup::Done(result) => return result,
                    Wakeup::Progress(attendance) => observer.iter().for_each(|f| f(&attendance)),
                    Wakeup::StillOpen => {
                        let (cause, step) = (found.unwrap_or(Cause::OutOfTurn), self.step());
                        return Err(self.abort(&cause.to_string(), step, cause).await);
                    }
                },
                cause = &mut fault => {
                    found = Some(cause);
                    self.with_member(|member| member.ask_if_open());
                }
            }
        }
    }

    /// Waits until the group fails. Gives `None` if this member leaves before that. Cancel safe.
    pub(crate) async fn failed(&self) -> Option<Error> {
        self.wait(|state| state.end()).await
    }

    /// Queues a call to the job's round that this group is.
    pub(crate) fn call_round(&self, call: RoundCall) {
        self.with_member(|member| member.call_round(call));
    }

    /// The round's next notice, or else why there are no more. Cancel safe.
    pub(crate) async fn round_notice(&self) -> Result<RoundNotice, Option<Error>> {
        self.wait(|state| state.notices.pop_front().map(Ok).or_else(|| state.end().map(Err))).await
    }

    /// Disconnects, and gives the error that has ended the group, which may be an earlier one.
    pub(crate) fn fail(&self, step: Step, cause: Cause) -> Error {
        self.fail_and_take(step, cause).0
    }

    /// Like [`fail`](Self::fail), and tells the others `reason`.
    pub(crate) async fn abort(&self, reason: &str, step: Step, cause: Cause) -> Error {
        let (error, connection) = self.fail_and_take(step, cause);
        if let Some(connection) = connection {
            connection.abort(reason).await;
        }
        error
    }

    /// Disconnects without a word.
    pub(crate) fn close(&self) {
        self.end(Stage::Left);
    }

    pub(crate) async fn leave(&self, deadline: Instant) -> Result<(), Cause> {
        match self.end(Stage::Left) {
            Some(connection) => connection.leave(deadline).await,
            None => Ok(()),
        }
    }

    fn step(&self) -> Step {
        lock(&self.0.state).context.step
    }

    fn fail_and_take(&self, step: Step, cause: Cause) -> (Error, Option<Box<Connection>>) {
        let error = Context { step, ..lock(&self.0.state).context.clone() }.error(cause);
        let connection = self.end(Stage::Failed(error.clone()));
        (lock(&self.0.state).end().flatten().unwrap_or(error), connection)
    }

    /// Gives the connection, unless the group had ended already.
    fn end(&self, stage: Stage) -> Option<Box<Connection>> {
        let connection = lock(&self.0.state).end_with(stage);
        self.0.changed.0.notify_waiters();
        connection
    }

    fn with_member(&self, change: impl FnOnce(&mut Member)) {
        if let Stage::Open(open) = &mut lock(&self.0.state).stage {
            change(&mut open.member);
        }
    }

    /// Drives the connection until `check` finds something. Cancel safe.
    async fn wait<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        let waker = Waker::from(Arc::clone(&self.0.changed));
        loop {
            let changed = pin!(self.0.changed.0.notified());
            let (has_news, found) = {
                let state = &mut *lock(&self.0.state);
                (state.drive(&mut task::Context::from_waker(&waker)), check(state))
            };
            if has_news {
                self.0.changed.0.notify_waiters();
            }
            if let Some(found) = found {
                return found;
            }
            changed.await;
        }
    }
}

impl State {
    /// Takes in all that has happened, and gives whether there was anything.
    fn drive(&mut self, cx: &mut task::Context<'_>) -> bool {
        let mut has_news = false;
        while let Stage::Open(open) = &mut self.stage
            && let Poll::Ready(event) = open.poll_event(cx)
        {
            has_news = true;
            let cause = match event {
                Ok(MemberEvent::Completed(gathered)) => {
                    if let Step::Join = std::mem::take(&mut self.context.step) {
                        self.assignment = open.member.assignment().cloned();
                    }
                    (self.result, self.progress) = (Some(gathered), None);
                    continue;
                }
                Ok(MemberEvent::Progress(attendance)) => {
                    self.progress = Some(attendance);
                    continue;
                }
                Ok(MemberEvent::StillOpen) => {
                    self.is_still_open = true;
                    continue;
                }
                Ok(MemberEvent::Round(notice)) if self.notices.len() < MAX_ROUND_NOTICES => {
                    self.notices.push_back(notice);
                    continue;
                }
                Ok(MemberEvent::Round(_) | MemberEvent::Left) => Cause::OutOfTurn,
                Ok(MemberEvent::Failed(failure)) => failure.into(),
                Ok(MemberEvent::NoAnswer) => Cause::NoAnswer,
                Err(cause) => cause,
            };
            self.end_with(Stage::Failed(self.context.error(cause)));
        }
        has_news
    }

    fn take_wakeup(&mut self) -> Option<Wakeup> {
        let cancelled = || self.context.error(Cause::Cancelled);
        let failure = self.end().map(|error| Err(error.unwrap_or_else(cancelled)));
        (self.result.take().map(Ok).or(failure).map(Wakeup::Done))
            .or_else(|| std::mem::take(&mut self.is_still_open).then_some(Wakeup::StillOpen))
            .or_else(|| self.progress.take().map(Wakeup::Progress))
    }

    /// How the group has ended for this member, if it has: with an error, or by leaving.
    fn end(&self) -> Option<Option<Error>> {
        match &self.stage {
            Stage::Open(_) => None,
            Stage::Failed(error) => Some(Some(error.clone())),
            Stage::Left => Some(None),
        }
    }

    fn end_with(&mut self, stage: Stage) -> Option<Box<Connection>> {
        if self.end().is_some() {
            return None;
        }
        if let Stage::Failed(error) = &stage {
            tracing::debug!(parent: &self.span, %error, "the group has failed");
        }
        match std::mem::replace(&mut self.stage, stage) {
            Stage::Open(connection) => Some(connection),
            Stage::Failed(_) | Stage::Left => None,
        }
    }
}
