//! What our errors look like when `main` returns them, or anyhow prints them.

use std::error::Error;
use std::io::{self, ErrorKind::*};

use musterpoint::connector::Retry;
use musterpoint::rendezvous::Group;
use musterpoint::testing::Proxy;
use musterpoint::{Acceptor, Connector, Endpoint, Framed, Security, Server, handshake, store};

use crate::raw::serve;
use crate::support::*;

/// `cause` is printed once, and an I/O error's kind can still be found among the sources.
#[track_caller]
fn check(error: impl Error + Send + Sync + 'static, cause: &str, kind: Option<io::ErrorKind>) {
    let message = error.to_string();
    assert_eq!(format!("{error:?}"), message);
    assert_says(&message, &[cause]);

    let error = anyhow::Error::from(error);
    assert_eq!(format!("{error:#}").matches(cause).count(), 1, "{error:#}");
    assert_eq!(error.chain().find_map(|e| e.downcast_ref().map(io::Error::kind)), kind, "{error}");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn each_cause_is_printed_once_and_debug_is_the_message() {
    let (closed, once) = (ReservedPort::new(), Connector::new().retry(Retry::never()));
    let refused = Some(ConnectionRefused);
    check(once.connect(&closed).await.unwrap_err(), "refused", refused);
    check(handshake::connect_using(&once, &closed, "").await.unwrap_err(), "refused", refused);
    let client = store::Client::builder().connector(once.clone());
    check(client.connect(&closed).await.unwrap_err(), "refused", refused);
    let member = Group::builder("job", 1).connector(once);
    check(member.clone().join(&closed).await.unwrap_err(), "refused", refused);

    let (acceptor, taken) = listen().await;
    check(Acceptor::bind(taken).await.unwrap_err(), "already in use", Some(AddrInUse));
    check(member.clone().host(taken).await.unwrap_err(), "already in use", Some(AddrInUse));
    let nameless = Acceptor::builder().resolver(async |_| Err(io::Error::new(NotFound, "no name")));
    check(nameless.bind("a.test:0").await.unwrap_err(), "no name", Some(NotFound));

    let (report, mut failures) = tokio::sync::mpsc::unbounded_channel();
    let server = Server::new(acceptor).on_failure(move |failure| _ = report.send(failure));
    tokio::spawn(server.serve(async |_, _| Err(io::Error::other("oops"))));
    musterpoint::connect(taken).await.unwrap();
    check(failures.recv().await.unwrap(), "oops", Some(Other));

    let server = serve(store::Server::builder()).await;
    let proxy = Proxy::start(server.local_addr());
    let mut framed = Framed::new(musterpoint::connect(&proxy).await.unwrap());
    let (client, mut group) =
        (client.connect(&proxy).await.unwrap(), member.join(&proxy).await.unwrap());
    proxy.cut().await;
    check(framed.recv_bytes().await.unwrap_err(), "reset by peer", Some(ConnectionReset));
    check(client.closed().await, "reset by peer", Some(ConnectionReset));
    check(group.failed().await, "reset by peer", Some(ConnectionReset));

    check(Group::builder("job", 0).join(&closed).await.unwrap_err(), "size is 0", None);
    check(Security::mutual_tls("/absent", "", "").unwrap_err(), "No such file", Some(NotFound));
    check("host".parse::<Endpoint>().unwrap_err(), "port is missing", None);
    check("x".parse::<musterpoint::acceptor::Cidr>().unwrap_err(), "invalid address", None);
}

#[tokio::test]
async fn main_shows_the_message_when_it_returns_an_io_error() {
    let closed = ReservedPort::new();
    let error = Connector::new().retry(Retry::never()).connect(&closed).await.unwrap_err();
    let message = error.to_string();
    assert_says(format!("{:?}", io::Error::from(error)), &[&message]);
}

#[tokio::test]
async fn a_store_that_is_not_reached_by_the_deadline_is_a_timeout() {
    use musterpoint::rendezvous::ErrorKind;

    let (closed, member) = (ReservedPort::new(), Group::builder("job", 1).timeout(ms(50)));
    let error = member.clone().join(&closed).await.unwrap_err();
    assert_eq!((error.kind(), error.attendance()), (ErrorKind::TimedOut, None));
    assert_eq!(io::Error::from(error).kind(), TimedOut);

    let once = member.timeout(ms(20_000)).connector(Connector::new().retry(Retry::never()));
    assert_eq!(once.join(&closed).await.unwrap_err().kind(), ErrorKind::Store);
}
