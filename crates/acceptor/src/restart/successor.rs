//! Starts a successor with the listening sockets, and waits until it is ready.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, process};

use command_fds::{CommandFdExt, FdMapping};
use musterpoint_util::timeout;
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

/// Is killed if it is dropped before it is ready.
struct Starting {
    child: Child,
    is_ready: bool,
}

impl Program {
    pub(super) fn this() -> Self {
        let mut words = env::args_os();
        let name = words.next().unwrap_or_default();
        Self { name, args: words.collect(), folder: env::current_dir().ok() }
    }

    /// Gives the successor's process id.
    pub(super) async fn start(&self, sockets: Sockets, limit: Duration) -> io::Result<u32> {
        check_successor_survives()?;
        let (ours, theirs) = std::os::unix::net::UnixDatagram::pair()?;
        ours.set_nonblocking(true)?;
        let ours = UnixDatagram::from_std(ours)?;
        let child = self.command(sockets, theirs.into())?.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot start {:?}: {error}", self.name))
        })?;
        let pid = child.id().expect("nothing has waited for it");
        let mut starting = Starting { child, is_ready: false };
        let ready = async {
            tokio::select! {
                // One that was ready and has ended since cannot take over.
                biased;
                status = starting.child.wait() => {
                    Err(io::Error::other(format!("the successor ended too soon, with {}", status?)))
                }
                Ok(1) = async { ours.recv(&mut [0]).await } => Ok(()),
            }
        };
        timeout(limit, ready).await.unwrap_or_else(|_| {
            let message = format!("the successor was not ready within {limit:?}, and is killed");
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        })?;
        starting.is_ready = true;
        Ok(pid)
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

impl Drop for Starting {
    fn drop(&mut self) {
        if !self.is_ready {
            _ = self.child.start_kill();
        }
    }
}
