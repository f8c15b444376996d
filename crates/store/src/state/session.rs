//! What the store remembers of one connection.

use std::net::SocketAddr;
use std::task::Waker;

use bytes::Bytes;

use super::Output;
use super::waits::WaitId;
use crate::wire::YES;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SessionId(pub(super) u32);

#[derive(Debug)]
pub(super) struct Session {
    pub(super) peer: SocketAddr,
    /// The nonce of the first PING, for which PyTorch's client and ours use their process id.
    pub(super) pid: Option<u32>,
    /// Whether it has done more than look at the status.
    pub(super) is_client: bool,
    /// Whether it has sent HELLO.
    pub(super) is_extended: bool,
    pub(super) waits: Vec<WaitId>,
    /// Waits that are over, and whose replies the connection has yet to collect.
    released: u32,
    /// Messages from its group, likewise.
    mail: Vec<Bytes>,
    pub(super) waker: Waker,
}

impl Session {
    pub(super) fn new(peer: SocketAddr) -> Self {
        let (waits, mail, waker) = (Vec::new(), Vec::new(), Waker::noop().clone());
        Self {
            peer,
            pid: None,
            is_client: false,
            is_extended: false,
            waits,
            released: 0,
            mail,
            waker,
        }
    }

    pub(super) fn release(&mut self, id: WaitId) {
        self.waits.retain(|&pending| pending != id);
        self.released += 1;
        self.waker.wake_by_ref();
    }

    pub(super) fn post(&mut self, message: Bytes) {
        self.mail.push(message);
        self.waker.wake_by_ref();
    }

    /// Moves what others have left for this connection into its output.
    #[inline]
    pub(super) fn collect(&mut self, out: &mut Output) {
        for _ in 0..std::mem::take(&mut self.released) {
            out.raw().push(YES);
        }
        if !self.mail.is_empty() {
            self.mail.drain(..).for_each(|message| out.put_value(Some(&message)));
        }
    }
}
