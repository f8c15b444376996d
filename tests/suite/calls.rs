//! Many calls on one connection.

use std::collections::HashMap;
use std::future::{pending, ready};
use std::io;
use std::sync::{Arc, Mutex};

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt, stream};
use musterpoint::calls::{self, Client, ErrorKind, Responder};
use musterpoint::socket::ToEndpoint;
use musterpoint::testing::Proxy;
use musterpoint::{Acceptor, Connector, Framed, Reconnecting, Server};
use tokio::io::{AsyncReadExt, DuplexStream, duplex};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::support::*;

/// A request that its handler has passed to the test, which replies or sees the handler dropped.
type Held = (u32, oneshot::Sender<u32>);
type Calls = mpsc::UnboundedReceiver<Held>;

fn hold(held: &mpsc::UnboundedSender<Held>, request: u32) -> impl Future<Output = u32> + use<> {
    let (reply, replied) = oneshot::channel();
    _ = held.send((request, reply));
    replied.map(|reply| reply.expect("the test has asked for this panic"))
}

async fn connected(responder: Responder) -> (Client<u32, u32>, Calls, JoinHandle<io::Result<()>>) {
    let ((near, far), (held, calls)) = (pair().await, mpsc::unbounded_channel());
    let serving = responder.serve(Framed::new(far).postcard(), pending(), move |n| hold(&held, n));
    (Client::new(Framed::new(near).postcard()), calls, tokio::spawn(serving))
}

/// It shuts down when the sender is dropped, and then gives its report.
fn server(acceptor: Acceptor) -> (oneshot::Sender<()>, Calls, JoinHandle<String>) {
    let ((stop, stopped), (held, calls)) = (oneshot::channel(), mpsc::unbounded_channel());
    let server = Server::new(acceptor).shutdown_on(stopped).with_state(held);
    let running = server.run(async |stream, _, closing, held| {
        calls::serve(Framed::new(stream).postcard(), closing, |n| hold(&held, n)).await
    });
    (stop, calls, tokio::spawn(running.map(|report| report.unwrap().to_string())))
}

fn client_of(servers: impl ToEndpoint) -> Client<u32, u32> {
    let greet = |stream, _| ready(Ok(Framed::new(stream).postcard()));
    Client::reconnecting(Reconnecting::new(Connector::new(), servers, greet).unwrap())
}

fn start(client: &Client<u32, u32>, request: u32) -> JoinHandle<Result<u32, calls::Error>> {
    let client = client.clone();
    tokio::spawn(async move { client.call(request).await })
}

async fn next(calls: &mut Calls) -> Held {
    soon(calls.recv()).await.unwrap()
}

async fn round_trip(client: &Client<u32, u32>, calls: &mut Calls) {
    let call = start(client, 1000);
    let (request, reply) = next(calls).await;
    reply.send(request + 1).unwrap();
    assert_eq!(soon(call).await.unwrap().unwrap(), 1001);
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(
    result: Result<T, calls::Error>,
    kind: ErrorKind,
    delivered: bool,
    says: &str,
) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.may_have_been_delivered()), (kind, delivered), "{error}");
    assert_says(
        error,
        &[says, if delivered { "may have been delivered" } else { "was not delivered" }],
    );
}

#[apply(both_runtimes)]
async fn replies_find_their_callers_in_any_order_and_the_last_client_closes() {
    let (client, mut calls, serving) = connected(Responder::new()).await;
    let started = Vec::from_iter((0..500).map(|request| start(&client, request)));
    let mut held = Vec::new();
    while held.len() < 500 {
        held.push(next(&mut calls).await);
    }
    fastrand::Rng::with_seed(1).shuffle(&mut held);
    held.into_iter().for_each(|(request, reply)| reply.send(2 * request).unwrap());
    let replies = soon(try_join_all(started)).await.unwrap().into_iter().map(Result::unwrap);
    assert!(replies.eq((0..1000).step_by(2)));
    drop(client);
    soon(serving).await.unwrap().unwrap();
}

#[apply(both_runtimes)]
async fn a_cancelled_or_late_call_loses_its_handler_and_no_other_call() {
    // With every slot taken, a cancellation still gets through.
    let (client, mut calls, _) = connected(Responder::new().max_in_flight(2)).await;
    let (patient, (_, reply)) = (start(&client, 0), next(&mut calls).await);

    let (cancelled, (_, mut handler)) = (start(&client, 1), next(&mut calls).await);
    cancelled.abort();
    soon(handler.closed()).await;
    assert_fails(
        client.with_timeout(ms(200)).call(2).await,
        ErrorKind::TimedOut,
        true,
        "no reply within 200ms",
    );
    soon(next(&mut calls).await.1.closed()).await;

    reply.send(7).unwrap();
    assert_eq!(soon(patient).await.unwrap().unwrap(), 7);
}

#[apply(both_runtimes)]
async fn the_server_keeps_the_deadline_when_no_cancellation_comes() {
    let (acceptor, addr) = listen().await;
    let ((_stop, mut calls, _), link) = (server(acceptor), Proxy::start(addr));
    let client = client_of(&link);
    round_trip(&client, &mut calls).await;
    let (_call, (_, mut handler)) =
        (start(&client.with_timeout(ms(500)), 0), next(&mut calls).await);
    link.to_server().freeze();
    soon(handler.closed()).await;
}

#[apply(both_runtimes)]
async fn each_side_bounds_its_calls() {
    let (client, mut calls, _) = connected(Responder::new()).await;
    let client = client.max_in_flight(1);
    let (_first, (_, reply)) = (start(&client, 0), next(&mut calls).await);
    assert_fails(
        client.with_timeout(ms(30)).call(1).await,
        ErrorKind::TimedOut,
        false,
        "behind the other calls",
    );
    reply.send(0).unwrap();
    round_trip(&client, &mut calls).await;

    for responder in [Responder::new().max_in_flight(1), Responder::new().max_in_flight_bytes(1)] {
        let (client, mut calls, _) = connected(responder).await;
        let _started = [0, 1, 2].map(|request| start(&client, request));
        for _ in 0..3 {
            let (_, reply) = next(&mut calls).await;
            let (other, mut other_calls, _) = connected(responder).await;
            pending_after(calls.recv(), round_trip(&other, &mut other_calls)).await;
            reply.send(0).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_does_not_read_makes_neither_side_take_on_more() {
    let (near, _deaf) = duplex(1 << 10);
    let client = Client::<Vec<u8>, ()>::new(Framed::new(near).postcard());
    let errors = join_all((0..100).map(|_| client.call(vec![0; 50_000]))).await;
    let taken =
        errors.iter().filter(|result| result.as_ref().unwrap_err().may_have_been_delivered());
    assert_eq!(taken.count(), 3);

    let ((near, far), mut handled) = (duplex(1 << 20), 0);
    let mut deaf = Framed::new(near);
    for id in 0..5000 {
        deaf.send_bytes(request(id, &[0])).await.unwrap();
    }
    let serving = calls::serve(Framed::new(far).postcard(), pending(), |_: u8| {
        handled += 1;
        ready(vec![0_u8; 50_000])
    });
    assert!(tokio::time::timeout(ms(1000), serving).await.is_err());
    assert!((20..30).contains(&handled), "{handled}");
}

/// As docs/calls.md has it, with no timeout.
fn request(id: u64, body: &[u8]) -> Vec<u8> {
    [&[1][..], &id.to_le_bytes(), &[255; 4], body].concat()
}

#[tokio::test]
async fn the_format_is_the_documented_one_and_a_breach_ends_the_connection() {
    for (breach, cause) in [
        (request(7, b"1"), "out of order"),
        (vec![3; 9], "sent a reply"),
        (vec![9; 9], "no valid header"),
        (vec![], "no valid header"),
    ] {
        let (near, far) = duplex(1 << 10);
        let serving =
            tokio::spawn(calls::serve(Framed::new(far).json(), ready(()), |number: u32| {
                ready([number; 2])
            }));
        let mut raw = Framed::new(near);
        raw.send_bytes([200; 20]).await.unwrap();
        raw.send_bytes(request(7, b"21")).await.unwrap();
        for expected in [&b"\x05\0\0\0\0\0\0\0\0"[..], b"\x03\x07\0\0\0\0\0\0\0[21,21]"] {
            assert_eq!(soon(raw.recv_bytes()).await.unwrap().unwrap(), expected);
        }
        raw.send_bytes(breach).await.unwrap();
        assert_says(soon(serving).await.unwrap().unwrap_err(), &[cause]);
    }
}

#[tokio::test]
async fn a_bad_message_or_a_panic_fails_only_its_call() {
    use serde_json::{Value, json};

    let (near, far) = duplex(1 << 10);
    tokio::spawn(calls::serve(
        Framed::new(far).max_frame_len(200).json(),
        pending(),
        async |case: u32| match case {
            0 => panic!("a secret"),
            1 => json!("x".repeat(300)),
            2 => json!("no number"),
            _ => json!(case),
        },
    ));
    let client = Client::<Value, u32>::new(Framed::new(near).max_frame_len(200).json());
    assert_fails(
        client.call(json!("x".repeat(300))).await,
        ErrorKind::InvalidRequest,
        false,
        "the limit is 200",
    );
    assert_fails(
        client.call(json!("\x1b")).await,
        ErrorKind::InvalidRequest,
        false,
        "the server cannot read",
    );
    assert_fails(client.call(json!(0)).await, ErrorKind::HandlerFailed, true, "it panicked;");
    assert_fails(client.call(json!(1)).await, ErrorKind::HandlerFailed, true, "the limit is 200");
    assert_fails(client.call(json!(2)).await, ErrorKind::InvalidReply, true, "expected u32");
    assert_eq!(client.call(json!(3)).await.unwrap(), 3);
}

#[tokio::test]
async fn a_panic_in_the_clients_task_reaches_its_callers() {
    let (_acceptor, addr) = listen().await;
    let greet = async |_, _| -> io::Result<musterpoint::framing::Typed<DuplexStream, u32, u32>> {
        panic!("in the greeting")
    };
    let client = Client::reconnecting(Reconnecting::new(Connector::new(), addr, greet).unwrap());
    // It connects again for the second.
    for _ in 0..2 {
        assert_fails(
            client.call(0).await,
            ErrorKind::NotConnected,
            false,
            "panicked: in the greeting",
        );
    }
}

#[apply(both_runtimes)]
async fn a_single_connection_that_ends_says_which_calls_it_may_have_carried() {
    let (client, mut calls, serving) = connected(Responder::new()).await;
    let (call, _held) = (start(&client, 0), next(&mut calls).await);
    serving.abort();
    assert_fails(soon(call).await.unwrap(), ErrorKind::Lost, true, "connection was lost");
    eventually(async || client.call(1).await.is_err_and(|error| !error.may_have_been_delivered()))
        .await;
    assert_fails(client.call(1).await, ErrorKind::NotConnected, false, "has ended");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn with_no_server_nothing_is_delivered_and_the_connector_says_why() {
    let (port, greet) =
        (ReservedPort::new(), |stream, _| ready(Ok(Framed::new(stream).postcard())));
    let client: Client<u32, u32> = Client::reconnecting(
        Reconnecting::new(Connector::new().timeout(ms(300)), &port, greet).unwrap(),
    );
    assert_fails(
        client.call(0).await,
        ErrorKind::NotConnected,
        false,
        "nothing listens on that port",
    );
    // A call that gives up before the connector has the same explanation.
    let patient = client_of(&port);
    let hasty = patient.with_timeout(ms(200)).call(1).await;
    assert_fails(hasty, ErrorKind::TimedOut, false, "nothing listens on that port");
    let (_stop, mut calls, _) = server(port.listen());
    eventually(async || {
        let mut call = start(&patient, 2);
        tokio::select! {
            _ = &mut call => false,
            (request, _) = next(&mut calls) => request == 2 || panic!("call {request} was sent after all"),
        }
    })
    .await;
}

#[apply(both_runtimes)]
async fn a_closing_server_finishes_its_calls_while_new_ones_go_elsewhere() {
    let ((old, old_addr), (new, new_addr)) = (listen().await, listen().await);
    let ((stop, mut old_calls, report), (_stop, mut new_calls, _)) = (server(old), server(new));
    let client = client_of([old_addr, new_addr]);
    let (slow, (_, reply)) = (start(&client, 0), next(&mut old_calls).await);
    drop(stop);
    eventually(async || {
        let call = start(&client, 1);
        let (is_new, (_, reply)) = tokio::select! {
            held = next(&mut old_calls) => (false, held),
            held = next(&mut new_calls) => (true, held),
        };
        reply.send(2).unwrap();
        assert_eq!(soon(call).await.unwrap().unwrap(), 2);
        is_new
    })
    .await;
    reply.send(7).unwrap();
    assert_eq!(soon(slow).await.unwrap().unwrap(), 7);
    assert_eq!(soon(report).await.unwrap(), "shut down: 1 connection finished");
}

#[tokio::test]
async fn a_server_that_has_long_been_silent_gets_no_new_calls() {
    let ((frozen, addr), (other, other_addr)) = (listen().await, listen().await);
    let ((_stop, mut calls, _), client) = (server(other), client_of([addr, other_addr]));
    let (call, (mut stream, _)) = (start(&client, 0), frozen.accept().await.unwrap());
    stream.read_u8().await.unwrap();

    tokio::time::pause();
    let started = Instant::now();
    assert_fails(call.await.unwrap(), ErrorKind::TimedOut, true, "no reply");
    assert!(started.elapsed() > ms(50_000));
    tokio::time::resume();
    round_trip(&client, &mut calls).await;
}

#[tokio::test]
async fn so_does_one_that_has_stopped_reading() {
    let ((_frozen, addr), (other, other_addr)) = (listen().await, listen().await);
    tokio::spawn(Server::new(other).run(async |stream, _, closing| {
        calls::serve(Framed::new(stream).postcard(), closing, |text: String| ready(text.len()))
            .await
    }));
    let greet = |stream, _| ready(Ok(Framed::new(stream).postcard()));
    let client = Client::<String, usize>::reconnecting(
        Reconnecting::new(Connector::new(), [addr, other_addr], greet).unwrap(),
    );
    let hasty = client.with_timeout(ms(20));
    eventually(async || {
        let error = hasty.call("x".repeat(1 << 20)).await.unwrap_err();
        error.to_string().contains("behind the other calls")
    })
    .await;

    tokio::time::pause();
    tokio::time::advance(ms(10_000)).await;
    tokio::time::resume();
    assert_eq!(soon(client.call("four".into())).await.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_idle_client_is_asked_to_close_and_then_closed_but_a_slow_call_is_not_idle() {
    let ((near, far), started) = (duplex(1 << 10), Instant::now());
    let slow = async |(): ()| tokio::time::sleep(ms(5000)).await;
    let serving = tokio::spawn(Responder::new().idle_timeout(ms(1000)).serve(
        Framed::new(far).postcard(),
        pending(),
        slow,
    ));
    let mut raw = Framed::new(near);
    raw.send_bytes(request(1, b"")).await.unwrap();
    for (kind, seconds) in [(Some(3), 5), (Some(5), 6), (None, 7)] {
        let frame = raw.recv_bytes().await.unwrap();
        assert_eq!((frame.map(|frame| frame[0]), started.elapsed().as_secs()), (kind, seconds));
    }
    serving.await.unwrap().unwrap();
}

#[apply(both_runtimes)]
async fn under_random_cuts_no_request_runs_twice_and_every_error_is_truthful() {
    let ((acceptor, addr), runs) = (listen().await, Arc::<Mutex<HashMap<u32, u32>>>::default());
    tokio::spawn(Server::new(acceptor).with_state(Arc::clone(&runs)).run(
        async |stream, _, closing, runs| {
            let handler = |request: u32| {
                *runs.lock().unwrap().entry(request).or_default() += 1;
                tokio::task::yield_now().map(move |()| !request)
            };
            calls::serve(Framed::new(stream).postcard(), closing, handler).await
        },
    ));
    let (link, mut random) = (Proxy::start(addr), fastrand::Rng::with_seed(1));
    let greet = |stream, _| ready(Ok(Framed::new(stream).postcard()));
    let connector = Connector::new().retry(musterpoint::connector::Retry::fixed(ms(2)));
    let client =
        Client::<u32, u32>::reconnecting(Reconnecting::new(connector, &link, greet).unwrap());
    let calling = stream::iter(0..6000).map(|request| {
        if request % 100 == 0 {
            link.restore();
            if random.bool() { link.to_server() } else { link.to_client() }
                .close_after(random.usize(..1500));
        }
        let client = client.with_timeout(ms(if random.u8(..10) == 0 { 0 } else { 20_000 }));
        async move { (request, client.call(request).await) }
    });
    let results: Vec<_> = calling.buffer_unordered(16).collect().await;
    link.restore();
    eventually(async || client.call(u32::MAX).await.is_ok()).await;

    let (runs, mut seen) = (runs.lock().unwrap(), [0; 3]);
    for (request, result) in results {
        let (class, allowed) = match &result {
            Ok(_) => (0, 1..=1),
            Err(error) if error.may_have_been_delivered() => (1, 0..=1),
            Err(_) => (2, 0..=0),
        };
        assert!(result.as_ref().map_or(true, |reply| *reply == !request));
        assert!(allowed.contains(runs.get(&request).unwrap_or(&0)), "{request}: {result:?}");
        seen[class] += 1;
    }
    assert!(seen[0] > 2000 && seen[1] > 100, "{seen:?}");
}

#[tokio::test]
async fn as_a_tower_service_it_is_ready_only_with_a_free_slot() {
    use tower::{Service, ServiceExt};

    let (client, mut calls, _) = connected(Responder::new()).await;
    let mut service = client.max_in_flight(1).into_service();
    let first = tokio::spawn(service.ready().await.unwrap().call(1));
    let (_, reply) = pending_after(service.ready(), next(&mut calls)).await;
    reply.send(2).unwrap();
    assert_eq!(soon(first).await.unwrap().unwrap(), 2);
    soon(service.ready()).await.unwrap();
}
