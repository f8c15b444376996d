use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use musterpoint_proto::registry::message::{self, EntryId};

use super::claim::{Handle, State};
use crate::Error;

/// Follows one name. It goes on across restarts of the store, and keeps its last view meanwhile.
///
/// ```no_run
/// # async fn run(registry: musterpoint_rendezvous::Registry) -> std::io::Result<()> {
/// let mut replicas = registry.watch("db")?;
/// loop {
///     let view = replicas.next().await?;
///     println!("{} replicas, led by {:?}", view.entries().len(), view.leader());
/// }
/// # }
/// ```
///
/// A clone shares its traffic, and goes on from the same view.
#[derive(Debug, Clone)]
pub struct Watch {
    handle: Arc<Handle>,
    given: Option<View>,
    /// The version of the set that has last been looked at.
    seen: u64,
}

/// A name at one moment. It is cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    entries: Arc<[Entry]>,
    holder: Option<Entry>,
}

/// A registration, or the holder of a lock.
#[derive(Clone)]
pub struct Entry(Arc<message::Entry>);

impl Watch {
    pub(super) fn new(handle: Handle) -> Self {
        Self { handle: handle.into(), given: None, seen: 0 }
    }

    /// The first call gives the name as it is, and each later one waits until that has changed.
    ///
    /// A caller that is slow skips to the newest view.
    ///
    /// # Errors
    ///
    /// Before the first view, as for [`Registry::lock`](super::Registry::lock). After it, only if the
    /// runtime shuts down.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: no change is missed.
    pub async fn next(&mut self) -> Result<View, Error> {
        loop {
            let newer = |state: &State| {
                let set = state.set.as_ref().filter(|_| state.version != self.seen)?;
                Some((View::of(set), state.version))
            };
            let (view, version) = self.handle.until(newer).await?;
            self.seen = version;
            // Changes that a slow caller has skipped may have cancelled each other out.
            if self.given.as_ref() != Some(&view) {
                return Ok(self.given.insert(view).clone());
            }
        }
    }

    /// The newest view, unless the first has yet to come.
    pub fn current(&self) -> Option<View> {
        self.handle.state.borrow().set.as_ref().map(View::of)
    }
}

impl View {
    fn of(set: &BTreeMap<EntryId, Arc<message::Entry>>) -> Self {
        let (mut holders, mut entries): (Vec<_>, Vec<_>) =
            set.values().cloned().map(Entry).partition(|entry| entry.fence().is_some());
        entries.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
        Self { entries: entries.into(), holder: holders.pop() }
    }

    /// The registrations, in the order of their values.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Who holds the lock.
    pub fn holder(&self) -> Option<&Entry> {
        self.holder.as_ref()
    }

    /// The holder's value, if that was [elected](super::Registry::elect) with one.
    pub fn leader(&self) -> Option<&str> {
        self.holder().map(Entry::value).filter(|value| !value.is_empty())
    }
}

impl Entry {
    /// What it has given. This is a peer's own text, and so is the host's name.
    pub fn value(&self) -> &str {
        &self.0.value
    }

    /// The name of its host.
    pub fn host(&self) -> &str {
        &self.0.process.host
    }

    /// The id of its process.
    pub fn pid(&self) -> u32 {
        self.0.process.pid
    }

    /// The [fence](super::Lock::fence) of a lock's holder.
    pub fn fence(&self) -> Option<u64> {
        self.0.fence
    }

    fn key(&self) -> (&str, &str, u32, Option<u64>) {
        (self.value(), self.host(), self.pid(), self.fence())
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Entry {}

impl Hash for Entry {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("value", &self.value())
            .field("host", &self.host())
            .field("pid", &self.pid())
            .field("fence", &self.fence())
            .finish()
    }
}
