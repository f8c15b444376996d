//! One TCP handshake with one address.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use musterpoint_socket::SocketOptions;
use musterpoint_socket::internal::{finish_socket, open_socket};
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};

pub(crate) async fn dial(
    addr: SocketAddr,
    local_addr: Option<SocketAddr>,
    options: SocketOptions,
) -> io::Result<TcpStream> {
    let socket = open_socket(addr, &options)?;
    if let Some(local) = local_addr {
        #[cfg(unix)]
        socket.set_reuse_address(local.port() != 0)?;
        socket.bind(&local.into()).map_err(|error| {
            // A port comes free in time, but this host will not gain the address.
            let kind = match error.kind() {
                io::ErrorKind::AddrInUse => io::ErrorKind::AddrInUse,
                _ => io::ErrorKind::InvalidInput,
            };
            io::Error::new(kind, format!("cannot bind the local address {local}: {error}"))
        })?;
    }
    let stream = TcpSocket::from_std_stream(socket.into()).connect(addr).await?;

    // If nobody listens on a port in the ephemeral range, the kernel may pick that very port as
    // the source, and TCP then connects the socket to itself.
    let local = stream.local_addr()?;
    if (local.ip(), local.port()) == (addr.ip(), addr.port()) {
        // A reset leaves no TIME_WAIT behind to keep the server from its port.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        let message = "nothing is listening (the socket connected to itself)";
        return Err(io::Error::new(io::ErrorKind::ConnectionRefused, message));
    }
    // Only now, so that a refused attempt is spared these calls and a good one makes them while
    // the server accepts. macOS fails them if the peer has already reset the connection.
    finish_socket(&SockRef::from(&stream), &options)
        .map_err(|error| io::Error::new(io::ErrorKind::ConnectionAborted, error))?;
    Ok(stream)
}
