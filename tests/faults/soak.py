"""A five-node job under random faults. Start it with tests/faults/soak."""

import os
import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

import pytest
from etcd import BUILDS, Etcd
from network import Host
from programs import Process, eventually, resident_mib, run

FAULTS = int(os.environ.get("FAULTS", "200"))
SILENCE = 1.0
NODES = 5
# These are never killed, so that their memory shows what all the rounds leave behind.
VETERANS = 2
WORKER = """
musterpoint join all >/dev/null
echo $MUSTERPOINT_ROUND $WORLD_SIZE $MUSTERPOINT_STORE $$ >>$1
# It writes for as long as it lives, and in every third round it ignores SIGTERM.
(
    test $((MUSTERPOINT_ROUND % 3)) = 0 && trap '' TERM
    while :; do echo $MUSTERPOINT_ROUND $MUSTERPOINT_STORE >>$1.writes; sleep 0.02; done
) &
exit $(musterpoint kv get exit --timeout 1h || echo 9)
"""

Repair = Callable[[], object]


class Job:
    def __init__(self, hosts: list[Host], store: str, folder: Path, dice: random.Random) -> None:
        self.hosts, self.store, self.folder, self.dice = hosts, store, folder, dice
        (folder / "worker").write_text(WORKER)
        (folder / "starts").touch()
        self.launchers: dict[Host, Process] = {}
        for host in hosts:
            self.start(host)

    def start(self, host: Host) -> None:
        script = self.folder / f"{host.name}.sh"
        script.write_text(
            f"exec {os.environ['MUSTERPOINT_OPTIMISED']} run -n 1 --nodes 3:{NODES} --restarts 100000 --settle 300ms "
            f"--grace 300ms "
            f"--silence {SILENCE}s --store {self.store} sh {self.folder}/worker {self.folder}/starts "
            f"2>>{self.folder}/{host.name}.log"
        )
        self.launchers[host] = host.start(f"sh {script}")

    def starts(self) -> list[list[str]]:
        return [line.split() for line in (self.folder / "starts").read_text().splitlines()]

    def late_writes(self) -> list[str]:
        """The rounds that have written after a newer round's first write."""
        writes = (self.folder / "starts.writes").read_text().splitlines()
        turns = Counter(name for name, _ in groupby(writes))
        return [name for name, count in turns.items() if count > 1]

    def workers(self) -> set[int]:
        """Those that have their own process group, and so are not a worker's subshell."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            try:
                pid, words = int(process.name), (process / "cmdline").read_text().split("\0")
                if words[:2] == ["sh", f"{self.folder}/worker"] and os.getpgid(pid) == pid:
                    found.add(pid)
            except OSError:
                continue
        return found

    def is_whole(self) -> bool:
        """Whether a round of all nodes is running, and no other worker is."""
        exits = {host.name: launcher.poll() for host, launcher in self.launchers.items()}
        assert set(exits.values()) == {None}, f"{exits}; the logs are in {self.folder}"
        last = self.starts()[-NODES:]
        is_one_round = len(last) == NODES and len({tuple(start[:3]) for start in last}) == 1
        return is_one_round and self.workers() == {int(start[3]) for start in last}

    def end_launcher(self, how: signal.Signals) -> Repair:
        host = self.dice.choice(self.hosts[VETERANS:])
        self.launchers[host].send_signal(how)
        self.launchers[host].wait()
        # Two faults may have picked the same host.
        return lambda: None if self.launchers[host].poll() is None else self.start(host)

    def freeze_launcher(self) -> Repair:
        launcher = self.launchers[self.dice.choice(self.hosts)]
        launcher.send_signal(signal.SIGSTOP)
        return lambda: launcher.send_signal(signal.SIGCONT)

    def kill_worker(self) -> Repair:
        for pid in sorted(self.workers())[:1]:
            # Another fault may just have ended it.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return lambda: None

    def cut(self, hosts: list[Host]) -> Repair:
        """In both directions, or in one."""
        host = self.dice.choice(hosts)
        host.drop(hooks=self.dice.choice([("input", "postrouting"), ("input",), ("postrouting",)]))
        return host.heal


def with_etcd(hosts: list[Host], folder: Path, dice: random.Random) -> tuple[str, dict[str, Callable[[], Repair]]]:
    etcd = Etcd(next(iter(BUILDS.values())), hosts, folder)

    def kill() -> Repair:
        host = dice.choice(hosts)
        etcd.kill(host)
        return lambda: etcd.start(host)

    return etcd.address, {"etcd member killed": kill}


def with_serve(hosts: list[Host], _: Path, __: random.Random) -> tuple[str, dict[str, Callable[[], Repair]]]:
    line = f"{os.environ['MUSTERPOINT_OPTIMISED']} serve --listen *:29400"
    servers = [hosts[0].start(line)]

    def kill() -> Repair:
        servers[-1].kill()
        servers[-1].wait()
        return lambda: servers.append(hosts[0].start(line))

    return f"{hosts[0].ipv4}:29400", {"coordinator killed": kill}


@pytest.mark.parametrize("mode", ["etcd", "serve"])
def test_soak(mode: str, tmp_path: Path) -> None:
    dice = random.Random(int(os.environ.get("SEED", "0")))
    with ExitStack() as cleanup:
        servers = [Host(index, cleanup) for index in ((11, 12, 13) if mode == "etcd" else (11,))]
        store, faults = (with_etcd if mode == "etcd" else with_serve)(servers, tmp_path, dice)
        job = Job([Host(1 + index, cleanup) for index in range(NODES)], store, tmp_path, dice)
        faults |= {
            "launcher killed": lambda: job.end_launcher(signal.SIGKILL),
            "launcher stopped": lambda: job.end_launcher(signal.SIGTERM),
            "launcher frozen": job.freeze_launcher,
            "worker killed": job.kill_worker,
            "node cut off": lambda: job.cut(job.hosts),
            "server cut off": lambda: job.cut(servers),
        }
        eventually(job.is_whole)

        sizes, times, done = [], defaultdict(list), 0
        while done < FAULTS:
            names = dice.sample(sorted(faults), dice.choice([1, 1, 2]))
            # A launcher that is frozen cannot be stopped.
            names.sort(key=lambda name: name == "launcher frozen")
            repairs = [faults[name]() for name in names]
            time.sleep(dice.uniform(0.1, 3 * SILENCE))
            for repair in repairs:
                repair()
            repaired = time.monotonic()
            eventually(job.is_whole)
            times[names[0] if len(names) == 1 else "two at once"].append(time.monotonic() - repaired)
            sizes.append([resident_mib(job.launchers[host]) for host in job.hosts[:VETERANS]])
            done += len(names)

        # A round may yet end for the last fault.
        time.sleep(2 * SILENCE)
        eventually(job.is_whole)
        run("musterpoint", "kv", "set", "exit", 0, "--store", job.starts()[-1][2])
        assert [launcher.wait(30) for launcher in job.launchers.values()] == [0] * NODES
        assert not job.workers()
        assert not job.late_writes(), f"rounds have overlapped; the logs are in {tmp_path}"

    rounds = {tuple(start[:3]) for start in job.starts()}
    print(f"\n{done} faults, {len(rounds)} rounds. From the repair to a round of all nodes, median and worst:")
    for name, seconds in sorted(times.items()):
        print(f"  {name:20} {len(seconds):3} times  {statistics.median(seconds):.2f} s  {max(seconds):.2f} s")
    quarters = [max(sizes[len(sizes) * part // 4 - 1]) for part in (1, 2, 3, 4)]
    print("A launcher's MiB after each quarter:", *(f"{size:.1f}" for size in quarters))
    assert quarters[3] < quarters[1] + 1
    if mode == "etcd":
        assert len({number for number, *_ in rounds}) == len(rounds), "a number was given twice"
