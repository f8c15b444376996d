//! Certificates, keys and CAs that change on disk.

use std::fs;
use std::path::{Path, PathBuf};

use musterpoint::testing::Authority;
use musterpoint::transport::{TlsAcceptor, TlsConnector};
use musterpoint::{Security, store};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::support::*;

/// Writes a certificate for `name`, its key and its CA, and gives their paths.
fn issue(folder: &Path, ca: &Authority, name: &str) -> [PathBuf; 3] {
    fs::create_dir_all(folder).unwrap();
    let identity = ca.issue([name]);
    [("cert", identity.cert()), ("key", identity.key()), ("ca", ca.cert())].map(|(file, pem)| {
        fs::write(folder.join(file), pem).unwrap();
        folder.join(file)
    })
}

async fn can_meet(client: &TlsConnector, name: &str, server: &TlsAcceptor) -> bool {
    let (near, far) = pair().await;
    let (near, far) =
        soon(async { tokio::join!(client.connect(near, name), server.accept(far)) }).await;
    near.is_ok() && far.is_ok()
}

#[apply(both_runtimes)]
async fn both_sides_follow_a_new_ca_and_open_connections_stay() {
    let (folder, [old, new]) = (tempfile::tempdir().unwrap(), [(); 2].map(|()| Authority::new()));
    let [cert, key, ca] = issue(folder.path(), &old, "old.test");
    let (client, server) = (
        TlsConnector::mutual_from_files(&cert, &key, &ca).unwrap(),
        TlsAcceptor::mutual_from_files(&cert, &key, &ca).unwrap(),
    );
    let stale = TlsConnector::mutual_from_pem(
        fs::read(&cert).unwrap(),
        fs::read(&key).unwrap(),
        [old.cert(), new.cert()].concat(),
    )
    .unwrap();
    let (near, far) = pair().await;
    let (mut near, mut far) =
        tokio::try_join!(stale.connect(near, "old.test"), server.accept(far)).unwrap();

    issue(folder.path(), &new, "new.test");
    eventually(async || can_meet(&client, "new.test", &server).await).await;
    assert!(!can_meet(&stale, "new.test", &server).await, "the old CA is no longer trusted");
    near.write_u8(7).await.and(near.flush().await).unwrap();
    assert_eq!(soon(far.read_u8()).await.unwrap(), 7);
}

#[tokio::test]
async fn bad_files_are_reported_once_and_the_last_good_ones_stay() {
    let (folder, authority, (report, mut reports)) =
        (tempfile::tempdir().unwrap(), Authority::new(), mpsc::unbounded_channel());
    let [cert, key, ca] = issue(folder.path(), &authority, "a.test");
    let server = TlsAcceptor::from_files(&cert, &key)
        .unwrap()
        .on_bad_files(move |error| _ = report.send(error));
    let (client, expired) =
        (TlsConnector::from_files(ca).unwrap(), authority.issue_expired(["a.test"]));
    let other = authority.issue(["b.test"]);
    for (pem, cause) in [
        (Some(other.cert()), "does not match"),
        (Some(&other.cert()[..200]), "damaged"),
        (Some(""), "holds none"),
        (Some(expired.cert()), "expired"),
        (None, "No such file"),
    ] {
        pem.map_or_else(|| fs::remove_file(&cert), |pem| fs::write(&cert, pem)).unwrap();
        eventually(async || {
            assert!(can_meet(&client, "a.test", &server).await);
            !reports.is_empty()
        })
        .await;
        assert_says(reports.try_recv().unwrap(), &[cause, &folder.path().display().to_string()]);
    }
    tokio::time::sleep(ms(120)).await;
    assert!(can_meet(&client, "a.test", &server).await && reports.is_empty());
    issue(folder.path(), &authority, "c.test");
    eventually(async || can_meet(&client, "c.test", &server).await).await;
}

#[tokio::test]
#[cfg(unix)]
async fn the_first_connection_after_a_link_has_moved_uses_the_new_files() {
    let (folder, ca) = (tempfile::tempdir().unwrap(), Authority::new());
    let (current, client) =
        (folder.path().join("current"), TlsConnector::from_pem(ca.cert()).unwrap());
    // As Kubernetes renews a secret.
    let point_to = |name| {
        issue(&folder.path().join(name), &ca, name);
        std::os::unix::fs::symlink(name, folder.path().join("next")).unwrap();
        fs::rename(folder.path().join("next"), &current).unwrap();
    };
    point_to("a.test");
    let server = TlsAcceptor::from_files(current.join("cert"), current.join("key")).unwrap();
    point_to("b.test");
    // The documented age of what a handshake may use.
    tokio::time::sleep(ms(100)).await;
    assert!(can_meet(&client, "b.test", &server).await);
}

#[tokio::test]
async fn a_certificate_replaces_another_only_once_it_is_valid() {
    let (folder, (report, mut reports)) = (tempfile::tempdir().unwrap(), mpsc::unbounded_channel());
    let [cert, key, ca] = issue(folder.path(), &Authority::new(), "a.test");
    let server = TlsAcceptor::from_files(&cert, &key)
        .unwrap()
        .on_bad_files(move |error| _ = report.send(error));
    let (mut params, pair) = (
        rcgen::CertificateParams::new(["b.test".into()]).unwrap(),
        rcgen::KeyPair::generate().unwrap(),
    );
    params.not_before = (std::time::SystemTime::now() + ms(3000)).into();
    let early = params.self_signed(&pair).unwrap().pem();
    fs::write(cert, &early).and(fs::write(key, pair.serialize_pem())).unwrap();

    let client = TlsConnector::from_pem([fs::read_to_string(ca).unwrap(), early].concat()).unwrap();
    eventually(async || can_meet(&client, "a.test", &server).await && !reports.is_empty()).await;
    assert_says(reports.try_recv().unwrap(), &["not valid before"]);
    eventually(async || can_meet(&client, "b.test", &server).await).await;
}

#[tokio::test]
async fn a_store_follows_its_files_too() {
    let (folder, new) = (tempfile::tempdir().unwrap(), Authority::new());
    let [cert, key, ca] = issue(folder.path(), &Authority::new(), "node");
    let server = crate::raw::serve(
        store::Server::builder().security(Security::mutual_tls(&cert, &key, &ca).unwrap()),
    )
    .await;
    issue(folder.path(), &new, "node");
    let client = store::Client::builder()
        .security(Security::mutual_tls(cert, key, ca).unwrap())
        .timeout(ms(500));
    eventually(async || client.clone().connect(server.local_addr()).await.is_ok()).await;
}
