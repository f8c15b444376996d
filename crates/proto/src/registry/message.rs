//! The messages between a session and the store, in postcard's encoding.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::{MAX_TEXT_LEN, Process, encode, op, put_field};

/// The longest value of an entry or of a lock's holder.
pub const MAX_VALUE_LEN: usize = 4 << 10;
/// The most entries of one name, and likewise the most waiters and the most watchers.
pub const MAX_PER_NAME: usize = 1 << 16;
/// The most claims of one session.
pub const MAX_CLAIMS: usize = 1 << 16;
/// More than the longest valid call.
pub(crate) const MAX_REGISTRY_CALL_LEN: usize = MAX_TEXT_LEN + MAX_VALUE_LEN + 256;
/// More than the longest valid notice.
pub const MAX_NOTICE_LEN: usize = 64 << 10;

/// Numbers the claims of one session. None is used twice.
pub type ClaimId = u64;

/// Names a claim among those of all sessions. It stays the same when the store restarts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryId {
    /// The session's random id.
    pub session: u64,
    /// The claim's number in it.
    pub claim: ClaimId,
}

/// From a session to the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RegistryCall {
    /// It comes first on each connection, and all claims follow it.
    Open(Hello),
    /// A heartbeat. The first on a connection also ends the claims that were not told again.
    Beat,
    /// A heartbeat that needs no answer.
    QuietBeat,
    /// Makes a claim, or asks how it stands.
    Claim(ClaimId, Claim),
    /// Ends a claim, if the store has it.
    Release(ClaimId),
}

impl RegistryCall {
    /// Appends the whole REGISTRY request.
    pub fn put_request(&self, out: &mut Vec<u8>) {
        out.push(op::REGISTRY);
        put_field(out, &[&encode(self)]);
    }
}

/// Who is at the other end of a connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// Random.
    pub session: u64,
    /// Counts the session's connections, so that a late one cannot replace a newer.
    pub attempt: u64,
    /// For the status, and for those who wait.
    pub process: Process,
    /// How long its claims outlast its last call.
    pub silence: Duration,
    /// Its own end of the connection, and the port at the other. If the store sees others, something
    /// stands between them.
    pub route: (SocketAddr, u16),
    /// The highest fence that it has seen, for a store whose clock is behind the last one's.
    pub highest_fence: u64,
}

/// What a session wants of a name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The name.
    pub name: String,
    /// What it wants.
    pub kind: ClaimKind,
}

/// The kinds of [`Claim`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimKind {
    /// To be listed, with this value.
    Entry(String),
    /// To be told who is listed, and who holds the lock.
    Watch,
    /// To hold the lock, and be listed meanwhile with this value.
    Lock(String, Standing),
}

/// What a store has last said of a claim on a lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// Nothing.
    New,
    /// It waits, with this place in the order of arrival.
    Waiting(u64),
    /// It holds the lock with this fence, and its lease has not run out.
    Holding(u64),
}

impl Claim {
    /// Empty for a watch.
    pub fn value(&self) -> &str {
        match &self.kind {
            ClaimKind::Entry(value) | ClaimKind::Lock(value, _) => value,
            ClaimKind::Watch => "",
        }
    }
}

/// From the store to a session.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RegistryNotice {
    /// The answer to [`RegistryCall::Open`].
    Opened {
        /// Differs after a restart.
        store: u64,
        /// The time since the store started.
        uptime: Duration,
    },
    /// The answer to [`RegistryCall::Beat`].
    Alive,
    /// News of a claim.
    About(ClaimId, Answer),
}

/// How a claim stands.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The entry is listed.
    Registered,
    /// It waits for the lock, with this place in the order of arrival.
    Queued(u64, Obstacle),
    /// It holds the lock, with this fence.
    Granted(u64),
    /// The watched name has changed.
    Changed(Page),
    /// The store does not have the claim.
    Refused(Refusal),
    /// The answer to [`RegistryCall::Release`].
    Released,
}

/// What keeps a waiter from a lock.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Obstacle {
    /// Who holds it.
    pub holder: Option<Process>,
    /// How many others wait for it.
    pub waiters: usize,
    /// For how much longer a store that has just started leaves it to an earlier holder.
    pub recovery: Option<Duration>,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.holder, self.recovery) {
            (Some(holder), _) => write!(f, "it is held by {holder}")?,
            (None, Some(left)) => write!(
                f,
                "the store has just started, and leaves it to any earlier holder for another {left:.1?}"
            )?,
            (None, None) => write!(f, "it is changing hands")?,
        }
        match self.waiters {
            0 => Ok(()),
            1 => write!(f, "; 1 other waits"),
            others => write!(f, "; {others} others wait"),
        }
    }
}

/// Why the store does not have a claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("the store has reached its memory limit")]
    Full,
    #[error("the name has {MAX_PER_NAME} of these already, which is the limit")]
    CrowdedName,
    #[error("this client has {MAX_CLAIMS} of these already, which is the limit")]
    TooManyClaims,
    #[error(
        "the store allows a lock's holder a silence time of at most {0:?}, since it waits that long \
         after a start; lower the silence time, or raise the store's --max-silence"
    )]
    SilenceTooLong(Duration),
    #[error("the store no longer counts this process as its holder")]
    NotHeld,
}

/// Some of what has changed under a name. Removals come before additions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Whether the whole set begins here, in place of all that was told before.
    pub is_first: bool,
    /// These may include entries that the watcher was never told of.
    pub removed: Vec<EntryId>,
    /// New entries, and new holders.
    pub added: Vec<Entry>,
    /// Whether the watcher now has the set as it is.
    pub is_last: bool,
}

/// A registration, or a lock's holder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Whose claim it is.
    pub id: EntryId,
    /// What that has given.
    pub value: String,
    /// Its process.
    pub process: Process,
    /// How long that may take to come back to a store that has restarted.
    pub silence: Duration,
    /// Set for the holder of the lock.
    pub fence: Option<u64>,
}
