//! What launchers send each other through a store's relay, in postcard's encoding.

use std::time::Duration;

use musterpoint_proto::status::Ranks;
use musterpoint_proto::wire::Process;
use serde::{Deserialize, Serialize};

use crate::diagnosis::evidence::{ExitReport, Quiet, Survey};
use crate::diagnosis::stacks::Sample;
use crate::diagnosis::verdict::Verdict;
use crate::placement::NodeRun;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// To every node, from the round's lead or from `musterpoint stacks`.
    ToNodes(ToNodes),
    /// From the node with this rank, to whoever has asked.
    FromNode(usize, FromNode),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToNodes {
    /// The lead has come, so a hello that was sent before this is lost.
    AskHello,
    /// Every node has said hello, and may start its workers.
    Layout(Vec<NodeRun>),
    AskSurvey,
    AskStacks {
        patience: Duration,
    },
    /// Print who is missing, and who waits for what.
    Stalled(String),
    /// Print these stacks of a job that has been quiet for this long.
    Hung(Quiet, String),
    /// Stop the workers and say how each has ended, in full for the rank that is suspected.
    AskReports {
        suspect: Option<usize>,
        /// Whether their flight recorders get time to write first.
        awaits_dumps: bool,
    },
    /// This node is to fail the round.
    Verdict {
        node: usize,
        verdict: Box<Verdict>,
    },
    /// The lead's node is to fail the round.
    Trouble(Trouble),
}

/// Why the lead cannot run a round.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Trouble {
    /// The workers' store has reached this limit on open files.
    OpenFileLimit(u64),
    /// These nodes have not said hello.
    NoHello(Ranks),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum FromNode {
    Hello(Hello),
    Survey(Survey),
    Stacks {
        round: u64,
        sample: Sample,
    },
    /// Its workers have all succeeded.
    Finished,
    Failed {
        /// Whether a collective has timed out.
        has_timed_out: bool,
    },
    Reports {
        reports: Vec<ExitReport>,
        is_last: bool,
    },
}

/// What the lead needs of each node to count the ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) process: Process,
    pub(crate) workers: u16,
    pub(crate) role: String,
}
