mod family;
mod output;
mod stall;
pub(crate) mod watchdog;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::pin::pin;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use musterpoint::Acceptor;
use musterpoint::store::Server;

use self::family::{Exit, Family};
use self::output::Output;
use crate::failure::{Failure, Result};
use crate::options::{duration, variable};
use crate::os;
use crate::tls::TlsOptions;

/// Start local processes around a fresh store, and stop them all if one fails
#[derive(clap::Args)]
#[command(after_help = "\
Each process gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT,
TORCHELASTIC_USE_AGENT_STORE, TORCHELASTIC_RESTART_COUNT and MUSTERPOINT_STORE.
The exit code is that of the first process to fail, or 128 plus the signal that ended it.

Examples:
  musterpoint run -n 4 -- python train.py
  musterpoint run -n 3 -- musterpoint join demo --card hello")]
pub(crate) struct Args {
    /// The number of processes
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    processes: u16,
    /// Start them all again, with a new store, after up to this many failures
    #[arg(long, value_name = "K", default_value_t = 0)]
    restarts: u32,
    /// Say who waits for what once someone has waited this long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    stall_after: Duration,
    /// How long processes get between SIGTERM and SIGKILL
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration)]
    grace: Duration,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

enum Outcome {
    Succeeded,
    Failed(Exit),
    Interrupted(i32),
}

pub(crate) async fn run(args: Args, tls: TlsOptions) -> Result<ExitCode> {
    let (builder, tls_variables) = (Server::builder().security(tls.security()?), tls.variables()?);
    os::raise_descriptor_limit();
    // SIGHUP is left as it was, so that `nohup` works. If it ends us, the watchdog ends the job.
    let mut stop = pin!(os::stop_signal()?);
    let (mut family, mut output) = (Family::new()?, Output::start());

    let mut attempt = 0;
    let code = loop {
        let store = builder.clone().listen(Acceptor::bind("127.0.0.1:0").await?);
        let mut command = command(&args, attempt, store.local_addr());
        command.envs(tls_variables.clone());
        let outcome = match start(command, args.processes, &mut family, &mut output) {
            Err(failure) => Err(failure),
            Ok(leaders) => Ok(tokio::select! {
                biased;
                number = &mut stop => Outcome::Interrupted(number),
                failed = family.first_failure() => failed.map_or(Outcome::Succeeded, Outcome::Failed),
                never = stall::watch(&store, &leaders, args.stall_after, &output) => match never {},
            }),
        };
        family.stop(args.grace).await;
        unless_stopped(output.drain()).await?;

        match outcome? {
            Outcome::Succeeded => break 0,
            Outcome::Interrupted(number) => break 128 + number,
            Outcome::Failed(exit) if attempt == args.restarts => {
                unless_stopped(output.say(&exit.to_string())).await?;
                break exit.code();
            }
            Outcome::Failed(exit) => {
                attempt += 1;
                let news = format!("{exit}; restart {attempt} of {}", args.restarts);
                unless_stopped(output.say(&news)).await?;
            }
        }
    };
    unless_stopped(output.finish()).await?;
    Ok(ExitCode::from(code as u8))
}

/// Writing waits for whoever reads our output, and a signal must still end that wait.
async fn unless_stopped(writing: impl Future<Output = ()>) -> Result {
    tokio::select! {
        () = writing => Ok(()),
        // The job has been stopped already, and returning would wait for the blocked write.
        number = os::stop_signal()? => std::process::exit(128 + number),
    }
}

/// What every rank of one attempt runs.
fn command(args: &Args, attempt: u32, addr: SocketAddr) -> Command {
    let (mut command, size) = (Command::new(&args.command[0]), args.processes.to_string());
    command
        .args(&args.command[1..])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.envs([
        ("WORLD_SIZE", size.clone()),
        ("LOCAL_WORLD_SIZE", size),
        ("MASTER_ADDR", addr.ip().to_string()),
        ("MASTER_PORT", addr.port().to_string()),
        ("MUSTERPOINT_STORE", addr.to_string()),
        ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
        ("TORCHELASTIC_RESTART_COUNT", attempt.to_string()),
        // Python holds its output back when that is a pipe.
        ("PYTHONUNBUFFERED", variable("PYTHONUNBUFFERED").unwrap_or("1".into())),
    ]);
    command
}

/// Gives each rank's process id, which is also that of its process group.
fn start(
    mut command: Command,
    size: u16,
    family: &mut Family,
    output: &mut Output,
) -> Result<Vec<nix::unistd::Pid>> {
    let program = command.get_program().to_owned();
    let start_one = |rank: usize| {
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
        let (pid, stdout, stderr) = family
            .spawn(rank, &mut command)
            .map_err(|error| Failure::Failed(format!("cannot start {program:?}: {error}")))?;
        output.forward(rank, stdout, stderr)?;
        Ok(pid)
    };
    (0..size.into()).map(start_one).collect()
}
