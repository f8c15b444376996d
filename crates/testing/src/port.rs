use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use musterpoint_acceptor::Acceptor;
use musterpoint_socket::SocketOptions;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// A loopback port that no other test is given, and that refuses connections until it listens.
///
/// It refuses again once the [`Acceptor`] is dropped, and can listen once more, so a server can
/// start late or restart. On Linux, a program that sets `SO_REUSEADDR` can bind it too. On macOS it
/// may ignore connections instead of refusing them.
#[derive(Debug)]
pub struct ReservedPort {
    addr: SocketAddr,
    /// Bound and never listening, which keeps the kernel from handing the port out.
    _placeholder: TcpSocket,
}

impl ReservedPort {
    /// Reserves a free port on 127.0.0.1.
    pub fn new() -> Self {
        let socket = bind((Ipv4Addr::LOCALHOST, 0).into()).expect("a loopback port is free");
        Self { addr: socket.local_addr().expect("it is bound"), _placeholder: socket }
    }

    /// The address.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Listens until the result is dropped. Drop an earlier one first.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn listen(&self) -> Acceptor {
        let listener = self.listen_with_backlog(i32::MAX.unsigned_abs());
        Acceptor::builder().adopt_listener(listener).expect("it is bound")
    }

    pub(crate) fn listen_with_backlog(&self, backlog: u32) -> TcpListener {
        bind(self.addr).and_then(|socket| socket.listen(backlog)).expect("the port is reserved")
    }
}

impl Default for ReservedPort {
    fn default() -> Self {
        Self::new()
    }
}

fn bind(addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    // A process that another test is starting holds a copy of a closed listener until its `exec`.
    #[cfg(unix)]
    socket.set_reuseport(true)?;
    socket.bind(addr)?;
    Ok(socket)
}

/// Both ends of a new TCP connection on loopback, the calling end first, with the default
/// [`SocketOptions`].
///
/// # Cancel safety
///
/// Cancel safe.
pub async fn pair() -> (TcpStream, TcpStream) {
    let connected = async {
        let acceptor = Acceptor::bind("127.0.0.1:0").await?;
        let near = TcpStream::connect(acceptor.local_addr()).await?;
        SocketOptions::new().apply(&near)?;
        loop {
            // Another test may still be dialling a server that once had this port.
            let (far, peer) = acceptor.accept().await?;
            if peer == near.local_addr()? {
                return io::Result::Ok((near, far));
            }
        }
    };
    connected.await.expect("loopback takes connections")
}
