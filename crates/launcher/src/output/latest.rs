//! Keeps the runs in one log folder apart, with the newest under the documented paths.
//!
//! Each run writes to a folder of its own. `latest` links to the newest, and `round_N` through that
//! link. The nodes that share a folder all make the same links, in any order.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use musterpoint_proto::job::message::RoundId;

use super::logs::unique;

const LATEST: &str = "latest";
const ROUND_PREFIX: &str = "round_";

/// Where the round's files are written.
pub(super) fn round_dir(dir: &Path, round: RoundId) -> PathBuf {
    dir.join(run_name(round)).join(round_name(round))
}

/// Links to the round, unless a newer run has begun. `is_first` is for this node's first round.
pub(super) fn link(dir: &Path, round: RoundId, is_first: bool) -> io::Result<()> {
    if is_first {
        let draft = dir.join(unique(".draft"));
        symlink(run_name(round), &draft)?;
        fs::rename(draft, dir.join(LATEST))?;
        clear_earlier_rounds(dir)?;
    }
    if fs::read_link(dir.join(LATEST))? != run_name(round) {
        return Ok(());
    }
    match symlink(Path::new(LATEST).join(round_name(round)), dir.join(round_name(round))) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Another node may get to each of them first.
fn clear_earlier_rounds(dir: &Path) -> io::Result<()> {
    let kept = dir.join(unique("earlier"));
    for entry in fs::read_dir(dir)?.flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let number = name.to_str().and_then(|name| name.strip_prefix(ROUND_PREFIX));
        if number.is_none_or(|number| number.parse::<u64>().is_err()) {
            continue;
        }
        if path.symlink_metadata().is_ok_and(|own| own.is_dir()) {
            // As a copy that has followed the links leaves it.
            _ = fs::create_dir_all(&kept).and_then(|()| fs::rename(&path, kept.join(name)));
        } else if !path.exists() {
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

fn run_name(round: RoundId) -> PathBuf {
    format!("run_{:016x}", round.run).into()
}

fn round_name(round: RoundId) -> String {
    format!("{ROUND_PREFIX}{}", round.number)
}
