import os
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
from etcd import BUILDS, Etcd
from network import BRIDGE, GATEWAY, Dns, Host
from programs import run


@pytest.fixture(scope="session", autouse=True)
def network(tmp_path_factory: pytest.TempPathFactory) -> Dns:
    if not os.environ.get("MUSTERPOINT_PRIVATE_NAMESPACES"):
        pytest.exit("these tests change mounts and interfaces, so start them with tests/faults/run", 2)
    files = tmp_path_factory.mktemp("etc")
    for name, text in (("resolv.conf", f"nameserver {GATEWAY}\n"), ("nsswitch.conf", "hosts: files dns\n")):
        (files / name).write_text(text)
        run("mount", "--bind", files / name, f"/etc/{name}")
    os.makedirs("/run/netns", exist_ok=True)
    run("mount", "-t", "tmpfs", "tmpfs", "/run/netns")
    run(*f"ip link add {BRIDGE} up address 02:00:00:00:00:fe type bridge mcast_snooping 0".split())
    run(*f"ip address add {GATEWAY}/24 dev {BRIDGE}".split())
    return Dns()


@pytest.fixture
def dns(network: Dns) -> Dns:
    network.names, network.is_silent = {}, False
    network.asked.clear()
    return network


@pytest.fixture
def hosts() -> Iterator[list[Host]]:
    with ExitStack() as cleanup:
        yield [Host(index, cleanup) for index in (1, 2, 3)]


@pytest.fixture(scope="module", params=BUILDS)
def cluster(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Etcd]:
    with ExitStack() as cleanup:
        hosts = [Host(index, cleanup) for index in (11, 12, 13)]
        yield Etcd(BUILDS[request.param], hosts, tmp_path_factory.mktemp("etcd"))


@pytest.fixture
def etcd(cluster: Etcd) -> Iterator[Etcd]:
    yield cluster
    for host, process in cluster.processes.items():
        host.heal()
        if process.poll() is not None:
            cluster.start(host)
    cluster.wait_until_whole()
    cluster.control("del", "--prefix", "/")
