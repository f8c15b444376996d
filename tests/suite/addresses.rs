use musterpoint::connector::ErrorKind;
use musterpoint::socket::EndpointErrorKind::*;
use musterpoint::{Connector, Endpoint, connect};
use proptest::prelude::*;

use crate::support::*;

const SPELLINGS: [(&str, &str); 16] = [
    ("unix:/run/My App.sock", "unix:/run/My App.sock"),
    ("UNIX:///run/x.sock", "unix:/run/x.sock"),
    ("unix: x.sock", "unix:x.sock"),
    ("unix:@x", "unix:@x"),
    ("unix:80", "unix:80"),
    ("host:80", "host:80"),
    ("Node_1.Example.:80", "node_1.example.:80"),
    ("[::1]:80", "[::1]:80"),
    ("[fe80::1%7]:80", "[fe80::1%7]:80"),
    ("tcp://host:80", "host:80"),
    ("TCP://[::1]:80/", "[::1]:80"),
    ("('127.0.0.1', 80)", "127.0.0.1:80"),
    ("(\"::1\",80)", "[::1]:80"),
    ("*:80", "[::]:80"),
    ("host:0", "host:0"),
    ("127.0.0.1:9000-9010", "127.0.0.1:9000-9010"),
];

#[test]
fn every_spelling_is_understood_however_it_was_saved() {
    let wrappers =
        [("", ""), (" ", "\n"), ("\u{feff}", "\r\n"), ("\"", "\"\n"), ("'", "'"), ("\u{a0}“", "”")];
    for (written, clean) in SPELLINGS {
        for (before, after) in wrappers {
            let endpoint: Endpoint = format!("{before}{written}{after}").parse().unwrap();
            assert_eq!(endpoint.to_string(), clean);
        }
    }
}

#[test]
fn a_host_given_apart_needs_no_brackets() {
    for host in ["::1", "[::1]", " ::1\n", "'[::1]'"] {
        assert_eq!(Endpoint::new(host, 80).unwrap().to_string(), "[::1]:80");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_zone_may_be_an_interface_name() {
    assert_eq!("[fe80::1%lo]:80".parse::<Endpoint>().unwrap().to_string(), "[fe80::1%1]:80");
}

#[tokio::test]
async fn a_mistake_fails_at_once_with_its_cause_and_the_right_form() {
    for (written, kind, advice) in [
        ("::1:80", MissingBrackets, "[::1]:29500"),
        ("host", MissingPort, "HOST:PORT"),
        ("host:", MissingPort, "HOST:PORT"),
        ("[::1]", MissingPort, "HOST:PORT"),
        ("host:70000", InvalidPort, "65535"),
        ("host:9010-9000", InvalidPort, "9000-9010"),
        (":80", MissingHost, "HOST:PORT"),
        ("", MissingHost, "HOST:PORT"),
        ("http://host", UnsupportedScheme, "tcp://HOST:PORT"),
        ("/run/x.sock", UnsupportedScheme, "write unix:PATH"),
        ("ipc:///run/x.sock", UnsupportedScheme, "write unix:PATH"),
        ("unix://run/x.sock", InvalidPath, "absolute path"),
        ("unix:~/x.sock", InvalidPath, "whole path"),
        ("unix:/run/x(1).sock", InvalidPath, "parenthesis"),
        (&format!("unix:/{}", "x".repeat(107)), InvalidPath, "108 bytes"),
        ("127.0.0.256:80", InvalidHost, "127.0.0.1:29500"),
        ("127.1:80", InvalidHost, "127.0.0.1:29500"),
        ("a\x1b[2Jb:80", InvalidHost, "a\\u{1b}[2Jb"),
        ("[fe80::1%no-such-link]:80", UnknownZone, "interface"),
    ] {
        assert_eq!(written.parse::<Endpoint>().unwrap_err().kind(), kind, "{written}");
        let error = connect(written).await.unwrap_err();
        assert_eq!((error.kind(), error.attempts()), (ErrorKind::InvalidEndpoint, 0));
        assert_says(error, &[advice]);
    }
    for listen_only in ["127.0.0.1:0", "127.0.0.1:1-2"] {
        assert_says(connect(listen_only).await.unwrap_err(), &["for listening"]);
    }
}

#[tokio::test]
async fn literals_never_reach_the_resolver() {
    let (_acceptor, addr) = listen().await;
    let connector = Connector::new().resolver(|name| async move { panic!("looked up {name}") });
    for written in ["127.0.0.1:P", "('127.0.0.1', P)", "0.0.0.0:P"] {
        let stream = connector.connect(written.replace('P', &addr.port().to_string())).await;
        assert_eq!(stream.unwrap().peer_addr().unwrap(), addr);
    }
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn whatever_parses_prints_as_itself(text in r"(tcp://|\(|\[)?[a-f0-9:.%*', é-]{0,9}\]?:[0-9-]{1,4}\)?") {
        if let Ok(endpoint) = text.parse::<Endpoint>() {
            prop_assert_eq!(&endpoint.to_string().parse::<Endpoint>().unwrap(), &endpoint);
            let apart = Endpoint::new(&endpoint.host(), 1).unwrap();
            prop_assert_eq!(apart, endpoint.with_port(1));
        }
    }
}
