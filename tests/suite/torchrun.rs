//! `musterpoint torchrun`. The interoperability tests compare it with the real one.

use nix::sys::signal::SIGUSR1;

use crate::launching::sorted;
use crate::process::{Process, command};
use crate::support::*;
use crate::unattended::{Job, until_said};

/// `echo` stands in for Python, so a script's line shows its interpreter's arguments.
fn torchrun(flags: &str, words: &[&str], variables: &[(&str, &str)]) -> Process {
    let mut run = command("musterpoint", &["torchrun"]);
    run.args(flags.split_whitespace()).args(words);
    run.envs([("PYTHON_EXEC", "echo"), ("PET_LOG_DIR", "/dev/null")]).env_remove("OMP_NUM_THREADS");
    Process::spawn(run.envs(variables.iter().copied()))
}

fn shell(flags: &str, script: &str) -> Process {
    torchrun(flags, &["--no-python", "sh", "-c", script], &[])
}

#[tokio::test]
async fn every_spelling_gives_the_same_workers() {
    for (flags, variables) in [
        ("--nproc-per-node 2", &[][..]),
        ("--standalone --nnodes=1:1 --nproc_per_node=2", &[("PET_NPROC_PER_NODE", "5")]),
        (
            "--nproc_per_node 1 --nnode 1 --nproc-per 2 --",
            &[("PET_NO_PYTHON", "0"), ("PET_NNODES", "")],
        ),
        ("--rdzv_backend c10d --rdzv_endpoint localhost:0", &[("PET_NPROC_PER_NODE", "2")]),
    ] {
        let run = torchrun(
            flags,
            &["train.py", "--nnodes", "-m", "--", "--store=$local_rank", "--help"],
            variables,
        );
        let expected =
            [0, 1].map(|rank| format!("-u train.py --nnodes -m -- --store={rank} --help"));
        assert_eq!(sorted(&run.finish().await.success()), expected, "{flags}");
    }
    assert_eq!(
        torchrun("a.b", &[], &[("PET_MODULE", "1")]).finish().await.success(),
        "-u -m a.b\n"
    );
}

#[tokio::test]
async fn what_cannot_be_honoured_is_an_error_that_names_it() {
    for (flags, named) in [
        ("--numa-binding node", "--numa-binding"),
        ("--logs-specs custom", "--logs-specs"),
        ("--event_log_handler console", "--event-log-handler"),
        ("--rdzv-backend zookeeper", "--rdzv-backend"),
        ("--rdzv-backend c10d --rdzv-conf store_type=file", "store_type=file"),
        ("--rdzv-conf join_timeout=soon", "join_timeout"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:0", "--rdzv-endpoint"),
        ("--nnodes 2 --standalone", "--standalone"),
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--signals-to-handle SIGKILL", "SIGKILL"),
        ("--node-rank 3", "--node-rank"),
        ("--tee 4", "--tee"),
        ("-m --no-python", "--no-python"),
        ("--use-env", "--use-env"),
    ] {
        assert_says(torchrun(flags, &["train.py"], &[]).finish().await.failure(2), &[named]);
    }
}

#[tokio::test]
async fn both_back_ends_join_nodes_and_count_ranks_by_role() {
    let script = "echo $RANK $ROLE_NAME $ROLE_RANK/$ROLE_WORLD_SIZE $OMP_NUM_THREADS";
    let port = ReservedPort::new();
    let flags = format!("--nnodes 2 --master-port {}", port.addr().port());
    let second = shell(&format!("{flags} --node-rank 1 --nproc-per-node 2 --role b"), script);
    assert_eq!(shell(&format!("{flags} --role a"), script).finish().await.success(), "0 a 0/1\n");
    assert_eq!(sorted(&second.finish().await.success()), ["1 b 0/2 1", "2 b 1/2 1"]);

    let flags = format!(
        "--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint {} --rdzv-conf last_call_timeout=0.1",
        port.addr()
    );
    let [a, b] = [(); 2].map(|()| shell(&flags, script));
    let output = a.finish().await.success() + &b.finish().await.success();
    assert_eq!(sorted(&output), ["0 default 0/2", "1 default 1/2"]);
}

#[tokio::test]
async fn one_static_node_keeps_its_port_over_restarts() {
    let port = ReservedPort::new();
    let flags = format!("--master-port {} --max-restarts 1", port.addr().port());
    let run = shell(&flags, "echo $MASTER_ADDR:$MASTER_PORT; test $TORCHELASTIC_RESTART_COUNT = 1");
    assert_eq!(run.finish().await.success(), format!("{}\n", port.addr()).repeat(2));
}

#[tokio::test]
async fn the_signals_and_the_timeouts_are_those_of_the_flags() {
    let mut run =
        shell("--signals-to-handle SIGUSR1 --shutdown-timeout 0.1", "trap '' USR1; echo; sleep 99");
    run.line().await;
    run.signal(SIGUSR1);
    assert_says(run.finish().await.failure(138), &["killed rank 0"]);

    let port = ReservedPort::new();
    let flags =
        format!("--nnodes 2 --master-port {} --exit-barrier-timeout 0.1", port.addr().port());
    let [slow, quick] = [0, 1]
        .map(|rank| shell(&format!("{flags} --node-rank {rank}"), "test $RANK = 1 || sleep 99"));
    assert_says(quick.finish().await.failure(1), &["have not finished within 100ms"]);
    assert_says(slow.finish().await.failure(1), &["node 1", "has left"]);
}

#[tokio::test]
async fn the_next_stage_of_a_script_does_not_join_what_is_left_of_the_last() {
    let port = ReservedPort::new();
    let node = |rank: usize, script: &str| {
        let flags = format!("--nnodes 2 --master-port {} --max-restarts 1", port.addr().port());
        shell(&format!("{flags} --node-rank {rank}"), script)
    };
    let [mut killed, mut survivor] = [0, 1].map(|rank| node(rank, "echo first; sleep 99"));
    tokio::join!(killed.line(), survivor.line());
    killed.kill().await;
    let next = node(0, "echo second");
    assert_says(survivor.finish().await.failure(1), &["another run of the job"]);
    assert_eq!(node(1, "echo second").finish().await.success(), "second\n");
    next.finish().await.success();
}

#[tokio::test]
async fn a_spare_with_another_command_does_not_share_in_the_success() {
    let job = Job::new("--nodes 1", &[]).await;
    let mut member = job.node("member", "");
    member.line().await;
    let (same, other) = (job.node("same", ""), job.node("other", "exit 1"));
    job.until_status_has("2 spares").await;
    job.touch("done");
    same.finish().await.success();
    assert_says(other.finish().await.failure(1), &["has run nothing", "another script"]);
}

#[tokio::test]
async fn static_waits_for_a_port_that_is_taken_unless_another_job_has_it() {
    let port = ReservedPort::new();
    let (holder, flags) =
        (port.listen(), format!("--nnodes 2 --master-port {}", port.addr().port()));
    let mut first = shell(&flags, "echo up; sleep 99");
    until_said(&mut first, "waiting for the coordinator's port").await;
    drop(holder);
    let _second = shell(&format!("{flags} --node-rank 1"), "echo up; sleep 99");
    first.line().await;
    let another = shell(&format!("{flags} --rdzv-id another"), "true").finish().await;
    assert_says(another.failure(1), &["in use by the launcher of another job"]);
}

#[tokio::test]
async fn a_job_has_succeeded_while_its_leftovers_still_run() {
    let job = Job::new("", &[]).await;
    let flags = format!("--nnodes 1:2 --settle 0 --silence 1s --store {}", job.coordinator.addr());
    let done = job.folder.path().join("done");
    // It outlasts the lease too.
    let upload = format!("until [ -e {} ]; do sleep 0.02; done; sleep 1.5", done.display());
    let run = shell(&flags, &format!("({upload}; echo uploaded) &"));
    job.until_status_has("succeeded").await;
    job.touch("done");
    assert_eq!(run.finish().await.success(), "uploaded\n");
}
