//! The bytes of a conversation with the server, written out by hand.

use std::time::Instant;

use musterpoint_proto::greeting::{Dialect, Greeting, OpenFileLimit, Opening, Role};
use musterpoint_proto::server::{Budget, Config, ConnectionId, Output, Stop, Store, Turn};
use musterpoint_proto::wire::Limits;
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
        client.ask("80 03000000").unwrap();
        assert!(client.ask(calls).unwrap_err().contains("out of turn"), "{calls}");
    }
    let mut client = Client::new(None);
    client.ask("80 03000000").unwrap();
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
    client.expect("80 03000000", &format!("03000000 {LIMITS} 0000000000000000"));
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
    client.expect("80 03000000", &format!("03000000 {LIMITS} 0000000000000000"));
    client.expect(&format!("83 0700 06 0100000000000000 {KEY}"), "");
    client.expect(&format!("83 0801 12 {KEY} 0200000000000000"), "");
    client.expect("84 0700 84 0700", "0700 01 00");
    client.expect(&format!("01 {KEY} 0100000000000000 78"), "00  0801 00 00");
    client.expect(&format!("83 0900 12 {KEY} 0200000000000000"), "0900 02 02");
    client.expect("86 1027000000000000", "0000000000000000");
    client.expect("85 0100000000000000 04", "");
    assert_eq!(client.ask("83 0000 03"), Err("unexpected opcode 3".into()));

    let mut client = Client::new(Some(OpenFileLimit(1024)));
    client.expect("80 03000000", &format!("03000000 {LIMITS} 0004000000000000"));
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
    assert!(refusal.contains("version 2") && refusal.contains("version 3"), "{refusal}");
    let mut client = Client::new(None);
    client.ask("80 03000000").unwrap();
    assert_eq!(client.ask(&tagged.repeat(2)), Err("the tag 0 is in use".into()));
}

/// Gives what the client sends, and how its greeting ends.
fn greet(role: Role, replies: &str) -> (Vec<u8>, Result<Dialect, String>) {
    let (mut greeting, mut sent, mut replies) = (Greeting::new(role), Vec::new(), hex(replies));
    loop {
        sent.extend(greeting.request());
        let reply = match greeting.reply_len() {
            len if len <= replies.len() => Ok(replies.drain(..len).collect()),
            _ => Err(std::io::ErrorKind::UnexpectedEof.into()),
        };
        if let Some(end) = greeting.handle_input(reply).transpose() {
            assert_eq!(replies, [], "the greeting left bytes unread");
            return (sent, end.map_err(|error| error.to_string()));
        }
    }
}

#[test]
fn a_client_greets_each_kind_of_server() {
    let discovery = "00cef7853c 05 0100000000000000 1600000000000000 \
        6d7573746572706f696e742f657874656e73696f6e73";
    let (client, limits) = (Role::Client { pid: 7 }, Config::default().limits);
    let hello = "80 03000000 0d 07000000";
    for (role, replies, request, is_native, limits) in [
        (client, "01 00", "05 0000000000000000", false, Limits::PYTORCH),
        (client, &format!("00 03000000 {LIMITS} 0000000000000000 07000000"), hello, true, limits),
        (
            Role::Observer,
            &format!("00 03000000 {LIMITS} 4000000000000000"),
            "80 03000000",
            true,
            limits,
        ),
    ] {
        let sent = hex(&format!("{discovery} {request}"));
        assert_eq!(greet(role, replies), (sent, Ok(Dialect { is_native, limits })));
    }
    for (replies, cause) in [
        ("", "older than 2.2"),
        ("00", "closed the connection"),
        ("52", "requires TLS"),
        ("48", "does not speak"),
        ("01 01", "does not speak"),
        (&format!("00 03000000 {LIMITS} 0000000000000000 08000000"), "does not speak"),
        ("00 02000000", "speaks version 2 of Musterpoint's protocol, and this side version 3"),
        (&format!("00 03000000 {LIMITS} 4000000000000000"), "64 open files"),
    ] {
        assert!(greet(client, replies).1.unwrap_err().contains(cause), "{replies}");
    }
}

#[test]
fn a_server_recognises_each_kind_of_client() {
    assert!(matches!(Opening::of(&hex("00cef785")), Opening::Incomplete));
    assert!(matches!(Opening::of(&hex("00cef7853c 07")), Opening::Validated([7])));
    for (start, answer, cause) in [
        ("160301", "15030300020246", "uses TLS"),
        ("03 0500000000000000 696e69742f", "", "PyTorch 2.1 or older"),
        ("474554202f", "", "began with \"GET /\""),
    ] {
        let start = hex(start);
        let Opening::Refused { reply, error } = Opening::of(&start) else { panic!("{cause}") };
        assert!(reply == hex(answer) && error.to_string().contains(cause), "{error}");
    }
}
