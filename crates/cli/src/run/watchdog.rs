//! A second process that kills the job if the launcher is killed before it can do so itself.
//!
//! It reads the ids of process groups from a pipe, and the pipe ends when the launcher does.

use std::collections::HashSet;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

pub(super) struct Watchdog {
    pipe: Option<PipeWriter>,
    process: Child,
}

impl Watchdog {
    pub(super) fn start() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("watchdog").stdin(reader).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { pipe: Some(writer), process: command.process_group(0).spawn()? })
    }

    pub(super) fn watch(&mut self, group: Pid) {
        self.tell(group.as_raw());
    }

    pub(super) fn forget(&mut self, group: Pid) {
        self.tell(-group.as_raw());
    }

    fn tell(&mut self, number: i32) {
        // In one write, so that a kill cannot leave half an id behind.
        _ = self.pipe.as_mut().map(|pipe| pipe.write_all(format!("{number}\n").as_bytes()));
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.pipe = None;
        _ = self.process.wait();
    }
}

/// The watchdog's own side.
pub(crate) fn keep_watch() {
    let mut groups = HashSet::new();
    for number in io::stdin().lines().map_while(|line| line.ok()?.parse::<i32>().ok()) {
        if number > 1 {
            groups.insert(number);
        } else {
            groups.remove(&number.saturating_neg());
        }
    }
    groups.into_iter().for_each(|group| _ = killpg(Pid::from_raw(group), Signal::SIGKILL));
}
