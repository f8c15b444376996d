//! Discovery and locks, on our store or on etcd.

mod builder;
mod claim;
mod endpoints;
#[cfg(feature = "etcd")]
mod etcd;
mod failure;
mod lock;
mod store;
mod watch;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_connector::ToEndpoint;
use musterpoint_proto::registry::message::ClaimKind;

pub use self::builder::RegistryBuilder;
use self::claim::{Backend, Handle, Stage};
pub use self::endpoints::NamedEndpoints;
pub(crate) use self::failure::Failure;
pub use self::lock::{Lock, WaitLimit};
pub use self::watch::{Entry, View, Watch};
use crate::Error;

/// Where services find each other by name, and take turns. Clones share its connections.
///
/// A name has any number of [registrations](Self::register), and one [lock](Self::lock). Both end
/// with the process that has them, and outlive a restart of the store.
///
/// ```
/// use musterpoint_rendezvous::Registry;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let server = musterpoint_store::Server::bind("127.0.0.1:0").await?;
/// # let store = server.local_addr();
/// let registry = Registry::open(store)?;
/// let _entry = registry.register("db", "node-3:7000").await?;
/// let _lock = registry.elect("db", "node-3:7000").await?;
///
/// let view = registry.watch("db")?.next().await?;
/// assert_eq!(view.entries()[0].value(), "node-3:7000");
/// assert_eq!(view.leader(), Some("node-3:7000"));
/// # Ok(())
/// # }
/// ```
///
/// Heartbeats are sent by a task, so a runtime that is blocked counts as frozen.
#[derive(Clone)]
pub struct Registry(Arc<Backend>);

/// An entry under a name. Dropping this removes it.
///
/// If the store has given this process up, the entry returns as soon as the two are in touch again.
#[derive(Debug)]
#[must_use = "dropping a registration removes its entry"]
pub struct Registration(Handle);

impl Registry {
    /// Uses `store` with the defaults. See [`RegistryBuilder::open`].
    ///
    /// # Errors
    ///
    /// As for [`RegistryBuilder::open`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn open(store: impl ToEndpoint) -> Result<Self, Error> {
        Self::builder().open(store)
    }

    /// Settings for a registry.
    pub fn builder() -> RegistryBuilder {
        RegistryBuilder::default()
    }

    /// Lists `value` under `name`, beside any others, and returns once the store has it.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the name is empty or over 1 KiB, or the
    /// value is over 4 KiB. [`Store`](crate::ErrorKind::Store) if the store turns this client away or
    /// is at a limit, and [`TimedOut`](crate::ErrorKind::TimedOut) after the
    /// [timeout](RegistryBuilder::timeout).
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: an entry that has been made is removed again.
    pub fn register(
        &self,
        name: &str,
        value: impl ToString,
    ) -> impl Future<Output = Result<Registration, Error>> + Send {
        let kind = ClaimKind::Entry(value.to_string());
        async move {
            let handle = self.0.claim(name, kind)?;
            let is_listed = |stage: &Stage| matches!(stage, Stage::Listed).then_some(());
            handle.answer(is_listed).await?;
            Ok(Registration(handle))
        }
    }

    /// Follows the entries of `name`, and the holder of its lock.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the name is empty or over 1 KiB.
    pub fn watch(&self, name: &str) -> Result<Watch, Error> {
        self.0.claim(name, ClaimKind::Watch).map(Watch::new)
    }

    /// The values of the entries of `name`, as a list of endpoints that a connector follows.
    ///
    /// # Errors
    ///
    /// As for [`watch`](Self::watch).
    pub fn endpoints(&self, name: &str) -> Result<NamedEndpoints, Error> {
        self.0.claim(name, ClaimKind::Watch).map(NamedEndpoints::of_entries)
    }

    /// The value of whoever is [elected](Self::elect) for `name`, as an endpoint that a connector follows.
    ///
    /// # Errors
    ///
    /// As for [`watch`](Self::watch).
    pub fn leader(&self, name: &str) -> Result<NamedEndpoints, Error> {
        self.0.claim(name, ClaimKind::Watch).map(NamedEndpoints::of_leader)
    }

    /// Waits for the lock of `name`, behind those who asked earlier, for as long as that takes.
    ///
    /// It is not reentrant: a second call from this process waits like any other.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register). It times out only if this registry has never reached its store.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe, but it gives up its place in the queue.
    pub async fn lock(&self, name: &str) -> Result<Lock, Error> {
        self.acquire(name, String::new(), WaitLimit::Unlimited).await
    }

    /// Like [`lock`](Self::lock), for `timeout`. A store that has fallen silent adds up to 1 s to that.
    ///
    /// # Errors
    ///
    /// As for [`lock`](Self::lock), and [`TimedOut`](crate::ErrorKind::TimedOut), which names the holder.
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub async fn lock_within(&self, name: &str, timeout: Duration) -> Result<Lock, Error> {
        self.acquire(name, String::new(), WaitLimit::Within(timeout)).await
    }

    /// Like [`lock`](Self::lock), but gives `None` if another holds it or waits for it.
    ///
    /// A store that has [just started](crate::ServerBuilder::max_silence) cannot say so yet, and is
    /// waited for.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register).
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn try_lock(&self, name: &str) -> Result<Option<Lock>, Error> {
        match self.acquire(name, String::new(), WaitLimit::Try).await {
            Err(error) if error.is_lock_taken() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Like [`lock`](Self::lock), and while this process holds it, watchers see `value` as the leader.
    ///
    /// # Errors
    ///
    /// As for [`lock`](Self::lock).
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn elect(
        &self,
        name: &str,
        value: impl ToString,
    ) -> impl Future<Output = Result<Lock, Error>> + Send {
        self.acquire(name, value.to_string(), WaitLimit::Unlimited)
    }

    /// Like [`elect`](Self::elect), for `timeout`.
    ///
    /// # Errors
    ///
    /// As for [`lock_within`](Self::lock_within).
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn elect_within(
        &self,
        name: &str,
        value: impl ToString,
        timeout: Duration,
    ) -> impl Future<Output = Result<Lock, Error>> + Send {
        self.acquire(name, value.to_string(), WaitLimit::Within(timeout))
    }

    /// Waits up to 2 s until the store has let go of all that has been dropped or cancelled.
    ///
    /// Call it before the process exits. etcd cannot see an exit, and would keep an entry, a lock or a
    /// place in a queue for the silence time.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn flush(&self) {
        self.0.flush().await;
    }

    #[doc(hidden)]
    pub async fn acquire(
        &self,
        name: &str,
        value: String,
        limit: WaitLimit,
    ) -> Result<Lock, Error> {
        Lock::acquire(&self.0, name, value, limit).await
    }
}

impl Registration {
    /// Removes the entry, and waits up to 2 s for the store to say so.
    ///
    /// Dropping it does the same [in the background](Registry::flush).
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the removal goes on in the background.
    pub async fn withdraw(self) {
        self.0.release().await;
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("store", &self.0.store).finish_non_exhaustive()
    }
}
