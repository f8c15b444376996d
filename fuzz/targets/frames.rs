#![no_main]

use futures::{FutureExt, StreamExt};
use musterpoint::Framed;
use musterpoint::framing::Prefix;
use tokio::io::AsyncReadExt;

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8], &[u8])| {
    let (prefix, limit_bits, first, second) = input;
    let prefix = [Prefix::I32Le, Prefix::U32Be, Prefix::U64Le][usize::from(prefix % 3)];
    let whole = [first, second].concat();
    let [split, joined] = [first.chain(second), whole.chain(&[][..])].map(|wire| {
        let frames =
            Framed::new(wire).prefix(prefix).max_frame_len(usize::MAX >> (limit_bits % 64));
        frames
            .map(|frame| frame.map_err(|error| error.to_string()))
            .collect::<Vec<_>>()
            .now_or_never()
            .unwrap()
    });
    assert_eq!(split, joined);

    let mut again = Framed::new(Vec::new()).prefix(prefix);
    for frame in joined.iter().flatten() {
        again.send_bytes(frame).now_or_never().unwrap().unwrap();
    }
    assert!(whole.starts_with(again.get_ref()));
});
