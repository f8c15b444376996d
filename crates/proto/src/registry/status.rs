//! A name, as the status shows it.

use serde::{Deserialize, Serialize};

use crate::text::shown;
use crate::wire::Process;

/// How many entries and how many waiters of one name are listed.
const LISTED: usize = 32;
const VALUE_LEN_SHOWN: usize = 256;

/// A name that has registrations, watchers, or a lock that is held or awaited.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Name {
    /// The name, with control characters escaped.
    pub name: String,
    /// Its 32 oldest registrations.
    pub entries: Vec<Claimant>,
    /// How many it has in all.
    pub entry_count: usize,
    /// Who holds its lock.
    pub holder: Option<Claimant>,
    /// The holder's fence.
    pub fence: Option<u64>,
    /// The first 32 that wait for its lock, in their order.
    pub waiters: Vec<Claimant>,
    /// How many wait in all.
    pub waiter_count: usize,
    /// For how much longer a store that has just started leaves the lock to an earlier holder.
    pub recovery_seconds: Option<f64>,
    /// How many watch it. etcd does not say, and this is then 0.
    pub watcher_count: usize,
}

/// A process that has registered, holds a lock or waits for one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claimant {
    /// The value that it has given, cut to 256 bytes and with control characters escaped.
    pub value: String,
    /// Its host's name, escaped too.
    pub host: String,
    /// Its process id.
    pub pid: u32,
}

impl Name {
    /// Lists the first of `entries` and of `waiters`, which are each given with their number.
    #[doc(hidden)]
    pub fn new<'a>(
        name: &str,
        entries: (impl Iterator<Item = (&'a str, &'a Process)>, usize),
        holder: Option<(&str, &Process, u64)>,
        waiters: (impl Iterator<Item = (&'a str, &'a Process)>, usize),
    ) -> Self {
        Self {
            name: shown(name),
            entries: entries.0.take(LISTED).map(Claimant::new).collect(),
            entry_count: entries.1,
            holder: holder.map(|(value, process, _)| Claimant::new((value, process))),
            fence: holder.map(|(.., fence)| fence),
            waiters: waiters.0.take(LISTED).map(Claimant::new).collect(),
            waiter_count: waiters.1,
            ..Self::default()
        }
    }

    /// At least the length of its text, and of the JSON around each claimant.
    pub(crate) fn text_len(&self) -> usize {
        let claimants = self.entries.iter().chain(&self.holder).chain(&self.waiters);
        self.name.len() + claimants.map(|c| c.value.len() + c.host.len() + 24).sum::<usize>()
    }
}

impl Claimant {
    fn new((value, process): (&str, &Process)) -> Self {
        let (start, rest) = value.split_at(value.floor_char_boundary(VALUE_LEN_SHOWN));
        let value = shown(start) + if rest.is_empty() { "" } else { "…" };
        Self { value, host: shown(&process.host), pid: process.pid }
    }
}
