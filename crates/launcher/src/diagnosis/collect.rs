//! Gathers the evidence on this node's workers.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::ClientProcess;
use nix::sys::signal::{SIGKILL, SIGPIPE, SIGTERM};

use super::evidence::{Exit, ExitReport, Survey};
use super::symptom::{LastWords, Symptom};
use crate::process::table::{Worker, Workers};
use crate::process::tree;

/// The end of a worker's stderr is its exit if that is noticed this soon after. It tells the order of
/// exits, which the reaping of several at once does not.
const EXIT_AFTER_EOF: Duration = Duration::from_millis(250);
/// For how many of a node's workers the last lines are sent.
const QUOTED: usize = 8;
const MAX_ERROR_FILE_LEN: u64 = 1 << 20;

/// `clients` are the processes that the store has seen from this node's `address`.
pub(crate) fn survey(workers: &Workers, address: IpAddr, clients: &[ClientProcess]) -> Survey {
    let rank_of = |client: &ClientProcess| workers.owner_of(client.pid).map(|worker| worker.rank);
    let seen: HashSet<_> = clients.iter().filter_map(rank_of).collect();
    let unseen = workers.all.iter().filter(|worker| !seen.contains(&worker.rank));
    let is_suspended = |worker: &&Worker| {
        worker.exit.is_none()
            && tree::with_descendants(worker.pid).iter().any(|process| process.state == 'T')
    };
    let finished = workers.all.iter().filter(|w| w.exit.is_some_and(|(exit, _)| exit.is_success()));
    Survey {
        address,
        quiet_for: workers.quiet_for(),
        clients: clients.iter().map(|client| (client.pid, rank_of(client))).collect(),
        suspended: unseen.clone().filter(is_suspended).map(|worker| worker.rank).collect(),
        unseen: unseen.map(|worker| worker.rank).collect(),
        finished: finished.map(|worker| worker.rank).collect(),
        returned: clients.iter().filter(|client| client.has_returned).filter_map(rank_of).collect(),
    }
}

/// The exception that PyTorch's `@record` has written. This may wait for a disk.
pub(crate) fn recorded_exception(error_file: &Path) -> Option<String> {
    let file = error_file.is_file().then(|| std::fs::File::open(error_file))?.ok()?;
    let json: serde_json::Value =
        serde_json::from_reader(BufReader::new(file.take(MAX_ERROR_FILE_LEN))).ok()?;
    let message = &json["message"];
    message["message"].as_str().or(message.as_str()).map(str::to_owned)
}

/// What the store had seen of this node's workers when the first failure became known.
#[derive(Debug, Default)]
pub(crate) struct StoreView {
    /// One moment on this host's clock and on the store's.
    clocks: Option<(Instant, Duration)>,
    by_rank: HashMap<usize, ClientProcess>,
}

impl StoreView {
    pub(crate) fn new(
        workers: &Workers,
        clocks: (Instant, Duration),
        clients: &[ClientProcess],
    ) -> Self {
        let mut by_rank = HashMap::<usize, ClientProcess>::new();
        for (worker, &client) in clients.iter().filter_map(|c| Some((workers.owner_of(c.pid)?, c)))
        {
            let merged = by_rank.entry(worker.rank).or_insert(client);
            merged.left_at = merged.left_at.zip(client.left_at).map(|(a, b)| a.max(b));
            merged.has_returned |= client.has_returned;
        }
        Self { clocks: Some(clocks), by_rank }
    }

    /// The ranks that have left the store. They may be cleaning up, with an exception yet to print.
    pub(crate) fn departed(&self) -> impl Iterator<Item = usize> {
        self.by_rank.iter().filter(|(_, client)| client.left_at.is_some()).map(|(&rank, _)| rank)
    }

    /// Call it once the workers have ended and their output has been read. `recorded` has the
    /// exceptions from their error files, in their order.
    pub(crate) fn reports(
        &self,
        workers: &Workers,
        recorded: Vec<Option<String>>,
        suspect: Option<usize>,
    ) -> Vec<ExitReport> {
        let clocks = self.clocks.or(workers.running_since.map(|since| (since, Duration::ZERO)));
        let mut recorded = recorded.into_iter();
        let report = |worker| self.report(worker, recorded.next().flatten(), clocks);
        let mut all: Vec<_> = workers.all.iter().map(report).collect();
        all.sort_by_key(|r| (Some(r.rank) != suspect, r.left_at.is_none(), r.symptom, r.left_at));
        all.iter_mut().skip(QUOTED).for_each(|report| report.stderr.clear());
        all
    }

    fn report(
        &self,
        worker: &Worker,
        recorded: Option<String>,
        clocks: Option<(Instant, Duration)>,
    ) -> ExitReport {
        let is_own = |exit: &Exit| match exit.signal() {
            _ if !worker.is_stopped => true,
            // A handler of our SIGTERM may exit with any code.
            None => false,
            Some(signal) => {
                signal != SIGTERM as i32 && !(signal == SIGKILL as i32 && worker.is_killed)
            }
        };
        let exit = worker.exit.filter(|(exit, _)| is_own(exit));
        let ended_at = exit.zip(clocks).map(|((_, noticed), (here, there))| {
            let eof = worker.transcript.stderr_closed_at();
            let at = eof
                .filter(|&eof| noticed.max(eof) - noticed.min(eof) < EXIT_AFTER_EOF)
                .unwrap_or(noticed);
            there
                .saturating_add(at.saturating_duration_since(here))
                .saturating_sub(here.saturating_duration_since(at))
        });
        let client = self.by_rank.get(&worker.rank);
        let words = LastWords::read(&worker.transcript.tail(), recorded);
        let is_sigpipe = exit.is_some_and(|(exit, _)| exit.signal() == Some(SIGPIPE as i32));
        ExitReport {
            rank: worker.rank,
            pid: worker.pid.as_raw().unsigned_abs(),
            exit: exit.map(|(exit, _)| exit),
            left_at: client.and_then(|client| client.left_at).or(ended_at),
            has_come: client.is_some(),
            has_returned: client.is_some_and(|client| client.has_returned),
            symptom: words.symptom.max(if is_sigpipe {
                Symptom::LostConnection
            } else {
                Symptom::Own
            }),
            exception: words.exception,
            accusation: words.accusation,
            stderr: words.lines,
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::Pid;

    use super::*;

    #[test]
    fn the_stores_clock_may_show_any_time() {
        let (mut workers, now) = (Workers::default(), Instant::now());
        workers.add(0, Pid::this(), Default::default(), Default::default());
        workers.all[0].exit = Some((Exit(1 << 8), now + EXIT_AFTER_EOF));
        let view = StoreView::new(&workers, (now, Duration::MAX), &[]);
        assert_eq!(view.reports(&workers, Vec::new(), None)[0].left_at, Some(Duration::MAX));
    }
}
