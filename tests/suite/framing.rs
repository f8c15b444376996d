use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use musterpoint::Framed;
use musterpoint::framing::{ErrorKind, Prefix};
use proptest::prelude::*;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn each_prefix_has_its_bytes_on_the_wire() {
    for (prefix, wire) in [
        (Prefix::default(), &b"\x03\0\0\0[1]"[..]),
        (Prefix::U32Be, b"\0\0\0\x03[1]"),
        (Prefix::U64Le, b"\x03\0\0\0\0\0\0\0[1]"),
    ] {
        let mut sender = Framed::new(Vec::new()).prefix(prefix);
        sender.send_bytes("[1]").await.unwrap();
        assert_eq!(sender.get_ref(), wire);
        let mut receiver = Framed::new(wire).prefix(prefix);
        assert_eq!(receiver.recv_bytes().await.unwrap().unwrap(), "[1]");
        assert_eq!(receiver.recv_bytes().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_bad_length_is_reported_with_the_limit() {
    for (prefix, wire, length) in [
        (Prefix::I32Le, &(-2_i32).to_le_bytes()[..], "-2"),
        (Prefix::I32Le, &67_108_865_i32.to_le_bytes(), "67108865"),
        (Prefix::U32Be, &[0xff; 4], "4294967295"),
        (Prefix::U64Le, &[0xff; 8], "18446744073709551615"),
    ] {
        let mut receiver = Framed::new(wire).prefix(prefix);
        let error = receiver.next().await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidLength);
        assert_says(error, &[length, "67108864"]);
        assert!(receiver.next().await.is_none() && receiver.recv_bytes().await.is_err());
    }
}

#[tokio::test]
async fn a_message_too_long_is_refused_before_a_byte_is_written() {
    let mut sender = Framed::new(Vec::new()).max_frame_len(2);
    assert_eq!(sender.send_bytes("abc").await.unwrap_err().kind(), ErrorKind::TooLong);
    assert_eq!(sender.send(Bytes::from("abc")).await.unwrap_err().kind(), ErrorKind::TooLong);
    sender.send_bytes("ab").await.unwrap();
    assert_eq!(sender.get_ref(), b"\x02\0\0\0ab");
}

#[tokio::test]
async fn a_close_inside_a_frame_gives_the_bytes_expected_and_got() {
    for (wire, counts) in
        [(&b"\x05\0"[..], "expected 4 bytes, got 2"), (b"\x05\0\0\0abc", "expected 5 bytes, got 3")]
    {
        let error = Framed::new(wire).recv_bytes().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Truncated);
        assert_says(error, &[counts]);
    }
}

#[tokio::test]
async fn bytes_after_a_frame_are_handed_back() {
    let mut receiver = Framed::new(&b"\x01\0\0\0arest"[..]);
    receiver.recv_bytes().await.unwrap();
    assert_eq!(receiver.into_parts().1, "rest");
}

#[tokio::test]
async fn halves_keep_what_was_buffered_and_what_had_failed() {
    let split = |framed: Framed<_>| framed.split_with(tokio::io::Join::into_inner);
    let mut framed = Framed::new(tokio::io::join(&b"\x01\0\0\0a\x01\0\0\0b"[..], Vec::new()));
    framed.recv_bytes().await.unwrap();
    framed.feed_bytes("out").await.unwrap();
    assert_says(format!("{framed:?}"), &["unread: 5", "unwritten: 7"]);
    let (mut receiver, mut sender) = split(framed);
    sender.flush().await.unwrap();
    assert_eq!(receiver.recv_bytes().await.unwrap().unwrap(), "b");
    assert_eq!(sender.get_ref(), b"\x03\0\0\0out");

    let mut framed = Framed::new(tokio::io::join(&[0xff; 4][..], Vec::new()));
    framed.next().await.unwrap().unwrap_err();
    assert!(split(framed).0.next().await.is_none());
}

#[tokio::test]
async fn without_a_limit_a_length_that_no_buffer_could_hold_is_still_refused() {
    for len in [isize::MAX as u64, u64::MAX] {
        let wire = len.to_le_bytes();
        let mut receiver = Framed::new(&wire[..]).prefix(Prefix::U64Le).max_frame_len(usize::MAX);
        assert_eq!(receiver.recv_bytes().await.unwrap_err().kind(), ErrorKind::InvalidLength);
    }
}

#[tokio::test]
async fn a_large_frame_is_read_with_the_next_prefix_and_no_more() {
    let frame = encode(Prefix::I32Le, &vec![7; 1 << 20]);
    let wire = frame.repeat(2);
    let mut receiver = Framed::new(&wire[..]);
    receiver.recv_bytes().await.unwrap();
    assert_eq!(receiver.into_parts().1, frame[..4]);
}

#[apply(both_runtimes)]
async fn halves_stream_both_ways_at_once() {
    let (near, far) = pair().await;
    let (reader, writer) = Framed::new(far).split();
    tokio::spawn(reader.forward(writer));

    let sizes = [0, 1, 5 << 20, 100, 300_000, 300_000, 20_000, 7];
    let messages = sizes.map(|len| Bytes::from_iter((0..len).map(|index| (index % 251) as u8)));
    let (reader, mut writer) = Framed::new(near).split_with(TcpStream::into_split);
    let sending = async {
        writer.send_all(&mut futures::stream::iter(messages.clone()).map(Ok)).await?;
        writer.shutdown().await
    };
    let ((), echoed) = tokio::try_join!(sending, reader.try_collect::<Vec<_>>()).unwrap();
    assert!(echoed == messages);
}

/// Records where each write's bytes were in memory.
#[derive(Default)]
struct Writes(Vec<Vec<usize>>);

impl AsyncWrite for Writes {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<std::io::Result<usize>> {
        self.0.push(slices.iter().map(|slice| slice.as_ptr().addr()).collect());
        Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()))
    }
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[tokio::test]
async fn small_frames_share_a_write_and_large_ones_are_not_copied() {
    let (mut sender, large) = (Framed::new(Writes::default()), Bytes::from(vec![0; 1 << 20]));
    for _ in 0..1000 {
        sender.feed_bytes([0; 64]).await.unwrap();
    }
    sender.send_bytes(&large[..]).await.unwrap();
    sender.send(large.clone()).await.unwrap();
    let writes = &sender.get_ref().0;
    assert_eq!(writes.len(), 2);
    assert!(writes.iter().all(|write| write.contains(&large.as_ptr().addr())));
}

#[tokio::test]
async fn a_full_queue_of_the_smallest_large_frames_is_one_write_with_no_copy() {
    let (mut sender, large) = (Framed::new(Writes::default()), Bytes::from(vec![0; 16 << 10]));
    for _ in 0..7 {
        sender.feed(large.clone()).await.unwrap();
    }
    sender.send_bytes(&large[..]).await.unwrap();
    let [write] = &sender.get_ref().0[..] else { panic!("{:?}", sender.get_ref().0) };
    assert_eq!(write.iter().filter(|&&start| start == large.as_ptr().addr()).count(), 8);
}

/// Takes `budget` bytes, and then is pending.
#[derive(Default)]
struct Throttled {
    wire: Vec<u8>,
    budget: usize,
}

impl AsyncWrite for Throttled {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<std::io::Result<usize>> {
        let before = self.budget;
        for slice in slices {
            let len = slice.len().min(self.budget);
            self.wire.extend_from_slice(&slice[..len]);
            self.budget -= len;
        }
        if before == 0 { Poll::Pending } else { Poll::Ready(Ok(before - self.budget)) }
    }
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Call {
    Send,
    Feed,
    SinkFeed,
    Flush,
}

fn any_call() -> impl Strategy<Value = Call> {
    prop::sample::select(&[Call::Send, Call::Feed, Call::SinkFeed, Call::Flush][..])
}

fn any_prefix() -> impl Strategy<Value = Prefix> {
    prop::sample::select(&[Prefix::I32Le, Prefix::U32Be, Prefix::U64Le][..])
}

/// Around a prefix's length, the size from which frames are not copied, and that of a full queue.
fn any_len() -> impl Strategy<Value = usize> {
    prop_oneof![5 => 0..12_usize, 3 => 16_000..17_000_usize, 1 => 100_000..300_000_usize]
}

fn message(len: usize, seed: usize) -> Vec<u8> {
    let mut message = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut message);
    message
}

fn encode(prefix: Prefix, message: &[u8]) -> Vec<u8> {
    let len = message.len() as u64;
    match prefix {
        Prefix::I32Le => [&len.to_le_bytes()[..4], message].concat(),
        Prefix::U32Be => [&len.to_be_bytes()[4..], message].concat(),
        _ => [&len.to_le_bytes(), message].concat(),
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    /// Each call is polled once and dropped, and the next starts on whatever it left behind.
    #[test]
    fn a_cancelled_send_takes_its_frame_whole_or_not_at_all(
        calls in prop::collection::vec((any_call(), any_len(), any_len()), 1..24),
        prefix in any_prefix(),
    ) {
        let (mut sender, mut taken) = (Framed::new(Throttled::default()).prefix(prefix), Vec::new());
        for (seed, (call, len, budget)) in calls.into_iter().enumerate() {
            let (message, queued) = (message(len, seed), taken.len() - sender.get_ref().wire.len());
            sender.get_mut().budget = budget;
            let finished = match call {
                Call::Send => sender.send_bytes(&message).now_or_never(),
                Call::Feed => sender.feed_bytes(&message).now_or_never(),
                Call::SinkFeed => sender.feed(message.clone().into()).now_or_never(),
                Call::Flush => sender.flush().now_or_never(),
            };
            // A full queue must be written before another frame is taken.
            if call != Call::Flush && (queued < 128 << 10 || queued <= budget) {
                taken.extend(encode(prefix, &message));
            }
            prop_assert!(taken.starts_with(&sender.get_ref().wire));
            if matches!(call, Call::Send | Call::Flush) {
                prop_assert_eq!(finished.is_some(), sender.get_ref().wire.len() == taken.len());
            }
        }
        sender.get_mut().budget = usize::MAX;
        sender.flush().now_or_never().unwrap().unwrap();
        prop_assert!(sender.get_ref().wire == taken);
    }

    /// After each piece, a receive is cancelled with whatever part of a frame has arrived.
    #[test]
    fn a_cancelled_receive_loses_and_repeats_nothing(
        lens in prop::collection::vec(any_len(), 1..8),
        pieces in prop::collection::vec(any_len(), 1..40),
        prefix in any_prefix(),
    ) {
        let messages: Vec<_> = lens.iter().enumerate().map(|(seed, &len)| message(len, seed)).collect();
        let frames: Vec<_> = messages.iter().map(|message| encode(prefix, message)).collect();
        let (wire, (mut near, far)) = (frames.concat(), tokio::io::duplex(usize::MAX));
        let (mut receiver, mut received, mut sent) = (Framed::new(far).prefix(prefix), Vec::new(), 0);
        for (turn, piece) in pieces.into_iter().chain([wire.len()]).enumerate() {
            let end = wire.len().min(sent + piece);
            near.write_all(&wire[sent..end]).now_or_never().unwrap().unwrap();
            sent = end;
            while let Some(frame) = match (turn + received.len()) % 3 {
                0 => receiver.recv_slice().now_or_never().map(|f| f.unwrap().map(Bytes::copy_from_slice)),
                1 => receiver.recv_bytes().now_or_never().map(Result::unwrap),
                _ => receiver.try_next().now_or_never().map(Result::unwrap),
            } {
                received.push(frame.unwrap());
            }
            let consumed: usize = frames[..received.len()].iter().map(Vec::len).sum();
            let next = frames.get(received.len());
            prop_assert!(next.is_none_or(|next| consumed + next.len() > sent), "a whole frame waits");
        }
        prop_assert!(received == messages);
    }

    #[test]
    fn any_input_decodes_the_same_however_it_is_split(
        wire in prop::collection::vec(prop_oneof![6 => Just(0), 3 => 0..9_u8, 1 => any::<u8>()], 0..60),
        piece in 1..9_usize,
    ) {
        let describe = |item: Result<Bytes, musterpoint::framing::Error>| item.map_err(|e| e.to_string());
        let whole: Vec<_> = Framed::new(&wire[..]).map(describe).collect().now_or_never().unwrap();

        let (mut near, far) = tokio::io::duplex(64);
        let (mut receiver, mut pieced) = (Framed::new(far).map(describe), Vec::new());
        for piece in wire.chunks(piece) {
            near.write_all(piece).now_or_never().unwrap().unwrap();
            pieced.extend(std::iter::from_fn(|| receiver.next().now_or_never().flatten()));
        }
        drop(near);
        pieced.extend(receiver.collect::<Vec<_>>().now_or_never().unwrap());
        prop_assert_eq!(pieced, whole);
    }
}

/// Sends `piece` bytes of a long frame every `pause`, and gives the receiver's result and its time.
async fn trickle(
    configure: impl FnOnce(Framed<tokio::io::DuplexStream>) -> Framed<tokio::io::DuplexStream>,
    piece: usize,
    pause: std::time::Duration,
) -> (Result<usize, ErrorKind>, u64) {
    let ((near, mut far), started) = (tokio::io::duplex(1 << 20), tokio::time::Instant::now());
    tokio::spawn(async move {
        // The wait before a frame begins is not limited.
        tokio::time::sleep(ms(100_000)).await;
        for bytes in [&40_000_i32.to_le_bytes()[..], &[7; 40_000]].concat().chunks(piece) {
            far.write_all(bytes).await.unwrap();
            tokio::time::sleep(pause).await;
        }
    });
    let received = configure(Framed::new(near)).recv_bytes().await;
    (
        received.map(|frame| frame.unwrap().len()).map_err(|error| error.kind()),
        started.elapsed().as_secs() - 100,
    )
}

#[tokio::test(start_paused = true)]
async fn a_frame_that_has_begun_must_make_fair_progress() {
    let stalled = (Err(ErrorKind::Stalled), 30);
    assert_eq!(trickle(|framed| framed, 1, ms(3000)).await, stalled);
    assert_eq!(trickle(|framed| framed, 1, ms(9_000_000)).await, stalled);
    assert_eq!(
        trickle(|framed| framed, 39_000, ms(9_000_000)).await,
        stalled,
        "a burst buys no time"
    );
    assert_eq!(trickle(|framed| framed, 1000, ms(3000)).await, (Ok(40_000), 120));
    assert_eq!(
        trickle(|framed| framed.min_progress(0, ms(1)), 39_000, ms(90_000)).await,
        (Ok(40_000), 90)
    );
}

#[tokio::test(start_paused = true)]
async fn each_frame_has_its_own_time() {
    let (near, mut far) = tokio::io::duplex(64);
    tokio::spawn(async move {
        far.write_all(&[1, 0]).await.unwrap();
        for _ in 0..5 {
            tokio::time::sleep(ms(20_000)).await;
            far.write_all(&[0, 0, 7, 1, 0]).await.unwrap();
        }
    });
    let mut frames = Framed::new(near);
    for _ in 0..5 {
        assert_eq!(frames.recv_bytes().await.unwrap().unwrap(), [7][..]);
    }
}

#[tokio::test]
async fn an_error_names_tls_or_a_proxy_header_where_the_bytes_look_like_one() {
    for (bytes, hint) in [
        (&b"\x15\x03\x03\0\x02\x02\x32"[..], "speak TLS"),
        (b"\x16\x03\x01\x07\0\x01", "speak TLS"),
        (b"PROXY TCP4 ", "PROXY header"),
        (b"\r\n\r\n\0\r\nQUIT\n", "PROXY header"),
    ] {
        assert_says(Framed::new(bytes).recv_bytes().await.unwrap_err(), &[hint]);
    }
}
