//! The bytes of a conversation with the server, written out by hand.

use std::time::Instant;

use musterpoint_proto::greeting::OpenFileLimit;
use musterpoint_proto::server::{Budget, Config, ConnectionId, Output, Stop, Store, Turn};
use musterpoint_util::RecvBuffer;

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter(char::is_ascii_hexdigit).collect();
    digits.chunks(2).map(|pair| u8::from_str_radix(&String::from_iter(pair), 16).unwrap()).collect()
}

#[test]
fn the_relay_refuses_what_is_out_of_turn_out_of_range_or_too_large() {
    let open = "87 0400000000000000 00 016a 01";
    let rank_1_of_1 = "87 0f00000000000000 02 00 01 000001 010101 00000000 0000";
    let large = format!("87 f203000000000000 00 ee07 {} 00", "6a".repeat(1006));
    for calls in ["87 0100000000000000 03", &open.repeat(2), &format!("{open} {rank_1_of_1}")] {
        let mut client = Client::new(None);
        client.ask("80 04000000").unwrap();
        assert!(client.ask(calls).unwrap_err().contains("out of turn"), "{calls}");
    }
    let mut client = Client::new(None);
    client.ask("80 04000000").unwrap();
    assert!(client.ask(&large).unwrap_err().contains("no room"));
}

/// The default limits on a key, a value, a key count and a request.
const LIMITS: &str = "0020000000000000 0000800000000000 0000020000000000 0000000400000000";
const KEY: &str = "0100000000000000 6b";

struct Client(Store, ConnectionId);

impl Client {
    fn new(file_limit: Option<OpenFileLimit>) -> Self {
        let mut store =
            Store::new(Config { max_memory: 1000, ..Config::default() }, Instant::now());
        let id = store.open(([127, 0, 0, 1], 1).into(), file_limit);
        Self(store, id)
    }

    /// The reply, or why the connection is closed.
    fn ask(&mut self, request: &str) -> Result<Vec<u8>, String> {
        let (mut input, mut output) = (RecvBuffer::from_vec(hex(request)), Output::default());
        let (budget, token) = (&mut { Budget::FULL }, &mut || [1, 2]);
        let mut turn = Turn::new(&mut input, &mut output, budget, Instant::now(), token);
        let stop = self.0.handle_input(self.1, &mut turn).map_err(|reason| reason.to_string())?;
        assert_eq!(stop, Stop::NeedsInput(1));
        Ok(output.pending().concat())
    }

    #[track_caller]
    fn expect(&mut self, request: &str, reply: &str) {
        assert_eq!(self.ask(request), Ok(hex(reply)));
    }
}

#[test]
fn writes_get_verdicts_and_a_group_its_results() {
    let mut client = Client::new(None);
    client.expect("80 04000000", &format!("04000000 {LIMITS} 0000000000000000"));
    client.expect(&format!("01 {KEY} 0100000000000000 78"), "00");
    client.expect(&format!("04 {KEY} 0100000000000000"), "02 02");
    client.expect(&format!("01 {KEY} e803000000000000 {}", "00".repeat(1000)), "02 01");
    // A join with the card "c": the assignment, the announcement of the last piece, and the piece.
    client.expect(
        "82 0f00000000000000 00 016a 01 00 0163 0168 01 00 1e00 8020",
        "0600000000000000 00 00 01 02 00 00  0200000000000000 01 01  0400000000000000 01 0101 63",
    );
    client
        .expect("82 0300000000000000 01 00 00", "0200000000000000 01 01  0300000000000000 01 0100");
    client.expect("82 0100000000000000 03", "0400000000000000 02 01 00 00");
    client.expect("82 0100000000000000 06", "0100000000000000 04");
}

#[test]
fn tagged_waits_are_answered_by_their_tags() {
    let mut client = Client::new(None);
    client.expect("80 04000000", &format!("04000000 {LIMITS} 0000000000000000"));
    client.expect(&format!("83 0700 06 0100000000000000 {KEY}"), "");
    client.expect(&format!("83 0801 12 {KEY} 0200000000000000"), "");
    client.expect("84 0700 84 0700", "0700 01 00");
    client.expect(&format!("01 {KEY} 0100000000000000 78"), "00  0801 00 00");
    client.expect(&format!("83 0900 12 {KEY} 0200000000000000"), "0900 02 02");
    client.expect("86 1027000000000000", "0000000000000000");
    client.expect("85 0100000000000000 04", "");
    assert_eq!(client.ask("83 0000 03"), Err("unexpected opcode 3".into()));

    let mut client = Client::new(Some(OpenFileLimit(1024)));
    client.expect("80 04000000", &format!("04000000 {LIMITS} 0004000000000000"));
    assert!(client.ask("0d 00000000").unwrap_err().contains("1024 open files"));
}

#[test]
fn our_operations_need_a_hello_with_our_version() {
    let tagged = format!("83 0000 06 0100000000000000 {KEY}");
    for native in [
        &tagged,
        "81",
        "84 0000",
        "82 0200000000000000 07 00",
        "85 0100000000000000 04",
        "86 0000000000000000",
        "87 0400000000000000 00 016a 00",
    ] {
        assert!(Client::new(None).ask(native).is_err(), "{native}");
    }
    let refusal = Client::new(None).ask("80 02000000").unwrap_err();
    assert!(refusal.contains("version 2") && refusal.contains("version 4"), "{refusal}");
    let mut client = Client::new(None);
    client.ask("80 04000000").unwrap();
    assert_eq!(client.ask(&tagged.repeat(2)), Err("the tag 0 is in use".into()));
}

#[test]
fn a_restricted_connection_has_only_pytorchs_operations() {
    let mut client = Client::new(None);
    client.0.restrict(client.1);
    client.expect(&format!("03 {KEY}"), "0000000000000000");
    assert_eq!(client.ask("80 04000000"), Err("unexpected opcode 128".into()));
}
