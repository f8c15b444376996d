//! Describes the store for the person on call, a budget at a time.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Instant;

use musterpoint_util::Printable;

use super::Store;
use crate::connection::Hold;
use crate::connection::outgoing::Outgoing;
use crate::kv::keyspace::Value;
use crate::kv::waits;
use crate::memory::budget::{Budget, PER_ENTRY, PER_KEY};
use crate::status::{Barrier, Job, Status, Totals, Wait, Workers};
use crate::text::seconds;
use crate::wire::ConnectionId;

const KEYS_SHOWN: usize = 8;
const KEY_LEN_SHOWN: usize = 256;
const WAITS_SHOWN: usize = 128 << 10;
/// The longest report. Each client may have one of the shortest, however many others are unread.
const MAX_REPORT_LEN: usize = 64 << 20;
const MIN_REPORT_LEN: usize = 64 << 10;
/// At least what an encoded wait or group takes, apart from its text and ranks.
const ITEM_LEN: usize = 160;
/// The work of escaping and then encoding one byte of a peer's text.
const PER_SHOWN_BYTE: usize = 10;

/// The connections that have asked for the status since the last scan began.
#[derive(Debug, Default)]
pub(super) struct SurveyQueue {
    number: u32,
    requesters: Vec<ConnectionId>,
}

/// A pass over the jobs, the groups, the names and the waits. They may change between its steps.
#[derive(Debug)]
pub struct StatusScan {
    number: u32,
    requesters: Vec<ConnectionId>,
    /// Where the jobs that are still to be described begin, unless there are none.
    next_job: Option<Bound<Arc<str>>>,
    next_group: usize,
    next_name: Option<Bound<Arc<str>>>,
    next_wait: usize,
    listed_waits: usize,
    /// How many more bytes the report may take.
    room: usize,
}

impl StatusScan {
    /// A scan that no connection waits for.
    pub fn local() -> Self {
        Self::new(SurveyQueue::default(), MAX_REPORT_LEN)
    }

    fn new(SurveyQueue { number, requesters }: SurveyQueue, room: usize) -> Self {
        Self {
            number,
            requesters,
            next_job: Some(Bound::Unbounded),
            next_group: 0,
            next_name: Some(Bound::Unbounded),
            next_wait: 0,
            listed_waits: 0,
            room,
        }
    }

    /// Takes room for an item with `text_len` bytes of text, each of which JSON may escape again.
    fn admit(&mut self, text_len: usize, budget: &mut Budget) -> bool {
        budget.spend((ITEM_LEN + text_len) * PER_SHOWN_BYTE);
        let left = self.room.checked_sub(ITEM_LEN + 2 * text_len);
        self.room = left.unwrap_or(0);
        left.is_some()
    }
}

impl Store {
    /// The counts for the whole store.
    pub fn totals(&self, now: Instant) -> Totals {
        let (rounds, claims) = (self.jobs.round_counts(), self.registry.counts());
        Totals {
            uptime_seconds: now.saturating_duration_since(self.started).as_secs(),
            clients: self.clients,
            waiting_clients: self.waiting_clients,
            groups: self.groups.len(),
            keys: self.keyspace.len(),
            queues: self.keyspace.queue_count(),
            memory_bytes: self.memory(),
            max_memory_bytes: self.config.max_memory,
            requests: self.requests,
            failed_connections: self.failed_connections,
            open_file_limit_reached: self.file_limit.map(|limit| limit.0),
            jobs: self.jobs.job_count(),
            job_nodes: self.jobs.node_count(),
            rounds: rounds.begun,
            failed_rounds: rounds.failed,
            registrations: claims.entries,
            watchers: claims.watchers,
            lock_holders: claims.holders,
            lock_waiters: claims.waiters,
        }
    }

    /// A status with the totals alone, for [`run_scan`](Self::run_scan) to fill.
    pub fn empty_status(&self, now: Instant) -> Status {
        Status {
            totals: self.totals(now),
            jobs: vec![],
            groups: vec![],
            names: vec![],
            waits: vec![],
            unlisted_waits: 0,
            is_cut_short: false,
        }
    }

    /// Whether a connection waits for a scan that has not begun.
    #[inline]
    pub fn wants_scan(&self) -> bool {
        !self.scans.requesters.is_empty()
    }

    /// Begins one scan for all connections that have asked for the status.
    pub fn begin_scan(&mut self) -> StatusScan {
        let next = SurveyQueue { number: self.scans.number.wrapping_add(1), requesters: vec![] };
        let room = self.room_for_shared_reply().clamp(MIN_REPORT_LEN, MAX_REPORT_LEN);
        StatusScan::new(std::mem::replace(&mut self.scans, next), room)
    }

    /// Adds further jobs, groups, names and waits to `status`, and gives whether the scan is complete.
    pub fn run_scan(
        &self,
        scan: &mut StatusScan,
        status: &mut Status,
        budget: &mut Budget,
        now: Instant,
    ) -> bool {
        while scan.room > 0 && scan.listed_waits < WAITS_SHOWN {
            if budget.is_spent() {
                return false;
            }
            budget.spend(PER_ENTRY);
            if let Some(after) = scan.next_job.take() {
                if let Some((name, job)) =
                    self.describe_job(after.as_ref().map(|name| &**name), now)
                {
                    scan.next_job = Some(Bound::Excluded(name));
                    status.jobs.extend(scan.admit(job.text_len(), budget).then_some(job));
                }
            } else if scan.next_group < self.groups.slots() {
                let group = self.groups.describe(scan.next_group, budget, now);
                scan.next_group += 1;
                status.groups.extend(group.filter(|group| {
                    let ranks = [&group.present, &group.missing, &group.left];
                    let ranges: usize = ranks.iter().map(|ranks| ranks.range_count()).sum();
                    scan.admit(group.name.len() + 9 * ranges, budget)
                }));
            } else if let Some(after) = scan.next_name.take() {
                if let Some((key, name)) =
                    self.registry.describe(after.as_ref().map(|key| &**key), now)
                {
                    scan.next_name = Some(Bound::Excluded(key));
                    status.names.extend(scan.admit(name.text_len(), budget).then_some(name));
                }
            } else if scan.next_wait < self.waits.slots() {
                let wait = self.waits.get(scan.next_wait);
                scan.next_wait += 1;
                if let Some(wait) = wait.and_then(|wait| self.describe_wait(wait, budget, now))
                    && scan.admit(wait.keys.iter().map(|key| key.len() + 2).sum(), budget)
                {
                    scan.listed_waits += 1;
                    status.waits.push(wait);
                }
            } else {
                return true;
            }
        }
        status.is_cut_short = scan.next_wait == 0;
        status.unlisted_waits = self.waits.pending().saturating_sub(scan.listed_waits);
        true
    }

    /// Sends the encoded status to the connections that `scan` was begun for.
    pub fn finish_scan(&mut self, scan: StatusScan, report: Vec<u8>) {
        let report = self.shared_replies.share(report);
        for id in scan.requesters {
            let hold = self.connections.get_mut(id).map(|connection| &mut connection.hold);
            if let Some(hold) = hold.filter(|hold| **hold == Some(Hold::StatusScan(scan.number))) {
                *hold = None;
                self.connections.send(id, Outgoing::Field(&[], report.clone()));
            }
        }
    }

    pub(super) fn request_scan(&mut self, id: ConnectionId) {
        self.connections[id].hold = Some(Hold::StatusScan(self.scans.number));
        self.scans.requesters.push(id);
    }

    /// The first job from `start` on that either the coordinator or the relay knows.
    fn describe_job(&self, start: Bound<&str>, now: Instant) -> Option<(Arc<str>, Job)> {
        let name = [self.jobs.next_name(start), self.relay.next_posted(start)]
            .into_iter()
            .flatten()
            .min()?;
        let posted = self.relay.posted(name);
        let coordinated = self.jobs.describe(name, now);
        let is_elsewhere = coordinated.is_some();
        let mut job = coordinated.or_else(|| Some(Job::of_workers(name, posted?)))?;
        let newest = job.rounds.last().map(|round| round.number);
        job.workers = posted
            .filter(|posted| newest.is_none_or(|n| n == posted.round))
            .map(|posted| Workers::new(posted, is_elsewhere));
        Some((Arc::clone(name), job))
    }

    fn describe_wait(&self, wait: &waits::Wait, budget: &mut Budget, now: Instant) -> Option<Wait> {
        // A wait that is still being drafted has no unseen keys yet.
        let connection = &self.connections[wait.waiter.filter(|_| wait.unseen > 0)?.connection];
        let keys = self.waits.keys_of(wait).inspect(|_| budget.spend(PER_ENTRY));
        let mut keys: Vec<_> = keys.flatten().take(KEYS_SHOWN).collect();
        keys.sort_unstable();
        budget.spend(PER_KEY);
        let arrived = || match self.keyspace.get(keys.first()?)? {
            Value::Counter(count) => Some(count),
            _ => None,
        };
        Some(Wait {
            client: connection.peer,
            pid: connection.pid,
            seconds: seconds(wait.since, now),
            barrier: wait
                .barrier
                .map(|b| Barrier { arrived: arrived().unwrap_or(0), size: b.size }),
            absent: wait.unseen as usize,
            keys: keys.into_iter().map(show_key).collect(),
        })
    }
}

/// As the client's user wrote it, which is without the slash that clients put before every key.
fn show_key(key: &[u8]) -> String {
    let key = key.strip_prefix(b"/").unwrap_or(key);
    match key.split_at_checked(KEY_LEN_SHOWN) {
        Some((shown, [_, ..])) => format!("{}…", Printable(shown)),
        _ => Printable(key).to_string(),
    }
}
