//! Catches the signals that a launcher acts on.

use std::io;
use std::task::{Context, Poll};

use nix::sys::signal::Signal::{self, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

use crate::supervisor::Request;

pub(crate) struct Signals(Vec<(Request, unix::Signal)>);

impl Signals {
    pub(crate) fn catch(stop_signals: &[Signal]) -> io::Result<Self> {
        let others = [SIGUSR1, SIGUSR2].map(|signal| (signal, Request::Forward(signal)));
        let others = others.into_iter().chain([(SIGTSTP, Request::Suspend)]);
        let caught = (stop_signals.iter().map(|&signal| (signal, Request::Stop(signal))))
            .chain(others.filter(|(signal, _)| !stop_signals.contains(signal)))
            .map(|(signal, request)| {
                Ok((request, unix::signal(SignalKind::from_raw(signal as i32))?))
            });
        Ok(Self(caught.collect::<io::Result<_>>()?))
    }

    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Request> {
        let mut caught = self.0.iter_mut();
        let ready = caught.find_map(|(request, s)| s.poll_recv(cx).is_ready().then_some(*request));
        ready.map_or(Poll::Pending, Poll::Ready)
    }
}
