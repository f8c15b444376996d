"""The manual's manifests, under Kubernetes' own API server and controllers."""

import json
import os
import re
import sys
import time
from contextlib import ExitStack

import pytest
from etcd import BUILDS, Etcd
from kubernetes import PODS, Kubelet, api, start_control_plane
from manual import DOCS, code_blocks
from network import Host
from programs import run, running

TRAIN = """
import os, time
env = os.environ
print("run", env["TORCHELASTIC_RUN_ID"], "round", env["MUSTERPOINT_ROUND"], "size", env["WORLD_SIZE"])
while not os.path.exists("exit"):
    time.sleep(0.05)
exit(int(open("exit").read()))
"""


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("kubernetes")
        etcd = Etcd([*BUILDS.values()][-1], [Host(21, cleanup)], folder)
        patch.setenv("KUBECONFIG", str(start_control_plane(etcd.members, folder, cleanup)))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        [secret] = re.findall(r"`(musterpoint token \| kubectl .*)`", (DOCS / "deployment.md").read_text())
        run("sh", "-c", secret)
        yield etcd


class Lab(Kubelet):
    def apply(self, manifest):
        with running("kubectl", "apply", "-f", "-") as kubectl:
            errors = kubectl.communicate(manifest)[1]
        assert kubectl.returncode == 0, errors

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, {name: self.output(name) for name in self.containers}
            self.sync()
            time.sleep(0.1)

    def until_job_is(self, job, state):
        def conditions():
            return api(f"/apis/batch/v1/namespaces/default/jobs/{job}")["status"].get("conditions", [])

        self.until(lambda: any(condition["type"] == state for condition in conditions()))

    def until_size_is(self, size):
        def is_there(name):
            return re.findall(r"round \d+ size (\d+)", self.output(name))[-1:] == [str(size)]

        self.until(lambda: sum(map(is_there, self.running())) == size // 2)

    def running(self):
        return [name for name, container in self.containers.items() if container.process.poll() is None]

    def end_workers(self, code):
        (self.folder / "draft").write_text(str(code))
        (self.folder / "draft").rename(self.folder / "exit")


@pytest.fixture
def lab(control_plane, hosts, dns, tmp_path, monkeypatch):
    dns.names |= {f"etcd-{index}.etcd": [control_plane.hosts[0].ipv4] for index in range(3)}
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    (tmp_path / "train.py").write_text(TRAIN)
    yield Lab(hosts, dns, tmp_path)
    run(*"kubectl delete jobs,pods --all --force --grace-period=0 --wait=false".split())
    control_plane.control("del", "--prefix", "/musterpoint/")


def test_a_group_meets_at_a_store(lab):
    [manifest] = code_blocks("deployment.md", "Kubernetes")
    lab.apply(manifest)
    lab.until_job_is("workers", "Complete")
    assert sorted(
        json.loads(lab.output(name).splitlines()[-1])["rank"] for name in lab.containers if name != "store"
    ) == [0, 1, 2, 3]
    probe = api(f"{PODS}/store")["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
    assert "0 keys" in lab.containers["store"].host.run(" ".join(probe))


def test_a_job_outlives_an_eviction_and_a_dead_node_and_is_complete_with_fewer_pods(lab):
    [manifest] = code_blocks("deployment.md", "A job that outlives any pod")
    lab.apply(manifest)
    lab.until_size_is(8)
    evicted = lab.running()[0]
    api(
        f"{PODS}/{evicted}/eviction",
        "POST",
        {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}},
    )
    lab.until(lambda: len(lab.containers) == 5)
    lab.until_size_is(8)

    lab.lose(dead := lab.hosts[2])
    lab.until_size_is(6)
    assert len(lab.containers) == 5
    run("kubectl", "taint", "node", dead.name, "node.kubernetes.io/out-of-service:NoExecute")
    lab.until_size_is(8)

    # The last pod is never scheduled again.
    lab.start = lambda *_: None
    lab.containers[lab.running()[-1]].process.kill()
    lab.until_size_is(6)
    lab.end_workers(0)
    lab.until_job_is("training", "Complete")


def test_a_job_on_its_nodes_network_has_one_name_by_default_and_its_failure_fails_the_job(lab):
    [manifest] = code_blocks("deployment.md", "A job that outlives any pod")
    changed = manifest.replace("restartPolicy: Never", "restartPolicy: Never\n      hostNetwork: true")
    lab.apply(changed.replace('--restarts, "100", --job, training,', ""))
    lab.until_size_is(8)
    lab.end_workers(3)
    lab.until_job_is("training", "Failed")
    assert len(lab.containers) == 4
