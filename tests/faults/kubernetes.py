"""A real Kubernetes API server with its controllers, and a stand-in for the scheduler and the kubelet."""

import base64
import json
import os
import signal
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from network import GATEWAY, Dns, Host
from programs import eventually, run, running

SERVER = "https://127.0.0.1:6443"
PODS = "/api/v1/namespaces/default/pods"
CONTROLLERS = ",".join(
    f"{name}-controller"
    for name in ("job", "garbage-collector", "pod-garbage-collector", "node-lifecycle", "taint-eviction")
)
Object = dict[str, Any]


def api(path: str, method: str = "GET", body: Object | None = None) -> Object:
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer admin", "Content-Type": kind}
    request = urllib.request.Request(SERVER + path, body and json.dumps(body).encode(), headers, method=method)  # type: ignore[arg-type]
    # Its certificate is its own, on loopback in this namespace.
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    )
    with opener.open(request, timeout=30) as response:
        answer: Object = json.load(response)
    return answer


def start_control_plane(etcd: str, folder: Path, cleanup: ExitStack) -> Path:
    """Gives the file for `KUBECONFIG`."""

    def start(line: str) -> None:
        cleanup.enter_context(running("sh", "-c", f"exec {line} >>{folder}/log 2>&1"))

    def is_up() -> bool:
        with suppress(OSError):
            return bool(api("/api/v1/namespaces/default"))
        return False

    run("openssl", "genrsa", "-out", folder / "key", 2048)
    (folder / "users").write_text("admin,admin,1,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": SERVER, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": "admin"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    start(
        f"kube-apiserver --etcd-servers=http://{etcd} --bind-address=127.0.0.1 --advertise-address={GATEWAY}"
        f" --cert-dir={folder} --token-auth-file={folder}/users --service-account-key-file={folder}/key"
        f" --service-account-signing-key-file={folder}/key --service-account-issuer=https://localhost"
        " --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount"
    )
    eventually(is_up)
    start(
        f"kube-controller-manager --kubeconfig={folder}/config --leader-elect=false --secure-port=0"
        f" --controllers={CONTROLLERS}"
    )
    return folder / "config"


@dataclass
class Container:
    host: Host
    process: subprocess.Popen[str]
    is_signalled: bool = False
    is_reported: bool = False


class Kubelet:
    """Gives each pod a host that is alive, runs its command there as process 1, and reports its status."""

    def __init__(self, hosts: list[Host], dns: Dns, folder: Path) -> None:
        self.hosts, self.dns, self.folder = list(hosts), dns, folder
        self.containers: dict[str, Container] = {}
        for host in hosts:
            with suppress(urllib.error.HTTPError):
                api(f"/api/v1/nodes/{host.name}", "DELETE")
            api("/api/v1/nodes", "POST", {"metadata": {"name": host.name}})

    def sync(self) -> None:
        for pod in api(PODS)["items"]:
            name = pod["metadata"]["name"]
            # The pod may be deleted meanwhile.
            with suppress(urllib.error.HTTPError):
                if name in self.containers:
                    self.watch(pod, self.containers[name])
                elif "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]:
                    self.start(pod, self.hosts[len(self.containers) % len(self.hosts)])

    def output(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def lose(self, host: Host) -> None:
        """Its pods end, and nobody says so."""
        self.hosts.remove(host)
        for container in self.containers.values():
            if container.host == host:
                container.process.kill()

    def start(self, pod: Object, host: Host) -> None:
        name, spec = pod["metadata"]["name"], pod["spec"]
        api(
            f"{PODS}/{name}/binding",
            "POST",
            {"metadata": {"name": name}, "target": {"kind": "Node", "name": host.name}},
        )
        for service in api("/api/v1/namespaces/default/services")["items"]:
            if (wanted := service["spec"].get("selector")) and wanted.items() <= pod["metadata"]["labels"].items():
                self.dns.names[service["metadata"]["name"]] = [host.ipv4]
        is_on_host = spec.get("hostNetwork", False)
        note = " (host network)" * is_on_host
        (names := self.folder / f"{name}.hosts").write_text(
            f"# Kubernetes-managed hosts file{note}.\n127.0.0.1 localhost\n"
        )
        own_name = f"gpu-{self.hosts.index(host)}" if is_on_host else spec.get("hostname", name)
        setup = f'cd {self.folder}; hostname {own_name}; mount --bind {names} /etc/hosts; exec "$@" >{name}.log 2>&1'
        (self.folder / f"{name}.log").touch()
        isolation = f"ip netns exec {host.name} unshare --uts --pid --mount-proc --kill-child sh -c".split()
        command = [*isolation, setup, "sh", *spec["containers"][0]["command"]]
        # Pods share no home.
        started = running(*command, **variables_of(pod), HOSTNAME=own_name, XDG_CONFIG_HOME="/dev/null")
        self.containers[name] = Container(host, host.cleanup.enter_context(started))
        api(f"{PODS}/{name}/status", "PATCH", {"status": {"phase": "Running"}})

    def watch(self, pod: Object, container: Container) -> None:
        path, code = f"{PODS}/{pod['metadata']['name']}", container.process.poll()
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if container.host not in self.hosts:
            return
        if code is None and is_deleted and not container.is_signalled:
            container.is_signalled, pid = True, container.process.pid
            with suppress(OSError):
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    os.kill(int(child), signal.SIGTERM)
        if code is not None and not container.is_reported:
            state = {"terminated": {"exitCode": code if code >= 0 else 128 - code}}
            ended = {"name": pod["spec"]["containers"][0]["name"], "state": state}
            api(
                f"{path}/status",
                "PATCH",
                {"status": {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}},
            )
            container.is_reported = True
        if code is not None and is_deleted:
            api(f"{path}?gracePeriodSeconds=0", "DELETE")


def variables_of(pod: Object) -> dict[str, str]:
    container = pod["spec"]["containers"][0]
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        secret = api(f"/api/v1/namespaces/default/secrets/{source['secretRef']['name']}")
        variables |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    for variable in container.get("env", []):
        if "value" in variable:
            variables[variable["name"]] = variable["value"]
        else:
            # As in `metadata.labels['key']`.
            section, key = (
                variable["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata.").removesuffix("']").split("['")
            )
            variables[variable["name"]] = pod["metadata"][section][key]
    return variables
