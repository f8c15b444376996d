//! Direct links between the members of a group.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::{join_all, try_join_all};
use musterpoint::rendezvous::{ErrorKind, Group, GroupBuilder};
use musterpoint::store::Server;
use musterpoint::{Endpoint, connect, handshake};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::groups::{form_with, until_present};
use crate::raw::serve;
use crate::support::*;

#[apply(both_runtimes)]
async fn rings_and_meshes_of_any_size_link_the_right_members() {
    for size in [1, 2, 3, 9] {
        let server = serve(Server::builder()).await;
        let mut members = form_with(&server, size, |builder| builder).await;
        let each = members.iter_mut().map(async |group| {
            let (rank, mut ring) = (group.rank(), group.ring().await.unwrap());
            ring.next.send_bytes([rank as u8]).await.unwrap();
            let heard = ring.previous.recv_bytes().await.unwrap().unwrap();
            assert_eq!(usize::from(heard[0]), (rank + size - 1) % size);

            let mut mesh = group.mesh().await.unwrap();
            assert!(mesh.keys().copied().eq((0..size).filter(|&other| other != rank)));
            for (&other, link) in &mut mesh {
                link.send_bytes([rank as u8, other as u8]).await.unwrap();
            }
            for (&other, link) in &mut mesh {
                assert_eq!(
                    link.recv_bytes().await.unwrap().unwrap(),
                    [other as u8, rank as u8][..]
                );
            }
        });
        soon(join_all(each)).await;
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn strangers_and_earlier_rounds_are_turned_away() {
    let server = serve(Server::builder()).await;
    let addr = free_address(80);
    let round = async |builder: GroupBuilder| {
        let builder = builder.advertise(addr.into());
        builder.join(server.local_addr()).await.unwrap().peers().await.unwrap()
    };
    let old = round(Group::builder("job", 1)).await;
    until_present(&server, 0).await;
    let new = round(Group::builder("job", 1).listen_on(addr.into())).await;

    assert_says(old.connect(0).await.unwrap_err(), &["cannot reach rank 0", "another round"]);
    assert_says(
        handshake::connect(addr, "hello").await.unwrap_err(),
        &["for the members of a group"],
    );
    // Had either been admitted, its link would be the first to come out.
    new.connect(0).await.unwrap().send_bytes("me").await.unwrap();
    let (rank, mut link) = new.accept().await.unwrap();
    assert_eq!((rank, link.recv_bytes().await.unwrap().unwrap()), (0, "me".into()));
}

#[apply(both_runtimes)]
async fn a_member_that_cannot_be_reached_is_named_to_everyone() {
    let (port, server) = (ReservedPort::new(), serve(Server::builder()).await);
    let closed = port.addr();
    let mut members = form_with(&server, 2, |b| b.advertise(Endpoint::from(closed))).await;
    members[1].set_timeout(ms(300));
    for result in soon(join_all(members.iter_mut().map(Group::mesh))).await {
        assert_says(result.unwrap_err(), &["cannot reach rank 0", &closed.to_string()]);
    }
}

/// Forwards connections to `store`, and counts the bytes that come back.
async fn metered(store: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    let ((acceptor, addr), total) = (listen().await, Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&total);
    tokio::spawn(musterpoint::Server::new(acceptor).serve(move |member, _| {
        let counted = Arc::clone(&counted);
        async move {
            let (mut from_member, mut to_member) = member.into_split();
            let (mut from_store, mut to_store) = connect(store).await?.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_member, &mut to_store).await });
            let mut buffer = [0; 4096];
            while let len @ 1.. = from_store.read(&mut buffer).await? {
                counted.fetch_add(len, Ordering::Relaxed);
                to_member.write_all(&buffer[..len]).await?;
            }
            Ok(())
        }
    }));
    (addr, total)
}

#[tokio::test]
async fn a_ring_costs_each_member_the_same_bytes_at_any_size() {
    let mut per_member = Vec::new();
    for size in [4, 40] {
        let server = serve(Server::builder()).await;
        let (addr, total) = metered(server.local_addr()).await;
        let mut members =
            try_join_all((0..size).map(|_| Group::builder("job", size).join(addr))).await.unwrap();
        total.store(0, Ordering::Relaxed);
        soon(try_join_all(members.iter_mut().map(Group::ring))).await.unwrap();
        per_member.push(total.load(Ordering::Relaxed) / size);
    }
    assert!(per_member[1] <= per_member[0] + 2, "{per_member:?}");
}

/// Rank 0 is reached through a relay. That cuts rank 1's link once it is made, and holds rank 2's
/// back, so the mesh is still forming when the link dies.
#[apply(both_runtimes)]
#[cfg(target_os = "linux")]
async fn a_link_that_dies_while_a_mesh_forms_fails_it_by_name() {
    for is_cut_in_the_last_step in [false, true] {
        let (server, (relay, advertised)) = (serve(Server::builder()).await, listen().await);
        let real = free_address(83);
        let members = (0..3).map(async |rank| {
            let mut builder = Group::builder("job", 3).rank(rank);
            if rank == 0 {
                builder = builder.listen_on(real.into()).advertise(advertised.into());
            }
            builder.join(server.local_addr()).await?.mesh().await
        });
        let cutting = async {
            let mut callers = Vec::new();
            for _ in 0..2 {
                let (mut caller, mut request) = (relay.accept().await.unwrap().0, [0; 109]);
                caller.read_exact(&mut request).await.unwrap();
                callers.push((request[53], request, caller));
            }
            callers.sort_by_key(|&(rank, ..)| rank);
            let (_, request, mut caller) = callers.remove(0);
            let (mut callee, mut reply) = (connect(real).await.unwrap(), [0; 80]);
            callee.write_all(&request).await.unwrap();
            callee.read_exact(&mut reply).await.unwrap();
            caller.write_all(&reply).await.unwrap();
            let mut confirmation = [0; 32];
            caller.read_exact(&mut confirmation).await.unwrap();
            callee.write_all(&confirmation).await.unwrap();
            if is_cut_in_the_last_step {
                until_present(&server, 1).await;
            }
            drop((caller, callee));
            std::future::pending::<()>().await;
        };
        let results = tokio::select! {
            results = soon(join_all(members)) => results,
            () = cutting => unreachable!(),
        };
        let errors: Vec<_> = results.into_iter().map(Result::unwrap_err).collect();
        assert_eq!((errors[1].kind(), errors[1].rank()), (ErrorKind::Link, Some(0)));
        errors.iter().for_each(|error| assert_says(error, &["the link with rank 0 broke"]));
    }
}
