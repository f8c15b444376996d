"""Hosts in network namespaces, with names of their own and a shared folder."""

import os
from contextlib import ExitStack
from pathlib import Path

from faults.network import BRIDGE, Host
from programs import Process, run

NAMES = ["leader", "node-a", "node-b", "node-c"]


class Cluster:
    """Needs private network and mount namespaces. All of it ends with `cleanup`."""

    def __init__(self, folder: Path, cleanup: ExitStack, names: list[str] = NAMES) -> None:
        self.folder = folder
        os.makedirs("/run/netns", exist_ok=True)
        run("mount", "-t", "tmpfs", "tmpfs", "/run/netns")
        cleanup.callback(run, "umount", "--lazy", "/run/netns")
        run(*f"ip link add {BRIDGE} up type bridge mcast_snooping 0".split())
        cleanup.callback(run, "ip", "link", "delete", BRIDGE)
        self.hosts = {name: Host(index, cleanup) for index, name in enumerate(names, 1)}
        (folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        for name in names:
            # As on Debian, the leader's name is a loopback address on the leader itself.
            addresses = {other: host.ipv4 for other, host in self.hosts.items()}
            addresses |= {"localhost": "127.0.0.1"} | ({name: "127.0.1.1"} if name == "leader" else {})
            (folder / name).write_text("".join(f"{ip} {other}\n" for other, ip in addresses.items()))

    def start(self, name: str, script: str) -> Process:
        """Runs a shell script on one host. Killing the process kills all that the script has started."""
        path = self.folder / f"script-{len(list(self.folder.glob('script-*')))}"
        path.write_text(f"""
            cd {self.folder}
            hostname {name}
            mount --bind {name} /etc/hosts
            mount --bind nsswitch.conf /etc/nsswitch.conf
            # Process ids repeat from host to host, and OpenMP aborts when it finds its own in there.
            mount -t tmpfs tmpfs /dev/shm
            export GLOO_SOCKET_IFNAME=eth0
            {script}
        """)
        return self.hosts[name].start(f"unshare --uts --pid --mount-proc --kill-child bash -e {path}")
