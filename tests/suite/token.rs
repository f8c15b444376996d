//! `musterpoint token`. The tests of who is admitted need other hosts and users, and are in
//! `tests/faults` and `tests/slurm`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures::future::join_all;

use crate::process::{Process, command};
use crate::support::*;

fn start(line: &str, home: &Path, variables: &[(&str, &str)]) -> Process {
    let mut command = command("musterpoint", &Vec::from_iter(line.split(' ')));
    command.env_remove("XDG_CONFIG_HOME").env_remove("MUSTERPOINT_TOKEN").env("HOME", home);
    Process::spawn(command.envs(variables.iter().copied()))
}

#[tokio::test]
async fn forty_first_runs_agree_on_one_token_that_only_its_owner_can_read() {
    let home = tempfile::tempdir().unwrap();
    let runs = join_all([(); 40].map(|()| start("token", home.path(), &[]).finish())).await;
    let (folder, other) = (home.path().join(".config/musterpoint"), tempfile::tempdir().unwrap());
    let token = fs::read_to_string(folder.join("token")).unwrap();
    runs.into_iter().for_each(|run| assert_eq!(run.success(), token));
    assert_eq!(folder.join("token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!((token.len(), folder.read_dir().unwrap().count()), (65, 1));
    assert_ne!(start("token", other.path(), &[]).finish().await.success(), token);
}

#[tokio::test]
async fn the_variable_comes_before_the_file_and_white_space_does_not_count() {
    let home = tempfile::tempdir().unwrap();
    let (file, config) = (home.path().join("musterpoint/token"), home.path().to_str().unwrap());
    fs::create_dir(file.parent().unwrap()).unwrap();
    let token = |variable| {
        start("token", home.path(), &[("XDG_CONFIG_HOME", config), ("MUSTERPOINT_TOKEN", variable)])
            .finish()
    };
    fs::write(&file, "\u{feff} in a file\r\n").unwrap();
    assert_eq!(token(" set\n").await.success(), "set\n");
    assert_eq!(token(" ").await.success(), "in a file\n");
    for (contents, cause) in [(&b"\n"[..], "is empty"), (b"\xff\xfea\0", "UTF-8")] {
        fs::write(&file, contents).unwrap();
        assert_says(token("").await.failure(1), &["musterpoint/token", cause]);
        assert_eq!(fs::read(&file).unwrap(), contents);
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn nothing_on_one_machine_needs_a_token_or_a_home() {
    let line = format!("run -n 2 -- {} join all", crate::process::path_of("musterpoint").display());
    start(&line, Path::new("/dev/null"), &[]).finish().await.success();
}
