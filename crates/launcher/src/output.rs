//! Forwards the workers' output to the console and to files.
//!
//! A task reads each pipe, and each destination has a thread that writes. So one that is slow holds
//! up the workers that write to it, and nothing else.

mod console;
mod latest;
pub(crate) mod logs;
mod patterns;
mod reader;
mod transcript;
mod writer;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

pub(crate) use self::patterns::Patterns;
use self::patterns::Scanner;
pub use self::patterns::check_pattern;
pub(crate) use self::transcript::Transcript;
pub(crate) use self::writer::PREFIX;
use self::writer::Writers;

/// How many chunks of the running workers' stdout may be unwritten, and as many of their stderr.
const CHUNKS_IN_FLIGHT: usize = 16;
/// What stopped workers have left in their pipes is queued without waiting. Once that adds up to
/// this many bytes, further workers wait to be started.
const MAX_BACKLOG: usize = 64 << 20;
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// Where one stream of one worker goes.
#[derive(Debug)]
pub(crate) struct Route {
    stream: Stream,
    console: Display,
    /// Gets the bytes as they are.
    file: Option<PathBuf>,
    /// Gets those of the console's lines that contain one of these texts.
    excerpt: Option<(PathBuf, Vec<String>)>,
}

/// How a stream reaches the console.
#[derive(Debug)]
enum Display {
    Hidden,
    /// The launcher does not even read it.
    Discarded,
    /// The worker has the launcher's own descriptor.
    Direct,
    /// Line by line, each with this prefix.
    Prefixed(String),
}

/// Whole lines from one route, and perhaps the start of another.
struct Chunk {
    route: Arc<Route>,
    bytes: Vec<u8>,
    /// Whether the route's last chunk ended within a line.
    continues: bool,
    is_last: bool,
}

pub(crate) struct Output {
    writers: Arc<Writers>,
    /// By stream.
    room: [Arc<Semaphore>; 2],
    readers: JoinSet<()>,
    is_draining: watch::Sender<bool>,
    pub(crate) patterns: Arc<Patterns>,
}

impl Route {
    fn to_console(stream: Stream, console: Display) -> Self {
        Self { stream, console, file: None, excerpt: None }
    }

    /// The worker's descriptor, and our end of it if that is a pipe.
    fn open(&self) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let worker = match (&self.console, &self.file, self.stream) {
            (Display::Direct, _, Stream::Stdout) => io::stdout().as_fd().try_clone_to_owned()?,
            (Display::Direct, _, Stream::Stderr) => io::stderr().as_fd().try_clone_to_owned()?,
            (Display::Discarded, ..) => File::create("/dev/null")?.into(),
            _ => return io::pipe().map(|(ours, worker)| (worker.into(), Some(ours.into()))),
        };
        Ok((worker, None))
    }
}

impl Output {
    /// From now on, log lines take their turn on stderr too.
    pub(crate) fn start(patterns: Patterns) -> io::Result<Self> {
        let writers = Writers::start()?;
        let for_logs = Arc::clone(&writers);
        crate::log::redirect(move |line| for_logs.say("", line));
        let room = [(); 2].map(|()| Arc::new(Semaphore::new(CHUNKS_IN_FLIGHT)));
        Ok(Self {
            writers,
            room,
            readers: JoinSet::new(),
            is_draining: watch::Sender::new(false),
            patterns: Arc::new(patterns),
        })
    }

    pub(crate) fn forward(
        &mut self,
        pipe: OwnedFd,
        route: Route,
        transcript: &Arc<Transcript>,
    ) -> io::Result<()> {
        let reader = reader::Reader {
            pipe: pipe::Receiver::from_owned_fd(pipe)?,
            room: Arc::clone(&self.room[route.stream as usize]),
            route: Arc::new(route),
            transcript: Arc::clone(transcript),
            scanner: Scanner::new(Arc::clone(&self.patterns)),
            writers: Arc::clone(&self.writers),
            is_draining: self.is_draining.subscribe(),
        };
        self.readers.spawn(reader.run());
        Ok(())
    }

    /// Queues a message of the launcher's own for stderr, with `prefix` before each line.
    pub(crate) fn say(&self, prefix: &str, text: &str) {
        self.writers.say(prefix, text.as_bytes());
    }

    pub(crate) fn say_error(&self, text: &str) {
        self.say("", &format!("{} error: {text}", crate::text::time_of_day(0.0)));
    }

    /// Queues work on files, which comes after what is queued for them. Its error is reported.
    pub(crate) fn with_files(&self, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
        self.writers.with_files(Box::new(work));
    }

    /// Queues what the workers have left in their pipes. They must have ended. It waits for no
    /// destination.
    pub(crate) async fn drain(&mut self) {
        self.is_draining.send_replace(true);
        std::mem::take(&mut self.readers).join_all().await;
        self.is_draining.send_replace(false);
    }

    /// Waits until the output of earlier rounds leaves room for that of another.
    pub(crate) fn has_room(&self) -> impl Future<Output = ()> + use<> {
        let writers = Arc::clone(&self.writers);
        async move {
            while writers.backlog().map(|(_, bytes)| bytes).sum::<usize>() > MAX_BACKLOG {
                tokio::time::sleep(BACKLOG_POLL_INTERVAL).await;
            }
        }
    }

    /// Waits until all that is queued has been dealt with, and gives whether none of it was lost.
    pub(crate) fn flush(&self) -> impl Future<Output = bool> + use<> {
        Arc::clone(&self.writers).flush()
    }

    /// Says what is still unwritten, and gives stderr at most `time` to take that.
    pub(crate) async fn abandon(&self, time: Duration) {
        for (destination, bytes) in self.writers.backlog().filter(|&(_, bytes)| bytes > 0) {
            let size = bytesize::ByteSize(bytes as u64);
            let text =
                format!("up to {size} of output is lost, since {destination} has not taken it");
            self.say(PREFIX, &text);
        }
        _ = tokio::time::timeout(time, self.writers.flush_stderr()).await;
    }
}
