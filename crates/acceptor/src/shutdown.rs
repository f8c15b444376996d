use std::fmt;
use std::net::SocketAddr;

/// How the shutdown of a [`Server`](crate::Server) went.
///
/// ```text
/// shut down: 12 connections finished, and 2 were cut off: 10.0.0.7:50312, 10.0.0.9:41166
/// ```
#[derive(Debug, Clone)]
pub struct ShutdownReport<P = SocketAddr> {
    pub(crate) finished: usize,
    pub(crate) cut_off: Vec<P>,
}

impl<P> ShutdownReport<P> {
    /// How many connections were open when it began, and ended in time.
    pub fn finished(&self) -> usize {
        self.finished
    }

    /// The peers whose greetings or handlers were cancelled at the
    /// [drain timeout](crate::Server::drain_timeout).
    pub fn cut_off(&self) -> &[P] {
        &self.cut_off
    }
}

impl<P: fmt::Display> fmt::Display for ShutdownReport<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;

        let Self { finished, cut_off } = self;
        let plural = if *finished == 1 { "" } else { "s" };
        write!(f, "shut down: {finished} connection{plural} finished")?;
        let Some((first, rest)) = cut_off.split_first() else { return Ok(()) };
        let verb = if rest.is_empty() { "was" } else { "were" };
        write!(f, ", and {} {verb} cut off: {first}", cut_off.len())?;
        rest.iter().take(SHOWN - 1).try_for_each(|peer| write!(f, ", {peer}"))?;
        if cut_off.len() > SHOWN { f.write_str(", …") } else { Ok(()) }
    }
}
