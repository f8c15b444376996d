//! Keeps jobs apart by what their nodes run.

use std::ffi::OsStr;
use std::path::Path;

use musterpoint_proto::job::message::{CommandDigest, Fingerprint};

use super::JobBuilder;

/// Says what the node's workers run. Unless the job `is_named`, its nodes must run the same `script`,
/// with the same `arguments` unless they state their ranks. A job of one node needs no others, and
/// gets a name of its own instead.
pub fn running(
    mut job: JobBuilder,
    script: &OsStr,
    arguments: &[impl AsRef<OsStr>],
    is_named: bool,
) -> JobBuilder {
    let script = Path::new(script).file_name().unwrap_or(script).to_string_lossy();
    let arguments = arguments.iter().map(|argument| argument.as_ref().as_encoded_bytes());
    job.command = Some(CommandDigest::new(&script, arguments.clone()));
    if is_named {
        return job;
    }
    if job.nodes.max == 1 {
        // Without random numbers, the job is refused when it starts.
        job.name = format!("{}-{:08x}", job.name, getrandom::u32().unwrap_or(0)).into();
        return JobBuilder { is_private: true, ..job };
    }
    job.unnamed = Some(Fingerprint::new(&user(), &script, arguments, job.rank.is_some()));
    job
}

#[cfg(unix)]
pub(super) fn user() -> String {
    let id = nix::unistd::geteuid();
    // A container's user often has no name.
    nix::unistd::User::from_uid(id).ok().flatten().map_or(id.to_string(), |user| user.name)
}

#[cfg(not(unix))]
pub(super) fn user() -> String {
    std::env::var("USERNAME").unwrap_or_default()
}
