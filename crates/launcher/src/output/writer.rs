//! The threads that write, however slow or broken each destination is.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};

use musterpoint_util::lock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::console::Console;
use super::{Chunk, Display, Route, Stream};
use crate::log::MAX_QUEUED;
use crate::process::terminal;
use crate::text::time_of_day;

/// Before each line of the launcher's own.
pub(crate) const PREFIX: &str = "musterpoint: ";

const STDERR: usize = 0;
const STDOUT: usize = 1;
const FILES: usize = 2;
const NAMES: [&str; 3] = ["stderr", "stdout", "the disk"];

type FileWork = Box<dyn FnOnce() -> io::Result<()> + Send>;

pub(super) struct Writers {
    /// By destination. Each has its queue, and the bytes that are in it.
    queues: [(mpsc::Sender<Task>, AtomicUsize); 3],
    /// If stdout and stderr lead to the same place, they share a thread, so that lines stay whole.
    are_one: bool,
    /// The bytes of the launcher's own messages in the queue, and how many found no room there.
    messages: Mutex<(usize, usize)>,
    /// The destinations whose failure has been reported.
    failed: Mutex<HashSet<String>>,
}

enum Task {
    /// The permit is given back when the last destination has written the chunk.
    Write(Arc<(Chunk, Option<OwnedSemaphorePermit>)>),
    Say(Chunk),
    Run(FileWork),
    Flush(oneshot::Sender<()>),
}

/// What one thread keeps.
#[derive(Default)]
struct Writer {
    console: Console,
    files: HashMap<PathBuf, File>,
}

impl Writers {
    pub(super) fn start() -> io::Result<Arc<Self>> {
        let identity = |fd: BorrowedFd<'_>| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let are_one = identity(io::stdout().as_fd()) == identity(io::stderr().as_fd());
        let [(a, stderr), (b, stdout), (c, files)] = [(); 3].map(|()| mpsc::channel());
        let queues = [a, b, c].map(|queue| (queue, AtomicUsize::new(0)));
        let writers = Arc::new(Self {
            queues,
            are_one,
            messages: Mutex::default(),
            failed: Mutex::default(),
        });
        for (index, tasks) in [stderr, stdout, files].into_iter().enumerate() {
            let writers = Arc::clone(&writers);
            std::thread::Builder::new()
                .name("output".into())
                .spawn(move || writers.run(index, tasks))?;
        }
        Ok(writers)
    }

    pub(super) fn write(&self, chunk: Chunk, permit: Option<OwnedSemaphorePermit>) {
        let Route { stream, console, file, excerpt } = &*chunk.route;
        let is_shown = matches!(console, Display::Prefixed(_));
        let console = if *stream == Stream::Stdout && !self.are_one { STDOUT } else { STDERR };
        let destinations =
            [is_shown.then_some(console), (file.is_some() || excerpt.is_some()).then_some(FILES)];
        let shared = Arc::new((chunk, permit));
        for index in destinations.into_iter().flatten() {
            self.queues[index].1.fetch_add(shared.0.bytes.len(), Relaxed);
            self.send(index, Task::Write(Arc::clone(&shared)));
        }
    }

    /// While stderr takes nothing, messages beyond a limit are counted and dropped.
    pub(super) fn say(&self, prefix: &str, text: &[u8]) {
        let (queued, dropped) = &mut *lock(&self.messages);
        if *queued > MAX_QUEUED {
            return *dropped += 1;
        }
        let note = crate::log::dropped_note(std::mem::take(dropped));
        let note = note.as_ref().map(|note| (PREFIX, note.as_bytes()));
        for (prefix, text) in note.into_iter().chain([(prefix, text)]) {
            // Log lines have their own time, and no prefix.
            let prefix = if prefix.is_empty() {
                String::new()
            } else {
                format!("{} {prefix}", time_of_day(0.0))
            };
            let route = Arc::new(Route::to_console(Stream::Stderr, Display::Prefixed(prefix)));
            *queued += text.len();
            self.send(
                STDERR,
                Task::Say(Chunk { route, bytes: text.into(), continues: false, is_last: true }),
            );
        }
    }

    pub(super) fn with_files(&self, work: FileWork) {
        self.send(FILES, Task::Run(work));
    }

    /// Each destination, with the bytes of the workers' that it has yet to take.
    pub(super) fn backlog(&self) -> impl Iterator<Item = (&'static str, usize)> {
        NAMES.into_iter().zip(self.queues.iter().map(|(_, bytes)| bytes.load(Relaxed)))
    }

    /// Gives whether everything was written. Stderr comes last, since it reports on the others.
    pub(super) async fn flush(self: Arc<Self>) -> bool {
        let mut is_whole = true;
        for index in [FILES, STDOUT, STDERR] {
            is_whole &= self.flush_one(index).await;
        }
        is_whole && lock(&self.failed).is_empty()
    }

    pub(super) async fn flush_stderr(&self) {
        self.flush_one(STDERR).await;
    }

    /// Gives `false` if the thread has panicked.
    async fn flush_one(&self, index: usize) -> bool {
        let (done, is_done) = oneshot::channel();
        self.send(index, Task::Flush(done));
        is_done.await.is_ok()
    }

    fn send(&self, index: usize, task: Task) {
        _ = self.queues[index].0.send(task);
    }

    fn run(&self, index: usize, tasks: mpsc::Receiver<Task>) {
        _ = terminal::allow_in_background();
        let mut writer = Writer::default();
        for task in tasks {
            match task {
                Task::Write(shared) => {
                    match index {
                        FILES => writer.write_files(&shared.0, self),
                        _ => writer.write_console(&shared.0, self),
                    }
                    self.queues[index].1.fetch_sub(shared.0.bytes.len(), Relaxed);
                }
                Task::Say(chunk) => {
                    writer.write_console(&chunk, self);
                    lock(&self.messages).0 -= chunk.bytes.len();
                }
                Task::Run(work) => {
                    if let Err(error) = work() {
                        self.say(PREFIX, format!("cannot save the report: {error}").as_bytes());
                    }
                }
                Task::Flush(done) => _ = done.send(()),
            }
        }
    }

    /// The job goes on without that destination. A reader that has gone, like `head`, is no fault.
    fn check(&self, result: io::Result<()>, destination: impl std::fmt::Display) {
        if let Err(error) = result
            && error.kind() != io::ErrorKind::BrokenPipe
            && lock(&self.failed).insert(destination.to_string())
        {
            let text = format!("cannot write to {destination}, so output is lost: {error}");
            self.say(PREFIX, text.as_bytes());
        }
    }
}

impl Writer {
    fn write_console(&mut self, chunk: &Chunk, writers: &Writers) {
        let Display::Prefixed(prefix) = &chunk.route.console else { return };
        let text = self.console.format(chunk, prefix);
        match chunk.route.stream {
            Stream::Stdout => writers.check(write_all(io::stdout().as_fd(), &text), "stdout"),
            Stream::Stderr => writers.check(write_all(io::stderr().as_fd(), &text), "stderr"),
        }
    }

    fn write_files(&mut self, chunk: &Chunk, writers: &Writers) {
        let Route { console, file, excerpt, .. } = &*chunk.route;
        let whole = file.as_ref().map(|path| (path, chunk.bytes.clone()));
        let excerpt = excerpt.as_ref().map(|(path, texts)| {
            let Display::Prefixed(prefix) = console else { return (path, Vec::new()) };
            let is_wanted =
                |line: &&[u8]| texts.iter().any(|t| String::from_utf8_lossy(line).contains(t));
            let lines = chunk.bytes.split_inclusive(|&byte| byte == b'\n').filter(is_wanted);
            (path, lines.flat_map(|line| [prefix.as_bytes(), line].concat()).collect())
        });
        for (path, bytes) in whole.into_iter().chain(excerpt) {
            writers.check(
                self.open(path).and_then(|file| write_all(file.as_fd(), &bytes)),
                path.display(),
            );
            if chunk.is_last {
                self.files.remove(path);
            }
        }
    }

    /// Appends, so that no earlier run's log is lost. One that could not be opened is tried again.
    fn open(&mut self, path: &Path) -> io::Result<&File> {
        Ok(match self.files.entry(path.into()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => {
                path.parent().map(std::fs::create_dir_all).transpose()?;
                closed.insert(File::options().create(true).append(true).open(path)?)
            }
        })
    }
}

/// Whoever shares the descriptor may have made it non-blocking.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EAGAIN) => {
                _ = poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], PollTimeout::NONE)
            }
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
