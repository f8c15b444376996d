//! A client's side: its claims, the heartbeats that keep them, and the lease on its locks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::beats::Beats;
use super::message::{Answer, Claim, ClaimId, ClaimKind, Hello, Obstacle, Refusal, Standing};
use super::message::{RegistryCall, RegistryNotice};
use super::mirror::{Change, Mirror, Origin};
use crate::job::Lease;
use crate::wire::{Process, ProtocolViolation};

/// Longer times count as this, so that no sum is cut short.
const LONGEST_SILENCE: Duration = Duration::from_secs(10 * 365 * 86_400);

/// One client's claims at one store, over any number of connections.
///
/// A driver must not end a connection with a FIN while a lock is held: the store takes that for the
/// exit of the process.
#[derive(Debug)]
pub struct Session {
    hello: Hello,
    claims: BTreeMap<ClaimId, Tracked>,
    /// Those that are watches or locks, which depend on hearing from the store.
    listening: BTreeSet<ClaimId>,
    link: Option<Link>,
    /// From the newest heartbeat that has been answered.
    lease: Option<Lease>,
    /// The locks that are held under that lease, with their fences.
    held: BTreeMap<ClaimId, u64>,
    /// The locks that have been lost, each with the time until which its holder may be stopping.
    lapsed: VecDeque<(Instant, ClaimId)>,
    /// The watches that retain entries, each with the time at which some expire.
    retaining: BTreeSet<(Instant, ClaimId)>,
    events: VecDeque<(ClaimId, Event)>,
}

#[derive(Debug)]
struct Tracked {
    /// `None` once it is to be released.
    claim: Option<Claim>,
    /// Whether any store may have it.
    is_told: bool,
    mirror: Option<Box<Mirror>>,
}

#[derive(Debug)]
struct Link {
    is_hello_sent: bool,
    origin: Option<Origin>,
    /// The claims of which the store has yet to hear the newest.
    untold: BTreeSet<ClaimId>,
    /// These are told again with the next heartbeat.
    refused: BTreeSet<ClaimId>,
    /// Grants that were read too late, as after a freeze. They count once a heartbeat is answered.
    unconfirmed: BTreeMap<ClaimId, u64>,
    beats: Beats,
}

/// What has become of a claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    /// The entry is listed.
    Registered,
    /// It waits for the lock.
    Queued(Obstacle),
    /// It holds the lock until the lease's `stop_at`. This comes again with each renewal.
    Held {
        /// Higher than that of any earlier holder.
        fence: u64,
        /// Nobody else is granted the lock before its end.
        lease: Lease,
    },
    /// It no longer holds the lock, and never will again.
    Lost(Loss),
    /// The watched name has another set, or its first.
    Changed(Vec<Change>),
    /// The store does not have it. It is tried again until it is released.
    Refused(Refusal),
    /// No store has it any more. This is its last event.
    Released,
}

/// Why a lock is lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    /// Its lease was not renewed in time.
    #[error("its lease has run out: this process was frozen, or the store was out of reach")]
    Lapsed,
    /// The store would not take it back.
    #[error(transparent)]
    Refused(Refusal),
}

impl Session {
    /// `id` is random. Claims outlast the session's last word to the store by `silence`.
    pub fn new(id: u64, process: Process, silence: Duration) -> Self {
        let (route, silence) = ((([0; 4], 0).into(), 0), silence.min(LONGEST_SILENCE));
        let hello = Hello { session: id, attempt: 0, process, silence, route, highest_fence: 0 };
        let (claims, listening, held, lapsed, retaining, events) = Default::default();
        Self { hello, claims, listening, link: None, lease: None, held, lapsed, retaining, events }
    }

    /// Makes a claim, under a number that this session has not used.
    pub fn claim(&mut self, id: ClaimId, claim: Claim) {
        let mirror = (claim.kind == ClaimKind::Watch).then(Box::default);
        self.listening.extend((!matches!(claim.kind, ClaimKind::Entry(_))).then_some(id));
        self.claims.insert(id, Tracked { claim: Some(claim), is_told: false, mirror });
        self.tell(id);
    }

    /// Asks the store how a claim stands now.
    pub fn tell(&mut self, id: ClaimId) {
        if let Some(link) = &mut self.link {
            link.untold.insert(id);
        }
    }

    /// Ends a claim.
    pub fn release(&mut self, id: ClaimId) {
        let Some(tracked) = self.claims.get_mut(&id) else { return };
        self.held.remove(&id);
        if !tracked.is_told {
            self.forget(id);
        } else if tracked.claim.take().is_some() {
            tracked.mirror = None;
            self.tell(id);
        }
    }

    /// Whether the driver should be dialling. A connection that has stalled stays in use meanwhile.
    pub fn wants_connection(&self) -> bool {
        !self.claims.is_empty() && self.link.as_ref().is_none_or(|link| link.beats.has_stalled())
    }

    /// Moves to a new connection, from `local` to `port`.
    pub fn connected(&mut self, local: SocketAddr, port: u16, now: Instant) {
        self.disconnected();
        (self.hello.attempt, self.hello.route) = (self.hello.attempt + 1, (local, port));
        self.link = Some(Link {
            is_hello_sent: false,
            origin: None,
            untold: self.claims.keys().copied().collect(),
            refused: BTreeSet::new(),
            unconfirmed: BTreeMap::new(),
            beats: Beats::new(self.hello.silence, now),
        });
    }

    /// Notes that the connection has ended. Locks stay held for as long as their lease lasts.
    pub fn disconnected(&mut self) {
        self.link = None;
        self.claims.values_mut().flat_map(|own| &mut own.mirror).for_each(|m| m.disconnected());
    }

    /// The requests to write, if there are any.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        // First, since a lock must not be told as held once its lease is over.
        self.lapse(now);
        let (link, mut out) = (self.link.as_mut()?, Vec::new());
        if !std::mem::replace(&mut link.is_hello_sent, true) {
            RegistryCall::Open(self.hello.clone()).put_request(&mut out);
        }
        if link.beats.is_due() {
            link.untold.append(&mut link.refused);
        }
        for id in std::mem::take(&mut link.untold) {
            let Some(tracked) = self.claims.get_mut(&id) else { continue };
            tracked.is_told = true;
            let claim = tracked.claim.clone();
            let call = claim.map_or(RegistryCall::Release(id), |c| RegistryCall::Claim(id, c));
            call.put_request(&mut out);
        }
        // Last, so that its answer renews only the locks that this store has confirmed.
        if link.beats.is_due() {
            link.beats.send(!self.listening.is_empty(), now).put_request(&mut out);
        }
        (!out.is_empty()).then_some(out)
    }

    /// Takes a notice from the newest connection. After an error, that is to be given up.
    pub fn handle_input(
        &mut self,
        notice: RegistryNotice,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        self.lapse(now);
        let link = self.link.as_mut().ok_or(ProtocolViolation::RegistryMessage)?;
        link.beats.note_input(now);
        match (notice, link.origin) {
            (RegistryNotice::Opened { store, uptime }, None) => {
                link.origin = Some(Origin { store, uptime: (uptime, now) });
            }
            (RegistryNotice::Alive, Some(_)) => {
                let sent = link.beats.take_answer().ok_or(ProtocolViolation::RegistryMessage)?;
                let unconfirmed = std::mem::take(&mut link.unconfirmed);
                self.lease = Some(Lease::starting(sent, self.hello.silence));
                for (id, fence) in std::mem::take(&mut self.held).into_iter().chain(unconfirmed) {
                    self.hold(id, fence, now);
                }
                self.expire_retained(sent);
            }
            (RegistryNotice::About(id, answer), Some(origin)) => {
                self.take_answer(id, answer, origin, now)?;
            }
            _ => return Err(ProtocolViolation::RegistryMessage),
        }
        Ok(())
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn next_timeout(&self) -> Option<Instant> {
        let lapse = self.lease.filter(|_| !self.held.is_empty()).map(Lease::stop_at);
        [self.beat_timeout(), lapse, self.lapsed.front().map(|&(at, _)| at)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Acts on the time. Pass in all input that has arrived first.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.lapse(now);
        if self.beat_timeout().is_some_and(|at| now >= at)
            && let Some(link) = &mut self.link
        {
            link.beats.handle_timeout();
        }
    }

    /// The next thing that has become of a claim.
    pub fn poll_output(&mut self) -> Option<(ClaimId, Event)> {
        self.events.pop_front()
    }

    fn beat_timeout(&self) -> Option<Instant> {
        let link = self.link.as_ref()?;
        // A grant is confirmed at once, and retained entries expire with a heartbeat's answer.
        let at_once = link.origin.filter(|_| !link.unconfirmed.is_empty()).map(|own| own.uptime.1);
        let wanted = at_once.or(self
            .retaining
            .first()
            .filter(|_| !self.listening.is_empty())
            .map(|&(at, _)| at));
        link.beats.next_timeout(link.origin, !self.held.is_empty(), wanted)
    }

    fn take_answer(
        &mut self,
        id: ClaimId,
        answer: Answer,
        origin: Origin,
        now: Instant,
    ) -> Result<(), ProtocolViolation> {
        let Some(Tracked { claim, mirror, .. }) = self.claims.get_mut(&id) else { return Ok(()) };
        let event = match (claim.as_mut().map(|claim| &mut claim.kind), answer) {
            (None, Answer::Released) => {
                self.forget(id);
                return Ok(());
            }
            (None, _) => return Ok(()),
            (Some(ClaimKind::Entry(_)), Answer::Registered) => Event::Registered,
            (Some(ClaimKind::Watch), Answer::Changed(page)) => {
                let fences = page.added.iter().filter_map(|entry| entry.fence);
                self.hello.highest_fence = fences.fold(self.hello.highest_fence, u64::max);
                let retain = |until| _ = self.retaining.insert((until, id));
                let mirror = mirror.as_mut().expect("a watch has one");
                let Some(changes) = mirror.take(page, origin, now, retain)? else { return Ok(()) };
                Event::Changed(changes)
            }
            (Some(ClaimKind::Lock(_, Standing::Holding(own))), Answer::Granted(fence))
                if fence == *own =>
            {
                return Ok(());
            }
            (Some(ClaimKind::Lock(_, Standing::Holding(_))), other) => {
                let refusal = if let Answer::Refused(why) = other { why } else { Refusal::NotHeld };
                let lost = self.held.get(&id).map(|_| (id, Event::Lost(Loss::Refused(refusal))));
                self.events.extend(lost);
                self.release(id);
                return Ok(());
            }
            (Some(ClaimKind::Lock(..)), Answer::Granted(fence)) => {
                self.hello.highest_fence = self.hello.highest_fence.max(fence);
                self.hold(id, fence, now);
                return Ok(());
            }
            (Some(ClaimKind::Lock(_, standing)), Answer::Queued(ticket, obstacle)) => {
                *standing = Standing::Waiting(ticket);
                Event::Queued(obstacle)
            }
            (Some(_), Answer::Refused(refusal)) => {
                if let Some(link) = &mut self.link {
                    link.refused.insert(id);
                }
                Event::Refused(refusal)
            }
            _ => return Err(ProtocolViolation::RegistryMessage),
        };
        self.events.push_back((id, event));
        Ok(())
    }

    /// Only a claim that has had a lease may tell a later store that it holds the lock.
    fn hold(&mut self, id: ClaimId, fence: u64, now: Instant) {
        let claim = self.claims.get_mut(&id).and_then(|tracked| tracked.claim.as_mut());
        let Some(Claim { kind: ClaimKind::Lock(_, standing), .. }) = claim else { return };
        if let Some(lease) = self.lease.filter(|lease| now < lease.stop_at()) {
            *standing = Standing::Holding(fence);
            self.held.insert(id, fence);
            if let Some(link) = &mut self.link {
                link.unconfirmed.remove(&id);
            }
            self.events.push_back((id, Event::Held { fence, lease }));
        } else if let Some(link) = &mut self.link {
            link.unconfirmed.insert(id, fence);
        }
    }

    fn lapse(&mut self, now: Instant) {
        if let Some(lease) = self.lease.take_if(|lease| now >= lease.stop_at()) {
            for id in std::mem::take(&mut self.held).into_keys() {
                self.events.push_back((id, Event::Lost(Loss::Lapsed)));
                self.lapsed.push_back((lease.end(), id));
            }
        }
        while let Some((_, id)) = self.lapsed.pop_front_if(|&mut (end, _)| now >= end) {
            self.release(id);
        }
    }

    /// The store was there at `confirmed`, so whoever had not come back by then had the chance.
    fn expire_retained(&mut self, confirmed: Instant) {
        for (_, id) in self.retaining.extract_if(..=(confirmed, ClaimId::MAX), |_| true) {
            let mirror = self.claims.get_mut(&id).and_then(|tracked| tracked.mirror.as_mut());
            let changes = mirror.map(|mirror| mirror.expire(confirmed)).filter(|c| !c.is_empty());
            self.events.extend(changes.map(|changes| (id, Event::Changed(changes))));
        }
    }

    fn forget(&mut self, id: ClaimId) {
        self.claims.remove(&id);
        self.listening.remove(&id);
        if let Some(link) = &mut self.link {
            link.untold.remove(&id);
        }
        self.events.push_back((id, Event::Released));
    }
}
