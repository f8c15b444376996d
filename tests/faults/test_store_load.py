"""No request stalls the store or pushes it out of memory."""

import json
import os
import selectors
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from programs import eventually, finish, port_of, resident_mib, run, running
from wire import (
    ADD,
    APPEND,
    DELETE,
    GET,
    GROUP,
    LIST_KEYS,
    MULTI_GET,
    MULTI_SET,
    SET,
    STATUS,
    WAIT,
    Client,
    listed,
    number,
    request,
)

MIB = 1 << 20
FULL = b"\x02\x01"


@contextmanager
def store(max_mib):
    command = [
        os.environ.get("MUSTERPOINT_OPTIMISED", "musterpoint"),
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--max-memory",
        f"{max_mib}MiB",
    ]
    with running("prlimit", f"--as={1 << 30}", *command) as server:
        server.port = port_of(server)
        server.idle_mib = resident_mib(server)
        yield server


def totals(server):
    return json.loads(run("musterpoint", "status", "--json", "--store", f"127.0.0.1:{server.port}"))["totals"]


def cpu_seconds(server):
    return int(Path(f"/proc/{server.pid}/schedstat").read_text().split()[0]) / 1e9


def keys(count, length=24, start=0):
    return [b"%0*d" % (length, index) for index in range(start, start + count)]


def fill(client, value, length=24, most=10**9):
    """Sets keys until the store is full, and gives those that went in."""
    stored, batch = [], max(1, min(5000, 4 * MIB // (len(value) + length)))
    while len(stored) < most:
        names = keys(batch, length, len(stored))
        replies = client.ask(b"".join(request(SET, name, value) for name in names))
        stored += names[: replies.count(0)]
        if replies.endswith(FULL):
            break
    return stored


def delete(client, names):
    for start in range(0, len(names), 5000):
        batch = names[start : start + 5000]
        assert client.ask(b"".join(request(DELETE, name) for name in batch)) == number(1) * len(batch)


def read_all(clients, length):
    """Reads and discards `length` bytes from each client, as they come."""
    buffer, selector = bytearray(MIB), selectors.DefaultSelector()
    left = {client.socket: length for client in clients}
    for connection in left:
        selector.register(connection, selectors.EVENT_READ)
    while left:
        for key, _ in selector.select(60) or pytest.fail("no reply"):
            read = key.fileobj.recv_into(buffer, min(MIB, left[key.fileobj]))
            assert read, "a prompt reader was closed"
            left[key.fileobj] -= read
            if not left[key.fileobj]:
                del left[selector.unregister(key.fileobj).fileobj]


def adds_on_spaces(server):
    client = Client(server.port, hello=True)
    client.ask(request(SET, b"k", b" " * (8 * MIB)))
    assert client.ask((request(ADD, b"k") + number(1)) * 200) == b"\x02\x02" * 200
    return 1


def status_of_many_waits(server):
    waiters = [Client(server.port) for _ in range(100)]
    for index, waiter in enumerate(waiters):
        names = keys(8000, 300, 8000 * (index % 4))
        waiter.ask(b"".join(listed(WAIT, 8, *names[start : start + 8]) for start in range(0, 8000, 8)))
    observers = [Client(server.port, hello=True) for _ in range(32)]
    for observer in observers:
        observer.send(bytes([STATUS]))
    status = json.loads(observers[0].read_field())
    assert status["waits"] and len(status["waits"]) + status["unlisted_waits"] == 100_000
    for waiter in waiters:
        waiter.socket.close()
    eventually(lambda: totals(server)["memory_bytes"] == 0)
    return 132


def many_listings(server):
    count = len(fill(Client(server.port, hello=True), b"", most=300_000))
    listers = [Client(server.port) for _ in range(128)]
    for lister in listers:
        lister.send(bytes([LIST_KEYS]))
    read_all(listers, 8 + count * 32)
    assert count == 300_000
    return 128


def append_until_full(server):
    client, appended = Client(server.port, hello=True), 0
    while client.ask(request(APPEND, b"k", bytes(5 * MIB))) != FULL:
        appended += 5
    assert appended >= 690 and client.ask(request(DELETE, b"k") + request(ADD, b"n") + number(1)) is not None
    return 1


def fill_and_delete(server):
    """Each round keeps one value in eight, between the holes of the others, and takes larger ones."""
    client, kept = Client(server.port, hello=True), []
    for length, size in enumerate([100, 2000, 40_000, 200_000, 3 * MIB, 0], start=24):
        names = fill(client, bytes(size), length)
        kept += names[::8]
        del names[::8]
        delete(client, names)
    delete(client, kept)
    eventually(lambda: resident_mib(server) < server.idle_mib + 8)
    return 1


def longest_requests(server):
    names = keys(131_072)
    pairs = listed(MULTI_SET, len(names), *(part for name in names for part in (name, bytes(470))))
    gets, waits = listed(MULTI_GET, len(names), *names), listed(WAIT, len(names), *keys(len(names), 25))

    def work(client):
        client.send(pairs + waits + gets)
        read_all([client], len(names) * 478)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, [Client(server.port) for _ in range(16)]))
    return 16


def large_values_at_once(server):
    writes = (request(SET, b"k", bytes(8 * MIB)) + request(GET, b"k")) * 2

    def work(client):
        for _ in range(2):
            client.send(writes[: len(writes) // 2])
            read_all([client], 1 + 8 + 8 * MIB)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, [Client(server.port, hello=True) for _ in range(64)]))
    return 64


LOADS = {
    adds_on_spaces: 64,
    status_of_many_waits: 64,
    many_listings: 64,
    append_until_full: 700,
    fill_and_delete: 256,
    longest_requests: 256,
    large_values_at_once: 256,
}


@pytest.mark.parametrize("load", LOADS, ids=lambda load: load.__name__)
def test_memory_is_bounded(load):
    with store(limit := LOADS[load]) as server:
        connections = load(server)
        peak = resident_mib(server, "VmHWM") - server.idle_mib
    print(f"\n{load.__name__}: limit {limit} MiB, peak {peak:.0f} MiB")
    # The bound of docs/limits.md, without its allowance for one request where none is that long.
    assert peak < 1.5 * limit + connections + 64 * (load is longest_requests)


@pytest.mark.measurement
@pytest.mark.parametrize("load", LOADS, ids=lambda load: load.__name__)
def test_a_bystander_is_served(load):
    waits, script = [], Path(__file__).with_name("bystander.py")
    # The machine itself can hold a process up, but not every time.
    while len(waits) < 3 and min(waits, default=50) >= 50:
        with (
            store(LOADS[load]) as server,
            running(sys.executable, script, server.port, PYTHONPATH=script.parents[1]) as bystander,
        ):
            assert bystander.stdout.readline() == "pinging\n"
            load(server)
            waits.append(float(finish(bystander)))
        print(f"\n{load.__name__}: longest PING {waits[-1]:.1f} ms")
    assert min(waits) < 50


@pytest.mark.measurement
def test_the_cost_of_a_get_has_no_cliff():
    def cost_of_a_byte(server, client, size):
        count = min(2000, 64 * MIB // size)
        client.ask(request(SET, b"k", bytes(size)))
        before = cpu_seconds(server)
        client.send(request(GET, b"k") * count)
        read_all([client], count * (8 + size))
        client.ask(b"")
        return (cpu_seconds(server) - before) / count / size

    for size in (16_384, 32_769, 131_073):
        with store(64) as server:
            client = Client(server.port)
            # Each ratio is of neighbouring runs, since the machine's speed drifts.
            ratio = statistics.median(
                cost_of_a_byte(server, client, size) / cost_of_a_byte(server, client, size - 64) for _ in range(11)
            )
        print(f"\n{size} bytes cost {ratio:.2f} times as much as 64 fewer")
        assert ratio < 1.7


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def mass_timeout(size):
    """The store's CPU time when every second rank of `size` times out, and when each GETs as many bytes."""
    with store(64) as server:
        members = [Client(server.port, hello=True) for _ in range(0, size, 2)]
        for index, member in enumerate(members):
            join = b"\0\x03job" + varint(size) + b"\x01" + varint(2 * index) + b"\0\x01h\x01\0\x1e\0\0"
            member.ask(request(GROUP, join))

        def cost(*requests):
            before = cpu_seconds(server)
            for sent in requests:
                for member in members:
                    member.send(sent)
                assert all(len(member.read_field()) > size for member in members)
            return cpu_seconds(server) - before

        roll_call, give_up, get = request(GROUP, b"\x03"), request(GROUP, b"\x04"), request(GET, b"k")
        members[0].ask(request(SET, b"k", members[0].ask(roll_call)))
        # The first use of the kernel's buffers costs far more than later ones.
        cost(get)
        gets = cost(get, get)
        return cost(roll_call, give_up), gets


@pytest.mark.measurement
def test_a_mass_timeout_costs_little_beyond_the_bytes_of_its_answers():
    ratios = []
    while len(ratios) < 3 and min(ratios, default=3) >= 3:
        timeout, gets = mass_timeout(16_000)
        print(f"\na mass timeout: {timeout:.2f} s of CPU, and {gets:.2f} s for GETs of as many bytes")
        ratios.append(timeout / gets)
    assert min(ratios) < 3
