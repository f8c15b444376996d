//! Discovery and locks.

use musterpoint::rendezvous::{self, WaitLimit};
use musterpoint_util::timeout;
use pyo3::prelude::*;

use crate::arguments::{Seconds, invalid, is_etcd, security};
use crate::call::Call;
use crate::error::of_group;
use crate::exclusive::Exclusive;
use crate::process::{Local, connector, shared};
use crate::shareable::Shareable;

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Registry(Local<rendezvous::Registry>);

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Registration(Exclusive<rendezvous::Registration>);

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Watch(Shareable<rendezvous::Watch>);

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Lock {
    #[pyo3(get)]
    fence: u64,
    lock: Shareable<rendezvous::Lock>,
}

/// A name at one moment.
#[pyclass(frozen, eq, module = "musterpoint")]
#[derive(PartialEq)]
pub(crate) struct View(rendezvous::View);

/// A registration, or the holder of a lock.
#[pyclass(frozen, eq, module = "musterpoint")]
#[derive(PartialEq)]
pub(crate) struct Entry(rendezvous::Entry);

#[pymethods]
impl Registry {
    #[new]
    fn new(store: &str, silence: Seconds, timeout: Seconds) -> PyResult<Self> {
        let builder = rendezvous::Registry::builder().silence_timeout(silence.0).timeout(timeout.0);
        let builder = if is_etcd(store) {
            builder
        } else {
            builder.connector(connector()?).security(security()?)
        };
        let _context = shared()?.runtime.enter();
        Ok(Self(Local::new(builder.open(store).map_err(invalid)?)))
    }

    fn register(&self, name: String, value: String) -> PyResult<Call> {
        let registry = self.0.get()?.clone();
        Ok(Call::new(async move {
            let registration = registry.register(&name, value).await.map_err(of_group)?;
            Ok(Registration(Exclusive::new(registration)))
        }))
    }

    fn watch(&self, name: &str) -> PyResult<Watch> {
        Ok(Watch(Shareable::new(self.0.get()?.watch(name).map_err(of_group)?)))
    }

    fn lock(&self, name: String, value: String, timeout: Option<Seconds>) -> PyResult<Call> {
        let limit = timeout.map_or(WaitLimit::Unlimited, |time| WaitLimit::Within(time.0));
        let registry = self.0.get()?.clone();
        Ok(Call::new(async move {
            registry.acquire(&name, value, limit).await.map(Lock::new).map_err(of_group)
        }))
    }

    fn try_lock(&self, name: String) -> PyResult<Call> {
        let registry = self.0.get()?.clone();
        Ok(Call::new(async move {
            Ok(registry.try_lock(&name).await.map_err(of_group)?.map(Lock::new))
        }))
    }
}

#[pymethods]
impl Registration {
    fn withdraw(&self) -> PyResult<Call> {
        self.0.end(async |registration| {
            registration.withdraw().await;
            Ok(())
        })
    }
}

#[pymethods]
impl Watch {
    /// The newest view once it is not `last`. The caller keeps that, so that a result which is lost
    /// to a cancellation comes again. Gives whether the watch is open too.
    fn after(&self, last: Option<&View>, limit: Seconds) -> PyResult<Call> {
        let last = last.map(|view| view.0.clone());
        self.0.call(
            || (false, None),
            async move |watch| {
                let mut watch = watch.clone();
                let changed = async {
                    loop {
                        match watch.next().await.map_err(of_group)? {
                            view if Some(&view) == last.as_ref() => {}
                            view => return PyResult::Ok(View(view)),
                        }
                    }
                };
                Ok((true, timeout(limit.0, changed).await.ok().transpose()?))
            },
        )
    }

    fn close(&self) -> PyResult<Call> {
        self.0.end(async |_| Ok(()))
    }
}

impl Lock {
    fn new(lock: rendezvous::Lock) -> Self {
        Self { fence: lock.fence(), lock: Shareable::new(lock) }
    }
}

#[pymethods]
impl Lock {
    fn is_held(&self) -> bool {
        self.lock.look(rendezvous::Lock::is_held).unwrap_or(false)
    }

    fn lost(&self, limit: Seconds) -> PyResult<Call> {
        self.lock.call(
            || Some("the lock has been released".to_owned()),
            async move |lock| {
                Ok(timeout(limit.0, lock.lost()).await.ok().map(|error| error.to_string()))
            },
        )
    }

    fn release(&self) -> PyResult<Call> {
        self.lock.end(async |lock| lock.release().await.map_err(of_group))
    }
}

#[pymethods]
impl View {
    /// The registrations, in the order of their values.
    #[getter]
    fn entries(&self) -> Vec<Entry> {
        self.0.entries().iter().cloned().map(Entry).collect()
    }

    /// Who holds the lock, or `None`.
    #[getter]
    fn holder(&self) -> Option<Entry> {
        self.0.holder().cloned().map(Entry)
    }

    /// The holder's value if it was elected with one, or `None`.
    #[getter]
    fn leader(&self) -> Option<&str> {
        self.0.leader()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (entries, holder) =
            (self.entries().into_pyobject(py)?, self.holder().into_pyobject(py)?);
        Ok(format!("View(entries={}, holder={})", entries.repr()?, holder.repr()?))
    }
}

#[pymethods]
impl Entry {
    /// What it has given.
    #[getter]
    fn value(&self) -> &str {
        self.0.value()
    }

    /// The name of its host.
    #[getter]
    fn host(&self) -> &str {
        self.0.host()
    }

    /// The id of its process.
    #[getter]
    fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// The fence of a lock's holder, or `None`.
    #[getter]
    fn fence(&self) -> Option<u64> {
        self.0.fence()
    }

    fn __repr__(&self) -> String {
        let fence = self.fence().map_or(String::new(), |fence| format!(", fence={fence}"));
        format!(
            "Entry(value={:?}, host={:?}, pid={}{fence})",
            self.value(),
            self.host(),
            self.pid()
        )
    }
}
