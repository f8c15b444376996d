//! Keeps settings in step with the PEM files that they were made from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, fs};

use musterpoint_util::{lock, timeout};
use tokio::time::Instant;

use super::pem_input::PemInput;
use crate::Error;

/// The files are read before a handshake, but no more often than this.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long a handshake waits for a slow disk, before it goes on with what it has.
const MAX_WAIT: Duration = Duration::from_millis(250);

type Load<T> = dyn Fn(&[PathBuf]) -> Result<T, Error> + Send + Sync;
type Observer = dyn Fn(Error) + Send + Sync;

/// A `T`, which is made again whenever its files have changed and are good. Clones share it.
pub(super) struct Renewed<T>(Arc<Shared<T>>);

struct Shared<T> {
    files: Option<(Vec<PathBuf>, Box<Load<T>>)>,
    state: Mutex<State<T>>,
    /// The last reading of the files. It is locked during one, so a stuck disk takes one thread.
    last_check: Arc<tokio::sync::Mutex<Check>>,
}

struct State<T> {
    current: Arc<T>,
    observer: Option<Arc<Observer>>,
}

struct Check {
    at: Instant,
    /// Of the contents, since a file's time and size may be kept when it is replaced.
    digest: u64,
    /// If so they are tried again, since the cause may pass while they stay the same.
    has_failed: bool,
}

impl<T: Send + Sync + 'static> Renewed<T> {
    pub(super) fn fixed(value: Arc<T>) -> Self {
        Self::new(value, None, 0)
    }

    pub(super) fn from_files<const N: usize>(
        paths: [&Path; N],
        load: fn([PemInput<'_>; N]) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let absolute = paths.map(|path| path::absolute(path).unwrap_or_else(|_| path.into()));
        // A pipe can be read only once. The digest comes first, so that no change is missed.
        let digest = paths.iter().all(|path| path.is_file()).then(|| digest(&absolute));
        let value = Arc::new(load(paths.map(PemInput::File))?);
        let Some(digest) = digest else { return Ok(Self::fixed(value)) };
        let again =
            move |paths: &[PathBuf]| load(std::array::from_fn(|i| PemInput::Renewal(&paths[i])));
        Ok(Self::new(value, Some((absolute.into(), Box::new(again))), digest))
    }

    pub(super) fn on_failure(&self, observer: impl Fn(Error) + Send + Sync + 'static) {
        lock(&self.0.state).observer = Some(Arc::new(observer));
    }

    pub(super) async fn get(self) -> Arc<T> {
        if self.0.files.is_some() {
            _ = timeout(MAX_WAIT, self.check()).await;
        }
        Arc::clone(&lock(&self.0.state).current)
    }

    fn new(current: Arc<T>, files: Option<(Vec<PathBuf>, Box<Load<T>>)>, digest: u64) -> Self {
        let last_check = Arc::new(Check { at: Instant::now(), digest, has_failed: false }.into());
        Self(Arc::new(Shared {
            files,
            state: Mutex::new(State { current, observer: None }),
            last_check,
        }))
    }

    async fn check(&self) {
        let mut last = Arc::clone(&self.0.last_check).lock_owned().await;
        if last.at.elapsed() >= CHECK_INTERVAL {
            last.at = Instant::now();
            let shared = Arc::clone(&self.0);
            _ = tokio::task::spawn_blocking(move || shared.renew(&mut last)).await;
        }
    }
}

impl<T> Shared<T> {
    fn renew(&self, last: &mut Check) {
        let Some((paths, load)) = &self.files else { return };
        let found = digest(paths);
        let has_changed = std::mem::replace(&mut last.digest, found) != found;
        if !(has_changed || last.has_failed) {
            return;
        }
        let loaded = load(paths);
        last.has_failed = loaded.is_err();
        match loaded {
            Ok(value) => {
                lock(&self.state).current = Arc::new(value);
                tracing::info!(?paths, "new TLS connections use the renewed files");
            }
            Err(_) if !has_changed => {}
            Err(error) => {
                tracing::warn!("{error}; the last good TLS files stay in use");
                let observer = lock(&self.state).observer.clone();
                if let Some(observer) = observer {
                    observer(error);
                }
            }
        }
    }
}

fn digest(paths: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    paths.iter().for_each(|path| fs::read(path).ok().hash(&mut hasher));
    hasher.finish()
}

impl<T> Clone for Renewed<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for Renewed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.files.iter().flat_map(|(paths, _)| paths)).finish()
    }
}
