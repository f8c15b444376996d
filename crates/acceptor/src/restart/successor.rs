//! Starts a successor with the listening sockets, and waits until it is ready.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{env, io, process};

use command_fds::{CommandFdExt, FdMapping};
use musterpoint_util::timeout;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::UnixDatagram;
use tokio::process::{Child, Command};

use crate::builder::Origin;
use crate::inherited;

/// Where systemd's protocol puts the first socket.
const FIRST_DESCRIPTOR: i32 = 3;

type Sockets = Vec<(Origin, Arc<[OwnedFd]>)>;

/// How this process was started. The name is looked up again, so that a new file or link counts.
pub(super) struct Program {
    name: OsString,
    args: Vec<OsString>,
    folder: Option<PathBuf>,
}

/// A successor that has not reported yet. It is stopped if this is dropped.
pub(super) struct Successor {
    child: Child,
    readiness: UnixDatagram,
    /// `None` once it has reported or ended.
    starting: Option<Arc<Starting>>,
}

/// A way to stop it from elsewhere. Its id is not reused, since nothing has waited for it.
pub(super) struct Starting(Pid);

impl Program {
    pub(super) fn this() -> Self {
        let mut words = env::args_os();
        let name = words.next().unwrap_or_default();
        Self { name, args: words.collect(), folder: working_folder() }
    }

    pub(super) fn start(&self, sockets: Sockets) -> io::Result<Successor> {
        check_successor_survives()?;
        let (ours, theirs) = std::os::unix::net::UnixDatagram::pair()?;
        ours.set_nonblocking(true)?;
        let ours = UnixDatagram::from_std(ours)?;
        let child = self.command(sockets, theirs.into())?.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot start {:?}: {error}", self.name))
        })?;
        let pid = Pid::from_raw(child.id().expect("nothing has waited for it").cast_signed());
        Ok(Successor { child, readiness: ours, starting: Some(Arc::new(Starting(pid))) })
    }

    fn command(&self, mut sockets: Sockets, readiness: OwnedFd) -> io::Result<Command> {
        sockets.sort_by_key(|&(origin, _)| origin);
        let systemds = sockets.iter().filter(|(origin, _)| *origin == Origin::Systemd);
        let from_systemd: usize = systemds.map(|(_, all)| all.len()).sum();
        let copies = sockets.iter().flat_map(|(_, all)| &**all).map(OwnedFd::try_clone);
        let passed = copies.chain([Ok(readiness)]).zip(FIRST_DESCRIPTOR..);
        let mappings = passed.map(|(copy, child_fd)| Ok(FdMapping { parent_fd: copy?, child_fd }));
        let mappings = mappings.collect::<io::Result<Vec<_>>>()?;

        let mut command = process::Command::new(&self.name);
        command.args(&self.args);
        command.env("LISTEN_FDS", mappings.len().to_string());
        command.env(inherited::VARIABLE, from_systemd.to_string());
        // These describe what this process was given.
        for name in ["LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDNAMES", "LISTEN_FDS_FIRST_FD"] {
            command.env_remove(name);
        }
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        command.fd_mappings(mappings).map_err(io::Error::other)?;
        Ok(command.into())
    }
}

impl Successor {
    pub(super) fn handle(&self) -> Weak<Starting> {
        self.starting.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    /// Gives its process id.
    pub(super) async fn ready(mut self, limit: Duration) -> io::Result<u32> {
        let pid = self.child.id().expect("nothing has waited for it");
        let ready = async {
            tokio::select! {
                // One that was ready and has ended since cannot take over.
                biased;
                status = self.child.wait() => {
                    Err(io::Error::other(format!("the successor ended too soon, with {}", status?)))
                }
                Ok(1) = async { self.readiness.recv(&mut [0]).await } => Ok(pid),
            }
        };
        let result = timeout(limit, ready).await;
        self.starting = None;
        result.unwrap_or_else(|_| {
            _ = self.child.start_kill();
            let message = format!("the successor was not ready within {limit:?}, and is killed");
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        })
    }
}

impl Starting {
    /// It may be serving already, and then has connections to drain.
    pub(super) fn stop(&self) {
        _ = kill(self.0, Signal::SIGTERM);
    }
}

/// As the shell names it, so that a link such as `current` in that path is followed afresh.
fn working_folder() -> Option<PathBuf> {
    let real = env::current_dir().ok()?;
    let named = env::var_os("PWD").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.filter(|path| path.canonicalize().is_ok_and(|path| path == real)).unwrap_or(real))
}

/// Some supervisors kill all that is left when this process exits.
fn check_successor_survives() -> io::Result<()> {
    let pid = process::id();
    let is_systemds = env::var("SYSTEMD_EXEC_PID").is_ok_and(|main| main == pid.to_string());
    let problem = match pid {
        1 => "this is process 1, whose exit would end the successor too",
        _ if is_systemds && env::var_os("NOTIFY_SOCKET").is_none() => {
            "systemd would stop the successor when this process exits; give the unit Type=notify"
        }
        _ => return Ok(()),
    };
    Err(io::Error::new(io::ErrorKind::Unsupported, problem))
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(starting) = &self.starting {
            starting.stop();
        }
    }
}
