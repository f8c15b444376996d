"""Injects seeded faults into a PyTorch job on three hosts, and counts how often the right rank is named."""

import argparse
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from cluster import Cluster
from programs import running

JOB = Path(__file__).with_name("faulty.py")
HOSTS = ["node-a", "node-b", "node-c"]
KINDS = {
    "exception": ["plain", "recorded"],
    "signal": ["SIGKILL", "SIGSEGV", "SIGABRT", "SIGTERM"],
    "exit": ["code-0", "code-3", "abrupt"],
    "clean-up": ["alone", "everywhere"],
    "hang": ["sleep", "lock", "loop", "SIGSTOP", "item"],
    "absence": ["sleep", "code-0"],
    "device": ["ecc", "illegal-access", "out-of-memory"],
    "checkpoint": ["disk-full"],
    "alike": ["key", "shape"],
    "memory": ["oom-kill"],
    "package": ["leaves", "never-joins", "code-0"],
}
# No test may run a machine out of memory, so the kernel's count is a file that the worker raises.
FAKE_CGROUP = """
mount -t tmpfs tmpfs /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
echo oom_kill 5 | tee /sys/fs/cgroup/memory.events >/sys/fs/cgroup/memory/memory.oom_control
"""
SETTINGS = "ulimit -c 0; TORCH_FR_DUMP_ON_TIMEOUT=0 TMPDIR=$PWD"
LAUNCHERS = {
    "ours": "musterpoint run -n {size} --nodes 3 --node-rank {node} --store node-a:29500 --hang-after {hang} -- python",
    "torchrun": "torchrun --nproc-per-node {size} --nnodes 3 --node-rank {node} --master-addr node-a",
}
# A node of torchrun whose own workers have not failed waits for minutes, and has nothing to say.
PATIENCE_AFTER_FIRST_EXIT = 4


@dataclass
class Fault:
    kind: str
    variant: str
    rank: int
    step: int
    sizes: list[int]
    # For each rank's delays.
    seed: int


def faults(seed: int, count: int) -> list[Fault]:
    """The kinds take turns."""
    dice, kinds = random.Random(seed), [list(KINDS)[index % len(KINDS)] for index in range(count)]
    return [
        Fault(
            k,
            dice.choice(KINDS[k]),
            dice.randrange(4),
            dice.randrange(10),
            dice.sample([1, 1, 2], 3),
            dice.randrange(1000),
        )
        for k in kinds
    ]


def logs_of(launcher: str, fault: Fault, hang_after: str = "4s") -> list[str]:
    """Each node's stderr."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cluster = Cluster(folder, cleanup)
        job = f"{JOB} {fault.kind} {fault.variant} {fault.rank} {fault.step} {fault.seed}"
        lines = [
            LAUNCHERS[launcher].format(node=node, size=size, hang=hang_after) for node, size in enumerate(fault.sizes)
        ]
        nodes = [
            cluster.start(
                host,
                f"{FAKE_CGROUP}{SETTINGS} {line} {job} >/dev/null 2>{host}.log",
            )
            for host, line in zip(HOSTS, lines, strict=True)
        ]
        deadline = time.monotonic() + 90
        while all(node.poll() is None for node in nodes) and time.monotonic() < deadline:
            time.sleep(0.05)
        deadline = time.monotonic() + PATIENCE_AFTER_FIRST_EXIT
        for node in nodes:
            with suppress(subprocess.TimeoutExpired):
                node.wait(max(0, deadline - time.monotonic()))
        return [(folder / f"{host}.log").read_text() for host in HOSTS]


def our_reports(logs: list[str]) -> set[str]:
    return {
        "".join(re.findall(r"(?m)^(?:\S+Z )?musterpoint: (.*\n)", log[log.find("musterpoint: root cause") :]))
        for log in logs
    }


def score(launcher: str, fault: Fault, logs: list[str]) -> str:
    if launcher == "torchrun":
        named = {int(rank) for log in logs for rank in re.findall(r"(?s)Root Cause.*?rank +: (\d+)", log)}
        return "right" if named == {fault.rank} else "among others" if fault.rank in named else "wrong"
    [report, *differing] = our_reports(logs)
    if differing:
        return "disagreeing"
    is_right = report.startswith(f"root cause: rank {fault.rank} on ")
    if fault.kind == "alike":
        is_right = report.splitlines()[0].endswith(" failed alike")
    if fault.kind == "memory":
        is_right &= "OOM killer" in report
    return ("right" if is_right else "wrong") + (", with doubt" if "this is not certain" in report else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher", choices=LAUNCHERS)
    parser.add_argument("--faults", type=int, default=110)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=KINDS, help="leave out the other kinds")
    parser.add_argument("--load", type=int, default=0, help="how many busy processes run beside it")
    arguments = parser.parse_args()
    with ExitStack() as cleanup:
        for _ in range(arguments.load):
            cleanup.enter_context(running("sh", "-c", "while :; do :; done"))
        run_campaign(arguments)


def run_campaign(arguments: argparse.Namespace) -> None:
    scores = Counter[tuple[str, str]]()
    for fault in faults(arguments.seed, arguments.faults):
        if arguments.only in (None, fault.kind):
            logs = logs_of(arguments.launcher, fault)
            scores[fault.kind, result := score(arguments.launcher, fault, logs)] += 1
            print(f"{fault}: {result}", flush=True)
            if arguments.launcher == "ours" and not result.startswith("right"):
                print(*our_reports(logs), flush=True)
    for (kind, result), count in sorted(scores.items()):
        print(f"{kind}: {count} {result}")


if __name__ == "__main__":
    main()
