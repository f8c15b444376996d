//! `musterpoint register`, `watch` and `lock`, with real processes.

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGSTOP, SIGTERM};
use serde_json::Value;

use crate::backends::*;
use crate::launching::is_running;
use crate::process::Process;
use crate::support::*;

/// Prints its fence and its process id, and then waits for a line or for stdin to close.
const HOLD: &str = "echo $MUSTERPOINT_FENCE $$; read code; exit $code";
/// The same, with a child, and neither heeds SIGTERM.
const STUBBORN: &str = "trap '' TERM; sleep 600 & echo $MUSTERPOINT_FENCE $!; wait";

fn start(backend: &Backend, line: &str, script: &str) -> Process {
    let (store, mut words) = (backend.address(), Vec::from_iter(line.split(' ')));
    words.splice(..0, ["--store", &store]);
    if !script.is_empty() {
        words.extend(["--silence", "2s", "--", "sh", "-c", script]);
    }
    Process::start("musterpoint", &words)
}

async fn fence_and_pid(holder: &mut Process) -> (u64, String) {
    let line = holder.line().await;
    let (fence, pid) = line.split_once(' ').unwrap();
    (fence.parse().unwrap(), pid.into())
}

async fn say(process: &mut Process, line: &str) {
    let stdin = process.child.stdin.as_mut().unwrap();
    tokio::io::AsyncWriteExt::write_all(stdin, line.as_bytes()).await.unwrap();
}

#[apply(both_backends)]
async fn watch_follows_entries_that_end_with_their_commands(backend: Backend) {
    let (mut text, mut json) =
        (start(&backend, "watch db", ""), start(&backend, "watch db --json", ""));
    assert_says(text.line().await, &["nothing is registered"]);
    assert_eq!(json.line().await, r#"{"entries":[],"holder":null}"#);

    let mut server = start(&backend, "register db a:1\x1b[2J", HOLD);
    let pid = server.child.id().unwrap();
    assert_says(text.line().await, &["+ a:1\\u{1b}[2J (host ", &format!(", pid {pid})")]);
    let line = json.line().await;
    let set: Value = serde_json::from_str(&line).unwrap();
    assert!(set["entries"][0]["value"] == "a:1\x1b[2J" && !line.contains('\x1b'));

    let mut leader = start(&backend, "lock db --value b:2", HOLD);
    let (fence, _) = fence_and_pid(&mut leader).await;
    assert_says(text.line().await, &["+ holder b:2 (", &format!("fence {fence})")]);
    let once = start(&backend, "watch db --json --once", "").finish().await.success();
    assert_eq!(serde_json::from_str::<Value>(&once).unwrap()["holder"]["fence"], fence);
    let _waiter = start(&backend, "lock db --value c:3", HOLD);
    backend.until_waiting("db", 1).await;
    let status = start(&backend, "status", "").finish().await.success();
    let summary = format!("name \"db\": 1 registered, locked with fence {fence}, 1 waiting");
    assert_says(&status, &[&summary, "registered: a:1", "holder: b:2 (host", "waiting: c:3 (host"]);
    assert!(!status.contains('\x1b'));

    say(&mut server, "7\n").await;
    server.finish().await.failure(7);
    assert_says(text.line().await, &["- a:1"]);
}

#[apply(both_backends)]
async fn an_entry_is_withdrawn_before_its_command_is_told_to_stop(backend: Backend) {
    let program = crate::process::path_of("musterpoint");
    let look = format!("{} watch db --once --store {}", program.display(), backend.address());
    let script = format!(
        "trap 'echo reload' HUP; trap '{look}; exit 0' TERM; echo up; while :; do sleep 0.05; done"
    );
    let mut server = start(&backend, "register db a:1", &script);
    assert_eq!(server.line().await, "up");
    server.signal(SIGHUP);
    assert_eq!(server.line().await, "reload");
    server.signal(SIGTERM);
    assert_says(server.finish().await.success(), &["nothing is registered"]);

    let (bare, mut watch) =
        (start(&backend, "register db b:2", ""), backend.open().watch("db").unwrap());
    until(&mut watch, |view| values(view) == ["b:2"]).await;
    bare.signal(SIGTERM);
    bare.finish().await.failure(143);
    until(&mut watch, |view| view.entries().is_empty()).await;
}

#[apply(both_backends)]
async fn lock_gives_its_commands_code_and_does_not_run_it_without_the_lock(backend: Backend) {
    let mut holder = start(&backend, "lock job", HOLD);
    let (first, _) = fence_and_pid(&mut holder).await;
    let held_by = format!("pid {}", holder.child.id().unwrap());
    for (flag, cause) in [("--try", "is not free"), ("--timeout=300ms", "timed out after 300ms")] {
        let refused = start(&backend, &format!("lock job {flag}"), "echo ran").finish().await;
        assert_eq!(refused.stdout, "");
        assert_says(refused.failure(1), &[cause, &held_by]);
        assert!(!start(&backend, "status", "").finish().await.success().contains("waiting:"));
    }
    let (impatient, mut next) =
        (start(&backend, "lock job", "echo ran"), start(&backend, "lock job", HOLD));
    backend.until_waiting("job", 2).await;
    impatient.signal(SIGTERM);
    assert_eq!(impatient.finish().await.failure(143), "");
    assert_says(start(&backend, "status", "").finish().await.success(), &[", 1 waiting"]);

    say(&mut holder, "3\n").await;
    holder.finish().await.failure(3);
    assert!(fence_and_pid(&mut next).await.0 > first);
    say(&mut next, "0\n").await;
    next.finish().await.success();
    let absent = start(&backend, "lock job -- ./absent", "").finish().await;
    assert_says(absent.failure(1), &["cannot start \"./absent\""]);
}

#[apply(both_backends)]
async fn no_process_of_a_holder_is_left_when_the_next_starts(backend: Backend) {
    let check = async |name: &str, script: &str| {
        let mut holder = start(&backend, &format!("lock {name}"), script);
        let (fence, pid) = fence_and_pid(&mut holder).await;
        let mut next = start(&backend, &format!("lock {name}"), HOLD);
        backend.until_waiting(name, 1).await;
        match name {
            "killed" | "killed-with-stray" => holder.child.start_kill().unwrap(),
            "frozen" => holder.signal(SIGSTOP),
            _ => say(&mut holder, "\n").await,
        }
        assert!(fence_and_pid(&mut next).await.0 > fence);
        assert!(!is_running(&pid), "{name}");
        holder
    };
    let obliging = "trap 'exit 0' TERM; sleep 600 & echo $MUSTERPOINT_FENCE $!; wait";
    let careless = "sleep 600 & echo $MUSTERPOINT_FENCE $!; read line";
    // `timeout` leaves the process group, and its parent dies with the launcher.
    let stray = "timeout 600 sh -c 'echo $MUSTERPOINT_FENCE $$; exec sleep 600'; true";
    let (_, _, stubborn, exited) = tokio::join!(
        check("killed", STUBBORN),
        check("killed-with-stray", stray),
        check("frozen", STUBBORN),
        check("exited", careless)
    );
    exited.finish().await.success();
    stubborn.signal(SIGCONT);
    assert_says(stubborn.finish().await.failure(137), &["the lock is lost"]);

    // A command that exits with 0 when it is stopped has not done its work.
    let frozen = check("frozen", obliging).await;
    frozen.signal(SIGCONT);
    assert_says(frozen.finish().await.failure(1), &["error: ", "lock"]);
}

#[tokio::test]
async fn a_killed_process_loses_its_entry_and_its_lock_without_any_wait() {
    let backend = Backend::store().await;
    let start = |line: &str| {
        let line = format!("{line} --store {} -- sh -c", backend.address());
        Process::start(
            "musterpoint",
            &Vec::from_iter(line.split(' ').chain(["echo; exec sleep 600"])),
        )
    };
    let (registry, mut processes) = (backend.open(), [start("register db a"), start("lock db")]);
    processes[1].line().await;
    let mut watch = registry.watch("db").unwrap();
    until(&mut watch, |view| view.holder().is_some() && values(view) == ["a"]).await;
    drop(processes);
    // Well within their silence time of 10 s.
    let gone = until(&mut watch, |view| view.holder().is_none() && view.entries().is_empty());
    tokio::time::timeout(ms(5000), gone).await.unwrap();
}

#[tokio::test]
async fn a_waiter_that_is_killed_with_its_grant_unread_passes_the_lock_on_without_any_wait() {
    let backend = Backend::store().await;
    let registry = backend.open();
    let first = registry.lock("db").await.unwrap();
    let waiter = crate::command::start(&format!("lock db --store {} -- true", backend.address()));
    backend.until_waiting("db", 1).await;
    waiter.signal(SIGSTOP);
    let mut watch = registry.watch("db").unwrap();
    let fence = first.fence();
    first.release().await.unwrap();
    until(&mut watch, |view| view.holder().is_some_and(|next| next.fence() > Some(fence))).await;
    drop(waiter);
    assert!(registry.lock_within("db", ms(5000)).await.unwrap().is_held());
}

#[tokio::test]
async fn wrong_usage_is_refused_before_the_store_is_asked() {
    let (closed, long) = (ReservedPort::new(), "v".repeat(5000));
    for (words, cause) in [
        (&["lock", "", "--", "true"][..], "is a shell variable unset?"),
        (&["register", "db", " ", "--", "true"], "is a shell variable unset?"),
        (&["register", "db", &long, "--", "true"], "over the limit of 4096"),
        (&["watch", &long], "over the limit of 1024"),
        (&["lock", "db", "--silence", "1ms", "--", "true"], "under 100ms"),
        (&["lock", "db"], "<COMMAND>"),
        // As when a variable is unset, and has no quotes.
        (&["lock", "--", "env", "true"], "<NAME>"),
        (&["register", "db", "--", "env", "true"], "<VALUE>"),
    ] {
        let store = format!("--store={}", closed.addr());
        let finished = Process::start("musterpoint", &[&[&*store], words].concat()).finish().await;
        assert_says(finished.failure(2), &[cause]);
    }
}
