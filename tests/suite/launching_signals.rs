//! What `musterpoint run` does with signals, limits and a terminal.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::{SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::launching::{is_running, launch, sorted, state_of};
use crate::process::{Process, path_of};
use crate::support::*;

/// Runs a shell line in which `$0` is the `musterpoint` command.
fn shell(line: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-c", line]).arg(path_of("musterpoint")))
}

#[tokio::test]
async fn each_signal_is_passed_on_as_it_is_and_the_users_own_stop_nothing() {
    let script = r#"for s in USR1 USR2; do trap "echo $s" $s; done
        for s in INT QUIT TERM; do trap "echo $s; kill -KILL 0" $s; done
        echo ready; sleep 99 & while :; do wait; done"#;
    for (stop, name, code) in [(SIGINT, "INT", 130), (SIGQUIT, "QUIT", 131), (SIGTERM, "TERM", 143)]
    {
        let mut run = launch("-n 1", script);
        run.line().await;
        for (signal, name) in [(SIGUSR1, "USR1"), (SIGUSR2, "USR2"), (stop, name)] {
            run.signal(signal);
            assert_eq!(run.line().await, format!("[0] {name}"));
        }
        run.finish().await.failure(code);
    }
}

#[tokio::test]
async fn a_stop_has_the_long_grace_and_a_kill_is_reported() {
    let mut saving =
        launch("-n 1", "sleep 99 & trap 'sleep 3.3; echo saved; exit' TERM; echo ready; wait");
    let mut deaf = launch("-n 2 --grace 100ms", "trap '' TERM; $0 join all; sleep 99");
    for run in [&mut saving, &mut deaf] {
        run.line().await;
        run.signal(SIGTERM);
    }
    assert_says(
        deaf.finish().await.failure(143),
        &["killed ranks 0-1, which had not stopped after 100"],
    );
    let finished = saving.finish().await;
    assert_eq!((&*finished.stdout, &*finished.stderr), ("[0] saved\n", ""));
}

#[tokio::test]
async fn a_second_interrupt_kills_at_once() {
    let mut run = launch(
        "-n 1 --grace 1h",
        "trap 'echo no' INT; echo ready; sleep 99 & while :; do wait; done",
    );
    for _ in 0..2 {
        run.line().await;
        run.signal(SIGINT);
    }
    assert_says(run.finish().await.failure(130), &["killed rank 0"]);
}

#[tokio::test]
async fn suspending_the_launcher_suspends_every_rank() {
    let mut run = launch("-n 2", "echo $$; exec sleep 99");
    let processes = [run.line().await, run.line().await, run.child.id().unwrap().to_string()];
    for (signal, state) in [(SIGTSTP, 'T'), (SIGCONT, 'S')] {
        run.signal(signal);
        eventually(async || processes.iter().all(|line| state_of(line) == Some(state))).await;
    }
}

#[tokio::test]
async fn nothing_more_starts_after_a_stop_signal() {
    let starting = launch("-n 2000", "echo started; test $RANK = 0 && kill $PPID; exec sleep 99")
        .finish()
        .await;
    assert!(starting.stdout.lines().count() < 1000);
    starting.failure(143);

    let script = "trap 'kill $PPID; sleep 0.2; exit' TERM; echo started; $0 join all >/dev/null
        test $RANK = 1 && exit 5; sleep 99 & wait";
    let failing = launch("-n 2 --restarts 9", script).finish().await;
    assert_eq!(sorted(&failing.stdout), ["[0] started", "[1] started"]);
    assert!(!failing.failure(143).contains("restart"));
}

#[tokio::test]
async fn no_worker_survives_a_launcher_that_is_killed_while_it_starts_them() {
    let folder = tempfile::tempdir().unwrap();
    for attempt in 0..10 {
        let list = folder.path().join(attempt.to_string());
        // The child of a worker, since only the watchdog can end that.
        let script = format!("sleep 99 & echo pid $! >>{}; echo; wait", list.display());
        let mut run = launch("-n 40", &script);
        for _ in 0..=attempt {
            run.line().await;
        }
        run.signal(SIGKILL);
        run.finish().await;
        eventually(async || !std::fs::read_to_string(&list).unwrap().lines().any(is_running)).await;
    }
}

#[tokio::test]
async fn workers_keep_the_limit_on_open_files_and_a_lack_of_them_is_named() {
    let inherited = shell("ulimit -Sn 777; $0 run -n 1 sh -c 'ulimit -Sn'");
    assert_eq!(inherited.finish().await.success(), "[0] 777\n");
    // The first cannot start them all, and the second leaves its store too few.
    let runs =
        [80, 45].map(|n| shell(&format!("ulimit -n 128; $0 run -n {n} --restarts 9 $0 join all")));
    for run in runs {
        assert_says(run.finish().await.failure(1), &["limit of 128 open files"]);
    }
}

#[tokio::test]
async fn only_the_attached_rank_has_stdin() {
    let mut run = launch("-n 2 --attach 1", "read line; echo $RANK got $line");
    run.child.stdin.take().unwrap().write_all(b"input\n").await.unwrap();
    assert_eq!(sorted(&run.finish().await.success()), ["1 got input", "[0] 0 got"]);
}

#[tokio::test]
async fn the_attached_rank_has_the_terminal_and_its_ctrl_c_stops_the_job() {
    let pty = nix::pty::openpty(None, None).unwrap();
    let script = "test $RANK = 0 && exec sleep 99; read line </dev/tty; echo $line; exec sleep 99";
    let mut run = Command::new("setsid");
    run.arg("--ctty").arg(path_of("musterpoint")).args([
        "run",
        "-n2",
        "--restarts=9",
        "--attach=1",
    ]);
    let mut run =
        Process::spawn_as_is(run.args(["sh", "-c", script]).stdin(Stdio::from(pty.slave)));
    let mut keyboard = std::fs::File::from(pty.master);
    keyboard.write_all(b"typed\n").unwrap();
    assert_eq!(run.line().await, "typed");

    keyboard.write_all(b"\x1a").unwrap();
    let launcher = run.child.id().unwrap().to_string();
    eventually(async || state_of(&launcher) == Some('T')).await;
    run.signal(SIGCONT);
    let has_lent =
        || nix::unistd::tcgetpgrp(&keyboard).unwrap().as_raw() != run.child.id().unwrap() as i32;
    eventually(async || has_lent()).await;
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(run.finish().await.failure(130), "");
}
