//! A picture of every rank's state, whose size does not grow with their number.

use std::ops::Range;

use maud::{Markup, html};
use musterpoint::store::status::Ranks;
use musterpoint_launcher::text::ranks_text;
use rangemap::RangeMap;

/// Up to this many ranks have a numbered cell each. More are drawn as rows of small squares.
const MAX_CELLS: usize = 256;
/// The most runs of one state that are drawn. The legend still counts the rest.
const MAX_RUNS: usize = 5000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Running,
    Waiting,
    Missing,
    Failed,
    Stopped,
    Finished,
    Left,
    /// It was running when its round ended, and nothing more is known.
    Unknown,
}

impl State {
    /// Its name, which is also its class, and a mark that tells it apart without colour.
    fn label(self) -> (&'static str, &'static str) {
        match self {
            Self::Running => ("running", "▸"),
            Self::Waiting => ("waiting", "…"),
            Self::Missing => ("missing", "?"),
            Self::Failed => ("failed", "✕"),
            Self::Stopped => ("stopped", "■"),
            Self::Finished => ("finished", "✓"),
            Self::Left => ("left", "↩"),
            Self::Unknown => ("unknown", "·"),
        }
    }
}

/// A rank has the first of `states` that lists it, and otherwise `rest`.
pub(super) fn grid(size: usize, states: &[(State, &Ranks)], rest: State) -> Markup {
    let mut runs = RangeMap::from_iter((size > 0).then_some((0..size, rest)));
    for (state, ranks) in states.iter().rev() {
        let ranges =
            ranks.ranges().map(|range| *range.start()..size.min(range.end().saturating_add(1)));
        runs.extend(ranges.filter(|range| !range.is_empty()).map(|range| (range, *state)));
    }
    let runs_of = |state: State| {
        runs.iter().filter(move |(_, other)| **other == state).map(|(run, _)| run.clone())
    };
    let present = states.iter().map(|&(state, _)| state).chain([rest]);
    let present: Vec<_> = present.filter(|&state| runs_of(state).next().is_some()).collect();
    let columns = (2 * size.isqrt()).next_multiple_of(10).max(10);
    html! {
        @if size <= MAX_CELLS {
            ol .cells {
                @for (rank, (name, mark)) in (0..size).filter_map(|rank| Some((rank, runs.get(&rank)?.label()))) {
                    li .(name) aria-label={ "rank " (rank) ", " (name) } { (rank) " " (mark) }
                }
            }
        } @else {
            svg .map viewBox={ "0 0 " (columns) " " (size.div_ceil(columns)) } role="img" aria-label="Every rank's state; the list below has the same" {
                pattern #squares width="1" height="1" patternUnits="userSpaceOnUse" { path d="M0 1H1V0" {} }
                @for &state in present.iter().rev() {
                    path .(state.label().0) d=(outline(runs_of(state), columns)) {}
                }
                rect .lines width="100%" height="100%" fill="url(#squares)" {}
                // One square among thousands is easy to miss.
                @for run in runs_of(State::Failed).chain(runs_of(State::Missing)).filter(|run| run.len() <= 2).take(64) {
                    circle cx={ (run.start % columns) ".5" } cy={ (run.start / columns) ".5" } r=(columns / 80 + 1) {}
                }
            }
            p .quiet { (columns) " ranks in each row, from rank 0 at the top left." }
        }
        ul .legend {
            @for &state in &present {
                @let (name, mark) = state.label();
                @let ranks: Ranks = runs_of(state).take(MAX_RUNS).flat_map(|run| run.take(1 << 20)).collect();
                li { span .swatch .(name) { (mark) } " " b { (runs_of(state).map(|run| run.len()).sum::<usize>()) " " (name) } ": " (ranks_text(&ranks)) }
            }
        }
    }
}

/// A run covers the end of one row, some whole rows and the start of another.
fn outline(runs: impl Iterator<Item = Range<usize>>, columns: usize) -> String {
    let parts = runs.take(MAX_RUNS).flat_map(|run| {
        let first_break = run.start.next_multiple_of(columns).min(run.end);
        let last_break = (run.end / columns * columns).max(first_break);
        [run.start..first_break, first_break..last_break, last_break..run.end]
    });
    let rectangle = |part: Range<usize>| {
        let (width, height) = (part.len().min(columns), part.len().div_ceil(columns));
        format!("M{} {}h{width}v{height}h-{width}z", part.start % columns, part.start / columns)
    };
    parts.filter(|part| !part.is_empty()).map(rectangle).collect()
}
