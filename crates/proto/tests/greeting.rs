//! Both sides of the greeting, byte for byte.

use musterpoint_proto::greeting::*;
use musterpoint_proto::server::Config;
use musterpoint_proto::token::Token;
use musterpoint_proto::wire::{Limits, ProtocolViolation, VALIDATE};

const LIMITS: &str = "0020000000000000 0000800000000000 0000020000000000 0000000400000000";
const DISCOVERY: &str =
    "05 0100000000000000 1600000000000000 6d7573746572706f696e742f657874656e73696f6e73";
const EMPTY_CHECK: &str = "05 0000000000000000";
const HELLO: &str = "80 04000000";

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter(char::is_ascii_hexdigit).collect();
    digits.chunks(2).map(|pair| u8::from_str_radix(&String::from_iter(pair), 16).unwrap()).collect()
}

/// Gives what a client with the token "secret" sends, and how its greeting ends.
fn greet(role: Role, nonce: u8, mut replies: &[u8]) -> (Vec<u8>, Result<Dialect, String>) {
    let (mut greeting, mut sent) = (Greeting::new(role), Vec::new());
    loop {
        sent.extend(greeting.take_request());
        let reply = replies.split_off(..greeting.reply_len()).map(Vec::from);
        match greeting.handle_input(reply.ok_or(std::io::ErrorKind::UnexpectedEof.into())) {
            Ok(GreetingStep::Exchange) => {}
            Ok(GreetingStep::Prove(theirs)) => {
                greeting.prove(Token::new(b"secret"), theirs, [nonce; 16])
            }
            Ok(GreetingStep::Done(dialect)) => {
                assert_eq!(replies, [], "the greeting left bytes unread");
                return (sent, Ok(dialect));
            }
            Err(error) => return (sent, Err(error.to_string())),
        }
    }
}

/// Gives what a server replies to `sent`, which reaches it a byte at a time, and its verdict.
fn challenge(
    token: Option<&[u8]>,
    nonce: u8,
    sent: &[u8],
) -> (Vec<u8>, Option<Result<bool, Denial>>) {
    let mut challenge = Challenge::new([nonce; 16]);
    let mut steps =
        sent[VALIDATE.len()..].chunks(1).map(|byte| challenge.handle_input(byte).unwrap());
    let has_proof = steps.any(|step| step == ChallengeStep::Verify);
    let verdict = has_proof.then(|| challenge.verify(token.map(Token::new).as_ref()));
    (challenge.take_reply(), verdict)
}

/// What a client sends to a server whose nonce is 1, up to its HELLO.
fn proof(role: Role, nonce: u8) -> Vec<u8> {
    let (asked, _) = challenge(None, 1, &greet(role, nonce, &[]).0);
    greet(role, nonce, &asked).0
}

#[test]
fn a_client_greets_each_kind_of_server() {
    let (client, limits) = (Role::Client { pid: 7 }, Config::default().limits);
    let ours = format!("00 00 04000000 {LIMITS}");
    for (role, replies, request, is_native, limits) in [
        (client, "01 00", "", false, Limits::PYTORCH),
        (
            client,
            &format!("{ours} 0000000000000000 07000000"),
            "80 04000000 0d 07000000",
            true,
            limits,
        ),
        (Role::Observer, &format!("{ours} 4000000000000000"), HELLO, true, limits),
    ] {
        let sent = hex(&format!("00cef7853c {DISCOVERY} {EMPTY_CHECK} {request}"));
        assert_eq!(greet(role, 0, &hex(replies)), (sent, Ok(Dialect { is_native, limits })));
    }
    for (replies, cause) in [
        ("", "older than 2.2"),
        ("00", "closed the connection"),
        ("52", "requires TLS"),
        ("48", "does not speak"),
        ("01 01", "does not speak"),
        ("01 02", "does not speak"),
        (&format!("{ours} 0000000000000000 08000000"), "does not speak"),
        ("00 00 03000000", "speaks version 3 of Musterpoint's protocol, and this side version 4"),
        ("00 02 05000000", "speaks version 5"),
        (&format!("{ours} 4000000000000000"), "64 open files"),
    ] {
        assert!(greet(client, 0, &hex(replies)).1.unwrap_err().contains(cause), "{replies}");
    }
}

#[test]
fn both_sides_prove_the_token_and_neither_sends_it() {
    for role in [Role::Observer, Role::Member] {
        let sent = proof(role, 2);
        let (replies, verdict) = challenge(Some(b"secret"), 1, &sent);
        assert_eq!(verdict, Some(Ok(role == Role::Member)));
        let replies = [replies, hex(&format!("04000000 {LIMITS} 0000000000000000"))].concat();
        assert!(greet(role, 2, &replies).1.unwrap().is_native);
        assert!(![sent, replies].concat().windows(6).any(|bytes| bytes == b"secret"));
    }
}

#[test]
fn a_server_with_another_token_or_none_proves_nothing_and_says_why() {
    for (token, denial) in
        [(Some(&b"other"[..]), Denial::WrongToken), (None, Denial::ServerHasNoToken)]
    {
        let (replies, verdict) = challenge(token, 1, &proof(Role::Observer, 2));
        assert_eq!((replies.len(), verdict), (2 + 4 + 16 + 1, Some(Err(denial))));
        let told = greet(Role::Observer, 2, &replies).1.unwrap_err();
        assert!(told.contains("MUSTERPOINT_TOKEN") && told.contains("--allow"), "{told}");
    }
}

#[test]
fn a_replayed_proof_is_refused_by_either_side() {
    let recorded = proof(Role::Observer, 2);
    assert_eq!(challenge(Some(b"secret"), 9, &recorded).1, Some(Err(Denial::WrongToken)));
    let (replies, _) = challenge(Some(b"secret"), 1, &recorded);
    assert_eq!(greet(Role::Observer, 3, &replies).1, Err(Denial::FalseServer.to_string()));
}

#[test]
fn a_reflected_proof_is_refused_by_either_side() {
    // With one nonce on both sides, only its purpose tells the two proofs apart.
    let mut sent = proof(Role::Observer, 1);
    let (mut replies, _) = challenge(Some(b"secret"), 1, &sent);
    let (clients, servers) = (sent.len() - hex(HELLO).len() - 32, replies.len() - 32);
    sent[clients..][..32].swap_with_slice(&mut replies[servers..]);
    assert_eq!(challenge(Some(b"secret"), 1, &sent).1, Some(Err(Denial::WrongToken)));
    assert_eq!(greet(Role::Observer, 1, &replies).1, Err(Denial::FalseServer.to_string()));
}

#[test]
fn nobody_on_the_way_can_make_a_client_a_member() {
    let mut sent = proof(Role::Observer, 2);
    let flag = sent.len() - hex(HELLO).len() - 32 - 16 - 1;
    sent[flag] = 1;
    assert_eq!(challenge(Some(b"secret"), 1, &sent).1, Some(Err(Denial::WrongToken)));
}

#[test]
fn a_client_that_skips_the_proof_gets_no_further() {
    for (sent, reply, step) in [
        ("0d 07000000", "", Ok(ChallengeStep::Foreign)),
        (&format!("{DISCOVERY} 80 03000000"), "00 04000000", Err(ProtocolViolation::Version(3))),
        (&format!("{DISCOVERY} {HELLO}"), "00 04000000", Err(ProtocolViolation::Opcode(128))),
        (&format!("{DISCOVERY} 01"), "00", Err(ProtocolViolation::Opcode(1))),
        (
            &format!("{DISCOVERY} {EMPTY_CHECK} {HELLO}"),
            &format!("00 02 04000000 {}", "00".repeat(16)),
            Err(ProtocolViolation::Opcode(128)),
        ),
    ] {
        let mut challenge = Challenge::new([0; 16]);
        assert_eq!(
            (challenge.handle_input(&hex(sent)), challenge.take_reply()),
            (step, hex(reply))
        );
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
