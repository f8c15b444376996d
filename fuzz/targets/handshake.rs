#![no_main]

use futures::FutureExt;
use musterpoint::handshake::{MAX_DATA_LEN, decode};
use tokio::io::AsyncReadExt;

libfuzzer_sys::fuzz_target!(|pieces: (&[u8], &[u8])| {
    let whole = [pieces.0, pieces.1].concat();
    let mut rest = &whole[..];
    let data = decode(&mut rest).now_or_never().unwrap();
    assert_eq!(data, decode(&mut pieces.0.chain(pieces.1)).now_or_never().unwrap());
    if let Some(data) = data {
        assert!(data.len() <= MAX_DATA_LEN && whole[32..] == [&data[..], rest].concat());
    }
});
