//! TLS for a user's own service, which checks host names.

use std::io;
use std::sync::Arc;

use musterpoint::connector::ErrorKind;
use musterpoint::testing::{Authority, Identity};
use musterpoint::transport::rustls::pki_types::pem::PemObject;
use musterpoint::transport::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use musterpoint::transport::{self, Stream, TlsAcceptor, TlsConnector, rustls};
use musterpoint::{Connector, Security, Server, store};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::raw::serve;
use crate::support::*;

fn acceptor(identity: &Identity) -> TlsAcceptor {
    TlsAcceptor::from_pem(identity.cert(), identity.key()).unwrap()
}

fn der(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

async fn shake_hands(
    client: &TlsConnector,
    host: &str,
    server: &TlsAcceptor,
) -> (io::Result<Stream>, io::Result<Stream>) {
    let (near, far) = pair().await;
    soon(async { tokio::join!(client.connect(near, host), server.accept(far)) }).await
}

#[tokio::test]
async fn the_certificate_must_have_the_hosts_name_or_address() {
    let ca = Authority::new();
    let identity = ca.issue(["db.test", "*.nodes.test", "127.0.0.1", "fe80::1"]);
    let (client, server) = (TlsConnector::from_pem(ca.cert()).unwrap(), acceptor(&identity));
    for host in ["db.test", "DB.test.", "one.nodes.test", "127.0.0.1", "fe80::1%2"] {
        let (near, far) = shake_hands(&client, host, &server).await;
        assert_eq!(near.unwrap().peer_certificates(), [der(identity.cert())]);
        assert_eq!(far.unwrap().peer_certificates(), []);
    }
    for (host, cause) in [
        ("other.test", "for another host"),
        ("127.0.0.2", "for another host"),
        ("db.test:1", "no port"),
    ] {
        let (near, far) = shake_hands(&client, host, &server).await;
        assert_says(near.unwrap_err(), &[cause, host]);
        assert!(far.is_err());
    }
}

#[tokio::test]
async fn a_foreign_server_is_refused() {
    let client = TlsConnector::from_pem(Authority::new().cert()).unwrap();
    let server = acceptor(&Authority::new().issue(["db.test"]));
    assert_says(shake_hands(&client, "db.test", &server).await.0.unwrap_err(), &["another CA"]);
}

#[tokio::test]
async fn a_stream_that_is_cut_is_an_error_and_one_that_is_shut_down_is_not() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let ca = Authority::new();
    let (client, server) =
        (TlsConnector::from_pem(ca.cert()).unwrap(), acceptor(&ca.issue(["db.test"])));
    for is_shut_down in [true, false] {
        let (near, far) = shake_hands(&client, "db.test", &server).await;
        let (mut near, mut far) = (near.unwrap(), far.unwrap());
        far.write_all(b"half").await.unwrap();
        if is_shut_down { far.shutdown().await } else { far.flush().await }.unwrap();
        drop(far);
        let read = soon(near.read_to_end(&mut Vec::new())).await.map_err(|error| error.kind());
        assert_eq!(read, if is_shut_down { Ok(4) } else { Err(std::io::ErrorKind::UnexpectedEof) });
    }
}

#[tokio::test]
async fn a_mutual_server_sees_who_has_called_and_admits_nobody_else() {
    let ca = Authority::new();
    let (own, alice) = (ca.issue(["db.test"]), ca.issue(["alice"]));
    let server = TlsAcceptor::mutual_from_pem(own.cert(), own.key(), ca.cert()).unwrap();
    let as_client = |id: &Identity| TlsConnector::mutual_from_pem(id.cert(), id.key(), ca.cert());

    let (_near, far) = shake_hands(&as_client(&alice).unwrap(), "db.test", &server).await;
    assert_eq!(far.unwrap().peer_certificates(), [der(alice.cert())]);
    for (client, cause) in [
        (TlsConnector::from_pem(ca.cert()), "showed no certificate"),
        (as_client(&Authority::new().issue(["mallory"])), "another CA"),
    ] {
        assert_says(
            shake_hands(&client.unwrap(), "db.test", &server).await.1.unwrap_err(),
            &[cause],
        );
    }
}

#[tokio::test]
async fn the_callers_own_configuration_is_used() {
    let ca = Authority::new();
    let (identity, mut roots) = (ca.issue(["db.test"]), rustls::RootCertStore::empty());
    roots.add(der(ca.cert())).unwrap();
    let key = PrivateKeyDer::from_pem_slice(identity.key().as_bytes()).unwrap();
    #[allow(deprecated, reason = "ring is the provider that this workspace builds")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let client = rustls::ClientConfig::builder_with_provider(provider.clone());
    let client = client.with_safe_default_protocol_versions().unwrap();
    let mut client = client.with_root_certificates(roots).with_no_client_auth();
    let server = rustls::ServerConfig::builder_with_provider(provider);
    let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut server = server.with_single_cert(vec![der(identity.cert())], key).unwrap();
    (client.alpn_protocols, server.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);

    let (near, far) = shake_hands(&client.into(), "db.test", &Arc::new(server).into()).await;
    for stream in [near, far] {
        assert_eq!(stream.unwrap().alpn_protocol(), Some(&b"h2"[..]));
    }
}

#[apply(both_runtimes)]
async fn each_entry_of_a_list_is_checked_against_its_own_name() {
    let (ca, (listener, addr)) = (Authority::new(), listen().await);
    let (client, server) =
        (TlsConnector::from_pem(ca.cert()).unwrap(), acceptor(&ca.issue(["b.test"])));
    tokio::spawn(Server::new(listener).serve_with(
        move |stream, _| server.accept(stream),
        async |mut stream: Stream, _| stream.write_u8(42).await.and(stream.shutdown().await),
    ));
    let connector = Connector::new().resolver(resolving_to(&[addr]));
    let connect =
        |list| connector.connect_with_endpoint(list, |tcp, to| client.connect(tcp, &to.host()));
    assert_eq!(connect("a.test:1,b.test:1").await.unwrap().read_u8().await.unwrap(), 42);
    assert_eq!(connect("a.test:1,c.test:1").await.unwrap_err().kind(), ErrorKind::Failed);
}

#[tokio::test]
async fn the_store_takes_pem_from_memory_and_still_ignores_names() {
    let ca = Authority::new();
    let identity = ca.issue(["elsewhere.test"]);
    let security = Security::mutual_from_pem(identity.cert(), identity.key(), ca.cert()).unwrap();
    let server = serve(store::Server::builder().security(security.clone())).await;
    let client = store::Client::builder().security(security).connect(server.local_addr()).await;
    assert_eq!(client.unwrap().add("n", 2).await.unwrap(), 2);
}

#[test]
fn unusable_pem_text_is_named_and_never_quoted() {
    let (one, other) = (Authority::new().issue(["a"]), Authority::new().issue(["b"]));
    for (error, cause) in [
        (TlsConnector::from_pem("ca.pem").unwrap_err(), "TLS CA: it holds none in PEM form"),
        (
            TlsAcceptor::from_pem(one.key(), one.cert()).unwrap_err(),
            "TLS certificate: it holds none",
        ),
        (TlsAcceptor::from_pem(one.cert(), other.key()).unwrap_err(), "TLS key: it does not match"),
    ] {
        assert_eq!(error.kind(), transport::ErrorKind::InvalidFile);
        assert_says(error, &["cannot use the text given as the ", cause]);
    }
    let secret = one.key().lines().nth(1).unwrap();
    assert!(!format!("{:?}", acceptor(&one)).contains(secret));
}
