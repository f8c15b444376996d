//! Small pieces of the sentences that people read.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use musterpoint_proto::status::Ranks;
use musterpoint_util::Printable;
#[cfg(unix)]
pub(crate) use musterpoint_util::cut;

const NAMES_SHOWN: usize = 3;

/// As in `rank 2` and `ranks 0-1, 3`.
pub fn ranks_text(ranks: &Ranks) -> String {
    format!("rank{} {ranks}", if ranks.len() == 1 { "" } else { "s" })
}

/// Text from another process, as one line that a terminal only shows.
pub fn printable(text: &str) -> String {
    Printable(text.as_bytes()).to_string()
}

/// The first few of `total` names, and how many more there are.
pub fn first_few(names: impl Iterator<Item = String>, total: usize) -> String {
    let shown = names.take(NAMES_SHOWN).collect::<Vec<_>>().join(", ");
    match total.saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// As in `1 key` and `2 keys`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// In whole seconds, as in `1h 2m 3s`.
pub fn time(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds as u64))
}

/// What the time was so many seconds ago, as in `2027-01-02T06:47:19Z`.
pub fn time_of_day(seconds_ago: f64) -> humantime::Rfc3339Timestamp {
    let ago = Duration::try_from_secs_f64(seconds_ago).unwrap_or_default();
    let time = SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH);
    humantime::format_rfc3339_seconds(time.max(UNIX_EPOCH))
}
