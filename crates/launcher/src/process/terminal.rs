//! Lends the terminal to one worker, as a shell does to its foreground job.

use std::io;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

/// Makes `group` the foreground of the terminal on stdin, if there is one and it is ours to lend.
pub(crate) fn lend(group: Pid) {
    if pass(getpgrp(), group) {
        // It may have tried to read already, and been stopped for that.
        _ = killpg(group, Signal::SIGCONT);
    }
}

/// Gives whether `group` had the terminal.
pub(crate) fn take_back(group: Pid) -> bool {
    pass(group, getpgrp())
}

/// Lets this thread use the terminal while it is lent, and gives the signal mask that it had.
pub(crate) fn allow_in_background() -> nix::Result<SigSet> {
    SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK)
}

fn pass(from: Pid, to: Pid) -> bool {
    tcgetpgrp(io::stdin()) == Ok(from)
        && allow_in_background()
            .and_then(|mask| tcsetpgrp(io::stdin(), to).and(mask.thread_set_mask()))
            .is_ok()
}
