//! Keeps jobs apart that nobody has named, by what their nodes run.

use std::ffi::OsStr;
use std::path::Path;

use musterpoint_proto::job::message::Fingerprint;

use super::JobBuilder;

/// Marks the job as one whose name is only a default. Its nodes must then run the same `script`,
/// with the same `arguments` unless they state their ranks. A job of one node needs no others, and
/// gets a name of its own instead.
pub fn unnamed(mut job: JobBuilder, script: &OsStr, arguments: &[impl AsRef<OsStr>]) -> JobBuilder {
    if job.nodes.max == 1 {
        // Without random numbers, the job is refused when it starts.
        job.name = format!("{}-{:08x}", job.name, getrandom::u32().unwrap_or(0)).into();
        return JobBuilder { is_private: true, ..job };
    }
    let script = Path::new(script).file_name().unwrap_or(script).to_string_lossy();
    let arguments = arguments.iter().map(|argument| argument.as_ref().as_encoded_bytes());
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
