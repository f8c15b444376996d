//! The collectives that connect members with each other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use musterpoint_store::member::Collective;
use tokio::time::Instant;

use crate::error::Cause;
use crate::{Error, Group, Link, Peers};

/// Enough to hide the round trips, and few enough to fit every listener's queue.
const CONCURRENT_DIALS: usize = 64;
/// A member that cannot dial knows why, so those who wait for it give it time to say so.
const LATE: Duration = Duration::from_millis(250);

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
impl Group {
    /// Exchanges addresses, so that any member can connect to any other when it needs to.
    pub async fn peers(&mut self) -> Result<Peers, Error> {
        Peers::exchange(self, Collective::Peers, self.deadline()).await
    }

    /// Connects each member with its two neighbours.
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
        let linking = futures::future::try_join(dialing, accept_all(peers, from, deadline + LATE));
        let links = self.as_one(collective, linking).await?;
        // Either every member has all its links, or every member gets an error.
        self.collective(collective, &[], deadline + 2 * LATE).await?;
        Ok(links)
    }
}

async fn accept_all(
    peers: &Peers,
    from: Range<usize>,
    deadline: Instant,
) -> Result<BTreeMap<usize, Link>, Cause> {
    let mut links = BTreeMap::new();
    while links.len() < from.len() {
        let Some((rank, link)) = peers.next_admitted(deadline).await else {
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
