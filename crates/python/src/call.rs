//! An operation that has not begun, for either a thread or an event loop to wait for.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use musterpoint_util::{lock, timeout};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::error::misuse;
use crate::process::{Local, shared};

/// How often a thread that waits lets Python handle its signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// Time enough to withdraw a wait.
const CLEAN_UP_TIME: Duration = Duration::from_secs(1);

/// A result, which becomes Python's only on the thread that has asked for it.
type Output = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen, generic, module = "musterpoint._native")]
pub(crate) struct Call(Mutex<Local<State>>);

enum State {
    New(BoxFuture<'static, Output>, Option<Blocking>),
    Started(AbortHandle, oneshot::Receiver<Output>),
    Over,
}

/// For a call that the waiting thread drives itself, which saves two wake-ups.
pub(crate) struct Blocking {
    pub(crate) runtime: Arc<Local<Runtime>>,
    /// What must not be put off if the call is interrupted, since the process may be about to exit.
    pub(crate) undo: Option<BoxFuture<'static, ()>>,
}

impl Call {
    /// An operation on something whose tasks run in the background.
    pub(crate) fn new<T>(work: impl Future<Output = PyResult<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::on(None, work)
    }

    pub(crate) fn on<T>(
        blocking: Option<Blocking>,
        work: impl Future<Output = PyResult<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let work = work.map(|result| Box::new(|py: Python<'_>| result?.into_py_any(py)) as Output);
        Self(Mutex::new(Local::new(State::New(work.boxed(), blocking))))
    }

    fn replace(&self, state: State) -> State {
        lock(&self.0).get_mut().map_or(State::Over, |old| std::mem::replace(old, state))
    }
}

#[pymethods]
impl Call {
    /// Runs it on this thread, without the GIL. An exception from a signal's handler cancels it.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let State::New(mut work, blocking) = self.replace(State::Over) else {
            return Err(reused());
        };
        let (own, undo) = blocking.map(|blocking| (blocking.runtime, blocking.undo)).unzip();
        let runtime = match &own {
            Some(own) => own.get()?,
            None => &shared()?.runtime,
        };
        let interruption = loop {
            let step = || runtime.block_on(async { timeout(SIGNAL_INTERVAL, &mut work).await });
            let output = py.detach(step);
            // With a result too, which the caller would never see.
            match (py.check_signals(), output) {
                (Ok(()), Ok(output)) => return output(py),
                (Ok(()), Err(_)) => {}
                (Err(error), output) => {
                    let _context = runtime.enter();
                    drop((work, output));
                    break error;
                }
            }
        };
        if let Some(undo) = undo.flatten() {
            py.detach(|| runtime.block_on(undo));
        }
        if let Some(own) = own.clone() {
            clean_up(own);
        }
        Err(interruption)
    }

    /// Runs it in the background. [`next_completed`] then gives `token`, unless it is cancelled.
    fn start(&self, token: u64) -> PyResult<()> {
        let State::New(work, None) = self.replace(State::Over) else { return Err(reused()) };
        let (shared, (sender, receiver)) = (shared()?, oneshot::channel());
        let task = shared.runtime.spawn(async move {
            // After a panic too, the caller has to be woken.
            _ = AssertUnwindSafe(work).catch_unwind().await.map(|output| sender.send(output));
            _ = shared.completed.0.send(token);
        });
        self.replace(State::Started(task.abort_handle(), receiver));
        Ok(())
    }

    /// The result of one that has completed in the background.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let State::Started(_, mut receiver) = self.replace(State::Over) else {
            return Err(reused());
        };
        receiver.try_recv().map_err(|_| misuse("the call has panicked"))?(py)
    }

    fn cancel(&self) -> PyResult<()> {
        let _context = shared()?.runtime.enter();
        if let State::Started(task, _) = self.replace(State::Over) {
            task.abort();
        }
        Ok(())
    }
}

/// Waits for a call that was started, and gives its token.
#[pyfunction]
pub(crate) fn next_completed(py: Python<'_>) -> PyResult<u64> {
    let shared = shared()?;
    py.detach(|| lock(&shared.completed.1).recv()).map_err(|_| reused())
}

/// Nobody else may be about to run that runtime.
fn clean_up(runtime: Arc<Local<Runtime>>) {
    _ = std::thread::Builder::new().spawn(move || {
        runtime.get().map(|own| own.block_on(async { tokio::time::sleep(CLEAN_UP_TIME).await }))
    });
}

fn reused() -> PyErr {
    misuse("this call has been used, or belongs to another process")
}
