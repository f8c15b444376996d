//! Warm starts: a worker's process is started before its round, as a standby that imports modules.
//!
//! A standby is the worker's own command in a fresh interpreter, so it shares nothing with other
//! ranks or rounds. `preload/standby.py` holds it back before its script, until the launcher sends
//! the round's variables over a socket. On the same socket it says once what it could not import.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::Launch;
use crate::command_line::python_options;
use crate::process::environment;

/// `preload/bootstrap.py` and the two modules that it installs. They are in variables, so that `ps`
/// shows the user's command.
const SOURCES: [(&str, &str); 3] = [
    ("MUSTERPOINT_PRELOAD_BOOTSTRAP", include_str!("preload/bootstrap.py")),
    ("MUSTERPOINT_PRELOAD_STANDBY", include_str!("preload/standby.py")),
    ("MUSTERPOINT_PRELOAD_PROLOGUE", include_str!("preload/prologue.py")),
];
const RUN_BOOTSTRAP: &str = "exec(__import__('os').environ['MUSTERPOINT_PRELOAD_BOOTSTRAP'])";
const MAX_NOTE_LEN: u64 = 4 << 10;

/// The launcher's end of a standby's socket.
pub(crate) struct Control(UnixStream);

/// The command for the standby of `local_rank`, and the descriptor that it has to inherit.
pub(crate) fn command(
    launch: &Launch,
    local_rank: usize,
) -> io::Result<(Command, OwnedFd, Control)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let words = environment::command_line(launch, local_rank);
    let options = python_options(&words).map_err(io::Error::other)?;
    let mut command = Command::new(&words[0]);
    command.args(["-S", "-c", RUN_BOOTSTRAP]).args(&words[1..]);
    environment::apply_constant(&mut command, launch, local_rank)?;
    let varying = Vec::from_iter(environment::varying_names());
    command.envs(varying.iter().map(|name| (name, ""))).envs(SOURCES).envs([
        ("MUSTERPOINT_PRELOAD_MODULES", launch.preload.join(",")),
        ("MUSTERPOINT_PRELOAD_VARYING", varying.join(",")),
        ("MUSTERPOINT_PRELOAD_OPTIONS", options.len().to_string()),
        ("MUSTERPOINT_PRELOAD_SOCKET", theirs.as_raw_fd().to_string()),
    ]);
    Ok((command, theirs.into(), Control(ours)))
}

impl Control {
    /// What the standby has to tell the user, if anything.
    pub(crate) fn note(&self) -> impl Future<Output = Option<String>> + use<> {
        let socket = self.0.try_clone();
        async {
            let socket = tokio::net::UnixStream::from_std(socket.ok()?).ok()?;
            BufReader::new(socket.take(MAX_NOTE_LEN)).lines().next_line().await.ok()?
        }
    }

    /// Lets the standby run its script. It fails if the standby has died.
    ///
    /// Each variable ends with a NUL, and one more ends them all.
    pub(crate) fn release(mut self, variables: &[(&str, OsString)]) -> io::Result<()> {
        let mut request = Vec::new();
        for (name, value) in variables {
            request.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
        }
        request.push(0);
        self.0.write_all(&request)
    }
}
