//! Starts a worker so that it cannot outlive the launcher, and says why one did not start.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{io, thread};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SIGCHLD, kill};
use nix::unistd::{Pid, getpid, getppid, setpgid, setsid};
use tokio::sync::oneshot;

use super::watchdog::{OWNERS, Watchdog, WatchdogSender};

/// What a worker has for stdin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Input {
    Nothing,
    /// The launcher's, with the terminal if that is one.
    Attached,
    /// The launcher's, which every worker may read. In a new session, none is stopped for that.
    Shared,
}

impl Input {
    pub(crate) fn open(self) -> io::Result<OwnedFd> {
        match self {
            Self::Nothing => Ok(File::open("/dev/null")?.into()),
            Self::Attached | Self::Shared => io::stdin().as_fd().try_clone_to_owned(),
        }
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// A thread that starts processes, since that waits for the disk that has the program. Linux kills
/// the workers when this thread ends, which it does with the last clone of this.
#[derive(Clone)]
pub(crate) struct Spawner {
    tasks: mpsc::Sender<Task>,
    /// How many tasks are not complete.
    busy: Arc<AtomicUsize>,
    watchdog: WatchdogSender,
    owners: Arc<OsStr>,
    /// The limits on open files that the launcher was started with, which its children get.
    file_limit: (rlim_t, rlim_t),
}

impl Spawner {
    pub(super) fn start(watchdog: &Watchdog) -> io::Result<Self> {
        let ((tasks, queued), file_limit) =
            (mpsc::channel::<Task>(), getrlimit(Resource::RLIMIT_NOFILE)?);
        thread::Builder::new()
            .name("spawner".into())
            .spawn(|| queued.into_iter().for_each(|task| task()))?;
        let (owners, watchdog) = (watchdog.owners.as_os_str().into(), watchdog.sender().clone());
        Ok(Self { tasks, busy: Arc::default(), watchdog, owners, file_limit })
    }

    /// While it is not, a child that has failed to start is the thread's own to reap.
    pub(super) fn is_idle(&self) -> bool {
        self.busy.load(Ordering::Acquire) == 0
    }

    /// Starts a child that leads a process group, unless it is past `not_after` by then. It has
    /// `inherited` under the same number.
    pub(crate) fn spawn(
        &self,
        mut command: Command,
        input: Input,
        not_after: Option<Instant>,
        inherited: Option<OwnedFd>,
    ) -> impl Future<Output = io::Result<Pid>> + use<> {
        command.env(OWNERS, &*self.owners);
        let (file_limit, watchdog) = (self.file_limit, self.watchdog.clone());
        self.run(move || spawn(command, (input, not_after, inherited), file_limit, watchdog))
    }

    /// The same for one that is no part of a round. `note` has it before anyone may reap it.
    pub(super) fn spawn_helper<F: FnOnce(Pid) + Send + 'static>(
        &self,
        mut command: Command,
        note: F,
    ) -> impl Future<Output = io::Result<Pid>> + use<F> {
        command.env(OWNERS, &*self.owners);
        let (file_limit, watchdog) = (self.file_limit, self.watchdog.clone());
        let how = (Input::Nothing, None, None);
        let spawning =
            self.run(move || spawn(command, how, file_limit, watchdog).inspect(|&pid| note(pid)));
        // Its own SIGCHLD may have come while it could not be reaped.
        async { spawning.await.inspect(|_| _ = kill(getpid(), SIGCHLD)) }
    }

    pub(crate) fn run<T: Send + 'static, F: FnOnce() -> io::Result<T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = io::Result<T>> + use<T, F> {
        let ((done, result), busy) = (oneshot::channel(), Arc::clone(&self.busy));
        busy.fetch_add(1, Ordering::AcqRel);
        _ = self.tasks.send(Box::new(move || {
            let result = work();
            busy.fetch_sub(1, Ordering::AcqRel);
            _ = done.send(result);
        }));
        async {
            result
                .await
                .map_err(|_| io::Error::other("the thread that starts processes has panicked"))?
        }
    }
}

fn spawn(
    mut command: Command,
    (input, not_after, inherited): (Input, Option<Instant>, Option<OwnedFd>),
    file_limit: (rlim_t, rlim_t),
    watchdog: WatchdogSender,
) -> io::Result<Pid> {
    let (launcher, in_child) = (getpid(), watchdog.clone());
    let prepare = move || {
        match input {
            Input::Shared => drop(setsid()?),
            Input::Nothing | Input::Attached => setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
        }
        // The child does this itself, since the launcher may be killed right after the fork.
        in_child.register(getpid());
        // The launcher may have been frozen, and the watchdog may have acted before it knew of this one.
        if not_after.is_some_and(|at| Instant::now() >= at) {
            return Err(Errno::ETIMEDOUT.into());
        }
        // For when the watchdog is killed too.
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?;
        // Lets our py-spy read it where only ancestors may. The call fails where anyone may.
        // SAFETY: it takes only integers.
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code, reason = "nix does not wrap PR_SET_PTRACER")]
        unsafe {
            nix::libc::prctl(
                nix::libc::PR_SET_PTRACER,
                launcher.as_raw() as nix::libc::c_ulong,
                0,
                0,
                0,
            )
        };
        if let Some(descriptor) = &inherited {
            fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        if getppid() != launcher {
            return Err(Errno::ESRCH.into());
        }
        Ok(setrlimit(Resource::RLIMIT_NOFILE, file_limit.0, file_limit.1)?)
    };
    // SAFETY: between fork and exec, the closure only makes system calls. It takes no lock and
    // allocates nothing.
    #[allow(unsafe_code, reason = "std has no other way to run code in the child")]
    unsafe {
        command.pre_exec(prepare)
    };
    watchdog.announce();
    let child = command.spawn().inspect_err(|_| watchdog.retract())?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// Adds the program, and the likely remedy.
pub(crate) fn explain(error: io::Error, program: &OsStr, workers: usize) -> io::Error {
    let program = Path::new(program);
    let shown = program.display();
    let hint = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE) => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            format!(
                "; {workers} workers need more than the limit of {limit} open files, which `ulimit -Hn` raises"
            )
        }
        Some(Errno::ENOENT | Errno::EACCES | Errno::ENOEXEC) if program.is_file() => {
            match program.extension() {
                Some(extension) if extension == "py" => {
                    format!("; to run a script, put `python` first: python {shown}")
                }
                _ if program.components().count() == 1 => {
                    format!("; for the file in this folder, write ./{shown}")
                }
                _ => String::new(),
            }
        }
        _ => String::new(),
    };
    io::Error::other(format!("cannot start {program:?}: {error}{hint}"))
}
