//! A second process that ends the workers when the launcher cannot: when it is killed, or is frozen
//! while their lease runs out.
//!
//! It reads [`Record`]s from a pipe, which closes however the launcher ends. Its stdout is a datagram
//! socket, on which it says that it has acted.

mod process;
mod record;

use std::ffi::OsString;
use std::io::{self, IoSlice, PipeReader, PipeWriter, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Instant;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;

pub use self::process::run_watchdog;
use self::record::{Record, SharedTime};

/// Lists an id for each launcher above a process. Once a launcher has been killed, its descendants
/// have other parents, and only this shows whose they were.
pub(super) const OWNERS: &str = "MUSTERPOINT_OWNERS";

pub(crate) struct Watchdog {
    /// The value of [`OWNERS`] for this launcher's children.
    pub(super) owners: OsString,
    pipe: Option<Arc<PipeWriter>>,
    sender: WatchdogSender,
    /// Keeps a write from raising SIGPIPE in a worker if the watchdog has been killed.
    _reader: PipeReader,
    sockets: SocketKeeper,
    /// Counts the times that it has been disarmed, so that news of an earlier round is told apart.
    epoch: u64,
    process: Child,
}

/// Our end of the watchdog's socket, and another handle of its own.
#[derive(Clone)]
pub(crate) struct SocketKeeper(Arc<(UnixDatagram, UnixDatagram)>);

/// Each method makes one system call and takes no lock, so a child may use it after a fork.
#[derive(Clone)]
pub(crate) struct WatchdogSender(Weak<PipeWriter>);

impl Watchdog {
    pub(super) fn start() -> io::Result<Self> {
        let ((reader, writer), sockets) = (io::pipe()?, UnixDatagram::pair()?);
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        sockets.0.set_nonblocking(true)?;
        sockets.1.set_nonblocking(true)?;
        let mut owners = std::env::var_os(OWNERS).unwrap_or_default();
        owners.push(format!(":{}", uuid::Uuid::new_v4().simple()));
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("watchdog")
            .env(OWNERS, &owners)
            .stdin(reader.try_clone()?)
            .stderr(Stdio::null());
        let process =
            command.stdout(OwnedFd::from(sockets.1.try_clone()?)).process_group(0).spawn()?;
        let pipe = Arc::new(writer);
        let sender = WatchdogSender(Arc::downgrade(&pipe));
        sender.send(Record::Launcher(Pid::this().as_raw()));
        let sockets = SocketKeeper(Arc::new(sockets));
        Ok(Self { owners, pipe: Some(pipe), sender, _reader: reader, sockets, epoch: 0, process })
    }

    pub(crate) fn sender(&self) -> &WatchdogSender {
        &self.sender
    }

    /// Sets when the workers are sent SIGTERM and SIGKILL, in place of earlier times.
    pub(crate) fn arm(&self, stop_at: Option<Instant>, kill_at: Instant) {
        let (stop_at, kill_at) = (stop_at.map(SharedTime::of), Some(SharedTime::of(kill_at)));
        self.sender.send(Record::Arm { epoch: self.epoch, stop_at, kill_at });
    }

    pub(crate) fn disarm(&mut self) {
        self.epoch += 1;
        self.sender.send(Record::Arm { epoch: self.epoch, stop_at: None, kill_at: None });
    }

    /// Whether it has signalled this round's workers since this was last asked. It says so first,
    /// so whoever has seen one of them exit for that gets `true`.
    pub(crate) fn has_fired(&self) -> bool {
        let (mut epoch, mut has_fired) = ([0; 8], false);
        let (ours, _) = &*self.sockets.0;
        while ours.recv(&mut epoch).is_ok() {
            has_fired |= u64::from_ne_bytes(epoch) == self.epoch;
        }
        has_fired
    }

    pub(crate) fn socket_keeper(&self) -> &SocketKeeper {
        &self.sockets
    }
}

impl SocketKeeper {
    /// Keeps `socket` open, in place of the last, until the watchdog too has ended. So its peer
    /// sees it close only once the workers of a killed launcher have ended.
    ///
    /// The watchdog reads only then: a descriptor stays open for as long as it is in its socket's queue.
    pub(crate) fn hold_open(&self, socket: BorrowedFd<'_>) {
        let (ours, theirs) = &*self.0;
        _ = theirs.recv(&mut [0]);
        let rights = [ControlMessage::ScmRights(&[socket.as_raw_fd()])];
        let (ours, data) = (ours.as_raw_fd(), [IoSlice::new(&[0])]);
        _ = sendmsg::<()>(ours, &data, &rights, MsgFlags::empty(), None);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.sender.send(Record::Quit);
        self.pipe = None;
        _ = self.process.wait();
    }
}

impl WatchdogSender {
    pub(crate) fn register(&self, group: Pid) {
        self.send(Record::Register(group.as_raw()));
    }

    pub(super) fn unregister(&self, group: Pid) {
        self.send(Record::Unregister(group.as_raw()));
    }

    /// Exempts a child of the launcher, and its descendants, from the lease.
    pub(super) fn spare(&self, child: Pid) {
        self.send(Record::Spare(child.as_raw()));
    }

    /// A child is about to be started.
    pub(super) fn announce(&self) {
        self.send(Record::Announce);
    }

    /// It has not started, so the group that it may have registered since is gone.
    pub(super) fn retract(&self) {
        self.send(Record::Retract);
    }

    /// In one write, so that a kill cannot leave half a record behind.
    fn send(&self, record: Record) {
        _ = self.0.upgrade().map(|pipe| (&*pipe).write(&record.to_bytes()));
    }
}
