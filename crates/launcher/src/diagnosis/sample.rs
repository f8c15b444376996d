//! Reads where this node's workers are, with py-spy.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use musterpoint_proto::relay::message::Target;
use musterpoint_proto::status::Ranks;
use musterpoint_util::{deadline_in, timeout_at};
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::Instant;

use super::stacks::{Location, Sample};
use crate::message::{FromNode, Message};
use crate::process::spawn::Spawner;
use crate::process::table::WorkerTable;
use crate::process::tree::{self, ProcessInfo};
use crate::text::cut;

/// Further questions are dropped while this many are being answered.
const MAX_QUESTIONS: usize = 2;
const AT_ONCE: usize = 8;
/// These keep one node's answer within one message.
const MAX_PLACES: usize = 64;
const MAX_FRAMES: usize = 64;
const MAX_FRAME_LEN: usize = 256;
/// A worker is not paused while it is read, so a read of one that is running can fail.
const ATTEMPTS: usize = 3;

/// The parts of py-spy's JSON that are used. No variable is among them, and none is asked for.
#[derive(Deserialize)]
struct Thread {
    os_thread_id: Option<i32>,
    thread_name: Option<String>,
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
    filename: String,
    short_filename: Option<String>,
    line: u32,
}

impl Frame {
    /// Whether it is in an installed package, in Python's own library, or in no file at all.
    fn is_in_library(&self) -> bool {
        let places =
            ["/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3", "<frozen "];
        places.iter().any(|place| self.filename.contains(place))
    }

    fn describe(self) -> String {
        let Self { name, filename, short_filename, line } = self;
        cut(&format!("{name} ({}:{line})", short_filename.unwrap_or(filename)), MAX_FRAME_LEN)
    }
}

/// Answers questions for stacks.
pub(crate) struct Sampler {
    table: WorkerTable,
    spawner: Spawner,
    /// Each with whoever has asked.
    pub(crate) answers: FuturesUnordered<LocalBoxFuture<'static, (Target, Message)>>,
}

impl Sampler {
    pub(crate) fn new(table: WorkerTable, spawner: Spawner) -> Self {
        Self { table, spawner, answers: FuturesUnordered::new() }
    }

    /// A node that is in no round gives no answer.
    pub(crate) fn ask(&mut self, asker: u64, patience: Duration) {
        let place = self.table.lock().place.filter(|_| self.answers.len() < MAX_QUESTIONS);
        let Some((round, node)) = place else { return };
        let (table, spawner) = (self.table.clone(), self.spawner.clone());
        self.answers.push(Box::pin(async move {
            let sample = sample(&table, &spawner, patience).await;
            (Target::Client(asker), Message::FromNode(node, FromNode::Stacks { round, sample }))
        }));
    }
}

async fn sample(table: &WorkerTable, spawner: &Spawner, patience: Duration) -> Sample {
    let deadline = deadline_in(patience);
    let workers: Vec<_> = table.lock().all.iter().map(|w| (w.rank, w.pid, w.exit)).collect();
    let places = workers.into_iter().map(async |(rank, pid, exit)| {
        let place = match (exit, exit.is_none().then(|| script_of(pid)).flatten()) {
            (Some((exit, _)), _) => Location::Exited(exit),
            (None, Some(script)) => locate(&script, spawner, deadline).await,
            (None, None) => unreadable("unknown", "the process cannot be found".into()),
        };
        (place, rank)
    });
    let places: Vec<_> =
        futures::stream::iter(Vec::from_iter(places)).buffer_unordered(AT_ONCE).collect().await;

    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    for (mut place, rank) in places {
        if by_place.len() >= MAX_PLACES && !by_place.contains_key(&place) {
            place =
                unreadable("elsewhere", format!("its node has over {MAX_PLACES} different ones"));
        }
        by_place.entry(place).or_default().push(rank);
    }
    by_place.into_iter().map(|(place, ranks)| (place, Ranks::from_iter(ranks))).collect()
}

/// Under a wrapper, the first Python of the worker's group is the script, and later ones are its helpers.
fn script_of(worker: Pid) -> Option<ProcessInfo> {
    let group = tree::with_descendants(worker).into_iter();
    let group = group.filter(|process| process.group == worker && !process.is_exiting);
    group.min_by_key(|p| (!p.name.starts_with("python"), p.pid != worker, p.started))
}

async fn locate(process: &ProcessInfo, spawner: &Spawner, deadline: Instant) -> Location {
    let mut result = Err(String::new());
    for _ in 0..ATTEMPTS {
        result = frames(process.pid, spawner, deadline).await;
        if result.is_ok() || process.state != 'R' {
            break;
        }
    }
    let state = match process.state {
        'R' => "running",
        'S' => "sleeping",
        'D' => "stuck in the kernel",
        'T' | 't' => "suspended",
        _ => "alive",
    };
    let is_suspended = matches!(process.state, 'T' | 't');
    match result {
        Ok(frames) => Location::Frames {
            own_frame: frames.iter().position(|frame| !frame.is_in_library()).unwrap_or(0),
            frames: frames.into_iter().map(Frame::describe).collect(),
            is_suspended,
        },
        Err(reason) => Location::Unreadable {
            state: format!("{}, {state}", process.name),
            reason,
            is_suspended,
        },
    }
}

fn unreadable(state: &str, reason: String) -> Location {
    Location::Unreadable { state: state.into(), reason, is_suspended: false }
}

async fn frames(pid: Pid, spawner: &Spawner, deadline: Instant) -> Result<Vec<Frame>, String> {
    let (json, errors) =
        py_spy(pid, spawner, deadline).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                "py-spy is not on the launcher's PATH; `pip install py-spy` adds it".into()
            }
            _ => format!("py-spy: {error}"),
        })?;
    let mut threads: Vec<Thread> = serde_json::from_slice(&json).map_err(|_| {
        let errors = String::from_utf8_lossy(&errors);
        let reason =
            errors.lines().find(|line| !line.trim().is_empty()).unwrap_or("it has printed nothing");
        format!("py-spy: {}", cut(reason.trim_start_matches("Error: "), MAX_FRAME_LEN))
    })?;
    let is_main = |thread: &Thread| {
        thread.os_thread_id == Some(pid.as_raw())
            || thread.thread_name.as_deref() == Some("MainThread")
    };
    // Python lists its oldest thread last.
    threads.sort_by_key(is_main);
    let frames = threads.pop().map_or(Vec::new(), |thread| thread.frames);
    match frames.is_empty() {
        true => Err("it is running no Python code".into()),
        false => Ok(frames.into_iter().take(MAX_FRAMES).collect()),
    }
}

/// Its stdout and stderr. The launcher reaps every child, so the end of those is the only sign of its exit.
async fn py_spy(pid: Pid, spawner: &Spawner, deadline: Instant) -> io::Result<(Vec<u8>, Vec<u8>)> {
    if Instant::now() >= deadline {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut command = Command::new("py-spy");
    command
        .args(["dump", "--json", "--nonblocking", "--pid", &pid.to_string()])
        .env_remove("RUST_LOG");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = timeout_at(deadline, spawner.run(move || command.spawn())).await??;
    let read = async |pipe: Option<OwnedFd>| {
        let mut bytes = Vec::new();
        pipe::Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?)?
            .read_to_end(&mut bytes)
            .await?;
        io::Result::Ok(bytes)
    };
    let spy = Pid::from_raw(child.id() as i32);
    let reading = futures::future::try_join(
        read(child.stdout.map(Into::into)),
        read(child.stderr.map(Into::into)),
    );
    timeout_at(deadline, reading).await.inspect_err(|_| _ = kill(spy, SIGKILL))?
}
