//! A group, a job or a registration, which takes one call at a time.

use std::panic::resume_unwind;
use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard, SetOnce};
use tokio::task::JoinSet;

use crate::call::Call;
use crate::error::misuse;
use crate::process::{Local, shared};

pub(crate) struct Exclusive<V> {
    value: Local<Arc<Mutex<Option<V>>>>,
    is_ending: Arc<SetOnce<()>>,
}

impl<V: Send + 'static> Exclusive<V> {
    pub(crate) fn new(value: V) -> Self {
        Self { value: Local::new(Arc::new(Mutex::new(Some(value)))), is_ending: Arc::default() }
    }

    /// Gives `if_ended` once [`end`](Self::end) has been called, even in the middle of `work`.
    pub(crate) fn call<T, F>(
        &self,
        if_ended: fn() -> PyResult<T>,
        work: impl FnOnce(OwnedMappedMutexGuard<Option<V>, V>) -> F + Send + 'static,
    ) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = PyResult<T>> + Send,
    {
        let (value, is_ending) = (Arc::clone(self.value.get()?), Arc::clone(&self.is_ending));
        let working = async move {
            match OwnedMutexGuard::try_map(value.lock_owned().await, Option::as_mut) {
                Ok(value) => work(value).await,
                Err(_) => if_ended(),
            }
        };
        Ok(Call::new(unless_ended(is_ending, if_ended, working)))
    }

    /// Does nothing the second time.
    pub(crate) fn end<F>(&self, work: impl FnOnce(V) -> F + Send + 'static) -> PyResult<Call>
    where
        F: Future<Output = PyResult<()>> + Send,
    {
        let (value, is_ending) = (Arc::clone(self.value.get()?), Arc::clone(&self.is_ending));
        begun_at_once(async move {
            _ = is_ending.set(());
            let Some(value) = value.lock().await.take() else { return Ok(()) };
            work(value).await
        })
    }
}

/// A call that goes on if it is cancelled, since an ending that never began would keep a lock or a rank.
pub(crate) fn begun_at_once(
    work: impl Future<Output = PyResult<()>> + Send + 'static,
) -> PyResult<Call> {
    let task = shared()?.runtime.spawn(work);
    Ok(Call::new(async { task.await.unwrap_or_else(|error| resume_unwind(error.into_panic())) }))
}

/// Runs `work` in a task, so that it lets go even when a signal's handler ends it from the same thread.
pub(crate) async fn unless_ended<T: Send + 'static>(
    is_ending: Arc<SetOnce<()>>,
    if_ended: impl FnOnce() -> T + Send + 'static,
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let interruptible = async move {
        tokio::select! {
            biased;
            _ = is_ending.wait() => if_ended(),
            result = work => result,
        }
    };
    JoinSet::from_iter([interruptible]).join_all().await.remove(0)
}

pub(crate) fn has_left<T>() -> PyResult<T> {
    Err(misuse("this member has left the group"))
}
