"""Test hosts on one bridge, and the DNS server that they use."""

import socket
import struct
import threading
from contextlib import ExitStack, suppress
from ipaddress import ip_address

from programs import Process, run, running

BRIDGE = "br0"
GATEWAY = "10.99.0.254"


class Host:
    def __init__(self, index: int, cleanup: ExitStack) -> None:
        self.name, self.ipv4, self.ipv6 = f"host{index}", f"10.99.0.{index}", f"fd99::{index}"
        self.cleanup = cleanup
        run("ip", "netns", "add", self.name)
        cleanup.callback(run, "ip", "netns", "delete", self.name)
        run(*f"ip link add {self.name} up master {BRIDGE} type veth peer eth0 netns {self.name}".split())
        cleanup.callback(run, "ip", "link", "delete", self.name)
        for setting in (
            # The same each time, so that no neighbour entry outlives its host.
            f"link set eth0 up address 02:00:00:00:00:{index:02}",
            "link set lo up",
            f"address add {self.ipv4}/24 dev eth0",
            f"address add {self.ipv6}/64 dev eth0 nodad",
        ):
            run("ip", "-n", self.name, *setting.split())

    def start(self, line: str) -> Process:
        """The process is killed when the test ends."""
        return self.cleanup.enter_context(running("ip", "netns", "exec", self.name, *line.split()))

    def run(self, line: str, code: int = 0) -> str:
        return run("ip", "netns", "exec", self.name, *line.split(), code=code)

    def drop(self, match: str = "", hooks: tuple[str, ...] = ("input", "postrouting")) -> None:
        """Loses packets on the wire, so that no sender is told."""
        self.run("nft add table inet faults")
        for hook in hooks:
            self.run(f"nft add chain inet faults {hook} {{ type filter hook {hook} priority 0 ; }}")
            self.run(f"nft add rule inet faults {hook} {match} counter drop")

    def cut_off(self) -> None:
        """From every other host, but not from itself."""
        self.drop("iifname eth0", ("input",))
        self.drop("oifname eth0", ("postrouting",))

    def heal(self) -> None:
        self.run("nft flush ruleset")


class Dns:
    """Answers from `names`, and with "no such name" otherwise, unless it is silent."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}
        self.is_silent = False
        self.asked = threading.Event()
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind((GATEWAY, 53))
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self) -> None:
        while True:
            query, sender = self.socket.recvfrom(512)
            if not self.is_silent:
                with suppress(OSError):
                    self.socket.sendto(self.answer(query), sender)
            self.asked.set()

    def answer(self, query: bytes) -> bytes:
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        (kind,) = struct.unpack_from(">H", query, at + 1)
        known = self.names.get(".".join(labels))
        addresses = [ip_address(text).packed for text in known or []]
        wanted = [packed for packed in addresses if len(packed) == {1: 4, 28: 16}.get(kind)]
        header = query[:2] + struct.pack(">5H", 0x8180 if known else 0x8183, 1, len(wanted), 0, 0)
        records = (struct.pack(">HHHIH", 0xC00C, kind, 1, 0, len(packed)) + packed for packed in wanted)
        return header + query[12 : at + 5] + b"".join(records)
