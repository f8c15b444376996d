//! The buffers of a turn. They belong to the thread, so an idle connection has none.

use std::cell::Cell;

use bytes::BufMut;
use musterpoint_proto::server::Output;
use musterpoint_util::RecvBuffer;

/// A leftover up to this size moves back to the thread's buffer, where a whole read fits behind it.
const MAX_MOVED: usize = 4 << 10;

thread_local! {
    static SPARE: Cell<Option<Box<Buffers>>> = const { Cell::new(None) };
}

/// Either a thread's buffers, or what a connection has left over between its turns.
#[derive(Default)]
pub(super) struct Buffers {
    pub(super) input: RecvBuffer,
    pub(super) output: Output,
}

impl Buffers {
    /// Lends this thread's buffers to `turn`, which must leave them empty.
    ///
    /// They are taken out meanwhile, so a panic drops them instead of passing one client's bytes on
    /// to the next.
    #[inline]
    pub(super) fn with_thread_local<T>(turn: impl FnOnce(&mut Self) -> T) -> T {
        let new = || Box::new(Self { input: RecvBuffer::for_bulk(), output: Output::default() });
        let mut buffers = SPARE.take().unwrap_or_else(new);
        let result = turn(&mut buffers);
        SPARE.set(Some(buffers).filter(|buffers| buffers.is_empty()));
        result
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.input.unread().is_empty() && self.output.is_empty()
    }

    /// Moves the unread input to `to` if that is cheap. `to` must have none.
    pub(super) fn move_short_input(&mut self, to: &mut RecvBuffer) {
        let unread = self.input.unread();
        if self.input.capacity().max(unread.len()) <= MAX_MOVED
            && let Ok(mut room) = to.room(unread.len())
        {
            room.put_slice(unread);
            self.input = RecvBuffer::default();
        }
    }
}

/// Moves all unread bytes of `input` into `buffer`, which becomes a connection's own.
pub(super) fn take_unread(input: &mut RecvBuffer, mut buffer: Vec<u8>) -> RecvBuffer {
    buffer.extend_from_slice(input.lend(0..input.unread().len()));
    RecvBuffer::from_vec(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_byte_of_a_turn_that_panics_reaches_the_next() {
        let panicked = std::panic::catch_unwind(|| {
            Buffers::with_thread_local(|buffers| {
                buffers.input.room(6).unwrap().put_slice(b"secret");
                panic!("as a fault in a turn would");
            })
        });
        assert!(panicked.is_err());
        Buffers::with_thread_local(|buffers| assert_eq!(buffers.input.unread(), b""));
    }
}
