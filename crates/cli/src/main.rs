//! The `musterpoint` command.

mod allocator;
#[cfg(unix)]
mod config;
mod failure;
#[cfg(unix)]
mod hold;
mod http;
mod inherit;
mod join;
mod kv;
mod location;
mod metrics;
mod options;
mod page;
#[cfg(unix)]
mod policy;
mod probe;
#[cfg(unix)]
mod run;
mod serve;
#[cfg(unix)]
mod stacks;
mod status;
mod steer;
mod tls;
#[cfg(unix)]
mod torchrun;
mod watch;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use musterpoint_launcher::{LogThread, LogWriter};
use tracing_subscriber::EnvFilter;

use crate::failure::{Failure, Result};
use crate::options::StoreOptions;

/// Processes that start in any order find each other, or learn who is missing and why.
#[derive(Parser)]
#[command(
    name = "musterpoint",
    version,
    after_help = "\
Examples:
  musterpoint run -n 4 -- python train.py        Four local ranks around a fresh store
  musterpoint torchrun --nnodes 2 ... train.py   A torchrun command line, as it is
  musterpoint join job-7 --size 80               Meet 79 others, or learn who is missing
  musterpoint register db node-3:5432 -- ./db    List a service for as long as it runs
  musterpoint lock backup -- ./backup            Run one at a time, across machines
  musterpoint status --watch                     See who waits for what
  musterpoint drain gpu-17 --job training        Take a host out of a job
  musterpoint serve --listen 127.0.0.1:29500     A store for PyTorch or anything else
  musterpoint kv get leader --timeout 1m         Wait for a key and print its value
  musterpoint probe db:5432 --timeout 30s        Wait for any TCP service

Results go to stdout and logs to stderr; RUST_LOG sets the log level.
The exit code is 0 for success, 1 for failure and 2 for wrong usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    store: StoreOptions,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Args),
    #[cfg(unix)]
    Run(Box<run::Args>),
    #[cfg(unix)]
    Torchrun(torchrun::Args),
    Join(join::Args),
    #[cfg(unix)]
    Register(hold::RegisterArgs),
    Watch(watch::Args),
    #[cfg(unix)]
    Lock(hold::LockArgs),
    Status(status::Args),
    #[cfg(unix)]
    Stacks(stacks::Args),
    Stop(steer::StopArgs),
    Restart(steer::RestartArgs),
    Drain(steer::DrainArgs),
    Kv(kv::Args),
    Probe(probe::Args),
    /// Print the secret by which stores know their owner on other hosts, and make it if there is none
    #[command(after_help = "\
It is $MUSTERPOINT_TOKEN, or else in the file musterpoint/token under $XDG_CONFIG_HOME or ~/.config.
Hosts that share a home folder need no set-up. On others, set the variable or copy the file.")]
    Token,
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(musterpoint completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Started by `run`, `register` and `lock`, and of no use by itself
    #[cfg(unix)]
    #[command(hide = true)]
    Watchdog,
}

fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_env_filter(log_filter())
        .with_ansi(io::stderr().is_terminal() && options::variable("NO_COLOR").is_none())
        .with_target(false)
        .with_writer(LogWriter::default)
        .log_internal_errors(false)
        .init();
    words().map(Cli::parse_from).and_then(execute).unwrap_or_else(Failure::report)
}

/// The command line, with the flags of `run --config`.
fn words() -> Result<Vec<OsString>> {
    let words = Vec::from_iter(std::env::args_os());
    #[cfg(unix)]
    let words = config::merge(words, Cli::command(), Some("run"))?;
    Ok(words)
}

/// `RUST_LOG`. It takes any word that is no level for a module, and may be meant for the workers, so
/// it changes only what it names.
fn log_filter() -> EnvFilter {
    let text = options::variable("RUST_LOG").unwrap_or_default();
    let directives = text.split(',').map(|directive| match directive.trim() {
        word if word.eq_ignore_ascii_case("warning") => "warn",
        word if ["critical", "fatal"].contains(&&*word.to_lowercase()) => "error",
        other => other,
    });
    EnvFilter::builder()
        .parse_lossy(Vec::from_iter(["info"].into_iter().chain(directives)).join(","))
}

fn execute(Cli { command, store }: Cli) -> Result<ExitCode> {
    match command {
        Command::Serve(args) => {
            // Before the runtime opens descriptors of its own, one of which could have that number.
            let inherited = args.inherited_socket()?;
            allocator::return_freed_memory();
            let _logs = LogThread::start()?;
            block_on(serve::serve(args, inherited, store.tls.security()?))?;
        }
        #[cfg(unix)]
        Command::Run(args) => return block_on(run::run(*args, store)),
        #[cfg(unix)]
        Command::Torchrun(args) => return block_on(torchrun::torchrun(args, store)),
        #[cfg(unix)]
        Command::Watchdog => musterpoint_launcher::run_watchdog(),
        Command::Join(args) => block_on_client(join::join(args, store))?,
        #[cfg(unix)]
        Command::Register(args) => return block_on(hold::register(args, store)),
        Command::Watch(args) => block_on_client(watch::watch(args, store))?,
        #[cfg(unix)]
        Command::Lock(args) => return block_on(hold::lock(args, store)),
        Command::Status(args) => block_on_client(status::status(args, store))?,
        #[cfg(unix)]
        Command::Stacks(args) => block_on_client(stacks::stacks(args, store))?,
        Command::Stop(args) => block_on_client(steer::stop(args, store))?,
        Command::Restart(args) => block_on_client(steer::restart(args, store))?,
        Command::Drain(args) => block_on_client(steer::drain(args, store))?,
        Command::Kv(args) => block_on_client(kv::kv(args, store))?,
        Command::Probe(args) => block_on_client(probe::probe(args))?,
        Command::Token => print(musterpoint::store::internal::token_text()? + "\n")?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "musterpoint", &mut script);
            print(script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// One thread serves best: the store's work is mostly system calls, and its state has one lock.
fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// For the commands that have nothing to clean up, and so catch no signal themselves.
fn block_on_client(command: impl Future<Output = Result>) -> Result {
    musterpoint_launcher::signals::exit_on_stop_if_init()?;
    block_on(command)
}

/// Writes a result. Unlike `print!`, it does not panic when the reader has gone.
fn print(bytes: impl AsRef<[u8]>) -> Result {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Failure::ReaderGone),
        written => Ok(written?),
    }
}

/// JSON that is safe on a terminal too: the format itself requires only the first 32 control
/// characters to be escaped.
fn json_line(value: &impl serde::Serialize) -> Result<String> {
    let mut line = String::new();
    for c in serde_json::to_string(value)?.chars() {
        if c.is_control() { line += &format!("\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    Ok(line + "\n")
}
