//! Steering a job, its events, and its config file.
//! Hosts with names of their own are in `tests/faults`.

use std::path::Path;

use musterpoint::rendezvous::{self, ErrorKind, JobControl, RoundEndKind};
use musterpoint::socket::host_name;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use crate::launching_nodes::Coordinator;
use crate::process::{Finished, Process, command};
use crate::support::*;
use crate::unattended::{Job, start_in, until_printed, until_said};

async fn steer(coordinator: &Coordinator, line: &str) -> Finished {
    crate::command::start(&format!("{line} --store {}", coordinator.addr())).finish().await
}

fn events(folder: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(folder.join("events")).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_job_is_restarted_and_stopped_with_its_grace_and_each_event_is_told_once() {
    let job = Job::new("--nodes 2", &["--on-event", "cat >>events"]).await;
    let saves = "trap 'sleep 0.2; echo saved; exit 0' TERM";
    let mut nodes = vec![job.node("a", saves), job.node("b", saves)];
    for node in &mut nodes {
        until_printed(node, "/2").await;
    }
    nodes.push(job.node("spare", saves));
    job.until_status_has("1 spare").await;
    assert_eq!(
        steer(&job.coordinator, "restart").await.success(),
        "job \"a\": restarted: round 1 runs on 2 nodes\n"
    );
    for node in &mut nodes[..2] {
        until_printed(node, "saved").await;
        assert_says(node.line().await, &["] 1 0 "]);
    }
    assert_says(
        steer(&job.coordinator, "stop --job b").await.failure(1),
        &["no such job; the only job is \"a\""],
    );
    assert_eq!(steer(&job.coordinator, "stop --job a").await.success(), "job \"a\": stopped\n");
    let by = format!("@{}", host_name());
    for (node, saved) in nodes.into_iter().zip([true, true, false]) {
        let finished = node.finish().await;
        assert_eq!(finished.stdout.contains("saved"), saved);
        assert_says(finished.failure(1), &["the job was stopped by ", &by]);
    }
    assert_says(
        steer(&job.coordinator, "stop").await.success(),
        &["had ended already: stopped by "],
    );
    assert_says(job.coordinator.status("").await, &["job \"a\": stopped by ", &by]);
    let names = events(job.folder.path()).into_iter().map(|event| event["event"].clone());
    assert!(names.eq(["round_started", "round_ended", "round_started", "round_ended", "outcome"]));
}

#[tokio::test]
async fn a_drain_below_the_minimum_needs_force_and_can_be_undone() {
    let job = Job::new("--nodes 1", &[]).await;
    let mut node = job.node("a", "");
    until_printed(&mut node, "0 0 0/1").await;
    let drain =
        async |flags: &str| steer(&job.coordinator, &format!("drain {}{flags}", host_name())).await;
    assert_says(drain("x").await.failure(1), &["no such host; the only host is", &host_name()]);
    assert_says(drain("").await.failure(1), &["would leave 0 of the 1 nodes", "give --force"]);
    for _ in 0..2 {
        assert_says(
            drain(" --force").await.success(),
            &["is drained; the job waits for more nodes"],
        );
    }
    until_said(&mut node, "has drained this host").await;
    assert_says(job.coordinator.status("").await, &["drained: "]);
    assert_says(drain(" --undo").await.success(), &["may have a rank again"]);
    until_printed(&mut node, "1 0 0/1").await;
}

#[tokio::test]
async fn a_program_steers_a_job_of_programs() {
    let coordinator = Coordinator::start().await;
    let join = |name| {
        rendezvous::Job::builder(name, 1..=1).max_restarts(0).join(coordinator.addr()).unwrap()
    };
    let (mut job, mut other) = (join("a"), join("b"));
    let (first, _other) = (job.next_round().await.unwrap().unwrap(), other.next_round().await);
    let control = JobControl::new(coordinator.addr()).unwrap();
    let unnamed = control.stop().await.unwrap_err();
    assert_eq!(
        (unnamed.kind(), &*unnamed.to_string()),
        (ErrorKind::NotFound, r#"name the job; the jobs are "a", "b""#)
    );

    let control = control.job("a");
    // The member has yet to ask for its next round.
    let late = control.clone().timeout(ms(300)).restart().await.unwrap_err();
    assert_eq!(
        (late.kind(), first.ended().await.kind()),
        (ErrorKind::TimedOut, RoundEndKind::Restarted)
    );
    let second = job.next_round().await.unwrap().unwrap();
    let member =
        async { (second.ended().await.kind(), job.next_round().await.unwrap_err().kind()) };
    let (stopped, seen) = soon(async { tokio::join!(control.stop(), member) }).await;
    assert_eq!(
        (&*stopped.unwrap().to_string(), seen),
        ("job \"a\": stopped", (RoundEndKind::Stopped, ErrorKind::Stopped))
    );
    assert_eq!(control.restart().await.unwrap_err().kind(), ErrorKind::Declined);
}

#[tokio::test]
async fn a_workers_words_reach_the_command_only_as_json() {
    let folder = tempfile::tempdir().unwrap();
    let exception = "KeyError: \"$(touch run)\"; `touch run` ไม่พบ";
    let script =
        format!("printf 'Traceback (most recent call last):\\n%s\\n' '{exception}' >&2; exit 3");
    let words = [
        "run",
        "-n",
        "1",
        "--job",
        "a",
        "--on-event",
        "env >>variables; cat >>events; echo no route; false",
    ];
    let said = start_in(folder.path(), &words, &script).finish().await.failure(3);
    assert_says(said, &["--on-event: for \"outcome\", the command exited with code 1: no route"]);
    let [_, ended, cause, outcome] = &events(folder.path())[..] else {
        panic!("{:?}", events(folder.path()))
    };
    assert_eq!(
        [&ended["cause"], &cause["exception"], &outcome["outcome"]],
        ["rank", exception, "failed"]
    );
    assert_says(
        outcome["text"].as_str().unwrap(),
        &["job \"a\": failed; root cause: rank 0 on ", exception],
    );
    assert!(
        !std::fs::read_to_string(folder.path().join("variables")).unwrap().contains("KeyError")
    );
    assert!(!folder.path().join("run").exists());
}

#[tokio::test]
async fn a_program_that_no_node_can_start_has_a_root_cause_and_an_outcome() {
    let coordinator = Coordinator::start().await;
    let on_two = format!("--nodes 2 --store {}", coordinator.addr());
    for (flags, nodes) in [("--restarts 0", 1), ("--restarts 3", 1), (&*on_two, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let mut run = command("musterpoint", &["run", "-n", "1", "--on-event", "cat >>events"]);
        run.args(flags.split(' ')).arg("./missing").current_dir(&folder);
        for node in Vec::from_iter((0..nodes).map(|_| Process::spawn(&mut run))) {
            assert_says(node.finish().await.failure(1), &["./missing"]);
        }
        let all = events(folder.path());
        let names = all.iter().map(|event| &event["event"]).filter(|&e| e != "launcher_failed");
        assert!(names.eq(["round_started", "round_ended", "root_cause", "outcome"]), "{all:?}");
    }
}

#[tokio::test]
async fn a_command_that_hangs_holds_up_neither_the_job_nor_later_events() {
    let folder = tempfile::tempdir().unwrap();
    let words = ["run", "-n", "1", "--restarts", "1", "--on-event", "cat >>events; exec sleep 99"];
    let mut run = start_in(
        folder.path(),
        &words,
        "echo round $MUSTERPOINT_ROUND; exit $((1 - MUSTERPOINT_ROUND))",
    );
    until_printed(&mut run, "round 1").await;
    assert!(events(folder.path()).len() < 3);
    eventually(async || events(folder.path()).iter().any(|event| event["outcome"] == "succeeded"))
        .await;
}

#[tokio::test]
async fn a_launchers_lines_begin_with_the_time() {
    let mut run = command("musterpoint", &["run", "-n", "1", "false"]);
    let mut child = run.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut said = String::new();
    child.stderr.take().unwrap().read_to_string(&mut said).await.unwrap();
    let shape = |line: &str| line.replace(|c: char| c.is_ascii_digit(), "0");
    assert!(
        said.lines().all(|line| shape(line).starts_with("0000-00-00T00:00:00Z musterpoint: "))
            && !said.is_empty(),
        "{said}"
    );
}

async fn with_config(file: impl AsRef<[u8]>, line: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("job.toml"), file).unwrap();
    let (subcommand, rest) = line.split_once(' ').unwrap_or((line, ""));
    let mut run = command("musterpoint", &[subcommand, "--config", "job.toml"]);
    Process::spawn(run.args(rest.split_whitespace()).current_dir(&folder)).finish().await
}

#[tokio::test]
async fn a_config_file_has_the_flags_and_the_command_line_wins() {
    let flags = "processes = 1\njob = 'a b' # a comment\nrestarts = 3\nhang_after = 1.5\nno-growth = true\n\
        no-exclusion = false\nfatal-exit-codes = [2, 64]\n";
    let shown = "['printenv', 'TORCHELASTIC_RUN_ID', 'TORCHELASTIC_MAX_RESTARTS']";
    let file = format!("{flags}command = {shown}\n");
    let from_notepad = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    for (file, line, output) in [
        (&file, "run", "[0] a b\n[0] 3\n"),
        (&from_notepad, "run", "[0] a b\n[0] 3\n"),
        (&file, "run --restarts 5 --grow-after x", "[0] a b\n[0] 5\n"),
        (&file, "run --", "[0] a b\n[0] 3\n"),
        (&file, "run echo --restarts", "[0] --restarts\n"),
        (
            &format!("{flags}no-python = true\nmaster-port = 0\nscript = {shown}"),
            "torchrun --max-restarts 4",
            "a b\n4\n",
        ),
    ] {
        assert_eq!(with_config(file, line).await.success(), output, "{line}");
    }
}

#[tokio::test]
async fn a_wrong_config_file_gets_a_message_that_names_the_cause() {
    let utf16 = Vec::from_iter("\u{feff}n = 1".encode_utf16().flat_map(u16::to_le_bytes));
    for (file, cause) in [
        (
            &b"restart = 3"[..],
            "job.toml: there is no setting \"restart\"; the nearest is \"restarts\"",
        ),
        (b"grace = '1M'", "job.toml: grace: invalid value '1M'"),
        (b"nodes = 2:4", "nodes = \"2:4\""),
        (b"command = 'python train.py'", "write a list of words"),
        (b"no-host = 'true'", "write true or false"),
        (b"[run]\nn = 1", "remove [run]"),
        (b"max-restarts = 1", "the nearest is \"restarts\""),
        (b"hang-after = 1\nhang_after = 2", "are the same setting"),
        (b"job = 1.10", "in quotes"),
        (b"config = 'job.toml'", "no setting \"config\""),
        (&utf16, "not as UTF-16"),
    ] {
        assert_says(with_config(file, "run -n 1 true").await.failure(2), &[cause]);
    }
}

#[tokio::test]
async fn a_run_that_never_forms_is_told_apart_from_the_last_and_names_a_job_that_waits_beside_it() {
    let job = Job::new("--nodes 1 --restarts 1", &[]).await;
    job.touch("done");
    job.node("a", "test $MUSTERPOINT_ROUND = 1 || exit 9").finish().await.success();
    let line = |name| format!("run -n 1 --nodes 2 --job {name} --store {}", job.coordinator.addr());
    let _typo = crate::command::start(&format!("{} true", line("b")));
    job.until_status_has("1 of 2").await;
    let alone =
        crate::command::start(&format!("{} --timeout 300ms true", line("a"))).finish().await;
    assert_says(alone.failure(1), &["1 of 2 nodes has come", "another job's name: \"b\""]);
    job.until_status_has("1 of 2 nodes came").await;
    let status = job.coordinator.status("").await;
    assert!(
        status.find("job \"a\": failed") < status.find("job \"b\"") && !status.contains("code 9"),
        "{status}"
    );
    assert_says(status, &["job \"a\": failed", "2 rounds of earlier runs"]);
}

#[tokio::test]
async fn a_launcher_leaves_the_port_of_a_store_that_is_restarted() {
    let address = free_address(61);
    let mut serve = crate::command::start(&format!("serve --listen {address}"));
    serve.listening().await;
    let line = format!("run -n 1 --nodes 2 --store {address} true");
    let mut first = crate::command::start(&line);
    until_said(&mut first, "1 of 2").await;
    serve.kill().await;
    until_said(&mut first, "lost the coordinator").await;
    // Longer than a launcher takes to find the place free.
    tokio::time::sleep(ms(1500)).await;
    let mut serve = crate::command::start(&format!("serve --listen {address}"));
    serve.listening().await;
    crate::command::start(&line).finish().await.success();
}
