//! Finds the user's token, and makes it on first need.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use musterpoint_proto::token::{Nonce, Token};
use musterpoint_util::lock;

const VARIABLE: &str = "MUSTERPOINT_TOKEN";

/// The file is read once, so that no later round depends on the home folder's disk.
static FROM_FILE: Mutex<Option<(PathBuf, Token)>> = Mutex::new(None);

/// The token as text: `MUSTERPOINT_TOKEN`, or else what the file holds. It may block.
///
/// # Errors
///
/// If the variable is unset, and the file cannot be read or made, or holds no token.
pub fn token_text() -> io::Result<String> {
    from_variable().map_or_else(|| from_file(&file()?), Ok)
}

pub(crate) async fn load() -> io::Result<Token> {
    if let Some(text) = from_variable() {
        return Ok(Token::new(text.as_bytes()));
    }
    let path = file()?;
    if let Some((_, token)) = lock(&FROM_FILE).as_ref().filter(|(known, _)| *known == path) {
        return Ok(token.clone());
    }
    let reading = tokio::task::spawn_blocking(move || {
        let token = Token::new(from_file(&path)?.as_bytes());
        *lock(&FROM_FILE) = Some((path, token.clone()));
        Ok(token)
    });
    reading.await?
}

/// A new random one.
///
/// # Errors
///
/// If the system has no source of random numbers.
pub fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(nonce)
}

fn from_variable() -> Option<String> {
    trimmed(&env::var_os(VARIABLE)?.to_string_lossy())
}

/// Without white space, or the byte-order mark that some editors add.
fn trimmed(text: &str) -> Option<String> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    (!text.is_empty()).then(|| text.to_owned())
}

fn file() -> io::Result<PathBuf> {
    // The XDG specification says to ignore a relative path.
    let stated = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let folder = stated.or_else(|| Some(env::home_dir()?.join(".config")));
    let folder = folder.ok_or_else(|| io::Error::other("there is no home folder for the token"))?;
    Ok(folder.join("musterpoint").join("token"))
}

fn from_file(path: &Path) -> io::Result<String> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create(path).and_then(|()| fs::read_to_string(path))
        }
        read => read,
    };
    let token = text.and_then(|text| trimmed(&text).ok_or_else(|| io::Error::other("it is empty")));
    token.map_err(|error| io::Error::other(format!("cannot use {path:?} as the token: {error}")))
}

/// Of several processes that do this at once, one wins, and none sees half a file.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().expect("the file is in a folder");
    fs::create_dir_all(folder)?;
    // Only its owner can read it.
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    let [high, low] = [nonce()?, nonce()?].map(u128::from_le_bytes);
    writeln!(draft, "{high:032x}{low:032x}")?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}
