mod calls;
mod client;
mod discovery;
mod floor;
mod groups;
mod jobs;
mod latency;
mod load;
mod report;
mod servers;
mod services;
mod streams;
mod workloads;

use std::path::PathBuf;

use clap::Parser;

use self::report::Report;
use self::servers::{Cost, Kind};

#[derive(Parser)]
struct Args {
    /// Run only the rows whose name contains one of these
    only: Vec<String>,
    /// How many times each side runs; the median counts
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// Put the tables and the chart into this folder's performance.md and performance.svg
    #[arg(long, value_name = "DOCS", conflicts_with = "only")]
    write: Option<PathBuf>,
    #[arg(long, hide = true)]
    member_of: Option<std::net::SocketAddr>,
    #[arg(long, hide = true)]
    floor_on: Option<std::net::SocketAddr>,
    #[arg(long, hide = true)]
    nodes_of: Option<std::net::SocketAddr>,
    #[arg(long, hide = true)]
    service: bool,
    #[arg(long, hide = true, default_value_t = 0)]
    count: usize,
    #[arg(long, hide = true, default_value_t = 0)]
    size: usize,
}

pub(crate) fn main() {
    let args = Args::parse();
    if let Some(store) = args.member_of {
        return block_on(latency::stay_member(store));
    }
    if let Some(coordinator) = args.nodes_of {
        return block_on(jobs::be_nodes(coordinator, args.count, args.size));
    }
    if args.service {
        return block_on(services::serve());
    }
    if let Some(addr) = args.floor_on {
        floor::serve(addr);
    }
    let mut report = Report::new(args.only, args.runs.max(1));
    // First, since memory that other rows have freed would hide what its clients take.
    services::measure(&mut report);
    streams::compare(&mut report);
    calls::compare(&mut report);
    stores(&mut report);
    client::compare(&mut report);
    discovery::compare(&mut report);
    launchers(&mut report);
    growth(&mut report);
    latency::measure(&mut report);
    jobs::measure(&mut report);
    if let Some(docs) = args.write {
        report.write(&docs);
    }
}

const WALL: &str = "wall s";
const CPU: &str = "server CPU s";
const MEMORY: &str = "server MiB";

fn stores(report: &mut Report) {
    use workloads::*;

    type Workload = fn(Kind) -> Cost;
    let rows: [(_, Workload, _); 7] = [
        ("16,384 clients join", |kind| join(kind, 16_384), [None, Some(1.15), Some(1.0)]),
        ("20 barriers of 4,096", barriers, [None, Some(1.1), Some(2.0)]),
        ("Single round trips", |kind| adds(kind, 64, 2000, 1), [None, Some(1.15), None]),
        ("Pipelined operations", |kind| adds(kind, 16, 400, 64), [Some(10.0), Some(25.0), None]),
        ("2,048 ranks read each other's keys", gather, [Some(12.0), None, Some(10.0)]),
        ("4 MiB values", large_values, [None, Some(2.0), Some(1.0)]),
        ("8,192 waiters disconnect", abandon, [None, Some(4.0), None]),
    ];
    let figures = |cost: Cost| [cost.wall, cost.cpu, cost.memory];
    for (work, workload, [wall, cpu, memory]) in rows {
        let (theirs, ours) =
            (|| figures(workload(Kind::PyTorch)), || figures(workload(Kind::Ours)));
        report.compare(work, "PyTorch", [(WALL, wall), (CPU, cpu), (MEMORY, memory)], theirs, ours);
    }
    // Within 1.1 times the floor.
    for (work, workload, _) in &rows[..3] {
        let (floor, ours) = (|| [workload(Kind::Floor).cpu], || [workload(Kind::Ours).cpu]);
        report.compare(
            &format!("{work}, beside the floor"),
            "bare epoll",
            [(CPU, Some(0.91))],
            floor,
            ours,
        );
    }
    let (theirs, ours) = (|| [gather(Kind::PyTorch).cpu], || [groups::all_gather().cpu]);
    report.compare("all_gather of 128 B among 2,048", "PyTorch", [(CPU, Some(25.0))], theirs, ours);
}

fn launchers(report: &mut Report) {
    let time = |line: &str| {
        let started = std::time::Instant::now();
        assert!(servers::command(line).status().unwrap().success(), "{line}");
        [started.elapsed().as_secs_f64()]
    };
    let theirs = || time("torchrun --no-python --nproc-per-node=4 true");
    let ours = || time("musterpoint run -n 4 -- true");
    report.compare("Launching 4 processes", "torchrun", [(WALL, Some(50.0))], theirs, ours);
}

fn growth(report: &mut Report) {
    report.grow("Members: join, 10 barriers, leave", [1600, 16_000], groups::life_cycle);
    report.grow("PyTorch-style clients: connect, barrier", [1600, 16_000], |clients| {
        workloads::join(Kind::Ours, clients)
    });
    report.grow("Keys: set, get, delete", [100_000, 1_000_000], workloads::many_keys);
}

/// One thread, so that the other core is left to the other side.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, future)
}
