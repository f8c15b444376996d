//! Detects a dead host with the kernel's help, which answers for a process however busy it is.

use std::io;
use std::time::Duration;

use musterpoint_socket::{Keepalive, SocketOptions};
use tokio::net::TcpStream;

/// Makes the kernel end this connection within `silence` of the other host's last packet.
pub(crate) fn watch(stream: &TcpStream, silence: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    let in_steps = |steps: u64| Duration::from_secs(silence.as_secs() / steps).max(second);
    let (idle, interval) = (in_steps(15), in_steps(30));
    // Sending data restarts the kernel's count, so two of these periods can follow each other.
    let patience = (silence.saturating_sub(2 * interval) / 2).max(second);
    let probes = (patience.as_secs() / interval.as_secs()).try_into().unwrap_or(u32::MAX);
    let keepalive = Keepalive::new(idle, interval, probes);
    SocketOptions::new().keepalive(keepalive).user_timeout(patience).apply(stream)?;

    // More retransmissions then fit into that time, so that heavy loss is not taken for silence.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(stream).set_tcp_thin_linear_timeouts(true)?;
    Ok(())
}
