use std::path::PathBuf;

use futures::future::try_join_all;
use musterpoint::rendezvous::Group;
use musterpoint::store::{Client, Server};
use musterpoint::{Security, handshake};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::command::{run, start};
use crate::process::{Process, command, path_of};
use crate::raw::serve;
use crate::support::*;

/// Two CAs, with a certificate from each and an expired one from the first.
struct Pki(tempfile::TempDir);

impl Pki {
    fn new() -> Self {
        let pki = Self(tempfile::tempdir().unwrap());
        for (ca, leaves) in [("ca", &["good", "expired"][..]), ("other-ca", &["foreign"])] {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, ca);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            let issuer =
                CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
            std::fs::write(pki.path(ca), issuer.pem()).unwrap();
            for &leaf in leaves {
                let mut params = CertificateParams::new(["elsewhere.test".into()]).unwrap();
                if leaf == "expired" {
                    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
                }
                let key = KeyPair::generate().unwrap();
                let pem = params.signed_by(&key, &issuer).unwrap().pem() + &key.serialize_pem();
                std::fs::write(pki.path(leaf), pem).unwrap();
            }
        }
        pki
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn security(&self, leaf: &str) -> Security {
        Security::mutual_tls(self.path(leaf), self.path(leaf), self.path("ca")).unwrap()
    }

    fn variables(&self) -> [(String, PathBuf); 3] {
        [("CERT", "good"), ("KEY", "good"), ("CA", "ca")]
            .map(|(name, file)| (format!("TORCH_TCPSTORE_TLS_{name}"), self.path(file)))
    }

    fn flags(&self) -> String {
        let [good, ca] = ["good", "ca"].map(|name| self.path(name).display().to_string());
        format!("--tls-cert {good} --tls-key {good} --tls-ca {ca}")
    }
}

#[tokio::test]
async fn the_store_works_over_tls_from_flags_or_variables() {
    let pki = Pki::new();
    let mut server = start(&format!("serve --listen 127.0.0.1:0 {}", pki.flags()));
    let addr = server.listening().await.to_string();
    Process::spawn(command("peer", &["tour", &addr]).envs(pki.variables()))
        .finish()
        .await
        .success();
    assert_eq!(
        run(&format!("kv get tour/late --store {addr} {}", pki.flags())).await.success(),
        "here"
    );
    assert_says(run(&format!("status --store {addr}")).await.failure(1), &["requires TLS"]);
}

#[tokio::test]
async fn each_refusal_names_its_cause_on_both_sides() {
    let pki = Pki::new();
    let security = |name| if name == "plain" { Security::none() } else { pki.security(name) };
    for (server, client, client_hears, server_logs) in [
        ("good", "foreign", "trusts another CA", "from another CA"),
        ("foreign", "good", "from another CA", "trusts another CA"),
        ("good", "expired", "our certificate has expired", "peer's certificate has expired"),
        ("expired", "good", "peer's certificate has expired", "our certificate has expired"),
        ("good", "plain", "requires TLS", "sent plain text"),
        ("plain", "good", "uses plain text", "the client uses TLS"),
    ] {
        let (log, server) =
            (Log::capture(), serve(Server::builder().security(security(server))).await);
        let builder = Client::builder().security(security(client));
        assert_says(soon(builder.connect(server.local_addr())).await.unwrap_err(), &[client_hears]);
        eventually(async || !log.text().is_empty()).await;
        assert_says(log.text(), &[server_logs]);
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn links_between_members_use_tls_too() {
    let (pki, log) = (Pki::new(), Log::capture());
    let server = serve(Server::builder().security(pki.security("good"))).await;
    let port = std::net::TcpListener::bind("127.0.0.81:0").unwrap().local_addr().unwrap();
    let builder = Group::builder("job", 2).security(pki.security("good"));
    let members = [builder.clone().rank(0).listen_on(port.into()), builder].map(async |builder| {
        let mut group = builder.join(server.local_addr()).await?;
        group.peers().await.map(|peers| (group, peers))
    });
    let members = try_join_all(members).await.unwrap();

    handshake::connect(port, "").await.unwrap_err();
    eventually(async || log.text().contains("sent plain text")).await;
    let (mut dialed, (_, mut accepted)) =
        tokio::try_join!(members[1].1.connect(0), members[0].1.accept()).unwrap();
    let large = vec![7; 8 << 20];
    let ((), received) =
        tokio::try_join!(dialed.send_bytes(&large), accepted.recv_bytes()).unwrap();
    drop(dialed);
    assert!(received.unwrap() == large && accepted.recv_bytes().await.unwrap().is_none());
}

#[tokio::test]
#[cfg(unix)]
async fn run_passes_its_certificates_on() {
    let (pki, peer) = (Pki::new(), path_of("peer"));
    let mut launcher = command("musterpoint", &["run", "-n", "3"]);
    launcher.args(pki.flags().split(' ')).args([
        "--",
        "sh",
        "-c",
        "$0 member $MUSTERPOINT_STORE gather mesh leave",
    ]);
    assert_eq!(
        Process::spawn(launcher.arg(peer)).finish().await.success().matches("Mesh").count(),
        3
    );
}

#[tokio::test]
async fn a_setting_that_cannot_be_honoured_never_means_plain_text() {
    let pki = Pki::new();
    for (name, value, advice) in [
        ("PSK", "a secret", "PSK is not supported"),
        ("PSK_FILE", "/key", "PSK_FILE is not supported"),
        ("REQUIRE", "1", "no certificate is set"),
        ("REQUIRE", "true", "0 or 1"),
        ("CERT", "/cert", "TLS_KEY and TORCH_TCPSTORE_TLS_CA"),
    ] {
        for line in [
            &["serve", "--listen", "127.0.0.1:0"][..],
            &["kv", "list"],
            &["join", "j", "--size", "1"],
        ] {
            let mut command = command("musterpoint", line);
            command.env(format!("TORCH_TCPSTORE_TLS_{name}"), value);
            let error = Process::spawn(&mut command).finish().await.failure(2);
            assert!(error.contains(advice) && !error.contains("a secret"), "{error}");
        }
    }
    assert_says(run("serve --tls-ca ca").await.failure(2), &["--tls-cert"]);
    for ([cert, key, ca], cause) in [
        (["absent", "good", "ca"], "as the TLS certificate"),
        (["good", "ca", "ca"], "holds none"),
        (["good", "foreign", "ca"], "does not match"),
    ] {
        assert_says(
            Security::mutual_tls(pki.path(cert), pki.path(key), pki.path(ca)).unwrap_err(),
            &[cause],
        );
    }
}

#[tokio::test]
async fn pem_files_may_come_from_an_editor_or_from_yaml() {
    let pki = Pki::new();
    let pem = std::fs::read_to_string(pki.path("good")).unwrap();
    std::fs::write(pki.path("good"), format!("\u{feff}  {}", pem.replace('\n', " \r\n  ")))
        .unwrap();
    let server = serve(Server::builder().security(pki.security("good"))).await;
    Client::builder().security(pki.security("good")).connect(server.local_addr()).await.unwrap();
}

#[tokio::test]
async fn only_an_open_door_is_warned_about() {
    let pki = Pki::new();
    for (endpoint, builder, is_open) in [
        ("*:0", Server::builder(), true),
        ("localhost:0", Server::builder(), false),
        ("*:0", Server::builder().allow(["127.0.0.1".parse().unwrap()]), false),
        ("*:0", Server::builder().security(pki.security("good")), false),
    ] {
        let log = Log::capture();
        builder.listen(musterpoint::Acceptor::bind(endpoint).await.unwrap()).shutdown().await;
        assert_eq!(log.text().contains("neither TLS nor an allow-list"), is_open);
    }
}
