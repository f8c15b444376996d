//! What is particular to a registry on our store: its restarts, its limits and its absence.

use std::pin::pin;

use musterpoint::connector::{Retry, ToEndpoint};
use musterpoint::rendezvous::{ErrorKind, Registry};
use musterpoint::store::Server;
use musterpoint::{Connector, connect};

use crate::backends::*;
use crate::raw::serve;
use crate::support::*;

fn open(store: &ReservedPort) -> Registry {
    Registry::builder().silence_timeout(SILENCE).open(store).unwrap()
}

fn start(port: &ReservedPort) -> Server {
    Server::builder().max_silence(SILENCE).listen(port.listen())
}

#[apply(both_runtimes)]
async fn claims_outlive_a_restart_and_watchers_see_none_of_it() {
    let port = ReservedPort::new();
    let (store, [holder, waiter, watcher]) = (start(&port), [(); 3].map(|()| open(&port)));
    let ((_acceptor, addr), named) = (listen().await, watcher.endpoints("db").unwrap());
    let _entry = holder.register("db", addr).await.unwrap();
    // A try waits out the start, and does not say that the lock is taken.
    let lock = soon(holder.try_lock("db")).await.unwrap().unwrap();
    let (mut waiting, mut watch) = (pin!(waiter.lock("db")), watcher.watch("db").unwrap());
    pending_after(&mut waiting, eventually(async || store.totals().lock_waiters == 1)).await;
    until(&mut watch, |view| view.holder().is_some() && view.entries().len() == 1).await;

    let restart = async {
        store.shutdown().await;
        assert_eq!(connect(&named).await.unwrap().peer_addr().unwrap(), addr);
        let store = start(&port);
        eventually(async || {
            let totals = store.totals();
            [totals.registrations, totals.lock_holders, totals.lock_waiters, totals.watchers]
                == [1, 1, 1, 2]
        })
        .await;
        // Past the end of the first store's lease, and of the time for which watchers keep entries.
        tokio::time::sleep(SILENCE + ms(200)).await;
        store
    };
    let _store = pending_after(&mut waiting, pending_after(watch.next(), restart)).await;
    let fence = lock.fence();
    lock.release().await.unwrap();
    assert!(soon(waiting).await.unwrap().fence() > fence);
}

#[tokio::test]
async fn a_store_that_has_restarted_outwaits_a_holder_that_cannot_reach_it() {
    let port = ReservedPort::new();
    let (store, proxy) = (start(&port), musterpoint::testing::Proxy::start(port.addr()));
    let far = Registry::builder().silence_timeout(SILENCE).open(proxy.addr()).unwrap();
    let old = soon(far.lock("db")).await.unwrap();
    proxy.freeze();
    store.shutdown().await;

    let _store = start(&port);
    let near = Registry::builder().silence_timeout(SILENCE / 2).open(&port).unwrap();
    assert_says(near.lock_within("db", ms(50)).await.unwrap_err(), &["the store has just started"]);
    let new = soon(near.lock("db")).await.unwrap();
    assert!(!old.is_held() && new.fence() > old.fence());
}

#[tokio::test]
async fn a_call_says_why_the_store_has_not_answered_and_works_once_it_does() {
    let port = ReservedPort::new();
    let registry = Registry::builder().timeout(ms(500)).open(&port).unwrap();
    let (mut watch, named) = (registry.watch("db").unwrap(), registry.endpoints("db").unwrap());
    let connector = Connector::new().timeout(ms(300));
    let (entry, lock, view, stream) = tokio::join!(
        registry.register("db", "a"),
        registry.lock("db"),
        watch.next(),
        connector.connect(&named)
    );
    for error in [entry.unwrap_err(), lock.unwrap_err(), view.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_says(error, &["name \"db\": no answer from the store at", "nothing listens"]);
    }
    assert_says(stream.unwrap_err(), &["cannot look it up", "Connection refused"]);
    assert_says(named.to_endpoint_list().unwrap_err(), &["cannot look it up"]);

    let store = start(&port);
    eventually(async || watch.current().is_some()).await;
    assert_eq!((store.totals().registrations, store.totals().lock_waiters), (0, 0));
    let error = Connector::new().retry(Retry::never()).connect(&named).await.unwrap_err();
    assert_says(error, &["failed to connect", "nothing is registered"]);
}

#[tokio::test]
async fn a_connector_that_gives_up_fails_the_first_call() {
    let (port, connector) = (ReservedPort::new(), Connector::new().retry(Retry::never()));
    let registry = Registry::builder().connector(connector).open(&port).unwrap();
    let error = soon(registry.lock("db")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert_says(error, &["Connection refused"]);
}

#[tokio::test]
async fn a_try_never_finds_a_free_lock_taken_as_the_stores_first_wait_ends() {
    let try_once = async |index: u64| {
        let (port, silence) = (ReservedPort::new(), ms(400 + index));
        let _store = Server::builder().max_silence(silence).listen(port.listen());
        let registry = Registry::builder().silence_timeout(silence).open(&port).unwrap();
        registry.try_lock("db").await.unwrap().is_some()
    };
    assert_eq!(soon(futures::future::join_all((0..32).map(try_once))).await, [true; 32]);
}

#[tokio::test]
async fn a_store_at_a_limit_says_which() {
    let store = serve(Server::builder().max_memory(6000).max_silence(ms(1000))).await;
    let registry = Registry::open(store.local_addr()).unwrap();
    assert_says(registry.lock("db").await.unwrap_err(), &["at most 1s", "--max-silence"]);
    let error = registry.register("db", "v".repeat(4000)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store);
    assert_says(error, &["memory limit"]);
    let _entry = registry.register("db", "v").await.unwrap();
    assert_eq!(store.totals().registrations, 1);
}

#[test]
fn a_lock_is_lost_with_its_runtime_and_while_that_is_blocked() {
    let background = tokio::runtime::Runtime::new().unwrap();
    let store = background.block_on(serve(Server::builder()));
    let acquire = |silence| {
        let own = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let registry = Registry::builder().silence_timeout(silence);
        (
            own.block_on(async {
                registry.open(store.local_addr()).unwrap().lock("db").await.unwrap()
            }),
            own,
        )
    };
    let (blocked, _runtime) = acquire(ms(300));
    let (next, runtime) = acquire(ms(10_000));
    assert!(!blocked.is_held() && next.is_held());
    drop(runtime);
    assert!(!next.is_held());
}
