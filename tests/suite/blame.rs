//! Whom `musterpoint run` names when a job fails, stalls or hangs. Real PyTorch is in `tests/interop`.

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::{Value, json};

use crate::launching::state_of;
use crate::launching_nodes::Coordinator;
use crate::process::{Process, command, path_of};
use crate::support::*;

/// `init` connects to the store as PyTorch does, `meet` waits there for all ranks, and `complain`
/// fails as a rank does that has lost a peer.
const PRELUDE: &str = r#"
    le() { for ((i = 0; i < $2; i++)); do printf "\\x$(printf %02x $(($1 >> 8 * i & 255)))"; done; }
    init() { exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; { printf '\0\xce\xf7\x85\x3c\x0d'; le $$ 4; } >&3; head -c4 <&3 >/dev/null; }
    meet() { { printf '\x12'; le 1 8; printf $1; le $WORLD_SIZE 8; } >&3; head -c1 <&3 >/dev/null; }
    raise() { printf 'Traceback (most recent call last):\n  File "a.py"\n%b\n' "$1" >&2; exit ${2-1}; }
    complain() { raise 'RuntimeError: [gloo/pair.cc] Connection closed by peer'; }
"#;

fn job(options: &str, script: &str) -> tokio::process::Command {
    let mut run = command("musterpoint", &["run"]);
    run.args(options.split(' ')).args(["--", "bash", "-c", &format!("{PRELUDE}{script}")]);
    // So that no py-spy is found, wherever one is installed.
    run.arg(path_of("musterpoint")).env("PATH", "/usr/bin:/bin");
    run
}

fn start(options: &str, script: &str) -> Process {
    Process::spawn(&mut job(options, script))
}

/// The launcher's lines from the root cause on.
fn report(stderr: &str) -> String {
    let own = stderr.lines().filter_map(|line| line.strip_prefix("musterpoint: "));
    Vec::from_iter(own.skip_while(|line| !line.starts_with("root cause: "))).join("\n")
}

fn root_cause(rank: usize) -> String {
    format!("root cause: rank {rank} on {} ", musterpoint::socket::host_name())
}

#[tokio::test]
async fn the_first_of_many_to_die_is_named_though_all_are_reaped_at_once() {
    let mut run =
        start("-n 64", "trap 'exit 1' USR1; trap 'exit 7' USR2; echo $$; sleep 99 >&- 2>&- & wait");
    let mut workers = Vec::new();
    for _ in 0..64 {
        workers.push(run.line().await);
    }
    workers.sort_by_key(|line| !line.starts_with("[41] "));
    run.signal(SIGSTOP);
    for (index, line) in workers.iter().enumerate() {
        let signal = if index == 0 { nix::sys::signal::SIGUSR2 } else { nix::sys::signal::SIGUSR1 };
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(line.split(' ').nth(1).unwrap().parse().unwrap()),
            signal,
        )
        .unwrap();
        eventually(async || state_of(line) == Some('Z')).await;
    }
    run.signal(SIGCONT);
    let report = report(&run.finish().await.failure(7));
    assert!(report.starts_with(&(root_cause(41) + "exited with code 7\n")), "{report}");
    assert_says(report, &["failed afterwards: ranks 0-40, 42-63", "\nrank 41 (pid "]);
}

#[tokio::test]
async fn a_rank_that_leaves_the_store_and_cleans_up_is_heard_on_every_node() {
    let (coordinator, folder) = (Coordinator::start().await, tempfile::tempdir().unwrap());
    let script = r"init; meet a; cd $FOLDER; case $RANK in
        2) exec 3>&-; touch left; sleep 0.5; raise 'ValueError: boom\x1b[2J' 9;;
        1) until [ -e left ]; do sleep 0.01; done; complain;;
        *) exec sleep 99;; esac";
    let nodes = [0, 1].map(|rank| {
        let options = format!(
            "-n 2 --nodes 2 --node-rank {rank} --store {} --log-dir {}",
            coordinator.addr(),
            folder.path().display()
        );
        let own_file = folder.path().join(format!("new/{rank}.json"));
        Process::spawn(
            job(&options, script)
                .env("FOLDER", folder.path())
                .env("TORCHELASTIC_ERROR_FILE", own_file),
        )
    });
    let [first, second] = nodes.map(async |node| report(&node.finish().await.failure(9)));
    let report = first.await;
    assert_eq!(report, second.await);
    let expected = "exited with code 9\n  ValueError: boom\\u{1b}[2J\n  failed afterwards: rank 1\n  \
                    stopped by the launchers: ranks 0, 3\n  a fault of one rank; evidence: the order";
    assert!(report.starts_with(&(root_cause(2) + expected)), "{report}");

    let read = |name| {
        serde_json::from_slice::<Value>(&std::fs::read(folder.path().join(name)).unwrap()).unwrap()
    };
    let saved = read("round_0/root_cause.json");
    assert_eq!(
        json!([saved["rank"], saved["exit_code"], saved["certain"], saved["stopped"]]),
        json!([2, 9, true, [[0, 0], [3, 3]]])
    );
    assert_eq!(read("new/0.json")["message"]["errorCode"], 9);
    let status = coordinator.status("").await;
    assert_says(
        status,
        &["job \"default\": failed", "round 0, on 2 nodes, ended ", &root_cause(2), "boom\\u{1b}"],
    );
}

#[tokio::test]
async fn a_rank_that_quits_is_the_culprit_and_the_exit_code_is_the_first_failures() {
    let folder = tempfile::tempdir().unwrap();
    for (name, quit, what) in [
        ("a", "exit 0", "exited with code 0 while"),
        ("b", "exec sleep 99", "closed its process group"),
    ] {
        let left = folder.path().join(name).display().to_string();
        let script = format!(
            "init; meet a; if [ $RANK = 1 ]; then exec 3>&-; touch {left}; {quit}; fi
            until [ -e {left} ]; do sleep 0.01; done; complain"
        );
        let report = report(&start("-n 2 --grace 500ms", &script).finish().await.failure(1));
        assert!(report.starts_with(&(root_cause(1) + what)), "{report}");
        assert!(
            report.lines().last().unwrap().starts_with("rank 0 (pid ")
                && !report.contains("not certain"),
            "{report}"
        );
    }
}

/// As NCCL's watchdog ends a process.
fn abort(message: &str) -> String {
    format!(
        "echo \"terminate called after throwing an instance of 'c10::DistBackendError'\" >&2
        echo '  what():  Process group watchdog thread terminated with exception: {message}' >&2
        for i in {{1..14}}; do echo \"frame #$i: <unknown function>\" >&2; done; exit 134"
    )
}

#[tokio::test]
async fn a_culprit_that_ends_after_its_bystanders_is_named_with_its_devices_error() {
    let bystanders = [
        abort("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=412)"),
        abort("NCCL error: remote process exited or there was a network error"),
        "raise 'RuntimeError: Work timed out during finalize'".into(),
        format!("(raise 'OSError: [Errno 5]'); seq 3 >&2; {}", abort("NCCL operation timed out")),
    ];
    let logged = "echo 'Timeout watchdog caught exception: CUDA error: an illegal memory access' >&2; exit 134";
    let culprits = [
        (
            abort("CUDA error: uncorrectable ECC error encountered"),
            "ECC error encountered\n",
            "hardware",
        ),
        (logged.into(), "CUDA error: an illegal memory access\n", "a fault of one rank"),
        (
            "raise 'torch.OutOfMemoryError: CUDA out of memory'".into(),
            "CUDA out of memory\n",
            "a lack of memory",
        ),
    ];
    let check = async |bystander: &String, (culprit, exception, kind): &(String, &str, &str)| {
        let script = format!(
            "init; meet a; case $RANK in 0) {bystander};; 1) sleep 0.3; {culprit};; esac; exec sleep 99"
        );
        let run = Process::spawn(job("-n 3", &script).env("TORCH_FR_DUMP_ON_TIMEOUT", "0"));
        let report = report(&run.finish().await.stderr);
        assert!(report.starts_with(&root_cause(1)), "{report}");
        assert_says(report.split("its last lines").next().unwrap(), &[exception, kind]);
    };
    for bystander in &bystanders {
        futures::future::join_all(culprits.iter().map(|culprit| check(bystander, culprit))).await;
    }
}

#[tokio::test]
async fn flight_recorders_write_their_dumps_before_their_ranks_are_stopped() {
    let (coordinator, folder) = (Coordinator::start().await, tempfile::tempdir().unwrap());
    let script = format!(
        "init; meet a; test $RANK = 0 || sleep 1; echo whole >$TORCH_FR_DUMP_TEMP_FILE$RANK
        test $RANK = 0 || exec sleep 99; {}",
        abort("Watchdog caught collective operation timeout")
    );
    let options = format!("-n 2 --nodes 2 --grace 100ms --store {}", coordinator.addr());
    let prefix = folder.path().join("trace_");
    let nodes = [(); 2]
        .map(|()| Process::spawn(job(&options, &script).env("TORCH_FR_DUMP_TEMP_FILE", &prefix)));
    for node in nodes {
        let place =
            format!("dumps of ranks 0-3, each on its own host, as in {}0\n", prefix.display());
        assert_says(report(&node.finish().await.failure(134)), &[&place]);
    }
}

#[tokio::test]
async fn our_library_names_the_rank_that_never_joins_though_the_others_print_nothing() {
    for (absence, what) in
        [("exec sleep 99", "did not come while"), ("exit 0", "exited with code 0 while")]
    {
        let script =
            format!("test $RANK = 1 && {absence}; $0 join all --timeout 500ms 2>/dev/null");
        let report = report(&start("-n 3 --grace 500ms", &script).finish().await.failure(1));
        assert!(
            report.starts_with(&(root_cause(1) + what)) && !report.contains("not certain"),
            "{report}"
        );
    }
}

#[tokio::test]
async fn ranks_that_fail_alike_or_in_unknown_words_put_no_certain_blame_on_a_host() {
    let folder = tempfile::tempdir().unwrap();
    let script = "init; meet a; (raise \"KeyError: 'step $RANK'\"); meet b; exit 1";
    let run = start(&format!("-n 3 --log-dir {}", folder.path().display()), script);
    let alike = report(&run.finish().await.failure(1));
    assert!(alike.starts_with("root cause: ranks 0-2 failed alike\n  KeyError"), "{alike}");
    let saved = std::fs::read(folder.path().join("round_0/root_cause.json")).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let fields = ["rank", "host", "pid", "kind", "certain"].map(|field| &saved[field]);
    assert_eq!(json!(fields), json!([null, null, null, "code", true]));

    let script =
        format!("init; meet a; test $RANK = 0 || exec sleep 99; {}", abort("some new words"));
    let unknown = report(&start("-n 2 --grace 200ms", &script).finish().await.failure(134));
    assert_says(unknown, &["this is not certain: rank 0's last words", "of unknown kind"]);
}

#[tokio::test]
async fn a_recorded_exception_is_used_and_a_mere_complaint_is_not_certain() {
    let recorded =
        r#"echo '{"message":{"message":"KeyError: 1"}}' >$TORCHELASTIC_ERROR_FILE; exit 1"#;
    assert_says(report(&start("-n 1", recorded).finish().await.failure(1)), &["\n  KeyError: 1\n"]);
    let unclear = start("-n 2", "init; meet a; test $RANK = 0 && complain; exec sleep 99");
    assert_says(
        report(&unclear.finish().await.failure(1)),
        &["this is not certain: it has lost a connection"],
    );
}

#[tokio::test]
async fn absent_ranks_are_named_by_every_launcher_and_by_the_status() {
    let coordinator = Coordinator::start().await;
    let script = "case $RANK in 1) exec sleep 99;; 3) exit 0;; esac; init; meet a";
    let options = |rank| {
        format!(
            "-n 2 --nodes 2 --node-rank {rank} --stall-after 400ms --store {}",
            coordinator.addr()
        )
    };
    let host = musterpoint::socket::host_name();
    let expected = [
        "missing 1, 3 of 4",
        &format!("rank 1 on {host}: running"),
        &format!("rank 3 on {host}: exited with code 0"),
    ];
    let mut nodes = [0, 1].map(|rank| start(&options(rank), script));
    for node in &mut nodes {
        let mut said = String::new();
        while !said.contains(": ranks 0, 2") {
            said += &node.log_line().await;
        }
        assert!(!said.contains("group"), "{said}");
        assert_says(said, &expected);
    }
    eventually(async || coordinator.status("").await.contains(expected[0])).await;
    assert_says(coordinator.status("").await, &expected);
    let status: Value = serde_json::from_str(&coordinator.status(" --json").await).unwrap();
    assert_eq!(status["jobs"][0]["workers"]["missing"], json!([[1, 1], [3, 3]]));
}

#[tokio::test]
async fn only_a_job_that_is_quiet_everywhere_hangs() {
    let chatty = start(
        "-n 2 --hang-after 1s",
        "for i in {1..15}; do sleep 0.1; test $RANK = 0 || printf .; done",
    );
    let absent = start(
        "-n 3 --hang-after 500ms --restarts 1",
        "test $RANK.$MUSTERPOINT_ROUND = 2.0 && exec sleep 99; init; meet a",
    );
    let alike = start("-n 2 --hang-after 300ms", "exec sleep 99");
    assert_eq!(chatty.finish().await.code, Some(0));
    let absent = absent.finish().await;
    let expected = [
        &root_cause(2),
        "never connected",
        "no rank has printed anything for 500ms; restart 1 of 1",
    ];
    assert_says(report(&absent.stderr), &expected);
    absent.success();
    assert_says(
        alike.finish().await.failure(1),
        &["ranks 0-1 on ", "sleep, sleeping; no stack: py-spy is not", "no rank stands out"],
    );
}

#[tokio::test]
async fn a_rank_that_hangs_after_losing_a_peer_is_not_the_culprit() {
    let script = "init; meet a; test $RANK = 1 && exit; (complain); exec sleep 99";
    let stderr = start("-n 2 --hang-after 1s", script).finish().await.failure(1);
    let expected = [&root_cause(1), "exited with code 0 while", "rank 0 hangs, but has complained"];
    assert_says(report(&stderr), &expected);
}

#[tokio::test]
async fn stacks_names_a_launcher_that_does_not_answer_and_the_history_a_lost_one() {
    let coordinator = Coordinator::start().await;
    let options = |rank| {
        format!(
            "-n 2 --nodes 2 --node-rank {rank} --restarts 1 --job a\nb --store {}",
            coordinator.addr()
        )
    };
    let mut nodes = [0, 1].map(|rank| {
        start(&options(rank), "echo $$; test $RANK = 2 && kill -STOP $$; exec sleep 99")
    });
    let stacks = async |more: &[&str]| {
        Process::spawn(
            command("musterpoint", &["stacks", "--store", &coordinator.addr().to_string()])
                .args(more),
        )
        .finish()
        .await
    };
    nodes[0].line().await;
    eventually(async || stacks(&[]).await.stdout.contains("\nranks 0-1, 3 on ")).await;
    let shown = stacks(&["--job", "a\nb"]).await.success();
    assert!(shown.starts_with("rank 2 on ") && shown.contains("bash, suspended"), "{shown}");
    assert_says(
        stacks(&["--job", "c"]).await.failure(1),
        &["no job \"c\"; running there: \"a\\nb\""],
    );

    nodes[0].signal(SIGSTOP);
    let partial = stacks(&["--timeout", "1s"]).await;
    assert_says(
        &partial.stdout,
        &["rank 2 on ", "rank 3 on ", "ranks 0-1 on ", "node 0's launcher (pid "],
    );
    partial.failure(1);
    nodes[0].signal(SIGKILL);
    while !nodes[1]
        .log_line()
        .await
        .contains(&(root_cause(0) + "was lost with its node, which had ranks 0-1"))
    {}
    eventually(async || coordinator.status("").await.contains("job \"a\\nb\": gathering")).await;
    assert_says(
        coordinator.status("").await,
        &["not back: 0 (host ", "ended ", "node 0 (host ", "was killed"],
    );
}

#[tokio::test]
async fn the_status_and_the_stacks_of_a_local_job_are_at_its_own_store() {
    let output = start("-n 1 --job mine", "$0 status; $0 stacks; true").finish().await.success();
    assert_says(output, &["job \"mine\": running on 1 node, with 1 rank", "[0] rank 0 on "]);
}

#[tokio::test]
async fn ranks_that_raise_the_same_exception_a_moment_apart_have_failed_alike() {
    let script = "init; meet a; sleep 0.$RANK; raise \"KeyError: 'labels'\"";
    let said = start("-n 3", script).finish().await.failure(1);
    assert_says(report(&said), &["root cause: ranks 0-2 failed alike"]);
}

#[tokio::test]
async fn a_traceback_that_every_rank_has_handled_does_not_hide_a_crash() {
    let script = "init; (raise 'ModuleNotFoundError: triton'); meet a
        [ $RANK = 2 ] && kill -SEGV $$; exec sleep 99";
    let said = start("-n 4", script).finish().await.failure(139);
    assert_says(report(&said), &[&format!("{}was killed by signal: 11", root_cause(2))]);
}
