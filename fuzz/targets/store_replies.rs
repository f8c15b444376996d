#![no_main]

//! Any bytes, however they are split, give the replies that a plain parser finds in them.

use musterpoint_proto::kv::reply::{Decoder, Shape, Values};
use musterpoint_proto::wire::Refusal;
use musterpoint_util::RecvBuffer;

const MAX_LEN: usize = 1 << 12;

/// Takes one reply off `input`, and gives its body or its refusal.
fn parse(input: &mut &[u8], shape: Shape) -> Option<Result<Vec<u8>, Refusal>> {
    let number =
        |input: &mut &[u8]| Some(u64::from_le_bytes(*input.split_off(..8)?.first_chunk()?));
    match shape.verdict.then(|| input.split_off_first()) {
        None | Some(Some(0)) => {}
        Some(Some(2)) => return Refusal::try_from(*input.split_off_first()?).ok().map(Err),
        Some(_) => return None,
    }
    let body = *input;
    let count = match shape.values {
        Values::Exactly(count) => count as u64,
        Values::Counted => number(input)?,
        Values::Popped => number(input)?.min(1),
    };
    let values = input.len();
    for _ in 0..count {
        let len = number(input)?.try_into().ok()?;
        input.split_off(..len)?;
    }
    (values - input.len() <= MAX_LEN).then(|| input.split_off(..shape.tail))??;
    Some(Ok(body[..body.len() - input.len()].to_vec()))
}

libfuzzer_sys::fuzz_target!(|input: ([u8; 6], u8, &[u8])| {
    let (codes, piece_len, bytes) = input;
    let shapes = codes.map(|code| {
        let values = [Values::Exactly(0), Values::Exactly(2), Values::Counted, Values::Popped];
        Shape { verdict: code & 4 != 0, tail: 1, ..Shape::values(values[usize::from(code & 3)]) }
    });
    let mut rest = bytes;
    let expected = shapes.iter().map_while(|&shape| parse(&mut rest, shape));
    let expected: Vec<_> = expected.collect();

    let (mut decoder, mut buffer, mut replies) =
        (Decoder::new(MAX_LEN), RecvBuffer::default(), vec![]);
    for piece in bytes.chunks(usize::from(piece_len).max(1)) {
        buffer = RecvBuffer::from_vec([buffer.unread(), piece].concat());
        while let Some(&shape) = shapes.get(replies.len())
            && let Ok(Some(reply)) = decoder.decode(&mut buffer, shape)
        {
            replies.push(reply.map(Vec::from));
        }
    }
    assert_eq!(replies, expected);
});
