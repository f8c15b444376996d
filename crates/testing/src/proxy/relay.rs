//! Copies one connection's bytes under the proxy's conditions.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use musterpoint_socket::SocketOptions;
use musterpoint_util::{after, close_lingering};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::direction::Conditions;

/// Together they bound what one direction holds, at 4 MiB. Beyond that the sender has to wait.
const READ_LEN: usize = 16 << 10;
const MAX_QUEUED_READS: usize = 256;

/// How long the two ends get to notice a close, before what they still send resets it.
const LINGER: Duration = Duration::from_secs(5);

/// Why a connection ends before both sides have closed it.
enum Stop {
    Failed(io::Error),
    /// As many bytes as were allowed have been passed on.
    AtLimit,
}

/// The result of a read, and its time. No bytes means the end of the stream.
type Read = (io::Result<Vec<u8>>, Instant);

pub(super) fn relay(
    mut client: TcpStream,
    upstream: SocketAddr,
    [upwards, downwards]: [watch::Receiver<Conditions>; 2],
) -> impl Future<Output = io::Result<()>> {
    // Before the first poll, so that a cut resets even a connection whose task has yet to run.
    let armed = reset_on_drop(&client, true);
    async move {
        armed?;
        let mut server = TcpStream::connect(upstream).await?;
        SocketOptions::new().apply(&server)?;
        reset_on_drop(&server, true)?;

        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        match tokio::try_join!(
            one_way(from_client, to_server, upwards),
            one_way(from_server, to_client, downwards),
        ) {
            Ok(_) => {}
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::AtLimit) => {
                tokio::join!(
                    close_lingering(&mut client, LINGER),
                    close_lingering(&mut server, LINGER)
                );
            }
        }
        reset_on_drop(&client, false).and(reset_on_drop(&server, false))
    }
}

fn reset_on_drop(stream: &TcpStream, reset: bool) -> io::Result<()> {
    SockRef::from(stream).set_linger(reset.then_some(Duration::ZERO))
}

/// Fails if the sender has reset the connection, once the bytes before that have been passed on.
async fn one_way(
    mut from: ReadHalf<'_>,
    to: WriteHalf<'_>,
    conditions: watch::Receiver<Conditions>,
) -> Result<(), Stop> {
    let (queue, queued) = mpsc::channel(MAX_QUEUED_READS);
    let reading = async {
        loop {
            let mut bytes = Vec::with_capacity(READ_LEN);
            let read = from.read_buf(&mut bytes).await;
            let is_last = bytes.is_empty();
            if queue.send((read.map(|_| bytes), Instant::now())).await.is_err() || is_last {
                return std::future::pending().await;
            }
        }
    };
    tokio::select! {
        never = reading => never,
        result = pass_on(queued, to, conditions) => result,
    }
}

async fn pass_on(
    mut queued: mpsc::Receiver<Read>,
    mut to: WriteHalf<'_>,
    mut conditions: watch::Receiver<Conditions>,
) -> Result<(), Stop> {
    // The bytes that have been passed on since this generation of the conditions began.
    let (mut counted_from, mut passed) = (0, 0);
    while let Some((read, arrived)) = queued.recv().await {
        wait_until_due(&mut conditions, arrived).await;
        let bytes = read.map_err(Stop::Failed)?;
        if bytes.is_empty() {
            break;
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let Conditions { max_write, close_after, generation, .. } =
                wait_until_due(&mut conditions, arrived).await;
            if std::mem::replace(&mut counted_from, generation) != generation {
                passed = 0;
            }
            let allowed = close_after.map_or(usize::MAX, |limit| limit - passed);
            let piece = &rest[..max_write.unwrap_or(usize::MAX).min(rest.len()).min(allowed)];
            tokio::select! {
                biased;
                Ok(()) = conditions.changed() => {}
                written = to.write(piece) => match written {
                    Ok(len) if len == allowed => return Err(Stop::AtLimit),
                    Ok(len) => (rest, passed) = (&rest[len..], passed + len),
                    // The receiver has gone. What it sent before that must still get through.
                    Err(_) => return Ok(()),
                },
            }
            if max_write.is_some() {
                tokio::task::yield_now().await;
            }
        }
    }
    _ = to.shutdown().await;
    Ok(())
}

/// Waits out a freeze and the delay, either of which may change meanwhile.
async fn wait_until_due(watched: &mut watch::Receiver<Conditions>, arrived: Instant) -> Conditions {
    loop {
        let conditions = *watched.borrow_and_update();
        let delay = if conditions.is_frozen { Duration::MAX } else { conditions.delay };
        let due = after(arrived.into_std(), delay).into();
        if Instant::now() >= due {
            return conditions;
        }
        tokio::select! {
            Ok(()) = watched.changed() => {}
            () = sleep_until(due) => {}
        }
    }
}
