//! Admits the members that dial this one, and turns everyone else away.

use std::io;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use musterpoint_handshake::{Listener, Request};
use musterpoint_proto::token::Proof;
use musterpoint_store::internal::nonce;
use musterpoint_transport::Stream;
use musterpoint_util::timeout;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

use super::credentials::Credentials;
use super::{Link, link};

/// As long as the listener waits for a request by default.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers connection requests until the receiver of `admit` is dropped, or the listener fails.
pub(super) async fn admit_members(
    listener: Listener<Stream>,
    credentials: Credentials,
    size: usize,
    admit: &mpsc::Sender<(usize, Link)>,
) -> io::Result<()> {
    let answer =
        async |request: Request<Stream>| match credentials.check_request(request.data(), size) {
            Err(reason) => _ = request.reject(reason).await,
            Ok(rank) => {
                if let Ok(slot) = admit.reserve().await
                    && let Ok(Ok(Some(stream))) =
                        timeout(CONFIRMATION_TIMEOUT, accept(request, &credentials)).await
                {
                    slot.send((rank, link(stream)));
                }
            }
        };
    let requests = stream::unfold(listener, |mut listener| async {
        Some((listener.next_request().await, listener))
    });
    let requests = requests.take_until(admit.closed());
    requests.try_for_each_concurrent(None, |request| answer(request).map(Ok)).await
}

/// Gives the stream if the caller confirms the reply, which a recorded request cannot.
async fn accept(request: Request<Stream>, credentials: &Credentials) -> io::Result<Option<Stream>> {
    let reply = credentials.reply(request.data(), nonce()?);
    let (mut stream, mut confirmation) = (request.accept(&reply).await?, Proof::default());
    stream.read_exact(&mut confirmation).await?;
    Ok(credentials.accepts_confirmation(&reply, &confirmation).then_some(stream))
}
