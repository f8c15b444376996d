use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use musterpoint::acceptor::Cidr;
use musterpoint::rendezvous::internal::Scheduled;
use musterpoint::rendezvous::{Hosting, Job};
use musterpoint::store::internal::bind_reachable;
use musterpoint::{Endpoint, Security};
use musterpoint_launcher::{Cluster, Launch, Location, Nodes, Signal, Source, Style};
use tokio::sync::watch;

use crate::failure::{Failure, Result};
use crate::http::HttpOptions;
use crate::options::{StoreOptions, allowed, duration, name, number};
use crate::policy::PolicyOptions;

const DEFAULT_NAME: &str = "default";

/// Start the processes of a job, on this node or on several, and stop them all if one fails
#[derive(clap::Args)]
#[command(after_help = "\
Each process gets the variables that torchrun sets, such as RANK, WORLD_SIZE and MASTER_ADDR, and
MUSTERPOINT_STORE. The exit code is that of the first process to fail, or 128 plus its signal.

Examples:
  musterpoint run -n 4 -- python train.py
  musterpoint run -n 3 -- musterpoint join demo --card hello
  musterpoint run -n 8 --nodes 2:4 --store node-0:29400 --restarts 3 -- python train.py
  musterpoint run -n 8 --nodes 2:4 --store etcd://etcd-0,etcd-1,etcd-2 -- python train.py")]
pub(crate) struct Args {
    /// The number of processes on this node
    #[arg(short = 'n', long, value_name = "N", value_parser = workers)]
    processes: usize,
    /// The job's name [default: from the scheduler, or else `default`; a random one without --nodes]
    #[arg(long, value_name = "NAME", allow_hyphen_values = true, value_parser = name)]
    job: Option<String>,
    /// Start them all again, with a new store, after up to this many failures in the whole job
    #[arg(long, value_name = "K", default_value_t = 0, value_parser = number::<u32>)]
    restarts: u32,
    /// How long processes get to stop before SIGKILL [default: 3s after a failure, or else 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    grace: Option<Duration>,
    /// Also write the output to DIR/round_N/rank_R/stdout.log and stderr.log; earlier runs stay in DIR/run_*
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Run a job of its own, even if srun or mpirun has started several launchers
    #[arg(long, conflicts_with = "nodes")]
    standalone: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    unattended: PolicyOptions,
}

// The flags that torchrun lacks, and that mean the same under it.
#[derive(clap::Args)]
pub(crate) struct CommonOptions {
    /// Read flags from this TOML file, under their own names; the command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Say who waits for what once someone has waited this long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(crate) stall_after: Duration,
    /// Give this rank stdin and the terminal, as for a debugger
    #[arg(long, value_name = "RANK", value_parser = number::<usize>, conflicts_with_all = ["hang_after", "grow_after"])]
    pub(crate) attach: Option<usize>,
    /// Have the next round's workers import these Python modules ahead of it
    #[arg(long, value_name = "MODULE,…", value_parser = modules)]
    pub(crate) preload: Vec<Modules>,
    /// Admit these addresses with no token, and no others, to the stores that this node hosts; may be repeated or separated by commas [default: $MUSTERPOINT_ALLOW]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub(crate) allow: Vec<Cidr>,
    #[command(flatten)]
    pub(crate) http: HttpOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Across nodes, with the coordinator at --store")]
struct ClusterOptions {
    /// The job's number of nodes
    #[arg(long, value_name = "N|MIN:MAX", value_parser = node_count)]
    nodes: Option<RangeInclusive<usize>>,
    /// This node's rank [default: from the scheduler, or else assigned]
    #[arg(long, value_name = "R", value_parser = number::<usize>, requires = "nodes")]
    node_rank: Option<usize>,
    /// Never host the coordinator, even if its address is this host's or etcd would elect it
    #[arg(long, requires = "nodes")]
    no_host: bool,
    /// How long to wait for more nodes after MIN
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration, requires = "nodes")]
    settle: Duration,
    /// How long to wait for a round to form
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration, requires = "nodes")]
    timeout: Duration,
    /// How long a node may be silent before it counts as lost
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration, requires = "nodes")]
    silence: Duration,
    /// Where the others find this node [default: the address from which it reached the coordinator]
    #[arg(long, value_name = "HOST", requires = "nodes")]
    advertise: Option<String>,
}

pub(crate) async fn run(args: Args, store: StoreOptions) -> Result<ExitCode> {
    let (scheduled, workers) = (Scheduled::from_env(), args.processes);
    let (name, nodes) = match args.cluster.nodes.clone() {
        Some(count) => {
            let name = args.job.or(scheduled.job.clone());
            let cluster = args.cluster.configure(name.as_deref(), count, scheduled, &store)?;
            (name.unwrap_or(DEFAULT_NAME.into()), Nodes::Distributed(Box::new(cluster)))
        }
        None => {
            if let (Some(size @ 2..), false) = (scheduled.size, args.standalone) {
                return Err(Failure::usage(format!(
                    "{size} launchers were started together; give --nodes {size} to make them one \
                     job, or --standalone for each to run a job of its own"
                )));
            }
            (args.job.unwrap_or_else(random_name), on_loopback())
        }
    };
    let launch = Launch {
        name,
        command: args.command,
        preload: args.common.preload.concat(),
        variables: store.tls.variables()?,
        workers,
        role: "default".into(),
        restarts: args.restarts,
        stall_after: args.common.stall_after,
        grace: args.grace,
        // SIGHUP is not caught, so that `nohup` works. If it kills us, the watchdog kills the job.
        stop_signals: vec![Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT],
        security: store.tls.security()?,
        source: watch::Sender::default(),
        policy: args.unattended.policy(),
        health_check: args.unattended.health_check(),
        on_event: args.unattended.on_event,
        allowed: args.common.allow,
        attach: args.common.attach,
        nodes,
        style: Style::Native { log_dir: args.log_dir },
    };
    supervise(launch, args.common.http).await
}

/// Every node has the same flags, so only the one with the coordinator takes the port. An elected
/// coordinator moves, and then every node shows it.
async fn serve_http(
    (options, endpoint): (HttpOptions, Endpoint),
    (security, allowed): (Security, Vec<Cidr>),
    mut source: watch::Receiver<Source>,
    is_elected: bool,
) {
    let serving = async {
        source
            .wait_for(|source| is_elected || source.hosted.strong_count() > 0)
            .await
            .map_err(io::Error::other)?;
        let acceptor = bind_reachable(endpoint).await?;
        tracing::info!("metrics on {}", acceptor.local_addr());
        options.serve(acceptor, (&security, &allowed), source.clone()).await
    };
    if let Err(error) = serving.await
        && source.has_changed().is_ok()
    {
        tracing::warn!(%error, "the job goes on without its metrics");
    }
}

impl ClusterOptions {
    fn configure(
        &self,
        name: Option<&str>,
        count: RangeInclusive<usize>,
        scheduled: Scheduled,
        store: &StoreOptions,
    ) -> Result<Cluster> {
        // A scheduler may start more launchers than the job has ranks, and those are its spares.
        let is_a_leader = |rank: &usize| count.start() < count.end() || rank < count.end();
        let rank = self.node_rank.or(scheduled.rank.filter(is_a_leader));
        let mut job = Job::builder(name.unwrap_or(DEFAULT_NAME), count)
            .settle(self.settle)
            .timeout(self.timeout)
            .silence_timeout(self.silence)
            .hosting(if self.no_host { Hosting::Never } else { Hosting::IfLocal });
        if let Some(rank) = rank {
            job = job.rank(rank);
        }
        if let Some(host) = &self.advertise {
            job = job.advertise(host);
        }
        let coordinator = store.location_or(scheduled.coordinator)?;
        Ok(Cluster {
            job,
            is_named: name.is_some(),
            coordinator,
            first_settle: None,
            finish_timeout: Duration::MAX,
        })
    }
}

pub(crate) async fn supervise(launch: Launch, http: HttpOptions) -> Result<ExitCode> {
    if let (Nodes::Local(_), Some(rank)) =
        (&launch.nodes, launch.attach.filter(|&rank| rank >= launch.workers))
    {
        let workers = launch.workers;
        return Err(Failure::usage(format!(
            "--attach: there is no rank {rank} among {workers}; ranks start at 0"
        )));
    }
    let last_update = http.last_update();
    if let Some(endpoint) = http.metrics.clone() {
        let guards = (launch.security.clone(), allowed(&launch.allowed)?);
        let is_elected = matches!(&launch.nodes, Nodes::Distributed(c) if matches!(c.coordinator, Location::Etcd(_)));
        tokio::spawn(serve_http((http, endpoint), guards, launch.source.subscribe(), is_elected));
    }
    let result = launch.run().await;
    last_update.await;
    match result {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(Failure::usage(error)),
        code => Ok(code?.into()),
    }
}

pub(crate) fn on_loopback() -> Nodes {
    Nodes::Local(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())
}

pub(crate) fn random_name() -> String {
    uuid::Uuid::new_v4().to_string()
}

fn workers(text: &str) -> std::result::Result<usize, &'static str> {
    let count = number::<NonZero<u16>>(text).map_err(|_| "write a number from 1 to 65535")?;
    Ok(count.get().into())
}

pub(crate) type Modules = Vec<String>;

/// `torch, numpy.random`.
fn modules(text: &str) -> std::result::Result<Modules, String> {
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    let names = Vec::from_iter(text.split(',').map(str::trim).filter(|name| !name.is_empty()));
    match names.iter().find(|name| !name.split('.').all(is_name)) {
        Some(name) => Err(format!("{name:?} is not a name that `import` takes")),
        None => Ok(names.into_iter().map(Into::into).collect()),
    }
}

/// `4` or `2:8`.
pub(crate) fn node_count(text: &str) -> std::result::Result<RangeInclusive<usize>, String> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (min.trim().parse(), max.trim().parse()) {
        (Ok(min @ 1..), Ok(max)) if min <= max => Ok(min..=max),
        _ => Err("write a number from 1 up, or MIN:MAX as in 2:8".into()),
    }
}
