//! `musterpoint run --nodes`, with several launchers on this host.

use musterpoint::store::Server;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::launching::{is_running, launch, launcher, sorted};
use crate::process::Process;
use crate::raw::serve;
use crate::support::*;

/// Says where it stands, and waits to be stopped unless it is in round `$LAST`.
const WORKER: &str = "echo $MUSTERPOINT_ROUND $TORCHELASTIC_RESTART_COUNT $RANK/$WORLD_SIZE
    test $MUSTERPOINT_ROUND = $LAST || exec sleep 99";

pub(crate) struct Coordinator(Server);

impl Coordinator {
    pub(crate) async fn start() -> Self {
        Self(serve(Server::builder()).await)
    }

    pub(crate) fn addr(&self) -> std::net::SocketAddr {
        self.0.local_addr()
    }

    pub(crate) async fn status(&self, flags: &str) -> String {
        crate::command::start(&format!("status --store {}{flags}", self.addr()))
            .finish()
            .await
            .success()
    }

    fn node(&self, options: &str, script: &str) -> Process {
        launch(&format!("--store {} {options}", self.0.local_addr()), script)
    }

    /// Starts a node for each of `ranks`, and waits until their workers of round 0 are running.
    async fn running<const N: usize>(&self, options: &str, last: u32) -> [Process; N] {
        let script = format!("LAST={last}; {WORKER}");
        let mut nodes = std::array::from_fn(|rank| {
            self.node(&format!("-n 1 --node-rank {rank} {options}"), &script)
        });
        for (rank, node) in nodes.iter_mut().enumerate() {
            assert_eq!(node.line().await, format!("[{rank}] 0 0 {rank}/{N}"));
        }
        nodes
    }
}

#[tokio::test]
async fn nodes_differ_in_size_and_node_0_holds_rank_0_though_it_comes_last() {
    let (port, script) = (ReservedPort::new(), "$0 join all >/dev/null
        echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $TORCHELASTIC_RUN_ID");
    let options = format!("--nodes 2 --job ü/7 --store {}", port.addr());
    let mut host = launch(&format!("-n 2 --node-rank 1 {options}"), script);
    assert_says(host.log_line().await, &["1 of 2 nodes has come: 1 (host ", "missing node rank 0"]);
    let lead = launch(&format!("-n 1 --node-rank 0 --no-host {options}"), script);
    assert_eq!(lead.finish().await.success(), "[0] 0/3 0/1 0/2 ü/7\n");
    assert_eq!(
        sorted(&host.finish().await.success()),
        ["[1] 1/3 0/2 1/2 ü/7", "[2] 2/3 1/2 1/2 ü/7"]
    );
}

#[tokio::test]
async fn the_lead_keeps_its_store_until_every_node_has_finished() {
    let coordinator = Coordinator::start().await;
    let script = "if [ $RANK = 0 ]; then $0 kv set lead $$; else
        while kill -0 $($0 kv get lead) 2>/dev/null; do :; done; sleep 0.2; $0 kv add late; fi";
    let [lead, other] =
        [0, 1].map(|rank| coordinator.node(&format!("-n 1 --nodes 2 --node-rank {rank}"), script));
    assert_eq!(other.finish().await.success(), "[1] 1\n");
    lead.finish().await.success();
}

#[tokio::test]
async fn failures_on_several_nodes_use_one_restart_and_all_report_the_last() {
    let coordinator = Coordinator::start().await;
    let script = "echo $TORCHELASTIC_RESTART_COUNT; $0 join all >/dev/null
        case $TORCHELASTIC_RESTART_COUNT.$RANK in 0.*) exit 1;; 1.2) exit 7;; *) exec sleep 99;; esac";
    let mut reports = Vec::new();
    for node in [(); 3].map(|()| coordinator.node("-n 1 --nodes 3 --restarts 1", script)) {
        let finished = node.finish().await;
        assert!(finished.stdout.lines().map(|line| &line[4..]).eq(["0", "1"]), "{finished:?}");
        reports.push(finished.failure(7).lines().last().unwrap().to_owned());
    }
    assert_says(&reports[0], &["musterpoint: rank 2 (pid ", "exited with code 7 on host "]);
    assert!(reports.iter().all(|report| *report == reports[0]), "{reports:?}");
}

#[tokio::test]
async fn the_job_goes_on_when_the_lead_is_killed() {
    let coordinator = Coordinator::start().await;
    let [lead, second, third] =
        coordinator.running("--nodes 2:3 --settle 1m --restarts 1", 1).await;
    lead.signal(SIGKILL);
    assert_eq!(third.finish().await.success(), "[1] 1 1 1/2\n");
    let finished = second.finish().await;
    assert_says(&finished.stderr, &["node 0 (host ", "was killed", "restart 1 of 1"]);
    assert_eq!(finished.success(), "[0] 1 1 0/2\n");
}

#[tokio::test]
async fn a_lost_node_with_no_restart_left_fails_the_others() {
    let coordinator = Coordinator::start().await;
    let [lead, other] = coordinator.running("--nodes 2", 9).await;
    other.signal(SIGKILL);
    assert_says(lead.finish().await.failure(1), &["\nmusterpoint: node 1 (host ", "was killed"]);
}

#[tokio::test]
async fn a_new_node_brings_one_new_round_with_an_empty_store() {
    let coordinator = Coordinator::start().await;
    let script = "echo $($0 kv add seen-$RANK) $TORCHELASTIC_RESTART_COUNT $RANK/$WORLD_SIZE
        test $WORLD_SIZE = 2 || exec sleep 99";
    let mut first = coordinator.node("-n 1 --nodes 1:3 --settle 50ms", script);
    assert_eq!(first.line().await, "[0] 1 0 0/1");
    let second = coordinator.node("-n 1 --nodes 1:3 --settle 50ms", script);
    assert_eq!(first.finish().await.success(), "[0] 1 0 0/2\n");
    assert_eq!(second.finish().await.success(), "[1] 1 0 1/2\n");
}

#[tokio::test]
async fn a_frozen_node_is_replaced_within_the_silence_time_and_then_refused() {
    let (coordinator, options) =
        (Coordinator::start().await, "--nodes 2 --silence 1s --restarts 1");
    let [mut lead, frozen] = coordinator.running(options, 9).await;
    frozen.signal(SIGSTOP);
    let mut replacement =
        coordinator.node(&format!("-n 1 --node-rank 1 {options}"), &format!("LAST=9; {WORKER}"));
    assert_eq!([lead.line().await, replacement.line().await], ["[0] 1 1 0/2", "[1] 1 1 1/2"]);
    frozen.signal(SIGCONT);
    assert_says(
        frozen.finish().await.failure(1),
        &["node 1 (host ", "fell silent", "not certain", "states node rank 1, and so does another"],
    );
}

#[tokio::test]
async fn stopping_one_launcher_lets_the_workers_of_every_node_save() {
    let coordinator = Coordinator::start().await;
    let script = "sleep 99 & trap 'sleep 3.3; $0 join saving >/dev/null && echo saved; exit' TERM; echo $$; wait";
    let mut nodes =
        [0, 1].map(|rank| coordinator.node(&format!("-n 1 --nodes 2 --node-rank {rank}"), script));
    let workers = [nodes[0].line().await, nodes[1].line().await];
    nodes[0].signal(SIGTERM);
    for ((rank, node), code) in nodes.into_iter().enumerate().zip([143, 1]) {
        let finished = node.finish().await;
        assert_eq!((finished.code, finished.stdout), (Some(code), format!("[{rank}] saved\n")));
    }
    assert!(!workers.iter().any(|line| is_running(line)));
}

#[tokio::test]
async fn a_node_that_cannot_start_its_workers_says_so_on_every_node() {
    let coordinator = Coordinator::start().await;
    let (good, store) = (
        coordinator.node("-n 1 --nodes 2 --job j", "sleep 99"),
        coordinator.0.local_addr().to_string(),
    );
    let bad = Process::start(
        "musterpoint",
        &["run", "-n", "1", "--nodes", "2", "--job", "j", "--store", &store, "/no/such"],
    );
    for node in [good, bad] {
        assert_says(node.finish().await.failure(1), &["cannot start \"/no/such\""]);
    }
}

#[tokio::test]
async fn waiting_ends_at_the_timeout_or_at_a_signal() {
    let (coordinator, port) = (Coordinator::start().await, ReservedPort::new());
    let alone = coordinator.node("-n 1 --nodes 3 --node-rank 1 --timeout 300ms", "true");
    assert_says(alone.finish().await.failure(1), &["job \"default\"", "missing node ranks 0, 2"]);
    let guest = launch(
        &format!("-n 1 --nodes 1 --no-host --timeout 300ms --store {}", port.addr()),
        "true",
    );
    assert_says(guest.finish().await.failure(1), &["there is no coordinator", "refused"]);

    let mut waiting = coordinator.node("-n 1 --nodes 2", "true");
    waiting.log_line().await;
    waiting.signal(SIGTERM);
    waiting.finish().await.failure(143);
    for wrong in
        ["--nodes 0", "--nodes 3:2", "--nodes 2 --node-rank 2", "--node-rank 0", "--attach 1"]
    {
        coordinator.node(&format!("-n 1 {wrong}"), "true").finish().await.failure(2);
    }
}

#[tokio::test]
async fn a_scheduler_gives_the_name_and_the_rank_but_only_nodes_joins_launchers() {
    let (coordinator, script) =
        (Coordinator::start().await, "echo $TORCHELASTIC_RUN_ID $RANK/$WORLD_SIZE");
    let task = |rank: &str, options: &str| {
        let mut run =
            launcher(&format!("-n 1 --store {}{options}", coordinator.0.local_addr()), script);
        run.envs([("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "2")]);
        Process::spawn(run.envs([("SLURM_PROCID", rank), ("RANK", "0"), ("WORLD_SIZE", "9")]))
    };
    let [second, first] = ["1", "0"].map(|rank| task(rank, " --nodes 2"));
    assert_eq!(second.finish().await.success(), "[1] slurm-7.0 1/2\n");
    assert_eq!(first.finish().await.success(), "[0] slurm-7.0 0/2\n");

    let apart = task("1", " --job mine --standalone").finish().await;
    assert_eq!(apart.success(), "[0] mine 0/1\n");
}
