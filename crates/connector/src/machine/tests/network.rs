//! A network with no sockets and no clock. Host `n` is at port `n`, and is named `host-n`.

use std::io::ErrorKind::{self, *};

use super::*;

/// What an address does with a dial that starts at a given time.
#[derive(Debug, Clone, Copy)]
pub(super) enum Host {
    Silent,
    Fails(ErrorKind),
    Answers { after: Duration },
    Greets { after: Duration },
    GreetingFails(ErrorKind),
    GreetingStalls,
    Redirects(Option<usize>),
    Late { up_at: Duration, before: Option<ErrorKind> },
}

#[derive(Debug, Default)]
pub(super) struct Run {
    pub(super) winner: Option<usize>,
    pub(super) timed_out: bool,
    pub(super) elapsed: Duration,
    pub(super) attempts: Vec<Duration>,
    pub(super) greeted: Vec<usize>,
    pub(super) reports: usize,
    pub(super) most_pending: usize,
    pub(super) outcomes: Vec<Outcome>,
}

enum Answer {
    Refused(ErrorKind),
    Connected,
    Greeted(io::Result<()>),
}

pub(super) fn addr(host: usize) -> SocketAddr {
    ([127, 0, 0, 1], host as u16).into()
}

pub(super) fn endpoint(host: usize) -> Endpoint {
    Endpoint::new(&format!("host-{host}"), host as u16).unwrap()
}

/// Connects to one name that has the addresses of all `hosts`.
pub(super) fn simulate(policy: Policy, hosts: &[Host]) -> Run {
    run(policy, hosts, 1, |_| (0..hosts.len()).map(addr).collect())
}

/// Connects to a list that names the first `listed` of `hosts`.
pub(super) fn simulate_list(policy: Policy, hosts: &[Host], listed: usize) -> Run {
    run(policy, hosts, listed, |endpoint| vec![addr(endpoint.port().into())])
}

pub(super) fn run(
    policy: Policy,
    hosts: &[Host],
    listed: usize,
    resolve: impl Fn(&Endpoint) -> Vec<SocketAddr>,
) -> Run {
    let start = Instant::now();
    let mut machine = Machine::new(policy, &Vec::from_iter((0..listed).map(endpoint)), start);
    let (mut now, mut run) = (start, Run::default());
    let mut answers: Vec<(Instant, StepId, usize, Answer)> = Vec::new();
    let mut pending = Vec::new();
    for _ in 0..100_000 {
        run.elapsed = now - start;
        pending.retain(|&id| machine.pending_step(id).is_some());
        run.most_pending = run.most_pending.max(pending.len());
        let wake_at = match machine.next_action(now) {
            Action::WaitUntil(wake_at) => wake_at,
            Action::Resolve(id, endpoint) => {
                run.attempts.push(run.elapsed);
                machine
                    .resolved(id, Ok(resolve(&endpoint).into_iter().map(Address::Tcp).collect()));
                continue;
            }
            Action::Dial(id, addr) => {
                let host = usize::from(addr.tcp().unwrap().port());
                let answer = hosts[host].answer_dial(run.elapsed);
                answers.extend(answer.map(|(delay, answer)| (now + delay, id, host, answer)));
                pending.push(id);
                continue;
            }
            Action::ReportWaiting => {
                run.reports += 1;
                continue;
            }
            Action::GiveUp { timed_out } => {
                return Run { timed_out, outcomes: machine.outcomes(now), ..run };
            }
        };
        assert!(wake_at > now, "a wait that is already over would spin");
        answers.retain(|&(_, id, ..)| machine.pending_step(id).is_some());
        answers.sort_by_key(|&(at, ..)| at);
        if answers.first().is_none_or(|&(at, ..)| at > wake_at) {
            now = wake_at;
            continue;
        }
        let (at, id, host, answer) = answers.remove(0);
        now = at;
        match answer {
            Answer::Refused(kind) => machine.dial_failed(id, kind.into()),
            Answer::Connected => {
                machine.connected(id, now).unwrap();
                run.greeted.push(host);
                let answer = hosts[host].answer_greeting();
                answers.extend(answer.map(|(delay, answer)| (now + delay, id, host, answer)));
            }
            Answer::Greeted(Err(error)) => machine.greeting_failed(id, error, now),
            Answer::Greeted(Ok(())) => {
                return Run { winner: Some(host), elapsed: now - start, ..run };
            }
        }
    }
    panic!("the machine did not finish");
}

impl Host {
    pub(super) const UP: Self = Self::Answers { after: ms(1) };
    pub(super) const DOWN: Self = Self::Fails(ConnectionRefused);

    fn answer_dial(self, at: Duration) -> Option<(Duration, Answer)> {
        Some(match self {
            Self::Silent => return None,
            Self::Late { up_at, before } if at < up_at => (ms(1), Answer::Refused(before?)),
            Self::Fails(kind) => (ms(1), Answer::Refused(kind)),
            Self::Answers { after } => (after, Answer::Connected),
            _ => (ms(1), Answer::Connected),
        })
    }

    fn answer_greeting(self) -> Option<(Duration, Answer)> {
        let (delay, result) = match self {
            Self::GreetingStalls => return None,
            Self::Greets { after } => (after, Ok(())),
            Self::GreetingFails(kind) => (ms(0), Err(kind.into())),
            Self::Redirects(None) => (ms(0), Err(Redirect::next().into())),
            Self::Redirects(Some(host)) => (ms(0), Err(Redirect::to(endpoint(host)).into())),
            _ => (ms(0), Ok(())),
        };
        Some((delay, Answer::Greeted(result)))
    }
}
