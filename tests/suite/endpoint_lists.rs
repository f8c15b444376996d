//! Lists of endpoints: how they are read, raced and redirected.

use std::io;
use std::net::SocketAddr;

use musterpoint::acceptor::ErrorKind as BindErrorKind;
use musterpoint::connector::{ErrorKind, Redirect, Retry, Step, ToEndpoint};
use musterpoint::rendezvous::Group;
use musterpoint::socket::EndpointErrorKind::*;
use musterpoint::{Acceptor, Connector, Endpoint, EndpointList, Server, connect, handshake, store};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::command::run;
use crate::raw::serve;
use crate::support::*;

#[test]
fn a_list_is_read_however_it_was_typed_or_pasted() {
    for written in [
        "a:1,[::1]:2",
        " a:1 , [::1]:2 ,\n",
        "a:1;[::1]:2",
        "a:1 [::1]:2",
        "a:1\t[::1]:2",
        "\u{feff}a:1\r\n\r\n[::1]:2\r\n",
        "A:1，[::1]:2",
        "\"a:1,[::1]:2\"",
        "\"a:1\",\"[::1]:2\"",
        "'a:1' '[::1]:2'",
        "“a:1”, “[::1]:2”",
        "[a:1, [::1]:2]",
        "'[\"a:1\", \"[::1]:2\"]'",
        "[\n  \"a:1\",\n  \"[::1]:2\",\n]",
        "('a:1', '[::1]:2')",
        "[('a', 1), ('::1', 2)]",
        "(('a', 1), ('::1', 2))",
        "('a', 1), ('::1', 2)",
        "tcp://a:1,tcp://[::1]:2/",
        "a : 1, [::1] : 2",
        "a:1,[::1]:2,a:1",
    ] {
        let list: EndpointList = written.parse().unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(list.to_string(), "a:1,[::1]:2", "{written:?}");
    }
    for one in ["('host', 80)", "host:80,", "[\"host:80\"]", "('host:80',)", "[('host', 80)]"] {
        assert_eq!(one.parse::<EndpointList>().unwrap().to_string(), "host:80", "{one:?}");
    }
    assert_eq!("[::1]:1,[::2]:2".parse::<EndpointList>().unwrap().len(), 2);
}

#[test]
fn slices_arrays_and_vectors_are_lists() {
    let addr = SocketAddr::from(([127, 0, 0, 1], 1));
    assert_eq!(["a:1", "b:2,c:3"].to_endpoint_list().unwrap().to_string(), "a:1,b:2,c:3");
    assert_eq!(*vec![addr, addr].to_endpoint_list().unwrap(), [Endpoint::from(addr)]);
    let two = [("a", 1), ("b", 2)][..].to_endpoint_list().unwrap();
    assert_eq!(Endpoint::try_from(two).unwrap_err().kind(), UnexpectedList);
    assert_eq!(Vec::<String>::new().to_endpoint_list().unwrap_err().kind(), MissingHost);
}

#[tokio::test]
async fn a_bad_entry_is_quoted_and_nothing_is_dialed() {
    let many = Vec::from_iter((1..=100_000).map(|n| format!("host-{n}:1"))).join(",");
    for (written, kind, quoted) in [
        ("a:1,b,c:3", MissingPort, "\"b\""),
        ("a:1, b:70000", InvalidPort, "\"b:70000\""),
        ("[::1]:1,[::2]", MissingPort, "\"[::2]\""),
        ("a:1,::1:2", MissingBrackets, "\"::1:2\""),
        ("a:1,b\x1b:2", InvalidHost, "\"b\\u{1b}:2\""),
        ("a:1,/run/x.sock", UnsupportedScheme, "\"/run/x.sock\""),
        ("('host', 70000)", InvalidPort, "\"('host', 70000)\""),
        (" , ", MissingPort, "\" , \""),
        (&many, TooMany, "\"host-65:1\""),
    ] {
        assert_eq!(written.parse::<EndpointList>().unwrap_err().kind(), kind, "{quoted}");
        let error = connect(written).await.unwrap_err();
        assert_eq!((error.kind(), error.attempts()), (ErrorKind::InvalidEndpoint, 0));
        assert_says(error, &[quoted]);
    }
    let error = connect("127.0.0.1:1,127.0.0.1:0").await.unwrap_err();
    assert_says(error, &["\"127.0.0.1:0\": port 0", "for listening"]);
}

#[tokio::test]
async fn a_list_cannot_be_listened_on() {
    let error = Acceptor::bind("127.0.0.1:0,127.0.0.2:0").await.unwrap_err();
    assert_eq!(error.kind(), BindErrorKind::InvalidEndpoint);
    assert_says(error, &["this is a list"]);
}

#[apply(both_runtimes)]
async fn the_entry_that_answers_wins() {
    let (closed, frozen, alive) = (ReservedPort::new(), SilentPeer::frozen(), says("alive").await);
    let connector = Connector::new().stagger(ms(10)).retry(Retry::never());
    let greet = async |mut stream: TcpStream, endpoint| Ok((stream.read_u8().await?, endpoint));
    let won = soon(connector.connect_with_endpoint([closed.addr(), frozen.addr(), alive], greet));
    assert_eq!(won.await.unwrap(), (b'a', alive.into()));
}

#[tokio::test]
async fn the_error_gives_the_result_of_each_entry() {
    let (closed, frozen) = (ReservedPort::new(), SilentPeer::frozen());
    let (closed_addr, frozen_addr) = (closed.addr(), frozen.addr());
    let resolver = move |name: String| async move {
        (name == "b.test").then(|| vec![frozen_addr]).ok_or(io::Error::other("no such name"))
    };
    let connector = Connector::new().resolver(resolver).timeout(ms(400));
    let list = format!("a.test:1,b.test:2,{closed_addr}");
    let error = connector.connect_with(&list, follow).await.unwrap_err();

    let results = error.outcomes().iter().map(|o| (o.endpoint().port(), o.step()));
    let expected = [(1, Step::Lookup), (2, Step::Greeting), (closed_addr.port(), Step::Connect)];
    assert_eq!((error.kind(), Vec::from_iter(results)), (ErrorKind::TimedOut, expected.into()));
    assert_says(
        error,
        &[
            &format!("connecting to {list} after"),
            "\n  a.test:1: name look-up: no such name",
            &format!("\n  b.test:2: {frozen_addr}: connected, but"),
            &format!("\n  {closed_addr}: Connection refused"),
        ],
    );
}

/// A server that sends `text` to each client and closes.
async fn says(text: impl ToString) -> SocketAddr {
    let ((acceptor, addr), text) = (listen().await, text.to_string());
    tokio::spawn(Server::new(acceptor).serve(move |mut stream, _| {
        let text = text.clone();
        async move { stream.write_all(text.as_bytes()).await }
    }));
    addr
}

async fn follow(mut stream: TcpStream) -> io::Result<SocketAddr> {
    let (peer, mut leader) = (stream.peer_addr()?, String::new());
    stream.read_to_string(&mut leader).await?;
    match &*leader {
        "me" => Ok(peer),
        "nobody" => Err(Redirect::next().into()),
        other => Err(Redirect::to(other.parse()?).into()),
    }
}

#[apply(both_runtimes)]
async fn a_greeting_leads_to_the_leader() {
    let leader = says("me").await;
    let (undecided, follower) = (says("nobody").await, says(says(leader).await).await);
    // No timer could bring the next entry's turn.
    let connector =
        Connector::new().retry(Retry::never()).timeout(ms(600_000)).stagger(ms(600_000));
    assert_eq!(soon(connector.connect_with([undecided, follower], follow)).await.unwrap(), leader);
}

#[tokio::test]
async fn a_redirect_that_leads_nowhere_is_in_the_error() {
    let dead = ReservedPort::new();
    let follower = says(dead.addr()).await;
    let connector = Connector::new().retry(Retry::never());
    let error = connector.connect_with(follower, follow).await.unwrap_err();
    let (told, refused) =
        (format!("told to try {}", dead.addr()), format!("\n  {}: ", dead.addr()));
    assert_says(error, &[&told, &refused, "likely cause: nothing listens"]);

    let error = connector.connect_with(says("nobody").await, follow).await.unwrap_err();
    assert_says(error, &["told to try another server", "no leader"]);
}

#[tokio::test]
async fn every_layer_takes_a_list() {
    let (closed, server) = (ReservedPort::new(), serve(store::Server::builder()).await);
    let list = format!("{}, {}", closed.addr(), server.local_addr());
    let client = store::Client::connect(&list).await.unwrap();
    client.set("key", "value").await.unwrap();
    Group::builder("job", 1).join(&list).await.unwrap().leave().await.unwrap();

    let flag = list.replace(' ', "");
    assert_eq!(run(&format!("kv get key --store {flag}")).await.success(), "value");
    assert_says(run(&format!("status --store {flag}")).await.success(), &["1 key"]);
    let connected = format!("connected to {}\n", server.local_addr());
    assert_eq!(run(&format!("probe {flag}")).await.success(), connected);
    assert_says(run(&format!("probe {flag},oops")).await.failure(2), &["\"oops\"", "port"]);

    let reached = format!("the store at {}:", server.local_addr());
    server.shutdown().await;
    assert_says(soon(client.closed()).await, &[&reached]);

    let mut listener = handshake::Listener::bind("127.0.0.1:0").await.unwrap();
    let calling = tokio::spawn(handshake::connect([closed.addr(), listener.local_addr()], ""));
    listener.next_request().await.unwrap().accept("welcome").await.unwrap();
    assert_eq!(calling.await.unwrap().unwrap().1, "welcome");
}
