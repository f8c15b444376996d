//! torchrun's flags, in each of the ways that it takes them.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, Args, CommandFactory, FromArgMatches};
use musterpoint_launcher::{ByRank, Signal};

use crate::config;
use crate::failure::{self, Failure};
use crate::options::{StoreOptions, duration, number, variable};
use crate::policy::PolicyOptions;
use crate::run::{CommonOptions, node_count};

/// torchrun reads no variable for these.
const WITHOUT_VARIABLE: [&str; 3] = ["logs_specs", "numa_binding", "print_completion"];

/// Run a torchrun command line as it is, with this launcher
#[derive(clap::Parser)]
#[command(
    name = "musterpoint torchrun",
    infer_long_args = true,
    args_override_self = true,
    after_help = "\
Each flag may be written with underscores, and PET_<FLAG_NAME> replaces its default.
Workers run $PYTHON_EXEC, or else `python`.

Example:
  musterpoint torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint node-0 train.py"
)]
pub(super) struct Flags {
    /// The number of nodes
    #[arg(long, value_name = "N|MIN:MAX", default_value = "1", value_parser = node_count, visible_alias = "nodes")]
    pub(super) nnodes: RangeInclusive<usize>,
    /// The workers on this node: a number, cpu, auto, or a kind of device such as gpu, xpu or npu
    #[arg(short = 'n', long, value_name = "N", default_value = "1", visible_alias = "processes")]
    pub(super) nproc_per_node: String,
    /// static, c10d, etcd or etcd-v2
    #[arg(long, value_name = "NAME", default_value = "static")]
    pub(super) rdzv_backend: String,
    /// Where the coordinator is
    #[arg(long, value_name = "HOST[:PORT]", default_value = "", hide_default_value = true)]
    pub(super) rdzv_endpoint: String,
    /// The job's name
    #[arg(long, value_name = "NAME", default_value = "none", visible_alias = "job")]
    pub(super) rdzv_id: String,
    /// Timeouts, and is_host
    #[arg(long, value_name = "KEY=VALUE,…", default_value = "", hide_default_value = true)]
    pub(super) rdzv_conf: List<String>,
    /// Run on this node alone, on a free port
    #[arg(long)]
    pub(super) standalone: bool,
    /// How many failures, in the whole job, are followed by a restart
    #[arg(long, value_name = "K", default_value_t = 0, value_parser = number::<u32>, visible_alias = "restarts")]
    pub(super) max_restarts: u32,
    /// A worker's exit is noticed at once, whatever this is
    #[arg(long, value_name = "SECONDS", value_parser = duration)]
    monitor_interval: Option<Duration>,
    /// Each worker is a new interpreter, whatever this is; see --preload
    #[arg(long, value_name = "METHOD", value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    /// The name in ROLE_NAME and in prefixes
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(super) role: String,
    /// Run the script as a module, with `python -m`
    #[arg(short, long)]
    pub(super) module: bool,
    /// Run the script directly
    #[arg(long)]
    pub(super) no_python: bool,
    /// Run the script with Python, whatever the two flags above say
    #[arg(long)]
    pub(super) run_path: bool,
    /// Where to put a folder for this run's files [default: a new temporary folder]
    #[arg(long, value_name = "DIR")]
    pub(super) log_dir: Option<OsString>,
    /// Send streams to files: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:1,1:3
    #[arg(short, long, value_name = "STREAMS", default_value = "0", value_parser = streams, alias = "re")]
    pub(super) redirects: ByRank,
    /// Send streams to files and to the console
    #[arg(short, long, value_name = "STREAMS", default_value = "0", value_parser = streams, alias = "t")]
    pub(super) tee: ByRank,
    /// The prefix of teed lines, with ${role_name}, ${local_rank}, ${rank} and ${hostname}
    #[arg(long, value_name = "TEXT")]
    pub(super) log_line_prefix_template: Option<String>,
    /// The local ranks that reach the console
    #[arg(long, value_name = "R,…", default_value = "", hide_default_value = true)]
    pub(super) local_ranks_filter: List<usize>,
    /// Copy teed lines with one of these texts to filtered_stdout.log
    #[arg(long, value_name = "TEXT,…", default_value = "", hide_default_value = true, value_parser = texts)]
    pub(super) duplicate_stdout_filters: List<String>,
    /// The same for filtered_stderr.log
    #[arg(long, value_name = "TEXT,…", default_value = "", hide_default_value = true, value_parser = texts)]
    pub(super) duplicate_stderr_filters: List<String>,
    /// This node's rank, for the static back end [default: 0]
    #[arg(long, value_name = "R", value_parser = number::<usize>)]
    pub(super) node_rank: Option<usize>,
    /// Node 0's host, for the static back end [default: 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    pub(super) master_addr: Option<String>,
    /// Its port [default: 29500]
    #[arg(long, value_name = "PORT", value_parser = number::<u16>)]
    pub(super) master_port: Option<u16>,
    /// Where the others find this node
    #[arg(long, value_name = "HOST", visible_alias = "advertise")]
    pub(super) local_addr: Option<String>,
    /// The signals that are passed on and stop the job
    #[arg(long, value_name = "NAME,…", default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", value_parser = signals)]
    pub(super) signals_to_handle: List<Signal>,
    /// How long workers get to stop before SIGKILL [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = duration, visible_alias = "grace")]
    pub(super) shutdown_timeout: Option<Duration>,
    /// Fail if the other nodes finish this much later than this one [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = duration)]
    pub(super) exit_barrier_timeout: Option<Duration>,
    /// Give each worker LOCAL_RANK=0 and one visible device
    #[arg(long)]
    pub(super) virtual_local_rank: bool,
    /// How long to wait for more nodes after MIN, in place of last_call_timeout
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) settle: Option<Duration>,
    /// How long to wait for a round to form, in place of join_timeout
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) timeout: Option<Duration>,
    /// How long a node may be silent before it counts as lost, in place of the keep_alive keys
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) silence: Option<Duration>,
    /// Never host the coordinator, like is_host=0
    #[arg(long)]
    pub(super) no_host: bool,
    #[arg(long, hide = true, default_value = "null")]
    pub(super) event_log_handler: String,
    #[arg(long, hide = true)]
    pub(super) logs_specs: Option<String>,
    #[arg(long, hide = true)]
    pub(super) numa_binding: Option<String>,
    #[arg(long, hide = true)]
    pub(super) print_completion: Option<String>,
    /// The script and its arguments
    #[arg(
        value_name = "SCRIPT",
        required_unless_present = "print_completion",
        trailing_var_arg = true
    )]
    pub(super) script: Vec<OsString>,
    #[command(flatten)]
    pub(super) common: CommonOptions,
    #[command(flatten)]
    pub(super) unattended: PolicyOptions,
}

/// Values that are separated by commas.
#[derive(Clone)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl Flags {
    /// Exits the process for wrong usage, and after `--help`. It adds to `store` what the words have of that.
    pub(super) fn read(words: Vec<OsString>, store: &mut StoreOptions) -> failure::Result<Self> {
        let command = StoreOptions::augment_args(Self::command());
        let command = command.no_binary_name(true).mut_args(with_other_spellings);
        let words = config::merge(words, command.clone(), None)?;
        let matches = command.get_matches_from(words);
        let flags =
            store.update_from_arg_matches(&matches).and_then(|()| Self::from_arg_matches(&matches));
        let mut flags = flags.unwrap_or_else(|error| error.exit());
        // Python's parser takes this for the end of torchrun's own flags.
        if flags.script.get(1).is_some_and(|word| word == "--") {
            flags.script.remove(1);
        }
        Ok(flags)
    }
}

fn with_other_spellings(mut flag: Arg) -> Arg {
    let name = flag.get_id().to_string();
    if flag.is_positional() {
        return flag;
    }
    if !flag.get_action().takes_values() {
        flag = flag.value_parser(BoolishValueParser::new());
    }
    let pet = format!("PET_{}", name.to_uppercase());
    if !WITHOUT_VARIABLE.contains(&&*name) && variable(&pet).is_some() {
        flag = flag.env(pet).hide_env(true);
    }
    if name.contains('_') { flag.alias(name) } else { flag }
}

/// A flag's time, or else that in the variable `name`.
pub(super) fn or_variable(flag: Option<Duration>, name: &str) -> failure::Result<Option<Duration>> {
    let parsed = flag.map(Ok).or_else(|| variable(name).map(|text| duration(&text)));
    parsed.transpose().map_err(|error| Failure::usage(format!("{name}: {error}")))
}

impl<T: FromStr<Err: std::fmt::Display>> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let parse = |item: &str| item.parse().map_err(|error| format!("{item:?}: {error}"));
        items.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

/// Spaces count, and two commas stand for one within a text.
fn texts(text: &str) -> Result<List<String>, String> {
    let text = text.replace(",,", "\0");
    Ok(List(
        text.split(',')
            .filter(|item| !item.is_empty())
            .map(|item| item.replace('\0', ","))
            .collect(),
    ))
}

fn signals(text: &str) -> Result<List<Signal>, String> {
    use Signal::{SIGCHLD, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSTOP};

    let parse = |name: &String| match name.parse() {
        Ok(SIGCHLD | SIGFPE | SIGILL | SIGKILL | SIGSEGV | SIGSTOP) => {
            Err(format!("{name} cannot be handled"))
        }
        Ok(signal) => Ok(signal),
        Err(_) => Err(format!("{name:?} is not a signal's name, such as SIGTERM")),
    };
    text.parse::<List<String>>()?.0.iter().map(parse).collect::<Result<_, _>>().map(List)
}

fn streams(text: &str) -> Result<ByRank, &'static str> {
    let choice = |text: &str| text.trim().parse().ok().filter(|choice| *choice <= 3);
    let pair = |pair: &str| {
        let (rank, streams) = pair.split_once(':')?;
        Some((rank.trim().parse().ok()?, choice(streams)?))
    };
    let listed = || text.split(',').map(pair).collect::<Option<_>>().map(ByRank::Listed);
    choice(text)
        .map(ByRank::All)
        .or_else(listed)
        .ok_or("write 0, 1, 2 or 3, or a list such as 0:1,1:3")
}
