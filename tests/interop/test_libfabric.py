import re
import string

import pytest
from programs import finish, port_of, run, running

pytestmark = [
    pytest.mark.parametrize("size", [0, 2, 256]),
    pytest.mark.parametrize("verdict", ["accept", "reject"]),
]


def texts(size):
    return (string.ascii_lowercase * 10)[:size], (string.ascii_uppercase * 10)[:size]


def event(name, text):
    return f"{name} len={len(text)} data={text.encode().hex()}\n"


def test_libfabric_answers_us(verdict, size):
    data, reply = texts(size)
    with running("fi_peer", "listen", 0, verdict, reply) as listener:
        port = re.search(r"port=(\d+) cm_data_size=256", listener.stdout.readline())[1]
        assert run("peer", "call", f"127.0.0.1:{port}", data) == f"{verdict}ed {reply}\n"
        assert finish(listener).startswith(event("CONNREQ", data))


def test_we_answer_libfabric(verdict, size):
    data, reply = texts(size)
    name, code = ("CONNECTED", 0) if verdict == "accept" else ("REFUSED", 1)
    with running("peer", "answer", verdict, reply) as listener:
        assert run("fi_peer", "connect", "127.0.0.1", port_of(listener), data, code=code) == event(name, reply)
        assert finish(listener) == f"request {data}\n"
