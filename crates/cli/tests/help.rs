//! `--version` and `--help`.
//!
//! The command's other tests are in the workspace's `tests/suite`. They rely on this file, because
//! `cargo test` builds a package's programs only if the package has an integration test.

use std::process::Command;

fn stdout(args: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_musterpoint")).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_version_is_the_packages() {
    assert_eq!(stdout(&["--version"]), format!("musterpoint {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn every_command_shows_an_example_of_itself() {
    let commands = [
        "serve",
        "join",
        "status",
        "kv",
        "probe",
        "watch",
        "stop",
        "restart",
        "drain",
        "completions",
    ];
    for command in commands
        .into_iter()
        .chain(["run", "register", "lock", "stacks", "torchrun"].into_iter().filter(|_| cfg!(unix)))
    {
        let help = stdout(&[command, "--help"]);
        let (_, examples) = help.split_once("\nExample").expect(&help);
        assert!(examples.contains(&format!("musterpoint {command} ")), "{help}");
    }
}
