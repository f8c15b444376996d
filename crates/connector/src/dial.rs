//! Connects one socket to one address.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use musterpoint_socket::AnyStream;
use musterpoint_socket::internal::{open_with_all_options, open_with_buffer_sizes};
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};

use crate::Connector;

/// A fault in the caller's own settings or address, which no retry can mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadSetup(String);

pub(crate) async fn tcp(connector: &Connector, addr: SocketAddr) -> io::Result<TcpStream> {
    let socket = open(connector, addr)?;
    let stream = socket.connect(addr).await.map_err(|error| explain_missing_zone(addr, error))?;

    // If nobody listens on a port in the ephemeral range, the kernel may pick that very port as
    // the source, and TCP then connects the socket to itself.
    let local = stream.local_addr()?;
    if (local.ip(), local.port()) == (addr.ip(), addr.port()) {
        // A reset leaves no TIME_WAIT behind to keep the server from its port.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        let message = "nothing is listening (the socket connected to itself)";
        return Err(io::Error::new(io::ErrorKind::ConnectionRefused, message));
    }
    // Setting options after connecting spares a refused attempt these calls. macOS fails them if
    // the peer has already reset the connection.
    if connector.configure.is_none() {
        let aborted = |error| io::Error::new(io::ErrorKind::ConnectionAborted, error);
        connector.options.apply(&stream).map_err(aborted)?;
    }
    Ok(stream)
}

#[cfg(unix)]
pub(crate) async fn unix(path: PathBuf) -> io::Result<AnyStream> {
    let address = musterpoint_socket::internal::unix_address(&path);
    Ok(tokio::net::UnixStream::connect(address).await?.into())
}

#[cfg(not(unix))]
pub(crate) async fn unix(_: PathBuf) -> io::Result<AnyStream> {
    Err(io::ErrorKind::Unsupported.into())
}

fn open(connector: &Connector, addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = match connector.configure {
        // Every option is set before the caller's hook runs, so that the hook has the last word.
        Some(_) => open_with_all_options(&connector.options, addr)?,
        None => open_with_buffer_sizes(&connector.options, addr)?,
    };
    #[cfg(unix)]
    if let Some(local) = connector.local_addr {
        socket.set_reuseaddr(local.port() != 0)?;
    }
    if let Some(configure) = &connector.configure {
        configure(&socket, addr).map_err(|error| {
            io::Error::new(error.kind(), BadSetup(format!("cannot configure the socket: {error}")))
        })?;
    }
    if let Some(local) = connector.local_addr {
        socket.bind(local).map_err(|error| {
            let message = format!("cannot bind the local address {local}: {error}");
            // A busy port is worth retrying, and an address that this host lacks is not.
            match error.kind() {
                io::ErrorKind::AddrInUse => io::Error::new(io::ErrorKind::AddrInUse, message),
                _ => io::Error::new(io::ErrorKind::InvalidInput, BadSetup(message)),
            }
        })?;
    }
    Ok(socket)
}

fn explain_missing_zone(addr: SocketAddr, error: io::Error) -> io::Error {
    let lacks_zone =
        matches!(addr, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0);
    if !lacks_zone || error.kind() != io::ErrorKind::InvalidInput {
        return error;
    }
    let message = format!("{error}; a link-local address needs a zone, as in [fe80::1%eth0]:29500");
    io::Error::new(error.kind(), BadSetup(message))
}
