//! Groups whose members share this process.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::{join_all, try_join_all};
use musterpoint::rendezvous::{ErrorKind, Group, GroupBuilder};
use musterpoint::store::Server;

use crate::raw::{self, Raw, serve};
use crate::support::*;

pub(crate) async fn form_with(
    server: &Server,
    size: usize,
    each: impl Fn(GroupBuilder) -> GroupBuilder,
) -> Vec<Group> {
    let joins = (0..size)
        .map(|rank| each(Group::builder("job", size).rank(rank)).join(server.local_addr()));
    soon(try_join_all(joins)).await.unwrap()
}

async fn form<const N: usize>() -> (Server, [Group; N]) {
    let server = serve(Server::builder()).await;
    let members = form_with(&server, N, |builder| builder).await;
    (server, members.try_into().unwrap())
}

pub(crate) async fn until_present(server: &Server, count: usize) {
    eventually(async || {
        server.status().groups.iter().map(|g| g.present.len()).sum::<usize>() == count
    })
    .await;
}

#[apply(both_runtimes)]
async fn stated_and_assigned_ranks_mix_and_everyone_gets_every_card() {
    let server = serve(Server::builder()).await;
    let mut joins = Vec::new();
    for (rank, card) in [(None, "first"), (None, ""), (Some(0), "zero"), (Some(2), "two")] {
        until_present(&server, joins.len()).await;
        let builder = Group::builder("job", 4).card(card);
        let builder = rank.into_iter().fold(builder, GroupBuilder::rank);
        joins.push(tokio::spawn(builder.join(server.local_addr())));
    }
    for (joined, rank) in try_join_all(joins).await.unwrap().into_iter().zip([1, 3, 0, 2]) {
        let group = joined.unwrap();
        assert_eq!((group.rank(), group.size(), group.cards().get(4)), (rank, 4, None));
        assert!(group.cards().iter().eq(["zero", "first", "two", ""].map(str::as_bytes)));
    }
}

#[apply(both_runtimes)]
async fn collectives_repeat_without_growth_and_leave_nothing_behind() {
    let (server, mut members) = form::<5>().await;
    let formed = server.totals().memory_bytes;
    join_all(members.iter_mut().map(async |group| {
        for round in 0..50 {
            let value = |rank: usize| vec![round as u8; rank * round % 7];
            let gathered = group.all_gather(value(group.rank())).await.unwrap();
            assert!(gathered.iter().eq((0..5).map(value).collect::<Vec<_>>().iter()));
            let root = round % 5;
            assert_eq!(
                group.broadcast(root, [group.rank() as u8]).await.unwrap(),
                [root as u8][..]
            );
            group.barrier().await.unwrap();
        }
    }))
    .await;
    assert_eq!(server.totals().memory_bytes, formed);
    try_join_all(members.map(Group::leave)).await.unwrap();
    let totals = server.totals();
    assert_eq!((totals.groups, totals.keys, totals.memory_bytes), (0, 0, 0));
}

#[tokio::test]
async fn a_result_is_held_once_and_survives_a_member_that_exits_first() {
    let (server, mut members) = form::<8>().await;
    let (last, others) = members.split_last_mut().unwrap();
    let value = vec![7; 256 << 10];
    // These send their part and are then too busy to fetch the result.
    let mut busy = pin!(try_join_all(others.iter_mut().map(|group| group.all_gather(&value))));
    pending_after(&mut busy, eventually(async || server.status().groups[0].missing.len() == 1))
        .await;
    last.all_gather(&value).await.unwrap();
    assert!((8 * value.len()..9 * value.len()).contains(&server.totals().memory_bytes));

    pending_after(last.barrier(), until_present(&server, 1)).await;
    until_present(&server, 0).await;
    assert!(busy.await.unwrap().iter().all(|gathered| gathered[7] == value));
}

#[apply(both_runtimes)]
async fn a_timeout_names_the_missing_apart_from_those_that_left() {
    let server = serve(Server::builder()).await;
    let join = |rank, timeout| {
        Group::builder("job", 80).rank(rank).timeout(timeout).join(server.local_addr())
    };
    let present = (0..80).filter(|rank| ![3, 17, 18, 19, 20, 41, 79].contains(rank));
    let patient: Vec<_> = present.map(|rank| tokio::spawn(join(rank, ms(60_000)))).collect();
    until_present(&server, patient.len()).await;

    assert_says(join(41, ms(100)).await.unwrap_err(), &["missing 3, 17-20, 79 of 80"]);
    let error = join(79, ms(100)).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "group \"job\", in join: timed out: missing 3, 17-20 of 80; came and left: 41"
    );
    assert!(error.attendance().unwrap().missing().iter().eq([3, 17, 18, 19, 20]));

    let _late =
        try_join_all([3, 17, 18, 19, 20, 41, 79].map(|rank| join(rank, ms(60_000)))).await.unwrap();
    assert!(try_join_all(patient).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn members_without_ranks_all_name_the_same_empty_rank() {
    let server = serve(Server::builder()).await;
    let joins = [300, 400]
        .map(|timeout| Group::builder("job", 3).timeout(ms(timeout)).join(server.local_addr()));
    for result in join_all(joins).await {
        assert_says(result.unwrap_err(), &["missing 2 of 3"]);
    }
}

#[apply(both_runtimes)]
async fn one_timeout_in_a_collective_tells_everyone() {
    let [mut a, mut b, mut absent] = musterpoint::testing::group(3).await.try_into().unwrap();
    a.set_timeout(ms(100));
    let (a, b) = tokio::join!(a.barrier(), b.barrier());
    for result in [a, b, absent.barrier().await] {
        assert_says(result.unwrap_err(), &["in barrier: timed out: missing 2 of 3"]);
    }
}

#[tokio::test]
async fn a_wrong_newcomer_is_told_at_once_and_disturbs_nobody() {
    let server = serve(Server::builder()).await;
    let addr = server.local_addr();
    let first = tokio::spawn(Group::builder("job", 2).rank(0).join(addr));
    until_present(&server, 1).await;
    let process = format!("pid {}", std::process::id());
    for (builder, kind, words) in [
        (Group::builder("job", 2).rank(0), ErrorKind::DuplicateRank, &*process),
        (Group::builder("job", 3), ErrorKind::WrongSize, "size is 3, but the group has size 2"),
        (Group::builder("job", 2).rank(2), ErrorKind::InvalidInput, "no rank 2"),
        (Group::builder("job", 0), ErrorKind::InvalidInput, "size is 0"),
        (Group::builder("job", 2).card(vec![0; 65_537]), ErrorKind::InvalidInput, "65536"),
    ] {
        let error = soon(builder.join(addr)).await.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert_says(error, &[words]);
    }
    Group::builder("another job", 1).rank(0).join(addr).await.unwrap();

    let mut second = Group::builder("job", 2).join(addr).await.unwrap();
    assert_eq!(Group::builder("job", 2).join(addr).await.unwrap_err().kind(), ErrorKind::Full);
    let mut first = first.await.unwrap().unwrap();
    tokio::try_join!(first.barrier(), second.barrier()).unwrap();
}

#[apply(both_runtimes)]
async fn different_collectives_fail_at_once_and_the_name_forms_again() {
    let (server, [mut a, mut b]) = form().await;
    let (barrier, broadcast) = tokio::join!(a.barrier(), b.broadcast(1, "old"));
    for error in [barrier.unwrap_err(), broadcast.unwrap_err(), a.all_gather("").await.unwrap_err()]
    {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_says(error, &["rank 0 called barrier", "rank 1 called broadcast from rank 1"]);
    }
    let mut again = form_with(&server, 2, |builder| builder).await;
    assert_eq!(
        try_join_all(again.iter_mut().map(|g| g.broadcast(1, "new"))).await.unwrap(),
        ["new"; 2]
    );
}

#[apply(both_runtimes)]
async fn leaving_fails_only_a_later_collective() {
    let (server, [a, mut b, mut c]) = form().await;
    a.leave().await.unwrap();
    let _new_round = pending_after(b.failed(), form_with(&server, 3, |builder| builder)).await;
    assert_says(c.barrier().await.unwrap_err(), &["rank 0 (host ", "has left the group"]);
    assert_eq!(b.failed().await.rank(), Some(0));
}

#[apply(both_runtimes)]
async fn a_cancelled_collective_takes_the_member_out() {
    let (server, [mut a, mut b]) = form().await;
    pending_after(a.barrier(), until_present(&server, 1)).await;
    assert_eq!(soon(b.failed()).await.kind(), ErrorKind::MemberLost);
    assert_eq!(a.barrier().await.unwrap_err().kind(), ErrorKind::Cancelled);
}

#[tokio::test]
async fn too_much_data_is_a_clear_error() {
    let server = serve(Server::builder().max_memory(10_000).max_request_len(20_000)).await;
    let group = &mut form_with(&server, 1, |builder| builder).await[0];
    assert_says(group.all_gather([0; 30_000]).await.unwrap_err(), &["not sent", "20000"]);
    group.barrier().await.unwrap();
    assert_says(group.all_gather([0; 15_000]).await.unwrap_err(), &["memory limit"]);
}

#[tokio::test]
async fn a_malformed_group_message_closes_the_connection() {
    let server = serve(Server::builder()).await;
    for call in [&[][..], &[99], &[2], &[0, 0, 0]] {
        let mut client = Raw::to(server.local_addr()).await;
        client.ask(&[128, 4, 0, 0, 0]).await;
        client.expect_drop_for(&[vec![130], raw::field(call)].concat()).await;
    }
}

#[apply(both_runtimes)]
async fn progress_is_reported_while_waiting() {
    let (server, present) = (serve(Server::builder()).await, Arc::new(AtomicUsize::new(0)));
    let seen = Arc::clone(&present);
    let builder =
        Group::builder("job", 2).on_progress(move |a| seen.store(a.present(), Ordering::Relaxed));
    let watching = tokio::spawn(builder.join(server.local_addr()));
    eventually(async || present.load(Ordering::Relaxed) == 1).await;
    let mut second = Group::builder("job", 2).join(server.local_addr()).await.unwrap();
    let mut first = watching.await.unwrap().unwrap();
    tokio::try_join!(first.barrier(), second.barrier()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[cfg(target_os = "linux")]
async fn a_host_can_retry_after_the_others_have_already_rejoined() {
    let addr = free_address(82);
    let member = || Group::builder("job", 2);
    let (mut host, guest) = tokio::try_join!(member().host(addr), member().join(addr)).unwrap();
    drop(guest);
    host.barrier().await.unwrap_err();
    let rejoining = tokio::spawn(member().join(addr));
    let observer = musterpoint::store::Client::builder();
    eventually(async || observer.status(addr).await.unwrap().totals.groups == 1).await;
    drop(host);

    let host = soon(member().host(addr)).await.unwrap();
    tokio::try_join!(host.leave(), rejoining.await.unwrap().unwrap().leave()).unwrap();
    bind_again(addr).await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_host_is_admitted_to_its_own_store_and_its_neighbours_are_not() {
    let addr = free_address(84);
    let store = Server::builder().allow(["192.0.2.0/24".parse().unwrap()]);
    let mut host = soon(Group::builder("job", 1).host_with(addr, store)).await.unwrap();
    host.barrier().await.unwrap();
    let neighbour = Raw(musterpoint::connect(addr).await.unwrap());
    neighbour.expect_drop_for(&[raw::VALIDATE, raw::PING].concat()).await;
    host.leave().await.unwrap();
}
