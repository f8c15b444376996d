//! Checks an inherited socket and makes it listen.

use socket2::{Socket, Type};

use crate::error::Cause;

pub(crate) fn listen(
    socket: Socket,
    expected_port: Option<u16>,
    backlog: i32,
) -> Result<Socket, Cause> {
    match socket.r#type() {
        Ok(Type::STREAM) => {}
        Ok(Type::DGRAM) => return Err(Cause::Unsuitable("it is a UDP or other datagram socket")),
        Ok(_) => return Err(Cause::Unsuitable("it is not a stream socket")),
        Err(_) => return Err(Cause::Unsuitable("it is a file or a pipe, and not a socket")),
    }
    let addr = socket.local_addr().map_err(Cause::io)?.as_socket();
    let port = addr.ok_or(Cause::Unsuitable("it is not an IP socket"))?.port();
    if port == 0 {
        return Err(Cause::Unsuitable("it is not bound to a port"));
    }
    check_unconnected(&socket)?;
    if let Some(expected) = expected_port.filter(|&expected| expected != port) {
        return Err(Cause::WrongPort { port, expected });
    }
    start(socket, backlog)
}

/// Takes a TCP or a Unix socket.
#[cfg(all(unix, feature = "restart"))]
pub(crate) fn add(
    socket: Socket,
    backlog: i32,
    listeners: &mut crate::listeners::Listeners,
) -> Result<(), Cause> {
    use tokio::net::{TcpListener, UnixListener};

    if !socket.local_addr().map_err(Cause::io)?.is_unix() {
        let listener = TcpListener::from_std(listen(socket, None, backlog)?.into());
        return listener.and_then(|tcp| listeners.add_tcp(tcp)).map_err(Cause::io);
    }
    check_unconnected(&socket)?;
    let listener = UnixListener::from_std(start(socket, backlog)?.into());
    listener.and_then(|unix| listeners.add_unix(unix)).map_err(Cause::io)
}

fn check_unconnected(socket: &Socket) -> Result<(), Cause> {
    socket
        .peer_addr()
        .map_or(Ok(()), |_| Err(Cause::Unsuitable("it is already connected to a peer")))
}

fn start(socket: Socket, backlog: i32) -> Result<Socket, Cause> {
    #[cfg(unix)]
    socket.set_cloexec(true).map_err(Cause::io)?;
    socket.set_nonblocking(true).and_then(|()| socket.listen(backlog)).map_err(Cause::io)?;
    Ok(socket)
}
