//! Reads a worker's last words: its exception, and whether it only complains of a peer.

use serde::{Deserialize, Serialize};

use crate::text::cut;

const TRACEBACK: &str = "Traceback (most recent call last):";
const LINES_SHOWN: usize = 10;
const LINE_LEN: usize = 200;
const EXCEPTION_LEN: usize = 400;

/// A line that has one of these names and one of the texts below is about another rank.
const LIBRARIES: [&str; 7] =
    ["gloo", "Gloo", "NCCL", "nccl", "DistNetworkError", "DistStoreError", "error: group \""];
const PEER_FAULTS: [&str; 15] = [
    "closed by peer",
    "reset by peer",
    "Broken pipe",
    "Connection refused",
    "Read error",
    "connectFullMesh",
    "Socket closed",
    "Socket unexpectedly closed",
    "imed out",
    "imeout",
    "emote process exited",
    "ncclRemoteError",
    "was killed or dropped",
    "fell silent",
    "has left the group",
];
/// These may be about another rank, or about any other server.
const CONNECTION_FAULTS: [&str; 7] = [
    "reset by peer",
    "closed by peer",
    "Broken pipe",
    "Connection refused",
    "ConnectionError",
    "ConnectionResetError",
    "EOFError",
];

/// Whose fault a failure seems to be.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Symptom {
    #[default]
    Own,
    LostConnection,
    LostPeer,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct LastWords {
    pub(super) symptom: Symptom,
    pub(super) exception: Option<String>,
    pub(super) lines: Vec<String>,
}

impl LastWords {
    /// `recorded` is the exception in the worker's error file.
    pub(super) fn read(stderr: &str, recorded: Option<String>) -> Self {
        // Of a progress bar, only the last state is on the screen.
        let lines = stderr
            .lines()
            .filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
        let lines: Vec<_> = lines.map(without_rank).collect();
        let traceback = lines.iter().rposition(|line| line.ends_with(TRACEBACK));
        let raised = traceback
            .and_then(|start| (start + 1..lines.len()).find(|&i| !lines[i].starts_with(' ')));
        // Warnings at exit can push a traceback far up. One that is further up still has been handled.
        let raised = raised.filter(|&at| lines.len() - at <= 10 * LINES_SHOWN);
        let exception = recorded.or(raised.map(|at| lines[at].into()));

        let end = raised.map_or(lines.len(), |at| lines.len().min(at + LINES_SHOWN / 2));
        let shown = &lines[end.saturating_sub(LINES_SHOWN)..end];
        let complaint = raised.map_or(shown, |at| &lines[at..end]);
        let complaint =
            complaint.iter().copied().chain(exception.iter().flat_map(|text| text.lines()));
        Self {
            symptom: complaint.map(symptom_of).max().unwrap_or_default(),
            exception: exception
                .as_ref()
                .and_then(|text| text.lines().next())
                .map(|line| cut(line, EXCEPTION_LEN)),
            lines: shown.iter().map(|line| cut(line, LINE_LEN)).collect(),
        }
    }
}

/// PyTorch puts `[rank3]: ` before each line of a traceback, once for each process group it has begun.
fn without_rank(mut line: &str) -> &str {
    while let Some((rank, text)) =
        line.strip_prefix("[rank").and_then(|rest| rest.split_once("]: "))
        && rank.parse::<usize>().is_ok()
    {
        line = text;
    }
    line
}

fn symptom_of(line: &str) -> Symptom {
    let has = |texts: &[&str]| texts.iter().any(|text| line.contains(text));
    match (has(&LIBRARIES) && has(&PEER_FAULTS), has(&CONNECTION_FAULTS)) {
        (true, _) => Symptom::LostPeer,
        (false, true) => Symptom::LostConnection,
        (false, false) => Symptom::Own,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traceback(exception: &str) -> String {
        format!(
            "[rank2]: {TRACEBACK}\n[rank2]:   File \"a.py\", line 1\n[rank2]:     f()\n[rank2]: {exception}\n"
        )
    }

    #[test]
    fn the_last_exception_is_found_among_bars_and_warnings() {
        let stderr = format!(
            "{}1%\r2%\r\n{}{}",
            traceback("KeyError: 1"),
            traceback("ValueError: boom"),
            "warning\n".repeat(30)
        );
        let words = LastWords::read(&stderr, None);
        assert_eq!(
            (words.exception.as_deref(), words.symptom),
            (Some("ValueError: boom"), Symptom::Own)
        );
        assert_eq!(words.lines[..3], ["KeyError: 1", "2%", TRACEBACK]);
        assert_eq!(
            LastWords::read(&stderr, Some("Other: a\nb".into())).exception.unwrap(),
            "Other: a"
        );
        assert_eq!(LastWords::read(&(stderr + &"step\n".repeat(100)), None).exception, None);
        let twice = traceback("KeyError: 1").replace("[rank2]: ", "[rank2]: [rank2]: ");
        assert_eq!(LastWords::read(&twice, None).exception.unwrap(), "KeyError: 1");
        assert_eq!(LastWords::read("", None), LastWords::default());
    }

    #[test]
    fn only_a_collectives_library_speaks_of_a_peer() {
        for (stderr, symptom) in [
            (
                traceback(
                    "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer",
                ),
                Symptom::LostPeer,
            ),
            (
                traceback("torch.distributed.DistStoreError: wait timeout after 5000ms"),
                Symptom::LostPeer,
            ),
            ("  what():  [gloo/transport/tcp/pair.cc:544] Read error\n".into(), Symptom::LostPeer),
            (
                traceback("ConnectionResetError: [Errno 104] Connection reset by peer"),
                Symptom::LostConnection,
            ),
            (traceback("TimeoutError: the download timed out"), Symptom::Own),
            (
                format!("[Gloo] Rank 0 is connected\n{}", traceback("ValueError: boom")),
                Symptom::Own,
            ),
        ] {
            assert_eq!(LastWords::read(&stderr, None).symptom, symptom, "{stderr}");
        }
    }
}
