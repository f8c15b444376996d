//! A watch or a lock, which takes many calls at once until it is ended.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::{OwnedRwLockReadGuard, RwLock, SetOnce};

use crate::call::Call;
use crate::exclusive::{begun_at_once, unless_ended};
use crate::process::Local;

pub(crate) struct Shareable<V> {
    value: Local<Arc<RwLock<Option<V>>>>,
    is_ending: Arc<SetOnce<()>>,
}

impl<V: Send + Sync + 'static> Shareable<V> {
    pub(crate) fn new(value: V) -> Self {
        Self { value: Local::new(Arc::new(RwLock::new(Some(value)))), is_ending: Arc::default() }
    }

    /// Gives `None` once it is ending, and in a forked child.
    pub(crate) fn look<T>(&self, look: impl FnOnce(&V) -> T) -> Option<T> {
        self.value.get().ok()?.try_read().ok()?.as_ref().map(look)
    }

    /// Gives `if_ended` once [`end`](Self::end) has been called, even in the middle of `work`.
    pub(crate) fn call<T, F>(
        &self,
        if_ended: fn() -> T,
        work: impl FnOnce(OwnedRwLockReadGuard<Option<V>, V>) -> F + Send + 'static,
    ) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = PyResult<T>> + Send,
    {
        let (value, is_ending) = (Arc::clone(self.value.get()?), Arc::clone(&self.is_ending));
        let working = async move {
            match OwnedRwLockReadGuard::try_map(value.read_owned().await, Option::as_ref) {
                Ok(value) => work(value).await,
                Err(_) => Ok(if_ended()),
            }
        };
        Ok(Call::new(unless_ended(is_ending, move || Ok(if_ended()), working)))
    }

    /// Does nothing the second time.
    pub(crate) fn end<F>(&self, work: impl FnOnce(V) -> F + Send + 'static) -> PyResult<Call>
    where
        F: Future<Output = PyResult<()>> + Send,
    {
        let (value, is_ending) = (Arc::clone(self.value.get()?), Arc::clone(&self.is_ending));
        begun_at_once(async move {
            _ = is_ending.set(());
            let Some(value) = value.write().await.take() else { return Ok(()) };
            work(value).await
        })
    }
}
