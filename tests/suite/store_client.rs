use std::pin::pin;

use futures::FutureExt;
use futures::future::try_join_all;
use musterpoint::store::{Client, ErrorKind, Server, ServerBuilder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::raw::{self, Raw, serve};
use crate::support::*;

async fn start(builder: ServerBuilder) -> (Server, Client) {
    let server = serve(builder).await;
    let client = Client::connect(server.local_addr()).await.unwrap();
    (server, client)
}

async fn until_waiting(server: &Server, waits: usize) {
    eventually(async || server.status().waits.len() == waits).await;
}

#[tokio::test]
async fn every_operation_works() {
    let (server, _) = start(Server::builder()).await;
    let tour = crate::process::Process::start("peer", &["tour", &server.local_addr().to_string()]);
    assert_eq!(tour.finish().await.success(), "toured\n");
}

#[tokio::test]
async fn keys_are_spelt_as_pytorch_spells_them() {
    let (server, store) = start(Server::builder()).await;
    store.set("k", "1").await.unwrap();
    store.with_prefix("p").with_prefix("q").set("k", "2").await.unwrap();
    store.with_prefix("p").register_worker().await.unwrap();
    let values =
        Raw::to(server.local_addr()).await.ask(&raw::list(10, 3, &["/k", "/p/q/k", "init/"])).await;
    assert_eq!(values, ["1", "2", "1"].map(raw::field).concat());
}

#[apply(both_runtimes)]
async fn concurrent_calls_each_get_their_own_reply_while_others_wait() {
    let (_server, store) = start(Server::builder()).await;
    let waiters = (0..20).map(|i| store.get(format!("late/{i}")));
    let work = async {
        let adds = (0..10_000).map(|i| store.add(format!("n/{i}"), i));
        assert!(try_join_all(adds).await?.into_iter().eq(0..10_000));
        store.multi_set((0..20).map(|i| (format!("late/{i}"), i.to_string()))).await
    };
    let (values, ()) = soon(futures::future::try_join(try_join_all(waiters), work)).await.unwrap();
    assert_eq!(values, (0..20).map(|i| i.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_request_over_a_limit_is_refused_locally() {
    let (server, store) = start(Server::builder().max_value_len(10).max_request_keys(2)).await;
    for (result, cause) in [
        (store.set("k", [0; 11]).await, "value length is 11, over the limit of 10"),
        (store.set([0; 8192], "").await, "key length is 8193"),
        (store.wait(["a", "b", "c"]).await, "number of keys is 3"),
    ] {
        assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::TooLarge);
        assert_says(result.unwrap_err(), &[cause]);
    }
    store.ping().await.unwrap();
    assert_eq!(server.totals().failed_connections, 0);
}

#[tokio::test]
async fn a_refusal_is_explained_and_spares_the_connection() {
    let (_server, store) = start(Server::builder().max_memory(1000)).await;
    store.set("text", "abc").await.unwrap();
    assert_says(store.add("text", 1).await.unwrap_err(), &["not a 64-bit integer"]);
    assert_says(store.barrier("text", 2).await.unwrap_err(), &["not a 64-bit integer"]);
    assert_says(store.set("big", [0; 1000]).await.unwrap_err(), &["memory limit"]);
    assert_eq!(store.get("text").await.unwrap(), "abc");
}

#[apply(both_runtimes)]
async fn a_cancelled_wait_or_barrier_is_withdrawn() {
    let (server, store) = start(Server::builder()).await;
    for prefixed in [store.clone(), store.with_prefix("p")] {
        for _ in 0..3 {
            let waiting = futures::future::select(
                prefixed.barrier("b", 2).boxed(),
                prefixed.get("k").boxed(),
            );
            pending_after(waiting, until_waiting(&server, 2)).await;
            until_waiting(&server, 0).await;
        }
        let error = prefixed.with_timeout(ms(200)).barrier("b", 2).await.unwrap_err();
        assert_says(error, &["the barrier \"b\": 1 of 2 arrived"]);
    }
    assert_eq!(server.status().waits, []);
}

#[apply(both_runtimes)]
async fn a_barrier_that_is_retried_at_once_is_not_counted_twice() {
    let (server, store) = start(Server::builder()).await;
    for _ in 0..200 {
        pending_after(store.barrier("b", 2), store.ping()).await.unwrap();
    }
    pending_after(store.barrier("b", 2), until_waiting(&server, 1)).await;
}

#[apply(both_runtimes)]
async fn thousands_of_waiting_calls_share_one_further_connection() {
    let (server, store) = start(Server::builder()).await;
    let mut gets = tokio::task::JoinSet::new();
    for index in 0..2000 {
        let store = store.clone();
        gets.spawn(
            async move { store.get(format!("k/{index}")).await.unwrap() == index.to_string() },
        );
    }
    until_waiting(&server, 2000).await;
    assert_eq!(server.totals().clients, 2);
    store
        .multi_set((0..2000).map(|index| (format!("k/{index}"), index.to_string())))
        .await
        .unwrap();
    assert_eq!(soon(gets.join_all()).await, [true; 2000]);
    drop(store);
    eventually(async || server.totals().clients == 0).await;
}

#[tokio::test]
async fn a_cancelled_pop_loses_no_item() {
    let (_server, store) = start(Server::builder()).await;
    for item in 0..20_u8 {
        store.queue_push("q", [item]).await.unwrap();
        let mut pop = Box::pin(store.queue_pop("q"));
        assert!((&mut pop).now_or_never().is_none());
        for _ in 0..item % 5 {
            tokio::task::yield_now().await;
        }
        drop(pop);
        assert_eq!(soon(store.queue_pop("q")).await.unwrap(), [item][..]);
    }
    assert_eq!(store.queue_len("q").await.unwrap(), 0);
}

#[apply(both_runtimes)]
async fn nothing_is_repeated_after_a_lost_connection() {
    let (server, store) = start(Server::builder()).await;
    let addr = server.local_addr();
    let mut waiting = pin!(store.get("k"));
    pending_after(&mut waiting, until_waiting(&server, 1)).await;
    server.shutdown().await;
    let restarted = crate::raw::serve_again(addr).await;

    assert_eq!(soon(waiting).await.unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(store.add("n", 1).await.unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(store.barrier("b", 1).await.unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(restarted.totals().keys, 0);
}

/// Greets one client as PyTorch's server would, and leaves the rest to the test.
async fn impostor() -> (impl Sized, tokio::net::TcpStream, Client) {
    let (acceptor, addr) = listen().await;
    let greet = async {
        let mut stream = acceptor.accept().await.unwrap().0;
        // The key that only our server has, and then a check of no keys.
        for (len, reply) in [(44, 1), (9, 0)] {
            stream.read_exact(&mut vec![0; len]).await.unwrap();
            stream.write_u8(reply).await.unwrap();
        }
        stream
    };
    let (stream, client) = soon(async { tokio::join!(greet, Client::connect(addr)) }).await;
    (acceptor, stream, client.unwrap())
}

#[tokio::test]
async fn every_call_ends_at_its_deadline_when_the_server_freezes() {
    let (_acceptor, _frozen, store) = impostor().await;
    let store = store.with_timeout(ms(50));
    let calls = [
        store.set("k", vec![0; 8 << 20]).boxed(),
        store.get("k").map(|r| r.map(drop)).boxed(),
        store.multi_get(["k"]).map(|r| r.map(drop)).boxed(),
        store.add("k", 1).map(|r| r.map(drop)).boxed(),
        store.queue_pop("q").map(|r| r.map(drop)).boxed(),
        store.wait(["k"]).boxed(),
        store.barrier("b", 2).boxed(),
        store.wait_for_workers(2).boxed(),
    ];
    for result in soon(futures::future::join_all(calls)).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[tokio::test]
async fn an_impossible_reply_ends_the_connection_with_its_cause() {
    for reply in [raw::int(-1), raw::int(1 << 40)] {
        let (_acceptor, mut server, store) = impostor().await;
        let lie = async {
            server.read_u8().await.unwrap();
            server.write_all(&reply).await.unwrap();
        };
        let (value, ()) = tokio::join!(store.try_get("k"), lie);
        assert_says(value.unwrap_err(), &["over the limit of 1073741824"]);
    }
}

#[tokio::test]
async fn dropping_the_last_clone_leaves_nothing_open() {
    let (_acceptor, mut server, store) = impostor().await;
    pending_after(store.ping(), server.read_exact(&mut [0; 9])).await.unwrap();
    drop(store);
    assert_eq!(until_closed(&mut server).await, b"");
}

#[tokio::test]
async fn a_listing_has_only_the_keys_with_both_prefixes() {
    let server = crate::raw::serve(musterpoint::store::Server::builder()).await;
    let store = musterpoint::store::Client::connect(server.local_addr()).await.unwrap();
    store.multi_set(["a/x1", "a/x2", "a/y", "ab/x", "x"].map(|key| (key, ""))).await.unwrap();
    // The server goes through all keys for its first, and keeps them in order for later ones.
    for _ in 0..2 {
        assert_eq!(
            store.list_keys_with_prefix("a").await.unwrap(),
            ["a/x1", "a/x2", "a/y", "ab/x"]
        );
        assert_eq!(store.with_prefix("a").list_keys().await.unwrap(), ["x1", "x2", "y"]);
        assert_eq!(store.with_prefix("a").list_keys_with_prefix("x").await.unwrap(), ["x1", "x2"]);
        assert_eq!(store.list_keys_with_prefix("").await.unwrap().len(), 5);
    }
}
