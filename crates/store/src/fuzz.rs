//! Entry points for the fuzzer, which need the private decoders and state.

use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};

use crate::state::{Input, Output, SessionId, State};
use crate::wire::group::{Call, Collective, Departure, Join, Process, encode};
use crate::wire::reply::{Shape, Values};
use crate::wire::{Fields, Limits, news, op, put_field, reply, request};

const LIMITS: Limits = Limits { key_len: 32, value_len: 64, keys: 8, request_len: 256 };

struct Peer {
    session: SessionId,
    decoder: request::Decoder,
    input: Vec<u8>,
}

impl Peer {
    fn open(state: &mut State) -> Self {
        let session = state.open(([127, 0, 0, 1], 1).into());
        Self { session, decoder: request::Decoder::default(), input: Vec::new() }
    }

    /// Gives the replies, and whether the connection is still open.
    fn send(&mut self, state: &mut State, bytes: &[u8], now: Instant) -> (Vec<u8>, bool) {
        self.input.extend(bytes);
        let (mut replies, mut out) = (Vec::new(), Output::default());
        loop {
            let turn = state.take_turn(
                self.session,
                &mut self.decoder,
                Input::Borrowed(&self.input),
                &mut out,
                now,
            );
            while !out.is_empty() {
                let pending = out.pending().concat();
                out.advance(pending.len());
                replies.extend(pending);
            }
            let Ok(progress) = turn else { return (replies, false) };
            self.input.drain(..progress.consumed);
            if let Some(needed) = progress.needed {
                assert!(self.input.len() < needed && needed <= LIMITS.request_len);
                return (replies, true);
            }
        }
    }
}

/// Any bytes get the same replies however they are split.
pub fn requests(piece_len: usize, bytes: &[u8]) {
    let now = Instant::now();
    let [whole, pieced] = [bytes.len().max(1), piece_len.max(1)].map(|len| {
        let mut state = State::new(LIMITS, 4096, now);
        let (mut peer, mut replies) = (Peer::open(&mut state), Vec::new());
        for piece in bytes.chunks(len) {
            let (more, is_open) = peer.send(&mut state, piece, now);
            replies.extend(more);
            if !is_open {
                break;
            }
        }
        // A group's token is random, and so is the length of its encoding.
        (state.status(now), (!bytes.contains(&op::GROUP)).then_some(replies))
    });
    assert_eq!(whole, pieced);
}

/// Well-formed requests in any order from several clients stay within the memory limit, and leave
/// nothing behind but keys and queues.
pub fn clients(steps: &[[u8; 3]]) {
    const MAX_MEMORY: usize = 2000;
    const HELLO: [u8; 5] = [op::HELLO, 1, 0, 0, 0];

    let (now, mut peers) = (Instant::now(), [const { None }; 4]);
    let mut state = State::new(LIMITS, MAX_MEMORY, now);
    for &[who, what, argument] in steps {
        let slot: &mut Option<Peer> = &mut peers[usize::from(who % 4)];
        let hello = if slot.is_none() { &HELLO[..] } else { &[] };
        let peer = slot.get_or_insert_with(|| Peer::open(&mut state));
        if !peer.send(&mut state, &[hello, &well_formed(what, argument)].concat(), now).1 {
            state.close(peer.session, Departure::Disconnected, now);
            *slot = None;
        }
        // A group's result is briefly held beside the contributions that it is made of.
        assert!(state.totals(now).memory_bytes <= 2 * MAX_MEMORY);
    }
    peers.into_iter().flatten().for_each(|peer| state.close(peer.session, Departure::Silent, now));
    assert!(state.status(now).waits.is_empty() && state.totals(now).groups == 0);
    state.reset();
    assert_eq!(state.totals(now).memory_bytes, 0);
}

fn well_formed(what: u8, argument: u8) -> Vec<u8> {
    let [a, b, c] = [argument % 3, argument / 3 % 3, argument / 9 % 4];
    let (key, other, number) = ([b'0' + a], [b'0' + b], u64::from(c).to_le_bytes());
    let request = |start: &[u8], fields: &[&[u8]], end: &[u8]| {
        let mut request = start.to_vec();
        fields.iter().for_each(|field| put_field(&mut request, &[field]));
        [&request, end].concat()
    };
    let list = |opcode: u8, count: u64| [&[opcode][..], &count.to_le_bytes()].concat();
    let call = |call: Call| request(&[op::GROUP], &[&encode(&call)], &[]);
    match what % 27 {
        opcode @ (op::SET | op::APPEND | op::QUEUE_PUSH) => {
            request(&[opcode], &[&key, &other], &[])
        }
        opcode @ (op::GET | op::DELETE_KEY | op::QUEUE_POP | op::QUEUE_LEN) => {
            request(&[opcode], &[&key], &[])
        }
        opcode @ (op::ADD | op::BARRIER) => request(&[opcode], &[&key], &number),
        opcode @ (op::CHECK | op::WAIT | op::MULTI_GET) => {
            request(&list(opcode, 2), &[&key, &other], &[])
        }
        op::MULTI_SET => request(&list(op::MULTI_SET, 1), &[&key, b"text"], &[]),
        op::COMPARE_SET => request(&[op::COMPARE_SET], &[&key, b"", &other], &[]),
        op::PING => vec![op::PING; 5],
        19 => vec![op::STATUS],
        20 => call(Call::Join(Join {
            group: (argument / 128).to_string(),
            size: usize::from(a) + 1,
            rank: (c < 3).then_some(c.into()),
            card: vec![0; b.into()].into(),
            process: Process { host: String::new(), pid: 0 },
            hosts_store: b == 2,
            silence: Duration::ZERO,
            window: 0,
        })),
        21 => call(Call::Contribute(
            [Collective::Barrier, Collective::Mesh][usize::from(a / 2)],
            vec![0; b.into()].into(),
        )),
        22 => call(Call::More),
        23 => call(Call::RollCall),
        24 => call(Call::GiveUp),
        25 => call(Call::Abort(String::new())),
        26 => call(Call::Leave),
        opcode => vec![opcode],
    }
}

/// Any bytes, read as replies of any shapes, give the same replies however they are split.
pub fn replies(shapes: &[u8], piece_len: usize, bytes: &[u8]) {
    let shape = |code: u8| {
        let values = [Values::Exactly(0), Values::Exactly(2), Values::Counted, Values::Popped];
        Shape { verdict: code & 4 != 0, tail: 1, ..Shape::values(values[usize::from(code & 3)]) }
    };
    let [whole, pieced] = [bytes.len().max(1), piece_len.max(1)].map(|len| {
        let (mut decoder, mut input, mut replies) =
            (reply::Decoder::new(1 << 12), BytesMut::new(), Vec::new());
        for piece in bytes.chunks(len) {
            input.extend_from_slice(piece);
            while let Some(&code) = shapes.get(replies.len()) {
                match decoder.decode(&mut input, shape(code)) {
                    Ok(Some(reply)) => replies.push(reply),
                    Ok(None) => break,
                    Err(_) => return (replies, false),
                }
            }
        }
        (replies, true)
    });
    assert_eq!(whole, pieced);
    whole.0.iter().flatten().for_each(|reply| assert!(Fields(reply).count() <= reply.len() / 8));
}

/// Whatever a member decodes can be used, and shown on a terminal.
pub fn group_news(size: usize, fields: &[&[u8]]) {
    let mut decoder = news::Decoder::new(size);
    for field in fields {
        let shown = match decoder.decode(Bytes::copy_from_slice(field)) {
            Err(_) => return,
            Ok(news::Step::News(news::News::Result(gathered))) => {
                return assert_eq!(gathered.iter().count(), size);
            }
            Ok(news::Step::News(news::News::Attendance(seen))) => {
                format!("{seen} {}", seen.present())
            }
            Ok(_) => decoder.take_failure().map(|failure| failure.to_string()).unwrap_or_default(),
        };
        assert!(!shown.contains(char::is_control));
    }
}
