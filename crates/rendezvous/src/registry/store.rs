//! Drives a [`Session`] with connections to our store and tokio's clock.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use musterpoint_connector::{EndpointList, Pauses, Retry};
use musterpoint_proto::greeting::Role;
use musterpoint_proto::registry::message::{ClaimId, MAX_NOTICE_LEN};
use musterpoint_proto::registry::{Event, Session};
use musterpoint_proto::wire::decode;
use musterpoint_store::link::{OpenError, StoreLink};
use musterpoint_util::Timer;
use tokio::sync::watch;

use super::RegistryBuilder;
use super::claim::{Command, Commands, Contact, Lane, State};
use crate::builder::this_process;
use crate::now;

/// A connection that lasts this long was a success, and the pauses start afresh after it.
const STABLE_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    /// Before the links, so that if the runtime drops this, no lock outlasts its connection.
    states: HashMap<ClaimId, watch::Sender<State>>,
    session: Session,
    link: Option<(StoreLink, Instant)>,
    /// A link that had stalled. Closing it before the store knows of the next would end the entries.
    previous: Option<StoreLink>,
    dial: Option<BoxFuture<'static, Result<StoreLink, OpenError>>>,
    pauses: Pauses,
    pause: Duration,
    timer: Timer,
    lane: Lane,
    settings: RegistryBuilder,
    stores: EndpointList,
    contact: watch::Sender<Contact>,
}

impl Driver {
    pub(super) fn new(
        id: u64,
        lane: Lane,
        settings: RegistryBuilder,
        stores: EndpointList,
        contact: watch::Sender<Contact>,
    ) -> Self {
        Self {
            states: HashMap::new(),
            session: Session::new(id.wrapping_add(lane as u64), this_process(), settings.silence),
            link: None,
            previous: None,
            dial: None,
            pauses: Retry::default().pauses(),
            pause: Duration::ZERO,
            timer: Timer::default(),
            lane,
            settings,
            stores,
            contact,
        }
    }

    /// Returns once no caller is left, and so no claim.
    pub(super) async fn run(mut self, mut commands: Commands) {
        poll_fn(|cx| self.poll(cx, &mut commands)).await;
        if let Some((link, _)) = self.link.take() {
            Box::pin(link.close(|| self.session.poll_transmit(now()))).await;
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, commands: &mut Commands) -> Poll<()> {
        loop {
            while let Poll::Ready(command) = commands.poll_recv(cx) {
                match command {
                    Some(Command::Claim(id, claim, state)) => {
                        self.states.insert(id, state);
                        self.session.claim(id, claim);
                    }
                    Some(Command::Refresh(id)) => self.session.tell(id),
                    Some(Command::Release(id)) => self.session.release(id),
                    None => return Poll::Ready(()),
                }
            }
            // The link comes before the timer, since what it sends sets the next timeout.
            let progress = [self.poll_dial(cx), self.poll_link(cx), self.poll_timer(cx)];
            while let Some((id, event)) = self.session.poll_output() {
                match event {
                    Event::Released => _ = self.states.remove(&id),
                    event => self.states[&id].send_modify(|state| state.apply(event)),
                }
            }
            if progress.iter().all(Poll::is_pending) {
                return Poll::Pending;
            }
        }
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(deadline) = self.session.next_timeout() else { return Poll::Pending };
        ready!(self.timer.poll_lazily_at(cx, deadline));
        self.session.handle_timeout(now());
        Poll::Ready(())
    }

    fn poll_dial(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.session.wants_connection() {
            self.dial = None;
            return Poll::Pending;
        }
        let mut dial = self.dial.take().unwrap_or_else(|| self.start_dial());
        match dial.poll_unpin(cx) {
            Poll::Pending => {
                self.dial = Some(dial);
                return Poll::Pending;
            }
            Poll::Ready(Ok(link)) => self.take_link(link.max_field_len(MAX_NOTICE_LEN)),
            Poll::Ready(Err(error)) => self.note_failure(error.to_string(), true),
        }
        Poll::Ready(())
    }

    fn start_dial(&self) -> BoxFuture<'static, Result<StoreLink, OpenError>> {
        let RegistryBuilder { connector, security, .. } = self.settings.clone();
        let (stores, contact, pause) = (self.stores.clone(), self.contact.clone(), self.pause);
        let dial = async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let (connector, role) =
                (connector.within(Duration::MAX), Role::Client { pid: std::process::id() });
            let report = |so_far: &dyn Fn() -> musterpoint_connector::Error| {
                Contact::note_trouble(&contact, so_far().to_string(), false);
            };
            StoreLink::open_reporting(connector, &security, stores, role, drop, report).await
        };
        dial.boxed()
    }

    fn take_link(&mut self, link: StoreLink) {
        if let Err(error) = self.prepare(&link) {
            return self.note_failure(link.loss(error).to_string(), false);
        }
        self.session.connected(link.addrs.0, link.addrs.1.port(), now());
        if let Some((stalled, _)) = self.link.replace((link, now())) {
            abandon(&stalled);
            self.previous = Some(stalled);
        }
    }

    fn prepare(&self, link: &StoreLink) -> io::Result<()> {
        // Most of an entry's heartbeats are not answered, so only the kernel sees that one is lost.
        // A new connection then gets through sooner than ever rarer retransmissions.
        if self.lane == Lane::Entries {
            link.limit_retransmission(self.settings.silence / 4)?;
        }
        self.settings.on_link.iter().try_for_each(|observer| link.duplicate().map(&**observer))
    }

    fn poll_link(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((link, since)) = &mut self.link else { return Poll::Pending };
        let field = ready!(link.poll_exchange(cx, || self.session.poll_transmit(now())));
        let taken = field.and_then(|field| {
            let notice = decode(&field);
            notice
                .and_then(|notice| self.session.handle_input(notice, now()))
                .map_err(io::Error::from)
        });
        match taken {
            Ok(()) => {
                self.previous = None;
                Contact::note_answer(&self.contact);
            }
            Err(error) => {
                if now() >= *since + STABLE_AFTER {
                    self.pauses = Retry::default().pauses();
                }
                let loss = link.loss(error).to_string();
                self.note_failure(loss, false);
                self.session.disconnected();
                if let Some((link, _)) = self.link.take() {
                    abandon(&link);
                }
            }
        }
        Poll::Ready(())
    }

    fn note_failure(&mut self, failure: String, is_final: bool) {
        self.pause = self.pauses.next().unwrap_or_default();
        Contact::note_trouble(&self.contact, failure, is_final);
    }
}

/// Keeps the store from taking the end of this link for that of the process.
fn abandon(link: &StoreLink) {
    // This fails only on a connection that has ended already.
    _ = link.reset_on_close();
}
