//! The messages with which a job's launchers reach each other through a store, in postcard's encoding.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ranks::Ranks;
use crate::wire::{MAX_TEXT_LEN, Process, encode};
use crate::wire::{op, put_field};

/// The most lines of each kind in a [`WorkerStatus`].
pub const MAX_REPORT_LINES: usize = 64;

/// From a client to the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RelayCall<'a> {
    /// Opens the channel of the job with this name. It comes first, and once.
    Open(&'a str, Role),
    /// Passes data on, to whichever of its addressees are there.
    Send(Target, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Replaces what the status shows of the job's workers, for as long as this client stays.
    Post(WorkerStatus),
    /// Asks which processes have connected from this client's address.
    ClientProcesses,
}

impl RelayCall<'_> {
    /// The whole RELAY request.
    pub fn to_request(&self) -> Vec<u8> {
        let mut request = vec![op::RELAY];
        put_field(&mut request, &[&encode(self)]);
        request
    }
}

/// From the store to a client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RelayNotice {
    /// The answer to [`RelayCall::Open`].
    Opened,
    /// Data from the client with this number.
    Message(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The answer to [`RelayCall::ClientProcesses`], with the store's time since it started.
    ClientProcesses(Duration, Vec<ClientProcess>),
}

/// What a client is to the others in its channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// A node that also gathers what the others know. From its arrival, the store notes client processes.
    Lead,
    /// A launcher.
    Node,
    /// It gets only answers.
    Guest,
}

/// Whom a message is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// The channel's newest lead.
    Lead,
    /// Each of its nodes.
    Nodes,
    /// The client that a [`RelayNotice::Message`] has come from.
    Client(u64),
}

/// The connections of one process, which has given its id in PING.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientProcess {
    /// That id.
    pub pid: u32,
    /// When the last of them was closed, on the store's clock, unless one is open.
    pub left_at: Option<Duration>,
    /// Whether it has come back after closing them all.
    pub has_returned: bool,
}

/// The address under which the clients from `ip` count. All of loopback is one, since a name such as
/// `localhost` leads one client to 127.0.0.1 and the next to ::1.
pub fn host(ip: IpAddr) -> IpAddr {
    if ip.is_loopback() { Ipv4Addr::LOCALHOST.into() } else { ip }
}

/// The state of a round's workers. A rank that is in none of the sets is running.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "`status::Workers` describes them")]
pub struct WorkerStatus {
    pub round: u64,
    /// Each launcher, with its number of workers.
    pub nodes: Vec<(Process, u16)>,
    pub waiting: Ranks,
    pub missing: Ranks,
    pub finished: Ranks,
    pub failed: Ranks,
    pub stopped: Ranks,
    /// Lines on who is missing, and lines on who waits for what in the round's store.
    pub report: Vec<String>,
    pub waits: Vec<String>,
}

impl WorkerStatus {
    pub(crate) fn size(&self) -> usize {
        self.nodes.iter().map(|&(_, workers)| usize::from(workers)).sum()
    }

    pub(crate) fn rank_sets(&self) -> [&Ranks; 5] {
        [&self.waiting, &self.missing, &self.finished, &self.failed, &self.stopped]
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        self.nodes.iter().map(|(process, _)| &process.host).chain(&self.report).chain(&self.waits)
    }

    pub(crate) fn is_valid(&self) -> bool {
        let size = self.size();
        self.report.len().max(self.waits.len()) <= MAX_REPORT_LINES
            && self.texts().all(|text| text.len() <= MAX_TEXT_LEN)
            && self.rank_sets().iter().all(|ranks| ranks.is_ordered_below(size))
    }
}

/// What a worker's library tells its launcher when a group has failed because of other ranks. It is
/// one datagram, to the Unix socket at [`LostPeers::VARIABLE`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostPeers {
    /// The number of the worker's round.
    pub round: u64,
    /// The worker's rank.
    pub rank: usize,
    /// Those ranks. It is empty if the group's ranks are not the job's.
    pub lost: Ranks,
}

impl LostPeers {
    /// The launcher sets it to the socket's path.
    pub const VARIABLE: &str = "MUSTERPOINT_LAUNCHER_SOCKET";
    /// The longest datagram that is read.
    pub const MAX_LEN: usize = 2 << 10;
}
