//! What stands between a caller and the task that keeps its claim, on either back end.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use musterpoint_proto::job::Lease;
use musterpoint_proto::registry::message::{Claim, ClaimId, ClaimKind, MAX_VALUE_LEN};
use musterpoint_proto::registry::message::{Entry, EntryId, Obstacle, Refusal};
use musterpoint_proto::registry::{Change, Event, Loss};
use musterpoint_proto::wire::MAX_TEXT_LEN;
use musterpoint_util::{deadline_in, expiry, lock, timeout};
use tokio::sync::{mpsc, watch};

use super::Failure;
use crate::Error;
use crate::error::{Cause, Context, Step, Subject};

/// Time for a round trip, or for the next member of etcd to be asked. The lease does the rest.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type Commands = mpsc::UnboundedReceiver<Command>;

/// The callers' end of a registry's tasks, which end when this is dropped.
pub(super) struct Backend {
    /// What messages call it.
    pub(super) store: String,
    pub(super) contact: watch::Sender<Contact>,
    pub(super) timeout: Duration,
    /// In the order of [`Lane::ALL`].
    lanes: [mpsc::UnboundedSender<Command>; 3],
    next_id: AtomicU64,
    /// The claims that have been dropped, and that the store may still have.
    dropped: Mutex<Vec<watch::Receiver<State>>>,
}

/// Each kind of claim has a task, and a connection to our store once it needs one.
///
/// Watches get messages at any time, and a process that dies with one unread resets its connection. A
/// store passes a lock on at once only after a FIN, so watches must not share that connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Entries,
    Watches,
    Locks,
}

impl Lane {
    const ALL: [Self; 3] = [Self::Entries, Self::Watches, Self::Locks];

    fn of(kind: &ClaimKind) -> Self {
        match kind {
            ClaimKind::Entry(_) => Self::Entries,
            ClaimKind::Watch => Self::Watches,
            ClaimKind::Lock(..) => Self::Locks,
        }
    }
}

pub(super) enum Command {
    /// The task drops the sender once the claim is gone from the store.
    Claim(ClaimId, Claim, watch::Sender<State>),
    /// Reports the claim's stage afresh.
    Refresh(ClaimId),
    Release(ClaimId),
}

/// How things stand with the store.
#[derive(Debug, Default)]
pub(super) struct Contact {
    has_answered: bool,
    /// What is wrong, if anything is.
    pub(super) trouble: Option<String>,
    /// Whether waiting cannot help with that.
    is_final: bool,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) stage: Stage,
    /// A watch's entries, once they are known.
    pub(super) set: Option<BTreeMap<EntryId, Arc<Entry>>>,
    /// Counts the changes of that set.
    pub(super) version: u64,
}

#[derive(Debug, Default, Clone)]
pub(super) enum Stage {
    #[default]
    Unanswered,
    Listed,
    Queued(Obstacle),
    Held {
        fence: u64,
        lease: Lease,
    },
    Lost(Loss),
    Refused(Refusal),
    /// etcd does not let this user make the claim.
    #[cfg(feature = "etcd")]
    TurnedAway(String),
}

/// Dropping this releases the claim.
pub(super) struct Handle {
    pub(super) backend: Arc<Backend>,
    pub(super) name: Arc<str>,
    pub(super) state: watch::Receiver<State>,
    commands: mpsc::UnboundedSender<Command>,
    id: ClaimId,
}

impl Backend {
    /// `start` spawns the task of a lane.
    pub(super) fn new(
        store: String,
        timeout: Duration,
        contact: watch::Sender<Contact>,
        mut start: impl FnMut(Lane, Commands),
    ) -> Self {
        let lanes = Lane::ALL.map(|lane| {
            let (sender, commands) = mpsc::unbounded_channel();
            start(lane, commands);
            sender
        });
        Self {
            store,
            contact,
            timeout,
            lanes,
            next_id: AtomicU64::new(0),
            dropped: Mutex::default(),
        }
    }

    pub(super) fn claim(self: &Arc<Self>, name: &str, kind: ClaimKind) -> Result<Handle, Error> {
        let invalid = |message| Err(Context::default().error(Cause::Invalid(message)));
        let claim = Claim { name: name.into(), kind };
        match (name.len(), claim.value().len()) {
            (0, _) => return invalid("the name is empty".into()),
            (len, _) if len > MAX_TEXT_LEN => {
                return invalid(format!(
                    "the name has {len} bytes, over the limit of {MAX_TEXT_LEN}"
                ));
            }
            (_, len) if len > MAX_VALUE_LEN => {
                return invalid(format!(
                    "the value has {len} bytes, over the limit of {MAX_VALUE_LEN}"
                ));
            }
            _ => {}
        }
        let commands = self.lanes[Lane::of(&claim.kind) as usize].clone();
        let (id, (sender, state)) =
            (self.next_id.fetch_add(1, Ordering::Relaxed), watch::channel(State::default()));
        _ = commands.send(Command::Claim(id, claim, sender));
        Ok(Handle { backend: Arc::clone(self), name: name.into(), state, commands, id })
    }

    pub(super) async fn flush(&self) {
        let dropped = lock(&self.dropped).clone();
        until_gone(dropped).await;
    }
}

impl Contact {
    pub(super) fn note_answer(contact: &watch::Sender<Self>) {
        contact.send_if_modified(|own| {
            let before = std::mem::replace(own, Self { has_answered: true, ..Self::default() });
            if before.has_answered && before.trouble.is_some() {
                tracing::info!("the registry's store answers again");
            }
            !before.has_answered || before.trouble.is_some()
        });
    }

    pub(super) fn note_trouble(contact: &watch::Sender<Self>, trouble: String, is_final: bool) {
        contact.send_modify(|own| {
            if own.has_answered && own.trouble.is_none() {
                tracing::warn!(
                    "{trouble}; meanwhile watches keep their last set, and leases run out"
                );
            }
            (own.trouble, own.is_final) = (Some(trouble), is_final);
        });
    }
}

impl State {
    /// Gives whether that is news. A claim that has been answered before is simply tried again.
    #[cfg(feature = "etcd")]
    pub(super) fn turn_away(&mut self, why: &str) -> bool {
        let is_new = matches!(self.stage, Stage::Unanswered);
        if is_new {
            self.stage = Stage::TurnedAway(why.into());
        }
        is_new
    }

    pub(super) fn apply(&mut self, event: Event) {
        self.stage = match event {
            Event::Registered => Stage::Listed,
            Event::Queued(obstacle) => Stage::Queued(obstacle),
            Event::Held { fence, lease } => Stage::Held { fence, lease },
            Event::Lost(loss) => Stage::Lost(loss),
            Event::Refused(refusal) => {
                if matches!(self.stage, Stage::Listed) {
                    tracing::warn!("the store has not taken an entry or a watch back: {refusal}");
                }
                Stage::Refused(refusal)
            }
            Event::Changed(changes) => {
                self.version += 1;
                let set = self.set.get_or_insert_default();
                for change in changes {
                    match change {
                        Change::Put(entry) => set.insert(entry.id, entry),
                        Change::Remove(id) => set.remove(&id),
                    };
                }
                Stage::Listed
            }
            Event::Released => return,
        };
    }
}

impl Handle {
    /// Waits until `check` gives something, for at most the registry's timeout.
    pub(super) async fn answer<T>(&self, check: impl Fn(&Stage) -> Option<T>) -> Result<T, Error> {
        let limit = self.backend.timeout;
        let answer = timeout(limit, self.until(|state| check(&state.stage))).await;
        answer.unwrap_or_else(|_| Err(self.unanswered(limit)))
    }

    /// Waits until `check` gives something. It times out only if the store has never answered.
    pub(super) async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> Result<T, Error> {
        let (mut state, mut contact) = (self.state.clone(), self.backend.contact.subscribe());
        let deadline = deadline_in(self.backend.timeout);
        loop {
            match &*state.borrow_and_update() {
                state if let Some(found) = check(state) => return Ok(found),
                State { stage: Stage::Refused(refusal), set: None, .. } => {
                    return Err(self.error(Failure::Refused(*refusal)));
                }
                #[cfg(feature = "etcd")]
                State { stage: Stage::TurnedAway(why), .. } => {
                    return Err(self.error(Failure::TurnedAway(why.clone())));
                }
                _ => {}
            }
            let is_new = !contact.borrow().has_answered;
            tokio::select! {
                biased;
                changed = state.changed() => changed.map_err(|_| self.error(Cause::DriverStopped))?,
                _ = contact.changed(), if is_new => {
                    if let Contact { has_answered: false, trouble: Some(why), is_final: true } = &*contact.borrow() {
                        return Err(self.error(Failure::TurnedAway(why.clone())));
                    }
                }
                () = expiry(deadline), if is_new => return Err(self.unanswered(self.backend.timeout)),
            }
        }
    }

    /// Asks the store how a claim stands that is waiting, and waits for any news of it.
    pub(super) async fn refresh(&self) {
        let mut state = self.state.clone();
        if matches!(state.borrow_and_update().stage, Stage::Unanswered | Stage::Queued(_)) {
            _ = self.commands.send(Command::Refresh(self.id));
            _ = state.changed().await;
        }
    }

    pub(super) async fn release(self) {
        let state = self.state.clone();
        drop(self);
        until_gone(vec![state]).await;
    }

    pub(super) fn unanswered(&self, timeout: Duration) -> Error {
        let last = self.backend.contact.borrow().trouble.clone();
        self.error(Failure::Unanswered { store: self.backend.store.clone(), timeout, last })
    }

    pub(super) fn error(&self, cause: impl Into<Cause>) -> Error {
        Context { subject: Subject::Name(Arc::clone(&self.name)), step: Step::Other }.error(cause)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Release(self.id));
        let mut dropped = lock(&self.backend.dropped);
        if dropped.len() == dropped.capacity() {
            dropped.retain(|state| state.has_changed().is_ok());
        }
        dropped.push(self.state.clone());
    }
}

async fn until_gone(claims: Vec<watch::Receiver<State>>) {
    let gone = async {
        for mut state in claims {
            _ = state.wait_for(|_| false).await;
        }
    };
    _ = timeout(RELEASE_TIMEOUT, gone).await;
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
