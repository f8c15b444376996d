//! `register` and `lock`, which each run a command.

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use musterpoint::rendezvous::{Error, Registry, WaitLimit};
use musterpoint_launcher::{Hold, Holder, LogThread};

use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, duration, name};

const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// List a value under a name for as long as a command runs
#[derive(clap::Args)]
#[command(after_help = "\
The entry is made before the command starts. It goes when the command exits or is told to stop, and
when this process is killed, frozen or cut off. The exit code is the command's.

Examples:
  musterpoint register db node-3:5432 -- postgres -D /data
  musterpoint register db node-3:5432        Until SIGTERM or Ctrl-C")]
pub(crate) struct RegisterArgs {
    #[arg(value_parser = name)]
    name: String,
    /// Any text. For clients that connect by name, it is HOST:PORT
    #[arg(value_parser = value)]
    value: String,
    /// How long to wait for the store
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    silence: Silence,
    /// The program and its arguments, after `--`
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// Run a command while no other holds the same lock
#[derive(clap::Args)]
#[command(after_help = "\
The command finds in MUSTERPOINT_FENCE a number that is higher than any earlier holder's. If the lock is
lost, the command is killed before another gets it. The exit code is the command's, or 1 if that did not
run, or succeeded without the lock.

Examples:
  musterpoint lock migrations --timeout 10m -- ./migrate
  musterpoint lock backup --try -- ./backup
  musterpoint lock scheduler --value node-3:8000 -- ./scheduler")]
pub(crate) struct LockArgs {
    #[arg(value_parser = name)]
    name: String,
    /// What watchers see as the leader's value meanwhile
    #[arg(long, value_parser = value)]
    value: Option<String>,
    /// Fail at once if another holds the lock
    #[arg(long = "try")]
    is_try: bool,
    /// How long to wait [default: 30s for the store, and no limit for other holders]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    silence: Silence,
    /// The program and its arguments, after `--`
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
struct Silence {
    /// How long this process may be frozen or cut off before it counts as gone
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    silence: Duration,
}

pub(crate) async fn register(args: RegisterArgs, options: StoreOptions) -> Result<ExitCode> {
    let RegisterArgs { name, value, timeout, silence, command } = args;
    let hold = async |registry: &Registry| registry.register(&name, value).await.map(Hold::Entry);
    run(&options, silence, timeout, hold, &command).await
}

pub(crate) async fn lock(args: LockArgs, options: StoreOptions) -> Result<ExitCode> {
    let LockArgs { name, value, is_try, timeout, silence, command } = args;
    let (limit, for_store) = match timeout {
        _ if is_try => (WaitLimit::Try, timeout.unwrap_or(STORE_TIMEOUT)),
        Some(timeout) => (WaitLimit::Within(timeout), Duration::MAX),
        None => (WaitLimit::Unlimited, STORE_TIMEOUT),
    };
    let hold = async |registry: &Registry| {
        registry.acquire(&name, value.unwrap_or_default(), limit).await.map(Hold::Lock)
    };
    run(&options, silence, for_store, hold, &command).await
}

async fn run(
    options: &StoreOptions,
    Silence { silence }: Silence,
    timeout: Duration,
    hold: impl AsyncFnOnce(&Registry) -> std::result::Result<Hold, Error>,
    command: &[OsString],
) -> Result<ExitCode> {
    // Heartbeats must go on while nobody reads stderr.
    let (_logs, holder) = (LogThread::start()?, Holder::new()?);
    let builder = Registry::builder().silence_timeout(silence).timeout(timeout);
    let registry = options.registry(holder.guard(builder))?;
    let result = holder.run(hold(&registry), command).await;
    registry.flush().await;
    match result {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(Failure::usage(error)),
        result => Ok(result?.into()),
    }
}

/// A value may come from `$(hostname -I)` or a file, with white space around it.
fn value(text: &str) -> std::result::Result<String, &'static str> {
    match text.trim() {
        "" => Err("the value is empty; is a shell variable unset?"),
        value => Ok(value.into()),
    }
}
