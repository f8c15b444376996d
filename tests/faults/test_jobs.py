"""Launchers on several hosts, whose links are cut."""

import os
import time
from pathlib import Path

import pytest
from programs import finish, line_with, port_of, resident_mib, within

WORKER = """
musterpoint join all >/dev/null
echo round $MUSTERPOINT_ROUND rank $RANK of $WORLD_SIZE at $MASTER_ADDR port $MASTER_PORT
test $MUSTERPOINT_ROUND = $1 || exec sleep 99
"""


@pytest.fixture
def node(tmp_path):
    """Gives a function that starts a launcher, whose worker succeeds in round `last`."""
    (tmp_path / "worker").write_text(WORKER)
    return lambda host, options, last: host.start(f"musterpoint run -n 1 {options} sh {tmp_path}/worker {last}")


def serve(host):
    port_of(host.start("musterpoint serve --listen *:29400"))
    return f"--store {host.ipv4}:29400"


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_the_launcher_with_the_coordinators_address_hosts_it_whichever_comes_first(hosts, node, family):
    address = getattr(hosts[2], family)
    store = f"--nodes 3 --store {address if family == 'ipv4' else f'[{address}]'}:29400"
    nodes = [node(host, f"{store} --node-rank {rank}", 0) for rank, host in enumerate(hosts)]
    for rank, launcher in enumerate(nodes):
        assert f"rank {rank} of 3 at {getattr(hosts[0], family)} " in finish(launcher)


def test_a_job_that_began_on_loopback_takes_in_a_node_from_another_host(hosts, node):
    serve(hosts[0])
    first = node(hosts[0], "--nodes 1:2 --settle 0 --store 127.0.0.1:29400", 1)
    assert "at 127.0.0.1 " in line_with(first, "round 0")
    second = node(hosts[1], f"--nodes 1:2 --settle 0 --store {hosts[0].ipv4}:29400", 1)
    assert f"rank 0 of 2 at {hosts[0].ipv4} " in finish(first)
    assert f"rank 1 of 2 at {hosts[0].ipv4} " in finish(second)


@pytest.mark.parametrize("lost", [0, 1], ids=["lead", "member"])
def test_a_host_that_drops_off_is_lost_after_the_silence_time_and_may_return(hosts, node, lost):
    options = f"{serve(hosts[2])} --nodes 2:3 --settle 1m --silence 1s --restarts 1"
    nodes = [node(host, f"{options} --node-rank {rank}", 2) for rank, host in enumerate(hosts)]
    for launcher in nodes:
        line_with(launcher, "round 0")
    hosts[lost].drop()
    with within(2):
        assert "rank 1 of 2" in line_with(nodes[2], "round 1")
    hosts[lost].heal()
    for rank, launcher in enumerate(nodes):
        assert f"round 2 rank {rank} of 3" in finish(launcher)


def test_a_short_outage_is_ridden_out(hosts, node):
    options = f"{serve(hosts[2])} --nodes 2 --silence 3s"
    nodes = [node(host, options, 9) for host in hosts[:2]]
    line_with(nodes[0], "round 0")
    hosts[1].drop()
    time.sleep(1)
    hosts[1].heal()
    time.sleep(3)
    assert [launcher.poll() for launcher in nodes] == [None, None]


@pytest.mark.parametrize(("address", "waits_in"), [("10.99.0.1", 0), ("127.0.0.1", 2)])
def test_a_node_that_reaches_the_coordinator_but_not_the_lead_waits_as_a_spare(hosts, node, address, waits_in):
    """A store on loopback cannot be probed, so it takes a round that does not form to find out."""
    store, options = serve(hosts[0]), "--nodes 1:2 --settle 0 --silence 500ms"
    line_with(node(hosts[0], f"--store {address}:29400 {options}", waits_in + 1), "round 0")
    hosts[1].drop(f"ip daddr {hosts[0].ipv4} tcp dport != 29400", hooks=("postrouting",))
    late = node(hosts[1], f"{store} {options}", waits_in + 1)
    assert f"while round {waits_in} runs" in next(line for line in late.stderr if "waiting as a spare" in line)
    hosts[1].heal()
    assert f"round {waits_in + 1} rank 1 of 2" in finish(late)


def test_the_allow_list_covers_the_coordinator_and_the_rounds_store(hosts, node):
    options = f"--nodes 2 --store {hosts[0].ipv4}:29400 --allow {hosts[1].ipv4}"
    nodes = [node(host, f"{options} --node-rank {rank}", 9) for rank, host in enumerate(hosts[:2])]
    for port in (29400, line_with(nodes[0], "round 0").split()[-1]):
        for command, answer in (("status", "clients"), ("stacks", "ranks 0-1")):
            line = f"musterpoint {command} --store {hosts[0].ipv4}:{port}"
            assert answer in hosts[1].run(line)
            assert "does not admit" in hosts[2].run(f"{line} --timeout 500ms", code=1)


@pytest.mark.measurement
def test_an_idle_launcher_costs_next_to_nothing(hosts):
    line = f"{os.environ['MUSTERPOINT_OPTIMISED']} run -n 8 --nodes 3 --store {hosts[0].ipv4}:29400 sleep 99"
    nodes = [host.start(line) for host in hosts]
    for launcher in nodes:
        assert any("round 0" in line for line in launcher.stderr)

    def cpu_seconds(launcher):
        threads = Path(f"/proc/{launcher.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    time.sleep(1)
    before = [cpu_seconds(launcher) for launcher in nodes]
    time.sleep(10)
    for launcher, earlier in zip(nodes, before, strict=True):
        share, size = (cpu_seconds(launcher) - earlier) / 10, resident_mib(launcher)
        print(f"{share:.3%} of a core, {size:.1f} MiB")
        assert share < 0.001 and size < 15
