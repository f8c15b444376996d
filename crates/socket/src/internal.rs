//! Helpers for the other Musterpoint crates. They are not API, and may change in any release.

use std::fmt::{self, Write};
use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use crate::{Family, SocketOptions};

/// Opens a non-blocking, close-on-exec TCP socket of `addr`'s family, with its buffer sizes.
pub fn open_socket(addr: SocketAddr, options: &SocketOptions) -> io::Result<Socket> {
    #[cfg(target_os = "linux")]
    let kind = Type::STREAM.nonblocking();
    #[cfg(not(target_os = "linux"))]
    let kind = Type::STREAM;

    let socket = Socket::new(Domain::for_address(addr), kind, Some(Protocol::TCP))?;
    #[cfg(not(target_os = "linux"))]
    socket.set_nonblocking(true)?;
    options.set_buffers(&socket)?;
    Ok(socket)
}

/// Sets the options that [`open_socket`] leaves out because they can wait.
pub fn finish_socket(socket: &Socket, options: &SocketOptions) -> io::Result<()> {
    options.set_behaviour(socket)
}

/// Puts a resolver's answer into the order in which to try it, and fills in the port.
pub fn candidates(
    found: impl IntoIterator<Item = SocketAddr>,
    port: u16,
    family: Family,
) -> io::Result<Vec<SocketAddr>> {
    let arranged = family.arrange(found.into_iter().map(|mut addr| {
        if addr.port() == 0 {
            addr.set_port(port);
        }
        addr
    }));
    let lacking = match family {
        _ if !arranged.is_empty() => return Ok(arranged),
        Family::Ipv6Only => "the host has no IPv6 address, and IPv4 is ruled out",
        Family::Ipv4Only => "the host has no IPv4 address, and IPv6 is ruled out",
        _ => "the name has no address",
    };
    Err(io::Error::new(io::ErrorKind::NotFound, lacking))
}

/// `start + wait`, where a wait such as `Duration::MAX` means for ever instead of a panic.
pub fn after(start: Instant, wait: Duration) -> Instant {
    const THIRTY_YEARS: Duration = Duration::from_secs(30 * 365 * 86_400);
    start + wait.min(THIRTY_YEARS)
}

/// The moment `timeout` from now, on tokio's clock.
pub fn deadline_in(timeout: Duration) -> tokio::time::Instant {
    after(tokio::time::Instant::now().into_std(), timeout).into()
}

/// Locks a mutex, so that a panic in one connection does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Shows a peer's bytes as one line of text, with whatever a terminal might obey escaped.
#[derive(Debug)]
pub struct Printable<'a>(pub &'a [u8]);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '"' | '\'' | '\\' => f.write_char(c)?,
                    _ => write!(f, "{}", c.escape_debug())?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

/// Limits how often a repeated event is logged.
#[derive(Debug)]
pub struct Throttle {
    burst: u32,
    period: Duration,
    window: Mutex<Window>,
}

#[derive(Debug, Default)]
struct Window {
    start: Option<Instant>,
    admitted: u32,
    suppressed: u64,
}

impl Throttle {
    /// Admits `burst` events in each `period`.
    pub fn new(burst: u32, period: Duration) -> Self {
        Self { burst, period, window: Mutex::default() }
    }

    /// If this event is to be logged, gives the number suppressed since the last that was.
    pub fn admit(&self) -> Option<u64> {
        let mut window = lock(&self.window);
        if window.start.is_none_or(|start| start.elapsed() >= self.period) {
            (window.start, window.admitted) = (Some(Instant::now()), 0);
        }
        if window.admitted == self.burst {
            window.suppressed += 1;
            return None;
        }
        window.admitted += 1;
        Some(std::mem::take(&mut window.suppressed))
    }
}
