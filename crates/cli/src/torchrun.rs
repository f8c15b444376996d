//! `musterpoint torchrun`: torchrun's command line, mapped to our launcher.

mod conf;
mod flags;
mod rendezvous;
mod workers;

use std::ffi::OsString;
use std::process::ExitCode;

use musterpoint_launcher::{LONG_GRACE, Launch, Style, TorchrunLogs};

use self::flags::Flags;
use crate::failure::{Failure, Result};
use crate::options::{StoreOptions, variable};
use crate::run::supervise;

const DEFAULT_PREFIX: &str = "[${role_name}${local_rank}]:";

/// Run a torchrun command line as it is, with this launcher
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// What would follow `torchrun`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

pub(crate) async fn torchrun(args: Args, mut store: StoreOptions) -> Result<ExitCode> {
    let flags = Flags::read(args.words, &mut store)?;
    refuse_unsupported(&flags)?;
    let (name, nodes) = rendezvous::choose(&flags, store.stated()?).await?;
    let command = workers::command(&flags)?;
    let prefix = flags.log_line_prefix_template.filter(|prefix| !prefix.is_empty());
    let logs = TorchrunLogs {
        dir: flags.log_dir.filter(|dir| !dir.is_empty()).map(Into::into),
        redirects: flags.redirects,
        tee: flags.tee,
        shown_ranks: flags.local_ranks_filter.0,
        prefix: (prefix.or_else(|| variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")))
            .unwrap_or(DEFAULT_PREFIX.into()),
        filters: [flags.duplicate_stdout_filters.0, flags.duplicate_stderr_filters.0],
    };
    let grace = flags::or_variable(flags.shutdown_timeout, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")?;
    let launch = Launch {
        name,
        command,
        preload: flags.common.preload.concat(),
        variables: store.tls.variables()?,
        workers: workers::count(&flags.nproc_per_node)?,
        role: flags.role,
        restarts: flags.max_restarts,
        stall_after: flags.common.stall_after,
        grace: Some(grace.unwrap_or(LONG_GRACE)),
        stop_signals: flags.signals_to_handle.0,
        security: store.tls.security()?,
        allowed: flags.common.allow,
        attach: flags.common.attach,
        policy: flags.unattended.policy(),
        health_check: flags.unattended.health_check(),
        on_event: flags.unattended.on_event,
        source: Default::default(),
        nodes,
        style: Style::Torchrun {
            logs: Box::new(logs),
            virtual_local_rank: flags.virtual_local_rank,
        },
    };
    supervise(launch, flags.common.http).await
}

fn refuse_unsupported(flags: &Flags) -> Result {
    const PLUG_IN: &str = "it selects Python code for torchrun's own process";

    let (flag, reason) = if flags.event_log_handler != "null" {
        ("--event-log-handler", PLUG_IN)
    } else if flags.logs_specs.as_ref().is_some_and(|name| name != "default") {
        ("--logs-specs", PLUG_IN)
    } else if flags.numa_binding.is_some() {
        ("--numa-binding", "start each worker through `numactl` instead, with --no-python")
    } else if flags.print_completion.is_some() {
        ("--print-completion", "use `musterpoint completions`")
    } else {
        return Ok(());
    };
    Err(Failure::usage(format!("{flag} is not supported: {reason}")))
}
