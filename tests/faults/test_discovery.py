"""Discovery and locks between hosts, on our store and on a real etcd cluster."""

import json
import os
import re
import signal
import sys
import threading
from contextlib import ExitStack

import pytest
from etcd import BUILDS
from network import Host
from programs import eventually, finish, line_with, port_of, run, running, within

SILENCE = 2


class Store:
    """Our store on a host of its own."""

    def __init__(self, host):
        self.host, self.address = host, f"{host.ipv4}:29500"
        self.start()

    def start(self):
        self.process = self.host.start(f"musterpoint serve --listen {self.address} --max-silence {SILENCE}")
        port_of(self.process)

    def disturb(self):
        self.process.kill()
        self.process.wait()
        self.start()


class Service:
    """Three replicas, a client that never stops writing, and a watcher."""

    def __init__(self, hosts, store, cleanup):
        self.store, self.replicas, self.acknowledged, self.views = store, {}, [], []
        self.watcher = cleanup.enter_context(
            running("musterpoint", "watch", "replicated_kv", "--json", "--store", store)
        )
        client = cleanup.enter_context(running("replicated_kv", "fill", "--store", store))
        for lines, process in ((self.views, self.watcher), (self.acknowledged, client)):
            threading.Thread(target=self.collect, args=(lines, process), daemon=True).start()
        for host in hosts:
            self.start(host)

    @staticmethod
    def collect(lines, process):
        for line in process.stdout:
            lines.append(line.strip())

    def start(self, host):
        line = f"replicated_kv replica {host.ipv4}:7000 --silence {SILENCE} --store {self.store}"
        self.replicas[host] = host.start(line)

    def view(self):
        return json.loads(eventually(lambda: self.views)[-1])

    def primary(self, other_than=None):
        def look():
            value = (self.view()["holder"] or {}).get("value")
            return next((host for host in self.replicas if value == f"{host.ipv4}:7000" and host != other_than), None)

        return eventually(look)

    def progress(self):
        goal = len(self.acknowledged) + 30
        eventually(lambda: len(self.acknowledged) >= goal)

    def until_whole(self):
        eventually(lambda: len(self.view()["entries"]) == 3)
        self.progress()

    def fail_over(self, fault):
        """Gives the old primary, once the client has followed to a new one."""
        self.until_whole()
        old, fence = self.primary(), self.view()["holder"]["fence"]
        with within(SILENCE + 3):
            fault(old)
            self.primary(other_than=old)
        assert self.view()["holder"]["fence"] > fence
        with within(SILENCE + 3):
            self.progress()
        return old

    def check(self):
        keys = list(self.acknowledged)
        values = run("replicated_kv", "get", *keys, "--store", self.store).splitlines()
        assert values == [f"the value of {key}" for key in keys]


def survives_every_fault(hosts, store, disturb_store):
    with ExitStack() as cleanup:
        service = Service(hosts, store, cleanup)
        killed = service.fail_over(lambda host: service.replicas[host].kill())
        service.start(killed)

        frozen = service.replicas[service.fail_over(lambda host: service.replicas[host].send_signal(signal.SIGSTOP))]
        frozen.send_signal(signal.SIGCONT)
        assert any("no longer the primary" in line for line in frozen.stderr)

        service.until_whole()
        views = len(service.views)
        disturb_store()
        goal = len(service.acknowledged) + 100 * SILENCE
        eventually(lambda: len(service.acknowledged) >= goal)
        assert all(len(json.loads(view)["entries"]) == 3 for view in service.views[views:])
        seen = service.views[views:]

        service.fail_over(Host.cut_off).heal()
        service.until_whole()
        service.check()
        return seen


def test_the_replicated_service_fails_over_on_our_store(hosts):
    with ExitStack() as cleanup:
        store = Store(Host(4, cleanup))
        assert survives_every_fault(hosts, store.address, store.disturb) == []


@pytest.mark.parametrize("cluster", list(BUILDS)[:1], indirect=True)
def test_the_replicated_service_fails_over_on_etcd(hosts, etcd):
    def lose_a_member():
        # Not its leader, since an election could take up the whole of this short silence time.
        next(host for host in etcd.hosts if host != etcd.leader()).cut_off()

    survives_every_fault(hosts, etcd.address, lose_a_member)


def test_the_suite_passes_on_etcd(etcd):
    suite = os.environ["MUSTERPOINT_SUITE"]
    output = run(suite, "on_etcd", "--ignored", "--test-threads=6", MUSTERPOINT_TEST_ETCD=f"{etcd.hosts[0].ipv4}:2379")
    assert int(re.search(r"(\d+) passed", output)[1]) == run(suite, "on_store", "--list").count(": test") > 0


@pytest.mark.parametrize("cluster", list(BUILDS)[:1], indirect=True)
def test_a_lock_and_a_watch_outlast_the_loss_of_etcds_leader(hosts, etcd):
    lost = etcd.leader()
    store = "etcd://" + ",".join(host.ipv4 for host in sorted(etcd.hosts, key=lambda host: host != lost))
    watcher = hosts[0].start(f"musterpoint watch job --store {store}")
    holder = hosts[1].start(f"musterpoint lock job --value first --store {store} -- head -1")
    line_with(watcher, "+ holder first")
    lost.cut_off()
    hosts[2].start(f"musterpoint register job later --store {store}")
    assert watcher.stdout.readline().startswith("+ later")
    holder.stdin.write("done\n")
    assert finish(holder) == "done\n"
    line_with(watcher, "- holder first")


def test_a_firewalls_reset_does_not_pass_a_lock_on_while_its_command_runs(hosts, tmp_path):
    server, first, second = hosts
    store, pid = Store(server).address, tmp_path / "pid"
    (tmp_path / "first").write_text(f"trap '' TERM; echo $$ > {pid}; echo held; exec sleep 600")
    (tmp_path / "second").write_text(f"! grep -sv ') [ZX] ' /proc/$(cat {pid})/stat")
    holder = first.start(f"musterpoint lock job --silence {SILENCE} --store {store} -- sh {tmp_path}/first")
    line_with(holder, "held")
    waiter = second.start(f"musterpoint lock job --silence {SILENCE} --store {store} -- sh {tmp_path}/second")
    eventually(lambda: "1 waiting" in server.run(f"musterpoint status --store {store}"))
    first.run("nft add table inet faults")
    first.run("nft add chain inet faults input { type filter hook input priority 0 ; }")
    first.run("nft add rule inet faults input tcp sport 29500 reject with tcp reset")
    finish(waiter)
    assert "the lock is lost" in finish(holder, 137)


def test_the_next_holder_gets_the_file_lock_of_a_killed_one_with_threads(hosts, tmp_path):
    host, file = hosts[0], tmp_path / "file"
    store = Store(host).address
    lock = f"musterpoint lock job --silence {SILENCE} --store {store} --"
    # Its first thread ends at once, and the last has to free the memory before it closes the file.
    (tmp_path / "first.py").write_text(f"""
import fcntl, threading, time
fcntl.flock(file := open("{file}", "w"), fcntl.LOCK_EX)
data = b"x" * (256 << 20)
for _ in range(4):
    threading.Thread(target=time.sleep, args=[600]).start()
print("held", flush=True)
time.sleep(600)
""")
    holder = host.start(f"{lock} {sys.executable} {tmp_path}/first.py")
    line_with(holder, "held")
    waiter = host.start(f"{lock} flock --nonblock {file} true")
    eventually(lambda: "1 waiting" in host.run(f"musterpoint status --store {store}"))
    holder.kill()
    finish(waiter)


def test_a_stranger_can_neither_register_nor_watch_nor_lock(hosts):
    store = Store(hosts[0]).address
    for line in ("register db a:1", "watch db", "lock db --try"):
        with within(5):
            command = f"env MUSTERPOINT_TOKEN=guess musterpoint --store {store} {line}"
            assert "token is not the store's" in hosts[1].run(command + " -- true" * ("watch" not in line), code=1)
