//! Small pieces of the sentences that people read.

use std::time::Duration;

use musterpoint_proto::status::Ranks;
use musterpoint_util::Printable;

const NAMES_SHOWN: usize = 3;

/// As in `rank 2` and `ranks 0-1, 3`.
pub fn ranks_text(ranks: &Ranks) -> String {
    format!("rank{} {ranks}", if ranks.len() == 1 { "" } else { "s" })
}

/// Text from another process, as one line that a terminal only shows.
pub fn printable(text: &str) -> String {
    Printable(text.as_bytes()).to_string()
}

/// At most `len` bytes of `text`, which then ends in an ellipsis.
#[cfg(unix)]
pub(crate) fn cut(text: &str, len: usize) -> String {
    match text.len() > len {
        true => format!("{}…", &text[..text.floor_char_boundary(len - '…'.len_utf8())]),
        false => text.into(),
    }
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
