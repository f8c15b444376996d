"""The manual's way from a config file to a stopped job, on hosts with names of their own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import Queue

import pytest
from manual import code_blocks
from programs import eventually, finish, line_with, run

TRAIN = """
import os, socket, time
while True:
    print("round", os.environ["MUSTERPOINT_ROUND"], "restarts", os.environ["TORCHELASTIC_RESTART_COUNT"])
    if os.environ["LOCAL_RANK"] == "0" and os.path.exists(fault := f"fault-{socket.gethostname()}"):
        raise RuntimeError(open(fault).read() + (os.remove(fault) or ""))
    time.sleep(0.1)
"""


@pytest.fixture
def chat(cluster):
    """The messages that are posted to a web hook on the bridge."""
    messages = Queue()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    run(*"ip address add 10.99.0.254/24 dev br0".split())
    with HTTPServer(("10.99.0.254", 8000), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda: messages.get(timeout=30)
        server.shutdown()


def test_from_a_config_file_to_a_stopped_job(cluster, chat):
    def on_leader(line):
        return finish(cluster.start("leader", line))

    files = {
        "job.toml": code_blocks("operating.md", "A config file")[0],
        "chat": code_blocks("operating.md", "A chat message")[0],
        "slurm": code_blocks("operating.md", "Draining a Slurm node")[0],
        "tell-chat": '#!/bin/sh\nevent=$(cat); for to in chat slurm; do printf %s "$event" | ./$to; done',
        "scontrol": '#!/bin/sh\nprintf "%s|" "$@" >>scontrol.log',
        "train.py": TRAIN,
    }
    for name, text in files.items():
        (cluster.folder / name).write_text(text)
        (cluster.folder / name).chmod(0o755)
    line = (
        "PATH=$PWD:$PATH no_proxy='*' WEBHOOK_URL=http://10.99.0.254:8000 exec musterpoint run --config job.toml -n 2"
    )
    nodes = {host: cluster.start(host, line) for host in cluster.hosts}
    line_with(nodes["node-b"], "round 0")

    (cluster.folder / "fault-node-b").write_text("the loss is nan, <!channel>")
    assert "rank 4 on node-b exited with code 1: RuntimeError: the loss is nan, &lt;!channel&gt;" in chat()
    assert "RuntimeError: the loss is nan" in on_leader("curl -s 127.0.0.1:9090/")
    line_with(nodes["node-b"], "round 1")
    drained = on_leader("musterpoint drain node-b --store leader:29400")
    assert drained == 'job "training": node-b is drained; round 2 runs on 3 nodes without it\n'
    line_with(nodes["node-c"], "round 2 restarts 1")

    (cluster.folder / "fault-node-c").write_text("CUDA error: uncorrectable ECC error encountered")
    assert any("node-c is excluded" in message for message in [chat(), chat()])
    log = cluster.folder / "scontrol.log"
    assert eventually(lambda: log.exists() and log.read_text()).startswith("update|NodeName=node-c|State=DRAIN|")
    assert finish(cluster.start("node-b", "musterpoint stop --store leader:29400")) == 'job "training": stopped\n'
    assert chat() == 'job "training": stopped by root@node-b'
    assert all("stopped by root@node-b" in finish(node, 1) for node in nodes.values())
