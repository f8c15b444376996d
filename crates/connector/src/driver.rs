//! Carries out the machine's actions with real sockets and timers.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt, future};
use musterpoint_socket::internal::{endpoints_of, order_addresses};
use musterpoint_socket::{AnyStream, Endpoint, Family, Resolver, SocketStream, SystemResolver};
use musterpoint_util::expiry;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::destination::Destination;
use crate::dial;
use crate::error::Attempts;
use crate::machine::{Action, Address, Machine, StepId};
use crate::{Connector, Error, Step};

/// After each step that fails, `on_failure` can ask what every address has done so far.
pub(crate) fn run<S: SocketStream, T, Greeting>(
    connector: &Connector,
    destination: &mut Destination,
    greet: impl FnMut(S, Endpoint) -> Greeting,
    on_failure: impl FnMut(&dyn Fn() -> Error),
) -> impl Future<Output = Result<T, Error>>
where
    Greeting: Future<Output = io::Result<T>>,
{
    let span = tracing::debug_span!("connect", endpoint = %destination);
    drive(connector, destination, greet, on_failure).instrument(span)
}

async fn drive<S: SocketStream, T, Greeting>(
    connector: &Connector,
    endpoints: &mut Destination,
    mut greet: impl FnMut(S, Endpoint) -> Greeting,
    mut on_failure: impl FnMut(&dyn Fn() -> Error),
) -> Result<T, Error>
where
    Greeting: Future<Output = io::Result<T>>,
{
    let family = connector.usable_family();
    let mut now = Instant::now().into_std();
    endpoints.refresh();
    let mut machine = Machine::new(connector.policy, endpoints.first(), now);
    if endpoints.is_followed() {
        machine.follow(endpoints.first(), endpoints.is_known(), now);
        on_failure(&|| report(&machine, endpoints, false, now));
    }
    let mut in_flight = InFlight { lookups: Vec::new(), dials: Vec::new(), greetings: Vec::new() };
    loop {
        let wake_at = match machine.next_action(now) {
            Action::WaitUntil(wake_at) => wake_at,
            Action::Resolve(id, endpoint) => {
                match endpoint.socket_addr() {
                    Some(addr) => machine.resolved(id, literal(addr, family).map(over_tcp)),
                    None if endpoint.path().is_some() => {
                        // A redirect may name one although the caller takes none.
                        let checked = endpoints_of::<S>(&endpoint).map_err(io::Error::from);
                        machine.resolved(id, checked.map(|_| vec![Address::Unix]));
                    }
                    None => in_flight.lookups.push((id, look_up(connector, &endpoint))),
                }
                continue;
            }
            Action::Dial(id, Address::Tcp(addr)) => {
                in_flight.dials.push((id, dial::tcp(connector, addr).map_ok(Into::into).boxed()));
                continue;
            }
            Action::Dial(id, Address::Unix) => {
                let path = machine.endpoint(id).and_then(Endpoint::path).map(Path::to_owned);
                in_flight.dials.extend(path.map(|path| (id, dial::unix(path).boxed())));
                continue;
            }
            Action::ReportWaiting => {
                let outcomes = machine.outcomes(now).into_iter().map(|o| o.to_string());
                let outcomes: Vec<_> = outcomes.chain(endpoints.remark().map(Into::into)).collect();
                tracing::warn!(
                    endpoint = %endpoints,
                    attempts = machine.attempts(),
                    elapsed = %format_args!("{:.1?}", machine.elapsed(now)),
                    last = %outcomes.join("; "),
                    "still waiting to connect",
                );
                continue;
            }
            Action::GiveUp { timed_out } => {
                return Err(report(&machine, endpoints, timed_out, now));
            }
        };

        in_flight.prune(&machine);
        if in_flight.is_empty() && !endpoints.is_followed() {
            sleep_until(wake_at.into()).await;
            now = Instant::now().into_std();
            continue;
        }
        // If the process was paused past `wake_at`, several results may have arrived in time. The
        // machine would discard them on seeing the clock, so it gets them all first.
        let mut timer = pin!(expiry(wake_at.into()));
        loop {
            let event = poll_fn(|cx| match in_flight.poll(cx) {
                Poll::Pending if now < wake_at && endpoints.poll_change(cx).is_ready() => {
                    Poll::Ready(Completion::Listed)
                }
                Poll::Pending => timer.as_mut().poll(cx).map(|()| Completion::Timer),
                finished => finished,
            });
            let event = event.await;
            let timer_fired = matches!(event, Completion::Timer);
            let has_failed = matches!(
                event,
                Completion::Listed
                    | Completion::Resolved(_, Err(_))
                    | Completion::Dialed(_, Err(_))
                    | Completion::Greeted(_, Err(_))
            );
            now = Instant::now().into_std();
            match event {
                Completion::Timer => {}
                Completion::Listed => machine.follow(endpoints.first(), endpoints.is_known(), now),
                Completion::Resolved(id, found) => machine.resolved(id, found.map(over_tcp)),
                Completion::Dialed(id, Err(error)) => machine.dial_failed(id, error),
                Completion::Dialed(id, Ok(stream)) => {
                    if let Some(endpoint) = machine.connected(id, now) {
                        let greeting = greet(S::from_any(stream), endpoint.clone());
                        in_flight.greetings.push((id, Box::pin(greeting)));
                    }
                }
                Completion::Greeted(id, Err(error)) => machine.greeting_failed(id, error, now),
                Completion::Greeted(_, Ok(greeted)) => return Ok(greeted),
            }
            if has_failed {
                on_failure(&|| report(&machine, endpoints, false, now));
            }
            in_flight.prune(&machine);
            if timer_fired || now < wake_at || in_flight.is_empty() {
                break;
            }
        }
    }
}

fn report(
    machine: &Machine,
    endpoints: &Destination,
    timed_out: bool,
    now: std::time::Instant,
) -> Error {
    let (attempts, elapsed, outcomes) =
        (machine.attempts(), machine.elapsed(now), machine.outcomes(now));
    let (name, remark) = (endpoints.to_string(), endpoints.remark().map(Into::into));
    Attempts { name, remark, timed_out, attempts, elapsed, outcomes }.into()
}

fn look_up(connector: &Connector, endpoint: &Endpoint) -> Lookup {
    let resolver: &dyn Resolver = connector.resolver.as_deref().unwrap_or(&SystemResolver);
    let (family, port) = (connector.usable_family(), endpoint.port());
    let lookup = resolver.resolve(&endpoint.host());
    lookup.and_then(move |found| future::ready(order_addresses(family, found, port))).boxed()
}

fn literal(addr: SocketAddr, family: Family) -> io::Result<Vec<SocketAddr>> {
    let (ipv4, ipv6) = ((Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into());
    // Servers print these addresses, and people paste them into clients.
    let meant: &[SocketAddr] = match addr {
        SocketAddr::V4(_) if addr.ip().is_unspecified() => &[ipv4],
        SocketAddr::V6(_) if addr.ip().is_unspecified() => &[ipv6, ipv4],
        _ => &[addr],
    };
    order_addresses(family, meant.iter().copied(), addr.port())
        .map_err(|ruled_out| io::Error::new(io::ErrorKind::InvalidInput, ruled_out))
}

fn over_tcp(addrs: Vec<SocketAddr>) -> Vec<Address> {
    addrs.into_iter().map(Address::Tcp).collect()
}

enum Completion<T> {
    Timer,
    Listed,
    Resolved(StepId, io::Result<Vec<SocketAddr>>),
    Dialed(StepId, io::Result<AnyStream>),
    Greeted(StepId, io::Result<T>),
}

type Lookup = BoxFuture<'static, io::Result<Vec<SocketAddr>>>;

/// The futures that are under way. Dropping one cancels it.
struct InFlight<'a, Greeting> {
    lookups: Vec<(StepId, Lookup)>,
    dials: Vec<(StepId, BoxFuture<'a, io::Result<AnyStream>>)>,
    greetings: Vec<(StepId, Pin<Box<Greeting>>)>,
}

impl<T, Greeting: Future<Output = io::Result<T>>> InFlight<'_, Greeting> {
    /// Drops the futures that have finished, and those that the machine has abandoned.
    fn prune(&mut self, machine: &Machine) {
        let is_at = |id, step| machine.pending_step(id) == Some(step);
        self.lookups.retain(|&(id, _)| is_at(id, Step::Lookup));
        self.dials.retain(|&(id, _)| is_at(id, Step::Connect));
        self.greetings.retain(|&(id, _)| is_at(id, Step::Greeting));
    }

    fn is_empty(&self) -> bool {
        self.lookups.is_empty() && self.dials.is_empty() && self.greetings.is_empty()
    }

    /// The steps that are nearest to success come first.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Completion<T>> {
        first_ready(&mut self.greetings, cx, Completion::Greeted)
            .or_else(|| first_ready(&mut self.dials, cx, Completion::Dialed))
            .or_else(|| first_ready(&mut self.lookups, cx, Completion::Resolved))
            .map_or(Poll::Pending, Poll::Ready)
    }
}

fn first_ready<F: Future + Unpin, T>(
    steps: &mut [(StepId, F)],
    cx: &mut Context<'_>,
    event: fn(StepId, F::Output) -> Completion<T>,
) -> Option<Completion<T>> {
    steps.iter_mut().find_map(|(id, step)| match step.poll_unpin(cx) {
        Poll::Ready(output) => Some(event(*id, output)),
        Poll::Pending => None,
    })
}
