//! Catches the signals that a launcher acts on.

use std::io;
use std::task::{Context, Poll};

use nix::sys::signal::Signal::{self, SIGINT, SIGQUIT, SIGTSTP, SIGUSR1, SIGUSR2};
use nix::unistd::Pid;
use tokio::signal::unix::{self, SignalKind};

use super::tree;
use crate::supervisor::Request;

pub(crate) struct Signals(Vec<(Request, unix::Signal)>);

impl Signals {
    pub(crate) fn catch(stop_signals: &[Signal]) -> io::Result<Self> {
        let others = [SIGUSR1, SIGUSR2].map(|signal| (signal, Request::Forward(signal)));
        let others = others.into_iter().chain([(SIGTSTP, Request::Suspend)]);
        // As under `nohup`. A shell ignores the other two for every command that it starts with `&`.
        let own = tree::info(Pid::this());
        let is_wanted = |signal: &&Signal| {
            [SIGINT, SIGQUIT].contains(signal)
                || !own.as_ref().is_some_and(|own| own.ignores(**signal))
        };
        let caught = (stop_signals
            .iter()
            .filter(is_wanted)
            .map(|&signal| (signal, Request::Stop(signal))))
        .chain(others.filter(|(signal, _)| !stop_signals.contains(signal)))
        .map(|(signal, request)| Ok((request, unix::signal(SignalKind::from_raw(signal as i32))?)));
        Ok(Self(caught.collect::<io::Result<_>>()?))
    }

    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Request> {
        let mut caught = self.0.iter_mut();
        let ready = caught.find_map(|(request, s)| s.poll_recv(cx).is_ready().then_some(*request));
        ready.map_or(Poll::Pending, Poll::Ready)
    }
}
