//! A client's reading of replies, however they are split.

use bytes::BufMut;
use musterpoint_proto::kv::reply::{Decoder, Reply, Shape, Values, WaitOutcome};
use musterpoint_proto::wire::{ProtocolViolation, Refusal};
use musterpoint_util::RecvBuffer;

use crate::model::{field, int};

/// Feeds `bytes` in twice, one at a time, and expects each reply with its last byte.
fn decode(bytes: &[u8], shape: Shape, max_len: usize) -> Result<Reply, ProtocolViolation> {
    let (mut decoder, mut input) = (Decoder::new(max_len), RecvBuffer::default());
    let mut replies = Vec::new();
    for (index, &byte) in bytes.iter().enumerate().chain(bytes.iter().enumerate()) {
        input.room(1).unwrap().put_u8(byte);
        input.record_read(1);
        let reply = decoder.decode(&mut input, shape)?;
        assert_eq!(reply.is_some(), index + 1 == bytes.len(), "{shape:?}");
        assert!([0, bytes.len()].contains(&decoder.needed()));
        if index + 2 == bytes.len() && bytes.len() > 100 {
            assert_eq!(decoder.needed(), bytes.len());
        }
        replies.extend(reply);
    }
    assert!(input.unread().is_empty() && replies[0] == replies[1]);
    Ok(replies.remove(0))
}

#[test]
fn a_reply_ends_where_its_shape_says() {
    let (short, long) = (field(b"abc"), field(&[7; 5000]));
    for (shape, body) in [
        (Shape::fixed(8), int(9)),
        (Shape::values(Values::Exactly(2)), [&short[..], &long].concat()),
        (Shape { tail: 4, ..Shape::values(Values::Exactly(1)) }, [&short[..], b"tail"].concat()),
        (Shape::values(Values::Counted), int(0)),
        (Shape::values(Values::Counted), [int(3), field(b""), short.clone(), long].concat()),
        (Shape::values(Values::Popped), int(0)),
        (Shape::values(Values::Popped), [int(5), short].concat()),
    ] {
        assert!(!shape.is_empty());
        assert_eq!(decode(&body, shape, usize::MAX), Ok(Ok(body.clone().into())));
        let judged = Shape { verdict: true, ..shape };
        assert_eq!(decode(&[&[0], &body[..]].concat(), judged, 6000), Ok(Ok(body.into())));
        assert_eq!(decode(&[2, 1], judged, 0), Ok(Err(Refusal::Full)));
        assert_eq!(decode(&[9], judged, 0), Err(ProtocolViolation::ReplyCode(9)));
    }
    assert!(Shape::fixed(0).is_empty());
}

#[test]
fn a_reply_over_the_limit_is_refused_at_the_length_that_shows_it() {
    let (shape, two) =
        (Shape::values(Values::Counted), [int(2), field(b"a"), field(b"b")].concat());
    assert!(decode(&two, shape, 18).is_ok());
    for (start, max_len) in [(&two[..], 17), (&two[..8], 15), (&[0xff; 8], usize::MAX)] {
        assert!(decode(start, shape, max_len).is_err());
    }
}

#[test]
fn a_tagged_wait_ends_in_one_of_three_ways() {
    for (verdict, outcome) in [
        (0, Ok(WaitOutcome::Released)),
        (1, Ok(WaitOutcome::Cancelled)),
        (2, Ok(WaitOutcome::Refused(Refusal::TooManyWaits))),
        (3, Err(ProtocolViolation::ReplyCode(3))),
    ] {
        assert_eq!(WaitOutcome::decode_tagged([1, 2, verdict, 3]), outcome.map(|how| (513, how)));
    }
}
