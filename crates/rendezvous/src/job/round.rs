use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use musterpoint_proto::job::message::{Blame, Ending, FaultKind, RoundInfo};
use musterpoint_proto::wire::Departure;
use musterpoint_store::Server;
use tokio::sync::{SetOnce, mpsc};

use super::RoundEnd;
use super::ending::{own_departure, shortened};
use super::task::Command;
use crate::builder::this_process;
use crate::{Endpoint, Group};

/// One round of a [`Job`](super::Job), as one of its members sees it.
///
/// The member with rank 0 is its lead, and hosts a store that is fresh for each round. A round needs
/// no coordinator while it runs.
///
/// End it with [`finish`](Self::finish), [`fail`](Self::fail) or
/// [`announce_leaving`](Self::announce_leaving). To the
/// others, a round that is dropped before it has [ended](Self::ended) looks like a crash.
#[derive(Debug)]
pub struct Round {
    pub(super) info: RoundInfo,
    pub(super) rank: usize,
    pub(super) store: Endpoint,
    pub(super) hosted_store: Option<Arc<Server>>,
    pub(super) group: Group,
    /// The way to the job's task, and this round's number there, until its end has been declared.
    pub(super) task: Option<(mpsc::UnboundedSender<Command>, u64)>,
    pub(super) end: Arc<SetOnce<RoundEnd>>,
}

impl Round {
    /// Counts from 0, and rises with each round. Numbers may be skipped.
    pub fn number(&self) -> u64 {
        self.info.id.number
    }

    /// Random, and the same for all rounds until the job is started afresh. Only the numbers of one
    /// run can be compared.
    pub fn run(&self) -> u64 {
        self.info.id.run
    }

    /// This node's rank, from 0 to one less than the size.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.info.size
    }

    /// How many of the job's earlier rounds have failed. It is the same for every member.
    pub fn restarts(&self) -> u32 {
        self.info.restarts
    }

    /// The job's [limit](super::JobBuilder::max_restarts) on that.
    pub fn max_restarts(&self) -> u32 {
        self.info.max_restarts
    }

    /// The round's members as a group. It fails when the round ends, and the round ends if it fails.
    pub fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    /// Where the round's store listens, for keys that are not to outlive the round.
    pub fn store(&self) -> &Endpoint {
        &self.store
    }

    /// Waits until the round has ended. The future does not borrow the round, and may outlive it.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub fn ended(&self) -> impl Future<Output = RoundEnd> + Send + use<> {
        let end = Arc::clone(&self.end);
        async move { end.wait().await.clone() }
    }

    /// Says that this node's work is done. The job succeeds once every member has said so, and the
    /// round no longer ends for growth.
    ///
    /// Call [`next_round`](super::Job::next_round) afterwards: if another member fails first, there
    /// is a new round for all.
    pub fn finish(mut self) {
        self.declare(Ending::Finished);
    }

    /// Ends the round for every member, and tells them the first 4 KiB of `reason`.
    ///
    /// If it has ended already, or another member's failure reaches the lead first, that stands.
    pub fn fail(mut self, reason: impl fmt::Display) {
        let (rank, process, reason) = (self.rank, this_process(), shortened(reason));
        self.declare(Ending::Failed {
            rank,
            process,
            reason,
            data: Bytes::new(),
            kind: FaultKind::Unknown,
            blame: Blame::Nobody,
        });
    }

    /// Ends the round because this node is about to leave, so that all can stop their work together.
    ///
    /// Call [`Job::leave`](super::Job::leave) when its own has stopped. The next round waits for that.
    pub fn announce_leaving(mut self) {
        self.declare(own_departure(self.rank, Departure::Left));
    }

    fn declare(&mut self, ending: Ending) {
        if let Some((task, count)) = self.task.take() {
            _ = task.send(Command::Propose(count, ending));
        }
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        if !self.end.initialized() {
            self.declare(own_departure(self.rank, Departure::Disconnected));
        }
    }
}
