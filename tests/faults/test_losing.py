"""Losing a member or the store in the middle of a job."""

import json
import signal
import subprocess
import time

import pytest
from programs import eventually, finish, port_of, within
from wire import GET, SET, Client, request


class Job:
    def __init__(self, hosts, *steps):
        self.hosts, self.store = hosts, f"{hosts[0].ipv4}:29500"
        self.server = hosts[0].start(f"musterpoint serve --listen {self.store}")
        port_of(self.server)
        self.members = [
            hosts[rank + 1].start(f"peer member {self.store} --size 2 --rank {rank} {steps[rank]}") for rank in (0, 1)
        ]
        for member in self.members:
            assert member.stdout.readline().startswith("joined")

    def status(self):
        return json.loads(self.hosts[0].run(f"musterpoint status --json --store {self.store}"))

    def await_missing(self, rank):
        eventually(lambda: self.status()["groups"][0]["missing"] == [[rank, rank]])


def unblock(member):
    member.stdin.write("\n")
    member.stdin.flush()


def keeps_running(process, seconds):
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(seconds)


def test_a_partition_that_heals(hosts):
    job = Job(hosts, "barrier leave", "block barrier leave")
    hosts[2].drop()
    unblock(job.members[1])
    writer = hosts[2].start(f"musterpoint kv add n --store {job.store}")
    keeps_running(job.members[0], 5)
    hosts[2].heal()
    assert finish(writer) == "1\n"
    for member in job.members:
        assert "Barrier" in finish(member)


def test_a_partition_that_does_not_heal(hosts):
    job = Job(hosts, "barrier", "--silence 6 watch")
    hosts[2].drop()
    with within(6):
        error = finish(job.members[0], code=1)
        assert "lost the connection to the store" in finish(job.members[1], code=1)
    assert "rank 1 (host " in error and f"pid {job.members[1].pid}) fell silent" in error


def test_a_partition_with_a_result_on_its_way(hosts):
    job = Job(hosts, "block barrier barrier", "--silence 6 barrier barrier")
    job.await_missing(0)
    hosts[2].drop()
    with within(6):
        keeps_running(job.members[0], 1.5)
        unblock(job.members[0])
        assert "fell silent" in finish(job.members[0], code=1)


def test_a_stopped_member_with_a_large_result_waiting_is_not_dead(hosts):
    job = Job(hosts, "--silence 4 block gather barrier leave", "--silence 4 gather barrier leave")
    job.await_missing(0)
    job.members[1].send_signal(signal.SIGSTOP)
    unblock(job.members[0])
    keeps_running(job.members[0], 7)
    job.members[1].send_signal(signal.SIGCONT)
    for member in job.members:
        assert "Barrier" in finish(member)


def test_the_server_killed(hosts):
    job = Job(hosts, "barrier", "watch")
    reader = hosts[1].start(f"musterpoint kv get k --timeout 5m --store {job.store}")
    eventually(lambda: job.status()["waits"])
    job.server.kill()
    with within(2):
        for process in [*job.members, reader]:
            assert f"lost the connection to the store at {job.store}" in finish(process, code=1)


def test_the_server_frozen(hosts):
    job = Job(hosts, "--timeout 2 block barrier", "block")
    reader = hosts[1].start(f"musterpoint kv get k --timeout 2s --store {job.store}")
    eventually(lambda: job.status()["waits"])
    job.server.send_signal(signal.SIGSTOP)
    unblock(job.members[0])
    with within(3.5):
        assert "frozen" in hosts[2].run(f"musterpoint kv set k v --timeout 1s --store {job.store}", code=1)
        assert "timed out" in finish(reader, code=1)
        assert "frozen" in finish(job.members[0], code=1)


def test_one_lost_packet_fails_no_group_at_the_shortest_timeout(hosts):
    job = Job(hosts, "--silence 1 barrier leave", "--silence 1 block barrier leave")
    job.await_missing(1)
    for hook in ("input", "postrouting"):
        # Only keepalive probes and their answers are on the wire. This loses the next one.
        hosts[2].drop("meta l4proto tcp limit rate 1/day burst 1 packets", hooks=(hook,))
        eventually(lambda: "packets 1 " in hosts[2].run("nft list ruleset"))
        keeps_running(job.members[0], 3)
        hosts[2].heal()
    unblock(job.members[1])
    for member in job.members:
        assert "Barrier" in finish(member)


def test_a_store_that_is_stopped_during_a_large_contribution_is_not_dead(hosts):
    job = Job(hosts, *["--silence 6 block gather leave"] * 2)
    job.server.send_signal(signal.SIGSTOP)
    for member in job.members:
        unblock(member)
    keeps_running(job.members[0], 7)
    job.server.send_signal(signal.SIGCONT)
    for member in job.members:
        assert "Gather" in finish(member)


def test_a_member_that_is_cut_off_does_not_blame_the_host_of_the_store(hosts):
    line = f"peer member {hosts[0].ipv4}:29500 --size 2 --silence 6"
    host, guest = hosts[0].start(f"{line} --rank 0 --host watch"), hosts[1].start(f"{line} --rank 1 watch")
    assert guest.stdout.readline().startswith("joined")
    hosts[1].drop()
    error = finish(guest, code=1)
    assert "lost the connection to the store" in error and "either this host is cut off" in error
    assert "is gone" not in error and "rank 1 (host " in finish(host, code=1)


def test_a_host_that_dies_with_a_reply_on_its_way_is_dropped_within_the_keepalive_bound(hosts):
    store = f"{hosts[0].ipv4}:29500"
    port_of(hosts[0].start(f"peer impatient-store {store}"))

    def totals():
        return json.loads(hosts[0].run(f"musterpoint status --json --store {store}"))["totals"]

    hosts[1].start(f"musterpoint kv get k --timeout 5m --store {store}")
    eventually(lambda: totals()["waiting_clients"] == 1)
    hosts[1].drop()
    hosts[0].run(f"musterpoint kv set k v --store {store}")
    # The bound is 3 s here, and the store looks every 5 s.
    with within(3 + 5 + 2):
        eventually(lambda: totals()["keys"] == 0)


def test_a_client_that_leaves_its_buffer_full_outlasts_the_keepalive_bound(hosts, monkeypatch):
    monkeypatch.setenv("MUSTERPOINT_ALLOW", "10.99.0.0/24")
    port_of(hosts[0].start(f"peer impatient-store {hosts[0].ipv4}:29500"))
    client, value = Client(29500, hosts[0].ipv4), bytes(8 << 20)
    client.send(request(SET, b"k", value) + request(GET, b"k"))
    time.sleep(11)
    assert client.read_field() == value
