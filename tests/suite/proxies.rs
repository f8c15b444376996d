//! The PROXY protocol. `tests/faults` has it behind real HAProxy.

use std::net::SocketAddr;

use musterpoint::acceptor::{Failure, FailureKind};
use musterpoint::testing::Proxy;
use musterpoint::{Server, connect};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::support::*;

const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn v1(client: &str) -> Vec<u8> {
    let ip = client.parse::<SocketAddr>().unwrap().ip();
    let (family, own) = if ip.is_ipv4() { (4, "127.0.0.1") } else { (6, "::1") };
    format!("PROXY TCP{family} {ip} {own} {} 443\r\n", client.rsplit(':').next().unwrap()).into()
}

/// Answers with the peer and a space, and then echoes.
async fn start(
    configure: impl FnOnce(Server) -> Server,
) -> (SocketAddr, mpsc::UnboundedReceiver<Failure>) {
    let ((acceptor, addr), (report, failures)) = (listen().await, mpsc::unbounded_channel());
    let server = Server::new(acceptor).on_failure(move |failure| _ = report.send(failure));
    tokio::spawn(configure(server).serve(async |mut stream, peer| {
        stream.write_all(format!("{peer} ").as_bytes()).await?;
        let (mut reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader, &mut writer).await.map(drop)
    }));
    (addr, failures)
}

fn trusting(server: Server) -> Server {
    server.trust_proxies(["127.0.0.1".parse().unwrap()])
}

async fn open(addr: SocketAddr, header: &[u8]) -> TcpStream {
    let mut stream = connect(addr).await.unwrap();
    stream.write_all(header).await.unwrap();
    stream
}

async fn exchange(addr: SocketAddr, bytes: &[u8]) -> String {
    let mut stream = open(addr, bytes).await;
    _ = stream.shutdown().await;
    String::from_utf8(until_closed(&mut stream).await).unwrap()
}

#[apply(both_runtimes)]
async fn a_header_names_the_client_and_no_later_byte_is_lost_however_it_is_split() {
    let (addr, _) = start(trusting).await;
    let extension = [&[4, 3, 0][..], &[0; 768]].concat();
    let ipv4 =
        [V2, &[0x21, 0x11, 3, 15, 192, 0, 2, 7, 127, 0, 0, 1, 0, 80, 1, 187], &extension].concat();
    let mapped = "::ffff:192.0.2.8".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let ipv6 = [V2, &[0x21, 0x21, 0, 36], &mapped, &[0; 16], &[0, 81, 1, 187]].concat();
    for (header, client) in [
        (v1("192.0.2.1:5000"), "192.0.2.1:5000 "),
        (v1("[2001:db8::1]:5000"), "[2001:db8::1]:5000 "),
        (ipv4, "192.0.2.7:80 "),
        (ipv6, "192.0.2.8:81 "),
        (b"PROXY UNKNOWN\r\n".into(), "127.0.0.1:"),
        ([V2, &[0x20, 0, 0, 0]].concat(), "127.0.0.1:"),
    ] {
        for piece in [1, 7, 16, usize::MAX] {
            let link = Proxy::start(addr);
            link.split(piece);
            let reply = exchange(link.addr(), &[&header[..], b"PROXY\r\n"].concat()).await;
            assert!(
                reply.starts_with(client) && reply.split_once(' ').unwrap().1 == "PROXY\r\n",
                "{reply}"
            );
        }
    }
}

#[tokio::test]
async fn nobody_else_can_claim_an_address() {
    let (addr, _) = start(|server| server.trust_proxies(["127.0.0.2".parse().unwrap()])).await;
    let reply = exchange(addr, &v1("192.0.2.1:5000")).await;
    assert!(reply.starts_with("127.0.0.1:") && reply.ends_with(" 5000 443\r\n"), "{reply}");
}

#[tokio::test]
async fn a_proxy_must_send_a_whole_header_in_time() {
    let (addr, mut failures) = start(|server| trusting(server).greeting_timeout(ms(300))).await;
    for (bytes, kind, cause) in [
        (
            &b"GET /\x1b HTTP/1.1\r\n\r\n"[..],
            FailureKind::GreetingFailed,
            "no PROXY header: \"GET /\\u{1b}",
        ),
        (
            &[b"PROXY UNKNOWN", &[b' '; 200][..]].concat(),
            FailureKind::GreetingFailed,
            "no PROXY header",
        ),
        (b"PROXY TCP4 192.0.2.1", FailureKind::GreetingTimedOut, "no greeting within"),
    ] {
        assert_eq!(until_closed(&mut open(addr, bytes).await).await, b"");
        let failure = failures.recv().await.unwrap();
        assert_eq!(failure.kind(), kind);
        assert_says(failure, &[cause]);
    }
}

#[tokio::test]
async fn the_allow_list_the_cap_and_the_log_see_the_client() {
    use tokio::io::AsyncReadExt;

    let (log, blocks) =
        (Log::capture(), ["192.0.2.0/24", "2001:db8::/32"].map(|block| block.parse().unwrap()));
    let (addr, mut failures) =
        start(|server| trusting(server).allow(blocks).max_connections_per_address(1)).await;
    let mut held = Vec::new();
    for client in ["192.0.2.1:1", "192.0.2.2:1", "[2001:db8:0:1::1]:1", "[2001:db8:0:2::1]:1"] {
        held.push(open(addr, &v1(client)).await);
        soon(held.last_mut().unwrap().read_u8()).await.unwrap();
    }
    for (client, kind) in [
        ("198.51.100.1:9", FailureKind::NotAllowed),
        ("192.0.2.1:2", FailureKind::TooManyConnections),
        ("[2001:db8:0:1:ffff::2]:1", FailureKind::TooManyConnections),
    ] {
        assert_eq!(exchange(addr, &v1(client)).await, "");
        let failure = failures.recv().await.unwrap();
        assert_eq!((failure.kind(), failure.peer()), (kind, client.parse().unwrap()));
        assert_says(log.text(), &[&format!("peer={client}")]);
    }
    drop(held);
    eventually(async || exchange(addr, &v1("192.0.2.1:3")).await == "192.0.2.1:3 ").await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_header_alone_does_not_count_as_the_clients_word() {
    let (addr, mut failures) =
        start(|server| trusting(server).max_connections(1).make_way_after(ms(50))).await;
    let _silent = open(addr, &v1("192.0.2.1:1")).await;
    assert_eq!(exchange(addr, &[&v1("192.0.2.2:1")[..], b"hi"].concat()).await, "192.0.2.2:1 hi");
    let failure = failures.recv().await.unwrap();
    assert_eq!(
        (failure.kind(), failure.peer().to_string()),
        (FailureKind::MadeWay, "192.0.2.1:1".into())
    );
}
