//! Where callers leave requests for the client's task.
//!
//! A request that is still here has certainly not been sent. One that the task has taken may have been.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, mem};

use futures::FutureExt;
use musterpoint_util::lock;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::Cause;
use crate::message::CallId;

pub(super) type ReplyTo<Reply> = oneshot::Sender<Result<Reply, Cause>>;

pub(super) struct Queued<Request, Reply> {
    pub(super) id: CallId,
    pub(super) request: Request,
    pub(super) deadline: Instant,
    pub(super) reply_to: ReplyTo<Reply>,
}

/// Whether there is a connection for new calls.
#[derive(Clone)]
pub(super) enum Status {
    Connected,
    /// With the last reason why not.
    Unconnected(Option<Arc<io::Error>>),
    /// There will be none again.
    Closed(Arc<io::Error>),
}

struct State<Request, Reply> {
    /// In the order of their ids.
    queued: VecDeque<Queued<Request, Reply>>,
    /// Taken by the task, and then given up by their callers.
    cancelled: Vec<CallId>,
    last_id: CallId,
    status: Status,
    has_callers: bool,
    task: Option<Waker>,
}

/// The clients' end.
pub(super) struct Caller<Request, Reply>(Arc<Mutex<State<Request, Reply>>>);

/// The task's end.
pub(super) struct Queue<Request, Reply>(Arc<Mutex<State<Request, Reply>>>);

/// A submitted call, which is cancelled if this is dropped before its outcome.
pub(super) struct Pending<'a, Request, Reply> {
    caller: &'a Caller<Request, Reply>,
    /// `None` once there is nothing to cancel.
    id: Option<CallId>,
    outcome: oneshot::Receiver<Result<Reply, Cause>>,
}

pub(super) fn new<Request, Reply>() -> (Caller<Request, Reply>, Queue<Request, Reply>) {
    let state = Arc::new(Mutex::new(State {
        queued: VecDeque::new(),
        cancelled: Vec::new(),
        last_id: 0,
        status: Status::Unconnected(None),
        has_callers: true,
        task: None,
    }));
    (Caller(Arc::clone(&state)), Queue(state))
}

impl<Request, Reply> Caller<Request, Reply> {
    pub(super) fn submit(
        &self,
        request: Request,
        deadline: Instant,
    ) -> Result<Pending<'_, Request, Reply>, Cause> {
        let (reply_to, outcome) = oneshot::channel();
        self.update(|state| {
            if let Status::Closed(reason) = &state.status {
                return Err(Cause::Closed(Arc::clone(reason)));
            }
            state.last_id += 1;
            state.queued.push_back(Queued { id: state.last_id, request, deadline, reply_to });
            Ok(state.last_id)
        })
        .map(|id| Pending { caller: self, id: Some(id), outcome })
    }

    /// Gives the request and the status, if it had not been taken.
    fn cancel(&self, id: CallId) -> Option<(Queued<Request, Reply>, Status)> {
        self.update(|state| match state.queued.binary_search_by_key(&id, |call| call.id) {
            Ok(index) => Some((state.queued.remove(index)?, state.status.clone())),
            Err(_) => {
                state.cancelled.push(id);
                None
            }
        })
    }

    /// Wakes the task too.
    fn update<T>(&self, change: impl FnOnce(&mut State<Request, Reply>) -> T) -> T {
        let mut state = lock(&self.0);
        let (result, task) = (change(&mut state), state.task.take());
        drop(state);
        if let Some(task) = task {
            task.wake();
        }
        result
    }
}

impl<Request, Reply> Drop for Caller<Request, Reply> {
    fn drop(&mut self) {
        self.update(|state| state.has_callers = false);
    }
}

impl<Request, Reply> Pending<'_, Request, Reply> {
    /// Cancels the call at its deadline, unless its outcome has just come.
    pub(super) fn give_up(mut self, waited: Duration) -> Result<Reply, Cause> {
        match self.id.take().and_then(|id| self.caller.cancel(id)) {
            Some((_, Status::Unconnected(reason))) => Err(Cause::Unconnected(waited, reason)),
            Some(_) => Err(Cause::Crowded(waited)),
            None => self.outcome.try_recv().unwrap_or(Err(Cause::NoReply(waited))),
        }
    }
}

impl<Request, Reply> Future for Pending<'_, Request, Reply> {
    type Output = Result<Reply, Cause>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.outcome.poll_unpin(cx).map(|outcome| {
            self.id = None;
            outcome.unwrap_or_else(|_| Err(Cause::Lost(task_has_ended())))
        })
    }
}

impl<Request, Reply> Drop for Pending<'_, Request, Reply> {
    fn drop(&mut self) {
        self.id.inspect(|&id| drop(self.caller.cancel(id)));
    }
}

impl<Request, Reply> Queue<Request, Reply> {
    /// Has the task woken at the next change. Gives the cancelled calls, or `None` if every client
    /// has been dropped.
    pub(super) fn watch(&self, cx: &Context<'_>) -> Option<Vec<CallId>> {
        let mut state = lock(&self.0);
        state.task = Some(cx.waker().clone());
        state.has_callers.then(|| mem::take(&mut state.cancelled))
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.0).queued.is_empty()
    }

    pub(super) fn take(&self) -> Option<Queued<Request, Reply>> {
        lock(&self.0).queued.pop_front()
    }

    pub(super) fn set_status(&self, status: Status) {
        lock(&self.0).status = status;
    }

    pub(super) fn fail_all(&self, cause: &Cause) {
        let queued = mem::take(&mut lock(&self.0).queued);
        queued.into_iter().for_each(|call| _ = call.reply_to.send(Err(cause.clone())));
    }

    /// Fails the queued calls and all later ones, for the first reason that is given.
    pub(super) fn close(&self, reason: Arc<io::Error>) {
        let mut state = lock(&self.0);
        if !matches!(state.status, Status::Closed(_)) {
            state.status = Status::Closed(Arc::clone(&reason));
            drop(state);
            self.fail_all(&Cause::Closed(reason));
        }
    }
}

impl<Request, Reply> Drop for Queue<Request, Reply> {
    fn drop(&mut self) {
        self.close(task_has_ended());
    }
}

fn task_has_ended() -> Arc<io::Error> {
    io::Error::other("the client's task has panicked, or its runtime has shut down").into()
}
