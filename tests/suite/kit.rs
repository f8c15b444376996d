//! The test kit itself.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};

use musterpoint::testing::{self, Proxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::support::*;

async fn proxied() -> (Proxy, musterpoint::Acceptor, TcpStream, TcpStream) {
    let (acceptor, addr) = listen().await;
    let proxy = Proxy::start(addr);
    let near = musterpoint::connect(&proxy).await.unwrap();
    let (far, _) = soon(acceptor.accept()).await.unwrap();
    (proxy, acceptor, near, far)
}

/// Takes longer than a byte would through a proxy that holds nothing back.
async fn round_trips_elsewhere() {
    let (_proxy, _acceptor, mut near, mut far) = proxied().await;
    for byte in 0..8 {
        near.write_u8(byte).await.unwrap();
        far.read_u8().await.unwrap();
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_reserved_port_refuses_whenever_it_does_not_listen() {
    let port = ReservedPort::new();
    let mut lingering = Vec::new();
    for _ in 0..3 {
        // A program that another test is starting may hold the last listener for a moment.
        eventually(async || {
            TcpStream::connect(port.addr()).await.is_err_and(|e| e.kind() == ConnectionRefused)
        })
        .await;
        let acceptor = port.listen();
        let near = TcpStream::connect(port.addr()).await.unwrap();
        lingering.push((near, acceptor.accept().await.unwrap()));
    }
}

#[test]
fn a_reserved_port_is_given_to_nobody_else() {
    let ports = Vec::from_iter((0..300).map(|_| ReservedPort::new()));
    let mut taken = std::collections::HashSet::<_>::from_iter(ports.iter().map(ReservedPort::addr));
    let others =
        Vec::from_iter((0..300).map(|_| std::net::TcpListener::bind("127.0.0.1:0").unwrap()));
    taken.extend(others.iter().map(|other| other.local_addr().unwrap()));
    assert_eq!(taken.len(), 600);
}

#[tokio::test]
async fn silent_peers_never_answer() {
    let frozen = SilentPeer::frozen();
    let mut stream = TcpStream::connect(frozen.addr()).await.unwrap();
    stream.write_all(b"hello?").await.unwrap();
    pending_after(stream.read_u8(), round_trips_elsewhere()).await;
    #[cfg(target_os = "linux")]
    {
        let unreachable = SilentPeer::unreachable().await;
        pending_after(TcpStream::connect(unreachable.addr()), round_trips_elsewhere()).await;
    }
}

#[apply(both_runtimes)]
async fn the_proxy_passes_on_bulk_and_a_half_close() {
    let (_proxy, _acceptor, mut near, mut far) = proxied().await;
    let mut random = fastrand::Rng::with_seed(1);
    let bulk = Vec::from_iter((0..1 << 20).flat_map(|_| random.u64(..).to_le_bytes()));
    let sending = async { near.write_all(&bulk).await.and(near.shutdown().await).unwrap() };
    assert!(tokio::join!(sending, until_closed(&mut far)).1 == bulk);

    far.write_all(b"thanks").await.unwrap();
    drop(far);
    let mut reply = String::new();
    near.read_to_string(&mut reply).await.unwrap();
    assert_eq!(reply, "thanks");
}

#[apply(both_runtimes)]
#[cfg(target_os = "linux")]
async fn a_cut_resets_both_ends_and_refuses_until_it_is_restored() {
    let (proxy, acceptor, mut near, mut far) = proxied().await;
    near.write_u8(1).await.unwrap();
    far.read_u8().await.unwrap();
    proxy.cut().await;
    for end in [&mut near, &mut far] {
        assert_eq!(soon(end.read_u8()).await.unwrap_err().kind(), ConnectionReset);
    }
    eventually(async || TcpStream::connect(proxy.addr()).await.is_err()).await;

    proxy.restore();
    let mut near = TcpStream::connect(proxy.addr()).await.unwrap();
    let _far = soon(acceptor.accept()).await.unwrap();
    drop(proxy);
    assert_eq!(soon(near.read_u8()).await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test]
async fn a_client_whose_server_is_down_is_closed() {
    let down = ReservedPort::new();
    let proxy = Proxy::start(down.addr());
    assert_eq!(until_closed(&mut TcpStream::connect(proxy.addr()).await.unwrap()).await, b"");
}

#[apply(both_runtimes)]
async fn a_freeze_holds_bytes_and_closes_and_loses_none() {
    let (proxy, _acceptor, mut near, mut far) = proxied().await;
    proxy.freeze();
    near.write_all(b"held").await.unwrap();
    far.shutdown().await.unwrap();
    let either = futures::future::select(Box::pin(far.read_u8()), Box::pin(near.read_u8()));
    pending_after(either, round_trips_elsewhere()).await;

    proxy.restore();
    assert_eq!(until_closed(&mut near).await, b"");
    assert_eq!(&soon(far.read_u32()).await.unwrap().to_be_bytes(), b"held");
}

#[tokio::test]
async fn a_delay_adds_latency_and_takes_no_throughput() {
    let (proxy, _acceptor, mut near, mut far) = proxied().await;
    proxy.delay(ms(200));
    let (started, mut received) = (Instant::now(), vec![0; 3 << 20]);
    let bulk = received.clone();
    // 192 reads that each waited their turn would take 38 s.
    soon(async { tokio::try_join!(near.write_all(&bulk), far.read_exact(&mut received)) })
        .await
        .unwrap();
    far.write_u8(1).await.unwrap();
    near.read_u8().await.unwrap();
    assert!(started.elapsed() >= ms(400));
}

#[tokio::test]
async fn splitting_makes_a_message_arrive_in_pieces() {
    let (proxy, _acceptor, mut near, mut far) = proxied().await;
    proxy.split(2);
    near.write_all(&[7; 100]).await.unwrap();
    let mut reads = Vec::new();
    while reads.iter().sum::<usize>() < 100 {
        reads.push(far.read(&mut [0; 100]).await.unwrap());
    }
    assert!(reads.len() >= 20, "{reads:?}");
}

#[tokio::test]
async fn a_group_is_formed_in_rank_order_with_each_members_settings() {
    let members = testing::group_with(3, |rank, builder| builder.card(rank.to_string())).await;
    assert_eq!(Vec::from_iter(members.iter().map(|member| member.rank())), [0, 1, 2]);
    assert_eq!(&members[0].cards()[2], b"2");
}

#[apply(both_runtimes)]
async fn one_direction_can_freeze_while_the_other_goes_on() {
    let (proxy, acceptor, mut near, mut far) = proxied().await;
    proxy.to_client().freeze();
    far.write_u8(1).await.unwrap();
    let other_way = async {
        near_to_far(
            &mut TcpStream::connect(proxy.addr()).await.unwrap(),
            &mut acceptor.accept().await.unwrap().0,
        )
        .await;
    };
    pending_after(near.read_u8(), other_way).await;
    near_to_far(&mut near, &mut far).await;
    proxy.to_client().restore();
    assert_eq!(soon(near.read_u8()).await.unwrap(), 1);
}

async fn near_to_far(near: &mut TcpStream, far: &mut TcpStream) {
    for byte in 0..8 {
        near.write_u8(byte).await.unwrap();
        assert_eq!(soon(far.read_u8()).await.unwrap(), byte);
    }
}

#[apply(both_runtimes)]
async fn a_connection_closes_after_exactly_so_many_more_bytes() {
    for limit in [0, 1, 5, 50_000] {
        let (proxy, _acceptor, mut near, mut far) = proxied().await;
        near_to_far(&mut near, &mut far).await;
        proxy.to_server().close_after(limit);
        let sent = Vec::from_iter((0..60_000).map(|index| index as u8));
        let (written, received) = tokio::join!(near.write_all(&sent), until_closed(&mut far));
        assert!(written.is_ok() && received == sent[..limit], "{limit}: {}", received.len());
        assert_eq!(soon(near.read(&mut [0])).await.unwrap(), 0);
    }
}
