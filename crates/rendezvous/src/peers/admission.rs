//! Admits the members that dial this one, and turns everyone else away.

use std::io;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use musterpoint_framing::Framed;
use musterpoint_handshake::{Listener, Request};
use musterpoint_transport::Stream;
use tokio::sync::mpsc;

use super::Link;
use super::credentials::Credentials;

/// Answers connection requests until the receiver of `admit` is dropped, or the listener fails.
pub(super) async fn admit_members(
    listener: Listener<Stream>,
    credentials: Credentials,
    size: usize,
    admit: &mpsc::Sender<(usize, Link)>,
) -> io::Result<()> {
    let answer = async |request: Request<Stream>| match credentials.check(request.data(), size) {
        Err(reason) => _ = request.reject(reason).await,
        Ok(rank) => {
            if let Ok(slot) = admit.reserve().await
                && let Ok(stream) = request.accept([]).await
            {
                slot.send((rank, Framed::new(stream)));
            }
        }
    };
    let requests = stream::unfold(listener, |mut listener| async {
        Some((listener.next_request().await, listener))
    });
    let requests = requests.take_until(admit.closed());
    requests.try_for_each_concurrent(None, |request| answer(request).map(Ok)).await
}
