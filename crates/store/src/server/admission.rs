//! The start of a connection: who is admitted, the open-file limit, TLS and VALIDATE.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use musterpoint_acceptor::limit_reached_by;
use musterpoint_proto::greeting::{OpenFileLimit, Opening};
use musterpoint_transport::{Security, Stream};
use musterpoint_util::timeout;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::allow_list::AllowList;
use super::owner::{Access, OwnerCheck};
use super::shared::Shared;
use crate::origin::Origin;

/// The store accepts on half of them, and leaves the rest to the process, as for its HTTP port.
pub(super) const RESERVED_DESCRIPTORS: u64 = 16;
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
    /// What the greeting has yet to send.
    pub(super) reply: Vec<u8>,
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
        let (access, reply) = match stranger {
            None => (Access::Full, Vec::new()),
            Some((check, origin)) => {
                Box::pin(check.challenge(&mut stream, origin, &mut input)).await?
            }
        };
        Ok(Admitted { stream, input, reply, access, file_limit })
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
fn file_limit_reached_by(stream: &TcpStream) -> Option<OpenFileLimit> {
    limit_reached_by(stream.into(), |limit| RESERVED_DESCRIPTORS.min(limit / 8)).map(OpenFileLimit)
}
