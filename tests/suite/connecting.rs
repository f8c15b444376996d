use std::future::{pending, ready};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use musterpoint::connector::{ErrorKind, Family, Retry, Step};
use musterpoint::{Acceptor, Connector};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

async fn read_a_byte(mut stream: TcpStream) -> io::Result<u8> {
    stream.read_u8().await
}

#[apply(both_runtimes)]
async fn a_late_server_is_reached() {
    let port = ReservedPort::new();
    let addr = port.addr();
    let (attempt, mut attempts) = tokio::sync::watch::channel(0);
    let connector = Connector::new().resolver(move |_| {
        attempt.send_modify(|count| *count += 1);
        ready(Ok(vec![addr]))
    });
    let mut connecting = pin!(connector.connect("store.test:1"));
    pending_after(&mut connecting, attempts.wait_for(|&count| count >= 3)).await.unwrap();
    let _listener = port.listen();
    assert_eq!(soon(connecting).await.unwrap().peer_addr().unwrap(), addr);
}

#[tokio::test]
async fn a_name_that_appears_late_and_then_moves_is_followed() {
    let (old, (_acceptor, new)) = (ReservedPort::new(), listen().await);
    let lookups = AtomicUsize::new(0);
    let resolver = move |_| {
        ready(match lookups.fetch_add(1, Ordering::Relaxed) {
            0 | 1 => Err(io::Error::other("no such name")),
            2 => Ok(vec![old.addr()]),
            _ => Ok(vec![new]),
        })
    };
    let stream = Connector::new().resolver(resolver).connect("store.test:1").await.unwrap();
    assert_eq!(stream.peer_addr().unwrap(), new);
}

/// The socket that has sent a SYN to `addr`'s port and waits for the answer, as `/proc` names it.
#[cfg(target_os = "linux")]
fn socket_dialing(addr: SocketAddr) -> Option<std::path::PathBuf> {
    let syn_sent = format!("0100007F:{:04X} 02 ", addr.port());
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let inode = table.lines().find(|row| row.contains(&syn_sent))?.split_whitespace().nth(9)?;
    Some(format!("socket:[{inode}]").into())
}

#[apply(both_runtimes)]
#[cfg(target_os = "linux")]
async fn a_silent_address_loses_the_race() {
    let (peer, (acceptor, alive)) = (SilentPeer::unreachable().await, listen().await);
    let silent = peer.addr();
    let connector = Connector::new().retry(Retry::never()).resolver(resolving_to(&[silent, alive]));
    // Longer than the default, which therefore cannot pass for it.
    let (connector, started) = (connector.stagger(ms(400)), std::time::Instant::now());
    let mut connecting = pin!(connector.connect("store.test:1"));
    assert!((&mut connecting).now_or_never().is_none());
    eventually(async || socket_dialing(silent).is_some()).await;
    let loser = socket_dialing(silent).unwrap();
    // A process that another test is starting may hold a copy, so only this one's files count.
    let is_open = || {
        let mut files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        files.any(|file| file.path().read_link().is_ok_and(|target| target == loser))
    };
    assert!(is_open());

    let winner = soon(connecting).await.unwrap();
    assert!(!is_open(), "the loser has outlived the race");
    assert!(started.elapsed() >= ms(400), "the first address did not get its head start");
    assert_eq!(winner.peer_addr().unwrap(), alive);
    assert_eq!(acceptor.accept().await.unwrap().1, winner.local_addr().unwrap());
}

#[apply(both_runtimes)]
#[cfg(target_os = "linux")]
async fn a_new_address_is_dialed_while_a_silent_one_is_pending() {
    let (peer, (_acceptor, alive)) = (SilentPeer::unreachable().await, listen().await);
    let silent = peer.addr();
    let lookups = AtomicUsize::new(0);
    let resolver = move |_| {
        ready(Ok(match lookups.fetch_add(1, Ordering::Relaxed) {
            0 => vec![silent],
            _ => vec![alive, silent],
        }))
    };
    // No timer is left to hide a look-up whose result is not acted on.
    let connector = Connector::new().timeout(ms(600_000)).report_interval(ms(600_000));
    let stream = soon(connector.stagger(ms(10)).resolver(resolver).connect("store.test:1")).await;
    assert_eq!(stream.unwrap().peer_addr().unwrap(), alive);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn one_local_port_can_reach_two_servers() {
    let local = free_address(76);
    let connector = Connector::new().bind_to(local).retry(Retry::never());
    let ((_a, first), (_b, second)) = (listen().await, listen().await);
    let _open = connector.connect(first).await.unwrap();
    assert_eq!(connector.connect(second).await.unwrap().local_addr().unwrap(), local);
}

#[tokio::test]
async fn the_family_decides_which_address_is_used() {
    if !has_ipv6() {
        return;
    }
    let acceptor = Acceptor::bind("localhost:0").await.unwrap();
    let endpoint = ("localhost", acceptor.local_addr().port());
    for (family, ipv6) in [
        (Family::PreferIpv6, true),
        (Family::Ipv6Only, true),
        (Family::PreferIpv4, false),
        (Family::Ipv4Only, false),
    ] {
        let stream = Connector::new().family(family).connect(endpoint).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap().is_ipv6(), ipv6);
    }
    let error = Connector::new().family(Family::Ipv6Only).connect("127.0.0.1:1").await.unwrap_err();
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::Failed, 1));
    assert_says(error, &["IPv4 is ruled out"]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_timeout_gives_the_last_result_of_every_address() {
    let log = Log::capture();
    let (port, peer) = (ReservedPort::new(), SilentPeer::unreachable().await);
    let (refused, silent) = (port.addr(), peer.addr());
    let connector = Connector::new()
        .resolver(resolving_to(&[refused, silent]))
        .report_interval(ms(200))
        .timeout(ms(500));
    let error = connector.connect("store.test:1").await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.attempts() >= 2 && error.elapsed() >= ms(500));
    let (refused, silent) =
        (format!("{refused}: Connection refused"), format!("{silent}: no answer"));
    assert_says(&error, &["store.test:1", &refused, &silent, "likely cause: nothing listens"]);
    assert!((1..=2).contains(&log.text().matches("still waiting").count()), "{}", log.text());
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_single_refusal_keeps_its_address_kind_and_source() {
    let port = ReservedPort::new();
    let addr = port.addr();
    let error = soon(Connector::new().retry(Retry::never()).connect(addr)).await.unwrap_err();
    assert_says(&error, &["failed to connect", " 1 attempt\n"]);
    assert_eq!(error.outcomes()[0].addr(), Some(addr));
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::ConnectionRefused);
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_busy_local_port_is_retried() {
    let (_acceptor, addr) = listen().await;
    let error = Connector::new().bind_to(addr).timeout(ms(200)).connect(addr).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(error.outcomes()[0].error().kind(), io::ErrorKind::AddrInUse);
}

#[tokio::test]
async fn an_every_interface_address_means_loopback_and_a_local_address_picks_the_family() {
    let (_acceptor, addr) = listen().await;
    let single_try = Connector::new().retry(Retry::never());
    let stream = single_try.connect(("::", addr.port())).await.unwrap();
    assert_eq!(stream.peer_addr().unwrap(), addr);

    let from_ipv4 = single_try.bind_to(([127, 0, 0, 1], 0).into());
    assert_says(from_ipv4.connect("[::1]:1").await.unwrap_err(), &["IPv6 is ruled out"]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_socket_that_connects_to_itself_is_dropped_and_frees_the_port() {
    let addr = free_address(77);
    let connector = Connector::new().bind_to(addr).retry(Retry::never());
    assert_says(connector.connect(addr).await.unwrap_err(), &["connected to itself"]);
    eventually(async || Acceptor::builder().reuse_address(false).bind(addr).await.is_ok()).await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_local_address_is_the_source() {
    let (acceptor, addr) = listen().await;
    let local = SocketAddr::from(([127, 0, 0, 9], 0));
    let _stream = Connector::new().bind_to(local).connect(addr).await.unwrap();
    assert_eq!(acceptor.accept().await.unwrap().1.ip(), local.ip());
}

#[tokio::test]
async fn the_deadline_holds_when_the_resolver_hangs() {
    let connector = Connector::new().resolver(|_| pending()).timeout(ms(50));
    let error = soon(connector.connect("store.test:1")).await.unwrap_err();
    assert_eq!((error.kind(), error.outcomes()[0].step()), (ErrorKind::TimedOut, Step::Lookup));
}

#[apply(both_runtimes)]
async fn resets_during_the_greeting_are_retried() {
    let (acceptor, addr) = listen().await;
    tokio::spawn(async move {
        for _ in 0..3 {
            let (stream, _) = acceptor.accept().await.unwrap();
            SockRef::from(&stream).set_linger(Some(ms(0))).unwrap();
        }
        acceptor.accept().await.unwrap().0.write_u8(42).await.unwrap();
    });
    assert_eq!(Connector::new().connect_with(addr, read_a_byte).await.unwrap(), 42);
}

#[tokio::test]
async fn a_stalled_greeting_is_named() {
    let frozen = SilentPeer::frozen();
    let error =
        Connector::new().timeout(ms(200)).connect_with(&frozen, read_a_byte).await.unwrap_err();
    assert_eq!((error.kind(), error.outcomes()[0].step()), (ErrorKind::TimedOut, Step::Greeting));
    assert_says(error, &["in the greeting: no answer"]);
}

#[apply(both_runtimes)]
async fn the_attempt_timeout_moves_on_from_a_stalled_server() {
    let ((_stalled, stalled), (acceptor, alive)) = (listen().await, listen().await);
    tokio::spawn(async move {
        loop {
            _ = acceptor.accept().await.unwrap().0.write_u8(42).await;
        }
    });
    let connector =
        Connector::new().resolver(resolving_to(&[stalled, alive])).attempt_timeout(ms(50));
    assert_eq!(connector.connect_with("store.test:1", read_a_byte).await.unwrap(), 42);
}

#[apply(both_runtimes)]
async fn addresses_that_never_greet_do_not_hide_a_healthy_one() {
    let (frozen, (acceptor, alive)) = ([(); 2].map(|()| SilentPeer::frozen()), listen().await);
    tokio::spawn(async move { acceptor.accept().await?.0.write_u8(42).await });
    let resolver = resolving_to(&[frozen[0].addr(), frozen[1].addr(), alive]);
    let connector = Connector::new().resolver(resolver).stagger(ms(10)).timeout(ms(600_000));
    assert_eq!(soon(connector.connect_with("store.test:1", read_a_byte)).await.unwrap(), 42);
}

#[tokio::test]
async fn pauses_shorter_than_the_stagger_are_kept_to() {
    let (port, (attempt, mut attempts)) = (ReservedPort::new(), tokio::sync::watch::channel(0));
    let connector = Connector::new().retry(Retry::fixed(ms(1))).stagger(ms(600_000));
    let connector = connector.timeout(ms(600_000)).resolver(move |_| {
        attempt.send_modify(|count| *count += 1);
        ready(Ok(vec![port.addr()]))
    });
    let third = attempts.wait_for(|&count| count >= 3);
    pending_after(connector.connect("store.test:1"), third).await.unwrap();
}

#[tokio::test]
async fn a_greeting_that_refuses_is_final_and_its_text_stays_text() {
    let (_acceptor, addr) = listen().await;
    let refuse = |_| ready(Err::<(), _>(io::Error::new(io::ErrorKind::InvalidData, "bad\x1b[2J")));
    let error = Connector::new().connect_with(addr, refuse).await.unwrap_err();
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::Failed, 1));
    assert_says(error, &["bad\\u{1b}[2J"]);
}

#[apply(both_runtimes)]
async fn dropping_the_future_leaves_no_socket_or_task() {
    let (acceptor, addr) = listen().await;
    let connector = Connector::new().timeout(std::time::Duration::MAX);
    let (mut accepted, _) = tokio::select! {
        _ = connector.connect_with(addr, read_a_byte) => unreachable!(),
        accepted = acceptor.accept() => accepted.unwrap(),
    };
    assert_eq!(until_closed(&mut accepted).await, b"");
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test]
async fn impossible_settings_are_refused() {
    for connector in [
        Connector::new().retry(Retry::fixed(ms(0))),
        Connector::new().retry(Retry::exponential(ms(2), ms(1))),
        Connector::new().attempt_timeout(ms(0)),
        Connector::new().family(Family::Ipv6Only).bind_to(([127, 0, 0, 1], 0).into()),
    ] {
        let error = connector.connect("127.0.0.1:1").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSettings);
    }
}
