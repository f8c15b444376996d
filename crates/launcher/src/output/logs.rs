//! Where each worker's streams go, and the folders that hold its files.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use musterpoint_socket::host_name;

use super::{Display, Route, Stream, latest};
use crate::placement::Placement;
use crate::process::spawn::Input;
use crate::{Launch, Style, template};

const ERROR_FILE: &str = "error.json";

/// torchrun's log flags.
#[derive(Debug, Clone)]
pub struct TorchrunLogs {
    /// Holds a new folder for each run. `/dev/null` means no files.
    pub dir: Option<PathBuf>,
    /// The streams that go to a file instead of the console.
    pub redirects: ByRank,
    /// The streams that go to both.
    pub tee: ByRank,
    /// The local ranks that reach the console. Empty means all.
    pub shown_ranks: Vec<usize>,
    /// The template for the prefix of teed lines.
    pub prefix: String,
    /// For stdout and stderr, the texts for which a teed line is copied to a file of its own.
    pub filters: [Vec<String>; 2],
}

/// A choice of streams for each local rank: 1 is stdout, 2 is stderr, and 3 is both.
#[derive(Debug, Clone)]
pub enum ByRank {
    /// The same for all.
    All(u8),
    /// None for a rank that is not listed.
    Listed(BTreeMap<usize, u8>),
}

/// One worker's.
pub(crate) struct Streams {
    pub(crate) input: Input,
    pub(crate) stdout: Route,
    pub(crate) stderr: Route,
}

impl Streams {
    /// Gives them to `command`. Returns our ends of stdout and stderr, where those are pipes.
    pub(crate) fn open(&self, command: &mut Command) -> io::Result<[Option<OwnedFd>; 2]> {
        let (stdout, stderr) = (self.stdout.open()?, self.stderr.open()?);
        command.stdin(self.input.open()?).stdout(stdout.0).stderr(stderr.0);
        Ok([stdout.1, stderr.1])
    }
}

pub(crate) struct Logs {
    style: LogStyle,
    attach: Option<usize>,
    /// Holds this round's error files, if it has no other folder.
    temporary: Option<PathBuf>,
    /// Whether this node has pointed the documented paths at its run.
    is_latest: bool,
}

enum LogStyle {
    Native {
        dir: Option<PathBuf>,
    },
    /// `flags.dir` is this run's own folder.
    Torchrun {
        flags: Box<TorchrunLogs>,
        role: String,
        /// Whether the launcher has to see what the workers print on stdout.
        reads_stdout: bool,
    },
}

impl Logs {
    pub(crate) fn open(launch: &Launch) -> io::Result<Self> {
        let style = match &launch.style {
            Style::Native { log_dir } => {
                LogStyle::Native { dir: log_dir.as_deref().map(make_dir).transpose()? }
            }
            Style::Torchrun { logs, .. } => {
                let mut flags = logs.clone();
                let base = flags.dir.take();
                let base = base.map_or_else(|| make_private(temporary("torchelastic")), Ok)?;
                if base != Path::new("/dev/null") {
                    flags.dir = Some(make_dir(&base.join(unique(&launch.name)))?);
                }
                let reads_stdout =
                    launch.policy.hang_after.is_some() || launch.policy.grow_after().is_some();
                LogStyle::Torchrun { flags, role: launch.role.clone(), reads_stdout }
            }
        };
        Ok(Self { style, attach: launch.attach, temporary: None, is_latest: false })
    }

    /// What is to be done on disk before a round's workers start. Whatever fails there is reported
    /// when their output is written.
    pub(crate) fn prepare(&mut self, own: &Placement) -> impl FnOnce() + use<> {
        let links = match &self.style {
            LogStyle::Native { dir: Some(dir) } => {
                Some((dir.clone(), own.round.id, !std::mem::replace(&mut self.is_latest, true)))
            }
            LogStyle::Native { dir: None } => {
                self.temporary = Some(temporary("musterpoint"));
                None
            }
            LogStyle::Torchrun { .. } => None,
        };
        let (private, reports) =
            (self.temporary.clone(), [self.verdict_file(own), self.stacks_file(own)]);
        let folders: Vec<_> =
            (0..own.ranks().len()).filter_map(|i| self.worker_dir(own, i)).collect();
        move || {
            _ = private.map(make_private);
            // Under torchrun's names, a round that has used no restart shares the last one's folder.
            reports.into_iter().flatten().for_each(|file| _ = fs::remove_file(file));
            for folder in folders {
                _ = fs::create_dir_all(&folder);
                _ = fs::remove_file(folder.join(ERROR_FILE));
            }
            if let Some((dir, round, is_first)) = links
                && let Err(error) = latest::link(&dir, round, is_first)
            {
                tracing::warn!(%error, "cannot link to this round's logs from {}", dir.display());
            }
        }
    }

    /// It does no I/O.
    pub(crate) fn streams(&self, own: &Placement, local_rank: usize) -> Streams {
        let rank = own.ranks().start + local_rank;
        self.streams_in(self.worker_dir(own, local_rank).as_deref(), Some(rank), local_rank)
    }

    /// Streams of the kinds that `local_rank` has in any round, unless it is attached.
    pub(crate) fn standby_streams(&self, local_rank: usize) -> Streams {
        let dir = match &self.style {
            LogStyle::Native { dir } => dir,
            LogStyle::Torchrun { flags, .. } => &flags.dir,
        };
        self.streams_in(dir.as_deref(), None, local_rank)
    }

    /// Where PyTorch's `@record` writes an exception. Empty means nowhere.
    pub(crate) fn error_file(&self, own: &Placement, local_rank: usize) -> PathBuf {
        let temporary = self.temporary.as_ref().map(|dir| dir.join(format!("{local_rank}.json")));
        let kept = self.worker_dir(own, local_rank).map(|dir| dir.join(ERROR_FILE));
        kept.or(temporary).unwrap_or_default()
    }

    fn streams_in(&self, dir: Option<&Path>, rank: Option<usize>, local_rank: usize) -> Streams {
        let rank_text = rank.map(|rank| rank.to_string()).unwrap_or_default();
        match &self.style {
            _ if rank.is_some() && self.attach == rank => {
                let [stdout, stderr] = [Stream::Stdout, Stream::Stderr]
                    .map(|stream| Route::to_console(stream, Display::Direct));
                Streams { input: Input::Attached, stdout, stderr }
            }
            LogStyle::Native { .. } => {
                let [stdout, stderr] = [Stream::Stdout, Stream::Stderr].map(|stream| Route {
                    file: dir.map(|dir| log_file(dir, "", stream)),
                    ..Route::to_console(stream, Display::Prefixed(format!("[{rank_text}] ")))
                });
                Streams { input: Input::Nothing, stdout, stderr }
            }
            LogStyle::Torchrun { flags, role, reads_stdout } => {
                let values = [
                    ("role_name", role.clone()),
                    ("rank", rank_text),
                    ("local_rank", local_rank.to_string()),
                    ("hostname", host_name()),
                ];
                let prefix = template::fill(&flags.prefix, &values);
                let [stdout, stderr] = [Stream::Stdout, Stream::Stderr]
                    .map(|stream| flags.route((stream, *reads_stdout), local_rank, dir, &prefix));
                Streams {
                    input: if self.attach.is_some() { Input::Nothing } else { Input::Shared },
                    stdout,
                    stderr,
                }
            }
        }
    }

    /// Where the report on a round goes, if it has logs.
    pub(crate) fn verdict_file(&self, own: &Placement) -> Option<PathBuf> {
        Some(self.round_dir(own)?.join("root_cause.json"))
    }

    /// The same for the stacks of a hang.
    pub(crate) fn stacks_file(&self, own: &Placement) -> Option<PathBuf> {
        Some(self.round_dir(own)?.join("stacks.txt"))
    }

    /// What is to be done on disk once a round has ended, if anything.
    pub(crate) fn clean_up(&mut self) -> Option<impl FnOnce() -> io::Result<()> + use<>> {
        let folder = self.temporary.take()?;
        Some(move || {
            _ = fs::remove_dir_all(folder);
            Ok(())
        })
    }

    fn round_dir(&self, own: &Placement) -> Option<PathBuf> {
        Some(match &self.style {
            LogStyle::Native { dir } => latest::round_dir(dir.as_ref()?, own.round.id),
            LogStyle::Torchrun { flags, .. } => {
                flags.dir.as_ref()?.join(format!("attempt_{}", own.round.restarts))
            }
        })
    }

    fn worker_dir(&self, own: &Placement, local_rank: usize) -> Option<PathBuf> {
        Some(self.round_dir(own)?.join(match self.style {
            LogStyle::Native { .. } => format!("rank_{}", own.ranks().start + local_rank),
            LogStyle::Torchrun { .. } => local_rank.to_string(),
        }))
    }
}

/// Writes a file that the nodes which share its folder write too, so that no reader sees half of one.
/// Unless it `replaces` one that is there, that stays.
pub(crate) fn save(path: &Path, text: &str, replaces: bool) -> io::Result<()> {
    if !replaces && path.exists() {
        return Ok(());
    }
    let draft = path.with_file_name(unique(".draft"));
    write(&draft, text)?;
    fs::rename(draft, path).map_err(|error| naming(path, error))
}

pub(crate) fn write(path: &Path, text: &str) -> io::Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, format!("{text}\n"))).map_err(|error| naming(path, error))
}

impl TorchrunLogs {
    /// `dir` is the worker's folder.
    fn route(
        &self,
        (stream, reads_stdout): (Stream, bool),
        local_rank: usize,
        dir: Option<&Path>,
        prefix: &str,
    ) -> Route {
        let is_shown = self.shown_ranks.is_empty() || self.shown_ranks.contains(&local_rank);
        let is_teed = self.tee.includes(local_rank, stream);
        let is_saved = is_teed || self.redirects.includes(local_rank, stream);
        let file = dir.filter(|_| is_saved).map(|dir| log_file(dir, "", stream));
        // The report on a failure quotes stderr.
        let is_read = reads_stdout || stream == Stream::Stderr;
        let console = match file {
            None if !is_shown && !is_read => Display::Discarded,
            _ if !is_shown => Display::Hidden,
            None if is_read => Display::Prefixed(String::new()),
            None => Display::Direct,
            Some(_) if is_teed => Display::Prefixed(prefix.into()),
            Some(_) => Display::Hidden,
        };
        let texts = &self.filters[stream as usize];
        let attempt = dir.and_then(Path::parent).filter(|_| !texts.is_empty());
        let excerpt = attempt.map(|dir| (log_file(dir, "filtered_", stream), texts.clone()));
        Route { stream, console, file, excerpt }
    }
}

impl ByRank {
    fn includes(&self, local_rank: usize, stream: Stream) -> bool {
        let choice = match self {
            Self::All(choice) => Some(choice),
            Self::Listed(choices) => choices.get(&local_rank),
        };
        choice.is_some_and(|choice| choice & (1 << stream as u8) != 0)
    }
}

fn log_file(dir: &Path, qualifier: &str, stream: Stream) -> PathBuf {
    let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    dir.join(format!("{qualifier}{name}.log"))
}

/// Gives the absolute path, since a worker may change its folder.
fn make_dir(dir: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(dir)
        .and_then(|()| std::path::absolute(dir))
        .map_err(|error| naming(dir, error))
}

pub(crate) fn temporary(name: &str) -> PathBuf {
    std::env::temp_dir().join(unique(name))
}

/// Other users could otherwise read the workers' output and exceptions there.
pub(crate) fn make_private(dir: PathBuf) -> io::Result<PathBuf> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.map_err(|error| naming(&dir, error))?;
    Ok(dir)
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::other(format!("cannot write logs to {}: {error}", path.display()))
}

/// One component of a path that begins like `name`, which may be any text.
pub(super) fn unique(name: &str) -> String {
    let name = name[..name.floor_char_boundary(200)].replace('/', "_");
    format!("{name}_{}", &uuid::Uuid::new_v4().simple().to_string()[..8])
}
