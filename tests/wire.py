"""The store's protocol written out by hand, for tests that need exact bytes."""

import socket
import struct

SET, GET, ADD, CHECK, WAIT, NUM_KEYS, DELETE, APPEND, MULTI_GET, MULTI_SET, CANCEL_WAIT = 1, *range(3, 13)
PING, LIST_KEYS, BARRIER, STATUS, GROUP = 13, 17, 18, 129, 130
VALIDATE = bytes.fromhex("00cef7853c")
HELLO = b"\x80\x04\0\0\0"
SYNC = b"\xf1\xf2\xf3\xf4"


def number(value: int) -> bytes:
    return struct.pack("<q", value)


def fields(*items: bytes) -> bytes:
    return b"".join(number(len(item)) + item for item in items)


def request(opcode: int, *items: bytes) -> bytes:
    return bytes([opcode]) + fields(*items)


def listed(opcode: int, count: int, *items: bytes) -> bytes:
    return bytes([opcode]) + number(count) + fields(*items)


class Client:
    def __init__(self, port: int, host: str = "127.0.0.1", *, hello: bool = False) -> None:
        self.socket = socket.create_connection((host, port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        assert self.ask(VALIDATE + HELLO * hello) is not None

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            more = self.socket.recv(min(length - len(data), 1 << 20))
            assert more, "the server closed the connection"
            data += more
        return bytes(data)

    def read_field(self) -> bytes:
        return self.read(int.from_bytes(self.read(8), "little"))

    def ask(self, data: bytes) -> bytes | None:
        """All that the server has to say up to now, or None if it drops the connection."""
        self.send(data + bytes([PING]) + SYNC)
        replies = bytearray()
        while not replies.endswith(SYNC):
            try:
                more = self.socket.recv(1 << 20)
            except ConnectionResetError:
                return None
            if not more:
                return None
            replies += more
        return bytes(replies[: -len(SYNC)])


def post_workers(
    port: int,
    job: str,
    nodes: list[tuple[str, int]],
    waiting: list[tuple[int, int]],
    missing: list[tuple[int, int]],
    report: list[str],
) -> socket.socket:
    """Plays the lead of a job too large to run, whose status is shown while the socket is open."""

    def number(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    def text(value: str) -> bytes:
        return number(len(value.encode())) + value.encode()

    def items(encoded: list[bytes]) -> bytes:
        return number(len(encoded)) + b"".join(encoded)

    status = number(0) + items([text(host) + number(4242) + number(workers) for host, workers in nodes])
    for ranges in (waiting, missing, [], [], []):
        status += items([number(first) + number(last) for first, last in ranges])
    status += items([text(line) for line in report]) + items([])
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(VALIDATE + HELLO + request(135, b"\0" + text(job) + b"\0") + request(135, b"\2" + status))
    return connection
