//! Elastic jobs in the library.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use futures::FutureExt;
use futures::future::join_all;
use macro_rules_attribute::apply;
use musterpoint::Security;
use musterpoint::rendezvous::{ErrorKind, Hosting, Job, JobBuilder, Round, RoundEndKind};
use musterpoint::store::{Client, Server};
use musterpoint::testing::{Authority, Proxy};
use tokio::sync::mpsc;

use crate::raw::serve;
use crate::support::*;

fn node(nodes: RangeInclusive<usize>) -> JobBuilder {
    Job::builder("job", nodes).settle(ms(50))
}

/// Nodes that state their ranks in turn.
fn start(count: usize, builder: &JobBuilder, coordinator: SocketAddr) -> Vec<Job> {
    (0..count).map(|rank| builder.clone().rank(rank).join(coordinator).unwrap()).collect()
}

async fn next_rounds(jobs: &mut [Job]) -> Vec<Round> {
    let rounds = soon(join_all(jobs.iter_mut().map(Job::next_round))).await;
    rounds.into_iter().map(|round| round.unwrap().unwrap()).collect()
}

async fn finish(rounds: Vec<Round>, jobs: &mut [Job]) {
    rounds.into_iter().for_each(Round::finish);
    for outcome in soon(join_all(jobs.iter_mut().map(Job::next_round))).await {
        assert!(outcome.unwrap().is_none());
    }
}

/// Each round's number, rank, size and restarts.
fn places(rounds: &[Round]) -> Vec<(u64, usize, usize, u32)> {
    rounds.iter().map(|r| (r.number(), r.rank(), r.size(), r.restarts())).collect()
}

/// Gives a node that has been told that it is a spare.
async fn spare(builder: &JobBuilder, coordinator: SocketAddr) -> Job {
    let (tell, mut told) = mpsc::unbounded_channel();
    let builder = builder.clone().on_progress(move |roster| _ = tell.send(roster.to_string()));
    let job = builder.join(coordinator).unwrap();
    assert_says(soon(told.recv()).await.unwrap(), &["waiting as a spare"]);
    job
}

#[apply(both_runtimes)]
async fn a_round_is_an_ordinary_group_and_the_job_ends_when_all_have_finished() {
    let port = ReservedPort::new();
    let mut jobs = start(3, &node(3..=3).card("card"), port.addr());
    let _coordinator = Server::builder().listen(port.listen());
    let mut rounds = next_rounds(&mut jobs).await;
    assert_eq!(places(&rounds), [(0, 0, 3, 0), (0, 1, 3, 0), (0, 2, 3, 0)]);
    join_all(rounds.iter_mut().map(async |round| {
        let (rank, group) = (round.rank() as u8, round.group());
        assert_eq!(&group.cards()[2], b"card");
        assert!(group.all_gather([rank]).await.unwrap().iter().eq([[0], [1], [2]]));
        assert_eq!(group.mesh().await.unwrap().len(), 2);
    }))
    .await;

    // The lead finishes first, and its store stays for the others.
    let (lead, store) = (rounds.remove(0), rounds[0].store().clone());
    let ended = lead.ended();
    lead.finish();
    let client = pending_after(jobs[0].next_round(), Client::connect(store)).await.unwrap();
    client.set("k", "v").await.unwrap();
    drop(client);
    finish(rounds, &mut jobs).await;
    assert_eq!(ended.await.kind(), RoundEndKind::Finished);
    assert!(jobs[0].next_round().await.unwrap().is_none());
}

#[apply(both_runtimes)]
async fn failures_use_one_restart_and_the_next_round_has_a_fresh_store() {
    let coordinator = serve(Server::builder()).await;
    let mut jobs = start(3, &node(3..=3).max_restarts(1), coordinator.local_addr());
    let rounds = next_rounds(&mut jobs).await;
    Client::connect(rounds[1].store()).await.unwrap().set("k", "v").await.unwrap();
    let ends = join_all(rounds.iter().map(Round::ended));
    rounds.into_iter().for_each(|round| round.fail("all at once"));
    let ends = soon(ends).await;
    assert!(ends.iter().all(|end| *end == ends[0] && end.kind() == RoundEndKind::Failed));

    let mut rounds = next_rounds(&mut jobs).await;
    assert_eq!(places(&rounds), [(1, 0, 3, 1), (1, 1, 3, 1), (1, 2, 3, 1)]);
    assert_eq!(Client::builder().status(rounds[0].store()).await.unwrap().totals.keys, 0);
    jobs.push(spare(&node(3..=3).max_restarts(1), coordinator.local_addr()).await);
    rounds.remove(2).fail(format!("disk\n{}", "é".repeat(9000)));
    let error = rounds[1].group().barrier().await.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::RoundEnded, Some(2)));
    assert_says(error, &["job \"job\", round 1", "node 2 (host ", "failed: disk\\né"]);

    drop(rounds);
    for error in soon(join_all(jobs.iter_mut().map(Job::next_round))).await {
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::JobFailed, Some(2)));
        let end = error.round_end().unwrap();
        assert!(end.reason().is_some_and(|text| text.len() == 4096 && text.ends_with("é…")));
        assert_says(error, &["no restart is left"]);
    }
}

#[tokio::test]
async fn a_job_grows_for_free_and_goes_on_without_its_lead() {
    let coordinator = serve(Server::builder()).await;
    let join = || node(1..=3).max_restarts(2).join(coordinator.local_addr()).unwrap();
    let mut jobs = vec![join()];
    let first = next_rounds(&mut jobs).await.remove(0);
    jobs.push(join());
    assert_eq!(soon(first.ended()).await.kind(), RoundEndKind::Grown);
    let rounds = next_rounds(&mut jobs).await;
    assert_eq!(places(&rounds), [(1, 0, 2, 0), (1, 1, 2, 0)]);

    let (end, ()) = soon(async { tokio::join!(rounds[1].ended(), jobs.remove(0).leave()) }).await;
    assert_eq!((end.kind(), end.rank()), (RoundEndKind::Left, Some(0)));
    assert_eq!(rounds[0].ended().await, end);
    let rounds = next_rounds(&mut jobs).await;
    assert_eq!(places(&rounds), [(2, 0, 1, 1)]);
    finish(rounds, &mut jobs).await;
}

#[tokio::test]
async fn a_round_that_is_dropped_or_out_of_step_ends_for_all() {
    let coordinator = serve(Server::builder()).await;
    let mut jobs = start(2, &node(2..=2), coordinator.local_addr());
    let mut rounds = next_rounds(&mut jobs).await;
    rounds.pop();
    let end = soon(rounds[0].ended()).await;
    assert_eq!((end.kind(), end.rank()), (RoundEndKind::Lost, Some(1)));

    let [mut a, mut b] = next_rounds(&mut jobs).await.try_into().unwrap();
    tokio::try_join!(a.group().barrier(), b.group().all_gather("")).unwrap_err();
    let end = soon(b.ended()).await;
    assert_eq!(end.kind(), RoundEndKind::Broken);
    assert_says(end, &["called barrier", "called all_gather"]);
    assert_eq!(places(&next_rounds(&mut jobs).await), [(2, 0, 2, 2), (2, 1, 2, 2)]);
}

#[tokio::test]
async fn a_round_runs_on_and_finishes_without_its_coordinator() {
    let coordinator = serve(Server::builder()).await;
    let proxy = Proxy::start(coordinator.local_addr());
    let mut jobs = start(2, &node(2..=2).silence_timeout(ms(600)), proxy.addr());
    let mut rounds = next_rounds(&mut jobs).await;
    proxy.freeze();
    // Heartbeats share the connection with results that come in many pieces.
    let value = vec![1; 1 << 20];
    while coordinator.totals().clients > 0 {
        for gathered in
            soon(join_all(rounds.iter_mut().map(|r| r.group().all_gather(&value)))).await
        {
            assert!(gathered.unwrap().iter().all(|theirs| theirs == value));
        }
    }
    finish(rounds, &mut jobs).await;
}

#[tokio::test]
async fn a_timeout_names_who_is_missing_or_why_there_is_no_coordinator() {
    let coordinator = serve(Server::builder()).await;
    let _patient = node(4..=4).rank(2).join(coordinator.local_addr()).unwrap();
    eventually(async || coordinator.totals().memory_bytes > 0).await;
    let impatient = node(4..=4).rank(0).timeout(ms(300));
    let error = soon(impatient.clone().join(coordinator.local_addr()).unwrap().next_round())
        .await
        .unwrap_err();
    assert_eq!((error.kind(), error.roster().unwrap().present()), (ErrorKind::TimedOut, 2));
    assert!(error.lost_ranks().iter().eq([1, 3]));
    assert_says(error, &["within 300ms: 2 of 4 nodes have come", "missing node ranks 1, 3"]);

    let (closed, frozen) = (ReservedPort::new(), SilentPeer::frozen());
    for (addr, cause) in [(closed.addr(), "refused"), (frozen.addr(), "frozen")] {
        let error = soon(impatient.clone().join(addr).unwrap().next_round()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_says(error, &["there is no coordinator", cause]);
    }
}

#[tokio::test]
async fn a_newcomer_in_conflict_is_refused_alone_and_other_jobs_are_apart() {
    let coordinator = serve(Server::builder()).await;
    let mut jobs = start(2, &node(2..=2), coordinator.local_addr());
    let rounds = next_rounds(&mut jobs).await;
    for (rival, kind) in
        [(node(2..=2).rank(1), ErrorKind::DuplicateRank), (node(2..=3), ErrorKind::WrongSize)]
    {
        let error =
            soon(rival.join(coordinator.local_addr()).unwrap().next_round()).await.unwrap_err();
        assert_eq!(error.kind(), kind);
    }
    let mut others = start(1, &Job::builder("job\n2 ü", 1..=1), coordinator.local_addr());
    finish(next_rounds(&mut others).await, &mut others).await;
    finish(rounds, &mut jobs).await;

    // The name is free again at once.
    let mut jobs = start(1, &node(1..=1), coordinator.local_addr());
    assert_eq!(places(&next_rounds(&mut jobs).await), [(0, 0, 1, 0)]);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_node_hosts_the_coordinator_and_guards_both_stores() {
    let (port, authority) = (ReservedPort::new(), Authority::new());
    let identity = authority.issue(["node"]);
    let tls = Security::mutual_from_pem(identity.cert(), identity.key(), authority.cert()).unwrap();
    let builder = node(2..=2).security(tls.clone()).hosting(Hosting::IfLocal);
    let mut jobs = start(2, &builder, port.addr());
    let rounds = next_rounds(&mut jobs).await;
    for store in [&port.addr().into(), rounds[1].store()] {
        assert_says(soon(Client::connect(store)).await.unwrap_err(), &["TLS"]);
        soon(Client::builder().security(tls.clone()).status(store)).await.unwrap();
    }
    finish(rounds, &mut jobs).await;

    // An allow-list never shuts the hosting node out.
    let port = ReservedPort::new();
    let mut jobs = start(1, &node(1..=1).allow([]).hosting(Hosting::IfLocal), port.addr());
    let rounds = next_rounds(&mut jobs).await;
    Client::builder().timeout(ms(200)).connect(port.addr()).await.unwrap_err();
    finish(rounds, &mut jobs).await;
}

#[tokio::test]
async fn impossible_settings_and_a_full_coordinator_are_refused_at_once() {
    #[expect(clippy::reversed_empty_ranges)]
    for (builder, cause) in [
        (node(0..=2), "node count is 0:2"),
        (node(3..=2), "node count is 3:2"),
        (node(1..=usize::MAX), "from 1 to 65536"),
        (node(2..=2).rank(2), "no node rank 2 among 2"),
        (node(1..=1).silence_timeout(ms(0)), "silence timeout"),
        (node(1..=1).card([0; 70_000]), "the card"),
        (node(1..=1).advertise("a b"), "cannot advertise"),
        (Job::builder("x".repeat(2000), 1..=1), "the name"),
    ] {
        let error = builder.join("127.0.0.1:1").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_says(error, &[cause]);
    }
    let full = serve(Server::builder().max_memory(1000)).await;
    let error = soon(node(1..=1).join(full.local_addr()).unwrap().next_round()).await.unwrap_err();
    assert_says(error, &["memory limit"]);
}

#[tokio::test]
async fn a_barrier_that_is_polled_once_and_left_does_not_stop_the_heartbeats() {
    let coordinator = serve(Server::builder()).await;
    let mut jobs = start(2, &node(2..=2).silence_timeout(ms(500)), coordinator.local_addr());
    let mut rounds = next_rounds(&mut jobs).await;
    let ended = rounds[0].ended();
    let [first, second] = &mut rounds[..] else { unreachable!() };
    let mut barrier = Box::pin(second.group().barrier());
    assert!((&mut barrier).now_or_never().is_none());
    pending_after(ended, tokio::time::sleep(ms(1500))).await;
    soon(first.group().barrier()).await.unwrap();
    soon(barrier).await.unwrap();
    finish(rounds, &mut jobs).await;
}

#[tokio::test]
async fn a_connectors_own_timeout_holds_in_every_builder() {
    let (port, connector) = (ReservedPort::new(), musterpoint::Connector::new().timeout(ms(50)));
    let (client, group) = (Client::builder(), musterpoint::rendezvous::Group::builder("group", 2));
    let mut job = node(2..=2).connector(connector.clone()).join(&port).unwrap();
    for error in [
        soon(client.connector(connector.clone()).connect(&port)).await.unwrap_err().to_string(),
        soon(group.connector(connector).join(&port)).await.unwrap_err().to_string(),
        soon(job.next_round()).await.unwrap_err().to_string(),
    ] {
        assert_says(error, &["timed out connecting"]);
    }
}
