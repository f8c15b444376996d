//! The rounds of one run, with their causes and the time between them.

use maud::{Markup, html};
use musterpoint::store::status::Round;
use musterpoint_launcher::report::jobs::{forgotten_rounds, round_times, short_time};

/// The least width of a round, in percent, so that one which has failed at once can be seen.
const MIN_WIDTH: f64 = 3.0;

/// Each round as wide as it was long. The gaps are the time lost. `rounds` has the oldest first.
pub(super) fn bar(rounds: &[Round]) -> Markup {
    let end_of = |round: &Round| round.ended_seconds_ago.unwrap_or(0.0);
    let (start, end) =
        (rounds.first().map_or(0.0, |r| r.began_seconds_ago), rounds.last().map_or(0.0, end_of));
    let scale = (100.0 - MIN_WIDTH * rounds.len() as f64) / (start - end).max(0.001);
    html! {
        svg .timeline role="img" aria-label="The rounds over time; the list below has the same" {
            @for (index, round) in rounds.iter().enumerate() {
                @let x = (start - round.began_seconds_ago) * scale + MIN_WIDTH * index as f64;
                @let width = (round.began_seconds_ago - end_of(round)).max(0.0) * scale + MIN_WIDTH;
                g .(class_of(round)) {
                    rect x={ (format!("{x:.1}")) "%" } width={ (format!("{width:.1}")) "%" } height="100%" rx="3" {}
                    text x={ (format!("{:.1}", x + width - MIN_WIDTH / 2.0)) "%" } y="50%" { (mark_of(round)) }
                }
            }
        }
    }
}

/// The newest first. Each that has more to say is a fold.
pub(super) fn list(rounds: &[Round]) -> Markup {
    let item = |(index, round): (usize, &Round)| {
        let lost = round
            .ended_seconds_ago
            .zip(rounds.get(index + 1))
            .map(|(ago, next)| ago - next.began_seconds_ago);
        let line = html! {
            span .swatch .(class_of(round)) { (mark_of(round)) } " "
            @if let Some(cause) = &round.cause {
                b { @if round.has_failed { "failed: " } (cause.replace('_', " ")) } " · "
            }
            span { (round_times(round)) }
            @if let Some(lost) = lost { span { " · " (short_time(lost)) " lost" } }
            @if !round.ending.is_empty() { br; span .quiet { (headline(round)) } }
        };
        html! {
            li data-key=(round.number) {
                @if round.ending.len() > 1 { details { summary { (line) } pre { (round.ending.join("\n")) } } } @else { (line) }
            }
        }
    };
    html! {
        ol .rounds { @for round in rounds.iter().enumerate().rev() { (item(round)) } }
        @if let Some(note) = forgotten_rounds(rounds) { p .quiet { (note) } }
    }
}

/// A root cause has its culprit on the first line, and its exception on the second.
pub(super) fn headline(round: &Round) -> String {
    Vec::from_iter(round.ending.iter().take(2).map(|line| line.trim())).join(": ")
}

fn class_of(round: &Round) -> &'static str {
    match round.ended_seconds_ago {
        _ if round.has_failed => "failed",
        Some(_) => "finished",
        None => "running",
    }
}

fn mark_of(round: &Round) -> &'static str {
    match round.cause.as_deref() {
        _ if round.has_failed => "✕",
        None if round.ended_seconds_ago.is_none() => "▸",
        None => "■",
        Some("finished") => "✓",
        Some("stopped") => "■",
        Some(_) => "↻",
    }
}
