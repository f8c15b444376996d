use std::time::Duration;
use std::{fmt, io};

use musterpoint_socket::EndpointError;
use musterpoint_util::{IoCause, debug_as_display};

use crate::Outcome;
use crate::machine::Address;

/// A connection that could not be made.
///
/// ```text
/// timed out connecting to localhost:29500 after 2.0s and 9 attempts
///   127.0.0.1:29500: Connection refused (os error 111)
///   [::1]:29500: Connection refused (os error 111)
///   likely cause: nothing listens on that port; the server has not started, or uses another port
/// ```
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Cause);

debug_as_display!(Error);

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The endpoint is malformed, or is one that can only be listened on.
    InvalidEndpoint,
    /// The connector's settings are impossible.
    InvalidSettings,
    /// The deadline passed.
    TimedOut,
    /// Trying again could not help, or retries are off.
    Failed,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Endpoint(EndpointError),
    #[error("invalid connector settings: {0}")]
    Settings(&'static str),
    #[error("{0}")]
    GaveUp(Box<Attempts>, #[source] Option<IoCause>),
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Cause::Endpoint(_) => ErrorKind::InvalidEndpoint,
            Cause::Settings(_) => ErrorKind::InvalidSettings,
            Cause::GaveUp(report, _) if report.timed_out => ErrorKind::TimedOut,
            Cause::GaveUp(..) => ErrorKind::Failed,
        }
    }

    /// How many attempts were begun. One is a look-up of an endpoint and a race of its addresses.
    pub fn attempts(&self) -> u32 {
        self.report().map_or(0, |report| report.attempts)
    }

    /// The time spent.
    pub fn elapsed(&self) -> Duration {
        self.report().map_or(Duration::ZERO, |report| report.elapsed)
    }

    /// The last result of each address, and of each look-up that failed.
    ///
    /// Endpoints are in the order in which they were tried, and each one's newest result is last.
    ///
    /// ```no_run
    /// # async fn run() -> std::io::Result<()> {
    /// if let Err(error) = musterpoint_connector::connect("localhost:7000").await {
    ///     for outcome in error.outcomes() {
    ///         println!("{:?} in {:?}: {}", outcome.addr(), outcome.step(), outcome.error());
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn outcomes(&self) -> &[Outcome] {
        self.report().map_or(&[], |report| &report.outcomes)
    }

    fn report(&self) -> Option<&Attempts> {
        if let Cause::GaveUp(report, _) = &self.0 { Some(report) } else { None }
    }
}

impl From<Attempts> for Error {
    fn from(report: Attempts) -> Self {
        let last = report.outcomes.last().map(|last| io::Error::from(last.error.kind()).into());
        Self(Cause::GaveUp(Box::new(report), last))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.kind(), error.outcomes().last()) {
            (ErrorKind::TimedOut, _) => io::ErrorKind::TimedOut,
            (_, Some(last)) => last.error.kind(),
            (ErrorKind::Failed, None) => io::ErrorKind::NotFound,
            (_, None) => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

#[derive(Debug)]
pub(crate) struct Attempts {
    /// The endpoints, or the name that stands for them.
    pub(crate) name: String,
    /// Why a name has no endpoints, or why they may be out of date.
    pub(crate) remark: Option<String>,
    pub(crate) timed_out: bool,
    pub(crate) attempts: u32,
    pub(crate) elapsed: Duration,
    pub(crate) outcomes: Vec<Outcome>,
}

impl fmt::Display for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, attempts, elapsed, outcomes, .. } = self;
        let verb = if self.timed_out { "timed out connecting" } else { "failed to connect" };
        let plural = if *attempts == 1 { "" } else { "s" };
        write!(f, "{verb} to {name} after {elapsed:.1?} and {attempts} attempt{plural}")?;
        for outcome in outcomes {
            let endpoint = outcome.endpoint();
            let is_only_one = *name == endpoint.to_string();
            let is_address = match outcome.addr {
                Some(Address::Tcp(addr)) => Some(addr) == endpoint.socket_addr(),
                other => other.is_some(),
            };
            match is_only_one || is_address {
                true => write!(f, "\n  {outcome}")?,
                false => write!(f, "\n  {endpoint}: {outcome}")?,
            }
        }

        self.remark.iter().try_for_each(|remark| write!(f, "\n  {remark}"))?;

        // The address that got furthest says most about the server, unless it only redirected.
        let furthest = outcomes.iter().max_by_key(|outcome| {
            let is_refused = outcome.error.kind() == io::ErrorKind::ConnectionRefused;
            (!outcome.is_redirect(), outcome.step as u8, is_refused)
        });
        match furthest.and_then(Outcome::likely_cause) {
            Some(cause) => write!(f, "\n  likely cause: {cause}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::*;
    use std::sync::Arc;

    use super::*;
    use crate::Step;

    fn likely_cause(results: &[(Step, io::ErrorKind)]) -> Option<String> {
        let outcome = |&(step, kind): &(Step, io::ErrorKind)| Outcome {
            endpoint: "host:1".parse().unwrap(),
            addr: None,
            step,
            error: Arc::new(kind.into()),
        };
        let report = Attempts {
            name: "host:1".into(),
            remark: None,
            timed_out: true,
            attempts: 1,
            elapsed: Duration::ZERO,
            outcomes: results.iter().map(outcome).collect(),
        };
        report.to_string().split_once("likely cause: ").map(|(_, cause)| cause.to_owned())
    }

    #[test]
    fn each_failure_has_its_likely_cause() {
        for (step, kind, cause) in [
            (Step::Lookup, TimedOut, "DNS server is down"),
            (Step::Lookup, NotFound, "misspelt"),
            (Step::Connect, ConnectionRefused, "nothing listens"),
            (Step::Connect, TimedOut, "drops the packets"),
            (Step::Connect, HostUnreachable, "no route"),
            (Step::Connect, AddrNotAvailable, "no free port"),
            (Step::Connect, PermissionDenied, "forbids it"),
            (Step::Greeting, TimedOut, "frozen"),
            (Step::Greeting, UnexpectedEof, "does not admit"),
        ] {
            assert!(likely_cause(&[(step, kind)]).unwrap().contains(cause), "{step:?} {kind}");
        }
        assert_eq!(likely_cause(&[(Step::Lookup, InvalidInput)]), None);
    }

    #[test]
    fn the_address_that_got_furthest_gives_the_cause() {
        let (stalled, refused) = ((Step::Greeting, TimedOut), (Step::Connect, ConnectionRefused));
        assert_eq!(likely_cause(&[stalled, refused]), likely_cause(&[stalled]));
        assert_eq!(likely_cause(&[refused, (Step::Connect, TimedOut)]), likely_cause(&[refused]));
    }
}
