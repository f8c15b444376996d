//! Reads a worker's last words: its exception, and whether it only complains of a peer.

use serde::{Deserialize, Serialize};

use super::patterns::{COLLECTIVE_TIMEOUT, COLLECTIVES, EXIT_WARNING, meaning_of};
use crate::text::cut;

const TRACEBACK: &str = "Traceback (most recent call last):";
/// Python puts one of these between an exception and the one that it has led to.
const CHAINS: [&str; 2] =
    ["During handling of the above exception", "The above exception was the direct cause"];
/// The C++ runtime prints the first, and then the second before the exception's message.
const ABORT: &str = "terminate called after throwing";
const ABORT_MESSAGE: &str = "what():";
/// Every rank raises this when some have failed to save or load, and it lists those.
const CHECKPOINT_FAILURE: &str = "CheckpointException ranks:";
const LINES_SHOWN: usize = 10;
/// The lines of a message that are read for its meaning.
const MESSAGE_LINES: usize = 5;
const LINE_LEN: usize = 200;
const EXCEPTION_LEN: usize = 400;

/// Whose fault a failure seems to be.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Symptom {
    #[default]
    Own,
    Memory,
    Hardware,
    /// A library of collectives has failed, in words that do not say because of whom.
    Unrecognised,
    LostConnection,
    LostPeer,
}

/// A rank that a worker's exception lists as the one that has failed, with that rank's error.
pub(crate) type Accusation = (usize, String);

#[derive(Debug, Default, PartialEq)]
pub(crate) struct LastWords {
    pub(crate) symptom: Symptom,
    pub(super) exception: Option<String>,
    /// Whether the worker has gone on for a while after that. [`read`](Self::read) cannot tell.
    pub(super) is_exception_old: bool,
    pub(super) accusation: Option<Accusation>,
    pub(super) lines: Vec<String>,
}

impl Symptom {
    /// Whether it shows that no other rank has caused it.
    pub(crate) fn is_own(self) -> bool {
        self.is_from_program() || self == Self::Hardware
    }

    /// Whether the program has brought it about, so that every rank may meet it, or get over it.
    pub(crate) fn is_from_program(self) -> bool {
        matches!(self, Self::Own | Self::Memory)
    }
}

impl LastWords {
    pub(crate) fn has_fresh_exception(&self) -> bool {
        self.exception.is_some() && !self.is_exception_old
    }

    /// Whether NCCL has timed out, which makes every rank's flight recorder write a dump.
    pub(crate) fn is_collective_timeout(&self) -> bool {
        self.exception.iter().chain(&self.lines).any(|line| line.contains(COLLECTIVE_TIMEOUT))
    }

    /// `recorded` is the exception in the worker's error file.
    pub(crate) fn read(stderr: &str, recorded: Option<String>) -> Self {
        // Of a progress bar, only the last state is on the screen.
        let lines = stderr
            .lines()
            .filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
        let lines: Vec<_> = lines.map(without_rank).collect();
        let raised = last_exception(&lines);
        let end = raised.map_or(lines.len(), |at| lines.len().min(at + MESSAGE_LINES));
        let shown = &lines[end.saturating_sub(LINES_SHOWN)..end];

        let mut message = match raised {
            Some(at) => {
                let is_own = |line: &&str| !line.contains(ABORT) && !is_logged_remark(line);
                let own = lines[at..end].iter().copied().take_while(is_own);
                own.chain(causes(&lines[..at])).collect()
            }
            None => Vec::from_iter(shown.iter().copied().filter(|l| !l.contains(EXIT_WARNING))),
        };
        message.extend(recorded.iter().flat_map(|text| text.lines()));
        let is_from_collective = raised.is_some_and(|at| is_from_collective(&lines[..=at]));
        let meaning = meaning_of(&message).or(is_from_collective.then_some(Symptom::Unrecognised));
        let accusation = raised.and_then(|at| accusation(&lines[at..]));
        // A watchdog logs a device's error, and then ends the process with no exception.
        let logged = || shown.iter().rfind(|line| meaning_of(&[line]).is_some_and(Symptom::is_own));
        let printed = raised.map(|at| &lines[at]).or_else(logged).copied();
        let exception = recorded.as_deref().or(printed).and_then(|text| text.lines().next());
        Self {
            symptom: if accusation.is_some() {
                Symptom::LostPeer
            } else {
                meaning.unwrap_or_default()
            },
            exception: exception.map(|line| {
                cut(line.trim_start().trim_start_matches(ABORT_MESSAGE).trim_start(), EXCEPTION_LEN)
            }),
            is_exception_old: false,
            accusation,
            lines: shown.iter().map(|line| cut(line, LINE_LEN)).collect(),
        }
    }
}

/// The line on which the message of the exception begins that has ended the process.
fn last_exception(lines: &[&str]) -> Option<usize> {
    let traceback = lines.iter().rposition(|line| line.ends_with(TRACEBACK));
    let raised = traceback.and_then(|start| message_after(lines, start));
    let abort = lines.iter().rposition(|line| line.contains(ABORT));
    let aborted = abort
        .map(|at| at + 1)
        .filter(|&at| lines.get(at).is_some_and(|line| line.contains(ABORT_MESSAGE)));
    let last = match raised.zip(abort) {
        // An abort right after a traceback has come while the process was ending for that.
        Some((raised, abort)) if abort <= raised + 2 => Some(raised),
        _ => aborted.or(raised),
    };
    // Warnings at exit can push an exception far up. One that is further up still has been handled.
    last.filter(|&at| lines.len() - at <= 10 * LINES_SHOWN)
}

/// A warning or a note in the form of PyTorch's C++ log, as in `[rank0]:[W102 09:17:44.1 a.cpp:9] …`.
fn is_logged_remark(line: &str) -> bool {
    let line =
        line.strip_prefix("[rank").and_then(|rest| rest.split_once("]:")).map_or(line, |l| l.1);
    matches!(line.as_bytes(), [b'[', b'W' | b'I', b' ' | b'0'..=b'9', ..])
}

/// Whether the exception on the last line is one that a back end has raised in a collective.
fn is_from_collective(lines: &[&str]) -> bool {
    let [traceback @ .., exception] = lines else { return false };
    let mut frames = traceback.iter().rev().take_while(|line| line.starts_with(' '));
    let innermost = frames.find(|line| line.trim_start().starts_with("File "));
    exception.starts_with("RuntimeError") && innermost.is_some_and(|at| at.contains(COLLECTIVES))
}

fn message_after(lines: &[&str], traceback: usize) -> Option<usize> {
    (traceback + 1..lines.len()).find(|&at| !lines[at].starts_with(' '))
}

/// The exceptions that have led to the one whose traceback ends `lines`, as when a clean-up fails too.
fn causes<'a>(mut lines: &[&'a str]) -> Vec<&'a str> {
    let mut causes = Vec::new();
    while let Some(start) = lines.iter().rposition(|line| line.ends_with(TRACEBACK))
        && let [earlier @ .., chain] = &lines[..start]
        && CHAINS.iter().any(|text| chain.starts_with(text))
    {
        let traceback = earlier.iter().rposition(|line| line.ends_with(TRACEBACK));
        causes.extend(
            traceback.and_then(|start| message_after(earlier, start)).map(|at| earlier[at]),
        );
        lines = earlier;
    }
    causes
}

/// The first rank that a checkpoint's exception lists. `lines` begin with that exception.
fn accusation(lines: &[&str]) -> Option<Accusation> {
    let [exception, traceback, ..] = lines else { return None };
    let rank = traceback.strip_prefix(TRACEBACK)?.strip_prefix(" (RANK ")?.strip_suffix(')')?;
    let error = message_after(lines, 1).filter(|_| exception.contains(CHECKPOINT_FAILURE))?;
    Some((rank.parse().ok()?, cut(lines[error], EXCEPTION_LEN)))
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

    fn abort(message: &str) -> String {
        let frames =
            "frame #0: <unknown function> + 0x1d2 (0x7f00 in libtorch_cuda.so)\n".repeat(14);
        format!(
            "{ABORT} an instance of 'c10::DistBackendError'\n  what():  Process group watchdog thread \
             terminated with exception: {message}\nException raised from run:\n{frames}"
        )
    }

    #[test]
    fn an_abort_is_read_above_its_frames_and_past_an_exception_that_was_handled() {
        let (timeout, handled) =
            (abort("Watchdog caught collective operation timeout"), traceback("OSError: 5"));
        for (stderr, symptom, exception) in [
            (timeout.clone(), Symptom::LostPeer, "operation timeout"),
            (format!("{handled}skipping it\nstep 1\nstep 2\n{timeout}"), Symptom::LostPeer, "operation timeout"),
            (format!("{handled}{timeout}"), Symptom::Own, "OSError: 5"),
            (abort("CUDA error: uncorrectable ECC error encountered"), Symptom::Hardware, "error encountered"),
            (abort("CUDA error: of a new kind"), Symptom::Unrecognised, "a new kind"),
            ("[E101 a.cpp:9] Timeout watchdog caught exception: CUDA error: an illegal memory access".into(), Symptom::Own, "memory access"),
        ] {
            let words = LastWords::read(&stderr, None);
            assert_eq!(words.symptom, symptom, "{stderr}");
            assert!(words.exception.is_some_and(|own| own.ends_with(exception) && !own.contains("what()")), "{stderr}");
        }
    }

    #[test]
    fn a_clean_up_that_fails_after_a_lost_peer_is_still_a_bystanders() {
        let (first, second) =
            (traceback("RuntimeError: [gloo/pair.cc] Read error"), traceback("KeyError: 1"));
        let chained = format!("{first}\n{}, another exception occurred:\n\n{second}", CHAINS[0]);
        assert_eq!(LastWords::read(&chained, None).symptom, Symptom::LostPeer);
        assert_eq!(LastWords::read(&(first + &second), None).symptom, Symptom::Own);
    }

    #[test]
    fn a_checkpoints_exception_names_the_rank_that_has_failed() {
        let stderr = traceback("api.CheckpointException: CheckpointException ranks:dict_keys([3])")
            + &traceback("OSError: [Errno 28] No space left").replacen("):", "): (RANK 3)", 1);
        let words = LastWords::read(&stderr, None);
        assert_eq!(words.accusation, Some((3, "OSError: [Errno 28] No space left".into())));
    }

    #[test]
    fn the_warning_at_exit_is_no_part_of_an_ending() {
        let warning = format!(
            "[rank0]:[W102 09:17:44.1 ProcessGroupNCCL.cpp:1524] Warning: {EXIT_WARNING}\n"
        );
        for ending in
            [traceback("RuntimeError: DataLoader timed out"), "the download timed out\n".into()]
        {
            assert_eq!(LastWords::read(&(ending + &warning), None).symptom, Symptom::Own);
        }
    }

    #[test]
    fn unknown_words_from_within_a_collective_are_not_taken_for_the_ranks_own() {
        let stderr = traceback("RuntimeError: remote endpoint lost");
        assert_eq!(LastWords::read(&stderr, None).symptom, Symptom::Own);
        let stderr = stderr.replace("a.py", "/lib/torch/distributed/distributed_c10d.py");
        assert_eq!(LastWords::read(&stderr, None).symptom, Symptom::Unrecognised);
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
