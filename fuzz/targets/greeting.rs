#![no_main]

//! No bytes get past either side's check of the token, and the server takes them alike however they
//! are split.

use musterpoint_proto::greeting::{Challenge, ChallengeStep, Greeting, GreetingStep, Role};
use musterpoint_proto::token::Token;
use musterpoint_proto::wire::VALIDATE;

fn server(bytes: &[u8], piece_len: usize) -> (Vec<u8>, Option<ChallengeStep>) {
    let (mut challenge, mut step) = (Challenge::new([1; 16]), Some(ChallengeStep::Read));
    for piece in bytes.chunks(piece_len) {
        if step == Some(ChallengeStep::Read) {
            step = challenge.handle_input(piece).ok();
        }
    }
    if step == Some(ChallengeStep::Verify) {
        challenge.verify(Some(&Token::new(b"secret"))).unwrap_err();
    }
    (challenge.take_reply(), step)
}

fn client(role: Role, mut bytes: &[u8]) {
    let (mut greeting, mut was_asked) = (Greeting::new(role), false);
    while let Some(reply) = bytes.split_off(..greeting.reply_len()) {
        match greeting.handle_input(Ok(reply.into())) {
            Ok(GreetingStep::Exchange) => {}
            Ok(GreetingStep::Prove(theirs)) => {
                greeting.prove(Token::new(b"secret"), theirs, [2; 16]);
                was_asked = true;
            }
            Ok(GreetingStep::Done(_)) => return assert!(!was_asked),
            Err(_) => return,
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8])| {
    let (kept, piece_len, bytes) = input;
    // Some of a real greeting comes first, which the fuzzer would be slow to find.
    let real = Greeting::new(Role::Observer).take_request().split_off(VALIDATE.len());
    let sent = [&real[..real.len().min(kept.into())], bytes].concat();
    assert_eq!(server(&sent, usize::MAX), server(&sent, usize::from(piece_len).max(1)));
    [Role::Client { pid: 0 }, Role::Member].into_iter().for_each(|role| client(role, bytes));
});
