//! What `--on-event` is told, as JSON. `docs/operating.md` lists the fields.

use std::time::SystemTime;

use musterpoint_proto::job::message::{Ending, Exclusion, RoundInfo};
use musterpoint_proto::wire::Process;
use serde_json::{Value, json};

use super::{Fault, JobEnd};
use crate::diagnosis::verdict::Verdict;
use crate::text::{count, printable};

#[derive(Debug)]
pub(crate) enum JobEvent {
    RoundStarted {
        ranks: usize,
    },
    RoundEnded(Ending),
    RootCause(Box<Verdict>),
    Outcome(JobEnd),
    /// The rest are about this node.
    Excluded(Exclusion),
    Unhealthy(String),
    LauncherFailed(Fault),
}

impl JobEvent {
    /// `round` is the newest that this node, `own`, has been in.
    pub(crate) fn to_json(
        &self,
        job: &str,
        round: Option<&RoundInfo>,
        own: &Process,
        now: SystemTime,
    ) -> Value {
        let number = round.map(|round| round.id.number);
        let (name, text, mut fields) = self.describe(round, own);
        let common = [
            ("event", json!(name)),
            ("time", json!(humantime::format_rfc3339_millis(now).to_string())),
            ("job", json!(job)),
            ("run", json!(round.map(|round| format!("{:016x}", round.id.run)))),
            ("round", json!(number)),
            ("text", json!(printable(&format!("job \"{job}\": {text}")))),
        ];
        common.into_iter().for_each(|(key, value)| fields[key] = value);
        fields
    }

    /// Its name, a line for people, and its own fields.
    fn describe(&self, round: Option<&RoundInfo>, own: &Process) -> (&'static str, String, Value) {
        let (number, nodes, restarts) =
            round.map_or((0, 0, 0), |r| (r.id.number, r.size, r.restarts));
        let about_node =
            |reason: String| json!({ "host": own.host, "pid": own.pid, "reason": reason });
        let summary = |ending: &Ending| match ending.is_failure() {
            true => Verdict::of_ending(ending, None).summary(),
            false => ending.to_string(),
        };
        match self {
            Self::RoundStarted { ranks } => (
                "round_started",
                format!("round {number} has started on {}", count(nodes, "node")),
                json!({ "nodes": nodes, "ranks": ranks, "restarts": restarts }),
            ),
            Self::RoundEnded(ending) => (
                "round_ended",
                format!("round {number} has ended: {}", summary(ending)),
                json!({ "cause": ending.cause(), "failed": ending.is_failure() }),
            ),
            Self::RootCause(verdict) => ("root_cause", verdict.headline(), verdict.to_json(number)),
            Self::Outcome(end) => {
                let (outcome, text) = match end {
                    JobEnd::Succeeded => ("succeeded", "succeeded".into()),
                    JobEnd::Stopped(by) => ("stopped", format!("stopped by {by}")),
                    JobEnd::Failed(ending) => (
                        "failed",
                        format!("failed; {}", Verdict::of_ending(ending, None).headline()),
                    ),
                    JobEnd::Error(fault) => ("failed", format!("failed; {}", in_one_line(fault))),
                };
                ("outcome", text, json!({ "outcome": outcome }))
            }
            Self::Excluded(why) => (
                "excluded",
                format!("{} is excluded, since {why}", own.host),
                about_node(why.to_string()),
            ),
            Self::Unhealthy(failure) => {
                let reason = format!("its health check {failure}");
                ("unhealthy", format!("{} stays out, since {reason}", own.host), about_node(reason))
            }
            Self::LauncherFailed(fault) => {
                let reason = in_one_line(fault);
                (
                    "launcher_failed",
                    format!("the launcher on {} has failed: {reason}", own.host),
                    about_node(reason),
                )
            }
        }
    }
}

fn in_one_line(fault: &Fault) -> String {
    fault.to_string().replace('\n', "; ")
}
