//! `musterpoint run`.

use nix::sys::signal::{SIGINT, SIGKILL, SIGTERM};
use tokio::process::Command;

use crate::process::{Process, command, path_of};
use crate::support::*;

/// In the script, `$0` is the `musterpoint` command.
pub(crate) fn launcher(options: &str, script: &str) -> Command {
    let mut run = command("musterpoint", &["run"]);
    run.args(options.split(' ')).args(["--", "sh", "-c", script]).arg(path_of("musterpoint"));
    run
}

pub(crate) fn launch(options: &str, script: &str) -> Process {
    Process::spawn(&mut launcher(options, script))
}

pub(crate) fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// The letter that `ps` shows. `line` ends with a process id.
pub(crate) fn state_of(line: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", line.rsplit(' ').next().unwrap()));
    stat.ok()?.rsplit_once(") ")?.1.chars().next()
}

pub(crate) fn is_running(line: &str) -> bool {
    state_of(line).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}

#[tokio::test]
async fn ranks_get_their_variables_and_their_lines_a_prefix() {
    let script = r#"test "$MUSTERPOINT_STORE" = "$MASTER_ADDR:$MASTER_PORT" || exit 9
        echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $TORCHELASTIC_USE_AGENT_STORE
        printf 'no newline' >&2"#;
    let finished = launch("-n 2", script).finish().await;
    assert_eq!(sorted(&finished.stderr), ["[0] no newline", "[1] no newline"]);
    assert_eq!(sorted(&finished.success()), ["[0] 0 0 2 2 True", "[1] 1 1 2 2 True"]);
}

#[tokio::test]
async fn the_cores_are_divided_among_the_workers_unless_the_user_has_chosen() {
    let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1).to_string();
    for (options, set, seen) in [("-n 2", "", &*share), ("-n 2", "77", "77"), ("-n 1", "", "")] {
        let mut run = launcher(options, "echo $OMP_NUM_THREADS");
        let output = Process::spawn(run.env("OMP_NUM_THREADS", set)).finish().await.success();
        assert_eq!(sorted(&output)[0], format!("[0] {seen}"));
    }
}

#[tokio::test]
async fn a_script_in_place_of_a_program_gets_a_hint() {
    let folder = tempfile::tempdir().unwrap();
    for (file, hint) in
        [("train.py", "python train.py"), ("./a.py", "python ./a.py"), ("job", "./job")]
    {
        std::fs::write(folder.path().join(file), "").unwrap();
        let mut run = command("musterpoint", &["run", "-n", "2", file]);
        assert_says(Process::spawn(run.current_dir(&folder)).finish().await.failure(1), &[hint]);
    }
}

#[tokio::test]
async fn no_output_is_lost_or_mixed() {
    let output = launch("-n 3", "seq 50000").finish().await.success();
    for rank in 0..3 {
        let prefix = format!("[{rank}] ");
        let numbers = output.lines().filter_map(|line| line.strip_prefix(&prefix));
        assert!(numbers.map(|number| number.parse::<u32>().unwrap()).eq(1..=50_000));
    }
}

#[tokio::test]
async fn several_runs_share_a_machine() {
    for run in [(); 3].map(|()| launch("-n 2", "$0 join job >/dev/null && $0 kv add n")) {
        let output = run.finish().await.success();
        assert_eq!(sorted(&output.replace("[0] ", "").replace("[1] ", "")), ["1", "2"]);
    }
}

#[tokio::test]
async fn a_failure_stops_the_rest_and_leaves_no_orphan() {
    let script = "trap '' TERM; sleep 99 & echo $!; setsid sleep 99 & echo $!
        $0 join job >/dev/null; test $RANK = 1 && exit 7; wait";
    let finished = launch("-n 3 --grace 100ms", script).finish().await;
    assert_eq!(finished.stdout.lines().filter(|line| !is_running(line)).count(), 6);
    assert_says(finished.failure(7), &["rank 1 (pid ", "exited with code 7"]);

    assert_says(launch("-n 1", "kill -SEGV $$").finish().await.failure(139), &["SIGSEGV"]);
    launch("-n 1", "kill -40 $$").finish().await.failure(168);
    let missing = Process::start("musterpoint", &["run", "-n", "2", "--", "/no/such/program"]);
    assert_says(missing.finish().await.failure(1), &["cannot start \"/no/such/program\""]);
}

#[tokio::test]
async fn ending_the_launcher_ends_the_job() {
    for (signal, code) in [(SIGINT, Some(130)), (SIGTERM, Some(143)), (SIGKILL, None)] {
        let mut run = launch("-n 2", "sleep 99 & echo $!; wait");
        let sleepers = [run.line().await, run.line().await];
        run.signal(signal);
        assert_eq!(run.finish().await.code, code);
        eventually(async || !sleepers.iter().any(|line| is_running(line))).await;
    }
}

#[tokio::test]
async fn a_hangup_is_ignored_under_nohup() {
    let mut nohup = Command::new("nohup");
    nohup.arg(path_of("musterpoint")).args([
        "run",
        "-n",
        "1",
        "sh",
        "-c",
        "kill -HUP $PPID; echo alive",
    ]);
    assert_eq!(Process::spawn(&mut nohup).finish().await.success(), "[0] alive\n");
}

#[tokio::test]
async fn each_attempt_has_a_new_store() {
    let script = "$0 kv add n; test $TORCHELASTIC_RESTART_COUNT = 2 || exit 3";
    assert_eq!(launch("-n 1 --restarts 5", script).finish().await.success(), "[0] 1\n".repeat(3));
    assert_says(launch("-n 1 --restarts 1", script).finish().await.failure(3), &["restart 1 of 1"]);
}

#[tokio::test]
async fn each_round_logs_in_a_span_of_its_own_at_the_debug_level() {
    let mut run = command("musterpoint", &["run", "-n", "1", "--restarts", "1", "false"]);
    let log = Process::spawn(run.env("RUST_LOG", "debug")).finish().await.failure(1);
    assert_says(log, &["round{number=0}: started a worker", "round{number=1}: started a worker"]);
    let log = Process::spawn(run.env_remove("RUST_LOG")).finish().await.failure(1);
    assert!(
        log.lines().all(|line| line.starts_with("musterpoint: ") && !line.contains("round{")),
        "{log}"
    );
}

#[tokio::test]
async fn a_stall_says_who_waits_for_what() {
    let script = "case $RANK in 0|1) $0 kv get config;; 2) $0 join job;; *) sleep 99;; esac; true";
    let (mut run, mut said) = (launch("-n 4 --stall-after 300ms", script), String::new());
    while !(said.contains(": ranks 0-1") && said.contains("missing 0-1, 3 of 4")) {
        said += &run.log_line().await;
    }
    assert_says(said, &["the job has stalled", "key \"config\" awaited"]);
}
