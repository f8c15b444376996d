//! Jobs in words, with those in trouble first.

use musterpoint_proto::status::{Job, JobState, Node, NodeState, Round, Status};

use super::LINES_SHOWN;
use crate::text::{count, first_few, printable, time, time_of_day};

/// So many jobs are described in full, and the rest in a line each.
pub const JOBS_DESCRIBED: usize = 20;
const ROUNDS_SHOWN: usize = 5;
/// A job that runs again counts as troubled for this long after a failure.
const RECENT_SECONDS: f64 = 600.0;

/// How much a job needs someone's attention, the most first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// It has failed, is out of touch or has stalled.
    Down,
    /// It is between rounds, has just failed, or keeps a node out for a fault.
    Troubled,
    /// Nothing is wrong.
    Running,
    /// It has succeeded, or was stopped.
    Ended,
}

impl Condition {
    /// That of `job`.
    pub fn of(job: &Job) -> Self {
        let has_stalled = job.workers.as_ref().is_some_and(|workers| !workers.missing.is_empty());
        let is_recent = |round: &Round| round.ended_seconds_ago < Some(RECENT_SECONDS);
        let is_faulty = |node: &Node| matches!(node.state, NodeState::Excluded | NodeState::Unfit);
        match job.state {
            JobState::Failed | JobState::OutOfTouch => Self::Down,
            JobState::Succeeded | JobState::Stopped => Self::Ended,
            JobState::Running if has_stalled => Self::Down,
            JobState::Running
                if !last_failure(job).is_some_and(is_recent)
                    && !job.nodes.iter().any(is_faulty) =>
            {
                Self::Running
            }
            _ => Self::Troubled,
        }
    }
}

/// Those in trouble first, and of those that have ended, the newest.
pub fn by_condition(jobs: &[Job]) -> Vec<&Job> {
    let mut jobs = Vec::from_iter(jobs);
    let age = |job: &Job| if job.nodes.is_empty() { job.state_seconds } else { 0.0 };
    jobs.sort_by(|a, b| Condition::of(a).cmp(&Condition::of(b)).then(age(a).total_cmp(&age(b))));
    jobs
}

/// Its rounds, the oldest first: those of earlier runs under its name, and those of this one.
pub fn split_runs(job: &Job) -> (&[Round], &[Round]) {
    let own = job.rounds.iter().rev().take_while(|round| Some(&round.run) == job.run.as_ref());
    job.rounds.split_at(job.rounds.len() - own.count())
}

/// The newest round of this run that has failed.
pub fn last_failure(job: &Job) -> Option<&Round> {
    split_runs(job).1.iter().rfind(|round| round.has_failed)
}

/// Whether its coordinator has described it. A round's own store knows only its workers.
pub fn is_coordinated(job: &Job) -> bool {
    !(job.rounds.is_empty() && job.nodes.is_empty() && job.workers.is_some())
}

/// As in `… 5 earlier rounds no longer kept`, for the rounds of one run.
pub fn forgotten_rounds(run: &[Round]) -> Option<String> {
    let first = run.first().map(|round| round.number).filter(|&first| first > 0)?;
    Some(format!("… {} no longer kept", count(first as usize, "earlier round")))
}

/// The state, the name and the reason of each node or host that is kept out.
pub fn kept_out(job: &Job) -> Vec<(NodeState, String, String)> {
    let nodes = job.nodes.iter().filter_map(|node| {
        Some((node.state, format!("{} (pid {})", node.host, node.pid), node.reason.clone()?))
    });
    let hosts = (job.drained_hosts.iter())
        .map(|(host, by)| (NodeState::Drained, host.clone(), format!("{by} has drained it")));
    nodes.chain(hosts).collect()
}

/// A few lines for each job: its nodes, who is missing, and its rounds.
pub fn describe(status: &Status) -> String {
    let jobs = by_condition(&status.jobs).into_iter().enumerate();
    let lines = jobs.flat_map(|(index, job)| match index < JOBS_DESCRIBED {
        true => lines_of(job),
        false => vec![heading(job)],
    });
    lines.map(|line| printable(&line) + "\n").collect()
}

/// As in `running on 3 of 2:4 nodes, with 24 ranks`.
pub fn state(job: &Job) -> String {
    let Job { state, min_nodes: min, max_nodes: max, .. } = job;
    if let Some(by) = &job.stopped_by {
        return format!("{state} by {by}");
    }
    let size = job
        .rounds
        .last()
        .map(|round| round.size)
        .or(job.workers.as_ref().map(|w| w.launchers.len()));
    let range = if min == max { String::new() } else { format!(" of {min}:{max}") };
    let nodes = size
        .filter(|_| *state == JobState::Running)
        .map(|size| format!(" on {}{range}", count(size, "node")));
    let ranks = job
        .workers
        .as_ref()
        .filter(|_| nodes.is_some())
        .map(|w| format!(", with {}", count(w.size, "rank")));
    format!("{state}{}{}", nodes.unwrap_or_default(), ranks.unwrap_or_default())
}

/// As in `since 2027-01-02T06:47:19Z, 5m ago; 97 restarts left; 3.2s lost between rounds`.
pub fn figures(job: &Job) -> Option<String> {
    let since =
        format!("since {}, {} ago", time_of_day(job.state_seconds), time(job.state_seconds));
    let left = job.restarts_left.map(|left| format!("{} left", count(left as usize, "restart")));
    let lost = (job.lost_seconds > 0.0)
        .then(|| format!("{} lost between rounds", short_time(job.lost_seconds)));
    is_coordinated(job)
        .then(|| Vec::from_iter([since].into_iter().chain(left).chain(lost)).join("; "))
}

/// As in `round 2, on 3 nodes, ended 5s ago after 1m, at 2027-01-02T06:47:19Z`.
pub fn round_times(round: &Round) -> String {
    let began = round.began_seconds_ago;
    let when = match round.ended_seconds_ago {
        Some(ago) => format!(
            "ended {} ago after {}, at {}",
            time(ago),
            short_time(began - ago),
            time_of_day(ago)
        ),
        None => format!("has run for {}, since {}", time(began), time_of_day(began)),
    };
    format!("round {}, on {}, {when}", round.number, count(round.size, "node"))
}

/// With tenths of a second, if it is under ten.
pub fn short_time(seconds: f64) -> String {
    if seconds < 10.0 { format!("{:.1}s", seconds.max(0.0)) } else { time(seconds).to_string() }
}

fn heading(job: &Job) -> String {
    format!("job \"{}\": {}", job.name, state(job))
}

fn lines_of(job: &Job) -> Vec<String> {
    let report = job.workers.iter().flat_map(|workers| workers.report.clone());
    let facts =
        figures(job).into_iter().chain(job.roster.clone()).chain(node_lines(job)).chain(report);
    let below = facts.chain(round_lines(job)).map(|line| format!("  {line}"));
    [heading(job)].into_iter().chain(below).collect()
}

fn node_lines(job: &Job) -> Vec<String> {
    let mut lines = Vec::new();
    for state in [NodeState::Member, NodeState::Spare] {
        let nodes: Vec<_> = job.nodes.iter().filter(|node| node.state == state).collect();
        let name = |&&Node { rank, ref host, pid, .. }: &&Node| {
            format!(
                "{}{host} (pid {pid})",
                rank.map_or(String::new(), |rank| format!("{rank} on "))
            )
        };
        let total = nodes.len() + if state == NodeState::Member { job.unlisted_nodes } else { 0 };
        if !nodes.is_empty() {
            lines.push(format!(
                "{}: {}",
                count(total, &state.to_string()),
                first_few(nodes.iter().map(name), total)
            ));
        }
    }
    let out = kept_out(job);
    let describe = |(state, name, why): &(_, _, _)| format!("{state}: {name}, since {why}");
    lines.extend(out.iter().take(LINES_SHOWN).map(describe));
    if let more @ 1.. = out.len().saturating_sub(LINES_SHOWN) {
        lines.push(format!("… and {} out of the job", count(more, "more node")));
    }
    lines
}

/// Each failure has its culprit and its exception, and the newest all that is known.
fn round_lines(job: &Job) -> Vec<String> {
    let (earlier, own) = split_runs(job);
    let unlisted = own.len().saturating_sub(ROUNDS_SHOWN);
    let note = |rounds: usize, whose| {
        (rounds > 0).then(|| format!("… {} {whose}, in --json", count(rounds, "round")))
    };
    let notes = [
        note(earlier.len(), "of earlier runs"),
        forgotten_rounds(own),
        note(unlisted, "before these"),
    ];
    let mut lines = Vec::from_iter(notes.into_iter().flatten());
    for round in &own[unlisted..] {
        lines.push(round_times(round) + if round.ending.is_empty() { "" } else { ":" });
        let most = if last_failure(job) == Some(round) { LINES_SHOWN } else { 2 };
        lines.extend(round.ending.iter().take(most).map(|line| format!("  {line}")));
        lines.extend((round.ending.len() > most).then(|| "    …".into()));
    }
    lines
}
