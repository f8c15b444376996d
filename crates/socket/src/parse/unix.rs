//! Reads `unix:PATH`, as gRPC, Docker and nginx write it.

use super::list::{is_list_of_words, trim};
use crate::{Endpoint, EndpointError, EndpointErrorKind as Kind};

/// What `sockaddr_un` holds, less the NUL at the end.
const MAX_PATH_LEN: usize = if cfg!(target_os = "linux") { 107 } else { 103 };

/// Gives `None` unless `text` is meant as a Unix socket. `unix:80` is a host and a port.
pub(super) fn endpoint(input: &str, text: &str) -> Option<Result<Endpoint, EndpointError>> {
    let (scheme, rest) = text.split_once(':').unwrap_or_default();
    let is_scheme = |name: &str| {
        scheme.eq_ignore_ascii_case(name) && !rest.trim().bytes().all(|byte| byte.is_ascii_digit())
    };
    let is_path = ["/", "./", "~/"].iter().any(|start| text.starts_with(start));
    let error = |kind, advice: String| EndpointError::new(input, kind).advising(advice);
    if is_scheme("unix") && !is_list_of_words(text) {
        Some(path(rest).map(Endpoint::unix).map_err(|advice| error(Kind::InvalidPath, advice)))
    } else if is_path || is_scheme("unix-abstract") || is_scheme("ipc") {
        Some(Err(error(Kind::UnsupportedScheme, "for a Unix socket, write unix:PATH".into())))
    } else {
        None
    }
}

fn path(text: &str) -> Result<&str, String> {
    let text = text.trim_start();
    let path = match text.strip_prefix("//") {
        // In `unix://a/b`, some programs read `a` as a folder and others as a host.
        Some(rest) if !rest.starts_with('/') => {
            return Err("write unix:PATH, or unix:// and then an absolute path".into());
        }
        Some(rest) => &rest[rest.len() - rest.trim_start_matches('/').len() - 1..],
        None => text,
    };
    let is_for_lists = |c: char| c.is_control() || ",;()，".contains(c);
    match path {
        _ if path.starts_with('~') => Err("no shell expands this ~; write the whole path".into()),
        _ if path.contains(is_for_lists) || trim(path) != path => {
            Err("the path must have no comma, semicolon, parenthesis, quote or line break".into())
        }
        _ if path.len() > MAX_PATH_LEN => Err(format!(
            "the path has {} bytes, and the system takes {MAX_PATH_LEN}; a relative one may fit",
            path.len()
        )),
        _ => Ok(path),
    }
}
