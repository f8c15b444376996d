//! Four processes meet around an embedded store, form a mesh, and count primes together.

use std::{env, io};

use musterpoint::rendezvous::Group;
use musterpoint::store::Server;
use tokio::process::Command;

const SIZE: usize = 4;
const LIMIT: usize = 1_000_000;

#[tokio::main]
async fn main() -> io::Result<()> {
    if let Some(store) = env::args().nth(1) {
        return member(&store).await;
    }

    let store = Server::bind("127.0.0.1:0").await?;
    let mut command = Command::new(env::current_exe()?);
    command.arg(store.local_addr().to_string()).kill_on_drop(true);
    for mut child in (0..SIZE).map(|_| command.spawn()).collect::<io::Result<Vec<_>>>()? {
        if !child.wait().await?.success() {
            return Err(io::Error::other("a member failed"));
        }
    }
    Ok(())
}

async fn member(store: &str) -> io::Result<()> {
    let mut group = Group::builder("primes", SIZE).join(store).await?;
    let mut mesh = group.mesh().await?;

    let rank = group.rank();
    let share = rank * LIMIT / SIZE..(rank + 1) * LIMIT / SIZE;
    let is_prime = |n: &usize| *n > 1 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let found = share.clone().filter(is_prime).count();
    println!("rank {rank} found {found} primes in {share:?}");

    let mut total = found;
    for link in mesh.values_mut() {
        link.send_bytes(found.to_string()).await?;
    }
    for link in mesh.values_mut() {
        let theirs = link.recv_bytes().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        total += String::from_utf8_lossy(&theirs).parse::<usize>().map_err(io::Error::other)?;
    }
    if rank == 0 {
        println!("together: {total} primes below {LIMIT}");
    }
    Ok(group.leave().await?)
}
