//! A fresh server process for each run, and what it spends.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use musterpoint::store::Client;
use nix::time::ClockId;
use nix::unistd::Pid;

const PYTORCH_SERVER: &str = "
import signal, socket, sys, torch.distributed as dist
port = int(sys.argv[1])
fd = socket.create_server(('127.0.0.1', port), backlog=65535).detach()
store = dist.TCPStore('127.0.0.1', port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
signal.pause()
";

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Ours,
    PyTorch,
    Redis,
    Etcd,
    Floor,
}

pub(super) struct Cost {
    pub(super) wall: f64,
    pub(super) cpu: f64,
    /// The peak of resident memory over that of the idle server, in MiB.
    pub(super) memory: f64,
}

pub(super) struct Server {
    pub(super) addr: SocketAddr,
    process: Child,
    idle_kib: f64,
    _data: tempfile::TempDir,
}

pub(super) fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl Server {
    pub(super) async fn start(kind: Kind) -> Self {
        let addr = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let (port, data) = (addr.port().to_string(), tempfile::tempdir().unwrap());
        let process = match kind {
            Kind::Ours => {
                command("musterpoint serve --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn()
            }
            Kind::Etcd => command("etcd --listen-peer-urls http://127.0.0.1:0 --data-dir")
                .arg(data.path())
                .args(
                    ["listen", "advertise"]
                        .map(|what| format!("--{what}-client-urls=http://{addr}")),
                )
                .spawn(),
            Kind::PyTorch => command("python -c").args([PYTORCH_SERVER, &port]).spawn(),
            Kind::Floor => command(&format!("compare --floor-on {addr}")).spawn(),
            Kind::Redis => command("redis-server --bind 127.0.0.1")
                .args(["--port", &port, "--save", ""])
                .spawn(),
        };
        let mut server = Self { addr, process: process.unwrap(), idle_kib: 0.0, _data: data };
        // On any other port, our store would wait for earlier holders before it granted a lock.
        if let Some(stdout) = server.process.stdout.take() {
            let line = BufReader::new(stdout).lines().next().unwrap().unwrap();
            server.addr = line.strip_prefix("listening on ").unwrap().parse().unwrap();
        }
        let addr = server.addr;
        match kind {
            Kind::Redis | Kind::Etcd | Kind::Floor => {
                drop(musterpoint::connect(addr).await.unwrap())
            }
            _ => drop(Client::connect(addr).await.unwrap()),
        }
        server.idle_kib = server.kib("VmRSS:");
        server
    }

    pub(super) async fn measure(&self, work: impl Future<Output = ()>) -> Cost {
        let (cpu, started) = (self.cpu_once_idle().await, Instant::now());
        work.await;
        let wall = started.elapsed().as_secs_f64();
        let cpu = (self.cpu_once_idle().await - cpu).as_secs_f64();
        Cost { wall, cpu, memory: (self.kib("VmHWM:") - self.idle_kib) / 1024.0 }
    }

    pub(super) fn cpu(&self) -> Duration {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(self.process.id() as i32)).unwrap();
        clock.now().unwrap().into()
    }

    pub(super) fn resident_mib(&self) -> f64 {
        self.kib("VmRSS:") / 1024.0
    }

    async fn cpu_once_idle(&self) -> Duration {
        loop {
            let before = self.cpu();
            tokio::time::sleep(Duration::from_millis(20)).await;
            let now = self.cpu();
            if now - before < Duration::from_micros(200) {
                return now;
            }
        }
    }

    fn kib(&self, field: &str) -> f64 {
        kib_of(self.process.id(), field)
    }
}

pub(super) fn kib_of(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
