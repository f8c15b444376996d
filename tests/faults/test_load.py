"""Crowds, random kills and oversize input."""

import random
import signal
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from programs import eventually, finish, port_of, resident_mib, run, running, within
from wire import HELLO, VALIDATE, number


def test_a_storm_of_ten_thousand_reaches_a_late_server(hosts):
    server, crowd, _ = hosts
    store = f"{server.ipv4}:29500"
    storm = crowd.start(f"peer storm {store} 10000")
    assert storm.stdout.readline() == "dialing\n"
    eventually(lambda: int(crowd.run("nstat -asz TcpAttemptFails").split()[2]) >= 10_000)
    server.start(f"musterpoint serve --listen {store}")
    assert finish(storm) == "10000 connected\n"
    assert server.run(f"musterpoint kv get in --store {store}") == "10000"


def holdings(server, metrics_port):
    page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{metrics_port}/metrics").read().decode()
    metrics = dict(line.removeprefix("musterpoint_").split() for line in page.splitlines() if line[0] != "#")
    wanted = {name: metrics[name] for name in ("clients", "groups", "memory_bytes", "tasks")}
    return wanted | {"descriptors": len(list(Path(f"/proc/{server.pid}/fd").iterdir()))}


def kill_at_random(store, rng, kills):
    """Checks the store's log against what was acknowledged, and then empties the store."""
    acknowledged = []
    with ExitStack() as stack:
        writers = []
        for index in range(kills + 4):
            if index < kills:
                writers.append(stack.enter_context(running("peer", "churn", store, f"w{index}")))
            if index >= 4:
                victim = writers.pop(rng.randrange(len(writers)))
                records = [victim.stdout.readline() for _ in range(rng.randrange(1, 30))]
                victim.kill()
                acknowledged += "".join([*records, victim.stdout.read()]).split()
                assert victim.wait() == -signal.SIGKILL, victim.stderr.read()

    def kv(*words):
        return run("musterpoint", "kv", *words, MUSTERPOINT_STORE=store)

    eventually(lambda: kv("get", "never") == "0")
    stored = Counter(kv("get", "log").split())
    assert len(acknowledged) >= kills and set(acknowledged) <= set(stored) and set(stored.values()) == {1}
    kv("delete", "--all")


def test_a_soak_with_random_kills_returns_to_its_baseline():
    with running("musterpoint", "serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:9090") as server:
        store, rng = f"127.0.0.1:{port_of(server)}", random.Random(1)
        # A scrape's own connection may linger, so the least of several is the baseline.
        baseline = min((holdings(server, 9090) for _ in range(9)), key=lambda held: held["descriptors"])
        resident = []
        for _ in range(3):
            kill_at_random(store, rng, kills=100)
            eventually(lambda: holdings(server, 9090) == baseline)
            resident.append(resident_mib(server))
        # The allocator keeps some of what the first round freed. A leak would add as much again.
        print("resident MiB after each round:", resident)
        assert resident[-1] < resident[0] + 16


def field(size):
    return number(size) + b"x" * size


OVERSIZE = {
    "key length": lambda: b"\x03" + number(1 << 40),
    "value length": lambda: b"\x01" + field(1) + number(1 << 40),
    "number of keys": lambda: b"\x06" + number(1 << 40),
    "request length": lambda: b"\x0b" + number(99) + (field(1) + field(8 << 20)) * 9,
    "group message length": lambda: HELLO + b"\x82" + number(1 << 40),
    "memory limit": lambda: (b"\x09" + field(1) + field(8 << 20)) * 9,
    "too many waits": lambda: (b"\x06" + number(1) + field(2)) * 2000,
}
CAPPED = ["prlimit", f"--as={400 << 20}"]


def is_closed_after(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=5) as connection, suppress(ConnectionError):
        connection.sendall(data)
        while connection.recv(4096):
            pass
    return True


@pytest.mark.parametrize("cause", OVERSIZE)
def test_the_store_refuses_oversize_input_under_a_memory_cap(cause):
    with running(*CAPPED, "musterpoint", "serve", "--listen", "127.0.0.1:0", "--max-memory", "64MiB") as server:
        port, request = port_of(server), VALIDATE + OVERSIZE[cause]()
        with within(5):
            assert is_closed_after(port, request) and cause in server.stderr.readline()
        assert run("musterpoint", "kv", "add", "n", "--store", f"127.0.0.1:{port}") == "1\n"


@pytest.mark.parametrize(
    ("program", "data", "cause"),
    [
        (["echo_server", "127.0.0.1:0"], b"\xff\xff\xff\x7f", "2147483647"),
        (["gatekeeper", "127.0.0.1:0", "word"], b"\x03\x00\xff\xff", "65535"),
    ],
)
def test_frames_and_handshakes_do_too(program, data, cause):
    with running(*CAPPED, *program, TOKIO_WORKER_THREADS=1) as server, within(5):
        assert is_closed_after(port_of(server), data) and cause in server.stderr.readline()
