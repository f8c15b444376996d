//! A store's status in words, at a length that does not grow with the job.

pub mod jobs;

use std::collections::BTreeMap;
use std::fmt::Display;

use bytesize::ByteSize;
use musterpoint_proto::status::{Claimant, Group, Name, Status, Totals, Wait};

use crate::text::{count, first_few, printable, time};

const LINES_SHOWN: usize = 20;

/// The store's address and uptime, its counts, and a third line if it is turning clients away.
pub fn totals(store: impl Display, totals: &Totals) -> String {
    let [memory, limit] =
        [totals.memory_bytes, totals.max_memory_bytes].map(|n| ByteSize(n as u64));
    let shortage = file_shortage(totals).map_or(String::new(), |line| format!("\n{line}"));
    format!(
        "store {store}, up {}\n{} ({} waiting for keys), {}, {}, {}, {memory} of {limit}{shortage}",
        time(totals.uptime_seconds as f64),
        count(totals.clients, "client"),
        totals.waiting_clients,
        count(totals.groups, "group"),
        count(totals.keys, "key"),
        count(totals.queues, "queue"),
    )
}

/// Says so if the store has run out of descriptors.
pub fn file_shortage(totals: &Totals) -> Option<String> {
    totals.open_file_limit_reached.map(turning_away)
}

/// Says so if jobs, groups or names are missing from `status`.
pub fn cut_short(status: &Status) -> Option<&'static str> {
    status.is_cut_short.then_some("the store had no room to list all its jobs, groups and names")
}

pub(crate) fn turning_away(limit: u64) -> String {
    format!("turning clients away at its limit of {limit} open files; `ulimit -n` raises it")
}

/// A line for each group, and one for each set of keys that clients wait for, the oldest first.
/// `name` says who the clients of one line are.
pub fn waiting(status: &Status, name: impl Fn(&[&Wait]) -> String) -> String {
    let mut groups: Vec<_> = status.groups.iter().collect();
    groups.sort_by(|a, b| {
        b.waiting_in.is_some().cmp(&a.waiting_in.is_some()).then(b.seconds.total_cmp(&a.seconds))
    });
    lines(&groups, "groups", |each| group(each)) + &waiting_for_keys(status, name)
}

/// Those of the same lines that are about keys.
pub fn waiting_for_keys(status: &Status, name: impl Fn(&[&Wait]) -> String) -> String {
    let mut by_keys = BTreeMap::<_, Vec<&Wait>>::new();
    for wait in &status.waits {
        by_keys.entry((&wait.keys, wait.absent, wait.barrier.is_some())).or_default().push(wait);
    }
    let longest = |waits: &[&Wait]| waits.iter().map(|wait| wait.seconds).fold(0.0, f64::max);
    let mut by_keys: Vec<_> = by_keys.into_values().collect();
    by_keys.sort_by(|a, b| longest(b).total_cmp(&longest(a)));

    let describe = |waits: &Vec<&Wait>| {
        format!("{} for {}: {}", awaited(waits[0]), time(longest(waits)), name(waits))
    };
    let unlisted = match status.unlisted_waits {
        0 => String::new(),
        more => format!("… and {} that the store had no room to list\n", count(more, "more wait")),
    };
    lines(&by_keys, "sets of keys", describe) + &unlisted
}

/// A few lines for each name: who is registered, who holds its lock, and who waits.
pub fn names(names: &[Name]) -> String {
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| name.waiter_count == 0);
    let describe = |name: &&Name| {
        let lists = [
            ("registered", &name.entries[..], name.entry_count),
            ("holder", name.holder.as_slice(), name.holder.iter().len()),
            ("waiting", &name.waiters[..], name.waiter_count),
        ];
        let lists =
            lists.into_iter().filter(|&(.., total)| total > 0).map(|(role, list, total)| {
                format!("\n  {role}: {}", first_few(list.iter().map(claimant), total))
            });
        let heading = format!("name \"{}\": {}", printable(&name.name), name_state(name));
        heading + &lists.collect::<String>()
    };
    let shown = names.iter().take(LINES_SHOWN).map(describe);
    let more = (names.len() > LINES_SHOWN)
        .then(|| format!("… and {} more names", names.len() - LINES_SHOWN));
    shown.chain(more).map(|lines| lines + "\n").collect()
}

/// As in `3 registered, locked with fence 7, 2 waiting, 5 watching`.
pub fn name_state(name: &Name) -> String {
    let counted = |number: usize, what: &str| (number > 0).then(|| format!("{number} {what}"));
    let recovery = |seconds| {
        format!(
            "kept for an earlier holder for {seconds:.1}s more, since the store has just started"
        )
    };
    let parts = [
        Some(format!("{} registered", name.entry_count)),
        name.fence.map(|fence| format!("locked with fence {fence}")),
        counted(name.waiter_count, "waiting"),
        name.recovery_seconds.map(recovery),
        counted(name.watcher_count, "watching"),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn claimant(Claimant { value, host, pid, .. }: &Claimant) -> String {
    printable(format!("{value} (host {host}, pid {pid})").trim_start())
}

/// Counts the waiting clients, and names the first few by address and process id.
pub fn by_address(waits: &[&Wait]) -> String {
    let names = waits.iter().map(|wait| match wait.pid {
        Some(pid) => format!("{} (pid {pid})", wait.client),
        None => wait.client.to_string(),
    });
    format!("{}, {}", count(waits.len(), "client"), first_few(names, waits.len()))
}

fn lines<T>(items: &[T], what: &str, line: impl Fn(&T) -> String) -> String {
    // The status comes from another process, which cannot be trusted to have escaped its text.
    let shown = items.iter().take(LINES_SHOWN).map(|item| printable(&line(item)) + "\n");
    let shown: String = shown.collect();
    match items.len().saturating_sub(LINES_SHOWN) {
        0 => shown,
        more => format!("{shown}… and {more} more {what}\n"),
    }
}

fn group(group: &Group) -> String {
    let Group { name, size, present, missing, left, .. } = group;
    let state = match &group.waiting_in {
        Some(step) => format!("in {step} for {}: missing {missing} of {size}", time(group.seconds)),
        None => format!("running with {size}"),
    };
    let left = if left.is_empty() { String::new() } else { format!("; came and left: {left}") };
    format!("group \"{name}\" {state}; present {present}{left}")
}

fn awaited(wait: &Wait) -> String {
    let keys = first_few(wait.keys.iter().map(|key| format!("\"{key}\"")), wait.absent);
    match wait.barrier {
        Some(barrier) => format!("barrier {keys} at {} of {}", barrier.arrived, barrier.size),
        None if wait.absent == 1 => format!("key {keys} awaited"),
        None => format!("keys {keys} awaited"),
    }
}
