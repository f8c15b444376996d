//! The collectives that connect members with each other.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};
use musterpoint_proto::group::message::Collective;
use socket2::SockRef;
use tokio::time::Instant;

use crate::error::Cause;
use crate::{Error, Group, Link, Peers};

/// Enough to hide the round trips, and few enough to fit every listener's queue.
const CONCURRENT_DIALS: usize = 64;
/// Extra time for those who accept, so that a member whose dial times out can report why first.
const ACCEPT_GRACE: Duration = Duration::from_millis(250);

/// A member's two links in a ring. In a group of one, they are the ends of one connection.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ring {
    /// The link with the rank before, which for rank 0 is the last.
    pub previous: Link,
    /// The link with the rank after, which for the last is rank 0.
    pub next: Link,
}

/// Each of these is a collective, and so is [not cancel safe](Self#cancel-safety).
///
/// Besides the [usual errors](Self#errors), they fail as [`Link`](crate::ErrorKind::Link) if a link
/// cannot be made or breaks meanwhile. Every member is then told which ranks it was between.
impl Group {
    /// Exchanges addresses, so that any member can connect to any other when it needs to.
    pub async fn peers(&mut self) -> Result<Peers, Error> {
        Peers::exchange(self, Collective::Peers, self.deadline()).await
    }

    /// Connects each member with its two neighbours.
    ///
    /// ```no_run
    /// # async fn run(mut group: musterpoint_rendezvous::Group) -> std::io::Result<()> {
    /// let mut ring = group.ring().await?;
    /// ring.next.send_bytes("pass it on").await?;
    /// let heard = ring.previous.recv_bytes().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn ring(&mut self) -> Result<Ring, Error> {
        let (rank, size) = (self.rank(), self.size());
        let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
        let (mut dialed, mut accepted) =
            self.link(Collective::Ring, next..next + 1, previous..previous + 1).await?;
        let links = accepted.remove(&previous).zip(dialed.remove(&next));
        let (previous, next) = links.expect("every link that was asked for has been made");
        Ok(Ring { previous, next })
    }

    /// Connects each member with every other, and gives the links by rank.
    ///
    /// ```no_run
    /// # async fn run(mut group: musterpoint_rendezvous::Group) -> std::io::Result<()> {
    /// for (rank, link) in &mut group.mesh().await? {
    ///     link.send_bytes(format!("hello, {rank}")).await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn mesh(&mut self) -> Result<BTreeMap<usize, Link>, Error> {
        let (rank, size) = (self.rank(), self.size());
        let (mut links, accepted) = self.link(Collective::Mesh, 0..rank, rank + 1..size).await?;
        links.extend(accepted);
        Ok(links)
    }

    async fn link(
        &mut self,
        collective: Collective,
        to: Range<usize>,
        from: Range<usize>,
    ) -> Result<(BTreeMap<usize, Link>, BTreeMap<usize, Link>), Error> {
        let deadline = self.deadline();
        let peers = &Peers::exchange(self, collective, deadline).await?;
        // Nearest first, so that the members do not all begin with rank 0.
        let dials = stream::iter(to.rev())
            .map(|rank| async move { Ok((rank, peers.dial(rank, deadline).await?)) });
        let dialing = dials.buffer_unordered(CONCURRENT_DIALS).try_collect();
        let linking = async {
            let accepting = accept_all(peers, from, deadline + ACCEPT_GRACE);
            let (dialed, accepted): (BTreeMap<_, _>, _) = tokio::try_join!(dialing, accepting)?;
            // No member has finished yet, so none has closed a link on purpose.
            dialed.iter().chain(&accepted).try_for_each(|(&rank, link)| check_open(rank, link))?;
            Ok((dialed, accepted))
        };
        let (dialed, accepted) = self.run_local_step(collective, linking).await?;
        // Either every member has all its links, or every member gets an error.
        let broken = first_to_break(dialed.iter().chain(&accepted).collect());
        self.collective_unless(collective, &[], deadline + 2 * ACCEPT_GRACE, broken).await?;
        Ok((dialed, accepted))
    }
}

/// Asks the kernel itself, since tokio may not have heard of a close yet.
fn check_open(rank: usize, link: &Link) -> Result<(), Cause> {
    match SockRef::from(link.get_ref().tcp()).peek(&mut [MaybeUninit::uninit()]) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        peeked => loss(rank, peeked).map_or(Ok(()), Err),
    }
}

/// Completes when one of `links` is closed before its peer has sent anything.
async fn first_to_break(links: Vec<(&usize, &Link)>) -> Cause {
    let mut watches = FuturesUnordered::new();
    for (&rank, link) in links {
        watches.push(async move { loss(rank, link.get_ref().tcp().peek(&mut [0]).await) });
    }
    loop {
        match watches.next().await {
            Some(Some(cause)) => return cause,
            Some(None) => {}
            None => std::future::pending().await,
        }
    }
}

fn loss(rank: usize, peeked: io::Result<usize>) -> Option<Cause> {
    let error = match peeked {
        Ok(0) => io::Error::new(io::ErrorKind::UnexpectedEof, "it was closed"),
        Ok(_) => return None,
        Err(error) => error,
    };
    Some(Cause::LinkLost { rank, error: error.into() })
}

async fn accept_all(
    peers: &Peers,
    from: Range<usize>,
    deadline: Instant,
) -> Result<BTreeMap<usize, Link>, Cause> {
    let mut links = BTreeMap::new();
    while links.len() < from.len() {
        let Some((rank, link)) = peers.next_admitted(deadline).await? else {
            return Err(Cause::NotDialed(Some(
                from.filter(|rank| !links.contains_key(rank)).collect(),
            )));
        };
        if from.contains(&rank) {
            links.insert(rank, link);
        }
    }
    Ok(links)
}
