import json

from programs import port_of, run, running
from tvm import rpc
from tvm.rpc.tracker import Tracker


def test_our_client_pings_puts_and_requests_on_tvms_tracker():
    tracker = Tracker("127.0.0.1", port=9190, port_end=9199, silent=True)
    try:
        messages = [[1], [3, "k", [9091, "k:1"], None], [4, "k", "", 1]]
        replies = run("peer", "tvm", f"('127.0.0.1', {tracker.port})", *map(json.dumps, messages))
    finally:
        tracker.terminate()
    assert [json.loads(line) for line in replies.splitlines()] == [0, 0, [0, ["127.0.0.1", 9091, "k:1"]]]


def test_tvms_server_and_client_meet_through_our_tracker():
    with running("tvm_tracker", "127.0.0.1:0") as tracker:
        address = ("127.0.0.1", port_of(tracker))
        server = rpc.Server("127.0.0.1", port=9200, port_end=9299, key="k", tracker_addr=address)
        try:
            client = rpc.connect_tracker(*address)
            for number in (41, 99):
                session = client.request("k")
                assert session.get_function("rpc.test.addone")(number) == number + 1
                del session
            assert client.summary()["server_info"] == [{"key": "server:k", "addr": ["127.0.0.1", server.port]}]
        finally:
            server.terminate()
