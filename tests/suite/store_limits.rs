//! What the server does about clients that ask too much, too fast, or not at all.

use musterpoint::store::{Client, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::raw::*;
use crate::support::*;

#[tokio::test]
async fn a_bad_request_closes_that_connection_alone_and_logs_why() {
    let log = Log::capture();
    let server = serve(Server::builder()).await;
    let [mut bystander] = Raw::several(&server).await;
    bystander.quiet(&[set("text", "abc"), set("huge", "9223372036854775808")].concat()).await;
    let eight_mib = "v".repeat(8 << 20);
    for (request, cause) in [
        ([vec![3], int(8193)].concat(), "key length is 8193, over the limit of 8192"),
        ([vec![3], int(-1)].concat(), "key length is 18446744073709551615"),
        ([request(1, &["k"]), int((8 << 20) + 1)].concat(), "value length is 8388609"),
        (list(6, 131_073, &[]), "number of keys is 131073"),
        (list(11, 9, &["k", &eight_mib].repeat(9)), "request length"),
        (vec![19], "opcode 19"),
        (vec![129], "opcode 129"),
        (VALIDATE.into(), "opcode 0"),
        (add("text", 1), "not a 64-bit integer"),
        (add("huge", 1), "not a 64-bit integer"),
        (barrier("text", 2), "not a 64-bit integer"),
        (wait(&["absent"]).repeat(1025), "too many waits"),
    ] {
        let client = Raw::to(server.local_addr()).await;
        let peer = client.0.local_addr().unwrap().to_string();
        client.expect_drop_for(&request).await;
        assert_says(log.text().lines().last().unwrap(), &[&peer, cause]);
    }
    assert_eq!(
        bystander.ask(&[vec![7], get("text")].concat()).await,
        [int(2), field("abc")].concat()
    );
}

#[tokio::test]
async fn a_request_exactly_at_the_limits_is_served() {
    let server = serve(Server::builder()).await;
    let [mut client] = Raw::several(&server).await;
    let (key, value) = ("k".repeat(8192), "v".repeat(8 << 20));
    let requests = [set(&key, &value), request(9, &[&key, "+"]), get(&key)].concat();
    assert!(client.ask(&requests).await == field(value + "+"));
    assert_eq!(client.ask(&list(5, 131_072, &vec![""; 131_072])).await, [1]);
}

#[tokio::test]
async fn a_full_store_applies_nothing_more_until_there_is_room() {
    let server = serve(Server::builder().max_memory(10_000)).await;
    let [mut owner] = Raw::several(&server).await;
    let big = "v".repeat(6000);
    owner.quiet(&[set("a", &big), set("a", &big)].concat()).await;
    let before = server.totals().memory_bytes;
    for request in [
        set("b", &big),
        request(9, &["a", &big]),
        request(2, &["b", "", &big]),
        list(11, 2, &["small", "1", "b", &big]),
        push("q", &big),
        wait(&[&big]),
        barrier(&big, 2),
    ] {
        Raw::to(server.local_addr()).await.expect_drop_for(&request).await;
        assert_eq!(server.totals().memory_bytes, before);
    }
    let requests = [delete("a"), push("q", &big), request(15, &["q"]), add("n", 1), delete("n")];
    owner.ask(&requests.concat()).await;
    assert_eq!(server.totals().memory_bytes, 0);
}

#[tokio::test]
async fn clients_that_die_inside_a_request_apply_nothing_and_leak_nothing() {
    let log = Log::capture();
    let server = serve(Server::builder().max_buffered(6 << 20)).await;
    let request = set("k", &"v".repeat(4 << 20));
    let unfinished = &request[..request.len() - 1];
    for _ in 0..8 {
        let mut client = Raw::to(server.local_addr()).await;
        client.0.write_all(unfinished).await.unwrap();
        client.0.shutdown().await.unwrap();
        until_closed(&mut client.0).await;
    }
    assert_eq!((server.totals().keys, log.text()), (0, String::new()));

    let mut hoarders = Raw::several::<2>(&server).await;
    for hoarder in &mut hoarders {
        _ = hoarder.0.write_all(unfinished).await;
    }
    eventually(async || log.text().contains("unfinished requests")).await;
}

#[apply(both_runtimes)]
async fn a_client_that_does_not_read_is_held_back_and_loses_nothing() {
    // Were replies copied or run ahead, this budget would close the connection.
    let server = serve(Server::builder().max_buffered(1 << 20)).await;
    let [mut greedy, mut other] = Raw::several(&server).await;
    greedy.quiet(&set("k", &"v".repeat(1 << 20))).await;
    let requests = [list(10, 100, &["k"; 100]), get("k").repeat(100), add("done", 1)].concat();
    greedy.0.write_all(&requests).await.unwrap();
    for _ in 0..50 {
        assert_eq!(other.ask(&get("done")).await, field(""));
    }
    let mut values = (&mut greedy.0).take(200 * (8 + (1 << 20)));
    tokio::io::copy(&mut values, &mut tokio::io::sink()).await.unwrap();
    assert_eq!(greedy.0.read_i64_le().await.unwrap(), 1);
}

#[apply(both_runtimes)]
async fn old_values_count_for_as_long_as_an_unread_reply_holds_them() {
    let server = serve(Server::builder().max_memory(3 << 20)).await;
    let (store, value) = (Client::connect(server.local_addr()).await.unwrap(), vec![7; 2 << 20]);
    store.set("k", &value).await.unwrap();
    let [mut greedy] = Raw::several(&server).await;
    greedy.0.write_all(&list(10, 100, &["/k"; 100])).await.unwrap();
    greedy.0.read_u8().await.unwrap();

    assert_says(store.set("k", &value).await.unwrap_err(), &["memory limit"]);
    // An append shares the old bytes with the reply, so it needs no room for a copy.
    store.append("k", "+").await.unwrap();
    store.delete("k").await.unwrap();
    assert!((value.len()..value.len() + 200).contains(&server.totals().memory_bytes));
    drop(greedy);
    eventually(async || store.set("k", &value).await.is_ok()).await;
}

#[tokio::test]
async fn a_busy_client_starves_nobody() {
    let server = serve(Server::builder()).await;
    let [mut busy, mut other] = Raw::several(&server).await;
    // Queued whole before the server, which shares this thread, can look at any of it.
    busy.0.write_all(&[[17].repeat(20_000), set("done", "1")].concat()).await.unwrap();
    assert_eq!(other.ask(&get("done")).await, field(""));
}

#[apply(both_runtimes)]
async fn an_idle_store_resets_even_while_it_is_watched() {
    let server = serve(Server::builder().reset_when_idle(ms(50))).await;
    let keys = async || Client::builder().status(server.local_addr()).await.unwrap().totals.keys;
    let [staying, mut leaving] = Raw::several(&server).await;
    leaving.quiet(&[set("k", "v"), push("q", "v")].concat()).await;
    drop(leaving);
    eventually(async || server.totals().clients == 1).await;
    // A second store with the same delay shows that the delay has passed.
    let clock = serve(Server::builder().reset_when_idle(ms(50))).await;
    Raw::to(clock.local_addr()).await.quiet(&set("k", "v")).await;
    eventually(async || clock.totals().keys == 0).await;
    assert_eq!(keys().await, 1);
    drop(staying);
    eventually(async || keys().await == 0).await;
    assert_eq!(server.totals().memory_bytes, 0);
}

#[apply(both_runtimes)]
async fn large_requests_beyond_the_room_for_them_are_held_back_and_all_served() {
    let server = serve(Server::builder().max_memory(4 << 20)).await;
    let clients = Raw::several::<12>(&server).await.into_iter().enumerate();
    let tasks = clients.map(async |(index, mut client)| {
        let value = index.to_string().repeat(300_000);
        let request = if index % 2 == 0 {
            set("k", &value)
        } else {
            list(11, 2, &["k", &value, "j", &value])
        };
        client.ask(&[request, add("n", 1)].concat()).await
    });
    let mut counts = soon(tokio::task::JoinSet::from_iter(tasks).join_all()).await;
    counts.sort();
    assert_eq!(counts, (1..=12).map(int).collect::<Vec<_>>());
}

#[apply(both_runtimes)]
async fn long_requests_of_several_clients_never_mix() {
    let server = serve(Server::builder()).await;
    let tasks = Raw::several::<4>(&server).await.into_iter().zip(["a", "b", "c", "d"]).map(
        async |(mut client, own)| {
            let keys: Vec<_> = (0..6000).map(|key| key.to_string()).collect();
            let pairs: Vec<_> = keys.iter().flat_map(|key| [key, own]).collect();
            let keys: Vec<_> = keys.iter().map(String::as_str).collect();
            for _ in 0..2 {
                let values =
                    client.ask(&[list(11, 6000, &pairs), list(10, 6000, &keys)].concat()).await;
                assert!(values == values[..9].repeat(6000));
            }
        },
    );
    soon(tokio::task::JoinSet::from_iter(tasks).join_all()).await;
}

#[tokio::test]
async fn a_busy_client_has_a_bounded_turn_whatever_it_asks() {
    let server = serve(Server::builder()).await;
    let [mut busy, mut other] = Raw::several(&server).await;
    busy.ask(&[vec![128, 4, 0, 0, 0], set("k", &" ".repeat(100_000))].concat()).await;
    // Few enough bytes for one read, and each request scans the whole value.
    busy.0.write_all(&[add("k", 1).repeat(200), set("done", "1")].concat()).await.unwrap();
    assert_eq!(other.ask(&get("done")).await, field(""));
}

#[tokio::test]
async fn one_connection_can_be_let_past_the_allow_list() {
    let server = serve(Server::builder().allow([])).await;
    let connect = async || Raw(musterpoint::connect(server.local_addr()).await.unwrap());
    let (mut own, stranger) = (connect().await, connect().await);
    server.allow_connection(own.0.local_addr().unwrap());
    stranger.expect_drop_for(&[VALIDATE, PING].concat()).await;
    assert_eq!(own.ask(&[VALIDATE, &add("n", 1)].concat()).await, int(1));
}
