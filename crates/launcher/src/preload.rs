//! Warm starts: one Python process imports the heavy modules, and each worker is a fork of it.
//!
//! That process runs `preload/parent.py`, and ends both stdout and stderr with its [`STATUS`] once
//! the imports are done. Its stdin is a socket, on which each request is one byte with a worker's
//! three streams and a channel. The worker sends its process id on that, reads its variables and
//! arguments, and waits for one more byte.

mod command_line;

use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_util::timeout;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use self::command_line::CommandLine;
use crate::Launch;
use crate::process::environment;
use crate::process::spawn::{self, Input, Spawner};
use crate::supervisor::Fault;

/// The name that its frames have in a worker's stack.
pub(crate) const FILE_NAME: &str = "<musterpoint>";
/// Followed by `ready`, `failed` or why workers cannot be forked, and a NUL.
const STATUS: &[u8] = b"\0musterpoint ";
/// How much of the imports' output is kept, from its end.
const MAX_OUTPUT_LEN: usize = 64 << 10;
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Preloader {
    control: UnixStream,
    output: [pipe::Receiver; 2],
}

/// What has come of the imports.
pub(crate) struct Imported {
    pub(crate) output: String,
    pub(crate) readiness: Readiness,
}

pub(crate) enum Readiness {
    Ready,
    /// Why workers have to start the ordinary way.
    Unfit(String),
    Failed,
}

/// A worker that waits for [`release`](Self::release), and exits if this is dropped.
pub(crate) struct Forked {
    pub(crate) pid: Pid,
    channel: std::os::unix::net::UnixStream,
}

impl Preloader {
    /// Gives the process that imports too.
    pub(crate) async fn start(launch: &Launch, spawner: &Spawner) -> Result<(Self, Pid), Fault> {
        let line = CommandLine::parse(&launch.program, launch.args.iter().map(AsRef::as_ref));
        let line = line.map_err(|why| {
            let message = format!("--preload needs `python SCRIPT` or `python -m MODULE`: {why}");
            Fault::Usage(Arc::new(io::Error::other(message)))
        })?;
        let started = Self::spawn(launch, line, spawner).await;
        started.map_err(|error| Fault::Error(Arc::new(spawn::explain(error, launch))))
    }

    async fn spawn(
        launch: &Launch,
        line: CommandLine,
        spawner: &Spawner,
    ) -> io::Result<(Self, Pid)> {
        let CommandLine { options, target } = line;
        // The source is in a variable, so that `ps` shows the user's command.
        let bootstrap = format!(
            "exec(compile(__import__('os').environ.pop('MUSTERPOINT_PRELOAD'), \
             '{FILE_NAME}', 'exec'), {{'__name__': 'preload'}})"
        );
        let (control, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = Command::new(&launch.program);
        command.args(options).args(["-c", &bootstrap]).args(target);
        environment::apply_constant(&mut command, launch);
        let varying = Vec::from_iter(environment::varying_names());
        varying.iter().for_each(|name| _ = command.env_remove(name));
        command.envs([
            ("MUSTERPOINT_PRELOAD", include_str!("preload/parent.py")),
            ("MUSTERPOINT_PRELOAD_MODULES", &launch.preload.join(",")),
            ("MUSTERPOINT_PRELOAD_VARYING", &varying.join(",")),
        ]);
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        command.stdin(OwnedFd::from(theirs)).stdout(stdout.1).stderr(stderr.1);
        let pid = spawner.spawn(command, Input::Nothing, None).await?;
        control.set_nonblocking(true)?;
        let [stdout, stderr] =
            [stdout.0, stderr.0].map(|end| pipe::Receiver::from_owned_fd(end.into()));
        Ok((Self { control: UnixStream::from_std(control)?, output: [stdout?, stderr?] }, pid))
    }

    pub(crate) async fn imported(&mut self) -> Imported {
        let [stdout, stderr] = &mut self.output;
        let ((stdout, _), (stderr, status)) =
            tokio::join!(read_status(stdout), read_status(stderr));
        let readiness = match status.as_deref() {
            Some("ready") => Readiness::Ready,
            Some("failed") | None => Readiness::Failed,
            Some(why) => Readiness::Unfit(why.into()),
        };
        let texts = [stdout, stderr].into_iter().filter(|text| !text.is_empty());
        let lines = texts.map(|text| text.trim_end_matches('\n').to_owned());
        Imported { output: Vec::from_iter(lines).join("\n"), readiness }
    }

    /// Makes the worker that `command` would start, with `streams` as its stdin, stdout and stderr.
    pub(crate) async fn fork(
        &self,
        command: &Command,
        input: Input,
        streams: &[OwnedFd; 3],
    ) -> io::Result<Forked> {
        let (request, (mut channel, theirs)) = (encode(command)?, UnixStream::pair()?);
        let descriptors = Vec::from_iter(streams.iter().map(AsRawFd::as_raw_fd));
        let descriptors = [descriptors, vec![theirs.as_raw_fd()]].concat();
        let send = || {
            let flag = [IoSlice::new(if input == Input::Shared { b"s" } else { b"g" })];
            let rights = [ControlMessage::ScmRights(&descriptors)];
            Ok(sendmsg::<()>(self.control.as_raw_fd(), &flag, &rights, MsgFlags::empty(), None)?)
        };
        let forking = async {
            self.control.async_io(Interest::WRITABLE, send).await?;
            drop(theirs);
            let pid = Pid::from_raw(channel.read_i32().await?);
            channel.write_all(&request).await?;
            io::Result::Ok(pid)
        };
        let pid = timeout(FORK_TIMEOUT, forking).await.map_err(|_| io::ErrorKind::TimedOut)??;
        let channel = channel.into_std()?;
        channel.set_nonblocking(false)?;
        Ok(Forked { pid, channel })
    }
}

impl Forked {
    /// If it has died meanwhile, that is seen as for any worker.
    pub(crate) fn release(mut self) {
        _ = self.channel.write(b"!");
    }
}

/// What was printed, and then the status unless the process has died.
async fn read_status(pipe: &mut pipe::Receiver) -> (String, Option<String>) {
    let (mut bytes, text) = (Vec::new(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into());
    while let Ok(1..) = pipe.read_buf(&mut bytes).await {
        if let [before @ .., 0] = &bytes[..]
            && let Some(at) = before.iter().rposition(|&byte| byte == 0)
            && let Some(status) = before[at..].strip_prefix(STATUS)
        {
            return (text(&before[..at]), Some(text(status)));
        }
        bytes.drain(..bytes.len().saturating_sub(MAX_OUTPUT_LEN));
    }
    (text(&bytes), None)
}

/// A length, and then fields that each end with a NUL: the variables, an empty one, the arguments.
fn encode(command: &Command) -> io::Result<Vec<u8>> {
    let line = CommandLine::parse(command.get_program(), command.get_args());
    let mut fields = Vec::new();
    for (name, value) in command.get_envs() {
        fields
            .extend([name.as_bytes(), b"=", value.unwrap_or_default().as_bytes(), b"\0"].concat());
    }
    fields.push(0);
    for word in line.map_err(io::Error::other)?.target {
        fields.extend([word.as_bytes(), b"\0"].concat());
    }
    Ok([&(fields.len() as u32).to_be_bytes()[..], &fields].concat())
}
