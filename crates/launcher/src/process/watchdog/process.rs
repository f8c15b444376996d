//! The body of the watchdog process.

use std::collections::HashSet;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::{self, SIGKILL, SIGTERM};
use nix::sys::signal::{SigSet, kill, killpg};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, Shutdown, recvmsg, shutdown};
use nix::unistd::{Pid, getpid, getppid, read, write};

use super::OWNERS;
use super::record::{RECORD_LEN, Record, SharedTime};
use crate::process::tree::{self, ProcessInfo};

/// A process that is stuck in a driver may never exit.
const EXIT_WAIT: Duration = Duration::from_secs(2);
const EXIT_POLL: Duration = Duration::from_micros(200);

#[derive(Default)]
struct State {
    launcher: Option<Pid>,
    groups: HashSet<Pid>,
    /// The group that was registered since the last announcement.
    newest: Option<Pid>,
    spared: HashSet<Pid>,
    is_quitting: bool,
    epoch: u64,
    stop_at: Option<SharedTime>,
    kill_at: Option<SharedTime>,
}

/// The program must call this when its argument is `watchdog`.
pub fn run_watchdog() {
    // A scheduler signals every process of a job, and may kill the launcher only later.
    _ = SigSet::all().thread_block();
    let (mut state, stdin) = (State::default(), io::stdin());
    let mut record = [0; RECORD_LEN];
    loop {
        let left = state.stop_at.or(state.kill_at).map(SharedTime::time_left);
        let millis = left.map(|left| left.as_micros().div_ceil(1000));
        let timeout =
            millis.map_or(PollTimeout::NONE, |ms| ms.try_into().unwrap_or(PollTimeout::MAX));
        // A renewal that is waiting in the pipe comes before the time that it replaces.
        if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], timeout).is_ok_and(|n| n > 0)
        {
            match (read(&stdin, &mut record), postcard::from_bytes(&record)) {
                (Ok(RECORD_LEN), Ok(record)) => state.take(record),
                _ => break,
            }
        } else if state.stop_at.take_if(|at| at.time_left().is_zero()).is_some() {
            state.fire(SIGTERM);
        } else if state.kill_at.take_if(|at| at.time_left().is_zero()).is_some() {
            state.fire(SIGKILL);
        }
    }
    if state.is_quitting {
        return state.kill_groups();
    }
    let deadline = Instant::now() + EXIT_WAIT;
    // The pipe closes before the launcher's children get their next parent, where strays are found.
    wait_until(deadline, || Some(getppid()) != state.launcher);
    // A killed process finishes the write that it is in, and keeps its ports and file locks, until it
    // has had a turn to exit.
    for pid in state.kill_orphans() {
        wait_until(deadline, || tree::info(pid).is_none_or(|process| process.has_exited));
    }
    close_kept_socket();
}

fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        thread::sleep(EXIT_POLL);
    }
}

/// Sends a FIN. With input unread, a mere exit would send an RST, which proves nothing to a store.
fn close_kept_socket() {
    let (mut byte, mut rights) = ([0], nix::cmsg_space!(RawFd));
    let (own, mut data) = (io::stdout().as_raw_fd(), [IoSliceMut::new(&mut byte)]);
    let message = recvmsg::<()>(own, &mut data, Some(&mut rights), MsgFlags::MSG_DONTWAIT);
    if let Ok(message) = message
        && let Ok(mut controls) = message.cmsgs()
        && let Some(ControlMessageOwned::ScmRights(sockets)) = controls.next()
    {
        sockets.into_iter().for_each(|socket| _ = shutdown(socket, Shutdown::Write));
    }
}

impl State {
    fn take(&mut self, record: Record) {
        match record {
            Record::Launcher(id) => self.launcher = Some(Pid::from_raw(id)),
            // With 0 or 1, `killpg` would signal our own group or every process.
            Record::Register(..=1) => {}
            Record::Register(id) => {
                let group = *self.newest.insert(Pid::from_raw(id));
                self.spared.remove(&group);
                self.groups.insert(group);
            }
            Record::Unregister(id) => _ = self.groups.remove(&Pid::from_raw(id)),
            Record::Spare(id) => _ = self.spared.insert(Pid::from_raw(id)),
            Record::Quit => self.is_quitting = true,
            Record::Announce => self.newest = None,
            Record::Retract => _ = self.newest.take().map(|group| self.groups.remove(&group)),
            Record::Arm { epoch, stop_at, kill_at } => {
                (self.epoch, self.stop_at, self.kill_at) = (epoch, stop_at, kill_at);
            }
        }
    }

    fn kill_groups(&self) {
        self.groups.iter().for_each(|&group| _ = killpg(group, SIGKILL));
    }

    /// Kills and gives the descendants of a launcher that has died. Some programs, such as GNU
    /// `timeout`, leave their process group.
    fn kill_orphans(&self) -> HashSet<Pid> {
        let (mut killed, mut quiet_passes) = (HashSet::new(), 0);
        // A pass misses a process that is just being forked, or is getting another parent.
        while quiet_passes < 2 {
            let found = self.orphans().into_iter().filter(|&pid| killed.insert(pid));
            let found = Vec::from_iter(found);
            self.kill_groups();
            // Children first, since a launcher among them may hold a lock for its own.
            found.iter().rev().for_each(|&pid| _ = kill(pid, SIGKILL));
            quiet_passes = if found.is_empty() { quiet_passes + 1 } else { 0 };
        }
        killed
    }

    /// They get the same parent as this process. One that a batch queue has started with a worker's
    /// variables does not, and is another job's.
    fn orphans(&self) -> Vec<Pid> {
        let owners = std::env::var(OWNERS).unwrap_or_default();
        let (Some((_, id)), Some(own)) = (owners.rsplit_once(':'), tree::info(getpid())) else {
            return Vec::new();
        };
        let is_marked =
            |pid| tree::variable(pid, OWNERS).is_some_and(|all| all.to_string_lossy().contains(id));
        let is_ours = |process: &ProcessInfo| {
            process.pid != own.pid
                && process.started >= own.started
                && (self.groups.contains(&process.group) || is_marked(process.pid))
        };
        let roots = tree::children(getppid()).into_iter().filter_map(tree::info).filter(is_ours);
        roots.flat_map(|root| tree::with_descendants(root.pid)).map(|process| process.pid).collect()
    }

    /// Signals every process of the round, those that have left their groups included.
    fn fire(&self, signal: Signal) {
        _ = write(io::stdout(), &self.epoch.to_ne_bytes());
        self.groups.difference(&self.spared).for_each(|&group| _ = killpg(group, signal));
        // One that is being killed may have forked just before, so look again until none is new.
        let mut signalled = HashSet::new();
        loop {
            let children = self
                .launcher
                .into_iter()
                .flat_map(tree::children)
                .filter(|c| !self.spared.contains(c));
            let strays = children.flat_map(tree::with_descendants);
            let strays =
                strays.filter(|p| !self.groups.contains(&p.group) && signalled.insert(p.pid));
            if strays.inspect(|stray| _ = kill(stray.pid, signal)).count() == 0 || signal != SIGKILL
            {
                break;
            }
        }
    }
}
