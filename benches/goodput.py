"""Trains on three hosts and a spare, undisturbed and then under seeded faults with each launcher.

Goodput is the first run's time over the other's, each from its first step to its last.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from interop.cluster import Cluster
from manual import write_table
from programs import Process, eventually

WORKER = Path(__file__).with_name("goodput_worker.py")
# The first has the coordinator, and is never the one that is lost or goes bad. The last is the spare.
HOSTS = ["node-a", "node-b", "node-c", "node-d"]
RENDEZVOUS = (
    "--nnodes=3 --max-restarts=100 --rdzv-backend=c10d --rdzv-endpoint=node-a --rdzv-id=job --monitor-interval=0.1"
    " --rdzv-conf=last_call_timeout=1,keep_alive_interval=1,join_timeout=3600"
)
# Each launcher gets 3 s to find a hang, a lost host, and a worker that will not stop.
PEER = "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 COLLECTIVE_TIMEOUT=3"
OURS = (
    "musterpoint run -n 1 --nodes 3 --restarts 100 --job job --store node-a:29400"
    " --silence 3s --hang-after 3s --startup 15s"
)
LAUNCHERS = {
    "Ours": f"{OURS} --preload torch -- python",
    "Ours, cold": f"{OURS} -- python",
    "torchrun": f"{PEER} torchrun {RENDEZVOUS} --shutdown-timeout=3",
    "ft_launcher": f"{PEER} PYTHONPATH=$FT_LAUNCHER $FT_LAUNCHER/bin/ft_launcher {RENDEZVOUS} --workers-stop-timeout=3"
    " --ignore-missing-fault-tol-cfg --ft-enable-nic-monitor=false",
}
# After a failure, torchrun restarts again and again while a node waits. So its spare is started
# only when a launcher has gone, as by a scheduler that takes no time.
NO_STANDING_SPARE = {"torchrun"}
# The lost host returns in time to be the spare for the one that goes bad. That comes last, since a
# launcher may never get past it.
FAULTS = [
    "A worker crashes",
    "A worker hangs",
    "A host is lost",
    "Storage is away",
    "Another crashes",
    "A host goes bad",
]
SHORT_FAULTS = ["A host is lost", "A worker hangs", "Storage is away", "A host goes bad"]


@dataclass(frozen=True)
class Schedule:
    steps: int
    # Each fault's step, and a number that picks its host.
    faults: dict[str, tuple[int, int]]
    # For how many seconds storage is away. A lost host is away for twice that.
    outage: float

    @staticmethod
    def of(seed: int, steps: int, faults: list[str], outage: float) -> "Schedule":
        dice, gap = random.Random(seed), steps // (len(faults) + 1)
        times = [gap * (index + 1) + dice.randrange(-gap // 4, gap // 4) for index in range(len(faults))]
        return Schedule(steps, {f: (at, dice.randrange(6)) for f, at in zip(faults, times, strict=True)}, outage)


@dataclass
class Result:
    # When rank 0 first completed each step.
    reached: dict[int, float] = field(default_factory=dict)
    steps_done: int = 0
    # Each rank's, as a hash.
    weights: dict[str, str] = field(default_factory=dict)

    def seconds(self, first: int, last: int) -> float | None:
        return self.reached[last] - self.reached[first] if last in self.reached else None


class Job:
    def __init__(self, folder: Path, cleanup: ExitStack, launcher: str, schedule: Schedule) -> None:
        self.cluster, self.folder, self.schedule = Cluster(folder, cleanup, HOSTS), folder, schedule
        self.line = f"{LAUNCHERS[launcher]} {WORKER} {schedule.steps}"
        self.has_standing_spare = launcher not in NO_STANDING_SPARE
        self.nodes: dict[str, Process] = {}
        self.idle = HOSTS[-1:]
        self.members: dict[int, str] = {}
        self.repairs: list[tuple[float, Callable[[], object]]] = []
        self.result = Result()
        (folder / "storage").mkdir()
        (folder / "events").touch()
        self.events = cleanup.enter_context(open(folder / "events"))

    def start(self, host: str) -> None:
        line = f"ulimit -c 0; export OMP_NUM_THREADS=1 TMPDIR=$PWD; exec {self.line} >>{host}.log 2>&1"
        self.nodes[host] = self.cluster.start(host, line)

    def run(self, patience: float) -> Result:
        """Gives up once there has been no new step for `patience` seconds."""
        for host in HOSTS[:-1]:
            self.start(host)
        eventually(self.has_started)
        faults, reached = list(self.schedule.faults.items()), self.result.reached
        while len(self.result.weights) < 3:
            self.read_events()
            if faults and faults[0][1][0] in reached:
                name, (_, choice) = faults.pop(0)
                self.inject(name, choice)
            for repair in [repair for repair in self.repairs if repair[0] <= time.time()]:
                self.repairs.remove(repair)
                repair[1]()
            running = sum(node.poll() is None for node in self.nodes.values())
            if self.idle and (self.has_standing_spare or running < 3):
                self.start(self.idle.pop())
            if time.time() > reached[len(reached)] + patience:
                break
            time.sleep(0.02)
        return self.result

    def has_started(self) -> bool:
        self.read_events()
        return len(self.members) == 3

    def read_events(self) -> None:
        for line in self.events:
            at, host, rank, event, value = line.split()
            if event == "weights":
                self.result.weights[rank] = value
            if event == "step":
                self.members[int(rank)] = host
                if rank == "0":
                    self.result.reached.setdefault(int(value), float(at))
                    self.result.steps_done += 1

    def inject(self, fault: str, choice: int) -> None:
        others = sorted(set(self.members.values()) - {HOSTS[0]})
        host, storage, now = others[choice % len(others)], self.folder / "storage", time.time()
        with open(self.folder / "events", "a") as events:
            print(now, host, "-", "fault", fault.replace(" ", "-"), file=events)
        match fault:
            case "A worker crashes" | "Another crashes":
                (self.folder / f"{self.members[choice % 3]}.once.crash").touch()
            case "A worker hangs":
                (self.folder / f"{self.members[choice % 3]}.once.hang").touch()
            case "A host goes bad":
                (self.folder / f"{host}.bad").touch()
            case "A host is lost":
                self.cluster.hosts[host].drop()
                self.nodes[host].kill()
                self.repairs.append((now + 2 * self.schedule.outage, lambda: self.reboot(host)))
            case "Storage is away":
                away = storage.rename(self.folder / "away")
                self.repairs.append((now + self.schedule.outage, lambda: away.rename(storage)))

    def reboot(self, host: str) -> None:
        self.cluster.hosts[host].heal()
        self.idle.append(host)


def measure(launcher: str, schedule: Schedule, patience: float, keep: Path | None) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as cleanup:
            result = Job(Path(folder), cleanup, launcher, schedule).run(patience)
        if keep:
            (kept := keep / (launcher if schedule.faults else "undisturbed")).mkdir(parents=True, exist_ok=True)
            for path in [*Path(folder).glob("*.log"), Path(folder, "events")]:
                shutil.copy(path, kept)
    return result


def column(schedule: Schedule, calm: Result, run: Result) -> dict[str, str]:
    """A fault is charged with what is lost until the next."""
    base, cells = calm.reached[schedule.steps] - calm.reached[1], {}
    marks = [step for step, _ in schedule.faults.values()] + [schedule.steps]
    for fault, (first, last) in zip(schedule.faults, pairwise(marks), strict=True):
        seconds, usual = run.seconds(first, last), calm.reached[last] - calm.reached[first]
        cells[fault] = f"{seconds - usual:.1f}" if seconds else "stuck" if first in run.reached else "-"
    total = run.seconds(1, schedule.steps)
    again = (run.steps_done - len(run.reached)) * base / schedule.steps
    return cells | {
        "Seconds lost in all": f"{total - base:.1f}" if total else "-",
        "Of those, in steps done again": f"{again:.1f}" if total else "-",
        "**Goodput**": f"**{base / total:.3f}**" if total else f"stuck at step {len(run.reached)}",
        "The same weights": "yes" if run.weights == calm.weights else "no" if total else "-",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launchers", nargs="*", metavar="LAUNCHER", help=f"some of: {'; '.join(LAUNCHERS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="a minute, for a check and not for figures")
    parser.add_argument("--patience", type=float, default=120, help="give up after so many seconds with no new step")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each run's logs there")
    parser.add_argument("--write", type=Path, metavar="DOCS", help="put the table into this folder's performance.md")
    arguments = parser.parse_args()
    launchers, how = arguments.launchers or list(LAUNCHERS), (arguments.patience, arguments.keep)
    schedule = Schedule.of(arguments.seed, *((150, SHORT_FAULTS, 2) if arguments.short else (3000, FAULTS, 10)))

    calm = measure(launchers[0], Schedule(schedule.steps, {}, 0), *how)
    print(f"undisturbed: {calm.seconds(1, schedule.steps):.1f} s", flush=True)
    columns = []
    for launcher in launchers:
        columns.append(column(schedule, calm, measure(launcher, schedule, *how)))
        print(launcher, columns[-1], flush=True)
    table = [f"| Seconds lost | {' | '.join(launchers)} |", "|---" * (len(launchers) + 1) + "|"]
    table += [f"| {row} | {' | '.join(cells[row] for cells in columns)} |" for row in columns[0]]
    print(*table, sep="\n")
    if arguments.write:
        write_table(arguments.write / "performance.md", "goodput", table)
    if columns[0]["The same weights"] != "yes":
        sys.exit(f"{launchers[0]} has not ended in the undisturbed run's weights")


if __name__ == "__main__":
    main()
