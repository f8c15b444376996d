//! Where log lines go. A process that others depend on must not stop because nobody reads its stderr.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

/// The most bytes of its own messages that a process keeps for a stderr that takes none.
pub(crate) const MAX_QUEUED: usize = 1 << 20;
/// How long the last lines get at the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Destination = Box<dyn Fn(&[u8]) + Send + Sync>;

static REDIRECTED: OnceLock<Destination> = OnceLock::new();

/// Writes each log line to stderr, by way of a queue once the process has set one up.
#[derive(Debug, Default)]
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match REDIRECTED.get() {
            Some(queue) => queue(line),
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A thread that writes the log lines. Dropping this waits a moment for those that are queued.
#[derive(Debug)]
pub struct LogThread(mpsc::Sender<Task>);

#[derive(Debug)]
enum Task {
    Write(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

impl LogThread {
    /// Has every [`LogWriter`] use the thread from now on.
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn start() -> io::Result<Self> {
        let ((queue, tasks), queued) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
        let (own, unwritten, dropped) =
            (Self(queue.clone()), Arc::clone(&queued), AtomicUsize::new(0));
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for task in tasks {
                match task {
                    Task::Write(line) => {
                        _ = io::stderr().write_all(&line);
                        unwritten.fetch_sub(line.len(), Relaxed);
                    }
                    Task::Flush(done) => _ = done.send(()),
                }
            }
        })?;
        redirect(move |line| {
            if queued.load(Relaxed) > MAX_QUEUED {
                dropped.fetch_add(1, Relaxed);
                return;
            }
            let note = dropped_note(dropped.swap(0, Relaxed)).unwrap_or_default();
            let text = [note.as_bytes(), line].concat();
            queued.fetch_add(text.len(), Relaxed);
            _ = queue.send(Task::Write(text));
        });
        Ok(own)
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        let (done, is_done) = mpsc::channel();
        _ = self.0.send(Task::Flush(done));
        _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

pub(crate) fn redirect(queue: impl Fn(&[u8]) + Send + Sync + 'static) {
    _ = REDIRECTED.set(Box::new(queue));
}

pub(crate) fn dropped_note(count: usize) -> Option<String> {
    (count > 0).then(|| format!("{count} messages were dropped while stderr took none\n"))
}
