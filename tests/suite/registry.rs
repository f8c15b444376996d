//! Discovery and locks, with the same results on both back ends.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use musterpoint::rendezvous::ErrorKind;
use musterpoint::{Connector, Framed, Reconnecting, Server, calls, connect};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::backends::*;
use crate::support::*;

#[apply(both_backends)]
async fn a_watcher_gets_the_current_set_and_then_each_change(backend: Backend) {
    let (registry, other) = (backend.open(), backend.open());
    let first = registry.register("db", "b").await.unwrap();
    let _elsewhere = registry.register("db/entries", "not this name's").await.unwrap();
    let mut watch = other.watch("db").unwrap();
    let view = watch.next().await.unwrap();
    assert_eq!((values(&view), view.entries()[0].pid()), (vec!["b"], std::process::id()));

    let second = registry.register("db", "a").await.unwrap();
    assert_eq!(values(&watch.next().await.unwrap()), ["a", "b"]);
    let _same = other.register("db", "a").await.unwrap();
    assert_eq!(values(&watch.next().await.unwrap()), ["a", "a", "b"]);
    first.withdraw().await;
    assert_eq!(values(&watch.next().await.unwrap()), ["a", "a"]);
    drop(second);
    registry.flush().await;
    assert_eq!(values(&backend.open().watch("db").unwrap().next().await.unwrap()), ["a"]);
    assert_eq!(values(&soon(watch.next()).await.unwrap()), ["a"]);
    assert_eq!(values(&watch.current().unwrap()), ["a"]);
}

#[apply(both_backends)]
async fn names_and_values_are_any_text_up_to_their_limits(backend: Backend) {
    let (registry, value) = (backend.open(), "é\n\0/".repeat(819) + "x");
    for name in ["a/b%2F \u{1b}[0m\0ü".into(), "/".repeat(1024)] {
        let _entry = registry.register(&name, &value).await.unwrap();
        assert_eq!(values(&registry.watch(&name).unwrap().next().await.unwrap()), [&value]);
    }
    for (name, value, cause) in [
        ("", "v", "the name is empty"),
        (&"n".repeat(1025), "v", "1025 bytes, over the limit of 1024"),
        ("name", &"v".repeat(4097), "4097 bytes, over the limit of 4096"),
    ] {
        let errors = [
            registry.register(name, value).await.unwrap_err(),
            registry.elect(name, value).await.unwrap_err(),
        ];
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert_says(error, &[cause]);
        }
    }
}

#[apply(both_backends)]
async fn a_set_of_many_pages_arrives_whole_and_a_slow_watcher_skips_to_the_newest(
    backend: Backend,
) {
    let registry = backend.open();
    let mut entries = Vec::new();
    for wave in 0..10 {
        let register = |number| registry.register("many", format!("{:4096}", 30 * wave + number));
        entries.extend(futures::future::try_join_all((0..30).map(register)).await.unwrap());
    }
    let mut watch = backend.open().watch("many").unwrap();
    assert_eq!(watch.next().await.unwrap().entries().len(), 300);
    entries.truncate(1);
    eventually(async || watch.current().unwrap().entries().len() == 1).await;
    assert_eq!(watch.next().await.unwrap().entries()[0].value().trim(), "0");
}

#[apply(both_backends)]
async fn an_entry_goes_when_its_holder_is_cut_off_and_returns_with_it(backend: Backend) {
    let (registry, proxy) = backend.open_behind_proxy();
    let _entry = registry.register("db", "a").await.unwrap();
    let (mut near, mut far) = (backend.open().watch("db").unwrap(), registry.watch("db").unwrap());
    until(&mut near, |view| values(view) == ["a"]).await;
    until(&mut far, |view| values(view) == ["a"]).await;

    proxy.freeze();
    until(&mut near, |view| view.entries().is_empty()).await;
    let _other = backend.open().register("db", "b").await.unwrap();
    assert_eq!(values(&far.current().unwrap()), ["a"], "it should keep its last set");
    proxy.restore();
    until(&mut near, |view| values(view) == ["a", "b"]).await;
    until(&mut far, |view| values(view) == ["a", "b"]).await;
}

#[apply(both_backends)]
async fn a_lock_goes_to_each_in_the_order_of_arrival_with_a_higher_fence(backend: Backend) {
    let (first, (turns, mut taken)) =
        (backend.open().lock("turn").await.unwrap(), mpsc::unbounded_channel());
    let mut waiters = Vec::new();
    for index in 0..5 {
        let (registry, turns) = (backend.open(), turns.clone());
        waiters.push(tokio::spawn(async move {
            let lock = registry.lock("turn").await.unwrap();
            turns.send((index, lock.fence())).unwrap();
        }));
        backend.until_waiting("turn", index + 1).await;
    }
    waiters[2].abort();
    backend.until_waiting("turn", 4).await;
    let mut last = first.fence();
    first.release().await.unwrap();
    for expected in [0, 1, 3, 4] {
        let (index, fence) = soon(taken.recv()).await.unwrap();
        assert!(index == expected && fence > last, "{index} has {fence}, after {last}");
        last = fence;
    }
}

#[apply(both_backends)]
async fn contenders_never_overlap(backend: Backend) {
    let (inside, shared) = (Arc::new(AtomicU64::new(0)), backend.open());
    let contend = |index| {
        let registry = if index < 3 { shared.clone() } else { backend.open() };
        let inside = Arc::clone(&inside);
        async move {
            for _ in 0..8 {
                let lock = registry.lock("contended").await.unwrap();
                assert_eq!(inside.swap(lock.fence(), SeqCst), 0);
                tokio::task::yield_now().await;
                assert_eq!(inside.swap(0, SeqCst), lock.fence());
            }
        }
    };
    assert_eq!(soon(JoinSet::from_iter((0..6).map(contend)).join_all()).await.len(), 6);
}

#[apply(both_backends)]
async fn a_try_and_a_timeout_name_the_holder_and_leave_no_trace(backend: Backend) {
    let (registry, other) = (backend.open(), backend.open());
    let lock = registry.try_lock("busy").await.unwrap().unwrap();
    assert!(other.try_lock("busy").await.unwrap().is_none());
    assert!(registry.try_lock("busy").await.unwrap().is_none(), "it is not reentrant");
    backend.until_waiting("busy", 0).await;
    let error = other.elect_within("busy", "late", ms(300)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_says(
        error,
        &["name \"busy\": timed out after 300ms", &format!("pid {}", std::process::id())],
    );
    backend.until_waiting("busy", 0).await;
    lock.release().await.unwrap();
    assert!(other.try_lock("busy").await.unwrap().unwrap().is_held());
}

#[apply(both_backends)]
async fn a_leader_that_is_cut_off_learns_of_it_before_the_next_is_elected(backend: Backend) {
    let check = async |name: &str, is_closed: bool| {
        let ((registry, proxy), other) = (backend.open_behind_proxy(), backend.open());
        let (old, mut watch) =
            (registry.elect(name, "old").await.unwrap(), other.watch(name).unwrap());
        let view = until(&mut watch, |view| view.leader() == Some("old")).await;
        assert_eq!((view.holder().unwrap().fence(), view.entries().len()), (Some(old.fence()), 0));

        // A proxy that closes looks much like a holder that has exited.
        if is_closed {
            proxy.cut().await
        } else {
            proxy.freeze()
        }
        let mut electing = pin!(other.elect(name, "new"));
        let error = pending_after(&mut electing, old.lost()).await;
        assert_eq!((error.kind(), old.is_held()), (ErrorKind::LockLost, false));
        let new = soon(electing).await.unwrap();
        assert!(new.fence() > old.fence());
        until(&mut watch, |view| view.leader() == Some("new")).await;

        proxy.restore();
        assert_says(old.release().await.unwrap_err(), &["the lock is lost"]);
        assert!(registry.try_lock(name).await.unwrap().is_none() && new.is_held());
    };
    tokio::join!(check("frozen", false), check("closed", true));
}

#[apply(both_backends)]
async fn a_holder_and_a_waiter_outlast_a_connection_that_is_cut(backend: Backend) {
    let (registry, proxy) = backend.open_behind_proxy();
    let lock = registry.lock("kept").await.unwrap();
    let mut waiting = pin!(registry.lock("kept"));
    pending_after(&mut waiting, backend.until_waiting("kept", 1)).await;
    proxy.cut().await;
    proxy.restore();
    // Only time shows that the lease is being renewed.
    pending_after(lock.lost(), pending_after(&mut waiting, tokio::time::sleep(SILENCE))).await;
    lock.release().await.unwrap();
    assert!(soon(waiting).await.unwrap().is_held());
}

#[apply(both_backends)]
async fn a_connect_by_name_waits_for_an_entry_and_says_why_there_is_none(backend: Backend) {
    let (registry, hasty) = (backend.open(), Connector::new().timeout(ms(500)));
    let (named, silent) = (registry.endpoints("web").unwrap(), SilentPeer::frozen());
    registry.watch("web").unwrap().next().await.unwrap();
    let error = hasty.connect(&named).await.unwrap_err();
    assert_says(error, &["timed out connecting to the name \"web\"", "nothing is registered"]);

    let closed = ReservedPort::new();
    let mut entries = Vec::new();
    for value in ["no port".into(), closed.addr().to_string()] {
        entries.push(registry.register("web", value).await.unwrap());
    }
    let error = hasty.connect(&named).await.unwrap_err();
    assert_says(error, &[&format!("{}: Connection refused", closed.addr()), "invalid endpoint"]);

    let greet = async |mut stream: tokio::net::TcpStream| {
        tokio::io::AsyncReadExt::read_u8(&mut stream).await.map(|_| stream)
    };
    let (connector, (acceptor, addr)) = (Connector::new(), listen().await);
    let mut connecting = pin!(connector.connect_with(&named, greet));
    entries.push(
        pending_after(&mut connecting, registry.register("web", silent.addr())).await.unwrap(),
    );
    entries.push(registry.register("web", addr).await.unwrap());
    let greeting = async {
        let (mut stream, _) = acceptor.accept().await.unwrap();
        tokio::io::AsyncWriteExt::write_u8(&mut stream, 1).await.map(|()| stream)
    };
    let (stream, _accepted) = soon(async { tokio::join!(connecting, greeting) }).await;
    assert_eq!(stream.unwrap().peer_addr().unwrap(), addr);
}

#[apply(both_backends)]
async fn connects_by_name_are_spread_over_the_entries(backend: Backend) {
    let (registry, listeners) = (backend.open(), [listen().await, listen().await]);
    let _entries = [
        registry.register("web", listeners[0].1).await,
        registry.register("web", listeners[1].1).await,
    ];
    let (named, mut reached) =
        (registry.endpoints("web").unwrap(), std::collections::HashSet::new());
    for _ in 0..64 {
        reached.insert(connect(&named).await.unwrap().peer_addr().unwrap());
    }
    assert_eq!(reached.len(), 2);
}

#[apply(both_backends)]
async fn a_reconnecting_client_follows_the_leader_between_its_calls(backend: Backend) {
    let (registry, [(_a, first), (_b, second)]) =
        (backend.open(), [listen().await, listen().await]);
    let greet = async |_, endpoint: musterpoint::Endpoint| Ok(endpoint.socket_addr().unwrap());
    let mut client =
        Reconnecting::new(Connector::new(), registry.leader("db").unwrap(), greet).unwrap();
    let mut watch = registry.watch("db").unwrap();
    let lock = registry.elect("db", first).await.unwrap();
    assert_eq!(*client.get().await.unwrap(), first);

    lock.release().await.unwrap();
    until(&mut watch, |view| view.leader().is_none()).await;
    assert_eq!(*client.get().await.unwrap(), first, "it has nowhere else to go");
    let _lock = registry.elect("db", second).await.unwrap();
    eventually(async || *client.get().await.unwrap() == second).await;
}

#[apply(both_backends)]
async fn calls_move_off_a_server_that_withdraws_and_those_in_flight_finish(backend: Backend) {
    let (registry, gate) = (backend.open(), Arc::new(Semaphore::new(0)));
    let start = async |name: char| {
        let ((acceptor, addr), gate) = (listen().await, Arc::clone(&gate));
        tokio::spawn(Server::new(acceptor).with_state((gate, name)).run(
            async |stream, _, closing, (gate, name): (Arc<Semaphore>, char)| {
                let answer = |permits: u32| {
                    let gate = Arc::clone(&gate);
                    async move { gate.acquire_many(permits).await.map_or('?', |_| name) }
                };
                calls::serve(Framed::new(stream).postcard(), closing, answer).await
            },
        ));
        registry.register("api", addr).await.unwrap()
    };
    let greet = async |stream, _| Ok(Framed::new(stream).postcard::<char, u32>());
    let server = Reconnecting::new(Connector::new(), registry.endpoints("api").unwrap(), greet);
    let (client, old) = (calls::Client::reconnecting(server.unwrap()), start('a').await);
    let mut slow = pin!(client.call(1));
    assert_eq!(pending_after(&mut slow, client.call(0)).await.unwrap(), 'a');

    let _new = start('b').await;
    old.withdraw().await;
    eventually(async || client.call(0).await.unwrap() == 'b').await;
    gate.add_permits(1);
    assert_eq!(slow.await.unwrap(), 'a');
}
