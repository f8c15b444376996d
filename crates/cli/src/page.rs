//! The live page: a store's status as HTML, which fetches itself again.

mod grid;
mod names;

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, html};
use musterpoint::store::status::{Group, Job, NodeState, Round, Status, Workers};
use musterpoint_launcher::report::{self, job_state, round_times};
use musterpoint_launcher::text::{count, ranks_text, time};

use self::grid::{State, grid};

pub(crate) const STYLE: &str = include_str!("page/page.css");
pub(crate) const SCRIPT: &str = include_str!("page/page.js");

/// These keep the page's size from growing with the store's.
const JOBS_SHOWN: usize = 20;
const GROUPS_SHOWN: usize = 10;
const NODES_SHOWN: usize = 2048;
/// A longer table of nodes begins folded.
const NODES_UNFOLDED: usize = 16;

pub(crate) fn render(status: &Status) -> String {
    let mut jobs: Vec<_> = status.jobs.iter().collect();
    jobs.sort_by_key(|job| job.nodes.is_empty() && job.workers.is_none());
    let mut groups: Vec<_> = status.groups.iter().collect();
    groups.sort_by_key(|group| group.waiting_in.is_none());
    let (waits, totals) = (report::waiting_for_keys(status, report::by_address), &status.totals);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Musterpoint" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                p #lost role="alert" hidden {}
                main {
                    header {
                        h1 { "Musterpoint" }
                        p .quiet {
                            "up " (time(totals.uptime_seconds as f64)) " · " (count(totals.clients, "client"))
                            " · " (count(totals.keys, "key")) " · " (ByteSize(totals.memory_bytes as u64))
                            " of " (ByteSize(totals.max_memory_bytes as u64))
                        }
                    }
                    @if let Some(shortage) = report::file_shortage(totals) { p .alarm { (shortage) } }
                    @for job in jobs.iter().take(JOBS_SHOWN) { (job_section(job)) }
                    (more(jobs.len(), JOBS_SHOWN, "more job"))
                    @for group in groups.iter().take(GROUPS_SHOWN) { (group_section(group)) }
                    (more(groups.len(), GROUPS_SHOWN, "more group"))
                    (names::sections(&status.names))
                    @if !waits.is_empty() { section { h2 { "Waiting for keys" } pre { (waits) } } }
                    @if jobs.is_empty() && groups.is_empty() && status.names.is_empty() && waits.is_empty() {
                        section { p { "No job or group is here, and nobody is waiting. Start one with " code { "musterpoint run --nodes N --store ADDRESS" } "." } }
                    }
                }
            }
        }
    };
    page.into_string()
}

fn job_section(job: &Job) -> Markup {
    let failure = job.rounds.iter().rfind(|round| round.has_failed);
    html! {
        section {
            h2 { "Job " (job.name) }
            p .state { (job_state(job)) }
            @if let Some(roster) = &job.roster { p { (roster) } }
            (nodes_out(job))
            @if let Some(workers) = &job.workers {
                @if !workers.report.is_empty() {
                    div .alarm { h3 { "Who is missing, and who waits" } pre { (workers.report.join("\n")) } }
                }
                h3 { "Ranks in round " (workers.round) }
                (workers_grid(workers))
            }
            @if let Some(round) = failure {
                div .failure { h3 { "What ended round " (round.number) } pre { (round.ending.join("\n")) } }
            }
            (nodes(job))
            @if !job.rounds.is_empty() {
                h3 { "Rounds" }
                ol .rounds { @for round in job.rounds.iter().rev() { (round_item(round)) } }
            }
        }
    }
}

fn nodes_out(job: &Job) -> Markup {
    let out =
        Vec::from_iter(job.nodes.iter().filter_map(|node| Some((node, node.reason.as_ref()?))));
    html! {
        @if !out.is_empty() {
            div .alarm {
                h3 { "Out of the job" }
                ul { @for (node, why) in out.iter().take(NODES_SHOWN) {
                    li { strong { (node.host) } " (pid " (node.pid) ") is " (node.state) ", since " (why) }
                } }
                (more(out.len(), NODES_SHOWN, "more node"))
            }
        }
    }
}

fn workers_grid(workers: &Workers) -> Markup {
    let states = [
        (State::Failed, &workers.failed),
        (State::Missing, &workers.missing),
        (State::Waiting, &workers.waiting),
        (State::Stopped, &workers.stopped),
        (State::Finished, &workers.finished),
    ];
    grid(workers.size, &states)
}

fn nodes(job: &Job) -> Markup {
    let launchers = job.workers.as_ref().map_or(&[][..], |workers| &workers.launchers);
    let ranks_of = |rank: Option<usize>, state: NodeState| {
        launchers
            .get(rank.filter(|_| state == NodeState::Member)?)
            .map(|launcher| ranks_text(&launcher.ranks))
    };
    // A round's own store knows its launchers, but is not their coordinator.
    let rows: Vec<_> = match job.rounds.is_empty() && job.nodes.is_empty() {
        true => launchers
            .iter()
            .enumerate()
            .map(|(rank, l)| (Some(rank), &l.host, l.pid, NodeState::Member))
            .collect(),
        false => {
            job.nodes.iter().map(|node| (node.rank, &node.host, node.pid, node.state)).collect()
        }
    };
    let (total, spares) = (
        rows.len() + job.unlisted_nodes,
        rows.iter().filter(|row| row.3 == NodeState::Spare).count(),
    );
    html! {
        @if total > 0 {
            details open[total <= NODES_UNFOLDED] {
                summary { (count(total, "node")) @if spares > 0 { ", with " (count(spares, "spare")) } }
                table {
                    thead { tr { th { "Node" } th { "Host" } th { "Pid" } th { "State" } th { "Workers" } } }
                    tbody {
                        @for &(rank, host, pid, state) in rows.iter().take(NODES_SHOWN) {
                            tr {
                                td { @if let Some(rank) = rank { (rank) } }
                                td { (host) } td { (pid) } td { (state) }
                                td { (ranks_of(rank, state).unwrap_or_default()) }
                            }
                        }
                    }
                }
                (more(total, rows.len().min(NODES_SHOWN), "more node"))
            }
        }
    }
}

fn round_item(round: &Round) -> Markup {
    html! { li { (round_times(round)) @if let Some(line) = round.ending.first() { br; span .quiet { (line) } } } }
}

fn group_section(group: &Group) -> Markup {
    let mut states = vec![(State::Missing, &group.missing), (State::Left, &group.left)];
    states.extend(group.waiting_in.as_ref().map(|_| (State::Waiting, &group.present)));
    html! {
        section {
            h2 { "Group " (group.name) }
            p .state {
                @match &group.waiting_in {
                    Some(step) => { "in " (step) " for " (time(group.seconds)) ": missing " (group.missing) " of " (group.size) }
                    None => { "running with " (group.size) }
                }
            }
            (grid(group.size, &states))
        }
    }
}

fn more(total: usize, shown: usize, noun: &str) -> Markup {
    html! { @if total > shown { p .quiet { "… and " (count(total - shown, noun)) } } }
}
