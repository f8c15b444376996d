"""Times warm restarts beside torchrun, and the Python client beside PyTorch's. See `benches/python`."""

import argparse
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import musterpoint
import psutil
import torch.distributed as dist
from manual import write_table
from programs import Process, line_with, port_of, running
from standbys import ready_standbys

WORKER = Path(__file__).with_name("python_worker.py")
TORCHRUN = "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --monitor-interval=0.01"
THEIRS = f"{TORCHRUN} --max-restarts=99 --nproc-per-node={{}} {WORKER}"
OURS = f"musterpoint run --restarts 99 -n {{}} --preload torch -- python {WORKER}"
PYTORCHS_SERVER = """
import time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(f"listening on 127.0.0.1:{store.port}", flush=True)
time.sleep(3600)
"""
CALLS = 20_000

Measure = Callable[[], float]


class Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes: ...


class Job:
    def __init__(self, launcher: Process, ranks: int) -> None:
        self.launcher, self.ranks = launcher, ranks
        self.wait_for_sums()

    def wait_for_sums(self) -> float:
        reports = [line_with(self.launcher, "summed").split() for _ in range(self.ranks)]
        self.victim = int(reports[-1][-2])
        # Their imports would otherwise slow the other side's restart.
        if "--preload" in str(self.launcher.args):
            ready_standbys(self.launcher, self.ranks)
        return max(float(report[-1]) for report in reports)

    def restart_seconds(self) -> float:
        time.sleep(0.5)
        killed = time.monotonic()
        os.kill(self.victim, signal.SIGKILL)
        return self.wait_for_sums() - killed

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.launcher.pid)
        return [launcher, *launcher.children(recursive=True)]

    def mib(self) -> float:
        return float(sum(process.memory_full_info().pss for process in self.processes())) / (1 << 20)


@contextmanager
def job(line: str, ranks: int) -> Iterator[Job]:
    with running(*line.format(ranks).split(), GLOO_SOCKET_IFNAME="lo") as launcher:
        yield Job(launcher, ranks)
        launcher.terminate()
        launcher.communicate()


def idle_mib(line: str) -> float:
    """One job at a time, since two would share the libraries' pages."""
    with job(line, 8) as idle:
        return idle.mib()


def microseconds(store: Store, sets: bool, gets: bool) -> float:
    value = os.urandom(64)
    store.set("key", value)
    began = time.perf_counter()
    for _ in range(CALLS):
        if sets:
            store.set("key", value)
        if gets:
            assert store.get("key") == value
    # PyTorch's `set` does not wait for its server.
    store.get("key")
    return (time.perf_counter() - began) / CALLS * 1e6


def row(work: str, theirs: Measure, ours: Measure, runs: int, aim: float | None) -> str:
    pairs = [(theirs(), ours()) for _ in range(runs)]
    ratios = sorted(their / our for their, our in pairs)
    their, our, ratio = (statistics.median(column) for column in (*zip(*pairs, strict=True), ratios))
    verdict = "" if aim is None else f"{aim:g}" + (", **short**" if ratio < aim else "")
    return f"| {work} | {their:.4g} | {our:.4g} | **{ratio:.3g}** | {ratios[0]:.3g}–{ratios[-1]:.3g} | {verdict} |"


def rows(runs: int) -> Iterator[str]:
    yield from ("| Work | Theirs | Ours | Ratio | Range | Aim |", "|---" * 6 + "|")
    for ranks in (2, 4, 8):
        with job(THEIRS, ranks) as theirs, job(OURS, ranks) as ours:
            yield row(f"A restart of {ranks} ranks, s", theirs.restart_seconds, ours.restart_seconds, runs, 10)
    yield row("8 idle workers, MiB", partial(idle_mib, THEIRS), partial(idle_mib, OURS), 1, None)
    with (
        running(sys.executable, "-c", PYTORCHS_SERVER) as their_server,
        running("musterpoint", "serve", "--listen", "127.0.0.1:0") as our_server,
    ):
        stores = (
            dist.TCPStore("127.0.0.1", port_of(their_server)),
            musterpoint.Store(("127.0.0.1", port_of(our_server))),
        )
        for work, calls in {"`set` and `get`": (True, True), "`get`": (False, True), "`set`": (True, False)}.items():
            their_time, our_time = (partial(microseconds, store, *calls) for store in stores)
            yield row(f"{work}, µs", their_time, our_time, runs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7, help="how many times each runs; the median counts")
    parser.add_argument("--write", type=Path, metavar="DOCS", help="put the table into this folder's performance.md")
    arguments, table = parser.parse_args(), []
    for line in rows(arguments.runs):
        print(line, flush=True)
        table.append(line)
    if arguments.write:
        write_table(arguments.write / "performance.md", "python", table)


if __name__ == "__main__":
    main()
