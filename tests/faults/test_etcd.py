"""Launchers that elect their coordinator through a real etcd cluster."""

import json
import signal
import subprocess
import textwrap
import time
import urllib.request

import pytest
from etcd import BUILDS, Etcd
from programs import eventually, finish, finish_all, line_with, run, running, within

SILENCE = 3
# It ends with the code that the test puts in the round's store.
WORKER = """
musterpoint join all >/dev/null
echo round $MUSTERPOINT_ROUND size $WORLD_SIZE of run $MUSTERPOINT_RUN store $MUSTERPOINT_STORE
exit $(musterpoint kv get exit --timeout 10m || echo 9)
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "worker").write_text(WORKER)
    return f"sh {tmp_path}/worker"


@pytest.fixture
def job(etcd, hosts, worker):
    """Gives a function that starts a launcher on each host, and gives them by host, with the first round's store."""

    def start(least=2, options=""):
        line = f"musterpoint run -n 1 --nodes {least}:3 --restarts 5 --silence {SILENCE}s --settle 1m {options}"
        nodes = {host: host.start(f"{line} --store {etcd.address} {worker}") for host in hosts}
        return nodes, in_round(nodes.values(), 0)

    return start


def in_round(launchers, number):
    """Checks that their next workers make up that round, and gives its store."""
    (line,) = {line_with(launcher, "round").split("] ")[1] for launcher in launchers}
    assert line.startswith(f"round {number} size {len(launchers)} "), line
    return line.split()[-1]


def end_round(store, code=0):
    run("musterpoint", "kv", "set", "exit", code, "--store", store)


def succeed(launchers, store):
    end_round(store)
    assert [finish(launcher) for launcher in launchers] == [""] * len(launchers)


def test_the_next_round_starts_when_the_elected_launcher_is_killed_and_the_keys_expire(etcd, hosts, job):
    nodes, _ = job()
    nodes.pop(etcd.elected(hosts)).kill()
    with within(SILENCE + 2):
        store = in_round(nodes.values(), 1)

    def history():
        return json.loads(run("musterpoint", "status", "--json", "--store", etcd.address))["jobs"][0]["rounds"]

    eventually(lambda: len(history()) == 2)
    assert "was killed" in json.dumps(history()[0])
    assert "ranks 0-1" in run("musterpoint", "stacks", "--store", etcd.address)
    succeed(nodes.values(), store)
    (key,) = json.loads(etcd.control("get", "--prefix", "/", "-wjson"))["kvs"]
    assert json.loads(etcd.control("lease", "timetolive", f"{key['lease']:x}", "-wjson"))["ttl"] <= 60
    assert "no job has a coordinator" in run("musterpoint", "status", "--timeout=1s", "--store", etcd.address, code=1)


@pytest.mark.parametrize("fault", ["cut", "frozen"])
def test_the_elected_node_falls_silent_and_starts_no_round_of_its_own(etcd, hosts, job, fault):
    nodes, _ = job(least=1)
    host = etcd.elected(hosts)
    lost = nodes.pop(host)
    host.drop() if fault == "cut" else lost.send_signal(signal.SIGSTOP)
    with within(SILENCE + 2):
        in_round(nodes.values(), 1)
    time.sleep(1)
    host.heal() if fault == "cut" else lost.send_signal(signal.SIGCONT)
    everyone = [lost, *nodes.values()]
    succeed(everyone, in_round(everyone, 2))


@pytest.mark.parametrize("fault", ["killed", "cut"])
def test_etcd_loses_its_leader_and_then_the_job_its_elected_launcher(etcd, hosts, job, fault):
    nodes, store = job()
    leader = etcd.leader()
    etcd.kill(leader) if fault == "killed" else leader.drop()
    end_round(store, 1)
    in_round(nodes.values(), 1)
    nodes.pop(etcd.elected(hosts)).kill()
    with within(SILENCE + 2):
        store = in_round(nodes.values(), 2)
    succeed(nodes.values(), store)


def test_a_whole_round_goes_on_without_a_quorum_and_the_next_waits_for_one(etcd, job):
    nodes, store = job(least=1)
    for host in etcd.hosts[:2]:
        host.drop()
    for launcher in nodes.values():
        assert any("lost the coordinator" in line for line in launcher.stderr)
    end_round(store, 1)
    for launcher in nodes.values():
        assert any("restart 1 of 5" in line for line in launcher.stderr)
    time.sleep(SILENCE)
    assert not any(children_of(launcher) for launcher in nodes.values())
    etcd.hosts[0].heal()
    store = in_round(nodes.values(), 1)
    etcd.hosts[0].drop()
    succeed(nodes.values(), store)


def children_of(launcher):
    return subprocess.run(["pgrep", "-P", str(launcher.pid), "-x", "sh"], capture_output=True, check=False).stdout


def test_a_node_that_reaches_only_a_minority_starts_no_round(etcd, hosts, worker):
    for host in (etcd.hosts[0], hosts[0]):
        host.drop(f"ip daddr {{ {etcd.hosts[1].ipv4}, {etcd.hosts[2].ipv4} }}", hooks=("postrouting",))
    error = hosts[0].run(f"musterpoint run -n 1 --nodes 1 --silence 1s --timeout 3s --store {etcd.address} {worker}", 1)
    assert "round 0" not in error and "no quorum" in error


def test_every_launcher_has_the_page_whoever_is_elected(etcd, hosts, job):
    nodes, _ = job(options="--metrics *:8080 --page")

    def shows(host, text):
        try:
            return text in urllib.request.urlopen(f"http://{host.ipv4}:8080").read().decode()
        except urllib.error.HTTPError as error:
            assert error.code == 503

    nodes.pop(etcd.elected(hosts)).kill()
    for host in nodes:
        eventually(lambda host=host: shows(host, "was killed"))


@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_torchruns_etcd_back_ends(etcd, hosts, worker, backend):
    line = f"musterpoint torchrun --nnodes 2 --rdzv-backend {backend} --rdzv-endpoint {etcd.members} --rdzv-id default"
    nodes = [host.start(f"{line} --no-python {worker}") for host in hosts[:2]]
    store = line_with(nodes[0], "round 0 size 2").split()[-1]
    etcd.elected(hosts[:2])
    end_round(store)
    for launcher in nodes:
        finish(launcher)


def make_certificates(folder, address):
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    run(*f"{new} -subj /CN=ca -keyout {folder}/ca.key -out {folder}/ca.pem".split())
    for name in ("etcd", "root", "nobody"):
        run(
            *f"{new} -subj /CN={name} -keyout {folder}/{name}.key -out {folder}/{name}.pem".split(),
            *f"-CA {folder}/ca.pem -CAkey {folder}/ca.key -addext basicConstraints=CA:FALSE".split(),
            *f"-addext subjectAltName=IP:{address}".split(),
        )


@pytest.mark.parametrize("build", BUILDS)
def test_tls_client_certificates_and_passwords(hosts, tmp_path, build):
    make_certificates(tmp_path, hosts[0].ipv4)
    etcd, password = Etcd(BUILDS[build], hosts[:1], tmp_path, tls=tmp_path), "s3cret/@:,"
    for line in (
        "user add root:unused",
        "user grant-role root root",
        "role add jobs",
        "role grant-permission jobs --prefix readwrite /musterpoint/",
        f"user add trainer:{password}",
        "user grant-role trainer jobs",
        "auth enable",
    ):
        etcd.control(*line.split())

    def launch(store, name="nobody", code=0, **variables):
        files = {"CACERT": "ca.pem", "CERT": f"{name}.pem", "KEY": f"{name}.key"} if name else {"CACERT": "ca.pem"}
        settings = {f"ETCDCTL_{key}": tmp_path / file for key, file in files.items()} | variables
        line = f"musterpoint run -n 1 --nodes 1 --timeout {1 if code else 60}s --store {store} true"
        with running(*line.split(), RUST_LOG="trace", **settings) as launcher:
            output = "".join(launcher.communicate(timeout=60))
        assert launcher.returncode == code and "s3cret" not in output, output
        return output.splitlines()[-1]

    for name in ("ca.pem", "root.pem", "root.key"):
        # As if pasted from a manifest, and saved on Windows.
        text = textwrap.indent((tmp_path / name).read_text(), "    ")
        (tmp_path / f"pasted-{name}").write_text(text, encoding="utf-8-sig", newline="\r\n")
    launch(etcd.address, "pasted-root", ETCDCTL_CACERT=tmp_path / "pasted-ca.pem")
    launch(f"etcd://trainer:{password}@{etcd.members}")
    launch(etcd.address, ETCDCTL_USER="trainer", ETCDCTL_PASSWORD=password)
    store, files = (
        f"etcd://trainer:{password}@{etcd.members}",
        {"CACERT": "ca.pem", "CERT": "nobody.pem", "KEY": "nobody.key"},
    )
    settings = {f"ETCDCTL_{key}": tmp_path / file for key, file in files.items()}
    held = run(
        *f"musterpoint lock db --store {store} -- musterpoint watch db --once --store {store}".split(),
        **settings,
    )
    assert held.startswith("+ holder")
    for line in ("lock db -- true", "register db a -- true", "watch db"):
        assert "permission denied" in run(
            "musterpoint", "--store", f"{store}/elsewhere", *line.split(), code=1, **settings
        )
    assert "invalid user ID or password" in launch(f"etcd://trainer:s3cret@{etcd.members}", code=1)
    assert "permission denied" in launch(f"etcd://trainer:{password}@{etcd.members}/elsewhere", code=1)
    assert "permission denied" in launch(etcd.address, code=1)
    assert "ertificate" in launch(etcd.address, None, code=1)
    assert "ertificate" in launch(etcd.address, code=1, ETCDCTL_CACERT=tmp_path / "root.pem")


def test_a_job_is_steered_through_etcd_and_a_drain_outlives_its_coordinator(etcd, hosts, worker):
    def steer(*words):
        return run("musterpoint", *words, "--store", etcd.address)

    flags = f"--nodes 1:3 --restarts 1 --silence {SILENCE}s --settle 1m --store {etcd.address}"
    line = f"musterpoint run -n 1 {flags} {worker}"
    nodes = {
        host: host.cleanup.enter_context(
            running(
                "ip", "netns", "exec", host.name, "unshare", "--uts", "sh", "-c", f"hostname {host.name}; exec {line}"
            )
        )
        for host in hosts
    }
    in_round(nodes.values(), 0)
    assert "round 1 runs on 3 nodes" in steer("restart")
    in_round(nodes.values(), 1)
    elected = etcd.elected(hosts)
    drained, left = (host for host in hosts if host != elected)
    assert "round 2 runs on 2 nodes without it" in steer("drain", drained.name)
    in_round([nodes[elected], nodes[left]], 2)
    nodes.pop(elected).kill()
    # The order comes while the next coordinator is being elected.
    assert f"{elected.name} is drained; round 3 runs on 1 node" in steer("drain", elected.name)
    assert steer("stop") == 'job "default": stopped\n'
    assert all("was stopped by" in finish(node, 1) for node in nodes.values())
    assert "had ended already: stopped by" in steer("stop")


@pytest.mark.parametrize("build", BUILDS)
def test_costly_logins_do_not_hold_a_job_up_and_a_role_that_may_only_read_is_told_at_once(
    hosts, tmp_path, build, monkeypatch
):
    monkeypatch.setenv("ETCD_BCRYPT_COST", "13")
    etcd = Etcd(BUILDS[build], hosts[:1], tmp_path)
    etcd.control(*"user add root:unused".split())
    for user, right in [("trainer", "readwrite"), ("viewer", "read")]:
        for line in (
            f"role add {user}",
            f"role grant-permission {user} --prefix {right} /musterpoint/",
            f"user add {user}:secret",
            f"user grant-role {user} {user}",
        ):
            etcd.control(*line.split())
    for line in ("user grant-role root root", "auth enable"):
        etcd.control(*line.split())

    line = (
        f"musterpoint run -n 1 --timeout 90s --silence 4s --store etcd://{{}}:secret@{etcd.members} --nodes {{}} true"
    )
    with within(10):
        assert "permission denied" in hosts[1].run(line.format("viewer", 1), code=1)
    finish_all([hosts[1 + index % 2].start(line.format("trainer", 16)) for index in range(16)])
