//! The flags for a job that nobody watches, which `run` and `torchrun` share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use musterpoint_launcher::{Growth, Policy, check_pattern};

use crate::options::{duration, time_limit};

#[derive(clap::Args)]
#[command(next_help_heading = "While nobody watches")]
pub(crate) struct PolicyOptions {
    /// Show the stacks and fail the round once no rank has printed anything for this long
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    hang_after: Option<Duration>,
    /// Find no hang in this first part of each round, so that --hang-after can be shorter than the start
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "hang_after")]
    startup: Option<Duration>,
    /// Count only lines that match for --hang-after
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, value_parser = pattern, requires = "hang_after")]
    progress: Option<String>,
    /// End the job with no restart if a worker exits with one of these
    #[arg(long, value_name = "CODE,…", value_parser = exit_codes)]
    fatal_exit_codes: Vec<BTreeSet<u8>>,
    /// The longest pause between rounds that keep failing soon after their start; 0 means none
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    max_pause: Duration,
    /// Never exclude a node, however often it is the root cause
    #[arg(long)]
    no_exclusion: bool,
    /// Run this with `sh` before this node gets a rank and after a failed round, and stay out until it passes
    #[arg(long, value_name = "COMMAND", value_parser = OsStringValueParser::new().try_map(script))]
    health_check: Option<OsString>,
    /// How long that may take
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = time_limit, requires = "health_check")]
    health_timeout: Duration,
    /// Take in more nodes only right after a worker has printed a line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, value_parser = pattern)]
    grow_after: Option<String>,
    /// Take in more nodes only when a round ends for another cause
    #[arg(long, conflicts_with = "grow_after")]
    no_growth: bool,
    /// Run this with `sh` for each event of the job, with a line of JSON on its stdin
    #[arg(long, value_name = "COMMAND", value_parser = OsStringValueParser::new().try_map(script))]
    pub(crate) on_event: Option<OsString>,
}

impl PolicyOptions {
    pub(crate) fn policy(&self) -> Policy {
        let otherwise = if self.no_growth { Growth::Never } else { Growth::Anytime };
        Policy {
            hang_after: self.hang_after,
            startup: self.startup.unwrap_or_default(),
            progress: self.progress.clone(),
            fatal_exit_codes: self.fatal_exit_codes.iter().flatten().copied().collect(),
            max_pause: self.max_pause,
            excludes_nodes: !self.no_exclusion,
            growth: self.grow_after.clone().map_or(otherwise, Growth::After),
            ..Policy::default()
        }
    }

    pub(crate) fn health_check(&self) -> Option<(OsString, Duration)> {
        self.health_check.clone().map(|script| (script, self.health_timeout))
    }
}

fn pattern(text: &str) -> Result<String, String> {
    check_pattern(text).map(|()| text.into())
}

/// An empty one would always pass.
fn script(text: OsString) -> Result<OsString, &'static str> {
    match text.to_string_lossy().trim() {
        "" => Err("the command is empty; is a shell variable unset?"),
        _ => Ok(text),
    }
}

/// `2,64` or `2, 64`.
fn exit_codes(text: &str) -> Result<BTreeSet<u8>, String> {
    let words = text.split([',', ' ']).map(str::trim).filter(|word| !word.is_empty());
    let code = |word: &str| {
        let code = word.parse().ok().filter(|&code| code > 0);
        code.ok_or_else(|| format!("{word:?} is not an exit code from 1 to 255"))
    };
    match words.map(code).collect::<Result<BTreeSet<_>, _>>()? {
        codes if codes.is_empty() => Err("there is no code; is a shell variable unset?".into()),
        codes => Ok(codes),
    }
}
