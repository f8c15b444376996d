//! Turns addresses and a range of ports into listening sockets.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, io};

use musterpoint_socket::internal::open_with_all_options;
use musterpoint_socket::{Family, SocketOptions};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

use crate::error::BindErrors;

/// The port that the kernel picks for one address may be taken on another, so it picks again.
const ANY_PORT_TRIES: usize = 32;

type Configure = dyn Fn(&TcpSocket, SocketAddr) -> io::Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Binder {
    pub(crate) family: Family,
    pub(crate) options: SocketOptions,
    pub(crate) backlog: i32,
    pub(crate) reuse_address: bool,
    pub(crate) configure: Option<Arc<Configure>>,
}

impl Binder {
    pub(crate) fn listen_on_first_free(
        &self,
        addrs: &[SocketAddr],
        ports: RangeInclusive<u16>,
    ) -> Result<Vec<TcpListener>, BindErrors> {
        let tries = if *ports.end() == 0 { ANY_PORT_TRIES } else { ports.len() };
        let mut errors = BindErrors::default();
        for port in ports.cycle().take(tries) {
            errors = BindErrors::default();
            let sockets = self.listen_on_all(addrs, port, &mut errors);
            // A port that someone else holds on one address would split clients between servers.
            if errors.any_in_use() {
                continue;
            }
            if sockets.is_empty() {
                break;
            }
            for (addr, error) in &errors.0 {
                tracing::debug!(%addr, %error, "left out an address that cannot be bound");
            }
            return Ok(sockets);
        }
        Err(errors)
    }

    fn listen_on_all(
        &self,
        addrs: &[SocketAddr],
        mut port: u16,
        errors: &mut BindErrors,
    ) -> Vec<TcpListener> {
        let mut sockets = Vec::new();
        for mut addr in addrs.iter().copied() {
            addr.set_port(port);
            if addr.is_ipv6() && addr.ip().is_unspecified() {
                return Vec::from_iter(self.listen_on_every_interface(addr, errors));
            }
            if let Some((socket, bound)) = errors.record(addr, self.listen(addr)) {
                port = bound;
                sockets.push(socket);
            }
        }
        sockets
    }

    fn listen_on_every_interface(
        &self,
        ipv6: SocketAddr,
        errors: &mut BindErrors,
    ) -> Option<TcpListener> {
        let ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, ipv6.port()));
        let in_order: &[_] = match self.family {
            Family::Ipv6Only => &[ipv6],
            Family::Ipv4Only => &[ipv4],
            _ => &[ipv6, ipv4],
        };
        in_order.iter().find_map(|&addr| Some(errors.record(addr, self.listen(addr))?.0))
    }

    fn listen(&self, addr: SocketAddr) -> io::Result<(TcpListener, u16)> {
        let socket = open_with_all_options(&self.options, addr)?;
        if addr.is_ipv6() {
            SockRef::from(&socket).set_only_v6(self.family == Family::Ipv6Only)?;
        }
        #[cfg(not(windows))]
        socket.set_reuseaddr(self.reuse_address)?;
        // `SO_REUSEADDR` on Windows would bind a port that another server is listening on.
        #[cfg(windows)]
        SockRef::from(&socket).set_exclusive_address(self.reuse_address)?;
        if let Some(configure) = &self.configure {
            configure(&socket, addr).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot configure the socket: {error}"))
            })?;
        }
        socket.bind(addr)?;
        let listener = socket.listen(self.backlog.unsigned_abs())?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    }
}

impl fmt::Debug for Binder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binder")
            .field("family", &self.family)
            .field("options", &self.options)
            .field("backlog", &self.backlog)
            .field("reuse_address", &self.reuse_address)
            .finish_non_exhaustive()
    }
}
