//! A system that lacks a socket option, as Wine lacks the count of keepalive probes.

use std::collections::BTreeMap;

use musterpoint::socket::SocketOptions;
use musterpoint::{Acceptor, Connector, testing};
use nix::libc::{self, IPPROTO_TCP, SOL_SOCKET};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use socket2::SockRef;

use crate::process::Process;
use crate::support::*;

/// Runs `test` on a thread where one option fails, as it does in all that the thread starts.
fn without(level: i32, option: i32, errno: i32, test: impl AsyncFnOnce() + Send) {
    let argument = |index, value: i32| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
            .unwrap()
    };
    let rule = SeccompRule::new(vec![argument(1, level), argument(2, option)]).unwrap();
    let rules = BTreeMap::from(
        [libc::SYS_setsockopt, libc::SYS_getsockopt].map(|call| (call, vec![rule.clone()])),
    );
    let (fail, machine) =
        (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = BpfProgram::try_from(
        SeccompFilter::new(rules, SeccompAction::Allow, fail, machine).unwrap(),
    )
    .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&filter).unwrap();
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(test());
        });
    });
}

/// Which of the options are as we set them, on each end of a new connection.
async fn options_in_effect() -> [[bool; 8]; 2] {
    let options = SocketOptions::new()
        .user_timeout(ms(7000))
        .send_buffer_size(20_000)
        .recv_buffer_size(30_000);
    let acceptor = Acceptor::builder().socket_options(options).bind("127.0.0.1:0").await.unwrap();
    let near =
        Connector::new().socket_options(options).connect(acceptor.local_addr()).await.unwrap();
    [near, acceptor.accept().await.unwrap().0].map(|stream| {
        let socket = SockRef::from(&stream);
        [
            socket.tcp_nodelay().ok() == Some(true),
            socket.keepalive().ok() == Some(true),
            socket.tcp_keepalive_time().ok() == Some(ms(60_000)),
            socket.tcp_keepalive_interval().ok() == Some(ms(10_000)),
            socket.tcp_keepalive_retries().ok() == Some(6),
            socket.tcp_user_timeout().ok() == Some(Some(ms(7000))),
            socket.send_buffer_size().ok() == Some(40_000),
            socket.recv_buffer_size().ok() == Some(60_000),
        ]
    })
}

#[test]
fn each_optional_one_is_skipped_and_the_others_are_set() {
    let options = [
        (IPPROTO_TCP, libc::TCP_NODELAY),
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (IPPROTO_TCP, libc::TCP_KEEPIDLE),
        (IPPROTO_TCP, libc::TCP_KEEPINTVL),
        (IPPROTO_TCP, libc::TCP_KEEPCNT),
        (IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
        (SOL_SOCKET, libc::SO_SNDBUF),
        (SOL_SOCKET, libc::SO_RCVBUF),
        (IPPROTO_TCP, libc::TCP_THIN_LINEAR_TIMEOUTS),
        (IPPROTO_TCP, libc::TCP_INFO),
    ];
    for (lacking, (level, option)) in options.into_iter().enumerate() {
        let errno = [libc::ENOPROTOOPT, libc::EOPNOTSUPP][lacking % 2];
        without(level, option, errno, async || {
            // The timers mean nothing without keepalive itself.
            let is_set = |index| index != lacking && !(lacking == 1 && (2..5).contains(&index));
            assert_eq!(
                options_in_effect().await,
                [std::array::from_fn(is_set); 2],
                "without {lacking}"
            );

            let mut members = testing::group(2).await;
            let gathering = members.iter_mut().map(|member| member.all_gather(vec![7; 300_000]));
            soon(futures::future::try_join_all(gathering)).await.unwrap();
            Process::start("examples/hello", &[]).finish().await.success();
        });
    }
    without(IPPROTO_TCP, libc::TCP_KEEPCNT, libc::ENOPROTOOPT, async || {
        assert_says(
            Process::start("examples/muster", &[]).finish().await.success(),
            &["78498 primes"],
        );
    });
}

#[test]
fn any_other_error_is_not_hidden() {
    without(IPPROTO_TCP, libc::TCP_NODELAY, libc::EPERM, async || {
        assert_says(Acceptor::bind("127.0.0.1:0").await.unwrap_err(), &["not permitted"]);
    });
}
