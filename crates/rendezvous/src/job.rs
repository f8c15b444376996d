//! Elastic jobs: a series of rounds, whose members come and go.
//!
//! The rules are in `musterpoint_proto::job`. The task in [`driver`] carries them out, and the types
//! here are the caller's end of that task.

mod builder;
mod control;
mod coordination;
mod coordinator_link;
mod driver;
mod ending;
mod hosting;
mod identity;
pub mod internal;
mod locator;
mod participation;
mod roster;
mod round;
mod task;

use std::ops::RangeInclusive;

pub use self::builder::JobBuilder;
pub use self::control::{Effect, JobControl};
pub use self::ending::{RoundEnd, RoundEndKind};
pub use self::hosting::Hosting;
pub use self::roster::Roster;
pub use self::round::Round;
use self::task::{Command, Task, Update};
use crate::Error;

/// One node's part in a job that goes on while nodes come and go.
///
/// A job runs as a series of [`Round`]s. Each has its own members, and ends when all have finished,
/// one fails or is lost, or more nodes can join. A coordinator decides who is in the next one. That
/// is any Musterpoint store, or with the `etcd` feature one that the nodes elect among themselves.
///
/// ```
/// use musterpoint_rendezvous::Job;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let server = musterpoint_store::Server::bind("127.0.0.1:0").await?;
/// # let coordinator = server.local_addr();
/// # async fn work(_: &mut musterpoint_rendezvous::Group) -> std::io::Result<()> { Ok(()) }
/// let mut job = Job::builder("indexer", 1..=8).join(coordinator)?;
/// # job = Job::builder("alone", 1..=1).join(coordinator)?;
/// while let Some(mut round) = job.next_round().await? {
///     println!("round {}: rank {} of {}", round.number(), round.rank(), round.size());
///     tokio::select! {
///         end = round.ended() => println!("{end}"),
///         result = work(round.group()) => match result {
///             Ok(()) => round.finish(),
///             Err(error) => round.fail(error),
///         },
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// A task on the caller's runtime sends this node's heartbeats. If that runtime is blocked for the
/// [silence timeout](JobBuilder::silence_timeout), the others take the node for lost.
///
/// Dropping the job [leaves](Self::leave) it in the background.
#[derive(Debug)]
pub struct Job {
    task: Task,
    /// How many rounds the caller has been given.
    given: u64,
}

impl Job {
    /// Begins to join the job `name`, each round of which has a number of members within `nodes`.
    pub fn builder(name: impl AsRef<str>, nodes: RangeInclusive<usize>) -> JobBuilder {
        JobBuilder::new(name.as_ref(), nodes)
    }

    /// Waits for the next round that has this node as a member. Gives `None` once every member of
    /// some round has [finished](Round::finish).
    ///
    /// Call it when the work of the last round has stopped, since the next one waits for that. A
    /// node that the job has no room for waits here as a spare, for as long as a round is running.
    ///
    /// # Errors
    ///
    /// Each error is final, and later calls give it again.
    ///
    /// - [`JobFailed`](crate::ErrorKind::JobFailed) if a round failed with no restart left.
    /// - [`Stopped`](crate::ErrorKind::Stopped) if an operator has [stopped](JobControl::stop) the job.
    /// - [`Superseded`](crate::ErrorKind::Superseded) if the name now belongs to another run.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if no round formed in time, with who has come or why
    ///   there is no coordinator. Also if this node cannot learn whether its round has succeeded.
    /// - [`Store`](crate::ErrorKind::Store) if the coordinator or etcd has turned this node down, or
    ///   etcd no longer knows its run.
    /// - [`DuplicateRank`](crate::ErrorKind::DuplicateRank), [`WrongSize`](crate::ErrorKind::WrongSize)
    ///   or [`Mismatch`](crate::ErrorKind::Mismatch) if this node contradicts one that came earlier.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the node goes on waiting, and the next call gives the round that it has joined.
    pub async fn next_round(&mut self) -> Result<Option<Round>, Error> {
        self.task.send(Command::Ready(self.given));
        loop {
            match self.task.recv().await {
                Update::Round(round) => {
                    self.given += 1;
                    return Ok(Some(*round));
                }
                Update::Over(outcome) => return outcome.map(|()| None),
                Update::Supervision(_) => {}
            }
        }
    }

    /// Leaves the job. If this node is in a round, that ends, which uses one of the job's restarts.
    ///
    /// A round's lead then keeps its store up until the others have disconnected, for at most the
    /// [grace](JobBuilder::grace).
    ///
    /// # Cancel safety
    ///
    /// Cancelling it is like dropping the job.
    pub async fn leave(mut self) {
        self.task.send(Command::Leave);
        while !matches!(self.task.recv().await, Update::Over(_)) {}
    }
}
