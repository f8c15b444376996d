//! Asks Linux who owns one TCP socket. Unlike reading `/proc/net/tcp`, that takes constant time.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Mutex;

use musterpoint_util::lock;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use nix::libc::{AF_NETLINK, NETLINK_SOCK_DIAG};
use socket2::{Socket, Type};

/// Stands for any socket that has the addresses.
const NO_COOKIE: [u8; 8] = [0xff; 8];

#[derive(Debug)]
pub(super) struct SocketTable(Mutex<Socket>);

impl SocketTable {
    pub(super) fn open() -> io::Result<Self> {
        // The kernel answers before the request's call returns.
        let kind = Type::DGRAM.nonblocking();
        Ok(Self(Socket::new(AF_NETLINK.into(), kind, Some(NETLINK_SOCK_DIAG.into()))?.into()))
    }

    /// The user whose socket is connected from `source` to `destination`, if that is open here.
    pub(super) fn user(&self, source: SocketAddr, destination: SocketAddr) -> Option<u32> {
        let mut buffer = [0; 1024];
        let request = request(source, destination);
        request.serialize(&mut buffer);
        let len = {
            let mut socket = lock(&self.0);
            socket.send(&buffer[..request.buffer_len()]).ok()?;
            socket.read(&mut buffer).ok()?
        };
        let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) =
            NetlinkMessage::deserialize(&buffer[..len]).ok()?.payload
        else {
            return None;
        };
        // Failing such a socket, the kernel gives a listener on the source's port. And it reports a
        // socket that has been closed as root's, with no inode.
        let SocketId { source_port, destination_port, .. } = found.header.socket_id;
        let is_connected = (source_port, destination_port) == (source.port(), destination.port());
        (is_connected && found.header.inode != 0).then_some(found.header.uid)
    }
}

fn request(source: SocketAddr, destination: SocketAddr) -> NetlinkMessage<SockDiagMessage> {
    let socket_id = SocketId {
        source_port: source.port(),
        destination_port: destination.port(),
        source_address: source.ip().to_canonical(),
        destination_address: destination.ip().to_canonical(),
        interface_id: if let SocketAddr::V6(source) = source { source.scope_id() } else { 0 },
        cookie: NO_COOKIE,
    };
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if socket_id.source_address.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id,
    }));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    request
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connection_has_a_user() {
        let (table, own) = (SocketTable::open().unwrap(), nix::unistd::geteuid().as_raw());
        let [server, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let client = TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let (source, destination) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        let _accepted = server.accept().unwrap();
        assert_eq!(table.user(source, destination), Some(own));
        assert_eq!(table.user(other.local_addr().unwrap(), destination), None);
        drop(client);
        assert_eq!(table.user(source, destination), None);
    }
}
