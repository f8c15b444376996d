"""Times each recovery with etcd, at the default settings. Start it with tests/faults/soak."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from etcd import BUILDS, Etcd
from network import Host
from programs import Process, line_with

RUNS = 5
Nodes = dict[Host, Process]


def kill_elected(etcd: Etcd, nodes: Nodes, elected: Host) -> None:
    nodes.pop(elected).kill()


def cut_elected(etcd: Etcd, nodes: Nodes, elected: Host) -> None:
    del nodes[elected]
    elected.drop()


def cut_another(etcd: Etcd, nodes: Nodes, elected: Host) -> None:
    cut_elected(etcd, nodes, next(host for host in nodes if host is not elected))


def kill_both(etcd: Etcd, nodes: Nodes, elected: Host) -> None:
    etcd.kill(etcd.leader())
    kill_elected(etcd, nodes, elected)


EVENTS = {
    "The elected launcher is killed": kill_elected,
    "The same, together with etcd's leader": kill_both,
    "The elected host drops off the network": cut_elected,
    "Another host does": cut_another,
}


def seconds(event: Callable[[Etcd, Nodes, Host], None], data: Path) -> float:
    with ExitStack() as cleanup:
        etcd = Etcd(next(iter(BUILDS.values())), [Host(index, cleanup) for index in (11, 12, 13)], data)
        line = f"run -n 1 --nodes 2:3 --restarts 1 --store {etcd.address} sh {data}/worker"
        (data / "worker").write_text("echo round $MUSTERPOINT_ROUND; exec sleep 99")
        hosts = [Host(index, cleanup) for index in (1, 2, 3)]
        nodes = {host: host.start(f"musterpoint {line}") for host in hosts}
        for launcher in nodes.values():
            line_with(launcher, "round 0")
        elected, began = etcd.elected(hosts), time.monotonic()
        event(etcd, nodes, elected)
        for launcher in nodes.values():
            line_with(launcher, "round")
        return time.monotonic() - began


def test_recovery_times(tmp_path: Path) -> None:
    print("\n| Event | Median s | Worst s |\n|---|---|---|")
    for name, event in EVENTS.items():
        folders = [tmp_path / f"{event.__name__}-{run}" for run in range(RUNS)]
        for folder in folders:
            folder.mkdir()
        times = [seconds(event, folder) for folder in folders]
        print(f"| {name} | {statistics.median(times):.2f} | {max(times):.2f} |")
        assert max(times) < 10 + 0.5
