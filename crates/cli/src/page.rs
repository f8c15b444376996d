//! The live page: a store's status as HTML, which fetches itself again.

mod grid;
mod job;
mod names;
mod timeline;

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, html};
use musterpoint::store::status::{Group, Job, Status};
use musterpoint_launcher::LauncherEnd;
use musterpoint_launcher::report;
use musterpoint_launcher::report::jobs::{Condition, JOBS_DESCRIBED, by_condition};
use musterpoint_launcher::text::{count, time};

use self::grid::{State, grid};

pub(crate) const STYLE: &str = include_str!("page/page.css");
pub(crate) const SCRIPT: &str = include_str!("page/page.js");

/// This keeps the page's size from growing much with the store's.
const GROUPS_SHOWN: usize = 10;

/// `end` is that of the launcher that serves the page, which then updates no more.
pub(crate) fn render(status: &Status, end: Option<&LauncherEnd>) -> String {
    let jobs = by_condition(&status.jobs);
    let (described, listed) = jobs.split_at(jobs.len().min(JOBS_DESCRIBED));
    let worst =
        jobs.first().map(|job| Condition::of(job)).filter(|&worst| worst < Condition::Running);
    let mut groups: Vec<_> = status.groups.iter().collect();
    groups.sort_by_key(|group| group.waiting_in.is_none());
    let (waits, totals) = (report::waiting_for_keys(status, report::by_address), &status.totals);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { @if let Some(worst) = worst { (job::look(worst).mark) " " } "Musterpoint" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                p #lost role="alert" hidden {}
                main data-ended[end.is_some()] {
                    header {
                        h1 { "Musterpoint" }
                        p .quiet {
                            "up " (time(totals.uptime_seconds as f64)) " · " (count(totals.clients, "client"))
                            " · " (count(totals.keys, "key")) " · " (ByteSize(totals.memory_bytes as u64))
                            " of " (ByteSize(totals.max_memory_bytes as u64))
                        }
                    }
                    (overview(&jobs))
                    @if let Some(end) = end {
                        section data-key="end" {
                            h2 { "The launcher has exited, so this page no longer updates" }
                            pre { (end.text) }
                        }
                    }
                    @if let Some(shortage) = report::file_shortage(totals) { p .alarm data-key="shortage" { (shortage) } }
                    @if let Some(note) = report::cut_short(status) { p .alarm data-key="cut" { (note) } }
                    @for job in described { (job::section(job)) }
                    @if !listed.is_empty() {
                        section data-key="more jobs" {
                            h2 { (count(listed.len(), "more job")) }
                            ul .jobs { @for job in listed { (job::line(job)) } }
                        }
                    }
                    @for group in groups.iter().take(GROUPS_SHOWN) { (group_section(group)) }
                    (more(groups.len(), GROUPS_SHOWN, "more group"))
                    (names::sections(&status.names))
                    @if !waits.is_empty() { section data-key="waits" { h2 { "Waiting for keys" } pre { (waits) } } }
                    @if jobs.is_empty() && groups.is_empty() && status.names.is_empty() && waits.is_empty() {
                        section { p { "No job or group is here, and nobody is waiting. Start one with " code { "musterpoint run --nodes N --store ADDRESS" } "." } }
                    }
                }
            }
        }
    };
    page.into_string()
}

/// How many jobs are in each condition.
fn overview(jobs: &[&Job]) -> Markup {
    html! {
        p .overview data-key="overview" {
            @for alike in jobs.chunk_by(|a, b| Condition::of(a) == Condition::of(b)) {
                @let look = job::look(Condition::of(alike[0]));
                span .badge .(look.class) { (look.mark) " " (alike.len()) " " (look.word) } " "
            }
        }
    }
}

fn group_section(group: &Group) -> Markup {
    let mut states = vec![(State::Missing, &group.missing), (State::Left, &group.left)];
    states.extend(group.waiting_in.as_ref().map(|_| (State::Waiting, &group.present)));
    html! {
        section data-key={ "group " (group.name) } {
            h2 { "Group " (group.name) }
            p .state {
                @match &group.waiting_in {
                    Some(step) => { "in " (step) " for " (time(group.seconds)) ": missing " (group.missing) " of " (group.size) }
                    None => { "running with " (group.size) }
                }
            }
            (grid(group.size, &states, State::Running))
        }
    }
}

fn more(total: usize, shown: usize, noun: &str) -> Markup {
    html! { @if total > shown { p .quiet { "… and " (count(total - shown, noun)) } } }
}
