//! Where the output of `musterpoint run` goes, however slow or broken that place is.

use std::fs::{File, read_to_string};
use std::os::fd::OwnedFd;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::launching::{launch, launcher};
use crate::support::*;

#[tokio::test]
async fn a_prompt_and_a_busy_progress_bar_are_shown() {
    for (script, shown) in [
        ("printf 'name? '; sleep 99", "[0] name? "),
        (r"while printf '5%%\r'; do sleep 0.02; done", "[0] 5%\r[0] 5%\r"),
    ] {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let theirs = OwnedFd::from(theirs.into_std().unwrap());
        let _run = launcher("-n 1", script).stdout(theirs).kill_on_drop(true).spawn().unwrap();
        let mut text = vec![0; shown.len()];
        soon(ours.read_exact(&mut text)).await.unwrap();
        assert_eq!(text, shown.as_bytes());
    }
}

#[tokio::test]
async fn a_slow_reader_of_a_non_blocking_stream_gets_every_line() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let theirs = theirs.into_std().unwrap();
    let filling = UnixStream::from_std(theirs.try_clone().unwrap()).unwrap();
    filling.writable().await.unwrap();
    while filling.try_write(&[b'\n'; 4096]).is_ok() {}
    drop(filling);

    let mut run = launcher("-n 2", "seq 100000").stdout(OwnedFd::from(theirs)).spawn().unwrap();
    let mut text = String::new();
    soon(ours.read_to_string(&mut text)).await.unwrap();
    assert_eq!(text.lines().filter(|line| !line.is_empty()).count(), 200_000);
    assert!(run.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_full_disk_is_reported_and_the_job_goes_on() {
    let mut run = launcher("-n 1", "seq 100000; echo done >&2");
    run.stdout(File::create("/dev/full").unwrap()).stderr(std::process::Stdio::piped());
    let output = soon(run.spawn().unwrap().wait_with_output()).await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    let log = String::from_utf8(output.stderr).unwrap();
    assert_says(&log, &["cannot write to stdout", "No space left", "[0] done"]);
    assert_eq!(log.lines().count(), 2);
}

#[tokio::test]
async fn the_log_folder_has_a_file_for_each_round_rank_and_stream() {
    let folder = tempfile::tempdir().unwrap();
    let dir = folder.path().join("new/logs");
    let script = "echo out $RANK; printf $TORCHELASTIC_ERROR_FILE >&2; $0 join all >/dev/null; test $MUSTERPOINT_ROUND = 1";
    let options = format!("-n 2 --restarts 1 --log-dir {}", dir.display());
    for _ in 0..2 {
        assert_eq!(launch(&options, script).finish().await.success().lines().count(), 4);
        for (round, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let file = |name| dir.join(format!("round_{round}/rank_{rank}/{name}"));
            assert_eq!(read_to_string(file("stdout.log")).unwrap(), format!("out {rank}\n"));
            assert_eq!(
                read_to_string(file("stderr.log")).unwrap(),
                file("").canonicalize().unwrap().join("error.json").to_str().unwrap()
            );
        }
    }
    assert_says(
        launch("-n 1 --log-dir /dev/null/x", "true").finish().await.failure(1),
        &["logs to /dev/null/x"],
    );
}
