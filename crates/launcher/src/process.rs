//! The worker processes of a job, and every process that they start. It carries out what the
//! supervisor has decided, and keeps no time of its own.
//!
//! Each worker leads a process group, and signals go to that group. On Linux, a process that leaves
//! its group is still found, because the launcher adopts it when its parent exits.

pub(crate) mod environment;
pub(crate) mod helpers;
pub(crate) mod signals;
pub(crate) mod spawn;
pub(crate) mod table;
pub(crate) mod terminal;
pub(crate) mod tree;
pub(crate) mod watchdog;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::{kill, killpg, raise};
use nix::unistd::{Pid, getpid};

use self::helpers::Helpers;
use self::spawn::{Input, Spawner};
use self::table::WorkerTable;
use self::tree::ProcessInfo;
use self::watchdog::Watchdog;
use crate::diagnosis::evidence::Exit;
use crate::inbox::Expired;

/// SIGCHLD tells only of our own children, so the exit of their descendants is polled for.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Processes {
    /// The rank of each worker that is still running.
    ranks: HashMap<Pid, usize>,
    /// The process groups that still have a member. An empty one must not be signalled, since the
    /// system may give its id to an unrelated process.
    groups: HashSet<Pid>,
    /// Children that are not part of the job: the watchdog, the standbys, and those of a shell that
    /// started the launcher with `exec`.
    unrelated: HashSet<Pid>,
    standbys: HashSet<Pid>,
    /// The worker that gets the terminal.
    attached: Option<Pid>,
    stop: Option<Stop>,
    pub(crate) table: WorkerTable,
    pub(crate) spawner: Spawner,
    pub(crate) helpers: Helpers,
    pub(crate) watchdog: Watchdog,
}

/// What has become of a child.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Exited {
        rank: usize,
        exit: Exit,
    },
    /// Ctrl-C and Ctrl-Z reach only the worker that has the terminal, but are meant for the job.
    Interrupted,
    Suspended,
}

/// The signal that every process of the round is to get, those that turn up later included.
struct Stop {
    signal: Signal,
    /// The workers whose groups are left alone.
    except: HashSet<Pid>,
    sent: HashSet<(Pid, Signal)>,
    /// The round's processes before the signal, unless that is one that nothing ignores by habit.
    before: HashMap<Pid, ProcessInfo>,
}

impl Processes {
    pub(crate) fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_child_subreaper(true)?;
        let watchdog = Watchdog::start()?;
        let unrelated: HashSet<_> = tree::children(getpid()).into_iter().collect();
        unrelated.iter().for_each(|&pid| watchdog.sender().spare(pid));
        let spawner = Spawner::start(&watchdog)?;
        crate::raise_descriptor_limit();
        let (ranks, groups, standbys, table) = Default::default();
        let (attached, stop) = (None, None);
        let helpers = Helpers::new(spawner.clone(), watchdog.sender().clone());
        Ok(Self {
            ranks,
            groups,
            unrelated,
            standbys,
            attached,
            stop,
            table,
            spawner,
            helpers,
            watchdog,
        })
    }

    /// Takes over a worker that has been started, and that the watchdog knows of.
    pub(crate) fn add(&mut self, rank: usize, pid: Pid, input: Input) {
        self.ranks.insert(pid, rank);
        self.groups.insert(pid);
        if input == Input::Attached {
            terminal::lend(*self.attached.insert(pid));
        }
    }

    /// Takes over a process that outlasts rounds, but not the launcher.
    pub(crate) fn add_standby(&mut self, pid: Pid) {
        self.standbys.insert(pid);
        self.unrelated.insert(pid);
        self.watchdog.sender().spare(pid);
    }

    pub(crate) fn has_standby(&self, pid: Pid) -> bool {
        self.standbys.contains(&pid)
    }

    /// Makes a standby one of the round's processes, which the lease covers.
    pub(crate) fn enlist(&mut self, standby: Pid) {
        self.standbys.remove(&standby);
        self.unrelated.remove(&standby);
        self.watchdog.sender().register(standby);
    }

    /// Kills it, with whatever it has started.
    pub(crate) fn end_standby(&mut self, pid: Pid) {
        if self.standbys.remove(&pid) {
            _ = killpg(pid, SIGKILL);
            self.watchdog.sender().unregister(pid);
        }
    }

    /// Not to their groups: a helper process with no handler would die of it.
    pub(crate) fn forward(&self, signal: Signal) {
        self.ranks.keys().for_each(|&pid| _ = kill(pid, signal));
    }

    /// Signals the process whose timer has expired, if that is one of the round's.
    pub(crate) fn expire(&self, timer: Expired) {
        let Expired { pid, signal, .. } = timer;
        let is_below = |worker: &(&Pid, &usize)| {
            tree::with_descendants(*worker.0).iter().any(|process| process.pid == pid)
        };
        let Some((&worker, _)) =
            self.ranks.get_key_value(&pid).or_else(|| self.ranks.iter().find(is_below))
        else {
            return;
        };
        if let Some(worker) = self.table.lock().get_mut(worker) {
            worker.expired_timer = Some((timer, Instant::now()));
        }
        _ = kill(pid, signal);
    }

    /// Stops the whole job, this process included, until someone continues this process.
    pub(crate) fn suspend(&mut self) {
        let targets = self.targets();
        targets.iter().for_each(|&target| _ = kill(target, SIGSTOP));
        self.attached.map(terminal::take_back);
        _ = raise(SIGSTOP);
        self.table.lock().running_since = Some(Instant::now());
        if let Some(pid) = self.attached {
            terminal::lend(pid);
        }
        targets.iter().for_each(|&target| _ = kill(target, SIGCONT));
    }

    /// Sends `signal` to every process, apart from the groups of the workers in `except`. Call
    /// [`sweep`](Self::sweep) from then on.
    pub(crate) fn stop(&mut self, signal: Signal, except: &BTreeSet<usize>) {
        let is_spared = |(&pid, rank): (&Pid, &usize)| except.contains(rank).then_some(pid);
        let except = self.ranks.iter().filter_map(is_spared).collect();
        let (sent, mut before) = self.stop.take().map(|s| (s.sent, s.before)).unwrap_or_default();
        if before.is_empty() && ![SIGTERM, SIGKILL].contains(&signal) {
            before = self.all().map(|process| (process.pid, process)).collect();
        }
        self.stop = Some(Stop { signal, except, sent, before });
        self.send_stop();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    /// Signals the processes that have turned up since. Gives whether the stop has come to its end,
    /// with none left and none that `is_starting`.
    pub(crate) fn sweep(&mut self, is_starting: bool) -> bool {
        let is_starting = is_starting || self.helpers.is_starting();
        let is_empty =
            |group: &Pid| !self.ranks.contains_key(group) && killpg(*group, None).is_err();
        self.groups.extract_if(is_empty).for_each(|group| self.watchdog.sender().unregister(group));
        if self.ranks.is_empty() && !is_starting {
            self.terminate_leftovers();
        }
        let is_over = self.is_stopping() && self.send_stop() == 0 && !is_starting;
        if is_over {
            self.stop = None;
            self.attached.take().map(terminal::take_back);
        }
        is_over
    }

    /// Collects every child that has ended. With `is_starting`, a new one may not be known yet.
    pub(crate) fn reap(&mut self, is_starting: bool) -> Vec<Change> {
        let (mut changes, is_starting) = (Vec::new(), is_starting || !self.spawner.is_idle());
        // Whoever is starting a child must be the first to hear of it.
        let is_ours = |own: &Self, pid| !is_starting || own.ranks.contains_key(&pid);
        while let Some((pid, status)) = tree::try_wait(|pid| is_ours(self, pid)) {
            if let Some(signal) = status.stopped_signal() {
                let is_from_keyboard = self.attached == Some(pid) && signal != SIGSTOP as i32;
                changes.extend(is_from_keyboard.then_some(Change::Suspended));
                continue;
            }
            self.unrelated.remove(&pid);
            self.end_standby(pid);
            let exit = Exit(status.into_raw());
            self.helpers.note_exit(pid, exit);
            let Some(rank) = self.ranks.remove(&pid) else { continue };
            if let Some(worker) = self.table.lock().get_mut(pid) {
                worker.exit = Some((exit, Instant::now()));
            }
            let had_terminal =
                self.attached.take_if(|a| *a == pid).is_some_and(terminal::take_back);
            if had_terminal && exit.shell_code() == 128 + SIGINT as u8 {
                changes.push(Change::Interrupted);
            }
            changes.push(Change::Exited { rank, exit });
        }
        changes
    }

    /// A shell's background processes ignore SIGINT, and would sit out the whole grace.
    fn terminate_leftovers(&mut self) {
        let is_ignorable = |stop: &mut Stop| ![SIGTERM, SIGKILL].contains(&stop.signal);
        let Some(mut stop) = self.stop.take_if(is_ignorable) else { return };
        for process in self.all() {
            if has_missed(&process, stop.signal, stop.before.get(&process.pid))
                && stop.sent.insert((process.pid, SIGTERM))
            {
                _ = kill(process.pid, SIGTERM);
            }
        }
        self.stop = Some(stop);
    }

    /// Gives how many targets are left.
    fn send_stop(&mut self) -> usize {
        let Some(mut stop) = self.stop.take() else { return 0 };
        let targets = self.targets();
        for &target in &targets {
            let leader = Pid::from_raw(-target.as_raw());
            let is_due = !stop.except.contains(&leader)
                && (stop.sent.insert((target, stop.signal)) || stop.signal == SIGKILL);
            if is_due {
                self.note_signal(leader, stop.signal);
                // A suspended process cannot handle the signal until it is continued.
                _ = kill(target, stop.signal).and_then(|()| kill(target, SIGCONT));
            }
        }
        self.stop = Some(stop);
        targets.len()
    }

    /// No signal changes how a worker ends that has begun to exit.
    fn note_signal(&self, pid: Pid, signal: Signal) {
        if let Some(worker) = self.table.lock().get_mut(pid).filter(|w| w.exit.is_none()) {
            worker.is_stopped = worker.is_stopped || !tree::info(pid).is_some_and(|p| p.is_exiting);
            worker.is_killed |= signal == SIGKILL;
        }
    }

    /// What to give `kill` to reach every process of the job. A negative id means a whole group.
    fn targets(&self) -> Vec<Pid> {
        let is_in_group = |pid: &Pid| {
            self.groups.contains(pid)
                || tree::info(*pid).is_some_and(|p| self.groups.contains(&p.group))
        };
        // One may be a helper that is not known yet. A later sweep finds the others.
        let strays = self.children().filter(|pid| !self.helpers.is_starting() && !is_in_group(pid));
        self.groups.iter().map(|group| Pid::from_raw(-group.as_raw())).chain(strays).collect()
    }

    fn all(&self) -> impl Iterator<Item = ProcessInfo> {
        self.children().flat_map(tree::with_descendants)
    }

    fn children(&self) -> impl Iterator<Item = Pid> {
        tree::children(getpid())
            .into_iter()
            .filter(|pid| !self.unrelated.contains(pid) && !self.helpers.contains(*pid))
    }
}

/// Whether `process` has ignored `signal` all along, and not only since it began to act on one.
fn has_missed(process: &ProcessInfo, signal: Signal, before: Option<&ProcessInfo>) -> bool {
    // A shell sets that up between its fork and the program's start.
    let is_new = |before: &ProcessInfo| before.is_fork && !process.is_fork;
    process.ignores(signal) && before.is_none_or(|before| before.ignores(signal) || is_new(before))
}
