//! The start of a connection: the allow-list, the open-file limit, TLS and VALIDATE.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use musterpoint_acceptor::Cidr;
use musterpoint_proto::greeting::{OpenFileLimit, Opening};
use musterpoint_transport::{Security, Stream};
use musterpoint_util::{lock, timeout};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::shared::Shared;

/// How long a peer on this host that is not on the allow-list has to be passed to
/// [`AccessPolicy::allow_connection`] and send a byte.
const EXCEPTION_TIMEOUT: Duration = Duration::from_secs(1);
/// The last descriptors are few, so a connection that has one must not hold it idle for long.
const GREETING_TIMEOUT_AT_LIMIT: Duration = Duration::from_millis(300);

/// Who may connect.
#[derive(Debug)]
pub(super) struct AccessPolicy {
    /// `None` admits everyone.
    allowed: Option<Vec<Cidr>>,
    exceptions: Mutex<HashSet<SocketAddr>>,
    security: Security,
}

/// A connection that has sent VALIDATE.
pub(super) struct Admitted {
    pub(super) stream: Stream,
    /// The bytes that came with VALIDATE, which saves them a read of their own.
    pub(super) input: Vec<u8>,
    pub(super) file_limit: Option<OpenFileLimit>,
}

impl AccessPolicy {
    pub(super) fn new(allowed: Option<Vec<Cidr>>, security: Security) -> Self {
        Self { allowed, exceptions: Mutex::default(), security }
    }

    pub(super) fn is_tls(&self) -> bool {
        self.security.is_tls()
    }

    pub(super) fn allow_connection(&self, mut peer: SocketAddr) {
        peer.set_ip(peer.ip().to_canonical());
        if !self.is_listed(peer) {
            lock(&self.exceptions).insert(peer);
        }
    }

    fn is_listed(&self, peer: SocketAddr) -> bool {
        self.allowed.as_ref().is_none_or(|all| all.iter().any(|block| block.contains(peer.ip())))
    }

    async fn check_exceptions(&self, stream: &TcpStream, peer: SocketAddr) -> io::Result<()> {
        if peer.ip().is_loopback() || peer.ip() == stream.local_addr()?.ip().to_canonical() {
            // An exception is made after its connection, and before that sends anything.
            _ = timeout(EXCEPTION_TIMEOUT, stream.peek(&mut [0])).await;
            if lock(&self.exceptions).remove(&peer) {
                return Ok(());
            }
        }
        Err(io::Error::other("the address is not on the allow-list"))
    }
}

pub(super) async fn greet(
    stream: TcpStream,
    peer: SocketAddr,
    shared: Arc<Shared>,
) -> io::Result<Admitted> {
    // The rare paths are boxed, so that the usual greeting is a small future.
    let access = &shared.access;
    if !access.is_listed(peer) {
        Box::pin(access.check_exceptions(&stream, peer)).await?;
    }
    let file_limit = file_limit_reached_by(&stream);
    let validating = validate(access.security.accept(stream));
    let (stream, input) = match file_limit {
        None => validating.await?,
        Some(limit) => {
            shared.lock().store.note_file_limit(limit);
            Box::pin(timeout(GREETING_TIMEOUT_AT_LIMIT, validating)).await.map_err(|_| limit)??
        }
    };
    Ok(Admitted { stream, input, file_limit })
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
