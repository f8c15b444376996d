//! Keeps the keepalive bound for a host that dies while a reply to it is unacknowledged.
//!
//! The kernel sends no keepalive probes then, and retransmits for a quarter of an hour instead.
//! `TCP_USER_TIMEOUT` would end that, but it would also end a client that is merely stopped with a
//! full receive buffer. So connections that have written ask the kernel how long ago it last heard
//! from the other host.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

#[cfg(target_os = "linux")]
use musterpoint_socket::internal::{skip_if_lacking, tcp_info};
use tokio::net::TcpStream;

use super::shared::{Shared, WAKE_BATCH};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Wakes the connections that have written, so that each calls [`is_acknowledged`].
pub(super) async fn schedule_checks(shared: &Shared) -> Infallible {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let due = shared.lock().handles.take_unchecked();
        for batch in due.chunks(WAKE_BATCH) {
            batch.iter().for_each(|&id| shared.lock().handles.request_check(id));
            tokio::task::yield_now().await;
        }
    }
}

/// Whether all that was written has been acknowledged, so that keepalive is at work again.
///
/// It is an error if the other host has been silent for as long as keepalive would allow.
#[cfg(target_os = "linux")]
pub(super) fn is_acknowledged(stream: &TcpStream) -> io::Result<bool> {
    ask_kernel(stream).or_else(|error| skip_if_lacking(Err(error)).map(|()| true))
}

#[cfg(target_os = "linux")]
fn ask_kernel(stream: &TcpStream) -> io::Result<bool> {
    let info = tcp_info(std::os::fd::AsRawFd::as_raw_fd(stream))?;
    // A living host with a full buffer answers each window probe, which resets their count.
    if info.tcpi_unacked == 0 && info.tcpi_probes < 2 {
        return Ok(info.tcpi_backoff == 0 && info.tcpi_probes == 0);
    }
    let socket = socket2::SockRef::from(stream);
    let (idle, interval) = (socket.tcp_keepalive_time()?, socket.tcp_keepalive_interval()?);
    let bound = idle + interval * socket.tcp_keepalive_retries()?;
    let allowed = bound.saturating_sub(CHECK_INTERVAL).max(idle + interval);
    let silent =
        Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    if silent >= allowed && socket.keepalive()? {
        let message = format!("its host has been silent for {silent:.0?}");
        return Err(io::Error::new(io::ErrorKind::TimedOut, message));
    }
    Ok(false)
}

/// Other systems are left to their own limit on retransmissions.
#[cfg(not(target_os = "linux"))]
pub(super) fn is_acknowledged(_: &TcpStream) -> io::Result<bool> {
    Ok(true)
}
