//! The start of a connection: who is admitted, the open-file limit, TLS and VALIDATE.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_proto::greeting::{OpenFileLimit, Opening};
use musterpoint_transport::{Security, Stream};
use musterpoint_util::timeout;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::allow_list::AllowList;
use super::owner::{Access, OwnerCheck};
use super::shared::Shared;
use crate::origin::Origin;

/// The last descriptors are few, so a connection that has one must not hold it idle for long.
const GREETING_TIMEOUT_AT_LIMIT: Duration = Duration::from_millis(300);

/// Who may connect. A client has to pass each check that there is.
#[derive(Debug)]
pub(super) struct AccessPolicy {
    pub(super) allow_list: Option<AllowList>,
    pub(super) security: Security,
    /// There if neither of those guards the store.
    pub(super) owner: Option<OwnerCheck>,
}

/// A connection that has sent VALIDATE, and has passed the checks.
pub(super) struct Admitted {
    pub(super) stream: Stream,
    /// The bytes that came with the greeting, which saves them a read of their own.
    pub(super) input: Vec<u8>,
    pub(super) access: Access,
    pub(super) file_limit: Option<OpenFileLimit>,
}

pub(super) async fn greet(
    stream: TcpStream,
    peer: SocketAddr,
    shared: Arc<Shared>,
) -> io::Result<Admitted> {
    // The rare paths are boxed, so that the usual greeting is a small future.
    let policy = &shared.access;
    if let Some(list) = policy.allow_list.as_ref().filter(|list| !list.has(peer)) {
        Box::pin(list.check_exceptions(&stream, peer)).await?;
    }
    let file_limit = file_limit_reached_by(&stream);
    // At once, since the kernel forgets the user when the client closes.
    let stranger = (policy.owner.as_ref().map(|check| (check, check.origins.of(&stream, peer))))
        .filter(|&(_, origin)| origin != Origin::Owner);
    let admitting = async {
        let (mut stream, mut input) = validate(policy.security.accept(stream)).await?;
        let access = match stranger {
            None => Access::Full,
            Some((check, origin)) => {
                Box::pin(check.challenge(&mut stream, origin, &mut input)).await?
            }
        };
        Ok(Admitted { stream, input, access, file_limit })
    };
    let Some(limit) = file_limit else { return admitting.await };
    shared.lock().store.note_file_limit(limit);
    Box::pin(timeout(GREETING_TIMEOUT_AT_LIMIT, admitting)).await.map_err(|_| limit)?
}

async fn validate(
    securing: impl Future<Output = io::Result<Stream>>,
) -> io::Result<(Stream, Vec<u8>)> {
    let mut stream = securing.await?;
    let (mut buffer, mut len) = ([0; 64], 0);
    loop {
        match stream.read(&mut buffer[len..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => len += read,
        }
        match Opening::of(&buffer[..len]) {
            Opening::Incomplete => {}
            Opening::Validated(rest) => return Ok((stream, rest.to_vec())),
            Opening::Refused { reply, error } => {
                stream.write_all(reply).await?;
                return Err(error);
            }
        }
    }
}

/// The process's limit, if `stream` has one of its last few descriptors.
///
/// Those are kept for `status` and health checks. Clients that get one are turned away and try
/// again, since they would otherwise fill the accept queue ahead of whoever asks what is wrong.
#[cfg(unix)]
fn file_limit_reached_by(stream: &TcpStream) -> Option<OpenFileLimit> {
    use std::cell::Cell;
    use std::os::fd::AsRawFd;
    use std::time::Instant;

    use nix::sys::resource::{Resource, getrlimit};

    const MAX_RESERVED: u64 = 16;
    /// `prlimit` can change the limit at any time, but asking for each connection slows a join.
    const REREAD_AFTER: Duration = Duration::from_millis(10);
    thread_local!(static LAST_READ: Cell<Option<(Instant, u64)>> = const { Cell::new(None) });

    let (_, limit) =
        LAST_READ.get().filter(|(at, _)| at.elapsed() < REREAD_AFTER).or_else(|| {
            LAST_READ.set(Some((Instant::now(), getrlimit(Resource::RLIMIT_NOFILE).ok()?.0 as _)));
            LAST_READ.get()
        })?;
    // The system always hands out the lowest free number, so all below this one are in use.
    let in_use = u64::try_from(stream.as_raw_fd()).ok()?;
    (in_use >= limit - MAX_RESERVED.min(limit / 8)).then_some(OpenFileLimit(limit))
}

#[cfg(not(unix))]
fn file_limit_reached_by(_: &TcpStream) -> Option<OpenFileLimit> {
    None
}
