#![no_main]

#[path = "../../crates/acceptor/src/server/proxy.rs"]
#[expect(dead_code, reason = "only the parser is fuzzed")]
mod proxy;

const STARTS: [&[u8]; 4] = [b"", b"PROXY TCP4 1.2.3.4 ", b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"];

// The reader takes every byte of an incomplete header off the stream, so a header must never turn
// out to have ended earlier.
libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let input = [STARTS[usize::from(input.0) % STARTS.len()], input.1].concat();
    match proxy::parse(&input) {
        Ok(Some(header)) => {
            assert!(!matches!(proxy::parse(&input[..header.len - 1]), Ok(Some(_))));
            assert_ne!(proxy::parse(&input[..header.len]).ok(), Some(None));
        }
        Ok(None) => assert!(input.len() < 16 + (64 << 10)),
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});
