//! A service in a process of its own: what restarts cost its clients, and idle clients its memory.

use std::cell::Cell;
use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::future::join_all;
use musterpoint::acceptor::Closing;
use musterpoint::calls::{self, Client};
use musterpoint::connector::Retry;
use musterpoint::testing::Authority;
use musterpoint::transport::{TlsAcceptor, TlsConnector};
use musterpoint::{Acceptor, Connector, Framed, Reconnecting, Restart, Server};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{ChildStdout, Command};

use super::block_on;
use super::report::Report;
use super::servers::kib_of;

const RESTARTS: usize = 100;
/// Of each kind: with a connection for each call, and with one that stays.
const CLIENTS: usize = 4;
const IDLE_CLIENTS: usize = 10_000;
const PEM: &str = "SERVICE_PEM";

pub(super) fn measure(report: &mut Report) {
    report.note("10,000 idle connections with calls", "Under 8 KiB", || block_on(idle_clients()));
    report.note("100 restarts under load", "None fails", || {
        block_on(restarts(None, |stream| ready(Ok(stream))))
    });
    report.note("100 restarts under load, with TLS", "None fails", || {
        let ca = Authority::new();
        let (own, tls) = (ca.issue(["localhost"]), TlsConnector::from_pem(ca.cert()).unwrap());
        block_on(restarts(Some([own.cert(), own.key()].concat()), move |stream| {
            tls.connect(stream, "localhost")
        }))
    });
}

/// Answers each call with its process id.
pub(super) async fn serve() {
    async fn handle(
        stream: impl AsyncRead + AsyncWrite + Unpin,
        _: SocketAddr,
        closing: Closing,
    ) -> io::Result<()> {
        let pid = std::process::id();
        calls::serve(Framed::new(stream).postcard(), closing, |(): ()| ready(pid)).await
    }
    let builder = Acceptor::builder().restart(Restart::on_hangup().unwrap());
    let acceptor = builder.bind("127.0.0.1:0").await.unwrap();
    println!("{} {}", std::process::id(), acceptor.local_addr());
    let server = Server::new(acceptor);
    let report = match std::env::var(PEM) {
        Ok(pem) => {
            let tls = TlsAcceptor::from_pem(&pem, &pem).unwrap();
            server.run_with(move |stream, _| tls.accept(stream), handle).await
        }
        Err(_) => server.run(handle).await,
    };
    assert_eq!(report.unwrap().cut_off(), []);
}

/// The newest of a line of processes, which share their stdout.
struct Service {
    pid: u32,
    addr: SocketAddr,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Service {
    async fn start(pem: Option<String>) -> Self {
        let mut command = Command::new("compare");
        command.arg("--service").envs(pem.map(|pem| (PEM, pem))).stdout(Stdio::piped());
        let mut lines = BufReader::new(command.spawn().unwrap().stdout.unwrap()).lines();
        let (pid, addr) = Self::announcement(&mut lines).await;
        Self { pid, addr, lines }
    }

    async fn restart(&mut self) {
        self.signal(Signal::SIGHUP);
        self.pid = Self::announcement(&mut self.lines).await.0;
    }

    async fn announcement(lines: &mut Lines<BufReader<ChildStdout>>) -> (u32, SocketAddr) {
        let line = lines.next_line().await.unwrap().unwrap();
        let (pid, addr) = line.split_once(' ').unwrap();
        (pid.parse().unwrap(), addr.parse().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid as i32), signal).unwrap();
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

async fn restarts<S, Securing>(
    pem: Option<String>,
    secure: impl Fn(TcpStream) -> Securing + Clone + Send + Sync + 'static,
) -> String
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Securing: Future<Output = io::Result<S>> + Send + 'static,
{
    let mut service = Service::start(pem).await;
    let addr = service.addr;
    // With no retries, a connection that is refused or reset fails a call.
    let new_client = || {
        let secure = secure.clone();
        let greet = move |stream, _| {
            let securing = secure(stream);
            async { Ok(Framed::new(securing.await?).postcard()) }
        };
        Client::<(), u32>::reconnecting(
            Reconnecting::new(Connector::new().retry(Retry::never()), addr, greet).unwrap(),
        )
    };
    let (is_done, [made, failed], longest) =
        (Cell::new(false), [0, 0].map(Cell::new), Cell::new(Duration::ZERO));
    let load = async |is_lasting: bool| {
        let lasting = is_lasting.then(&new_client);
        while !is_done.get() {
            let started = Instant::now();
            let result = lasting.clone().unwrap_or_else(&new_client).call(()).await;
            longest.update(|longest| longest.max(started.elapsed()));
            made.update(|count| count + 1);
            failed.update(|count| {
                count + usize::from(result.inspect_err(|e| eprintln!("{e}")).is_err())
            });
        }
    };
    let restarting = async {
        for _ in 0..RESTARTS {
            service.restart().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        is_done.set(true);
    };
    tokio::join!(join_all((0..2 * CLIENTS).map(|index| load(index < CLIENTS))), restarting);
    format!(
        "{} of {} calls failed; the longest took {:.0?}",
        failed.get(),
        made.get(),
        longest.get()
    )
}

async fn idle_clients() -> String {
    let service = Service::start(None).await;
    let resident = || [service.pid, std::process::id()].map(|pid| kib_of(pid, "VmRSS:"));
    let (before, mut clients) = (resident(), Vec::new());
    for _ in 0..IDLE_CLIENTS {
        let greet = |stream, _| ready(Ok(Framed::new(stream).postcard()));
        let client = Client::<(), u32>::reconnecting(
            Reconnecting::new(Connector::new(), service.addr, greet).unwrap(),
        );
        assert_eq!(client.call(()).await.unwrap(), service.pid);
        clients.push(client);
    }
    let after = resident();
    let [server, client] = [0, 1].map(|side| (after[side] - before[side]) / IDLE_CLIENTS as f64);
    format!("{server:.1} KiB each in the server, and {client:.1} KiB in the client")
}
