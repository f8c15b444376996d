//! The TCP timers that detect a dead host. The kernel answers them however busy a process is.

use std::io;
use std::time::Duration;

use musterpoint_socket::Keepalive;
use musterpoint_socket::internal::set_keepalive;
use tokio::net::TcpStream;

/// Keepalive probes are at least a second apart, and two must fit so that one may be lost.
const MIN_USER_TIMEOUT: Duration = Duration::from_millis(2500);
const MAX_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// Makes the kernel end this connection within `silence` of the other host's last packet, or
/// within 6 s if that is longer.
pub(crate) fn watch_host(stream: &TcpStream, silence: Duration) -> io::Result<()> {
    let timers = Timers::for_silence(silence);
    set_keepalive(stream, Keepalive::new(timers.idle, timers.interval, timers.probes()))?;
    #[cfg(target_os = "linux")]
    {
        use musterpoint_socket::internal::skip_if_lacking;

        let socket = socket2::SockRef::from(stream);
        skip_if_lacking(socket.set_tcp_user_timeout(Some(timers.user_timeout)))?;
        // More retransmissions then fit into that time, so heavy loss is not taken for silence.
        skip_if_lacking(socket.set_tcp_thin_linear_timeouts(true))?;
    }
    Ok(())
}

#[cfg(target_os = "linux")]
pub(crate) fn limit_retransmission(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    let socket = socket2::SockRef::from(stream);
    let set =
        |own: Option<_>| socket.set_tcp_user_timeout(own.or(Some(limit.min(MAX_USER_TIMEOUT))));
    musterpoint_socket::internal::skip_if_lacking(socket.tcp_user_timeout().and_then(set))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn limit_retransmission(_: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(())
}

struct Timers {
    /// The quiet time before the first keepalive probe, and the time between probes.
    idle: Duration,
    interval: Duration,
    /// How long probes or data may go unanswered.
    user_timeout: Duration,
}

impl Timers {
    /// The upper limits are the most that Linux takes.
    fn for_silence(silence: Duration) -> Self {
        let fraction =
            |steps: u64| Duration::from_secs((silence.as_secs() / steps).clamp(1, 32_767));
        let (idle, interval) = (fraction(15), fraction(30));
        // Sending data restarts the kernel's count, so two user timeouts can follow each other.
        let user_timeout = silence.saturating_sub(2 * interval) / 2;
        Self {
            idle,
            interval,
            user_timeout: user_timeout.clamp(MIN_USER_TIMEOUT, MAX_USER_TIMEOUT),
        }
    }

    /// How many probes may go unanswered, on systems that have no user timeout.
    fn probes(&self) -> u32 {
        (self.user_timeout.as_secs() / self.interval.as_secs()) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Linux gives up at the first probe that falls due at or after the user timeout.
    #[test]
    fn the_documented_bounds_hold_for_every_timeout() {
        for silence in (0..4000).map(Duration::from_secs) {
            let timers = Timers::for_silence(silence);
            let Timers { idle, interval, user_timeout } = timers;
            let due = (0..).map(|probe| idle + probe * interval);
            let sent = due.take_while(|&at| at < user_timeout).count() as u32;
            let silence = silence.max(Duration::from_secs(6));
            assert!(sent >= 2 && timers.probes() >= 2, "{silence:?}: one lost probe is fatal");
            assert!(idle + sent * interval + user_timeout <= silence, "{silence:?}: too late");
            // An outage must cover every probe, or about half of the retransmissions' time.
            assert!(((sent - 1) * interval).min(user_timeout / 2) >= silence / 8, "{silence:?}");
        }
    }
}
