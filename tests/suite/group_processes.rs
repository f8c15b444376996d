//! Groups whose members are processes that get killed, stopped, or exit early.

use std::net::SocketAddr;

use musterpoint::store::{Client, Server};
use nix::sys::signal::{SIGCONT, SIGSTOP};
use tokio::io::AsyncWriteExt;

use crate::command::{run, start};
use crate::groups::until_present;
use crate::process::{Process, command};
use crate::raw::serve;
use crate::support::*;

fn member(store: SocketAddr, size: usize, rank: usize, steps: &str) -> Process {
    let line = format!("member {store} --size {size} --rank {rank} {steps}");
    Process::start("peer", &line.split_whitespace().collect::<Vec<_>>())
}

async fn joined<const N: usize>(store: SocketAddr, steps: [&str; N]) -> [Process; N] {
    let mut members: [_; N] = std::array::from_fn(|rank| member(store, N, rank, steps[rank]));
    for member in &mut members {
        assert_says(member.line().await, &["joined"]);
    }
    members
}

fn identity(rank: usize, process: &Process) -> String {
    format!(
        "rank {rank} (host {}, pid {})",
        musterpoint::socket::host_name(),
        process.child.id().unwrap()
    )
}

async fn unblock(process: &mut Process) {
    process.child.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
}

/// A port for a member to host the store on, at an address that no other test uses.
fn unused(last_octet: u8) -> SocketAddr {
    std::net::TcpListener::bind(SocketAddr::from(([127, 0, 1, last_octet], 0)))
        .unwrap()
        .local_addr()
        .unwrap()
}

#[tokio::test]
async fn a_death_before_the_group_forms_only_frees_the_rank() {
    let server = serve(Server::builder()).await;
    let [survivor, victim] = [0, 1].map(|rank| member(server.local_addr(), 3, rank, "mesh leave"));
    until_present(&server, 2).await;
    victim.kill().await;
    until_present(&server, 1).await;
    let error = member(server.local_addr(), 3, 1, "--timeout 0.2").finish().await.failure(1);
    assert_says(error, &["missing 2 of 3"]);

    let [second, third] = [1, 2].map(|rank| member(server.local_addr(), 3, rank, "mesh leave"));
    for process in [survivor, second, third] {
        assert_says(process.finish().await.success(), &["Mesh"]);
    }
    assert_eq!(server.totals().memory_bytes, 0);
}

#[tokio::test]
async fn a_kill_or_an_exit_fails_pending_and_later_collectives_by_name() {
    for is_killed in [true, false] {
        let server = serve(Server::builder()).await;
        let steps = ["barrier", "block barrier", "watch", "block"];
        let [pending, mut later, watching, mut victim] = joined(server.local_addr(), steps).await;
        until_present(&server, 1).await;
        let who = identity(3, &victim);
        if is_killed {
            victim.child.start_kill().unwrap()
        } else {
            unblock(&mut victim).await
        }

        assert_says(pending.finish().await.failure(1), &["in barrier", &who]);
        assert_says(watching.finish().await.failure(1), &[&who]);
        unblock(&mut later).await;
        assert_says(later.finish().await.failure(1), &[&who]);

        for process in joined(server.local_addr(), ["gather leave"; 4]).await {
            process.finish().await.success();
        }
    }
}

#[tokio::test]
async fn a_member_that_is_killed_after_its_own_arrival_still_fails_the_collective() {
    let server = serve(Server::builder()).await;
    let [waiting, victim, _absent] = joined(server.local_addr(), ["mesh", "mesh", "block"]).await;
    until_present(&server, 2).await;
    let who = identity(1, &victim);
    victim.kill().await;
    assert_says(waiting.finish().await.failure(1), &["in mesh", &who]);
}

#[tokio::test]
async fn processes_that_disagree_are_told_how() {
    let server = serve(Server::builder()).await;
    let addr = server.local_addr();
    let first = member(addr, 2, 0, "barrier");
    until_present(&server, 1).await;
    let pid = format!("pid {}", first.child.id().unwrap());
    assert_says(
        member(addr, 2, 0, "").finish().await.failure(1),
        &["rank 0 is already taken", &pid],
    );
    assert_says(member(addr, 3, 1, "").finish().await.failure(1), &["the group has size 2"]);
    for process in [member(addr, 2, 1, "gather"), first] {
        assert_says(process.finish().await.failure(1), &["called barrier", "called all_gather"]);
    }
}

#[tokio::test]
async fn a_host_that_finishes_first_does_not_cut_off_the_rest() {
    let store = unused(1);
    let [mut host, slow] = joined(store, ["--host block gather leave", "gather leave"]).await;
    let observer = Client::builder();
    eventually(async || observer.status(store).await.unwrap().groups[0].missing.len() == 1).await;
    slow.signal(SIGSTOP);
    unblock(&mut host).await;
    eventually(async || observer.status(store).await.unwrap().groups[0].left.len() == 1).await;
    // Its store would refuse these by now if it had not waited.
    for _ in 0..20 {
        pending_after(host.child.wait(), observer.status(store)).await.unwrap();
    }
    slow.signal(SIGCONT);
    assert_says(slow.finish().await.success(), &["Gather"]);
    host.finish().await.success();

    for process in joined(store, ["--host barrier", "barrier", "barrier"]).await {
        process.finish().await.success();
    }
}

#[tokio::test]
async fn a_host_that_is_killed_or_times_out_is_explained() {
    let store = unused(2);
    let [host, guest] = joined(store, ["--host block", "barrier"]).await;
    let who = identity(0, &host);
    host.kill().await;
    assert_says(guest.finish().await.failure(1), &[&who, "hosted the store"]);

    for process in [member(store, 3, 1, ""), member(store, 3, 0, "--host --timeout 2")] {
        assert_says(process.finish().await.failure(1), &["missing 2 of 3"]);
    }
}

#[tokio::test]
async fn a_frozen_store_ends_a_collective_at_its_deadline() {
    let mut server = start("serve --listen 127.0.0.1:0");
    let [mut alone] = joined(server.listening().await, ["--timeout 0.5 block barrier"]).await;
    server.signal(SIGSTOP);
    unblock(&mut alone).await;
    assert_says(alone.finish().await.failure(1), &["frozen"]);
}

#[tokio::test]
async fn join_prints_the_cards_and_takes_its_place_from_any_launcher() {
    let server = serve(Server::builder()).await;
    let store = server.local_addr().to_string();
    let launchers: [&[_]; 4] = [
        &[("RANK", "0"), ("WORLD_SIZE", "4"), ("SLURM_PROCID", "3"), ("SLURM_NTASKS", "9")],
        &[("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "4")],
        &[("SLURM_PROCID", "2\r"), ("SLURM_NTASKS", " 4")],
        &[("JOB_COMPLETION_INDEX", "3"), ("WORLD_SIZE", "\"4\"")],
    ];
    let members = launchers.iter().zip(["a", "\"", "\x1b\u{9b}", ""]).map(|(variables, card)| {
        let mut join = command("musterpoint", &["join", "job", "--store", &store, "--card", card]);
        Process::spawn(join.envs(variables.iter().copied()))
    });
    for (rank, member) in members.collect::<Vec<_>>().into_iter().enumerate() {
        let json = format!(r#"{{"rank":{rank},"size":4,"cards":["a","\"","\u001b\u009b",""]}}"#);
        assert_eq!(member.finish().await.success(), json + "\n");
    }

    let error = run(&format!("join job --size 3 --rank 1 --timeout 100ms --store {store}"))
        .await
        .failure(1);
    assert_says(error, &["missing 0, 2 of 3"]);
    let full = serve(Server::builder().max_memory(10)).await;
    let error = run(&format!("join job --size 1 --store {}", full.local_addr())).await.failure(1);
    assert_says(error, &["memory limit"]);
    assert_says(run("join job").await.failure(2), &["--size"]);
    assert_says(run("join job --size 2 --rank 2").await.failure(2), &["no rank 2"]);
    let confused = Process::spawn(command("musterpoint", &["join", "job"]).env("RANK", "-1"));
    assert_says(confused.finish().await.failure(2), &["RANK is \"-1\""]);
}

#[tokio::test]
async fn join_shows_progress_on_a_terminal() {
    use std::io::Read;

    let server = serve(Server::builder()).await;
    let size = nix::pty::Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let line = format!("join job --size 3 --timeout 10s --store {}", server.local_addr());
    let mut join = command("musterpoint", &line.split(' ').collect::<Vec<_>>());
    let _join = join
        .env("TERM", "xterm")
        .env_remove("NO_COLOR")
        .stderr(terminal.slave)
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let reading = tokio::task::spawn_blocking(move || {
        let (mut screen, mut shown) = (std::fs::File::from(terminal.master), Vec::new());
        while !shown.ends_with(b"missing 1-2 of 3") {
            (&mut screen).take(1).read_to_end(&mut shown).unwrap();
        }
        shown
    });
    assert_says(String::from_utf8_lossy(&reading.await.unwrap()), &["1/3"]);
}
