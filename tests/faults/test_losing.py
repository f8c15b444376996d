"""Losing a member or the store in the middle of a job."""

import json
import signal
import subprocess

import pytest
from programs import eventually, finish, port_of, within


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
