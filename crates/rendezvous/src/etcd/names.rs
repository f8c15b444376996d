//! The keys of registrations and locks, and a copy of those under one name.
//!
//! Each claim is one key under a lease of its own. A lock belongs to the oldest key in its queue, and
//! that key's revision is the fence.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use etcdrs::{Client, LeaseId, Record, Revision};
use futures::TryStreamExt;
use musterpoint_proto::registry::Change;
use musterpoint_proto::registry::message::{Entry, EntryId, Obstacle};
use musterpoint_proto::status::Name;
use musterpoint_proto::wire::Process;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Failure;

const ENTRIES: &str = "entries";
const QUEUE: &str = "lock";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');
/// Few enough of the longest keys and values to fit one answer.
const PAGE_LEN: usize = 256;

/// The start of the keys of one name.
#[derive(Debug, Clone)]
pub(crate) struct NameKeys(pub(crate) String);

/// What etcd has said of the keys under a prefix.
#[derive(Debug)]
pub(crate) enum Update {
    All(Vec<Entry>),
    Put(Entry),
    Delete(EntryId),
}

/// The claims on one name. Each in the queue has its revision for a fence.
#[derive(Debug, Default)]
pub(crate) struct Claims {
    all: BTreeMap<EntryId, Arc<Entry>>,
    queue: BTreeSet<(u64, EntryId)>,
}

impl NameKeys {
    pub(super) fn new(prefix: &str, name: &str) -> Self {
        Self(format!("{}{}/", names_under(prefix), utf8_percent_encode(name, ESCAPED)))
    }

    pub(crate) fn queue(&self) -> String {
        format!("{}{QUEUE}/", self.0)
    }

    pub(crate) fn key(&self, is_lock: bool, lease: LeaseId, process: &Process) -> String {
        let (kind, host) =
            (if is_lock { QUEUE } else { ENTRIES }, utf8_percent_encode(&process.host, ESCAPED));
        format!("{}{kind}/{:x}/{host}/{}", self.0, lease.get(), process.pid)
    }
}

impl Claims {
    /// Gives what a watcher is to be shown of it.
    pub(crate) fn apply(&mut self, update: Update) -> Vec<Change> {
        let (before, mut changes) = (self.holder().cloned(), Vec::new());
        match update {
            Update::All(entries) => {
                let ids = BTreeSet::from_iter(entries.iter().map(|entry| entry.id));
                let gone = Vec::from_iter(self.all.keys().copied().filter(|id| !ids.contains(id)));
                changes.extend(gone.into_iter().filter_map(|id| self.delete(id)));
                changes.extend(entries.into_iter().filter_map(|entry| self.put(entry)));
            }
            Update::Put(entry) => changes.extend(self.put(entry)),
            Update::Delete(id) => changes.extend(self.delete(id)),
        }
        if self.holder() != before.as_ref() {
            changes.extend(before.map(|holder| Change::Remove(holder.id)));
            changes.extend(self.holder().cloned().map(Change::Put));
        }
        changes
    }

    /// The fence of the claim under `lease`, or what is in its way. `None` if it is gone.
    pub(crate) fn standing(&self, lease: LeaseId) -> Option<Result<u64, Obstacle>> {
        let (own, holder) = (self.all.get(&id_of(lease.get()))?, self.holder()?);
        if own.id == holder.id {
            return own.fence.map(Ok);
        }
        let holder = Some(holder.process.clone());
        Some(Err(Obstacle { holder, waiters: self.queue.len().saturating_sub(2), recovery: None }))
    }

    fn holder(&self) -> Option<&Arc<Entry>> {
        self.queue.first().map(|(_, id)| &self.all[id])
    }

    fn put(&mut self, entry: Entry) -> Option<Change> {
        if self.all.get(&entry.id).is_some_and(|known| **known == entry) {
            return None;
        }
        let (removal, entry) = (self.delete(entry.id), Arc::new(entry));
        self.all.insert(entry.id, Arc::clone(&entry));
        self.queue.extend(entry.fence.map(|revision| (revision, entry.id)));
        if entry.fence.is_none() { Some(Change::Put(entry)) } else { removal }
    }

    fn delete(&mut self, id: EntryId) -> Option<Change> {
        match self.all.remove(&id)?.fence {
            None => Some(Change::Remove(id)),
            Some(revision) => {
                self.queue.remove(&(revision, id));
                None
            }
        }
    }

    fn describe(&self, name: &str) -> Name {
        fn claimant(entry: &Arc<Entry>) -> (&str, &Process) {
            (&entry.value, &entry.process)
        }
        let entries = self.all.values().filter(|entry| entry.fence.is_none()).map(claimant);
        let holder = self.holder().and_then(|own| Some((&*own.value, &own.process, own.fence?)));
        let waiters = self.queue.iter().skip(1).map(|(_, id)| claimant(&self.all[id]));
        let counts = (self.all.len() - self.queue.len(), waiters.len());
        Name::new(name, (entries, counts.0), holder, (waiters, counts.1))
    }
}

/// The records under `prefix`, and the revision at which they were all so.
pub(crate) async fn list(
    client: &Client,
    prefix: &str,
) -> Result<(Vec<Record>, Revision), Failure> {
    let listing = client.list_prefix(prefix).limit(PAGE_LEN).await?;
    let revision = listing.revision();
    Ok((listing.into_stream().try_collect().await?, revision))
}

/// Every name that has a registration or a lock.
pub(super) async fn describe_all(client: Client, prefix: &str) -> Result<Vec<Name>, Failure> {
    let mut names = BTreeMap::<String, Claims>::new();
    for record in list(&client, &names_under(prefix)).await?.0 {
        if let Some(((name, ..), entry)) = parse_key(record.key()).zip(entry_of(&record)) {
            names.entry(name).or_default().put(entry);
        }
    }
    Ok(names.iter().map(|(name, claims)| claims.describe(name)).collect())
}

/// `None` for a key that is not ours.
pub(crate) fn entry_of(record: &Record) -> Option<Entry> {
    let (_, is_lock, id, process) = parse_key(record.key())?;
    let fence = is_lock.then(|| record.metadata().create_revision.get().unsigned_abs());
    let value = String::from_utf8_lossy(record.value()).into_owned();
    Some(Entry { id, value, process, silence: Duration::ZERO, fence })
}

pub(crate) fn id_in(key: &[u8]) -> Option<EntryId> {
    parse_key(key).map(|(_, _, id, _)| id)
}

fn parse_key(key: &[u8]) -> Option<(String, bool, EntryId, Process)> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let parts = Vec::from_iter(str::from_utf8(key).ok()?.rsplitn(6, '/'));
    let [pid, host, lease, kind @ (ENTRIES | QUEUE), name, _] = parts[..] else { return None };
    let id = id_of(i64::from_str_radix(lease, 16).ok()?);
    Some((
        decoded(name),
        kind == QUEUE,
        id,
        Process { host: decoded(host), pid: pid.parse().ok()? },
    ))
}

fn id_of(lease: i64) -> EntryId {
    EntryId { session: lease.cast_unsigned(), claim: 0 }
}

fn names_under(prefix: &str) -> String {
    format!("/{prefix}/names/")
}
