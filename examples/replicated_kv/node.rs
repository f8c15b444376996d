//! A replica's process: it registers, stands for election, and answers requests.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, anyhow};
use musterpoint::acceptor::Closing;
use musterpoint::rendezvous::Registry;
use musterpoint::{Framed, Server, calls};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::primary::Primary;
use crate::protocol::{NAME, Reply, Request};
use crate::replica::Replica;

#[derive(Default)]
struct Node {
    replica: Mutex<Replica>,
    primary: Mutex<Weak<Primary>>,
}

/// Runs until the server has shut down. The others reach that at `address`.
pub(crate) async fn run(
    server: Server,
    registry: &Registry,
    address: SocketAddr,
    replicas: usize,
) -> Result<()> {
    let node = Arc::<Node>::default();
    let serving = server
        .with_state(Arc::clone(&node))
        .run(|stream, _, closing, node| serve(node, stream, closing));
    tokio::select! {
        end = serving => drop(end?),
        failed = stand(&node, registry, address, replicas) => failed?,
    }
    registry.flush().await;
    Ok(())
}

/// Registers, and leads whenever it is elected.
async fn stand(
    node: &Node,
    registry: &Registry,
    address: SocketAddr,
    replicas: usize,
) -> Result<()> {
    let (_entry, mut watch) = (registry.register(NAME, address).await?, registry.watch(NAME)?);
    let mut view = watch.next().await?;
    loop {
        let primary = Arc::new(Primary::new(registry.elect(NAME, address).await?, replicas));
        *node.primary.lock().unwrap() = Arc::downgrade(&primary);
        let why = loop {
            tokio::select! {
                newer = watch.next() => view = newer?,
                lost = primary.lock.lost() => break lost.into(),
                Err(fenced) = primary.lead(view.entries()) => break fenced,
            }
        };
        tracing::warn!("this replica is no longer the primary: {why}");
    }
}

async fn serve(node: Arc<Node>, mut stream: TcpStream, closing: Closing) -> Result<()> {
    stream.write_u8(node.primary().is_ok().into()).await?;
    let answer = async |request| {
        node.answer(request).await.unwrap_or_else(|error| Reply::Failed(error.to_string()))
    };
    Ok(calls::serve(Framed::new(stream).postcard(), closing, answer).await?)
}

impl Node {
    async fn answer(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Get(key) => self.primary()?.get(&key).await,
            Request::Set(write) => self.primary()?.set(write).await,
            Request::Fence(fence) => Ok(self.replica.lock().unwrap().fence(fence)),
            Request::Append(from, log) => Ok(self.replica.lock().unwrap().append(from, log)),
        }
    }

    fn primary(&self) -> Result<Arc<Primary>> {
        let own = self.primary.lock().unwrap().upgrade().filter(|primary| primary.is_ready());
        own.ok_or_else(|| anyhow!("this replica is not the primary"))
    }
}
