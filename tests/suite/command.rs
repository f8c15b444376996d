//! `musterpoint serve`, `kv` and `probe`, and what all commands share.

use musterpoint::store::{Client, Server};
use tokio::io::AsyncWriteExt;

use crate::process::{Finished, Process, command};
use crate::raw::serve;
use crate::support::*;

pub(crate) fn start(line: &str) -> Process {
    Process::start("musterpoint", &line.split(' ').collect::<Vec<_>>())
}

pub(crate) async fn run(line: &str) -> Finished {
    start(line).finish().await
}

#[tokio::test]
async fn kv_reads_and_writes() {
    let mut server = start("serve --listen 127.0.0.1:0");
    let addr = server.listening().await;
    for (line, output) in [
        ("set job/a one", ""),
        ("get job/a", "one"),
        ("add job/n", "1\n"),
        ("add job/n -5", "-4\n"),
        ("set other -1", ""),
        ("wait job/a other", ""),
        ("list", "job/a\njob/n\nother\n"),
        ("list --prefix job/ -0", "job/a\0job/n\0"),
        ("delete --prefix job/", "2\n"),
        ("delete other absent", "1\n"),
        ("list", ""),
        ("add n", "1\n"),
        ("delete --all", "1\n"),
        ("set kept 1", ""),
    ] {
        assert_eq!(run(&format!("kv {line} --store {addr}")).await.success(), output, "{line}");
    }
    // A zero timeout still makes one quick try, which a busy machine can miss.
    let hasty = format!("kv wait kept --timeout 0 --store {addr}");
    eventually(async || run(&hasty).await.code == Some(0)).await;
    let error = run(&format!("kv --store {addr} wait a\x1bb --timeout 200ms")).await.failure(1);
    assert_says(error, &["absent key \"a\\u{1b}b\""]);
}

#[tokio::test]
async fn values_are_binary_safe() {
    let server = serve(Server::builder()).await;
    let (addr, value) = (server.local_addr().to_string(), Vec::from_iter(0..=255).repeat(999));
    let mut setter = start(&format!("kv set blob --store {addr}"));
    setter.child.stdin.take().unwrap().write_all(&value).await.unwrap();
    setter.finish().await.success();
    let output = command("musterpoint", &["kv", "get", "blob", "--store", &addr]).output().await;
    assert!(output.unwrap().stdout == value);
}

#[tokio::test]
#[cfg(unix)]
async fn a_terminal_sees_control_characters_escaped() {
    use std::io::BufRead;

    let server = serve(Server::builder()).await;
    Client::connect(server.local_addr()).await.unwrap().set(b"a\x1b[2J\n\xff", "").await.unwrap();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut list =
        command("musterpoint", &["kv", "list", "--store", &server.local_addr().to_string()]);
    assert!(list.stdout(terminal.slave).status().await.unwrap().success());
    let line = std::io::BufReader::new(std::fs::File::from(terminal.master)).lines().next();
    assert_eq!(line.unwrap().unwrap(), "a\\u{1b}[2J\\n\\xff");
}

#[tokio::test]
async fn the_store_comes_from_the_environment() {
    let server = serve(Server::builder()).await;
    let (addr, port) =
        (format!("\"{}\"\r\n", server.local_addr()), server.local_addr().port().to_string());
    for (variables, count) in [
        ([("MUSTERPOINT_STORE", &*addr), ("MASTER_ADDR", "no good"), ("MASTER_PORT", "x")], "1\n"),
        (
            [("MUSTERPOINT_STORE", ""), ("MASTER_ADDR", "127.0.0.1\r"), ("MASTER_PORT", &port)],
            "2\n",
        ),
        ([("MUSTERPOINT_STORE", ""), ("MASTER_ADDR", &addr), ("MASTER_PORT", "")], "3\n"),
        ([("MUSTERPOINT_STORE", ""), ("MASTER_ADDR", &addr), ("MASTER_PORT", &port)], "4\n"),
    ] {
        let add = Process::spawn(command("musterpoint", &["kv", "add", "n"]).envs(variables));
        assert_eq!(add.finish().await.success(), count);
    }
    let list =
        Process::spawn(command("musterpoint", &["kv", "list"]).env("MUSTERPOINT_STORE", "::1:80"));
    assert_says(list.finish().await.failure(2), &["MUSTERPOINT_STORE", "brackets"]);
    let ports = [("MASTER_ADDR", "127.0.0.1:1"), ("MASTER_PORT", "2")];
    let list = Process::spawn(command("musterpoint", &["kv", "list"]).envs(ports));
    assert_says(list.finish().await.failure(2), &["127.0.0.1:1 has one port, and 2 is given too"]);
}

#[tokio::test]
async fn wrong_usage_exits_2_and_shows_the_right_form() {
    for (line, advice) in [
        ("probe ::1:80", "[::1]:29500"),
        ("probe localhost:0", "for listening"),
        ("probe localhost:1 --timeout soon", "30s"),
        ("serve --max-memory lots", "512MiB"),
        ("serve --allow 10.0.0.0/33", "10.0.0.0/8"),
        ("serve --fd 3 --listen localhost:0", "cannot be used with"),
        ("kv delete", "required"),
        ("kv delete --prefix=", "--all"),
        ("kv list --timeout 1M", "write 1m"),
        ("join  --size 1", "shell variable"),
        ("serve --greeting-timeout 0", "leave the flag out"),
        #[cfg(unix)]
        ("run -n 1 --grace 1h30M true", "write 1h30m"),
        #[cfg(unix)]
        ("run -n 1 --hang-after 0 true", "leave the flag out"),
        #[cfg(unix)]
        ("run -n 1 --job= true", "shell variable"),
    ] {
        assert_says(run(line).await.failure(2), &[advice]);
    }
    assert_says(run("--help").await.success(), &["Examples:"]);
    assert_says(run("completions bash").await.success(), &["--reset-when-idle"]);
}

#[tokio::test]
async fn a_kubernetes_service_link_in_master_port_is_explained_and_not_dialled() {
    let bystander = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let link = format!("tcp://{}", bystander.local_addr().unwrap());
    for args in [&["kv", "list"][..], &["status"], &["join", "job", "--size", "1"]] {
        let client = Process::spawn(command("musterpoint", args).env("MASTER_PORT", &link));
        assert_says(client.finish().await.failure(2), &[&link, "Kubernetes", "named \"master\""]);
    }
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
#[cfg(unix)]
async fn input_as_people_type_it_means_the_same_as_the_clean_form() {
    let args =
        ["run", "-n", " 2", "--restarts", "1\n", "--grace", "5S", "--stall-after", "1Min", "true"];
    Process::start("musterpoint", &args).finish().await.success();

    for level in ["warning", "WARNING", "a_workers_module"] {
        let mut server = command("musterpoint", &["serve", "--listen", "127.0.0.1:0"]);
        let mut server = Process::spawn(server.env("RUST_LOG", level));
        let mut stranger = tokio::net::TcpStream::connect(server.listening().await).await.unwrap();
        stranger.write_all(b"GET /").await.unwrap();
        assert_says(server.log_line().await, &["WARN", "not a store client"]);
        server.kill().await;
    }
}

#[tokio::test]
async fn probe_waits_for_a_service_or_explains() {
    let port = ReservedPort::new();
    let addr = port.addr();
    let waiting = start(&format!("probe {addr}"));
    let error = run(&format!("probe {addr} --timeout 100ms")).await.failure(1);
    assert_says(error, &[&format!("\n  {addr}: "), "nothing listens"]);
    let _listener = port.listen();
    assert_eq!(waiting.finish().await.success(), format!("connected to {addr}\n"));
}

#[tokio::test]
async fn serve_applies_its_options() {
    let mut strict = start("serve --listen 127.0.0.1:0 --allow 127.0.0.2 --allow ::1");
    let addr = strict.listening().await;
    assert_says(
        run(&format!("kv list --store {addr} --timeout 0.2")).await.failure(1),
        &["greeting"],
    );
    assert_says(strict.log_line().await, &["allow-list"]);
    assert_says(run(&format!("serve --listen {addr}")).await.failure(1), &[&addr.to_string()]);

    let mut small = start("serve --listen 127.0.0.1:0 --max-memory 1KiB --reset-when-idle");
    let addr = small.listening().await;
    let store = Client::connect(addr).await.unwrap();
    store.set("fits", "").await.unwrap();
    assert_says(store.set("k", [0; 1024]).await.unwrap_err(), &["memory limit"]);
    drop(store);
    eventually(async || Client::builder().status(addr).await.unwrap().totals.keys == 0).await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn serve_takes_an_inherited_socket_raises_its_limit_and_stops_on_sigterm() {
    for script in
        ["exec \"$0\" serve --fd 7 7<&0", "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" serve 3<&0"]
    {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap();
        let mut shell = tokio::process::Command::new("sh");
        shell
            .args(["-c", &format!("ulimit -Sn 32; {script}")])
            .arg(crate::process::path_of("musterpoint"));
        let mut server = Process::spawn_as_is(shell.stdin(std::os::fd::OwnedFd::from(listener)));
        assert_eq!(server.listening().await, addr);

        let clients = futures::future::try_join_all((0..64).map(|_| Client::connect(addr)));
        let _clients = soon(clients).await.unwrap();
        server.signal(nix::sys::signal::SIGTERM);
        server.finish().await.success();
    }
    assert_says(run("serve --fd 99").await.failure(1), &["descriptor 99"]);
    assert_says(run("serve --fd 0").await.failure(1), &["not a socket"]);
}

#[tokio::test]
async fn serve_has_a_flag_for_each_limit() {
    let limits =
        "--max-key-len 30 --max-value-len 1KiB --max-request-len 2KiB --max-request-keys 3";
    let mut server = start(&format!("serve --listen 127.0.0.1:0 {limits} --max-buffered 500"));
    let addr = server.listening().await;
    let store = Client::connect(addr).await.unwrap();
    for (result, limit) in [
        (store.set([0; 30], "").await, "limit of 30"),
        (store.set("k", [0; 1025]).await, "limit of 1024"),
        (store.multi_set([("a", [0; 1024]), ("b", [0; 1024])]).await, "limit of 2048"),
        (store.wait(["a", "b", "c", "d"]).await, "limit of 3"),
    ] {
        assert_says(result.unwrap_err(), &[limit]);
    }
    let unfinished = &crate::raw::set("k", &"v".repeat(1000))[..900];
    crate::raw::Raw::to(addr).await.expect_drop_for(unfinished).await;
    assert_says(server.log_line().await, &["exceed 500 bytes"]);
}
