use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};

/// The kernel takes option values as a C `int`.
const MAX: usize = i32::MAX as usize;

/// TCP options for either end of a connection. No-delay and keepalive are on by default.
///
/// ```no_run
/// use std::time::Duration;
/// use musterpoint_socket::{Keepalive, SocketOptions};
///
/// # async fn run(stream: tokio::net::TcpStream) -> std::io::Result<()> {
/// let keepalive = Keepalive::new(Duration::from_secs(10), Duration::from_secs(2), 3);
/// SocketOptions::new().keepalive(keepalive).apply(&stream)?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct SocketOptions {
    no_delay: bool,
    keepalive: Option<Keepalive>,
    user_timeout: Option<Duration>,
    send_buffer_size: Option<usize>,
    recv_buffer_size: Option<usize>,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            no_delay: true,
            keepalive: Some(Keepalive::default()),
            user_timeout: None,
            send_buffer_size: None,
            recv_buffer_size: None,
        }
    }
}

impl SocketOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether small writes leave at once (`TCP_NODELAY`).
    pub fn no_delay(self, no_delay: bool) -> Self {
        Self { no_delay, ..self }
    }

    /// How an idle connection is probed, or `None` for not at all.
    pub fn keepalive(self, keepalive: impl Into<Option<Keepalive>>) -> Self {
        Self { keepalive: keepalive.into(), ..self }
    }

    /// How long sent data may go unacknowledged (`TCP_USER_TIMEOUT`). Only Linux has this option.
    ///
    /// It also ends a connection whose peer leaves its receive buffer full for that long.
    pub fn user_timeout(self, timeout: Duration) -> Self {
        Self { user_timeout: Some(timeout), ..self }
    }

    /// Fixes the kernel's send buffer, which otherwise sizes itself.
    pub fn send_buffer_size(self, bytes: usize) -> Self {
        Self { send_buffer_size: Some(bytes), ..self }
    }

    /// Fixes the kernel's receive buffer, which otherwise sizes itself.
    pub fn recv_buffer_size(self, bytes: usize) -> Self {
        Self { recv_buffer_size: Some(bytes), ..self }
    }

    /// Sets these options on an open connection. One that the system lacks is left out.
    ///
    /// # Errors
    ///
    /// If the system refuses an option, as macOS does once the peer has reset the connection.
    pub fn apply(&self, stream: &TcpStream) -> io::Result<()> {
        let socket = SockRef::from(stream);
        self.set_buffers(&socket).and_then(|()| self.set_behaviour(&socket))
    }

    fn set_behaviour(&self, socket: &Socket) -> io::Result<()> {
        skip_if_lacking(socket.set_tcp_nodelay(self.no_delay))?;
        match self.keepalive {
            Some(keepalive) => keepalive.set_on(socket)?,
            None => skip_if_lacking(socket.set_keepalive(false))?,
        }
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if let Some(timeout) = self.user_timeout {
            let [least, most] = [1, MAX as u64].map(Duration::from_millis);
            skip_if_lacking(socket.set_tcp_user_timeout(Some(timeout.clamp(least, most))))?;
        }
        Ok(())
    }

    /// These must be set before the handshake, which settles the window's scale.
    fn set_buffers(&self, socket: &Socket) -> io::Result<()> {
        if let Some(bytes) = self.send_buffer_size {
            skip_if_lacking(socket.set_send_buffer_size(bytes.min(MAX)))?;
        }
        if let Some(bytes) = self.recv_buffer_size {
            skip_if_lacking(socket.set_recv_buffer_size(bytes.min(MAX)))?;
        }
        Ok(())
    }
}

/// Takes the result of setting an option that a connection can do without.
pub fn skip_if_lacking(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if is_lacking(&error) { Ok(()) } else { Err(error) })
}

fn is_lacking(error: &io::Error) -> bool {
    #[cfg(unix)]
    const CODES: [i32; 2] = [nix::libc::ENOPROTOOPT, nix::libc::EOPNOTSUPP];
    /// `WSAENOPROTOOPT` and `WSAEOPNOTSUPP`.
    #[cfg(windows)]
    const CODES: [i32; 2] = [10_042, 10_045];
    error.raw_os_error().is_some_and(|code| CODES.contains(&code))
}

/// Opens a socket of `addr`'s family, with only the options that must precede TCP's handshake.
///
/// A refused attempt then costs fewer system calls. [`SocketOptions::apply`] sets the rest.
pub fn open_with_buffer_sizes(options: &SocketOptions, addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    options.set_buffers(&SockRef::from(&socket))?;
    Ok(socket)
}

/// Opens a socket of `addr`'s family. On Linux, a listener's connections inherit its options.
pub fn open_with_all_options(options: &SocketOptions, addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = open_with_buffer_sizes(options, addr)?;
    options.set_behaviour(&SockRef::from(&socket))?;
    Ok(socket)
}

/// When the kernel probes an idle connection, and when it takes the peer for dead.
///
/// The default probes after 60 s, inside the idle limit of common load balancers, and then every
/// 10 s, 6 times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keepalive {
    idle: Duration,
    interval: Duration,
    probes: u32,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self::new(Duration::from_secs(60), Duration::from_secs(10), 6)
    }
}

impl Keepalive {
    /// Probes after `idle` and then every `interval`, until `probes` in a row go unanswered.
    ///
    /// Values are brought into the range that Linux takes: 1 to 32,767 whole seconds, and 1 to
    /// 127 probes.
    pub fn new(idle: Duration, interval: Duration, probes: u32) -> Self {
        let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 32_767));
        Self { idle: seconds(idle), interval: seconds(interval), probes: probes.clamp(1, 127) }
    }

    fn set_on(self, socket: &Socket) -> io::Result<()> {
        let (Self { idle, interval, probes }, none) = (self, TcpKeepalive::new);
        let all = none().with_time(idle).with_interval(interval).with_retries(probes);
        match socket.set_tcp_keepalive(&all) {
            // socket2 stops at the first that is lacking. Windows can lack only the last, and would
            // read a time that is left out as 0.
            Err(error) if cfg!(unix) && is_lacking(&error) => {
                let rest = [none().with_interval(interval), none().with_retries(probes)];
                rest.iter().try_for_each(|one| skip_if_lacking(socket.set_tcp_keepalive(one)))
            }
            result => skip_if_lacking(result),
        }
    }
}

/// `options`, with this size of the receive buffer unless they have one.
pub fn or_recv_buffer_size(options: SocketOptions, bytes: usize) -> SocketOptions {
    options.recv_buffer_size(options.recv_buffer_size.unwrap_or(bytes))
}

/// Sets only the keepalive of a connection.
pub fn set_keepalive(stream: &TcpStream, keepalive: Keepalive) -> io::Result<()> {
    keepalive.set_on(&SockRef::from(stream))
}
