//! Splits a list of endpoints, however it was typed or pasted.

use super::{QUOTES, is_padding, single};
use crate::{EndpointError, EndpointList};

pub(crate) fn list(input: &str) -> Result<EndpointList, EndpointError> {
    let not_single = match single(input) {
        Ok(endpoint) => return Ok(endpoint.into()),
        Err(error) => error,
    };
    let text = unwrap(trim(input));
    EndpointList::collect(entries(text).map(|entry| single(entry).map(EndpointList::from)))
        // A lone entry is quoted as it was given, brackets and all.
        .map_err(|bad_entry| if entries(text).nth(1).is_some() { bad_entry } else { not_single })
}

/// Quotes need not pair up, since `"a:1,b:2"` and `"a:1","b:2"` begin and end alike.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|c| {
        is_padding(c) || QUOTES.iter().any(|&(open, close)| c == open || c == close)
    })
}

/// Removes the brackets of an array or a tuple, but not those of `[::1]:80` or `('host', 80)`.
fn unwrap(text: &str) -> &str {
    let is_entry = |entry| single(entry).is_ok();
    inside(text, '[', ']')
        .or_else(|| inside(text, '(', ')').filter(|inner| entries(inner).take(1).all(is_entry)))
        .unwrap_or(text)
}

/// The text between a first and a last bracket that belong together.
fn inside(text: &str, open: char, close: char) -> Option<&str> {
    let inner = text.strip_prefix(open)?.strip_suffix(close)?;
    let depth = inner.chars().try_fold(0_usize, |depth, c| match c == close {
        true => depth.checked_sub(1),
        false => Some(depth + usize::from(c == open)),
    });
    depth.map(|_| inner)
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    let mut in_pair = false;
    let is_separator = move |c| {
        in_pair = c == '(' || (in_pair && c != ')');
        !in_pair && matches!(c, ',' | ';' | '\n' | '\r' | '，')
    };
    text.split(is_separator).map(trim).flat_map(words).map(trim).filter(|entry| !entry.is_empty())
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_list = is_list_of_words(text);
    text.split(move |c: char| is_list && c.is_whitespace())
}

/// Spaces separate the entries of `a:1 b:2`, while `a : 1` and `unix:/a b` are one entry each.
pub(super) fn is_list_of_words(text: &str) -> bool {
    text.contains(char::is_whitespace) && text.split_whitespace().all(|word| word.contains(':'))
}
