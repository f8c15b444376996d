//! Launchers that may or may not mean the same job.

use std::fs;

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

use crate::launching::{launch, launcher};
use crate::launching_nodes::Coordinator;
use crate::process::Process;
use crate::support::*;

/// Its workers say `word`, and then wait for the key `go` at the coordinator.
fn node(coordinator: &Coordinator, options: &str, word: &str) -> Process {
    let store = coordinator.addr();
    let script = format!("echo {word}; $0 kv wait go --store {store}");
    launch(&format!("-n 1 --store {store} {options}"), &script)
}

async fn release(coordinator: &Coordinator) {
    crate::command::run(&format!("kv set go 1 --store {}", coordinator.addr())).await.success();
}

#[tokio::test]
async fn a_node_that_differs_is_refused_and_the_job_goes_on() {
    let coordinator = Coordinator::start().await;
    let mut first = node(&coordinator, "--nodes 2", "a");
    assert_says(first.log_line().await, &["1 of 2 nodes has come"]);
    for (options, word, told) in [
        ("--nodes 2", "b", ["different arguments", "--job"]),
        ("--nodes 2 --restarts 3", "a", ["--restarts 3", "--restarts 0"]),
        ("--nodes 2 --hang-after 5s", "a", ["--hang-after 5s", "--hang-after unset"]),
    ] {
        assert_says(node(&coordinator, options, word).finish().await.failure(1), &told);
    }
    let second = node(&coordinator, "--nodes 2", "a");
    release(&coordinator).await;
    assert_eq!(first.finish().await.success(), "[0] a\n");
    assert_eq!(second.finish().await.success(), "[1] a\n");
}

#[tokio::test]
async fn nodes_of_a_named_job_or_with_stated_ranks_may_have_their_own_arguments() {
    let coordinator = Coordinator::start().await;
    release(&coordinator).await;
    for options in [["--job j", "--job j"], ["--node-rank 0", "--node-rank 1"]] {
        let nodes = [0, 1]
            .map(|at| node(&coordinator, &format!("--nodes 2 {}", options[at]), ["a", "b"][at]));
        for (node, word) in nodes.into_iter().zip(["] a", "] b"]) {
            assert_says(node.finish().await.success(), &[word]);
        }
    }
}

#[tokio::test]
async fn two_unnamed_jobs_of_one_node_run_side_by_side() {
    let coordinator = Coordinator::start().await;
    let mut nodes = [(); 2].map(|()| node(&coordinator, "--nodes 1", "a"));
    for node in &mut nodes {
        assert_eq!(node.line().await, "[0] a");
    }
    release(&coordinator).await;
    for node in nodes {
        node.finish().await.success();
    }
}

#[tokio::test]
async fn the_second_can_restart_after_the_first_has_taken_their_coordinator_away() {
    let options = format!("-n 1 --nodes 1 --restarts 1 --store {}", free_address(85));
    let start = || launch(&options, "echo $$; test $MUSTERPOINT_ROUND = 1 || exec sleep 99");
    let mut first = start();
    first.line().await;
    let mut second = start();
    let worker = second.line().await[4..].parse().unwrap();
    first.kill().await;
    kill(Pid::from_raw(worker), SIGKILL).unwrap();
    second.finish().await.success();
}

#[tokio::test]
async fn an_unused_spare_of_an_unnamed_job_says_that_it_has_run_nothing() {
    let coordinator = Coordinator::start().await;
    let mut members = [(); 2].map(|()| node(&coordinator, "--nodes 2", "a"));
    members[0].line().await;
    let mut spare = node(&coordinator, "--nodes 2", "a");
    assert_says(spare.log_line().await, &["spare"]);
    release(&coordinator).await;
    assert_says(spare.finish().await.failure(1), &["has run nothing", "--job"]);
}

#[tokio::test]
async fn launchers_that_were_started_together_must_say_whether_they_are_one_job() {
    for variables in [
        [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2")],
        [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2")],
    ] {
        let run = |options| Process::spawn(launcher(options, "echo ran").envs(variables)).finish();
        assert_says(run("-n 1").await.failure(2), &["--nodes 2", "--standalone"]);
        assert_eq!(run("-n 1 --standalone").await.success(), "[0] ran\n");
    }
}

#[tokio::test]
async fn a_log_folder_shows_the_newest_run_and_keeps_the_earlier_ones() {
    let folder = tempfile::tempdir().unwrap();
    let (dir, options) = (folder.path(), format!("-n 1 --log-dir {}", folder.path().display()));
    fs::create_dir(dir.join("round_0")).unwrap();
    fs::write(dir.join("round_0/copied"), "").unwrap();
    launch(&format!("{options} --restarts 1"), "echo first; exit 3").finish().await.failure(3);
    assert!(dir.join("round_1/root_cause.json").exists());
    let first = dir.join("latest").canonicalize().unwrap();

    // An older run that goes on takes no path back.
    let mut older = launch(&format!("{options} --restarts 1"), "echo $$; exec sleep 99");
    let worker = older.line().await[4..].parse().unwrap();
    launch(&options, "echo newest").finish().await.success();
    kill(Pid::from_raw(worker), SIGKILL).unwrap();
    older.line().await;

    let log = "round_0/rank_0/stdout.log";
    assert_eq!(fs::read_to_string(dir.join(log)).unwrap(), "newest\n");
    assert!(!dir.join("round_0/root_cause.json").exists() && !dir.join("round_1").is_symlink());
    assert_eq!(fs::read_to_string(first.join(log)).unwrap(), "first\n");
    assert!(
        dir.read_dir().unwrap().any(|entry| entry.unwrap().path().join("round_0/copied").exists())
    );
}

#[tokio::test]
async fn only_its_user_can_read_a_workers_exception() {
    let script = "stat -c %a $(dirname $TORCHELASTIC_ERROR_FILE); dirname $TORCHELASTIC_ERROR_FILE";
    let output = launch("-n 1", script).finish().await.success();
    let folder = output.strip_prefix("[0] 700\n[0] ").unwrap().trim();
    assert!(!std::path::Path::new(folder).exists());
}
