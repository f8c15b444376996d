//! Runs the workspace's programs.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

use crate::support::soon;

/// `cargo test --workspace` builds every program beside `peer` before it runs any test. A narrower
/// command may not, and then the tests run the programs as they were last built.
pub(crate) fn path_of(program: &str) -> PathBuf {
    let file = format!("{program}{}", std::env::consts::EXE_SUFFIX);
    let path = Path::new(env!("CARGO_BIN_EXE_peer")).with_file_name(file);
    assert!(path.exists(), "{} is not built: run `cargo test --workspace`", path.display());
    path
}

pub(crate) fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(path_of(program));
    command.args(args);
    command
}

/// Takes the time off each of a launcher's own lines.
fn without_times(text: &str) -> String {
    let is_time = |word: &str| {
        word.len() == "2027-01-02T06:47:19Z".len() && word.starts_with("20") && word.ends_with('Z')
    };
    let lines = text.split_inclusive('\n');
    lines
        .map(|line| {
            line.split_once(' ').filter(|(first, _)| is_time(first)).map_or(line, |(_, rest)| rest)
        })
        .collect()
}

/// A running program, which is killed when this is dropped.
pub(crate) struct Process {
    pub(crate) child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: BufReader<ChildStderr>,
    /// The lines that the test has read from either.
    transcript: String,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Process {
    pub(crate) fn start(program: &str, args: &[&str]) -> Self {
        Self::spawn(&mut command(program, args))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self::spawn_as_is(command.stdin(Stdio::piped()))
    }

    /// Leaves stdin as the command has it.
    pub(crate) fn spawn_as_is(command: &mut Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stdout, stderr, transcript: String::new() }
    }

    pub(crate) async fn line(&mut self) -> String {
        let line = soon((&mut self.stdout).lines().next_line()).await.unwrap();
        self.note(line.expect("stdout ended"))
    }

    pub(crate) async fn log_line(&mut self) -> String {
        let line = soon((&mut self.stderr).lines().next_line()).await.unwrap();
        without_times(&self.note(line.expect("stderr ended")))
    }

    fn note(&mut self, line: String) -> String {
        self.transcript.extend([&line, "\n"]);
        line
    }

    pub(crate) async fn listening(&mut self) -> SocketAddr {
        self.line().await.strip_prefix("listening on ").unwrap().parse().unwrap()
    }

    pub(crate) async fn finish(mut self) -> Finished {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        let (status, ..) = soon(futures::future::try_join3(
            self.child.wait(),
            self.stdout.read_to_string(&mut stdout),
            self.stderr.read_to_string(&mut stderr),
        ))
        .await
        .unwrap();
        Finished { code: status.code(), stdout, stderr: without_times(&stderr) }
    }

    #[cfg(unix)]
    pub(crate) fn signal(&self, signal: nix::sys::signal::Signal) {
        let pid = nix::unistd::Pid::from_raw(self.child.id().unwrap() as i32);
        nix::sys::signal::kill(pid, signal).unwrap();
    }

    pub(crate) async fn kill(mut self) -> Finished {
        self.child.start_kill().unwrap();
        self.finish().await
    }
}

/// A test that fails shows what its programs have printed.
impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut unread = Vec::new();
            _ = self.stdout.read_to_end(&mut unread).now_or_never();
            _ = self.stderr.read_to_end(&mut unread).now_or_never();
            let (id, unread) = (self.child.id(), String::from_utf8_lossy(&unread));
            eprintln!("process {id:?} has printed:\n{}{unread}", self.transcript);
        }
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn failure(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{self:?}");
        self.stderr
    }
}
