//! Turns the panic of a background task into an error for whoever depends on that task.

use std::any::Any;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;

/// Runs `task`, and gives a [`panic_error`] if it panics.
pub async fn catch_panic<T>(task: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut task = pin!(task);
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(cx)))
            .unwrap_or_else(|payload| Poll::Ready(Err(panic_error(&*payload))))
    })
    .await
}

/// An error that says that a task has panicked, with the panic's message.
pub fn panic_error(payload: &(dyn Any + Send)) -> io::Error {
    let formatted = payload.downcast_ref().map(String::as_str);
    io::Error::other(match formatted.or_else(|| payload.downcast_ref().copied()) {
        Some(message) => format!("its task panicked: {message}"),
        None => "its task panicked".to_owned(),
    })
}
