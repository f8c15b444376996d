//! What `musterpoint run` does about bad hosts and repeated failures, with real processes. The rules
//! themselves are under the launcher's simulator.

use std::path::Path;
use std::time::Instant;

use nix::sys::signal::SIGKILL;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::launching::is_running;
use crate::launching_nodes::Coordinator;
use crate::process::{Process, command};
use crate::support::*;

/// Says its round, its restarts and its place, and succeeds once there is a file `done`.
const WORK: &str = "echo $MUSTERPOINT_ROUND $TORCHELASTIC_RESTART_COUNT $RANK/$WORLD_SIZE
    until [ -e done ]; do sleep 0.02; done";

pub(crate) fn start_in(folder: &Path, words: &[&str], script: &str) -> Process {
    Process::spawn(command("musterpoint", words).args(["sh", "-c", script]).current_dir(folder))
}

pub(crate) struct Job {
    pub(crate) coordinator: Coordinator,
    pub(crate) folder: TempDir,
    flags: Vec<&'static str>,
}

impl Job {
    pub(crate) async fn new(flags: &'static str, more: &[&'static str]) -> Self {
        let flags = flags.split(' ').chain(more.iter().copied()).collect();
        Self { coordinator: Coordinator::start().await, folder: tempdir().unwrap(), flags }
    }

    /// Its workers run `first`, and then [`WORK`]. They and its health check have `$NODE`.
    pub(crate) fn node(&self, name: &str, first: &str) -> Process {
        let store = self.coordinator.addr().to_string();
        let mut run = command("musterpoint", &["run", "-n", "1", "--job", "a", "--store", &store]);
        run.args(&self.flags).args(["sh", "-c", &format!("{first}\n{WORK}")]);
        Process::spawn(run.env("NODE", name).current_dir(&self.folder))
    }

    pub(crate) fn touch(&self, name: &str) {
        std::fs::write(self.folder.path().join(name), "").unwrap();
    }

    pub(crate) async fn until_status_has(&self, text: &str) {
        eventually(async || self.coordinator.status("").await.contains(text)).await;
    }
}

pub(crate) async fn until_said(node: &mut Process, text: &str) -> String {
    loop {
        let line = node.log_line().await;
        if line.contains(text) {
            return line;
        }
    }
}

pub(crate) async fn until_printed(node: &mut Process, text: &str) {
    while !node.line().await.ends_with(text) {}
}

#[tokio::test]
async fn a_spare_takes_the_rank_of_a_host_whose_worker_always_fails() {
    let ecc = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered' >&2; exit 1";
    for (failure, next, why) in [
        ("exit 3", "2 2 1/2", "it was the root cause of round 1 and of the one before"),
        (ecc, "1 1 1/2", "its hardware has failed in round 0"),
    ] {
        let job = Job::new("--nodes 2 --restarts 2", &[]).await;
        let good = job.node("good", "");
        job.until_status_has("1 of 2").await;
        let mut bad = job.node("bad", &format!("until [ -e go ]; do sleep 0.02; done; {failure}"));
        until_said(&mut bad, "round 0").await;
        let mut spare = job.node("spare", "");
        job.until_status_has("1 spare").await;
        job.touch("go");

        until_printed(&mut spare, next).await;
        assert_says(until_said(&mut bad, "this node is excluded").await, &[why]);
        let pid = bad.child.id().unwrap();
        assert_says(
            job.coordinator.status("").await,
            &["excluded: ", &format!("(pid {pid}), since {why}")],
        );
        let status: Value = serde_json::from_str(&job.coordinator.status(" --json").await).unwrap();
        let node = &status["jobs"][0]["nodes"][0];
        assert_eq!((&node["state"], &node["reason"]), (&"excluded".into(), &why.into()));
        job.touch("done");
        for node in [good, bad, spare] {
            node.finish().await.success();
        }
    }
}

#[tokio::test]
async fn a_newcomer_with_a_broken_environment_costs_no_restart() {
    let job = Job::new("--nodes 1:2 --settle 50ms --fatal-exit-codes 2", &[]).await;
    let mut first = job.node("first", "");
    until_printed(&mut first, "0 0 0/1").await;
    let mut newcomer = job.node("newcomer", "exit 2");
    until_printed(&mut first, "2 0 0/1").await;
    until_said(&mut newcomer, "it was new to round 1, and its workers failed at once").await;
    job.touch("done");
    let finished = first.finish().await;
    assert_says(&finished.stderr, &["that node is new, so this uses no restart"]);
    finished.success();
}

#[tokio::test]
async fn a_newcomer_that_cannot_reach_a_server_or_its_peers_costs_no_restart() {
    for error in ["ConnectionRefusedError: Connection refused", "Gloo connectFullMesh failed"] {
        let job = Job::new("--nodes 1:2 --settle 50ms --grace 100ms", &[]).await;
        let mut first = job.node("first", "");
        until_printed(&mut first, "0 0 0/1").await;
        let _newcomer = job.node("newcomer", &format!("echo {error} >&2; exit 1"));
        until_printed(&mut first, "2 0 0/1").await;
    }
}

#[tokio::test]
async fn a_newcomer_that_times_out_in_a_collective_is_not_put_out() {
    let job = Job::new("--nodes 1:2 --settle 50ms --grace 100ms --restarts 1", &[]).await;
    let mut first = job.node("first", "");
    until_printed(&mut first, "0 0 0/1").await;
    let _newcomer = job.node("newcomer", "echo Gloo: Timed out waiting >&2; exit 1");
    until_printed(&mut first, "2 1 0/2").await;
}

#[tokio::test]
async fn a_spare_that_exits_with_a_fatal_code_at_once_gives_way_to_the_next() {
    let job = Job::new("--nodes 2 --restarts 2 --fatal-exit-codes 2", &[]).await;
    let mut good = job.node("good", "");
    job.until_status_has("1 of 2").await;
    let _bad = job.node("bad", "until [ -e spares ]; do sleep 0.02; done; exit 3");
    until_printed(&mut good, "0 0 0/2").await;
    let _broken = job.node("broken", "exit 2");
    job.until_status_has("1 spare").await;
    let mut healthy = job.node("healthy", "");
    job.until_status_has("2 spares").await;
    job.touch("spares");
    until_printed(&mut healthy, "3 2 1/2").await;
}

#[tokio::test]
async fn a_newcomer_that_cannot_start_the_program_costs_no_restart_either() {
    let job = Job::new("--nodes 1:2 --settle 50ms", &[]).await;
    let mut first = job.node("first", "");
    until_printed(&mut first, "0 0 0/1").await;
    let line = format!(
        "run -n 1 --job a --nodes 1:2 --settle 50ms --store {} ./absent",
        job.coordinator.addr()
    );
    assert_says(crate::command::start(&line).finish().await.failure(1), &["cannot start"]);
    until_printed(&mut first, "2 0 0/1").await;
}

#[tokio::test]
async fn restarts_slow_down_and_a_fatal_code_ends_the_job() {
    let (folder, began) = (tempdir().unwrap(), Instant::now());
    let script = "echo $MUSTERPOINT_ROUND; exit $((MUSTERPOINT_ROUND < 5 ? 1 : 64))";
    let words = [
        "run",
        "-n",
        "1",
        "--restarts",
        "100",
        "--max-pause",
        "1.2",
        "--fatal-exit-codes",
        " 2, 64",
    ];
    let finished = start_in(folder.path(), &words, script).finish().await;
    assert!(began.elapsed() >= ms(2200) && finished.stdout.ends_with("[0] 5\n"), "{finished:?}");
    let said = finished.failure(64);
    let pauses = said.lines().filter_map(|line| Some(line.split_once("the next waits for ")?.1));
    assert!(pauses.eq(["1s", "1s 200ms"]), "{said}");
    assert!(said.ends_with("exited with code 64; no restart, for --fatal-exit-codes\n"), "{said}");
}

#[tokio::test]
async fn only_lines_that_match_count_as_progress_once_the_start_is_over() {
    let folder = tempdir().unwrap();
    let script = "sleep 1.5; for i in $(seq 8); do echo step $i; sleep 0.2; done; while :; do echo retrying; sleep 0.05; done";
    let flags =
        ["--hang-after", "1s", "--startup", "2.5s", "--progress", r"^step \d", "--log-dir", "logs"];
    let launchers = [&["run", "-n", "1"][..], &["torchrun", "--no-python"]];
    for run in launchers.map(|words| start_in(folder.path(), &[words, &flags].concat(), script)) {
        let finished = run.finish().await;
        assert_says(&finished.stdout, &["step 8\n"]);
        assert_says(
            finished.failure(1),
            &["no rank has printed a line that matches --progress for 1s"],
        );
    }
    let stacks = std::fs::read_to_string(folder.path().join("logs/round_0/stacks.txt")).unwrap();
    assert!(stacks.starts_with("rank 0 on "), "{stacks}");
}

#[tokio::test]
async fn a_job_grows_right_after_its_checkpoint() {
    let job = Job::new("--nodes 1:2 --settle 50ms", &["--grow-after", "^saved$"]).await;
    let saves = "test $WORLD_SIZE = 2 || { echo saving; until [ -e go ]; do sleep 0.02; done
        while :; do echo saved >&2; sleep 0.1; done; }";
    let mut first = job.node("first", saves);
    until_printed(&mut first, "saving").await;
    let mut second = job.node("second", "");
    until_said(&mut second, "waiting as a spare, while round 0 runs").await;
    job.touch("go");
    until_printed(&mut second, "1 0 1/2").await;
}

#[tokio::test]
async fn a_node_that_fails_its_health_check_gets_no_rank() {
    let check = r"echo $NODE >>checked; test ! -e $NODE-is-ill || { printf 'ok\nGPU 3: \033[2Jlost\n\n' >&2; exit 4; }";
    let job = Job::new("--nodes 1 --restarts 1", &["--health-check", check]).await;
    job.touch("a-is-ill");
    let mut a = job.node("a", "");
    let why = "health check exited with code 4: GPU 3: \\u{1b}[2Jlost";
    until_said(&mut a, why).await;
    let mut b = job.node("b", "until [ -e b-is-ill ]; do echo working; sleep 0.02; done; exit 1");
    until_printed(&mut b, "working").await;
    let mut c = job.node("c", "");
    job.until_status_has("1 spare").await;
    assert_says(job.coordinator.status("").await, &["unfit: ", why]);

    job.touch("b-is-ill");
    until_printed(&mut c, "1 1 0/1").await;
    until_said(&mut b, why).await;
    let checked = std::fs::read_to_string(job.folder.path().join("checked")).unwrap();
    assert_eq!(["b", "c"].map(|node| checked.matches(node).count()), [2, 1], "{checked}");
}

#[tokio::test]
async fn a_health_check_ends_with_all_it_has_started_at_its_limit_or_with_its_launcher() {
    for limit in ["300ms", "1h"] {
        let folder = tempdir().unwrap();
        let check = "sleep 99 & echo child $! >pid; wait";
        let words = ["run", "-n", "1", "--health-check", check, "--health-timeout", limit];
        let mut run = start_in(folder.path(), &words, "true");
        let child = || std::fs::read_to_string(folder.path().join("pid")).unwrap_or_default();
        eventually(async || child().ends_with('\n')).await;
        match limit {
            "1h" => run.signal(SIGKILL),
            _ => drop(until_said(&mut run, "the health check has not ended within 300ms").await),
        }
        eventually(async || !is_running(child().trim())).await;
    }
}

#[tokio::test]
async fn a_file_timer_ends_its_own_worker_and_no_other_process() {
    let mut stranger = Process::spawn(tokio::process::Command::new("sleep").arg("99"));
    let script = r#"timer() { echo "{\"pid\": $1, \"scope_id\": \"$2\", \"expiration_time\": $3, \"signal\": 9}" >$TORCHELASTIC_TIMER_FILE; }
        timer $STRANGER theirs 1; timer $$ load $(($(date +%s) + 1000)); timer $$ load -1; timer $$ step 2; exec sleep 99"#;
    let mut run = crate::launching::launcher("-n 1", script);
    run.env("TORCHELASTIC_ENABLE_FILE_TIMER", "1")
        .env("STRANGER", stranger.child.id().unwrap().to_string());
    let said = Process::spawn(&mut run).finish().await.failure(137);
    assert_says(said, &["was ended by its timer \"step\"", "a hang"]);
    assert!(stranger.child.try_wait().unwrap().is_none());
}

#[tokio::test]
async fn impossible_flags_are_refused_and_nodes_must_agree() {
    for (flags, cause) in [
        (&["--progress", "step"][..], "--hang-after"),
        (&["--hang-after", "1m", "--progress", "step ("], "no regular expression"),
        (&["--grow-after", ""], "is a shell variable unset?"),
        (&["--health-check", " "], "is a shell variable unset?"),
        (&["--health-timeout", "1m"], "--health-check"),
        (&["--fatal-exit-codes", "2,0"], "\"0\" is not an exit code from 1 to 255"),
        (&["--no-growth", "--grow-after", "saved"], "cannot be used with"),
    ] {
        let run = start_in(Path::new("."), &[&["run", "-n", "1"], flags].concat(), "true");
        assert_says(run.finish().await.failure(2), &[cause]);
    }
    let mut job = Job::new("--nodes 2", &["--fatal-exit-codes", "64,2"]).await;
    let _first = job.node("first", "");
    job.until_status_has("1 of 2").await;
    job.flags.truncate(2);
    let refusal = job.node("second", "").finish().await.stderr;
    assert_says(
        refusal,
        &["has --fatal-exit-codes unset, but another", "has --fatal-exit-codes 2,64"],
    );
}
