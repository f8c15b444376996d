//! Looks for the lines that `--progress` and `--grow-after` describe.

use std::sync::Arc;

use musterpoint_proto::job::message::Policy;
use regex_lite::Regex;
use tokio::sync::Notify;

/// Only this much of the start of a line is looked at.
const MAX_LINE_LEN: usize = 4 << 10;

#[derive(Debug, Default)]
pub(crate) struct Patterns {
    progress: Option<Regex>,
    growth: Option<Regex>,
    /// Is told of each line after which the job may grow.
    pub(crate) may_grow: Notify,
}

/// One stream's lines. A carriage return ends one too, as it does each state of a progress bar.
#[derive(Debug)]
pub(super) struct Scanner {
    patterns: Arc<Patterns>,
    line: Vec<u8>,
}

/// Says what is wrong with a regular expression.
///
/// # Errors
///
/// If it is empty, too long or malformed.
pub fn check_pattern(text: &str) -> Result<(), String> {
    match text.len() {
        0 => Err("it is empty, and would match every line; is a shell variable unset?".into()),
        len if len > Policy::MAX_PATTERN_LEN => {
            Err(format!("it is over {} bytes", Policy::MAX_PATTERN_LEN))
        }
        _ => Regex::new(text)
            .map(drop)
            .map_err(|error| format!("it is no regular expression: {error}")),
    }
}

impl Patterns {
    pub(crate) fn new(policy: &Policy) -> Result<Self, regex_lite::Error> {
        let [progress, growth] = [policy.progress.as_deref(), policy.grow_after()]
            .map(|text| text.map(Regex::new).transpose());
        Ok(Self { progress: progress?, growth: growth?, may_grow: Notify::new() })
    }
}

impl Scanner {
    pub(super) fn new(patterns: Arc<Patterns>) -> Self {
        Self { patterns, line: Vec::new() }
    }

    /// Takes the stream's next bytes, and gives whether they show progress.
    pub(super) fn scan(&mut self, bytes: &[u8]) -> bool {
        let Patterns { progress, growth, may_grow } = &*self.patterns;
        let mut shows_progress = progress.is_none();
        if progress.is_none() && growth.is_none() {
            return shows_progress;
        }
        for part in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let complete = part.strip_suffix(b"\n").or(part.strip_suffix(b"\r"));
            self.line.extend(complete.unwrap_or(part).iter().take(MAX_LINE_LEN - self.line.len()));
            if complete.is_some() && !self.line.is_empty() {
                let line = String::from_utf8_lossy(&self.line);
                let matches =
                    |pattern: &Option<Regex>| pattern.as_ref().is_some_and(|p| p.is_match(&line));
                shows_progress = shows_progress || matches(progress);
                if matches(growth) {
                    may_grow.notify_one();
                }
                self.line.clear();
            }
        }
        shows_progress
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_counts_once_it_is_whole_however_it_arrives() {
        let policy = Policy { progress: Some(r"^step \d+$".into()), ..Policy::default() };
        let mut scanner = Scanner::new(Arc::new(Patterns::new(&policy).unwrap()));
        let long = "x".repeat(3 * MAX_LINE_LEN);
        for (bytes, counts) in [
            (&b"retrying\nst"[..], false),
            (b"ep 1", false),
            (b"2\r\nretrying\n", true),
            (b"\rstep 3\r", true),
            (long.as_bytes(), false),
            (b"step 4\n\xff\n", false),
            (b"step 5\n", true),
        ] {
            assert_eq!(scanner.scan(bytes), counts, "{:.20}", bytes.escape_ascii().to_string());
        }
    }
}
