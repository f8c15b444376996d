//! One job: whether anything is wrong, where, since when, and what was done about it.

use maud::{Markup, html};
use musterpoint::store::status::{Job, JobState, NodeState, Round, Workers};
use musterpoint_launcher::report::jobs::{self, Condition, last_failure, short_time, split_runs};
use musterpoint_launcher::text::{count, ranks_text, time};

use super::grid::{State, grid};
use super::{more, timeline};

const NODES_SHOWN: usize = 2048;
/// A longer table of nodes begins folded.
const NODES_UNFOLDED: usize = 16;

/// A condition has a mark and a word as well as a colour.
pub(super) struct Look {
    pub(super) class: &'static str,
    pub(super) mark: &'static str,
    pub(super) word: &'static str,
}

pub(super) fn look(condition: Condition) -> Look {
    let (class, mark, word) = match condition {
        Condition::Down => ("down", "✕", "down"),
        Condition::Troubled => ("troubled", "!", "in trouble"),
        Condition::Running => ("well", "▸", "running well"),
        Condition::Ended => ("ended", "✓", "ended"),
    };
    Look { class, mark, word }
}

pub(super) fn section(job: &Job) -> Markup {
    let (earlier, own) = split_runs(job);
    let condition = Condition::of(job);
    html! {
        section .job .(look(condition).class) data-key={ "job " (job.name) } {
            h2 { (badge(job)) " Job " (job.name) }
            p .state { (jobs::state(job)) }
            @if let Some(figures) = jobs::figures(job) { p .quiet data-key="figures" { (figures) } }
            @if let Some(roster) = &job.roster { p data-key="roster" { (roster) } }
            @if let Some(workers) = job.workers.as_ref().filter(|w| !w.report.is_empty() && job.state == JobState::Running) {
                div .alarm data-key="stall" { h3 { "Who is missing, and who waits" } pre { (workers.report.join("\n")) } }
            }
            @if let Some(round) = last_failure(job).filter(|_| condition < Condition::Running) { (failure(round, own)) }
            (nodes_out(job))
            @if let Some(workers) = &job.workers { (ranks(workers, job.state == JobState::Running)) }
            @if !own.is_empty() { div data-key="rounds" { h3 { "Rounds" } (timeline::bar(own)) (timeline::list(own)) } }
            (nodes(job))
            @if !earlier.is_empty() {
                details data-key="earlier" {
                    summary { "Earlier runs under this name" }
                    @for run in earlier.chunk_by(|a, b| a.run == b.run).rev() {
                        div data-key=(run[0].run) { p .quiet { "Run " (run[0].run) } (timeline::list(run)) }
                    }
                }
            }
        }
    }
}

pub(super) fn line(job: &Job) -> Markup {
    let cause = last_failure(job).filter(|_| Condition::of(job) < Condition::Running);
    let cause = job.roster.clone().or(cause.map(timeline::headline));
    html! {
        li data-key=(job.name) {
            (badge(job)) " " b { (job.name) } " " (jobs::state(job))
            @if let Some(cause) = cause { br; span .quiet { (cause) } }
        }
    }
}

fn badge(job: &Job) -> Markup {
    let Look { class, mark, word } = look(Condition::of(job));
    let (mark, word) = match (job.state, Condition::of(job)) {
        (JobState::Stopped, _) => ("■", job.state.to_string()),
        (JobState::Running, Condition::Down) => (mark, "stalled".into()),
        (JobState::Running, Condition::Troubled) => (mark, word.into()),
        (state, _) => (mark, state.to_string()),
    };
    html! { span .badge .(class) { (mark) " " (word) } }
}

/// `run` has all rounds of the one that has failed.
fn failure(round: &Round, run: &[Round]) -> Markup {
    let (ago, next) = (
        round.ended_seconds_ago.unwrap_or(0.0),
        run.iter().find(|next| next.number > round.number),
    );
    html! {
        div .failure data-key={ "failure " (round.number) } {
            h3 { "What ended round " (round.number) span .quiet { ", " (time(ago)) " ago" } }
            pre { (round.ending.join("\n")) }
            @if let Some(next) = next {
                p { "Round " (next.number) " began " (short_time(ago - next.began_seconds_ago)) " later, on " (count(next.size, "node")) "." }
            }
        }
    }
}

fn nodes_out(job: &Job) -> Markup {
    let out = jobs::kept_out(job);
    html! {
        @if !out.is_empty() {
            div .alarm data-key="out" {
                h3 { "Out of the job" }
                ul { @for (state, name, why) in out.iter().take(NODES_SHOWN) {
                    li { b { (name) } " is " (state) ", since " (why) }
                } }
                (more(out.len(), NODES_SHOWN, "more node"))
            }
        }
    }
}

fn ranks(workers: &Workers, is_running: bool) -> Markup {
    let states = [
        (State::Failed, &workers.failed),
        (State::Missing, &workers.missing),
        (State::Waiting, &workers.waiting),
        (State::Stopped, &workers.stopped),
        (State::Finished, &workers.finished),
    ];
    html! {
        div .stale[!is_running] data-key="ranks" {
            h3 { "Ranks in round " (workers.round) @if !is_running { ", as they were last seen" } }
            (grid(workers.size, &states, if is_running { State::Running } else { State::Unknown }))
        }
    }
}

fn nodes(job: &Job) -> Markup {
    let launchers = job.workers.as_ref().map_or(&[][..], |workers| &workers.launchers);
    let ranks_of = |rank: Option<usize>, state: NodeState| {
        launchers
            .get(rank.filter(|_| state == NodeState::Member)?)
            .map(|launcher| ranks_text(&launcher.ranks))
    };
    let rows: Vec<_> = if jobs::is_coordinated(job) {
        job.nodes.iter().map(|node| (node.rank, &node.host, node.pid, node.state)).collect()
    } else {
        let launchers = launchers.iter().enumerate();
        launchers.map(|(rank, l)| (Some(rank), &l.host, l.pid, NodeState::Member)).collect()
    };
    let total = rows.len() + job.unlisted_nodes;
    let spares = rows.iter().filter(|row| row.3 == NodeState::Spare).count();
    html! {
        @if total > 0 {
            details open[total <= NODES_UNFOLDED] data-key="nodes" {
                summary { (count(total, "node")) @if spares > 0 { ", with " (count(spares, "spare")) } }
                div .scrolls tabindex="0" {
                    table {
                        thead { tr { th { "Node" } th { "Host" } th { "Pid" } th { "State" } th { "Workers" } } }
                        tbody {
                            @for &(rank, host, pid, state) in rows.iter().take(NODES_SHOWN) {
                                tr data-key={ (host) " " (pid) } {
                                    td { @if let Some(rank) = rank { (rank) } }
                                    td { (host) } td { (pid) } td { (state) }
                                    td { (ranks_of(rank, state).unwrap_or_default()) }
                                }
                            }
                        }
                    }
                }
                (more(total, rows.len().min(NODES_SHOWN), "more node"))
            }
        }
    }
}
