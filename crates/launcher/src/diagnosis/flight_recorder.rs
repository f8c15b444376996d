//! Finds the dumps that NCCL's flight recorder writes on every rank once one has timed out.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, fs};

/// How long the ranks get to write them before they are stopped. PyTorch waits as long for its own.
pub(crate) const DUMP_TIMEOUT: Duration = Duration::from_secs(15);
/// A dump that has not grown for this long is whole.
pub(crate) const DUMP_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Either of these at 0 turns the dumps off. Each has its newer name first.
const SWITCHES: [[&str; 2]; 2] = [
    ["TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"],
    ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"],
];
const PREFIX: [&str; 2] = ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];

/// A rank's dump has that rank after one of these prefixes.
#[derive(Debug, Clone)]
pub(crate) struct FlightRecorder {
    prefixes: Vec<OsString>,
    since: SystemTime,
}

impl FlightRecorder {
    /// For the dumps that workers write from now on, unless their variables turn those off.
    pub(crate) fn from_env() -> Option<Self> {
        let value = |names: [&str; 2]| names.into_iter().find_map(env::var_os);
        let is_off = |value: OsString| {
            ["0", "n", "no", "f", "false"].iter().any(|off| value.eq_ignore_ascii_case(off))
        };
        if SWITCHES.into_iter().filter_map(value).any(is_off) {
            return None;
        }
        let cache = env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or(env::home_dir().map(|home| home.join(".cache")));
        let newer = cache.map(|cache| cache.join("torch/comm_lib_trace_rank_").into());
        let defaults = newer.into_iter().chain(["/tmp/nccl_trace_rank_".into()]);
        let prefixes = value(PREFIX).map_or(defaults.collect(), |prefix| vec![prefix]);
        Some(Self { prefixes, since: SystemTime::now() })
    }

    /// The path and the length of the rank's dump, if it has begun one. This may wait for a disk.
    pub(crate) fn dump_of(&self, rank: usize) -> Option<(PathBuf, u64)> {
        self.prefixes.iter().find_map(|prefix| {
            let path =
                PathBuf::from(OsString::from_iter([prefix.clone(), rank.to_string().into()]));
            let file = fs::metadata(&path).ok()?;
            (file.len() > 0 && file.modified().ok()? >= self.since).then_some((path, file.len()))
        })
    }
}
