//! Direct connections between members.

mod addresses;
mod admission;
mod credentials;
mod dialer;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use musterpoint_acceptor::Acceptor;
use musterpoint_framing::Framed;
use musterpoint_handshake::Listener;
use musterpoint_proto::group::message::Collective;
use musterpoint_transport::Stream;
use musterpoint_util::{catch_panic, deadline_in, timeout_at};
use tokio::sync::{Mutex, mpsc};
use tokio::time::Instant;

pub(crate) use self::addresses::to_dial;
use self::credentials::Credentials;
use self::dialer::Dialer;
use crate::builder::no_such_rank;
use crate::error::{Cause, Context, Step};
use crate::{Error, Group};

/// A framed connection to another member.
pub type Link = Framed<Stream>;

/// A member may be busy or stopped in the middle of a frame, and is not lost for that.
fn link(stream: Stream) -> Link {
    Framed::new(stream).min_progress(0, std::time::Duration::MAX)
}

/// Reaches any member of a group, and is reached by them. Dropping it stops the listening.
///
/// Members are admitted in the background, so two that connect to each other do not deadlock.
/// A stranger, or a member of an earlier round, is rejected with the reason.
///
/// ```no_run
/// # async fn run(mut group: musterpoint_rendezvous::Group) -> std::io::Result<()> {
/// let peers = group.peers().await?;
/// if group.rank() == 0 {
///     let (rank, mut link) = peers.accept().await?;
///     println!("rank {rank} says {:?}", link.recv_bytes().await?);
/// } else {
///     peers.connect(0).await?.send_bytes("hello").await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Peers {
    dialer: Dialer,
    admitted: Mutex<mpsc::Receiver<(usize, Link)>>,
    /// Why no more members are admitted. It is set before `admitted` closes.
    failure: Arc<OnceLock<io::Error>>,
    timeout: Duration,
    context: Context,
}

impl Peers {
    /// Connects to the member with `rank`.
    ///
    /// # Errors
    ///
    /// [`Link`](crate::ErrorKind::Link) if it cannot be reached within the group's timeout.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection, which the other member may have accepted.
    pub async fn connect(&self, rank: usize) -> Result<Link, Error> {
        self.dial(rank, deadline_in(self.timeout)).await.map_err(|cause| self.context.error(cause))
    }

    /// Waits for a member to connect, and gives its rank.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if none does within the group's timeout, and
    /// [`Link`](crate::ErrorKind::Link) if the listener has failed or its task has panicked.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: no connection is lost.
    pub async fn accept(&self) -> Result<(usize, Link), Error> {
        let admitted = self.next_admitted(deadline_in(self.timeout)).await;
        admitted
            .and_then(|link| link.ok_or(Cause::NotDialed(None)))
            .map_err(|cause| self.context.error(cause))
    }

    /// Binds first and advertises afterwards, so that no member dials a port that is not open yet.
    pub(crate) async fn exchange(
        group: &mut Group,
        collective: Collective,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let (local, settings) = (group.local_addr, group.settings.clone());
        let listen_on = settings
            .listen_on
            .unwrap_or_else(|| addresses::to_listen_on(local, group.assignment.spans_hosts));
        let binding = async {
            Acceptor::bind(listen_on).await.map_err(|e| Cause::Listen(io::Error::from(e).into()))
        };
        let acceptor = group.run_local_step(collective, binding).await?;

        let advertised = addresses::to_advertise(settings.advertised, acceptor.local_addr(), local);
        let credentials = Credentials::new(group.assignment.token, group.collectives, group.rank());
        let (admit, admitted) = mpsc::channel(2 * group.size());
        let security = settings.security.clone();
        let listener =
            Listener::builder().listen_over(acceptor, move |stream| security.accept(stream));
        let (size, failure) = (group.size(), Arc::new(OnceLock::new()));
        tokio::spawn({
            let (failure, credentials) = (Arc::clone(&failure), credentials.clone());
            async move {
                let admitting = admission::admit_members(listener, credentials, size, &admit);
                if let Err(error) = catch_panic(admitting).await {
                    _ = failure.set(error);
                }
            }
        });

        let addresses =
            group.collective(collective, advertised.to_string().as_bytes(), deadline).await?;
        let dialer = Dialer {
            addresses,
            credentials,
            connector: settings.connector,
            security: settings.security,
            store: group.store_addr,
        };
        let context = group.settings.context(Step::Other);
        Ok(Self { dialer, admitted: admitted.into(), failure, timeout: settings.timeout, context })
    }

    pub(crate) async fn dial(&self, rank: usize, deadline: Instant) -> Result<Link, Cause> {
        let size = self.dialer.addresses.len();
        if rank >= size {
            return Err(no_such_rank(rank, size));
        }
        self.dialer
            .dial(rank, deadline)
            .await
            .map_err(|error| Cause::Dial { rank, error: error.into() })
    }

    /// Gives `None` at the deadline.
    pub(crate) async fn next_admitted(
        &self,
        deadline: Instant,
    ) -> Result<Option<(usize, Link)>, Cause> {
        match timeout_at(deadline, async { self.admitted.lock().await.recv().await }).await {
            Ok(None) => {
                let error = match self.failure.get() {
                    Some(error) => io::Error::new(error.kind(), error.to_string()),
                    None => io::Error::other("the runtime has shut down"),
                };
                Err(Cause::Listen(error.into()))
            }
            admitted => Ok(admitted.ok().flatten()),
        }
    }
}
