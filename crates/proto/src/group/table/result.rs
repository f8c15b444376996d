//! Builds the results of a collective from the members' values, without copying large ones.

use bytes::Bytes;

use crate::connection::outgoing::Rope;
use crate::group::gathered::encode_lengths;
use crate::memory::ledger::Ledger;

/// Values up to this size are joined, so that a member is not sent thousands of tiny parts.
const MAX_JOINED: usize = 1 << 10;

/// Makes a contribution count against the memory limit for as long as a result refers to it.
///
/// Gives the bytes that its round must count instead, since a small one is copied into the result.
pub(super) fn count(value: Bytes, ledger: &Ledger) -> (Bytes, usize) {
    match value.len() {
        len @ ..=MAX_JOINED => (value, len),
        _ => (ledger.share(value), 0),
    }
}

/// Every rank's value.
pub(super) fn gather(values: &[Bytes], ledger: &Ledger) -> Rope {
    build(encode_lengths(values.iter().map(|value| (1, value.len()))), values, ledger)
}

/// The value of `rank` alone. Every other rank's reads as empty.
pub(super) fn only(rank: usize, values: &[Bytes], ledger: &Ledger) -> Rope {
    let runs = [(rank, 0), (1, values[rank].len()), (values.len() - rank - 1, 0)];
    build(encode_lengths(runs), &values[rank..=rank], ledger)
}

fn build(mut joined: Vec<u8>, values: &[Bytes], ledger: &Ledger) -> Rope {
    let mut parts = Vec::new();
    let seal = |joined: &mut Vec<u8>| {
        (!joined.is_empty()).then(|| ledger.share(std::mem::take(joined).into_boxed_slice()))
    };
    for value in values {
        if value.len() <= MAX_JOINED {
            joined.extend_from_slice(value);
        } else {
            parts.extend(seal(&mut joined));
            parts.push(value.clone());
        }
    }
    parts.extend(seal(&mut joined));
    Rope::new(parts)
}
