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
        let stops = stop_signals.iter().map(|&signal| (signal, Request::Stop(signal)));
        let others = [SIGUSR1, SIGUSR2].map(|signal| (signal, Request::Forward(signal)));
        let others = others.into_iter().chain([(SIGTSTP, Request::Suspend)]);
        let others = others.filter(|(signal, _)| !stop_signals.contains(signal));
        // One that is ignored, as under `nohup`, stays so. But a shell ignores SIGINT and SIGQUIT for
        // every command that it starts with `&`, and scripts still stop a launcher with them.
        let own = tree::info(Pid::this());
        let is_wanted = |&(signal, _): &(Signal, Request)| {
            [SIGINT, SIGQUIT].contains(&signal)
                || !own.as_ref().is_some_and(|own| own.ignores(signal))
        };
        let caught = stops.chain(others).filter(is_wanted).map(|(signal, request)| {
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
