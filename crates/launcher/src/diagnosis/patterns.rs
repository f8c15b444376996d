//! All that we know of the texts with which workers end.
//!
//! The wording is that of PyTorch 2.16, NCCL 2 and CUDA 13. The samples are written from their formats.

use super::symptom::Symptom::{
    self, Hardware, LostConnection, LostPeer, Memory, Own, Unrecognised,
};

pub(super) const COLLECTIVE_TIMEOUT: &str = "caught collective operation timeout";
/// NCCL's process group logs this after almost any exception, and it says nothing of the cause.
pub(super) const EXIT_WARNING: &str = "destroy_process_group() was not called";
/// The file from which Python calls the collectives of every back end.
pub(super) const COLLECTIVES: &str = "torch/distributed/distributed_c10d.py";
/// Both come with a small letter or a capital.
const TIMED_OUT: &str = "imed out";
const TIMEOUT: &str = "imeout";

/// Each of these carries collectives, so what it reports may be about any rank.
const LIBRARIES: &[&str] = &[
    "gloo",
    "Gloo",
    "NCCL",
    "nccl",
    "DistBackendError",
    "DistNetworkError",
    "DistStoreError",
    "group \"",
];

/// It matches an ending that has one of its texts, and one of those in `from` unless that is empty.
struct Pattern {
    meaning: Symptom,
    from: &'static [&'static str],
    /// Each with an ending that has it.
    texts: &'static [(&'static str, &'static str)],
}

/// The first that matches counts. A device's own error comes first, since NCCL's watchdog wraps it in
/// the same words as a peer's.
#[rustfmt::skip]
const PATTERNS: &[Pattern] = &[
    Pattern { meaning: Hardware, from: &[], texts: &[
        ("uncorrectable ECC error", "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        ("uncorrectable NVLink error", "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"),
        ("async fatal event", "ncclSystemError: Last error: NET/IB : mlx5_0:1 async fatal event: local catastrophic error"),
    ] },
    // A rank also gets this when the peer whose memory it reads has died.
    Pattern { meaning: Unrecognised, from: &[], texts: &[
        ("Invalid access of peer GPU memory", "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"),
    ] },
    Pattern { meaning: Memory, from: &[], texts: &[
        ("MemoryError", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB"),
        ("out of memory", "torch.distributed.DistBackendError: NCCL error: Cuda failure 'out of memory'"),
        ("Cannot allocate memory", "OSError: [Errno 12] Cannot allocate memory"),
        ("std::bad_alloc", "what():  std::bad_alloc"),
    ] },
    Pattern { meaning: Own, from: &[], texts: &[
        ("an illegal memory access", "Timeout watchdog caught exception: CUDA error: an illegal memory access was encountered"),
        ("an illegal instruction", "NCCL watchdog thread terminated with exception: CUDA error: an illegal instruction was encountered"),
        ("device-side assert", "what():  [Rank 0] Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered"),
        ("misaligned address", "ncclUnhandledCudaError: Cuda failure 'misaligned address'"),
        ("no CUDA-capable device", "ncclUnhandledCudaError: Cuda failure 'no CUDA-capable device is detected'"),
        ("driver version is insufficient", "NCCL error: Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
    ] },
    Pattern { meaning: LostPeer, from: &[], texts: &[
        (COLLECTIVE_TIMEOUT, "what():  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"),
        ("Work timed out during finalize", "RuntimeError: Work timed out during finalize"),
        ("musterpoint.MemberLost", "musterpoint.MemberLost: group \"a\", in barrier: rank 1 (host b, pid 7) gave up: no data"),
    ] },
    Pattern { meaning: LostPeer, from: LIBRARIES, texts: &[
        ("closed by peer", "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4000"),
        ("reset by peer", "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection reset by peer"),
        ("Broken pipe", "torch.distributed.DistNetworkError: Broken pipe"),
        ("Connection refused", "RuntimeError: [gloo/transport/tcp/pair.cc:799] connect [10.0.0.2]:4000: Connection refused"),
        ("Read error", "what():  [gloo/transport/tcp/pair.cc:544] Read error"),
        ("connectFullMesh", "RuntimeError: Gloo connectFullMesh failed"),
        ("Socket closed", "RuntimeError: [gloo/transport/tcp/pair.cc:210] Socket closed"),
        ("Socket unexpectedly closed", "RuntimeError: [gloo/transport/tcp/pair.cc:215] Socket unexpectedly closed"),
        (TIMED_OUT, "musterpoint.Timeout: group \"a\", in join: timed out: missing 3 of 4"),
        (TIMEOUT, "torch.distributed.DistStoreError: wait timeout after 10000ms, keys: /default_pg/0/1"),
        ("emote process exited", "what():  NCCL error: remote process exited or there was a network error"),
        ("ncclRemoteError", "ncclRemoteError: A call failed possibly due to a network error"),
        ("closed by remote peer", "ncclSystemError: Last error: socketProgress: Connection closed by remote peer b<4000>"),
        ("Got completion from peer", "ncclSystemError: Last error: NET/IB: Got completion from peer 10.0.0.2<4000> with status=12"),
        ("communicator was aborted", "RuntimeError: NCCL communicator was aborted on rank 2"),
        ("was killed or dropped", "error: group \"a\", in barrier: rank 1 (host b, pid 7) exited, was killed or dropped the group"),
        ("fell silent", "error: group \"a\", in barrier: rank 1 (host b, pid 7) fell silent: its host is down or cut off"),
        ("has left the group", "error: group \"a\", in barrier: rank 1 (host b, pid 7) has left the group"),
    ] },
    // These may be about another rank, or about any other server.
    Pattern { meaning: LostConnection, from: &[], texts: &[
        ("reset by peer", "OSError: [Errno 104] Connection reset by peer"),
        ("closed by peer", "error: connection closed by peer"),
        ("Broken pipe", "BrokenPipeError: [Errno 32] Broken pipe"),
        ("Connection refused", "ConnectionRefusedError: [Errno 111] Connection refused"),
        ("ConnectionError", "requests.exceptions.ConnectionError: Max retries exceeded"),
        ("ConnectionResetError", "ConnectionResetError"),
        ("EOFError", "EOFError"),
    ] },
    Pattern { meaning: Unrecognised, from: &[], texts: &[
        ("gloo/", "RuntimeError: [enforce fail at gloo/transport/tcp/pair.cc:446] op.preamble.length <= op.nbytes"),
        ("NCCL error", "RuntimeError: NCCL error: internal error - please report this issue to the NCCL developers"),
        ("torch.distributed.Dist", "torch.distributed.DistStoreError: words that no release has had yet"),
        ("ProcessGroupUCC", "RuntimeError: [ProcessGroupUCC] words that no release has had yet"),
        ("ProcessGroupMPI", "RuntimeError: MPI error in: ProcessGroupMPI.cpp:459, with error code: 75"),
        ("watchdog thread terminated", "what():  Process group watchdog thread terminated with exception: CUDA error: unknown error"),
    ] },
];

/// What the lines of one ending mean, if any pattern knows them.
pub(super) fn meaning_of(lines: &[&str]) -> Option<Symptom> {
    let has = |text: &&str| lines.iter().any(|line| line.contains(text));
    let matches = |pattern: &&Pattern| {
        (pattern.from.is_empty() || pattern.from.iter().any(has))
            && pattern.texts.iter().any(|(text, _)| has(text))
    };
    PATTERNS.iter().find(matches).map(|pattern| pattern.meaning)
}

pub(super) fn is_timeout(line: &str) -> bool {
    [TIMED_OUT, TIMEOUT].iter().any(|text| line.contains(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sample_has_its_text_and_no_earlier_pattern_takes_it() {
        for Pattern { meaning, texts, .. } in PATTERNS {
            for (text, sample) in *texts {
                assert!(sample.contains(text), "{sample}");
                assert_eq!(meaning_of(&[sample]), Some(*meaning), "{sample}");
            }
        }
    }

    #[test]
    fn a_users_own_words_match_nothing() {
        for line in [
            "TimeoutError: the download timed out",
            "KeyError: 'nccl'",
            "[Gloo] Rank 0 is connected",
        ] {
            assert_eq!(meaning_of(&[line]), None, "{line}");
        }
    }
}
