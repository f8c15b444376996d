use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use musterpoint_proto::group::Gathered;
use musterpoint_proto::group::message::{Assignment, Collective, Failure};
use musterpoint_proto::wire::{Departure, MAX_TEXT_LEN};
use musterpoint_util::deadline_in;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::builder::{no_such_rank, this_process};
use crate::error::{Cause, Context, Step, Subject};
use crate::host::{Host, LINGER};
use crate::session::Session;
use crate::{Error, GroupBuilder, Placement, Security, Watcher};

/// One member's view of a group that has formed.
///
/// Every member calls the same collectives in the same order. Once one fails, the group is over:
/// every later call gives that error, and the name is free to form again.
///
/// End with [`leave`](Self::leave). To the others, a group that is dropped looks like a crash,
/// which matters to them only if they call another collective or watch [`failed`](Self::failed).
///
/// ```
/// use musterpoint_rendezvous::Group;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let server = musterpoint_store::Server::bind("127.0.0.1:0").await?;
/// # let store = server.local_addr();
/// let member = async |rank: usize| {
///     let mut group = Group::builder("pair", 2).rank(rank).join(store).await?;
///     let names = group.all_gather(format!("node-{rank}")).await?;
///     assert_eq!(&names[1], b"node-1");
///     assert_eq!(group.broadcast(0, "seed").await?, "seed");
///     group.leave().await
/// };
/// tokio::try_join!(member(0), member(1))?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// A collective fails as [`TimedOut`](crate::ErrorKind::TimedOut) with the ranks that did not call
/// it, as [`MemberLost`](crate::ErrorKind::MemberLost) with the rank that went, as
/// [`Mismatch`](crate::ErrorKind::Mismatch), or as [`Store`](crate::ErrorKind::Store). A value
/// that is too large to send is [`InvalidInput`](crate::ErrorKind::InvalidInput), and leaves the
/// group as it was.
///
/// # Cancel safety
///
/// A collective that is cancelled has been counted by the others, so it cannot be taken back or
/// repeated. It takes this member out of the group, and the others are told so at once.
#[derive(Debug)]
pub struct Group {
    pub(crate) settings: GroupBuilder,
    pub(crate) assignment: Assignment,
    cards: Gathered,
    /// Both ends of the connection to the store.
    pub(crate) local_addr: SocketAddr,
    pub(crate) store_addr: SocketAddr,
    /// Counts collectives, which gives each set of links a number that all members agree on.
    pub(crate) collectives: u64,
    pub(crate) session: Session,
    /// Ends the session with this value, unless the group is a job's round, whose task does that.
    _membership: Option<Membership>,
    host: Option<Host>,
    span: Span,
}

#[derive(Debug)]
struct Membership(Session);

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Group {
    /// The default [silence timeout](GroupBuilder::silence_timeout).
    pub(crate) const SILENCE: Duration = Duration::from_secs(30);

    /// Begins to join the group `name`, which has `size` members.
    pub fn builder(name: impl AsRef<str>, size: usize) -> GroupBuilder {
        GroupBuilder::new(name.as_ref(), size)
    }

    /// Like [`builder`](Self::builder), with the rank and the size of [`Placement::from_env`] and
    /// the TLS settings of [`Security::from_env`].
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if those variables are missing or malformed.
    pub fn builder_from_env(name: impl AsRef<str>) -> Result<GroupBuilder, Error> {
        let invalid = |message: String| Context::default().error(Cause::Invalid(message));
        let place = Placement::from_env()?.and_then(|place| Some((place.rank(), place.size()?)));
        let (rank, size) = place.ok_or_else(|| {
            invalid("no launcher has set a rank and a size; set RANK and WORLD_SIZE".into())
        })?;
        let security = Security::from_env().map_err(|error| invalid(error.to_string()))?;
        Ok(Self::builder(name, size).rank(rank).security(security))
    }

    /// This member's rank, from 0 to one less than the size.
    pub fn rank(&self) -> usize {
        self.assignment.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.settings.size
    }

    /// The card that each member joined with.
    pub fn cards(&self) -> &Gathered {
        &self.cards
    }

    /// Changes the deadline of later collectives and links.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.settings.timeout = timeout;
    }

    /// Waits until every member has called this. [Not cancel safe](Self#cancel-safety).
    pub async fn barrier(&mut self) -> Result<(), Error> {
        self.collective(Collective::Barrier, &[], self.deadline()).await.map(drop)
    }

    /// Gives every member's `value`. [Not cancel safe](Self#cancel-safety).
    pub async fn all_gather(&mut self, value: impl AsRef<[u8]>) -> Result<Gathered, Error> {
        self.collective(Collective::AllGather, value.as_ref(), self.deadline()).await
    }

    /// Gives the `value` of `root`, and ignores the others'. [Not cancel safe](Self#cancel-safety).
    pub async fn broadcast(
        &mut self,
        root: usize,
        value: impl AsRef<[u8]>,
    ) -> Result<Bytes, Error> {
        if root >= self.size() {
            return Err(self.settings.context(Step::Other).error(no_such_rank(root, self.size())));
        }
        let value = if root == self.rank() { value.as_ref() } else { &[] };
        let gathered =
            self.collective(Collective::Broadcast { root }, value, self.deadline()).await?;
        Ok(Bytes::copy_from_slice(&gathered[root]))
    }

    /// Waits until the group fails, for use in a `select!` beside long work.
    ///
    /// A member that [leaves](Self::leave) is no failure.
    ///
    /// ```no_run
    /// # async fn train() {}
    /// # async fn run(mut group: musterpoint_rendezvous::Group) -> std::io::Result<()> {
    /// tokio::select! {
    ///     () = train() => group.leave().await?,
    ///     error = group.failed() => return Err(error.into()),
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Cancel safe.
    pub async fn failed(&mut self) -> Error {
        self.watcher().failed().await.expect("a member that is borrowed has not left")
    }

    /// A handle with which other tasks can await the group's failure, also during a collective.
    pub fn watcher(&self) -> Watcher {
        Watcher(self.session.clone())
    }

    /// Leaves after the last collective, which fails nobody.
    ///
    /// The member that hosts the store then waits, up to its timeout, until the others have gone,
    /// and every other client of that store too.
    ///
    /// # Errors
    ///
    /// If the store does not answer in time, or a hosted one is still in use at the timeout.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it is like dropping the group. A hosted store runs on while the process does.
    pub async fn leave(self) -> Result<(), Error> {
        let (deadline, context) = (self.deadline(), self.settings.context(Step::Other));
        self.session.leave(deadline).await.map_err(|cause| context.error(cause))?;
        if let Some(host) = self.host
            && !host.release(deadline).await
        {
            return Err(context.error(Cause::StillHosting));
        }
        Ok(())
    }

    /// Fails the group. The others get [`MemberLost`](crate::ErrorKind::MemberLost), with this
    /// rank and the first 1 KiB of `reason`, and so do this member's watchers.
    ///
    /// If the group has failed already, that error stands. It takes a second or two at most.
    ///
    /// ```no_run
    /// # async fn run(group: musterpoint_rendezvous::Group) {
    /// group.abort("the checkpoint is corrupt").await;
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Cancelling it is like dropping the group, and the others may not learn the reason.
    pub async fn abort(self, reason: impl AsRef<str>) {
        let reason = reason.as_ref();
        let reason = &reason[..reason.floor_char_boundary(MAX_TEXT_LEN)];
        let (rank, how) = (self.assignment.rank, Departure::Aborted(reason.to_owned()));
        let failure = Failure::Departed { rank, process: this_process(), how };
        self.session.abort(reason, Step::Other, failure.into()).await;
        if let Some(host) = self.host {
            host.release(deadline_in(LINGER)).await;
        }
    }

    pub(crate) fn new(
        settings: GroupBuilder,
        session: Session,
        (local_addr, store_addr): (SocketAddr, SocketAddr),
        cards: Gathered,
        span: Span,
    ) -> Result<Self, Cause> {
        let assignment = session.take_assignment().ok_or(Cause::OutOfTurn)?;
        span.record("rank", assignment.rank);
        let is_round = matches!(settings.subject, Some(Subject::Round(..)));
        Ok(Self {
            settings,
            assignment,
            cards,
            local_addr,
            store_addr,
            collectives: 0,
            _membership: (!is_round).then(|| Membership(session.clone())),
            session,
            host: None,
            span,
        })
    }

    pub(crate) fn hosting(self, host: Host) -> Self {
        Self { host: Some(host), ..self }
    }

    pub(crate) fn deadline(&self) -> Instant {
        deadline_in(self.settings.timeout)
    }

    pub(crate) async fn collective(
        &mut self,
        collective: Collective,
        value: &[u8],
        deadline: Instant,
    ) -> Result<Gathered, Error> {
        self.collective_unless(collective, value, deadline, std::future::pending()).await
    }

    /// Runs a collective, and fails the group if `fault` comes while no member has completed it.
    pub(crate) async fn collective_unless(
        &mut self,
        collective: Collective,
        value: &[u8],
        deadline: Instant,
        fault: impl Future<Output = Cause>,
    ) -> Result<Gathered, Error> {
        self.session.contribute(collective, value, deadline)?;
        self.collectives += 1;
        let guard = self.session.cancel_guard();
        let span = tracing::debug_span!(parent: &self.span, "collective", %collective);
        let result = self.session.result(self.settings.observer.as_deref(), fault);
        let result = result.instrument(span).await;
        guard.disarm();
        result
    }

    /// Runs this member's own part of a collective. If either it or the group fails, both do.
    pub(crate) async fn run_local_step<T>(
        &mut self,
        collective: Collective,
        work: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, Error> {
        let (guard, step) = (self.session.cancel_guard(), Step::In(collective));
        let result = tokio::select! {
            biased;
            Some(error) = self.session.failed() => Err(error),
            result = work.instrument(self.span.clone()) => match result {
                Ok(value) => Ok(value),
                Err(cause) => Err(self.session.abort(&cause.to_string(), step, cause).await),
            },
        };
        guard.disarm();
        result
    }
}
