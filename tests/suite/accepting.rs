use std::future::pending;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use futures::StreamExt;
use musterpoint::acceptor::{ErrorKind, Family};
use musterpoint::{Acceptor, connect};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn one_address_binds_nothing_else() {
    let (acceptor, addr) = listen().await;
    assert_eq!(acceptor.local_addrs(), [addr]);
    assert_eq!(acceptor.listeners()[0].local_addr().unwrap().ip(), Ipv4Addr::LOCALHOST);
}

#[apply(both_runtimes)]
async fn localhost_and_every_interface_answer_on_both_families() {
    for endpoint in ["localhost:0", "*:0"] {
        let acceptor = Acceptor::bind(endpoint).await.unwrap();
        let port = acceptor.local_addr().port();
        let ipv6 = has_ipv6().then_some(Ipv6Addr::LOCALHOST.into());
        for ip in [Some(Ipv4Addr::LOCALHOST.into()), ipv6].into_iter().flatten() {
            let client = TcpStream::connect(SocketAddr::new(ip, port)).await.unwrap();
            assert_eq!(acceptor.accept().await.unwrap().1, client.local_addr().unwrap());
        }
    }
}

#[tokio::test]
async fn the_family_restricts_what_is_bound() {
    for endpoint in ["localhost:0", "*:0"] {
        let acceptor = Acceptor::builder().family(Family::Ipv4Only).bind(endpoint).await.unwrap();
        assert!(matches!(acceptor.local_addrs(), [SocketAddr::V4(_)]));
    }
}

#[tokio::test]
async fn servers_that_share_a_range_each_report_their_own_port() {
    let (_first, taken) = listen().await;
    let range = format!("localhost:{}-{}", taken.port(), taken.port().saturating_add(200));
    let (a, b) = (Acceptor::bind(&range).await.unwrap(), Acceptor::bind(&range).await.unwrap());
    assert!(taken.port() < a.local_addr().port() && a.local_addr().port() != b.local_addr().port());
    for acceptor in [a, b] {
        let client = connect(acceptor.local_addr()).await.unwrap();
        assert_eq!(acceptor.accept().await.unwrap().1, client.local_addr().unwrap());
    }
}

#[tokio::test]
async fn a_failure_names_the_address_and_the_reason() {
    let (_first, taken) = listen().await;
    let error = Acceptor::bind(("localhost", taken.port())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert_says(error, &["localhost", &format!("\n  {taken}: ")]);

    let hanging = Acceptor::builder().resolver(|_| pending()).lookup_timeout(ms(10));
    assert_eq!(hanging.bind("store.test:0").await.unwrap_err().kind(), ErrorKind::Lookup);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_port_binds_again_right_after_a_crash() {
    let mut server = crate::process::Process::start("examples/echo_server", &["127.0.0.78:0"]);
    let addr = server.listening().await;
    let mut client = musterpoint::Framed::new(connect(addr).await.unwrap());
    client.send_bytes("x").await.unwrap();
    client.recv_bytes().await.unwrap();
    server.kill().await;
    assert!(Acceptor::builder().reuse_address(false).bind(addr).await.is_err());
    assert_eq!(Acceptor::bind(addr).await.unwrap().local_addr(), addr);
}

#[apply(both_runtimes)]
async fn a_socket_is_adopted_bound_or_listening() {
    for listening in [false, true] {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let addr = socket.local_addr().unwrap().as_socket().unwrap();
        if listening {
            socket.listen(1).unwrap();
        }
        let mut incoming =
            Acceptor::builder().adopt(socket, Some(addr.port())).unwrap().into_stream();
        // Another listener accepts meanwhile, so the runtime has looked at this one too.
        pending_after(incoming.next(), pair()).await;
        let client = connect(addr).await.unwrap();
        let (stream, peer) = incoming.next().await.unwrap().unwrap();
        assert!(stream.nodelay().unwrap() && peer == client.local_addr().unwrap());
    }
}

#[tokio::test]
#[cfg(unix)]
async fn an_unsuitable_descriptor_is_told_apart() {
    use std::os::fd::OwnedFd;

    let cases: [(OwnedFd, _); 6] = [
        (std::fs::File::open("Cargo.toml").unwrap().into(), "a file"),
        (std::net::UdpSocket::bind("127.0.0.1:0").unwrap().into(), "UDP"),
        (std::os::unix::net::UnixStream::pair().unwrap().0.into(), "not an IP socket"),
        (Socket::new(Domain::IPV4, Type::STREAM, None).unwrap().into(), "not bound"),
        (pair().await.0.into_std().unwrap().into(), "already connected"),
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap().into(), ", not 1"),
    ];
    for (descriptor, reason) in cases {
        let error = Acceptor::builder().adopt(descriptor, Some(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnsuitableSocket);
        assert_says(error, &[reason]);
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn four_thousand_connects_before_the_first_accept_all_arrive() {
    let most = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    let count = most.trim().parse::<usize>().unwrap().min(4000);
    let acceptor = Acceptor::bind("127.0.0.79:0").await.unwrap();
    for _ in 0..count {
        // A closed connection keeps its place in the queue, and needs no descriptor.
        std::net::TcpStream::connect_timeout(&acceptor.local_addr(), ms(20_000)).unwrap();
    }
    assert_eq!(soon(acceptor.into_stream().take(count).count()).await, count);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn running_out_of_descriptors_warns_once_and_recovers() {
    use crate::process::{Process, path_of};

    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", "ulimit -n 48 && exec \"$0\" 127.0.0.1:0"]).env("NO_COLOR", "1");
    let mut server = Process::spawn(shell.arg(path_of("examples/echo_server")));
    let addr = server.listening().await;
    let mut clients = Vec::new();
    for _ in 0..60 {
        clients.push(musterpoint::Framed::new(connect(addr).await.unwrap()));
        // A silent one would have to make way.
        clients.last_mut().unwrap().send_bytes("first").await.unwrap();
    }
    assert_says(server.log_line().await, &["open_file_limit=48", "ulimit -n"]);

    let cpu_ticks = || -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.child.id().unwrap()));
        stat.unwrap().split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    let (mut last, before) = (clients.pop().unwrap(), cpu_ticks());
    clients[0].recv_bytes().await.unwrap();
    // The time over which its CPU is measured.
    tokio::time::sleep(ms(240)).await;
    clients[0].send_bytes("served").await.unwrap();
    let echo = pending_after(last.recv_bytes(), clients[0].recv_bytes()).await;
    assert_eq!(echo.unwrap().unwrap(), "served");
    assert!(cpu_ticks() - before < 8, "the server spins");

    clients.truncate(10);
    assert_eq!(soon(last.recv_bytes()).await.unwrap().unwrap(), "first");
    assert_eq!(server.kill().await.stderr, "");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_stream_ends_when_the_socket_stops_listening() {
    let (acceptor, _) = listen().await;
    socket2::SockRef::from(&acceptor.listeners()[0]).shutdown(std::net::Shutdown::Both).unwrap();
    let results: Vec<_> = soon(acceptor.into_stream().collect()).await;
    assert!(matches!(results[..], [Err(_)]));
}
