//! How a job of launchers deals with trouble while nobody watches.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::MAX_TEXT_LEN;

/// The flags of `musterpoint run` that count for the whole job. The default does nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// How long all workers may make no progress.
    pub hang_after: Option<Duration>,
    /// For how long after a round's start that does not count as a hang.
    pub startup: Duration,
    /// A regular expression for the lines that show progress. Without it, any output does.
    pub progress: Option<String>,
    /// The workers' exit codes that end the job.
    pub fatal_exit_codes: BTreeSet<u8>,
    /// The longest pause between rounds that fail soon after their start.
    pub max_pause: Duration,
    /// Whether a node that is at fault is kept out.
    pub excludes_nodes: bool,
    /// The settle time of a run's first round, if that has its own.
    pub first_settle: Option<Duration>,
    /// When a round may end to take in more nodes.
    pub growth: Growth,
    /// How long a node's health check may take, if the nodes have one. Each then begins with it.
    pub health_timeout: Option<Duration>,
    /// Whether the nodes have a command to tell of events. Any of them may be the one to run it.
    pub reports_events: bool,
}

/// When a round may end to take in more nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Growth {
    /// As soon as they have settled.
    #[default]
    Anytime,
    /// Right after a worker has printed a line that matches this regular expression.
    After(String),
    /// They get in only when a round ends for another cause.
    Never,
}

impl Policy {
    /// The longest regular expression.
    pub const MAX_PATTERN_LEN: usize = MAX_TEXT_LEN;

    /// The expression of [`Growth::After`].
    pub fn grow_after(&self) -> Option<&str> {
        if let Growth::After(pattern) = &self.growth { Some(pattern) } else { None }
    }

    pub(super) fn text_len(&self) -> usize {
        self.progress.as_deref().into_iter().chain(self.grow_after()).map(str::len).sum()
    }

    /// Each setting as a user would give it.
    pub(super) fn flags(&self) -> [String; 11] {
        let flag = |name: &str, value: Option<String>| {
            format!("--{name} {}", value.as_deref().unwrap_or("unset"))
        };
        let switch = |name: &str, is_set: bool| flag(name, is_set.then(|| "set".into()));
        let time = |time: Duration| format!("{time:?}");
        let codes =
            self.fatal_exit_codes.iter().map(u8::to_string).reduce(|a, b| format!("{a},{b}"));
        [
            flag("hang-after", self.hang_after.map(time)),
            flag("startup", Some(time(self.startup))),
            flag("progress", self.progress.as_ref().map(|text| format!("'{text}'"))),
            flag("fatal-exit-codes", codes),
            flag("max-pause", Some(time(self.max_pause))),
            switch("no-exclusion", !self.excludes_nodes),
            flag("grow-after", self.grow_after().map(|text| format!("'{text}'"))),
            // Only torchrun's default gives the first round a settle time of its own.
            switch("settle", self.first_settle.is_none()),
            switch("on-event", self.reports_events),
            switch("no-growth", self.growth == Growth::Never),
            flag("health-check", self.health_timeout.map(|t| format!("with a timeout of {t:?}"))),
        ]
    }
}
