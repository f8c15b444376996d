//! Tells this process's launcher, if it has one, that a failure here is the fault of other ranks.

use std::env;
use std::os::unix::net::UnixDatagram;
use std::str::FromStr;

use musterpoint_proto::relay::message::LostPeers;
use musterpoint_proto::wire::encode;

use crate::Ranks;

/// A group has failed because of the `lost` ranks. `place` is this member's stated rank, and the size.
///
/// It never waits. A launcher that gets nothing goes by what the process prints.
pub(crate) fn report(lost: Ranks, place: (Option<usize>, usize)) -> Option<()> {
    let path = env::var_os(LostPeers::VARIABLE).filter(|_| !lost.is_empty())?;
    let (round, rank) = (number("MUSTERPOINT_ROUND")?, number("RANK")?);
    let is_whole_job = place == (Some(rank), number("WORLD_SIZE")?);
    let lost = if is_whole_job { lost } else { Ranks::default() };
    let socket = UnixDatagram::unbound().ok()?;
    socket.set_nonblocking(true).ok()?;
    socket.send_to(&encode(&LostPeers { round, rank, lost }), path).ok().map(drop)
}

fn number<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}
