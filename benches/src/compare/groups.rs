//! Groups of real members, all in this process.

use std::net::SocketAddr;

use musterpoint::Connector;
use musterpoint::rendezvous::Group;
use musterpoint::store::Client;
use tokio::task::JoinSet;

use super::block_on;
use super::load::{WAVE, source};
use super::servers::{Cost, Kind, Server};

async fn form(store: SocketAddr, size: usize) -> Vec<Group> {
    let mut joins = JoinSet::new();
    for rank in 0..size {
        while rank % WAVE == 0
            && Client::builder().status(store).await.unwrap().totals.clients < rank
        {
            tokio::task::yield_now().await;
        }
        let connector = Connector::new().bind_to(source(rank));
        joins.spawn(Group::builder("job", size).rank(rank).connector(connector).join(store));
    }
    joins.join_all().await.into_iter().map(Result::unwrap).collect()
}

pub(super) fn all_gather() -> Cost {
    block_on(async {
        let server = Server::start(Kind::Ours).await;
        let (members, mut kept) = (form(server.addr, 2048).await, Vec::new());
        let gathers = members.into_iter().map(async |mut group| {
            let gathered = group.all_gather([group.rank() as u8; 128]).await.unwrap();
            assert!(gathered.iter().enumerate().all(|(rank, value)| value == [rank as u8; 128]));
            group
        });
        server.measure(async { kept = JoinSet::from_iter(gathers).join_all().await }).await
    })
}

pub(super) fn life_cycle(size: usize) -> Cost {
    let live = async |mut group: Group| {
        for _ in 0..10 {
            group.barrier().await.unwrap();
        }
        group.leave().await.unwrap();
    };
    block_on(async {
        let server = Server::start(Kind::Ours).await;
        let work = async {
            JoinSet::from_iter(form(server.addr, size).await.into_iter().map(live)).join_all().await
        };
        server.measure(async { drop(work.await) }).await
    })
}
