use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::try_join_all;
use musterpoint::rendezvous::Group;
use musterpoint::store::{Client, Server};
use musterpoint::{Security, handshake, transport};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::AsyncWriteExt;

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
            let key = KeyPair::generate().unwrap();
            pki.write(&format!("{ca}.key"), key.serialize_pem());
            let issuer = CertifiedIssuer::self_signed(ca_params(ca), key).unwrap();
            pki.write(ca, issuer.pem());
            for &leaf in leaves {
                let mut params = CertificateParams::new(["elsewhere.test".into()]).unwrap();
                if leaf == "expired" {
                    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
                }
                let key = KeyPair::generate().unwrap();
                let pem = params.signed_by(&key, &issuer).unwrap().pem() + &key.serialize_pem();
                pki.write(leaf, pem);
            }
        }
        pki
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Writes `name`, a copy of the first CA that is valid between these seconds since 1970.
    fn reissue_ca(&self, name: &str, not_before: u64, not_after: u64) {
        let at = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
        let mut params = ca_params("ca");
        (params.not_before, params.not_after) = (at(not_before), at(not_after));
        let key = KeyPair::from_pem(&self.read("ca.key")).unwrap();
        self.write(name, params.self_signed(&key).unwrap().pem());
    }

    fn load(&self, leaf: &str, ca: &str) -> Result<Security, transport::Error> {
        Security::mutual_tls(self.path(leaf), self.path(leaf), self.path(ca))
    }

    fn security(&self, leaf: &str) -> Security {
        self.load(leaf, "ca").unwrap()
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

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

/// Runs one handshake. Gives the error of the side that refused, with that side's name.
async fn shake_hands(client: &Security, server: &Security) -> Result<(), String> {
    let (near, far) = pair().await;
    let connecting = async { client.connect(near).await?.shutdown().await };
    let (connected, accepted) = soon(async { tokio::join!(connecting, server.accept(far)) }).await;
    match (connected, accepted) {
        (Err(error), _) if error.kind() == io::ErrorKind::InvalidData => {
            Err(format!("client: {error}"))
        }
        (_, accepted) => accepted.map(drop).map_err(|error| format!("server: {error}")),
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
    let port = free_address(81);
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
    dialed.shutdown().await.unwrap();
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
#[cfg(target_os = "linux")]
async fn stacks_needs_the_jobs_certificates() {
    let pki = Pki::new();
    let coordinator = serve(Server::builder().security(pki.security("good"))).await;
    let store = format!("--store {}", coordinator.local_addr());
    let options = format!("-n 1 --nodes 1 {store} {}", pki.flags());
    let mut launcher = crate::launching::launch(&options, "echo started; exec sleep 99");
    launcher.line().await;
    let asking = format!("stacks {store} {}", pki.flags());
    eventually(async || run(&asking).await.stdout.starts_with("rank 0 on ")).await;
    assert_says(run(&format!("stacks {store}")).await.failure(1), &["requires TLS"]);
}

#[tokio::test]
async fn a_setting_that_cannot_be_honoured_never_means_plain_text() {
    let pki = Pki::new();
    for (name, value, advice) in [
        ("PSK", "a secret", "PSK is not supported"),
        ("PSK_FILE", "/key", "PSK_FILE is not supported"),
        ("REQUIRE", "1", "no certificate is set"),
        ("REQUIRE", "true", "0 or 1"),
        ("REQUIRE", " 0", "is \" 0\", and must be 0 or 1"),
        ("CA", " ", "TLS_CERT and TORCH_TCPSTORE_TLS_KEY"),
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
async fn a_ca_is_trusted_only_between_its_dates() {
    let pki = Pki::new();
    pki.reissue_ca("old", 0, 1_000_000_000);
    pki.reissue_ca("future", 4_000_000_000, 5_000_000_000);
    let error = pki.load("good", "old").unwrap_err();
    assert_eq!(error.kind(), transport::ErrorKind::InvalidFile);
    assert_says(error, &["\"CN=ca\" expired on 2001-09-09T01:46:40Z"]);

    let (good, foreign) = (pki.security("good"), pki.load("foreign", "other-ca").unwrap());
    for (outdated, date) in [("old", "expired on 2001-09-09"), ("future", "before 2096-10-02")] {
        pki.write("bundle", pki.read(outdated) + &pki.read("other-ca"));
        let strict = pki.load("good", "bundle").unwrap();
        assert_says(shake_hands(&strict, &good).await.unwrap_err(), &["client: ", date]);
        assert_says(shake_hands(&good, &strict).await.unwrap_err(), &["server: ", date]);

        let other = pki.load("foreign", "bundle").unwrap();
        shake_hands(&other, &foreign).await.unwrap();
        shake_hands(&foreign, &other).await.unwrap();

        pki.write("renewed", pki.read(outdated) + &pki.read("ca"));
        let renewed = pki.load("good", "renewed").unwrap();
        shake_hands(&renewed, &renewed).await.unwrap();
    }
}

#[tokio::test]
async fn a_service_does_not_trust_an_expired_ca_of_its_bundle() {
    let pki = Pki::new();
    pki.reissue_ca("old", 0, 1_000_000_000);
    let server = transport::TlsAcceptor::from_pem(pki.read("good"), pki.read("good")).unwrap();
    for (ca, is_trusted) in [("ca", true), ("old", false)] {
        let client = transport::TlsConnector::from_pem(pki.read(ca) + &pki.read("other-ca"));
        let (near, far) = pair().await;
        let connecting = client.unwrap().connect(near, "elsewhere.test");
        assert_eq!(tokio::join!(connecting, server.accept(far)).0.is_ok(), is_trusted);
    }
}

#[tokio::test]
async fn an_expired_certificate_is_refused_at_the_start_or_else_by_the_peer() {
    let pki = Pki::new();
    let (expired, ca) = (pki.read("expired"), pki.read("ca"));
    for error in [
        pki.load("expired", "ca").unwrap_err(),
        transport::TlsAcceptor::from_pem(&expired, &expired).unwrap_err(),
        transport::TlsConnector::mutual_from_pem(&expired, &expired, &ca).unwrap_err(),
    ] {
        assert_says(error, &["certificate: it expired on 2001-01-01"]);
    }

    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    let end = SystemTime::now() + ms(2_000);
    params.not_after = end.into();
    let issuer =
        rcgen::Issuer::new(ca_params("ca"), KeyPair::from_pem(&pki.read("ca.key")).unwrap());
    pki.write("brief", params.signed_by(&key, &issuer).unwrap().pem() + &key.serialize_pem());
    let (brief, good) = (pki.security("brief"), pki.security("good"));
    eventually(async || SystemTime::now() > end + ms(1_000)).await;
    assert_says(shake_hands(&good, &brief).await.unwrap_err(), &["certificate has expired"]);
    assert_says(shake_hands(&brief, &good).await.unwrap_err(), &["certificate has expired"]);
}

#[tokio::test]
async fn a_ca_that_expires_while_the_process_runs_is_refused_from_then_on() {
    let pki = Pki::new();
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let last_second = now() + 1;
    pki.reissue_ca("brief", 0, last_second);
    let (brief, good) = (pki.load("good", "brief").unwrap(), pki.security("good"));
    assert!(shake_hands(&brief, &brief).await.is_ok() || now() > last_second);

    eventually(async || now() > last_second).await;
    assert_says(shake_hands(&brief, &good).await.unwrap_err(), &["client: ", "expired on 20"]);
    assert_says(shake_hands(&good, &brief).await.unwrap_err(), &["server: ", "expired on 20"]);
}

#[tokio::test]
async fn pem_files_may_be_joined_and_may_come_from_an_editor_or_from_yaml() {
    let pki = Pki::new();
    let styles: [fn(String) -> String; 5] = [
        |pem| format!("\u{feff}{pem}"),
        |pem| pem.trim_end().to_owned(),
        |pem| format!("\u{feff}  {}", pem.replace('\n', " \r\n  ")),
        |pem| pem.replace('\n', "\r"),
        |pem| format!("# Zoë's\nsubject=CN = ca\n\n{pem}\n\n"),
    ];
    for style in styles {
        pki.write("bundle", style(pki.read("other-ca")) + &style(pki.read("ca")));
        pki.write("styled", style(pki.read("good")));
        let [first, second] = ["foreign", "styled"].map(|leaf| pki.load(leaf, "bundle").unwrap());
        shake_hands(&first, &second).await.unwrap();
    }
}

#[test]
fn a_damaged_pem_block_is_reported_with_its_line_and_never_quoted() {
    let pki = Pki::new();
    let (ca, key) = (pki.read("ca"), pki.read("ca.key"));
    let (line, secret) = (format!("line {}", ca.lines().count() + 1), key.lines().nth(1).unwrap());
    for (damaged, cause) in [
        (key[..100].to_owned(), "no END line"),
        (key[..100].to_owned() + &ca, "no END line"),
        (ca[..100].to_owned() + &ca, "cut short"),
        (key.replace(secret, &format!("{secret}!")), "not base64"),
        (ca.replace('\n', "\n\n"), "empty line"),
        (ca.replace('\n', "\r\n\r\n"), "empty line"),
    ] {
        pki.write("bundle", ca.clone() + &damaged);
        let error = pki.load("good", "bundle").unwrap_err();
        assert_says(&error, &[&line, cause]);
        assert!(!format!("{error:?}").contains(secret));
    }
}

#[test]
fn no_certificate_of_a_bundle_is_silently_left_out() {
    let pki = Pki::new();
    let ca = pki.read("ca");
    for (second, cause) in [
        (ca[1..].into(), "no intact BEGIN line"),
        (ca.replace("CERTIFICATE", "TRUSTED CERTIFICATE").into(), "TRUSTED CERTIFICATE block"),
        (Vec::from_iter(ca.encode_utf16().flat_map(u16::to_le_bytes)), "UTF-16"),
    ] {
        pki.write("bundle", [pki.read("other-ca").into_bytes(), second].concat());
        assert_says(pki.load("good", "bundle").unwrap_err(), &[cause]);
    }
}

#[test]
fn an_encrypted_key_is_called_encrypted() {
    let pki = Pki::new();
    let traditional = "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-256-CBC,00\n\n";
    for (label, headers) in [("ENCRYPTED PRIVATE KEY", ""), ("EC PRIVATE KEY", traditional)] {
        let key = format!("-----BEGIN {label}-----\n{headers}AAAA\n-----END {label}-----\n");
        pki.write("locked", &key);
        let error = Security::mutual_tls(pki.path("good"), pki.path("locked"), pki.path("ca"));
        assert_says(error.unwrap_err(), &["it is encrypted", "openssl pkey -in"]);

        pki.write("both", key + &pki.read("good"));
        assert!(pki.security("both").is_tls());
    }
}
