//! A launcher's settings.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use musterpoint_proto::job::message::Policy;
use musterpoint_proto::wire::Process;
use musterpoint_rendezvous::internal::{self, NodeHandle};
use musterpoint_rendezvous::{Cidr, Endpoint, Error, Etcd, Job, JobBuilder, Security};
use musterpoint_socket::host_name;
use nix::sys::signal::Signal;
use tokio::sync::watch;

use crate::command_line::{python_options, script_of};
use crate::inbox::Inbox;
use crate::message::Hello;
use crate::output::logs::TorchrunLogs;
use crate::supervisor::driver::Driver;
use crate::supervisor::{KILL_TIMEOUT, LONG_GRACE, Settings};
use crate::{Location, Source};

/// What to run, and how to supervise it.
#[derive(Debug)]
pub struct Launch {
    /// The job's name, as the workers are told it.
    pub name: String,
    /// The program that every worker runs, and its arguments.
    pub command: Vec<OsString>,
    /// Python modules that the next round's workers are to import ahead of it.
    pub preload: Vec<String>,
    /// Variables for the workers, beside those that the launcher sets.
    pub variables: Vec<(String, OsString)>,
    /// The number of workers on this node.
    pub workers: usize,
    /// What they are, in a job whose nodes do different things.
    pub role: String,
    /// How many failures are followed by a new round.
    pub restarts: u32,
    /// How long a client of the store may wait before that is reported.
    pub stall_after: Duration,
    /// What the job does about trouble. [`run`](Self::run) fills in what follows from the other fields.
    pub policy: Policy,
    /// A shell command that fails on a node that is to stay out, and how long it may take.
    pub health_check: Option<(OsString, Duration)>,
    /// A shell command that is given each event.
    pub on_event: Option<OsString>,
    /// The time between a signal and a kill, if it is to be the same for every cause.
    pub grace: Option<Duration>,
    /// The signals that stop the job.
    pub stop_signals: Vec<Signal>,
    /// Whether the stores use TLS.
    pub security: Security,
    /// Who may connect to the stores that this launcher hosts, if not just their owner.
    pub allowed: Vec<Cidr>,
    /// The rank that gets stdin and the terminal.
    pub attach: Option<usize>,
    /// Is given each coordinator, or each store of a job on one node.
    pub source: watch::Sender<Source>,
    /// Where the job runs.
    pub nodes: Nodes,
    /// How the workers are set up.
    pub style: Style,
}

/// Where a job runs.
#[derive(Debug)]
pub enum Nodes {
    /// On this node alone, whose workers find their store at this endpoint. Its port may be 0.
    Local(Endpoint),
    /// On the nodes that meet at a coordinator.
    Distributed(Box<Cluster>),
}

/// How a launcher meets those of the other nodes.
#[derive(Debug)]
pub struct Cluster {
    /// Has the name, the node count, this node's rank and the timeouts.
    pub job: JobBuilder,
    /// Whether someone has chosen that name.
    pub is_named: bool,
    /// Where the coordinator is.
    pub coordinator: Location,
    /// The settle time of the first round, if that has its own.
    pub first_settle: Option<Duration>,
    /// How long to wait for the other nodes once this one's workers have succeeded.
    pub finish_timeout: Duration,
}

/// Whose conventions the workers' streams and variables follow.
#[derive(Debug)]
pub enum Style {
    /// Those of `musterpoint run`.
    Native {
        /// Where to keep a copy of the output.
        log_dir: Option<PathBuf>,
    },
    /// Those of torchrun.
    Torchrun {
        /// Its log flags.
        logs: Box<TorchrunLogs>,
        /// Whether every worker sees one device, as device 0.
        virtual_local_rank: bool,
    },
}

impl Launch {
    /// Runs the job to its end, and gives the exit code for this process.
    ///
    /// It takes the process over: it reaps every child, catches signals, writes its log lines, and
    /// starts this program again as the [watchdog](crate::run_watchdog).
    ///
    /// # Errors
    ///
    /// If the log folder cannot be made, or the watchdog cannot be started. The kind is `InvalidInput`
    /// if modules are to be preloaded for a command that is not Python. Whatever goes wrong later is
    /// printed, and shows in the exit code.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future kills the workers' process groups, with no grace.
    pub async fn run(mut self) -> io::Result<u8> {
        if let (false, Err(why)) = (self.preload.is_empty(), python_options(&self.command)) {
            let message = format!("--preload needs `python SCRIPT` or `python -m MODULE`: {why}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if let Nodes::Distributed(cluster) = &mut self.nodes {
            let (script, arguments) = script_of(&self.command);
            cluster.job =
                internal::running(cluster.job.clone(), script, arguments, cluster.is_named);
        }
        self.policy.health_timeout = self.health_check.as_ref().map(|&(_, timeout)| timeout);
        self.policy.reports_events = self.on_event.is_some();
        match &self.nodes {
            Nodes::Local(_) => self.policy.excludes_nodes = false,
            Nodes::Distributed(cluster) => self.policy.first_settle = cluster.first_settle,
        }
        let mut inbox = Inbox::open()?;
        self.variables.append(&mut inbox.variables);
        Driver::new(&self, inbox)?.run().await
    }

    /// The name under which stores know the job.
    pub(crate) fn job_name(&self) -> &str {
        match &self.nodes {
            Nodes::Local(_) => &self.name,
            Nodes::Distributed(cluster) => internal::name_of(&cluster.job),
        }
    }

    pub(crate) fn is_distributed(&self) -> bool {
        matches!(self.nodes, Nodes::Distributed(_))
    }

    pub(crate) fn settings(&self) -> Settings {
        let process = Process { host: host_name(), pid: std::process::id() };
        Settings {
            hello: Hello { process, workers: self.workers as u16, role: self.role.clone() },
            grace: self.grace,
            stall_after: self.stall_after,
            policy: self.policy.clone(),
            finish_timeout: match &self.nodes {
                Nodes::Local(_) => Duration::MAX,
                Nodes::Distributed(cluster) => cluster.finish_timeout,
            },
            is_distributed: self.is_distributed(),
            is_named: !matches!(&self.nodes, Nodes::Distributed(cluster) if !cluster.is_named),
            awaits_leftovers: matches!(self.style, Style::Torchrun { .. }),
            has_standbys: !self.preload.is_empty(),
        }
    }

    pub(crate) fn join(&self) -> Result<NodeHandle, Error> {
        let configure = |job: JobBuilder| {
            let job = if self.allowed.is_empty() { job } else { job.allow(self.allowed.clone()) };
            let grace = self.grace.unwrap_or(LONG_GRACE).saturating_add(KILL_TIMEOUT);
            let job = internal::with_policy(job, self.policy.clone());
            job.max_restarts(self.restarts).grace(grace).security(self.security.clone())
        };
        match &self.nodes {
            Nodes::Local(store) => {
                NodeHandle::alone(configure(Job::builder(&self.name, 1..=1)), store.clone())
            }
            Nodes::Distributed(cluster) => {
                NodeHandle::join(configure(cluster.job.clone()), |job| match &cluster.coordinator {
                    Location::Store(endpoints) => job.join(endpoints),
                    Location::Etcd(etcd) => job.join_etcd(Etcd::clone(etcd)),
                })
            }
        }
    }
}
