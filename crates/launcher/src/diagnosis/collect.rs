//! Gathers the evidence on this node's workers.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use musterpoint_proto::relay::message::ClientProcess;
use musterpoint_proto::status::Ranks;
use nix::sys::signal::{SIGKILL, SIGPIPE, SIGTERM};

use super::cgroup::oom_kills;
use super::evidence::{Exit, ExitReport, Survey};
use super::flight_recorder::FlightRecorder;
use super::symptom::{LastWords, Symptom};
use crate::inbox::Expired;
use crate::process::table::{Worker, Workers};
use crate::process::tree;
use crate::text::cut;

/// The end of a worker's stderr is its exit if that is noticed this soon after. It tells the order of
/// exits, which the reaping of several at once does not.
const EXIT_AFTER_EOF: Duration = Duration::from_millis(250);
/// For how many of a node's workers the last lines are sent.
const QUOTED: usize = 8;
/// A worker that runs on for this long after its group has failed has dealt with that.
const LOST_PEERS_HOLD_FOR: Duration = Duration::from_secs(30);
/// The most that a process usually takes from its exception, or its timer's signal, to its exit.
const EXIT_TIME: Duration = Duration::from_secs(30);
const MAX_PATH_SHOWN: usize = 400;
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

/// What one worker has left on disk.
#[derive(Debug, Default)]
pub(crate) struct Files {
    exception: Option<String>,
    dump: Option<String>,
}

/// Gives a function that reads each worker's, in their order. That may wait for a disk.
pub(crate) fn read_files(
    workers: &Workers,
    recorder: Option<FlightRecorder>,
) -> impl FnOnce() -> Vec<Files> + use<> {
    let workers = Vec::from_iter(workers.all.iter().map(|w| (w.rank, w.error_file.clone())));
    let read = move |(rank, error_file): (usize, PathBuf)| {
        let dump = recorder.as_ref().and_then(|recorder| recorder.dump_of(rank));
        let dump = dump.map(|(path, _)| cut(&path.to_string_lossy(), MAX_PATH_SHOWN));
        Files { exception: recorded_exception(&error_file), dump }
    };
    || workers.into_iter().map(read).collect()
}

/// Its last words, with what its library has said of other ranks.
pub(crate) fn last_words(worker: &Worker, recorded: Option<String>) -> (LastWords, Option<Ranks>) {
    let end = worker.exit.map_or_else(Instant::now, |(_, at)| at);
    let mut words = LastWords::read(&worker.transcript.tail(), recorded.clone());
    if words.exception.is_some() {
        let recent = worker.transcript.recent_tail(end.checked_sub(EXIT_TIME));
        let recent = LastWords::read(&recent, recorded);
        words.is_exception_old = recent.exception.is_none();
        let own_exit = worker.exit.filter(|_| !worker.is_stopped);
        // It has handled that exception, and has ended for another reason. A lost peer or a broken
        // device is not got over, and the worker has only been saving its state.
        let is_handled = words.is_exception_old
            && words.symptom.is_from_program()
            && own_exit.is_some_and(|(exit, _)| !exit.may_be_exception());
        if is_handled {
            words = LastWords { lines: words.lines, ..recent };
        }
    }
    // An exception of another kind shows that it has got past that failure.
    let is_cause = |(_, at): &&(Ranks, Instant)| {
        end < *at + LOST_PEERS_HOLD_FOR && (words.exception.is_none() || !words.symptom.is_own())
    };
    let missed = worker.lost_peers.as_ref().filter(is_cause).map(|(ranks, _)| ranks.clone());
    if missed.is_some() {
        words.symptom = Symptom::LostPeer;
    }
    (words, missed)
}

/// The exception that PyTorch's `@record` has written.
fn recorded_exception(error_file: &Path) -> Option<String> {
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

    /// Call it once the workers have ended and their output has been read.
    pub(crate) fn reports(
        &self,
        workers: &Workers,
        files: Vec<Files>,
        suspect: Option<usize>,
    ) -> Vec<ExitReport> {
        let clocks = self.clocks.or(workers.running_since.map(|since| (since, Duration::ZERO)));
        let (mut files, earlier) = (files.into_iter(), workers.earlier_oom_kills);
        let has_oom_kill = earlier.is_some() && oom_kills() > earlier;
        let report =
            |worker| self.report(worker, files.next().unwrap_or_default(), has_oom_kill, clocks);
        let mut all: Vec<_> = workers.all.iter().map(report).collect();
        all.sort_by_key(|r| (Some(r.rank) != suspect, r.left_at.is_none(), r.symptom, r.left_at));
        all.iter_mut().skip(QUOTED).for_each(|report| report.stderr.clear());
        all
    }

    fn report(
        &self,
        worker: &Worker,
        Files { exception, dump }: Files,
        has_oom_kill: bool,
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
        let (words, missed) = last_words(worker, exception);
        // A shell between the launcher and the script passes SIGKILL on as a code.
        let is_killed = exit.is_some_and(|(exit, _)| exit.shell_code() == 128 + SIGKILL as u8);
        let is_sigpipe = exit.is_some_and(|(exit, _)| exit.signal() == Some(SIGPIPE as i32));
        // A process can take long to die of a signal, as when it dumps core.
        let is_cause = |(timer, at): &&(Expired, Instant)| {
            exit.is_some_and(|(exit, ended_at)| {
                exit.shell_code() == 128 + timer.signal as u8 || ended_at < *at + EXIT_TIME
            })
        };
        ExitReport {
            rank: worker.rank,
            pid: worker.pid.as_raw().unsigned_abs(),
            exit: exit.map(|(exit, _)| exit),
            left_at: client.and_then(|client| client.left_at).or(ended_at),
            has_come: client.is_some(),
            has_returned: client.is_some_and(|client| client.has_returned),
            symptom: match words.symptom {
                symptom if is_sigpipe => symptom.max(Symptom::LostConnection),
                Symptom::Own if is_killed && has_oom_kill => Symptom::Memory,
                symptom => symptom,
            },
            exception: words.exception,
            is_exception_old: words.is_exception_old,
            accusation: words.accusation,
            stderr: words.lines,
            missed,
            expired_timer: worker
                .expired_timer
                .as_ref()
                .filter(is_cause)
                .map(|(timer, _)| timer.scope.clone()),
            has_oom_kill,
            dump,
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::Pid;

    use super::*;
    use crate::output::Stream;

    /// The report on a worker that has printed a traceback, and then to stdout at these seconds.
    fn after_traceback(prints: &[u64], (exit, at): (Exit, u64), timer: Option<u64>) -> ExitReport {
        let (mut workers, start) = (Workers::default(), Instant::now());
        let time = |seconds| start + Duration::from_secs(seconds);
        workers.add(0, Pid::this(), Default::default(), Default::default());
        let worker = &mut workers.all[0];
        let traceback = b"Traceback (most recent call last):\n  File\nImportError: x\n";
        worker.transcript.note(Stream::Stderr, traceback, start);
        prints.iter().for_each(|&at| worker.transcript.note(Stream::Stdout, b"step\n", time(at)));
        worker.exit = Some((exit, time(at)));
        let expired = || Expired { pid: Pid::this(), scope: "slow".into(), signal: SIGKILL };
        worker.expired_timer = timer.map(|at| (expired(), time(at)));
        StoreView::default().reports(&workers, Vec::new(), None).remove(0)
    }

    #[test]
    fn an_exception_that_a_worker_has_outlived_is_not_its_ending() {
        let (code_1, code_2, segfault) = (Exit(1 << 8), Exit(2 << 8), Exit(11));
        for (prints, end, is_kept, is_old) in [
            (&[1][..], (code_2, 1), true, false),
            (&[1, 2], (code_2, 2), false, false),
            (&[], (segfault, 60), false, false),
            // It may have been slow to exit.
            (&[1, 2], (code_1, 2), true, true),
        ] {
            let report = after_traceback(prints, end, None);
            assert_eq!((report.exception.is_some(), report.is_exception_old), (is_kept, is_old));
        }
    }

    #[test]
    fn a_timer_that_a_worker_has_outlived_is_not_its_ending() {
        for (end, is_cause) in
            [((Exit(1 << 8), 9), true), ((Exit(9), 60), true), ((Exit(1 << 8), 60), false)]
        {
            assert_eq!(after_traceback(&[], end, Some(0)).expired_timer.is_some(), is_cause);
        }
    }

    #[test]
    fn the_stores_clock_may_show_any_time() {
        let (mut workers, now) = (Workers::default(), Instant::now());
        workers.add(0, Pid::this(), Default::default(), Default::default());
        workers.all[0].exit = Some((Exit(1 << 8), now + EXIT_AFTER_EOF));
        let view = StoreView::new(&workers, (now, Duration::MAX), &[]);
        assert_eq!(view.reports(&workers, Vec::new(), None)[0].left_at, Some(Duration::MAX));
    }
}
